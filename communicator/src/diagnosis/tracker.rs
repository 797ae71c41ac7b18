//! Follows a wait from rank to rank, to the one that is late or round a cycle.
//!
//! A stalled rank tells the peers that it waits for which of their calls it needs. A peer that has
//! not started them answers with the group that holds it up, followed by its own trail. A trail
//! keeps only its greatest hop, as in Mitchell and Merritt's deadlock detection: the rank that is
//! handed back its own hop is on a cycle.
//!
//! A communicator's groups run in order, so a cycle within one is a proof and does not depend on
//! timing. One through several communicators is not: another thread may yet make the missing call.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyccl_planner::Rank;
use anyccl_process::PerProcess;
use anyccl_socket::Instant;

use super::journal::Needs;
use super::trail::{Certainty, Hop, Sighting, Trail};
use super::{Remark, Remarks};
use crate::Error;
use crate::communicator::{Condition, Stalled};

#[derive(Default)]
pub(super) struct Tracker {
    /// The group that the trails are of.
    group: Option<u64>,
    asked: Option<Instant>,
    /// Spreads the questions over the peers, when there are many.
    turn: usize,
    trails: HashMap<Rank, (Trail, Instant)>,
    askers: BTreeMap<Rank, Asker>,
    has_warned: bool,
}

struct Asker {
    needs: Needs,
    since: Instant,
    /// What it was last told, and when that was news.
    told: Option<(Trail, Instant)>,
}

/// Where this rank's calls have come to.
struct Place {
    /// The first group that has not ended.
    running: Option<Hop>,
    /// That group, or else the last one.
    started: u64,
    /// Whether the journal can tell.
    is_exact: bool,
    /// Whether the running group is still making its links, and so has sent nothing.
    is_connecting: bool,
}

const ASK_AFTER: Duration = Duration::from_millis(400);
const ASK_EVERY: Duration = Duration::from_secs(1);
const STALE: Duration = Duration::from_secs(3);
const MOST_ASKED: usize = 4;
/// How long a likely cycle may last before it is worth a warning.
const SUSPICIOUS: Duration = Duration::from_secs(3);

/// Every communicator of this process.
static CONDITIONS: PerProcess<Vec<Weak<Condition>>> = PerProcess::new();

pub(crate) fn register(condition: &Arc<Condition>) {
    let mut all = CONDITIONS.lock();
    all.retain(|other| other.strong_count() > 0);
    all.push(Arc::downgrade(condition));
}

pub(crate) fn communicators() -> Vec<Arc<Condition>> {
    CONDITIONS.lock().iter().filter_map(Weak::upgrade).collect()
}

impl Tracker {
    pub fn hear_needs(&mut self, rank: Rank, needs: Needs) {
        let (since, told) = (Instant::now(), None);
        self.askers.insert(rank, Asker { needs, since, told });
    }

    pub fn hear_trail(&mut self, rank: Rank, trail: Option<Trail>) {
        match trail {
            Some(trail) => self.trails.insert(rank, (trail, Instant::now())),
            None => self.trails.remove(&rank),
        };
    }

    /// Gives an error for a cycle that is proved.
    pub fn advance(
        &mut self,
        condition: &Condition,
        stall: Option<&Stalled>,
        remarks: &mut Remarks,
    ) -> Option<Error> {
        let stall = stall.filter(|stall| stall.since.elapsed() > ASK_AFTER);
        self.askers.retain(|_, asker| asker.since.elapsed() < STALE);
        self.trails
            .retain(|_, (trail, at)| trail.age.saturating_add(at.elapsed()) < STALE);
        if stall.is_none() {
            (self.group, self.asked, self.has_warned) = (None, None, false);
            self.trails.clear();
            *condition.sighting.lock() = None;
        }
        if stall.is_none() && self.askers.is_empty() || condition.has_failed() {
            return None;
        }
        let place = Place::of(condition, stall.is_some());
        let cycle = stall.and_then(|stall| self.follow(condition, &place, stall, remarks));

        let mut askers = std::mem::take(&mut self.askers);
        for (&rank, asker) in &mut askers {
            let trail = self.answer(condition, &place, rank, asker.needs);
            // A rank that has died before its neighbours reached it leaves no trail of its own.
            let awaited = stall
                .filter(|_| asker.needs.exchange > 0)
                .map(|stall| stall.peers[0]);
            let awaited = awaited.filter(|&peer| peer != rank);
            let trail = trail.or_else(|| Some(Trail::ending_at(condition.describe(awaited?))));
            let is_news = match (&trail, &asker.told) {
                (Some(new), Some((old, at))) => {
                    (new.leader, &new.late, new.certainty) != (old.leader, &old.late, old.certainty)
                        || new.age + ASK_EVERY < old.age + at.elapsed()
                }
                (new, old) => new.is_some() != old.is_some(),
            };
            if is_news {
                asker.told = trail.clone().map(|trail| (trail, Instant::now()));
                remarks.push((rank, Remark::Trail(trail)));
            }
        }
        self.askers = askers;
        cycle
    }

