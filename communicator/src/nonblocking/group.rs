use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::blocking::{BlockingWork, named_thread, run_side_by_side, without_panic};
use super::comm::{AsyncComm, Running};
use crate::group::Accesses;
use crate::{Access, Call, Cancel, Communicator, Device, Error, Group, Rank, Result, Runtime};
use crate::{Stream, UniqueId};

/// Calls, and the making and ending of communicators, that are launched together.
///
/// Communicators are made first, then the calls start, and last communicators end.
#[derive(Default)]
pub struct AsyncGroup {
    pending: Pending,
    /// Freeing device memory waits for the whole device, which another communicator may hold up
    /// until it is aborted too. So nothing is freed before the group ends.
    aborted: Vec<Arc<AsyncComm>>,
    destroyed: Vec<Arc<AsyncComm>>,
    refusal: Option<Error>,
}

/// How far a group has come when its launch returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Launched {
    /// Its calls are on their streams, and all else is done.
    Done,
    /// A thread goes on with it. [`AsyncComm::poll`] tells when that has ended, and how.
    InBackground,
}

/// The part of a group that may wait for peers.
#[derive(Default)]
struct Pending {
    calls: Group<'static>,
    /// They start before the other calls, as in NCCL.
    accesses: Accesses,
    /// The non-blocking communicators among those with calls.
    callers: Vec<Arc<AsyncComm>>,
    /// The device of one of them. Without a current one, a vendor's library opens the host's first.
    device: Option<Device>,
    before_calls: Vec<BlockingWork>,
    after_calls: Vec<BlockingWork>,
    /// Whether something in it needs it to be over when the launch returns.
    is_blocking: bool,
    /// A CPU rank's call runs where it is launched, and so waits for peers.
    runs_on_host: bool,
}

impl AsyncGroup {
    /// Adds a call. `ready` must be what [`AsyncComm::ready`] gave for `comm`.
    ///
    /// # Safety
    ///
    /// The stream and the call's buffers must stay valid until the call has run.
    #[inline]
    pub unsafe fn call(
        &mut self,
        comm: &Arc<AsyncComm>,
        ready: &Communicator,
        call: Call<'static>,
        stream: Stream,
    ) -> Result<()> {
        let pending = &mut self.pending;
        // In the background, the refusal would fail the communicator. A resume would come first.
        if pending.before_calls.is_empty() {
            ready.0.queue.state.check_awake()?;
        }
        // SAFETY: the stream lives until the call has run, which is after the group is gone.
        unsafe { pending.calls.add_on(ready, call, stream) }?;
        pending.add_caller(comm, ready);
        Ok(())
    }

    /// Like [`call`](Self::call), for a one-sided call.
    ///
    /// # Safety
    ///
    /// The stream and a put's source must stay valid until the call has run.
    pub unsafe fn access(
        &mut self,
        comm: &Arc<AsyncComm>,
        ready: &Communicator,
        access: Access,
        stream: Stream,
    ) -> Result<()> {
        let pending = &mut self.pending;
        if pending.before_calls.is_empty() {
            ready.0.queue.state.check_awake()?;
        }
        // SAFETY: both live until the call has run.
        unsafe { pending.accesses.add(ready, access, Some(stream)) }?;
        pending.add_caller(comm, ready);
        Ok(())
    }

    /// Has the new `comm` join as `rank` of `size`.
    pub fn join(
        &mut self,
        comm: &Arc<AsyncComm>,
        runtime: Runtime,
        device: Device,
        id: UniqueId,
        rank: Rank,
        size: u32,
    ) {
        self.join_scalable(comm, runtime, device, vec![id], rank, size);
    }

    /// Has the new `comm` [join](Communicator::join_scalable) through several ids.
    pub fn join_scalable(
        &mut self,
        comm: &Arc<AsyncComm>,
        runtime: Runtime,
        device: Device,
        ids: Vec<UniqueId>,
        rank: Rank,
        size: u32,
    ) {
        self.make(comm, Some(comm), move |cancel| {
            Communicator::join_scalable(&runtime, &device, &ids, rank, size, cancel).map(Some)
        });
    }

    /// Splits `parent`, which may have been revoked. `child` has this rank's color, and the new
    /// communicator that is to stand for its part.
    pub fn split(
        &mut self,
        parent: &Arc<AsyncComm>,
        child: Option<(u32, &Arc<AsyncComm>)>,
        key: i32,
    ) -> Result<()> {
        let comm = match parent.is_revoked() {
            true => parent.joined()?,
            false => parent.ready()?,
        };
        let (color, child) = child.unzip();
        self.make(parent, child, move |cancel| comm.split(color, key, cancel));
        Ok(())
    }

