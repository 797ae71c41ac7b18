//! Keeps descriptors and shared memory out of forked children. A child that held them, as a data
//! loader's worker would, could write into them, and would keep them after its parent had died.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::mem::{self, ManuallyDrop};
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::ptr::{NonNull, null_mut};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

/// A descriptor that a forked child does not inherit: there it leads to `/dev/null`.
#[derive(Debug)]
pub struct CloseOnFork<T: AsRawFd>(ManuallyDrop<T>);

impl<T: AsRawFd> CloseOnFork<T> {
    /// Holds forks back while `make` opens the descriptor. It must neither block nor use this module.
    pub fn make<E>(make: impl FnOnce() -> Result<T, E>) -> Result<Self, E> {
        let mut open = withheld();
        let file = make()?;
        open.descriptors.insert(file.as_raw_fd());
        Ok(Self(ManuallyDrop::new(file)))
    }
}

impl<T: AsRawFd> Deref for CloseOnFork<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsRawFd + AsFd> AsFd for CloseOnFork<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl<T: AsRawFd> Drop for CloseOnFork<T> {
    fn drop(&mut self) {
        let mut open = withheld();
        open.descriptors.remove(&self.0.as_raw_fd());
        // SAFETY: it is not used again. It closes under the lock, so that no child gets it.
        unsafe { ManuallyDrop::drop(&mut self.0) }
    }
}

/// A shared mapping of a file, which needs no descriptor to stay alive. A forked child finds zeroed
/// memory of its own there, so that it can still drop whatever leads to it.
#[derive(Debug)]
pub struct SharedMap(NonNull<[u8]>);

// SAFETY: it owns its mapping, which any thread may unmap.
unsafe impl Send for SharedMap {}

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

impl SharedMap {
    /// Maps the first `bytes` of the file, for reading and writing.
    pub fn new(file: impl AsFd, bytes: usize) -> io::Result<Self> {
        let mut open = withheld();
        // SAFETY: the kernel picks the address, so no memory in use is replaced.
        let start = unsafe { mmap(null_mut(), bytes, ACCESS, MapFlags::SHARED, file, 0) }?;
        let start = NonNull::new(start.cast::<u8>()).ok_or(rustix::io::Errno::NOMEM)?;
        open.maps.insert(start.expose_provenance().get(), bytes);
        Ok(Self(NonNull::slice_from_raw_parts(start, bytes)))
    }

    /// It is valid until this is dropped.
    pub fn memory(&self) -> NonNull<[u8]> {
        self.0
    }
}

impl Drop for SharedMap {
    fn drop(&mut self) {
        let mut open = withheld();
        open.maps.remove(&self.0.addr().get());
        // SAFETY: this is the whole mapping, and its users have ended.
        let _ = unsafe { munmap(self.0.as_ptr().cast(), self.0.len()) };
    }
}

struct Withheld {
    descriptors: BTreeSet<RawFd>,
    /// Addresses and lengths.
    maps: BTreeMap<usize, usize>,
}

static OPEN: Mutex<Withheld> = Mutex::new(Withheld {
    descriptors: BTreeSet::new(),
    maps: BTreeMap::new(),
});

thread_local! {
    /// The lock, while this thread forks.
    static HELD: RefCell<Option<MutexGuard<'static, Withheld>>> = const { RefCell::new(None) };
}

fn withheld() -> MutexGuard<'static, Withheld> {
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

/// The numbers and addresses stay taken, since the child may still drop their owners.
extern "C" fn in_child() {
    let Ok(Some(mut open)) = HELD.try_with(RefCell::take) else {
        return;
    };
    // The child may close and reuse them, so its own forks must leave them alone. Nothing is freed,
    // since the allocator may not be ready.
    let descriptors = ManuallyDrop::new(mem::take(&mut open.descriptors));
    let maps = ManuallyDrop::new(mem::take(&mut open.maps));
    // SAFETY: these calls are allowed after a fork, and touch only this module's descriptors.
    unsafe {
        let open_null = || libc::open(c"/dev/null".as_ptr(), libc::O_RDWR | libc::O_CLOEXEC);
        let mut null = open_null();
        if null < 0
            && io::Error::last_os_error().raw_os_error() == Some(libc::EMFILE)
            && let Some(&first) = descriptors.first()
        {
            libc::close(first);
            null = open_null();
        }
        for &descriptor in descriptors.iter() {
            libc::dup3(null, descriptor, libc::O_CLOEXEC);
        }
        if !descriptors.contains(&null) {
            libc::close(null);
        }
    }
    let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
    for (&start, &bytes) in maps.iter() {
        // SAFETY: this replaces only a mapping of this module's, with memory that is as valid.
        let _ = unsafe { mmap_anonymous(start as _, bytes, ACCESS, flags) };
    }
}
