//! What `anyccl status` shows. The fields' names are those of its JSON.

use serde::Serialize;

use crate::{Counters, Joining, Member, State};

/// Changes when a field of a [`Status`] goes, or changes its meaning.
pub const VERSION: u32 = 1;

/// What `anyccl status` shows.
#[derive(Clone, Debug, Serialize)]
pub struct Status {
    /// [`VERSION`].
    pub version: u32,
    /// In the order of their names.
    pub jobs: Vec<Job>,
    /// The ranks that have no communicator yet.
    pub joining: Vec<Joining>,
    /// Why processes of this host are left out.
    pub problems: Vec<String>,
}

/// Communicators that share processes, directly or through others.
#[derive(Clone, Debug, Serialize)]
pub struct Job {
    /// `ANYCCL_JOB`, or the launcher's name for it.
    pub name: Option<String>,
    /// Those that show the cause of a wait come first, and then the largest.
    pub communicators: Vec<Communicator>,
}

/// All ranks of one communicator.
#[derive(Clone, Debug, Serialize)]
pub struct Communicator {
    /// As in the log.
    pub id: String,
    /// The name that the program has given it.
    pub name: Option<String>,
    /// The ranks that the others wait for, the most awaited first.
    pub stragglers: Vec<Straggler>,
    /// Whether some ranks have been waiting for a while, with no data moving.
    pub stalled: bool,
    /// By rank.
    pub ranks: Vec<RankStatus>,
}

/// What is known of a rank.
#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub enum RankStatus {
    /// It has answered.
    Answered(Box<Counters>),
    /// It has not.
    Absent {
        /// Its number in the communicator.
        rank: u32,
        /// What the others know of it.
        #[serde(flatten)]
        member: Member,
    },
}

/// A rank that others wait for.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Straggler {
    /// Its number in the communicator.
    pub rank: u32,
    /// What shows it.
    pub evidence: Evidence,
    /// The id of another communicator in which it is stalled itself, and which so has the cause.
    pub waits_in: Option<String>,
}

/// What shows that a rank is a straggler.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Evidence {
    /// Ranks are stalled, and their waits lead to it.
    Stall,
    /// A vendor's library hides the waits, but it has made fewer collectives than others.
    FewerCalls,
    /// Of late, a peer has waited for it much more than it has waited itself.
    WaitShare,
}

impl Communicator {
    /// The ranks that have answered.
    pub fn answered(&self) -> impl Iterator<Item = &Counters> + Clone {
        self.ranks.iter().filter_map(RankStatus::counters)
    }

    pub(crate) fn counters(&self, rank: u32) -> Option<&Counters> {
        self.ranks.get(rank as usize)?.counters()
    }
}

impl RankStatus {
    /// What it has answered.
    pub fn counters(&self) -> Option<&Counters> {
        match self {
            Self::Answered(counters) => Some(counters),
            Self::Absent { .. } => None,
        }
    }

    /// What it is doing.
    pub fn state(&self) -> State {
        match self {
            Self::Answered(counters) => counters.state,
            Self::Absent { member, .. } => member.state,
        }
    }

    pub(crate) fn job_rank(&self) -> u32 {
        match self {
            Self::Answered(counters) => counters.job_rank,
            Self::Absent { member, .. } => member.job_rank,
        }
    }

    pub(crate) fn host(&self) -> Option<&str> {
        match self {
            Self::Answered(counters) => Some(&counters.host),
            Self::Absent { member, .. } => member.host.as_deref(),
        }
    }

    pub(crate) fn is_troubled(&self) -> bool {
        let state = self.state();
        matches!(state, State::Failed | State::Lost | State::NotAnswering)
    }
}
