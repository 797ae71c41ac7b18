//! Times the real plans of all ranks, chunk by chunk, on a model of the hardware.

use std::time::Duration;

use anyccl_planner::model::{Model, duration};
use anyccl_planner::{Choice, DataType, Rank, Shape, Topology};

/// The most steps in the plans of all ranks, each counted once.
const MOST_STEPS: usize = 6_000_000;
/// About how many steps a run takes before it leaves rounds or stages out.
const STEPS_IN_A_RUN: u64 = 750_000;
/// The fewest stages that show the pace of a long chain.
const FEWEST_STAGES: u64 = 8;

/// The outcome of [`simulate`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Simulation {
    /// The name of the algorithm.
    pub algorithm: &'static str,
    /// When the last rank finishes, if all start together.
    pub time: Duration,
    /// The steps that all ranks take together. If stages were left out, rank 0 stands for all.
    pub steps: u64,
    /// Whether the time was extended from runs with fewer rounds or stages.
    pub extrapolated: bool,
}

/// Why a call was not simulated.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SimulationError {
    /// The call has no plan.
    #[error(transparent)]
    Plan(#[from] anyccl_planner::Error),
    /// The plans of this algorithm are too large.
    #[error(
        "the {0} plans of all ranks have more than {MOST_STEPS} steps, which is too many to \
         simulate; rely on the cost model's figure, or simulate fewer ranks"
    )]
    TooManySteps(&'static str),
}

/// Simulates a collective. A call that is too long for that is extended from shorter runs.
pub fn simulate(topology: &Topology, shape: &Shape) -> Result<Simulation, SimulationError> {
    let choice = topology.choose(shape)?;
    let first = choice.plan(Rank(0));
    let window = || first.lanes.iter().flat_map(|lane| &lane.loops[0].steps);
    let stages = window().fold(0, |most, step| most.max(u64::from(step.stage) + 1));
    let size = u64::from(topology.size());
    let in_a_round = window().count() as u64 * size;
    let simulation = |seconds, steps, extrapolated| Simulation {
        algorithm: first.algorithm,
        time: duration(seconds),
        steps,
        extrapolated,
    };

    // For a ring over thousands of ranks even one round is too much, so its first stages are timed.
    if stages >= size && in_a_round > 3 * STEPS_IN_A_RUN {
        let time = |stages: u64| {
            let shortened = choice.first_stages(stages as u32);
            build(topology, shortened, shape.data_type, 1).map(|model| model.seconds(1))
        };
        let loops = || first.lanes.iter().flat_map(|lane| &lane.loops);
        let rounds = loops().fold(1, |most, each| most.max(each.first_round + each.rounds));
        let taken = loops().map(|each| each.rounds.saturating_mul(each.steps.len() as u64));
        let steps = taken.fold(0, u64::saturating_add).saturating_mul(size);
        let few = (stages * STEPS_IN_A_RUN / in_a_round).max(FEWEST_STAGES);
        let all = stages.saturating_mul(rounds);
        let seconds = extend(few, time(few)?, time(2 * few)?, all);
        return Ok(simulation(seconds, steps, true));
    }

    let model = build(topology, choice, shape.data_type, usize::MAX)?;
    let time = |rounds| model.seconds(rounds);
    let taken = model
        .loops()
        .map(|(rounds, steps)| rounds.saturating_mul(steps));
    let steps = taken.fold(0, u64::saturating_add);
    let rounds = model.loops().map(|(rounds, _)| rounds).fold(1, u64::max);
    let few = (STEPS_IN_A_RUN / model.step_count() as u64).max(2);
    Ok(match rounds > 3 * few {
        true => simulation(extend(few, time(few), time(2 * few), rounds), steps, true),
        false => simulation(time(rounds), steps, false),
    })
}

/// The model of all ranks' plans, with at most `loops` in a lane.
fn build(
    topology: &Topology,
    choice: Choice,
    data_type: DataType,
    loops: usize,
) -> Result<Model, SimulationError> {
    let mut model = Model::default();
    for rank in topology.ranks() {
        let mut plan = choice.plan(rank);
        for lane in &mut plan.lanes {
            lane.loops.truncate(loops);
        }
        model.add(topology, rank, &plan, data_type);
        if model.step_count() > MOST_STEPS {
            return Err(SimulationError::TooManySteps(plan.algorithm));
        }
    }
    Ok(model)
}

/// The time of `all`, on the line through the times of `few` and of twice as many.
fn extend(few: u64, short: f64, long: f64, all: u64) -> f64 {
    long + (long - short).max(0.0) / few as f64 * all.saturating_sub(2 * few) as f64
}
