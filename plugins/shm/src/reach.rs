//! Which processes this one may share memory with.

use std::fs;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use anyccl_plugin_api::{Error, Result};
use anyccl_socket::explain;
use libc::ucred;
use rustix::process::geteuid;
use socket2::Socket;

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
const NETWORK_NAMESPACE: &str = "/proc/self/ns/net";

/// An abstract socket is reachable within one network namespace of one running kernel. The user is
/// part of the domain so that ranks of different users take another transport instead of failing.
pub(crate) fn domain() -> Result<String> {
    let missing =
        |path, error| Error::unavailable(format!("cannot read {path}: {error}; is /proc mounted?"));
    let boot = fs::read_to_string(BOOT_ID).map_err(|error| missing(BOOT_ID, error))?;
    let namespace = fs::metadata(NETWORK_NAMESPACE);
    let namespace = namespace.map_err(|error| missing(NETWORK_NAMESPACE, error))?;
    let boot = boot.trim();
    let namespace = namespace.ino();
    let user = geteuid().as_raw();
    Ok(format!("boot {boot} net {namespace} user {user}"))
}

/// Abstract sockets have no permissions, so each end checks the other.
pub(crate) fn require_same_user(socket: &Socket) -> Result<()> {
    let peer = anyccl_process::peer_credentials(socket.as_raw_fd());
    let ucred { uid: theirs, .. } = peer.map_err(|e| explain("cannot identify the peer", e))?;
    let ours = geteuid().as_raw();
    if theirs != ours {
        return Err(Error::failed(format!(
            "the peer runs as user {theirs} and this rank as user {ours}, so they cannot share \
             memory; run them as one user, or leave shm out of ANYCCL_TRANSPORTS"
        )));
    }
    Ok(())
}
