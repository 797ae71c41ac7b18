//! Runs a rendezvous on a thread of this process.

use std::time::Duration;

use anyccl_process::PerProcess;
use anyccl_settings::Settings;
use anyccl_socket::{Interface, Key, Listener, random};

use super::reactor::Reactor;
use super::stack::own_stack;
use crate::connection::{Connections, Machine};
use crate::rendezvous::{FixedAddress, Server};
use crate::{Cancel, Error, Instant, PeerId, Result, UniqueId};

/// The open ones. One at a fixed address may open again before its last thread has ended.
static OPEN: PerProcess<Vec<PeerId>> = PerProcess::new();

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
    spawn(reactor, connections, settings, build, None).map(|()| id)
}

pub(super) fn is_hosted_here(listener: PeerId) -> bool {
    OPEN.lock().contains(&listener)
}

/// Starts the thread. One at a `fixed` address ends when rank 0's join is cancelled.
pub(super) fn spawn(
    reactor: Reactor,
    connections: Connections,
    settings: &Settings,
    build: &str,
    fixed: Option<(FixedAddress, Cancel)>,
) -> Result<()> {
    let listener = connections.context.endpoint.id;
    let (fixed, cancel) = fixed.unzip();
    let server = Server::new(connections, build, settings, fixed, random()?);
    OPEN.lock().push(listener);
    let run = move || {
        run(reactor, server, &cancel.unwrap_or_default());
        let mut open = OPEN.lock();
        if let Some(index) = open.iter().position(|&each| each == listener) {
            open.swap_remove(index);
        }
    };
    anyccl_host::spawn("anyccl-rendezvous", run).map(drop)
}

fn run(mut reactor: Reactor, mut server: Server, cancel: &Cancel) {
    while !server.connections().is_closed() {
        let outcome = reactor.drive(&mut server, Duration::MAX);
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
        reactor.listener.take_if(|_| !server.wants_listener());
    }
}
