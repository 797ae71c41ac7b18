//! What the benchmark asks of a collective library, and anyccl's implementation of it.

use anyccl::planner::Reducer;
use anyccl::{Call, Collective, Communicator, Group, Op, Scalar, Stream};
use anyhow::Result;

use super::case::Case;
use super::check::Addresses;
use crate::names::Kind;

/// One rank's communicator in some library.
pub trait Library {
    /// Does whatever would make the first such call wait for its peers, and enqueues nothing.
    fn prepare(&self, _case: &Case, _buffers: Addresses, _stream: Stream) -> Result<()> {
        Ok(())
    }

    /// Enqueues one call.
    ///
    /// # Safety
    ///
    /// The buffers must fit the case, and be left alone until the stream has been synchronised.
    unsafe fn enqueue(&self, case: &Case, buffers: Addresses, stream: Stream) -> Result<()>;

    /// The error of any call that failed after it was enqueued.
    fn check(&self) -> Result<()>;
}

impl Library for Communicator {
    fn prepare(&self, case: &Case, buffers: Addresses, stream: Stream) -> Result<()> {
        // SAFETY: the group is never run.
        Ok(unsafe { group(self, case, buffers, stream) }?.connect()?)
    }

    unsafe fn enqueue(&self, case: &Case, buffers: Addresses, stream: Stream) -> Result<()> {
        // SAFETY: this method demands buffers that fit the case and stay untouched until the stream
        // is synchronised, which is all that the group needs to run.
        Ok(unsafe { group(self, case, buffers, stream)?.enqueue() }?)
    }

    fn check(&self) -> Result<()> {
        Ok(Communicator::check(self)?)
    }
}

/// The algorithm that anyccl uses for a case, if it has a choice.
pub fn algorithm(communicator: &Communicator, case: &Case) -> Result<Option<&'static str>> {
    let plan = |shape| communicator.topology().plan(&shape, communicator.rank());
    let plan = case.shape().map(plan).transpose()?;
    Ok(plan.map(|plan| plan.algorithm))
}

/// # Safety
///
/// The group may be run only if the buffers are as `Library::enqueue` demands.
unsafe fn group(
    communicator: &Communicator,
    case: &Case,
    buffers: Addresses,
    stream: Stream,
) -> Result<Group<'static>> {
    let mut group = Group::new();
    let mut add = |collective| {
        let Addresses { input, output } = buffers;
        // SAFETY: the call has the case's count and type, and its buffers are only used if the
        // group is run, for which this function demands that they fit the case.
        unsafe {
            let call = Call::raw(collective, input, output, case.count, case.data_type);
            group.add_on(communicator, call, stream)
        }
    };
    let rank = communicator.rank();
    let op = || match case.reducer {
        Reducer::Sum => Op::Sum,
        Reducer::Product => Op::Product,
        Reducer::Max => Op::Max,
        Reducer::Min => Op::Min,
        Reducer::Average => Op::Average,
        Reducer::PreMulSum => Op::PreMulSum(Scalar::bits(case.scalar(rank))),
    };
    match case.kind {
        Kind::AllReduce => add(Collective::AllReduce(op())),
        Kind::Reduce => add(Collective::Reduce(op(), case.root)),
        Kind::Broadcast => add(Collective::Broadcast(case.root)),
        Kind::AllGather => add(Collective::AllGather),
        Kind::ReduceScatter => add(Collective::ReduceScatter(op())),
        Kind::AllToAll => add(Collective::AllToAll),
        Kind::AllToAllV => add(Collective::AllToAllV {
            sends: case.sends(rank),
            receives: case.receives(rank),
        }),
        Kind::Gather => add(Collective::Gather(case.root)),
        Kind::Scatter => add(Collective::Scatter(case.root)),
        Kind::SendRecv => add(Collective::Send(case.next(rank)))
            .and_then(|()| add(Collective::Receive(case.previous(rank)))),
        Kind::Barrier => add(Collective::Barrier),
    }?;
    Ok(group)
}
