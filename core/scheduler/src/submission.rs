//! Puts each device's share of a group in stream order, and picks its executor.

use std::sync::atomic::Ordering::Relaxed;

use anyccl_planner::Executor;
use anyccl_plugin_api::abi::{FEATURE_HOLDS, Stream};
use smallvec::SmallVec;

use super::station::Last;
use super::work::{self, Batch, Noted, Work, Works, fail_all};
use super::{basic, fused, host};
use crate::call::opened_by_capture;
use crate::communicator::Inner;
use crate::{Device, Error, Result};
use anyccl_settings::Preference;

/// What becomes of a host device's calls that name no stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum HostCalls {
    RunNow,
    InBackground,
}

/// Runs batches, which must be in the order of their communicators, by anyccl's own plans.
///
/// # Safety
///
/// As for `launch`.
#[inline]
pub(super) unsafe fn start(batches: &[Batch], calls: HostCalls) -> Result<()> {
    let mut works = Work::lock(batches);
    // Under the stations' locks, and so in the order in which they run. `handover` notes the rest.
    let mut noted = Noted::default();
    for work in works.iter_mut().filter(|w| w.comm.island.get().is_none()) {
        work.sequence = noted.add(work.comm, work.batch);
    }
    let prepared = noted
        .check_deaths()
        .and_then(|()| work::prepare(&mut works));
    // SAFETY: the caller's promise.
    noted.close(prepared.and_then(|()| unsafe { launch(works, calls) }))
}

/// The capture that all of `streams` are in, if any.
///
/// # Safety
///
/// They must be live streams of the device.
pub(super) unsafe fn capture_of(device: &Device, streams: &[Stream]) -> Result<Option<u64>> {
    // SAFETY: the caller's promise.
    let capture = |&stream| unsafe { device.context().capture(stream) };
    let mut captures = streams.iter().map(capture);
    let first = captures.next().transpose()?.flatten();
    for capture in captures {
        if capture? != first {
            return Err(Error::usage(
                "a device's streams in one group must all be captured by one graph, or by none",
            ));
        }
    }
    Ok(first)
}

/// Enqueues prepared work, and runs that of host devices on stream zero to its end.
///
/// # Safety
///
/// The streams of the batches must be live ones of their devices.
unsafe fn launch(mut works: Works<'_>, calls: HostCalls) -> Result<()> {
    let runs_now = |work: &Work<'_>| {
        let now =
            |stream: &Option<_>| stream.map_or(calls == HostCalls::RunNow, |s| s == Stream(0));
        work.comm.device.is_host() && work.batch.streams.iter().all(now)
    };
    if works.iter().all(runs_now) {
        return run_on_host(&mut works);
    }
    let mut on_host = Works::new();
    let mut shares = SmallVec::<[Share<'_>; 1]>::new();
    for work in works {
        if runs_now(&work) {
            on_host.push(work);
        } else if let Some(share) = shares.iter_mut().find(|s| *s.device == work.comm.device) {
            share.works.push(work);
        } else {
            shares.push(Share::new(work));
        }
    }
    for share in &mut shares {
        // SAFETY: the caller's promise.
        unsafe { share.choose() }?;
    }

    if on_host.is_empty() {
        // SAFETY: the caller's promise.
        return unsafe { enqueue(&mut shares) };
    }
    // Enqueuing may block on a full queue that only the host's ranks can drain.
    std::thread::scope(|scope| {
        let host = scope.spawn(|| run_on_host(&mut on_host));
        // SAFETY: the caller's promise.
        let enqueued = unsafe { enqueue(&mut shares) };
        enqueued.and(
            host.join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
        )
    })
}

/// The most streams that a communicator makes for its strands.
const MOST_STRANDS: usize = 64;

/// One device's work.
struct Share<'a> {
    device: &'a Device,
    works: Works<'a>,
    /// The work goes on the first. It follows what is in the others, and they follow it.
    streams: SmallVec<[Stream; 2]>,
    capture: Option<u64>,
    fused: bool,
    /// For the basic executor: the stream of each job of each work.
    strands: Vec<Vec<Stream>>,
}

