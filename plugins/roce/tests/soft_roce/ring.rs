//! Four hosts with a cable to each of two neighbours, and no RDMA between the others.

use std::process::Command;

use anyccl::{Communicator, Op, Rank};

use crate::cables::bytes_sent_on;
use crate::output;
use crate::ranks::{multiples_of, on_hosts};

const ELEMENTS: usize = 1 << 18;
/// The ranks are not in the order of the cables.
const CABLES: [[usize; 2]; 4] = [[0, 2], [2, 1], [1, 3], [3, 0]];

/// Each host's end of a cable is a device named for both.
struct Cables;

impl Cables {
    fn lay() -> Self {
        crate::tree();
        for (cable, hosts) in CABLES.iter().enumerate() {
            let [a, b] = hosts.map(|host| format!("h{host}c{cable}"));
            let mut script = format!("ip link add {a} mtu 4200 type veth peer name {b} mtu 4200\n");
            for (name, end) in [(a, 1), (b, 2)] {
                script += &format!(
                    "ip address add 198.18.{cable}.{end}/24 dev {name}; ip link set {name} up
                     rdma link add r{name} type rxe netdev {name}\n"
                );
            }
            output(Command::new("sh").args(["-ec", &script]));
        }
        let script = "while rdma link | grep -q DOWN; do sleep 0.2; done";
        output(Command::new("sh").args(["-ec", script]));
        Self
    }
}

impl Drop for Cables {
    fn drop(&mut self) {
        for (cable, [a, b]) in CABLES.iter().enumerate() {
            let script = format!(
                "rdma link delete rh{a}c{cable}; rdma link delete rh{b}c{cable}; ip link delete h{a}c{cable}"
            );
            let _ = Command::new("sh").args(["-c", &script]).status();
        }
    }
}

#[test]
#[ignore = "runs in the guest"]
fn a_ring_follows_the_cables_both_ways_and_other_pairs_take_tcp() {
    let _cables = Cables::lay();
    let rank = |comm: Communicator| {
        let mut data = multiples_of(comm.rank().0 + 1, ELEMENTS);
        comm.all_reduce(&mut data, Op::Sum)?;
        let peers = (1..4).map(|step| Rank((comm.rank().0 + step) % 4));
        let routes = peers.map(|peer| comm.topology().route(comm.rank(), peer).transport);
        Ok((
            data == multiples_of(10, ELEMENTS),
            Vec::from_iter(routes).join(","),
        ))
    };
    let variables = [
        ("ANYCCL_TRANSPORTS", "roce,tcp"),
        ("ANYCCL_LINK_SPEEDS", "roce=40M,tcp=4M"),
        // The cables' counters are to show every byte.
        ("ANYCCL_COMPRESS", "0"),
    ];
    let results = on_hosts(&["rh0", "rh1", "rh2", "rh3"], &variables, rank);
    let routes = ["tcp,roce,roce", "roce,roce,tcp"];
    assert_eq!(
        results,
        [0, 1, 0, 1].map(|kind| Ok((true, routes[kind].to_owned())))
    );
    for (cable, hosts) in CABLES.iter().enumerate() {
        for host in hosts {
            // Each direction has half of the buffer, of which a ring sends 1.5 times as much.
            let share = bytes_sent_on(&format!("h{host}c{cable}")) as f64 / (4 * ELEMENTS) as f64;
            assert!(
                (0.75..1.1).contains(&share),
                "host {host}, cable {cable}: {share}"
            );
        }
    }
}
