//! How some of a communicator's ranks agree on a new one without the rest, who may be dead.
//!
//! Each survivor asks the first of them, the *leader*, which answers once all have asked for the
//! same ranks. A rank that gives up withdraws its request, so that all can try again with fewer.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::message::{LEEWAY, Message, ShrinkRequest};
use crate::{Contact, Error, ErrorKind, Exit, Instant, Members, Rank, Result, Welcome};

/// One rank's state.
pub struct Shrink {
    /// How the last attempt ended, until the caller takes that.
    pub outcome: Option<Result<Welcome>>,
    members: Arc<Members>,
    /// The last request of each rank that takes this one for its leader.
    requests: BTreeMap<Rank, ShrinkRequest>,
    attempt: Option<Attempt>,
    outbox: Vec<(Rank, Message)>,
}

/// This rank's own.
struct Attempt {
    /// Its listener tells the reply to this attempt from one to an earlier.
    request: ShrinkRequest,
    /// In order, so the first is the leader.
    survivors: Vec<Rank>,
    nonce: [u8; 16],
    started: Instant,
    next_look: Instant,
    has_warned: bool,
    /// Since when a survivor has been asking for other ranks.
    disagreed: Option<Instant>,
}

/// How long a request for other ranks may stand. Its sender may be about to withdraw it.
const DISAGREEMENT: Duration = Duration::from_secs(2);
const LOOK_EVERY: Duration = Duration::from_millis(50);

impl Shrink {
    pub(super) fn new(members: Arc<Members>) -> Self {
        Self {
            outcome: None,
            members,
            requests: BTreeMap::new(),
            attempt: None,
            outbox: Vec::new(),
        }
    }

    /// Starts to agree with all ranks but the `excluded`, which are sorted, on a new communicator.
    /// `contact` is this rank's in that one, and `nonce` is random.
    pub fn start(&mut self, excluded: Vec<Rank>, contact: Contact, nonce: [u8; 16], now: Instant) {
        let mut survivors = Vec::from_iter((0..self.members.size).map(Rank));
        survivors.retain(|rank| excluded.binary_search(rank).is_err());
        let request = ShrinkRequest { excluded, contact };
        self.send(survivors[0], Message::ShrinkRequest(Some(request.clone())));
        self.attempt = Some(Attempt {
            request,
            survivors,
            nonce,
            started: now,
            next_look: now,
            has_warned: false,
            disagreed: None,
        });
    }

    /// Gives the attempt up, so that the ranks can try another.
    pub fn withdraw(&mut self) {
        if let Some(attempt) = self.attempt.take() {
            self.send(attempt.survivors[0], Message::ShrinkRequest(None));
        }
    }

    pub(super) fn handle(&mut self, sender: Rank, message: Message) {
        match message {
            Message::ShrinkRequest(Some(request)) => drop(self.requests.insert(sender, request)),
            Message::ShrinkRequest(None) => drop(self.requests.remove(&sender)),
            Message::ShrinkReply(listener, reply) => {
                let is_own = |own: &mut Attempt| own.request.contact.endpoint.id == listener;
                if self.attempt.take_if(is_own).is_some() {
                    self.outcome = Some(reply);
                }
            }
            _ => {}
        }
    }

    /// Returns the messages for other ranks.
    pub(super) fn advance(&mut self, now: Instant) -> Vec<(Rank, Message)> {
        for (rank, reply) in self.lead(now).unwrap_or_default() {
            if let Some(request) = self.requests.remove(&rank) {
                let listener = request.contact.endpoint.id;
                self.send(rank, Message::ShrinkReply(listener, reply));
            }
        }
        if let Some(error) = self.reason_to_give_up(now) {
            self.withdraw();
            self.outcome = Some(Err(error));
        }
        std::mem::take(&mut self.outbox)
    }

    fn send(&mut self, rank: Rank, message: Message) {
        match rank == self.members.rank {
            true => self.handle(rank, message),
            false => self.outbox.push((rank, message)),
        }
    }

    /// For the leader: each survivor's welcome once all have asked, or why they never will.
    fn lead(&mut self, now: Instant) -> Option<Vec<(Rank, Result<Welcome>)>> {
        let members = &self.members;
        let is_leader = |own: &&mut Attempt| own.survivors[0] == members.rank;
        let own = self.attempt.as_mut().filter(is_leader)?;
        // The requests of a large job come one by one, and each must not cost a look at all.
        if self.requests.len() < own.survivors.len() && now < own.next_look {
            return None;
        }
        own.next_look = now + LOOK_EVERY;
        let survivors = own.survivors.clone().into_iter();
        let request_of = |rank| self.requests.get_key_value(&rank);
        let asked = survivors.clone().filter_map(request_of);
        let odd = (asked.clone()).find(|(_, each)| each.excluded != own.request.excluded);
        own.disagreed = odd.map(|_| own.disagreed.unwrap_or(now));
        let error = if let Some((&rank, request)) = odd {
            own.disagreed.filter(|&since| now - since > DISAGREEMENT)?;
            let list = |ranks: &[Rank]| members.names.read().list(ranks.iter().copied());
            Error::usage(format_args!(
                "ranks must exclude the same ranks, but {} excludes {}, and {} excludes {}",
                members.describe(rank),
                list(&request.excluded),
                members.describe(members.rank),
                list(&own.request.excluded),
            ))
        } else if asked.clone().count() == survivors.len() {
            let contacts = Vec::from_iter(asked.map(|(_, each)| each.contact.clone()));
            let welcomes = (0..)
                .map(Rank)
                .map(Welcome::among(&contacts, own.nonce))
                .map(Ok);
            return Some(survivors.zip(welcomes).collect());
        } else {
            self.timeout(now, Duration::ZERO)?
        };
        Some(survivors.map(|rank| (rank, Err(error.clone()))).collect())
    }

    /// Also warns, once, of a long wait.
    fn reason_to_give_up(&mut self, now: Instant) -> Option<Error> {
        let members = &self.members;
        let own = self.attempt.as_mut()?;
        // Nobody can finish starting without this rank, so none has a good reason to be gone.
        let is_needed = |exit: &Exit| {
            !exit.reason.still_answers() && own.survivors.binary_search(&exit.rank).is_ok()
        };
        let gone = members.exits.lock().values().copied().find(is_needed);
        if let Some(exit) = gone {
            return Some(members.exit_error(exit.rank, exit.reason));
        }
        let is_late = now - own.started > members.settings.warn_after;
        if is_late && !std::mem::replace(&mut own.has_warned, true) {
            let rank = members.name_of(members.rank);
            let absent = self.absent()?;
            tracing::warn!("{rank} goes on waiting to shrink; absent: {absent}");
        }
        self.timeout(now, LEEWAY)
    }

    /// The error, once the attempt is more than `leeway` past its timeout.
    fn timeout(&self, now: Instant, leeway: Duration) -> Option<Error> {
        let settings = &self.members.settings;
        if now <= self.attempt.as_ref()?.started + settings.start_up_timeout() + leeway {
            return None;
        }
        let limit = settings.start_up_limit();
        let text = format!("timed out ({limit}); absent: {}", self.absent()?);
        Some(Error::new(ErrorKind::Timeout, text))
    }

    fn absent(&self) -> Option<String> {
        let survivors = &self.attempt.as_ref()?.survivors;
        if survivors[0] != self.members.rank {
            let leader = self.members.describe(survivors[0]);
            return Some(format!("{leader}, or a rank that it waits for"));
        }
        let absent = survivors.iter().filter(|r| !self.requests.contains_key(r));
        Some(self.members.names.read().list(absent.copied()))
    }
}
