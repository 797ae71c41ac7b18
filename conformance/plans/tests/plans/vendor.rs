//! Which calls go to a vendor's library, and proofs of the pipelines that share them.

use anyccl_planner::{
    DataType, Location, Operation, Phase, Pipeline, Rank, Reducer, Runner, Shape,
};
use anyccl_plans::check::{Checker, FaultKind, Group};
use anyccl_topology::{Policy, Topology};
use serde_json::json;

use crate::clusters::{ALL_REDUCE, MIB, members};

#[test]
fn large_calls_go_in_phases_and_tiny_ones_do_not() {
    let topology = hosts(&[8, 8], false, None);
    let pipeline = |count| pipeline(&topology, ALL_REDUCE, DataType::F32, count);
    assert_eq!(pipeline(2), None);
    assert!(pipeline(64 * MIB).unwrap().stride <= 4 * 32 * MIB);
}

#[test]
fn what_a_vendor_would_get_wrong_is_never_handed_over() {
    let topology = hosts(&[8, 8], true, None);
    let average = Operation::AllReduce(Reducer::Average);
    let stride = |operation, data_type| Some(pipeline(&topology, operation, data_type, 2)?.stride);
    assert_eq!(stride(ALL_REDUCE, DataType::F16), Some(4));
    assert_eq!(stride(average, DataType::F16), None);
    let largest = Operation::AllReduce(Reducer::Max);
    assert_eq!(stride(largest, DataType::F32), None);
    assert_eq!(stride(largest, DataType::I32), Some(8));
    assert_eq!(stride(average, DataType::I32), None);
    assert_eq!(stride(ALL_REDUCE, DataType::F8E4M3), None);
}

#[test]
fn scratch_memory_is_bounded_whatever_the_size() {
    let topologies = [&[8, 8][..], &[8, 8, 2]].map(|layout| hosts(layout, true, None));
    let operations = [
        Operation::ReduceScatter(Reducer::Sum),
        Operation::AllGather,
        Operation::Broadcast(Rank(5)),
    ];
    for (topology, operation) in topologies
        .iter()
        .flat_map(|on| operations.map(|each| (on, each)))
    {
        let shape = shape(operation, DataType::U8, 1 << 40);
        for rank in topology.ranks() {
            let plan = topology.plan(&shape, rank).unwrap();
            Checker::new(topology)
                .check_bounds(&shape, rank, &plan)
                .unwrap();
            assert!(plan.pipeline.unwrap().scratch_bytes <= 32 * MIB);
        }
    }
}

#[test]
fn every_pipeline_is_right() {
    let layouts: [&[u32]; 12] = [
        &[3],
        &[2, 2],
        &[3, 2],
        &[2, 1],
        &[1, 3, 1],
        &[2, 5, 3],
        &[4, 4],
        // In these, the ranks of the small groups are in several cross groups.
        &[3, 1, 3],
        &[1, 2, 1, 2],
        &[2, 4, 4],
        &[4, 3, 5, 2],
        &[2, 2, 2, 2, 1, 2, 2, 2, 2],
    ];
    for layout in layouts {
        let topology = hosts(layout, true, Some(128));
        let mut checker = Checker::new(&topology);
        let last = Rank(topology.size() - 1);
        for operation in [
            ALL_REDUCE,
            Operation::AllReduce(Reducer::PreMulSum),
            Operation::Reduce(Reducer::Sum, Rank(0)),
            Operation::Reduce(Reducer::PreMulSum, last),
            Operation::ReduceScatter(Reducer::PreMulSum),
            Operation::AllGather,
            Operation::Broadcast(Rank(1)),
            Operation::Broadcast(last),
        ] {
            for (data_type, count) in [
                (DataType::F32, 1),
                (DataType::Bf16, 512),
                (DataType::F32, 1801),
            ] {
                let shape = shape(operation, data_type, count);
                let group = Group::plan(&topology, |_| vec![shape]).unwrap();
                assert!(group.0[0][0].1.pipeline.is_some());
                let checked = checker.check(&group);
                checked.unwrap_or_else(|fault| panic!("{shape:?} on {layout:?}: {fault}"));
            }
        }
    }
}

#[test]
fn one_small_host_leaves_the_others_all_of_their_ports() {
    const BYTES: u64 = 8 * MIB;
    let call = shape(ALL_REDUCE, DataType::F32, BYTES / 4);
    for small in [1, 2] {
        let topology = hosts(&[8, 8, 8, small], true, None);
        let group = Group::plan(&topology, |_| vec![call]).unwrap();
        Checker::new(&topology).check(&group).unwrap();
        let pipelines = group.0.iter().map(|calls| calls[0].1.pipeline.as_ref());
        let sent = Vec::from_iter(pipelines.map(|pipeline| bytes_sent(pipeline.unwrap())));
        // Each GPU has a port. It carries an eighth of the call, less than three times over.
        let shares = BYTES / 8..3 * BYTES / 8;
        assert!(
            sent[..24].iter().all(|sent| shares.contains(sent)),
            "{sent:?}"
        );
        assert_eq!(sent[24..].iter().sum::<u64>(), BYTES, "{sent:?}");
    }
}

