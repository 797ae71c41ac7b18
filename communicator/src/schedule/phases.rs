//! Pipelines the phases of a call over its segments.
//!
//! In tick `t` the vendor's library delivers segment `t - 2` and takes in segment `t`, while the
//! rail carries segment `t - 1` on a second stream. Each of these needs only earlier ticks, and all
//! ranks enqueue them in that order, so it does not matter if the streams share a queue.

use std::collections::HashMap;
use std::sync::Arc;

use anyccl_host::{DeviceSlice, LiveStream, Result};
use anyccl_planner::{
    DataType, Location, Move, Operation, Reducer, Segment, Selection, Shape, Way,
};
use anyccl_scheduler::{Batch, Batches, Block, HostCalls, Label, Part, Transfer};

use super::handover::{Shared, batch_on, submit};
use crate::communicator::{Handle, Inner};
use crate::vendor::Island;

/// Messages of ever new sizes must not grow the cache without bound.
const MOST_WAYS: usize = 4096;

/// What an island's rank keeps from call to call.
#[derive(Default)]
pub(crate) struct Pipeline {
    ways: HashMap<Shape, Way>,
    /// Segments take its halves in turn.
    pub(super) scratch: Option<Arc<Block>>,
}

/// What one rank enqueues at once.
#[derive(Default)]
struct Tick {
    outward: Vec<Transfer>,
    inward: Vec<Transfer>,
    /// Of the rail, or of the communicator itself.
    own: Option<Batch<Handle>>,
}

impl Pipeline {
    pub(super) fn way(&mut self, comm: &Inner, island: &Island, call: &Transfer) -> Way {
        if call.selection != Selection::default() {
            return Way::Own;
        }
        let shape = &call.shape;
        let decide = || island.handover.way(&comm.queue.topology, shape);
        if island.handover.is_one_island() {
            return decide();
        }
        if self.ways.len() >= MOST_WAYS {
            self.ways.clear();
        }
        *self.ways.entry(*shape).or_insert_with(|| {
            let way = decide();
            tracing::info!(target: "TUNING", "communicator {comm}: {shape:?} goes the way {way:?}");
            way
        })
    }

    /// Makes the scratch memory large enough for all of `calls`.
    pub(super) fn reserve(
        &mut self,
        comm: &Inner,
        island: &Island,
        calls: &[(Transfer, Way)],
    ) -> Result<()> {
        let needs = calls.iter().map(|(call, way)| match *way {
            Way::Phases(length) => {
                let rank = comm.condition.rank;
                let first = island.handover.segment(&call.shape, length, 0, rank);
                2 * first.scratch_bytes
            }
            _ => 0,
        });
        (comm.queue).grow_scratch(&mut self.scratch, needs.max().unwrap_or(0))
    }
}

