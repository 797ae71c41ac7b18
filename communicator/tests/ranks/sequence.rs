//! No call gets another's data, and nothing that is sent goes missing unnoticed.

use std::sync::Barrier;

use anyccl::{Call, Collective, Communicator, ErrorKind, Group, Op, Rank, Result};

use crate::cluster::{Cluster, assert_error};
use crate::program::{Dice, Kind, Step, download, upload};

const LARGEST: usize = 300;

/// Runs a step whose every input is `label`, and checks that no other word comes out of it.
fn run(comm: &Communicator, mut step: Step, label: u32) -> Result<()> {
    let rank = comm.rank().index();
    let size = comm.size() as usize;
    let half = size * LARGEST;
    let memory = upload(comm, &[vec![label; half], vec![0; half]].concat());
    step.output = half;
    let mut group = Group::new();
    step.add(&mut group, comm, &memory)?;
    group.run()?;
    let output = &download(&memory)[step.writes(rank, size)];
    assert!(
        output.iter().all(|&word| word == label),
        "{step:?} gave {output:?} for {label}"
    );
    Ok(())
}

fn step(kind: Kind, root: usize, count: usize) -> Step {
    let op = Op::Max;
    Step {
        op,
        ..Step::new(kind, root, count, [0, 0])
    }
}

fn run_all(comm: &Communicator, steps: &[Step]) -> Result<()> {
    (steps.iter().zip(1..)).try_for_each(|(&step, label)| run(comm, step, label))
}

fn each_transport(size: usize) -> [Cluster; 2] {
    ["shm", "tcp"].map(|transport| Cluster::of(size).with("ANYCCL_TRANSPORTS", transport))
}

#[test]
fn an_empty_receive_does_not_match_a_send_of_four_elements() {
    for cluster in each_transport(3) {
        cluster.run(|comm| {
            let input = upload(&comm, &[7; 12]);
            let mut output = upload(&comm, &[0; 12]);
            let sends = vec![0..4, 4..8, 8..12];
            let mut receives = sends.clone();
            if comm.rank() == Rank(1) {
                receives[0] = 0..0;
            }
            let collective = Collective::AllToAllV { sends, receives };
            let outcome = comm.run(Call::new(collective, &input, &mut output));
            let outcome = outcome.and_then(|()| run_all(&comm, &[step(Kind::AllToAll, 0, 4); 2]));
            let words = "send of 16 bytes in all-to-all, for a receive of 0 bytes in all-to-all";
            assert_error(&outcome, ErrorKind::InvalidUsage, words);
        });
    }
}

#[test]
fn a_gather_with_different_roots_gives_no_later_call_its_data() {
    different_roots(Kind::Gather, "gather", 1);
}

#[test]
fn a_scatter_with_different_roots_gives_no_later_call_its_data() {
    different_roots(Kind::Scatter, "scatter", 0);
}

/// Each rank's root is `distance` ranks away, so that both only send.
fn different_roots(kind: Kind, name: &'static str, distance: usize) {
    for next in [Kind::AllToAll, Kind::Gather, Kind::Scatter, Kind::Shift] {
        Cluster::of(2).run(move |comm| {
            let odd = step(kind, comm.rank().index() ^ distance, 4);
            let outcome = run_all(&comm, &[odd, step(next, 1, 4), step(Kind::Barrier, 0, 0)]);
            for root in 0..2 {
                let words = format!("{name} of 16 bytes with root {root}");
                assert_error(&outcome, ErrorKind::InvalidUsage, &words);
            }
        });
    }
}

#[test]
fn making_links_ahead_is_no_call() {
    Cluster::of(3).run(|comm| {
        let mut data = upload(&comm, &[1; 3]);
        let mut group = Group::new();
        comm.barrier().unwrap();
        // Rank 2 waits for its link from the late root, while rank 1 is in the next call.
        if comm.rank() == Rank(0) {
            std::thread::sleep(std::time::Duration::from_millis(1200));
        }
        if comm.rank() != Rank(1) {
            group
                .add(
                    &comm,
                    Call::in_place(Collective::Scatter(Rank(0)), &mut data),
                )
                .unwrap();
            group.connect().unwrap();
        }
        comm.barrier().unwrap();
    });
}

#[test]
fn an_empty_collective_or_a_barrier_does_not_pair_with_the_next_call() {
    let empty = (step(Kind::AllReduce, 0, 0), "all-reduce (max) of 0 u32");
    for (odd, words) in [empty, (step(Kind::Barrier, 0, 0), "barrier")] {
        Cluster::of(2).run(move |comm| {
            let usual = step(Kind::AllReduce, 0, 4);
            let outcome = run(&comm, [odd, usual][comm.rank().index()], 1);
            assert_error(&outcome, ErrorKind::InvalidUsage, words);
            assert_error(
                &outcome,
                ErrorKind::InvalidUsage,
                "all-reduce (max) of 4 u32",
            );
        });
    }
}

