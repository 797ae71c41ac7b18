//! The threads that turn a communicator's pumps. They never call a device: under PyTorch such a
//! call can wait for the very kernel that waits for them.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::RwLock;

use super::flow::Wire;
use super::pump::Turn;
use super::{End, Pump};
use crate::Result;
use crate::backoff::Backoff;
use crate::communicator::Condition;

pub(crate) struct Progress {
    condition: Arc<Condition>,
    /// The most threads that are worth having. They start as links need them.
    budget: usize,
    workers: Vec<(Arc<Worker>, JoinHandle<()>)>,
    /// The pumps of all workers.
    all: Arc<Pumps>,
}

type Pumps = RwLock<Vec<Arc<Pump>>>;

#[derive(Default)]
struct Worker {
    pumps: Pumps,
    /// Orders nothing: the thread is joined.
    stopping: AtomicBool,
}

/// How long a thread with no work stays awake, since calls tend to come in runs.
const LINGER: Duration = Duration::from_micros(100);

impl Progress {
    pub(super) fn new(condition: Arc<Condition>, budget: u32) -> Self {
        Self {
            condition,
            budget: budget.max(1) as usize,
            workers: Vec::new(),
            all: Arc::default(),
        }
    }

    /// Wakes the thread that turns `pump`, after its end's demand has grown.
    pub fn wake(&self, pump: &Pump) {
        self.workers[pump.worker].1.thread().unpark();
    }

    pub(super) fn adopt(&mut self, end: Arc<End>, wire: Wire) -> Result<Arc<Pump>> {
        let index = self.all.read().len() % self.budget;
        if index == self.workers.len() {
            let worker = Arc::new(Worker::default());
            let (own, condition, all) = (worker.clone(), self.condition.clone(), self.all.clone());
            let thread = anyccl_host::spawn("anyccl-progress", move || own.run(&condition, &all))?;
            self.workers.push((worker, thread));
        }
        let pump = Arc::new(Pump::new(end, wire, index)?);
        self.workers[index].0.pumps.write().push(pump.clone());
        self.all.write().push(pump.clone());
        Ok(pump)
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        for (worker, thread) in &self.workers {
            worker.stopping.store(true, Relaxed);
            thread.thread().unpark();
        }
        for (_, thread) in self.workers.drain(..) {
            let _ = thread.join();
        }
    }
}

impl Worker {
    fn run(&self, condition: &Condition, all: &Pumps) {
        // Links are not equally busy, so a thread that has to wait turns any pump, a new one each time.
        let mut next = 0;
        let mut helps = || {
            let all = all.read();
            next = if next + 1 < all.len() { next + 1 } else { 0 };
            let moved = all.get(next).filter(|p| p.turn(condition) == Turn::Moved);
            if let Some(pump) = moved {
                pump.was_helped.store(true, Relaxed);
            }
            moved.is_some()
        };
        // A link that helpers keep moving is busy, and its own thread must not doze off.
        let was_helped = || {
            let own = self.pumps.read();
            (own.iter()).any(|p| p.was_helped.load(Relaxed) && p.was_helped.swap(false, Relaxed))
        };
        let mut backoff = Backoff::default();
        while !self.stopping.load(Relaxed) && !condition.has_failed() {
            let turn = self
                .pumps
                .read()
                .iter()
                .map(|pump| pump.turn(condition))
                .max();
            match turn.unwrap_or(Turn::Idle) {
                Turn::Moved => backoff.reset(),
                _ if was_helped() || helps() => backoff.reset(),
                Turn::Idle if backoff.waited() > LINGER => {
                    // A wake-up since the turns above makes this return at once.
                    thread::park();
                    backoff.reset();
                }
                _ => backoff.pause_with(|time| sleep(self.pumps.read().iter(), time)),
            }
        }
    }
}

/// Sleeps until the network has something for one of the pumps, for at most `time`.
pub(crate) fn sleep<'a>(pumps: impl Iterator<Item = &'a Arc<Pump>>, time: Duration) {
    // If a connection closes meanwhile, the sleep is cut short or runs its full time.
    let wakeups = pumps.filter_map(|pump| pump.wakeup());
    anyccl_socket::sleep_on(wakeups.map(|each| (each.descriptor, each.events)), time);
}