    /// Makes the new `child` of all ranks of `parent` but the `excluded`. With `revokes`, the
    /// parent's work is ended at once.
    pub fn shrink(
        &mut self,
        parent: &Arc<AsyncComm>,
        child: &Arc<AsyncComm>,
        excluded: Vec<Rank>,
        revokes: bool,
    ) -> Result<()> {
        let comm = parent.joined()?;
        // Before the revoke, so that a mistake costs nothing.
        comm.check_exclusion(&excluded)?;
        if revokes {
            parent.revoke()?;
        }
        self.make(parent, Some(child), move |cancel| {
            let made = comm.shrink(&excluded, cancel)?;
            // The caller is about to reuse the buffers of the calls that were ended.
            if revokes {
                comm.quiesce(cancel)?;
            }
            Ok(Some(made))
        });
        Ok(())
    }

    /// Makes the new `child` of the ranks of `parent` and newcomers, as [`Communicator::grow`] does.
    pub fn grow(
        &mut self,
        parent: &Arc<AsyncComm>,
        child: &Arc<AsyncComm>,
        size: u32,
        id: Option<UniqueId>,
    ) -> Result<()> {
        let comm = parent.ready()?;
        self.make(parent, Some(child), move |cancel| {
            comm.grow(size, id.as_ref(), cancel).map(Some)
        });
        Ok(())
    }

    /// Ends the work of `comm` at once, and has the group wait until its buffers are free.
    pub fn revoke(&mut self, comm: &Arc<AsyncComm>) -> Result<()> {
        let revoked = comm.revoke()?;
        self.make(comm, None, move |cancel| {
            revoked.quiesce(cancel).map(|()| None)
        });
        Ok(())
    }

    /// Has `comm` [suspend](Communicator::suspend), after the group's calls.
    pub fn suspend(&mut self, comm: &Arc<AsyncComm>) -> Result<()> {
        let ready = comm.ready()?;
        ready.0.queue.state.check_awake()?;
        let refused = comm.clone();
        self.after_calls(comm, move |running| {
            match ready.suspend(&running.cancel) {
                Err(error) if !ready.has_failed() => running.refuse(&refused, error),
                outcome => outcome?,
            }
            Ok(())
        });
        Ok(())
    }

    /// Has `comm` [resume](Communicator::resume), before the group's calls.
    pub fn resume(&mut self, comm: &Arc<AsyncComm>) -> Result<()> {
        let ready = comm.ready()?;
        ready.check_suspended()?;
        self.make(comm, None, move |cancel| {
            ready.resume(cancel).map(|()| None)
        });
        Ok(())
    }

    /// Has `comm` take no more work, and the group wait for what it has.
    pub fn finalize(&mut self, comm: &Arc<AsyncComm>) -> Result<()> {
        let closed = comm.close()?;
        self.after_calls(comm, move |_| closed.finalize());
        Ok(())
    }

    /// Has the launch let the work of `comm` finish, and then free it. That always blocks.
    pub fn destroy(&mut self, comm: &Arc<AsyncComm>) {
        self.destroyed.push(comm.clone());
    }

    /// Ends the work of `comm` at once, and has the launch free it.
    pub fn abort(&mut self, comm: &Arc<AsyncComm>) {
        comm.abort();
        self.aborted.push(comm.clone());
    }

    /// Has the launch return `error`, and only destroy and free what it was to.
    pub fn refuse(&mut self, error: &Error) {
        self.refusal.get_or_insert_with(|| error.clone());
    }

    /// Keeps all of the launch on the calling thread.
    #[inline]
    pub fn block(&mut self) {
        self.pending.is_blocking = true;
    }

    /// Starts everything. It blocks unless every communicator in the group is non-blocking.
    #[inline]
    pub fn launch(self) -> Result<Launched> {
        self.finish(Pending::launch)
    }

    /// Predicts how long the calls would take, and drops them.
    pub fn estimate(mut self) -> Result<Duration> {
        if self.pending.has_blocking_work() {
            self.refuse(&Error::usage("only communication can be simulated"));
        }
        self.finish(|pending| Ok(pending.calls.estimate()))
    }

    fn after_calls(
        &mut self,
        comm: &Arc<AsyncComm>,
        run: impl FnOnce(&Running) -> Result<()> + Send + 'static,
    ) {
        self.pending.is_blocking |= comm.is_blocking();
        self.pending.after_calls.push(BlockingWork {
            comm: comm.clone(),
            makes: None,
            run: Box::new(run),
        });
    }

