//! `anyccl doctor`, alone and as the ranks of a launcher.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use crate::{anyccl, list, program, text};

const PROGRAM: &str = env!("CARGO_BIN_EXE_anyccl");
/// No load on this machine makes a host as slow as this.
const DOCTOR: &str = "doctor --json --slow 1e9 --timeout 240";

/// Runs a rank on each of the hosts `node0`, `node1` and so on, and gives rank 0's report.
fn launch(rendezvous: &str, ranks: impl IntoIterator<Item = Command>) -> Value {
    let ranks: Vec<_> = ranks.into_iter().collect();
    let size = ranks.len().to_string();
    let start = |(rank, mut command): (usize, Command)| {
        command
            .env("RANK", rank.to_string())
            .env("WORLD_SIZE", &size);
        command.env("ANYCCL_HOSTID", format!("node{rank}"));
        command.env("NCCL_COMM_ID", rendezvous);
        // Pairs that are meant to fail would each log a warning.
        command.env("NCCL_DEBUG", "NONE");
        let command = command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command.spawn().unwrap()
    };
    let children: Vec<_> = ranks.into_iter().enumerate().map(start).collect();
    let outputs = children.into_iter().map(|c| c.wait_with_output().unwrap());
    let outputs: Vec<_> = outputs.collect();
    let report: Value = serde_json::from_slice(&outputs[0].stdout).unwrap();
    for output in outputs {
        let expected = i32::from(report["ok"] == false);
        assert_eq!(output.status.code(), Some(expected), "{output:?}");
    }
    report
}

fn on_loopback(ranks: impl IntoIterator<Item = Command>) -> Value {
    let free = TcpListener::bind("127.0.0.1:0").unwrap().local_addr();
    launch(&free.unwrap().to_string(), ranks)
}

/// Asserts that the problems are these hosts', and that each has these words in its text or fix.
#[track_caller]
fn assert_problems(report: &Value, expected: &[(&str, &str)]) {
    let problems = list(&report["findings"]).iter();
    let problems: Vec<_> = problems.filter(|f| f["severity"] == "problem").collect();
    assert_eq!(problems.len(), expected.len(), "{report:#}");
    for (host, words) in expected {
        let fits = |f: &&Value| f["hosts"] == json!([host]) && f.to_string().contains(words);
        assert!(problems.iter().any(fits), "{host}: {words} in {report:#}");
    }
}

#[test]
fn alone_it_measures_local_ranks() {
    let report = text(&mut anyccl("doctor --timeout 240"));
    for words in ["Pairs tried: 1 of 1", "   1    0  shm", "Problems: 0"] {
        assert!(report.contains(words), "{report}");
    }
}

#[test]
fn a_local_mistake_gives_a_report_and_a_failure() {
    let cases = [
        ("ANYCCL_DEVICE", "abacus", "device does not work"),
        ("ANYCCL_LANES", "many", "cannot read the settings"),
        ("NCCL_SOCKET_IFNAME", "absent0", "no IP interface fits"),
    ];
    for (name, value, words) in cases {
        let mut command = anyccl("doctor -n 3 --rounds 0 --json --timeout 240");
        let output = command.env(name, value).output().unwrap();
        assert_eq!(output.status.code(), Some(1), "{output:?}");
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(
            list(&report["findings"])
                .iter()
                .filter(|f| f.to_string().contains(words))
                .count(),
            1
        );
    }
}

#[test]
fn each_pair_takes_the_transport_of_its_rule_or_fails_by_it() {
    let ranks = [(); 4].map(|()| {
        let mut command = anyccl(DOCTOR);
        command.env("ANYCCL_RULES", "node2<->*=roce;node*<->node*=roce,tcp");
        command
    });
    let report = on_loopback(ranks);
    assert_problems(&report, &[("node2", "must follow the rule *<->node2=roce")]);
    assert_eq!(report["pairs_tried"], 6);
    for path in list(&report["paths"]) {
        let works = path["transport"] == "tcp" && path["speed"].as_f64() > Some(0.0);
        assert_eq!(works, path["from"] != 2 && path["to"] != 2, "{path}");
    }
}

