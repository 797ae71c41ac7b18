//! Runs a group in which some communicator has a vendor's library.
//!
//! The ranks of a communicator may group its calls differently, and a GPU may have one queue for
//! all streams. So every rank enqueues in one order:
//!
//! 1. Communicator by communicator, its collectives up to the last that cannot be part of 2 or 3.
//! 2. The other calls of the communicators that are one island, as one group of the vendor's.
//! 3. The remaining calls, as one group of anyccl's.
//!
//! Where there is more than step 2, each communicator gets a stream of its own.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyccl_host::{DeviceSlice, LiveStream};
use anyccl_planner::{DataType, Operation, Reducer, Shape, Way};
use anyccl_plugin_api::abi::{VendorCall, VendorOperation, VendorReducer};
use anyccl_scheduler::{HostCalls, Observer, Part, Transfer, fail_all};
use parking_lot::MutexGuard;
use smallvec::{SmallVec, smallvec};

use super::phases::{self, Pipeline};
use crate::communicator::{Handle, Inner};
use crate::vendor::Island;
use crate::{Error, Result};

type Batch = anyccl_scheduler::Batch<Handle>;
type Batches = anyccl_scheduler::Batches<Handle>;

/// A batch of which a vendor's library gets some part, on this rank or on others.
pub(super) struct Shared<'a> {
    pub batch: &'a Batch,
    pub comm: &'a Handle,
    pub island: &'a Island,
    pub pipeline: MutexGuard<'a, Pipeline>,
    /// The calls of step 1.
    pub head: Vec<(Transfer, Way)>,
    /// The calls of step 2 or 3.
    tail: SmallVec<[Transfer; 1]>,
    /// The rank's copies to itself, as destination and source.
    copies: Vec<(DeviceSlice, DeviceSlice)>,
    /// Where the work goes. It follows what is in `others`, and they follow it.
    pub stream: LiveStream,
    others: SmallVec<[LiveStream; 1]>,
    capture: Option<u64>,
}

pub(super) fn start(batches: &mut [Batch], calls: HostCalls) -> Result<()> {
    for batch in batches.iter_mut().filter(|b| b.comm.island.get().is_some()) {
        // The calls are regrouped below, so each takes its place along.
        (batch.comm.queue.lock()).record(&*batch.comm, &mut batch.parts);
        batch.is_recorded = true;
    }
    let outcome = share_out(batches, calls);
    for Batch { comm, .. } in batches.iter().filter(|batch| batch.is_recorded) {
        if outcome.is_err() {
            comm.queue.lock().retract(&**comm);
        }
        comm.end();
    }
    outcome
}

/// A batch of parts that the scheduler runs itself. Only a rail records them anew.
pub(super) fn batch_on(
    comm: &Arc<Handle>,
    stream: LiveStream,
    parts: impl IntoIterator<Item = Part>,
) -> Batch {
    Batch {
        comm: comm.clone(),
        parts: parts.into_iter().collect(),
        streams: smallvec![Some(stream)],
        is_recorded: comm.island.get().is_some(),
    }
}

fn share_out(batches: &[Batch], calls: HostCalls) -> Result<()> {
    let (mut shared, mut own) = (SmallVec::<[_; 1]>::new(), SmallVec::<[_; 1]>::new());
    for batch in batches {
        match Shared::of(batch)? {
            Some(batch) => shared.push(batch),
            None => own.push(batch),
        }
    }
    if shared.is_empty() {
        return anyccl_scheduler::submit(&mut Batches::from_iter(batches.iter().cloned()), calls);
    }
    let passes = |s: &Shared<'_>| s.head.is_empty() && !s.comm.device.is_host();
    let direct = batches.len() == 1 || own.is_empty() && shared.iter().all(passes);
    for batch in &mut shared {
        batch.choose(calls, direct)?;
    }
    // Before the gates, behind which no retired memory could be freed to make room.
    let reserve = |s: &mut Shared<'_>| s.pipeline.reserve(s.comm, s.island, &s.head);
    let reserved = shared.iter_mut().try_for_each(reserve);
    let arenas = shared.iter().map(|batch| batch.comm.device.arena());
    let _gates: SmallVec<[_; 1]> = arenas.map(|arena| arena.enqueuing()).collect();
    let count = |batch: &Shared<'_>| batch.island.activity.fetch_add(1, Relaxed);
    shared.iter().for_each(|batch| _ = count(batch));
    let outcome = reserved.and_then(|()| enqueue(&mut shared, &own, calls));
    let mut outcome = outcome.map_err(|e| fail_all(batches.iter().map(|b| &*b.comm), e));
    // Even after an error, so that the fences follow whatever was enqueued.
    for batch in &shared {
        outcome = outcome.and(batch.close());
        count(batch);
    }
    outcome
}

