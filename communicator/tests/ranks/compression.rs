//! Links that cross a network compress their chunks, and no result shows it.

use anyccl::{Communicator, Op, Rank};
use anyccl_conformance::reference::Awkward;
use anyccl_plugin_api::abi::DataType;

use crate::cluster::Cluster;
use crate::graphs::{each_way, replay_and_call};

fn over_tcp(size: usize) -> Cluster {
    Cluster::of(size).with("ANYCCL_TRANSPORTS", "tcp")
}

/// Gradients under autocast, with NaNs, infinities and denormals among them.
fn gradients(count: usize, rank: Rank) -> Vec<f32> {
    let mut random = Awkward::new(rank.0.into());
    let element = |index| match index % 97 {
        0 => f32::from_bits(random.element(DataType::F32) as u32),
        _ => (random.below(255) as f32 - 127.0) / 64.0,
    };
    (0..count).map(element).collect()
}

/// The bits of a sum and of a broadcast of each size, and the part of its bytes that the rank saved.
fn results(comm: &Communicator, counts: &[usize]) -> (Vec<u32>, f64) {
    let mut bits = Vec::new();
    for &count in counts {
        let mut data = gradients(count, comm.rank());
        let mut buffer = comm.device().alloc::<f32>(count).unwrap();
        for is_sum in [false, true] {
            buffer.write(0, &gradients(count, comm.rank())).unwrap();
            match is_sum {
                true => comm.all_reduce(&mut buffer, Op::Sum).unwrap(),
                false => comm.broadcast(&mut buffer, Rank(1)).unwrap(),
            }
            buffer.read(0, &mut data).unwrap();
            bits.extend(data.iter().map(|value| value.to_bits()));
        }
    }
    comm.barrier().unwrap();
    let saved = comm.bytes_saved() as f64 / comm.statistics().bytes_sent as f64;
    (bits, saved)
}

#[test]
fn results_have_the_same_bits_whichever_ranks_compress() {
    let run = |values: &[&str]| {
        let cluster = over_tcp(3).with_each("ANYCCL_COMPRESS", values);
        cluster.run(|comm| results(&comm, &[24, 1023, 1024, 5001, 700_001]))
    };
    let plain = run(&["0"]);
    for values in [["1", "1", "1"], ["1", "0", "auto"]] {
        for ((found, plain), value) in run(&values).iter().zip(&plain).zip(values) {
            assert!(found.0 == plain.0);
            assert_eq!(plain.1, 0.0);
            assert_eq!(found.1 > 0.3, value == "1", "{} with {value}", found.1);
        }
    }
}

/// A rank that has its host's cores to itself has threads for the codec.
fn with_coders() -> Cluster {
    let cluster = over_tcp(2).with_each("ANYCCL_HOSTID", &["a", "b"]);
    cluster
        .with("ANYCCL_MEASURE", "0")
        .with("ANYCCL_CHUNK_BYTES", "128K")
}

#[test]
fn chunks_that_other_threads_code_keep_their_bits_and_their_order() {
    let run = |value| {
        let cluster = with_coders().with("ANYCCL_COMPRESS", value);
        cluster.run(|comm| results(&comm, &[40_000, 2_000_001]))
    };
    for (found, plain) in run("1").iter().zip(run("0")) {
        assert!(found.0 == plain.0 && found.1 > 0.3);
    }
}

#[test]
fn a_peer_gets_all_that_was_sent_before_a_close_though_it_is_still_to_be_restored() {
    with_coders().with("ANYCCL_COMPRESS", "1").run(|comm| {
        let sent = gradients(200_000, Rank(0));
        let mut buffer = comm.device().alloc::<f32>(sent.len()).unwrap();
        if comm.rank() == Rank(0) {
            buffer.write(0, &sent).unwrap();
            return comm.send(&buffer, Rank(1)).unwrap();
        }
        comm.receive(&mut buffer, Rank(0)).unwrap();
        let mut found = vec![0.0; sent.len()];
        buffer.read(0, &mut found).unwrap();
        assert!(
            found
                .iter()
                .map(|x| x.to_bits())
                .eq(sent.iter().map(|x| x.to_bits()))
        );
    });
}

#[test]
fn by_default_a_slow_link_compresses_unless_it_is_encrypted() {
    let slow = over_tcp(2).with("ANYCCL_LINK_SPEEDS", "tcp=20M");
    let encrypted = slow.clone().with("ANYCCL_ENCRYPT", "1");
    let cases = [
        (slow, true),
        (encrypted.clone().with("ANYCCL_COMPRESS", "1"), true),
        (encrypted, false),
        (over_tcp(2).with("ANYCCL_LINK_SPEEDS", "tcp=10G"), false),
    ];
    for (cluster, compresses) in cases {
        for (_, saved) in cluster.run(|comm| results(&comm, &[500_000])) {
            assert!(
                if compresses {
                    saved > 0.3
                } else {
                    saved == 0.0
                },
                "{saved} in {cluster:?}"
            );
        }
    }
}

#[test]
fn a_link_that_compresses_on_a_fast_network_also_tries_the_other_way() {
    let cores = std::thread::available_parallelism().unwrap().get();
    let speed = format!("tcp={}M", 160 * cores.min(6));
    let fast = with_coders().with("ANYCCL_LINK_SPEEDS", &speed);
    fast.run(|comm| {
        let mut zeros = comm.device().alloc::<f32>(1 << 22).unwrap();
        zeros.write(0, &vec![0.0; 1 << 22]).unwrap();
        let savings = Vec::from_iter((0..100).map(|_| {
            let before = comm.bytes_saved();
            comm.broadcast(&mut zeros, Rank(0)).unwrap();
            comm.barrier().unwrap();
            comm.bytes_saved() - before
        }));
        if comm.rank() == Rank(0) {
            let first_plain = savings.iter().position(|&saved| saved == 0);
            assert!(first_plain.is_some_and(|call| call >= 60), "{savings:?}");
        }
    });
}

#[test]
fn replays_of_a_graph_are_compressed() {
    if each_way(2).is_empty() {
        return;
    }
    over_tcp(2).with("ANYCCL_COMPRESS", "1").run(|comm| {
        replay_and_call(&comm, 70_001);
        assert!(comm.bytes_saved() > 0);
    });
}
