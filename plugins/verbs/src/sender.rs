//! The sending end: cuts messages into stripes, and sends again those that a dead path lost.

use std::collections::VecDeque;

use anyccl_plugin_api::Result;
use anyccl_plugin_api::abi::Completion;

use crate::adapter::Remote;
use crate::path::{Path, Payload, active_paths};
use crate::region::Keys;
use crate::wire::{DEPTH, Header, Offer, too_long, violation};

/// A smaller message gains less from another NIC than that NIC's extra requests cost.
const LEAST_STRIPED_BYTES: u64 = 64 << 10;
/// Stripes start at multiples of the largest MTU, so that only the last has a short packet.
const STRIPE_ALIGNMENT: u64 = 4096;

#[derive(Default)]
pub(crate) struct Sender {
    /// Posted and not yet reported. The first has the number `first`.
    messages: VecDeque<Message>,
    first: u64,
    /// The number of the next message to get an offer.
    started: u64,
    /// By number, modulo their count.
    offers: [Option<Offer>; DEPTH],
    /// One for each path.
    flights: Vec<Flight>,
    /// Stripes that need a new path.
    lost: Vec<Stripe>,
    /// The bytes of those that have been given one.
    pub resent_bytes: u64,
}

struct Message {
    address: u64,
    bytes: u64,
    tag: u64,
    keys: Keys,
    offer: Offer,
    undelivered_stripes: u32,
}

#[derive(Clone, Copy)]
struct Stripe {
    number: u64,
    offset: u64,
    bytes: u64,
}

/// What has been given to one path.
#[derive(Clone, Default)]
struct Flight {
    delivered: u64,
    /// Those that come after the delivered ones.
    stripes: VecDeque<Stripe>,
    is_settled: bool,
}

impl Sender {
    pub fn new(paths: usize) -> Self {
        Self {
            messages: VecDeque::with_capacity(DEPTH),
            flights: vec![Flight::default(); paths],
            ..Self::default()
        }
    }

    /// # Safety
    ///
    /// The message must stay valid until it completes or all paths have ended.
    pub unsafe fn post(&mut self, address: u64, bytes: u64, keys: Keys, tag: u64) -> bool {
        let has_room = self.messages.len() < DEPTH;
        self.messages.extend(has_room.then_some(Message {
            address,
            bytes,
            tag,
            keys,
            offer: Offer::default(),
            undelivered_stripes: 0,
        }));
        has_room
    }

    pub fn take_offer(&mut self, offer: Offer) -> Result<()> {
        match offer.number.checked_sub(self.started) {
            // It was repeated after a failure.
            None => {}
            Some(ahead) if ahead < DEPTH as u64 => {
                self.offers[offer.number as usize % DEPTH] = Some(offer);
            }
            Some(_) => return Err(violation("more offers than a connection holds")),
        }
        Ok(())
    }

    /// Takes the receiver's last word on a path that has ended: its first `stripes` arrived,
    /// whether or not they were acknowledged, and no other ever will.
    pub fn settle(&mut self, path: usize, stripes: u64) -> Result<()> {
        let flight = &self.flights[path];
        if flight.is_settled {
            return Ok(());
        }
        if stripes > flight.delivered + flight.stripes.len() as u64 {
            return Err(violation("a report of stripes that were never sent"));
        }
        if stripes < flight.delivered {
            return Err(violation("the loss of data that its NIC had acknowledged"));
        }
        self.deliver(path, stripes);
        self.flights[path].is_settled = true;
        self.lost.extend(self.flights[path].stripes.drain(..));
        Ok(())
    }

    /// Starts to count afresh on a path that has replaced another, of which nothing is in doubt.
    pub fn restart(&mut self, path: usize) {
        self.flights[path] = Flight::default();
    }

    /// How many messages have completed.
    pub fn completed(&self) -> u64 {
        self.first
    }

    /// Whether the fate of some of this path's stripes is unknown.
    pub fn is_in_doubt(&self, path: usize) -> bool {
        !self.flights[path].stripes.is_empty()
    }

