//! A plugin's background thread, for what cannot wait until the core calls: handshakes, lost peers
//! and reconnection. It runs [`Task`]s when their sockets are ready or their deadlines pass, and
//! sleeps without a timer when none has a deadline.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem::{self, ManuallyDrop};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::{fmt, io};

use anyccl_plugin_api::{Error, Result};
use anyccl_process::{Instant, Process};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use polling::{Event, Events, Poller};
use rustix::event::PollFlags;

use crate::failure::{explain, explain_thread};

/// State that the reactor advances.
pub trait Task: Send + 'static {
    /// Does what it can without blocking, and returns when to run again at the latest. `is_woken`
    /// is false if it runs only because that time has come.
    fn run(&mut self, waker: &Waker, is_woken: bool) -> Option<Instant>;
}

/// Owns the thread, which ends when this is dropped.
#[derive(Debug)]
pub struct Reactor {
    spawner: Spawner,
    thread: Option<JoinHandle<()>>,
    process: Process,
}

/// Adds tasks to a [`Reactor`].
#[derive(Clone, Debug)]
pub struct Spawner(Arc<State>);

/// A running task. Dropping this drops the task at once.
#[derive(Debug)]
pub struct Spawned<T> {
    /// The task, which does not run while it is locked.
    pub task: Shared<T>,
    /// Makes it run.
    pub waker: Waker,
}

/// Makes one task run.
#[derive(Clone, Debug)]
pub struct Waker {
    state: Arc<State>,
    key: usize,
}

/// A value that its owner shares with the reactor's thread. Dropping this drops the value at once.
#[derive(Debug)]
pub struct Shared<T> {
    cell: ManuallyDrop<SharedCell<T>>,
    process: Process,
}

/// The reactor's reference to a [`Shared`] value. It holds `None` once the owner has dropped that.
pub type SharedCell<T> = Arc<Mutex<Option<Box<T>>>>;

/// The thread keeps a reference, so a forked child never drops this. Dropping the poller would
/// change the `epoll` instance, which the child shares with its parent.
struct State {
    poller: Poller,
    tasks: Mutex<HashMap<usize, Arc<RunTask>>>,
    woken: Mutex<Vec<usize>>,
    /// Orders nothing.
    next_key: AtomicUsize,
}

type RunTask = dyn Fn(&Waker, bool) -> Option<Instant> + Send + Sync;

/// Waking this key ends the thread.
const STOP: usize = 0;

impl Reactor {
    /// Starts a thread with that name.
    pub fn start(name: &str) -> Result<Self> {
        let spawner = Spawner(Arc::new(State {
            poller: Poller::new().map_err(|error| explain("cannot watch sockets", error))?,
            tasks: Mutex::default(),
            woken: Mutex::default(),
            next_key: AtomicUsize::new(STOP + 1),
        }));
        let own = spawner.clone();
        let thread = thread::Builder::new().name(name.into());
        Ok(Self {
            spawner,
            thread: Some(thread.spawn(move || own.run()).map_err(explain_thread)?),
            process: Process::current(),
        })
    }

    /// A task that is spawned after the reactor has been dropped never runs.
    pub fn spawner(&self) -> &Spawner {
        &self.spawner
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        let thread = self.thread.take();
        // A forked child does not have the thread.
        if !self.process.is_current() {
            return mem::forget(thread);
        }
        self.spawner.waker(STOP).wake();
        let _ = thread.map(JoinHandle::join);
    }
}

impl Spawner {
    /// The task starts woken.
    pub fn spawn<T: Task>(&self, task: T) -> Spawned<T> {
        let task = Shared::new(task);
        let waker = self.waker(self.0.next_key.fetch_add(1, Relaxed));
        let cell = task.cell();
        let run = move |waker: &Waker, is_woken| cell.lock().as_mut()?.run(waker, is_woken);
        self.0.tasks.lock().insert(waker.key, Arc::new(run));
        waker.wake();
        Spawned { task, waker }
    }

    fn waker(&self, key: usize) -> Waker {
        let state = self.0.clone();
        Waker { state, key }
    }

