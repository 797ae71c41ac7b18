//! Cables that are pulled in the middle of one all-reduce, between two hosts of two rails each.

use std::io::Write;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use anyccl::{Communicator, Op, Result};

use crate::ranks::{multiples_of, on_hosts};

const ELEMENTS: usize = 2 << 20;

/// An `ip` process that takes commands.
struct Switch(Child);

impl Switch {
    fn start() -> Self {
        crate::tree();
        let mut ip = Command::new("ip");
        Self(
            ip.args(["-batch", "-"])
                .stdin(Stdio::piped())
                .spawn()
                .unwrap(),
        )
    }

    /// Pulls a rail's cable or plugs it in, and waits until that is done. The switch and the RDMA
    /// driver follow the operational state, which may lag behind the carrier by a second.
    fn set(&mut self, rail: u32, state: &str) {
        let commands = self.0.stdin.as_mut().unwrap();
        writeln!(commands, "link set port{rail} {state}").unwrap();
        let (file, done) = match state {
            "up" => ("operstate", "up"),
            _ => ("carrier", "0"),
        };
        let file = format!("/sys/class/net/rail{rail}/{file}");
        while fs::read_to_string(&file).unwrap().trim() != done {
            thread::sleep(Duration::from_millis(20));
        }
    }
}

impl Drop for Switch {
    fn drop(&mut self) {
        self.0.wait().unwrap();
    }
}

fn bytes_sent(rail: u32) -> u64 {
    bytes_sent_on(&format!("rail{rail}"))
}

pub fn bytes_sent_on(interface: &str) -> u64 {
    let file = format!("/sys/class/net/{interface}/statistics/tx_bytes");
    fs::read_to_string(file).unwrap().trim().parse().unwrap()
}

/// Pulls the cables once every rail is carrying its share. Gives whether each rank's sum is right.
fn all_reduce_while_pulling(rails: &[u32]) -> Vec<Result<bool>> {
    let rank = |comm: Communicator| {
        let mut data = multiples_of(comm.rank().0 + 2, ELEMENTS);
        comm.all_reduce(&mut data, Op::Sum)?;
        Ok(data == multiples_of(5, ELEMENTS))
    };
    // Started now, since the guest may take as long to start it as to reduce.
    let mut switch = Switch::start();
    let before = [0, 1, 2, 3].map(bytes_sent);
    let moved = |rail: u32| bytes_sent(rail) - before[rail as usize];
    let hosts = ["rxe0,rxe1", "rxe2,rxe3"];
    let job = thread::spawn(move || on_hosts(&hosts, &[("NCCL_IB_TIMEOUT", "17")], rank));
    while (0..4).any(|rail| moved(rail) < 256 << 10) && !job.is_finished() {
        thread::sleep(Duration::from_millis(20));
    }
    rails.iter().for_each(|&rail| switch.set(rail, "down"));
    let at_the_pull = moved(0) + moved(1);
    let results = job.join();
    rails.iter().for_each(|&rail| switch.set(rail, "up"));
    let is_midway = (512 << 10..4 * ELEMENTS as u64).contains(&at_the_pull);
    assert!(is_midway, "pulled after {at_the_pull} bytes: {results:?}");
    results.unwrap()
}

#[test]
#[ignore = "runs in the guest"]
fn an_all_reduce_survives_a_pulled_cable() {
    assert_eq!(all_reduce_while_pulling(&[0]), [Ok(true), Ok(true)]);
}

#[test]
#[ignore = "runs in the guest"]
fn pulling_the_last_cable_is_an_error_that_names_the_ports_and_the_peer() {
    for result in all_reduce_while_pulling(&[2, 3]) {
        let error = result.unwrap_err().to_string();
        for words in ["every RDMA path", "rxe1:1", "rxe3:1", "192.0.2.", "rank"] {
            assert!(error.contains(words), "{words}: {error}");
        }
    }
}
