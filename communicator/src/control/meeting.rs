//! The meeting point: every rank reports there, and is told where its neighbours listen.

use std::collections::BTreeMap;
use std::time::Duration;

use anyccl_planner::Rank;
use anyccl_process::PerProcess;
use anyccl_socket::{Instant, Interface, Listener};

use super::board::Board;
use super::line::{Cause, Event};
use super::stack::Stack;
use super::{BUILD, Contact, Message, Party, Secret, UniqueId, WIRE_VERSION, Welcome, id, random};
use crate::communicator::Names;
use crate::{Cancel, Error, ErrorKind, Result, Settings, interfaces};

const TICK: Duration = Duration::from_millis(200);
/// How long a meeting point stays open at least, if nobody comes.
const UNUSED_FOR: Duration = Duration::from_secs(3600);
/// How long one that has failed goes on telling latecomers why.
const LINGER: Duration = Duration::from_secs(10);
/// How long one at a fixed address stays open after all ranks of a job without a name have come,
/// or after a clash. Two such jobs that start together show only in that a rank comes twice.
const SECOND_CLAIMS: Duration = Duration::from_secs(1);
/// How long one at a fixed address waits for its own ranks after a caller with another key.
const AFTER_WRONG_KEY: Duration = Duration::from_secs(5);

/// What a meeting point at a fixed address has besides.
pub(super) struct Terms {
    /// That of rank 0. Later meetings may need the address.
    pub cancel: Cancel,
    /// Whether only the ranks of one job know its door.
    pub is_named: bool,
    /// What to do about keys that differ.
    pub advice: String,
}

/// The open meeting points. One at a fixed address may open again before its last thread has ended.
static OPEN: PerProcess<Vec<Party>> = PerProcess::new();

/// Opens a meeting point on a thread of this process.
pub(crate) fn host_meeting(settings: &Settings) -> Result<UniqueId> {
    host_meeting_with(settings, Secret::random()?)
}

pub(crate) fn host_meeting_with(settings: &Settings, secret: Secret) -> Result<UniqueId> {
    host_on(interfaces::usable(settings)?, settings, secret)
}

/// Like [`host_meeting`], for ranks that are all on this host.
pub(crate) fn host_local_meeting(settings: &Settings) -> Result<UniqueId> {
    let loopback = vec![interfaces::loopback(settings)];
    host_on(loopback, settings, Secret::random()?)
}

fn host_on(interfaces: Vec<Interface>, settings: &Settings, secret: Secret) -> Result<UniqueId> {
    let board = Board::open(settings, interfaces, &id::key(&secret, settings), None)?;
    let id = UniqueId::open(board.endpoint(), Stack::own()?.namespace, secret);
    open(board, settings, None).map(|()| id)
}

pub(super) fn is_hosted_here(party: Party) -> bool {
    OPEN.lock().contains(&party)
}

pub(super) fn open(board: Board, settings: &Settings, terms: Option<Terms>) -> Result<()> {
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
        hosts: Vec::new(),
        terms,
        job: None,
        complete: None,
        clash: None,
        wrong_key: None,
    };
    OPEN.lock().push(entry);
    let run = move || {
        meeting.run();
        let mut open = OPEN.lock();
        if let Some(index) = open.iter().position(|&party| party == entry) {
            open.swap_remove(index);
        }
    };
    anyccl_host::spawn("anyccl-meeting", run).map(drop)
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
    /// The visitors that are in this process.
    hosts: Vec<Party>,
    terms: Option<Terms>,
    /// The first rank that has named its job, and that name.
    job: Option<(String, [u8; 8])>,
    /// When the last rank came.
    complete: Option<Instant>,
    /// The first objection to a rank, and when it came.
    clash: Option<(Error, Instant)>,
    /// When a caller with another key was noticed.
    wrong_key: Option<Instant>,
}

