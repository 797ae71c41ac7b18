//! The threads that help the caller with a host device's large calls.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyccl_process::Backoff;
use parking_lot::Mutex;

/// How long a helper stays awake after a call. Calls come in runs, and a thread that wakes is often
/// put on a busy core, where it stays for milliseconds.
const LINGER: Duration = Duration::from_micros(900);
/// A helper that has been idle for this long ends, so that idle communicators have none.
const END_AFTER: Duration = Duration::from_secs(1);

type Closure<'a> = &'a (dyn Fn(usize) + Sync);

/// Its threads start as calls need them, and sleep between calls or end.
#[derive(Default)]
pub(crate) struct Pool(Mutex<Vec<Helper>>);

struct Helper {
    mailbox: Arc<Mailbox>,
    thread: JoinHandle<()>,
}

#[derive(Default)]
struct Mailbox {
    /// The helper keeps it locked while it runs the task.
    task: Mutex<Option<Closure<'static>>>,
    /// These two order nothing: the lock does, and the thread is joined.
    has_task: AtomicBool,
    stopping: AtomicBool,
}

/// Takes a task back from the helpers that have not begun it, and waits for the others.
struct Cancel<'a>(&'a [Helper]);

impl Pool {
    /// Runs `task(0)` on this thread, and meanwhile `task(1)` up to `task(count - 1)` on others.
    /// One that has not begun when `task(0)` returns, or that gets no thread, is left out.
    pub fn run(&self, count: usize, task: Closure<'_>) {
        let mut helpers = self.0.lock();
        for index in 1..count {
            if (helpers.get(index - 1)).is_some_and(|helper| !helper.thread.is_finished()) {
                continue;
            }
            let mailbox = Arc::new(Mailbox::default());
            let own = mailbox.clone();
            match anyccl_host::spawn("anyccl-helper", move || own.serve(index)) {
                Ok(thread) if index > helpers.len() => helpers.push(Helper { mailbox, thread }),
                Ok(thread) => helpers[index - 1] = Helper { mailbox, thread },
                Err(_) => break,
            }
        }
        let asked = Cancel(&helpers[..helpers.len().min(count.saturating_sub(1))]);
        // SAFETY: only the lifetime changes, and dropping `asked` ends every use.
        let erased = unsafe { std::mem::transmute::<Closure<'_>, Closure<'static>>(task) };
        for Helper { mailbox, thread } in asked.0 {
            *mailbox.task.lock() = Some(erased);
            mailbox.has_task.store(true, Relaxed);
            thread.thread().unpark();
        }
        if count > 0 {
            task(0);
        }
    }
}

impl Drop for Cancel<'_> {
    fn drop(&mut self) {
        for helper in self.0 {
            *helper.mailbox.task.lock() = None;
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for Helper { mailbox, thread } in self.0.get_mut().drain(..) {
            mailbox.stopping.store(true, Relaxed);
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

impl Mailbox {
    fn serve(&self, index: usize) {
        let mut backoff = Backoff::default();
        while !self.stopping.load(Relaxed) {
            if self.has_task.load(Relaxed) && self.has_task.swap(false, Relaxed) {
                let mut held = self.task.lock();
                if let Some(task) = held.take() {
                    task(index);
                }
            } else if backoff.waited() > END_AFTER {
                return;
            } else if backoff.waited() > LINGER {
                // A wake-up since the loads above makes this return at once.
                thread::park_timeout(END_AFTER);
                continue;
            } else {
                backoff.pause();
                continue;
            }
            backoff.reset();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::sync::atomic::AtomicUsize;

    use super::*;

    #[test]
    fn tasks_run_side_by_side_and_have_ended_on_return() {
        let pool = Pool::default();
        for count in [3, 1, 5, 2] {
            let together = Barrier::new(count);
            let sum = AtomicUsize::new(0);
            pool.run(count, &|index| {
                together.wait();
                thread::sleep(Duration::from_millis(index as u64));
                sum.fetch_add(1 << index, Relaxed);
            });
            assert_eq!(sum.into_inner(), (1 << count) - 1);
        }
    }

    #[test]
    fn a_task_that_was_taken_back_never_runs() {
        let pool = Pool::default();
        let running = AtomicUsize::new(0);
        let late = AtomicBool::new(false);
        for round in 1..2000 {
            running.store(round, Relaxed);
            pool.run(3, &|_| {
                late.fetch_or(running.load(Relaxed) != round, Relaxed);
            });
        }
        drop(pool);
        assert!(!late.into_inner());
    }
}
