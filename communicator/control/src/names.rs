//! The numbers by which users know the ranks of a communicator that is a part of their job.

use serde::{Deserialize, Serialize};

use crate::{Error, Rank, Result};

/// Each rank's number in the whole job. By default that is its number in the communicator.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Names(Vec<Rank>);

/// The most runs of consecutive ranks that a list shows.
const MOST_RUNS: usize = 32;

impl Names {
    /// Fails unless there are `size` different numbers.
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

    /// The number by which users know `rank`.
    pub fn of(&self, rank: Rank) -> Rank {
        self.0.get(rank.index()).copied().unwrap_or(rank)
    }

    /// `rank 1, rank 4 to rank 19`, of ranks in order.
    pub fn list(&self, ranks: impl IntoIterator<Item = Rank>) -> String {
        let ranks = Vec::from_iter(ranks.into_iter().map(|rank| self.of(rank)));
        if ranks.is_empty() {
            return "none".into();
        }
        let runs = ranks.chunk_by(|a, b| a.0.checked_add(1) == Some(b.0));
        let mut runs = Vec::from_iter(runs.map(|run| match run {
            [first, .., last] if run.len() > 8 => format!("{first} to {last}"),
            _ => Vec::from_iter(run.iter().map(Rank::to_string)).join(", "),
        }));
        if runs.len() > MOST_RUNS {
            runs.splice(MOST_RUNS.., ["and more".into()]);
        }
        runs.join(", ")
    }
}

impl FromIterator<Rank> for Names {
    fn from_iter<T: IntoIterator<Item = Rank>>(names: T) -> Self {
        Self(Vec::from_iter(names))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_runs_of_ranks_are_shortened() {
        let ranks = [0, 2, 3].into_iter().chain(8..4000).map(Rank);
        assert_eq!(
            Names::default().list(ranks),
            "rank 0, rank 2, rank 3, rank 8 to rank 3999"
        );
    }
}
