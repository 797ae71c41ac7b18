//! The checker accepts the plans of every algorithm.

use anyccl_planner::{DataType, Member, Operation, Rank, Reducer, Shape, algorithm_names};
use anyccl_plans::check::{Checker, Group};
use anyccl_topology::{Error, Policy, Topology};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::clusters::*;

const REDUCERS: [Reducer; 4] = [
    Reducer::Sum,
    Reducer::Max,
    Reducer::Average,
    Reducer::PreMulSum,
];

pub fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

/// Ranks of mixed kinds and speeds, strewn over up to four hosts.
fn cluster(most: usize) -> impl Strategy<Value = Vec<Member>> {
    let kinds = serde_json::json!([{"devices": [
        {"plugin": "cpu"}, {"plugin": "cuda", "count": 2}, {"plugin": "hip", "fused": false},
    ]}]);
    let rank = (select(members(kinds)), 0..4u32, select(vec![1, 4, 4, 5]));
    (prop::collection::vec(rank, 1..=most), 1..=4u32).prop_map(|(ranks, hosts)| {
        let place = |(process, (mut member, host, speed)): (u64, (Member, u32, u64))| {
            (member.host, member.process) = (format!("host{}", host % hosts), process);
            (member.ports[1].name, member.ports[1].speed) = (format!("eth{speed}"), speed << 28);
            member
        };
        (0..).zip(ranks).map(place).collect()
    })
}

/// Chunks so small that a few kilobytes take many rounds.
pub fn small_chunks(algorithms: Vec<&'static str>) -> impl Strategy<Value = Policy> {
    (select(algorithms), any::<bool>(), 1..=3u32, 1..=5u64).prop_map(
        |(name, reproducible, lanes, units)| Policy {
            reproducible,
            lanes: Some(lanes),
            chunk_bytes: Some(128 * units),
            ..allowing(name)
        },
    )
}

/// A collective whose root is yet to be brought within the communicator.
pub fn collective(bytes: impl Strategy<Value = u64>) -> impl Strategy<Value = Shape> {
    let types = select(DataType::ALL.to_vec());
    (
        0..8usize,
        select(REDUCERS.to_vec()),
        any::<u32>(),
        types,
        bytes,
    )
        .prop_map(|(kind, reducer, root, data_type, bytes)| {
            typed(
                collectives(reducer, Rank(root))[kind.saturating_sub(3)],
                data_type,
                bytes,
            )
        })
}

pub fn within(mut shape: Shape, topology: &Topology) -> Shape {
    if let Operation::Reduce(_, root) | Operation::Broadcast(root) = &mut shape.operation {
        root.0 %= topology.size();
    }
    shape
}

pub fn prove(checker: &mut Checker, topology: &Topology, shape: Shape) {
    let group = Group::plan(topology, |_| vec![shape]).unwrap();
    if let Err(fault) = checker.check(&group) {
        panic!(
            "{} ranks, {:?}, {shape:?}: {fault}",
            topology.size(),
            topology.policy()
        );
    }
}

proptest! {
    #![proptest_config(seeded(500))]
    #[test]
    fn any_forced_algorithm_is_right_on_any_cluster(
        members in cluster(13),
        policy in small_chunks(algorithm_names()),
        shape in collective(prop_oneof![1..600u64, 1..6000u64]),
    ) {
        let may_refuse = policy.reproducible && ["ring", "tree", "hierarchical"].contains(&&*policy.algorithms);
        let topology = Topology::new(members, policy).unwrap();
        let shape = within(shape, &topology);
        match topology.plan(&shape, Rank(0)) {
            Err(Error::NoAlgorithm { .. }) if may_refuse => {}
            _ => prove(&mut Checker::new(&topology), &topology, shape),
        }
    }
}

proptest! {
    #![proptest_config(seeded(60))]
    #[test]
    fn the_automatic_choice_is_right_at_real_sizes(
        members in cluster(9),
        reproducible: bool,
        shapes in prop::collection::vec(collective((0..22u32, 100..200u64).prop_map(|(bits, part)| (part << bits) / 100)), 3),
    ) {
        let topology = Topology::new(members, Policy { reproducible, ..Policy::default() }).unwrap();
        let mut checker = Checker::new(&topology);
        for shape in shapes {
            prove(&mut checker, &topology, within(shape, &topology));
        }
    }

    #[test]
    fn plans_beyond_four_gibibytes_stay_small_and_within_bounds(
        members in cluster(9),
        algorithm in select(algorithm_names()),
        shape in collective(1u64 << 32..1 << 44),
    ) {
        let topology = forced(members, algorithm);
        let shape = within(shape, &topology);
        let mut checker = Checker::new(&topology);
        for rank in topology.ranks() {
            let plan = topology.plan(&shape, rank).unwrap();
            checker.check_bounds(&shape, rank, &plan).unwrap();
            let mut written = 0;
            for lane in &plan.lanes {
                // Where blocks are joined, a loop also ends at the edges of some of them.
                let joins_blocks = shape.operation.blocks(2) != (1, 1)
                    && ["halving-doubling", "hierarchical", "butterfly"].contains(&plan.algorithm);
                let edges = if joins_blocks { topology.size() as usize - 1 } else { 0 };
                prop_assert!(lane.loops.len() <= 2 + 2 * edges);
                for each in &lane.loops {
                    let outputs = each.steps.iter().filter(|step| matches!(step.destinations[0].place, anyccl_planner::Place::Output(_)));
                    written += each.rounds * outputs.map(|step| step.count).sum::<u64>();
                }
            }
            let has_output = !matches!(shape.operation, Operation::Reduce(_, root) if root != rank);
            let expected = shape.count * shape.operation.blocks(topology.size()).1;
            prop_assert_eq!(written, if has_output { expected } else { 0 });
        }
    }
}

