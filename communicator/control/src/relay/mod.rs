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
mod requests;
mod router;

use std::collections::HashSet;
use std::sync::Arc;

use anyccl_settings::Settings;
use anyccl_socket::{Endpoint, Key, Listener, ProcessTag};
pub(crate) use listening::{keep_as_hub, take_hub};
use parking_lot::Mutex;
pub(crate) use requests::serve;
use router::ROUTER;
pub(crate) use router::{Membership, entrance, is_hidden, tag};
pub use router::{finish_relaying, is_relaying};

use crate::{Contact, Result};

/// A dial tries the first rank of so many other hosts.
const MOST_RELAYS: usize = 4;
/// A hidden process parks at so many ranks, which then reach it with no third host between.
const MOST_PARKED_AT: usize = 16;

/// Where net plugins send the dials that have no path, as the text of their option `relay`.
pub fn entrance_option(settings: &Settings) -> Result<String> {
    Ok(listening::open_entrance(settings)?.to_string())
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
        router.sweep();
        router.gone.clear();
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
        let is_here = |tag: &ProcessTag| contacts.iter().any(|c| c.endpoint.process() == *tag);
        ROUTER.lock().gone.retain(|tag| !is_here(tag));
        let open = contacts
            .iter()
            .filter(|c| !c.is_hidden && c.stack != own.stack);
        let endpoint = |contact: &Contact| contact.endpoint.clone();
        *self.parks_at.lock() = open.clone().take(MOST_PARKED_AT).map(endpoint).collect();
        let mut stacks = HashSet::new();
        let firsts = open.filter(|contact| stacks.insert(contact.stack));
        let mut ranks = self.ranks.lock();
        for first in firsts.take(MOST_RELAYS).map(endpoint) {
            if !ranks.contains(&first) {
                ranks.push(first);
            }
        }
    }
}
