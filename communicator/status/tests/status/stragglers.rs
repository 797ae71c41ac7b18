use anyccl_status::{Counters, Evidence, State};

use crate::{ranks, stall, status, wait};

fn stragglers(ranks: Vec<Counters>) -> Vec<(u32, Evidence)> {
    let status = status(ranks);
    let found = status.jobs[0].communicators[0].stragglers.iter();
    found.map(|each| (each.rank, each.evidence)).collect()
}

/// Each rank but the `late` one waits for the one before it.
fn ring(size: u32, late: u32) -> Vec<Counters> {
    let mut all = ranks("a", size);
    for rank in all.iter_mut().filter(|each| each.rank != late) {
        stall(rank, (rank.rank + size - 1) % size);
    }
    all
}

#[test]
fn a_stalled_ring_leads_to_its_late_rank_and_not_to_a_neighbour() {
    let mut all = ring(6, 4);
    assert_eq!(stragglers(all.clone()), [(4, Evidence::Stall)]);
    all[5].still_seconds = 0.4;
    assert_eq!(stragglers(all.clone()), [(4, Evidence::Stall)]);
    all.remove(4);
    assert_eq!(stragglers(all), [(4, Evidence::Stall)]);
}

#[test]
fn ranks_in_a_cycle_are_stalled_with_no_straggler() {
    let status = status(ring(3, 9));
    let communicator = &status.jobs[0].communicators[0];
    assert!(communicator.stalled && communicator.stragglers.is_empty());
}

#[test]
fn a_moments_wait_names_nobody() {
    let mut all = ring(4, 1);
    all.iter_mut().for_each(|rank| rank.still_seconds = 0.01);
    assert_eq!(stragglers(all), []);
}

#[test]
fn the_slow_rank_of_a_running_job_is_awaited_and_waits_little() {
    let mut all = ranks("a", 5);
    // Rank 4 takes no part, and so waits least of all.
    for (rank, share) in [(0, 0.5), (1, 0.55), (2, 0.05), (3, 0.45)] {
        wait(&mut all[rank], (rank as u32 + 3) % 4, share);
    }
    assert_eq!(stragglers(all.clone()), [(2, Evidence::WaitShare)]);
    // All wait for the network.
    wait(&mut all[2], 1, 0.5);
    assert_eq!(stragglers(all), []);
}

#[test]
fn behind_a_vendors_library_the_rank_with_the_fewest_collectives_is_late() {
    let mut all = ranks("a", 3);
    all[1].collectives = Some(8);
    assert_eq!(stragglers(all.clone()), []);
    all.iter_mut().for_each(|rank| rank.uses_vendor = true);
    assert_eq!(stragglers(all), [(1, Evidence::FewerCalls)]);
}

#[test]
fn a_wait_is_followed_into_another_communicator_which_comes_first() {
    let (world, mut pair) = (ring(3, 0), ranks("b", 2));
    stall(&mut pair[0], 1);
    pair[1].pid = 900;
    let mut apart = ranks("c", 1);
    apart[0].pid = 901;
    let status = status([world, pair, apart].concat());
    assert_eq!(status.jobs.len(), 2);
    let [pair, world] = &status.jobs[0].communicators[..] else {
        panic!("{status:?}");
    };
    assert_eq!((&*pair.id, pair.stragglers[0].rank), ("b", 1));
    assert_eq!(pair.ranks[1].state(), State::Idle);
    assert_eq!(world.stragglers[0].waits_in.as_deref(), Some("b"));
}
