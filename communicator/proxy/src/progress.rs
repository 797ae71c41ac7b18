//! The threads that poll a rank's pumps. They never call a device: under PyTorch such a call can
//! wait for the very kernel that waits for them.
//!
//! Only as many are *active* as there is work for. They divide the pumps among them, and the first
//! one sets their number from the time that they spend on work, as opposed to waiting. They poll only
//! the pumps that calls have lately used, and end once there are none.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyccl_host::Result;
use anyccl_planner::THREAD_BYTES;
use anyccl_process::Backoff;
use anyccl_scheduler::{End, Poll, Pump as _, sleep};
use parking_lot::{Mutex, RwLock};

use crate::pump::Pump;
use crate::set::Pumps;

/// A rank's progress threads. Dropping it joins the threads and disconnects the pumps.
pub struct Progress(Arc<Workers>);

/// The atomics order nothing: a thread is unparked or joined after they are raised.
struct Workers {
    pumps: Arc<Pumps>,
    /// The most threads that are worth having. They start as work needs them.
    budget: usize,
    threads: Mutex<Threads>,
    /// It changes only while `threads` is locked.
    polled: RwLock<Vec<Arc<Pump>>>,
    /// The threads after so many are parked.
    active: AtomicUsize,
    /// The time that all have worked in this window.
    busy_nanoseconds: AtomicU64,
    /// A thread ends when this is no longer what it started with.
    generation: AtomicU64,
}

#[derive(Default)]
struct Threads {
    running: Vec<JoinHandle<()>>,
    /// Those of the last generation, which have yet to be joined.
    ending: Vec<JoinHandle<()>>,
    sweeps: u64,
}

/// How long the first thread stays awake with no work, since calls tend to come in runs.
const LINGER: Duration = Duration::from_micros(100);
/// A pump that has been idle from one sweep to the next is no longer polled.
const SWEEP_EVERY: Duration = Duration::from_millis(500);
/// A round of polls that takes longer has done work, if only on a part of a message.
const IDLE_ROUND: Duration = Duration::from_micros(4);
/// The number of active threads rises after each such time, or falls by one.
const WINDOW: Duration = Duration::from_micros(500);
/// The share of its time that a thread can work before chunks have to wait for it.
const FULL_LOAD: f64 = 0.4;

impl Progress {
    /// It has no thread yet, and never more than `budget`, or one.
    pub fn new(pumps: Arc<Pumps>, budget: u32) -> Self {
        Self(Arc::new(Workers {
            pumps,
            budget: budget.max(1) as usize,
            threads: Mutex::default(),
            polled: RwLock::default(),
            active: AtomicUsize::new(1),
            busy_nanoseconds: AtomicU64::new(0),
            generation: AtomicU64::new(0),
        }))
    }

    /// Must follow new demand on these ends, for so many bytes.
    pub fn wake<'a>(&self, ends: impl Iterator<Item = &'a End>, bytes: u64) -> Result<()> {
        let workers = &self.0;
        let mut threads = workers.threads.lock();
        let mut is_new = false;
        for pump in ends.filter_map(|end| workers.pumps.of(end)) {
            is_new |= pump.wanted_at.load(Relaxed) == 0;
            pump.wanted_at.store(threads.sweeps + 1, Relaxed);
        }
        if is_new {
            workers.list_wanted_pumps();
        }
        let started = workers.activate(&mut threads, (bytes / THREAD_BYTES) as usize);
        // The first thread can do all the work.
        if threads.running.is_empty() {
            started
        } else {
            Ok(())
        }
    }

    /// Ends the threads until it is woken again, and forgets all pumps, which must have no work.
    pub fn clear(&self) {
        self.stop();
        self.0.pumps.clear();
    }

    fn stop(&self) {
        let mut threads = self.0.threads.lock();
        self.0.end(&mut threads);
        let ending = std::mem::take(&mut threads.ending);
        drop(threads);
        ending.into_iter().for_each(|each| _ = each.join());
        self.0.polled.write().clear();
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.stop();
        self.0.pumps.all().iter().for_each(|pump| pump.stop());
    }
}

impl Workers {
    /// Wakes the active threads, and makes them at least so many if that is of any use.
    fn activate(self: &Arc<Self>, threads: &mut Threads, count: usize) -> Result<()> {
        let count = match count.min(self.budget) {
            0 | 1 => 1,
            count => count.min(self.polled.read_recursive().len()),
        };
        let threads = &mut threads.running;
        let mut started = Ok(());
        while threads.len() < count && started.is_ok() {
            let (own, index) = (self.clone(), threads.len());
            let generation = self.generation.load(Relaxed);
            let thread = anyccl_host::spawn("anyccl-progress", move || own.run(index, generation));
            started = thread.map(|thread| threads.push(thread));
        }
        let count = count.min(threads.len());
        let active = self.active.fetch_max(count, Relaxed).max(count);
        (threads.iter().take(active)).for_each(|each| each.thread().unpark());
        started
    }