proptest! {
    #![proptest_config(seeded(120))]
    /// Each rank makes its sends and receives in an order of its own, among the collectives.
    #[test]
    fn groups_of_collectives_and_messages_end_and_keep_their_links_apart(
        members in cluster(6),
        policy in small_chunks(vec!["", "^one-shot", "^one-shot,two-shot"]),
        shapes in prop::collection::vec(collective(1..3000u64), 0..4),
        messages in prop::collection::vec((0..6u32, 0..6u32, 1..6000u64), 0..16),
        sends_first: u8,
    ) {
        let topology = Topology::new(members, Policy { reproducible: false, ..policy }).unwrap();
        let size = topology.size();
        let calls = |rank: Rank| {
            let mut sends = Vec::new();
            let mut receives = Vec::new();
            for &(from, to, bytes) in &messages {
                let from = Rank(from % size);
                let to = Rank(to % size);
                if from == rank && to != rank {
                    sends.push(shape(Operation::Send(to), bytes));
                } else if to == rank && from != rank {
                    receives.push(shape(Operation::Receive(from), bytes));
                }
            }
            let together = shapes.iter().map(|&shape| within(shape, &topology)).collect();
            match sends_first >> rank.0 & 1 {
                1 => [sends, together, receives].concat(),
                _ => [receives, sends, together].concat(),
            }
        };
        let group = Group::plan(&topology, calls).unwrap();
        prop_assert_eq!(Checker::new(&topology).check(&group), Ok(()));
    }
}

#[test]
fn every_root_of_every_algorithm_shares_the_links_of_one_communicator() {
    for (algorithm, size) in algorithm_names()
        .into_iter()
        .flat_map(|name| [2, 3, 7].map(|size| (name, size)))
    {
        let policy = Policy {
            lanes: Some(2),
            chunk_bytes: Some(128),
            ..allowing(algorithm)
        };
        let topology = Topology::new(cpus(size), policy).unwrap();
        let mut checker = Checker::new(&topology);
        for root in topology.ranks() {
            let operations = collectives(Reducer::Average, root);
            for operation in operations
                .into_iter()
                .filter(|each| root.0 == 0 || each.root().is_some())
            {
                prove(
                    &mut checker,
                    &topology,
                    typed(operation, DataType::F16, 1500),
                );
            }
        }
    }
}

#[test]
fn averages_weigh_their_partial_results_rightly_on_uneven_islands() {
    let host = |size| serde_json::json!({"devices": [{"plugin": "cuda", "count": size}]});
    for sizes in [&[3, 3][..], &[6], &[5, 1, 3, 2, 3, 1, 2], &[11, 9, 3]] {
        for algorithm in algorithm_names() {
            let policy = Policy {
                lanes: Some(2),
                ..allowing(algorithm)
            };
            let topology =
                Topology::new(members(sizes.iter().map(host).collect()), policy).unwrap();
            let mut checker = Checker::new(&topology);
            for operation in collectives(Reducer::Average, Rank(5)).into_iter().take(3) {
                prove(
                    &mut checker,
                    &topology,
                    typed(operation, DataType::F32, 1500),
                );
            }
        }
    }
}

#[test]
fn reproducible_mode_serves_every_reduction_at_any_rank_count() {
    for size in (1..=20).chain([33, 64, 65, 100]) {
        for algorithms in ["two-shot", "halving-doubling"]
            .into_iter()
            .skip(usize::from(size > 64))
        {
            let policy = Policy {
                reproducible: true,
                lanes: Some(1),
                ..allowing(algorithms)
            };
            let topology = Topology::new(cpus(size), policy).unwrap();
            let mut checker = Checker::new(&topology);
            let reducer = [Reducer::Average, Reducer::PreMulSum][size as usize % 2];
            let operations = collectives(reducer, Rank(size * 2 / 3));
            for (operation, bytes) in operations.into_iter().zip([5000, 300, 10]) {
                prove(
                    &mut checker,
                    &topology,
                    typed(operation, DataType::Bf16, bytes),
                );
            }
        }
    }
}

#[test]
fn hierarchical_is_reproducible_when_islands_are_subtrees() {
    let hosts = |sizes: &[u32]| {
        let host = |size| serde_json::json!({"devices": [{"plugin": "cuda", "count": size}]});
        let policy = Policy {
            reproducible: true,
            lanes: Some(5),
            ..allowing("hierarchical")
        };
        Topology::new(members(sizes.iter().map(host).collect()), policy).unwrap()
    };
    let shape = typed(
        Operation::AllReduce(Reducer::PreMulSum),
        DataType::F8E4M3,
        4000,
    );
    for sizes in [&[4, 4, 4, 3][..], &[16, 11], &[2, 2, 1]] {
        let topology = hosts(sizes);
        prove(&mut Checker::new(&topology), &topology, shape);
    }
    for sizes in [&[3, 3][..], &[4, 2, 2], &[2, 4]] {
        let refused = hosts(sizes).plan(&shape, Rank(0)).unwrap_err().to_string();
        assert!(
            refused.contains("hierarchical: not reproducible"),
            "{refused}"
        );
    }
}
