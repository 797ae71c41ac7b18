//! The executors, and the choice between them.
//!
//! An executor is one function, which takes all the submissions that were given to it:
//!
//! - `host` runs their lanes on the calling thread, and for a large call on a pool too,
//! - `fused` hands each device all of its lanes in one launch,
//! - `basic` lowers their steps onto copy, reduce, write flag and wait flag.

mod basic;
mod cursor;
mod fused;
mod host;

use anyccl_host::Result;
use anyccl_planner::Executor;
pub use host::run_small_call;
use smallvec::SmallVec;

use crate::batch::{HostCalls, Prepared};
use crate::client::Client;
use crate::submission::Submission;

/// Divides batches into submissions, and chooses the executor of each. Those of one executor come
/// out together, and the host's first.
#[inline]
pub(crate) fn assign<'a, 'b, C: Client>(
    batches: &'b mut [Prepared<'a, C>],
    calls: HostCalls,
    submissions: &mut SmallVec<[Submission<'a, 'b, C>; 1]>,
) -> Result<()> {
    // The device whose streams get a batch, or `None` for the calling thread.
    let target = |batch: &Prepared<'a, C>| {
        let device = &*batch.queue.device;
        (!device.is_host || !batch.streams.iter().all(|&s| calls.is_caller(s))).then_some(device)
    };
    if batches.len() > 1 {
        let targets = Vec::from_iter(batches.iter().map(target));
        batches.sort_by_cached_key(|batch| targets.iter().position(|t| *t == target(batch)));
    }
    for batches in batches.chunk_by_mut(|a, b| target(a) == target(b)) {
        let mut submission = Submission::new(batches);
        if target(&submission.batches[0]).is_some() {
            submission.find_streams()?;
            submission.executor = choose_for_streams(&submission);
        }
        submissions.push(submission);
    }
    submissions.sort_by_key(|submission| submission.executor as u8);
    Ok(())
}

fn choose_for_streams<C: Client>(submission: &Submission<'_, '_, C>) -> Executor {
    // A captured wait has a fixed value, and after a replay the host's counts are stale. A rank
    // that has told its peers that it is fused may have links with an annex.
    let is_committed = |batch: &Prepared<'_, C>| {
        batch.resources.streams.was_captured
            || batch.queue.topology.executor(batch.queue.rank()) == Executor::Fused
    };
    let batches = &*submission.batches;
    let must_fuse = submission.capture.is_some() || batches.iter().any(is_committed);
    let queue = batches[0].queue;
    let may_fuse = queue.topology.member(queue.rank()).device.fused;
    // A GPU's streams share a few hardware queues, so only one kernel keeps strands independent.
    match must_fuse || may_fuse && (batches.len() > 1 || batches[0].strands().contains(&1)) {
        true => Executor::Fused,
        false => Executor::Basic,
    }
}

/// Has each executor run or enqueue its submissions. Those with streams must be open.
#[inline]
pub(crate) fn run<C: Client>(submissions: &mut [Submission<'_, '_, C>]) -> Result<()> {
    let count = submissions.len();
    for own in submissions.chunk_by_mut(|a, b| a.executor == b.executor) {
        match own[0].executor {
            Executor::Host => host::run(own)?,
            Executor::Fused => fused::run(own)?,
            Executor::Basic => basic::run(own)?,
        }
        if own.len() < count {
            // The next executor may block until a peer has had its turn.
            own.iter_mut().for_each(|submission| submission.turn = None);
        }
    }
    Ok(())
}
