//! How some of a communicator's ranks agree on a new one without the rest, who may be dead.
//!
//! Each survivor asks the first of them, the *leader*, which answers once all have asked for the
//! same ranks. A rank that gives up withdraws its request, so that all can try again with fewer.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::limits::FOLLOWERS_LEEWAY;
use crate::message::{Message, ShrinkRequest};
use crate::{Error, ErrorKind, Instant, Members, PeerId, Rank, Result, WaitLimits, Welcome};

#[derive(Default)]
pub(super) struct Shrink {
    /// The last request of each rank that takes this one for its leader.
    requests: BTreeMap<Rank, ShrinkRequest>,
    attempt: Option<Attempt>,
    /// How the last attempt ended, until the caller takes that.
    pub outcome: Option<Result<Welcome>>,
    outbox: Vec<(Rank, Message)>,
}

/// This rank's own.
struct Attempt {
    excluded: Vec<Rank>,
    /// In order, so the first is the leader.
    survivors: Vec<Rank>,
    /// Tells the reply to this attempt from one to an earlier.
    listener: PeerId,
    nonce: [u8; 16],
    limits: WaitLimits,
    started: Instant,
    has_warned: bool,
    /// Since when a survivor has been asking for other ranks.
    disagreed: Option<Instant>,
}

/// How long a request for other ranks may stand. Its sender may be about to withdraw it.
const DISAGREEMENT: Duration = Duration::from_secs(2);

impl Shrink {
    pub fn start(
        &mut self,
        request: ShrinkRequest,
        nonce: [u8; 16],
        limits: WaitLimits,
        members: &Members,
        now: Instant,
    ) {
        let survives = |rank: &Rank| request.excluded.binary_search(rank).is_err();
        let attempt = Attempt {
            excluded: request.excluded.clone(),
            survivors: (0..members.size).map(Rank).filter(survives).collect(),
            listener: request.contact.endpoint.id,
            nonce,
            limits,
            started: now,
            has_warned: false,
            disagreed: None,
        };
        let message = Message::ShrinkRequest(Some(request));
        self.outbox.push((attempt.survivors[0], message));
        self.attempt = Some(attempt);
        self.outcome = None;
    }

    pub fn withdraw(&mut self) {
        if let Some(attempt) = self.attempt.take() {
            let message = Message::ShrinkRequest(None);
            self.outbox.push((attempt.survivors[0], message));
        }
    }

    pub fn handle(&mut self, sender: Rank, message: Message) {
        match message {
            Message::ShrinkRequest(Some(request)) => drop(self.requests.insert(sender, request)),
            Message::ShrinkRequest(None) => drop(self.requests.remove(&sender)),
            Message::ShrinkReply(listener, reply)
                if self
                    .attempt
                    .take_if(|own| own.listener == listener)
                    .is_some() =>
            {
                self.outcome = Some(reply);
            }
            _ => {}
        }
    }

    /// Returns the messages for other ranks.
    pub fn advance(&mut self, members: &Members, now: Instant) -> Vec<(Rank, Message)> {
        self.deliver_own(members.rank);
        if let Some(attempt) = &mut self.attempt
            && attempt.survivors[0] == members.rank
            && let Some(replies) = attempt.decide(&self.requests, members, now)
        {
            for (place, rank) in attempt.survivors.iter().enumerate() {
                if let Some(request) = self.requests.remove(rank) {
                    let reply = replies.as_ref().map(|all| all[place].clone());
                    let listener = request.contact.endpoint.id;
                    let message = Message::ShrinkReply(listener, reply.map_err(Error::clone));
                    self.outbox.push((*rank, message));
                }
            }
            self.deliver_own(members.rank);
        }
        if let Some(attempt) = &mut self.attempt
            && let Err(error) = attempt.check(&self.requests, members, now)
        {
            self.withdraw();
            self.deliver_own(members.rank);
            self.outcome = Some(Err(error));
        }
        std::mem::take(&mut self.outbox)
    }

    /// Handles the messages that this rank has sent to itself.
    fn deliver_own(&mut self, own: Rank) {
        let messages = Vec::from_iter(self.outbox.extract_if(.., |(rank, _)| *rank == own));
        for (_, message) in messages {
            self.handle(own, message);
        }
    }
}

impl Attempt {
    /// For the leader: every survivor's welcome once all have asked, or why they never will.
    fn decide(
        &mut self,
        requests: &BTreeMap<Rank, ShrinkRequest>,
        members: &Members,
        now: Instant,
    ) -> Option<Result<Vec<Welcome>>> {
        let asked = || {
            self.survivors
                .iter()
                .map(|rank| requests.get_key_value(rank))
        };
        let odd = (asked().flatten()).find(|(_, request)| request.excluded != self.excluded);
        if let Some((&rank, request)) = odd {
            let list = |ranks: &[Rank]| members.names.read().list(ranks.iter().copied());
            return (now - *self.disagreed.get_or_insert(now) > DISAGREEMENT).then(|| {
                Err(Error::usage(format_args!(
                    "ranks must exclude the same ranks, but {} excludes {}, and {} excludes {}",
                    members.describe(rank),
                    list(&request.excluded),
                    members.describe(members.rank),
                    list(&self.excluded),
                )))
            });
        }
        self.disagreed = None;
        if asked().any(|request| request.is_none()) {
            let is_late = now - self.started > self.limits.timeout;
            return is_late.then(|| Err(self.timed_out(requests, members)));
        }
        let contacts = Vec::from_iter(asked().flatten().map(|(_, each)| each.contact.clone()));
        let places = (0..contacts.len() as u32).map(Rank);
        let welcomes = places.map(|place| Welcome::of(place, &contacts, self.nonce));
        Some(Ok(welcomes.collect()))
    }

    /// Fails if there is no point in waiting for the reply any longer.
    fn check(
        &mut self,
        requests: &BTreeMap<Rank, ShrinkRequest>,
        members: &Members,
        now: Instant,
    ) -> Result<()> {
        // Nobody can finish starting without this rank, so none has a good reason to be gone.
        if let Some(exit) = self.survivors.iter().find_map(|&rank| members.gone(rank)) {
            return Err(members.exit_error(exit.rank, exit.reason));
        }
        let waited = now - self.started;
        if waited > self.limits.timeout.saturating_add(FOLLOWERS_LEEWAY) {
            return Err(self.timed_out(requests, members));
        }
        if waited > self.limits.warn_after && !std::mem::replace(&mut self.has_warned, true) {
            let own = members.name_of(members.rank);
            let absent = self.absent(requests, members);
            tracing::warn!("{own} goes on waiting to shrink; absent: {absent}");
        }
        Ok(())
    }

    fn timed_out(&self, requests: &BTreeMap<Rank, ShrinkRequest>, members: &Members) -> Error {
        let absent = self.absent(requests, members);
        let text = format!("timed out ({}); absent: {absent}", self.limits);
        Error::new(ErrorKind::Timeout, text)
    }

    fn absent(&self, requests: &BTreeMap<Rank, ShrinkRequest>, members: &Members) -> String {
        let leader = self.survivors[0];
        if leader != members.rank {
            return format!("{}, or a rank that it waits for", members.describe(leader));
        }
        let survivors = self.survivors.iter().copied();
        let absent = survivors.filter(|rank| !requests.contains_key(rank));
        members.names.read().list(absent)
    }
}
