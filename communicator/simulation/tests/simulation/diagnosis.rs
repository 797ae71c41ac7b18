//! Programs that are wrong or late, on a network that is slow and resets its sockets.

use std::time::Duration;

use anyccl_host::ErrorKind;
use anyccl_planner::Rank;
use fastrand::Rng;

use crate::calls::Call;
use crate::network::NEVER;
use crate::rank::Step;
use crate::world::{Plan, World};
use crate::{STARTED, add_resets, any_rank, for_each_seed, plan, up_to};

const USUAL: Step = Step::Call(Call::AllReduce(1));

#[test]
fn every_rank_names_the_one_that_made_another_call() {
    for_each_seed(|mut rng| {
        let mut plan = plan(&mut rng, 3);
        plan.shows_tags = rng.bool();
        let odd = any_rank(&mut rng, &plan);
        let before = rng.usize(..3);
        let skew = up_to(&mut rng, Duration::from_millis(200));
        for (rank, program) in plan.ranks().zip(&mut plan.programs) {
            *program = vec![USUAL; before];
            program.push(Step::Sleep(STARTED + up_to(&mut rng, skew)));
            program.push(Step::Call(Call::AllReduce(1 + u64::from(rank == odd))));
        }
        let culprit = format!("{odd} on host h{} made another", plan.hosts[odd.index()]);
        let calls = format!(
            "collective {} it called all-reduce (sum) of 2 u8",
            before + 1
        );
        check_errors(rng, plan, ErrorKind::InvalidUsage, |text| {
            text.starts_with(&culprit) && text.contains(&calls)
        });
    });
}

#[test]
fn every_rank_is_shown_the_cycle() {
    for_each_seed(|mut rng| {
        let mut plan = plan(&mut rng, 2);
        let mut cycle = Vec::from_iter(plan.ranks());
        rng.shuffle(&mut cycle);
        cycle.truncate(rng.usize(2..=cycle.len().min(8)));
        for (rank, program) in plan.ranks().zip(&mut plan.programs) {
            // The ranks outside the cycle wait for one on it.
            let place = cycle.iter().position(|&each| each == rank);
            let peer = cycle[place.map_or(0, |place| (place + 1) % cycle.len())];
            let pause = Step::Sleep(STARTED + up_to(&mut rng, Duration::from_secs(1)));
            *program = vec![USUAL, pause, Step::Call(Call::Receive(peer))];
        }
        let ranks = plan.ranks();
        check_errors(rng, plan, ErrorKind::InvalidUsage, |text| {
            let is_shown = |rank: Rank| text.contains(&format!("{rank} on host"));
            text.starts_with("ranks wait for each other in a cycle")
                && ranks
                    .clone()
                    .all(|rank| is_shown(rank) == cycle.contains(&rank))
        });
    });
}

#[test]
fn a_timeout_names_the_late_rank_and_not_one_that_waits_for_it() {
    for_each_seed(|mut rng| {
        let mut plan = plan(&mut rng, 2);
        plan.timeout = Duration::from_secs(8);
        let late = any_rank(&mut rng, &plan);
        plan.programs.fill(vec![USUAL, Step::Sleep(STARTED), USUAL]);
        plan.programs[late.index()][1] = Step::Sleep(NEVER);
        check_errors(rng, plan, ErrorKind::Timeout, |text| {
            text.contains(&format!("for {late} on host"))
        });
    });
}

/// Runs until every rank has failed.
fn check_errors(mut rng: Rng, mut plan: Plan, kind: ErrorKind, is_right: impl Fn(&str) -> bool) {
    plan.longest_delay /= 4;
    add_resets(&mut rng, &mut plan, STARTED + Duration::from_secs(1));
    let is_over = |world: &World| {
        let mut ranks = world.ranks.iter();
        ranks.all(|process| process.failure.is_some() && !process.is_comparing())
    };
    plan.run(rng, is_over, |world| {
        for error in world.ranks.iter().flat_map(|process| &process.failure) {
            assert!(
                error.kind() == kind && is_right(&error.to_string()),
                "{error}\n{world:?}"
            );
        }
    });
}
