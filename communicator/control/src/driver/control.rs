//! The control thread of a communicator, and the calls with which other threads use its mesh.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread::JoinHandle;
use std::time::Duration;

use anyccl_settings::Settings;
use anyccl_socket::random;
use parking_lot::{Condvar, Mutex, MutexGuard};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::joiner::{Joiner, TICK};
use super::reactor::{Reactor, Waker};
use crate::connection::Machine;
use crate::mesh::{Event, Gathering, Mesh};
use crate::{
    Cancel, Contact, Error, ErrorKind, ExitReason, Instant, Members, Rank, Result, WaitLimits,
    Welcome, encode,
};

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
    /// What has happened since the last turn.
    pub events: Vec<Event>,
    /// As [`Mesh::neighbours`].
    pub neighbours: Vec<Rank>,
    /// Whether this is the last turn.
    pub is_closing: bool,
    mesh: &'a Mutex<Mesh>,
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
        let mesh = Mesh::new(joiner.connections, members, &welcome, Instant::now());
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
        mesh.start_all_gather(encode(value));
        self.waker.wake();
        let values = loop {
            match mesh.poll_all_gather()? {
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

    /// Waits until all ranks but the `excluded`, which are sorted, have called this.
    pub fn shrink(
        &self,
        excluded: Vec<Rank>,
        joiner: &Joiner,
        settings: &Settings,
        cancel: &Cancel,
    ) -> Result<Welcome> {
        let contact = joiner.contact.clone();
        let limits = WaitLimits::of(settings);
        let mut mesh = self.shared.mesh.lock();
        mesh.start_shrink(excluded, contact, random()?, limits, Instant::now());
        self.waker.wake();
        loop {
            self.shared.advanced.wait_for(&mut mesh, TICK);
            if let Some(outcome) = mesh.poll_shrink() {
                return outcome;
            }
            cancel.check().inspect_err(|_| {
                mesh.cancel_shrink();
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
    /// Sends the payloads, and then does as [`Mesh::announce`]. On return, the sockets have been
    /// given all of it.
    pub fn send(
        &mut self,
        payloads: impl IntoIterator<Item = (Rank, Vec<u8>)>,
        failure: Option<Error>,
        exit: Option<ExitReason>,
    ) {
        let mut mesh = self.mesh.lock();
        for (rank, payload) in payloads {
            mesh.send_payload(rank, payload);
        }
        mesh.announce(failure, exit);
        self.reactor.flush(mesh.connections());
    }
}

fn run(mut reactor: Reactor, shared: &Shared, mut take_turn: impl FnMut(Turn<'_>)) {
    loop {
        let mut mesh = shared.mesh.lock();
        reactor.flush(mesh.connections());
        let deadline = mesh.connections().deadline();
        let slept = MutexGuard::unlocked(&mut mesh, || reactor.sleep(deadline));
        let now = Instant::now();
        let outcome = slept.and(reactor.advance(&mut *mesh));
        reactor.flush(mesh.connections());
        let mut events = mesh.take_events();
        events.extend(outcome.err().map(Event::LocalFailure));
        let neighbours = mesh.neighbours();
        drop(mesh);
        let is_closing = shared.is_closing.load(Acquire);
        take_turn(Turn {
            now,
            events,
            neighbours,
            is_closing,
            mesh: &shared.mesh,
            reactor: &mut reactor,
        });
        shared.advanced.notify_all();
        if is_closing {
            break;
        }
    }
    let mut mesh = shared.mesh.lock();
    mesh.close();
    while !mesh.is_closed() && reactor.drive(&mut *mesh, TICK).is_ok() {}
}
