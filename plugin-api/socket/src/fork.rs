//! Keeps sockets out of forked children. A child that held one, as a data loader's worker would,
//! could write into it, and would keep it open after its parent had died.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use socket2::{Domain, SockAddr, Socket, Type};

/// A stream socket that never blocks, and that neither `fork` nor `exec` hands on. In a forked
/// child its descriptor leads to `/dev/null`.
#[derive(Debug)]
pub struct Private(ManuallyDrop<Socket>);

impl Private {
    /// Opens a socket.
    pub fn open(domain: Domain) -> io::Result<Self> {
        let mut open = descriptors();
        let socket = Socket::new(domain, Type::STREAM.nonblocking(), None)?;
        open.insert(socket.as_raw_fd());
        Ok(Self(ManuallyDrop::new(socket)))
    }

    /// Takes a connection that waits at this listening socket.
    pub fn accept(&self) -> io::Result<(Self, SockAddr)> {
        let mut open = descriptors();
        let (socket, peer) = self.0.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK)?;
        open.insert(socket.as_raw_fd());
        Ok((Self(ManuallyDrop::new(socket)), peer))
    }
}

impl Deref for Private {
    type Target = Socket;

    fn deref(&self) -> &Socket {
        &self.0
    }
}

impl AsFd for Private {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Private {
    fn drop(&mut self) {
        let mut open = descriptors();
        open.remove(&self.0.as_raw_fd());
        // SAFETY: it is not used again. It closes under the lock, so that no child gets it.
        unsafe { ManuallyDrop::drop(&mut self.0) }
    }
}

type Descriptors = MutexGuard<'static, BTreeSet<RawFd>>;

static OPEN: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

thread_local! {
    /// The lock, while this thread forks.
    static HELD: RefCell<Option<Descriptors>> = const { RefCell::new(None) };
}

fn descriptors() -> Descriptors {
    static HANDLERS: Once = Once::new();
    // SAFETY: the handlers live as long as this library, whose unloading removes them.
    HANDLERS.call_once(|| unsafe {
        libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child));
    });
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before() {
    // A thread that forks while it ends has nowhere to keep the lock, and its child gets all.
    let _ = HELD
        .try_with(|held| held.replace(Some(OPEN.lock().unwrap_or_else(PoisonError::into_inner))));
}

extern "C" fn in_parent() {
    let _ = HELD.try_with(RefCell::take);
}

/// The numbers stay taken, since the child may still drop their owners.
extern "C" fn in_child() {
    let Ok(Some(open)) = HELD.try_with(RefCell::take) else {
        return;
    };
    // SAFETY: these calls are allowed after a fork, and touch only this module's descriptors.
    unsafe {
        let null = libc::open(c"/dev/null".as_ptr(), libc::O_RDWR | libc::O_CLOEXEC);
        for &descriptor in open.iter() {
            libc::dup3(null, descriptor, libc::O_CLOEXEC);
        }
        libc::close(null);
    }
}
