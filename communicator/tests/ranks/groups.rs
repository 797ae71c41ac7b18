//! Groups, streams and splits.

use std::sync::Barrier;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use anyccl::{Buffer, Call, Cancel, Collective, Communicator, Group, Op, Rank};

use crate::cluster::{Cluster, on_threads, runtime};

/// Far more than a link holds.
const LARGE: usize = 6 << 20;

fn filled(comm: &Communicator, len: usize, value: u32) -> Buffer<u32> {
    let mut buffer = comm.device().alloc(len).unwrap();
    buffer.write(0, &vec![value; len]).unwrap();
    buffer
}

#[track_caller]
fn assert_filled(buffer: &Buffer<u32>, value: u32) {
    let mut found = vec![0; buffer.len()];
    buffer.read(0, &mut found).unwrap();
    assert!(
        found == vec![value; buffer.len()],
        "{} and so on, not {value}",
        found[0]
    );
}

fn finish(group: Group<'_>, in_background: bool) {
    if in_background {
        group.overlap(|_| ())
    } else {
        group.run()
    }
    .unwrap();
}

/// On each transport, and with each executor of a CPU.
fn each_way(size: usize, body: fn(&Communicator, bool)) {
    for transport in ["shm", "tcp"] {
        Cluster::of(size)
            .with("ANYCCL_TRANSPORTS", transport)
            .run(move |comm| {
                body(&comm, false);
                body(&comm, true);
            });
    }
}

#[test]
fn ranks_that_all_send_first_do_not_block_each_other() {
    each_way(3, |comm, in_background| {
        let rank = comm.rank().0;
        let next = Rank((rank + 1) % 3);
        let previous = Rank((rank + 2) % 3);
        let lens = [LARGE, 1, 0, 70_001];
        let sent: Vec<_> = (0..)
            .zip(lens)
            .map(|(i, len)| filled(comm, len, 10 * rank + i))
            .collect();
        let mut received = lens.map(|len| filled(comm, len, 99));
        let mut group = Group::new();
        sent.iter()
            .for_each(|data| group.add(comm, Call::send(data, next)).unwrap());
        for data in &mut received {
            group.add(comm, Call::receive(data, previous)).unwrap();
        }
        finish(group, in_background);
        (0..)
            .zip(&received)
            .for_each(|(i, data)| assert_filled(data, 10 * previous.0 + i));
    });
}

#[test]
fn a_group_serves_peers_that_take_its_calls_in_any_order() {
    each_way(2, |comm, in_background| {
        let sent = filled(comm, LARGE, comm.rank().0);
        let mut received = filled(comm, LARGE, 99);
        let peer = Rank(1 - comm.rank().0);
        // The first round makes the links, for which both ranks must be in the same call.
        for sends_first in [None, Some(true), Some(false)] {
            let mut calls = vec![Call::send(&sent, peer), Call::receive(&mut received, peer)];
            if let (Some(sends_first), Rank(0)) = (sends_first, peer) {
                calls.rotate_left(usize::from(!sends_first));
                calls.into_iter().for_each(|call| comm.run(call).unwrap());
            } else {
                let mut group = Group::new();
                calls
                    .into_iter()
                    .for_each(|call| group.add(comm, call).unwrap());
                finish(group, in_background);
            }
            assert_filled(&received, peer.0);
        }
    });
}

#[test]
fn a_group_holds_collectives_messages_and_sends_to_self() {
    each_way(3, |comm, in_background| {
        let rank = comm.rank();
        let mut sums = [3, 500_000, 3, 40_000].map(|len| filled(comm, len, rank.0));
        let own = filled(comm, 1000, 5);
        let mut copy = filled(comm, 1000, 99);
        let mut message = filled(comm, 200_000, rank.0);
        let mut group = Group::new();
        group.add(comm, Call::receive(&mut copy, rank)).unwrap();
        for data in &mut sums {
            group
                .add(comm, Call::in_place(Collective::AllReduce(Op::Sum), data))
                .unwrap();
        }
        match rank.0 {
            0 => group
                .add(comm, Call::receive(&mut message, Rank(2)))
                .unwrap(),
            2 => group.add(comm, Call::send(&message, Rank(0))).unwrap(),
            _ => {}
        }
        group.add(comm, Call::barrier()).unwrap();
        group.add(comm, Call::send(&own, rank)).unwrap();
        finish(group, in_background);
        sums.iter().for_each(|data| assert_filled(data, 3));
        assert_filled(&copy, 5);
        assert_filled(&message, if rank.0 == 1 { 1 } else { 2 });
    });
}

#[test]
fn one_thread_drives_several_ranks() {
    for transport in ["shm", "tcp"] {
        let comms = Cluster::of(3)
            .with("ANYCCL_TRANSPORTS", transport)
            .run(|comm| comm);
        on_threads(1, transport.into(), move |_| {
            for in_background in [false, true] {
                let mut data: Vec<_> = comms.iter().map(|c| filled(c, LARGE, c.rank().0)).collect();
                let mut group = Group::new();
                for (comm, data) in comms.iter().zip(&mut data) {
                    group
                        .add(comm, Call::in_place(Collective::AllReduce(Op::Sum), data))
                        .unwrap();
                }
                finish(group, in_background);
                data.iter().for_each(|data| assert_filled(data, 3));
            }
        });
    }
}

