//! Takes new connections, and new lines of those that it took before.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;
use std::{mem, process};

use anyccl_plugin_api::abi::Greeting;
use anyccl_plugin_api::{Error, Result};
use anyccl_socket::{Door, Instant};
use parking_lot::Mutex;
use rustix::event::epoll::EventFlags;

use crate::Connection;
use crate::keeper::{Bell, Charge, Kept, Shared};
use crate::line::{Line, receiver_probing};
use crate::receiver::{Receiver, dismiss};
use crate::wire::{Hello, Id};

/// The pause after the door has failed, such as for want of descriptors.
const RETRY_AFTER: Duration = Duration::from_millis(100);
/// Such a failure often passes, so `accept` reports only one that lasts this long.
const REPORT_AFTER: Duration = Duration::from_secs(2);
/// How often unfinished handshakes are looked at, so that the door drops the stale ones.
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

/// A listening port. It stays open for as long as an accepted connection may need to resume.
#[derive(Debug)]
pub struct Listener {
    porch: Arc<Kept<Porch>>,
    process: u32,
}

/// A door, and all who have come through it.
#[derive(Debug)]
pub(crate) struct Porch {
    door: Door,
    /// How many descriptors the door has when nobody is calling.
    listening: usize,
    patience: Duration,
    /// They have proved the key, and their hellos are on the way.
    unnamed: Vec<Line>,
    /// Those that have ended stay, empty, so that their senders are not taken for new ones.
    known: HashMap<Id, Arc<Mutex<Option<Box<Receiver>>>>>,
    /// Not yet accepted. Nothing, once the listener is dropped.
    arrived: Option<VecDeque<(Shared<Receiver>, Greeting)>>,
    /// Why the door lets nobody in, and since when.
    trouble: Option<(Error, Instant)>,
}

impl Listener {
    pub(crate) fn new(porch: Kept<Porch>) -> Self {
        Self {
            porch: Arc::new(porch),
            process: process::id(),
        }
    }

    pub(crate) fn accept(&self) -> Result<Option<(Connection, Greeting)>> {
        let mut porch = self.porch.shared.lock();
        match porch.arrived.as_mut().and_then(VecDeque::pop_front) {
            Some((receiver, greeting)) => {
                let connection = Connection::receiving(receiver, self.porch.clone());
                Ok(Some((connection, greeting)))
            }
            None => match &porch.trouble {
                Some((error, since)) if since.elapsed() > REPORT_AFTER.min(porch.patience) => {
                    Err(error.clone())
                }
                _ => Ok(None),
            },
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if self.process == process::id() {
            self.porch.shared.lock().arrived = None;
        }
    }
}

impl Porch {
    pub(crate) fn new(door: Door, patience: Duration) -> Self {
        Self {
            listening: door.descriptors().count(),
            door,
            patience,
            unnamed: Vec::new(),
            known: HashMap::new(),
            arrived: Some(VecDeque::new()),
            trouble: None,
        }
    }

    fn let_in(&mut self) -> Result<()> {
        while let Some(session) = self.door.accept()? {
            self.unnamed
                .push(Line::new(session, receiver_probing(self.patience)));
        }
        Ok(())
    }

    fn hear_hellos(&mut self, bell: &Bell) {
        for mut line in mem::take(&mut self.unnamed) {
            match line.hear_hello() {
                Ok(Some(hello)) => {
                    bell.forget(&line);
                    self.direct(&hello, line);
                }
                Ok(None) => self.unnamed.push(line),
                // Its sender calls again, if it is still there.
                Err(_) => {}
            }
        }
    }

    /// Any line may be the first that is heard of a connection, since a reset can lose a hello.
    fn direct(&mut self, hello: &Hello, line: Line) {
        if !self.known.contains_key(&hello.id) {
            let Some(arrived) = &mut self.arrived else {
                return dismiss(line);
            };
            let receiver = Shared::new(Receiver::new(hello, &line, self.patience));
            self.known.insert(hello.id, receiver.cell());
            arrived.push_back((receiver, hello.greeting));
        }
        match &mut *self.known[&hello.id].lock() {
            Some(receiver) => receiver.adopt(hello, line),
            None => dismiss(line),
        }
    }

    fn watch(&self, bell: &Bell) -> Result<()> {
        (self.door.descriptors()).try_for_each(|socket| bell.watch(socket, EventFlags::IN))?;
        (self.unnamed.iter()).try_for_each(|line| bell.watch(line, EventFlags::IN))
    }
}

impl Charge for Porch {
    fn tend(&mut self, bell: &Bell) -> Option<Instant> {
        let outcome = self.let_in();
        self.hear_hellos(bell);
        let now = Instant::now();
        let Err(error) = outcome.and_then(|()| self.watch(bell)) else {
            self.trouble = None;
            let has_callers = self.door.descriptors().count() > self.listening;
            return has_callers.then_some(now + SWEEP_INTERVAL);
        };
        // A sender may be waiting for a line while nobody calls `accept`, and would for ever.
        let (error, since) = self.trouble.get_or_insert((error, now));
        if now - *since > self.patience {
            for receiver in self.known.values() {
                if let Some(receiver) = &mut *receiver.lock() {
                    receiver.fail(error.clone());
                }
            }
        }
        Some(now + RETRY_AFTER)
    }
}