#[test]
fn a_call_that_only_one_rank_makes_shifts_no_data() {
    for extra in [Kind::Broadcast, Kind::Scatter] {
        Cluster::of(2).run(move |comm| {
            let steps = [
                step(extra, 0, 4),
                step(Kind::AllGather, 0, 4),
                step(Kind::Barrier, 0, 0),
            ];
            let outcome = run_all(&comm, &steps[comm.rank().index()..]);
            assert_error(&outcome, ErrorKind::InvalidUsage, "all-gather of 16 bytes");
        });
    }
}

#[test]
fn one_ranks_exchange_may_stand_for_the_others_all_to_all() {
    for cluster in each_transport(3) {
        cluster.run(|comm| {
            for round in 0..3 {
                for count in [0, 4, 4] {
                    match comm.rank().0 == round {
                        true => exchange(&comm, count),
                        false => run(&comm, step(Kind::AllToAll, 0, count), 9).unwrap(),
                    }
                    run(&comm, step(Kind::AllToAll, 0, count), 8).unwrap();
                    run(&comm, step(Kind::Gather, 1, count), 7).unwrap();
                }
                comm.barrier().unwrap();
            }
            comm.finish().unwrap();
        });
    }
}

#[test]
fn an_exchange_matches_sends_and_receives_that_are_made_one_by_one() {
    for cluster in each_transport(2) {
        cluster.run(|comm| {
            if comm.rank() == Rank(0) {
                return exchange(&comm, 4);
            }
            let mut data = upload(&comm, &[9; 4]);
            comm.send(&data, Rank(0)).unwrap();
            comm.receive(&mut data, Rank(0)).unwrap();
        });
    }
}

#[test]
fn a_receive_from_a_group_that_waits_for_this_ranks_link_is_a_cycle() {
    Cluster::of(2).run(|comm| {
        let outcome = match comm.rank() {
            Rank(0) => run(&comm, step(Kind::AllToAll, 0, 4), 1),
            _ => comm.receive(&mut upload(&comm, &[0; 4]), Rank(0)),
        };
        assert_error(&outcome, ErrorKind::InvalidUsage, "in a cycle");
    });
}

#[test]
fn a_collective_in_a_group_that_waits_for_a_later_calls_link_is_a_cycle() {
    Cluster::of(2).run(|comm| {
        let mut data = [(); 2].map(|()| upload(&comm, &[1; 4]));
        let [sum, exchanged] = &mut data;
        let mut group = Group::new();
        let call = Call::in_place(Collective::AllReduce(Op::Sum), sum);
        group.add(&comm, call).unwrap();
        if comm.rank() == Rank(0) {
            group.add(&comm, Call::receive(exchanged, Rank(1))).unwrap();
        }
        assert_error(&group.run(), ErrorKind::InvalidUsage, "in a cycle");
    });
}

/// An all-to-all as PyTorch for CUDA makes it.
fn exchange(comm: &Communicator, count: usize) {
    let input = upload(comm, &vec![9; count]);
    let mut group = Group::new();
    let mut outputs = Vec::from_iter((0..comm.size()).map(|_| upload(comm, &vec![0; count])));
    for (peer, output) in (0..).map(Rank).zip(&mut outputs) {
        group.add(comm, Call::send(&input, peer)).unwrap();
        group.add(comm, Call::receive(output, peer)).unwrap();
    }
    group.run().unwrap();
    let expected = vec![9; count];
    assert!(outputs.iter().all(|output| download(output) == expected));
}

/// The collectives in which rank 0 sends to rank 1, with their roots and names.
const OF_MESSAGES: [(Kind, usize, &str); 3] = [
    (Kind::AllToAll, 0, "all-to-all"),
    (Kind::Gather, 1, "gather"),
    (Kind::Scatter, 0, "scatter"),
];

#[test]
fn a_stray_send_is_no_part_of_the_next_collective() {
    for (cluster, (kind, root, name)) in each_transport(2).iter().cycle().zip(OF_MESSAGES) {
        cluster.run(move |comm| {
            // The peer's error may arrive before the send has returned.
            let sent = match comm.rank() {
                Rank(0) => comm.send(&upload(&comm, &[7; 4]), Rank(1)),
                _ => Ok(()),
            };
            let steps = [step(kind, root, 4); 3];
            let outcome =
                (sent.and_then(|()| run_all(&comm, &steps))).and_then(|()| comm.barrier());
            let words = format!("send of 16 bytes, for a receive of 16 bytes in {name}");
            assert_error(&outcome, ErrorKind::InvalidUsage, &words);
        });
    }
}

