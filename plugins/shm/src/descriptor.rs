//! Passes one descriptor over a Unix socket, on one byte of data.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use anyccl_plugin_api::{Error, Result};
use anyccl_process::CloseOnFork;
use anyccl_socket::explain;
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use socket2::Socket;

const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(1));

/// The socket has carried only a hello, so it has room. The message outlives the sender.
///
/// Linux bounds how many descriptors one user has on their way. Returns false if there is no room,
/// which comes back as the peers take theirs.
pub(crate) fn send(socket: &Socket, file: &OwnedFd) -> Result<bool> {
    let files = [file.as_fd()];
    let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    let data = [IoSlice::new(&[0])];
    match sendmsg(socket, &data, &mut control, SendFlags::NOSIGNAL) {
        Ok(_) => Ok(true),
        Err(Errno::TOOMANYREFS) => Ok(false),
        Err(error) => Err(explain("cannot pass shared memory to the peer", error)),
    }
}

/// With `RecvFlags::PEEK` the descriptor also stays on its way, so that a failure loses nothing.
pub(crate) fn receive(socket: &Socket, flags: RecvFlags) -> Result<Option<CloseOnFork<OwnedFd>>> {
    match CloseOnFork::make(|| take(socket, flags).map_err(Some)?.ok_or(None)) {
        Ok(file) => Ok(Some(file)),
        Err(error) => error.map_or(Ok(None), Err),
    }
}

fn take(socket: &Socket, flags: RecvFlags) -> Result<Option<OwnedFd>> {
    let failed = |error| explain("cannot take shared memory from the peer", error);
    let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut byte = [0];
    let data = &mut [IoSliceMut::new(&mut byte)];
    let message = match recvmsg(socket, data, &mut control, flags | RecvFlags::CMSG_CLOEXEC) {
        Ok(message) => message,
        Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
        Err(error) => return Err(failed(error)),
    };
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    match file {
        Some(file) => Ok(Some(file)),
        // The kernel drops a descriptor that the process has no room for.
        None if message.flags.contains(ReturnFlags::CTRUNC) => Err(failed(Errno::MFILE)),
        None if message.bytes == 0 => Err(Error::peer_lost(
            "the peer closed the connection before it shared its memory",
        )),
        None => Err(Error::invalid(
            "the peer sent data instead of shared memory",
        )),
    }
}
