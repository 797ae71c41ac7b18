//! Windows, puts and signals.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use anyccl::nonblocking::{AsyncComm, AsyncGroup};
use anyccl::{Access, Buffer, Communicator, Counter, ErrorKind, Op, Put, Rank, Stream, Window};
use anyccl_conformance::graph::{Graph, Mode};

use crate::cluster::{Cluster, assert_error};
use crate::program::{download, upload};

/// More words than a pipe and the staging memory hold together.
const LARGE: usize = 400_003;

#[test]
fn every_rank_puts_to_every_rank_before_any_waits() {
    for cluster in on_each_transport(3) {
        let have_put = Barrier::new(3);
        cluster.run(move |comm| {
            for count in [0, 1, 1000, LARGE] {
                let (memory, window) = new_window(&comm, 3 * count + 1);
                let own = comm.rank().0;
                let sources = [0, 1, 2].map(|peer| upload(&comm, &words(3 * own + peer, count)));
                for (peer, source) in (0..).map(Rank).zip(&sources) {
                    let offset = 4 * count as u64 * u64::from(own);
                    comm.put(source, peer, &window, offset).unwrap();
                }
                have_put.wait();
                comm.wait_signals(&[0, 1, 2].map(|peer| (Rank(peer), 1)))
                    .unwrap();
                let expected = [0, 1, 2].map(|peer| words(3 * peer + own, count));
                assert!(download(&memory) == [expected.concat(), vec![0]].concat());
            }
        });
    }
}

#[test]
fn a_signal_follows_the_earlier_puts_and_the_last_put_wins() {
    for cluster in on_each_transport(2) {
        cluster.run(|comm| {
            let (memory, window) = new_window(&comm, LARGE);
            let [first, second] = [(1, LARGE), (2, 40_001)].map(|(seed, n)| words(seed, n));
            let sources = [&first, &second].map(|words| upload(&comm, words));
            let mut bytes = bytemuck::cast_slice::<_, u8>(&first).to_vec();
            // The target is in a collective, and then in its wait, while the puts come.
            for is_waiting in [false, true] {
                let offset = 131_071 + usize::from(is_waiting);
                if comm.rank() == Rank(0) {
                    comm.put(&sources[0], Rank(1), &window, 0).unwrap();
                    comm.put(&sources[1], Rank(1), &window, offset as u64)
                        .unwrap();
                    comm.signal(Rank(1)).unwrap();
                }
                if !is_waiting {
                    comm.barrier().unwrap();
                }
                if comm.rank() == Rank(1) {
                    comm.wait_signals(&[(Rank(0), 1), (Rank(0), 2)]).unwrap();
                    bytes.copy_from_slice(bytemuck::cast_slice(&first));
                    bytes[offset..][..4 * second.len()]
                        .copy_from_slice(bytemuck::cast_slice(&second));
                    assert!(bytemuck::cast_slice::<_, u8>(&download(&memory)) == bytes);
                }
                comm.barrier().unwrap();
            }
        });
    }
}

#[test]
fn a_wait_takes_only_the_signals_of_its_counter_and_needs_no_window() {
    let is_sent = AtomicBool::new(false);
    Cluster::of(2).run(move |comm| {
        let stream = comm.device().stream().unwrap();
        let counter = |context, index| Counter { context, index };
        if comm.rank() == Rank(0) {
            for other in [counter(0, 0), counter(1, 0), counter(0, 2), counter(1, 2)] {
                enqueue(&comm, Access::Signal(Rank(1), other, None), stream.raw());
            }
            stream.synchronize().unwrap();
            std::thread::sleep(Duration::from_millis(100));
            is_sent.store(true, SeqCst);
            enqueue(
                &comm,
                Access::Signal(Rank(1), counter(1, 2), None),
                stream.raw(),
            );
        } else {
            let wait = Access::Wait(vec![(Rank(0), counter(1, 2), 1)]);
            enqueue(&comm, wait.clone(), stream.raw());
            enqueue(&comm, wait, stream.raw());
            stream.synchronize().unwrap();
            assert!(is_sent.load(SeqCst));
        }
        comm.finish().unwrap();
    });
}