    /// Adds the work in which `comm` makes its `child`.
    fn make(
        &mut self,
        comm: &Arc<AsyncComm>,
        child: Option<&Arc<AsyncComm>>,
        make: impl FnOnce(&Cancel) -> Result<Option<Communicator>> + Send + 'static,
    ) {
        let child = child.cloned();
        self.pending.is_blocking |= comm.is_blocking();
        self.pending.before_calls.push(BlockingWork {
            comm: comm.clone(),
            makes: child.clone(),
            run: Box::new(move |running| match (make(&running.cancel)?, child) {
                (Some(made), Some(child)) => child.settle(made),
                _ => Ok(()),
            }),
        });
    }

    #[inline]
    fn finish<T>(self, consume: impl FnOnce(Pending) -> Result<T>) -> Result<T> {
        let outcome = match self.refusal {
            None => consume(self.pending),
            Some(error) => {
                self.pending.made().for_each(|comm| comm.fail(&error));
                // Its calls would keep their communicators from being freed below.
                drop(self.pending);
                Err(error)
            }
        };
        // A failed communicator holds its stream, and so perhaps the work of the others.
        let mut destroyed = self.destroyed;
        destroyed.sort_by_cached_key(|comm| comm.query(Communicator::has_failed) != Ok(true));
        let destroyed = destroyed.iter().map(|comm| comm.destroy());
        let destroyed = destroyed.fold(Ok(()), Result::and);
        self.aborted.iter().for_each(|comm| comm.release());
        outcome.and_then(|value| destroyed.map(|()| value))
    }
}

impl Pending {
    #[inline]
    fn add_caller(&mut self, comm: &Arc<AsyncComm>, ready: &Communicator) {
        self.is_blocking |= comm.is_blocking();
        if !comm.is_blocking() && !self.callers.iter().any(|other| Arc::ptr_eq(other, comm)) {
            self.runs_on_host |= ready.device().is_host();
            self.device = Some(ready.device().clone());
            self.callers.push(comm.clone());
        }
    }

    #[inline]
    fn launch(self) -> Result<Launched> {
        let may_wait =
            || self.runs_on_host || !self.calls.is_connected() || !self.accesses.is_connected();
        if !self.has_blocking_work() && (self.is_blocking || self.callers.is_empty() || !may_wait())
        {
            return enqueue(self.accesses, self.calls).map(|()| Launched::Done);
        }
        self.launch_cancellably()
    }

    fn has_blocking_work(&self) -> bool {
        !self.before_calls.is_empty() || !self.after_calls.is_empty()
    }

    fn made(&self) -> impl Iterator<Item = &Arc<AsyncComm>> {
        self.before_calls.iter().filter_map(|b| b.makes.as_ref())
    }

    fn launch_cancellably(self) -> Result<Launched> {
        // What is made comes first, so that a split's child is ready by the time its parent is.
        let made = Vec::from_iter(self.made().cloned());
        let used = self.before_calls.iter().chain(&self.after_calls);
        let used = used.map(|work| &work.comm).chain(&self.callers);
        let comms = Vec::from_iter(made.iter().chain(used).cloned());
        let running = Arc::new(Running {
            in_background: !self.is_blocking,
            cancel: Cancel::default(),
            callers: self.callers,
            refusal: OnceLock::new(),
        });
        comms.iter().for_each(|comm| comm.begin(&running));

        let conclude = {
            let running = running.clone();
            move |outcome: &Result<()>| {
                if let Err(error) = outcome {
                    // In the background, an error has no other way to reach the caller.
                    let failed = if running.in_background { &comms } else { &made };
                    failed.iter().for_each(|comm| comm.fail(error));
                }
                comms.iter().for_each(|comm| comm.end(&running));
            }
        };
        let run = {
            let conclude = conclude.clone();
            let device = self.device.filter(|_| running.in_background);
            move || {
                let outcome = without_panic(|| {
                    device.iter().try_for_each(Device::make_current)?;
                    run_side_by_side(self.before_calls, &running)?;
                    enqueue(self.accesses, self.calls)?;
                    run_side_by_side(self.after_calls, &running)
                });
                conclude(&outcome);
                outcome.and(running.refusal.get().cloned().map_or(Ok(()), Err))
            }
        };
        if self.is_blocking {
            return run().map(|()| Launched::Done);
        }
        let started = named_thread().spawn(run).map_err(Error::no_thread);
        let started = started.inspect_err(|error| conclude(&Err(error.clone())));
        started.map(|_| Launched::InBackground)
    }
}

#[inline]
fn enqueue(accesses: Accesses, calls: Group<'static>) -> Result<()> {
    if !accesses.is_empty() {
        accesses.launch()?;
    }
    if calls.is_empty() {
        return Ok(());
    }
    // SAFETY: calls come only from `AsyncGroup::call`, whose buffers last until they have run.
    unsafe { calls.enqueue() }
}
