//! Blocking calls, one at a time.

use anyccl_planner::Rank;

use crate::{Call, Collective, Communicator, Group, Memory, MemoryMut, Op, Result};

impl Communicator {
    /// Runs any call to its end.
    pub fn run(&self, call: Call<'_>) -> Result<()> {
        let mut group = Group::new();
        group.add(self, call)?;
        group.run()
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
