//! Islands with a vendor's library: the `standin` device, over the library in conformance/vendor.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Barrier, Mutex};
use std::time::Duration;

use anyccl::{
    Call, Cancel, Collective, Communicator, DataType, ErrorKind, Group, Op, Rank, Result, Scalar,
};

use crate::case::Case;
use crate::cluster::{Cluster, assert_error, on_threads, runtime};
use crate::holding::{self, Fault, Remedy};
use crate::program::Kind;
use crate::{overlap, sequence, suspension};

const LIBRARY: &str = "ANYCCL_STANDIN_VENDOR_LIBRARY";
/// Enough for more segments than the pipeline holds.
const LONG: usize = 4_099;

#[test]
fn one_vendor_group_passes_every_call_through() {
    vendor_groups("aaa").run(|comm| {
        every_collective(&comm, &[1, LONG]);
        comm.barrier().unwrap();
        ring(&comm);
        let done = comm.statistics();
        assert!(done.vendor_calls > 0 && done.bytes_sent == 0, "{done:?}");
    });
}

#[test]
fn one_library_may_serve_several_hosts() {
    across_hosts("abbc").run(|comm| {
        every_collective(&comm, &[1, LONG]);
        ring(&comm);
        let done = comm.statistics();
        assert!(done.vendor_calls > 0 && done.bytes_sent == 0, "{done:?}");
    });
    across_hosts("ab.b").run(|comm| {
        every_collective(&comm, &[97, LONG]);
        let before = comm.statistics().bytes_sent;
        assert_eq!(sum(&comm, 1 << 14), Ok(4));
        // The data crosses between the library and the CPU rank once each way.
        let sent = comm.statistics().bytes_sent - before;
        assert_eq!(sent, [4 << 14, 0, 4 << 14, 0][comm.rank().index()]);
    });
}

#[test]
fn hosts_keep_a_library_each_over_tcp_with_encryption_or_with_different_versions() {
    let [good, newer] = [library(&[]), library(&["-DVERSION=23000"])];
    for cluster in [
        vendor_groups("aabb"),
        vendor_groups("aabb").with("ANYCCL_VENDOR_ACROSS_HOSTS", "auto"),
        across_hosts("aabb").with("ANYCCL_ENCRYPT", "1"),
        across_hosts("aabb").with_each(LIBRARY, &[&good, &good, &newer, &newer]),
    ] {
        cluster.run(|comm| {
            assert_eq!(sum(&comm, LONG), Ok(4));
            let groups = comm.topology().vendor_groups().unwrap();
            assert_eq!(groups.group(Rank(2)), [Rank(2), Rank(3)]);
        });
    }
}

#[test]
fn calls_that_differ_between_the_hosts_of_a_library_fail_every_rank_and_show_both() {
    across_hosts("ab").run(|comm| {
        let op = [Op::Sum, Op::Product][comm.rank().index()];
        let mut outcome = comm.all_reduce(&mut [2], op);
        while outcome.is_ok() {
            std::thread::sleep(Duration::from_millis(20));
            outcome = comm.check();
        }
        assert_error(&outcome, ErrorKind::InvalidUsage, "product");
        assert_error(&outcome, ErrorKind::InvalidUsage, "sum");
    });
}

/// The library ends the process if it is suspended twice, or gets a call meanwhile.
#[test]
fn a_library_that_can_is_suspended_with_its_communicator() {
    let recent = library(&["-DVERSION=23007"]);
    for (layout, file) in [("aa", &library(&[])), ("aab", &recent), ("aa", &recent)] {
        let cluster = vendor_groups(layout).with(LIBRARY, file);
        cluster.run(|comm| {
            for _ in 0..2 {
                every_collective(&comm, &[LONG]);
                suspension::suspend(&comm).unwrap();
                assert_eq!(comm.statistics().link_bytes, 0);
                assert_error(&sum(&comm, 1), ErrorKind::InvalidUsage, "is suspended");
                suspension::resume(&comm).unwrap();
            }
        });
    }
    // SAFETY: the library is ours, and that is the type of its counter.
    let suspensions = unsafe {
        let library = libloading::Library::new(&recent).unwrap();
        **library.get::<*const i32>(b"suspensions").unwrap()
    };
    assert_eq!(suspensions, 8);
}

