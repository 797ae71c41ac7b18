//! The executor that needs only a device's four operations.
//!
//! A stream that waits holds up all that is behind it. So steps are enqueued in the order that the
//! planner proves free of deadlock, and each strand of a batch has a stream of its own. Where the
//! device has too few, the caller waits instead, and enqueues a step only once its links are ready.

use std::iter::Peekable;
use std::sync::atomic::Ordering::Relaxed;

use anyccl_host::{DeviceSlice, LiveStream, Result};
use anyccl_planner::{Visit, stream_order};
use anyccl_plugin_api::abi::MAX_WAITING_STREAMS;
use anyccl_process::Backoff;

use crate::batch::Prepared;
use crate::bind::{BoundStep, Task};
use crate::client::Client;
use crate::link::{End, SLOTS, StepFlags};
use crate::part::transfers;
use crate::submission::Submission;

/// Tasks of one batch whose steps are enqueued in one order.
struct Feed<'a, 'b, C: Client, Visits: Iterator> {
    batch: &'b Prepared<'a, C>,
    tasks: Vec<(&'b Task, LiveStream)>,
    visits: Peekable<Visits>,
}

/// Takes the batches' steps in turns, because a stream can fill, and only the thread's other ranks
/// may be able to drain it.
pub(super) fn run<C: Client>(submissions: &mut [Submission<'_, '_, C>]) -> Result<()> {
    // A rank that ran ahead could fill its stream, and keep the thread from a paced one.
    let is_paced = submissions.iter().any(lacks_streams);
    let mut forks = Vec::new();
    for submission in submissions.iter_mut() {
        submission.batches.iter().try_for_each(begin)?;
        forks.extend(fork(submission, is_paced)?);
    }
    let mut turns = Vec::from_iter(submissions.iter_mut().filter_map(|each| each.turn.take()));
    let batches = submissions.iter().flat_map(|each| each.batches.iter());
    let mut feeds = Vec::new();
    for (batch, streams) in batches.zip(forks) {
        let strands = batch
            .strands()
            .into_iter()
            .map(|s| s * usize::from(is_paced));
        let mut tasks = Vec::from_iter(strands.zip(batch.tasks.iter().zip(streams)));
        tasks.sort_by_key(|&(strand, _)| strand);
        for tasks in tasks.chunk_by(|a, b| a.0 == b.0) {
            let tasks = Vec::from_iter(tasks.iter().map(|&(_, task)| task));
            let plans = tasks.iter().map(|(t, _)| (&t.bound.shape, &t.bound.plan));
            let visits = stream_order(&Vec::from_iter(plans), SLOTS).peekable();
            feeds.push(Feed {
                batch,
                tasks,
                visits,
            });
        }
    }
    let mut backoff = Backoff::default();
    loop {
        let next = feeds.iter_mut().filter_map(|feed| {
            let visit = *feed.visits.peek()?;
            let task = feed.tasks[visit.call].0;
            let mut ends = task.ends(step(task, &visit));
            let is_held = is_paced && !ends.all(|(end, _)| end.is_ready_to_enqueue());
            Some(((is_held, feed.batch.queue.order.0, visit.turn), visit, feed))
        });
        let Some(((is_held, ..), visit, feed)) = next.min_by_key(|&(key, ..)| key) else {
            return Ok(());
        };
        if is_held {
            (feeds.iter()).try_for_each(|feed| feed.batch.comm.check())?;
            backoff.pause();
        } else {
            feed.batch.queue.state.status()?;
            let (task, stream) = feed.tasks[visit.call];
            enqueue_step(feed.batch, task, &visit, stream)?;
            feed.visits.next();
            backoff.reset();
        }
        // Later steps may block until a peer has had its turn.
        turns.clear();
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

/// Whether strands that must advance independently outnumber the streams that the device can hold.
fn lacks_streams<C: Client>(submission: &Submission<'_, '_, C>) -> bool {
    let limit = submission.device.context.limits.waiting_streams as usize;
    let batches = submission.batches.iter();
    let strands =
        (batches.clone()).filter_map(|batch| Some(batch.strands().into_iter().max()? + 1));
    // Every rank has the messages of one collective in one group, so those may share streams.
    let calls = batches.flat_map(|batch| transfers(&batch.parts));
    let calls = calls.filter(|each| each.label.is_first);
    limit != 0 && calls.count() > 1 && strands.sum::<usize>() > limit
}

/// Returns the stream of each task of each batch. The first strand stays on the caller's stream.
fn fork<C: Client>(
    submission: &mut Submission<'_, '_, C>,
    is_paced: bool,
) -> Result<Vec<Vec<LiveStream>>> {
    let main = submission.streams[0];
    let most = match submission.device.context.limits.waiting_streams {
        0 => MAX_WAITING_STREAMS,
        limit => MAX_WAITING_STREAMS.min(limit as usize),
    };
    let mut all: Vec<Vec<_>> = Vec::new();
    for (index, batch) in submission.batches.iter_mut().enumerate() {
        let strands = batch.strands().into_iter();
        let streams = strands.map(|strand| match strand % most {
            place if is_paced || (index, place) == (0, 0) => Ok(main),
            place => batch.resources.streams.own(1 + place),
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

fn step<'a>(task: &'a Task, visit: &Visit) -> &'a BoundStep {
    &task.bound.lanes[visit.lane].loops[visit.loop_index][visit.step]
}

fn enqueue_step<C: Client>(
    batch: &Prepared<'_, C>,
    task: &Task,
    visit: &Visit,
    stream: LiveStream,
) -> Result<()> {
    let step = step(task, visit);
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
        } else if context.limits.reduces(reduction.arithmetic.data_type) {
            context.reduce(stream, &reduction)?;
        } else {
            batch.comm.reduce_on_host(stream, &reduction)?;
        }
    }
    context.wait_flags(stream, &flags.wait_after)?;
    context.write_flags(stream, &flags.write_last)
}
