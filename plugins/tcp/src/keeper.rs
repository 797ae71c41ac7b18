//! The thread that answers handshakes and mends connections while no caller is in the plugin. It
//! moves no data while all is well, and sleeps without a timer when there is nothing to watch.

use std::collections::HashMap;
use std::fmt::Debug;
use std::io;
use std::mem::{self, ManuallyDrop};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyccl_plugin_api::{Error, Result};
use anyccl_process::Process;
use anyccl_socket::{Instant, explain};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::io::Errno;

/// Something that the keeper looks after.
pub(crate) trait Charge: Debug + Send + 'static {
    /// Does what can be done now, and says when to be tended again at the latest.
    fn tend(&mut self, bell: &Bell) -> Option<Instant>;
}

#[derive(Debug)]
pub(crate) struct Keeper {
    desk: Arc<Desk>,
    thread: Option<JoinHandle<()>>,
    last_token: u64,
    process: Process,
}

/// A value that its owner shares with the keeper. Dropping it ends the value at once.
#[derive(Debug)]
pub(crate) struct Shared<T> {
    cell: ManuallyDrop<Arc<Mutex<Option<Box<T>>>>>,
    process: Process,
}

/// A charge, in its owner's hands.
#[derive(Debug)]
pub(crate) struct Kept<T> {
    pub(crate) shared: Shared<T>,
    pub(crate) bell: Bell,
}

/// How the keeper is called to one charge.
#[derive(Debug)]
pub(crate) struct Bell {
    desk: Arc<Desk>,
    token: u64,
}

#[derive(Debug)]
struct Desk {
    epoll: OwnedFd,
    /// Readable while `rung` may have something.
    event: OwnedFd,
    rung: Mutex<Vec<u64>>,
    charges: Mutex<HashMap<u64, Arc<dyn Cell>>>,
}

trait Cell: Debug + Send + Sync {
    fn tend(&self, bell: &Bell) -> Option<Instant>;
}

/// The token of the desk's event. Ringing it ends the thread.
const DESK: u64 = 0;

impl Keeper {
    pub(crate) fn start() -> Result<Self> {
        let desk = Desk::open().map_err(|error| explain("cannot watch sockets", error))?;
        let desk = Arc::new(desk);
        let own = desk.clone();
        let thread = thread::Builder::new().name("anyccl-tcp".into());
        let thread = thread
            .spawn(move || own.run())
            .map_err(anyccl_socket::explain_thread)?;
        Ok(Self {
            desk,
            thread: Some(thread),
            last_token: DESK,
            process: Process::current(),
        })
    }

    /// Whether this is a copy in a forked child, which does not have the thread.
    pub(crate) fn is_inherited(&self) -> bool {
        !self.process.is_current()
    }

    pub(crate) fn keep<T: Charge>(&mut self, charge: T) -> Kept<T> {
        self.last_token += 1;
        let (shared, bell) = (Shared::new(charge), self.desk.bell(self.last_token));
        let cell = Arc::clone(&shared.cell);
        self.desk.charges.lock().insert(bell.token, cell);
        bell.ring();
        Kept { shared, bell }
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.is_inherited() {
            return mem::forget(thread);
        }
        self.desk.bell(DESK).ring();
        let _ = thread.map(JoinHandle::join);
    }
}

impl<T> Shared<T> {
    pub(crate) fn new(value: T) -> Self {
        Self {
            cell: ManuallyDrop::new(Arc::new(Mutex::new(Some(Box::new(value))))),
            process: Process::current(),
        }
    }

    pub(crate) fn lock(&self) -> MappedMutexGuard<'_, T> {
        MutexGuard::map(self.cell.lock(), |value| {
            value.as_deref_mut().expect("only dropping takes it")
        })
    }

    /// Another way to the value, which finds nothing once the owner has dropped it.
    pub(crate) fn cell(&self) -> Arc<Mutex<Option<Box<T>>>> {
        Arc::clone(&self.cell)
    }
}

