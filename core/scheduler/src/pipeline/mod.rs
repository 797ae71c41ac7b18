//! Runs a group in which a vendor's library has a part.
//!
//! The ranks of a communicator may group its calls differently, and a GPU may have one queue for
//! all streams. So every rank enqueues in one order:
//!
//! 1. Communicator by communicator and round by round, the collectives up to the last that cannot
//!    be part of 2 or 3.
//! 2. The other calls of the communicators that one library serves, as one group of the library's.
//! 3. The remaining calls, as one group on links.
//!
//! Links are made when their call's turn comes, since a peer may wait for an earlier call first.
//! Where there is more than step 2, each communicator gets a stream of its own.

mod library;
mod rounds;

use std::mem::take;

use anyccl_host::{LiveStream, Result};
use anyccl_planner::{DataType, Operation, VendorGroups};
use library::LibraryGroup;
use rounds::{Round, rounds};
use smallvec::SmallVec;

use crate::batch::{HostCalls, Prepared, copies, prepare};
use crate::client::{Client, Counter, fail_all};
use crate::dispatch::dispatch;
use crate::part::{Part, Transfer, transfers};
use crate::submission::Submission;

/// The calls of one batch, sorted into the three steps.
#[derive(Default)]
struct Schedule {
    /// The calls of step 1, with whether each has a pipeline.
    in_rounds: Vec<(Transfer, bool)>,
    /// The calls of step 2.
    for_library: SmallVec<[Transfer; 1]>,
    /// The parts of step 3.
    rest: Vec<Part>,
    /// As in `Submission`. Empty for a batch that has only step 3.
    streams: SmallVec<[LiveStream; 2]>,
    capture: Option<u64>,
}