    /// Asks the peers that this rank waits for, and looks at what they have answered.
    fn follow(
        &mut self,
        condition: &Condition,
        place: &Place,
        stall: &Stalled,
        remarks: &mut Remarks,
    ) -> Option<Error> {
        let hop = place.running.as_ref()?;
        if self.group.replace(hop.id.1) != Some(hop.id.1) {
            self.asked = None;
            self.trails.clear();
        }
        if self.asked.is_none_or(|at| at.elapsed() > ASK_EVERY) {
            self.asked = Some(Instant::now());
            let (exchange, is_exchanging) = condition.calls.exchanges();
            let needs = |peer| match (is_exchanging, place.is_exact) {
                (true, _) => Needs::of_exchange(exchange),
                (false, true) => {
                    let journal = condition.calls.journal();
                    let mut needs = journal.needs(hop.id.1, peer, hop.is_running);
                    needs.has_link = needs.send > 0 && !place.is_connecting;
                    needs
                }
                (false, false) => Needs::default(),
            };
            let mut peers: Vec<_> = stall
                .peers
                .iter()
                .map(|&peer| (peer, needs(peer)))
                .collect();
            // A GPU's later groups are awaited too, but are not what holds it up.
            peers.retain(|(_, needs)| !place.is_exact || *needs != Needs::default());
            let (first, count) = (self.turn % peers.len().max(1), peers.len().min(MOST_ASKED));
            peers.rotate_left(first);
            // Those that have shown a trail go first, so that it stays fresh.
            peers.sort_by_key(|(peer, _)| !self.trails.contains_key(peer));
            self.turn += count;
            let questions = peers
                .into_iter()
                .map(|(peer, needs)| (peer, Remark::Waiting(needs)));
            remarks.extend(questions.take(count + self.trails.len().min(1)));
        }

        let trail = self.best(|_| true);
        let sighting = Sighting {
            hop: hop.clone(),
            trail: trail.map(|t| (t, Instant::now())),
        };
        let cycle = sighting.cycle();
        *condition.sighting.lock() = Some(sighting);
        let (cycle, certainty) = cycle?;
        if certainty == Certainty::Proved && place.is_exact {
            return Some(Error::usage(format_args!(
                "{cycle}; make the calls in the same order, or put sends and receives in one group"
            )));
        }
        if certainty >= Certainty::Likely
            && stall.since.elapsed() > SUSPICIOUS
            && !std::mem::replace(&mut self.has_warned, true)
        {
            tracing::warn!(
                "{cycle}; this is a deadlock unless another thread makes one of the calls"
            );
            condition.trace();
        }
        None
    }