#[test]
fn a_library_that_cannot_resume_on_one_rank_fails_them_all() {
    let failing = library(&["-DVERSION=23007", "-DFAILS_RESUME=1"]);
    let all = Barrier::new(3);
    vendor_groups("aa.")
        .with(LIBRARY, &failing)
        .run(move |comm| {
            suspension::suspend(&comm).unwrap();
            let error = suspension::resume(&comm).unwrap_err();
            assert!(error.to_string().contains("a planned fault"), "{error}");
            all.wait();
        });
}

#[test]
fn phases_are_right_for_vendor_groups_of_any_size_and_order() {
    for layout in [
        "abab",
        "a.a.",
        "abbab",
        "aabbcc",
        "ababab",
        "ab.ab.",
        "aaaabbbbcc",
    ] {
        vendor_groups(layout).run(move |comm| {
            every_collective(&comm, &[1, 97, 2048, 5003]);
            let is_alone = layout.as_bytes()[comm.rank().index()] == b'.';
            assert_eq!(comm.statistics().vendor_calls == 0, is_alone, "{layout}");
        });
    }
}

#[test]
fn every_operator_is_right_for_every_type() {
    for layout in ["aaaa", "abab", ".aa."] {
        vendor_groups(layout).run(|comm| {
            let scaled = Op::PreMulSum(Scalar::bits(0));
            for op in [Op::Sum, Op::Product, Op::Max, Op::Min, Op::Average, scaled] {
                for data_type in DataType::ALL {
                    for collective in Case::collectives(op, Rank(2)).into_iter().take(3) {
                        Case::new(collective, data_type, 300).check(&comm);
                    }
                }
            }
        });
    }
}

#[test]
fn only_shards_cross_and_memory_does_not_grow_with_the_message() {
    vendor_groups("aabb").run(|comm| {
        let mut data = vec![1i32; 1 << 16];
        comm.all_reduce(&mut data, Op::Sum).unwrap();
        assert_eq!(comm.statistics().bytes_sent, 4 << 15);
        let held = [1 << 12, 1 << 16].map(|count| {
            Case::new(Collective::ReduceScatter(Op::Sum), DataType::I32, count).check(&comm);
            comm.statistics().link_bytes
        });
        assert_eq!(held[0], held[1]);
    });
}

#[test]
fn every_rank_gets_the_same_bits_where_the_order_matters() {
    let results = vendor_groups("abba.").run(|comm| {
        let own = |i| (1.1 + comm.rank().0 as f32).powi(i % 19);
        let mut data: Vec<_> = (0..5000).map(own).collect();
        comm.all_reduce(&mut data, Op::Sum).unwrap();
        data
    });
    assert!(results.iter().all(|data| *data == results[0]));
    assert!((results[0][1] - 15.5).abs() < 1e-5);
}

#[test]
fn tiny_calls_keep_anyccls_own_plan_unless_the_phases_are_forced() {
    vendor_groups("aa.")
        .with("ANYCCL_VENDOR", "auto")
        .run(|comm| {
            assert_eq!(sum(&comm, 1), Ok(3));
            assert_eq!(comm.statistics().vendor_calls, 0);
        });
}

#[test]
fn a_call_that_names_its_algorithm_keeps_anyccls_own_plan() {
    vendor_groups("aa").run(|comm| {
        let mut data = [1];
        let call = Call::in_place(Collective::AllReduce(Op::Sum), &mut data);
        comm.run(call.with_algorithms("ring", true)).unwrap();
        assert_eq!((data, comm.statistics().vendor_calls), ([2], 0));
    });
}

#[test]
fn a_group_makes_no_link_before_the_calls_that_a_peer_makes_first() {
    for layout in ["aa", "aab"] {
        vendor_groups(layout).run(|comm| {
            let mut sum = vec![1; LONG];
            let mut largest = [comm.rank().0 as f32];
            let calls = [
                Call::in_place(Collective::AllReduce(Op::Sum), &mut sum[..]),
                Call::in_place(Collective::AllReduce(Op::Max), &mut largest),
            ];
            let mut group = Group::new();
            for call in calls {
                match comm.rank() {
                    Rank(0) => group.add(&comm, call).unwrap(),
                    _ => comm.run(call).unwrap(),
                }
            }
            group.run().unwrap();
            assert_eq!(sum, vec![comm.size(); LONG]);
            assert_eq!(largest, [comm.size() as f32 - 1.0]);
        });
    }
}