#[test]
fn a_put_outside_its_window_is_refused_and_writes_nothing() {
    Cluster::of(2).run(|comm| {
        // The peer's size counts, and not the origin's own.
        let (memory, window) = new_window(&comm, [100, 4][comm.rank().index()]);
        let data = upload(&comm, &[7; 3]);
        if comm.rank() == Rank(0) {
            for offset in [5, 16, u64::MAX] {
                let words = "window of rank 1 on host here has 16 bytes";
                let refused = comm.put(&data, Rank(1), &window, offset);
                assert_error(&refused, ErrorKind::InvalidArgument, words);
            }
            let refused = comm.put(&data, Rank(2), &window, 0);
            assert_error(&refused, ErrorKind::InvalidArgument, "no rank 2");
            comm.put(&data, Rank(1), &window, 4).unwrap();
        } else {
            comm.wait_signals(&[(Rank(0), 1)]).unwrap();
            assert_eq!(download(&memory), [0, 7, 7, 7]);
        }
        comm.barrier().unwrap();
    });
}

#[test]
fn a_deregistered_window_is_never_written_and_a_wait_for_its_data_fails() {
    let step = Barrier::new(2);
    Cluster::of(2).run(move |comm| {
        let [(first, asked), (second, unasked)] = [(); 2].map(|()| new_window(&comm, 2));
        let data = upload(&comm, &[7; 2]);
        if comm.rank() == Rank(0) {
            comm.put(&data, Rank(1), &asked, 0).unwrap();
            step.wait();
            step.wait();
            let refused = comm.put(&data, Rank(1), &unasked, 0);
            assert_error(
                &refused,
                ErrorKind::InvalidArgument,
                "has been deregistered",
            );
            step.wait();
        } else {
            step.wait();
            drop((asked, unasked));
            step.wait();
            step.wait();
            let waited = comm.wait_signals(&[(Rank(0), 1)]);
            assert_error(
                &waited,
                ErrorKind::InvalidUsage,
                "rank 0 on host here has put",
            );
            assert_eq!([download(&first), download(&second)], [[0; 2]; 2]);
        }
    });
}

#[test]
fn an_enqueued_wait_outlives_its_window() {
    let step = Barrier::new(2);
    Cluster::of(2).run(move |comm| {
        let (memory, window) = new_window(&comm, 2);
        let (data, stream) = (upload(&comm, &[7; 2]), comm.device().stream().unwrap());
        if comm.rank() == Rank(0) {
            step.wait();
            comm.put(&data, Rank(1), &window, 0).unwrap();
        } else {
            enqueue(&comm, wait_for(0), stream.raw());
            drop(window);
            step.wait();
            stream.synchronize().unwrap();
            assert_eq!(download(&memory), [7; 2]);
        }
    });
}

#[test]
fn a_rank_that_has_ended_has_delivered_its_puts() {
    for cluster in on_each_transport(2) {
        let has_ended = Barrier::new(2);
        cluster.run(move |comm| {
            let (memory, window) = new_window(&comm, LARGE);
            if comm.rank() == Rank(0) {
                let data = upload(&comm, &words(1, LARGE));
                comm.put(&data, Rank(1), &window, 0).unwrap();
                drop(comm);
                has_ended.wait();
                return;
            }
            has_ended.wait();
            comm.wait_signals(&[(Rank(0), 1)]).unwrap();
            assert!(download(&memory) == words(1, LARGE));
            let more = comm.wait_signals(&[(Rank(0), 1)]);
            assert_error(&more, ErrorKind::Remote, "rank 0 on host here");
        });
    }
}

#[test]
fn a_lost_peer_fails_a_wait_which_holds_its_stream_until_the_abort() {
    let enqueued = Barrier::new(2);
    Cluster::of(2).run(move |comm| {
        let stream = comm.device().stream().unwrap();
        if comm.rank() == Rank(1) {
            enqueued.wait();
            return comm.abort();
        }
        enqueue(&comm, wait_for(1), stream.raw());
        enqueued.wait();
        while comm.check().is_ok() {
            std::thread::sleep(Duration::from_millis(10));
        }
        assert_error(
            &comm.check(),
            ErrorKind::Remote,
            "rank 1 on host here aborted",
        );
        let is_aborted = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(Duration::from_millis(100));
                is_aborted.store(true, SeqCst);
                comm.abort();
            });
            stream.synchronize().unwrap();
            assert!(is_aborted.load(SeqCst));
        });
    });
}

#[test]
fn a_wait_that_is_aborted_before_its_group_is_launched_is_refused() {
    Cluster::of(1).run(|ready| {
        let (comm, stream) = (AsyncComm::new(true), ready.device().stream().unwrap());
        let mut group = AsyncGroup::default();
        // SAFETY: the stream outlives the group, and the call has no source.
        unsafe { group.access(&comm, &ready, wait_for(0), stream.raw()) }.unwrap();
        ready.abort();
        assert_error(&group.launch(), ErrorKind::Aborted, "has aborted");
    });
}

