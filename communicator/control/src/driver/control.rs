//! A communicator's task on the control thread, and the calls with which other threads use its mesh.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyccl_socket::random;
use parking_lot::{Condvar, Mutex};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::joiner::{Joiner, tick};
use super::reactor::Reactor;
use super::thread::{Common, ControlThread, Readiness, Running, Waker};
use crate::connection::Machine;
use crate::mesh::{AllGather, Event, Gathering, Mesh};
use crate::relay::Membership;
use crate::{Cancel, Contact, Error, ErrorKind, Instant, Members, Rank, Result, Welcome, encode};

/// How often one that has given up its sockets gets a turn.
const WHILE_RESTING: Duration = Duration::from_secs(10);
/// The layer above needs its usual turns for this long after its last work.
const IDLE_AFTER: Duration = Duration::from_secs(1);

/// A running control plane. Dropping it waits a while for its last messages to arrive.
pub struct Control {
    /// How other ranks reach this one.
    pub contact: Contact,
    /// As [`Welcome::is_local`].
    pub is_local: bool,
    shared: Arc<Shared>,
    /// Its sender goes when the task has ended, or need no longer be awaited.
    ended: Mutex<mpsc::Receiver<()>>,
    membership: Option<Arc<Membership>>,
    _thread: Arc<Running>,
}

/// What the layer above is given on the control thread, usually at least every 100 ms unless it is idle.
pub struct Turn<'a> {
    /// When the sockets were read. A turn that runs late must not take a later time for a timeout.
    pub now: Instant,
    /// It has just advanced.
    pub mesh: &'a mut Mesh,
    /// Whether this is the last turn.
    pub is_closing: bool,
    reactor: &'a mut Reactor,
}

/// The all-gathers of a thread that runs beside the program's calls.
pub struct Aside(Arc<Shared>);

struct Shared {
    mesh: Mutex<Mesh>,
    /// Notified whenever the mesh may have advanced for a caller.
    advanced: Condvar,
    waker: Waker,
    is_closing: AtomicBool,
}

/// What the control thread has of one communicator. Its fields are dropped in order.
struct Task<F> {
    /// `None` after the last turn.
    take_turn: Option<F>,
    next_turn: Instant,
    is_idle: Box<dyn Fn() -> bool + Send>,
    /// When the layer above was last seen not to be.
    busy_at: Instant,
    /// Its number on the thread.
    number: u32,
    /// If the mesh rests: until when, and the count of alarms that it has seen.
    rest: Option<(Instant, u64)>,
    reactor: Reactor,
    /// Whether the reactor could watch its descriptors.
    armed: Result<()>,
    shared: Arc<Shared>,
    relays: Option<Arc<Membership>>,
    /// Once it is closing, when `Control` stops waiting for it.
    awaited_until: Option<Instant>,
    ended: Option<mpsc::Sender<()>>,
}

