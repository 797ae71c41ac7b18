//! Has the executors run the tasks of prepared batches.

use anyccl_host::{Error, LiveStream, Result};
use anyccl_planner::Executor;
use smallvec::SmallVec;

use crate::batch::{Batch, HostCalls, Prepared};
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

/// Has `work` put something other than transfers on the stream of an empty batch, in order with the
/// rank's calls. It is told whether a graph captures that, which then keeps what it returns.
pub fn enqueue_in_order<C: Client, T: Send + 'static>(
    batch: &mut Batch<C>,
    work: impl FnOnce(LiveStream, bool) -> Result<T>,
) -> Result<()> {
    let mut batches = [Prepared::lock(batch, true)];
    let Prepared { comm, queue, .. } = batches[0];
    queue.state.status()?;
    queue.state.check_awake().and_then(|()| comm.admit())?;
    let mut submission = Submission::new(&mut batches);
    submission.find_streams()?;
    let _gate = queue.device.allocator.enqueuing();
    submission.turn = submission.needs_turn().then(|| comm.first_use());
    let (stream, is_captured) = (submission.streams[0], submission.capture.is_some());
    let outcome = submission.follow_earlier_work().and_then(|()| {
        let kept = work(stream, is_captured)?;
        submission.batches[0].resources.streams.was_captured |= is_captured;
        match is_captured {
            true => queue.retain(stream, false, kept),
            false => Ok(()),
        }
    });
    (outcome.and(submission.close())).map_err(|error| comm.fail(error))
}

#[inline]
fn run_on_host<C: Client>(submissions: &mut [Submission<'_, '_, C>]) -> Result<()> {
    let outcome = executor::run(submissions);
    outcome.map_err(|error| fail(submissions, error))
}

fn enqueue<C: Client>(submissions: &mut [Submission<'_, '_, C>]) -> Result<()> {
    let devices = submissions.iter().map(|submission| submission.device);
    let _gates: SmallVec<[_; 1]> = devices.map(|device| device.allocator.enqueuing()).collect();
    let fresh = submissions.iter_mut().filter(|each| each.needs_turn());
    let mut fresh = SmallVec::<[_; 1]>::from_iter(fresh);
    // Every thread takes its turns in the same order.
    fresh.sort_by_key(|each| (&each.device.context.plugin.name, each.device.ordinal));
    (fresh.into_iter()).for_each(|each| each.turn = Some(each.batches[0].comm.first_use()));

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
