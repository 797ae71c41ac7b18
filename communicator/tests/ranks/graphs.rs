//! Calls that are captured into a graph, and replayed among eager ones.

use std::sync::Barrier;

use anyccl::abi::Stream;
use anyccl::{Buffer, Call, Collective, Communicator, ErrorKind, Group, Op, Rank};
use anyccl_conformance::graph::{Graph, Mode, allocate_in, follow};

use crate::cluster::{Cluster, assert_error};

/// An all-reduce, and then an exchange of its result round a ring.
pub struct Step<'a> {
    comm: &'a Communicator,
    sum: Buffer<u32>,
    passed: Buffer<u32>,
}

#[test]
fn replays_mix_with_eager_calls_on_any_stream() {
    for cluster in each_way(3) {
        cluster.run(|comm| {
            for count in [5, 70_001] {
                replay_and_call(&comm, count);
            }
        });
    }
}

/// As PyTorch's asynchronous calls are.
#[test]
fn calls_may_be_captured_on_streams_that_are_forked_from_the_capture() {
    for cluster in each_way(2).into_iter().take(1) {
        cluster.run(|comm| {
            let device = comm.device();
            let own = [(); 3].map(|()| device.stream().unwrap());
            let [origin, forks @ ..] = own.each_ref().map(|stream| stream.raw());
            let mut steps = [(); 3].map(|()| Step::new(&comm, 1000));
            let mut record = || {
                let places = steps.iter_mut().zip([forks[0], forks[1], forks[0]]);
                places.for_each(|(step, stream)| step.enqueue(stream));
            };
            let graph = (!device.is_host()).then(|| {
                let plugin = device.plugin();
                // SAFETY: the streams are the current device's.
                unsafe {
                    Graph::capture(plugin, origin, Mode::ThreadLocal, || {
                        if plugin == "cuda" {
                            allocate_in(origin);
                        }
                        forks.iter().for_each(|&fork| follow(plugin, origin, fork));
                        record();
                        forks.iter().for_each(|&fork| follow(plugin, fork, origin));
                    })
                }
            });
            if device.is_host() {
                steps[0].capture(origin);
            }
            for round in 1..=2 {
                steps.iter_mut().for_each(|step| step.fill(round));
                match &graph {
                    // SAFETY: the stream and the buffers outlive the wait.
                    Some(graph) => unsafe { graph.replay(origin) },
                    None => steps.iter_mut().for_each(|step| step.enqueue(origin)),
                }
                own[0].synchronize().unwrap();
                steps.iter().for_each(|step| step.check(round));
            }
        });
    }
}

#[test]
fn an_eager_call_may_come_in_the_middle_of_another_streams_capture() {
    for cluster in each_way(2).into_iter().take(1) {
        cluster.run(|comm| {
            let device = comm.device();
            let own = [(); 2].map(|()| device.stream().unwrap());
            let [captured, other] = own.each_ref().map(|stream| stream.raw());
            let mut steps = [(); 4].map(|()| Step::new(&comm, 1000));
            steps.iter_mut().for_each(|step| step.fill(1));
            let [before, eager, first, second] = &mut steps;
            before.enqueue(captured);
            if device.is_host() {
                [eager, first, second]
                    .into_iter()
                    .for_each(|step| step.enqueue(other));
            } else {
                let record = || {
                    first.enqueue(captured);
                    eager.enqueue(other);
                    second.enqueue(captured);
                };
                // SAFETY: the stream is the current device's, and the buffers outlive the wait.
                unsafe {
                    Graph::capture(device.plugin(), captured, Mode::ThreadLocal, record)
                        .replay(captured);
                }
            }
            own.iter().for_each(|stream| stream.synchronize().unwrap());
            steps.iter().for_each(|step| step.check(1));
        });
    }
}

#[test]
fn abort_ends_a_replay_that_waits_for_its_peer() {
    for cluster in each_way(2) {
        let aborted = Barrier::new(2);
        cluster.run(move |comm| {
            let mut step = Step::new(&comm, 1000);
            let own = comm.device().stream().unwrap();
            let graph = step.capture(own.raw());
            aborted.wait();
            if let Some(graph) = graph.filter(|_| comm.rank() == Rank(0)) {
                // SAFETY: the stream and the buffers outlive the wait.
                unsafe { graph.replay(own.raw()) };
                std::thread::sleep(std::time::Duration::from_millis(50));
                comm.abort();
                own.synchronize().unwrap();
                assert_error(&comm.check(), ErrorKind::Aborted, "has aborted");
            }
            aborted.wait();
        });
    }
}