impl Control {
    /// Connects to the neighbours, and has the `thread` call `take_turn`, which must not block.
    /// Turns may become rare while the layer above `is_idle`.
    pub fn start(
        thread: &ControlThread,
        mut joiner: Joiner,
        mut welcome: Welcome,
        members: Arc<Members>,
        take_turn: impl FnMut(Turn<'_>) + Send + 'static,
        is_idle: impl Fn() -> bool + Send + 'static,
    ) -> Result<Self> {
        joiner.narrow(&mut welcome);
        let membership = joiner.use_relays(&welcome, &members.settings)?;
        let waker = joiner.waker();
        let size = members.size;
        let mesh = Mesh::new(joiner.connections, members, &welcome);
        let shared = Arc::new(Shared {
            mesh: Mutex::new(mesh),
            advanced: Condvar::new(),
            waker,
            is_closing: AtomicBool::new(false),
        });
        let (sender, ended) = mpsc::channel();
        let mut task = Task {
            take_turn: Some(take_turn),
            next_turn: Instant::now(),
            is_idle: Box::new(is_idle),
            busy_at: Instant::now(),
            number: 0,
            rest: None,
            reactor: joiner.reactor,
            armed: Ok(()),
            shared: shared.clone(),
            relays: membership.clone(),
            awaited_until: None,
            ended: Some(sender),
        };
        let thread = thread.spawn(&shared.waker, size, |poller, number| {
            task.reactor.move_to(poller, number);
            task.number = number;
            Box::new(move |readiness, common| task.run(readiness, common))
        })?;
        Ok(Self {
            contact: joiner.contact,
            is_local: welcome.is_local,
            shared,
            ended: Mutex::new(ended),
            membership,
            _thread: thread,
        })
    }

    /// Lets this rank reach any other, once they have told each other their contacts.
    pub fn meet(&self, contacts: Vec<Contact>) {
        if let Some(membership) = &self.membership {
            membership.meet(&self.contact, &contacts);
        }
        let _ = self
            .shared
            .mesh
            .lock()
            .members
            .contacts
            .set(contacts.into());
    }

    /// Returns every rank's value, by rank. All ranks must call this in the same order.
    /// `keep_waiting` is called often with the rank that is awaited, and may end the wait.
    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        value: &T,
        keep_waiting: impl FnMut(Rank) -> Result<()>,
    ) -> Result<Vec<T>> {
        (self.shared).all_gather(|mesh| &mut mesh.all_gather, value, keep_waiting)
    }

    /// For all-gathers that have an order of their own.
    pub fn aside(&self) -> Aside {
        Aside(self.shared.clone())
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
        let tick = tick(mesh.members.size);
        (mesh.shrink).start(excluded, contact, random()?, Instant::now());
        self.shared.waker.wake();
        loop {
            self.shared.advanced.wait_for(&mut mesh, tick);
            if let Some(outcome) = mesh.shrink.outcome.take() {
                return outcome;
            }
            cancel.check().inspect_err(|_| {
                mesh.shrink.withdraw();
                self.shared.waker.wake();
            })?;
        }
    }

    /// Tells the neighbours that the end of this process is no death. Waits until they have heard,
    /// for at most `patience`.
    pub fn announce_process_exit(&self, patience: Duration) {
        let mut mesh = self.shared.mesh.lock();
        // A mesh that rests has not been told the time for long.
        mesh.connections().context.now = Instant::now();
        // The thread goes on once the wait below has let go of the mesh.
        self.shared.waker.wake();
        let is_unheard = |mesh: &mut Mesh| !mesh.announce_process_exit();
        (self.shared.advanced).wait_while_for(&mut mesh, is_unheard, patience);
    }

    /// Waits until a turn has sent the communicator's failure, for at most `patience`.
    pub fn await_failure_sent(&self, patience: Duration) {
        // A turn may be writing a trace to a file system that hangs.
        let Some(mut mesh) = self.shared.mesh.try_lock_for(patience) else {
            return;
        };
        self.shared.waker.wake();
        let is_unsent = |mesh: &mut Mesh| mesh.failure.is_none() || mesh.connections().are_waking();
        (self.shared.advanced).wait_while_for(&mut mesh, is_unsent, patience);
    }
}

impl Aside {
    /// Like [`Control::all_gather`].
    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        value: &T,
        keep_waiting: impl FnMut(Rank) -> Result<()>,
    ) -> Result<Vec<T>> {
        (self.0).all_gather(|mesh| &mut mesh.aside, value, keep_waiting)
    }
}

