//! The thread that runs the control planes of all communicators of a runtime.

use std::collections::{BTreeMap, HashMap};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use anyccl_process::PerProcess;
use anyccl_socket::{Ports, explain};
use parking_lot::Mutex;
use polling::{Events, Poller};

use crate::connection::PeerProcesses;
use crate::{Instant, Result};

/// Starts the thread when a communicator needs it. It ends with the last one.
#[derive(Default)]
pub struct ControlThread {
    running: PerProcess<Weak<Running>>,
    /// Those at which its communicators listen.
    pub(super) ports: PerProcess<Ports>,
}

/// Has the control thread give one communicator a turn, once that has started.
#[derive(Clone, Default)]
pub struct Waker(Arc<OnceLock<(Weak<Shared>, u32)>>);

/// Why a task runs.
#[derive(Default)]
pub(super) struct Readiness {
    /// The low halves of the keys of its descriptors that are ready.
    pub keys: Vec<u32>,
    /// Whether its waker was used.
    pub is_woken: bool,
}

/// What the tasks have in common.
pub(super) struct Common {
    pub processes: PeerProcesses,
    /// Whether they share their heartbeats, so that those which are idle give up their sockets.
    pub is_sharing: bool,
    /// When the thread last woke.
    pub now: Instant,
    /// When the tasks that rest next look for work. They do so together, to wake the thread once.
    pub next_look: Instant,
}

/// With more communicators than this, those that are idle give up their sockets and their memory.
pub const FEW_COMMUNICATORS: usize = 16;
/// A communicator of so many ranks has a dozen sockets or more. Those that are split from it would
/// have as many again, mostly to the same processes, so beside it no number of them counts as few.
const MANY_RANKS: u32 = 64;
const LOOK_EVERY: Duration = Duration::from_millis(100);

/// It must not block. It returns when to run again at the latest, or `None` once it has ended.
type Task = Box<dyn FnMut(Readiness, &mut Common) -> Option<Instant> + Send>;

/// Dropping it joins the thread, and drops the tasks that are still closing.
pub(super) struct Running {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    poller: Arc<Poller>,
    requests: Mutex<Requests>,
}

#[derive(Default)]
struct Requests {
    /// How many tasks there have been.
    count: u32,
    /// Each with its number, and the number of its communicator's ranks.
    new: Vec<(u32, u32, Task)>,
    woken: Vec<u32>,
    is_stopping: bool,
}

impl ControlThread {
    /// Adds the task that `make` returns for the thread's poller, and for a communicator of so many
    /// `ranks`. The high half of each key that it uses there must be the number that it is given.
    pub(super) fn spawn(
        &self,
        waker: &Waker,
        ranks: u32,
        make: impl FnOnce(Arc<Poller>, u32) -> Task,
    ) -> Result<Arc<Running>> {
        let mut known = self.running.lock();
        let running = known.upgrade().map_or_else(Running::start, Ok)?;
        *known = Arc::downgrade(&running);
        let shared = &running.shared;
        let mut requests = shared.requests.lock();
        requests.count += 1;
        let number = requests.count;
        (requests.new).push((number, ranks, make(shared.poller.clone(), number)));
        drop(requests);
        let _ = waker.0.set((Arc::downgrade(shared), number));
        waker.wake();
        Ok(running)
    }
}

impl Waker {
    /// Has the thread take a turn at once.
    pub fn wake(&self) {
        if let Some((shared, number)) = self.0.get()
            && let Some(shared) = shared.upgrade()
        {
            shared.requests.lock().woken.push(*number);
            // On Linux this cannot fail.
            let _ = shared.poller.notify();
        }
    }
}

impl Running {
    fn start() -> Result<Arc<Self>> {
        let poller = Poller::new().map_err(|error| explain("cannot make an epoll set", error))?;
        let shared = Arc::new(Shared {
            poller: Arc::new(poller),
            requests: Mutex::default(),
        });
        let own = shared.clone();
        let thread = Some(anyccl_host::spawn("anyccl-control", move || own.run())?);
        Ok(Arc::new(Self { shared, thread }))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.shared.requests.lock().is_stopping = true;
        let _ = self.shared.poller.notify();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Shared {
    fn run(&self) {
        let mut tasks = HashMap::<u32, (Task, Instant, u32)>::new();
        let mut events = Events::new();
        let mut common = Common {
            processes: PeerProcesses::default(),
            is_sharing: false,
            now: Instant::now(),
            next_look: Instant::now(),
        };
        loop {
            let deadline = tasks.values().map(|task| task.1).min();
            events.clear();
            // A failure is only an early wake-up.
            let _ = (self.poller).wait(&mut events, deadline.map(|at| at - Instant::now()));
            let now = Instant::now();
            let mut ready = BTreeMap::<_, Readiness>::new();
            let mut requests = self.requests.lock();
            if requests.is_stopping {
                return;
            }
            for (number, ranks, task) in requests.new.drain(..) {
                tasks.insert(number, (task, now, ranks));
            }
            for number in requests.woken.drain(..) {
                ready.entry(number).or_default().is_woken = true;
            }
            drop(requests);
            for key in events.iter().map(|event| event.key) {
                let own = ready.entry((key >> 32) as u32).or_default();
                own.keys.push(key as u32);
            }
            for (&number, _) in tasks.iter().filter(|(_, task)| task.1 <= now) {
                ready.entry(number).or_default();
            }
            let is_sharing = tasks.len() > FEW_COMMUNICATORS
                || tasks.len() > 1 && tasks.values().any(|task| task.2 >= MANY_RANKS);
            // The oldest runs first, so both ends of a connection choose a parent as the watcher.
            if is_sharing && !common.is_sharing {
                for &number in tasks.keys() {
                    ready.entry(number).or_default().is_woken = true;
                }
            }
            (common.is_sharing, common.now) = (is_sharing, now);
            if now >= common.next_look {
                common.next_look = now + LOOK_EVERY;
            }
            for (number, readiness) in ready {
                let Some((task, deadline, _)) = tasks.get_mut(&number) else {
                    continue;
                };
                // One communicator's panic must not silence the others.
                match catch_unwind(AssertUnwindSafe(|| task(readiness, &mut common))) {
                    Ok(Some(next)) => *deadline = next,
                    _ => {
                        common.processes.forget(number);
                        tasks.remove(&number);
                    }
                }
            }
        }
    }
}