#[test]
fn calls_that_differ_after_a_capture_fail_every_rank() {
    // The second is the captured call, which a replay could have stood in for.
    for (usual, cluster) in [7, 1000].into_iter().zip(each_way(2)) {
        cluster.run(move |comm| {
            let mut step = Step::new(&comm, 1000);
            let own = comm.device().stream().unwrap();
            let mut large = comm.device().alloc::<u32>(1 << 20).unwrap();
            let mut small = comm.device().alloc::<u32>(usual).unwrap();
            comm.broadcast(&mut large, Rank(0)).unwrap();
            comm.all_reduce(&mut small, Op::Sum).unwrap();
            let graph = step.capture(own.raw());
            match &graph {
                // SAFETY: the stream and the buffers outlive the wait.
                Some(graph) => unsafe { graph.replay(own.raw()) },
                None => step.enqueue(own.raw()),
            }
            own.synchronize().unwrap();
            // They use different links, so no chunk shows the difference.
            let outcome = match comm.rank().0 {
                0 => comm.all_reduce(&mut small, Op::Sum),
                _ => comm.broadcast(&mut large, Rank(0)),
            };
            assert_error(
                &outcome,
                ErrorKind::InvalidUsage,
                "broadcast of 4194304 bytes",
            );
        });
    }
}

#[test]
fn ranks_that_number_their_calls_differently_after_replays_may_wait_for_each_other() {
    for cluster in each_way(2).into_iter().take(1) {
        cluster.run(|comm| {
            let mut step = Step::new(&comm, 10);
            let own = comm.device().stream().unwrap();
            let graph = step.capture(own.raw());
            for _ in 0..2 {
                match graph.as_ref().filter(|_| comm.rank() == Rank(0)) {
                    // SAFETY: the stream and the buffers outlive the wait.
                    Some(graph) => unsafe { graph.replay(own.raw()) },
                    None => step.enqueue(own.raw()),
                }
            }
            own.synchronize().unwrap();
            // More than a journal keeps, and then one for which a rank is late.
            let mut buffers = [1, 2, 3].map(|count| comm.device().alloc::<u32>(count).unwrap());
            for call in 0..=2100 {
                if call == 2100 && comm.rank() == Rank(1) {
                    std::thread::sleep(std::time::Duration::from_secs(4));
                }
                comm.all_reduce(&mut buffers[call % 3], Op::Sum).unwrap();
            }
        });
    }
}

#[test]
fn a_rank_that_missed_the_first_survey_may_not_capture_what_the_others_called_before_it() {
    for cluster in each_way(2).into_iter().skip(1).take(1) {
        let cluster = cluster.with_each("ANYCCL_HOSTID", &["late", "early"]);
        cluster.run(|comm| {
            let device = comm.device();
            let mut small = device.alloc::<u32>(1).unwrap();
            let mut large = device.alloc::<u32>(2 << 20).unwrap();
            let own = device.stream().unwrap();
            comm.broadcast(&mut small, Rank(1)).unwrap();
            let outcome = if comm.rank() == Rank(1) {
                // It has its link now, and does not wait for the other rank.
                comm.broadcast(&mut small, Rank(1)).unwrap();
                comm.all_reduce(&mut large, Op::Sum)
            } else {
                while comm.topology().findings().is_none() {
                    std::thread::sleep(std::time::Duration::from_millis(50));
                }
                std::thread::sleep(std::time::Duration::from_secs(1));
                let record = || {
                    let call = Call::in_place(Collective::Broadcast(Rank(1)), &mut small);
                    let mut group = Group::new();
                    // SAFETY: the graph is never replayed.
                    let _ = unsafe {
                        (group.add_on(&comm, call, own.raw())).and_then(|()| group.enqueue())
                    };
                };
                device.make_current().unwrap();
                // SAFETY: the stream is the current device's.
                unsafe { Graph::capture(device.plugin(), own.raw(), Mode::ThreadLocal, record) };
                comm.check()
            };
            let error = outcome.unwrap_err().to_string();
            assert!(error.contains("capture it on all ranks"), "{error}");
        });
    }
}

