//! Real ranks follow their rules, and fail at start-up when they cannot.

use anyccl::{Communicator, Op, Rank, Runtime, Settings};
use {anyccl_cpu as _, anyccl_shm as _, anyccl_tcp as _};

/// Sums over two ranks of one host, and gives the transport that each used.
fn sum(rules: [&str; 2]) -> [anyccl::Result<String>; 2] {
    let runtimes = rules.map(|rules| {
        let variables = [
            ("NCCL_SOCKET_IFNAME", "lo"),
            ("ANYCCL_HOSTID", "node7"),
            ("ANYCCL_TIMEOUT", "120"),
            ("ANYCCL_RULES", rules),
        ];
        Runtime::new(Settings::load_with(&variables).unwrap()).unwrap()
    });
    let id = runtimes[0].unique_id().unwrap();
    let run = |rank: Rank| {
        let runtime = &runtimes[rank.index()];
        let comm = Communicator::join(runtime, &runtime.device("cpu", 0)?, &id, rank, 2)?;
        let mut data = [rank.0 + 1; 1000];
        comm.all_reduce(&mut data, Op::Sum)?;
        assert_eq!(data, [3; 1000]);
        Ok(comm.topology().route(Rank(0), Rank(1)).transport.to_owned())
    };
    std::thread::scope(|scope| {
        let ranks = [0, 1].map(|rank| scope.spawn(move || run(Rank(rank))));
        ranks.map(|rank| rank.join().unwrap())
    })
}

#[test]
fn a_rule_changes_the_transport_of_the_hosts_that_it_matches() {
    for (rules, transport) in [("node?=roce,tcp", "tcp"), ("other=tcp;*<->*=tcp", "shm")] {
        assert_eq!(sum([rules; 2]).map(Result::unwrap), [transport; 2]);
    }
}

#[test]
fn rules_that_differ_or_cannot_be_met_fail_every_rank() {
    let cases = [
        (["*=tcp", "*=shm"], "*=shm"),
        (["*=roce"; 2], "must follow the rule *=roce"),
    ];
    for (rules, words) in cases {
        for error in sum(rules).map(Result::unwrap_err) {
            assert!(error.to_string().contains(words), "{error}");
        }
    }
}
