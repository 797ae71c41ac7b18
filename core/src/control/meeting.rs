//! The meeting point: every rank reports there, and is told where its neighbours listen.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyccl_planner::Rank;
use anyccl_socket::Instant;

use super::board::Board;
use super::line::{Cause, Event};
use super::{Contact, Message, Party, Secret, UniqueId, WIRE_VERSION, Welcome, id, random};
use crate::communicator::Names;
use crate::threads::PerProcess;
use crate::{Cancel, Error, ErrorKind, Result, Settings, threads};

const TICK: Duration = Duration::from_millis(200);
/// How long a meeting point stays open at least, if nobody comes.
const UNUSED_FOR: Duration = Duration::from_secs(3600);
/// How long one that has failed goes on telling latecomers why.
const LINGER: Duration = Duration::from_secs(10);

/// The open meeting points.
static OPEN: PerProcess<BTreeSet<Party>> = PerProcess::new();

/// Opens a meeting point on a thread of this process.
pub(crate) fn host_meeting(settings: &Settings) -> Result<UniqueId> {
    host_meeting_with(settings, Secret::random()?)
}

pub(crate) fn host_meeting_with(settings: &Settings, secret: Secret) -> Result<UniqueId> {
    let board = Board::open(settings, &id::key(&secret, settings), None)?;
    let id = UniqueId::of(board.endpoint().to_bytes(), secret);
    open(board, settings, None).map(|()| id)
}

pub(super) fn is_hosted_here(party: Party) -> bool {
    OPEN.lock().contains(&party)
}

/// `cancel` is that of rank 0, if the address is a fixed one that later meetings may need.
pub(super) fn open(board: Board, settings: &Settings, cancel: Option<Cancel>) -> Result<()> {
    let entry = board.endpoint().id;
    let meeting = Meeting {
        board,
        timeout: settings.start_up_timeout(),
        limit: settings.start_up_limit(),
        warn_after: Some(settings.warn_after),
        names: Names::default(),
        opened: Instant::now(),
        size: None,
        present: BTreeMap::new(),
        visitors: BTreeMap::new(),
        hosted_by: None,
    };
    OPEN.lock().insert(entry);
    let run = move || {
        meeting.run(cancel);
        OPEN.lock().remove(&entry);
    };
    threads::spawn("anyccl-meeting", run).map(drop)
}

struct Meeting {
    board: Board,
    timeout: Duration,
    /// The timeout and its origin, for the error.
    limit: String,
    /// Gone once it has warned.
    warn_after: Option<Duration>,
    names: Names,
    opened: Instant,
    /// The size that the first rank gave, and when it came.
    size: Option<(u32, Instant)>,
    present: BTreeMap<Rank, Contact>,
    /// All that have been heard, each with its rank if it got its seat.
    visitors: BTreeMap<Party, Option<Rank>>,
    hosted_by: Option<Message>,
}

impl Meeting {
    fn run(mut self, cancel: Option<Cancel>) {
        let is_cancelled = || {
            cancel
                .as_ref()
                .is_some_and(|cancel| cancel.check().is_err())
        };
        let outcome = loop {
            match self.advance() {
                Ok(true) => break random(),
                Ok(false) if is_cancelled() => {
                    break Err(Error::remote("rank 0 gave up during start-up"));
                }
                Ok(false) => {}
                Err(error) => break Err(error),
            }
        };
        if outcome.is_ok() || cancel.is_some() {
            // Closed before any rank goes on, so that its next communicator cannot come here.
            self.board.close_door();
        }
        match outcome {
            Ok(nonce) => {
                let contacts: Vec<_> = self.present.values().cloned().collect();
                for (&rank, contact) in &self.present {
                    let welcome = Message::Welcome(Welcome::of(rank, &contacts, nonce));
                    self.board.send([contact.endpoint.id], &welcome);
                }
            }
            Err(error) => self.refuse(&Message::Refused(error), cancel.is_none()),
        }
        self.board.close(self.board.longest_cut());
    }

