//! Finds the rank that made another call.
//!
//! Ranks send their neighbours a digest of their collectives all the time, so a disagreement shows
//! even if it never meets on a link, or stalls nobody. A rank that sees one, there or on a link,
//! summons its neighbours' recent calls, and names those that are in the minority.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use anyccl_planner::Rank;
use anyccl_socket::Instant;

use super::journal::{Digest, Series};
use super::testimony::{Difference, Testimony, odd_message, unmatched_call};
use super::{Remark, Remarks};
use crate::Error;
use crate::communicator::{Condition, Farewell, Stalled};

#[derive(Default)]
pub(super) struct Dispute {
    /// The number of the digest that each peer was last told, and when any was.
    told: HashMap<(Rank, Series), u64>,
    told_at: Option<Instant>,
    /// The peers' digests that this rank has yet to confirm.
    digests: BTreeMap<(Rank, Series), Digest>,
    /// What peers said as they left.
    last_words: HashMap<Rank, Testimony>,
    contradicted: Option<Rank>,
    hearing: Option<Hearing>,
    has_found: bool,
    has_warned: bool,
    /// When a difference last turned out to be one that replays may explain.
    excused: Option<Instant>,
    /// Whether this rank has long been in a call, and waiting for a peer.
    is_stuck: bool,
}

struct Hearing {
    since: Instant,
    summoned: Instant,
    witnesses: BTreeMap<Rank, Option<Testimony>>,
    /// Whether any difference is an error. Graphs can make ranks that agree look different.
    is_binding: bool,
}

/// What a hearing has found.
struct Finding {
    text: String,
    /// Whether it is an error, whatever the graphs.
    is_certain: bool,
}

const DIGEST_EVERY: Duration = Duration::from_millis(250);
/// Shorter than the time for which the others wait for news of why a link broke.
const LONGEST_HEARING: Duration = Duration::from_millis(600);
const SUMMON_EVERY: Duration = Duration::from_millis(150);
const MOST_WITNESSES: usize = 16;
const LAST_WORDS: usize = 16;
/// How long every rank must have waited, for a difference that replays may explain to be the cause.
const STUCK: Duration = Duration::from_secs(3);
/// The most ranks that are all asked whether they have.
const MOST_RANKS: u32 = 128;

impl Dispute {
    pub fn hear_digest(&mut self, rank: Rank, digest: Digest) {
        self.digests.insert((rank, digest.series), digest);
    }

    pub fn hear_testimony(&mut self, rank: Rank, testimony: Testimony) {
        match &mut self.hearing {
            Some(hearing) => drop(hearing.witnesses.insert(rank, Some(testimony))),
            None => drop(self.last_words.insert(rank, testimony)),
        }
    }

    /// Notes that a peer's messages are not those of this rank.
    pub fn suspect(&mut self, rank: Rank) {
        self.contradicted = Some(rank);
    }

    pub fn testify(&self, condition: &Condition, peer: Rank) -> Testimony {
        let mut testimony = condition.calls.journal().testify(peer, usize::MAX);
        testimony.is_stuck = self.is_stuck;
        testimony
    }

    pub fn is_open(&self) -> bool {
        self.hearing.is_some()
    }

    pub fn advance(
        &mut self,
        condition: &Condition,
        peers: &[Rank],
        stall: Option<&Stalled>,
        closing: bool,
        remarks: &mut Remarks,
    ) -> Option<Error> {
        // A stream that has yet to come to its call is late, and not stuck.
        self.is_stuck = stall.is_some_and(|stall| stall.since.elapsed() > STUCK)
            && (condition.calls.is_open() || condition.links.chunks().2);
        let contradicted = self.contradicted.take().filter(|_| !condition.has_failed());
        let known = condition
            .disputed()
            .or(contradicted)
            .filter(|_| !self.has_found);
        let is_due = self.told_at.is_none_or(|at| at.elapsed() > DIGEST_EVERY);
        let mut suspect = known.map(|peer| (peer, true));
        if closing && condition.farewell() == Some(Farewell::Finished) {
            // It cannot be summoned any more.
            let words =
                |peer| Remark::Testimony(condition.calls.journal().testify(peer, LAST_WORDS));
            remarks.extend(peers.iter().map(|&peer| (peer, words(peer))));
            self.tell(condition, peers, true, remarks);
        } else if is_due && !condition.has_failed() {
            self.told_at = Some(Instant::now());
            self.tell(condition, peers, false, remarks);
            suspect = suspect.or_else(|| self.compare(condition));
        }
        if let Some((suspect, is_binding)) = suspect
            && self
                .hearing
                .as_ref()
                .is_none_or(|hearing| is_binding && !hearing.is_binding)
        {
            let size = condition
                .topology
                .get()
                .map_or(0, |topology| topology.size());
            let asks_all = !is_binding && self.is_stuck && size <= MOST_RANKS;
            let all = (0..size)
                .map(Rank)
                .filter(|&rank| asks_all && rank != condition.rank);
            let witnesses = peers.iter().copied().take(MOST_WITNESSES).chain([suspect]);
            let mut witnesses: BTreeMap<_, _> =
                witnesses.chain(all).map(|rank| (rank, None)).collect();
            remarks.extend(witnesses.keys().map(|&rank| (rank, Remark::Summons)));
            witnesses.extend(
                self.last_words
                    .drain()
                    .map(|(rank, words)| (rank, Some(words))),
            );
            let (since, summoned) = (Instant::now(), Instant::now());
            self.hearing = Some(Hearing {
                since,
                summoned,
                witnesses,
                is_binding,
            });
        }

        let hearing = self.hearing.as_mut()?;
        let Finding { text, is_certain } = hearing.advance(condition, closing, remarks)?;
        let hearing = self.hearing.take()?;
        let is_deadlock = self.is_stuck && hearing.are_all_stuck(condition);
        if !(hearing.is_binding || is_certain || is_deadlock) {
            self.excused = Some(Instant::now());
            if self.is_stuck && !std::mem::replace(&mut self.has_warned, true) {
                tracing::warn!(
                    "{} is stalled, perhaps because {text}; this counts a captured call once, \
                     however often it is replayed",
                    condition.name_of(condition.rank)
                );
            }
            return None;
        }
        self.has_found = true;
        Some(Error::usage(format_args!(
            "{text}; ranks must agree on the operation, count, type, operator and root of each \
             call, and on their order"
        )))
    }

