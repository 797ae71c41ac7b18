//! Rules that choose transports by the names of hosts.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use crate::Error;

/// The most rules in a policy: one for each bit of a [`Matches`].
pub(crate) const MOST_RULES: usize = u128::BITS as usize;

/// The transports for the pairs of ranks whose hosts match. As text it is `A<->B=first,second`
/// between hosts, or `A=first` within one.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    hosts: String,
    /// Without it, the rule is for ranks that share a host.
    others: Option<String>,
    transports: Vec<String>,
}

/// The rules whose patterns one host matches, a bit for each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Matches {
    first: u128,
    second: u128,
    within: u128,
}

impl Rule {
    /// A rule for pairs with one rank on a host that matches `hosts`, and the other on another host
    /// that matches `others`, or on the same host if there is no `others`.
    pub fn new(hosts: &str, others: Option<&str>, transports: &[&str]) -> Result<Self, Error> {
        let transports = transports.iter().map(|name| match name.trim() {
            name if is_plugin_name(name) => Ok(name.to_lowercase()),
            name => Err(Error::Policy(format!("{name:?} is not a transport's name"))),
        });
        let transports = transports.collect::<Result<Vec<_>, _>>()?;
        if transports.is_empty() {
            return Err(Error::Policy("a rule needs at least one transport".into()));
        }
        let hosts = pattern(hosts)?;
        let others = others.map(pattern).transpose()?;
        // The two sides are alike, so ranks that list them in another order still agree.
        let (hosts, others) = match others {
            Some(others) if others < hosts => (others, Some(hosts)),
            others => (hosts, others),
        };
        Ok(Self {
            hosts,
            others,
            transports,
        })
    }

    /// The transports that it allows, best first.
    pub fn transports(&self) -> &[String] {
        &self.transports
    }
}

impl FromStr for Rule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let Some((hosts, transports)) = text.split_once('=') else {
            return Err(Error::Policy(format!(
                "{text:?} is not a rule of the form HOSTS<->HOSTS=TRANSPORT,TRANSPORT"
            )));
        };
        let transports = transports.split(',').filter(|name| !name.trim().is_empty());
        let transports: Vec<_> = transports.collect();
        match hosts.split_once("<->") {
            Some((hosts, others)) => Self::new(hosts, Some(others), &transports),
            None => Self::new(hosts, None, &transports),
        }
    }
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

/// Refuses what would silently match nothing, such as Slurm's `node[1-4]`.
fn pattern(text: &str) -> Result<String, Error> {
    let text = text.trim();
    let strange = |c: char| c.is_whitespace() || "[]{}()<>,;=^$|\\".contains(c);
    if text.is_empty() || text.contains(strange) {
        return Err(Error::Policy(format!(
            "{text:?} is not a host pattern; give one name, with `*` for any text and `?` for any \
             character"
        )));
    }
    Ok(text.to_lowercase())
}

/// Whether a plugin can have this name, which becomes part of a symbol.
pub fn is_plugin_name(name: &str) -> bool {
    let fits = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_');
    !name.is_empty() && name.chars().all(fits)
}
