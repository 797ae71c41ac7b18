//! Breaks a call into the parts that the scheduler runs.

use std::ops::Range;

use anyccl_planner::{DataType, Operation, Rank, Reducer, Selection, Shape};
use smallvec::SmallVec;

use super::validate::Resolved;
use super::{Call, Collective, Factor, Op, Scalar, Sequence, Stated, Within};
use crate::{Communicator, Error, Result};

pub(crate) type Parts = SmallVec<[Part; 1]>;

/// A piece of a call.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Part {
    Planned(Planned),
    Copy { to: u64, from: u64, bytes: u64 },
    SendToSelf { from: u64, bytes: u64 },
    ReceiveFromSelf { to: u64, bytes: u64 },
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Planned {
    /// What runs. A barrier or an empty call moves one byte of the communicator's own.
    pub shape: Shape,
    pub stated: Stated,
    /// Its place in the sequence, once that is known.
    pub place: Option<u16>,
    /// Whether its input and output overlap without being in place.
    pub overlaps_itself: bool,
    pub selection: Selection,
    pub input: u64,
    pub output: u64,
    /// As in `abi::Arithmetic`.
    pub scale: u64,
    pub scale_address: u64,
}

impl Call<'_> {
    /// Adds the call's parts to `parts`, or leaves them as they were if it is wrong. Returns
    /// whether they may overlap each other.
    pub(crate) fn split(&self, comm: &Communicator, parts: &mut Parts) -> Result<bool> {
        let buffers = self.resolve(comm)?;
        let (operation, op) = match self.collective {
            Collective::AllReduce(op) => (Operation::AllReduce(op.reducer()), Some(op)),
            Collective::Reduce(op, root) => (Operation::Reduce(op.reducer(), root), Some(op)),
            Collective::ReduceScatter(op) => (Operation::ReduceScatter(op.reducer()), Some(op)),
            Collective::AllGather => (Operation::AllGather, None),
            Collective::Broadcast(root) => (Operation::Broadcast(root), None),
            Collective::Barrier => {
                let mut barrier = Planned::moving(TOKEN, 0, 0, 0).without_data(comm);
                barrier.stated = Stated::new(barrier.stated.shape, Within::Barrier, true);
                parts.push(Part::Planned(barrier));
                return Ok(false);
            }
            _ => {
                self.split_into_messages(comm, &buffers, parts)?;
                return Ok(!buffers.is_apart(self.data_type.bytes()));
            }
        };
        let width = self.data_type.bytes();
        let mut planned = match op {
            Some(op) => Planned::reducing(comm, operation, op, self.data_type, &buffers)?,
            None => Planned::moving(
                operation,
                buffers.input,
                buffers.output,
                buffers.count * width,
            ),
        };
        if buffers.count == 0 {
            let has_peers = comm.size() > 1;
            parts.extend(has_peers.then(|| Part::Planned(planned.without_data(comm))));
            return Ok(false);
        }
        if let Some((list, required)) = &self.algorithms {
            match comm.topology().select(&planned.shape, list) {
                Ok(selection) => planned.selection = selection,
                Err(error) if *required => return Err(Error::argument(error)),
                Err(_) => {}
            }
        }
        planned.overlaps_itself = !buffers.suits_a_plan(comm.rank(), width);
        parts.push(Part::Planned(planned));
        Ok(planned.overlaps_itself)
    }

    fn split_into_messages(
        &self,
        comm: &Communicator,
        buffers: &Resolved,
        parts: &mut Parts,
    ) -> Result<()> {
        let (rank, size, width) = (comm.rank(), comm.size(), self.data_type.bytes());
        let &Resolved {
            input,
            output,
            count,
            ..
        } = buffers;
        let block = |index: u32| u64::from(index) * count..(u64::from(index) + 1) * count;
        let within = match self.collective {
            Collective::Send(_) | Collective::Receive(_) => Within::Itself,
            Collective::Gather(root) => Within::Gather(root),
            Collective::Scatter(root) => Within::Scatter(root),
            _ => Within::AllToAll,
        };
        let mut is_first = true;
        // An empty message is a message too, as in NCCL, and only an empty receive matches it.
        let mut message = |operation, range: Range<u64>| {
            let (start, bytes) = (
                range.start.wrapping_mul(width),
                (range.end - range.start) * width,
            );
            let (from, to) = (input.wrapping_add(start), output.wrapping_add(start));
            let mut planned = match operation {
                Operation::Send(peer) if peer == rank => return Part::SendToSelf { from, bytes },
                Operation::Receive(peer) if peer == rank => {
                    return Part::ReceiveFromSelf { to, bytes };
                }
                _ if bytes == 0 => Planned::moving(operation, 0, 0, 0).without_data(comm),
                _ => Planned::moving(operation, from, to, bytes),
            };
            let is_first = std::mem::take(&mut is_first);
            planned.stated = Stated::new(planned.stated.shape, within, is_first);
            Part::Planned(planned)
        };
        let own = |from: Range<u64>, to: Range<u64>| {
            (!from.is_empty()).then(|| Part::Copy {
                to: output + to.start * width,
                from: input + from.start * width,
                bytes: (from.end - from.start) * width,
            })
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
        Part::Planned(planned) if planned.stated.is_lone_message() => Some(&mut planned.stated),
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
        (messages.into_iter()).for_each(|message| message.within = Within::Exchange);
    }
}

