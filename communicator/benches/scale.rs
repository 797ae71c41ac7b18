//! What many local ranks, or many communicators, cost.
//!
//! `cargo bench -p anyccl --bench scale -- [RANKS] [STAGE...]` starts 128 ranks, or as many as it is
//! told, which join and all-reduce. They then go through the stages, and end. Each prints a row.
//!
//! | Stage | What the ranks do |
//! |---|---|
//! | `idle` | Nothing, for 10 s |
//! | `all-to-all` | Exchange a word with every rank |
//! | `split` | Split into two halves, each of which all-reduces |
//! | `split-only` | The same without the call, and so without its plan and its links |
//! | `copies=N` | Make N more communicators of all ranks, and all-reduce 1 MiB on each |

#[path = "../tests/faults/process.rs"]
mod process;

use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use anyccl::{Call, Cancel, Collective, Communicator, Op, Rank, Runtime};
use {anyccl_cpu as _, anyccl_shm as _, anyccl_tcp as _};

use process::{Ranks, hear, join_on_cpu, now, say, seconds};

const RANK: &str = "SCALE_RANK";
const IDLE: Duration = Duration::from_secs(10);

fn main() {
    let words = Vec::from_iter(env::args().skip(1).filter(|word| word != "--bench"));
    let size = words.first().and_then(|word| word.parse().ok());
    let stages = words[usize::from(size.is_some())..]
        .iter()
        .map(String::as_str);
    let size = size.unwrap_or(128);
    if let Ok(rank) = env::var(RANK) {
        return run_rank(Rank(rank.parse().unwrap()), size);
    }
    let mut start = now();
    let mut ranks = Ranks::start((0..size).map(|rank| {
        let mut command = Command::new(env::current_exe().unwrap());
        command.arg(size.to_string()).env(RANK, rank.to_string());
        command.env("NCCL_SOCKET_IFNAME", "lo");
        command
    }));
    println!("The last four columns are means for a rank. MiB is its share of resident memory.");
    println!("stage        ranks  seconds  cpu_seconds  %_of_core  threads  descriptors    MiB");
    let mut used = 0.0;
    for stage in ["start"].into_iter().chain(stages).chain(["end"]) {
        if stage != "start" {
            start = now();
            ranks.tell_all(stage);
        }
        let times = ranks.hear_all();
        let took = now() - start;
        let total: f64 = times.iter().map(|time| time.parse::<f64>().unwrap()).sum();
        let cpu = total - std::mem::replace(&mut used, total);
        let mean = |of: &dyn Fn(String) -> usize| {
            let each = ranks
                .children
                .iter()
                .map(|child| of(format!("/proc/{}", child.id())));
            each.sum::<usize>() as f64 / f64::from(size)
        };
        let count = |folder| mean(&|own| fs::read_dir(format!("{own}/{folder}")).unwrap().count());
        println!(
            "{stage:<11} {size:>6} {took:>8.2} {cpu:>12.2} {:>10.3} {:>8.1} {:>12.1} {:>6.1}",
            100.0 * cpu / took / f64::from(size),
            count("task"),
            count("fd"),
            mean(&|own| proportional_kib(&own)) / 1024.0,
        );
    }
}

fn proportional_kib(process: &str) -> usize {
    let text = fs::read_to_string(format!("{process}/smaps_rollup")).unwrap();
    let mut words = text.split_whitespace().skip_while(|&word| word != "Pss:");
    words.nth(1).unwrap().parse().unwrap()
}

fn run_rank(rank: Rank, size: u32) {
    let mut comms = vec![join_on_cpu(&Runtime::from_env().unwrap(), rank, size)];
    all_reduce(&comms[0], 1024);
    loop {
        say(seconds(libc::CLOCK_PROCESS_CPUTIME_ID));
        let Some(stage) = hear() else { return };
        let mut split = |color, count| {
            let comm = comms[0].split(Some(color), 0, &Cancel::default());
            comms.push(comm.unwrap().unwrap());
            all_reduce(&comms[comms.len() - 1], count);
        };
        match &*stage {
            "idle" => thread::sleep(IDLE),
            "split" => split(rank.0 % 2, 1024),
            "split-only" => {
                let half = comms[0].split(Some(rank.0 % 2), 0, &Cancel::default());
                comms.extend(half.unwrap());
            }
            _ if stage.starts_with("copies=") => {
                let count = &stage["copies=".len()..];
                (0..count.parse().unwrap()).for_each(|_: u32| split(0, 1 << 18));
            }
            "all-to-all" => {
                let (input, mut output) = (vec![rank.0; size as usize], vec![0; size as usize]);
                let call = Call::new(Collective::AllToAll, &input, &mut output);
                comms[0].run(call).unwrap();
                assert!(output.into_iter().eq(0..size));
            }
            "end" => comms.clear(),
            _ => panic!("there is no stage {stage}"),
        }
    }
}

fn all_reduce(comm: &Communicator, count: usize) {
    let mut data = vec![comm.rank().0; count];
    comm.all_reduce(&mut data, Op::Sum).unwrap();
    assert_eq!(data, vec![comm.size() * (comm.size() - 1) / 2; count]);
}