/// The batches without what a vendor's library has a part in, if there is any such call.
pub(super) fn own_share(batches: &[Batch]) -> Option<Batches> {
    let is_own = |batch: &Batch, part: &Part| match (batch.comm.island.get(), part) {
        (Some(island), Part::Transfer(call)) => {
            island.pipeline.lock().way(&batch.comm, island, call) == Way::Own
        }
        _ => true,
    };
    if batches.iter().all(|b| b.parts.iter().all(|p| is_own(b, p))) {
        return None;
    }
    let shares = batches.iter().map(|batch| {
        let mut share = batch.clone();
        share.parts.retain(|part| is_own(batch, part));
        share
    });
    Some(shares.collect())
}

/// Enqueues the calls of some batches as one group for each plugin.
pub(super) fn submit<'a, 'b: 'a>(
    calls: impl Iterator<Item = (&'a Shared<'b>, Transfer)>,
) -> Result<()> {
    let mut groups = SmallVec::<[(&Inner, SmallVec<[VendorCall; 1]>); 1]>::new();
    for (batch, planned) in calls {
        let (comm, call) = (&**batch.comm, batch.vendor_call(&planned));
        comm.counters.vendor_calls.fetch_add(1, Relaxed);
        let plugin = comm.device.plugin();
        match groups.iter_mut().find(|g| g.0.device.plugin() == plugin) {
            Some(group) => group.1.push(call),
            None => groups.push((comm, smallvec![call])),
        }
    }
    // SAFETY: the calls are made of live streams and device slices, and each island keeps its library.
    let submit = |(comm, calls): &(&Inner, SmallVec<_>)| unsafe {
        comm.device.context().submit_to_vendor(calls)
    };
    groups.iter().try_for_each(submit)
}

