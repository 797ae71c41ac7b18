//! Runs with `-n` that succeed.

use serde_json::{Value, json};

use crate::{anyccl, json, list, text};

pub const COLLECTIVES: [&str; 11] = [
    "all-reduce",
    "reduce",
    "broadcast",
    "all-gather",
    "reduce-scatter",
    "all-to-all",
    "all-to-all-v",
    "gather",
    "scatter",
    "send-recv",
    "barrier",
];
pub const QUICK: &str = "--iters 2 --warmup 0 --json";

#[track_caller]
fn right_results(arguments: &str) -> Vec<Value> {
    let report = json(&mut anyccl(&format!("bench {arguments} {QUICK}")));
    let results = list(&report["results"]);
    assert!(!results.is_empty());
    assert!(results.iter().all(|row| row["wrong"] == 0), "{report:#}");
    results.to_vec()
}

fn every_collective(how: &str) {
    for collective in COLLECTIVES {
        right_results(&format!("{collective} {how} -b 0 -e 5M -f 131 -r 1"));
    }
}

#[test]
fn every_collective_is_right_between_processes_over_shm() {
    every_collective("-n 3 --transports shm");
}

#[test]
fn every_collective_is_right_between_processes_over_tcp() {
    every_collective("-n 2 --transports tcp -d bf16 --offset 1");
}

#[test]
fn every_collective_is_right_between_threads_over_shm() {
    every_collective("-n 4 --threads --transports shm -d double --offset 3");
}

#[test]
fn every_collective_is_right_between_threads_over_tcp() {
    every_collective("-n 3 --threads --transports tcp -d int8");
}

#[test]
fn every_type_and_operator_is_right() {
    for ranks in [1, 2, 3] {
        let arguments = format!("all-reduce -n {ranks} --threads -d all -o all -b 40008 -e 40008");
        assert_eq!(right_results(&arguments).len(), 12 * 6);
    }
}

#[test]
fn every_root_is_run() {
    let results = right_results("reduce_perf -n 3 --devices cpu,cpu:0,cpu -r all -b 1K -e 1K");
    let roots: Value = results.iter().map(|row| row["root"].clone()).collect();
    assert_eq!(roots, json!([0, 1, 2]));
}

#[test]
fn bandwidths_follow_from_size_and_time() {
    for (collective, count, factor) in [
        ("all-reduce", 16384, 1.5),
        ("all-gather", 4096, 0.75),
        ("broadcast", 16384, 1.0),
    ] {
        let row = &right_results(&format!("{collective} -n 4 --threads -b 64K -e 64K"))[0];
        assert_eq!(
            (&row["bytes"], &row["count"]),
            (&json!(65536), &json!(count))
        );
        assert!(row["algorithm"].is_string());
        for figures in [row, &row["in_place"]] {
            let [time, algbw, busbw] =
                ["time_us", "algbw", "busbw"].map(|name| figures[name].as_f64().unwrap());
            assert!((algbw * time - 65.536).abs() < 1e-6, "{figures}");
            assert!((busbw / algbw - factor).abs() < 1e-9, "{figures}");
            let enqueue = figures["enqueue_us"].as_f64().unwrap();
            assert!(0.0 < enqueue && enqueue <= time, "{figures}");
            assert!(figures["cores"].as_f64().unwrap() > 0.0, "{figures}");
            assert_eq!(figures["iters"], 2);
        }
    }
}

#[test]
fn helper_threads_are_counted() {
    let added = |threads| {
        let arguments = "bench all-reduce -n 2 --transports shm --sizes 4M --iters 1 --json";
        let mut command = anyccl(arguments);
        command.env("ANYCCL_LANES", "4");
        let report = json(command.env("ANYCCL_HOST_THREADS", threads));
        report["added_threads"].as_u64().unwrap()
    };
    assert_eq!(added("3"), added("1") + 2);
}

#[test]
fn each_rank_is_described_with_its_memory() {
    let arguments = "bench all-reduce -n 2 --transports tcp -b 1M -e 1M --out-of-place --json";
    let report = json(&mut anyccl(arguments));
    assert_eq!(report["results"][0]["in_place"], Value::Null);
    assert_eq!(list(&report["memory"]).len(), 2);
    for rank in 0..2 {
        let member = &report["members"][rank];
        let memory = &report["memory"][rank];
        assert_eq!(member["device"]["plugin"], "cpu");
        assert_eq!(list(&member["ports"]).len(), 1);
        assert_eq!(member["ports"][0]["transport"], "tcp");
        assert!(memory["link_bytes"].as_u64().unwrap() > 0);
        assert!(memory["resident_bytes"].as_u64().unwrap() > 0);
    }
}

#[test]
fn the_table_has_the_columns_of_nccl_tests() {
    let table = text(&mut anyccl(
        "bench all-reduce -n 2 -b 8 -e 32 -o max --iters 1",
    ));
    let rows = table.lines().filter(|line| !line.starts_with('#'));
    let rows: Vec<Vec<_>> = rows.map(|row| row.split_whitespace().collect()).collect();
    assert_eq!(rows.len(), 3, "{table}");
    assert_eq!(rows[1][..5], ["16", "4", "f32", "max", "-1"]);
    assert_eq!((rows[1].len(), rows[1][8], rows[1][12]), (14, "0", "0"));
    assert!(table.ends_with("# Wrong values: 0 OK\n"), "{table}");
}

#[test]
fn local_ranks_ignore_the_settings_of_a_cluster() {
    let mut command = anyccl("bench barrier -n 2 --json");
    command.env("NCCL_SOCKET_IFNAME", "absent0");
    command.env("NCCL_COMM_ID", "127.0.0.1:not-a-port");
    command.envs([("RANK", "5"), ("WORLD_SIZE", "8")]);
    assert_eq!(list(&json(&mut command)["members"]).len(), 2);
}

#[test]
fn registered_buffers_are_counted() {
    let run = |flag| {
        let rows = right_results(&format!(
            "all-gather -n 2 --transports tcp --sizes 1M {flag}"
        ));
        rows[0]["zero_copy_bytes"].clone()
    };
    assert_eq!([run(""), run("--register")], [0, 2 << 20]);
}

#[test]
fn it_runs_under_valgrind() {
    let arguments = format!(
        "-q --tool=none --fair-sched=yes {} bench all-reduce -n 2 --threads --sizes 8 --iters 2",
        env!("CARGO_BIN_EXE_anyccl")
    );
    match crate::program("valgrind".as_ref(), &arguments).output() {
        Ok(output) => assert!(crate::stdout(output).contains("Wrong values: 0")),
        Err(error) => anyccl_conformance::program::skip(&format!("valgrind: {error}")),
    }
}
