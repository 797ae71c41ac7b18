//! Short messages between ranks over the control plane, for a front end or a part of this crate.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyccl_control::Waker;
use anyccl_planner::Rank;
use parking_lot::Mutex;

/// The peer, and the bytes.
type Note = (Rank, Vec<u8>);
type Listener = Box<dyn FnMut(&Notes) + Send>;

/// What lies between one user of notes and the control thread.
pub(crate) struct Notes {
    control_thread: Waker,
    outgoing: Mutex<Vec<Note>>,
    incoming: Mutex<Vec<Note>>,
    /// It changes only while `incoming` is locked, and orders nothing.
    has_incoming: AtomicBool,
    listener: Mutex<Option<Listener>>,
}

impl Notes {
    pub fn new(control_thread: &Waker) -> Self {
        Self {
            control_thread: control_thread.clone(),
            outgoing: Mutex::default(),
            incoming: Mutex::default(),
            has_incoming: AtomicBool::new(false),
            listener: Mutex::default(),
        }
    }

    pub fn send(&self, rank: Rank, note: Vec<u8>) {
        self.outgoing.lock().push((rank, note));
        self.control_thread.wake();
    }

    #[inline]
    pub fn has_incoming(&self) -> bool {
        self.has_incoming.load(Relaxed)
    }

    pub fn take_incoming(&self) -> Vec<Note> {
        let mut incoming = self.incoming.lock();
        self.has_incoming.store(false, Relaxed);
        std::mem::take(&mut incoming)
    }

    /// Has `listener` called after each arrival, and now if notes are waiting.
    pub fn listen(&self, listener: impl FnMut(&Self) + Send + 'static) {
        *self.listener.lock() = Some(Box::new(listener));
        if !self.incoming.lock().is_empty() {
            self.notify();
        }
    }

    /// For the control thread.
    pub fn take_outgoing(&self) -> Vec<Note> {
        std::mem::take(&mut self.outgoing.lock())
    }

    /// For the control thread.
    pub fn deliver(&self, rank: Rank, note: Vec<u8>) {
        let mut incoming = self.incoming.lock();
        incoming.push((rank, note));
        self.has_incoming.store(true, Relaxed);
        drop(incoming);
        self.notify();
    }

    fn notify(&self) {
        if let Some(listener) = &mut *self.listener.lock() {
            listener(self);
        }
    }
}
