//! The work of one group, and the threads on which it runs.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyccl::{Call, Cancel, Communicator, Device, Error, Group, Result, Stream};

use crate::comm::{Comm, Job};
use crate::status::{Code, invalid_usage, without_panic};

#[derive(Default)]
pub struct Batch {
    work: Work,
    /// Freeing device memory waits for the whole device, which another communicator may hold up
    /// until it is aborted too. So nothing is freed before the group ends.
    aborted: Vec<Arc<Comm>>,
    destroyed: Vec<Arc<Comm>>,
    spoiled: Option<Error>,
    waits_if_alone: bool,
}

/// A join, split or finalize: something that blocks a thread until peers have done their part.
pub struct Task {
    /// Tasks of one communicator run in order, and those of different ones side by side.
    pub comm: Arc<Comm>,
    /// The communicator that it makes, which for a join is `comm` itself.
    pub makes: Option<Arc<Comm>>,
    pub run: Box<Body>,
}

type Body = dyn FnOnce(&Cancel) -> Result<()> + Send;

impl Batch {
    /// Adds a call on `core`, which `comm` stands for.
    ///
    /// # Safety
    ///
    /// The stream and the call's buffers must stay valid until the call has run.
    #[inline]
    pub unsafe fn add_call(
        &mut self,
        comm: Arc<Comm>,
        core: &Communicator,
        call: Call<'static>,
        stream: Stream,
    ) -> Result<()> {
        let work = &mut self.work;
        // SAFETY: the caller's promise.
        unsafe { work.calls.add_on(core, call, stream) }?;
        work.blocking |= comm.blocking || stream == PER_THREAD_STREAM;
        if !comm.blocking && !work.callers.iter().any(|other| Arc::ptr_eq(other, &comm)) {
            work.runs_on_host |= core.device().is_host();
            work.device = Some(core.device().clone());
            work.callers.push(comm);
        }
        Ok(())
    }

    pub fn add_task(&mut self, task: Task) {
        self.work.blocking |= task.comm.blocking;
        self.work.tasks.push(task);
    }

    pub fn add_finalized(&mut self, core: Communicator, comm: Arc<Comm>) {
        self.work.blocking |= comm.blocking;
        self.work.finalized.push(Task {
            comm,
            makes: None,
            run: Box::new(move |_| core.finalize()),
        });
    }

    pub fn add_aborted(&mut self, comm: Arc<Comm>) {
        self.aborted.push(comm);
    }

    pub fn add_destroyed(&mut self, comm: Arc<Comm>) {
        self.destroyed.push(comm);
    }

    /// Makes the batch end with `error` instead of running its calls and tasks.
    pub fn spoil(&mut self, error: &Error) {
        self.spoiled.get_or_insert_with(|| error.clone());
    }

    #[inline]
    pub fn launch(self) -> Result<Code> {
        self.finish(Work::launch)
    }

    /// Has the batch wait for new links instead of being in progress, unless it is in a group.
    pub fn wait_if_alone(&mut self) {
        self.waits_if_alone = true;
    }

    /// Launches a call that is in no group.
    #[inline]
    pub fn launch_alone(mut self) -> Result<Code> {
        self.work.blocking |= self.waits_if_alone;
        self.launch()
    }

    /// Predicts how long the calls would take, and drops them.
    pub fn estimate(mut self) -> Result<Duration> {
        if self.work.has_tasks() {
            self.spoil(&invalid_usage("only communication can be simulated"));
        }
        self.finish(|work| Ok(work.calls.estimate()))
    }

    #[inline]
    fn finish<T>(self, consume: impl FnOnce(Work) -> Result<T>) -> Result<T> {
        let outcome = match self.spoiled {
            None => consume(self.work),
            Some(error) => {
                self.work.abandon(&error);
                Err(error)
            }
        };
        // A failed communicator holds its stream, and so perhaps the work of the others.
        let mut destroyed = self.destroyed;
        destroyed.sort_by_cached_key(|comm| comm.query(Communicator::has_failed) != Ok(true));
        let destroyed = destroyed.iter().map(|comm| comm.destroy());
        let destroyed = destroyed.fold(Ok(()), Result::and);
        self.aborted.iter().for_each(|comm| comm.release());
        outcome.and_then(|value| destroyed.map(|()| value))
    }
}

/// CUDA's and HIP's name for the calling thread's own stream, which no other thread can use.
const PER_THREAD_STREAM: Stream = Stream(2);

