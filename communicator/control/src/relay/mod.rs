//! Joins the ends of TCP connections that have no path of their own, for the control plane and for
//! net plugins alike.
//!
//! | Word | Meaning |
//! |---|---|
//! | entrance | The loopback port at which this process's dials ask for a relay |
//! | relay | Any control listener of another rank, or a hub. It dials on, and passes bytes unread |
//! | hidden | A process that cannot be dialled, as behind NAT. It keeps connections *parked* at relays |
//! | hub | A listener that stays open only to relay: that of a rendezvous, which every rank reaches |
//!
//! All of this belongs to the process, so that a communicator of two hidden ranks can use the relays
//! of a larger one.

mod circuit;
mod listening;
mod parking;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyccl_process::PerProcess;
use anyccl_settings::Settings;
use anyccl_socket::{Endpoint, Entrance, Key, Listener, ProcessTag, RelayRequest, Stream, random};
use circuit::Origin;
pub(crate) use listening::{keep_as_hub, take_hub};
use parking_lot::Mutex;

use crate::{Contact, Instant, Result};

/// A communicator's part in relaying. While it lives, the process relays for the holders of its
/// key, and may use its relays.
pub(crate) struct Membership {
    key: Key,
    /// The rendezvous, if that stays open.
    hub: Option<Endpoint>,
    /// The control listeners of other ranks.
    ranks: Mutex<Vec<Endpoint>>,
    /// Where a hidden process parks, besides at the hub.
    parks_at: Mutex<Vec<Endpoint>>,
    is_hidden: bool,
    /// Those of earlier communicators that have hubs, on which this one may depend.
    _earlier: Vec<Arc<Membership>>,
}

#[derive(Default)]
struct Router {
    tag: Option<ProcessTag>,
    entrance: Option<Entrance>,
    memberships: Vec<Weak<Membership>>,
    hubs: Vec<listening::Hub>,
    /// The connections that hidden processes have left here, each with the key that it came with.
    parked: HashMap<ProcessTag, Vec<(Stream, Key)>>,
    /// The processes that have closed all of those in order, as they do when they end.
    gone: HashSet<ProcessTag>,
    /// Each circuit holds a clone of the first, and one between two other processes of both.
    circuits: Arc<()>,
    transits: Arc<()>,
    is_exiting: bool,
}

static ROUTER: PerProcess<Router> = PerProcess::new();

/// How long an exiting process leaves its own connections open, for what it has just announced.
const LAST_WORDS: Duration = Duration::from_secs(2);
/// A dial tries the first rank of so many other hosts.
const MOST_RELAYS: usize = 4;
/// A hidden process parks at so many ranks, which then reach it with no third host between.
const MOST_PARKED_AT: usize = 16;

/// Where net plugins send the dials that have no path, as the text of their option `relay`.
pub fn entrance_option(settings: &Settings) -> Result<String> {
    Ok(listening::open_entrance(settings)?.to_string())
}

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
    ROUTER.lock().memberships().any(|each| each.is_hidden)
}

/// Serves the connections that have asked a listener for a relay.
pub(crate) fn serve(listener: &mut Listener) {
    for (socket, bytes) in listener.take_relayed() {
        ROUTER.lock().admit(socket, &bytes);
    }
}

impl Membership {
    /// `hub` comes with whether this process is hidden from it.
    pub fn new(
        settings: &Settings,
        key: Key,
        hub: Option<(Endpoint, bool)>,
        first: &Contact,
    ) -> Result<Arc<Self>> {
        if let Err(error) = listening::open_entrance(settings) {
            tracing::info!(target: "BOOTSTRAP", "this process can use no relay: {error}");
        }
        let mut router = ROUTER.lock();
        let membership = Arc::new(Self {
            key,
            is_hidden: hub.as_ref().is_some_and(|hub| hub.1),
            hub: hub.map(|hub| hub.0),
            ranks: Mutex::new(vec![first.endpoint.clone()]),
            parks_at: Mutex::default(),
            _earlier: router.memberships().filter(|m| m.hub.is_some()).collect(),
        });
        router.memberships.retain(|each| each.strong_count() > 0);
        router.memberships.push(Arc::downgrade(&membership));
        drop(router);
        if membership.is_hidden {
            parking::start(&membership)?;
        }
        Ok(membership)
    }

    /// Takes the control listener of a communicator that has ended here. It stays open if the other
    /// ranks may have no other way to each other.
    pub fn hand_over(&self, listener: Listener) {
        let router = ROUTER.lock();
        if router.hubs.is_empty() && Arc::strong_count(&router.transits) > 1 {
            drop(router);
            keep_as_hub(listener, Some(self.key.clone()));
        }
    }

    /// Picks relays among all ranks.
    pub fn meet(&self, own: &Contact, contacts: &[Contact]) {
        let open = contacts
            .iter()
            .filter(|c| !c.is_hidden && c.stack != own.stack);
        let endpoint = |contact: &Contact| contact.endpoint.clone();
        *self.parks_at.lock() = open.clone().take(MOST_PARKED_AT).map(endpoint).collect();
        let mut stacks = Vec::new();
        let firsts = open.filter(|contact| {
            stacks.push(contact.stack);
            !stacks[..stacks.len() - 1].contains(&contact.stack)
        });
        let mut ranks = self.ranks.lock();
        for first in firsts.take(MOST_RELAYS).map(endpoint) {
            if !ranks.contains(&first) {
                ranks.push(first);
            }
        }
    }
}

impl Router {
    fn memberships(&self) -> impl Iterator<Item = Arc<Membership>> {
        self.memberships.iter().filter_map(Weak::upgrade)
    }

    /// Whoever has none of the keys is dropped.
    fn admit(&mut self, socket: Stream, bytes: &[u8]) {
        let own = self
            .entrance
            .iter()
            .map(|each| (each.key.clone(), Origin::Inside));
        let others = self.memberships().map(|each| each.key.clone());
        let others = others.chain(self.hubs.iter().flat_map(|hub| hub.keys.clone()));
        let verified = (own.chain(others.map(|key| (key, Origin::Outside))))
            .find_map(|(key, origin)| Some((RelayRequest::verify(bytes, &key)?, key, origin)));
        match verified {
            Some((RelayRequest::Forward(endpoint, request), _, origin)) => {
                circuit::start(self, socket, origin, endpoint, request);
            }
            Some((RelayRequest::Park(tag), key, _)) => {
                circuit::keep_alive(&socket);
                self.sweep();
                self.gone.remove(&tag);
                self.parked.entry(tag).or_default().push((socket, key));
            }
            None => {}
        }
    }

    /// Drops the parked connections that have ended.
    fn sweep(&mut self) {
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