impl<T> Drop for Shared<T> {
    /// In a forked child the lock may be held by a thread that is not there, so the copy is left.
    fn drop(&mut self) {
        if self.process.is_current() {
            // SAFETY: it is not used again.
            let cell = unsafe { ManuallyDrop::take(&mut self.cell) };
            cell.lock().take();
        }
    }
}

impl<T> Drop for Kept<T> {
    fn drop(&mut self) {
        if self.shared.process.is_current() {
            let Bell { desk, token } = &self.bell;
            desk.charges.lock().remove(token);
        }
    }
}

impl Bell {
    /// Has the charge tended soon.
    pub(crate) fn ring(&self) {
        let mut rung = self.desk.rung.lock();
        rung.push(self.token);
        if rung.len() == 1 {
            // It fails only if the count is about to overflow, and so is readable anyway.
            let _ = rustix::io::write(&self.desk.event, &1u64.to_ne_bytes());
        }
    }

    /// A socket that is only disarmed still takes the keeper's lock whenever something arrives.
    pub(crate) fn forget(&self, socket: impl AsFd) {
        // It may never have been watched.
        let _ = epoll::delete(&self.desk.epoll, socket);
    }

    /// Has the charge tended once, when the socket has one of these events or breaks.
    pub(crate) fn watch(&self, socket: impl AsFd, events: EventFlags) -> Result<()> {
        let (epoll, token) = (&self.desk.epoll, EventData::new_u64(self.token));
        let events = events | EventFlags::ONESHOT;
        match epoll::modify(epoll, &socket, token, events) {
            Err(Errno::NOENT) => epoll::add(epoll, &socket, token, events),
            outcome => outcome,
        }
        .map_err(|error| match error {
            Errno::NOSPC => {
                Error::failed("cannot watch a socket; raise the sysctl fs.epoll.max_user_watches")
            }
            _ => explain("cannot watch a socket", error),
        })
    }
}

impl<T: Charge> Cell for Mutex<Option<Box<T>>> {
    fn tend(&self, bell: &Bell) -> Option<Instant> {
        self.lock().as_mut()?.tend(bell)
    }
}

impl Desk {
    fn open() -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        epoll::add(&epoll, &event, EventData::new_u64(DESK), EventFlags::IN)?;
        Ok(Self {
            epoll,
            event,
            rung: Mutex::default(),
            charges: Mutex::default(),
        })
    }

    fn bell(self: &Arc<Self>, token: u64) -> Bell {
        let desk = self.clone();
        Bell { desk, token }
    }

    fn run(self: &Arc<Self>) {
        let mut due = HashMap::<u64, Instant>::new();
        let mut events = Vec::with_capacity(256);
        loop {
            let next = due.values().min();
            let time = next.map(|next| next.time_to_sleep());
            let time = time.and_then(|time| Timespec::try_from(time).ok());
            // An interruption is only an early wake-up.
            let _ = epoll::wait(&self.epoll, spare_capacity(&mut events), time.as_ref());
            let mut tokens: Vec<_> = events.drain(..).map(|event| event.data.u64()).collect();
            if let Some(index) = tokens.iter().position(|&token| token == DESK) {
                tokens.swap_remove(index);
                let _ = rustix::io::read(&self.event, &mut [0; 8]);
                tokens.append(&mut self.rung.lock());
            }
            let now = Instant::now();
            tokens.extend(due.iter().filter(|(_, at)| **at <= now).map(|due| *due.0));
            tokens.sort_unstable();
            tokens.dedup();
            for token in tokens {
                if token == DESK {
                    return;
                }
                let charge = self.charges.lock().get(&token).cloned();
                match charge.and_then(|charge| charge.tend(&self.bell(token))) {
                    Some(at) => due.insert(token, at),
                    None => due.remove(&token),
                };
            }
        }
    }
}
