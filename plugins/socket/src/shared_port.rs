//! One port for many listeners, so that a listener needs no descriptor while nobody dials it.
//!
//! A task reads each dialer's request, and hands the socket to the listener that the request names.
//! That listener does the handshake with its own key, as it would on a port of its own.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyccl_plugin_api::{Error, Result};
use parking_lot::Mutex;
use rustix::event::PollFlags;

use crate::handshake::{ListenerId, WRONG_LISTENER, send};
use crate::listener::{Dialer, new_id};
use crate::{Endpoint, Instant, Key, Listener, Network, PreSharedKey, ProtocolId, Reactor};
use crate::{RelayRequest, Spawned, Task, Waker};

/// More dialers than this, which one listener has yet to take, are dropped and must try again.
const MOST_WAITING: usize = 256;
/// The pause after the port has failed, such as for lack of descriptors.
const RETRY_AFTER: Duration = Duration::from_millis(100);
/// Such a failure often passes, so the listeners learn only of one that lasts this long.
const REPORT_AFTER: Duration = Duration::from_secs(5);

/// The first few listeners get ports of their own, on which no other thread has to wake them.
const MOST_OWN_PORTS: usize = 16;

/// Makes listeners, and lets them share ports once there are many.
#[derive(Debug, Default)]
pub struct Ports {
    /// Each listener with a port of its own has a clone.
    own: Arc<()>,
    shared: Vec<Weak<SharedPort>>,
}

/// It stays open for as long as one of its listeners does.
#[derive(Debug)]
struct SharedPort {
    routes: Arc<Routes>,
    endpoint: Endpoint,
    network: Network,
    _dispatcher: Spawned<Dispatcher>,
    _reactor: Arc<Reactor>,
}

/// What a listener has to do with others.
#[derive(Debug)]
pub(crate) enum Sharing {
    Alone,
    /// It has one of the own ports of a [`Ports`].
    Counted {
        _count: Arc<()>,
    },
    /// It has the sockets of a shared port, and passes every dialer on.
    Dispatches(Arc<Routes>),
    /// It has no socket.
    Routed(Route),
}

/// A listener's place on a shared port.
#[derive(Debug)]
pub(crate) struct Route {
    port: Arc<SharedPort>,
    id: ListenerId,
}

#[derive(Default)]
pub(crate) struct Routes(Mutex<Table>);

#[derive(Default)]
struct Table {
    open: HashMap<ListenerId, Inbox>,
    closed: HashSet<ListenerId>,
    failure: Option<Error>,
}

#[derive(Default)]
struct Inbox {
    dialers: Vec<Dialer>,
    /// It is called with no lock held.
    wake: Option<Arc<dyn Fn() + Send + Sync>>,
}

#[derive(Debug)]
struct Dispatcher {
    listener: Listener,
    routes: Arc<Routes>,
    serve: fn(&mut Listener),
    failed_at: Option<Instant>,
}

impl Ports {
    /// Like [`Listener::bind`], but the listener's owner must use [`Listener::wake_with`]. All
    /// listeners must have one protocol.
    ///
    /// A new shared port gets its thread from `reactor`. That calls `serve` in each turn, which may
    /// [take](Listener::take_relayed) what has come for a relay.
    pub fn listen(
        &mut self,
        network: &Network,
        psk: &PreSharedKey,
        reactor: impl FnOnce() -> Result<Arc<Reactor>>,
        serve: fn(&mut Listener),
    ) -> Result<(Listener, Endpoint)> {
        if Arc::strong_count(&self.own) <= MOST_OWN_PORTS {
            let (mut listener, endpoint) = Listener::bind(network, psk)?;
            listener.sharing = Sharing::Counted {
                _count: self.own.clone(),
            };
            return Ok((listener, endpoint));
        }
        self.shared.retain(|port| port.strong_count() > 0);
        let mut open = self.shared.iter().filter_map(Weak::upgrade);
        if let Some(port) = open.find(|port| port.serves(network)) {
            return port.listen(psk);
        }
        let port = SharedPort::bind(network, psk.protocol, reactor()?, serve)?;
        self.shared.push(Arc::downgrade(&port));
        port.listen(psk)
    }
}

