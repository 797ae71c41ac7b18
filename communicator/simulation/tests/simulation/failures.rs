//! Deaths, stopped processes, cuts and resets.

use std::time::Duration;

use anyccl_control::ExitReason;
use anyccl_planner::Rank;
use fastrand::Rng;

use crate::calls::Call;
use crate::network::NEVER;
use crate::rank::{Shrink, Step};
use crate::world::{Fault, Plan, World};
use crate::{STARTED, add_resets, any_rank, for_each_seed, plan, up_to};

const SECOND: Duration = Duration::from_secs(1);

#[test]
fn resets_short_cuts_and_short_stops_lose_no_rank() {
    for_each_seed(|mut rng| {
        let mut plan = plan(&mut rng, 2);
        let end = STARTED + 2 * SECOND;
        add_resets(&mut rng, &mut plan, end);
        let time = up_to(&mut rng, plan.silence * 5 / 8);
        let side = rng.u64(..);
        let fault = match rng.bool() {
            true => Fault::Cut([side, !side], time),
            false => Fault::Stop(any_rank(&mut rng, &plan), time),
        };
        plan.faults.push((up_to(&mut rng, end), fault));
        for program in &mut plan.programs {
            let last = [Step::Finish, Step::Finish, Step::Exit][rng.usize(..3)];
            let pause = Step::Sleep(up_to(&mut rng, end));
            *program = vec![Step::Call(Call::AllReduce(1)), pause, last];
        }
        let is_over = |world: &World| {
            let has_ended = |rank| !world.is_alive(rank) || world.rank(rank).failure.is_some();
            plan.ranks().all(has_ended) && world.rendezvous.is_none()
        };
        plan.run(rng, is_over, |world| {
            for process in &world.ranks {
                assert!(process.failure.is_none(), "{world:?}");
                let lost = process.recorder.members.lost();
                assert!(
                    lost.iter().all(|exit| matches!(
                        exit.reason,
                        ExitReason::Exited | ExitReason::Vanished
                    )),
                    "{world:?}"
                );
            }
        });
    });
}

/// As in a split, whose ranks learn each other's contacts only from their last all-gather.
#[test]
fn ranks_that_leave_as_soon_as_they_have_started_fail_none_that_is_still_starting() {
    for_each_seed(|mut rng| {
        let mut plan = plan(&mut rng, 2);
        add_resets(&mut rng, &mut plan, SECOND);
        for program in &mut plan.programs {
            *program = vec![[Step::Finish, Step::Exit][rng.usize(..2)]];
        }
        let is_over = |world: &World| {
            let has_ended = |rank| !world.is_alive(rank) || world.rank(rank).failure.is_some();
            plan.ranks().all(has_ended)
        };
        plan.run(rng, is_over, |world| {
            for process in &world.ranks {
                assert!(
                    process.has_started() && process.failure.is_none(),
                    "{world:?}"
                );
            }
        });
    });
}

#[test]
fn a_fault_during_start_up_leaves_no_rank_waiting() {
    for_each_seed(|mut rng| {
        let mut plan = plan(&mut rng, 2);
        let victim = any_rank(&mut rng, &plan);
        let host = 1 << plan.hosts[victim.index()];
        let faults = [
            Fault::Kill(victim),
            Fault::Stop(victim, NEVER),
            Fault::Cut([host, !host], NEVER),
        ];
        let at = up_to(&mut rng, SECOND / 4);
        plan.faults.push((at, faults[rng.usize(..3)]));
        plan.programs
            .fill(vec![Step::Call(Call::AllReduce(1)), Step::Finish]);
        let is_over = |world: &World| {
            let has_ended = |rank| !world.is_alive(rank) || world.rank(rank).failure.is_some();
            plan.ranks().all(has_ended)
        };
        plan.run(rng, is_over, |world| {
            let is_healthy = |rank: Rank| plan.hosts[rank.index()] != plan.hosts[victim.index()];
            for rank in plan.ranks().filter(|&rank| is_healthy(rank)) {
                // A rank whose start-up has failed may be gone before it can say so.
                let has_failed = |lost| world.rank(lost).failure.is_some();
                let mut lost = world.rank(rank).lost().into_iter();
                assert!(
                    lost.all(|lost| !is_healthy(lost) || has_failed(lost)),
                    "{world:?}"
                );
            }
        });
    });
}

#[test]
fn survivors_of_deaths_and_stops_agree_and_shrink() {
    for_each_seed(|mut rng| {
        let mut plan = plan(&mut rng, 2);
        let spared = any_rank(&mut rng, &plan);
        let odds = rng.u32(1..4);
        let spread = up_to(&mut rng, plan.silence);
        let mut victims = Vec::from_iter(plan.ranks().filter(|&rank| rank != spared));
        victims.retain(|_| rng.u32(..5) < odds);
        for &rank in &victims {
            let fault = match rng.u32(..4) {
                0 => Fault::Stop(rank, long_time(&mut rng, &plan)),
                _ => Fault::Kill(rank),
            };
            plan.faults.push((STARTED + up_to(&mut rng, spread), fault));
        }
        add_resets(&mut rng, &mut plan, STARTED + spread);
        recover(rng, plan, &victims);
    });
}

