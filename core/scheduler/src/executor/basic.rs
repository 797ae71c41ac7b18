//! The executor that needs only a device's four operations.
//!
//! A stream that waits holds up all that is behind it. So steps are enqueued in the order that the
//! planner proves free of deadlock, and each strand of a batch has a stream of its own.

use std::sync::atomic::Ordering::Relaxed;

use anyccl_host::{DeviceSlice, LiveStream, Result};
use anyccl_planner::{Visit, stream_order};

use crate::batch::Prepared;
use crate::client::Client;
use crate::link::{End, SLOTS, StepFlags};
use crate::submission::Submission;

/// The most streams that a queue makes for its strands.
const MOST_STRANDS: usize = 64;

/// Takes the batches' steps in turns, because a stream can fill, and only the thread's other ranks
/// may be able to drain it.
pub(super) fn run<C: Client>(submissions: &mut [Submission<'_, '_, C>]) -> Result<()> {
    let mut streams = Vec::new();
    for submission in submissions.iter_mut() {
        submission.batches.iter().try_for_each(begin)?;
        streams.extend(fork(submission)?);
    }
    let mut turns = Vec::from_iter(submissions.iter_mut().filter_map(|each| each.turn.take()));
    let batches = submissions.iter().flat_map(|each| each.batches.iter());
    let mut orders = Vec::from_iter(batches.zip(streams).map(|(batch, streams)| {
        let plans = batch.tasks.iter().map(|t| (&t.bound.shape, &t.bound.plan));
        let order = stream_order(&Vec::from_iter(plans), SLOTS).peekable();
        (order, batch, streams)
    }));
    loop {
        let next = orders.iter_mut().filter_map(|entry| {
            let turn = entry.0.peek()?.turn;
            Some(((entry.1.queue.order.0, turn), entry))
        });
        let Some((_, (order, batch, streams))) = next.min_by_key(|&(key, _)| key) else {
            return Ok(());
        };
        if let Some(visit) = order.next() {
            batch.queue.state.status()?;
            enqueue_step(batch, &visit, streams[visit.call])?;
            // Later steps may block until a peer has had its turn.
            turns.clear();
        }
    }
}

/// Finds where each link stood before the batch was announced.
fn begin<C: Client>(batch: &Prepared<'_, C>) -> Result<()> {
    for end in batch.uses().map(|used| &used.link.end) {
        end.enqueued.store(end.demand.load(Relaxed), Relaxed);
    }
    for used in batch.uses() {
        used.link.end.enqueued.fetch_sub(used.chunks, Relaxed);
    }
    batch.queue.state.expect_link_waits()?;
    batch.wake_pumps()
}

/// Returns the stream of each task of each batch. The first strand stays on the caller's stream.
fn fork<C: Client>(submission: &mut Submission<'_, '_, C>) -> Result<Vec<Vec<LiveStream>>> {
    let main = submission.streams[0];
    let mut all: Vec<Vec<_>> = Vec::new();
    for (index, batch) in submission.batches.iter_mut().enumerate() {
        let strands = batch.strands().into_iter();
        let streams = strands.map(|strand| match (index, strand) {
            (0, 0) => Ok(main),
            _ => batch.resources.streams.own(1 + strand % MOST_STRANDS),
        });
        all.push(streams.collect::<Result<_>>()?);
    }
    let side = &mut submission.side_streams;
    side.extend(all.iter().flatten().filter(|&&stream| stream != main));
    side.sort_by_key(|stream| stream.raw().0);
    side.dedup();
    submission.join(&[main], &submission.side_streams)?;
    Ok(all)
}

fn enqueue_step<C: Client>(
    batch: &Prepared<'_, C>,
    visit: &Visit,
    stream: LiveStream,
) -> Result<()> {
    let task = &batch.tasks[visit.call];
    let step = &task.bound.lanes[visit.lane].loops[visit.loop_index][visit.step];
    let mut reduction = task.reduction(step);
    let position = |end: &End| end.enqueued.load(Relaxed);
    task.set_spans(&mut reduction, step, visit.round, position);
    let mut flags = StepFlags::default();
    for (end, tag) in task.ends(step) {
        // A tag covers the whole call, so later rounds have nothing new to show.
        end.enqueue(tag, visit.round == 0, &mut flags);
    }
    let context = &batch.queue.device.context;
    context.wait_flags(stream, &flags.wait_before)?;
    // SAFETY: `Task::new` has checked that every operand lies in valid memory, and the flags keep
    // the slots this rank's until the step has run.
    unsafe {
        if step.is_copy {
            let spans = [reduction.destinations[0], reduction.sources[0]];
            let [to, from] = spans.map(|at| DeviceSlice::new(at.address, step.operands[0].bytes));
            context.copy(stream, to, from)?;
        } else {
            context.reduce(stream, &reduction)?;
        }
    }
    context.wait_flags(stream, &flags.wait_after)?;
    context.write_flags(stream, &flags.write_last)
}
