//! What the benchmark asks of a collective library, and anyccl's implementation of it.

use anyccl::planner::Reducer;
use anyccl::{Call, Collective, Communicator, Group, Op, Rank, Scalar, Stream};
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
        // is synchronised, which is all that the calls need to run.
        unsafe {
            if case.kind == Kind::SendRecv {
                return Ok(group(self, case, buffers, stream)?.enqueue()?);
            }
            let call = call(collective(case, self.rank()), case, buffers);
            Ok(Communicator::enqueue(self, call, stream)?)
        }
    }

    fn check(&self) -> Result<()> {
        Ok(Communicator::check(self)?)
    }
}

/// The algorithm that anyccl uses for a case, if it has a choice.
pub fn algorithm(communicator: &Communicator, case: &Case) -> Result<Option<&'static str>> {
    let plan = |shape| communicator.plan(&shape);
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
    let rank = communicator.rank();
    let receive = (case.kind == Kind::SendRecv).then(|| Collective::Receive(case.previous(rank)));
    let mut group = Group::new();
    for collective in [collective(case, rank)].into_iter().chain(receive) {
        // SAFETY: the buffers are only used if the group is run.
        unsafe { group.add_on(communicator, call(collective, case, buffers), stream) }?;
    }
    Ok(group)
}

/// # Safety
///
/// The call may be run only if the buffers are as `Library::enqueue` demands.
unsafe fn call(collective: Collective, case: &Case, buffers: Addresses) -> Call<'static> {
    let Addresses { input, output } = buffers;
    // SAFETY: the call has the case's count and type, which the buffers fit.
    unsafe { Call::raw(collective, input, output, case.count, case.data_type) }
}

/// A case's call, or of a send-recv the first.
fn collective(case: &Case, rank: Rank) -> Collective {
    let op = || match case.reducer {
        Reducer::Sum => Op::Sum,
        Reducer::Product => Op::Product,
        Reducer::Max => Op::Max,
        Reducer::Min => Op::Min,
        Reducer::Average => Op::Average,
        Reducer::PreMulSum => Op::PreMulSum(Scalar::bits(case.scalar(rank))),
    };
    match case.kind {
        Kind::AllReduce => Collective::AllReduce(op()),
        Kind::Reduce => Collective::Reduce(op(), case.root),
        Kind::Broadcast => Collective::Broadcast(case.root),
        Kind::AllGather => Collective::AllGather,
        Kind::ReduceScatter => Collective::ReduceScatter(op()),
        Kind::AllToAll => Collective::AllToAll,
        Kind::AllToAllV => Collective::AllToAllV {
            sends: case.sends(rank),
            receives: case.receives(rank),
        },
        Kind::Gather => Collective::Gather(case.root),
        Kind::Scatter => Collective::Scatter(case.root),
        Kind::SendRecv => Collective::Send(case.next(rank)),
        Kind::Barrier => Collective::Barrier,
    }
}