#[test]
fn ranks_may_be_late_and_may_group_calls_differently() {
    for layout in ["aaa", "aba.b"] {
        vendor_groups(layout).run(|comm| {
            let (rank, size) = (comm.rank().0, comm.size());
            let other = comm.split(Some(0), 0, &Cancel::default()).unwrap().unwrap();
            let mut first = vec![1; LONG];
            let mut last = vec![2; LONG];
            let mut mean = [7];
            let mut eight_bits = [anyccl::F8E4M3(0x38)];
            for grouped in [true, rank % 2 == 0] {
                if rank == 1 {
                    std::thread::sleep(Duration::from_millis(100));
                }
                let call = |op, data| Call::in_place(Collective::AllReduce(op), data);
                let calls = [
                    (&comm, call(Op::Sum, &mut first[..])),
                    (&comm, call(Op::Average, &mut mean[..])),
                    (
                        &comm,
                        Call::in_place(Collective::AllReduce(Op::Max), &mut eight_bits),
                    ),
                    (&other, call(Op::Sum, &mut last[..])),
                ];
                let mut group = Group::new();
                for (comm, call) in calls {
                    match grouped {
                        true => group.add(comm, call).unwrap(),
                        false => comm.run(call).unwrap(),
                    }
                }
                group.run().unwrap();
            }
            assert_eq!(first, vec![size * size; LONG]);
            assert_eq!((last, mean), (vec![2 * size * size; LONG], [7]));
            ring(&comm);
        });
    }
}

#[test]
fn one_thread_drives_all_ranks() {
    for layout in ["aa", "aba.b"] {
        let comms = vendor_groups(layout).run(|comm| comm);
        let mut buffers = vec![vec![1; LONG]; comms.len()];
        let mut group = Group::new();
        for (comm, data) in comms.iter().zip(&mut buffers) {
            let call = Call::in_place(Collective::AllReduce(Op::Sum), data);
            group.add(comm, call).unwrap();
        }
        group.run().unwrap();
        assert!(
            buffers
                .concat()
                .iter()
                .all(|&sum| sum == layout.len() as u32)
        );
        assert!(comms[0].statistics().vendor_calls > 0);
    }
}

#[test]
fn a_vendor_group_that_cannot_agree_or_start_is_left_to_anyccl() {
    let good = library(&[]);
    let newer = library(&["-DVERSION=23000"]);
    let failing = library(&["-DFAILS_START=1"]);
    let odd_ones = [
        ("ANYCCL_VENDOR", ["always", "off"]),
        ("ANYCCL_STANDIN_ID", ["same", "same"]),
        (LIBRARY, [&good, &newer]),
        (LIBRARY, [&good, "/absent/libnccl.so.2"]),
        (LIBRARY, [&failing, &failing]),
    ];
    for (name, [first, second]) in odd_ones {
        let others = match name {
            LIBRARY => [&good, &good].map(String::as_str),
            "ANYCCL_VENDOR" => ["auto"; 2],
            _ => ["2", "3"],
        };
        let cluster = vendor_groups("aabb").with_each(name, &[first, second, others[0], others[1]]);
        assert_eq!(users(&cluster), [false, false, true, true], "{second}");
    }
}

#[test]
fn a_library_that_cannot_serve_is_not_even_loaded() {
    let unused = library(&["-DVERSION=22222"]);
    for (name, value) in [
        ("ANYCCL_VENDOR", "off"),
        ("ANYCCL_STANDIN_ID", "same"),
        ("ANYCCL_REPRODUCIBLE", "1"),
        ("ANYCCL_ALGO", "ring"),
        ("NCCL_ALGO", "Ring,TwoShot"),
    ] {
        let cluster = vendor_groups("aa").with(LIBRARY, &unused).with(name, value);
        assert_eq!(users(&cluster), [false; 2], "{name}");
    }
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    assert!(!maps.contains(&unused));
}

