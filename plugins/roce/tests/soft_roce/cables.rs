//! Cables that are pulled in the middle of one all-reduce, between two hosts of two rails each.

use std::process::Command;
use std::thread;
use std::time::Duration;

use anyccl::{Communicator, Op, Rank, Result, Runtime, Settings};

use crate::{host, output, tree};

/// The data repeats, since the guest is slow at arithmetic. No chunk is a multiple of the period.
const PERIOD: u32 = 8191;
const ELEMENTS: u32 = 256 * PERIOD;

/// Plugs the cable back in when it is dropped.
struct Pulled(u32);

impl Pulled {
    fn new(rail: u32) -> Self {
        set_port(rail, "down");
        Self(rail)
    }
}

impl Drop for Pulled {
    fn drop(&mut self) {
        set_port(self.0, "up");
    }
}

fn set_port(rail: u32, state: &str) {
    output(Command::new("ip").args(["link", "set", &format!("port{rail}"), state]));
}

fn bytes_sent(rail: u32) -> u64 {
    let file = format!("/sys/class/net/rail{rail}/statistics/tx_bytes");
    std::fs::read_to_string(file)
        .unwrap()
        .trim()
        .parse()
        .unwrap()
}

fn multiples_of(factor: u32) -> Vec<u32> {
    let period: Vec<_> = (1..=PERIOD).map(|at| at * factor).collect();
    period.repeat((ELEMENTS / PERIOD) as usize)
}

/// Pulls the cables once every rail is carrying its share. Gives whether each rank's sum is right.
fn all_reduce_while_pulling(rails: &[u32]) -> [Result<bool>; 2] {
    let plugins = tree().join("lib/anyccl");
    let runtimes = [("a", "rxe0,rxe1"), ("b", "rxe2,rxe3")].map(|(name, devices)| {
        let mut variables = host(name, devices);
        variables.extend([
            ("ANYCCL_PLUGIN_PATH", plugins.to_str().unwrap()),
            ("ANYCCL_TRANSPORTS", "roce"),
            ("NCCL_IB_TIMEOUT", "17"),
        ]);
        Runtime::new(Settings::load_with(&variables).unwrap()).unwrap()
    });
    let id = runtimes[0].unique_id().unwrap();
    let rank = |rank: u32| {
        let runtime = &runtimes[rank as usize];
        let comm = Communicator::join(runtime, &runtime.device("cpu", 0)?, &id, Rank(rank), 2)?;
        let mut data = multiples_of(rank + 2);
        comm.all_reduce(&mut data, Op::Sum)?;
        Ok(data == multiples_of(5))
    };
    let before = [0, 1, 2, 3].map(bytes_sent);
    let moved = |rail: u32| bytes_sent(rail) - before[rail as usize];
    thread::scope(|scope| {
        let ranks = [0, 1].map(|number| scope.spawn(move || rank(number)));
        while (0..4).any(|rail| moved(rail) < 256 << 10) && !ranks[0].is_finished() {
            thread::sleep(Duration::from_millis(20));
        }
        let _pulled: Vec<_> = rails.iter().map(|&rail| Pulled::new(rail)).collect();
        let at_the_pull = moved(0) + moved(1);
        let results = ranks.map(|rank| rank.join().unwrap());
        let is_midway = (512 << 10..u64::from(ELEMENTS) * 4).contains(&at_the_pull);
        assert!(is_midway, "pulled after {at_the_pull} bytes: {results:?}");
        results
    })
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
