//! The settings that shape plans.

use anyccl_planner::Constraints;
use serde::{Deserialize, Serialize};

use crate::rules::MOST_RULES;
use crate::{Error, Rule, algorithm_lists};

/// The most channels that a policy may ask for.
const MOST_CHANNELS: u32 = 256;
/// The largest chunk that a policy may ask for. A chunk's length travels in 32 bits.
const MOST_CHUNK_BYTES: u64 = 1 << 30;

/// The settings that shape plans. All ranks must have the same.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    /// Reduce by one fixed tree over rank numbers.
    pub reproducible: bool,
    /// The allowed algorithms, as in `ring,tree;allreduce:^tree`. Empty allows all.
    pub algorithms: String,
    /// The number of channels, instead of the cost model's choice. The setting is called `LANES`.
    pub lanes: Option<u32>,
    /// The most bytes in a chunk, instead of the cost model's choice.
    pub chunk_bytes: Option<u64>,
    /// The first of these that matches a pair of ranks says which transports it may use.
    pub rules: Vec<Rule>,
}

impl Policy {
    /// Checks that it makes sense, whatever the ranks are.
    pub fn check(&self) -> Result<(), Error> {
        self.constraints().map(drop)
    }

    /// What the planner must know of it.
    pub(crate) fn constraints(&self) -> Result<Constraints, Error> {
        let lanes = self.lanes.map(u64::from);
        let rules = self.rules.len() as u64;
        check_range("number of lanes", lanes, MOST_CHANNELS.into())?;
        check_range("chunk size", self.chunk_bytes, MOST_CHUNK_BYTES)?;
        check_range("number of rules", Some(rules.max(1)), MOST_RULES as u64)?;
        Ok(Constraints {
            reproducible: self.reproducible,
            algorithms: algorithm_lists::parse(&self.algorithms)?,
            lanes: self.lanes,
            chunk_bytes: self.chunk_bytes,
        })
    }
}

fn check_range(what: &str, value: Option<u64>, most: u64) -> Result<(), Error> {
    match value {
        Some(value) if !(1..=most).contains(&value) => Err(Error::Policy(format!(
            "the {what} is set to {value}, but must be from 1 to {most}"
        ))),
        _ => Ok(()),
    }
}