#[test]
fn nccls_own_choice_of_algorithms_leaves_the_library_in_use() {
    for list in ["Ring", "Tree,NVLS", "allreduce:^tree"] {
        let cluster = vendor_groups("aabb").with("NCCL_ALGO", list);
        assert_eq!(users(&cluster), [true; 4], "{list}");
    }
}

#[test]
fn the_librarys_error_reaches_every_rank_with_its_text() {
    let failing = library(&["-DFAILS_GROUP=1"]);
    for layout in ["aa", "aa."] {
        let all = Barrier::new(layout.len());
        vendor_groups(layout)
            .with(LIBRARY, &failing)
            .run(move |comm| {
                all.wait();
                let error = sum(&comm, LONG).unwrap_err();
                assert!(error.to_string().contains("a planned fault"), "{error}");
                assert_eq!(comm.check(), Err(error));
                all.wait();
            });
    }
}

#[test]
fn an_abort_ends_the_librarys_work_on_every_rank() {
    for (layout, quitter) in [("aaa", 2), ("aa.", 1), ("aa.", 2), ("abab", 3)] {
        let all = Barrier::new(layout.len());
        vendor_groups(layout).run(move |comm| {
            assert_eq!(sum(&comm, LONG), Ok(comm.size()));
            all.wait();
            if comm.rank() == Rank(quitter) {
                std::thread::sleep(Duration::from_millis(200));
                return comm.abort();
            }
            assert_error(&sum(&comm, LONG), ErrorKind::Remote, "");
        });
    }
}

#[test]
fn a_rank_that_aborts_its_own_call_gives_nobody_garbage() {
    let all = Barrier::new(3);
    vendor_groups("aaa").run(move |comm| {
        all.wait();
        match comm.rank().0 {
            0 => std::thread::scope(|scope| {
                scope.spawn(|| {
                    std::thread::sleep(Duration::from_millis(200));
                    comm.abort();
                });
                assert_error(&sum(&comm, 1), ErrorKind::Aborted, "aborted");
            }),
            1 => assert_error(&sum(&comm, 1), ErrorKind::Remote, "rank 0"),
            _ => {
                while comm.check().is_ok() {
                    std::thread::sleep(Duration::from_millis(10));
                }
            }
        }
    });
}

#[test]
fn a_failure_holds_the_stream_behind_the_library() {
    for layout in ["aaa", "aa.", "abab"] {
        holding::is_held(&vendor_groups(layout), Fault::Aborts, Remedy::Abort, false);
    }
}

#[test]
fn the_library_gets_no_calls_that_differ() {
    std::thread::scope(|scope| {
        for (first, layout) in [(0, "aa"), (1, "aaa"), (2, "aa.")] {
            let change = move |seed| sequence::change_one_argument(vendor_groups(layout), seed);
            scope.spawn(move || (first..24).step_by(3).for_each(change));
        }
    });
}

#[test]
fn groups_whose_buffers_overlap_are_right() {
    for layout in ["aaa", "aa."] {
        // The library needs the ranks to cut alike between a lone message and a collective.
        overlap::random_groups(vendor_groups(layout), 30, |kind| kind != Kind::Shift);
    }
}

#[test]
fn the_timeout_covers_a_call_that_passes_through() {
    let ends = Barrier::new(2);
    vendor_groups("aa")
        .with("ANYCCL_TIMEOUT", "3")
        .run(move |comm| {
            if comm.rank() == Rank(0) {
                assert_error(&sum(&comm, 1), ErrorKind::Timeout, "vendor's library");
            }
            ends.wait();
        });
}