/// `batches` must be in the order of their queues, and are so again on return.
pub(crate) fn run<C: Client>(batches: &mut [Prepared<'_, C>], calls: HostCalls) -> Result<()> {
    let schedules = batches.iter_mut().map(Schedule::of);
    let mut schedules = schedules.collect::<Result<SmallVec<[_; 1]>>>()?;
    if !schedules.iter().any(Schedule::has_early_steps) {
        prepare(batches)?;
        return dispatch(batches, calls);
    }
    let only_passes = |(batch, schedule): (&Prepared<'_, C>, &Schedule)| {
        schedule.in_rounds.is_empty()
            && !schedule.for_library.is_empty()
            && !batch.queue.device.is_host
    };
    let is_direct = batches.len() == 1 || batches.iter().zip(&schedules).all(only_passes);
    for (batch, schedule) in batches.iter_mut().zip(&mut schedules) {
        schedule.find_streams(batch, calls, is_direct)?;
    }
    let queues = SmallVec::<[_; 1]>::from_iter(batches.iter().map(|batch| batch.queue));
    let _gates =
        SmallVec::<[_; 1]>::from_iter(queues.iter().map(|q| q.device.allocator.enqueuing()));
    let comms = SmallVec::<[_; 1]>::from_iter(batches.iter().map(|batch| batch.comm));
    let fail = |error| fail_all(comms.iter().copied(), error);
    let mut outcome = enqueue(batches, &mut schedules, calls).map_err(fail);
    // Even after an error, so that the fences follow whatever was enqueued.
    for (batch, schedule) in batches.iter_mut().zip(&schedules) {
        outcome = outcome.and(schedule.close(batch));
    }
    outcome
}

fn enqueue<C: Client>(
    batches: &mut [Prepared<'_, C>],
    schedules: &mut [Schedule],
    calls: HostCalls,
) -> Result<()> {
    for (batch, schedule) in batches.iter_mut().zip(&*schedules) {
        schedule.open(batch)?;
    }
    let mut remaining = &mut *schedules;
    for ranks in batches.chunk_by_mut(|a, b| a.queue.order.0 == b.queue.order.0) {
        let own = remaining.split_off_mut(..ranks.len());
        run_in_rounds(ranks, own.expect("each batch has a schedule"))?;
    }

    let mut group = LibraryGroup::default();
    for (batch, schedule) in batches.iter_mut().zip(schedules) {
        if let Some(&stream) = schedule.streams.first() {
            (schedule.for_library.iter()).for_each(|call| group.add(batch.comm, stream, call));
        }
        batch.parts = take(&mut schedule.rest).into();
        if let Some(&stream) = schedule.streams.first().filter(|_| !batch.parts.is_empty()) {
            batch.streams = vec![Some(stream)].into();
        }
    }
    group.submit()?;
    prepare(batches)?;
    dispatch_some(batches, calls)
}

/// The ranks of one communicator go call by call and round by round, since they may wait for each
/// other.
fn run_in_rounds<C: Client>(ranks: &mut [Prepared<'_, C>], schedules: &[Schedule]) -> Result<()> {
    let calls = schedules
        .iter()
        .map(|schedule| schedule.in_rounds.len())
        .max();
    for call in 0..calls.unwrap_or(0) {
        let transfers = schedules
            .iter()
            .map(|schedule| Some(schedule.in_rounds.get(call)?.0));
        for (batch, transfer) in ranks.iter_mut().zip(transfers.clone()) {
            batch.parts = transfer.map(Part::Transfer).into_iter().collect();
        }
        prepare(ranks)?;
        let mut remaining = Vec::new();
        for ((batch, schedule), transfer) in ranks.iter_mut().zip(schedules).zip(transfers) {
            let call = transfer.zip(batch.tasks.pop());
            if let (Some((_, task)), Some(_)) = (&call, schedule.capture) {
                batch
                    .queue
                    .retain_pipeline(schedule.streams[0], &task.bound)?;
            }
            let comm = batch.comm;
            remaining.push(
                call.into_iter()
                    .flat_map(move |call| rounds(comm, call.0, call.1)),
            );
        }
        loop {
            let next = remaining.iter_mut().map(|rounds| rounds.next().transpose());
            let next: Vec<_> = next.collect::<Result<_>>()?;
            if next.iter().all(Option::is_none) {
                break;
            }
            run_round(ranks, schedules, next)?;
        }
    }
    Ok(())
}

fn run_round<C: Client>(
    ranks: &mut [Prepared<'_, C>],
    schedules: &[Schedule],
    rounds: Vec<Option<Round>>,
) -> Result<()> {
    ranks
        .iter()
        .try_for_each(|batch| batch.queue.state.status())?;
    let mut groups = [LibraryGroup::default(), LibraryGroup::default()];
    let mut forks = Vec::new();
    for (index, (round, batch)) in rounds.into_iter().zip(&mut *ranks).enumerate() {
        let Some(round) = round else { continue };
        let main = schedules[index].streams[0];
        for (group, calls) in groups.iter_mut().zip(&round.for_library) {
            for call in calls {
                group.add(batch.comm, main, call);
            }
        }
        let is_beside = round.on_links.iter().any(|task| task.is_subcall);
        let mut stream = main;
        if is_beside && batch.comm.library().is_some() {
            stream = batch.resources.streams.own(1)?;
            batch.resources.streams.join(&[main], &[stream])?;
            forks.push((index, stream, main));
        }
        batch.tasks = round.on_links;
        batch.streams = vec![Some(stream)].into();
    }
    let enqueued = (groups.iter().try_for_each(LibraryGroup::submit))
        .and_then(|()| dispatch_some(ranks, HostCalls::RunNow));
    for (index, side, main) in forks {
        ranks[index].resources.streams.join(&[side], &[main])?;
    }
    enqueued
}

/// Dispatches the batches that have work, and leaves all of them without.
fn dispatch_some<C: Client>(batches: &mut [Prepared<'_, C>], calls: HostCalls) -> Result<()> {
    let is_idle = |batch: &Prepared<'_, C>| batch.tasks.is_empty() && batch.copies.is_empty();
    let count = batches.iter().filter(|batch| !is_idle(batch)).count();
    if count == 0 {
        return Ok(());
    }
    batches.sort_by_key(is_idle);
    let outcome = dispatch(&mut batches[..count], calls);
    batches.sort_by_key(|batch| batch.queue.order);
    batches.iter_mut().for_each(|batch| batch.tasks.clear());
    outcome
}

fn has_one_library<C: Client>(batch: &Prepared<'_, C>) -> bool {
    (batch.queue.topology.vendor_groups()).is_some_and(VendorGroups::are_one)
}

impl Schedule {
    fn of<C: Client>(batch: &mut Prepared<'_, C>) -> Result<Self> {
        batch.queue.state.status()?;
        let has_one_library = has_one_library(batch);
        let mut calls = SmallVec::<[_; 1]>::new();
        for call in transfers(&batch.parts) {
            let resources = &mut batch.resources;
            calls.push((call, batch.queue.plan_pipeline(resources, call.key())?));
        }
        let last_odd = calls.iter().rposition(|call| call.1 != has_one_library);
        let mut schedule = Self::default();
        for (index, (&call, has_pipeline)) in calls.into_iter().enumerate() {
            // Collectives keep their order, and messages stay together.
            if has_pipeline != has_one_library || Some(index) < last_odd && !call.is_message() {
                schedule.in_rounds.push((call, has_pipeline));
            } else if has_one_library {
                schedule.for_library.push(call);
            } else {
                schedule.rest.push(Part::Transfer(call));
            }
        }
        let rank = batch.queue.rank();
        for (to, from) in copies(&batch.parts, rank)? {
            if schedule.for_library.is_empty() {
                schedule.rest.push(Part::Copy(to, from));
            } else if to != from && to.bytes() > 0 {
                // A message to the rank itself saves a launch.
                let message = |kind| Transfer::new(kind, DataType::U8, to.bytes(), from, to);
                let both = [Operation::Send(rank), Operation::Receive(rank)];
                schedule.for_library.extend(both.map(message));
            }
        }
        Ok(schedule)
    }

    /// Whether it has anything for step 1 or 2.
    fn has_early_steps(&self) -> bool {
        !self.in_rounds.is_empty() || !self.for_library.is_empty()
    }

    /// With `is_direct`, the work goes on one of the caller's streams.
    fn find_streams<C: Client>(
        &mut self,
        batch: &mut Prepared<'_, C>,
        calls: HostCalls,
        is_direct: bool,
    ) -> Result<()> {
        if !self.has_early_steps() {
            return Ok(());
        }
        for &stream in batch.streams.iter() {
            let stream = calls.resolve(stream, batch.queue, &mut batch.resources)?;
            self.streams.push(stream);
        }
        self.capture = batch.queue.device.capture(&self.streams)?;
        if !is_direct {
            let own = batch.resources.streams.own(0)?;
            self.streams.retain(|stream| *stream != own);
            self.streams.insert(0, own);
        }
        Ok(())
    }

    /// Enqueues all that comes before steps 1 and 2.
    fn open<C: Client>(&self, batch: &mut Prepared<'_, C>) -> Result<()> {
        let Some(&stream) = self.streams.first() else {
            return Ok(());
        };
        batch.queue.state.expect_gates()?;
        let pipelined = self.in_rounds.iter().filter(|call| call.1);
        let own = Some(batch.queue.rank());
        let direct = self.for_library.iter();
        let direct = direct.filter(|call| call.shape.operation.peer() != own);
        let shared = pipelined.map(|call| &call.0).chain(direct);
        // A replay is in no other rank's count of calls.
        if self.capture.is_none() && !batch.resources.streams.was_captured {
            batch.comm.admit_to_library(shared.clone())?;
        }
        batch.comm.count(Counter::Transfers, shared.count() as u64);
        self.submission(batch).follow_earlier_work()?;
        if self.capture.is_some() {
            batch.note_capture();
            // What runs on links will follow it.
            batch.resources.streams.mark_in_capture(stream)?;
            batch.queue.retain(stream, false, ())?;
        }
        Ok(())
    }

    /// Enqueues all that comes after the calls.
    fn close<C: Client>(&self, batch: &mut Prepared<'_, C>) -> Result<()> {
        let Some(&stream) = self.streams.first() else {
            return Ok(());
        };
        let comm = batch.comm;
        let device = &batch.queue.device;
        let is_caller = |stream: &LiveStream| device.is_host && *stream == LiveStream::DEFAULT;
        // A library whose peer has aborted may deliver garbage, so a wait follows its calls that a
        // failure makes last. Only pipelines end with a verdict.
        let mut held = Ok(());
        if comm.library().is_some()
            && !is_caller(&stream)
            && device.context.can_wait_in(self.capture)
        {
            let gates = batch.queue.state.failure_gates();
            let count = if has_one_library(batch) { 1 } else { 2 };
            held = device.context.wait_flags(stream, &gates[..count]);
        }
        let closed = self.submission(batch).close();
        held.map_err(|error| comm.fail(error)).and(closed)?;
        // The calling thread has run the calls, and must return their failure.
        match self.streams.iter().any(is_caller) {
            true => comm.check(),
            false => Ok(()),
        }
    }

    fn submission<'a, 'b, C: Client>(
        &self,
        batch: &'b mut Prepared<'a, C>,
    ) -> Submission<'a, 'b, C> {
        Submission {
            streams: self.streams.clone(),
            capture: self.capture,
            ..Submission::new(std::slice::from_mut(batch))
        }
    }
}