impl Meeting {
    fn run(mut self) {
        let cancel = self.terms.as_ref().map(|terms| terms.cancel.clone());
        let is_cancelled = || {
            cancel
                .as_ref()
                .is_some_and(|cancel| cancel.check().is_err())
        };
        let outcome = loop {
            match self.advance() {
                Ok(true) => break self.check_reach().and_then(|()| random()),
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
        let mut parties: Vec<_> = self.visitors.keys().copied().collect();
        // The ranks of this process hear last, since they may end it at once.
        parties.sort_by_key(|party| self.hosts.contains(party));
        self.board.send(parties, refusal);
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
        if let Some((error, since)) = &self.clash {
            let is_over = self.terms.is_none() || since.elapsed() > SECOND_CLAIMS;
            return if is_over {
                Err(error.clone())
            } else {
                Ok(false)
            };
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
        if absent > 0 {
            return self.check_keys().map(|()| false);
        }
        let is_shared = size > 1 && self.terms.as_ref().is_some_and(|terms| !terms.is_named);
        let complete = self.complete.get_or_insert_with(Instant::now);
        Ok(!is_shared || complete.elapsed() > SECOND_CLAIMS)
    }

    /// A caller with another key is most likely an absent rank, which has given up by now.
    fn check_keys(&mut self) -> Result<()> {
        let caller = self.board.door().and_then(Listener::peer_with_wrong_key);
        let Some((terms, caller)) = self.terms.as_ref().zip(caller) else {
            return Ok(());
        };
        let advice = &terms.advice;
        let problem = format!("the keys differ between rank 0 and a caller at {caller}: {advice}");
        let since = self.wrong_key.get_or_insert_with(|| {
            tracing::warn!("{problem}");
            Instant::now()
        });
        match since.elapsed() > AFTER_WRONG_KEY {
            true => Err(Error::remote(problem)),
            false => Ok(()),
        }
    }

    /// A rank that offers only loopback to other hosts would seem to them to have died.
    fn check_reach(&self) -> Result<()> {
        let mut private = self.present.iter().filter(|(_, c)| c.is_private());
        // If any of them is apart from some rank, the first is too.
        let pair = private.next().and_then(|own| {
            let mut all = self.present.iter();
            Some([own, all.find(|(_, c)| c.stack.is_apart_from(&own.1.stack))?])
        });
        let Some(pair) = pair else { return Ok(()) };
        let [own, other] = pair.map(|(&r, c)| format!("{} on host {}", self.names.of(r), c.host));
        Err(Error::usage(format_args!(
            "{own} offers only loopback, which {other} cannot reach; set NCCL_SOCKET_IFNAME there \
             to an interface that the other hosts reach"
        )))
    }

    fn handle(&mut self, party: Party, event: Event) -> Result<()> {
        let seated = *self.visitors.entry(party).or_default();
        match (event, seated) {
            (
                Event::Heard(Message::Join {
                    version,
                    build,
                    job,
                    rank,
                    size,
                    contact,
                    is_host,
                }),
                None,
            ) => {
                self.hosts.extend(is_host.then_some(party));
                let named = format!("{} on host {}", self.names.of(rank), contact.host);
                let problem = self.objection((version, &build), rank, size);
                if let Some(problem) = problem.or_else(|| self.other_job(job?, &named)) {
                    let error = Error::usage(format_args!("{named} {problem}"));
                    self.clash.get_or_insert((error, Instant::now()));
                    return Ok(());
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

    fn objection(&mut self, code: (u16, &str), rank: Rank, size: u32) -> Option<String> {
        let (expected, _) = *self.size.get_or_insert((size, Instant::now()));
        if code != (WIRE_VERSION, BUILD) {
            return Some(format!(
                "runs the build {} of anyccl, and the meeting point {BUILD}, which may plan \
                 differently; install the same anyccl on every host",
                code.1
            ));
        }
        let problem = match size != expected || rank.0 >= size {
            true => format!("says that there are {size} ranks, but another rank says {expected}"),
            false => format!(
                "has joined already, from host {}",
                self.present.get(&rank)?.host
            ),
        };
        Some(match self.terms {
            Some(_) => format!(
                "{problem}; if two jobs meet at port {}, give each its own MASTER_PORT or ANYCCL_JOB",
                self.board.endpoint().port
            ),
            None => problem,
        })
    }
}