fn enqueue(shared: &mut [Shared<'_>], own: &[&Batch], calls: HostCalls) -> Result<()> {
    shared.iter_mut().try_for_each(|batch| batch.open())?;
    for ranks in shared.chunk_by(|a, b| a.comm.queue.order.0 == b.comm.queue.order.0) {
        phases::run(ranks)?;
    }
    let passes = |batch: &&Shared<'_>| batch.island.handover.is_one_island();
    let passed = shared.iter().filter(passes);
    submit(passed.flat_map(|batch| batch.passed().map(move |call| (batch, call))))?;

    let kept = shared.iter().filter(|batch| !passes(batch));
    let mut rest: Batches = kept.filter_map(Shared::kept).collect();
    rest.extend(own.iter().copied().cloned());
    if rest.is_empty() {
        return Ok(());
    }
    rest.sort_by_key(|batch| batch.comm.queue.order);
    anyccl_scheduler::submit(&mut rest, calls)
}

impl<'a> Shared<'a> {
    /// Nothing, if anyccl runs all of the batch.
    fn of(batch: &'a Batch) -> Result<Option<Self>> {
        let comm = &*batch.comm;
        let Some(island) = comm.island.get() else {
            return Ok(None);
        };
        comm.condition.status()?;
        let mut pipeline = island.pipeline.lock();
        let usual = match island.handover.is_one_island() {
            true => Way::Vendor,
            false => Way::Own,
        };
        let (mut head, mut tail) = (Vec::new(), SmallVec::<[Transfer; 1]>::new());
        for &call in batch.transfers() {
            let way = pipeline.way(comm, island, &call);
            if way == usual {
                tail.push(call);
                continue;
            }
            // Collectives keep their order, and messages stay together.
            let is_message = |call: &Transfer| call.shape.operation.peer().is_some();
            head.extend(tail.iter().filter(|c| !is_message(c)).map(|&c| (c, usual)));
            tail.retain(|call| is_message(call));
            head.push((call, way));
        }
        if usual == Way::Own && head.is_empty() {
            return Ok(None);
        }
        Ok(Some(Self {
            batch,
            comm,
            island,
            pipeline,
            head,
            tail,
            copies: batch.copies()?,
            stream: LiveStream::DEFAULT,
            others: SmallVec::new(),
            capture: None,
        }))
    }

    /// Finds the streams. With `direct`, the work goes on one of the caller's.
    fn choose(&mut self, calls: HostCalls, direct: bool) -> Result<()> {
        self.others = self.batch.resolve_streams(calls)?;
        self.capture = self.comm.queue.device.capture(&self.others)?;
        self.stream = match direct {
            true => self.others[0],
            false => self.comm.queue.lock().streams.own(0)?,
        };
        self.others.retain(|stream| *stream != self.stream);
        Ok(())
    }

    /// Enqueues all that comes before the calls.
    fn open(&mut self) -> Result<()> {
        let (comm, stream) = (self.comm, self.stream);
        comm.condition.state.expect_gates()?;
        self.check_against_peers()?;
        let mut resources = comm.queue.lock();
        let own = |call: &&(Transfer, Way)| call.1 == Way::Own;
        let mut calls = self.head.len() - self.head.iter().filter(own).count();
        if self.island.handover.is_one_island() {
            calls += self.tail.len();
        }
        comm.counters.calls.fetch_add(calls as u64, Relaxed);
        resources.streams.join(&self.others, &[stream])?;
        resources.streams.follow(stream, self.capture)?;
        if self.capture.is_some() {
            resources.note_capture(comm);
            // anyccl's own calls among these will follow it.
            resources.streams.mark_in_capture(stream)?;
            (comm.queue).retain(stream, false, self.pipeline.scratch.clone())?;
        }
        Ok(())
    }

    /// Fails if a rank of the island has given the library another call. A replay is in no ledger.
    fn check_against_peers(&self) -> Result<()> {
        let (condition, ledger) = (&self.comm.condition, self.island.ledger.as_ref());
        let is_counted = self.capture.is_none() && condition.recorder.calls.is_exact();
        let Some(mut ledger) = ledger.filter(|_| is_counted).map(|ledger| ledger.lock()) else {
            return Ok(());
        };
        let head = self.head.iter().filter(|call| call.1 != Way::Own);
        let tail = (self.tail.iter()).filter(|_| self.island.handover.is_one_island());
        let mut calls = head.map(|call| &call.0).chain(tail);
        let Some((peer, call)) = calls.find_map(|call| Some((ledger.enter(call)?, call))) else {
            return Ok(());
        };
        let error = Error::usage(format_args!(
            "{} made another call than {}, which called {}; the log and later errors show both calls",
            condition.describe(peer),
            condition.describe(condition.rank),
            call.label,
        ));
        Err(condition.fail_for_mismatch(peer, error))
    }

    /// Enqueues all that comes after the calls.
    fn close(&self) -> Result<()> {
        let resources = self.comm.queue.lock();
        let held = self.hold_if_failed();
        let marked = resources.streams.mark(self.stream, self.capture);
        let closed =
            (held.and(marked)).and_then(|()| resources.streams.join(&[self.stream], &self.others));
        closed.map_err(|error| self.comm.condition.fail(error))?;
        // A host's stream zero has run the calls, and must return their failure.
        let has_run =
            self.stream == LiveStream::DEFAULT || self.others.contains(&LiveStream::DEFAULT);
        match has_run && self.comm.device.is_host() {
            true => self.comm.check(),
            false => Ok(()),
        }
    }

    /// A library whose peer has aborted may deliver garbage, so a wait follows its calls that a
    /// failure makes last.
    fn hold_if_failed(&self) -> Result<()> {
        let (device, condition) = (&self.comm.device, &self.comm.condition);
        let is_caller = device.is_host() && self.stream == LiveStream::DEFAULT;
        if self.island.library.is_none() || is_caller || !device.context().can_wait_in(self.capture)
        {
            return Ok(());
        }
        let gates = condition.state.failure_gates();
        let count = if self.island.handover.is_one_island() {
            1
        } else {
            2
        };
        device.context().wait_flags(self.stream, &gates[..count])
    }

    /// The calls of step 2. A copy is a message to the rank itself, which saves a launch.
    fn passed(&self) -> impl Iterator<Item = Transfer> {
        let rank = self.comm.condition.rank;
        let copies = self.copies.iter().filter(|c| c.0 != c.1 && c.0.bytes() > 0);
        let copies = copies.flat_map(move |&(to, from)| {
            [Operation::Send(rank), Operation::Receive(rank)]
                .map(|operation| Transfer::new(operation, DataType::U8, to.bytes(), from, to))
        });
        self.tail.iter().copied().chain(copies)
    }

    /// The calls of step 3.
    fn kept(&self) -> Option<Batch> {
        let copies = self.copies.iter();
        let copies = copies.map(|&(to, from)| Part::Copy(to, from));
        let calls = self.tail.iter().copied().map(Part::Transfer);
        let batch = batch_on(&self.batch.comm, self.stream, calls.chain(copies));
        (!batch.parts.is_empty()).then_some(batch)
    }

    fn vendor_call(&self, call: &Transfer) -> VendorCall {
        let Shape {
            operation,
            data_type,
            count,
        } = call.shape;
        let library = self.island.library.as_ref();
        VendorCall {
            communicator: library.expect("a rank alone has no vendor calls").handle,
            stream: self.stream.raw(),
            operation: match operation {
                Operation::AllReduce(_) => VendorOperation::AllReduce,
                Operation::Reduce(..) => VendorOperation::Reduce,
                Operation::ReduceScatter(_) => VendorOperation::ReduceScatter,
                Operation::AllGather => VendorOperation::AllGather,
                Operation::Broadcast(_) => VendorOperation::Broadcast,
                Operation::Send(_) => VendorOperation::Send,
                Operation::Receive(_) => VendorOperation::Receive,
            },
            reducer: match operation.reducer() {
                None | Some(Reducer::Sum) => VendorReducer::Sum,
                Some(Reducer::Product) => VendorReducer::Product,
                Some(Reducer::Max) => VendorReducer::Max,
                Some(Reducer::Min) => VendorReducer::Min,
                Some(Reducer::Average) => VendorReducer::Average,
                Some(Reducer::PreMulSum) => VendorReducer::PreMulSum,
            },
            data_type,
            rank: operation.root().or(operation.peer()).map_or(0, |r| r.0),
            count,
            input: call.input.address(),
            output: call.output.address(),
            scale: call.scale,
            scale_address: call.scale_on_device.address(),
        }
    }
}
