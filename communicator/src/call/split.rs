//! Splits a call into the parts that the scheduler runs.

use std::ops::Range;

use anyccl_host::{DeviceSlice, Error, Float8, Result};
use anyccl_planner::{DataType, Operation, Rank, Reducer, Topology};

use super::collective::{Collective, Op};
use super::label::{Label, Origin};
use super::part::{Part, Parts, Transfer};
use super::request::Request;
use crate::state::State;

/// What a collective with no data runs as, so that every rank hears from every other.
const TOKEN: Operation = Operation::AllReduce(Reducer::Max);

impl Request<'_> {
    /// Adds the call's parts to `parts`, or leaves them as they were if it is wrong. Returns
    /// whether the new parts may overlap each other.
    #[inline]
    pub(crate) fn split(
        &self,
        topology: &Topology,
        state: &State,
        float8: Float8,
        parts: &mut Parts,
    ) -> Result<bool> {
        let operation = match *self.collective {
            Collective::AllReduce(op) => Operation::AllReduce(op.reducer()),
            Collective::Reduce(op, root) => Operation::Reduce(op.reducer(), root),
            Collective::ReduceScatter(op) => Operation::ReduceScatter(op.reducer()),
            Collective::AllGather => Operation::AllGather,
            Collective::Broadcast(root) => Operation::Broadcast(root),
            Collective::Barrier => {
                let mut barrier = Transfer::new(TOKEN, DataType::U8, 0, self.input, self.output);
                barrier.label = Label::new(barrier.shape, Origin::Barrier, true);
                parts.push(without_data(barrier, state));
                return Ok(false);
            }
            _ => {
                self.split_into_messages(state, parts)?;
                return Ok(!self.is_apart());
            }
        };
        // Data that only moves is bytes, so that ranks need not agree on its type.
        let (data_type, count) = match operation.reducer() {
            Some(_) => (self.data_type, self.count),
            None => (DataType::U8, self.count * self.data_type.bytes()),
        };
        let mut transfer = Transfer::new(operation, data_type, count, self.input, self.output);
        if let Some(Op::PreMulSum(scalar)) = self.collective.op() {
            (transfer.scale, transfer.scale_on_device) = scalar.resolve(data_type, float8)?;
        }
        if count == 0 {
            parts.extend((self.size > 1).then(|| without_data(transfer, state)));
            return Ok(false);
        }
        if let Some((list, is_required)) = self.algorithms {
            match topology.select(&transfer.shape, list) {
                Ok(selection) => transfer.selection = selection,
                Err(error) if *is_required => return Err(Error::argument(error)),
                Err(_) => {}
            }
        }
        // Plans are right for buffers that are apart or exactly in place, and for no others.
        transfer.overlaps_itself = !self.is_in_place() && !self.is_apart();
        parts.push(Part::Transfer(transfer));
        Ok(transfer.overlaps_itself)
    }

    fn split_into_messages(&self, state: &State, parts: &mut Parts) -> Result<()> {
        let rank = self.rank;
        let width = self.data_type.bytes();
        let block = |index: u32| u64::from(index) * self.count..u64::from(index + 1) * self.count;
        let cut = |buffer: DeviceSlice, range: Range<u64>| match range.is_empty() {
            true => DeviceSlice::default(),
            false => buffer.slice(range.start * width, (range.end - range.start) * width),
        };
        let origin = match *self.collective {
            Collective::Send(_) | Collective::Receive(_) => Origin::Itself,
            Collective::Gather(root) => Origin::Gather(root),
            Collective::Scatter(root) => Origin::Scatter(root),
            _ => Origin::AllToAll,
        };
        let mut is_first = true;
        // An empty message is a message too, and only an empty receive matches it.
        let mut message = |operation, range| {
            let none = DeviceSlice::default();
            let (input, output) = match operation {
                Operation::Send(_) => (cut(self.input, range), none),
                _ => (none, cut(self.output, range)),
            };
            let bytes = input.bytes() + output.bytes();
            let mut transfer = match operation {
                Operation::Send(peer) if peer == rank => return Part::SendToSelf(input),
                Operation::Receive(peer) if peer == rank => return Part::ReceiveFromSelf(output),
                _ => Transfer::new(operation, DataType::U8, bytes, input, output),
            };
            transfer.label = Label::new(transfer.shape, origin, std::mem::take(&mut is_first));
            match bytes {
                0 => without_data(transfer, state),
                _ => Part::Transfer(transfer),
            }
        };
        let own = |from: Range<u64>, to| {
            (!from.is_empty()).then(|| Part::Copy(cut(self.output, to), cut(self.input, from)))
        };
        // Starting after itself spreads the first messages over all ranks.
        let others = (rank.0 + 1..self.size).chain(0..rank.0).map(Rank);

        match *self.collective {
            Collective::Gather(root) if root == rank => {
                parts.extend(own(block(0), block(rank.0)));
                parts.extend(others.map(|peer| message(Operation::Receive(peer), block(peer.0))));
            }
            Collective::Scatter(root) if root == rank => {
                parts.extend(own(block(rank.0), block(0)));
                parts.extend(others.map(|peer| message(Operation::Send(peer), block(peer.0))));
            }
            Collective::Send(peer) | Collective::Gather(peer) => {
                parts.push(message(Operation::Send(peer), block(0)));
            }
            Collective::Receive(peer) | Collective::Scatter(peer) => {
                parts.push(message(Operation::Receive(peer), block(0)));
            }
            ref all_to_all => {
                let ranges = |peer: Rank| match all_to_all {
                    Collective::AllToAllV { sends, receives } => {
                        (sends[peer.index()].clone(), receives[peer.index()].clone())
                    }
                    _ => (block(peer.0), block(peer.0)),
                };
                let (from, to) = ranges(rank);
                if from.end - from.start != to.end - to.start {
                    return Err(Error::argument(format_args!(
                        "{rank} sends itself the elements {from:?}, but receives {to:?}"
                    )));
                }
                parts.extend(own(from, to));
                for peer in others {
                    let (from, to) = ranges(peer);
                    parts.push(message(Operation::Send(peer), from));
                    parts.push(message(Operation::Receive(peer), to));
                }
            }
        }
        Ok(())
    }
}

/// The same transfer, run on a byte that means nothing.
fn without_data(transfer: Transfer, state: &State) -> Part {
    let operation = match transfer.is_message() {
        true => transfer.shape.operation,
        false => TOKEN,
    };
    let byte = state.spare_byte();
    Part::Transfer(Transfer {
        label: transfer.label,
        ..Transfer::new(operation, DataType::U8, 1, byte, byte)
    })
}
