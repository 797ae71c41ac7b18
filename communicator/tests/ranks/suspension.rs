//! Communicators that give their memory back, and take it again.

use anyccl::{Call, Cancel, Communicator, ErrorKind, Group, Op, Rank, Result};

use crate::cluster::{Cluster, assert_error};
use crate::graphs::{Step, each_way};

/// Says that the second rank's plugin has graphs, and no extensions.
pub const ON_LEVEL_ONE: &str = "TEST_ON_LEVEL_ONE";

#[test]
fn a_suspended_communicator_holds_no_memory_and_works_once_resumed() {
    for transport in ["shm", "tcp"] {
        let cluster = Cluster::of(3).with("ANYCCL_TRANSPORTS", transport);
        cluster.with("ANYCCL_VENDOR", "off").run(|comm| {
            for _ in 0..3 {
                work(&comm);
                let held = comm.statistics().link_bytes;
                assert!(held > 0);
                suspend(&comm).unwrap();
                assert_eq!(
                    (comm.is_suspended(), comm.statistics().link_bytes),
                    (true, 0)
                );
                resume(&comm).unwrap();
                assert!((1..=held).contains(&comm.statistics().link_bytes));
            }
            work(&comm);
            suspend(&comm).unwrap();
            comm.finish().unwrap();
        });
    }
}

#[test]
fn another_thread_may_ask_for_the_memory_meanwhile() {
    Cluster::of(2).run(|comm| {
        std::thread::scope(|scope| {
            let cycles = scope.spawn(|| {
                comm.device().make_current().unwrap();
                for _ in 0..20 {
                    work(&comm);
                    suspend(&comm).unwrap();
                    resume(&comm).unwrap();
                }
            });
            while !cycles.is_finished() {
                assert!(comm.statistics().link_bytes < 1 << 30);
                std::thread::yield_now();
            }
        });
    });
}

#[test]
fn a_call_out_of_turn_is_refused_and_costs_nothing() {
    Cluster::of(2).run(|comm| {
        assert_error(&resume(&comm), ErrorKind::InvalidUsage, "is not suspended");
        work(&comm);
        suspend(&comm).unwrap();
        assert_error(&suspend(&comm), ErrorKind::InvalidUsage, "is suspended");
        assert_error(&comm.barrier(), ErrorKind::InvalidUsage, "is suspended");
        let mut data = comm.device().alloc::<u32>(8).unwrap();
        let overlapping = Call::in_place(anyccl::Collective::AllToAll, &mut data);
        assert_error(
            &comm.run(overlapping),
            ErrorKind::InvalidUsage,
            "is suspended",
        );
        let child = comm.split(Some(0), 0, &Cancel::default()).unwrap();
        work(&child.unwrap());
        resume(&comm).unwrap();
        work(&comm);
    });
}

#[test]
fn a_message_that_is_yet_to_be_received_is_not_lost() {
    for transport in ["shm", "tcp"] {
        Cluster::of(3)
            .with("ANYCCL_TRANSPORTS", transport)
            .with("ANYCCL_VENDOR", "off")
            .run(|comm| {
                let mut data = comm.device().alloc::<u32>(1).unwrap();
                if comm.rank() == Rank(0) {
                    data.write(0, &[7]).unwrap();
                    comm.run(Call::send(&data, Rank(1))).unwrap();
                }
                assert_error(
                    &suspend(&comm),
                    ErrorKind::InvalidUsage,
                    "yet to be received",
                );
                if comm.rank() == Rank(1) {
                    let mut found = [0];
                    comm.run(Call::receive(&mut data, Rank(0))).unwrap();
                    data.read(0, &mut found).unwrap();
                    assert_eq!(found, [7]);
                }
                suspend(&comm).unwrap();
                resume(&comm).unwrap();
                work(&comm);
            });
    }
}

#[test]
fn a_rank_that_does_not_suspend_or_resume_is_named() {
    Cluster::of(2).with("ANYCCL_TIMEOUT", "1").run(|comm| {
        work(&comm);
        let outcome = match comm.rank().0 {
            0 => suspend(&comm),
            _ => comm.barrier(),
        };
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains("rank 1"), "{error}");
        assert!(!error.contains("rank 0 on host here to suspend"), "{error}");
    });
    Cluster::of(2).run(|comm| {
        work(&comm);
        suspend(&comm).unwrap();
        match comm.rank().0 {
            0 => assert_error(&resume(&comm), ErrorKind::Remote, "rank 1"),
            _ => comm.abort(),
        }
    });
}

