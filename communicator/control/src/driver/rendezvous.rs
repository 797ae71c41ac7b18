//! Runs a rendezvous on a thread of this process.

use std::net::IpAddr;
use std::time::Duration;

use anyccl_process::PerProcess;
use anyccl_settings::Settings;
use anyccl_socket::{Dial, Interface, Key, Listener, random};

use super::reactor::Reactor;
use super::stack::own_stack;
use crate::connection::{Connections, Machine};
use crate::rendezvous::{Callbacks, FixedAddress, Server};
use crate::{Cancel, Error, Instant, PeerId, Result, Stack, UniqueId, interfaces, relay};

/// The open ones. One at a fixed address may open again before its last thread has ended.
static OPEN: PerProcess<Vec<PeerId>> = PerProcess::new();

/// A host that has not answered by then is taken for hidden, which does no harm if it is not.
const CALL_BACK_FOR: Duration = Duration::from_secs(1);
const WHILE_CALLING_BACK: Duration = Duration::from_micros(200);

/// Dials each host back.
struct Caller {
    own: Stack,
    dials: Vec<(Stack, Dial, Instant)>,
    relay_key: Key,
}

/// The key of a communicator's relays, from that of its rendezvous.
pub(super) fn relay_key(key: &Key, nonce: &[u8]) -> Key {
    key.derive("relays", &[nonce])
}

/// Opens a rendezvous for ranks of this `build`, and returns its id, which holds the `secret`.
pub fn open_rendezvous(
    interfaces: Vec<Interface>,
    settings: &Settings,
    build: &str,
    secret: Key,
) -> Result<UniqueId> {
    let key = crate::id::key(&secret, settings);
    let (reactor, connections) = Reactor::bind(settings, interfaces, &key, None)?;
    let namespace = own_stack()?.namespace;
    let id = UniqueId::open(&connections.context.endpoint, namespace, &secret);
    spawn(reactor, connections, key, settings, build, None).map(|()| id)
}

pub(super) fn is_hosted_here(listener: PeerId) -> bool {
    OPEN.lock().contains(&listener)
}

/// Starts the thread. One at a `fixed` address ends when rank 0's join is cancelled.
pub(super) fn spawn(
    reactor: Reactor,
    connections: Connections,
    key: Key,
    settings: &Settings,
    build: &str,
    fixed: Option<(FixedAddress, Cancel)>,
) -> Result<()> {
    let listener = connections.context.endpoint.id;
    let (fixed, cancel) = fixed.unzip();
    let nonce = random()?;
    let own = Vec::from_iter(interfaces::all()?.into_iter().map(|each| each.address));
    let is_foreign = |address: &IpAddr| !address.is_loopback() && !own.contains(address);
    let mut addresses = connections.context.endpoint.addresses.iter();
    let is_forwarded = addresses.any(is_foreign);
    let mut server = Server::new(connections, build, settings, fixed, nonce);
    server.callbacks.get_or_insert_default().is_forwarded = is_forwarded;
    let caller = Caller {
        own: own_stack()?,
        dials: Vec::new(),
        relay_key: relay_key(&key, &nonce),
    };
    OPEN.lock().push(listener);
    let run = move || {
        run(reactor, server, caller, &cancel.unwrap_or_default());
        let mut open = OPEN.lock();
        if let Some(index) = open.iter().position(|&each| each == listener) {
            open.swap_remove(index);
        }
    };
    anyccl_host::spawn("anyccl-rendezvous", run).map(drop)
}

fn run(mut reactor: Reactor, mut server: Server, mut caller: Caller, cancel: &Cancel) {
    while !server.connections().is_closed() {
        let patience = match caller.dials.is_empty() {
            true => Duration::MAX,
            false => WHILE_CALLING_BACK,
        };
        let outcome = reactor.drive(&mut server, patience);
        if (server.callbacks.as_mut()).is_some_and(|callbacks| caller.advance(&reactor, callbacks))
        {
            server.advance(Instant::now());
        }
        let now = Instant::now();
        if let Err(error) = outcome {
            server.fail(error, now);
        }
        if cancel.check().is_err() {
            server.fail(Error::remote("rank 0 gave up during start-up"), now);
        }
        if let Some(client) = (reactor.listener.as_ref()).and_then(Listener::peer_with_wrong_key) {
            server.note_wrong_key(client, now);
        }
        if let Some(listener) = reactor.listener.take_if(|_| !server.wants_listener()) {
            let stays_open = server.callbacks.as_ref().is_some_and(|c| c.stays_open);
            relay::keep_as_hub(listener, stays_open.then(|| caller.relay_key.clone()));
        }
    }
}

impl Caller {
    /// Returns whether there is a new verdict.
    fn advance(&mut self, reactor: &Reactor, callbacks: &mut Callbacks) -> bool {
        let Callbacks { due, verdicts, .. } = callbacks;
        let open = due.len() + self.dials.len();
        for contact in due.drain(..) {
            let stack = contact.stack;
            if stack == self.own || contact.is_hidden || contact.has_only_loopback() {
                // One that is hidden from another hub parks here too: these ranks may not know that one.
                verdicts.insert(stack, Some(contact.is_hidden && stack != self.own));
            } else {
                let dial = reactor.probe(&contact.endpoint, CALL_BACK_FOR);
                self.dials
                    .push((stack, dial.without_relay(), Instant::now()));
            }
        }
        self.dials.retain_mut(|(stack, dial, since)| {
            let is_hidden = match dial.advance() {
                // After that, the host has taken the connection, and its process is stopped.
                Ok(None) if since.elapsed() < 2 * CALL_BACK_FOR => return true,
                outcome => outcome.is_err(),
            };
            verdicts.insert(*stack, Some(is_hidden));
            false
        });
        self.dials.len() < open
    }
}
