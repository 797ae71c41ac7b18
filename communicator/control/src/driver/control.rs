//! The control thread of a communicator, and the calls with which other threads use its mesh.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread::JoinHandle;
use std::time::Duration;

use anyccl_socket::random;
use parking_lot::{Condvar, Mutex, MutexGuard};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::joiner::{Joiner, TICK};
use super::reactor::{Reactor, Waker};
use crate::connection::Machine;
use crate::mesh::{Event, Gathering, Mesh};
use crate::{Cancel, Contact, Error, ErrorKind, Instant, Members, Rank, Result, Welcome, encode};

/// A running control thread. Dropping it waits a while for its last messages to arrive.
pub struct Control {
    /// How other ranks reach this one.
    pub contact: Contact,
    shared: Arc<Shared>,
    waker: Waker,
    thread: Option<JoinHandle<()>>,
}

/// What the layer above is given on the control thread, at least every 100 ms.
pub struct Turn<'a> {
    /// When the sockets were read. A turn that runs late must not take a later time for a timeout.
    pub now: Instant,
    /// It has just advanced.
    pub mesh: &'a mut Mesh,
    /// Whether this is the last turn.
    pub is_closing: bool,
    reactor: &'a mut Reactor,
}

struct Shared {
    mesh: Mutex<Mesh>,
    /// Notified whenever the mesh has advanced.
    advanced: Condvar,
    is_closing: AtomicBool,
}

impl Control {
    /// Connects to the neighbours, and starts the thread, which calls `take_turn`.
    pub fn start(
        mut joiner: Joiner,
        mut welcome: Welcome,
        members: Arc<Members>,
        take_turn: impl FnMut(Turn<'_>) + Send + 'static,
    ) -> Result<Self> {
        joiner.narrow(&mut welcome);
        let waker = joiner.waker();
        let mesh = Mesh::new(joiner.connections, members, &welcome);
        let shared = Arc::new(Shared {
            mesh: Mutex::new(mesh),
            advanced: Condvar::new(),
            is_closing: AtomicBool::new(false),
        });
        let for_thread = shared.clone();
        let run = move || run(joiner.reactor, &for_thread, take_turn);
        Ok(Self {
            contact: joiner.contact,
            thread: Some(anyccl_host::spawn("anyccl-control", run)?),
            shared,
            waker,
        })
    }

    /// Returns every rank's value, by rank. All ranks must call this in the same order.
    /// `keep_waiting` is called often with the rank that is awaited, and may end the wait.
    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        value: &T,
        mut keep_waiting: impl FnMut(Rank) -> Result<()>,
    ) -> Result<Vec<T>> {
        let mut mesh = self.shared.mesh.lock();
        mesh.all_gather.start(encode(value));
        self.waker.wake();
        let values = loop {
            match mesh.all_gather.poll()? {
                Gathering::Done(values) => break values,
                Gathering::WaitingFor(rank) => keep_waiting(rank)?,
            }
            self.shared.advanced.wait_for(&mut mesh, TICK);
        };
        drop(mesh);
        let values = values.iter().map(|value| postcard::from_bytes(value));
        let values = values.collect::<Result<_, _>>();
        values.map_err(|error| Error::new(ErrorKind::Internal, error).within("garbled all-gather"))
    }

    /// Waits until all ranks but the `excluded`, which are sorted, have called this. `contact`
    /// is that of this rank's [`Joiner`] for the new communicator.
    pub fn shrink(
        &self,
        excluded: Vec<Rank>,
        contact: Contact,
        cancel: &Cancel,
    ) -> Result<Welcome> {
        let mut mesh = self.shared.mesh.lock();
        (mesh.shrink).start(excluded, contact, random()?, Instant::now());
        self.waker.wake();
        loop {
            self.shared.advanced.wait_for(&mut mesh, TICK);
            if let Some(outcome) = mesh.shrink.outcome.take() {
                return outcome;
            }
            cancel.check().inspect_err(|_| {
                mesh.shrink.withdraw();
                self.waker.wake();
            })?;
        }
    }

    /// Tells the neighbours that the end of this process is no death. Waits until they have heard,
    /// for at most `patience`.
    pub fn announce_process_exit(&self, patience: Duration) {
        let mut mesh = self.shared.mesh.lock();
        // The thread goes on once the wait below has let go of the mesh.
        self.waker.wake();
        let is_unheard = |mesh: &mut Mesh| !mesh.announce_process_exit();
        (self.shared.advanced).wait_while_for(&mut mesh, is_unheard, patience);
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        // Publishes all that the last turn must announce.
        self.shared.is_closing.store(true, Release);
        self.waker.wake();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

impl Turn<'_> {
    /// Hands what the mesh has to send to the sockets now. The end of the turn does that too.
    pub fn flush(&mut self) {
        self.reactor.flush(self.mesh.connections());
    }
}

fn run(mut reactor: Reactor, shared: &Shared, mut take_turn: impl FnMut(Turn<'_>)) {
    let mut mesh = shared.mesh.lock();
    let mut is_closing = false;
    while !is_closing {
        reactor.flush(mesh.connections());
        shared.advanced.notify_all();
        let deadline = mesh.connections().deadline();
        let slept = MutexGuard::unlocked(&mut mesh, || reactor.sleep(deadline));
        let now = Instant::now();
        let outcome = slept.and(reactor.advance(&mut *mesh));
        mesh.events.extend(outcome.err().map(Event::LocalFailure));
        is_closing = shared.is_closing.load(Acquire);
        take_turn(Turn {
            now,
            mesh: &mut mesh,
            is_closing,
            reactor: &mut reactor,
        });
    }
    mesh.close();
    reactor.drain(&mut *mesh);
}
