//! What a communicator does for its queue: links, the journal, statistics and failures.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyccl_diagnosis::Words;
use anyccl_host::{LiveStream, VendorCommunicator};
use anyccl_plugin_api::abi::{Reduction, Relocation};
use anyccl_process::Backoff;
use anyccl_scheduler::{
    Client, Connector, Counter, End, EndKey, Lender, Observer, Queue, Target, Transfer,
};

use super::watch::mismatch;
use super::{Handle, Inner, Wait};
use crate::device::Turn;
use crate::{Error, Result};

impl Client for Handle {
    type Turn<'a> = Turn<'a>;

    #[inline]
    fn queue(&self) -> &Queue {
        &self.queue
    }

    #[inline]
    fn lender(&self) -> &impl Lender {
        &*self.registry
    }

    #[inline]
    fn admit(&self) -> Result<()> {
        self.registry.peers.serve();
        self.condition.check_deaths_unless_receiving()
    }

    fn check(&self) -> Result<()> {
        Inner::check(self)
    }

    fn await_streams(&self) -> Result<()> {
        self.finalize()
    }

    fn fail(&self, error: Error) -> Error {
        self.condition.fail(error)
    }

    fn mismatch(&self, end: &End, expected: u64) -> Error {
        mismatch(&self.condition, end, expected)
    }

    fn release(&self) {
        self.condition.release();
    }

    fn wake_pumps<'a>(&self, ends: impl Iterator<Item = &'a End>, bytes: u64) -> Result<()> {
        self.progress.wake(ends, bytes)
    }

    fn run_in_parallel(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        self.pool.run(count, task);
    }

    fn first_use(&self) -> Turn<'_> {
        self.device.first_use()
    }

    fn forward(
        &self,
        targets: impl Iterator<Item = Target>,
    ) -> Result<(Vec<Relocation>, Arc<dyn Send + Sync>)> {
        self.relocation.add(&self.device, targets)
    }

    unsafe fn reduce_on_host(&self, stream: LiveStream, reduction: &Reduction) -> Result<()> {
        let reducer = self.host_reducer.as_ref().expect("the device lacks a type");
        // SAFETY: the scheduler keeps the operands until the stream has passed them.
        unsafe { reducer.reduce(stream, reduction) }
    }

    fn library(&self) -> Option<&VendorCommunicator> {
        Some(&self.library.get()?.communicator)
    }

    fn admit_to_library<'a>(&self, mut calls: impl Iterator<Item = &'a Transfer>) -> Result<()> {
        let Some(library) = self.library.get() else {
            return Ok(());
        };
        let mut recent = library.recent_calls.lock();
        let Some((peer, call)) = calls.find_map(|call| Some((recent.enter(call)?, call))) else {
            return Ok(());
        };
        let error = Error::usage(format_args!(
            "{} made another call than {}, which called {}; the log and later errors show both calls",
            self.condition.describe(peer),
            self.condition.describe(self.condition.rank),
            Words(call.label),
        ));
        Err(self.condition.fail_for_mismatch(peer, error))
    }
}

impl Connector for Handle {
    fn connect(missing: &[(&Self, Vec<EndKey>)]) -> Result<()> {
        let mut ranks = Vec::from_iter(missing.iter().map(|(comm, ends)| {
            let mut setup = comm.link_setup.lock();
            setup.want(ends);
            let wait = Wait::new(&comm.condition);
            (comm, setup, wait)
        }));
        let mut backoff =
            Backoff::crowded(missing.first().map_or(1, |(comm, _)| comm.queue.crowding));
        loop {
            let mut is_done = true;
            for (comm, setup, wait) in &mut ranks {
                let steering = |link| comm.surveyor.as_ref()?.address_for(link);
                if setup.advance(&comm.queue, &comm.device, &steering)? {
                    backoff.reset();
                }
                let mut awaited = setup.awaited().peekable();
                is_done &= awaited.peek().is_none();
                wait.check(awaited, "to make its first call that needs a new link")?;
            }
            if is_done {
                return Ok(());
            }
            backoff.pause();
        }
    }
}

impl Observer for Handle {
    #[inline]
    fn begin<'a>(&self, transfers: impl Iterator<Item = &'a Transfer>) {
        let chunks = self.counters[Counter::Chunks as usize].load(Relaxed);
        let calls = &self.condition.recorder.calls;
        calls.begin(transfers, chunks, Instant::now());
    }

    fn retract(&self) {
        self.condition.recorder.calls.retract();
    }

    #[inline]
    fn count(&self, counter: Counter, amount: u64) {
        // The queue's lock keeps other writers out.
        let counter = &self.counters[counter as usize];
        counter.store(counter.load(Relaxed) + amount, Relaxed);
    }

    fn captured(&self, opens_places: bool) {
        self.condition.recorder.calls.captured(opens_places);
    }

    #[inline]
    fn end(&self) {
        let is_timed = self.condition.gauges.is_timed.load(Relaxed);
        let calls = &self.condition.recorder.calls;
        calls.end(is_timed.then(Instant::now));
        if is_timed {
            super::status::follow_on_device(&self.condition);
        }
    }
}