    /// What keeps this rank from meeting the `needs` of `asker`.
    fn answer(
        &self,
        condition: &Condition,
        place: &Place,
        asker: Rank,
        needs: Needs,
    ) -> Option<Trail> {
        let mut started = condition.calls.journal().started(place.started, asker);
        if place.is_connecting && needs.has_link {
            let earlier = condition.calls.journal().started(place.started - 1, asker);
            started.send = earlier.send;
        }
        let name = || condition.describe(condition.rank);
        let is_exchange = needs.exchange > 0;
        let is_exact = is_exchange || place.is_exact && needs != Needs::default();
        let lacks_collective = needs.collective > started.collective;
        let is_behind = match is_exact {
            true => {
                lacks_collective
                    || needs.send > started.send
                    || needs.receive > started.receive
                    || needs.exchange > condition.calls.exchanges().0
            }
            // All that is known is whether this rank waits too.
            false => self.group.is_none(),
        };
        let is_queued = place.running.as_ref().is_some_and(|hop| !hop.is_running);
        if !is_behind {
            // Whoever holds this rank up in a call that they share holds up the asker too.
            let counts = |t: &Trail| !is_exact || is_exchange || t.collective <= needs.collective;
            let shared = self
                .best(counts)
                .map(|trail| match is_exact && !is_exchange {
                    true => trail,
                    false => trail.at_most(Certainty::Likely),
                });
            // The call has been made, but its stream has not come to it.
            let queued = || {
                let trail = elsewhere(condition, true);
                let mut trail = trail.unwrap_or_else(|| Trail::ending_in_stream(name()));
                trail.collective = needs.collective;
                trail
            };
            return shared.or_else(|| (is_queued && is_exact).then(queued));
        }

        let mut trail = match place.running.as_ref().filter(|_| is_exact) {
            Some(hop) => {
                let is_ordered = !is_exchange && !condition.calls.exchanges().1;
                let certainty = if is_ordered {
                    Certainty::Proved
                } else {
                    Certainty::Likely
                };
                hop.before(self.best(|_| true)).at_most(certainty)
            }
            None => elsewhere(condition, false).unwrap_or_else(|| Trail::ending_at(name())),
        };
        trail.collective = if lacks_collective {
            started.collective + 1
        } else {
            u64::MAX
        };
        Some(trail)
    }

    /// The trail with the greatest leader, and among those the freshest, as of now.
    fn best(&self, counts: impl Fn(&Trail) -> bool) -> Option<Trail> {
        let trails = self
            .trails
            .values()
            .filter(|(trail, _)| counts(trail))
            .map(Trail::aged);
        trails.max_by_key(|trail| (trail.leader, std::cmp::Reverse(trail.age)))
    }
}

impl Place {
    fn of(condition: &Condition, is_stalled: bool) -> Self {
        let calls = &condition.calls;
        let (moved, demanded, is_stirring) = condition.links.chunks();
        let (is_open, is_exchanging) = (calls.is_open(), calls.exchanges().1);
        let is_busy = is_open || moved < demanded;
        let journal = calls.journal();
        let last = journal.last_group();
        let found = journal
            .group_at(moved)
            .filter(|_| is_busy && calls.is_exact());
        // A vendor's library has a part in the calls, which then no longer follow the chunks.
        let is_exact =
            calls.is_exact() && condition.tie.get().is_none() && found.is_some() == is_busy;
        let (group, before) = found.filter(|_| is_exact).unwrap_or((last, 0));
        let mut entries = journal.calls_of(group);
        let first = entries
            .next()
            .map(|entry| entry.named(|rank| condition.name_of(rank)));
        let call = match (first, entries.count()) {
            _ if is_exchanging => "the making of a communicator".into(),
            (Some(first), 0) if is_exact => first,
            (Some(first), more) if is_exact => format!("a group of {first} and {more} more"),
            _ => "a call".into(),
        };
        drop(journal);
        // A stream may not have come to its group yet.
        let is_running = is_open && group == last || is_exchanging || moved > before || is_stirring;
        let running =
            (is_exact && is_busy || is_exchanging || !is_exact && is_stalled).then(|| Hop {
                name: condition.describe(condition.rank),
                call: format!("{call} on communicator {}", condition.name),
                id: (condition.token, group),
                is_running,
            });
        Self {
            running,
            started: group,
            is_connecting: is_exact && is_open && group == last && demanded == before,
            is_exact,
        }
    }
}

/// The trail through another communicator in which this rank's thread is stalled. `is_queued` says
/// whether the call has been made, and only its stream is behind.
fn elsewhere(condition: &Condition, is_queued: bool) -> Option<Trail> {
    let all = communicators();
    let thread = condition.calls.journal().thread;
    let trails = all
        .iter()
        .filter(|other| other.token != condition.token)
        .filter_map(|other| {
            let sighting = other.sighting.lock().clone().filter(|s| s.hop.is_running)?;
            let is_one_actor = other.calls.journal().thread == thread
                || condition.is_alone_in_process() && other.is_alone_in_process();
            let is_held = is_queued || other.calls.is_open() || other.calls.exchanges().1;
            let certainty = if is_held {
                Certainty::Likely
            } else {
                Certainty::Possible
            };
            let trail = sighting
                .hop
                .before(sighting.trail.as_ref().map(Trail::aged));
            is_one_actor.then(|| trail.at_most(certainty))
        });
    trails.max_by_key(|trail| (trail.certainty, trail.leader))
}
