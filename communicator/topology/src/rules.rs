//! Rules that choose transports by the names of hosts.

use std::fmt;

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

/// The most rules in a policy: one for each bit of a [`Matches`].
pub(crate) const MOST_RULES: usize = u128::BITS as usize;

/// The transports for the pairs of ranks whose hosts match. As text it is `A<->B=first,second`
/// between hosts, or `A=first` within one.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    /// A pattern for one rank's host, in lower case, with `*` and `?` as wildcards.
    pub hosts: String,
    /// The same for the other rank, on another host. Without it, the two share a host.
    pub others: Option<String>,
    /// The transports that it allows, best first.
    pub transports: Vec<String>,
}

/// The rules whose patterns one host matches, a bit for each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Matches {
    first: u128,
    second: u128,
    within: u128,
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.hosts)?;
        if let Some(others) = &self.others {
            write!(f, "<->{others}")?;
        }
        write!(f, "={}", self.transports.join(","))
    }
}

impl fmt::Debug for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{self}\"")
    }
}

impl Matches {
    /// There must be at most [`MOST_RULES`] rules.
    pub fn of(host: &str, rules: &[Rule]) -> Self {
        let fits = |pattern: &str| WildMatch::new(pattern).matches(&host.to_lowercase());
        let mut matches = Self::default();
        for (index, rule) in rules.iter().enumerate() {
            let bit = |pattern| u128::from(fits(pattern)) << index;
            match &rule.others {
                Some(others) => {
                    matches.first |= bit(&rule.hosts);
                    matches.second |= bit(others);
                }
                None => matches.within |= bit(&rule.hosts),
            }
        }
        matches
    }

    /// The place of the first rule for a rank of this host and one of `other`.
    pub fn first_with(&self, other: &Self, same_host: bool) -> Option<usize> {
        let bits = match same_host {
            true => self.within,
            false => self.first & other.second | self.second & other.first,
        };
        (bits != 0).then(|| bits.trailing_zeros() as usize)
    }
}
