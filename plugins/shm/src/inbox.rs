//! Takes connections and their memory while the listener's owner is busy elsewhere.
//!
//! Linux counts the descriptors that are on their way, over all of a user's processes, against the
//! sender's `ulimit -n`. Left with late ranks, they would hold up every new link of that user.

use std::collections::VecDeque;
use std::sync::{Arc, Weak, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyccl_plugin_api::Result;
use anyccl_plugin_api::abi::Greeting;
use anyccl_process::Process;
use anyccl_socket::{Stream, explain_thread};
use parking_lot::Mutex;

use crate::segment::Segment;
use crate::{Connection, descriptor, hello};

/// Takes connections for one address.
#[derive(Debug)]
pub struct Listener {
    inbox: Arc<Mutex<Inbox>>,
    all: Arc<Inboxes>,
    process: Process,
}

/// The thread that looks into all of a plugin's listeners.
#[derive(Debug)]
pub(crate) struct Collector {
    all: Arc<Inboxes>,
    /// Dropping the sender ends the thread.
    thread: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
    process: Process,
}

/// An accepted connection, until its owner maps it.
#[derive(Debug)]
pub(crate) enum Incoming {
    Socket(Stream),
    Memory(Segment),
    Taken,
}

#[derive(Debug)]
struct Inbox {
    listener: hello::Listener,
    arrived: VecDeque<(Connection, Greeting)>,
    unmapped: Vec<Weak<Mutex<Incoming>>>,
}

/// Locked for as long as the thread uses any of them.
type Inboxes = Mutex<Vec<Arc<Mutex<Inbox>>>>;

const PERIOD: Duration = Duration::from_millis(100);

impl Collector {
    pub fn start() -> Result<Self> {
        let (all, (sender, stop)) = (Arc::<Inboxes>::default(), mpsc::channel());
        let inboxes = all.clone();
        let thread = thread::Builder::new()
            .name("anyccl-shm".into())
            .spawn(move || {
                while stop.recv_timeout(PERIOD) == Err(mpsc::RecvTimeoutError::Timeout) {
                    inboxes
                        .lock()
                        .iter()
                        .for_each(|inbox| inbox.lock().collect());
                }
            });
        let thread = thread.map_err(explain_thread)?;
        Ok(Self {
            all,
            thread: Some((sender, thread)),
            process: Process::current(),
        })
    }

    pub fn watch(&self, listener: hello::Listener) -> Listener {
        let inbox = Arc::new(Mutex::new(Inbox {
            listener,
            arrived: VecDeque::new(),
            unmapped: Vec::new(),
        }));
        self.all.lock().push(inbox.clone());
        Listener {
            inbox,
            all: self.all.clone(),
            process: self.process,
        }
    }
}

impl Drop for Collector {
    fn drop(&mut self) {
        match self.thread.take() {
            Some((sender, thread)) if self.process.is_current() => {
                drop(sender);
                let _ = thread.join();
            }
            // A forked child has no such thread.
            thread => std::mem::forget(thread),
        }
    }
}

impl Listener {
    pub(crate) fn accept(&mut self) -> Result<Option<(Connection, Greeting)>> {
        let mut inbox = self.inbox.lock();
        match inbox.arrived.pop_front() {
            Some(arrival) => Ok(Some(arrival)),
            None => inbox.accept(),
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // In a forked child the lock may stay held for good.
        if self.process.is_current() {
            let mut all = self.all.lock();
            all.retain(|other| !Arc::ptr_eq(other, &self.inbox));
        }
    }
}

impl Inbox {
    fn accept(&mut self) -> Result<Option<(Connection, Greeting)>> {
        Ok(self.listener.accept()?.map(|(socket, greeting)| {
            let incoming = Arc::new(Mutex::new(Incoming::Socket(socket)));
            self.unmapped.push(Arc::downgrade(&incoming));
            (Connection::accepted(incoming), greeting)
        }))
    }

    /// Whatever fails here is left as it was, for the owner to try again or report.
    fn collect(&mut self) {
        let waits =
            |each: &Weak<Mutex<Incoming>>| each.upgrade().is_some_and(|it| it.lock().waits());
        self.unmapped.retain(waits);
        // Each is mapped before the next is accepted, so that few sockets are open at a time.
        while let Ok(Some(arrival)) = self.accept() {
            self.arrived.push_back(arrival);
            self.unmapped.pop_if(|newest| !waits(newest));
        }
    }
}

impl Incoming {
    /// Maps the memory if it has come. Returns whether it is yet to come.
    fn waits(&mut self) -> bool {
        let Self::Socket(socket) = self else {
            return false;
        };
        let file = descriptor::peek(socket).ok().flatten();
        let Some(segment) = file.and_then(|file| Segment::map(&file).ok()) else {
            return true;
        };
        // Closing the socket drops the descriptor that was on its way.
        *self = Self::Memory(segment);
        false
    }
}