#[test]
fn a_non_blocking_call_returns_before_its_peer_has_called() {
    let started = Barrier::new(2);
    Cluster::of(2).run(move |comm| {
        let mut data = filled(&comm, 100_000, 1);
        comm.all_reduce(&mut data, Op::Sum).unwrap();
        let call = Call::in_place(Collective::AllReduce(Op::Sum), &mut data);
        if comm.rank() == Rank(0) {
            let mut group = Group::new();
            group.add(&comm, call).unwrap();
            assert!(group.is_connected());
            let done_early = group.overlap(|pending| (pending.is_done(), started.wait()).0);
            assert_eq!(done_early, Ok(false));
        } else {
            started.wait();
            comm.run(call).unwrap();
        }
        assert_filled(&data, 4);
    });
}

#[test]
fn call_order_holds_across_streams() {
    // A CPU rank runs the small call without a group.
    [2, 300_000].into_iter().for_each(follow_streams);
}

fn follow_streams(len: usize) {
    Cluster::of(2).run(move |comm| {
        let streams = [(); 3].map(|()| comm.device().stream().unwrap());
        let mut data = filled(&comm, len, 1);
        for round in 0..12 {
            let mut group = Group::new();
            let call = Call::in_place(Collective::AllReduce(Op::Sum), &mut data);
            // SAFETY: the streams and the buffer outlive the blocking call below.
            unsafe {
                group.add_on(&comm, call, streams[round % 3].raw()).unwrap();
                group.enqueue().unwrap();
            }
        }
        for calls in [13, 14] {
            comm.all_reduce(&mut data, Op::Sum).unwrap();
            assert_filled(&data, 1 << calls);
            assert_eq!(comm.statistics().calls, calls);
            assert!(comm.statistics().bytes_sent >= calls * len as u64 * 4);
        }
    });
}

#[test]
fn a_split_orders_by_key_and_works_beside_its_parent() {
    Cluster::of(5).run(|comm| {
        let rank = comm.rank().0;
        let color = (rank != 2).then_some(rank % 2);
        let Some(part) = comm
            .split(color, -(rank as i32), &Cancel::default())
            .unwrap()
        else {
            assert_eq!(rank, 2);
            return comm
                .all_reduce(&mut filled(&comm, 100_000, rank), Op::Sum)
                .unwrap();
        };
        assert_eq!((part.rank(), part.size()), (Rank(u32::from(rank < 2)), 2));
        let mut whole = filled(&comm, 100_000, rank);
        let mut own = filled(&comm, 100_000, rank);
        let mut group = Group::new();
        group
            .add(
                &part,
                Call::in_place(Collective::AllReduce(Op::Max), &mut own),
            )
            .unwrap();
        group
            .add(
                &comm,
                Call::in_place(Collective::AllReduce(Op::Sum), &mut whole),
            )
            .unwrap();
        group.run().unwrap();
        assert_filled(&whole, 10);
        assert_filled(&own, 4 - rank % 2);
    });
}

#[test]
fn memory_comes_back_when_communicators_end() {
    // Room for a few communicators at a time, but not for all of them.
    let runtime = runtime(&[("ANYCCL_MEMORY_LIMIT", "128M")]);
    let ids: Vec<_> = (0..40).map(|_| runtime.unique_id().unwrap()).collect();
    let held = on_threads(2, "cycles".into(), move |rank| {
        let device = runtime.device("cpu", 0).unwrap();
        let cycles = ids.iter().map(|id| {
            let comm = Communicator::join(&runtime, &device, id, rank, 2).unwrap();
            comm.all_reduce(&mut vec![0u8; 4 << 20], Op::Sum).unwrap();
            comm.statistics().link_bytes
        });
        cycles.sum::<u64>()
    });
    assert!(held.iter().sum::<u64>() > 128 << 20, "{held:?}");
}

#[test]
fn threads_that_start_on_new_streams_at_once_do_not_block_each_other() {
    let cluster = Cluster::on_first_device(4);
    // On a GPU, about one round in a hundred gives the driver its chance to share a queue.
    let rounds = if cluster.starts_with_a_gpu() { 400 } else { 5 };
    let arrived = AtomicUsize::new(0);
    cluster.with("ANYCCL_TIMEOUT", "20").run(move |comm| {
        let meet = || {
            let all = (arrived.fetch_add(1, Relaxed) + 1).next_multiple_of(4);
            while arrived.load(Relaxed) < all {
                std::thread::yield_now();
            }
        };
        let mut data = filled(&comm, 2, comm.rank().0);
        meet();
        for _ in 0..rounds {
            let stream = comm.device().stream().unwrap();
            for calls in [1, 3] {
                meet();
                for _ in 0..calls {
                    let mut group = Group::new();
                    let call = Call::in_place(Collective::AllReduce(Op::Max), &mut data);
                    // SAFETY: the stream and the buffer outlive the wait below.
                    unsafe {
                        group.add_on(&comm, call, stream.raw()).unwrap();
                        group.enqueue().unwrap();
                    }
                }
                comm.finalize().unwrap();
            }
            meet();
        }
        assert_filled(&data, 3);
    });
}
