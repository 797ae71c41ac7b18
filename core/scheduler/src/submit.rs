//! The way into the scheduler.

use anyccl_host::Result;
use smallvec::SmallVec;

use crate::batch::{self, Batch, HostCalls, Prepared};
use crate::client::Client;
use crate::dispatch::dispatch;
use crate::part::Part;
use crate::pipeline;

/// Enqueues a group, and runs the calls that belong on the calling thread to their end.
///
/// The batches must be in the order of their queues. After an error, each communicator either has
/// failed or is as it was.
#[inline]
pub fn submit<C: Client>(batches: &mut [Batch<C>], calls: HostCalls) -> Result<()> {
    let batches = batches.iter_mut().map(|batch| Prepared::lock(batch, true));
    let mut batches = SmallVec::<[_; 1]>::from_iter(batches);
    run(&mut batches, calls).inspect_err(|_| batches.iter_mut().for_each(Prepared::retract))
}

/// Makes the links that `batches` need, but for those of pipelines. It waits for the peers to start
/// their matching calls.
///
/// With `is_next`, the batches count as started meanwhile, so that peers with other calls are
/// found. That is right only if they are submitted next.
pub fn connect<C: Client>(batches: &[Batch<C>], is_next: bool) -> Result<()> {
    let mut batches = batches.to_vec();
    let mut batches = Vec::from_iter(batches.iter_mut().map(|b| Prepared::lock(b, is_next)));
    for batch in &mut batches {
        let resources = &mut batch.resources;
        batch.parts.to_mut().retain(|part| match part {
            Part::Transfer(call) => batch.queue.plan_pipeline(resources, call.key()) != Ok(true),
            _ => true,
        });
    }
    let outcome = batch::prepare(&mut batches);
    batches.iter_mut().for_each(Prepared::retract);
    outcome
}

/// Whether submitting a batch waits for no peer: all of its links exist, and no vendor's library,
/// which connects when it likes, has a part in it.
pub fn is_connected<C: Client>(batch: &Batch<C>) -> bool {
    let queue = batch.comm.queue();
    let mut resources = queue.lock();
    let mut transfers = batch.transfers();
    if transfers.any(|call| queue.plan_pipeline(&mut resources, call.key()) == Ok(true)) {
        return false;
    }
    match batch::new_plans(queue, &resources, &batch.parts) {
        Ok(plans) => batch::missing_ends(queue, &plans).next().is_none(),
        // A call that cannot be planned fails without waiting.
        Err(_) => true,
    }
}

#[inline]
fn run<C: Client>(batches: &mut [Prepared<'_, C>], calls: HostCalls) -> Result<()> {
    for batch in batches.iter() {
        batch.queue.state.check_awake()?;
        batch.comm.admit()?;
    }
    if (batches.iter()).any(|batch| batch.queue.topology.vendor_groups().is_some()) {
        return pipeline::run(batches, calls);
    }
    batch::prepare(batches)?;
    dispatch(batches, calls)
}
