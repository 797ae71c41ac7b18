//! The way into the scheduler.

use anyccl_host::Result;
use smallvec::SmallVec;

use crate::batch::{self, Batch, HostCalls, Prepared};
use crate::client::Client;
use crate::dispatch::dispatch;
use crate::pipeline;

/// Enqueues a group, and runs the calls that belong on the calling thread to their end.
///
/// The batches must be in the order of their queues. After an error, each communicator either has
/// failed or is as it was.
#[inline]
pub fn submit<C: Client>(batches: &mut [Batch<C>], calls: HostCalls) -> Result<()> {
    let mut batches = SmallVec::<[_; 1]>::from_iter(batches.iter_mut().map(Prepared::lock));
    batches.iter_mut().for_each(Prepared::record);
    run(&mut batches, calls).inspect_err(|_| retract(&mut batches))
}

/// Makes the links that `batches` need. It waits for the peers to start their matching calls.
///
/// With `is_next`, the batches count as started meanwhile, so that peers with other calls are
/// found. That is right only if they are submitted next.
pub fn connect<C: Client>(batches: &[Batch<C>], is_next: bool) -> Result<()> {
    let mut batches = batches.to_vec();
    let mut batches = Vec::from_iter(batches.iter_mut().map(Prepared::lock));
    if is_next {
        batches.iter_mut().for_each(Prepared::record);
    }
    let outcome = batch::prepare(&mut batches);
    retract(&mut batches);
    outcome
}

/// Whether submitting a batch waits for no peer: all of its links exist, and no vendor's library,
/// which connects when it likes, has a part in it.
pub fn is_connected<C: Client>(batch: &Batch<C>) -> bool {
    let queue = batch.comm.queue();
    let resources = queue.lock();
    // A call that cannot be planned fails without waiting.
    let Ok(new) = batch::new_plans(queue, &resources, &batch.parts) else {
        return true;
    };
    let cached = (batch.transfers()).filter_map(|transfer| resources.plans.get(&transfer.key()));
    let mut plans = cached.map(|bound| &bound.plan).chain(new.values());
    plans.all(|plan| plan.pipeline.is_none()) && batch::missing_ends(queue, &new).next().is_none()
}

#[inline]
fn run<C: Client>(batches: &mut [Prepared<'_, C>], calls: HostCalls) -> Result<()> {
    batches.iter().try_for_each(|batch| batch.comm.admit())?;
    batch::prepare(batches)?;
    match batches.iter().any(Prepared::has_pipeline) {
        true => pipeline::run(batches, calls),
        false => dispatch(batches, calls),
    }
}

#[cold]
fn retract<C: Client>(batches: &mut [Prepared<'_, C>]) {
    for batch in batches.iter_mut().filter(|batch| batch.is_recorded) {
        batch.resources.retract(batch.comm);
    }
}
