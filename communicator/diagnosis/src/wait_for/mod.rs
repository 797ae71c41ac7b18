//! Follows a wait from rank to rank, to the one that is late or round a cycle.
//!
//! A stalled rank tells the peers that it waits for which of their calls it needs. A peer that has
//! not started them replies with the group that holds it up, followed by its own wait-for chain. A
//! chain keeps its greatest hop, as in Mitchell and Merritt's deadlock detection: the rank that is
//! handed back its own hop is on a cycle.
//!
//! A communicator's groups run in order, so a cycle within one is a proof and does not depend on
//! timing. One through several communicators is not: another thread may yet make the missing call.

mod position;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use position::Position;

use crate::chain::{Blocked, Certainty, Dated, Hop, WaitChain};
use crate::journal::Needs;
use crate::message::{Message, Outbox};
use crate::recorder::Stall;
use crate::{Error, Instant, Rank, Recorder, Snapshot};

#[derive(Default)]
pub(crate) struct Tracker {
    /// The group of this rank's that the chains are about.
    group: Option<u64>,
    asked: Option<Instant>,
    /// Spreads the questions over the peers, when there are many.
    next_peer: usize,
    /// The replies of the peers that this rank waits for.
    chains: BTreeMap<Rank, Dated>,
    /// The peers that wait for this rank.
    waiters: BTreeMap<Rank, Waiter>,
    has_warned: bool,
}

struct Waiter {
    needs: Needs,
    since: Instant,
    /// The last chain that it was sent.
    told: Option<Dated>,
}

/// What one advance knows.
struct View<'a> {
    recorder: &'a Recorder,
    snapshot: &'a Snapshot<'a>,
    position: Position,
}

const ASK_AFTER: Duration = Duration::from_millis(400);
const ASK_EVERY: Duration = Duration::from_secs(1);
const STALE: Duration = Duration::from_secs(3);
const MOST_ASKED: usize = 4;
/// How long a likely cycle may last before it is worth a warning.
const SUSPICIOUS: Duration = Duration::from_secs(3);

impl Tracker {
    pub fn handle_needs(&mut self, rank: Rank, needs: Needs, since: Instant) {
        let told = None;
        self.waiters.insert(rank, Waiter { needs, since, told });
    }

    pub fn handle_chain(&mut self, rank: Rank, chain: Option<WaitChain>, now: Instant) {
        match chain {
            Some(chain) => self.chains.insert(rank, Dated(chain, now)),
            None => self.chains.remove(&rank),
        };
    }

    /// Returns an error for a cycle that is proved.
    pub fn advance(
        &mut self,
        recorder: &Recorder,
        snapshot: &Snapshot,
        stall: Option<&Stall>,
        outbox: &mut Outbox,
    ) -> Option<Error> {
        let now = snapshot.now;
        let stall = stall.filter(|stall| now - stall.since > ASK_AFTER);
        self.waiters.retain(|_, waiter| now - waiter.since < STALE);
        self.chains.retain(|_, chain| chain.age(now) < STALE);
        if stall.is_none() {
            self.group = None;
            self.has_warned = false;
            self.chains.clear();
            *recorder.blocked.lock() = None;
        }
        if stall.is_none() && self.waiters.is_empty() || snapshot.has_failed {
            return None;
        }
        let view = View {
            recorder,
            snapshot,
            position: Position::of(recorder, snapshot, stall.is_some()),
        };
        let cycle = stall.zip(view.position.running.as_ref());
        let cycle = cycle.and_then(|(stall, hop)| {
            self.ask(&view, hop, stall, outbox);
            self.find_cycle(&view, hop, stall)
        });
        self.reply(&view, stall, outbox);
        cycle
    }

    /// Tells some of the peers that this rank waits for what it needs of them, when that is due.
    fn ask(&mut self, view: &View, hop: &Hop, stall: &Stall, outbox: &mut Outbox) {
        let now = view.snapshot.now;
        if self.group.replace(hop.id.group) != Some(hop.id.group) {
            self.chains.clear();
        } else if self.asked.is_some_and(|at| now - at <= ASK_EVERY) {
            return;
        }
        self.asked = Some(now);
        let calls = &view.recorder.calls;
        let is_exact = view.position.is_exact;
        let needs = |peer| match (calls.is_gathering(), is_exact) {
            (true, _) => Needs::of_all_gather(calls.all_gathers()),
            (false, true) => {
                let mut needs =
                    Needs::of_group(&calls.journal(), hop.id.group, peer, hop.is_running);
                let is_fed = needs.send > 0 || needs.collective > 0;
                needs.has_link = is_fed && !view.position.is_connecting;
                needs
            }
            (false, false) => Needs::default(),
        };
        let mut peers = Vec::from_iter(stall.peers.iter().map(|&peer| (peer, needs(peer))));
        // A GPU's later groups are awaited too, but are not what holds it up.
        peers.retain(|(_, needs)| !is_exact || *needs != Needs::default());
        let count = peers.len().min(MOST_ASKED);
        let first = self.next_peer % peers.len().max(1);
        self.next_peer += count;
        peers.rotate_left(first);
        // Those that have sent a chain go first, so that it stays fresh.
        peers.sort_by_key(|(peer, _)| !self.chains.contains_key(peer));
        let asked = peers.into_iter().take(count + self.chains.len().min(1));
        outbox.extend(asked.map(|(peer, needs)| (peer, Message::Waiting(needs))));
    }