    /// Notes what has been acknowledged, and gives the paths whatever can go now.
    pub fn advance(&mut self, paths: &mut [Path]) {
        for (index, path) in paths.iter().enumerate() {
            self.deliver(index, path.acknowledged);
        }
        while let Some(&stripe) = self.lost.first() {
            let load = |&path: &usize| self.flights[path].stripes.len();
            let Some(path) = active_paths(paths).min_by_key(load) else {
                return;
            };
            self.lost.remove(0);
            self.resent_bytes += stripe.bytes;
            self.dispatch(stripe, path, paths);
        }
        while let Some(message) = self.messages.get_mut((self.started - self.first) as usize)
            && paths.iter().any(Path::is_usable)
            && let Some(offer) = self.offers[self.started as usize % DEPTH].take()
        {
            message.offer = offer;
            // Of a message that does not fit, only the header goes, to tell the receiver.
            let bytes = message.bytes * u64::from(message.bytes <= offer.capacity);
            self.split(bytes, paths);
            self.started += 1;
        }
    }

    /// Returns the oldest message if it is done. An error stays.
    pub fn complete(&mut self) -> Result<Option<Completion>> {
        let is_done = |m: &&Message| self.first < self.started && m.undelivered_stripes == 0;
        let Some(message) = self.messages.front().filter(is_done) else {
            return Ok(None);
        };
        let (tag, bytes) = (message.tag, message.bytes);
        if bytes > message.offer.capacity {
            return Err(too_long(bytes, message.offer.capacity));
        }
        self.messages.pop_front();
        self.first += 1;
        Ok(Some(Completion { tag, bytes }))
    }

    /// Cuts the next message by the weights of the paths.
    fn split(&mut self, bytes: u64, paths: &mut [Path]) {
        let weight = |paths: &[Path], path: usize| u128::from(paths[path].pairing.weight);
        let total: u128 = active_paths(paths).map(|path| weight(paths, path)).sum();
        let (mut offset, mut passed) = (0, 0);
        for place in 0.. {
            let Some(path) = active_paths(paths).nth(place) else {
                break;
            };
            passed += weight(paths, path);
            let end = match bytes {
                ..LEAST_STRIPED_BYTES => bytes,
                _ => (u128::from(bytes) * passed / total) as u64,
            };
            let end = end.next_multiple_of(STRIPE_ALIGNMENT).min(bytes);
            if end > offset || bytes == 0 {
                let number = self.started;
                let bytes = end - offset;
                self.messages[(number - self.first) as usize].undelivered_stripes += 1;
                let stripe = Stripe {
                    number,
                    offset,
                    bytes,
                };
                self.dispatch(stripe, path, paths);
            }
            offset = end;
            if offset == bytes {
                break;
            }
        }
    }

    fn dispatch(&mut self, stripe: Stripe, path: usize, paths: &mut [Path]) {
        let message = &self.messages[(stripe.number - self.first) as usize];
        let [own, peer] = paths[path].pairing.ports;
        let header = Header {
            number: stripe.number,
            tag: message.tag,
            message_bytes: message.bytes,
            stripe_bytes: stripe.bytes,
        };
        let payload = Payload {
            address: message.address,
            key: message.keys.local_keys[own],
            is_on_device: message.keys.is_on_device,
            target: Remote {
                address: message.offer.address,
                key: message.offer.keys[peer],
            },
        };
        // SAFETY: the message completes only once this stripe is acknowledged or its path has
        // ended.
        unsafe { paths[path].send_stripe(header, payload.after(stripe.offset)) };
        self.flights[path].stripes.push_back(stripe);
    }

    /// Counts a path's first `stripes` as delivered.
    pub fn deliver(&mut self, path: usize, stripes: u64) {
        let flight = &mut self.flights[path];
        while flight.delivered < stripes
            && let Some(stripe) = flight.stripes.pop_front()
        {
            flight.delivered += 1;
            self.messages[(stripe.number - self.first) as usize].undelivered_stripes -= 1;
        }
    }
}
