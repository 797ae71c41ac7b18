//! Times the real plans of all ranks, chunk by chunk, on a model of the hardware.

use std::time::Duration;

use anyccl_plan_simulator::Model;
use anyccl_planner::hardware::duration;
use anyccl_planner::{Choice, DataType, Loop, Plan, Shape};
use anyccl_topology::Topology;

/// The most steps in the plans of all ranks, each counted once.
const MOST_STEPS: usize = 6_000_000;
/// About how many steps a run takes before it leaves rounds or stages out.
const STEPS_IN_A_RUN: u64 = 750_000;
/// The fewest stages that show the pace of a long chain.
const FEWEST_STAGES: u64 = 8;
/// The ranks whose plans show how long a call is.
const SAMPLED_RANKS: usize = 16;

/// The outcome of [`simulate`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Simulation {
    /// The name of the algorithm.
    pub algorithm: &'static str,
    /// When the last rank finishes, if all start together.
    pub time: Duration,
    /// Whether the time was extended from runs with fewer rounds or stages.
    pub extrapolated: bool,
}

/// Why a call was not simulated.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SimulationError {
    /// The call has no plan.
    #[error(transparent)]
    Plan(#[from] anyccl_topology::Error),
    /// The plans of this algorithm are too large.
    #[error(
        "the {0} plans of all ranks have more than {MOST_STEPS} steps, which is too many to \
         simulate; rely on the cost model's figure, or simulate fewer ranks"
    )]
    TooManySteps(&'static str),
}

/// Simulates a collective. A call that is too long for that is extended from shorter runs.
pub fn simulate(topology: &Topology, shape: &Shape) -> Result<Simulation, SimulationError> {
    simulate_with_progress(topology, shape, &mut |_| {})
}

/// Like [`simulate`], and tells `progress` what part of the work is done, from 0 to 1.
pub fn simulate_with_progress(
    topology: &Topology,
    shape: &Shape,
    progress: &mut dyn FnMut(f64),
) -> Result<Simulation, SimulationError> {
    let choice = topology.choose(shape)?;
    let sample = topology.ranks().take(SAMPLED_RANKS);
    let sample: Vec<Plan> = sample.map(|rank| choice.plan(rank)).collect();
    let lanes = || sample.iter().flat_map(|plan| &plan.lanes);
    let loops = || lanes().flat_map(|lane| &lane.loops);
    let end = |each: &Loop| each.first_round + each.rounds;
    let rounds = loops().map(end).fold(1, u64::max);
    let window = || lanes().flat_map(|lane| &lane.loops[0].steps);
    let stages = window().fold(0, |most, step| most.max(u64::from(step.stage) + 1));
    let size = u64::from(topology.size());
    let in_a_round = (window().count() as u64 * size / sample.len() as u64).max(1);
    let simulation = |seconds, extrapolated| Simulation {
        algorithm: choice.algorithm(),
        time: duration(seconds),
        extrapolated,
    };
    // Building a model and running it take about as long.
    let mut build = |choice, from: f64, to: f64| {
        let mut progress = |part| progress(from + part * (to - from));
        build(topology, choice, shape.data_type, &mut progress)
    };

    // For a ring over thousands of ranks even one round is too much, so its first stages are timed.
    if stages >= size && in_a_round > 3 * STEPS_IN_A_RUN {
        let first = |stages: u64| choice.first_rounds(1).first_stages(stages as u32);
        let few = (stages * STEPS_IN_A_RUN / in_a_round).max(FEWEST_STAGES);
        let short = build(first(few), 0.0, 0.2)?.seconds(1);
        let long = build(first(2 * few), 0.4, 0.7)?.seconds(1);
        let all = stages.saturating_mul(rounds);
        return Ok(simulation(extend(few, short, long, all), true));
    }

    let few = (STEPS_IN_A_RUN / in_a_round).max(1);
    if rounds <= 3 * few {
        let seconds = build(choice, 0.0, 0.5)?.seconds(u64::MAX);
        return Ok(simulation(seconds, false));
    }
    let model = build(choice.first_rounds(2 * few), 0.0, 0.5)?;
    let (short, long) = std::thread::scope(|scope| {
        let short = scope.spawn(|| model.seconds(few));
        let long = model.seconds(2 * few);
        (short.join().expect("a run does not panic"), long)
    });
    let seconds = extend(few, short, long, rounds);
    Ok(simulation(seconds, true))
}

/// The model of all ranks' plans.
fn build(
    topology: &Topology,
    choice: Choice,
    data_type: DataType,
    progress: &mut dyn FnMut(f64),
) -> Result<Model, SimulationError> {
    let mut model = Model::default();
    for rank in topology.ranks() {
        model.add(topology, rank, &choice.plan(rank), data_type);
        if model.step_count() > MOST_STEPS {
            return Err(SimulationError::TooManySteps(choice.algorithm()));
        }
        progress(f64::from(rank.0 + 1) / f64::from(topology.size()));
    }
    Ok(model)
}

/// The time of `all`, on the line through the times of `few` and of twice as many.
fn extend(few: u64, short: f64, long: f64, all: u64) -> f64 {
    long + (long - short).max(0.0) / few as f64 * all.saturating_sub(2 * few) as f64
}
