//! A rank's listener for a communicator that is about to start, and its wait at the rendezvous.

use std::net::IpAddr;
use std::time::Duration;

use anyccl_settings::Settings;
use anyccl_socket::{Interface, Key};

use super::reactor::{Reactor, Waker};
use super::rendezvous::is_hosted_here;
use super::search::Search;
use super::stack::own_stack;
use crate::connection::{Connections, Machine};
use crate::id::hash;
use crate::message::{JoinRequest, WIRE_VERSION};
use crate::rendezvous::{Client, Target};
use crate::{
    Cancel, Contact, Instant, Members, Rank, Result, UniqueId, WaitLimits, Welcome, interfaces,
};

/// A rank that listens for its neighbours, and has yet to be told who they are.
pub struct Joiner {
    /// How they reach it.
    pub contact: Contact,
    /// What every rank's listener asks for.
    key: Key,
    pub(super) reactor: Reactor,
    pub(super) connections: Connections,
}

/// How often a rank that waits looks for a reason to give up.
pub(super) const TICK: Duration = Duration::from_millis(20);
/// How long a rank that gives up tries to be heard by the rendezvous, which then tells the others.
const BEFORE_GIVING_UP: Duration = Duration::from_millis(200);

impl Joiner {
    /// Listens for the ranks that have `key`.
    pub fn new(settings: &Settings, key: Key) -> Result<Self> {
        Self::on(interfaces::usable(settings)?, settings, key)
    }

    /// Waits at the rendezvous until all ranks have come, or until `keep_waiting` fails. Only ranks
    /// of the same `build` can join each other.
    pub fn join(
        id: &UniqueId,
        members: &Members,
        settings: &Settings,
        build: &str,
        cancel: &Cancel,
        keep_waiting: &dyn Fn() -> Result<()>,
    ) -> Result<(Self, Welcome)> {
        let Members { rank, size, .. } = *members;
        let search = id
            .fixed()
            .map(|fixed| Search::new(id, fixed, size, settings));
        let mut search = search.transpose()?;
        let mut joiner = match &search {
            Some(search) if search.is_private() && settings.interfaces.is_none() => {
                let loopback = vec![interfaces::loopback(settings)];
                Self::on(loopback, settings, search.key.clone())?
            }
            Some(search) => Self::new(settings, search.key.clone())?,
            None => Self::new(settings, crate::id::key(&id.secret(), settings))?,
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
        let names = members.names.read().clone();
        let limits = WaitLimits::of(settings);
        let now = Instant::now();
        let mut client = Client::new(joiner.connections, request, names, target, limits, now);
        loop {
            if let Err(error) = cancel.check().and_then(|()| keep_waiting()) {
                give_up(&mut joiner.reactor, &mut client);
                return Err(error);
            }
            if let Some(search) = search.as_mut().filter(|_| client.is_searching()) {
                let found = search.advance(&joiner.reactor)?;
                client.report_search(found.ok_or_else(|| search.problem.clone()), Instant::now());
            }
            joiner.reactor.drive(&mut client, TICK)?;
            joiner.reactor.flush(client.connections());
            if let Some(welcome) = client.poll().transpose()? {
                joiner.connections = client.into_connections();
                return Ok((joiner, welcome));
            }
        }
    }

    /// The key of the communicator that `welcome` leads into.
    pub fn communicator_key(&self, welcome: &Welcome) -> Key {
        self.key.derive("communicator", &[&welcome.nonce])
    }

    /// For the control thread that this will start.
    pub fn waker(&self) -> Waker {
        self.reactor.waker()
    }

    /// Stops listening where none of the ranks that `welcome` tells of will dial.
    pub(super) fn narrow(&mut self, welcome: &mut Welcome) {
        if let Some(loopback) = self.contact.loopback.filter(|_| welcome.is_local) {
            for contact in welcome.neighbours.iter_mut().chain([&mut self.contact]) {
                contact.endpoint.addresses = vec![loopback];
            }
            self.connections.advertise(vec![loopback]);
        }
        if let Some(listener) = &mut self.reactor.listener {
            listener.keep_only(&self.contact.endpoint.addresses);
        }
    }

    /// Listens on loopback too, and tells others only of the `offered` interfaces.
    fn on(offered: Vec<Interface>, settings: &Settings, key: Key) -> Result<Self> {
        let loopback = interfaces::loopback(settings);
        let listening = offered.iter().chain([&loopback]).cloned().collect();
        let (reactor, mut connections) = Reactor::bind(settings, listening, &key, None)?;
        let mut bound = connections.endpoint().addresses.clone();
        let loopback = Some(loopback.address).filter(|address| bound.contains(address));
        if bound.len() > 1 {
            bound.retain(|&address| offered.iter().any(|each| each.address == address));
        }
        connections.advertise(bound);
        let contact = Contact {
            endpoint: connections.endpoint().clone(),
            host: settings.host.clone(),
            stack: own_stack()?,
            loopback,
        };
        Ok(Self {
            contact,
            key,
            reactor,
            connections,
        })
    }
}

fn give_up(reactor: &mut Reactor, client: &mut Client) {
    let deadline = Instant::now() + BEFORE_GIVING_UP;
    client.connections().start_closing();
    while !client.connections().is_drained()
        && Instant::now() < deadline
        && reactor.drive(client, TICK).is_ok()
    {}
}
