//! A communicator's share of a group, made ready to run.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;

use anyccl_planner::{Plan, Track};
use anyccl_plugin_api::abi::Stream;
use parking_lot::MutexGuard;
use smallvec::SmallVec;

use super::Station;
use super::bound::{self, Job, Use};
use crate::backoff::Backoff;
use crate::call::{Footprint, Part, PlanKey, Planned, Sequence};
use crate::communicator::{Inner, Wait};
use crate::diagnosis::Open;
use crate::link::Direction;
use crate::{Communicator, Error, Result};

/// A communicator's calls in a group.
#[derive(Clone)]
pub(super) struct Batch {
    pub comm: Communicator,
    pub parts: SmallVec<[Part; 1]>,
    /// The distinct streams of its calls. Nothing stands for the communicator's own.
    pub streams: SmallVec<[Option<Stream>; 1]>,
}

pub(super) type Batches = SmallVec<[Batch; 1]>;

/// A batch that has its communicator to itself.
pub(super) struct Work<'a> {
    pub batch: &'a Batch,
    pub comm: &'a Inner,
    pub station: MutexGuard<'a, Station>,
    /// Where the communicator's sequence stands before its calls.
    pub sequence: Sequence,
    pub jobs: SmallVec<[Job; 1]>,
    /// The rank's copies to itself, as destination, source and bytes.
    pub copies: Vec<(u64, u64, u64)>,
}

pub(super) type Works<'a> = SmallVec<[Work<'a>; 1]>;

/// Batches that are in their communicators' journals as calls that have not returned.
#[derive(Default)]
pub(super) struct Noted<'a>(SmallVec<[(&'a Inner, Open<'a>); 1]>);

/// A lane of one of a work's jobs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LaneOf {
    pub track: Track,
    pub job: usize,
    pub lane: usize,
}

impl Batch {
    #[inline]
    pub fn empty(comm: &Communicator) -> Self {
        Self {
            comm: comm.clone(),
            parts: SmallVec::new(),
            streams: SmallVec::new(),
        }
    }

    pub fn on(comm: &Communicator, stream: Stream, parts: impl IntoIterator<Item = Part>) -> Self {
        Self {
            comm: comm.clone(),
            parts: parts.into_iter().collect(),
            streams: smallvec::smallvec![Some(stream)],
        }
    }

    pub fn planned(&self) -> impl Iterator<Item = &Planned> {
        self.parts.iter().filter_map(|part| match part {
            Part::Planned(planned) => Some(planned),
            _ => None,
        })
    }

    pub fn footprint(&self, part: &Part) -> Footprint {
        part.footprint(self.comm.rank(), self.comm.size())
    }

    /// Pairs each send to the rank itself with the receive that has the same place in line.
    pub fn copies(&self) -> Result<Vec<(u64, u64, u64)>> {
        let (mut copies, mut sends, mut receives) = (Vec::new(), Vec::new(), Vec::new());
        for part in &self.parts {
            match *part {
                Part::Copy { to, from, bytes } => copies.push((to, from, bytes)),
                Part::SendToSelf { from, bytes } => sends.push((from, bytes)),
                Part::ReceiveFromSelf { to, bytes } => receives.push((to, bytes)),
                Part::Planned(_) => {}
            }
        }
        let sizes = |side: &[(u64, u64)]| side.iter().map(|part| part.1).collect::<Vec<_>>();
        if !sends
            .iter()
            .map(|part| part.1)
            .eq(receives.iter().map(|part| part.1))
        {
            return Err(Error::usage(format_args!(
                "{} sends itself messages of {:?} bytes, but receives {:?} in the same group",
                self.comm.rank(),
                sizes(&sends),
                sizes(&receives),
            )));
        }
        let pairs = receives.iter().zip(&sends);
        copies.extend(pairs.map(|(&(to, bytes), &(from, _))| (to, from, bytes)));
        Ok(copies)
    }
}

