//! The rendezvous itself.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::time::Duration;

use anyccl_settings::Settings;

use crate::connection::{Cause, Connections, Event, Machine};
use crate::message::{JoinRequest, Message, WIRE_VERSION};
use crate::{Contact, Error, ErrorKind, Instant, Names, PeerId, Rank, Result, Stack, Welcome};

/// Waits for the ranks of one communicator.
pub struct Server {
    /// What the driver has found by dialling each host back. With `None`, nobody waits for that.
    pub callbacks: Option<Callbacks>,
    connections: Connections,
    build: String,
    settings: Settings,
    fixed: Option<FixedAddress>,
    nonce: [u8; 16],
    /// Once it has failed: what latecomers are sent, and until when.
    refusal: Option<(Message, Instant)>,
    opened: Instant,
    /// The size that the first rank gave, and when it came.
    size: Option<(u32, Instant)>,
    names: Names,
    joined: BTreeMap<Rank, Contact>,
    /// All that have been heard, each with its rank if it has joined.
    clients: BTreeMap<PeerId, Option<Rank>>,
    /// The clients that are in this process, and the message that names the first.
    local_clients: Vec<PeerId>,
    hosted_by: Option<Message>,
    /// The first rank that has named its job, and that name.
    job: Option<(String, [u8; 8])>,
    has_warned: bool,
    /// When the last rank came.
    completed: Option<Instant>,
    /// The first objection to a rank, and when it came.
    clash: Option<(Error, Instant)>,
    /// The error for a client with another key, and when that was noticed.
    wrong_key: Option<(Error, Instant)>,
}

/// Finds the hosts that can only call out, for which the rendezvous must stay open as a hub.
#[derive(Default)]
pub struct Callbacks {
    /// A rank of each host that the driver has yet to dial.
    pub due: Vec<Contact>,
    /// For each host, whether it is hidden, once that is known.
    pub verdicts: HashMap<Stack, Option<bool>>,
    /// Whether the ranks come through a forwarded port, and so may reach no other of this host.
    pub is_forwarded: bool,
    /// Whether the ranks have been told that the rendezvous stays open.
    pub stays_open: bool,
}

/// What a rendezvous at an address that other jobs may use too has to know.
#[derive(Clone)]
pub struct FixedAddress {
    /// Whether the job has a name, so that only its own ranks find this listener.
    pub is_named: bool,
    /// What to do about keys that differ.
    pub key_advice: String,
}

/// How long a rendezvous stays open at least, if nobody comes.
const UNUSED_FOR: Duration = Duration::from_secs(3600);
/// How long one that has failed goes on telling latecomers why.
const LINGER: Duration = Duration::from_secs(10);
/// How long one at a fixed address stays open after all ranks of a job without a name have come,
/// or after a clash. Two such jobs that start together show only in that a rank comes twice.
const SECOND_CLAIMS: Duration = Duration::from_secs(1);
/// How long one at a fixed address waits for its own ranks after a client with another key.
const AFTER_WRONG_KEY: Duration = Duration::from_secs(5);

impl Server {
    /// It takes only ranks of this `build`. `nonce` is random.
    pub fn new(
        connections: Connections,
        build: &str,
        settings: &Settings,
        fixed: Option<FixedAddress>,
        nonce: [u8; 16],
    ) -> Self {
        Self {
            callbacks: None,
            opened: connections.context.now,
            connections,
            build: build.into(),
            settings: settings.clone(),
            fixed,
            nonce,
            refusal: None,
            size: None,
            names: Names::default(),
            joined: BTreeMap::new(),
            clients: BTreeMap::new(),
            local_clients: Vec::new(),
            hosted_by: None,
            job: None,
            has_warned: false,
            completed: None,
            clash: None,
            wrong_key: None,
        }
    }

    /// Once this is false, the driver must close the listener before it carries out more actions.
    /// Otherwise a rank's next communicator could come here.
    pub fn wants_listener(&self) -> bool {
        self.connections.context.close_by.is_none()
    }

    /// Refuses all ranks with `error`, unless they have their answer already.
    pub fn fail(&mut self, error: Error, now: Instant) {
        if self.refusal.is_some() || !self.wants_listener() {
            return;
        }
        let refusal = Message::Refused(error);
        let mut clients = Vec::from_iter(self.clients.keys().copied());
        // The ranks of this process hear last, since they may end it at once.
        clients.sort_by_key(|client| self.local_clients.contains(client));
        self.connections.send(clients, &refusal);
        match self.fixed {
            // A later rendezvous may need the address.
            Some(_) => self.close(),
            None => self.refusal = Some((refusal, now + LINGER)),
        }
    }

