//! A thread that all communicators of a process share, and that ends with the last of them.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use anyccl_process::{CloseOnFork, PerProcess};
use anyccl_socket::explain;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::Result;

/// Dropping it joins the thread.
pub(super) struct Worker {
    alarm: Arc<Alarm>,
    thread: Option<JoinHandle<()>>,
}

/// What the thread sleeps on.
pub(super) struct Alarm {
    event: CloseOnFork<OwnedFd>,
    is_stopping: AtomicBool,
}

impl Worker {
    /// The one in `slot`, or else a new one.
    pub fn shared(slot: &PerProcess<Weak<Self>>, name: &str, run: fn(&Alarm)) -> Result<Arc<Self>> {
        let mut slot = slot.lock();
        if let Some(worker) = slot.upgrade() {
            return Ok(worker);
        }
        let event =
            CloseOnFork::make(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK));
        let alarm = Arc::new(Alarm {
            event: event.map_err(|error| explain("cannot make an eventfd", error))?,
            is_stopping: AtomicBool::new(false),
        });
        let for_thread = alarm.clone();
        let thread = Some(anyccl_host::spawn(name, move || run(&for_thread))?);
        let worker = Arc::new(Self { alarm, thread });
        *slot = Arc::downgrade(&worker);
        Ok(worker)
    }

    /// Ends the thread's sleep, or its next one.
    pub fn wake(&self) {
        // It fails only if the thread has yet to see many earlier ones.
        let _ = rustix::io::write(&self.alarm.event, &1u64.to_ne_bytes());
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // Publishes the end of the last communicator.
        self.alarm.is_stopping.store(true, Release);
        self.wake();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

impl Alarm {
    pub fn is_stopping(&self) -> bool {
        self.is_stopping.load(Acquire)
    }

    /// Sleeps for at most `time`. Returns whether `other` can be read.
    pub fn sleep(&self, time: Duration, other: Option<BorrowedFd<'_>>) -> bool {
        let descriptors = [self.event.as_fd()].into_iter().chain(other);
        let mut all =
            Vec::from_iter(descriptors.map(|d| PollFd::from_borrowed_fd(d, PollFlags::IN)));
        // After a signal, the caller only looks early.
        let _ = poll(&mut all, Timespec::try_from(time).ok().as_ref());
        let is_ready = |index: usize| all.get(index).is_some_and(|d| !d.revents().is_empty());
        // A program that has closed all descriptors must not make this thread spin.
        if is_ready(0) && rustix::io::read(&self.event, &mut [0; 8]).is_err() {
            std::thread::sleep(time.min(Duration::from_millis(100)));
        }
        is_ready(1)
    }
}
