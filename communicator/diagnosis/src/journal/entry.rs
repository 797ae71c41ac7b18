//! One call in the journal, and the ways in which calls are numbered.

use std::fmt;
use std::time::{Duration, Instant};

use anyccl_control::Members;
use anyccl_planner::{Operation, Selection};
use anyccl_scheduler::Label;
use serde::{Deserialize, Serialize};

use crate::Words;

/// A planned collective, or a message.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub label: Label,
    pub selection: Selection,
    pub place: u16,
    /// Among the planned collectives, the sends to its peer, or the receives from that.
    pub prefix: Prefix,
    /// In each `Series`, if it opens a collective there. Otherwise the count is zero.
    pub in_series: [Prefix; 2],
    pub group: u64,
    /// The chunks that the groups before this one move.
    pub chunks_before: u64,
    pub at: Instant,
    /// How long the caller took, if that is timed.
    pub took: Duration,
}

/// The calls of one sequence up to some point.
#[derive(Clone, Copy, Default)]
pub(crate) struct Prefix {
    /// This is also the number of the last.
    pub count: u64,
    /// A sum over them, so that a call can be taken back.
    pub hash: u64,
}

/// A way to number a rank's collectives that every rank shares.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Series {
    /// It ends at a rank's first exchange of messages, which may stand for an all-to-all.
    All,
    /// All but the all-to-alls.
    Counted,
}

/// A call may yet turn out to be captured, or be taken back, until it is this old.
const SETTLED: Duration = Duration::from_millis(300);

impl Entry {
    /// Its text, with the number by which users know its peer.
    pub fn describe(mut self, members: &Members) -> String {
        if let Operation::Send(peer) | Operation::Receive(peer) = &mut self.label.shape.operation {
            *peer = members.name_of(*peer);
        }
        self.to_string()
    }

    pub fn operation(&self) -> Operation {
        self.label.shape.operation
    }

    pub(super) fn is_settled(&self, now: Instant) -> bool {
        now.saturating_duration_since(self.at) > SETTLED
    }

    /// Stands for the collective that it is a part of, wherever in a sequence that comes.
    pub(super) fn call_hash(&self) -> u64 {
        weight(self.label.hash_of_call(), self.selection, 0)
    }

    pub(super) fn prefix_in(&self, series: Series) -> Option<Prefix> {
        Some(self.in_series[series as usize]).filter(|prefix| prefix.count > 0)
    }

    /// The words for its choice of algorithms, if it has one.
    pub(super) fn limits(&self) -> String {
        match self.selection.bits() == 0 {
            true => String::new(),
            false => format!(" without the algorithms {:#b}", self.selection.bits()),
        }
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", Words(self.label), self.limits())
    }
}

impl Prefix {
    /// Returns itself with the call.
    #[inline]
    pub(super) fn push(&mut self, call: u64, selection: Selection) -> Self {
        self.count += 1;
        self.hash = self.hash.wrapping_add(weight(call, selection, self.count));
        *self
    }

    pub(super) fn pop(&mut self, call: u64, selection: Selection) {
        self.hash = self.hash.wrapping_sub(weight(call, selection, self.count));
        self.count -= 1;
    }
}

impl Series {
    /// In the order of their discriminants. A difference in an earlier one says more.
    pub const EACH: [Self; 2] = [Self::All, Self::Counted];
}

/// What call `number` of a sequence adds to its hash.
#[inline]
fn weight(call: u64, selection: Selection, number: u64) -> u64 {
    let call = call ^ u64::from(selection.bits());
    let mixed =
        (call ^ number.wrapping_mul(0x9e37_79b9_7f4a_7c15)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    (mixed ^ mixed >> 29).wrapping_mul(0x94d0_49bb_1331_11eb)
}