#[test]
fn hosts_that_are_set_up_wrongly_are_named_with_the_fix() {
    let (mut odd, mut limited) = (
        anyccl(DOCTOR),
        program(Path::new("prlimit"), "--nofile=200"),
    );
    odd.env("ANYCCL_RULES", "*<->*=tcp");
    limited.arg(PROGRAM).args(DOCTOR.split(' '));
    limited.env("ANYCCL_TRANSPORTS", "tcp");
    let report = on_loopback([odd, limited, anyccl(DOCTOR)]);
    assert_problems(
        &report,
        &[("node0", "ANYCCL_RULES is"), ("node1", "raise nofile")],
    );
    let lacks = |f: &&Value| f["what"].as_str().unwrap().contains("lacks shm");
    let lacking = list(&report["findings"]).iter().find(lacks).unwrap();
    assert_eq!(lacking["hosts"], json!(["node1"]));
}

#[test]
fn a_rank_that_never_comes_is_a_finding() {
    let free = TcpListener::bind("127.0.0.1:0").unwrap().local_addr();
    let mut command = anyccl("doctor --json --timeout 3");
    command.envs([
        ("RANK", "0"),
        ("WORLD_SIZE", "2"),
        ("ANYCCL_HOSTID", "lonely"),
    ]);
    let output = command
        .env("NCCL_COMM_ID", free.unwrap().to_string())
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(1));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(report["ok"], false);
    for words in ["as seen from lonely", "only the loopback interface"] {
        assert!(report.to_string().contains(words), "{report:#}");
    }
}

/// A network namespace. Its holder reads our pipe, so it ends with us however we end.
struct Namespace(Child);

impl Namespace {
    fn new() -> Option<Self> {
        let mut holder = Command::new("unshare");
        holder.args(["--net", "sh", "-c", "ip link set lo up && echo && exec cat"]);
        let holder = holder.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut made = Self(holder.spawn().ok()?);
        let mut output = BufReader::new(made.0.stdout.take()?);
        (output.read_line(&mut String::new()).ok()? > 0).then_some(made)
    }

    fn enter(&self, command: &str) -> Command {
        let arguments = format!("--target={} --net {command}", self.0.id());
        program(Path::new("nsenter"), &arguments)
    }

    fn run(&self, command: &str) {
        text(&mut self.enter(command));
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        // Waiting closes the pipe first.
        self.0.wait().unwrap();
    }
}

/// A switch and four hosts on it, or nothing if namespaces cannot be made.
fn cluster() -> Option<(Namespace, [Namespace; 4])> {
    let Some(switch) = Namespace::new() else {
        let why = "it needs iproute2, and root for network namespaces";
        assert!(std::env::var_os("CI").is_none(), "{why}");
        eprintln!("skipped: {why}");
        return None;
    };
    switch.run("ip link add switch up type bridge");
    let hosts = std::array::from_fn(|rank| {
        let host = Namespace::new().unwrap();
        let peer = format!("peer name eth0 netns {}", host.0.id());
        switch.run(&format!("ip link add port{rank} type veth {peer}"));
        switch.run(&format!("ip link set port{rank} master switch up"));
        host.run(&format!("ip address add 10.0.0.{}/24 dev eth0", rank + 1));
        host.run("ip link set eth0 up");
        host
    });
    Some((switch, hosts))
}

fn in_namespaces(hosts: &[Namespace], arguments: &str) -> Value {
    let ranks = hosts.iter().map(|host| {
        let mut command = host.enter("");
        command.arg(PROGRAM).args(arguments.split(' '));
        command.env("NCCL_SOCKET_IFNAME", "eth0");
        command
    });
    launch("10.0.0.1:29600", ranks)
}

#[test]
fn a_slow_host_is_named_and_its_partners_are_not() {
    let Some((switch, hosts)) = cluster() else {
        return;
    };
    // 100 kB/s, where the others have about a thousand times that.
    let bucket = "root tbf rate 800kbit burst 1600 limit 10000000";
    hosts[2].run(&format!("tc qdisc add dev eth0 {bucket}"));
    switch.run(&format!("tc qdisc add dev port2 {bucket}"));
    let report = in_namespaces(&hosts, "doctor --json --slow 30 --timeout 240");
    assert_problems(&report, &[("node2", "it is slow: it sends and receives")]);
    assert!(report.to_string().contains("ANYCCL_LINK_SPEEDS=tcp="));
}
