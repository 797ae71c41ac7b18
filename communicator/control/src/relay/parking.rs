//! A hidden process keeps a few idle connections at each relay. The relay uses one where it would
//! have dialled, and the process then parks another.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyccl_socket::{
    Endpoint, Key, ProcessTag, RelayRequest, Stream, connect_stream, open_stream, receive, send,
};
use socket2::Domain;

use super::circuit::{awaited, keep_alive, sleep};
use super::requests::admit;
use super::router::{Membership, ROUTER, tag};
use crate::{Instant, Result};

/// A call's links are made together, and each use of a connection costs a round trip to replace.
const AT_THE_HUB: usize = 8;
const AT_A_RANK: usize = 2;
const LONGEST_CONNECT: Duration = Duration::from_secs(1);
/// The pause once every address of a relay has failed.
const RETRY_AFTER: Duration = Duration::from_millis(500);
const TICK: Duration = Duration::from_millis(100);

/// One connection to a relay, or the wait before the next.
struct Slot {
    relay: Endpoint,
    /// Counts failures, and so goes round the relay's addresses.
    tries: usize,
    since: Instant,
    socket: Option<Stream>,
    /// What the relay has sent so far. `None` until the connection is parked.
    received: Option<Vec<u8>>,
}

/// The thread ends with the membership.
pub(super) fn start(membership: &Arc<Membership>) -> Result<()> {
    let (tag, membership) = (tag()?, Arc::downgrade(membership));
    anyccl_host::spawn("anyccl-parking", move || run(&membership, tag)).map(drop)
}

fn run(membership: &Weak<Membership>, tag: ProcessTag) {
    let mut slots = Vec::<Slot>::new();
    while let Some(membership) = membership.upgrade().filter(|_| !ROUTER.lock().is_exiting) {
        let hub = membership.hub.clone().map(|hub| (hub, AT_THE_HUB));
        let ranks = membership.parks_at.lock().clone();
        for (relay, count) in hub
            .into_iter()
            .chain(ranks.into_iter().map(|r| (r, AT_A_RANK)))
        {
            let missing = count - slots.iter().filter(|slot| slot.relay == relay).count();
            slots.extend((0..missing).map(|_| Slot {
                relay: relay.clone(),
                tries: 0,
                since: Instant::now(),
                socket: None,
                received: None,
            }));
        }
        for slot in &mut slots {
            if slot.advance(&membership.key, tag).is_err() {
                (slot.socket, slot.received, slot.tries) = (None, None, slot.tries + 1);
                let has_tried_all = slot.tries % slot.relay.addresses.len() == 0;
                slot.since = Instant::now() + RETRY_AFTER * u32::from(has_tried_all);
            }
        }
        drop(membership);
        let waits = (slots.iter())
            .filter_map(|slot| awaited(slot.socket.as_ref(), slot.received.is_some()));
        sleep(waits, TICK);
    }
}

impl Slot {
    fn advance(&mut self, key: &Key, tag: ProcessTag) -> io::Result<()> {
        if let (Some(socket), Some(received)) = (&self.socket, &mut self.received)
            && receive(socket, received, RelayRequest::BYTES)?
            && let Some((socket, request)) = self.socket.take().zip(self.received.take())
        {
            admit(&mut ROUTER.lock(), socket, &request);
            self.since = Instant::now();
        }
        if self.received.is_some() || Instant::now() < self.since {
            return Ok(());
        }
        let addresses = &self.relay.addresses;
        let address = SocketAddr::new(addresses[self.tries % addresses.len()], self.relay.port);
        let socket = match &self.socket {
            Some(socket) => socket,
            None => self
                .socket
                .insert(open_stream(Domain::for_address(address))?),
        };
        if connect_stream(socket, address)? {
            keep_alive(socket);
            let nonce = anyccl_socket::random().map_err(|error| io::Error::other(error.message))?;
            send(socket, &RelayRequest::Park(tag, nonce).sign(key))?;
            self.received = Some(Vec::new());
        } else if self.since.elapsed() > LONGEST_CONNECT {
            return Err(io::ErrorKind::TimedOut.into());
        }
        Ok(())
    }
}
