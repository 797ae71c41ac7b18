//! Lets the communicators of a process share their heartbeats.
//!
//! Of all connections to neighbours in one other process, one is the *watcher*, which stays awake.
//! The others may sleep while their communicators are idle. They wake when the watcher doubts that
//! the process is well, and each then dials and comes to its own conclusion. So to the mesh, a sleep
//! is no more than a reset whose redial has been put off.

use std::collections::BTreeMap;

use anyccl_socket::ProcessTag;

use super::Connections;
use super::peer::{Connection, Context};
use crate::{ExitReason, Instant, PeerId};

/// What the meshes of one driver know of the processes of their neighbours.
#[derive(Default)]
pub struct PeerProcesses {
    all: BTreeMap<ProcessTag, PeerProcess>,
    /// How often sleeping connections have been given a reason to wake.
    alarms: u64,
}

#[derive(Default)]
struct PeerProcess {
    /// The driver's number for a mesh, and the peer there.
    watcher: Option<(u32, PeerId)>,
    is_in_doubt: bool,
    /// When it last closed a socket in order, or left a communicator, unless it has been heard since.
    closed: Option<Instant>,
    wants_sentinel: bool,
}

impl PeerProcesses {
    /// When this changes, a mesh that rests must [share](crate::mesh::Mesh::share) again.
    pub fn alarms(&self) -> u64 {
        self.alarms
    }

    /// Whether no mesh has shared anything yet.
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Has others take over from a mesh that has ended.
    pub fn forget(&mut self, mesh: u32) {
        for process in self.all.values_mut() {
            let watcher = process.watcher.take_if(|watcher| watcher.0 == mesh);
            self.alarms += u64::from(watcher.is_some());
        }
    }
}

impl Connections {
    /// Has the connection to a neighbour watch its process, or rely on the one that does. `exit` is
    /// why the neighbour has gone.
    pub(crate) fn share(
        &mut self,
        processes: &mut PeerProcesses,
        (mesh, peer): (u32, PeerId),
        exit: Option<ExitReason>,
        is_idle: bool,
    ) {
        self.with(peer, |connection, context| {
            let process = processes.all.entry(connection.process()).or_default();
            let is_usable = !connection.is_retired && context.close_by.is_none();
            if is_usable && process.watcher.is_none() {
                process.watcher = Some((mesh, peer));
            }
            let is_watcher = process.watcher == Some((mesh, peer));
            let may_sleep = is_idle && !is_watcher && !process.is_in_doubt;
            connection.allow_sleep(may_sleep, context.now);
            // Only the watcher can have seen what makes a refusal believable.
            if connection.is_waking && process.closed.is_some() {
                connection.liveness.closed = Some(context.now);
            }
            process.wants_sentinel |= may_sleep && connection.wants_sentinel();
            if is_watcher {
                let doubted = process.is_in_doubt;
                match is_usable {
                    true => process.watch(connection, context),
                    false => process.release(connection, context, exit),
                }
                processes.alarms += u64::from(!is_usable || process.is_in_doubt && !doubted);
            }
        });
    }

    /// Whether a message may be waiting for a socket only because its connection has slept.
    pub(crate) fn are_waking(&self) -> bool {
        (self.peers.values()).any(|peer| peer.is_waking && !peer.is_retired)
    }

    /// Whether it has nothing to do until an input or a message comes.
    pub(crate) fn are_all_asleep(&self) -> bool {
        let is_quiet =
            |peer: &Connection| peer.is_asleep() || peer.is_retired && peer.sockets.is_empty();
        self.accept_queue.is_empty() && self.peers.values().all(is_quiet)
    }
}

impl PeerProcess {
    fn watch(&mut self, watcher: &mut Connection, context: &mut Context) {
        if self.wants_sentinel {
            watcher.keep_sentinel(context);
        }
        let Context { now, timeouts, .. } = *context;
        let heard = watcher.liveness.heard;
        if now - heard > timeouts.stale_after() {
            self.is_in_doubt = true;
        }
        if watcher.is_waking || !watcher.has_connected {
            return;
        }
        // The last frames of a process may come a moment after the end of one of its sockets.
        self.closed = self.closed.max(watcher.liveness.closed);
        self.closed.take_if(|at| *at + timeouts.heartbeat() < heard);
        if self.closed.is_none() && now - heard <= timeouts.stale_after() {
            self.is_in_doubt = false;
        }
    }

    fn release(&mut self, watcher: &Connection, context: &Context, exit: Option<ExitReason>) {
        self.watcher = None;
        // The end of a communicator is often followed by that of the process, before the next
        // watcher has connected.
        let has_left = exit.is_some_and(|exit| exit != ExitReason::Unknown && !exit.is_eviction());
        if has_left || watcher.liveness.has_closed(context.timeouts) {
            self.closed = Some(context.now);
        }
        let is_orderly = match exit {
            Some(exit) => matches!(exit, ExitReason::Finished | ExitReason::Aborted),
            None => context.close_by.is_some(),
        };
        self.is_in_doubt |= !is_orderly;
    }
}
