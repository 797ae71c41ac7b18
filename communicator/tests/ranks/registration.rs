//! Calls on registered buffers: what they copy, and when a buffer is the program's again.

use std::sync::Barrier;
use std::time::Duration;

use anyccl::{Buffer, Call, Collective, Communicator, DataType, ErrorKind, Op, Rank};
use anyccl_conformance::graph::{Graph, Mode};

use crate::case::Case;
use crate::cluster::{Cluster, assert_error};

/// The least that is not copied.
const BYTES: usize = 256 << 10;
/// Long enough for a wrong access to happen. A longer delay only weakens a test.
const MOMENT: Duration = Duration::from_millis(200);

#[test]
fn every_collective_is_right_whichever_ranks_register() {
    cluster(3).run(|comm| {
        let collectives = Case::collectives(Op::Sum, Rank(1)).into_iter().enumerate();
        for ((index, collective), in_place) in
            collectives.flat_map(|c| [(c.clone(), false), (c, true)])
        {
            let case = Case {
                in_place,
                offset: index % 3 * 4,
                is_registered: (comm.rank().index() + index) % 4 != usize::from(in_place),
                ..Case::new(collective, DataType::U64, BYTES / 8 + 5)
            };
            case.check(&comm);
        }
        assert!(comm.zero_copy_bytes() > 0);
    });
}

#[test]
fn every_algorithm_averages_narrow_floats_in_registered_buffers() {
    for algorithm in ["one-shot", "two-shot", "ring", "tree", "halving-doubling"] {
        cluster(3).with("NCCL_ALGO", algorithm).run(|comm| {
            for in_place in [false, true] {
                let case = Case::new(
                    Collective::AllReduce(Op::Average),
                    DataType::Bf16,
                    BYTES / 2,
                );
                Case {
                    in_place,
                    is_registered: true,
                    ..case
                }
                .check(&comm);
            }
        });
    }
}

#[test]
fn only_large_registered_calls_copy_nothing_into_links() {
    cluster(2).run(|comm| {
        let moved = || {
            let done = comm.statistics();
            // Between GPUs, the receiver makes the one copy.
            done.bytes_sent + u64::from(comm.device().is_host()) * done.bytes_received
        };
        for collective in [
            Collective::AllToAll,
            Collective::Broadcast(Rank(0)),
            Collective::AllGather,
        ] {
            for (bytes, is_registered) in [(BYTES, true), (BYTES, false), (BYTES - 1, true)] {
                let before = (moved(), comm.zero_copy_bytes());
                let case = Case::new(collective.clone(), DataType::U8, bytes);
                Case {
                    is_registered,
                    ..case
                }
                .check(&comm);
                let expected = u64::from(is_registered && bytes == BYTES) * (moved() - before.0);
                assert_eq!(
                    comm.zero_copy_bytes() - before.1,
                    expected,
                    "{collective:?} of {bytes}"
                );
            }
        }
    });
}

#[test]
fn a_sender_may_overwrite_its_buffer_though_its_receiver_is_late() {
    on_two_ranks(|comm, _, mut data| {
        let _registration = comm.register(&data).unwrap();
        if comm.rank() == Rank(0) {
            comm.send(&data, Rank(1)).unwrap();
            return data.write(0, &[9; BYTES]).unwrap();
        }
        std::thread::sleep(MOMENT);
        comm.receive(&mut data, Rank(0)).unwrap();
        assert_holds(&data, 1);
    });
}

#[test]
fn a_call_outlives_the_registration_of_its_buffer() {
    on_two_ranks(|comm, meet, mut data| {
        let registration = comm.register(&data).unwrap();
        std::thread::scope(|scope| {
            if comm.rank() == Rank(0) {
                scope.spawn(|| comm.send(&data, Rank(1)).unwrap());
                std::thread::sleep(MOMENT);
            }
            drop(registration);
            meet.wait();
        });
        if comm.rank() == Rank(1) {
            comm.receive(&mut data, Rank(0)).unwrap();
        }
        assert_holds(&data, 1);
    });
}

#[test]
fn nobody_receives_what_a_sender_writes_after_its_abort() {
    on_two_ranks(|comm, meet, mut data| {
        let _registration = comm.register(&data).unwrap();
        if comm.rank() == Rank(0) {
            let _ = abort_during(comm, || comm.send(&data, Rank(1)));
            data.write(0, &[9; BYTES]).unwrap();
            meet.wait();
        } else {
            meet.wait();
            if comm.receive(&mut data, Rank(0)).is_ok() {
                assert_holds(&data, 1);
            }
        }
        meet.wait();
    });
}

#[test]
fn nothing_arrives_in_a_buffer_after_its_receiver_has_aborted() {
    on_two_ranks(|comm, meet, mut data| {
        let _registration = comm.register(&data).unwrap();
        if comm.rank() == Rank(1) {
            abort_during(comm, || comm.receive(&mut data, Rank(0))).unwrap_err();
        }
        meet.wait();
        if comm.rank() == Rank(0) {
            let _ = comm.send(&data, Rank(1));
        }
        std::thread::sleep(MOMENT);
        assert_holds(&data, 1 + comm.rank().0 as u8);
        meet.wait();
    });
}

