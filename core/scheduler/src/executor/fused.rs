//! The executor that hands a device all of its lanes in one launch.

use anyccl_host::Result;
use anyccl_plugin_api::abi;
use smallvec::SmallVec;

use crate::arrays::Arrays;
use crate::client::Client;
use crate::submission::Submission;

pub(super) fn run<C: Client>(submissions: &mut [Submission<'_, '_, C>]) -> Result<()> {
    for submission in submissions {
        let mut arrays = std::mem::take(&mut submission.batches[0].resources.arrays);
        let outcome = launch(submission, &mut arrays);
        submission.batches[0].resources.arrays = arrays;
        outcome?;
    }
    Ok(())
}

fn launch<C: Client>(submission: &Submission<'_, '_, C>, arrays: &mut Arrays) -> Result<()> {
    let context = &submission.device.context;
    let stream = submission.streams[0];
    let has = |feature| u32::from(context.has_feature(feature));
    let end_flags = has(abi::FEATURE_OPEN_PLACES) * abi::END_OPEN_PLACES
        + has(abi::FEATURE_HOLDS) * abi::END_HOLDS;
    // A kernel that ends at a wrong tag needs a wait behind it, to hold the stream.
    let needs_gates = has(abi::FEATURE_HOLDS) == 0 && context.can_wait_in(submission.capture);

    arrays.clear();
    let mut gates = SmallVec::<[_; 1]>::new();
    let mut sharers = 1;
    for batch in submission.batches.iter() {
        let state = &batch.queue.state;
        if needs_gates {
            state.expect_gates()?;
            gates.push(state.mismatch_gate());
        }
        for track in batch.lanes().chunk_by(|a, b| a.track == b.track) {
            arrays.add(&batch.tasks, track, state.health_address(), end_flags);
        }
        sharers = batch.queue.sharers.max(sharers);
    }
    if let Some(lanes) = arrays.submission(sharers) {
        // SAFETY: the arrays outlive the call, `Task::new` has checked that every operand lies in
        // valid memory, and the arena keeps links and scratch until the work has run.
        unsafe {
            match submission.capture.map(|_| relocations(submission)) {
                Some(all) if !all.is_empty() => context.launch_relocatable(stream, &lanes, &all),
                _ => context.launch(stream, &lanes),
            }
        }?;
    }
    context.wait_flags(stream, &gates)?;

    for batch in submission.batches.iter() {
        if batch.resources.streams.was_captured && submission.capture.is_none() {
            context.write_flags(stream, &[batch.queue.state.add_submission()])?;
        }
        batch.wake_pumps();
    }
    Ok(())
}

/// Those of all the batches of a submission that is being captured, as the ABI wants them.
fn relocations<C: Client>(submission: &Submission<'_, '_, C>) -> Vec<abi::Relocation> {
    let each = submission.batches.iter().map(|b| &b.resources.relocations);
    let mut all = Vec::from_iter(each.flatten().copied());
    all.sort_by_key(|relocation| relocation.address);
    all.dedup_by_key(|relocation| relocation.address);
    all
}
