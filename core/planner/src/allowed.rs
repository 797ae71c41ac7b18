//! What the settings leave the planner to choose from.

use crate::algorithm::{Order, suits};
use crate::algorithms::{ALGORITHMS, MOST_DIRECT_RANKS};
use crate::instance::Instance;
use crate::{AlgorithmList, Constraints, Operation};

/// The algorithms that one call may use, among those that the constraints allow. By default, all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Selection {
    /// One bit for each of `ALGORITHMS`.
    excluded: u32,
    /// The revision of the network that it is planned on, or zero for none.
    pub revision: u32,
}

impl Selection {
    /// Only the algorithms of `list`.
    pub fn of(list: AlgorithmList) -> Self {
        Self {
            excluded: !list.algorithms,
            revision: 0,
        }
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

impl Instance<'_> {
    /// Why its algorithm may not serve its call.
    pub fn why_excluded(&self) -> Option<&'static str> {
        let cluster = self.cluster;
        let operation = self.shape.operation;
        let algorithm = self.algorithm();
        let must_reproduce = cluster.constraints().reproducible && operation.reducer().is_some();
        if cluster.size() == 1 {
            None
        } else if !algorithm.serves(operation) {
            Some("has no form of this operation")
        } else if !cluster.constraints().permits(self.index, operation) {
            Some("not allowed by the ALGO setting")
        } else if algorithm.is_direct() && cluster.size() > MOST_DIRECT_RANKS {
            Some("too many ranks to link every pair")
        } else if must_reproduce && matches!(self.order(), Order::ByIslands | Order::Any) {
            Some("not reproducible")
        } else {
            None
        }
    }
}

impl Constraints {
    /// Whether the lists allow `ALGORITHMS[algorithm]` for a collective.
    fn permits(&self, algorithm: usize, operation: Operation) -> bool {
        let list = self.algorithms[match operation {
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