/// Each transport, with each executor for the eager calls.
pub fn each_way(size: usize) -> Vec<Cluster> {
    if !Cluster::of(size).starts_with_a_gpu() {
        eprintln!("skipped: TEST_DEVICES does not start with a GPU");
        return Vec::new();
    }
    let ways = [
        ("shm", "auto"),
        ("tcp", "auto"),
        ("shm", "basic"),
        ("tcp", "basic"),
    ];
    let cluster = |(transport, executor)| {
        let cluster = Cluster::of(size).with("ANYCCL_TRANSPORTS", transport);
        cluster.with("ANYCCL_EXECUTOR", executor)
    };
    ways.map(cluster).into()
}

pub fn replay_and_call(comm: &Communicator, count: usize) {
    let own = [(); 2].map(|()| comm.device().stream().unwrap());
    let [first, second] = own.each_ref().map(|stream| stream.raw());
    let mut captured = Step::new(comm, count);
    let mut eager = Step::new(comm, count);
    eager.fill(0);
    eager.enqueue(first);
    comm.finalize().unwrap();
    eager.check(0);

    let mut graph = captured.capture(first);
    for round in 1..=4 {
        captured.fill(round);
        eager.fill(10 + round);
        // Only the communicator orders the two, and not their streams.
        let mut replay = |stream| match &graph {
            // SAFETY: the stream and the buffers outlive the wait below.
            Some(graph) => unsafe { graph.replay(stream) },
            None => captured.enqueue(stream),
        };
        if round % 2 == 0 {
            eager.enqueue(first);
            replay(second);
        } else {
            replay(first);
            eager.enqueue(second);
        }
        // The links must go on working for what is enqueued, and for what comes after.
        graph.take_if(|_| round == 3);
        own.iter().for_each(|stream| stream.synchronize().unwrap());
        comm.check().unwrap();
        captured.check(round);
        eager.check(10 + round);
    }
    comm.finalize().unwrap();
}

impl<'a> Step<'a> {
    pub fn new(comm: &'a Communicator, count: usize) -> Self {
        comm.device().make_current().unwrap();
        let [sum, passed] = [(); 2].map(|()| comm.device().alloc(count).unwrap());
        Self { comm, sum, passed }
    }

    pub fn fill(&mut self, round: u32) {
        let rank = self.comm.rank().0;
        let values: Vec<_> = (0..self.sum.len() as u32)
            .map(|i| i * round + rank)
            .collect();
        self.sum.write(0, &values).unwrap();
    }

    pub fn check(&self, round: u32) {
        let size = self.comm.size();
        let mut found = vec![0; self.sum.len()];
        for buffer in [&self.sum, &self.passed] {
            buffer.read(0, &mut found).unwrap();
            let expected = (0..).map(|i| size * i * round + size * (size - 1) / 2);
            assert!(
                found.iter().zip(expected).all(|(&a, b)| a == b),
                "round {round}"
            );
        }
    }

    /// Only connects on a CPU, which has no graphs.
    pub fn capture(&mut self, stream: Stream) -> Option<Graph> {
        let device = self.comm.device();
        if device.is_host() {
            self.submit(stream, |group| group.connect().unwrap());
            return None;
        }
        let record = || self.enqueue(stream);
        // SAFETY: the stream is the current device's. Other ranks' threads are not held to it.
        Some(unsafe { Graph::capture(device.plugin(), stream, Mode::ThreadLocal, record) })
    }

    pub fn enqueue(&mut self, stream: Stream) {
        // SAFETY: every test waits for the streams before it touches or drops the buffers.
        self.submit(stream, |group| unsafe { group.enqueue() }.unwrap());
    }

    fn submit(&mut self, stream: Stream, start: impl Fn(Group)) {
        let comm = self.comm;
        let rank = self.comm.rank().0;
        let size = self.comm.size();
        let group = |calls: Vec<Call>| {
            let mut group = Group::new();
            // SAFETY: the stream outlives the group.
            calls
                .into_iter()
                .for_each(|call| unsafe { group.add_on(comm, call, stream) }.unwrap());
            start(group);
        };
        group(vec![Call::in_place(
            Collective::AllReduce(Op::Sum),
            &mut self.sum,
        )]);
        group(vec![
            Call::send(&self.sum, Rank((rank + 1) % size)),
            Call::receive(&mut self.passed, Rank((rank + size - 1) % size)),
        ]);
    }
}