#[test]
fn graphs_replay_after_each_suspension() {
    let mut clusters = each_way(3);
    // Its plans use scratch memory.
    let reproducible = each_way(3).into_iter().take(1);
    clusters.extend(reproducible.map(|cluster| cluster.with("ANYCCL_REPRODUCIBLE", "1")));
    for cluster in clusters {
        cluster.with("ANYCCL_VENDOR", "off").run(|comm| {
            let own = comm.device().stream().unwrap();
            let mut steps = Vec::new();
            for (round, count) in (1..).zip([5, 70_001, 900]) {
                let mut step = Step::new(&comm, count);
                let graph = step.capture(own.raw());
                steps.push((step, graph));
                work(&comm);
                let held = comm.statistics().link_bytes;
                suspend(&comm).unwrap();
                assert_eq!(comm.statistics().link_bytes, comm.persistent_bytes());
                assert!(comm.persistent_bytes() < held / 10);
                // It takes the place of what was freed.
                let mut other = comm.device().alloc::<u8>(1 << 20).unwrap();
                other.write(0, &vec![0x55; 1 << 20]).unwrap();
                resume(&comm).unwrap();
                for (step, graph) in &mut steps {
                    step.fill(round);
                    match graph {
                        // SAFETY: the stream and the buffers outlive the wait.
                        Some(graph) => unsafe { graph.replay(own.raw()) },
                        None => step.enqueue(own.raw()),
                    }
                    own.synchronize().unwrap();
                    step.check(round);
                }
                let mut found = vec![0; 1 << 20];
                other.read(0, &mut found).unwrap();
                assert!(found.iter().all(|&byte| byte == 0x55));
            }
            comm.finalize().unwrap();
        });
    }
}

#[test]
fn a_replay_during_a_suspension_fails_and_holds_its_stream() {
    for cluster in each_way(2).into_iter().take(1) {
        cluster.with("ANYCCL_VENDOR", "off").run(|comm| {
            let own = comm.device().stream().unwrap();
            let mut step = Step::new(&comm, 1000);
            let graph = step.capture(own.raw());
            suspend(&comm).unwrap();
            if let Some(graph) = graph.as_ref().filter(|_| comm.rank() == Rank(0)) {
                // SAFETY: the stream and the buffers outlive the wait below.
                unsafe { graph.replay(own.raw()) };
                assert_error(&comm.finalize(), ErrorKind::InvalidUsage, "was suspended");
                assert!(comm.quiesce(&cancelled()).is_err(), "the stream ran on");
            }
            while comm.check().is_ok() {
                std::thread::sleep(std::time::Duration::from_millis(5));
            }
            assert_error(&comm.check(), ErrorKind::InvalidUsage, "was suspended");
            comm.abort();
            own.synchronize().unwrap();
        });
    }
}

#[test]
fn a_graph_whose_links_cannot_move_keeps_every_rank_from_suspending() {
    if std::env::var_os(ON_LEVEL_ONE).is_none() {
        return eprintln!("skipped: it runs on a plugin of level 1, from `stand_in`");
    }
    Cluster::of(2).run(|comm| {
        let own = comm.device().stream().unwrap();
        let graph = Step::new(&comm, 10).capture(own.raw());
        assert_error(&suspend(&comm), ErrorKind::Unsupported, "rank 1");
        drop(graph);
        // The runtime says in its own time that a graph is gone.
        while suspend(&comm).is_err() {
            comm.check().unwrap();
        }
        resume(&comm).unwrap();
        work(&comm);
    });
}

pub fn suspend(comm: &Communicator) -> Result<()> {
    comm.suspend(&Cancel::default())
}

pub fn resume(comm: &Communicator) -> Result<()> {
    comm.resume(&Cancel::default())
}

fn cancelled() -> Cancel {
    let cancel = Cancel::default();
    cancel.cancel();
    cancel
}

/// Uses links of each class, and a bounce buffer.
pub fn work(comm: &Communicator) {
    let size = comm.size();
    for count in [size as usize, 30_000 * size as usize] {
        let mut data = comm.device().alloc::<u32>(count).unwrap();
        let mut found = vec![1; count];
        data.write(0, &found).unwrap();
        comm.all_reduce(&mut data, Op::Sum).unwrap();
        let mut group = Group::new();
        let exchange = Call::in_place(anyccl::Collective::AllToAll, &mut data);
        group.add(comm, exchange).unwrap();
        group.run().unwrap();
        data.read(0, &mut found).unwrap();
        assert!(found.iter().all(|&sum| sum == size));
    }
}
