//! The algorithms that the policy allows.

use crate::algorithm::{Order, suits};
use crate::algorithms::{ALGORITHMS, MOST_DIRECT_RANKS, algorithm_names};
use crate::instance::Instance;
use crate::{Error, Operation};

/// The operations that an entry may name.
const OPERATIONS: [&str; 5] = [
    "broadcast",
    "reduce",
    "allgather",
    "reducescatter",
    "allreduce",
];

/// Other libraries' algorithms, each with the nearest of ours.
const ALIASES: [(&str, &[&str]); 6] = [
    ("nvls", &["two-shot", "hierarchical", "halving-doubling"]),
    ("nvlstree", &["hierarchical", "tree"]),
    ("collnet", &["hierarchical", "tree"]),
    ("collnetdirect", &["hierarchical", "tree"]),
    ("collnetchain", &["hierarchical", "tree"]),
    ("pat", &["halving-doubling"]),
];

/// The algorithms that one call may use, among those that the policy allows. By default, all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Selection {
    /// One bit for each of `ALGORITHMS`.
    excluded: u32,
    /// The number that [`Topology::revise`](crate::Topology::revise) gave, or zero for none.
    pub(crate) revision: u32,
}

impl Selection {
    pub(crate) fn parse(list: &str) -> Result<Self, Error> {
        let excluded = !List::parse(list).map_err(Error::Policy)?.algorithms;
        Ok(Self {
            excluded,
            revision: 0,
        })
    }

    /// The same, for a plan on that revision of the network.
    #[must_use]
    pub fn on(self, revision: u32) -> Self {
        Self { revision, ..self }
    }

    /// The same number on every rank that made the same selection.
    pub fn bits(self) -> u32 {
        self.excluded
    }

    pub(crate) fn has(self, algorithm: usize) -> bool {
        self.excluded >> algorithm & 1 == 0
    }
}

/// One list for each of `OPERATIONS`.
#[derive(Debug)]
pub(crate) struct Allowed([List; OPERATIONS.len()]);

#[derive(Clone, Copy, Debug)]
struct List {
    /// One bit for each of `ALGORITHMS`.
    algorithms: u32,
    /// Whether it holds even for an operation that none of its algorithms suits.
    strict: bool,
}

impl Allowed {
    /// Reads entries such as `ring,tree;allreduce:^tree`. Only the first may name no operation.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let fail = |why: String| Error::Policy(format!("the ALGO setting is \"{text}\": {why}"));
        let all = List {
            algorithms: u32::MAX,
            strict: true,
        };
        let mut lists = [all; OPERATIONS.len()];
        for (index, entry) in items(text, ';').enumerate() {
            let Some((operation, list)) = entry.split_once(':') else {
                if index > 0 {
                    return Err(fail(format!(
                        "\"{entry}\" must start with an operation and a colon"
                    )));
                }
                lists.fill(List::parse(entry).map_err(fail)?);
                continue;
            };
            let Some(place) = OPERATIONS.iter().position(|known| same(known, operation)) else {
                let known = OPERATIONS.join(", ");
                return Err(fail(format!(
                    "there is no operation \"{operation}\"; use one of {known}"
                )));
            };
            lists[place] = List {
                strict: true,
                ..List::parse(list).map_err(fail)?
            };
        }
        Ok(Self(lists))
    }

    /// Why an algorithm may not serve a call.
    pub fn why_excluded(&self, instance: &Instance) -> Option<&'static str> {
        let cluster = instance.cluster;
        let operation = instance.shape.operation;
        let algorithm = instance.algorithm();
        let must_reproduce = cluster.policy().reproducible && operation.reducer().is_some();
        if cluster.size() == 1 {
            None
        } else if !algorithm.serves(operation) {
            Some("has no form of this operation")
        } else if !self.permits(instance.index, operation) {
            Some("not allowed by the ALGO setting")
        } else if algorithm.is_direct() && cluster.size() > MOST_DIRECT_RANKS {
            Some("too many ranks to link every pair")
        } else if must_reproduce && matches!(instance.order(), Order::ByIslands | Order::Any) {
            Some("not reproducible")
        } else {
            None
        }
    }

    /// Whether the lists allow `ALGORITHMS[algorithm]` for a collective.
    fn permits(&self, algorithm: usize, operation: Operation) -> bool {
        let list = self.0[match operation {
            Operation::Broadcast(_) => 0,
            Operation::Reduce(..) => 1,
            Operation::AllGather => 2,
            Operation::ReduceScatter(_) => 3,
            _ => 4,
        }];
        let listed = |index: usize| list.algorithms >> index & 1 == 1;
        let usable = |index: usize| listed(index) && suits(ALGORITHMS[index], operation);
        listed(algorithm) || !(list.strict || (0..ALGORITHMS.len()).any(usable))
    }
}

impl List {
    fn parse(text: &str) -> Result<Self, String> {
        let excluded = text.trim().strip_prefix('^');
        let names = algorithm_names();
        let bit = |name: &str| Some(1 << names.iter().position(|known| same(known, name))?);
        let mut named = 0;
        for name in items(excluded.unwrap_or(text), ',') {
            if let Some(bit) = bit(name) {
                named |= bit;
            } else if let Some((_, nearest)) = ALIASES.iter().find(|(known, _)| same(known, name)) {
                // Sites exclude these to avoid hardware that no algorithm here uses.
                if excluded.is_none() {
                    named |= nearest.iter().filter_map(|name| bit(name)).sum::<u32>();
                }
            } else {
                let known = names.join(", ");
                return Err(format!(
                    "there is no algorithm \"{name}\"; use some of {known}"
                ));
            }
        }
        Ok(Self {
            algorithms: if excluded.is_some() { !named } else { named },
            strict: excluded.is_some(),
        })
    }
}

fn items(text: &str, separator: char) -> impl Iterator<Item = &str> {
    text.split(separator)
        .map(str::trim)
        .filter(|item| !item.is_empty())
}

/// Compares names without regard to case, hyphens and underscores.
fn same(a: &str, b: &str) -> bool {
    let plain = |name: &str| name.trim().replace(['-', '_'], "").to_ascii_lowercase();
    plain(a) == plain(b)
}