    fn tell(
        &mut self,
        condition: &Condition,
        peers: &[Rank],
        is_done: bool,
        remarks: &mut Remarks,
    ) {
        for series in Series::EACH {
            let Some(digest) = condition.calls.digest(series, None, is_done) else {
                continue;
            };
            let number = digest.number;
            let untold = (peers.iter())
                .filter(|&&peer| self.told.insert((peer, series), number) != Some(number));
            remarks.extend(untold.map(|&peer| (peer, Remark::Digest(digest))));
        }
    }

    /// A peer whose collectives differ from this rank's, and whether that is binding.
    fn compare(&mut self, condition: &Condition) -> Option<(Rank, bool)> {
        let may_ask = (self.excused).is_none_or(|at| self.is_stuck && at.elapsed() > STUCK / 2);
        let mut suspect = None;
        self.digests.retain(|&(rank, series), theirs| {
            let Some(own) = condition.calls.digest(series, Some(theirs.number), false) else {
                return true;
            };
            let is_binding = own.is_exact && theirs.is_exact;
            if own.hash != theirs.hash && (is_binding || may_ask) {
                suspect = suspect.max(Some((is_binding, rank)));
            }
            own.hash != theirs.hash
        });
        suspect.map(|(is_binding, rank)| (rank, is_binding))
    }
}

impl Hearing {
    /// What differs, once there is no more to learn.
    fn advance(
        &mut self,
        condition: &Condition,
        closing: bool,
        remarks: &mut Remarks,
    ) -> Option<Finding> {
        let own = condition.rank;
        let is_over = closing || self.since.elapsed() > LONGEST_HEARING;
        if !is_over && self.witnesses.values().any(Option::is_none) {
            return None;
        }
        let heard = self
            .witnesses
            .iter()
            .filter_map(|(&rank, t)| Some((rank, t.as_ref()?)));
        let testify = |peer| condition.calls.journal().testify(peer, usize::MAX);
        let own_testimony = testify(own);
        let mut all: Vec<_> = heard.clone().chain([(own, &own_testimony)]).collect();
        all.sort_by_key(|&(rank, _)| rank);

        if let Some(difference) = Difference::first(&all) {
            // Those that have yet to make the call may break a tie.
            let behind = heard.filter(|(_, testimony)| !testimony.has_reached(difference));
            let behind: Vec<_> = behind.map(|(rank, _)| (rank, Remark::Summons)).collect();
            if is_over || behind.is_empty() {
                return Some(Finding {
                    text: difference.describe(&all, condition),
                    is_certain: difference.is_beyond_replays(&all),
                });
            }
            if self.summoned.elapsed() > SUMMON_EVERY {
                self.summoned = Instant::now();
                remarks.extend(behind);
            }
            return None;
        }
        let mut messages = heard.filter_map(|(peer, theirs)| {
            let ours = testify(peer);
            odd_message((peer, theirs), (own, &ours), condition)
                .or_else(|| odd_message((own, &ours), (peer, theirs), condition))
        });
        let text = messages.next().or_else(|| self.unreceived(condition));
        let text = text.unwrap_or_else(|| {
            let peer = condition
                .disputed()
                .or(self.witnesses.keys().next().copied());
            let peer = peer.map_or("a rank".into(), |peer| condition.describe(peer));
            let own = condition.describe(own);
            format!("{peer} made another call than {own}, and did not say which")
        });
        let is_certain = false;
        Some(Finding { text, is_certain })
    }

    /// Names the call whose data was never received, if that is what the dispute is over.
    fn unreceived(&self, condition: &Condition) -> Option<String> {
        let (&(sender, receiver), peer) = (condition.unreceived.get()?, condition.disputed()?);
        let ours = condition.calls.journal().testify(peer, usize::MAX);
        let theirs = self
            .witnesses
            .get(&peer)
            .cloned()
            .flatten()
            .unwrap_or_default();
        let call = match sender == peer {
            true => unmatched_call(&theirs, &ours),
            false => unmatched_call(&ours, &theirs),
        };
        Some(format!(
            "{} called {}, whose data {} never received",
            condition.describe(sender),
            call.unwrap_or_else(|| "a collective or a send".into()),
            condition.describe(receiver),
        ))
    }

    /// Whether every other rank waits too, so that none is merely late.
    fn are_all_stuck(&self, condition: &Condition) -> bool {
        let stuck = self
            .witnesses
            .values()
            .flatten()
            .filter(|each| each.is_stuck);
        let size = condition.topology.get().map(|topology| topology.size());
        size == Some(stuck.count() as u32 + 1)
    }
}
