//! Takes connections and their memory while the listener's owner is busy elsewhere.
//!
//! Linux counts the descriptors that are on their way, over all of a user's processes, against the
//! sender's `ulimit -n`. Left with late ranks, they would hold up every new link of that user.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyccl_plugin_api::Result;
use anyccl_plugin_api::abi::Greeting;
use anyccl_socket::{Instant, Reactor, Spawned, Task, Waker};
use parking_lot::Mutex;
use rustix::event::PollFlags;

use crate::connection::{Connection, Incoming};
use crate::hello;

/// Takes connections for one address.
#[derive(Debug)]
pub struct Listener(Spawned<Inbox>);

#[derive(Debug)]
struct Inbox {
    listener: hello::Listener,
    arrived: VecDeque<(Connection, Greeting)>,
    unmapped: Vec<Weak<Mutex<Incoming>>>,
    /// Otherwise the task sleeps until the next connection.
    has_timer: bool,
}

const PERIOD: Duration = Duration::from_millis(100);

impl Listener {
    pub(crate) fn new(listener: hello::Listener, reactor: &Reactor) -> Self {
        Self(reactor.spawner().spawn(Inbox {
            listener,
            arrived: VecDeque::new(),
            unmapped: Vec::new(),
            has_timer: true,
        }))
    }

    pub(crate) fn accept(&mut self) -> Result<Option<(Connection, Greeting)>> {
        let mut inbox = self.0.task.lock();
        let accepted = match inbox.arrived.pop_front() {
            Some(arrival) => Ok(Some(arrival)),
            None => inbox.accept(),
        };
        // The reactor may never have seen the connection that was just taken.
        if inbox.has_unfinished() && !std::mem::replace(&mut inbox.has_timer, true) {
            self.0.waker.wake();
        }
        accepted
    }
}

impl Task for Inbox {
    /// It only steps in for an owner that is late, so it does not start at once.
    fn run(&mut self, waker: &Waker, is_woken: bool) -> Option<Instant> {
        self.has_timer = is_woken || {
            self.collect();
            self.has_unfinished() || waker.watch(&self.listener, PollFlags::IN).is_err()
        };
        self.has_timer.then(|| Instant::now() + PERIOD)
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

    fn has_unfinished(&self) -> bool {
        !self.unmapped.is_empty() || self.listener.has_unfinished()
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
