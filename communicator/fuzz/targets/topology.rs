//! Any bytes as a topology file.

#![no_main]

use anyccl::planner::{Policy, Rank, Topology};
use anyccl_plans::read_members;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(members) = read_members(bytes) else {
        return;
    };
    if members.len() <= 64
        && let Ok(topology) = Topology::new(members, Policy::default())
    {
        for rank in topology.ranks().skip(1) {
            assert_eq!(topology.route(Rank(0), rank), topology.route(rank, Rank(0)));
        }
    }
});