impl SharedPort {
    fn bind(
        network: &Network,
        protocol: ProtocolId,
        reactor: Arc<Reactor>,
        serve: fn(&mut Listener),
    ) -> Result<Arc<Self>> {
        let psk = PreSharedKey::new(protocol, &Key::random()?, false);
        let (mut listener, endpoint) = Listener::bind(network, &psk)?;
        let routes = Arc::<Routes>::default();
        listener.sharing = Sharing::Dispatches(routes.clone());
        serve(&mut listener);
        let dispatcher = reactor.spawner().spawn(Dispatcher {
            listener,
            routes: routes.clone(),
            serve,
            failed_at: None,
        });
        Ok(Arc::new(Self {
            routes,
            endpoint,
            network: network.clone(),
            _dispatcher: dispatcher,
            _reactor: reactor,
        }))
    }

    /// Whether it listens where a listener of `network` would.
    fn serves(&self, network: &Network) -> bool {
        self.network.interfaces == network.interfaces && self.network.ports == network.ports
    }

    fn listen(self: &Arc<Self>, psk: &PreSharedKey) -> Result<(Listener, Endpoint)> {
        let id = new_id(&self.network)?;
        self.routes.0.lock().open.insert(id, Inbox::default());
        let port = self.clone();
        let endpoint = Endpoint {
            id,
            ..self.endpoint.clone()
        };
        let mut listener = Listener::on(psk, id, Vec::new());
        listener.sharing = Sharing::Routed(Route { port, id });
        Ok((listener, endpoint))
    }
}

impl Route {
    /// The dialers that have come since the last call, each with its whole request.
    pub(crate) fn take(&self) -> Result<Vec<Dialer>> {
        let table = &mut *self.port.routes.0.lock();
        let dialers = std::mem::take(&mut table.inbox(self.id).dialers);
        match &table.failure {
            Some(error) if dialers.is_empty() => Err(error.clone()),
            _ => Ok(dialers),
        }
    }

    pub(crate) fn wake_with(&self, wake: Arc<dyn Fn() + Send + Sync>) {
        self.port.routes.0.lock().inbox(self.id).wake = Some(wake);
    }
}

impl Drop for Route {
    fn drop(&mut self) {
        let mut table = self.port.routes.0.lock();
        table.open.remove(&self.id);
        table.closed.insert(self.id);
    }
}

impl Table {
    fn inbox(&mut self, id: ListenerId) -> &mut Inbox {
        self.open.get_mut(&id).expect("a route has its inbox")
    }
}

impl Routes {
    /// Takes a dialer that has asked for the listener `id`.
    pub(crate) fn deliver(&self, id: ListenerId, dialer: Dialer) {
        let mut table = self.0.lock();
        let refusal = match table.closed.contains(&id) {
            true => RelayRequest::GONE,
            false => WRONG_LISTENER,
        };
        let Some(inbox) = table.open.get_mut(&id) else {
            return drop(send(&dialer.socket, &refusal));
        };
        if inbox.dialers.len() < MOST_WAITING {
            inbox.dialers.push(dialer);
        }
        let wake = inbox.wake.clone();
        drop(table);
        wake.inspect(|wake| wake());
    }

    pub(crate) fn has(&self, id: &ListenerId) -> bool {
        self.0.lock().open.contains_key(id)
    }

    fn set_failure(&self, failure: Option<Error>) {
        let mut table = self.0.lock();
        let is_new = table.failure.is_none() && failure.is_some();
        table.failure = failure;
        if is_new {
            let wakes = Vec::from_iter(table.open.values().filter_map(|each| each.wake.clone()));
            drop(table);
            wakes.iter().for_each(|wake| wake());
        }
    }
}

impl Task for Dispatcher {
    fn run(&mut self, waker: &Waker, _: bool) -> Option<Instant> {
        // It has no session of its own to give.
        let accepted = self.listener.accept().map(drop);
        (self.serve)(&mut self.listener);
        let watch = |socket| waker.watch(socket, PollFlags::IN);
        let outcome = accepted.and_then(|()| self.listener.descriptors().try_for_each(watch));
        let now = Instant::now();
        self.failed_at = outcome.is_err().then(|| self.failed_at.unwrap_or(now));
        let has_lasted = self.failed_at.is_some_and(|at| now - at > REPORT_AFTER);
        self.routes
            .set_failure(outcome.err().filter(|_| has_lasted));
        self.failed_at.map(|_| now + RETRY_AFTER)
    }
}

impl fmt::Debug for Routes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Routes").finish_non_exhaustive()
    }
}