    /// Notes a client with another key. It is most likely an absent rank, which has given up by now.
    pub fn note_wrong_key(&mut self, client: IpAddr, now: Instant) {
        if let Some(FixedAddress { key_advice, .. }) = &self.fixed
            && self.wrong_key.is_none()
        {
            let problem =
                format!("the keys differ between rank 0 and a caller at {client}: {key_advice}");
            tracing::warn!("{problem}");
            self.wrong_key = Some((Error::remote(problem), now));
        }
    }

    fn gather(&mut self, now: Instant) -> Result<()> {
        while let Some((client, event)) = self.connections.context.events.pop_front() {
            self.handle(client, event, now)?;
        }
        if let Some((error, since)) = &self.clash {
            let waits = self.fixed.is_some() && now - *since <= SECOND_CLAIMS;
            return if waits { Ok(()) } else { Err(error.clone()) };
        }
        let Some((size, since)) = self.size else {
            // Programs make ids that they never use.
            return match now - self.opened > self.settings.start_up_timeout().max(UNUSED_FOR) {
                true => Err(Error::new(ErrorKind::Timeout, "the unique id has expired")),
                false => Ok(()),
            };
        };
        if self.joined.len() < size as usize {
            return self.wait_for_absent(size, now - since, now);
        }
        let is_shared = size > 1 && self.fixed.as_ref().is_some_and(|fixed| !fixed.is_named);
        if is_shared && now - *self.completed.get_or_insert(now) <= SECOND_CLAIMS {
            return Ok(());
        }
        self.check_reach()?;
        if let Some(callbacks) = &mut self.callbacks {
            let verdicts = &callbacks.verdicts;
            if verdicts.values().any(Option::is_none) {
                return Ok(());
            }
            callbacks.stays_open = callbacks.is_forwarded && verdicts.len() > 1
                || verdicts.values().any(|&is_hidden| is_hidden == Some(true));
            for contact in self.joined.values().filter(|_| callbacks.stays_open) {
                let is_hidden = verdicts[&contact.stack] == Some(true);
                (self.connections).send([contact.endpoint.id], &Message::StaysOpen { is_hidden });
            }
        }
        let contacts = Vec::from_iter(self.joined.values().cloned());
        // Every rank has reached this process.
        let here = (contacts.iter()).find(|each| self.local_clients.contains(&each.endpoint.id));
        let welcome_of = Welcome::among(&contacts, self.nonce);
        for (&rank, contact) in &self.joined {
            let mut welcome = welcome_of(rank);
            *welcome.first = here.unwrap_or(&contacts[0]).clone();
            (self.connections).send([contact.endpoint.id], &Message::Welcome(welcome));
        }
        self.close();
        Ok(())
    }

    fn close(&mut self) {
        let patience = self.connections.context.timeouts.longest_silence();
        self.connections.close(patience);
    }

    fn wait_for_absent(&mut self, size: u32, waited: Duration, now: Instant) -> Result<()> {
        let absent = || {
            let count = size as usize - self.joined.len();
            let ranks = (0..size).map(Rank);
            let list = self
                .names
                .list(ranks.filter(|r| !self.joined.contains_key(r)));
            format!("{count} of {size} ranks absent: {list}")
        };
        if waited > self.settings.start_up_timeout() {
            let limit = self.settings.start_up_limit();
            let message = format!("start-up timed out ({limit}) with {}", absent());
            return Err(Error::new(ErrorKind::Timeout, message));
        }
        if waited > self.settings.warn_after && !std::mem::replace(&mut self.has_warned, true) {
            let absent = absent();
            let warning = format!("start-up has waited {waited:.0?}, and goes on with {absent}");
            let clients = self.clients.keys().copied();
            self.connections.send(clients, &Message::Overdue(warning));
        }
        match &self.wrong_key {
            Some((error, since)) if now - *since > AFTER_WRONG_KEY => Err(error.clone()),
            _ => Ok(()),
        }
    }

    /// A rank that offers only loopback to other hosts would seem to them to have died.
    fn check_reach(&self) -> Result<()> {
        // If any such rank is apart from some other, the first is too.
        let first = self.joined.iter().find(|(_, c)| c.has_only_loopback());
        let pair = first.and_then(|own| {
            let mut all = self.joined.iter();
            Some([own, all.find(|(_, c)| c.stack.is_apart_from(&own.1.stack))?])
        });
        let Some(pair) = pair else { return Ok(()) };
        let [own, other] = pair.map(|(&rank, contact)| self.describe(rank, contact));
        Err(Error::usage(format_args!(
            "{own} offers only loopback, which {other} cannot reach; set NCCL_SOCKET_IFNAME there \
             to an interface that the other hosts reach"
        )))
    }

