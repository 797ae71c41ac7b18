//! The executor that needs only a device's four operations.
//!
//! A stream that waits holds up all that is behind it. So steps are enqueued in the order that the
//! planner proves free of deadlock, and each *strand* has a stream of its own: a communicator's
//! collectives, its sends to one peer, or its receives from one peer. Other ranks may group those
//! differently, and no one order suits every such grouping.

use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;

use anyccl_planner::{Visit, stream_order};
use anyccl_plugin_api::abi::{self, Flag, LinkControl, Slot, Stream};
use smallvec::SmallVec;

use super::bound::Job;
use super::work::Work;
use crate::Result;
use crate::link::{Direction, End, SLOTS};

/// A work, and the stream of each of its jobs.
pub(super) struct Feed<'a, 'b> {
    pub work: &'a Work<'b>,
    pub streams: &'a [Stream],
}

/// Numbers the strand of each job from zero, in the order of their first jobs.
pub(super) fn strands(work: &Work<'_>) -> SmallVec<[usize; 4]> {
    let mut seen = SmallVec::<[_; 4]>::new();
    let strands = work.jobs.iter().map(|job| {
        let operation = job.bound.shape.operation;
        let strand = operation.peer().map(|_| operation);
        seen.iter()
            .position(|&other| other == strand)
            .unwrap_or_else(|| {
                seen.push(strand);
                seen.len() - 1
            })
    });
    strands.collect()
}

pub(super) fn has_several_strands(work: &Work<'_>) -> bool {
    strands(work).contains(&1)
}

/// Announces the work, and notes where each link stands before it.
pub(super) fn announce(work: &Work<'_>) -> Result<()> {
    for link in work.uses() {
        link.end
            .enqueued
            .store(link.end.demand.load(Relaxed), Relaxed);
    }
    work.announce();
    work.comm.condition.expect_link_waits()
}

/// Enqueues the work of all of a thread's devices. It takes them in turns, because a stream's queue
/// can fill, and only the thread's other ranks may be able to drain it. `stepped` follows each step.
///
/// # Safety
///
/// Each stream must be a live one of its work's device.
pub(super) unsafe fn enqueue(feeds: &[Feed<'_, '_>], mut stepped: impl FnMut()) -> Result<()> {
    let orders = feeds.iter().map(|feed| {
        let jobs = feed.work.jobs.iter();
        let plans: Vec<_> = jobs
            .map(|job| (&job.bound.shape, &job.bound.plan))
            .collect();
        stream_order(&plans, SLOTS).peekable()
    });
    let mut orders: Vec<_> = orders.collect();
    loop {
        let next = orders.iter_mut().zip(feeds).filter_map(|(order, feed)| {
            let turn = order.peek()?.turn;
            Some(((feed.work.comm.order.0, turn), order, feed))
        });
        let Some((_, order, feed)) = next.min_by_key(|&(key, ..)| key) else {
            return Ok(());
        };
        if let Some(visit) = order.next() {
            feed.work.comm.condition.status()?;
            // SAFETY: the caller's promise.
            unsafe {
                step(
                    feed.work,
                    &feed.work.jobs[visit.call],
                    &visit,
                    feed.streams[visit.call],
                )
            }?;
            stepped();
        }
    }
}

/// # Safety
///
/// `stream` must be a live stream of the work's device.
unsafe fn step(work: &Work<'_>, job: &Job, visit: &Visit, stream: Stream) -> Result<()> {
    let step = &job.bound.steps[visit.lane][visit.loop_index][visit.step];
    let position = |end: &End| end.enqueued.load(Relaxed);
    let reduction = job.reduction(step, visit.round, position);

    let (mut waits, mut writes) = (SmallVec::<[_; 16]>::new(), SmallVec::<[_; 16]>::new());
    let mut guards = SmallVec::<[_; 8]>::new();
    for (link, tag) in job.links(step) {
        let (end, at) = (&link.end, position(&link.end));
        let flag = |base: u64, offset: usize, value| Flag {
            address: base + offset as u64,
            value,
        };
        let (slot, control) = (end.slot_address(at), end.on_device.control);
        let stamp = flag(slot, offset_of!(Slot, stamp), at + 1);
        let tags = |least, most| {
            [
                flag(slot, offset_of!(Slot, tag), least),
                flag(slot, offset_of!(Slot, complement), abi::complement(most)),
            ]
        };
        match end.direction {
            Direction::Consume => {
                waits.push(stamp);
                if end.on_device.flags & abi::END_GUARDED != 0 {
                    guards.push(flag(control, offset_of!(LinkControl, intact), 1));
                }
                // A tag covers the whole call, so later rounds have nothing new to show.
                if visit.round == 0 {
                    end.expect(at, tag);
                    waits.extend(tags(abi::lowest_match(tag), tag));
                }
                writes.push(flag(control, offset_of!(LinkControl, consumed), at + 1));
                writes.push(flag(control, offset_of!(LinkControl, freed), at + 1));
            }
            Direction::Produce => {
                if !end.has_room(at) {
                    waits.push(flag(
                        control,
                        offset_of!(LinkControl, freed),
                        at + 1 - SLOTS,
                    ));
                }
                writes.extend(tags(tag, abi::lowest_match(tag)));
                writes.extend([
                    stamp,
                    flag(control, offset_of!(LinkControl, posted), at + 1),
                ]);
            }
        }
        end.enqueued.store(at + 1, Relaxed);
    }

    let context = work.comm.device.context();
    let bytes = step.operands[0].bytes;
    // SAFETY: the caller's promise. The call keeps its buffers, and the arena keeps links and
    // scratch, until the work has run.
    unsafe {
        context.wait_flags(stream, &waits)?;
        if step.is_move {
            let (to, from) = (
                reduction.destinations[0].address,
                reduction.sources[0].address,
            );
            context.copy(stream, to, from, bytes)?;
        } else {
            context.reduce(stream, &reduction)?;
        }
        context.wait_flags(stream, &guards)?;
        context.write_flags(stream, &writes)
    }
}
