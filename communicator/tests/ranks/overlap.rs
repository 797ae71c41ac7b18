//! Buffers that overlap give the result of the calls in order.

use anyccl::{Call, Collective, Communicator, Group, Rank};

use crate::cluster::Cluster;
use crate::program::{Dice, Kind, Step, apply, download, upload};

/// A group's calls, each with a step for every rank, and the memories before and after it.
struct Example {
    calls: Vec<Vec<Step>>,
    before: Vec<Vec<u32>>,
    after: Vec<Vec<u32>>,
}

#[test]
fn an_all_to_all_runs_in_place_at_any_size() {
    for transport in ["shm", "tcp"] {
        Cluster::of(3)
            .with("ANYCCL_TRANSPORTS", transport)
            .run(|comm| {
                for count in [1, 1000, 1 << 20] {
                    let word = |from, to, at| ((3 * from + to) << 24) + at;
                    let rank = comm.rank().0;
                    let indices = 0..3 * count;
                    let input = indices.clone().map(|i| word(rank, i / count, i % count));
                    let mut data = upload(&comm, &Vec::from_iter(input));
                    comm.run(Call::in_place(Collective::AllToAll, &mut data))
                        .unwrap();
                    let expected = indices.map(|i| word(i / count, rank, i % count));
                    assert!(download(&data).into_iter().eq(expected), "{count}");
                }
            });
    }
}

#[test]
fn random_groups_give_the_result_of_their_calls_in_order() {
    for transport in ["shm", "tcp"] {
        let cluster = Cluster::of(3).with("ANYCCL_TRANSPORTS", transport);
        random_groups(cluster.with("ANYCCL_CHUNK_BYTES", "1024"), 60, |_| true);
    }
}

/// Ranks' buffers overlap in different ways, so they cut one group at different calls.
pub fn random_groups(cluster: Cluster, seeds: u64, may_have: fn(Kind) -> bool) {
    cluster.run(move |comm| {
        for seed in 0..seeds {
            let example = Example::new(seed, comm.size());
            let rank = comm.rank().index();
            if !example.calls.iter().all(|call| may_have(call[0].kind)) {
                continue;
            }
            let memory = upload(&comm, &example.before[rank]);
            let mut group = Group::new();
            for call in &example.calls {
                call[rank].add(&mut group, &comm, &memory).unwrap();
            }
            finish(group, seed);
            let is_right = download(&memory) == example.after[rank];
            assert!(is_right, "seed {seed}: {:#?}", example.calls);
        }
    });
}

#[test]
fn one_thread_may_drive_every_rank_of_such_a_group() {
    let comms = Cluster::on_cpu(3)
        .with("ANYCCL_CHUNK_BYTES", "1024")
        .run(|comm| comm);
    for seed in 0..40 {
        let example = Example::new(seed, 3);
        let mut group = Group::new();
        let upload = |(comm, words): (_, &Vec<_>)| upload(comm, words);
        let memories = Vec::from_iter(comms.iter().zip(&example.before).map(upload));
        for (rank, comm) in comms.iter().enumerate() {
            for call in &example.calls {
                call[rank].add(&mut group, comm, &memories[rank]).unwrap();
            }
        }
        finish(group, seed);
        let is_right = memories.iter().map(download).eq(example.after);
        assert!(is_right, "seed {seed}: {:#?}", example.calls);
    }
}

#[test]
fn a_call_may_read_what_another_communicator_wrote() {
    Cluster::of(2).run(|comm| {
        let other = comm
            .split(Some(0), 0, &Default::default())
            .unwrap()
            .unwrap();
        let step = Step::new(Kind::AllReduce, 0, 100_000, [0, 0]);
        for seed in 0..2 {
            let memory = upload(&comm, &[1; 100_000]);
            let mut group = Group::new();
            for comm in [&comm, &other, &comm] {
                step.add(&mut group, comm, &memory).unwrap();
            }
            finish(group, seed);
            assert!(download(&memory).iter().all(|&word| word == 8));
        }
    });
}

#[test]
fn calls_that_do_not_overlap_take_no_scratch_memory() {
    Cluster::of(2).run(|comm: Communicator| {
        let peer = Rank(1 - comm.rank().0);
        let count = 1000;
        let exchange = |output| {
            let memory = upload(&comm, &vec![peer.0; 2 * count]);
            let mut group = Group::new();
            let step = Step::new(Kind::Shift, 1, count, [0, output]);
            step.add(&mut group, &comm, &memory).unwrap();
            group.run().unwrap();
            assert_eq!(download(&memory)[output], comm.rank().0);
            comm.statistics().link_bytes
        };
        let apart = exchange(count);
        assert_eq!(exchange(count - 1), apart + 4096);
    });
}

fn finish(group: Group<'_>, seed: u64) {
    match seed % 2 {
        0 => group.run().unwrap(),
        _ => group.overlap(|_| ()).unwrap(),
    }
}

impl Example {
    fn new(seed: u64, size: u32) -> Self {
        let mut dice = Dice::new(seed);
        let size = size as usize;
        let count = dice.pick(&[1, 40, 3000]);
        let words = (3 * size + 1) * count;
        let memory = |rank| Vec::from_iter((0..words).map(|at| (rank << 20 | at) as u32));
        let before = Vec::from_iter((0..size).map(memory));
        let mut after = before.clone();
        let calls = (0..1 + dice.below(5)).map(|_| {
            let kind = dice.kind();
            let root = dice.below(size);
            let steps = (0..size).map(|rank| {
                let [one, other] = [(); 2].map(|()| dice.below(size * count + 1));
                let own = one + rank * count;
                let far = one + size * count;
                let (input, output) = match (kind, dice.below(4)) {
                    (Kind::AllReduce | Kind::Reduce | Kind::Broadcast, 0) => (one, one),
                    (Kind::ReduceScatter, 0) => (one, own),
                    (Kind::AllGather, 0) => (own, one),
                    (Kind::AllToAll | Kind::AllToAllV | Kind::Gather | Kind::Scatter, _)
                    | (Kind::Shift, _)
                    | (_, 3) => (one, other),
                    (_, 1) => (one, far),
                    _ => (far, one),
                };
                Step::new(kind, root, count, [input, output])
            });
            let steps = Vec::from_iter(steps);
            apply(&steps, &mut after);
            steps
        });
        let calls = calls.collect();
        Self {
            calls,
            before,
            after,
        }
    }
}