#[derive(Default)]
struct Work {
    calls: Group<'static>,
    /// The non-blocking communicators among those with calls.
    callers: Vec<Arc<Comm>>,
    /// The device of one of them. Without a current one, a vendor's library opens the host's first.
    device: Option<Device>,
    /// These run before the calls.
    tasks: Vec<Task>,
    /// These run after the calls.
    finalized: Vec<Task>,
    /// Whether something in it needs it to be over when the group's end returns.
    blocking: bool,
    /// A CPU rank's call runs where it is launched, and so waits for peers.
    runs_on_host: bool,
}

impl Work {
    #[inline]
    fn launch(self) -> Result<Code> {
        let may_wait = || self.runs_on_host || !self.calls.is_connected();
        if !self.has_tasks() && (self.blocking || self.callers.is_empty() || !may_wait()) {
            return enqueue(self.calls).map(Code::from);
        }
        self.launch_as_job()
    }

    fn has_tasks(&self) -> bool {
        !self.tasks.is_empty() || !self.finalized.is_empty()
    }

    fn launch_as_job(self) -> Result<Code> {
        let job = Arc::new(Job {
            in_background: !self.blocking,
            cancel: Cancel::default(),
            callers: self.callers,
        });
        // What is made comes first, so that a split's child is ready by the time its parent is.
        let made = self.tasks.iter().filter_map(|task| task.makes.clone());
        let made: Vec<_> = made.collect();
        let used = self.tasks.iter().chain(&self.finalized);
        let used = used.map(|task| &task.comm).chain(&job.callers);
        let comms: Vec<_> = made.iter().chain(used).cloned().collect();
        comms.iter().for_each(|comm| comm.begin(&job));

        let conclude = {
            let job = job.clone();
            move |outcome: &Result<()>| {
                if let Err(error) = outcome {
                    // In the background, an error has no other way to reach the caller.
                    let failed = if job.in_background { &comms } else { &made };
                    failed.iter().for_each(|comm| comm.fail(error));
                }
                comms.iter().for_each(|comm| comm.end(&job));
            }
        };
        let run = {
            let conclude = conclude.clone();
            let (tasks, calls, finalized) = (self.tasks, self.calls, self.finalized);
            let device = self.device.filter(|_| job.in_background);
            move || {
                let outcome = without_panic(|| {
                    device.iter().try_for_each(Device::make_current)?;
                    run_side_by_side(tasks, &job.cancel)?;
                    enqueue(calls)?;
                    run_side_by_side(finalized, &job.cancel)
                });
                conclude(&outcome);
                outcome
            }
        };
        if self.blocking {
            return run().map(Code::from);
        }
        let started = named_thread()
            .spawn(run)
            .map(drop)
            .map_err(Error::no_thread);
        if started.is_err() {
            conclude(&started);
        }
        started.map(|()| Code::IN_PROGRESS)
    }

    fn abandon(self, error: &Error) {
        let made = self.tasks.iter().filter_map(|task| task.makes.as_ref());
        made.for_each(|comm| comm.fail(error));
    }
}

#[inline]
fn enqueue(calls: Group<'static>) -> Result<()> {
    if calls.is_empty() {
        return Ok(());
    }
    // SAFETY: `add_call` was promised that the streams and buffers outlive the calls.
    unsafe { calls.enqueue() }
}

/// One thread may hold several ranks of a communicator, so no task may wait for another
/// communicator's. The first failure cancels the rest, and is the one reported.
fn run_side_by_side(tasks: Vec<Task>, cancel: &Cancel) -> Result<()> {
    let mut queues: Vec<Vec<Task>> = Vec::new();
    for task in tasks {
        let same = |queue: &&mut Vec<Task>| Arc::ptr_eq(&queue[0].comm, &task.comm);
        match queues.iter_mut().find(same) {
            Some(queue) => queue.push(task),
            None => queues.push(vec![task]),
        }
    }
    let failure = std::sync::OnceLock::new();
    let fail = |error| {
        failure.get_or_init(|| error);
        cancel.cancel();
    };
    let run = |queue: Vec<Task>| {
        without_panic(|| queue.into_iter().try_for_each(|task| (task.run)(cancel)))
            .unwrap_or_else(fail);
    };
    thread::scope(|scope| {
        let own = queues.pop();
        for queue in queues {
            if let Err(error) = named_thread().spawn_scoped(scope, || run(queue)) {
                fail(Error::no_thread(error));
            }
        }
        own.into_iter().for_each(run);
    });
    failure.into_inner().map_or(Ok(()), Err)
}

fn named_thread() -> thread::Builder {
    thread::Builder::new().name("anyccl-group".into())
}
