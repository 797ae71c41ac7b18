//! Finds the rank that made another call.
//!
//! Ranks send their neighbours a digest of their collectives all the time, so a disagreement shows
//! even if it never meets on a link, or stalls nobody. A rank that sees one, there or on a link,
//! summons its neighbours' recent calls, and names those that are in the minority.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use anyccl_planner::Rank;
use anyccl_socket::Instant;

use super::journal::{Digest, Testimony};
use super::{Remark, Remarks};
use crate::Error;
use crate::communicator::{Condition, Farewell, Stalled};

#[derive(Default)]
pub(super) struct Dispute {
    /// The number of the digest that each peer was last told, and when any was.
    told: HashMap<Rank, u64>,
    told_at: Option<Instant>,
    /// The peers' digests that this rank has yet to confirm.
    digests: BTreeMap<Rank, Digest>,
    /// What peers said as they left.
    last_words: HashMap<Rank, Testimony>,
    contradicted: Option<Rank>,
    hearing: Option<Hearing>,
    has_found: bool,
    has_warned: bool,
}

struct Hearing {
    since: Instant,
    summoned: Instant,
    witnesses: BTreeMap<Rank, Option<Testimony>>,
    /// Whether a difference is an error. Graphs can make ranks that agree look different.
    is_binding: bool,
}

const DIGEST_EVERY: Duration = Duration::from_millis(250);
/// Shorter than the time for which the others wait for news of why a link broke.
const LONGEST_HEARING: Duration = Duration::from_millis(600);
const SUMMON_EVERY: Duration = Duration::from_millis(150);
const MOST_WITNESSES: usize = 16;
const LAST_WORDS: usize = 16;
/// How long a stall must be for a difference that is not binding to be worth a warning.
const SUSPICIOUS: Duration = Duration::from_secs(2);

