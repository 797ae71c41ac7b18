//! Ranks as processes, which are killed, stopped, cut off and aborted.
//! `docs/development/testing.md` says how to run more rounds, one round again, or on a GPU.

mod cycles;
mod hosts;
mod idle;
mod network;
mod process;
mod program;
mod referee;
mod round;
mod scenarios;
mod script;

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::Mutex;
use std::{env, thread};

use {anyccl_cpu as _, anyccl_shm as _, anyccl_tcp as _};

use hosts::Tools;
use round::{FAULTS, Round};

/// Tells a copy of this program which part it plays.
const ROLE: &str = "FAULT_ROLE";

#[test]
fn no_fault_gives_a_hang_or_a_wrong_result() {
    if let Ok(role) = env::var(ROLE) {
        let round = Round::of(number("FAULT_SEED", 0));
        return match &*role {
            "referee" => referee::run(&round, None),
            "referee in a namespace" => referee::run(&round, Some(hosts::Hosts::new(&round))),
            rank => program::run(&round, rank.parse().unwrap()),
        };
    }
    let tools = Tools::find();
    let wanted = env::var("FAULT_KINDS").ok();
    let faults = FAULTS.into_iter().filter(|fault| {
        let mut names = wanted.iter().flat_map(|names| names.split(','));
        (wanted.is_none() || names.any(|name| name == fault.name())) && tools.allow(*fault)
    });
    let faults = Vec::from_iter(faults);
    assert!(!faults.is_empty(), "FAULT_KINDS leaves no fault to try");
    let count = number("FAULT_ROUNDS", 28) as usize;
    let rounds = (number("FAULT_SEED", 0)..).map(Round::of);
    let rounds = rounds.filter(|round| faults.contains(&round.fault));
    let rounds = Mutex::new(rounds.take(count));
    let summary = Mutex::<Summary>::default();
    let next = || rounds.lock().unwrap().next();
    thread::scope(|scope| {
        for _ in 0..number("FAULT_JOBS", 8) {
            let mut command = again(if tools.has_namespaces {
                &hosts::UNSHARE
            } else {
                &[]
            });
            let role = ["referee", "referee in a namespace"][usize::from(tools.has_namespaces)];
            let (next, summary) = (&next, &summary);
            scope.spawn(move || {
                while let Some(round) = next() {
                    command
                        .env(ROLE, role)
                        .env("FAULT_SEED", round.seed.to_string());
                    let output = command.output().unwrap();
                    summary.lock().unwrap().add(&round, &output);
                }
            });
        }
    });
    let summary = summary.into_inner().unwrap();
    summary.print();
    assert_eq!(
        summary.failed, [0; 0],
        "these seeds failed; replay with FAULT_SEED and FAULT_ROUNDS=1"
    );
}

#[derive(Default)]
struct Summary {
    rounds: BTreeMap<&'static str, usize>,
    /// For each fault and each thing measured: how often, the longest time, and its seed.
    longest: BTreeMap<(&'static str, String), (usize, f64, u64)>,
    failed: Vec<u64>,
}

impl Summary {
    fn add(&mut self, round: &Round, output: &std::process::Output) {
        let fault = round.fault.name();
        let text = String::from_utf8_lossy(&output.stdout);
        *self.rounds.entry(fault).or_default() += 1;
        if !text.contains("1 passed") {
            eprintln!("{round:?}\n{}", String::from_utf8_lossy(&output.stderr));
            return self.failed.push(round.seed);
        }
        for measure in text.lines().filter_map(process::said) {
            let (seconds, what) = measure.split_once(' ').unwrap();
            let seconds = seconds.parse().unwrap();
            let (count, longest, seed) = self.longest.entry((fault, what.into())).or_default();
            *count += 1;
            if seconds > *longest {
                (*longest, *seed) = (seconds, round.seed);
            }
        }
    }

    fn print(&self) {
        for (fault, rounds) in &self.rounds {
            println!("{fault}: {rounds} rounds");
            let measures = self.longest.iter().filter(|(key, _)| key.0 == *fault);
            for ((_, what), (count, seconds, seed)) in measures {
                println!("    {what}: {count} times, at most {seconds:.3} s (seed {seed})");
            }
        }
    }
}

/// The running test again, under the `wrapper` command.
fn again(wrapper: &[&str]) -> Command {
    let mut command = Command::new("env");
    command.args(wrapper).arg(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]);
    command.arg("--include-ignored");
    command
}

fn number(variable: &str, default: u64) -> u64 {
    env::var(variable).map_or(default, |text| text.parse().expect(variable))
}