#[test]
fn a_gpu_copies_memory_that_was_freed_while_it_was_registered() {
    if !Cluster::on_first_device(1).starts_with_a_gpu() {
        return eprintln!("skipped: TEST_DEVICES does not start with a GPU");
    }
    on_two_ranks(|comm, meet, mut data| {
        if comm.rank() == Rank(1) {
            meet.wait();
            return comm.receive(&mut data, Rank(0)).unwrap();
        }
        let address = data.address();
        // SAFETY: none, which is what programs get wrong.
        let _registration = unsafe { comm.register_raw(address, BYTES as u64) }.unwrap();
        drop(data);
        let later = comm.device().alloc::<u8>(BYTES).unwrap();
        meet.wait();
        comm.send(&later, Rank(1)).unwrap();
        assert_eq!(comm.zero_copy_bytes(), 0);
        if later.address() != address {
            eprintln!("skipped: the runtime has given another address");
        }
    });
}

#[test]
fn registered_buffers_serve_after_a_suspension() {
    on_two_ranks(|comm, _, mut data| {
        let _registration = comm.register(&data).unwrap();
        let counts = [(); 2].map(|()| {
            comm.broadcast(&mut data, Rank(0)).unwrap();
            crate::suspension::suspend(comm).unwrap();
            crate::suspension::resume(comm).unwrap();
            comm.zero_copy_bytes()
        });
        assert!(comm.rank() == Rank(1) || counts == [1, 2].map(|calls| calls * BYTES as u64));
        assert_holds(&data, 1);
    });
}

#[test]
fn a_longer_message_than_a_registered_receive_is_a_mismatch() {
    on_two_ranks(|comm, meet, data| {
        let _registration = comm.register(&data).unwrap();
        if comm.rank() == Rank(0) {
            let longer = comm.device().alloc::<u8>(2 * BYTES).unwrap();
            meet.wait();
            let _ = comm.send(&longer, Rank(1));
        } else {
            // Its chunks are shorter than a slot.
            let mut shorter = comm.device().alloc::<u8>(BYTES + 1024).unwrap();
            let _registration = comm.register(&shorter).unwrap();
            meet.wait();
            let outcome = comm.receive(&mut shorter, Rank(0));
            assert_error(&outcome, ErrorKind::InvalidUsage, "another call than");
        }
        meet.wait();
    });
}

#[test]
fn a_link_whose_position_replays_have_moved_lends_nothing() {
    if !Cluster::on_first_device(1).starts_with_a_gpu() {
        return eprintln!("skipped: TEST_DEVICES does not start with a GPU");
    }
    on_two_ranks(|comm, meet, mut data| {
        let (device, _registration) = (comm.device(), comm.register(&data).unwrap());
        let stream = device.stream().unwrap();
        device.make_current().unwrap();
        let mut pass = || {
            let call = match comm.rank() {
                Rank(0) => Call::send(&data, Rank(1)),
                _ => Call::receive(&mut data, Rank(0)),
            };
            // SAFETY: the stream and the buffer outlive the wait below.
            unsafe { comm.enqueue(call, stream.raw()) }.unwrap();
        };
        // SAFETY: the stream is the current device's.
        let graph =
            unsafe { Graph::capture(device.plugin(), stream.raw(), Mode::ThreadLocal, &mut pass) };
        meet.wait();
        // SAFETY: the stream and the buffer outlive the wait below.
        (0..3).for_each(|_| unsafe { graph.replay(stream.raw()) });
        pass();
        stream.synchronize().unwrap();
        assert_eq!(comm.zero_copy_bytes(), 0);
        assert_holds(&data, 1);
    });
}

/// GPUs reach each other's memory, and CPUs the network.
fn cluster(size: usize) -> Cluster {
    let cluster = Cluster::on_first_device(size).with("ANYCCL_VENDOR", "off");
    match cluster.starts_with_a_gpu() {
        // Between GPUs, only a call that goes round its rings lends.
        true => cluster.with("ANYCCL_CHUNK_BYTES", "1K"),
        false => cluster
            .with("ANYCCL_TRANSPORTS", "tcp")
            .with("ANYCCL_CHUNK_BYTES", "16K"),
    }
}

/// Each rank gets a buffer that holds its number plus one. Their links for it exist.
fn on_two_ranks(body: fn(&Communicator, &Barrier, Buffer<u8>)) {
    let meet = Barrier::new(2);
    cluster(2).run(move |comm| {
        let mut data = comm.device().alloc(BYTES).unwrap();
        match comm.rank() {
            Rank(0) => comm.send(&data, Rank(1)).unwrap(),
            _ => comm.receive(&mut data, Rank(0)).unwrap(),
        }
        data.write(0, &[1 + comm.rank().0 as u8; BYTES]).unwrap();
        meet.wait();
        body(&comm, &meet, data);
    });
}

fn abort_during<T>(comm: &Communicator, call: impl FnOnce() -> T) -> T {
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(MOMENT);
            comm.abort();
        });
        call()
    })
}

#[track_caller]
pub fn assert_holds(data: &Buffer<u8>, value: u8) {
    let mut found = vec![0; data.len()];
    data.read(0, &mut found).unwrap();
    assert_eq!(found.iter().find(|&&byte| byte != value), None);
}