impl Dispute {
    pub fn hear_digest(&mut self, rank: Rank, digest: Digest) {
        self.digests.insert(rank, digest);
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
            suspect = suspect.or_else(|| self.compare(condition, stall));
        }
        if let Some((suspect, is_binding)) = suspect
            && self
                .hearing
                .as_ref()
                .is_none_or(|hearing| is_binding && !hearing.is_binding)
        {
            let witnesses = peers.iter().take(MOST_WITNESSES).chain([&suspect]);
            let mut witnesses: BTreeMap<_, _> = witnesses.map(|&rank| (rank, None)).collect();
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

        let finding = self
            .hearing
            .as_mut()?
            .advance(condition, closing, remarks)?;
        let is_binding = self.hearing.take()?.is_binding;
        if !is_binding {
            self.has_warned = true;
            tracing::warn!(
                "{} is stalled, perhaps because {finding}; this counts a captured call once, \
                 however often it is replayed",
                condition.name_of(condition.rank)
            );
            return None;
        }
        self.has_found = true;
        Some(Error::usage(format_args!(
            "{finding}; ranks must agree on the operation, count, type, operator and root of each \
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
        let Some(digest) = condition.calls.digest(None, is_done) else {
            return;
        };
        let untold = peers
            .iter()
            .filter(|&&peer| self.told.insert(peer, digest.number) != Some(digest.number));
        remarks.extend(untold.map(|&peer| (peer, Remark::Digest(digest))));
    }

    /// A peer whose collectives differ from this rank's, and whether that is binding.
    fn compare(&mut self, condition: &Condition, stall: Option<&Stalled>) -> Option<(Rank, bool)> {
        let may_warn = !self.has_warned && stall.is_some_and(|s| s.since.elapsed() > SUSPICIOUS);
        let mut suspect = None;
        self.digests.retain(|&rank, theirs| {
            let Some(own) = condition.calls.digest(Some(theirs.number), false) else {
                return true;
            };
            let is_binding = own.is_exact && theirs.is_exact;
            if own.hash != theirs.hash && (is_binding || may_warn) {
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
    ) -> Option<String> {
        let (own, describe) = (condition.rank, |rank| condition.describe(rank));
        let is_over = closing || self.since.elapsed() > LONGEST_HEARING;
        if !is_over && self.witnesses.values().any(Option::is_none) {
            return None;
        }
        let heard = self
            .witnesses
            .iter()
            .filter_map(|(&rank, t)| Some((rank, t.as_ref()?)));
        let own_testimony = condition.calls.journal().testify(own, usize::MAX);
        let mut all: Vec<_> = heard.clone().chain([(own, &own_testimony)]).collect();
        all.sort_by_key(|&(rank, _)| rank);

        if let Some(number) = first_difference(&all) {
            // Those that have yet to make the call may break a tie.
            let behind =
                heard.filter(|(_, t)| t.collectives.last().is_none_or(|last| last.0 < number));
            let behind: Vec<_> = behind.map(|(rank, _)| (rank, Remark::Summons)).collect();
            if is_over || behind.is_empty() {
                return Some(odd_collective(&all, number, condition));
            }
            if self.summoned.elapsed() > SUMMON_EVERY {
                self.summoned = Instant::now();
                remarks.extend(behind);
            }
            return None;
        }
        let mut messages = heard.filter_map(|(peer, theirs)| {
            let ours = condition.calls.journal().testify(peer, usize::MAX);
            odd_message((peer, theirs), (own, &ours), &describe)
                .or_else(|| odd_message((own, &ours), (peer, theirs), &describe))
        });
        messages.next().or_else(|| {
            let peer = condition
                .disputed()
                .or(self.witnesses.keys().next().copied());
            let peer = peer.map_or("a rank".into(), describe);
            Some(format!(
                "{peer} made another call than {}, and did not say which",
                describe(own)
            ))
        })
    }
}

/// The first collective at which any two of the ranks differ.
fn first_difference(all: &[(Rank, &Testimony)]) -> Option<u64> {
    let mut hashes = HashMap::new();
    let calls = all.iter().flat_map(|(_, testimony)| &testimony.collectives);
    let differing =
        calls.filter(|&&(number, hash, _)| *hashes.entry(number).or_insert(hash) != hash);
    differing.map(|call| call.0).min()
}

fn odd_collective(all: &[(Rank, &Testimony)], number: u64, condition: &Condition) -> String {
    let describe = |rank| condition.describe(rank);
    let mut camps: Vec<(u64, &str, Vec<Rank>)> = Vec::new();
    for (rank, testimony) in all {
        let Some((_, hash, call)) = testimony.collectives.iter().find(|call| call.0 == number)
        else {
            continue;
        };
        match camps.iter_mut().find(|camp| camp.0 == *hash) {
            Some(camp) => camp.2.push(*rank),
            None => camps.push((*hash, call, vec![*rank])),
        }
    }
    camps.sort_by_key(|camp| std::cmp::Reverse(camp.2.len()));
    let ((_, usual, many), (_, odd, few)) = (&camps[0], &camps[camps.len() - 1]);
    let few: Vec<_> = few.iter().map(|&rank| describe(rank)).collect();
    let many = match &many[..] {
        &[only] => describe(only),
        many => format!(
            "ranks {:?}",
            Vec::from_iter(many.iter().map(|&rank| condition.name_of(rank).0))
        ),
    };
    let calls = match odd == usual {
        true => format!("it came before collective {number}, and is no longer known"),
        false => format!("as collective {number} it called {odd}, and not {usual}"),
    };
    format!(
        "{} made another call than {many}: {calls}",
        few.join(" and ")
    )
}

fn odd_message(
    (sender, sent): (Rank, &Testimony),
    (receiver, received): (Rank, &Testimony),
    describe: &dyn Fn(Rank) -> String,
) -> Option<String> {
    let wanted: HashMap<_, _> = received.receives.iter().copied().collect();
    let mut pairs = sent
        .sends
        .iter()
        .filter_map(|(n, bytes)| Some((n, bytes, wanted.get(n)?)));
    let (number, bytes, wanted) = pairs.find(|(_, bytes, wanted)| bytes != wanted)?;
    Some(format!(
        "{} made another call than {}: as message {number} between them it called send of {bytes} \
         bytes, for a receive of {wanted} bytes",
        describe(sender),
        describe(receiver),
    ))
}
