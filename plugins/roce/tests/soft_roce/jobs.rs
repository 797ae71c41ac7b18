//! The installed `anyccl` command, with a process for each rank.

use std::fs::File;
use std::process::Command;

use serde_json::Value;

use crate::{host, output, tree};

fn anyccl(arguments: &str) -> Command {
    let mut command = Command::new(tree().join("bin/anyccl"));
    command.args(arguments.split(' '));
    command
}

/// Runs a checked benchmark on ranks with these hosts and devices, and gives their logs.
fn bench(arguments: &str, transports: &str, ranks: &[(&str, &str)]) -> String {
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let file = |name: &str, rank: usize| folder.path().join(format!("{name}{rank}"));
    let start = |(rank, &(name, devices)): (usize, &(&str, &str))| {
        let mut command = anyccl(&format!("bench {arguments} --iters 1 -w 0 --json"));
        command.args(["--out-of-place", "--transports", transports]);
        command.envs(host(name, devices)).env("NCCL_DEBUG", "INFO");
        command.env("NCCL_COMM_ID", "127.0.0.1:29600");
        command.env("RANK", rank.to_string());
        command.env("WORLD_SIZE", ranks.len().to_string());
        command.stdout(File::create(file("report", rank)).unwrap());
        command.stderr(File::create(file("log", rank)).unwrap());
        command.spawn().unwrap()
    };
    let children: Vec<_> = ranks.iter().enumerate().map(start).collect();
    let statuses: Vec<_> = children
        .into_iter()
        .map(|mut c| c.wait().unwrap())
        .collect();
    let read = |name, rank| std::fs::read_to_string(file(name, rank)).unwrap();
    let logs: String = (0..ranks.len()).map(|rank| read("log", rank)).collect();
    assert!(statuses.iter().all(|s| s.success()), "{arguments}: {logs}");
    let report: Value = serde_json::from_str(&read("report", 0)).unwrap();
    let results = report["results"].as_array().unwrap();
    assert!(!results.is_empty() && report["wrong"] == 0, "{report:#}");
    assert!(!logs.contains("has failed"), "{logs}");
    logs
}

#[test]
#[ignore = "runs in the guest"]
fn one_job_mixes_shm_roce_and_tcp() {
    let ranks = [("a", "rxe0"), ("a", "rxe1"), ("b", "rxe2"), ("c", "none")];
    // All-to-all uses the route of every pair.
    let logs = bench("all-to-all -b 64 -e 640000 -f 100", "shm,roce,tcp", &ranks);
    for words in [
        "via shm",
        "via roce",
        "via tcp",
        "ruled out by NCCL_IB_HCA=none",
    ] {
        assert!(logs.contains(words), "{words}: {logs}");
    }
}

#[test]
#[ignore = "runs in the guest"]
fn info_lists_the_rails_and_says_why_ib_has_none() {
    let info = output(anyccl("info").envs(host("a", "^rxe3")));
    assert!(
        info.contains("rxe0:1+rxe1:1+rxe2:1") && info.contains("rxe0:1 is RoCE"),
        "{info}"
    );
}

#[test]
#[ignore = "runs in the guest"]
fn the_plugin_conforms() {
    // Its collectives take minutes in the guest, and have a test of their own.
    let mut conform = anyccl("conform -o hca=rxe0,rxe1 --huge 9M --time-scale 5");
    conform.args(["--skip", "collectives"]);
    let report = output(conform.arg(tree().join("lib/anyccl/libanyccl_roce.so")));
    assert!(report.contains("ok   direct.2"), "{report}");
}