/// Enqueues the heads of one communicator's batches. They go in step, since the ranks that this
/// thread drives may wait for each other.
pub(super) fn run(ranks: &[Shared<'_>]) -> Result<()> {
    if ranks.iter().all(|rank| rank.head.is_empty()) {
        return Ok(());
    }
    let mut lines = Vec::new();
    for rank in ranks {
        let side = match (&rank.island.rail, &rank.island.library) {
            (Some(rail), Some(_)) => rail.0.queue.lock().streams.own(0)?,
            _ => rank.stream,
        };
        lines.push((rank, ticks(rank, side)));
    }
    loop {
        let ticks = lines.iter_mut();
        let ticks = ticks.filter_map(|(rank, ticks)| Some((*rank, ticks.next()?)));
        let mut ticks: Vec<_> = ticks.collect();
        if ticks.is_empty() {
            return Ok(());
        }
        let (mut own, mut forks) = (Batches::new(), Vec::new());
        for (rank, tick) in &mut ticks {
            rank.comm.condition.status()?;
            if let Some(batch) = tick.own.take() {
                let side = batch.streams[0].filter(|&side| side != rank.stream);
                forks.extend(side.map(|side| (rank.comm, [rank.stream], [side])));
                own.push(batch);
            }
        }
        own.sort_by_key(|batch| batch.comm.queue.order);
        let phase = |calls: fn(&Tick) -> &[Transfer]| {
            let ticks = ticks.iter();
            ticks.flat_map(move |(rank, tick)| calls(tick).iter().map(|&call| (*rank, call)))
        };
        for (comm, main, side) in &forks {
            comm.queue.lock().streams.join(main, side)?;
        }
        let enqueued = submit(phase(|tick| &tick.outward))
            .and_then(|()| submit(phase(|tick| &tick.inward)))
            .and_then(|()| anyccl_scheduler::submit(&mut own, HostCalls::RunNow));
        for (comm, main, side) in &forks {
            comm.queue.lock().streams.join(side, main)?;
        }
        enqueued?;
    }
}

/// `side` is the stream for the rail's calls.
fn ticks<'a>(rank: &'a Shared<'_>, side: LiveStream) -> impl Iterator<Item = Tick> + 'a {
    rank.head.iter().flat_map(move |&(call, way)| {
        let count = match way {
            Way::Phases(length) => call.shape.count.div_ceil(length) + 2,
            _ => 1,
        };
        (0..count).map(move |tick| match way {
            Way::Phases(length) => tick_of_phases(rank, side, &call, length, tick),
            Way::Vendor => Tick {
                inward: vec![call],
                ..Tick::default()
            },
            Way::Own => Tick {
                own: Some(batch_on(
                    &rank.batch.comm,
                    rank.stream,
                    [Part::Transfer(call)],
                )),
                ..Tick::default()
            },
        })
    })
}

fn tick_of_phases(
    rank: &Shared<'_>,
    side: LiveStream,
    call: &Transfer,
    length: u64,
    tick: u64,
) -> Tick {
    let (island, condition) = (rank.island, &rank.comm.condition);
    let segments = call.shape.count.div_ceil(length);
    let phase = |lag: u64, moves: fn(Segment) -> Vec<Move>| {
        let index = tick.checked_sub(lag).filter(|&index| index < segments);
        let moves = index.map(|index| {
            let segment = (island.handover).segment(&call.shape, length, index, condition.rank);
            let moves = moves(segment).into_iter();
            moves.map(move |each| locate(rank, call, index, each))
        });
        moves.into_iter().flatten().collect::<Vec<_>>()
    };
    let (mut across, mut outward) = (phase(1, |s| s.across), phase(2, |s| s.outward));
    across.iter_mut().for_each(|each| weigh(rank, call, each));
    if tick == segments + 1 && island.library.is_some() {
        // A rank that is released lets garbage through, which the library then delivers. So the
        // island's ranks follow it with whether they are sound, and a gate waits for that.
        let least = Operation::AllReduce(Reducer::Min);
        let [sound, verdict] = condition.state.verdict_words();
        outward.push(Transfer::new(least, DataType::U64, 1, sound, verdict));
    }
    let rail = island.rail.as_ref().filter(|_| !across.is_empty());
    Tick {
        outward,
        inward: phase(0, |s| s.inward),
        own: rail.map(|rail| batch_on(&rail.0, side, across.into_iter().map(Part::Transfer))),
    }
}

fn locate(rank: &Shared<'_>, call: &Transfer, segment: u64, each: Move) -> Transfer {
    let width = call.shape.data_type.bytes();
    let scratch = rank.pipeline.scratch.as_deref().map(Block::slice);
    let scratch = scratch.unwrap_or_default();
    let half = scratch.bytes() / 2;
    let rest = |buffer: DeviceSlice, at| buffer.slice(at * width, buffer.bytes() - at * width);
    let address = |location| match location {
        Location::Nowhere => DeviceSlice::default(),
        Location::Input(at) => rest(call.input, at),
        Location::Output(at) => rest(call.output, at),
        Location::Scratch(at) => rest(scratch.slice(segment % 2 * half, half), at),
    };
    Transfer {
        shape: each.shape,
        label: Label::whole(each.shape),
        input: address(each.input),
        output: address(each.output),
        ..*call
    }
}

/// Gives a call of the rail the scalar that `Segment::across` asks for.
fn weigh(rank: &Shared<'_>, call: &Transfer, across: &mut Transfer) {
    let members = rank.island.handover.island(rank.comm.condition.rank).len();
    if call.shape.operation.reducer() != Some(Reducer::PreMulSum) || members == 1 {
        return;
    }
    across.scale_on_device = DeviceSlice::default();
    across.scale = match call.shape.data_type.accumulator() {
        DataType::F32 => 1f32.to_bits().into(),
        DataType::F64 => 1f64.to_bits(),
        _ => 1,
    };
}
