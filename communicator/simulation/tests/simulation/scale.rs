//! Large jobs, and the connections that a rank keeps.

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
/// Notes are sent until then, with gaps in which their connections fall asleep.
const TALKS_UNTIL: Duration = Duration::from_secs(14);

#[test]
fn notes_arrive_once_and_in_order_over_connections_that_then_close() {
    for_each_seed(|mut rng| {
        let mut plan = with_notes(&mut rng);
        let is_over = |world: &World| world.network.now > TALKS_UNTIL + 6 * SECOND;
        plan.programs
            .iter_mut()
            .for_each(|own| own.push(Step::Sleep(NEVER)));
        plan.run(rng, is_over, |world| {
            let size = plan.hosts.len() as u32;
            for rank in plan.ranks() {
                let process = world.rank(rank);
                assert!(
                    process.failure.is_none() && process.lost().is_empty(),
                    "{world:?}"
                );
                for (peer, program) in plan.ranks().zip(&plan.programs) {
                    let sent = program.iter().filter_map(|step| match *step {
                        Step::Note(to, number) if to == rank => Some((peer, number)),
                        _ => None,
                    });
                    let received = process.notes.iter().filter(|note| note.0 == peer);
                    assert!(received.copied().eq(sent), "{peer} to {rank}: {world:?}");
                }
                for peer in world.network.connected(rank.index()) {
                    let distance = rank.0.abs_diff(peer as u32);
                    let is_neighbour =
                        distance.is_power_of_two() || (size - distance).is_power_of_two();
                    assert!(is_neighbour, "{rank} keeps a socket to {peer}: {world:?}");
                }
            }
        });
    });
}

#[test]
fn a_rank_that_leaves_while_a_connection_sleeps_is_not_taken_for_dead() {
    for_each_seed(|mut rng| {
        let mut plan = with_notes(&mut rng);
        for program in &mut plan.programs {
            program.truncate(rng.usize(2..=program.len()));
            program.push([Step::Finish, Step::Exit][rng.usize(..2)]);
        }
        let is_over = |world: &World| plan.ranks().all(|rank| !world.is_alive(rank));
        plan.run(rng, is_over, |world| {
            for process in &world.ranks {
                let mut lost = process.recorder.members.lost().into_iter();
                let is_fair = lost
                    .all(|exit| matches!(exit.reason, ExitReason::Exited | ExitReason::Vanished));
                assert!(is_fair && process.failure.is_none(), "{world:?}");
            }
        });
    });
}

#[test]
fn a_note_over_a_sleeping_connection_outlives_the_exit_of_its_sender() {
    for_each_seed(|mut rng| {
        let mut plan = plan(&mut rng, 9);
        plan.programs.fill(vec![Step::Sleep(NEVER)]);
        let [first, second] = [0, 1].map(|number| Step::Note(Rank(4), number));
        let pauses = [STARTED, STARTED + 4 * SECOND].map(Step::Sleep);
        plan.programs[1] = vec![pauses[0], first, pauses[1], second, Step::Exit];
        let is_over = |world: &World| !world.is_alive(Rank(1));
        plan.run(rng, is_over, |world| {
            assert_eq!(world.rank(Rank(4)).notes, [(Rank(1), 0), (Rank(1), 1)]);
        });
    });
}

#[test]
fn hundreds_of_ranks_start_lose_one_and_shrink() {
    lose_one_of(300);
}

#[test]
#[ignore = "takes minutes; run it with `make test-scale`"]
fn ten_thousand_ranks_start_lose_one_and_shrink() {
    lose_one_of(10_000);
}

/// A job in which each rank sends notes to one other, which is often no neighbour.
fn with_notes(rng: &mut Rng) -> Plan {
    let mut plan = plan(rng, 9);
    plan.hosts.truncate(12);
    plan.programs.truncate(12);
    add_resets(rng, &mut plan, TALKS_UNTIL);
    for rank in plan.ranks() {
        let peer = any_rank(rng, &plan);
        let program = &mut plan.programs[rank.index()];
        let mut at = STARTED;
        program.extend([Step::Call(Call::AllReduce(1)), Step::Sleep(at)]);
        for number in (0..).take_while(|_| peer != rank) {
            at += up_to(rng, 4 * SECOND);
            if at > TALKS_UNTIL {
                break;
            }
            program.extend([Step::Sleep(at), Step::Note(peer, number)]);
        }
    }
    plan
}

fn lose_one_of(size: usize) {
    let mut rng = Rng::with_seed(0);
    let (victim, killed_at) = (Rank(size as u32 / 3), SECOND);
    let plan = Plan {
        hosts: (0..size).map(|rank| rank / 8).collect(),
        programs: vec![vec![Step::Sleep(NEVER)]; size],
        recovers: true,
        silence: 20 * SECOND,
        longest_delay: Duration::from_millis(10),
        faults: vec![(killed_at, Fault::Kill(victim))],
        ..plan(&mut rng, 2)
    };
    let survivors = || plan.ranks().filter(|&rank| rank != victim);
    let is_over = |world: &World| {
        assert!(world.network.now < 20 * SECOND, "it never ends");
        survivors().all(|rank| matches!(world.rank(rank).shrink, Shrink::Done(..)))
    };
    plan.run(rng, is_over, |world| {
        let outcomes = survivors().map(|rank| match &world.rank(rank).shrink {
            Shrink::Done(excluded, welcome) => (excluded.clone(), welcome.nonce),
            _ => unreachable!("the run is over"),
        });
        let mut outcomes = Vec::from_iter(outcomes);
        outcomes.dedup();
        assert!(outcomes.len() == 1 && outcomes[0].0 == [victim]);
        println!(
            "{size} ranks have shrunk {:?} after the death",
            world.network.now - killed_at
        );
    });
}
