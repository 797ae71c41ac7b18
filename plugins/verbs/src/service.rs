//! The plugin's own thread. It moves no data, but does what cannot wait for the core to call: it
//! answers handshakes, sees peers leave, and helps a peer past a dead rail while this end is idle.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyccl_plugin_api::Result;
use anyccl_process::Process;
use anyccl_socket::{Instant, explain, sleep_on};
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};

/// How often every chore is attended to, for news that came by RDMA.
const TICK: Duration = Duration::from_millis(500);

pub(crate) trait Chore: Send + Sync {
    /// Gives the descriptors to wait on next, or nothing once it is over.
    fn attend(&self, is_readable: bool) -> Option<Vec<RawFd>>;
}

pub(crate) struct Service {
    pub inbox: Arc<Inbox>,
    thread: Option<JoinHandle<()>>,
    owner: Process,
}

pub(crate) struct Inbox {
    chores: Mutex<Vec<Arc<dyn Chore>>>,
    bell: OwnedFd,
    /// Orders nothing: the thread is joined.
    is_stopping: AtomicBool,
}

impl Service {
    pub fn start() -> Result<Self> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let inbox = Arc::new(Inbox {
            chores: Mutex::default(),
            bell: bell.map_err(|error| explain("cannot make an eventfd", error))?,
            is_stopping: AtomicBool::new(false),
        });
        let (own, thread) = (inbox.clone(), thread::Builder::new());
        let thread = thread.name("anyccl-rdma".into()).spawn(move || own.run());
        Ok(Self {
            inbox,
            thread: Some(thread.map_err(anyccl_socket::explain_thread)?),
            owner: Process::current(),
        })
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if !self.owner.is_current() {
            return std::mem::forget(thread);
        }
        self.inbox.is_stopping.store(true, Relaxed);
        self.inbox.ring();
        let _ = thread.map(JoinHandle::join);
        self.inbox.chores.lock().clear();
    }
}

impl Inbox {
    pub fn add(&self, chore: Arc<dyn Chore>) {
        self.chores.lock().push(chore);
        self.ring();
    }

    /// Wakes the thread, which lets go of descriptors that have been closed.
    pub fn ring(&self) {
        // It fails only if the bell is ringing already.
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    fn run(&self) {
        let mut chores: Vec<(Arc<dyn Chore>, Vec<RawFd>)> = Vec::new();
        let mut ticked = Instant::now();
        while !self.is_stopping.load(Relaxed) {
            let watched = chores.iter().flat_map(|(_, descriptors)| descriptors);
            // One that has been closed causes a needless visit.
            let watched = watched.copied().chain([self.bell.as_raw_fd()]);
            let time = (ticked + TICK).time_to_sleep();
            let ready = sleep_on(watched.map(|each| (each, libc::POLLIN)), time);
            let _ = rustix::io::read(&self.bell, &mut [0; 8]);

            let is_tick = ticked.elapsed() >= TICK;
            if is_tick {
                ticked = Instant::now();
            }
            let mut ready = ready.into_iter();
            chores.retain_mut(|(chore, descriptors)| {
                let own = ready.by_ref().take(descriptors.len());
                let is_readable = own.filter(|&is_ready| is_ready).count() > 0;
                if !is_readable && !is_tick {
                    return true;
                }
                let next = chore.attend(is_readable);
                next.map(|next| *descriptors = next).is_some()
            });
            let added = std::mem::take(&mut *self.chores.lock());
            for chore in added {
                chores.extend(chore.attend(true).map(|descriptors| (chore, descriptors)));
            }
        }
    }
}