    fn handle(&mut self, client: PeerId, event: Event, now: Instant) -> Result<()> {
        match (event, *self.clients.entry(client).or_default()) {
            (Event::Message(Message::Join(request)), None) => self.admit(client, request, now),
            (Event::Message(Message::Names(names)), None) => self.names = names,
            (Event::Message(Message::Refused(error)), _) => return Err(error),
            (Event::Lost(loss), Some(rank)) => {
                let how = match loss.cause {
                    Cause::Silent | Cause::Stopped => "went silent",
                    Cause::Refused | Cause::Stranger => "exited or gave up",
                };
                let rank = self.describe(rank, &self.joined[&rank]);
                return Err(Error::remote(format_args!("{rank} {how} during start-up")));
            }
            _ => {}
        }
        Ok(())
    }

    fn admit(&mut self, client: PeerId, request: JoinRequest, now: Instant) {
        self.local_clients.extend(request.is_host.then_some(client));
        let named = self.describe(request.rank, &request.contact);
        let problem = self.objection(&request, now);
        if let Some(problem) = problem.or_else(|| self.other_job(request.job?, &named)) {
            let error = Error::usage(format_args!("{named} {problem}"));
            self.clash.get_or_insert((error, now));
            return;
        }
        self.clients.insert(client, Some(request.rank));
        if let Some(message) = &self.hosted_by {
            self.connections.send([client], message);
        } else if request.is_host {
            let message = Message::HostedBy(request.rank, request.contact.host.clone());
            let clients = self.clients.keys().copied();
            self.connections
                .send(clients, self.hosted_by.insert(message));
        }
        if let Some(callbacks) = &mut self.callbacks
            && let Entry::Vacant(verdict) = callbacks.verdicts.entry(request.contact.stack)
        {
            verdict.insert(None);
            callbacks.due.push(request.contact.clone());
        }
        self.joined.insert(request.rank, request.contact);
    }

    /// Two jobs that use one port for PyTorch's store read each other's ids there.
    fn other_job(&mut self, job: [u8; 8], named: &str) -> Option<String> {
        let (first, expected) = self.job.get_or_insert_with(|| (named.to_owned(), job));
        (job != *expected).then(|| {
            format!(
                "belongs to another job than {first}, but has its id; give each job its own \
                 MASTER_PORT, or if they are meant to be one, the same ANYCCL_JOB"
            )
        })
    }

    fn objection(&mut self, request: &JoinRequest, now: Instant) -> Option<String> {
        let JoinRequest { rank, size, .. } = *request;
        let (expected, _) = *self.size.get_or_insert((size, now));
        if request.version != WIRE_VERSION || request.build != self.build {
            return Some(format!(
                "runs the build {} of anyccl, and the rendezvous {}, which may plan differently; \
                 install the same anyccl on every host",
                request.build, self.build
            ));
        }
        let problem = match size != expected || rank.0 >= size {
            true => format!("says that there are {size} ranks, but another rank says {expected}"),
            false => {
                let host = &self.joined.get(&rank)?.host;
                format!("has joined already, from host {host}")
            }
        };
        Some(match self.fixed {
            Some(_) => format!(
                "{problem}; if two jobs meet at port {}, give each its own MASTER_PORT or ANYCCL_JOB",
                self.connections.context.endpoint.port
            ),
            None => problem,
        })
    }

    fn describe(&self, rank: Rank, contact: &Contact) -> String {
        format!("{} on host {}", self.names.of(rank), contact.host)
    }
}

impl Machine for Server {
    fn connections(&mut self) -> &mut Connections {
        &mut self.connections
    }

    fn advance(&mut self, now: Instant) {
        self.connections.advance(now);
        if self.refusal.is_none()
            && self.wants_listener()
            && let Err(error) = self.gather(now)
        {
            self.fail(error, now);
        }
        if self.wants_listener()
            && let Some((refusal, until)) = &self.refusal
        {
            while let Some((client, _)) = self.connections.context.events.pop_front() {
                if self.clients.insert(client, None).is_none() {
                    self.connections.send([client], refusal);
                }
            }
            let size = self.size.map_or(0, |(size, _)| size as usize);
            if self.clients.len() >= size || now >= *until {
                self.close();
            }
        }
    }
}
