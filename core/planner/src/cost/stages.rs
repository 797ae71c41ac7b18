//! Times one window stage by stage, where hops differ too much to take each for the slowest.

use std::collections::BTreeMap;

use super::hardware::{self, Time};
use super::profile::{Hop, Stages};
use crate::Rank;
use crate::instance::Instance;

/// The stages of the first channel, as `ranks` see them. A chain of chunks passes each stage once at
/// most, so none takes longer than their sum.
pub(super) fn stages(instance: &Instance, ranks: impl Iterator<Item = Rank>) -> Stages {
    let (cluster, data_type) = (instance.cluster, instance.shape.data_type);
    let mut stages = BTreeMap::<_, Hop>::new();
    for rank in ranks {
        let lanes = instance.describe(rank, 0, instance.span()).lanes;
        for (role, lane) in lanes.iter().enumerate() {
            for steps in lane.steps.chunk_by(|a, b| a.stage == b.stage) {
                let hop = stages.entry((role, steps[0].stage)).or_default();
                let mut work = Time::default();
                for step in steps {
                    work += hardware::work(cluster, rank, step, data_type, &mut |_, _| {});
                    for ((key, _), operand) in step.link_operands().filter(|&((_, sends), _)| sends)
                    {
                        let bytes = step.count * operand.element_bytes(data_type);
                        let mut slowest = 0.0;
                        let mut charge = |_, time: Time| slowest = time.moving.max(slowest);
                        let time =
                            hardware::transfer(cluster, rank, key.peer, 0, bytes, &mut charge);
                        let moving = time.moving.max(slowest);
                        hop.link = hop.link.max(Time { moving, ..time });
                        hop.latency = hop
                            .latency
                            .max(hardware::latency(cluster, rank, key.peer, 0));
                    }
                }
                hop.step = hop.step.max(work);
            }
        }
    }
    let mut sum = Hop::default();
    for hop in stages.values() {
        sum.step += hop.step;
        sum.link += hop.link;
        sum.latency += hop.latency;
    }
    let units = instance.span().units() as f64;
    sum.step.moving /= units;
    sum.link.moving /= units;
    let hops = stages.values().filter(|hop| hop.latency > 0.0).count() as u32;
    Stages { sum, hops }
}
