//! A communicator's calls in a group, and how they are made ready to run.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyccl_host::{DeviceSlice, Error, LiveStream, Result};
use anyccl_planner::{Plan, Rank};
use parking_lot::MutexGuard;
use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use crate::bind::{self, LinkUse, Task, TaskLane};
use crate::client::{Client, Counter, Observer, fail_all};
use crate::label::opened_by_capture;
use crate::link::{Direction, EndKey};
use crate::loan::{self, Lender};
use crate::part::{Part, Parts, PlanKey, Transfer, transfers};
use crate::queue::{Queue, Resources};

/// One communicator's calls in a group.
pub struct Batch<C> {
    /// The rank that makes them.
    pub comm: Arc<C>,
    /// Their parts, in order.
    pub parts: Parts,
    /// Their distinct streams. `None` means the queue's own stream, or on a host device what
    /// [`HostCalls`] says.
    pub streams: SmallVec<[Option<LiveStream>; 1]>,
}

/// The batches of a group, in the order of [`Queue::order`].
pub type Batches<C> = SmallVec<[Batch<C>; 1]>;

/// What becomes of a host device's calls that name no stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum HostCalls {
    /// They run on the calling thread.
    RunNow,
    /// They go on the queue's own stream.
    InBackground,
}

/// A batch whose queue is locked. After [`prepare`] it has its tasks.
pub(crate) struct Prepared<'a, C: Client> {
    pub comm: &'a C,
    pub queue: &'a Queue,
    pub resources: MutexGuard<'a, Resources>,
    pub parts: Cow<'a, [Part]>,
    pub streams: Cow<'a, [Option<LiveStream>]>,
    /// Whether the observer has been shown it, so that dropping it ends the group.
    pub is_recorded: bool,
    pub tasks: SmallVec<[Task; 1]>,
    /// The rank's copies to itself, as destination and source.
    pub copies: Vec<(DeviceSlice, DeviceSlice)>,
}

impl HostCalls {
    /// Whether a host device takes an entry of [`Batch::streams`] for the calling thread.
    #[inline]
    pub fn is_caller(self, stream: Option<LiveStream>) -> bool {
        stream.map_or(self == Self::RunNow, |stream| stream == LiveStream::DEFAULT)
    }

    /// The stream that an entry of [`Batch::streams`] stands for on `queue`.
    pub fn resolve(
        self,
        stream: Option<LiveStream>,
        queue: &Queue,
        resources: &mut Resources,
    ) -> Result<LiveStream> {
        match stream {
            Some(stream) => Ok(stream),
            None if queue.device.is_host && self == Self::RunNow => Ok(LiveStream::DEFAULT),
            None => resources.streams.own(0),
        }
    }
}

impl<C: Client> Batch<C> {
    /// A batch with no calls.
    #[inline]
    pub fn new(comm: &Arc<C>) -> Self {
        Self {
            comm: comm.clone(),
            parts: SmallVec::new(),
            streams: SmallVec::new(),
        }
    }

    /// The parts that involve peers.
    pub fn transfers(&self) -> impl Iterator<Item = &Transfer> {
        transfers(&self.parts)
    }

    /// The rank's copies to itself, as destination and source.
    pub fn copies(&self) -> Result<Vec<(DeviceSlice, DeviceSlice)>> {
        copies(&self.parts, self.comm.queue().rank())
    }
}

impl<C> Clone for Batch<C> {
    fn clone(&self) -> Self {
        Self {
            comm: self.comm.clone(),
            parts: self.parts.clone(),
            streams: self.streams.clone(),
        }
    }
}

impl<'a, C: Client> Prepared<'a, C> {
    /// With `records`, it gives the transfers their places, and shows them to the observer.
    #[inline]
    pub fn lock(batch: &'a mut Batch<C>, records: bool) -> Self {
        let queue = batch.comm.queue();
        let mut resources = queue.lock();
        if records {
            resources.sequence.begin_group();
            for part in &mut batch.parts {
                if let Part::Transfer(Transfer { place, label, .. }) = part {
                    *place = resources.sequence.advance(label);
                }
            }
            batch.comm.begin(batch.transfers());
        }
        Self {
            comm: &batch.comm,
            queue,
            resources,
            parts: Cow::Borrowed(&batch.parts),
            streams: Cow::Borrowed(&batch.streams),
            is_recorded: records,
            tasks: SmallVec::new(),
            copies: Vec::new(),
        }
    }

