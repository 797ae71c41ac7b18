use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use anyccl_process::Process;
use parking_lot::{Condvar, Mutex};

use crate::{Cancel, Communicator, Error, ErrorKind, Result};

/// A communicator through all of its life, from before it has joined until it is freed.
pub struct AsyncComm {
    is_blocking: bool,
    process: Process,
    /// It orders nothing.
    is_gone: AtomicBool,
    /// Never held across anything that waits.
    state: Mutex<State>,
    launch_ended: Condvar,
}

/// A group's work that may wait for peers. Its communicators keep it, so that an abort of any of
/// them can end it.
pub(super) struct Running {
    /// Whether the call that started it has already returned.
    pub in_background: bool,
    /// Ends its joins and splits.
    pub cancel: Cancel,
    /// The communicators whose calls it launches, which they do all together or not at all.
    pub callers: Vec<Arc<AsyncComm>>,
    /// What the call that started it is to return, although all the rest of it goes on.
    pub refusal: OnceLock<Error>,
}

impl Running {
    /// Reports an error that leaves `comm` working.
    pub fn refuse(&self, comm: &AsyncComm, error: Error) {
        match self.in_background {
            true => comm.state.lock().refusal = Some(error),
            false => _ = self.refusal.set(error),
        }
    }
}

impl AsyncComm {
    /// A communicator that has yet to join. The groups of a blocking one end before they return.
    pub fn new(is_blocking: bool) -> Arc<Self> {
        Arc::new(Self {
            is_blocking,
            process: Process::current(),
            is_gone: AtomicBool::new(false),
            state: Mutex::default(),
            launch_ended: Condvar::new(),
        })
    }

    /// Gives it the name that [`Communicator::set_name`] will, once it has joined.
    pub fn named(self: Arc<Self>, name: Option<String>) -> Arc<Self> {
        self.state.lock().name = name;
        self
    }

    /// Whether its groups end before they return.
    #[inline]
    pub fn is_blocking(&self) -> bool {
        self.is_blocking
    }

    /// Whether it was destroyed or aborted.
    #[inline]
    pub fn is_gone(&self) -> bool {
        self.is_gone.load(Relaxed)
    }

    /// Whether this process is a forked child of the one that made it.
    pub fn is_inherited(&self) -> bool {
        !self.process.is_current()
    }

    /// The communicator, if it can take new work.
    #[inline]
    pub fn ready(&self) -> Result<Communicator> {
        let state = self.state.lock();
        if state.revoked {
            return Err(Error::usage("the communicator has been revoked"));
        }
        state.check()?;
        if state.in_background() {
            return Err(Error::argument(NOT_READY));
        }
        if state.finalized {
            return Err(Error::usage("the communicator has been finalized"));
        }
        state
            .joined
            .clone()
            .ok_or_else(|| Error::argument(NOT_READY))
    }

    /// The communicator, even if it has failed or is at work.
    pub(super) fn joined(&self) -> Result<Communicator> {
        self.query(Communicator::clone)
    }

    pub(super) fn is_revoked(&self) -> bool {
        self.state.lock().revoked
    }

    /// Ends all work, and keeps the communicator to make others from.
    pub(super) fn revoke(&self) -> Result<Communicator> {
        let comm = self.joined()?;
        if !std::mem::replace(&mut self.state.lock().revoked, true) {
            comm.revoke();
            self.end_launches();
        }
        Ok(comm)
    }

    /// Asks the communicator something that it can answer at once.
    pub fn query<T>(&self, question: impl FnOnce(&Communicator) -> T) -> Result<T> {
        let state = self.state.lock();
        let Some(comm) = &state.joined else {
            state.check()?;
            return Err(Error::argument(NOT_READY));
        };
        Ok(question(comm))
    }

    /// Returns its failure, or else whether work is in progress. It never blocks.
    ///
    /// A refusal in the background, after which the communicator works on, is returned once.
    pub fn poll(&self) -> Result<bool> {
        let mut state = self.state.lock();
        // Until a launch has ended, it may still use the caller's buffers, even if it has failed.
        if state.in_background() {
            return Ok(true);
        }
        // The caller has ended the work itself, and waits only for that to take effect.
        if state.revoked {
            return Ok(false);
        }
        state.check()?;
        state.refusal.take().map_or(Ok(()), Err)?;
        match &state.joined {
            Some(comm) => comm.check().map(|()| false),
            None => Ok(true),
        }
    }

