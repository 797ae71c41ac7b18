//! Mistakes and deaths end in an error, never in a hang.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::launchers::start;
use crate::{anyccl, assert_fails, text};

const ENDLESS: &str = "bench all-reduce -b 1M -e 1M --iters 1000000000";

#[test]
fn a_bad_argument_is_reported_once() {
    for (arguments, phrase) in [
        ("all-reduct -n 3", "all-reduct"),
        ("all-reduce -n 0", "--ranks"),
        ("all-reduce -n 3 -d f31", "unknown type `f31`"),
        ("all-reduce -n 3 -o sum,xor", "unknown operator `xor`"),
        ("all-reduce -n 3 -b 2M -e 1M", "is larger than -e"),
        ("all-reduce -n 3 -b lots", "lots"),
        ("all-reduce -n 3 -f 1", "-f must be"),
        ("all-reduce -n 3 --iters 0", "--iters"),
        ("all-reduce -n 3 -b 200000G", "cannot allocate"),
        ("broadcast -n 3 -r 3", "root `3`"),
        ("all-reduce -n 3 --devices cpu,cpu", "2 devices for 3 ranks"),
        ("all-reduce -n 3 --devices cpu:7", "no device cpu:7"),
        ("all-reduce -n 3 --devices cpu:", "`cpu:`"),
        ("all-reduce -n 3 --devices cpu,abacus,cpu", "abacus"),
        ("all-reduce -n 3 --transports pigeon", "pigeon"),
        ("all-reduce -n 3 --threads --transports pigeon", "pigeon"),
        ("all-reduce -n 3 --beside gloo", "nccl=PATH"),
        (
            "all-reduce -n 2 --graph --beside nccl",
            "cannot be used with",
        ),
        ("all-reduce -n 3 --beside nccl=/absent.so", "/absent.so"),
    ] {
        assert_fails(&mut anyccl(&format!("bench {arguments}")), phrase);
    }
}

#[test]
fn wrong_values_are_counted_and_fail_the_run() {
    let folder = tempfile::tempdir().unwrap();
    let library = folder.path().join("idle.so");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/idle_nccl.c");
    text(
        Command::new("cc")
            .args(["-shared", source, "-o"])
            .arg(&library),
    );
    for form in ["", "--threads"] {
        let mut command = anyccl(&format!("bench all-gather -n 2 {form} -b 4K -e 4K --json"));
        command.arg(format!("--beside=nccl={}", library.display()));
        let output = command.output().unwrap();
        assert_eq!(output.status.code(), Some(1), "{output:?}");
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        let row = &report["results"][0];
        assert_eq!(row["wrong"], 0);
        // In place, each of the two ranks has its own half of the 1,024 elements already.
        assert_eq!(row["beside"]["in_place"]["wrong"], 1024);
        assert_eq!(row["beside"]["wrong"], 2048 + 1024);
    }
}

#[test]
fn ranks_with_no_common_transport_say_so() {
    let children = start("bench barrier", 2, |rank, command| {
        command.args(["--transports", ["shm", "tcp"][rank as usize]]);
    });
    for child in children {
        let error = error_of(child);
        assert!(error.contains("transport"), "{error}");
    }
}

#[test]
fn ranks_that_run_different_cases_do_not_succeed() {
    let children = start("bench all-reduce -b 1K -e 1K", 2, |rank, command| {
        command.args(["-o", ["min", "max"][rank as usize]]);
    });
    for child in children {
        let error = error_of(child);
        assert!(error.contains("different arguments"), "{error}");
    }
}

#[test]
fn a_killed_rank_gives_the_others_an_error() {
    for transport in ["shm", "tcp"] {
        let mut children = start(&format!("{ENDLESS} --transports {transport}"), 3, |_, _| ());
        wait_for_header(&mut children[0]);
        let mut victim = children.remove(1);
        victim.kill().unwrap();
        victim.wait().unwrap();
        for child in children {
            let error = error_of(child);
            assert!(error.contains("rank 1"), "{error}");
        }
    }
}

#[test]
fn a_killed_local_rank_ends_the_run() {
    let parent = start_local_ranks();
    let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", parent.id())).unwrap();
    let victim = children.split_whitespace().nth(1).unwrap().parse().unwrap();
    kill_process(Pid::from_raw(victim).unwrap(), Signal::KILL).unwrap();
    let error = error_of(parent);
    assert!(error.contains("rank 1"), "{error}");
}

#[test]
fn local_ranks_die_with_their_parent() {
    let mut parent = start_local_ranks();
    parent.kill().unwrap();
    parent.wait().unwrap();
    // The ranks share the pipe, so it ends only when they all have.
    let (sender, ended) = mpsc::channel();
    let mut pipe = parent.stderr.unwrap();
    thread::spawn(move || sender.send(pipe.read_to_end(&mut Vec::new())));
    assert!(ended.recv_timeout(Duration::from_secs(120)).is_ok());
}

fn start_local_ranks() -> Child {
    let mut command = anyccl(&format!("{ENDLESS} -n 3"));
    let command = command.stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut parent = command.spawn().unwrap();
    wait_for_header(&mut parent);
    parent
}

/// Rank 0 prints it once all ranks have joined.
fn wait_for_header(child: &mut Child) {
    let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains("(GB/s)")));
}

fn error_of(child: Child) -> String {
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn a_limit_on_memory_that_stops_a_thread_is_named() {
    let mut shell = crate::program("sh".as_ref(), "-c");
    let bench = "bench all-reduce -n 64 --threads -b 4 -e 4";
    let anyccl = env!("CARGO_BIN_EXE_anyccl");
    shell.arg(format!("ulimit -v 300000 && exec '{anyccl}' {bench}"));
    // Other allocations must not be the first to fail.
    shell.env("MALLOC_ARENA_MAX", "1");
    crate::assert_fails(&mut shell, "`ulimit -v`");
}
