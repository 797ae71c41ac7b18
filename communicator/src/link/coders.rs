//! Threads that compress and restore chunks, while the thread that pumps a link keeps its wire busy.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use anyccl_host::{Error, ErrorKind, Result};
use anyccl_proxy::Coding;
use parking_lot::{Condvar, Mutex};

/// A shorter chunk is coded in less time than a thread takes to wake.
const SMALLEST_SHARED: usize = 64 << 10;
/// A coder that has been idle for this long ends, so that idle communicators have none.
const END_AFTER: Duration = Duration::from_secs(1);

type Outcome = Result<Option<usize>>;
/// Whoever does the work keeps it locked.
type Task = Arc<Mutex<Stage>>;

enum Stage {
    Waiting(Box<dyn FnOnce() -> Outcome + Send>),
    Done(Outcome),
    /// It was cancelled, or has panicked.
    Gone,
}

/// They start with a long chunk, and dropping it joins them.
pub(super) struct Coders {
    pub count: u32,
    inbox: Arc<Inbox>,
}

#[derive(Default)]
struct Inbox {
    state: Mutex<State>,
    filled: Condvar,
}

#[derive(Default)]
struct State {
    tasks: VecDeque<Task>,
    threads: Vec<JoinHandle<()>>,
    /// How many of those will look for another task.
    running: u32,
    is_closed: bool,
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
        let is_shared = bytes >= SMALLEST_SHARED && !is_alone && self.share(&task);
        Box::new(Ticket { task, is_shared })
    }

    /// Returns whether there is a coder to take it.
    fn share(&self, task: &Task) -> bool {
        let mut state = self.inbox.state.lock();
        while state.running < self.count
            && let inbox = self.inbox.clone()
            && let Ok(thread) = anyccl_host::spawn("anyccl-codec", move || inbox.serve())
        {
            state.threads.retain(|other| !other.is_finished());
            state.threads.push(thread);
            state.running += 1;
        }
        if state.running == 0 {
            return false;
        }
        state.tasks.push_back(task.clone());
        drop(state);
        self.inbox.filled.notify_one();
        true
    }
}

impl Drop for Coders {
    fn drop(&mut self) {
        let mut state = self.inbox.state.lock();
        state.is_closed = true;
        let threads = std::mem::take(&mut state.threads);
        drop(state);
        self.inbox.filled.notify_all();
        threads.into_iter().for_each(|thread| _ = thread.join());
    }
}

impl Inbox {
    fn serve(&self) {
        loop {
            let mut state = self.state.lock();
            let is_idle = |state: &mut State| state.tasks.is_empty() && !state.is_closed;
            self.filled.wait_while_for(&mut state, is_idle, END_AFTER);
            let Some(task) = state.tasks.pop_front() else {
                state.running -= 1;
                return;
            };
            drop(state);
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