#[test]
fn a_stray_receive_takes_no_part_of_a_collective() {
    for (cluster, (kind, root, name)) in each_transport(2).iter().cycle().zip(OF_MESSAGES) {
        cluster.run(move |comm| {
            run(&comm, step(kind, root, 4), 1).unwrap();
            let outcome = match comm.rank() {
                Rank(0) => run(&comm, step(kind, root, 4), 1).and_then(|()| comm.barrier()),
                _ => comm.receive(&mut upload(&comm, &[0; 4]), Rank(0)),
            };
            let words = format!("send of 16 bytes in {name}");
            assert_error(&outcome, ErrorKind::InvalidUsage, &words);
        });
    }
}

#[test]
fn an_exchange_with_one_send_too_many_is_no_all_to_all() {
    Cluster::of(2).run(|comm| {
        let input = upload(&comm, &[7; 4]);
        let mut output = upload(&comm, &[0; 4]);
        let outcome = if comm.rank() == Rank(0) {
            let mut group = Group::new();
            group.add(&comm, Call::send(&input, Rank(1))).unwrap();
            group.add(&comm, Call::send(&input, Rank(1))).unwrap();
            let receive = Call::receive(&mut output, Rank(1));
            group.add(&comm, receive).unwrap();
            group.run()
        } else {
            run(&comm, step(Kind::AllToAll, 0, 4), 1)
        };
        assert_error(&outcome, ErrorKind::InvalidUsage, "in all-to-all");
    });
}

#[test]
fn a_message_that_nobody_receives_is_reported_by_the_rank_that_finishes_last() {
    for cluster in each_transport(2) {
        for first in [Rank(0), Rank(1)] {
            let turn = Barrier::new(2);
            let outcomes = cluster.run(move |comm| {
                run(&comm, step(Kind::Shift, 1, 4), 1).unwrap();
                if comm.rank() == Rank(0) {
                    comm.send(&upload(&comm, &[5; 5]), Rank(1)).unwrap();
                }
                turn.wait();
                let early = (comm.rank() == first).then(|| comm.finish());
                turn.wait();
                early.unwrap_or_else(|| comm.finish())
            });
            let last = &outcomes[1 - first.index()];
            let words = "called send of 20 bytes, whose data rank 1 on host here never received";
            assert_error(last, ErrorKind::InvalidUsage, words);
        }
    }
}

#[test]
fn one_changed_argument_fails_every_rank_and_gives_no_call_anothers_data() {
    // Most of a case's time is spent waiting for the ranks to compare their calls.
    std::thread::scope(|scope| {
        for size in [2, 3] {
            let on_cpu =
                ["shm", "tcp"].map(|way| Cluster::on_cpu(size).with("ANYCCL_TRANSPORTS", way));
            for (first, cluster) in [2 * size, 2 * size + 1].into_iter().zip(on_cpu) {
                let change = move |seed| change_one_argument(cluster.clone(), seed as u64);
                scope.spawn(move || (first..68).step_by(4).for_each(change));
            }
        }
    });
}

pub fn change_one_argument(cluster: Cluster, seed: u64) {
    let mut dice = Dice::new(seed);
    let size = cluster.size();
    let counts = [0, 4, 4, 4, LARGEST];
    let usual = (0..8).map(|_| step(dice.kind(), dice.below(size), dice.pick(&counts)));
    let usual = Vec::from_iter(usual.chain([step(Kind::Barrier, 0, 0)]));
    let mut odd = usual.clone();
    let odd_rank = Rank(dice.below(size) as u32);
    loop {
        use Kind::*;
        let call = &mut odd[dice.below(8)];
        match (call.kind, dice.below(3)) {
            (Reduce | Broadcast | Gather | Scatter, 0 | 1) => call.root = (call.root + 1) % size,
            (AllReduce | Reduce | ReduceScatter, 0 | 2) => call.op = Op::Min,
            // These have no argument that another rank sees.
            (Barrier, _) => continue,
            (Shift, _) if call.root == 0 => continue,
            _ => {
                call.count = if call.count == 4 {
                    dice.pick(&[0, 5])
                } else {
                    4
                }
            }
        }
        break;
    }
    cluster.run(move |comm| {
        let outcome = run_all(
            &comm,
            if comm.rank() == odd_rank {
                &odd
            } else {
                &usual
            },
        );
        let error = outcome.expect_err(&format!("seed {seed}"));
        let names_both = ["and not", "for a receive of", "in a cycle"];
        let names_both = names_both
            .iter()
            .any(|words| error.to_string().contains(words));
        assert!(
            error.kind() == ErrorKind::InvalidUsage && names_both,
            "seed {seed}: {error}"
        );
    });
}
