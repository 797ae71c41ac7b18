//! Has the executors run the tasks of prepared batches.

use anyccl_host::{Error, Result};
use anyccl_planner::Executor;
use smallvec::SmallVec;

use crate::batch::{HostCalls, Prepared};
use crate::bind::Task;
use crate::client::{Client, fail_all};
use crate::executor;
use crate::submission::Submission;

/// Enqueues the tasks, and runs those that belong on the calling thread to their end. None may
/// have a pipeline.
#[inline]
pub(crate) fn dispatch<C: Client>(batches: &mut [Prepared<'_, C>], calls: HostCalls) -> Result<()> {
    let mut submissions = SmallVec::new();
    executor::assign(batches, calls, &mut submissions)?;
    let count = submissions.partition_point(|each| each.executor == Executor::Host);
    match submissions.split_at_mut(count) {
        (on_host, []) => run_on_host(on_host),
        ([], on_streams) => enqueue(on_streams),
        // Enqueuing may block on a full stream that only the host's ranks can drain.
        (on_host, on_streams) => std::thread::scope(|scope| {
            let host = scope.spawn(|| run_on_host(on_host));
            let enqueued = enqueue(on_streams);
            enqueued.and((host.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        }),
    }
}

#[inline]
fn run_on_host<C: Client>(submissions: &mut [Submission<'_, '_, C>]) -> Result<()> {
    let outcome = executor::run(submissions);
    outcome.map_err(|error| fail(submissions, error))
}

fn enqueue<C: Client>(submissions: &mut [Submission<'_, '_, C>]) -> Result<()> {
    let devices = submissions.iter().map(|submission| submission.device);
    let _gates: SmallVec<[_; 1]> = devices.map(|device| device.arena.enqueuing()).collect();
    let fresh = submissions.iter_mut().filter(|each| each.needs_turn());
    let mut fresh = SmallVec::<[_; 1]>::from_iter(fresh);
    // Every thread takes its turns in the same order.
    fresh.sort_by_key(|each| (&each.device.context.plugin.name, each.device.ordinal));
    (fresh.into_iter()).for_each(|each| each.turn = Some(each.device.first_use()));

    let opened = submissions.iter_mut().try_for_each(Submission::open);
    let mut outcome = opened.and_then(|()| executor::run(submissions));
    // Even after an error, so that the fences follow whatever was enqueued.
    for submission in submissions.iter_mut() {
        outcome = outcome.and(submission.close());
    }
    outcome.map_err(|error| fail(submissions, error))
}

/// The caller is about to get its buffers back.
#[cold]
fn fail<C: Client>(submissions: &[Submission<'_, '_, C>], error: Error) -> Error {
    let error = fail_all(submissions.iter().flat_map(Submission::comms), error);
    let batches = submissions.iter().flat_map(|each| each.batches.iter());
    (batches.flat_map(|batch| &batch.tasks)).for_each(Task::recall_loans);
    error
}
