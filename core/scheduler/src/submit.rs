//! The way into the scheduler.

use anyccl_host::Result;
use anyccl_planner::Executor;
use smallvec::SmallVec;

use crate::batch::{self, Batch, HostCalls, Prepared};
use crate::client::{Client, fail_all};
use crate::executor;
use crate::submission::Submission;

/// Enqueues a group, and runs the calls that belong on the calling thread to their end.
///
/// The batches must be in the order of their queues. After an error, each communicator either has
/// failed or is as it was.
#[inline]
pub fn submit<C: Client>(batches: &mut [Batch<C>], calls: HostCalls) -> Result<()> {
    let mut batches = SmallVec::<[_; 1]>::from_iter(batches.iter_mut().map(Prepared::lock));
    for batch in batches.iter_mut().filter(|batch| batch.records) {
        batch.resources.record(batch.comm, batch.parts);
    }
    run(&mut batches, calls).inspect_err(|_| retract(&mut batches))
}

/// Makes the links that `batches` need. It waits for the peers to start their matching calls.
///
/// `shown` is empty, or has a batch for each of those, which counts as started meanwhile, so that
/// peers with other calls are found. That is right only if it is submitted next.
pub fn connect<C: Client>(batches: &[Batch<C>], shown: &[Batch<C>]) -> Result<()> {
    let mut batches = batches.to_vec();
    let mut batches = Vec::from_iter(batches.iter_mut().map(Prepared::lock));
    for (index, batch) in batches.iter_mut().enumerate() {
        batch.records = index < shown.len();
        if batch.records {
            (batch.resources).record(batch.comm, &mut shown[index].parts.clone());
        }
    }
    let outcome = batch::prepare(&mut batches);
    retract(&mut batches);
    outcome
}

/// Whether all the links that a batch needs exist, so that submitting it waits for no peer.
pub fn is_connected<C: Client>(batch: &Batch<C>) -> bool {
    let queue = batch.comm.queue();
    match batch::new_plans(queue, &queue.lock(), &batch.parts) {
        Ok(plans) => batch::missing_ends(queue, &plans).next().is_none(),
        // A call that cannot be planned fails without waiting.
        Err(_) => true,
    }
}

#[inline]
fn run<C: Client>(batches: &mut [Prepared<'_, C>], calls: HostCalls) -> Result<()> {
    let mut recorded = batches.iter().filter(|batch| batch.records);
    recorded.try_for_each(|batch| batch.comm.admit())?;
    batch::prepare(batches)?;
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
    outcome.map_err(|error| fail_all(submissions.iter().flat_map(Submission::comms), error))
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
    outcome.map_err(|error| fail_all(submissions.iter().flat_map(Submission::comms), error))
}

#[cold]
fn retract<C: Client>(batches: &mut [Prepared<'_, C>]) {
    for batch in batches.iter_mut().filter(|batch| batch.records) {
        batch.resources.retract(batch.comm);
    }
}
