use std::io;
use std::os::fd::RawFd;

use libc::{SO_PEERCRED, SOL_SOCKET, getsockopt, socklen_t, ucred};

/// Who is at the other end of a Unix socket. rustix's credentials cannot hold the process id of
/// zero that a peer in another container has.
pub fn peer_credentials(socket: RawFd) -> io::Result<ucred> {
    // SAFETY: it holds only numbers.
    let mut peer: ucred = unsafe { std::mem::zeroed() };
    let value = (&raw mut peer).cast();
    let mut length = size_of::<ucred>() as socklen_t;
    // SAFETY: `value` points to `length` writable bytes. A descriptor that is closed or is no
    // socket only makes the call fail.
    match unsafe { getsockopt(socket, SOL_SOCKET, SO_PEERCRED, value, &mut length) } {
        0 => Ok(peer),
        _ => Err(io::Error::last_os_error()),
    }
}
