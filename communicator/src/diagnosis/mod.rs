//! Why a communicator is stuck. Each rank keeps a `journal` of its recent calls, and the control
//! threads compare them: a `dispute` finds the rank that made another call, and a `tracker`
//! follows the `trail` from a rank that waits to the one that is late, or back to itself. Nothing
//! here does any I/O but `trace`, and nothing calls a device.

mod balance;
mod calls;
mod dispute;
mod journal;
mod testimony;
mod trace;
mod tracker;
mod trail;

use anyccl_planner::Rank;
pub(crate) use balance::Balance;
pub(crate) use calls::Calls;
use serde::{Deserialize, Serialize};
pub(crate) use trace::{append_trace, trace};
pub(crate) use tracker::{communicators, register};
pub(crate) use trail::Sighting;

use crate::Error;
use crate::communicator::{Condition, Stalled};

/// The control thread's share of it.
#[derive(Default)]
pub(crate) struct Diagnosis {
    dispute: dispute::Dispute,
    tracker: tracker::Tracker,
    remarks: Remarks,
}

/// What one rank tells another about calls.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Remark {
    /// Unasked, whenever it has changed.
    Digest(journal::Digest),
    Summons,
    Testimony(testimony::Testimony),
    /// The sender has made its last call.
    Counts(balance::Counts),
    /// The answer to that, with the sender's own if it has too.
    CountsHeard(Option<balance::Counts>),
    /// The sender waits for the receiver.
    Waiting(journal::Needs),
    /// What keeps the sender from meeting those needs, as far as it knows.
    Trail(Option<trail::Trail>),
}

type Remarks = Vec<(Rank, Remark)>;

impl Diagnosis {
    pub fn hear(&mut self, condition: &Condition, rank: Rank, remark: Remark) {
        match remark {
            Remark::Digest(digest) => self.dispute.hear_digest(rank, digest),
            Remark::Summons => {
                let testimony = self.dispute.testify(condition, rank);
                self.remarks.push((rank, Remark::Testimony(testimony)));
            }
            Remark::Testimony(testimony) => self.dispute.hear_testimony(rank, testimony),
            Remark::Counts(counts) => {
                let answer = condition.balance.lock().hear(rank, counts);
                self.remarks.push((rank, answer));
            }
            Remark::CountsHeard(counts) => condition.balance.lock().hear_answer(rank, counts),
            Remark::Waiting(needs) => {
                // Messages of different sizes may take different links, and so never meet.
                if condition.calls.is_exact() && condition.calls.journal().contradicts(rank, &needs)
                {
                    self.dispute.suspect(rank);
                }
                self.tracker.hear_needs(rank, needs);
            }
            Remark::Trail(trail) => self.tracker.hear_trail(rank, trail),
        }
    }

    /// `peers` are the ranks to which there are lines. Gives the communicator's failure, if this
    /// has found one. With `closing` it does not wait to learn more.
    pub fn advance(
        &mut self,
        condition: &Condition,
        peers: &[Rank],
        stall: Option<Stalled>,
        closing: bool,
    ) -> Option<Error> {
        let (stall, remarks) = (stall.as_ref(), &mut self.remarks);
        condition.balance.lock().tell(remarks);
        let cycle = self.tracker.advance(condition, stall, remarks);
        let odd = self
            .dispute
            .advance(condition, peers, stall, closing, remarks);
        // Ranks that made different calls wait for each other too, but that says less.
        odd.or(cycle.filter(|_| !self.dispute.is_open()))
    }

    pub fn take_remarks(&mut self) -> Remarks {
        std::mem::take(&mut self.remarks)
    }
}

/// `rank 1, rank 4 to rank 9`, of ranks in order.
pub(crate) fn list_ranks(ranks: impl IntoIterator<Item = Rank>) -> String {
    const MOST_RUNS: usize = 32;
    let ranks: Vec<_> = ranks.into_iter().collect();
    let runs = ranks.chunk_by(|a, b| a.0.checked_add(1) == Some(b.0));
    let mut runs: Vec<_> = runs
        .map(|run| match run {
            [first, .., last] if run.len() > 8 => format!("{first} to {last}"),
            _ => run
                .iter()
                .map(Rank::to_string)
                .collect::<Vec<_>>()
                .join(", "),
        })
        .collect();
    if runs.len() > MOST_RUNS {
        runs.splice(MOST_RUNS.., ["and more".into()]);
    }
    if runs.is_empty() {
        "none".into()
    } else {
        runs.join(", ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_runs_of_ranks_are_shortened() {
        let ranks = [0, 2, 3].into_iter().chain(8..4000).map(Rank);
        assert_eq!(
            list_ranks(ranks),
            "rank 0, rank 2, rank 3, rank 8 to rank 3999"
        );
    }
}
