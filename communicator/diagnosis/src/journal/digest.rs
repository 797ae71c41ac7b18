//! The summary of its collectives that a rank sends its neighbours.

use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::{Calls, Entry, Series};

/// Stands for all of a rank's collectives up to one.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Digest {
    pub series: Series,
    pub number: u64,
    pub hash: u64,
    /// As [`Calls::is_exact`].
    pub is_exact: bool,
}

impl Digest {
    /// That of collective `number`, or else of the last one, among those that have settled by `now`.
    /// Without `now`, all count.
    pub fn of(
        calls: &Calls,
        series: Series,
        number: Option<u64>,
        now: Option<Instant>,
    ) -> Option<Self> {
        let journal = calls.journal();
        let is_settled = |entry: &&Entry| now.is_none_or(|now| entry.is_settled(now));
        // This spares the caller, who needs the lock, a search of all entries.
        let is_used = journal.prefixes.series[series as usize].count > 0;
        (journal.entries.front()).filter(|entry| is_used && is_settled(entry))?;
        let settled = journal.entries.iter().rev().filter(is_settled);
        let mut prefixes = settled.filter_map(|entry| entry.prefix_in(series));
        let prefix = prefixes.find(|prefix| number.is_none_or(|number| prefix.count <= number))?;
        (number.is_none_or(|number| number == prefix.count)).then(|| Self {
            series,
            number: prefix.count,
            hash: prefix.hash,
            is_exact: calls.is_exact(),
        })
    }
}