impl Shared {
    fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        state: fn(&mut Mesh) -> &mut AllGather,
        value: &T,
        mut keep_waiting: impl FnMut(Rank) -> Result<()>,
    ) -> Result<Vec<T>> {
        let mut mesh = self.mesh.lock();
        let tick = tick(mesh.members.size);
        state(&mut mesh).start(encode(value));
        self.waker.wake();
        let values = loop {
            match state(&mut mesh).poll()? {
                Gathering::Done(values) => break values,
                Gathering::WaitingFor(rank) => keep_waiting(rank)?,
            }
            self.advanced.wait_for(&mut mesh, tick);
        };
        drop(mesh);
        let values = values.iter().map(|value| postcard::from_bytes(value));
        let values = values.collect::<Result<_, _>>();
        values.map_err(|error| Error::new(ErrorKind::Internal, error).within("garbled all-gather"))
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        // Publishes all that the last turn must announce.
        self.shared.is_closing.store(true, Release);
        self.shared.waker.wake();
        let _ = self.ended.get_mut().recv();
    }
}

impl Turn<'_> {
    /// Hands what the mesh has to send to the sockets now. The end of the turn does that too.
    pub fn flush(&mut self) {
        self.reactor.flush(self.mesh.connections());
    }
}

impl<F: FnMut(Turn<'_>)> Task<F> {
    fn run(&mut self, readiness: Readiness, common: &mut Common) -> Option<Instant> {
        if let Some((until, alarms)) = self.rest
            && !readiness.is_woken
            && readiness.keys.is_empty()
            && common.now < until
            && alarms == common.processes.alarms()
            && (self.is_idle)()
        {
            return Some(common.next_look);
        }
        let Self {
            reactor, shared, ..
        } = self;
        let mut mesh = shared.mesh.lock();
        let now = Instant::now();
        let is_wanted = readiness.is_woken || readiness.keys.is_empty() || now >= self.next_turn;
        reactor.ready = readiness.keys;
        // Start-up is sure to need new sockets.
        reactor.outlasts_limits = mesh.members.contacts.get().is_some();
        let outcome = std::mem::replace(&mut self.armed, Ok(())).and(reactor.advance(&mut *mesh));
        let cannot_drain = outcome.is_err() && self.take_turn.is_none();
        mesh.events.extend(outcome.err().map(Event::LocalFailure));
        if !common.is_sharing || !(self.is_idle)() {
            self.busy_at = now;
        }
        // A heartbeat alone is worth no turn.
        let has_news = std::mem::take(&mut mesh.has_news) || !mesh.events.is_empty();
        if let Some(take_turn) = self.take_turn.as_mut().filter(|_| is_wanted || has_news) {
            self.next_turn = now + mesh.connections().context.timeouts.check_every();
            let is_closing = shared.is_closing.load(Acquire);
            take_turn(Turn {
                now,
                mesh: &mut mesh,
                is_closing,
                reactor,
            });
            if is_closing {
                // The task may outlive the layer above.
                (self.take_turn, self.is_idle) = (None, Box::new(|| false));
                self.awaited_until = Some(now + mesh.close());
            }
        }
        let processes = &mut common.processes;
        self.rest = None;
        if (is_wanted || has_news) && (common.is_sharing || !processes.is_empty()) {
            let is_idle = self.take_turn.is_some() && now - self.busy_at > IDLE_AFTER;
            let rests = mesh.share(processes, self.number, is_idle);
            self.rest = rests.then(|| (now + WHILE_RESTING, processes.alarms()));
        }
        reactor.flush(mesh.connections());
        if is_wanted || has_news || mesh.is_exiting {
            shared.advanced.notify_all();
        }
        if cannot_drain || mesh.connections().is_closed() {
            let listener = reactor.listener.take().filter(|each| !each.shares_port());
            if let Some((relays, listener)) = self.relays.take().zip(listener) {
                relays.hand_over(listener);
            }
            return None;
        }
        // A program that is out of descriptors may be closing this to get some.
        if (self.awaited_until)
            .is_some_and(|until| now >= until || mesh.connections().are_blocked())
        {
            self.ended = None;
        }
        let deadline;
        (deadline, self.armed) = reactor.watch(mesh.connections().deadline());
        self.rest
            .take_if(|_| self.armed.is_err() || reactor.is_listener_blocked);
        Some(self.rest.map_or(deadline, |_| common.next_look))
    }
}