#[test]
fn one_library_takes_messages_and_integer_averages() {
    let topology = hosts(&[3], false, None);
    let calls = |rank: Rank| {
        let operations = [
            Operation::Receive(Rank((rank.0 + 2) % 3)),
            Operation::AllReduce(Reducer::Average),
            Operation::Send(Rank((rank.0 + 1) % 3)),
        ];
        Vec::from(operations.map(|operation| shape(operation, DataType::I32, 5)))
    };
    let mut group = Group::plan(&topology, calls).unwrap();
    assert!(group.0[0].iter().all(|(_, plan)| plan.lanes.is_empty()));
    Checker::new(&topology).check(&group).unwrap();
    group.0[1].pop();
    let fault = Checker::new(&topology).check(&group).unwrap_err();
    assert_eq!(fault.kind, FaultKind::Deadlock);
}

#[test]
fn broken_pipelines_are_caught() {
    let topology = hosts(&[2, 2], true, Some(128));
    let fault = |operation, ranks: usize, damage: &dyn Fn(&mut Phase)| {
        let shape = shape(operation, DataType::F32, 2048);
        let mut group = Group::plan(&topology, |_| vec![shape]).unwrap();
        for calls in &mut group.0[..ranks] {
            let phases = &mut calls[0].1.pipeline.as_mut().unwrap().phases;
            phases.iter_mut().for_each(damage);
        }
        Checker::new(&topology).check(&group).unwrap_err().kind
    };
    let too_early = |phase: &mut Phase| phase.lag = phase.lag.saturating_sub(1);
    assert_eq!(fault(ALL_REDUCE, 4, &too_early), FaultKind::Race);
    assert_eq!(fault(ALL_REDUCE, 1, &too_early), FaultKind::Mismatch);

    let undelivered = |phase: &mut Phase| phase.calls.retain(|_| phase.lag != 2);
    assert_eq!(fault(ALL_REDUCE, 4, &undelivered), FaultKind::WrongData);
    assert_eq!(fault(ALL_REDUCE, 1, &undelivered), FaultKind::Mismatch);

    // The third segment then overwrites scratch memory that the first has yet to leave.
    let too_late = |phase: &mut Phase| phase.lag += u64::from(phase.lag == 2);
    let from_rank_1 = Operation::Broadcast(Rank(1));
    assert_eq!(fault(from_rank_1, 4, &too_late), FaultKind::Race);

    let outside = |phase: &mut Phase| {
        for call in &mut phase.calls {
            call.output = Location::Output(8000);
        }
    };
    assert_eq!(fault(ALL_REDUCE, 1, &outside), FaultKind::Bounds);

    let scaled_twice = |phase: &mut Phase| {
        if let Runner::Links(plans) = &mut phase.runner {
            plans[0].lanes[0].loops[0].steps[0].sources[0].scaled = true;
        }
    };
    let scaled = Operation::AllReduce(Reducer::PreMulSum);
    assert_eq!(fault(scaled, 1, &scaled_twice), FaultKind::WrongData);
}

/// Hosts of alternating vendors with so many GPUs each. Those of one host share a library.
fn hosts(counts: &[u32], always: bool, chunk_bytes: Option<u64>) -> Topology {
    let host = |(count, plugin): (&u32, &str)| {
        let ports = json!([{"transport": "shm"}, {"transport": "roce", "count": count}]);
        json!({"devices": [{"plugin": plugin, "count": count}], "ports": ports})
    };
    let hosts = counts.iter().zip(["cuda", "hip"].into_iter().cycle());
    let policy = Policy {
        chunk_bytes,
        ..Policy::default()
    };
    let topology = Topology::new(members(hosts.map(host).collect()), policy).unwrap();
    let mut ranks = topology.ranks();
    let groups = counts
        .iter()
        .map(|&count| ranks.by_ref().take(count as usize).collect());
    let served: Vec<_> = groups.filter(|group: &Vec<_>| group.len() > 1).collect();
    topology.use_libraries(&served, always);
    topology
}

/// What a pipeline of `f32` puts into anyccl's links.
fn bytes_sent(pipeline: &Pipeline) -> u64 {
    let mut elements = 0;
    for phase in &pipeline.phases {
        let segments = phase.segments.end - phase.segments.start;
        let lanes = phase.plans().iter().flat_map(|plan| &plan.lanes);
        for each in lanes.flat_map(|lane| &lane.loops) {
            for step in &each.steps {
                let sends = step.link_ends().filter(|&(_, sends)| sends).count() as u64;
                elements += segments * each.rounds * sends * step.count;
            }
        }
    }
    4 * elements
}

fn pipeline(
    on: &Topology,
    operation: Operation,
    data_type: DataType,
    count: u64,
) -> Option<Pipeline> {
    let shape = shape(operation, data_type, count);
    on.plan(&shape, Rank(0)).unwrap().pipeline
}

fn shape(operation: Operation, data_type: DataType, count: u64) -> Shape {
    Shape {
        operation,
        data_type,
        count,
    }
}
