//! Breaks a call into the parts that the scheduler runs.

use std::ops::Range;

use anyccl_planner::{DataType, Operation, Rank, Reducer, Selection, Shape};

use super::validate::Resolved;
use super::{Call, Collective, Factor, Op, Scalar};
use crate::{Communicator, Error, Result, element};

/// A piece of a call.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Part {
    Planned(Planned),
    /// An all-reduce of one byte of the communicator's own.
    Barrier,
    Copy {
        to: u64,
        from: u64,
        bytes: u64,
    },
    SendToSelf {
        from: u64,
        bytes: u64,
    },
    ReceiveFromSelf {
        to: u64,
        bytes: u64,
    },
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Planned {
    pub shape: Shape,
    pub selection: Selection,
    pub input: u64,
    pub output: u64,
    /// As in `abi::Arithmetic`.
    pub scale: u64,
    pub scale_address: u64,
}

impl Call<'_> {
    /// Adds the call's parts to `parts`, or leaves them as they were if it is wrong.
    pub(crate) fn split(&self, comm: &Communicator, parts: &mut impl Extend<Part>) -> Result<()> {
        let buffers = self.resolve(comm)?;
        let (operation, op) = match self.collective {
            Collective::AllReduce(op) => (Operation::AllReduce(op.reducer()), Some(op)),
            Collective::Reduce(op, root) => (Operation::Reduce(op.reducer(), root), Some(op)),
            Collective::ReduceScatter(op) => (Operation::ReduceScatter(op.reducer()), Some(op)),
            Collective::AllGather => (Operation::AllGather, None),
            Collective::Broadcast(root) => (Operation::Broadcast(root), None),
            _ => return self.split_into_messages(comm, &buffers, parts),
        };
        let width = self.data_type.bytes();
        buffers.check_overlap(comm.rank(), width)?;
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
            return Ok(());
        }
        if let Some((list, required)) = &self.algorithms {
            match comm.topology().select(&planned.shape, list) {
                Ok(selection) => planned.selection = selection,
                Err(error) if *required => return Err(Error::argument(error)),
                Err(_) => {}
            }
        }
        parts.extend([Part::Planned(planned)]);
        Ok(())
    }

    fn split_into_messages(
        &self,
        comm: &Communicator,
        buffers: &Resolved,
        parts: &mut impl Extend<Part>,
    ) -> Result<()> {
        let (rank, size, width) = (comm.rank(), comm.size(), self.data_type.bytes());
        let &Resolved {
            input,
            output,
            count,
            ..
        } = buffers;
        let block = |index: u32| u64::from(index) * count..(u64::from(index) + 1) * count;
        let message = |operation, range: Range<u64>| {
            let (start, bytes) = (range.start * width, (range.end - range.start) * width);
            let (from, to) = (input.wrapping_add(start), output.wrapping_add(start));
            (bytes > 0).then(|| match operation {
                Operation::Send(peer) if peer == rank => Part::SendToSelf { from, bytes },
                Operation::Receive(peer) if peer == rank => Part::ReceiveFromSelf { to, bytes },
                _ => Part::Planned(Planned::moving(operation, from, to, bytes)),
            })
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
                parts.extend(
                    others.filter_map(|peer| message(Operation::Receive(peer), block(peer.0))),
                );
            }
            Collective::Scatter(root) if root == rank => {
                parts.extend(own(block(rank.0), block(0)));
                parts.extend(
                    others.filter_map(|peer| message(Operation::Send(peer), block(peer.0))),
                );
            }
            Collective::Send(peer) | Collective::Gather(peer) => {
                parts.extend(message(Operation::Send(peer), block(0)));
            }
            Collective::Receive(peer) | Collective::Scatter(peer) => {
                parts.extend(message(Operation::Receive(peer), block(0)));
            }
            Collective::Barrier => parts.extend([Part::Barrier]),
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
                    parts.extend(message(Operation::Send(peer), from));
                    parts.extend(message(Operation::Receive(peer), to));
                }
            }
        }
        Ok(())
    }
}

/// All of a call that its plan depends on.
pub(crate) type PlanKey = (Shape, Selection);

impl Planned {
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
        Self {
            shape: Shape {
                operation,
                data_type,
                count,
            },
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
                planned.scale = element::widen(data_type, bits, comm.device().float8());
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
