//! Splits a call into the parts that the scheduler runs.

use std::ops::Range;

use anyccl_host::{DeviceSlice, Error, Result};
use anyccl_planner::{DataType, Operation, Rank, Reducer};
use anyccl_scheduler::{Label, Origin, Part, Parts, State, Transfer};
use smallvec::SmallVec;

use super::check::Checked;
use super::{Call, Collective, Op};
use crate::communicator::Inner;

/// What a collective with no data runs as, so that every rank hears from every other.
const TOKEN: Operation = Operation::AllReduce(Reducer::Max);

impl Call<'_> {
    /// Adds the call's parts to `parts`, or leaves them as they were if it is wrong. Returns
    /// whether the new parts may overlap each other.
    pub(crate) fn split(&self, comm: &Inner, parts: &mut Parts) -> Result<bool> {
        let queue = &comm.queue;
        let size = comm.topology.size();
        let checked = self.check(&comm.device, queue.rank(), size)?;
        let Checked { input, output, .. } = checked;
        let (operation, op) = match self.collective {
            Collective::AllReduce(op) => (Operation::AllReduce(op.reducer()), Some(op)),
            Collective::Reduce(op, root) => (Operation::Reduce(op.reducer(), root), Some(op)),
            Collective::ReduceScatter(op) => (Operation::ReduceScatter(op.reducer()), Some(op)),
            Collective::AllGather => (Operation::AllGather, None),
            Collective::Broadcast(root) => (Operation::Broadcast(root), None),
            Collective::Barrier => {
                let mut barrier = Transfer::new(TOKEN, DataType::U8, 0, input, output);
                barrier.label = Label::new(barrier.shape, Origin::Barrier, true);
                parts.push(without_data(barrier, &queue.state));
                return Ok(false);
            }
            _ => {
                self.split_into_messages(comm, &checked, parts)?;
                return Ok(!checked.is_apart());
            }
        };
        // Data that only moves is bytes, so that ranks need not agree on its type.
        let (data_type, count) = match op {
            Some(_) => (self.data_type, checked.count),
            None => (DataType::U8, checked.count * self.data_type.bytes()),
        };
        if matches!(data_type, DataType::F8E4M3 | DataType::F8E5M2) {
            comm.float8.clone()?;
        }
        let mut transfer = Transfer::new(operation, data_type, count, input, output);
        if let Some(Op::PreMulSum(scalar)) = op {
            (transfer.scale, transfer.scale_on_device) =
                scalar.resolve(data_type, comm.device.float8())?;
        }
        if count == 0 {
            parts.extend((size > 1).then(|| without_data(transfer, &queue.state)));
            return Ok(false);
        }
        if let Some((list, is_required)) = &self.algorithms {
            match comm.topology.select(&transfer.shape, list) {
                Ok(selection) => transfer.selection = selection,
                Err(error) if *is_required => return Err(Error::argument(error)),
                Err(_) => {}
            }
        }
        // Plans are right for buffers that are apart or exactly in place, and for no others.
        transfer.overlaps_itself = !checked.is_in_place(queue.rank()) && !checked.is_apart();
        parts.push(Part::Transfer(transfer));
        Ok(transfer.overlaps_itself)
    }

    /// Whether some rank splits it into a message for each peer, which is worth doing only once.
    #[inline]
    pub(crate) fn has_part_for_each_peer(&self) -> bool {
        use Collective::{AllToAll, AllToAllV, Gather, Scatter};
        matches!(
            self.collective,
            AllToAll | AllToAllV { .. } | Gather(_) | Scatter(_)
        )
    }

    fn split_into_messages(
        &self,
        comm: &Inner,
        checked: &Checked,
        parts: &mut Parts,
    ) -> Result<()> {
        let rank = comm.queue.rank();
        let size = comm.topology.size();
        let width = self.data_type.bytes();
        let block =
            |index: u32| u64::from(index) * checked.count..u64::from(index + 1) * checked.count;
        let cut = |buffer: DeviceSlice, range: Range<u64>| match range.is_empty() {
            true => DeviceSlice::default(),
            false => buffer.slice(range.start * width, (range.end - range.start) * width),
        };
        let origin = match self.collective {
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
                Operation::Send(_) => (cut(checked.input, range), none),
                _ => (none, cut(checked.output, range)),
            };
            let bytes = input.bytes() + output.bytes();
            let mut transfer = match operation {
                Operation::Send(peer) if peer == rank => return Part::SendToSelf(input),
                Operation::Receive(peer) if peer == rank => return Part::ReceiveFromSelf(output),
                _ => Transfer::new(operation, DataType::U8, bytes, input, output),
            };
            transfer.label = Label::new(transfer.shape, origin, std::mem::take(&mut is_first));
            match bytes {
                0 => without_data(transfer, &comm.queue.state),
                _ => Part::Transfer(transfer),
            }
        };
        let own = |from: Range<u64>, to| {
            (!from.is_empty())
                .then(|| Part::Copy(cut(checked.output, to), cut(checked.input, from)))
        };
        // Starting after itself spreads the first messages over all ranks.
        let others = (rank.0 + 1..size).chain(0..rank.0).map(Rank);

        match self.collective {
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

/// Lets a group's sends and receives stand for all-to-alls, if it has as many of each for every
/// peer. No other message can then be taken for a part of a collective.
pub(crate) fn mark_exchange(parts: &mut [Part], size: u32) {
    let messages = parts.iter_mut().filter_map(|part| match part {
        Part::Transfer(transfer) if transfer.label.is_lone_message() => Some(&mut transfer.label),
        _ => None,
    });
    let messages = SmallVec::<[_; 16]>::from_iter(messages);
    let directions = 2 * (size as usize - 1);
    if messages.is_empty() || messages.len() % directions != 0 {
        return;
    }
    let mut counts = SmallVec::<[_; 16]>::from_elem([0; 2], size as usize);
    for message in &messages {
        match message.shape.operation {
            Operation::Send(peer) => counts[peer.index()][0] += 1,
            Operation::Receive(peer) => counts[peer.index()][1] += 1,
            _ => {}
        }
    }
    let share = messages.len() / directions;
    if counts.as_flattened().iter().all(|&count| count <= share) {
        (messages.into_iter()).for_each(|message| message.origin = Origin::Exchange);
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