#[test]
fn a_wait_for_a_peer_that_never_signals_times_out_with_its_name() {
    let has_failed = Barrier::new(2);
    Cluster::of(2)
        .with("ANYCCL_TIMEOUT", "0.3")
        .run(move |comm| {
            if comm.rank() == Rank(0) {
                let waited = comm.wait_signals(&[(Rank(1), 1)]);
                assert_error(&waited, ErrorKind::Timeout, "rank 1 on host here to signal");
            }
            has_failed.wait();
        });
}

#[test]
fn an_aborted_wait_fails_the_communicator_that_would_pass_its_window_on() {
    let step = Barrier::new(2);
    Cluster::of(2).run(move |comm| {
        let other = comm
            .split(Some(0), 0, &Default::default())
            .unwrap()
            .unwrap();
        let (memory, _window) = new_window(&comm, 2);
        let (_target, window) = new_window(&other, 2);
        let stream = comm.device().stream().unwrap();
        if comm.rank() == Rank(0) {
            other.put(&memory, Rank(1), &window, 0).unwrap();
            enqueue(&comm, wait_for(1), stream.raw());
            enqueue(&other, put_to(1, &memory, &window), stream.raw());
            comm.abort();
            stream.synchronize().unwrap();
        } else {
            let waited = other.wait_signals(&[(Rank(0), 2)]);
            assert_error(&waited, ErrorKind::Remote, "queued behind");
        }
        step.wait();
    });
}

#[test]
fn a_graph_passes_data_round_a_ring_between_collectives() {
    for cluster in on_each_transport(3) {
        cluster.run(|comm| {
            let device = comm.device();
            device.make_current().unwrap();
            let (own, stream) = (comm.rank().0, device.stream().unwrap());
            let (memory, window) = new_window(&comm, 50_000);
            let [mut data, mut ones] = [50_000, 1].map(|count| upload(&comm, &vec![1; count]));
            let calls = [
                put_to((own + 1) % 3, &data, &window),
                wait_for((own + 2) % 3),
            ];
            let record =
                || (calls.iter()).for_each(|call| enqueue(&comm, call.clone(), stream.raw()));
            // SAFETY: the stream is the current device's.
            let capture = || unsafe {
                Graph::capture(device.plugin(), stream.raw(), Mode::ThreadLocal, record)
            };
            let graph = (!device.is_host()).then(capture);
            for round in 0..4 {
                data.write(0, &words(3 * round + own, 50_000)).unwrap();
                match &graph {
                    // SAFETY: the stream and the buffers outlive the wait.
                    Some(graph) if round != 2 => unsafe { graph.replay(stream.raw()) },
                    _ => record(),
                }
                // It runs on another stream, and follows them.
                comm.all_reduce(&mut ones, Op::Max).unwrap();
                assert!(download(&memory) == words(3 * round + (own + 2) % 3, 50_000));
                comm.barrier().unwrap();
            }
        });
    }
}

#[test]
fn a_plugin_without_the_extension_leaves_every_rank_without_windows() {
    if std::env::var_os(crate::suspension::ON_LEVEL_ONE).is_none() {
        return eprintln!("skipped: it needs a GPU plugin of level 1");
    }
    Cluster::of(2).run(|comm| {
        let words = "which the hip plugin of rank 1 lacks";
        assert_error(&comm.signal(Rank(0)), ErrorKind::Unsupported, words);
        comm.barrier().unwrap();
    });
}

fn on_each_transport(size: usize) -> [Cluster; 2] {
    ["shm", "tcp"].map(|name| Cluster::of(size).with("ANYCCL_TRANSPORTS", name))
}

fn words(seed: u32, count: usize) -> Vec<u32> {
    (0..count as u32)
        .map(|index| index * 31 + seed + 1)
        .collect()
}

fn new_window(comm: &Communicator, count: usize) -> (Buffer<u32>, Window) {
    let memory = comm.device().alloc(count).unwrap();
    // SAFETY: every test keeps the memory while it waits, and reads it only between waits.
    let window = unsafe { comm.window(memory.address(), 4 * count as u64) };
    (memory, window.unwrap())
}

fn put_to(peer: u32, data: &Buffer<u32>, window: &Window) -> Access {
    let put = Put {
        source: data.address(),
        bytes: 4 * data.len() as u64,
        window: window.id(),
        offset: 0,
    };
    Access::Signal(Rank(peer), Counter::default(), Some(put))
}

fn wait_for(peer: u32) -> Access {
    Access::Wait(vec![(Rank(peer), Counter::default(), 1)])
}

fn enqueue(comm: &Communicator, access: Access, stream: Stream) {
    // SAFETY: every test waits for the stream before it touches or drops the buffers.
    unsafe { comm.enqueue_access(access, stream) }.unwrap();
}
