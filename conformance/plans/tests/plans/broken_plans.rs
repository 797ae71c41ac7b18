//! The checker finds each kind of mistake, when it is put into a right plan.

use anyccl_planner::{DataType, Operation, Place, Plan, Rank, Reducer, Shape, Step};
use anyccl_plans::check::{Checker, FaultKind, Group};
use anyccl_topology::{Policy, Topology};

use crate::clusters::*;

/// Three rounds of one chunk for each of four ranks.
const BYTES: u64 = 3 * 4 * 128;

fn policy(algorithm: &str) -> Policy {
    Policy {
        lanes: Some(1),
        chunk_bytes: Some(128),
        ..allowing(algorithm)
    }
}

/// The fault in the plans of four ranks, once `damage` is done to them.
fn fault_in(policy: Policy, shape: Shape, damage: impl Fn(u32, &mut Plan)) -> FaultKind {
    let topology = Topology::new(cpus(4), policy).unwrap();
    let mut group = Group::plan(&topology, |_| vec![shape]).unwrap();
    assert_eq!(Checker::new(&topology).check(&group), Ok(()));
    for (rank, calls) in (0..).zip(&mut group.0) {
        damage(rank, &mut calls[0].1);
    }
    Checker::new(&topology).check(&group).unwrap_err().kind
}

/// The same for an all-reduce, with only rank 1 damaged.
fn fault(algorithm: &str, reducer: Reducer, damage: impl Fn(&mut Plan)) -> FaultKind {
    let shape = shape(Operation::AllReduce(reducer), BYTES);
    fault_in(policy(algorithm), shape, |rank, plan| {
        if rank == 1 {
            damage(plan);
        }
    })
}

fn steps(plan: &mut Plan, lane: usize) -> &mut Vec<Step> {
    &mut plan.lanes[lane].loops[0].steps
}

#[test]
fn an_input_left_out_or_taken_twice() {
    let without = |plan: &mut Plan| {
        steps(plan, 1)[0]
            .sources
            .retain(|source| source.link().is_some())
    };
    assert_eq!(
        fault("two-shot", Reducer::Sum, without),
        FaultKind::WrongData
    );
    let twice = |plan: &mut Plan| {
        let sources = &mut steps(plan, 1)[0].sources;
        sources.push(sources[1]);
    };
    assert_eq!(fault("two-shot", Reducer::Sum, twice), FaultKind::WrongData);
}

#[test]
fn shards_stored_in_each_others_place() {
    let swap = |_, plan: &mut Plan| {
        let (first, rest) = steps(plan, 1).split_first_mut().unwrap();
        std::mem::swap(&mut first.destinations, &mut rest[0].destinations);
    };
    let shape = shape(Operation::AllGather, BYTES);
    assert_eq!(
        fault_in(policy("two-shot"), shape, swap),
        FaultKind::WrongData
    );
}

#[test]
fn part_of_the_output_never_written() {
    let skip = |plan: &mut Plan| {
        steps(plan, 1)[0]
            .destinations
            .retain(|to| to.link().is_some())
    };
    assert_eq!(fault("two-shot", Reducer::Sum, skip), FaultKind::WrongData);
}

#[test]
fn scaling_or_dividing_not_exactly_once() {
    let unscaled = |plan: &mut Plan| steps(plan, 0)[0].sources[0].scaled = false;
    assert_eq!(
        fault("two-shot", Reducer::PreMulSum, unscaled),
        FaultKind::WrongData
    );
    let rescaled = |plan: &mut Plan| steps(plan, 1)[0].sources[0].scaled = true;
    assert_eq!(
        fault("two-shot", Reducer::PreMulSum, rescaled),
        FaultKind::WrongData
    );
    let undivided = |plan: &mut Plan| steps(plan, 1)[0].divides = false;
    assert_eq!(
        fault("two-shot", Reducer::Average, undivided),
        FaultKind::WrongData
    );
    let early = |plan: &mut Plan| steps(plan, 0)[0].divides = true;
    assert_eq!(
        fault("two-shot", Reducer::Average, early),
        FaultKind::WrongData
    );
}

#[test]
fn an_average_with_a_wrong_weight_or_none() {
    let heavy = |plan: &mut Plan| steps(plan, 1)[0].sources[1].weight = 2;
    assert_eq!(
        fault("two-shot", Reducer::Average, heavy),
        FaultKind::WrongData
    );
    let unweighted = |plan: &mut Plan| {
        let sources = steps(plan, 1)[0].sources.iter_mut();
        sources.for_each(|source| source.weight = 0);
    };
    assert_eq!(
        fault("two-shot", Reducer::Average, unweighted),
        FaultKind::Bounds
    );
}