    fn refuse(&mut self, refusal: &Message, lingers: bool) {
        self.board.send(self.visitors.keys().copied(), refusal);
        let (start, size) = (
            Instant::now(),
            self.size.map_or(0, |(size, _)| size as usize),
        );
        loop {
            while let Some((party, _)) = self.board.events.pop_front() {
                if self.visitors.insert(party, None).is_none() {
                    self.board.send([party], refusal);
                }
            }
            let is_awaited = lingers && self.visitors.len() < size && start.elapsed() < LINGER;
            if !is_awaited || self.board.advance(None, TICK).is_err() {
                return;
            }
        }
    }

    /// Says whether all ranks have come.
    fn advance(&mut self) -> Result<bool> {
        self.board.advance(None, TICK)?;
        while let Some((party, event)) = self.board.events.pop_front() {
            self.handle(party, event)?;
        }
        let Some((size, since)) = self.size else {
            // Programs make ids that they never use.
            if self.opened.elapsed() > self.timeout.max(UNUSED_FOR) {
                return Err(Error::new(ErrorKind::Timeout, "the unique id has expired"));
            }
            return Ok(false);
        };
        let (absent, waited) = (size as usize - self.present.len(), since.elapsed());
        let report = || {
            let ranks = (0..size)
                .map(Rank)
                .filter(|rank| !self.present.contains_key(rank));
            format!(
                "{absent} of {size} ranks absent: {}",
                self.names.list(ranks)
            )
        };
        if absent > 0 && waited > self.timeout {
            let message = format!("start-up timed out ({}) with {}", self.limit, report());
            return Err(Error::new(ErrorKind::Timeout, message));
        }
        if absent > 0 && self.warn_after.take_if(|after| waited > *after).is_some() {
            let warning = format!(
                "start-up has waited {waited:.0?}, and goes on with {}",
                report()
            );
            let parties = self.visitors.keys().copied();
            self.board.send(parties, &Message::Overdue(warning));
        }
        Ok(absent == 0)
    }

    fn handle(&mut self, party: Party, event: Event) -> Result<()> {
        let seated = *self.visitors.entry(party).or_default();
        match (event, seated) {
            (
                Event::Heard(Message::Join {
                    version,
                    rank,
                    size,
                    contact,
                    is_host,
                }),
                None,
            ) => {
                let named = format!("{} on host {}", self.names.of(rank), contact.host);
                if let Some(problem) = self.objection(version, rank, size) {
                    return Err(Error::usage(format_args!("{named} {problem}")));
                }
                self.hosted_by
                    .iter()
                    .for_each(|news| self.board.send([party], news));
                self.visitors.insert(party, Some(rank));
                if is_host && self.hosted_by.is_none() {
                    let news = self
                        .hosted_by
                        .insert(Message::HostedBy(rank, contact.host.clone()));
                    self.board.send(self.visitors.keys().copied(), news);
                }
                self.present.insert(rank, contact);
                Ok(())
            }
            (Event::Heard(Message::Names(names)), None) => {
                self.names = names;
                Ok(())
            }
            (Event::Heard(Message::Refused(error)), _) => Err(error),
            (Event::Ended(ending), Some(rank)) => {
                let how = match ending.cause {
                    Cause::Silent => "went silent",
                    Cause::Gone | Cause::Stranger => "exited or gave up",
                };
                let (host, rank) = (&self.present[&rank].host, self.names.of(rank));
                Err(Error::remote(format_args!(
                    "{rank} on host {host} {how} during start-up"
                )))
            }
            _ => Ok(()),
        }
    }

    fn objection(&mut self, version: u16, rank: Rank, size: u32) -> Option<String> {
        let (expected, _) = *self.size.get_or_insert((size, Instant::now()));
        if version != WIRE_VERSION {
            return Some(format!(
                "has wire version {version}, not {WIRE_VERSION}; install one anyccl everywhere"
            ));
        }
        if size != expected || rank.0 >= size {
            return Some(format!(
                "says that there are {size} ranks, but another rank says {expected}"
            ));
        }
        let other = self.present.get(&rank)?;
        Some(format!("has joined already, from host {}", other.host))
    }
}