    /// Takes the recorded calls back, if the communicator goes on without them.
    pub fn retract(&mut self) {
        if self.is_recorded && !self.queue.state.has_failed() {
            self.resources.sequence.retract_group();
            self.comm.retract();
        }
    }

    /// Notes that a graph captures the calls.
    pub fn note_capture(&mut self) {
        self.resources.streams.was_captured = true;
        let opens_places = self.resources.sequence.note_capture();
        self.comm.captured(opens_places);
        for task in self.tasks.iter_mut().filter(|_| opens_places) {
            task.signature |= u32::from(opened_by_capture(task.signature as u16));
        }
    }

    /// The lanes of all tasks, with those of one track together and in the order of their calls.
    #[inline]
    pub fn lanes(&self) -> Cow<'_, [TaskLane]> {
        if let [task] = &self.tasks[..] {
            return Cow::Borrowed(&task.bound.task_lanes);
        }
        let count = self.tasks.iter().map(|task| task.bound.lanes.len());
        let mut lanes = Vec::with_capacity(count.sum());
        for (task, each) in self.tasks.iter().enumerate() {
            lanes.extend((each.bound.task_lanes.iter()).map(|&lane| TaskLane { task, ..lane }));
        }
        lanes.sort_unstable();
        Cow::Owned(lanes)
    }

    /// Numbers each task's *strand* from zero: the collectives are one, and so are the sends to each
    /// peer, and the receives from each. Strands must advance independently, since other ranks may
    /// group them differently.
    pub fn strands(&self) -> SmallVec<[usize; 4]> {
        if self.tasks.len() == 1 {
            return smallvec![0];
        }
        let mut seen = FxHashMap::default();
        let strands = self.tasks.iter().map(|task| {
            let (operation, next) = (task.bound.shape.operation, seen.len());
            *seen
                .entry(operation.peer().map(|_| operation))
                .or_insert(next)
        });
        strands.collect()
    }

    #[inline]
    pub fn uses(&self) -> impl Iterator<Item = &LinkUse> + Clone {
        self.tasks.iter().flat_map(|task| &task.bound.uses)
    }

    #[inline]
    pub fn announce(&self) {
        self.tasks.iter().for_each(|task| announce(task, self.comm));
    }

    /// Like [`announce`](Self::announce), for an executor that can use loans. `stream` is the one
    /// that its work is about to follow, if any.
    #[inline]
    pub fn announce_with_loans(&mut self, stream: Option<LiveStream>) -> Result<()> {
        if !self.comm.lender().has_registrations() {
            self.announce();
            return Ok(());
        }
        let start = stream.map(|stream| (stream, self.queue.state.add_start()));
        let mut lands = false;
        for task in &mut self.tasks {
            let number = start.map_or(0, |(_, (number, _))| number);
            let arranged = loan::arrange(task, self.comm.lender(), &self.queue.state, number)?;
            self.comm.count(Counter::ZeroCopyBytes, arranged.bytes);
            lands |= arranged.lands;
            announce(task, self.comm);
        }
        match start.filter(|_| lands) {
            Some((stream, (_, flag))) => self.queue.device.context.write_flags(stream, &[flag]),
            None => Ok(()),
        }
    }

    pub fn wake_pumps(&self) -> Result<()> {
        let pumped = self.uses().filter(|used| used.link.pump.is_some());
        let ends = pumped.clone().map(|used| &*used.link.end);
        let bytes = pumped.map(|used| used.bytes).reduce(u64::saturating_add);
        bytes.map_or(Ok(()), |bytes| self.comm.wake_pumps(ends, bytes))
    }

    #[inline]
    pub fn copy_to_self(&self, stream: LiveStream) -> Result<()> {
        let context = &self.queue.device.context;
        (self.copies.iter()).try_for_each(|&(to, from)| context.copy(stream, to, from))
    }

    /// Makes the tasks. Returns false if a plan is not in the cache.
    #[inline]
    fn load_tasks(&mut self) -> Result<bool> {
        self.tasks.clear();
        for transfer in transfers(&self.parts) {
            let Some(bound) = self.resources.plans.get(&transfer.key()) else {
                return Ok(false);
            };
            self.tasks.push(Task::new(bound, transfer)?);
        }
        Ok(true)
    }
}

impl<C: Client> Drop for Prepared<'_, C> {
    #[inline]
    fn drop(&mut self) {
        if self.is_recorded {
            self.comm.end();
        }
    }
}

