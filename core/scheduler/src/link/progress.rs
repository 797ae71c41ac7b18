//! The threads that poll a rank's pumps. They never call a device: under PyTorch such a call can
//! wait for the very kernel that waits for them.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyccl_host::Result;
use anyccl_process::Backoff;
use parking_lot::RwLock;

use super::end::End;
use super::flow::Wire;
use super::pump::{Poll, Pump, sleep};
use super::set::Links;

/// Dropping it joins the threads and disconnects the pumps.
pub(crate) struct Progress {
    links: Arc<Links>,
    /// The most threads that are worth having. They start as links need them.
    budget: usize,
    workers: Vec<(Arc<Worker>, JoinHandle<()>)>,
}

#[derive(Default)]
struct Worker {
    pumps: RwLock<Vec<Arc<Pump>>>,
    /// It orders nothing: the thread is joined.
    stopping: AtomicBool,
}

/// How long a thread with no work stays awake, since calls tend to come in runs.
const LINGER: Duration = Duration::from_micros(100);

impl Progress {
    pub fn new(links: Arc<Links>, budget: u32) -> Self {
        Self {
            links,
            budget: budget.max(1) as usize,
            workers: Vec::new(),
        }
    }

    /// Makes the pump of a new end, and gives it to the next thread in turn.
    pub fn add(&mut self, end: Arc<End>, wire: Wire) -> Result<Arc<Pump>> {
        let index = self.links.pumps.read().len() % self.budget;
        if index == self.workers.len() {
            let worker = Arc::new(Worker::default());
            let own = worker.clone();
            let links = self.links.clone();
            let thread = anyccl_host::spawn("anyccl-progress", move || own.run(&links))?;
            self.workers.push((worker, thread));
        }
        let (worker, thread) = &self.workers[index];
        let pump = Arc::new(Pump::new(end, wire, thread.thread().clone())?);
        worker.pumps.write().push(pump.clone());
        Ok(pump)
    }

    /// Ends the threads, which lets go of their pumps.
    pub fn stop(&mut self) {
        for (worker, thread) in &self.workers {
            worker.stopping.store(true, Relaxed);
            thread.thread().unpark();
        }
        for (_, thread) in self.workers.drain(..) {
            let _ = thread.join();
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.stop();
        self.links.stop_pumps();
    }
}

impl Worker {
    fn run(&self, links: &Links) {
        let state = &*links.state;
        // Links are not equally busy, so a thread that has to wait polls any pump, a new one each time.
        let mut next = 0;
        let mut helps = || {
            let all = links.pumps.read();
            next = if next + 1 < all.len() { next + 1 } else { 0 };
            let moved = all.get(next).filter(|pump| pump.poll(state) == Poll::Moved);
            moved.inspect(|pump| pump.was_helped.store(true, Relaxed));
            moved.is_some()
        };
        // A link that other threads keep moving is busy, so its own thread must not park.
        let was_helped = || {
            let own = self.pumps.read();
            (own.iter()).any(|p| p.was_helped.load(Relaxed) && p.was_helped.swap(false, Relaxed))
        };
        let mut backoff = Backoff::default();
        while !self.stopping.load(Relaxed) && !state.has_failed() {
            let poll = self.pumps.read().iter().map(|pump| pump.poll(state)).max();
            match poll.unwrap_or(Poll::Idle) {
                Poll::Moved => backoff.reset(),
                _ if was_helped() || helps() => backoff.reset(),
                Poll::Idle if backoff.waited() > LINGER => {
                    // A wake-up since the polls above makes this return at once.
                    thread::park();
                    backoff.reset();
                }
                _ => backoff.pause_with(|time| sleep(self.pumps.read().iter(), time)),
            }
        }
    }
}
