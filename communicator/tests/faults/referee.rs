//! Runs one round: starts the ranks, causes the fault, and judges what they say.

use std::thread::sleep;

use rustix::process::{Pid, Signal, kill_process};

use crate::hosts::Hosts;
use crate::process::{Ranks, now, say};
use crate::round::{Fault, Round};
use crate::{ROLE, again};

/// Seconds until a silent rank is given up, in rounds that wait for that.
const SILENCE: &str = "3";
/// Nothing but a timeout can show that a rank is lost before it has said a word.
const START_UP_TIMEOUT: &str = "6";

pub fn run(round: &Round, hosts: Option<Hosts>) {
    let victim = round.victim.index();
    let mut ranks = Ranks::start((0..round.size as usize).map(|rank| {
        let mut command = again(&[]);
        command
            .env(ROLE, rank.to_string())
            .env("NCCL_SOCKET_IFNAME", "lo");
        command.env("ANYCCL_TRANSPORTS", round.transports);
        command.env("ANYCCL_ENCRYPT", u8::from(round.encrypts).to_string());
        if matches!(round.fault, Fault::Stop | Fault::Partition) {
            command.env("ANYCCL_SILENCE_TIMEOUT", SILENCE);
            command.env("ANYCCL_STOPPED_TIMEOUT", SILENCE);
        }
        if round.stage == 0 && !round.fault.is_harmless() {
            command.env("ANYCCL_TIMEOUT", START_UP_TIMEOUT);
        }
        if let Some(hosts) = &hosts {
            hosts.place(&mut command, rank == victim);
        }
        command
    }));

    let is_mute = matches!(round.fault, Fault::Kill | Fault::Stop);
    let mut awaited = Vec::from_iter(0..round.size as usize);
    let mut struck = None;
    let mut stages = vec![0; awaited.len()];
    while !awaited.is_empty() {
        let (rank, line) = ranks.hear();
        let Some(line) = line else {
            assert!(
                rank == victim && is_mute && struck.is_some(),
                "rank {rank} has crashed: {:?}",
                ranks.children[rank].wait()
            );
            continue;
        };
        eprintln!("rank {rank}: {line}");
        let words = Vec::from_iter(line.splitn(4, ' '));
        let since_fault = struck.map(|struck| words[0].parse::<f64>().unwrap() - struck);
        let measure =
            |what: &str| since_fault.inspect(|seconds| say(format_args!("{seconds} {what}")));
        match words[1..] {
            ["stage", stage] => {
                stages[rank] = stage.parse().unwrap();
                if (rank, stages[rank]) == (victim, round.stage) {
                    sleep(round.delay);
                    struck = Some(strike(round, &mut ranks, hosts.as_ref()));
                    awaited.retain(|&rank| rank != victim || !is_mute);
                }
            }
            ["aborted", seconds] => say(format_args!("{seconds} in abort")),
            ["failed", kind, message] => {
                assert!(
                    struck.is_some() && !round.fault.is_harmless(),
                    "rank {rank} failed"
                );
                assert!(kind != "Internal", "rank {rank} met an internal error");
                if rank == victim {
                    measure("until the victim's own error");
                } else if kind == "Timeout" && stages[rank] == 0 {
                    assert!(
                        names(message, victim),
                        "rank {rank} does not list the victim"
                    );
                    measure("until start-up times out, the victim being unknown yet");
                } else if stages[rank] == 0 && victim == 0 && message.contains("rendezvous") {
                    // An id does not say which rank's process made it.
                    measure("until an error that names the rendezvous");
                } else {
                    assert!(
                        names(message, victim),
                        "rank {rank} does not name the victim"
                    );
                    measure("until a survivor's error");
                }
            }
            ["ended"] => {
                awaited.retain(|&other| other != rank);
                if !round.fault.is_harmless() {
                    measure("until a rank has destroyed its communicator");
                }
            }
            _ => panic!("rank {rank} speaks nonsense"),
        }
    }
}

/// Causes the fault, and mends it if it is harmless. Gives the time at which it began.
fn strike(round: &Round, ranks: &mut Ranks, hosts: Option<&Hosts>) -> f64 {
    let victim = round.victim.index();
    let process = Pid::from_child(&ranks.children[victim]);
    let signal = |signal| kill_process(process, signal).unwrap();
    let hosts = || hosts.expect("this fault needs namespaces");
    // The network's tools are so slow to start that the ranks would otherwise be done by then.
    let held = |fault: &dyn Fn()| {
        signal(Signal::STOP);
        fault();
        signal(Signal::CONT);
    };
    let start = now();
    eprintln!("{start} {:?}", round.fault);
    match round.fault {
        Fault::Kill => signal(Signal::KILL),
        Fault::Abort => ranks.tell(victim, "abort"),
        Fault::Stop => signal(Signal::STOP),
        Fault::Pause => held(&|| sleep(round.length)),
        Fault::Reset => {
            held(&|| hosts().reset());
            for &pause in &round.repeats {
                sleep(pause);
                hosts().reset();
            }
        }
        Fault::Partition => held(&|| hosts().set_cut(true)),
        Fault::Cut => {
            held(&|| hosts().set_cut(true));
            sleep(round.length);
            hosts().set_cut(false);
        }
    }
    start
}

/// No round has ten ranks, so no number is the start of another.
fn names(message: &str, rank: usize) -> bool {
    message.contains(&format!("rank {rank}"))
}
