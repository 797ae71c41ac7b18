//! Anonymous memory files, and their mappings.

use std::os::fd::OwnedFd;
use std::ptr::NonNull;

use anyccl_plugin_api::{Error, Result};
use anyccl_process::{CloseOnFork, SharedMap};
use anyccl_socket::explain;
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

/// A file that shrank would kill the other end with SIGBUS. Writing stays allowed, which pinning
/// the pages for a GPU needs.
const SEALS: SealFlags = SealFlags::SHRINK
    .union(SealFlags::GROW)
    .union(SealFlags::SEAL);

/// Makes a zeroed file of fixed size. A page takes memory only once it is touched or pinned.
pub(crate) fn create(bytes: usize) -> Result<CloseOnFork<OwnedFd>> {
    let action = format!("cannot make {bytes} bytes of shared memory");
    let failed = |error| explain(&action, error);
    // Past this limit the kernel would end the process with SIGXFSZ.
    if bytes as u64 > getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX) {
        return Err(failed(Errno::FBIG));
    }
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = CloseOnFork::make(|| fs::memfd_create("anyccl-link", flags)).map_err(failed)?;
    fs::ftruncate(&file, bytes as u64).map_err(failed)?;
    fs::fcntl_add_seals(&file, SEALS).map_err(failed)?;
    Ok(file)
}

/// A shared mapping of a whole file. It needs no descriptor to stay alive.
#[derive(Debug)]
pub(crate) struct Segment(SharedMap);

impl Segment {
    /// Maps a file, if it is of the kind that `create` makes.
    pub(crate) fn map(file: &OwnedFd) -> Result<Self> {
        if !fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SEALS)) {
            return Err(Error::invalid(
                "the peer's shared memory is not sealed against resizing",
            ));
        }
        let status =
            fs::fstat(file).map_err(|error| explain("cannot size shared memory", error))?;
        let bytes = status.st_size as usize;
        let action = format!("cannot map {bytes} bytes of shared memory");
        let map = SharedMap::new(file, bytes).map_err(|error| explain(action, error))?;
        Ok(Self(map))
    }

    pub(crate) fn start(&self) -> NonNull<u8> {
        self.0.memory().cast()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.0.memory().len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_could_shrink_is_refused() {
        let unsealed = fs::memfd_create("unsealed", MemfdFlags::ALLOW_SEALING).unwrap();
        fs::ftruncate(&unsealed, 4096).unwrap();
        let (pipe, _) = std::io::pipe().unwrap();
        for file in [unsealed, pipe.into()] {
            let error = Segment::map(&file).unwrap_err();
            assert!(error.message.contains("not sealed"), "{error}");
        }
    }

    #[test]
    fn our_own_file_cannot_shrink() {
        assert_eq!(fs::ftruncate(create(4096).unwrap(), 0), Err(Errno::PERM));
    }
}