/// All of a call that its plan depends on.
pub(crate) type PlanKey = (Shape, Selection);

/// What a collective with no data runs as, so that every rank hears from every other.
const TOKEN: Operation = Operation::AllReduce(Reducer::Max);

impl Planned {
    /// Its place, which is the next of `sequence` unless it has one.
    #[inline]
    pub fn place_in(&self, sequence: &mut Sequence) -> u16 {
        match self.place {
            Some(place) => place,
            None => sequence.advance(&self.stated),
        }
    }

    /// The same call, run on a byte that means nothing.
    fn without_data(self, comm: &Communicator) -> Self {
        let (operation, byte) = (self.shape.operation, comm.0.condition.spare_byte());
        let operation = operation.peer().map_or(TOKEN, |_| operation);
        Self {
            stated: self.stated,
            ..Self::moving(operation, byte, byte, 1)
        }
    }

    pub fn key(&self) -> PlanKey {
        (self.shape, self.selection)
    }

    /// Data that only moves is bytes, so that ranks need not agree on its type.
    fn moving(operation: Operation, input: u64, output: u64, bytes: u64) -> Self {
        Self::of(operation, DataType::U8, bytes, input, output)
    }

    pub fn of(
        operation: Operation,
        data_type: DataType,
        count: u64,
        input: u64,
        output: u64,
    ) -> Self {
        let shape = Shape {
            operation,
            data_type,
            count,
        };
        Self {
            shape,
            stated: Stated::whole(shape),
            place: None,
            overlaps_itself: false,
            selection: Selection::default(),
            input,
            output,
            scale: 0,
            scale_address: 0,
        }
    }

    fn reducing(
        comm: &Communicator,
        operation: Operation,
        op: Op,
        data_type: DataType,
        buffers: &Resolved,
    ) -> Result<Self> {
        let mut planned = Self::of(
            operation,
            data_type,
            buffers.count,
            buffers.input,
            buffers.output,
        );
        if let (DataType::F8E4M3 | DataType::F8E5M2, Some(Err(refusal))) =
            (data_type, comm.0.condition.float8.get())
        {
            return Err(refusal.clone());
        }
        match op {
            Op::PreMulSum(Scalar(Factor::Bits(_, Some(own)))) if own != data_type => {
                let (own, elements) = (own.name(), data_type.name());
                let message = format!("the scalar is {own}, but the elements are {elements}");
                return Err(Error::argument(message));
            }
            Op::PreMulSum(Scalar(Factor::Bits(bits, _))) => {
                planned.scale = anyccl_host::widen(data_type, bits, comm.device().float8());
            }
            Op::PreMulSum(Scalar(Factor::OnDevice(0))) => {
                return Err(Error::argument("the scalar's address is null"));
            }
            Op::PreMulSum(Scalar(Factor::OnDevice(address))) => planned.scale_address = address,
            _ => {}
        }
        Ok(planned)
    }
}

impl Op {
    fn reducer(self) -> Reducer {
        match self {
            Self::Sum => Reducer::Sum,
            Self::Product => Reducer::Product,
            Self::Max => Reducer::Max,
            Self::Min => Reducer::Min,
            Self::Average => Reducer::Average,
            Self::PreMulSum(_) => Reducer::PreMulSum,
        }
    }
}
