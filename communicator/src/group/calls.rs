//! Calls that are made one at a time.

use std::sync::atomic::Ordering::Relaxed;

use anyccl_planner::Rank;
use anyccl_scheduler::{Part, Parts};

use crate::communicator::Hold;
use crate::{Call, Collective, Communicator, Group, Memory, MemoryMut, Op, Result, Stream};

impl Communicator {
    /// Runs any call to its end.
    pub fn run(&self, call: Call<'_>) -> Result<()> {
        if let Some(outcome) = self.run_small_call(&call) {
            return outcome.and_then(|()| self.0.finalize());
        }
        let mut group = Group::new();
        group.add(self, call)?;
        group.run()
    }

    /// Enqueues a call on `stream`, as a [`Group`] of only that call would.
    ///
    /// # Safety
    ///
    /// As for [`Group::add_on`] and [`Group::enqueue`].
    #[inline]
    pub unsafe fn enqueue(&self, call: Call<'_>, stream: Stream) -> Result<()> {
        if stream == Stream(0)
            && let Some(outcome) = self.run_small_call(&call)
        {
            return outcome;
        }
        let mut group = Group::new();
        // SAFETY: the stream is this device's, and it and the buffers last until the call has run.
        unsafe {
            group
                .add_on(self, call, stream)
                .and_then(|()| group.enqueue())
        }
    }

    /// Runs a host device's small call without a group, if it can. A group also reports whatever is
    /// wrong with a call, and logs it.
    #[inline]
    fn run_small_call(&self, call: &Call<'_>) -> Option<Result<()>> {
        let comm = &*self.0;
        let is_logged = || tracing::enabled!(target: "COLL", tracing::Level::INFO);
        if !comm.device.is_host() || call.has_part_for_each_peer() || is_logged() {
            return None;
        }
        let mut parts = Parts::new();
        let (Ok(false), [Part::Transfer(_)]) = (call.split(comm, &mut parts), &parts[..]) else {
            return None;
        };
        let ticket = match &comm.surveyor {
            Some(surveyor) => Some((surveyor, surveyor.try_admit(&mut parts)?)),
            None => None,
        };
        (comm.condition.hold.stream).store(Hold::NO_STREAM, Relaxed);
        let outcome = match &mut parts[0] {
            Part::Transfer(transfer) => anyccl_scheduler::run_small_call(comm, transfer),
            _ => None,
        };
        if let Some((surveyor, ticket)) = ticket {
            surveyor.settle(ticket, outcome.is_some());
        }
        Some(outcome?.map_err(|error| comm.condition.explain(error)))
    }

    /// Replaces `data` by the reduction of every rank's.
    pub fn all_reduce(&self, data: &mut (impl MemoryMut + ?Sized), op: Op) -> Result<()> {
        self.run(Call::in_place(Collective::AllReduce(op), data))
    }

    /// Replaces `data` by that of `root`.
    pub fn broadcast(&self, data: &mut (impl MemoryMut + ?Sized), root: Rank) -> Result<()> {
        self.run(Call::in_place(Collective::Broadcast(root), data))
    }

    /// Fills `output` with every rank's `input`, in the order of the ranks.
    pub fn all_gather<I, O>(&self, input: &I, output: &mut O) -> Result<()>
    where
        I: Memory + ?Sized,
        O: MemoryMut<Element = I::Element> + ?Sized,
    {
        self.run(Call::new(Collective::AllGather, input, output))
    }

    /// Fills `output` with this rank's block of the reduction of every rank's `input`.
    pub fn reduce_scatter<I, O>(&self, input: &I, output: &mut O, op: Op) -> Result<()>
    where
        I: Memory + ?Sized,
        O: MemoryMut<Element = I::Element> + ?Sized,
    {
        self.run(Call::new(Collective::ReduceScatter(op), input, output))
    }

    /// Sends `data` to `peer`. It may wait until the peer receives, so ranks that send to each
    /// other must put their sends and receives in a [`Group`].
    pub fn send(&self, data: &(impl Memory + ?Sized), peer: Rank) -> Result<()> {
        self.run(Call::send(data, peer))
    }

    /// Fills `data` with the next message from `peer`, which must have the same size.
    pub fn receive(&self, data: &mut (impl MemoryMut + ?Sized), peer: Rank) -> Result<()> {
        self.run(Call::receive(data, peer))
    }

    /// Waits until every rank has called this.
    pub fn barrier(&self) -> Result<()> {
        self.run(Call::barrier())
    }
}
