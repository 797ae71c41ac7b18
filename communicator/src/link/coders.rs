//! Threads that compress and restore chunks, while the thread that pumps a link keeps its wire busy.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use anyccl_host::{Error, ErrorKind, Result};
use anyccl_scheduler::Coding;
use parking_lot::{Condvar, Mutex};

/// A shorter chunk is coded in less time than a thread takes to wake.
const SMALLEST_SHARED: usize = 64 << 10;

type Outcome = Result<Option<usize>>;
/// Whoever does the work keeps it locked.
type Task = Arc<Mutex<Stage>>;

enum Stage {
    Waiting(Box<dyn FnOnce() -> Outcome + Send>),
    Done(Outcome),
    /// It was cancelled, or has panicked.
    Gone,
}

/// They start with the first long chunk, and dropping it joins them.
pub(super) struct Coders {
    pub count: u32,
    threads: OnceLock<Vec<JoinHandle<()>>>,
    inbox: Arc<Inbox>,
}

#[derive(Default)]
struct Inbox {
    /// A `None` ends a thread.
    tasks: Mutex<VecDeque<Option<Task>>>,
    filled: Condvar,
}

struct Ticket {
    task: Task,
    /// Whether a coder will get to it.
    is_shared: bool,
}

impl Coders {
    pub fn new(count: u32) -> Self {
        Self {
            count,
            threads: OnceLock::new(),
            inbox: Arc::default(),
        }
    }

    /// Has a coder do `work` on so many bytes. Whoever polls the result does it instead if it is
    /// short, or if that thread has no other chunk to move meanwhile.
    pub fn start(
        &self,
        bytes: usize,
        is_alone: bool,
        work: impl FnOnce() -> Outcome + Send + 'static,
    ) -> Box<dyn Coding> {
        let task = Arc::new(Mutex::new(Stage::Waiting(Box::new(work))));
        let is_shared = bytes >= SMALLEST_SHARED
            && !is_alone
            && !self.threads.get_or_init(|| self.spawn()).is_empty();
        if is_shared {
            self.inbox.push(Some(task.clone()));
        }
        Box::new(Ticket { task, is_shared })
    }

    fn spawn(&self) -> Vec<JoinHandle<()>> {
        let threads = (0..self.count).filter_map(|_| {
            let inbox = self.inbox.clone();
            anyccl_host::spawn("anyccl-codec", move || inbox.serve()).ok()
        });
        threads.collect()
    }
}

impl Drop for Coders {
    fn drop(&mut self) {
        let threads = self.threads.take().unwrap_or_default();
        threads.iter().for_each(|_| self.inbox.push(None));
        threads.into_iter().for_each(|thread| _ = thread.join());
    }
}

impl Inbox {
    fn push(&self, task: Option<Task>) {
        self.tasks.lock().push_back(task);
        self.filled.notify_one();
    }

    fn serve(&self) {
        loop {
            let mut tasks = self.tasks.lock();
            self.filled.wait_while(&mut tasks, |tasks| tasks.is_empty());
            let Some(Some(task)) = tasks.pop_front() else {
                return;
            };
            drop(tasks);
            task.lock().run();
        }
    }
}

impl Stage {
    fn run(&mut self) {
        *self = match std::mem::replace(self, Self::Gone) {
            Self::Waiting(work) => Self::Done(work()),
            other => other,
        };
    }
}

impl Coding for Ticket {
    fn poll(&mut self) -> Option<Outcome> {
        let mut stage = self.task.try_lock()?;
        if !self.is_shared {
            stage.run();
        }
        match &*stage {
            Stage::Waiting(_) => None,
            Stage::Done(outcome) => Some(outcome.clone()),
            Stage::Gone => Some(Err(Error::new(ErrorKind::Internal, "the codec panicked"))),
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        *self.task.lock() = Stage::Gone;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;
    use std::sync::atomic::Ordering::Relaxed;
    use std::sync::mpsc::channel;
    use std::thread::{current, sleep};
    use std::time::Duration;

    use super::*;

    fn wait(mut coding: Box<dyn Coding>) -> Outcome {
        std::iter::repeat_with(|| coding.poll())
            .flatten()
            .next()
            .unwrap()
    }

    #[test]
    fn only_a_long_chunk_among_others_goes_to_a_coder_if_there_is_one() {
        let is_elsewhere = |count, bytes, is_alone| {
            let (coders, here) = (Coders::new(count), current().id());
            wait(coders.start(bytes, is_alone, move || {
                Ok((current().id() != here).then_some(1))
            })) != Ok(None)
        };
        assert!(is_elsewhere(2, SMALLEST_SHARED, false));
        assert!(!is_elsewhere(2, SMALLEST_SHARED - 1, false));
        assert!(!is_elsewhere(2, SMALLEST_SHARED, true));
        assert!(!is_elsewhere(0, SMALLEST_SHARED, false));
    }

    #[test]
    fn a_drop_waits_for_running_work_and_cancels_waiting_work() {
        let coders = Coders::new(1);
        let [has_ended, has_run] = [(); 2].map(|()| Arc::new(AtomicBool::new(false)));
        let (started, starts) = channel();
        let (go, gate) = channel();
        let flag = has_ended.clone();
        let running = coders.start(SMALLEST_SHARED, false, move || {
            started.send(()).unwrap();
            gate.recv().unwrap();
            sleep(Duration::from_millis(20));
            flag.store(true, Relaxed);
            Ok(None)
        });
        starts.recv().unwrap();
        let flag = has_run.clone();
        drop(coders.start(SMALLEST_SHARED, false, move || {
            Ok(flag.swap(true, Relaxed).then_some(1))
        }));
        go.send(()).unwrap();
        drop(running);
        assert!(has_ended.load(Relaxed));
        drop(coders);
        assert!(!has_run.load(Relaxed));
    }

    #[test]
    fn a_panic_in_a_coder_is_an_error() {
        let coders = Coders::new(1);
        assert!(wait(coders.start(SMALLEST_SHARED, false, || panic!("on purpose"))).is_err());
    }
}
