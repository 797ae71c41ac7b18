//! Binds the rounds of a pipeline to a call's buffers.

use anyccl_host::{DeviceSlice, Result};
use anyccl_planner::{DataType, Location, Operation, Pipeline, Reducer, Runner};
use smallvec::{SmallVec, smallvec};

use crate::bind::Task;
use crate::client::Client;
use crate::label::Label;
use crate::memory::Block;
use crate::part::Transfer;

/// What one rank enqueues at once.
#[derive(Default)]
pub(super) struct Round {
    /// Two groups, which run one after the other: what delivers results, and what takes inputs in.
    pub for_library: [Vec<Transfer>; 2],
    pub on_links: SmallVec<[Task; 1]>,
}

/// The rounds of a call in order. One with no pipeline has one round.
pub(super) fn rounds<C: Client>(
    comm: &C,
    transfer: Transfer,
    task: Task,
) -> impl Iterator<Item = Result<Round>> {
    let bound = task.bound.clone();
    let count = bound.plan.pipeline.as_ref().map_or(1, Pipeline::rounds);
    let mut task = Some(task);
    (0..count).map(move |index| {
        let Some(pipeline) = &bound.plan.pipeline else {
            let on_links = smallvec![task.take().expect("there is one round")];
            return Ok(Round {
                on_links,
                ..Round::default()
            });
        };
        let scratch = bound.pipeline_scratch.as_deref().map(Block::slice);
        let mut round = Round::default();
        for (number, segment) in pipeline.round(index) {
            let phase = &pipeline.phases[number];
            let buffer = |at| {
                let (whole, at) = match pipeline.locate(at, segment) {
                    Location::Nowhere => return DeviceSlice::default(),
                    Location::Input(at) => (transfer.input, at),
                    Location::Output(at) => (transfer.output, at),
                    Location::Scratch(at) => (scratch.unwrap_or_default(), at),
                };
                let at = at.min(whole.bytes());
                whole.slice(at, whole.bytes() - at)
            };
            let subcalls = phase.calls.iter().map(|call| Transfer {
                shape: call.shape,
                label: Label::whole(call.shape),
                input: buffer(call.input),
                output: buffer(call.output),
                ..transfer
            });
            if phase.runner == Runner::Library {
                round.for_library[usize::from(phase.lag == 0)].extend(subcalls);
                continue;
            }
            for (subcall, plan) in subcalls.zip(&bound.subplans[number]) {
                let mut task = Task::new(plan.clone(), &subcall)?;
                task.is_subcall = true;
                round.on_links.push(task);
            }
        }
        if index > 0 && index + 1 == count && comm.library().is_some() {
            // A rank that is released lets garbage through, which the library then delivers. So
            // its vendor group ends by reducing whether all are sound, and a gate waits for that.
            let [sound, verdict] = comm.queue().state.verdict_words();
            let least = Operation::AllReduce(Reducer::Min);
            round.for_library[0].push(Transfer::new(least, DataType::U64, 1, sound, verdict));
        }
        Ok(round)
    })
}