fn run_on_host(works: &mut [Work<'_>]) -> Result<()> {
    host::run(works).map_err(|error| fail_all(works, error))
}

/// # Safety
///
/// As for `launch`.
unsafe fn enqueue(shares: &mut [Share<'_>]) -> Result<()> {
    let devices: SmallVec<[_; 1]> = shares.iter().map(|share| share.device).collect();
    let _gates: SmallVec<[_; 1]> = devices.iter().map(|d| d.arena().enqueuing()).collect();
    let fresh = shares.iter().filter(|share| share.may_race_for_a_queue());
    let mut fresh: SmallVec<[_; 1]> = fresh.map(|share| share.device).collect();
    fresh.sort_by_key(|device| (device.plugin(), device.ordinal()));
    let mut turns: SmallVec<[_; 1]> = fresh.iter().map(|device| device.first_use()).collect();
    // SAFETY: the caller's promise, and the other streams are the communicators' own.
    let mut outcome = unsafe {
        shares
            .iter_mut()
            .try_for_each(|share| share.open())
            .and_then(|()| {
                let lowered = shares
                    .iter()
                    .flat_map(|share| share.works.iter().zip(&share.strands));
                let feeds = lowered.map(|(work, streams)| basic::Feed { work, streams });
                // Later steps may block until a peer has had its turn.
                basic::enqueue(&feeds.collect::<Vec<_>>(), || turns.clear())
            })
    };
    // Even after an error, so that the fences follow whatever was enqueued.
    for share in shares.iter_mut() {
        // SAFETY: the streams are those that `open` had.
        outcome = outcome.and(unsafe { share.close().map_err(|error| share.abandon(error)) });
    }
    outcome.map_err(|error| {
        let failures = shares
            .iter()
            .map(|share| fail_all(&share.works, error.clone()));
        failures.reduce(|first, _| first).unwrap_or(error)
    })
}

/// The `unsafe` methods ask what `launch` asks.
impl<'a> Share<'a> {
    fn new(work: Work<'a>) -> Self {
        Self {
            device: &work.comm.device,
            works: smallvec::smallvec![work],
            streams: SmallVec::new(),
            capture: None,
            fused: false,
            strands: Vec::new(),
        }
    }

    /// Finds the streams and picks the executor. Nothing is enqueued yet.
    unsafe fn choose(&mut self) -> Result<()> {
        for work in &mut self.works {
            for stream in &work.batch.streams {
                let stream = stream.map_or_else(|| work.station.stream(self.device, 0), Ok)?;
                if !self.streams.contains(&stream) {
                    self.streams.push(stream);
                }
            }
        }
        if self.device.is_host() {
            // A host's stream zero is the calling thread, which can only wait.
            self.streams.sort_by_key(|&stream| stream == Stream(0));
        }
        let context = self.device.context();
        // SAFETY: the caller's promise.
        self.capture = unsafe { capture_of(self.device, &self.streams) }?;

        // A captured wait has a fixed value, and after a replay the host's counts are stale.
        // A rank that has told its peers that it is fused may have links with an annex.
        let is_fused =
            |comm: &Inner| comm.topology.executor(comm.condition.rank) == Executor::Fused;
        let is_bound = |work: &Work<'_>| work.station.was_captured || is_fused(work.comm);
        let must = self.capture.is_some() || self.works.iter().any(is_bound);
        let comm = self.works[0].comm;
        let may = context.has_fused() && comm.runtime.settings().executor != Preference::Basic;
        // A GPU's streams share a few queues, so only one kernel keeps strands truly independent.
        let better = || self.works.len() > 1 || basic::has_several_strands(&self.works[0]);
        self.fused = must || may && better();
        Ok(())
    }

    /// Whether this may be a stream's first work, while another rank's thread gives its own the same.
    fn may_race_for_a_queue(&self) -> bool {
        let is_shared = |work: &Work<'_>| work.comm.sharers > 1 && !self.device.is_host();
        // A new stream may have an old one's handle, so only unfinished work shows that it is old.
        let is_old = |work: &Work<'_>| {
            self.streams.len() == 1
                && (self.fused || !basic::has_several_strands(work))
                && work.station.last == Some(Last::on(self.streams[0]))
                && work.uses().any(|link| link.end.is_busy())
        };
        self.works
            .iter()
            .any(|work| is_shared(work) && !is_old(work))
    }

    /// Enqueues all that comes before the basic executor's steps.
    unsafe fn open(&mut self) -> Result<()> {
        let stream = self.streams[0];
        // SAFETY: the caller's promise.
        unsafe {
            self.join(&self.streams[1..], &[stream])?;
            for work in &mut self.works {
                work.station.follow(stream, self.capture)?;
                work.copy_to_self(stream)?;
                match self.capture {
                    Some(_) => give_to_graph(work, stream)?,
                    None if self.fused => work.announce(),
                    None => basic::announce(work)?,
                }
            }
            if self.fused {
                self.launch_fused(stream)?;
            }
            for work in &self.works {
                if work.station.was_captured && self.capture.is_none() {
                    let flag = work.comm.condition.add_submission();
                    self.device.context().write_flags(stream, &[flag])?;
                }
                work.wake_pumps();
            }
            if !self.fused {
                self.assign_strands()?;
                self.join(&[stream], &self.side_streams())?;
            }
        }
        Ok(())
    }

    /// Enqueues all that comes after the steps.
    unsafe fn close(&mut self) -> Result<()> {
        let stream = self.streams[0];
        // SAFETY: the caller's promise.
        unsafe {
            self.join(&self.side_streams(), &[stream])?;
            for work in &self.works {
                work.station.mark(stream, self.capture)?;
            }
            self.join(&[stream], &self.streams[1..])
        }
    }

    /// Waits for the work itself, after a device error has left the fences short of it.
    #[cold]
    unsafe fn abandon(&self, error: Error) -> Error {
        let error = fail_all(&self.works, error);
        (self.works.iter()).for_each(|work| work.comm.condition.release());
        for work in self.works.iter().filter(|_| self.capture.is_none()) {
            // SAFETY: the share's streams are live.
            unsafe {
                work.station
                    .drain(self.device, self.streams.iter().copied())
            };
        }
        error
    }

    unsafe fn launch_fused(&mut self, stream: Stream) -> Result<()> {
        let context = self.device.context();
        let mut gates = SmallVec::<[_; 1]>::new();
        // An executor that ends at a wrong tag needs a wait behind it, to hold the stream.
        if !context.has_feature(FEATURE_HOLDS) && context.can_wait_in(self.capture) {
            for work in &self.works {
                work.comm.condition.expect_gates()?;
                gates.push(work.comm.condition.mismatch_gate());
            }
        }
        // SAFETY: the stream is live, and the arena keeps the gates until the work has run.
        unsafe {
            fused::launch(&mut self.works, stream)?;
            context.wait_flags(stream, &gates)
        }
    }

    /// Leaves the first strand on the caller's stream.
    fn assign_strands(&mut self) -> Result<()> {
        for (index, work) in self.works.iter_mut().enumerate() {
            let streams = basic::strands(work)
                .into_iter()
                .map(|strand| match (index, strand) {
                    (0, 0) => Ok(self.streams[0]),
                    _ => work.station.stream(self.device, 1 + strand % MOST_STRANDS),
                });
            self.strands.push(streams.collect::<Result<_>>()?);
        }
        Ok(())
    }

    fn side_streams(&self) -> Vec<Stream> {
        let all = self.strands.iter().flatten().copied();
        let mut streams: Vec<_> = all.filter(|&stream| stream != self.streams[0]).collect();
        streams.sort_by_key(|stream| stream.0);
        streams.dedup();
        streams
    }

    /// Makes all later work in each of `after` follow what is now in each of `before`.
    unsafe fn join(&self, before: &[Stream], after: &[Stream]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.works[0].station.join(before, after) }
    }
}

/// Has the graph keep all that its replays use.
///
/// # Safety
///
/// `stream` must be a live stream of the work's device, that is being captured.
unsafe fn give_to_graph(work: &mut Work<'_>, stream: Stream) -> Result<()> {
    work.station.was_captured = true;
    if work.comm.condition.calls.note_capture() {
        for job in &mut work.jobs {
            job.signature |= u32::from(opened_by_capture(job.signature as u16));
        }
    }
    // Waking the pumps' threads publishes it.
    work.uses()
        .for_each(|link| link.end.captured.store(true, Relaxed));
    let plans: Vec<_> = work.jobs.iter().map(|job| job.bound.clone()).collect();
    // The arena holds the fence for as long as anyone else does, so dropping this calls no device.
    let kept = (
        work.comm.condition.add_graph(),
        work.comm.condition.graph_token(),
        plans,
        work.station.fence.clone(),
    );
    // SAFETY: the caller's promise.
    unsafe { work.comm.device.context().retain(stream, kept) }
}