impl<'a> Noted<'a> {
    /// Notes a batch, and returns where its communicator's sequence stood before it.
    #[inline]
    pub fn add(&mut self, comm: &'a Inner, batch: &Batch) -> Sequence {
        let chunks = comm.traffic.chunks.load(Relaxed);
        let (open, sequence) = comm.condition.calls.open(batch.planned(), chunks);
        self.0.push((comm, open));
        sequence
    }

    /// Takes back the calls of the communicators that go on.
    pub fn retract(&self) {
        let working = self
            .0
            .iter()
            .filter(|(comm, _)| !comm.condition.has_failed());
        working.for_each(|(_, open)| open.retract());
    }

    /// Fails a communicator that has lost a rank, unless the calls only take what that has sent.
    #[inline]
    pub fn check_deaths(&self) -> Result<()> {
        let mut conditions = self.0.iter().map(|(comm, _)| &comm.condition);
        conditions.try_for_each(|condition| condition.check_deaths_unless_receiving())
    }

    /// Takes back calls that were refused, of which the other ranks will see nothing.
    #[inline]
    pub fn close(self, outcome: Result<()>) -> Result<()> {
        outcome.inspect_err(|_| self.retract())
    }
}

impl<'a> Work<'a> {
    /// `batches` must be in the order of their communicators, so that threads lock them alike.
    pub fn lock(batches: &'a [Batch]) -> Works<'a> {
        let works = batches.iter().map(|batch| Self {
            batch,
            comm: &batch.comm.0,
            station: batch.comm.0.station.lock(),
            sequence: Sequence::default(),
            jobs: SmallVec::new(),
            copies: Vec::new(),
        });
        works.collect()
    }

    pub fn is_connected(&self) -> bool {
        let exists =
            |plan: &Plan| bound::ends(plan).all(|end| self.station.links.get(&end).is_some());
        // A call that cannot be planned fails without waiting.
        self.unbound()
            .map_or(true, |plans| plans.values().all(exists))
    }

    /// The lanes of all jobs, with those of one track together and in the order of their calls.
    pub fn lanes(&self) -> SmallVec<[LaneOf; 8]> {
        let count = self.jobs.iter().map(|job| job.bound.plan.lanes.len());
        let mut lanes = SmallVec::with_capacity(count.sum());
        for (job, each) in self.jobs.iter().enumerate() {
            let tracks = each
                .bound
                .plan
                .lanes
                .iter()
                .map(|lane| lane.track)
                .enumerate();
            lanes.extend(tracks.map(|(lane, track)| LaneOf { track, job, lane }));
        }
        if self.jobs.len() > 1 {
            lanes.sort_unstable();
        }
        lanes
    }

    pub fn uses(&self) -> impl Iterator<Item = &Use> {
        self.jobs.iter().flat_map(|job| &job.bound.uses)
    }

    /// Tells the pumps and the watch what the work will move, once for an eager run.
    pub fn announce(&self) {
        let (mut bytes, mut chunks) = ([0, 0], 0);
        for link in self.uses() {
            // Only the holder of the station stores it. Waking a pump's thread publishes it.
            let demand = &link.end.demand;
            demand.store(demand.load(Relaxed) + link.chunks, Relaxed);
            bytes[usize::from(link.end.direction == Direction::Consume)] += link.bytes;
            chunks += link.chunks;
        }
        let traffic = &self.comm.traffic;
        let counts = [self.jobs.len() as u64, bytes[0], bytes[1], chunks];
        for (counter, count) in [
            &traffic.calls,
            &traffic.sent,
            &traffic.received,
            &traffic.chunks,
        ]
        .iter()
        .zip(counts)
        {
            counter.store(counter.load(Relaxed) + count, Relaxed);
        }
    }

    pub fn wake_pumps(&self) {
        let pumps = self.uses().filter_map(|link| link.pump.as_ref());
        pumps.for_each(|pump| self.station.links.progress.wake(pump));
    }

    /// # Safety
    ///
    /// `stream` must be a live stream of the device.
    pub unsafe fn copy_to_self(&self, stream: Stream) -> Result<()> {
        let context = self.comm.device.context();
        // SAFETY: the caller's promise, and the calls keep their buffers until they have run.
        let copy = |&(to, from, bytes)| unsafe { context.copy(stream, to, from, bytes) };
        self.copies.iter().try_for_each(copy)
    }

    /// Says whether every plan was in the cache.
    fn load_jobs(&mut self) -> bool {
        self.jobs.clear();
        let (mut sequence, size) = (self.sequence, self.comm.topology.size());
        for planned in self.batch.planned() {
            let Some(bound) = self.station.plans.get(&planned.key()) else {
                return false;
            };
            let place = planned.place_in(&mut sequence);
            self.jobs
                .push(Job::new(bound.clone(), planned, place, size));
        }
        true
    }

    /// The plans that are not in the cache.
    fn unbound(&self) -> Result<HashMap<PlanKey, Plan>> {
        let mut plans = HashMap::new();
        let (topology, rank) = (&self.comm.topology, self.comm.condition.rank);
        for key in self.batch.planned().map(|planned| planned.key()) {
            if !self.station.plans.contains_key(&key) && !plans.contains_key(&key) {
                plans.insert(key, topology.plan_among(&key.0, rank, key.1)?);
            }
        }
        Ok(plans)
    }
}

/// Gives every work its jobs, and first makes all the links that are missing.
pub(super) fn prepare(works: &mut [Work<'_>]) -> Result<()> {
    for work in works.iter_mut() {
        work.comm.condition.status()?;
        if !(work.batch.parts.iter()).all(|part| matches!(part, Part::Planned(_))) {
            work.copies = work.batch.copies()?;
        }
    }
    if works.iter_mut().all(Work::load_jobs) {
        return Ok(());
    }
    works.iter_mut().for_each(|work| work.station.trim());
    let plans = works
        .iter()
        .map(Work::unbound)
        .collect::<Result<Vec<_>>>()?;
    for (work, plans) in works.iter_mut().zip(&plans) {
        let ends = plans.values().flat_map(bound::ends);
        ends.for_each(|end| work.station.links.want(end));
    }
    let bound = connect(works).and_then(|()| {
        works.iter_mut().zip(plans).try_for_each(|(work, plans)| {
            let bind = |(key, plan)| work.station.bind(work.comm, key, plan);
            plans.into_iter().try_for_each(bind)?;
            work.load_jobs();
            Ok(())
        })
    });
    bound.map_err(|error| fail_all(works, error))
}

/// Fails every communicator of a group that was cut short, since its peers go on with the calls.
pub(super) fn fail_all(works: &[Work<'_>], error: Error) -> Error {
    let earlier = works
        .iter()
        .find_map(|work| work.comm.condition.status().err());
    let failures = works
        .iter()
        .map(|work| work.comm.condition.fail(error.clone()));
    let last = failures.fold(None, |_, failure| Some(failure));
    earlier.or(last).unwrap_or(error)
}

/// Makes all wanted links together, since the peers may be in the same group.
fn connect(works: &mut [Work<'_>]) -> Result<()> {
    let conditions = works.iter().map(|work| &*work.comm.condition);
    let mut waits: Vec<_> = conditions.map(|c| Wait::new(c, c.timeout)).collect();
    let mut backoff = Backoff::default();
    loop {
        let mut done = true;
        for (work, wait) in works.iter_mut().zip(&mut waits) {
            if work.station.links.advance()? {
                backoff.reset();
            }
            let mut awaited = work.station.links.awaited().peekable();
            done &= awaited.peek().is_none();
            wait.check(awaited, "to make its first call that needs a new link")?;
        }
        if done {
            return Ok(());
        }
        backoff.pause();
    }
}