    /// Keeps the first failure.
    pub(super) fn fail(&self, error: &Error) {
        let mut state = self.state.lock();
        state.failure.get_or_insert_with(|| error.clone());
    }

    /// Takes what a join or split has made, unless an abort came first.
    pub(super) fn settle(&self, comm: Communicator) -> Result<()> {
        let mut state = self.state.lock();
        if let Err(error) = state.check() {
            drop(state);
            comm.abort();
            return Err(error);
        }
        state.name.iter().for_each(|name| comm.set_name(name));
        state.joined = Some(comm);
        Ok(())
    }

    pub(super) fn begin(&self, launch: &Arc<Running>) {
        let mut state = self.state.lock();
        // An abort that came earlier could not see the launch.
        if state.aborted {
            launch.cancel.cancel();
        }
        state.launches.push(launch.clone());
    }

    pub(super) fn end(&self, launch: &Arc<Running>) {
        let mut state = self.state.lock();
        state.launches.retain(|other| !Arc::ptr_eq(other, launch));
        self.launch_ended.notify_all();
    }

    /// Takes no more work from now on, and gives what `ready` would have given.
    pub(super) fn close(&self) -> Result<Communicator> {
        let comm = self.ready()?;
        self.state.lock().finalized = true;
        Ok(comm)
    }

    /// Ends all work without waiting for the device or for peers. `release` must follow.
    pub(super) fn abort(&self) {
        self.is_gone.store(true, Relaxed);
        self.interrupt();
        self.end_launches();
    }

    /// Lets the work that was enqueued finish, and frees the communicator. Another thread can still
    /// abort it meanwhile.
    ///
    /// It frees the communicator even if it fails, which it does for data that was lost unnoticed.
    pub(super) fn destroy(&self) -> Result<()> {
        self.wait_for_launches();
        // It may have been finalized already.
        let _ = self.close();
        let outcome = self.joined().map_or(Ok(()), |comm| comm.close());
        self.is_gone.store(true, Relaxed);
        self.release();
        outcome
    }

    /// Frees the communicator on this thread, and not on one that happens to poll it.
    pub(super) fn release(&self) {
        self.wait_for_launches();
        let comm = self.state.lock().joined.take();
        drop(comm);
    }

    fn interrupt(&self) {
        let error = Error::new(ErrorKind::Aborted, "the communicator was aborted");
        self.fail(&error);
        let comm = {
            let mut state = self.state.lock();
            state.aborted = true;
            state.joined.clone()
        };
        if let Some(comm) = comm {
            comm.abort();
        }
    }

    /// A launch's calls are launched together, so its other communicators lose theirs too.
    fn end_launches(&self) {
        let launches = self.state.lock().launches.clone();
        for launch in launches {
            launch.cancel.cancel();
            let others = launch
                .callers
                .iter()
                .filter(|caller| !std::ptr::eq(&***caller, self));
            others.for_each(|caller| caller.interrupt());
        }
    }

    fn wait_for_launches(&self) {
        let busy = |state: &mut State| !state.launches.is_empty();
        self.launch_ended.wait_while(&mut self.state.lock(), busy);
    }
}

const NOT_READY: &str = "the communicator is not ready; end the group that makes it, and wait \
                         until ncclCommGetAsyncError no longer gives ncclInProgress";

#[derive(Default)]
struct State {
    joined: Option<Communicator>,
    name: Option<String>,
    /// A failure that the communicator does not know of, or that left the rank without one.
    failure: Option<Error>,
    /// What the next poll returns, and no later one.
    refusal: Option<Error>,
    launches: Vec<Arc<Running>>,
    finalized: bool,
    revoked: bool,
    aborted: bool,
}

impl State {
    fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn in_background(&self) -> bool {
        self.launches.iter().any(|launch| launch.in_background)
    }
}