#[test]
fn one_rank_that_sums_in_another_order() {
    let reorder = |plan: &mut Plan| steps(plan, 0)[1].sources.swap(1, 2);
    assert_eq!(
        fault("one-shot", Reducer::Sum, reorder),
        FaultKind::WrongData
    );
}

#[test]
fn another_tree_or_an_early_rounding_in_reproducible_mode() {
    let reproducible = |algorithm| Policy {
        reproducible: true,
        ..policy(algorithm)
    };
    let shape = typed(ALL_REDUCE, DataType::Bf16, BYTES);
    let reorder = |_, plan: &mut Plan| steps(plan, 0)[1].sources.swap(1, 2);
    assert_eq!(
        fault_in(reproducible("one-shot"), shape, reorder),
        FaultKind::WrongData
    );
    let narrow = |_, plan: &mut Plan| {
        for step in steps(plan, 0) {
            let operands = step.sources.iter_mut().chain(&mut step.destinations);
            operands
                .filter(|each| each.link().is_some())
                .for_each(|each| each.wide = false);
        }
    };
    assert_eq!(
        fault_in(reproducible("halving-doubling"), shape, narrow),
        FaultKind::WrongData
    );
}

#[test]
fn a_one_shot_that_sends_and_overwrites_in_different_lanes() {
    let split = |plan: &mut Plan| {
        let mut second = plan.lanes[0].clone();
        second.track.index += 1;
        second.loops[0].steps.remove(0);
        steps(plan, 0).truncate(1);
        plan.lanes.push(second);
    };
    assert_eq!(fault("one-shot", Reducer::Sum, split), FaultKind::Race);
}

#[test]
fn a_ring_without_its_bubble() {
    let join = |rank, plan: &mut Plan| {
        if rank == 0 {
            let steps = steps(plan, 0);
            let send = steps.remove(2);
            steps[1].destinations = send.destinations;
        }
    };
    assert_eq!(
        fault_in(policy("ring"), shape(ALL_REDUCE, BYTES), join),
        FaultKind::Deadlock
    );
}

#[test]
fn phases_that_block_only_a_single_stream() {
    let late = |plan: &mut Plan| plan.lanes[0].phase = 3;
    assert_eq!(fault("two-shot", Reducer::Sum, late), FaultKind::Deadlock);
}

#[test]
fn ends_of_a_link_that_disagree() {
    let shorter = |plan: &mut Plan| steps(plan, 0)[0].count -= 1;
    assert_eq!(
        fault("two-shot", Reducer::Sum, shorter),
        FaultKind::Mismatch
    );
    let unread = |plan: &mut Plan| plan.lanes[2].loops[0].rounds -= 1;
    assert_eq!(fault("two-shot", Reducer::Sum, unread), FaultKind::Mismatch);
}

#[test]
fn steps_that_leave_their_memory() {
    let damages: [fn(&mut Plan); 4] = [
        |plan| plan.lanes[0].loops[0].rounds += 1,
        |plan| plan.lanes[0].scratch_bytes -= 1,
        |plan| steps(plan, 0)[0].destinations[0].place = steps(plan, 0)[0].sources[0].place,
        |plan| steps(plan, 0)[0].sources.clear(),
    ];
    for damage in damages {
        assert_eq!(
            fault("halving-doubling", Reducer::Sum, damage),
            FaultKind::Bounds
        );
    }
    let overfull = |plan: &mut Plan| steps(plan, 0)[0].count = 129;
    assert_eq!(fault("one-shot", Reducer::Sum, overfull), FaultKind::Bounds);
}

#[test]
fn a_buffer_that_only_the_root_has() {
    let touch = |rank, plan: &mut Plan| {
        let step = &mut steps(plan, 0)[0];
        if let (1, Place::Input(at)) = (rank, step.sources[0].place) {
            let mut output = step.sources[0];
            output.place = Place::Output(at);
            step.destinations.push(output);
        }
    };
    let shape = shape(Operation::Reduce(Reducer::Sum, Rank(0)), BYTES);
    assert_eq!(
        fault_in(policy("one-shot"), shape, touch),
        FaultKind::Bounds
    );
}

#[test]
fn a_link_that_changes_track_between_calls() {
    let topology = Topology::new(cpus(4), policy("ring")).unwrap();
    let mut group = Group::plan(&topology, |_| vec![shape(ALL_REDUCE, BYTES)]).unwrap();
    let mut checker = Checker::new(&topology);
    checker.check(&group).unwrap();
    group.0[2][0].1.lanes[0].track.index += 1;
    let fault = checker.check(&group).unwrap_err();
    assert_eq!((fault.kind, fault.rank), (FaultKind::SharedLink, Rank(2)));
}