    fn end(&self, threads: &mut Threads) {
        self.generation.fetch_add(1, Relaxed);
        self.active.store(1, Relaxed);
        (threads.running.iter()).for_each(|each| each.thread().unpark());
        threads.ending.retain(|each| !each.is_finished());
        threads.ending.append(&mut threads.running);
    }

    /// They keep the order in which they were made, so that neighbouring links go to different threads.
    fn list_wanted_pumps(&self) {
        let mut pumps = self.pumps.all();
        pumps.retain(|pump| pump.wanted_at.load(Relaxed) != 0);
        *self.polled.write() = pumps;
    }

    /// Stops polling the pumps that have long been idle, and ends the threads if none is left.
    fn sweep(&self, generation: u64) {
        let mut threads = self.threads.lock();
        if self.generation.load(Relaxed) != generation {
            return;
        }
        let (mut has_changed, mut is_needed) = (false, false);
        for pump in self.polled.read().iter() {
            // Demand that this poll misses is followed by a `wake`.
            let is_idle =
                pump.wanted_at.load(Relaxed) <= threads.sweeps && pump.poll() == Poll::Idle;
            if is_idle {
                pump.wanted_at.store(0, Relaxed);
            }
            (has_changed, is_needed) = (has_changed | is_idle, is_needed | !is_idle);
        }
        threads.sweeps += 1;
        if has_changed {
            self.list_wanted_pumps();
        }
        if !is_needed {
            self.end(&mut threads);
        }
    }

    fn run(self: Arc<Self>, index: usize, generation: u64) {
        let mut backoff = Backoff::default();
        let mut window = Instant::now();
        let mut swept = window;
        let mut turn = index;
        while self.generation.load(Relaxed) == generation && !self.pumps.state.has_failed() {
            let active = self.active.load(Relaxed);
            if index >= active {
                // A wake-up since the load makes this return at once.
                thread::park();
                backoff.reset();
                continue;
            }
            let start = Instant::now();
            let mut poll = self.poll(index, active);
            // Links are not equally busy, so a thread that has to wait polls another each time.
            if poll != Poll::Moved && active > 1 {
                turn += 1;
                let count = self.polled.read().len().max(1);
                poll = poll.max(self.poll(turn % count, count));
            }
            let now = Instant::now();
            if now - start > IDLE_ROUND {
                (self.busy_nanoseconds).fetch_add((now - start).as_nanos() as u64, Relaxed);
            }
            let has_lingered = index == 0 && poll == Poll::Idle && backoff.waited() > LINGER;
            match poll {
                Poll::Moved => backoff.reset(),
                _ if has_lingered && self.poll(0, 1) == Poll::Idle => {
                    self.active.store(1, Relaxed);
                    // A wake-up since the polls makes this return at once.
                    thread::park_timeout(SWEEP_EVERY);
                    backoff.reset();
                    window = Instant::now();
                }
                _ => backoff.pause_with(|time| {
                    let pumps = self.polled.read();
                    let own = pumps.iter().skip(index).step_by(active);
                    sleep(own.map(Arc::as_ref), time);
                }),
            }
            if index == 0 && now - window > WINDOW {
                self.adapt(now - std::mem::replace(&mut window, now), generation);
            }
            if index == 0 && now - swept > SWEEP_EVERY {
                swept = now;
                self.sweep(generation);
            }
        }
    }

    /// Polls every `step`th pump from `first` on.
    fn poll(&self, first: usize, step: usize) -> Poll {
        let pumps = self.polled.read();
        let polls = (pumps.iter().skip(first).step_by(step)).map(|pump| pump.poll());
        polls.fold(Poll::Idle, Poll::max)
    }

    /// Sets the number of active threads, at the end of a window. Only the first thread lowers it.
    fn adapt(self: &Arc<Self>, window: Duration, generation: u64) {
        let busy = Duration::from_nanos(self.busy_nanoseconds.swap(0, Relaxed));
        let needed = (busy.div_duration_f64(window) / FULL_LOAD) as usize + 1;
        let active = self.active.load(Relaxed);
        if needed < active {
            // `end` may have lowered it meanwhile.
            let _ = (self.active).compare_exchange(active, active - 1, Relaxed, Relaxed);
        } else if needed.min(self.budget) > active
            && let threads = &mut *self.threads.lock()
            && self.generation.load(Relaxed) == generation
        {
            let _ = self.activate(threads, needed);
        }
    }
}