#[test]
fn a_rank_that_dies_with_all_of_its_neighbours_is_lost_too() {
    for_each_seed(|mut rng| {
        let mut plan = plan(&mut rng, 2);
        let size = rng.u32(10..16);
        let hosts = rng.u32(1..4);
        plan.hosts = (0..size).map(|rank| (rank % hosts) as usize).collect();
        plan.programs.resize(size as usize, Vec::new());
        let centre = any_rank(&mut rng, &plan);
        let is_near = |rank: &Rank| {
            let ahead = (rank.0 + size - centre.0) % size;
            ahead == 0 || ahead.is_power_of_two() || (size - ahead).is_power_of_two()
        };
        let victims = Vec::from_iter(plan.ranks().filter(is_near));
        // With most hosts dead, a reset socket looks just like a firewall that cuts this host off.
        let survivors = || plan.ranks().filter(|rank| !victims.contains(rank));
        if (0..hosts).all(|host| survivors().any(|rank| rank.0 % hosts == host)) {
            let kill = |&rank| (STARTED, Fault::Kill(rank));
            plan.faults.extend(victims.iter().map(kill));
            recover(rng, plan, &victims);
        }
    });
}

#[test]
fn the_majority_of_a_partition_agrees_and_shrinks() {
    for_each_seed(|mut rng| {
        let mut plan = plan(&mut rng, 3);
        let mut hosts = Vec::from_iter(0..=*plan.hosts.iter().max().unwrap());
        rng.shuffle(&mut hosts);
        let minority = (hosts.len() - 1) / 2;
        hosts.truncate(rng.usize(1..=hosts.len()).min(minority));
        let side: u64 = hosts.iter().map(|host| 1 << host).sum();
        let mut at = STARTED + up_to(&mut rng, SECOND);
        // It may heal for a moment, and come back.
        for _ in 0..rng.u32(1..3) {
            let time = long_time(&mut rng, &plan);
            plan.faults
                .extend((at < NEVER).then_some((at, Fault::Cut([side, !side], time))));
            at += time + up_to(&mut rng, SECOND);
        }
        add_resets(&mut rng, &mut plan, 2 * STARTED);
        let victims = plan
            .ranks()
            .filter(|rank| hosts.contains(&plan.hosts[rank.index()]));
        let mut victims = Vec::from_iter(victims);
        if hosts.len() < minority {
            let dead = any_rank(&mut rng, &plan);
            plan.faults.push((
                STARTED + up_to(&mut rng, 2 * plan.silence),
                Fault::Kill(dead),
            ));
            victims.push(dead);
        }
        recover(rng, plan, &victims);
    });
}

#[test]
fn a_broken_path_costs_only_ranks_at_its_ends() {
    for_each_seed(|mut rng| {
        let mut plan = plan(&mut rng, 3);
        let hosts = rng.usize(3..=plan.hosts.len());
        plan.hosts = plan.ranks().map(|rank| rank.index() % hosts).collect();
        let first = rng.usize(..hosts);
        let ends = [first, (first + rng.usize(1..hosts)) % hosts];
        let cut = Fault::Cut(ends.map(|host| 1 << host), long_time(&mut rng, &plan));
        plan.faults.push((STARTED + up_to(&mut rng, SECOND), cut));
        let victims = plan
            .ranks()
            .filter(|rank| ends.contains(&plan.hosts[rank.index()]));
        let victims = Vec::from_iter(victims);
        recover(rng, plan, &victims);
    });
}

/// Half are near the timeout, where ranks are most likely to disagree.
fn long_time(rng: &mut Rng, plan: &Plan) -> Duration {
    match rng.u32(..4) {
        0 => NEVER,
        1 => plan.silence + up_to(rng, plan.silence),
        _ => plan.silence * 3 / 4 + up_to(rng, plan.silence / 2),
    }
}

/// Has all ranks poll for an error and then shrink, and checks what the survivors believe.
fn recover(rng: Rng, mut plan: Plan, victims: &[Rank]) {
    plan.recovers = true;
    plan.programs
        .fill(vec![Step::Call(Call::AllReduce(1)), Step::Sleep(NEVER)]);
    let last_fault = plan
        .faults
        .iter()
        .map(|&(at, _)| at)
        .max()
        .unwrap_or_default();
    let is_over = |world: &World| {
        let mut alive = plan.ranks().filter(|&rank| world.is_alive(rank));
        let is_calm = world.ranks.iter().all(|process| process.failure.is_none());
        world.network.now > last_fault + 2 * plan.silence + 2 * SECOND
            && (is_calm || alive.all(|rank| matches!(world.rank(rank).shrink, Shrink::Done(..))))
    };
    plan.run(rng, is_over, |world| {
        let healthy = Vec::from_iter(plan.ranks().filter(|rank| !victims.contains(rank)));
        let reference = world.rank(healthy[0]);
        let lost = reference.lost();
        for rank in plan.ranks() {
            let process = world.rank(rank);
            let accused = process
                .lost()
                .into_iter()
                .find(|rank| healthy.contains(rank));
            assert!(accused.is_none(), "{rank} accuses {accused:?}\n{world:?}");
            if lost.contains(&rank) {
                continue;
            }
            assert!(
                world.is_alive(rank),
                "{rank} is gone, and not lost\n{world:?}"
            );
            assert_eq!(process.lost(), lost, "{rank} disagrees\n{world:?}");
            match (&process.shrink, &reference.shrink) {
                (Shrink::Done(excluded, welcome), Shrink::Done(_, expected)) => {
                    assert_eq!(
                        (excluded, welcome.nonce),
                        (&lost, expected.nonce),
                        "{world:?}"
                    );
                }
                _ => assert!(lost.is_empty() && process.failure.is_none(), "{world:?}"),
            }
        }
    });
}