    fn run(&self) {
        let mut deadlines = HashMap::<usize, Instant>::new();
        let mut timers = BTreeSet::<(Instant, usize)>::new();
        let mut events = Events::new();
        loop {
            events.clear();
            let timeout = timers.first().map(|(deadline, _)| deadline.time_to_sleep());
            // A failure is only an early wake-up.
            let _ = self.0.poller.wait(&mut events, timeout);
            let due = timers.range(..=(Instant::now(), usize::MAX));
            let mut ready = BTreeMap::from_iter(due.map(|&(_, key)| (key, false)));
            ready.extend(events.iter().map(|event| (event.key, true)));
            ready.extend(self.0.woken.lock().drain(..).map(|key| (key, true)));
            for (key, is_woken) in ready {
                if key == STOP {
                    return;
                }
                if let Some(deadline) = deadlines.remove(&key) {
                    timers.remove(&(deadline, key));
                }
                let task = self.0.tasks.lock().get(&key).cloned();
                if let Some(deadline) = task.and_then(|run| run(&self.waker(key), is_woken)) {
                    deadlines.insert(key, deadline);
                    timers.insert((deadline, key));
                }
            }
        }
    }
}

impl<T> Drop for Spawned<T> {
    fn drop(&mut self) {
        if !self.task.is_inherited() {
            self.waker.state.tasks.lock().remove(&self.waker.key);
        }
    }
}

impl Waker {
    /// Makes the task run soon.
    pub fn wake(&self) {
        self.state.woken.lock().push(self.key);
        // On Linux this cannot fail.
        let _ = self.state.poller.notify();
    }

    /// Wakes the task once, when the socket breaks or is ready for `IN` or `OUT`.
    pub fn watch(&self, socket: impl AsFd, flags: PollFlags) -> Result<()> {
        let poller = &self.state.poller;
        let socket = socket.as_fd();
        let mut event = Event::none(self.key);
        event.readable = flags.contains(PollFlags::IN);
        event.writable = flags.contains(PollFlags::OUT);
        match poller.modify(socket, event) {
            // SAFETY: `polling` asks that a socket be deleted before it is closed, which `epoll`
            // does by itself. The poller keeps no descriptor of ours to use later.
            Err(error) if error.kind() == io::ErrorKind::NotFound => unsafe {
                poller.add(&socket, event)
            },
            outcome => outcome,
        }
        .map_err(|error| match error.raw_os_error() {
            Some(libc::ENOSPC) => {
                Error::failed("cannot watch a socket; raise the sysctl fs.epoll.max_user_watches")
            }
            _ => explain("cannot watch a socket", error),
        })
    }

    /// Removes a socket that is about to carry data. While `epoll` knows a socket, even one that
    /// wakes nothing, the kernel takes its lock for every packet.
    pub fn unwatch(&self, socket: impl AsFd) {
        // It may never have been watched.
        let _ = self.state.poller.delete(socket);
    }
}

impl<T> Shared<T> {
    /// Shares a value.
    pub fn new(value: T) -> Self {
        Self {
            cell: ManuallyDrop::new(Arc::new(Mutex::new(Some(Box::new(value))))),
            process: Process::current(),
        }
    }

    /// Waits for the reactor's thread to finish with the value.
    pub fn lock(&self) -> MappedMutexGuard<'_, T> {
        MutexGuard::map(self.cell.lock(), |value| {
            value.as_deref_mut().expect("only dropping takes it")
        })
    }

    /// Another reference to the value.
    pub fn cell(&self) -> SharedCell<T> {
        Arc::clone(&self.cell)
    }

    /// Whether this is a forked child's copy, whose lock may be held by a thread that the child
    /// lacks.
    pub fn is_inherited(&self) -> bool {
        !self.process.is_current()
    }
}

impl<T> Drop for Shared<T> {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: `self.cell` is not used again.
            let cell = unsafe { ManuallyDrop::take(&mut self.cell) };
            cell.lock().take();
        }
    }
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("State").finish_non_exhaustive()
    }
}
