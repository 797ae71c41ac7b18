//! Ranks that another program starts.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};

use serde_json::Value;

use crate::{anyccl, assert_fails, list, stdout};

const BENCH: &str = "bench all-reduce -b 4K -e 4K --iters 1 --json";

/// A loopback port that was free a moment ago.
fn free_port() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.local_addr().unwrap().port()
}

/// Starts ranks as torchrun would, after `adjust` has had its say on each.
pub fn start(arguments: &str, ranks: u32, adjust: impl Fn(u32, &mut Command)) -> Vec<Child> {
    let master_port = free_port() - 1;
    let start = |rank: u32| {
        let mut command = anyccl(arguments);
        command.env("RANK", rank.to_string());
        command.env("WORLD_SIZE", ranks.to_string());
        command.env("MASTER_ADDR", "127.0.0.1");
        command.env("MASTER_PORT", master_port.to_string());
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        adjust(rank, &mut command);
        command.spawn().unwrap()
    };
    (0..ranks).map(start).collect()
}

fn assert_only_rank_zero_reports(children: Vec<Child>) {
    let outputs = children.into_iter().map(|child| child.wait_with_output());
    let outputs: Vec<_> = outputs.map(|output| stdout(output.unwrap())).collect();
    let report: Value = serde_json::from_str(&outputs[0]).unwrap();
    assert_eq!(list(&report["members"]).len(), outputs.len());
    assert_eq!(report["results"][0]["wrong"], 0);
    assert_eq!(outputs[1..].concat(), "");
}

#[test]
fn ranks_of_torchrun_meet_next_to_its_store() {
    assert_only_rank_zero_reports(start(BENCH, 3, |_, _| ()));
}

#[test]
fn ranks_of_mpirun_and_srun_meet_at_the_comm_id() {
    for (rank_name, size_name) in [
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("PMI_RANK", "PMI_SIZE"),
        ("SLURM_PROCID", "SLURM_NTASKS"),
    ] {
        let address = format!("127.0.0.1:{}", free_port());
        assert_only_rank_zero_reports(start(BENCH, 2, |rank, command| {
            for name in ["RANK", "WORLD_SIZE", "MASTER_ADDR"] {
                command.env_remove(name);
            }
            command.env(rank_name, rank.to_string()).env(size_name, "2");
            command.env("NCCL_COMM_ID", &address);
        }));
    }
}

#[test]
fn ranks_of_mpirun_meet_on_loopback_only_if_all_are_on_one_host() {
    assert_only_rank_zero_reports(start(BENCH, 2, |rank, command| {
        for name in ["RANK", "WORLD_SIZE", "MASTER_ADDR"] {
            command.env_remove(name);
        }
        command.env("OMPI_COMM_WORLD_RANK", rank.to_string());
        command.env("OMPI_COMM_WORLD_SIZE", "2");
        command.env("OMPI_COMM_WORLD_LOCAL_SIZE", "2");
    }));
    let spread = [
        ("OMPI_COMM_WORLD_RANK", "1"),
        ("OMPI_COMM_WORLD_SIZE", "4"),
        ("OMPI_COMM_WORLD_LOCAL_SIZE", "2"),
    ];
    assert_fails(anyccl(BENCH).envs(spread), "no rendezvous address");
}

#[test]
fn what_a_launcher_left_out_is_named() {
    for (variables, phrase) in [
        (&[][..], "give -n"),
        (&[("RANK", "0")], "WORLD_SIZE is not"),
        (&[("RANK", "first")], "RANK=first"),
        (&[("PMI_RANK", "2"), ("PMI_SIZE", "2")], "PMI_RANK=2"),
        (&[("RANK", "1"), ("WORLD_SIZE", "2")], "NCCL_COMM_ID"),
    ] {
        assert_fails(anyccl(BENCH).envs(variables.iter().copied()), phrase);
    }
}
