//! A rank's wait at the rendezvous.

use std::sync::Arc;
use std::time::Duration;

use anyccl_socket::Endpoint;

use crate::connection::{Cause, Connections, Event, Loss, Machine};
use crate::message::{JoinRequest, LEEWAY, Message};
use crate::{Error, ErrorKind, Instant, Members, Rank, Result, Welcome};

/// Joins a rendezvous, and waits for its answer.
pub struct Client {
    /// They go on to serve the mesh, for which neighbours may have sent messages already.
    pub connections: Connections,
    /// The rendezvous's answer, or why none will come.
    pub outcome: Option<Result<Welcome>>,
    /// Why the driver has not found the rendezvous so far. `None` means that it need not search.
    pub search_problem: Option<String>,
    /// The rendezvous if it stays open as a hub, and whether this rank is hidden from it.
    pub hub: Option<(Endpoint, bool)>,
    request: JoinRequest,
    members: Arc<Members>,
    target: Target,
    deadline: Instant,
    /// When to warn that the rendezvous has not answered. Once it has, it says who is late.
    warn_at: Option<Instant>,
    /// What errors call the process that runs the rendezvous.
    owner: String,
    loss: Option<Loss>,
}

/// The rendezvous that a rank joins.
pub struct Target {
    /// Where it listens, or where the search for it starts.
    pub endpoint: Endpoint,
    /// Whether rank 0 has yet to open it, so that the driver must search for it.
    pub needs_search: bool,
    /// Whether it listens only on the loopback of another host.
    pub is_beyond_reach: bool,
}

/// How long a rendezvous that has closed its listener may take to dial back with its last messages.
const DIAL_BACK: Duration = Duration::from_millis(500);
const NO_ANSWER: &str = "no answer";

impl Client {
    /// Joins at once, unless the target needs a search.
    pub fn new(
        connections: Connections,
        request: JoinRequest,
        members: Arc<Members>,
        target: Target,
    ) -> Self {
        let now = connections.context.now;
        let mut client = Self {
            connections,
            outcome: None,
            hub: None,
            search_problem: Some(NO_ANSWER.into()),
            request,
            deadline: now + members.settings.start_up_timeout() + LEEWAY,
            warn_at: Some(now + members.settings.warn_after),
            owner: "the process that made the unique id (usually that of rank 0)".into(),
            members,
            target,
            loss: None,
        };
        if !client.target.needs_search {
            client.join(client.target.endpoint.clone());
        }
        client
    }

    /// Joins at the endpoint that the search has found.
    pub fn join(&mut self, endpoint: Endpoint) {
        let server = self.connections.connect(&endpoint);
        self.target.endpoint = endpoint;
        self.search_problem = None;
        // One rank's names are enough, and those of all would be a lot.
        if self.request.rank == Rank(0) || self.request.is_host {
            let names = Message::Names(self.members.names.read().clone());
            self.connections.send([server], &names);
        }
        let join = Message::Join(self.request.clone());
        self.connections.send([server], &join);
    }

    fn handle(&mut self, event: Event, now: Instant) {
        let server = self.target.endpoint.id;
        match event {
            Event::Woke => {}
            Event::Blocked(error) => self.outcome = Some(Err(error)),
            Event::Message(Message::Welcome(welcome)) => {
                self.connections.retire(server);
                self.outcome = Some(Ok(welcome));
            }
            Event::Message(Message::Refused(error)) => self.outcome = Some(Err(error)),
            Event::Message(Message::HostedBy(rank, host)) => {
                let name = self.members.name_of(rank);
                self.owner = format!("{name} on host {host}, which holds it,");
            }
            Event::Message(Message::StaysOpen { is_hidden }) => {
                self.hub = Some((self.target.endpoint.clone(), is_hidden));
            }
            Event::Message(Message::Overdue(text)) => {
                tracing::warn!("{}: {text}", self.members.name_of(self.request.rank));
            }
            Event::Message(_) => {}
            // It has closed since it was found, and rank 0 may open another.
            Event::Lost(loss) if self.target.needs_search && !loss.has_connected => {
                // The search may find it again, and then the connection must start afresh.
                self.connections.peers.remove(&server);
                self.search_problem = Some(NO_ANSWER.into());
            }
            Event::Lost(loss) => {
                self.deadline = now + DIAL_BACK * u32::from(loss.has_connected);
                self.loss = Some(loss);
            }
        }
    }

    fn warn(&self) {
        let late = match self.target.needs_search {
            true => self.members.name_of(Rank(0)).to_string(),
            false => self.owner.clone(),
        };
        tracing::warn!(
            "{} has waited {:?} for {late} to answer at the rendezvous {}, and goes on waiting",
            self.members.name_of(self.request.rank),
            self.members.settings.warn_after,
            self.target.endpoint,
        );
    }

    fn timeout_error(&self) -> Error {
        let limit = self.members.settings.start_up_limit();
        let endpoint = &self.target.endpoint;
        let message = match &self.search_problem {
            Some(problem) => format!(
                "start-up timed out ({limit}) with {} absent from {endpoint}: {problem}",
                self.members.name_of(Rank(0))
            ),
            None => format!("timed out ({limit}) at the rendezvous {endpoint}: {NO_ANSWER}"),
        };
        Error::new(ErrorKind::Timeout, message)
    }

    fn loss_error(&self, loss: &Loss) -> Error {
        if self.target.is_beyond_reach && !loss.has_connected {
            return Error::usage(format_args!(
                "the host that made the unique id offers only loopback ({}), which this one cannot \
                 reach; set NCCL_SOCKET_IFNAME there to an interface that the other hosts reach",
                self.target.endpoint
            ));
        }
        let owner = &self.owner;
        let why = match (loss.cause, loss.has_connected) {
            (Cause::Stranger, false) => "it does not let this rank in".to_owned(),
            (Cause::Refused, false) => format!("{owner} has exited, or the id was used before"),
            (Cause::Stranger | Cause::Refused, true) => format!("{owner} died or exited"),
            (Cause::Silent | Cause::Stopped, true) => format!("{owner} went silent"),
            (Cause::Silent | Cause::Stopped, false) => format!(
                "{owner} has exited or cannot be reached; check NCCL_SOCKET_IFNAME, and let \
                 ANYCCL_PORT_RANGE through any firewall"
            ),
        };
        Error::remote(format_args!("lost the rendezvous: {why} ({})", loss.detail))
    }
}

impl Machine for Client {
    fn connections(&mut self) -> &mut Connections {
        &mut self.connections
    }

    fn advance(&mut self, now: Instant) {
        self.connections.advance(now);
        let server = self.target.endpoint.id;
        let events = std::mem::take(&mut self.connections.context.events);
        for (peer, event) in events {
            match peer == server && self.outcome.is_none() {
                true => self.handle(event, now),
                false => self.connections.context.events.push_back((peer, event)),
            }
        }
        if !self.connections.has_connected(server) && self.warn_at.take_if(|at| *at < now).is_some()
        {
            self.warn();
        }
        if self.outcome.is_none() && now >= self.deadline {
            self.outcome = Some(Err(match &self.loss {
                Some(loss) => self.loss_error(loss),
                None => self.timeout_error(),
            }));
        }
    }
}