#[test]
fn cancelling_ends_the_librarys_start_up_on_every_rank() {
    let hanging = library(&["-DHANGS_AT_START"]);
    let cancel = Cancel::default();
    let id = runtime(&[]).unique_id().unwrap();
    let is_loaded = {
        let hanging = hanging.clone();
        move || {
            std::fs::read_to_string("/proc/self/maps")
                .unwrap()
                .contains(&hanging)
        }
    };
    on_threads(3, "a start-up that hangs".into(), move |rank| {
        if rank == Rank(2) {
            while !is_loaded() {
                std::thread::sleep(Duration::from_millis(10));
            }
            std::thread::sleep(Duration::from_millis(200));
            return cancel.cancel();
        }
        let runtime = runtime(&[
            (LIBRARY, &hanging),
            ("ANYCCL_STANDIN_ID", &rank.to_string()),
        ]);
        let device = runtime.device("standin", 0).unwrap();
        let cancel = [&cancel, &Cancel::default()][rank.index()].clone();
        let joined = Communicator::join_cancellable(&runtime, &device, &id, rank, 2, &cancel);
        let kind = [ErrorKind::Aborted, ErrorKind::Remote][rank.index()];
        assert_error(&joined, kind, "cancelled");
    });
}

/// A rank for each character: `.` is a `cpu` rank, and a letter names the host of a `standin` one.
pub fn vendor_groups(layout: &str) -> Cluster {
    let hosts: Vec<_> = layout.split("").filter(|host| !host.is_empty()).collect();
    let device = |&host: &&str| if host == "." { "cpu" } else { "standin" };
    let hosts_of_cpus: Vec<_> = hosts
        .iter()
        .map(|&h| if h == "." { "a" } else { h })
        .collect();
    Cluster::on(hosts.iter().map(device))
        .with_each("ANYCCL_HOSTID", &hosts_of_cpus)
        .with_each("ANYCCL_STANDIN_ID", &["0", "1", "2", "3", "4", "5"])
        .with(LIBRARY, &library(&[]))
        .with("ANYCCL_VENDOR", "always")
        .with("ANYCCL_CHUNK_BYTES", "1K")
}

fn across_hosts(layout: &str) -> Cluster {
    vendor_groups(layout).with("ANYCCL_VENDOR_ACROSS_HOSTS", "1")
}

/// The stand-in library, with some faults compiled in.
fn library(flags: &[&str]) -> String {
    static BUILT: Mutex<BTreeMap<String, String>> = Mutex::new(BTreeMap::new());
    let name = format!("standin{}", flags.concat());
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(&name);
    let build = || {
        anyccl_standin::build_library(&folder, flags)
            .display()
            .to_string()
    };
    BUILT
        .lock()
        .unwrap()
        .entry(name)
        .or_insert_with(build)
        .clone()
}

/// Which ranks call the library for a sum, which must be right.
fn users(cluster: &Cluster) -> Vec<bool> {
    cluster.run(|comm| {
        assert_eq!(sum(&comm, LONG), Ok(comm.size()));
        comm.statistics().vendor_calls > 0
    })
}

/// The least element of the sum of every rank's ones.
fn sum(comm: &Communicator, count: usize) -> Result<u32> {
    let mut data = vec![1; count];
    comm.all_reduce(&mut data, Op::Sum)?;
    Ok(data.into_iter().min().unwrap())
}

fn every_collective(comm: &Communicator, counts: &[usize]) {
    for (turn, &count) in counts.iter().enumerate() {
        for in_place in [false, true] {
            let root = Rank((2 * turn as u32 + u32::from(in_place)) % comm.size());
            for collective in Case::collectives(Op::Sum, root) {
                let case = Case {
                    in_place,
                    in_background: in_place == (turn % 2 == 0),
                    ..Case::new(collective, DataType::I32, count)
                };
                case.check(comm);
            }
        }
    }
}

/// Messages on both sides of a collective, in one group.
fn ring(comm: &Communicator) {
    let (rank, size) = (comm.rank().0, comm.size());
    let next = Rank((rank + 1) % size);
    let previous = Rank((rank + size - 1) % size);
    let sent = vec![rank; LONG];
    let mut received = vec![0; LONG];
    let mut ones = vec![1; LONG];
    let mut group = Group::new();
    for call in [
        Call::send(&sent, next),
        Call::in_place(Collective::AllReduce(Op::Sum), &mut ones),
        Call::receive(&mut received, previous),
    ] {
        group.add(comm, call).unwrap();
    }
    group.run().unwrap();
    assert_eq!((received, ones), (vec![previous.0; LONG], vec![size; LONG]));
}
