//! A rank's wait at the rendezvous.

use std::time::Duration;

use anyccl_socket::Endpoint;

use crate::connection::{Cause, Connections, Event, Loss, Machine};
use crate::limits::FOLLOWERS_LEEWAY;
use crate::message::{JoinRequest, Message};
use crate::{Error, ErrorKind, Instant, Names, Rank, Result, WaitLimits, Welcome};

/// Joins a rendezvous, and waits for its answer.
pub struct Client {
    connections: Connections,
    request: JoinRequest,
    names: Names,
    target: Target,
    limits: WaitLimits,
    deadline: Instant,
    /// When to warn that the rendezvous has not answered. Once it has, it says who is late.
    warn_at: Option<Instant>,
    /// What errors call the process that runs the rendezvous.
    owner: String,
    /// Why the driver has not found the rendezvous so far. `None` means that it need not search.
    search_problem: Option<String>,
    loss: Option<Loss>,
    outcome: Option<Result<Welcome>>,
}

/// The rendezvous that a rank joins.
pub struct Target {
    /// Where it listens, or where the search for it starts.
    pub endpoint: Endpoint,
    /// Whether rank 0 has yet to open it, so that the driver must [search](Client::is_searching).
    pub needs_search: bool,
    /// Whether it listens only on the loopback of another host.
    pub is_beyond_reach: bool,
}

/// How long a rendezvous that has closed its listener may take to dial back with its last messages.
const DIAL_BACK: Duration = Duration::from_millis(500);
const NO_ANSWER: &str = "no answer";

impl Client {
    /// `connections` go on to serve the rank's [`Mesh`](crate::mesh::Mesh).
    pub fn new(
        connections: Connections,
        request: JoinRequest,
        names: Names,
        target: Target,
        limits: WaitLimits,
        now: Instant,
    ) -> Self {
        let mut client = Self {
            connections,
            request,
            names,
            deadline: now + limits.timeout + FOLLOWERS_LEEWAY,
            warn_at: Some(now + limits.warn_after),
            owner: "the process that made the unique id (usually that of rank 0)".into(),
            search_problem: target.needs_search.then(|| NO_ANSWER.into()),
            target,
            limits,
            loss: None,
            outcome: None,
        };
        if !client.is_searching() {
            client.join(now);
        }
        client
    }

    /// Whether it waits for the driver to find the rendezvous.
    pub fn is_searching(&self) -> bool {
        self.search_problem.is_some()
    }

    /// Takes the endpoint at which the search has found the rendezvous, or why it has not so far.
    pub fn report_search(&mut self, found: Result<Endpoint, String>, now: Instant) {
        self.search_problem = found.as_ref().err().cloned();
        if let Ok(endpoint) = found {
            self.target.endpoint = endpoint;
            self.join(now);
        }
    }

    /// The rendezvous's answer, or why none will come.
    pub fn poll(&mut self) -> Option<Result<Welcome>> {
        self.outcome.take()
    }

    /// Ends it. Neighbours that were welcomed sooner may have messages waiting in the connections.
    pub fn into_connections(self) -> Connections {
        self.connections
    }

    fn join(&mut self, now: Instant) {
        let server = self.connections.connect(&self.target.endpoint, now);
        // One rank's names are enough, and those of all would be a lot.
        if self.request.rank == Rank(0) || self.request.is_host {
            let names = Message::Names(self.names.clone());
            self.connections.send([server], &names);
        }
        let join = Message::Join(self.request.clone());
        self.connections.send([server], &join);
    }

    fn handle(&mut self, event: Event, now: Instant) {
        let server = self.target.endpoint.id;
        match event {
            Event::Message(Message::Welcome(welcome)) => {
                self.connections.retire(server);
                self.outcome = Some(Ok(welcome));
            }
            Event::Message(Message::Refused(error)) => self.outcome = Some(Err(error)),
            Event::Message(Message::HostedBy(rank, host)) => {
                self.owner = format!("{} on host {host}, which holds it,", self.names.of(rank));
            }
            Event::Message(Message::Overdue(text)) => {
                tracing::warn!("{}: {text}", self.names.of(self.request.rank));
            }
            Event::Message(_) => {}
            // It has closed since it was found, and rank 0 may open another.
            Event::Lost(loss) if self.target.needs_search && !loss.has_connected => {
                self.connections.forget(server);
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
            true => self.names.of(Rank(0)).to_string(),
            false => self.owner.clone(),
        };
        tracing::warn!(
            "{} has waited {:?} for {late} to answer at the rendezvous {}, and goes on waiting",
            self.names.of(self.request.rank),
            self.limits.warn_after,
            self.target.endpoint,
        );
    }

    fn timeout_error(&self) -> Error {
        let Self { limits, target, .. } = self;
        let endpoint = &target.endpoint;
        let message = match &self.search_problem {
            Some(problem) => format!(
                "start-up timed out ({limits}) with {} absent from {endpoint}: {problem}",
                self.names.of(Rank(0))
            ),
            None => format!("timed out ({limits}) at the rendezvous {endpoint}: {NO_ANSWER}"),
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
        while self.outcome.is_none()
            && let Some(event) = self.connections.next_event_of(server)
        {
            self.handle(event, now);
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