/// Tells the pumps and the observer what an eager run of `task` will move.
#[inline]
pub(crate) fn announce(task: &Task, observer: &impl Observer) {
    observer.count(Counter::Transfers, (!task.is_subcall).into());
    for used in &task.bound.uses {
        // Only the holder of the lock stores it. Waking a pump's thread publishes it.
        let demand = &used.link.end.demand;
        demand.store(demand.load(Relaxed) + used.chunks, Relaxed);
        used.link.pump.iter().for_each(|pump| pump.claim_ring());
        let total = &used.link.end.bytes;
        total.store(total.load(Relaxed) + used.bytes, Relaxed);
        let bytes = match used.link.end.direction {
            Direction::Produce => Counter::BytesSent,
            Direction::Consume => Counter::BytesReceived,
        };
        observer.count(bytes, used.bytes);
        observer.count(Counter::Chunks, used.chunks);
    }
}

/// Gives every batch its tasks.
#[inline]
pub(crate) fn prepare<C: Client>(batches: &mut [Prepared<'_, C>]) -> Result<()> {
    let mut is_cached = true;
    for batch in batches.iter_mut() {
        batch.queue.state.status()?;
        if transfers(&batch.parts).count() < batch.parts.len() {
            batch.copies = copies(&batch.parts, batch.queue.rank())?;
        }
        is_cached &= batch.load_tasks()?;
    }
    if is_cached { Ok(()) } else { bind(batches) }
}

/// Plans and binds what the caches lack, and first has all missing links made.
#[cold]
fn bind<C: Client>(batches: &mut [Prepared<'_, C>]) -> Result<()> {
    let mut plans = Vec::new();
    let mut missing = Vec::new();
    for batch in batches.iter_mut() {
        batch.resources.plans.evict();
        let new = new_plans(batch.queue, &batch.resources, &batch.parts)?;
        missing.push((batch.comm, missing_ends(batch.queue, &new).collect()));
        plans.push(new);
    }
    let bound = C::connect(&missing).and_then(|()| {
        for (batch, plans) in batches.iter_mut().zip(plans) {
            for (key, plan) in plans {
                batch.queue.bind(&mut batch.resources, key, plan)?;
            }
            batch.load_tasks()?;
        }
        Ok(())
    });
    bound.map_err(|error| fail_all(batches.iter().map(|batch| batch.comm), error))
}

/// The plans of `parts` that are not in the cache.
pub(crate) fn new_plans(
    queue: &Queue,
    resources: &Resources,
    parts: &[Part],
) -> Result<HashMap<PlanKey, Plan>> {
    queue.state.check_awake()?;
    let mut plans = HashMap::new();
    for key in transfers(parts).map(Transfer::key) {
        if !resources.plans.contains(&key) && !plans.contains_key(&key) {
            plans.insert(key, queue.topology.plan_call(&key.0, queue.rank(), key.1)?);
        }
    }
    Ok(plans)
}

/// The ends that `plans` need and the queue lacks, some of them more than once.
pub(crate) fn missing_ends(
    queue: &Queue,
    plans: &HashMap<PlanKey, Plan>,
) -> impl Iterator<Item = EndKey> {
    let ends = plans.values().flat_map(bind::ends);
    ends.filter(|key| queue.links.get(key).is_none())
}

/// Pairs the sends to the rank itself with its receives, in order.
pub(crate) fn copies(parts: &[Part], rank: Rank) -> Result<Vec<(DeviceSlice, DeviceSlice)>> {
    let mut copies = Vec::new();
    let mut sends = Vec::new();
    let mut receives = Vec::new();
    for part in parts {
        match *part {
            Part::Copy(to, from) => copies.push((to, from)),
            Part::SendToSelf(from) => sends.push(from),
            Part::ReceiveFromSelf(to) => receives.push(to),
            Part::Transfer(_) => {}
        }
    }
    let [sent, received] = [&sends, &receives].map(|side| side.iter().map(|each| each.bytes()));
    // Not as slices: comparing two empty ones takes some processors 0.15 us.
    if sent.clone().ne(received.clone()) {
        let [sent, received] = [sent, received].map(Vec::from_iter);
        return Err(Error::usage(format_args!(
            "{rank} sends itself messages of {sent:?} bytes, but receives {received:?} in the same \
             group"
        )));
    }
    copies.extend(receives.into_iter().zip(sends));
    Ok(copies)
}
