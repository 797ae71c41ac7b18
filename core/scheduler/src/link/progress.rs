//! The threads that poll a rank's pumps. They never call a device: under PyTorch such a call can
//! wait for the very kernel that waits for them.
//!
//! Only as many are *active* as there is work for. They divide the pumps among them, and the first
//! one sets their number from the time that they spend on work, as opposed to waiting.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyccl_host::Result;
use anyccl_planner::THREAD_BYTES;
use anyccl_process::Backoff;
use parking_lot::Mutex;

use super::pump::{Poll, sleep};
use super::set::Links;

/// Dropping it joins the threads and disconnects the pumps.
pub(crate) struct Progress(Arc<Workers>);

/// The atomics order nothing: a thread is unparked or joined after they are raised.
struct Workers {
    links: Arc<Links>,
    /// The most threads that are worth having. They start as work needs them.
    budget: usize,
    threads: Mutex<Vec<JoinHandle<()>>>,
    /// The threads after so many are parked.
    active: AtomicUsize,
    /// The time that all have worked in this window.
    busy_nanoseconds: AtomicU64,
    stopping: AtomicBool,
}

/// How long the first thread stays awake with no work, since calls tend to come in runs.
const LINGER: Duration = Duration::from_micros(100);
/// A round of polls that takes longer has done work, if only on a part of a message.
const IDLE_ROUND: Duration = Duration::from_micros(4);
/// The number of active threads rises after each such time, or falls by one.
const WINDOW: Duration = Duration::from_micros(500);
/// The share of its time that a thread can work before chunks have to wait for it.
const FULL_LOAD: f64 = 0.4;

impl Progress {
    pub fn new(links: Arc<Links>, budget: u32) -> Self {
        Self(Arc::new(Workers {
            links,
            budget: budget.max(1) as usize,
            threads: Mutex::default(),
            active: AtomicUsize::new(1),
            busy_nanoseconds: AtomicU64::new(0),
            stopping: AtomicBool::new(false),
        }))
    }

    /// Must succeed before the rank gets a pump.
    pub fn start(&self) -> Result<()> {
        self.0.activate(1)
    }

    /// Must follow new demand on the pumps, for so many bytes.
    pub fn wake(&self, bytes: u64) {
        // The first thread exists, and can do all the work.
        let _ = self.0.activate((bytes / THREAD_BYTES) as usize);
    }

    /// Ends the threads, until it is started again.
    pub fn stop(&self) {
        self.0.stopping.store(true, Relaxed);
        let threads = std::mem::take(&mut *self.0.threads.lock());
        threads.iter().for_each(|each| each.thread().unpark());
        threads.into_iter().for_each(|each| _ = each.join());
        self.0.active.store(1, Relaxed);
        self.0.stopping.store(false, Relaxed);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.stop();
        self.0.links.stop_pumps();
    }
}

impl Workers {
    /// Wakes the active threads, and makes them at least so many if that is of any use.
    fn activate(self: &Arc<Self>, count: usize) -> Result<()> {
        let count = match count.min(self.budget) {
            0 | 1 => 1,
            count => count.min(self.links.pumps.read_recursive().len()),
        };
        let mut threads = self.threads.lock();
        let mut started = Ok(());
        while threads.len() < count && started.is_ok() && !self.stopping.load(Relaxed) {
            let (own, index) = (self.clone(), threads.len());
            let thread = anyccl_host::spawn("anyccl-progress", move || own.run(index));
            started = thread.map(|thread| threads.push(thread));
        }
        let count = count.min(threads.len());
        let active = self.active.fetch_max(count, Relaxed).max(count);
        (threads.iter().take(active)).for_each(|each| each.thread().unpark());
        started
    }

    fn run(self: Arc<Self>, index: usize) {
        let mut backoff = Backoff::default();
        let mut window = Instant::now();
        let mut turn = index;
        while !self.stopping.load(Relaxed) && !self.links.state.has_failed() {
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
                let count = self.links.pumps.read().len();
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
                    thread::park();
                    backoff.reset();
                    window = Instant::now();
                }
                _ => backoff.pause_with(|time| {
                    let pumps = self.links.pumps.read();
                    sleep(pumps.iter().skip(index).step_by(active), time);
                }),
            }
            if index == 0 && now - window > WINDOW {
                self.adapt(now - std::mem::replace(&mut window, now));
            }
        }
    }

    /// Polls every `step`th pump from `first` on.
    fn poll(&self, first: usize, step: usize) -> Poll {
        let pumps = self.links.pumps.read();
        let polls =
            (pumps.iter().skip(first).step_by(step)).map(|pump| pump.poll(&self.links.state));
        polls.fold(Poll::Idle, Poll::max)
    }

    /// Sets the number of active threads, at the end of a window. Only the first thread lowers it.
    fn adapt(self: &Arc<Self>, window: Duration) {
        let busy = Duration::from_nanos(self.busy_nanoseconds.swap(0, Relaxed));
        let needed = (busy.div_duration_f64(window) / FULL_LOAD) as usize + 1;
        let active = self.active.load(Relaxed);
        if needed < active {
            self.active.fetch_sub(1, Relaxed);
        } else if needed.min(self.budget) > active {
            let _ = self.activate(needed);
        }
    }
}
