//! What the scheduler asks of whoever knows a communicator's cluster.

use std::ops::Deref;

use crate::{Cluster, LinkClass, Plan, Rank, Selection, Shape, VendorGroups};

/// Plans every call of one communicator, alike on all of its ranks.
pub trait Planner: Deref<Target = Cluster> + Send + Sync {
    /// The part that `rank` plays in a call, by one of some algorithms.
    fn plan_call(&self, shape: &Shape, rank: Rank, among: Selection) -> anyccl_host::Result<Plan>;

    /// The size of each slot of the links of `class` between two ranks, in either direction.
    fn slot_bytes(&self, a: Rank, b: Rank, class: LinkClass) -> u64;

    /// The vendor groups, if a library serves any rank.
    fn vendor_groups(&self) -> Option<&VendorGroups>;
}
