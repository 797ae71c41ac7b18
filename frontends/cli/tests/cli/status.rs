//! `anyccl status`. Each test asks only the processes that it has started.

use std::io::{BufRead, BufReader, Read};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyccl_conformance::program::skip;
use rustix::process::{Pid, Signal, Uid, geteuid, kill_process};
use serde_json::Value;

use crate::launchers::start;
use crate::{anyccl, assert_fails, json, list, text};

const ENDLESS: &str = "bench all-reduce -b 64K -e 64K --iters 1000000000 --transports tcp";
const NAME: &str = "a\"\\\nb\x1b[2Jc";

/// Ranks that each seem to have a host of their own. They are killed when it is dropped.
struct Job(Vec<Child>);

impl Job {
    fn start(ranks: u32, adjust: impl Fn(&mut Command)) -> Self {
        let job = Self(start(ENDLESS, ranks, |rank, command| {
            command.env("ANYCCL_HOSTID", format!("host{rank}"));
            command.env("ANYCCL_MEASURE", "0");
            adjust(command);
        }));
        job.until(0, |shown| {
            let has_sent = |rank: &Value| rank["bytes_sent"].as_u64() > Some(1 << 20);
            list(&shown["ranks"]).iter().all(has_sent)
        });
        job
    }

    /// Asks on that rank's host.
    fn status(&self, rank: usize, arguments: &str) -> Command {
        anyccl(&format!("status --pid {} {arguments}", self.0[rank].id()))
    }

    /// Its communicator, once that is as wanted.
    #[track_caller]
    fn until(&self, rank: usize, is_wanted: impl Fn(&Value) -> bool) -> Value {
        let shown = until(&mut self.status(rank, "--json"), |text| {
            let shown = communicator(text);
            !shown.is_null() && is_wanted(&shown)
        });
        communicator(&shown)
    }

    fn signal(&self, rank: usize, signal: Signal) {
        kill_process(Pid::from_child(&self.0[rank]), signal).unwrap();
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|child| _ = child.kill());
        self.0.iter_mut().for_each(|child| _ = child.wait());
    }
}

fn communicator(text: &str) -> Value {
    serde_json::from_str::<Value>(text).unwrap()["jobs"][0]["communicators"][0].clone()
}

/// On a loaded host, any rank may be too slow for one question.
#[track_caller]
fn until(command: &mut Command, is_wanted: impl Fn(&str) -> bool) -> String {
    let start = Instant::now();
    loop {
        let shown = text(command);
        if is_wanted(&shown) {
            return shown;
        }
        assert!(start.elapsed() < Duration::from_secs(120), "{shown}");
        thread::sleep(Duration::from_millis(50));
    }
}

#[test]
fn any_host_shows_all_ranks_and_names_the_one_that_is_stopped() {
    let job = Job::start(4, |_| ());
    // The question has to get round it.
    job.signal(1, Signal::STOP);
    let shown = job.until(0, |shown| {
        let states = list(&shown["ranks"]).iter().map(|rank| &rank["state"]);
        states.eq(["waiting", "not_answering", "waiting", "waiting"])
            && list(&shown["stragglers"])
                .iter()
                .map(|s| &s["rank"])
                .eq([1])
    });
    let ranks = list(&shown["ranks"]);
    assert_eq!(ranks[1]["host"], "host1");
    assert_eq!(ranks[3]["pid"], job.0[3].id());
    assert_eq!(ranks[3]["device"], "cpu:0");
    assert_eq!(ranks[3]["paths"][0]["transport"], "tcp");
    assert!(ranks[3]["call"].is_string(), "{shown}");
    let both = format!("--pid {}", job.0[1].id());
    until(&mut job.status(2, &both), |shown| {
        shown.contains("Waiting for rank 1 on host host1: not answering")
            && shown.contains(&format!("Process {} of this host does not", job.0[1].id()))
    });

    job.signal(1, Signal::CONT);
    job.until(1, |shown| {
        let mut now = list(&shown["ranks"]).iter().zip(ranks);
        now.all(|(now, before)| now["calls"].as_u64() > before["calls"].as_u64())
    });
    let mut command = job.status(0, "");
    drop(job);
    assert!(text(&mut command).starts_with("No anyccl job"));
}

