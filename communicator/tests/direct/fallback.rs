//! Falling back from RDMA to TCP, with the test's NIC as `roce`.
//!
//! A warning comes once in a process, so each job runs in a child, whose log is its output.

use std::process::Command;

use anyccl::{Collective, DataType, ErrorKind, Op};
use anyccl_conformance::program::{this_program, with_mounts};

use crate::case::Case;
use crate::cluster::{Cluster, assert_error};
use crate::nic::ledger;

const IN_CHILD: &str = "TEST_IN_CHILD";
const FALLS_BACK: &str = "falls back to TCP";

#[test]
fn a_cluster_where_only_some_hosts_have_rdma_works_and_warns_once() {
    let log = in_child(this_program(), || {
        for _ in 0..2 {
            all_reduce(hosts(&["a", "b", ""]));
        }
        assert!(ledger("a").sent > 0 && ledger("b").sent > 0);
    });
    let words = "for rank 2 on host h2: rank 2 has no RDMA hardware";
    assert_warned(log, FALLS_BACK, words);
}

#[test]
fn the_warning_names_another_fabric() {
    let log = in_child(this_program(), || {
        all_reduce(hosts(&["a", "b"]).with_each("ANYCCL_ROCE_FABRIC", &["x", "y"]));
    });
    assert_warned(log, FALLS_BACK, "is on another fabric (roce \"");
}

#[test]
fn hardware_that_no_plugin_can_use_is_found_in_sysfs_and_the_warning_says_why() {
    let script = "mount -t tmpfs none /sys/class && mkdir -p /sys/class/infiniband/mlx5_0";
    let Some(program) = with_mounts(script) else {
        return;
    };
    let log = in_child(program, || {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("libanyccl_ib.so"), "").unwrap();
        all_reduce(hosts(&["", ""]).with("ANYCCL_PLUGIN_PATH", folder.path().to_str().unwrap()));
    });
    let missing = "it cannot use its RDMA hardware (ib: cannot use plugin ib";
    assert_warned(log.clone(), FALLS_BACK, missing);
    assert_warned(log, FALLS_BACK, "roce: plugin roce: no port is active");
}

#[test]
fn nothing_is_said_where_rdma_is_used_or_absent_or_tcp_was_asked_for() {
    let log = in_child(this_program(), || {
        let rule = r#"{"rules": [{"between": ["h0", "h1"], "transports": ["tcp"]}]}"#;
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, rule).unwrap();
        let asks = |name, value| hosts(&["a", "b"]).with_each(name, &["", value]);
        let clusters = [
            hosts(&["a", "b"]),
            hosts(&["", ""]),
            hosts(&["a", ""]).with("ANYCCL_HOSTID", "same"),
            asks("NCCL_IB_DISABLE", "1"),
            asks("NCCL_NET", "Socket"),
            asks("ANYCCL_TRANSPORTS", "shm,tcp"),
            hosts(&["a", "b"]).with("ANYCCL_TRANSPORTS", "tcp,roce"),
            hosts(&["a", "b"]).with("ANYCCL_CONFIG", file.path().to_str().unwrap()),
        ];
        for cluster in clusters {
            all_reduce(cluster.clone().with("ANYCCL_REQUIRE_RDMA", "1"));
            all_reduce(cluster);
        }
    });
    assert!(!log.unwrap_or_default().contains(FALLS_BACK));
}

#[test]
fn one_rank_that_requires_rdma_fails_every_rank() {
    in_child(this_program(), || {
        let cluster = hosts(&["a", "b", ""]).with("ANYCCL_TRANSPORTS", "shm,roce,tcp");
        let cluster = cluster.with_each("ANYCCL_REQUIRE_RDMA", &["0", "1", "0"]);
        cluster.try_join(|joined| {
            let words = "ANYCCL_REQUIRE_RDMA is set, but rank 0 on host h0 falls back to TCP for \
                         rank 2 on host h2";
            assert_error(&joined, ErrorKind::InvalidUsage, words);
        });
    });
}

#[test]
fn a_route_that_does_not_encrypt_warns_once_if_encryption_was_asked_for() {
    let log = in_child(this_program(), || {
        all_reduce(hosts(&["a", "b"]));
        let one_host = hosts(&["a", "b"]).with("ANYCCL_HOSTID", "same");
        all_reduce(one_host.with("ANYCCL_ENCRYPT", "1"));
        let cluster = hosts(&["a", "b"]).with_each("ANYCCL_HOSTID", &["far0", "far1"]);
        all_reduce(cluster.with("ANYCCL_ENCRYPT", "1"));
    });
    assert_warned(log.clone(), "does not encrypt", "over roce");
    assert_warned(log, "does not encrypt", "on host far0");
}

/// A rank on a host of its own for each NIC's name. An empty name is no NIC.
fn hosts(nics: &[&str]) -> Cluster {
    let cluster = Cluster::on_cpu(nics.len()).with_each("ANYCCL_ROCE_NAME", nics);
    cluster.with_each("ANYCCL_HOSTID", &["h0", "h1", "h2"])
}

fn all_reduce(cluster: Cluster) {
    cluster.run(|comm| Case::new(Collective::AllReduce(Op::Sum), DataType::U32, 9).check(&comm));
}

/// Has `program` run this test again, and gives its log. In that child it runs `job`, and gives
/// nothing.
pub fn in_child(mut program: Command, job: fn()) -> Option<String> {
    if std::env::var_os(IN_CHILD).is_some() {
        job();
        return None;
    }
    let thread = std::thread::current();
    program.args(["--exact", "--nocapture", thread.name().unwrap()]);
    program.env(IN_CHILD, "1").env_remove("ANYCCL_PLUGIN_PATH");
    let output = program.env("NCCL_DEBUG", "WARN").output().unwrap();
    let log = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(log.contains("test result: ok. 1 passed"), "{log}");
    Some(log)
}

/// Checks that exactly one warning has the `subject`, and that it has the `words`.
#[track_caller]
fn assert_warned(log: Option<String>, subject: &str, words: &str) {
    let Some(log) = log else { return };
    let warnings: Vec<_> = log.lines().filter(|line| line.contains(subject)).collect();
    let is_right = |line: &str| line.contains("WARN") && line.contains(words);
    assert!(matches!(warnings[..], [line] if is_right(line)), "{log}");
}
