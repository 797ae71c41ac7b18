//! What an `ncclComm_t` stands for. Unlike the core's communicator, it exists while the rank is
//! still joining, so that it can be polled and aborted.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyccl::{Cancel, Communicator, Error, ErrorKind, Result};
use parking_lot::{Condvar, Mutex, RwLock};

use crate::operator::Operators;
use crate::status::{invalid_argument, invalid_usage};

/// `ncclComm_t`: a key to look up, never a pointer to follow.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Handle(usize);

impl Handle {
    pub const NULL: Self = Self(0);

    pub fn find(self) -> Result<Arc<Comm>> {
        let comm = LIVE.read().get(&self).cloned();
        comm.ok_or_else(|| match self {
            Self::NULL => invalid_argument("comm is NULL"),
            Self(address) => invalid_argument(format!(
                "{address:#x} is not a communicator: it was destroyed or aborted, or another \
                 library made it"
            )),
        })
    }
}

pub struct Comm {
    pub handle: Handle,
    pub blocking: bool,
    pub operators: Operators,
    /// The process that made it.
    pub process: u32,
    /// Never held across anything that waits.
    state: Mutex<State>,
    job_ended: Condvar,
}

/// A group's work that may wait for peers. Its communicators keep it, so that an abort of any of
/// them can end it.
pub struct Job {
    /// Whether the call that started it has returned `ncclInProgress`.
    pub in_background: bool,
    /// Ends its joins and splits.
    pub cancel: Cancel,
    /// The communicators whose calls it launches, which they do all together or not at all.
    pub callers: Vec<Arc<Comm>>,
}

impl Comm {
    /// Makes a communicator that has yet to join.
    pub fn register(blocking: bool) -> Arc<Self> {
        // A leaked byte's address is never used again, by this library or by any other.
        let handle = Handle(Box::into_raw(Box::new(0_u8)) as usize);
        let comm = Arc::new(Self {
            handle,
            blocking,
            operators: Operators::default(),
            process: std::process::id(),
            state: Mutex::default(),
            job_ended: Condvar::new(),
        });
        LIVE.write().insert(handle, comm.clone());
        comm
    }

    /// The core's communicator, if it can take new work.
    pub fn ready(&self) -> Result<Communicator> {
        let state = self.state.lock();
        if state.revoked {
            return Err(invalid_usage("the communicator has been revoked"));
        }
        state.check()?;
        if state.in_background() {
            return Err(invalid_usage(NOT_READY));
        }
        if state.finalized {
            return Err(invalid_usage("the communicator has been finalized"));
        }
        state.core.clone().ok_or_else(|| invalid_usage(NOT_READY))
    }

    /// The core's communicator, even if it has failed or is at work.
    pub fn remains(&self) -> Result<Communicator> {
        self.query(Communicator::clone)
    }

    pub fn is_revoked(&self) -> bool {
        self.state.lock().revoked
    }

    /// Ends all work, and keeps the core's communicator to make others from.
    pub fn revoke(&self) -> Result<Communicator> {
        let core = self.remains()?;
        if !std::mem::replace(&mut self.state.lock().revoked, true) {
            core.revoke();
            self.end_jobs();
        }
        Ok(core)
    }

    /// Asks the core's communicator something that it can answer at once.
    pub fn query<T>(&self, question: impl FnOnce(&Communicator) -> T) -> Result<T> {
        let state = self.state.lock();
        let Some(core) = &state.core else {
            state.check()?;
            return Err(invalid_usage(NOT_READY));
        };
        Ok(question(core))
    }

    /// The asynchronous error, or else whether work is in progress.
    pub fn poll(&self) -> Result<bool> {
        let state = self.state.lock();
        // Until a job has ended, it may still use the caller's buffers, even if it has failed.
        if state.in_background() {
            return Ok(true);
        }
        // The caller has ended the work itself, and waits only for that to take effect.
        if state.revoked {
            return Ok(false);
        }
        state.check()?;
        match &state.core {
            Some(core) => core.check().map(|()| false),
            None => Ok(true),
        }
    }

    /// Keeps the first failure.
    pub fn fail(&self, error: &Error) {
        let mut state = self.state.lock();
        state.failure.get_or_insert_with(|| error.clone());
    }

    /// Takes what a join or split has made, unless an abort came first.
    pub fn settle(&self, core: Communicator) -> Result<()> {
        let mut state = self.state.lock();
        if let Err(error) = state.check() {
            drop(state);
            core.abort();
            return Err(error);
        }
        state.core = Some(core);
        Ok(())
    }

    pub fn begin(&self, job: &Arc<Job>) {
        let mut state = self.state.lock();
        // An abort that came earlier could not see the job.
        if state.aborted {
            job.cancel.cancel();
        }
        state.jobs.push(job.clone());
    }

    pub fn end(&self, job: &Arc<Job>) {
        let mut state = self.state.lock();
        state.jobs.retain(|other| !Arc::ptr_eq(other, job));
        self.job_ended.notify_all();
    }

    /// Takes no more work from now on, and gives what `ready` would have given.
    pub fn close(&self) -> Result<Communicator> {
        let core = self.ready()?;
        self.state.lock().finalized = true;
        Ok(core)
    }

    /// Ends all work without waiting for the device or for peers. `release` must follow.
    pub fn abort(&self) {
        LIVE.write().remove(&self.handle);
        self.interrupt();
        self.end_jobs();
    }

    /// Lets the work that was enqueued finish, and frees the communicator. The handle stays valid
    /// meanwhile, so that another thread can abort it.
    ///
    /// It frees the communicator even if it fails, which it does for data that was lost unnoticed.
    pub fn destroy(&self) -> Result<()> {
        self.wait_for_jobs();
        // It may have been finalized already.
        let _ = self.close();
        let outcome = self.remains().map_or(Ok(()), |core| core.close());
        LIVE.write().remove(&self.handle);
        self.release();
        outcome
    }

    /// Frees the core's communicator on this thread, and not on one that happens to poll it.
    pub fn release(&self) {
        self.wait_for_jobs();
        let core = self.state.lock().core.take();
        drop(core);
    }

    fn interrupt(&self) {
        let error = Error::new(ErrorKind::Aborted, "the communicator was aborted");
        self.fail(&error);
        let core = {
            let mut state = self.state.lock();
            state.aborted = true;
            state.core.clone()
        };
        if let Some(core) = core {
            core.abort();
        }
    }

    /// A job's calls are launched together, so its other communicators lose theirs too.
    fn end_jobs(&self) {
        let jobs = self.state.lock().jobs.clone();
        for job in jobs {
            job.cancel.cancel();
            let others = job
                .callers
                .iter()
                .filter(|caller| caller.handle != self.handle);
            others.for_each(|caller| caller.interrupt());
        }
    }

    fn wait_for_jobs(&self) {
        let busy = |state: &mut State| !state.jobs.is_empty();
        self.job_ended.wait_while(&mut self.state.lock(), busy);
    }
}

static LIVE: RwLock<BTreeMap<Handle, Arc<Comm>>> = RwLock::new(BTreeMap::new());

const NOT_READY: &str = "the communicator is not ready; end the group that makes it, and wait \
                         until ncclCommGetAsyncError no longer gives ncclInProgress";

#[derive(Default)]
struct State {
    core: Option<Communicator>,
    /// A failure that the core's communicator does not know of, or that left the rank without one.
    failure: Option<Error>,
    jobs: Vec<Arc<Job>>,
    finalized: bool,
    revoked: bool,
    aborted: bool,
}

impl State {
    fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn in_background(&self) -> bool {
        self.jobs.iter().any(|job| job.in_background)
    }
}