#[test]
fn watching_tracing_and_metrics_cover_every_rank_and_keep_names_as_text() {
    let folder = tempfile::tempdir().unwrap();
    let job = Job::start(2, |command| {
        command.env("ANYCCL_JOB", NAME).env("ANYCCL_HOSTID", NAME);
        command.env("ANYCCL_METRICS_FILE", folder.path().join("anyccl.prom"));
    });
    let shown = text(&mut job.status(0, "--timeout 60"));
    assert!(
        shown.starts_with(r#"Job "a\"\\\nb\u{1b}[2Jc": 1 comm"#),
        "{shown}"
    );
    assert!(!shown.contains('\x1b') && !shown.contains("\nb"), "{shown}");

    let mut command = job.status(1, "--watch --json --timeout 60");
    let mut watcher = command.stdout(Stdio::piped()).spawn().unwrap();
    for line in BufReader::new(watcher.stdout.take().unwrap())
        .lines()
        .take(2)
    {
        assert_eq!(communicator(&line.unwrap())["ranks"][0]["host"], NAME);
    }
    assert!(watcher.wait().unwrap().success(), "a closed pipe ends it");

    let file = folder.path().join("trace.json");
    let mut command = job.status(1, "--timeout 60 --trace-for 0.2 --trace");
    until(command.arg(&file), |_| {
        let events: Vec<Value> = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
        assert_eq!(events[0]["args"]["name"], format!("rank 0 on host {NAME}"));
        let is_timed = |e: &&Value| e["args"]["finished"] == true && e["dur"].as_u64() > Some(0);
        [1, 2].map(|pid| events.iter().filter(is_timed).any(|e| e["pid"] == pid)) == [true; 2]
    });
    assert_fails(
        job.status(0, "--timeout 60 --trace").arg(folder.path()),
        "cannot write",
    );

    until(&mut job.status(0, ""), |_| {
        let files = fs::read_dir(folder.path())
            .unwrap()
            .map(|each| each.unwrap().path());
        let files = files.filter(|file| file.extension().is_some_and(|end| end == "prom"));
        let texts = Vec::from_iter(files.map(|file| fs::read_to_string(file).unwrap()));
        let labels = |rank| format!(r#",rank="{rank}",job_name="a\"\\\nb\\u{{1b}}[2Jc""#);
        [0, 1].map(|rank| {
            texts
                .iter()
                .filter(|text| text.contains(&labels(rank)))
                .count()
        }) == [1; 2]
    });
}

#[test]
fn another_user_can_neither_ask_nor_pose_as_a_job() {
    if !geteuid().is_root() {
        return skip("only root can act as another user");
    }
    let job = Job::start(2, |_| ());
    let prefix = format!("anyccl-status/0/{}/", job.0[0].id());
    let name = loop {
        let table = String::from_utf8_lossy(&fs::read("/proc/net/unix").unwrap()).into_owned();
        if let Some(at) = table.find(&prefix) {
            break table[at..at + prefix.len() + 16].to_owned();
        }
    };
    let address = |name: &str| SocketAddr::from_abstract_name(name).unwrap();
    let bytes_given = || {
        let mut socket = UnixStream::connect_addr(&address(&name)).unwrap();
        socket.read(&mut [0; 64]).unwrap()
    };
    assert!(bytes_given() > 0);
    let impostor = thread::scope(|scope| {
        let other = scope.spawn(|| {
            // It changes only this thread.
            let user = Uid::from_raw(4242);
            rustix::thread::set_thread_res_uid(user, user, user).unwrap();
            assert_eq!(bytes_given(), 0);
            UnixListener::bind_addr(&address(&format!("{prefix}0"))).unwrap()
        });
        other.join().unwrap()
    });

    let status = json(&mut job.status(0, "--json --timeout 60"));
    assert_eq!(list(&status["jobs"]).len(), 1);
    assert!(list(&status["problems"]).is_empty(), "{status}");
    // The command has called, and hung up without a word.
    impostor.set_nonblocking(true).unwrap();
    let (mut socket, _) = impostor.accept().unwrap();
    assert_eq!(socket.read(&mut [0; 64]).unwrap(), 0);
}

#[test]
fn with_no_job_it_says_so_and_bad_arguments_get_an_error() {
    let status = |arguments| anyccl(&format!("status --pid {} {arguments}", u32::MAX));
    assert!(text(&mut status("")).starts_with("No anyccl job"));
    let empty = json(&mut status("--json"));
    assert!(empty["version"] == 1 && list(&empty["jobs"]).is_empty());
    for (arguments, phrase) in [
        ("--trace absent/trace.json", "no job to trace"),
        ("--trace trace.json --watch", "cannot be used with"),
        ("--timeout 0", "number of seconds"),
        ("--timeout nan", "number of seconds"),
    ] {
        assert_fails(&mut status(arguments), phrase);
    }
}
