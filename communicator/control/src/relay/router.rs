//! What a process knows of its relays, and of those that it relays for.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyccl_process::PerProcess;
use anyccl_socket::{Endpoint, Entrance, Key, Listener, ProcessTag, Stream, random};
use parking_lot::Mutex;

use crate::{Instant, Result};

/// A listener that outlives its rendezvous or its communicator, because other processes need it.
pub(super) struct Hub {
    /// Those of the communicators that it relays for.
    pub keys: Vec<Key>,
    pub port: Option<u16>,
    /// `None` while a new rendezvous has it.
    pub listener: Arc<Mutex<Option<Listener>>>,
}

/// A communicator's part in relaying. While it lives, the process relays for the holders of its
/// key, and may use its relays.
pub(crate) struct Membership {
    pub(super) key: Key,
    /// The rendezvous, if that stays open.
    pub(super) hub: Option<Endpoint>,
    /// The control listeners of other ranks.
    pub(super) ranks: Mutex<Vec<Endpoint>>,
    /// Where a hidden process parks, besides at the hub.
    pub(super) parks_at: Mutex<Vec<Endpoint>>,
    pub(super) is_hidden: bool,
    /// Those of earlier communicators that have hubs, on which this one may depend.
    pub(super) _earlier: Vec<Arc<Membership>>,
}

#[derive(Default)]
pub(super) struct Router {
    pub(super) tag: Option<ProcessTag>,
    pub(super) entrance: Option<Entrance>,
    pub(super) memberships: Vec<Weak<Membership>>,
    pub(super) hubs: Vec<Hub>,
    /// The connections that hidden processes have left here, each with the key that it came with.
    pub(super) parked: HashMap<ProcessTag, Vec<(Stream, Key)>>,
    /// The processes that have closed all of those in order, as they do when they or their
    /// communicators end. So a new communicator clears it.
    pub(super) gone: HashSet<ProcessTag>,
    /// Those of the requests to park, so that a recorded one is refused.
    pub(super) nonces: HashSet<[u8; 8]>,
    /// Each circuit holds a clone of the first, and one between two other processes of both.
    pub(super) circuits: Arc<()>,
    pub(super) transits: Arc<()>,
    pub(super) is_exiting: bool,
}

pub(super) static ROUTER: PerProcess<Router> = PerProcess::new();

/// How long an exiting process leaves its own connections open, for what it has just announced.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// Whether other processes need this one to pass their bytes on.
pub fn is_relaying() -> bool {
    let mut router = ROUTER.lock();
    router.sweep();
    Arc::strong_count(&router.transits) > 1 || !router.hubs.is_empty() && !router.parked.is_empty()
}

/// Ends this process's own relayed connections, and waits until no other needs it as a relay.
pub fn finish_relaying() {
    let start = Instant::now();
    while is_relaying() {
        // Two relays may each wait for the other's connections to end.
        ROUTER.lock().is_exiting = start.elapsed() > LAST_WORDS;
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub(crate) fn tag() -> Result<ProcessTag> {
    let known = &mut ROUTER.lock().tag;
    Ok(*known.insert(known.map_or_else(random, Ok)?))
}

/// The entrance, if a communicator may have a relay to offer.
pub(crate) fn entrance() -> Option<Entrance> {
    let router = ROUTER.lock();
    router.memberships().next().and(router.entrance.clone())
}

/// Whether this process has to park its connections.
pub(crate) fn is_hidden() -> bool {
    ROUTER.lock().is_hidden()
}

impl Router {
    pub fn is_hidden(&self) -> bool {
        self.memberships().any(|each| each.is_hidden)
    }

    pub fn memberships(&self) -> impl Iterator<Item = Arc<Membership>> {
        self.memberships.iter().filter_map(Weak::upgrade)
    }

    /// Drops the parked connections that have ended.
    pub fn sweep(&mut self) {
        self.parked.retain(|&tag, sockets| {
            let mut was_closed = false;
            sockets.retain(|(socket, _)| {
                let seen = socket.peek(&mut [std::mem::MaybeUninit::uninit()]);
                was_closed |= matches!(seen, Ok(0));
                seen.is_err_and(|error| anyccl_socket::would_block(&error))
            });
            if was_closed && sockets.is_empty() {
                self.gone.insert(tag);
                return false;
            }
            // A process whose connections are all in use is about to park more.
            !sockets.is_empty() || Arc::strong_count(&self.circuits) > 1
        });
    }
}
