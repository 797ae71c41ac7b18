//! The numbers by which users know the ranks of a communicator that is a part of their job.

use anyccl_planner::Rank;
use serde::{Deserialize, Serialize};

use crate::diagnosis::list_ranks;
use crate::{Error, Result};

/// Each rank's number in the whole job. By default that is its number in the communicator.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Names(Vec<Rank>);

impl Names {
    pub fn new(numbers: &[u32], size: u32) -> Result<Self> {
        let mut sorted = numbers.to_vec();
        sorted.sort();
        sorted.dedup();
        if [numbers.len(), sorted.len()] != [size as usize; 2] {
            return Err(Error::argument(format_args!(
                "{size} ranks need {size} different numbers, and not {numbers:?}"
            )));
        }
        Ok(numbers.iter().copied().map(Rank).collect())
    }

    pub fn of(&self, rank: Rank) -> Rank {
        self.0.get(rank.index()).copied().unwrap_or(rank)
    }

    /// The planner knows only the numbers within the communicator.
    pub fn apply(&self, mut error: anyccl_planner::Error) -> Error {
        if let anyccl_planner::Error::NoTransport { first, second, .. } = &mut error {
            (*first, *second) = (self.of(*first), self.of(*second));
        }
        error.into()
    }

    pub fn list(&self, ranks: impl IntoIterator<Item = Rank>) -> String {
        list_ranks(ranks.into_iter().map(|rank| self.of(rank)))
    }
}

impl FromIterator<Rank> for Names {
    fn from_iter<T: IntoIterator<Item = Rank>>(names: T) -> Self {
        Self(Vec::from_iter(names))
    }
}
