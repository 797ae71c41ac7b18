//! Ranks can reduce 8-bit floats together only if those have one format on all their devices.

use anyccl_host::Float8;
use anyccl_planner::Rank;

use super::Condition;
use crate::{Error, Result};

/// `ranks` gives each rank's device plugin and format. The error is for such reductions only.
pub(super) fn compare(condition: &Condition, ranks: &[(String, Float8)]) -> Result<()> {
    let first_with = |wanted| {
        let mut ranks = (0..).map(Rank).zip(ranks);
        ranks.find_map(|(rank, (plugin, format))| (*format == wanted).then_some((rank, plugin)))
    };
    match (first_with(Float8::Fnuz), first_with(Float8::Ocp)) {
        (Some((one, plugin)), Some((other, _))) => Err(Error::argument(format_args!(
            "cannot reduce 8-bit floats, which are FNUZ on {} and OCP on {}; reduce them in 16 \
             bits, or set ANYCCL_{}_FP8=ocp if all ranks' data is OCP",
            condition.describe(one),
            condition.describe(other),
            plugin.to_uppercase(),
        ))),
        _ => Ok(()),
    }
}
