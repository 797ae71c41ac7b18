//! The executor that hands a device all of its lanes in one launch.

use anyccl_host::Result;
use anyccl_plugin_api::abi;
use smallvec::SmallVec;

use crate::arrays::Arrays;
use crate::bind::Task;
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
    // A kernel that ends at a wrong tag needs a wait behind it, to hold the stream.
    let needs_gates =
        !context.has_feature(abi::FEATURE_HOLDS) && context.can_wait_in(submission.capture);
    let mut gates = SmallVec::<[_; 1]>::new();
    for batch in submission.batches.iter().filter(|_| needs_gates) {
        batch.queue.state.expect_gates()?;
        gates.push(batch.queue.state.mismatch_gate());
    }
    if !launch_prepared(submission, arrays)?
        && let Some(lanes) = lay_out(submission, arrays)
    {
        // SAFETY: the arrays outlive the call, `Task::new` has checked that every operand lies in
        // valid memory, and the allocator keeps links and scratch until the work has run.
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
        batch.wake_pumps()?;
    }
    Ok(())
}

/// Launches an eager submission of one task as its device has prepared it. Returns false for any
/// other, and if the device prepares nothing.
fn launch_prepared<C: Client>(
    submission: &Submission<'_, '_, C>,
    arrays: &mut Arrays,
) -> Result<bool> {
    let context = &submission.device.context;
    let ([batch], None, true) = (&*submission.batches, submission.capture, context.prepares())
    else {
        return Ok(false);
    };
    let [task @ Task { loans: None, .. }] = &batch.tasks[..] else {
        return Ok(false);
    };
    let mut launches = task.bound.launches.lock();
    let known = &mut launches[usize::from(task.is_in_place)];
    // If nothing suits the task, the first pass prepares it, and the second launches that.
    loop {
        if let Some((launch, earlier)) = known
            && let Some(changes) = task.changes_from(earlier)
        {
            // SAFETY: the plan keeps its links and scratch, and shifted, the other operands are those
            // that `Task::new` has checked.
            unsafe { context.launch_prepared(submission.streams[0], launch, &changes) }?;
            return Ok(true);
        }
        let Some(lanes) = lay_out(submission, arrays) else {
            return Ok(true);
        };
        // SAFETY: the arrays outlive the call.
        let launch = unsafe { context.prepare(&lanes, &arrays.buffers) }?;
        *known = Some((launch, task.arguments()));
    }
}

/// The result points into `arrays`. It is `None` if there is no lane.
fn lay_out<C: Client>(
    submission: &Submission<'_, '_, C>,
    arrays: &mut Arrays,
) -> Option<abi::Submission> {
    let has = |feature| u32::from(submission.device.context.has_feature(feature));
    let end_flags = has(abi::FEATURE_OPEN_PLACES) * abi::END_OPEN_PLACES
        + has(abi::FEATURE_HOLDS) * abi::END_HOLDS;
    arrays.clear();
    let mut sharers = 1;
    for batch in submission.batches.iter() {
        let health = batch.queue.state.health_address();
        for track in batch.lanes().chunk_by(|a, b| a.track == b.track) {
            arrays.add(&batch.tasks, track, health, end_flags);
        }
        sharers = batch.queue.sharers.max(sharers);
    }
    arrays.submission(sharers)
}

/// Those of all the batches of a submission that is being captured, as the ABI wants them.
fn relocations<C: Client>(submission: &Submission<'_, '_, C>) -> Vec<abi::Relocation> {
    let each = submission.batches.iter().map(|b| &b.resources.relocations);
    let mut all = Vec::from_iter(each.flatten().copied());
    all.sort_by_key(|relocation| relocation.address);
    all.dedup_by_key(|relocation| relocation.address);
    all
}