    /// Publishes the best chain, and looks whether it leads back to this rank.
    fn find_cycle(&mut self, view: &View, hop: &Hop, stall: &Stall) -> Option<Error> {
        let now = view.snapshot.now;
        let blocked = Blocked {
            hop: hop.clone(),
            chain: self.best(now, |_| true).map(|chain| Dated(chain, now)),
        };
        let (cycle, certainty) = view.recorder.blocked.lock().insert(blocked).cycle()?;
        if certainty == Certainty::Proved && view.position.is_exact {
            return Some(Error::usage(format_args!(
                "{cycle}; make the calls in the same order and the same groups, and group sends with their \
                 receives"
            )));
        }
        if certainty >= Certainty::Likely
            && now - stall.since > SUSPICIOUS
            && !std::mem::replace(&mut self.has_warned, true)
        {
            tracing::warn!(
                "{cycle}; this is a deadlock unless another thread makes one of the calls"
            );
            view.recorder.wants_trace.store(true, Relaxed);
        }
        None
    }

    /// Sends each waiter its chain, if that has changed or is much fresher than the last.
    fn reply(&mut self, view: &View, stall: Option<&Stall>, outbox: &mut Outbox) {
        let now = view.snapshot.now;
        let mut waiters = std::mem::take(&mut self.waiters);
        for (&rank, waiter) in &mut waiters {
            // A rank that has died before its neighbours reached it sends no chain of its own.
            let awaited = stall.map(|stall| stall.peers[0]);
            let awaited = awaited.filter(|&peer| peer != rank && waiter.needs.all_gather > 0);
            let chain = self.chain_for(view, rank, waiter.needs).or_else(|| {
                Some(WaitChain::ending_at(
                    view.recorder.members.describe(awaited?),
                ))
            });
            let is_new = match (&chain, &waiter.told) {
                (Some(new), Some(told @ Dated(old, _))) => {
                    (new.leader, &new.late, new.certainty) != (old.leader, &old.late, old.certainty)
                        || new.age + ASK_EVERY < told.age(now)
                }
                (new, old) => new.is_some() != old.is_some(),
            };
            if is_new {
                waiter.told = chain.clone().map(|chain| Dated(chain, now));
                outbox.push((rank, Message::Chain(chain)));
            }
        }
        self.waiters = waiters;
    }

    /// What keeps this rank from meeting the `needs` of `waiter`.
    fn chain_for(&self, view: &View, waiter: Rank, needs: Needs) -> Option<WaitChain> {
        let Recorder { calls, members, .. } = view.recorder;
        let position = &view.position;
        let now = view.snapshot.now;
        let met = Needs::met(&calls.journal(), position.started, waiter);
        // A group moves no data until it has all of its links.
        let awaits_links = position.is_connecting && needs.has_link && {
            let earlier = Needs::met(&calls.journal(), position.started - 1, waiter);
            needs.send > earlier.send || needs.collective > earlier.collective
        };
        let is_all_gather = needs.all_gather > 0;
        let is_exact = is_all_gather || position.is_exact && needs != Needs::default();
        let lacks_collective = needs.collective > met.collective;
        let is_behind = match is_exact {
            true => {
                lacks_collective
                    || awaits_links
                    || needs.send > met.send
                    || needs.receive > met.receive
                    || needs.all_gather > calls.all_gathers()
            }
            // All that is known is whether this rank waits too.
            false => self.group.is_none(),
        };
        let certainty = |is_proved| match is_proved {
            true => Certainty::Proved,
            false => Certainty::Likely,
        };
        if is_behind {
            let mut chain = match position.running.as_ref().filter(|_| is_exact) {
                Some(hop) => (hop.before(self.best(now, |_| true)))
                    .at_most(certainty(!is_all_gather && !calls.is_gathering())),
                None => through_process(view, false)
                    .unwrap_or_else(|| WaitChain::ending_at(members.describe(members.rank))),
            };
            chain.collective = match lacks_collective {
                true => met.collective + 1,
                false => u64::MAX,
            };
            return Some(chain);
        }
        // Whoever holds this rank up in a call that they share holds up the waiter too.
        let is_proved = is_exact && !is_all_gather;
        let is_shared = |chain: &WaitChain| !is_proved || chain.collective <= needs.collective;
        if let Some(chain) = self.best(now, is_shared) {
            return Some(chain.at_most(certainty(is_proved)));
        }
        let is_queued = position.running.as_ref().is_some_and(|hop| !hop.is_running);
        (is_queued && is_exact).then(|| {
            let mut chain = through_process(view, true)
                .unwrap_or_else(|| WaitChain::ending_in_stream(members.describe(members.rank)));
            chain.collective = needs.collective;
            chain
        })
    }

    /// Of the chains that `count`, the one with the greatest leader, and among those the freshest.
    fn best(&self, now: Instant, count: impl Fn(&WaitChain) -> bool) -> Option<WaitChain> {
        let chains = self.chains.values().filter(|chain| count(&chain.0));
        let best = chains.max_by_key(|chain| (chain.0.leader, Reverse(chain.age(now))))?;
        Some(best.as_of(now))
    }
}

/// The chain through another communicator in which this rank's thread is stalled. `is_queued` says
/// whether the call has been made, and only its stream is behind.
fn through_process(view: &View, is_queued: bool) -> Option<WaitChain> {
    let own = view.recorder;
    let others = (view.snapshot.process)().into_iter();
    let chains = others.filter(|other| other.token != own.token);
    let chains = chains.filter_map(|other| {
        let blocked = other.blocked.lock().clone().filter(|b| b.hop.is_running)?;
        let certainty = match is_queued || other.calls.is_open() || other.calls.is_gathering() {
            true => Certainty::Likely,
            false => Certainty::Possible,
        };
        let rest = blocked.chain.map(|chain| chain.as_of(view.snapshot.now));
        own.has_same_caller(&other)
            .then(|| blocked.hop.before(rest).at_most(certainty))
    });
    chains.max_by_key(|chain| (chain.certainty, chain.leader))
}
