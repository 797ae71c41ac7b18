//! A rank's listener for a communicator that is about to start, and its wait at the rendezvous.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyccl_settings::Settings;
use anyccl_socket::{Endpoint, Interface, Key};

use super::reactor::Reactor;
use super::rendezvous::{is_hosted_here, relay_key};
use super::search::Search;
use super::stack::own_stack;
use super::thread::{ControlThread, Waker};
use crate::connection::Connections;
use crate::id::hash;
use crate::message::{JoinRequest, WIRE_VERSION};
use crate::relay::{self, Membership};
use crate::rendezvous::{Client, Target};
use crate::{Cancel, Contact, Members, Rank, Result, UniqueId, Welcome, interfaces};

/// A rank that listens for its neighbours, and has yet to be told who they are.
pub struct Joiner {
    /// How they reach it.
    pub contact: Contact,
    /// What every rank's listener asks for.
    key: Key,
    pub(super) reactor: Reactor,
    pub(super) connections: Connections,
    waker: Waker,
    /// The rendezvous if it stays open as a hub, and whether this rank is hidden from it.
    hub: Option<(Endpoint, bool)>,
}

/// How long a rank that gives up tries to be heard by the rendezvous, which then tells the others.
const BEFORE_GIVING_UP: Duration = Duration::from_millis(200);

impl Joiner {
    /// Listens for the ranks that have `key`, and only on loopback if they are known to be local. Once
    /// the `thread` has many communicators, they share a port.
    pub fn new(
        settings: &Settings,
        key: Key,
        are_local: bool,
        thread: Option<&ControlThread>,
    ) -> Result<Self> {
        let offered = match are_local {
            true => vec![interfaces::loopback(settings)],
            false => interfaces::usable(settings)?,
        };
        Self::on(offered, settings, key, thread)
    }

    /// Waits at the rendezvous until all ranks have come, or until `keep_waiting` fails. Only ranks
    /// of the same `build` can join each other.
    pub fn join(
        id: &UniqueId,
        members: &Arc<Members>,
        build: &str,
        thread: &ControlThread,
        cancel: &Cancel,
        keep_waiting: &dyn Fn() -> Result<()>,
    ) -> Result<(Self, Welcome)> {
        let Members {
            rank,
            size,
            ref settings,
            ..
        } = **members;
        let search = id
            .fixed()
            .map(|fixed| Search::new(id, fixed, size, settings));
        let mut search = search.transpose()?;
        let mut joiner = match &search {
            Some(search) => {
                let are_local = search.is_private() && settings.interfaces.is_none();
                Self::new(settings, search.key.clone(), are_local, None)?
            }
            None => {
                // A shared port cannot be narrowed to loopback later, so it serves only a process
                // that other hosts dial anyway.
                let thread = relay::entrance().map(|_| thread);
                let key = crate::id::key(&id.secret(), settings);
                Self::new(settings, key, false, thread)?
            }
        };
        let endpoint = match search.take_if(|_| rank == Rank(0)) {
            Some(search) => search.host(&joiner.reactor, settings, build, cancel)?,
            None => (search.as_ref()).map_or(id.endpoint()?, |search| search.first().clone()),
        };
        let job = settings.job(size);
        let job = job.filter(|_| settings.environment.has_place(rank, size));
        let request = JoinRequest {
            version: WIRE_VERSION,
            build: build.into(),
            job: job.map(|name| hash(&[name.as_bytes()])),
            rank,
            size,
            contact: joiner.contact.clone(),
            is_host: search.is_none() && is_hosted_here(endpoint.id),
        };
        let target = Target {
            needs_search: search.is_some(),
            is_beyond_reach: id.fixed().is_none()
                && endpoint.addresses.iter().all(IpAddr::is_loopback)
                && id.namespace() != joiner.contact.stack.namespace,
            endpoint,
        };
        let mut client = Client::new(joiner.connections, request, members.clone(), target);
        let reactor = &mut joiner.reactor;
        loop {
            if let Err(error) = cancel.check().and_then(|()| keep_waiting()) {
                client.connections.close(BEFORE_GIVING_UP);
                reactor.drain(&mut client);
                return Err(error);
            }
            if let Some(search) = search.as_mut().filter(|_| client.search_problem.is_some()) {
                match search.advance(reactor)? {
                    Some(endpoint) => client.join(endpoint),
                    None => client.search_problem = Some(search.problem.clone()),
                }
            }
            reactor.drive(&mut client, tick(size))?;
            reactor.flush(&mut client.connections);
            if let Some(welcome) = client.outcome.take().transpose()? {
                joiner.connections = client.connections;
                joiner.hub = client.hub;
                return Ok((joiner, welcome));
            }
        }
    }

    /// The key of the communicator that `welcome` leads into.
    pub fn communicator_key(&self, welcome: &Welcome) -> Key {
        self.key.derive("communicator", &[&welcome.nonce])
    }

    /// For the [`Control`](super::Control) that this will become.
    pub fn waker(&self) -> Waker {
        self.waker.clone()
    }

    /// Has the process relay for the ranks that `welcome` tells of, and use them as relays.
    pub(super) fn use_relays(
        &mut self,
        welcome: &Welcome,
        settings: &Settings,
    ) -> Result<Option<Arc<Membership>>> {
        if welcome.is_local {
            return Ok(None);
        }
        let key = relay_key(&self.key, &welcome.nonce);
        let membership = Membership::new(settings, key, self.hub.take(), &welcome.first)?;
        self.contact.is_hidden = relay::is_hidden();
        self.reactor.use_relays();
        Ok(Some(membership))
    }

    /// Stops listening where none of the ranks that `welcome` tells of will dial.
    pub(super) fn narrow(&mut self, welcome: &mut Welcome) {
        if let Some(loopback) = self.contact.loopback.filter(|_| welcome.is_local) {
            for contact in welcome.neighbours.iter_mut().chain([&mut self.contact]) {
                contact.endpoint.addresses = vec![loopback];
            }
            self.connections.context.endpoint.addresses = vec![loopback];
        }
        if let Some(listener) = &mut self.reactor.listener {
            listener.keep_only(&self.contact.endpoint.addresses);
        }
    }

    /// Listens on loopback too, and tells others only of the `offered` interfaces.
    fn on(
        offered: Vec<Interface>,
        settings: &Settings,
        key: Key,
        thread: Option<&ControlThread>,
    ) -> Result<Self> {
        let loopback = interfaces::loopback(settings);
        let listening = offered.iter().chain([&loopback]).cloned().collect();
        let waker = Waker::default();
        let (reactor, mut connections) = match thread {
            Some(thread) => Reactor::bind_among(settings, listening, &key, thread, waker.clone())?,
            None => Reactor::bind(settings, listening, &key, None)?,
        };
        let bound = &mut connections.context.endpoint.addresses;
        let loopback = Some(loopback.address).filter(|address| bound.contains(address));
        if bound.len() > 1 {
            bound.retain(|&address| offered.iter().any(|each| each.address == address));
        }
        let contact = Contact {
            endpoint: connections.context.endpoint.clone(),
            host: settings.host.clone(),
            stack: own_stack()?,
            loopback,
            is_hidden: relay::is_hidden(),
        };
        Ok(Self {
            contact,
            key,
            reactor,
            connections,
            waker,
            hub: None,
        })
    }
}

/// How often a rank that waits looks for a reason to give up. In a large job, many may share a core.
pub(super) fn tick(size: u32) -> Duration {
    Duration::from_millis(20) * (size / 64).clamp(1, 10)
}
