//! Ranks on a device without `f16`, `f64` or mapping, with two waiting streams and slow operations.

use std::sync::{Arc, Barrier};

use anyccl::{Call, Collective, DataType, ErrorKind, Group, Op, Rank, Scalar};
use anyccl_conformance::program::plugin_file;
use tempfile::TempDir;

use crate::case::Case;
use crate::cluster::{Cluster, assert_error, runtime};
use crate::numbers::every_type_and_operator;

fn plugins() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let link = folder.path().join("libanyccl_limited.so");
    std::os::unix::fs::symlink(plugin_file("faulty"), link).unwrap();
    folder
}

/// Ranks with different settings open the device apart, and so have two streams each.
fn cluster(devices: &str, plugins: &TempDir) -> Cluster {
    let cluster = Cluster::on(devices.split(','));
    let cluster = cluster.with_each("ANYCCL_WARN_AFTER", &["60", "61", "62", "63"]);
    cluster.with("ANYCCL_PLUGIN_PATH", plugins.path().to_str().unwrap())
}

#[test]
fn every_type_gets_the_reference_bits_over_tcp_while_cpu_ranks_keep_shared_memory() {
    let plugins = plugins();
    let cluster = cluster("limited,cpu,cpu", &plugins).with("ANYCCL_REPRODUCIBLE", "1");
    cluster.run(|comm| {
        let transport = |a, b| comm.topology().route(Rank(a), Rank(b)).transport;
        assert_eq!((transport(0, 1), transport(1, 2)), ("tcp", "shm"));
        every_type_and_operator(&comm, &[9, 1100, 20_011], true);
        Case::new(Collective::AllReduce(Op::Sum), DataType::F64, 400_003).check(&comm);
    });
}

#[test]
fn the_processor_reads_a_scalar_of_a_lacking_type_when_the_call_runs() {
    let plugins = plugins();
    cluster("limited,limited", &plugins).run(|comm| {
        let [mut scalar, mut data] = [(); 2].map(|()| comm.device().alloc::<f64>(1).unwrap());
        data.write(0, &[10.0]).unwrap();
        // SAFETY: `scalar` outlives the call.
        let op = Op::PreMulSum(unsafe { Scalar::on_device(scalar.address()) });
        let call = Call::in_place(Collective::AllReduce(op), &mut data);
        scalar.write(0, &[2.0 + f64::from(comm.rank().0)]).unwrap();
        comm.run(call).unwrap();
        let mut result = [0.0];
        data.read(0, &mut result).unwrap();
        assert_eq!(result, [50.0]);
    });
}

#[test]
fn an_all_to_all_keeps_within_two_streams() {
    let plugins = plugins();
    let cluster = cluster("limited,limited,limited,limited", &plugins);
    cluster.with("ANYCCL_CHUNK_BYTES", "16K").run(|comm| {
        for count in [1, 100_000] {
            Case::new(Collective::AllToAll, DataType::I32, count).check(&comm);
        }
    });
}

#[test]
fn a_group_of_more_messages_than_streams_meets_peers_that_make_them_one_by_one() {
    const COUNT: usize = 100_000;
    let plugins = plugins();
    let cluster = cluster("limited,cpu,cpu", &plugins).with("ANYCCL_CHUNK_BYTES", "16K");
    let first_is_done = Arc::new(Barrier::new(2));
    cluster.run(move |comm| {
        let (rank, device) = (comm.rank().0, comm.device());
        let peers = if rank == 0 { vec![1, 2] } else { vec![0] };
        let mut sent = device.alloc::<u32>(COUNT).unwrap();
        sent.write(0, &vec![7 + rank; COUNT]).unwrap();
        let mut received = Vec::from_iter(peers.iter().map(|_| device.alloc(COUNT).unwrap()));
        // The first round makes the links, for which all ranks must be there.
        for is_grouped in [true, rank == 0] {
            if !is_grouped && rank == 1 {
                first_is_done.wait();
            }
            let mut group = Group::new();
            for (&peer, received) in peers.iter().zip(&mut received) {
                received.write(0, &vec![0u32; COUNT]).unwrap();
                group.add(&comm, Call::send(&sent, Rank(peer))).unwrap();
                if !is_grouped {
                    std::mem::take(&mut group).run().unwrap();
                }
                (group.add(&comm, Call::receive(received, Rank(peer)))).unwrap();
            }
            group.run().unwrap();
            if !is_grouped && rank == 2 {
                first_is_done.wait();
            }
        }
        for (peer, received) in peers.iter().zip(&received) {
            let mut found = vec![0; COUNT];
            received.read(0, &mut found).unwrap();
            assert!(found.iter().all(|&each| each == 7 + peer));
        }
    });
}

#[test]
fn a_group_of_collectives_meets_peers_that_make_them_one_by_one() {
    let plugins = plugins();
    cluster("limited,cpu,cpu", &plugins).run(|comm| {
        let [mut sent, mut received, mut sum] = [(); 3].map(|()| comm.device().alloc(3).unwrap());
        // The first round makes the links.
        for (round, is_grouped) in [(1, true), (2, comm.rank() == Rank(0))] {
            sent.write(0, &[round * comm.rank().0; 3]).unwrap();
            sum.write(0, &[round; 3]).unwrap();
            let mut group = Group::new();
            let exchange = Call::new(Collective::AllToAll, &sent, &mut received);
            group.add(&comm, exchange).unwrap();
            if !is_grouped {
                std::mem::take(&mut group).run().unwrap();
            }
            let reduction = Call::in_place(Collective::AllReduce(Op::Sum), &mut sum);
            group.add(&comm, reduction).unwrap();
            group.run().unwrap();
        }
        let mut found = [[0u32; 3]; 2];
        received.read(0, &mut found[0]).unwrap();
        sum.read(0, &mut found[1]).unwrap();
        assert_eq!(found, [[0, 2, 4], [6; 3]]);
    });
}

#[test]
fn a_peer_that_aborts_fails_a_reduction_on_the_processor_and_a_paced_group() {
    let plugins = plugins();
    for is_paced in [false, true] {
        cluster("limited,cpu,cpu", &plugins).run(move |comm| {
            let [mut data, mut out] = [(); 2].map(|()| comm.device().alloc::<f64>(3).unwrap());
            comm.all_reduce(&mut data, Op::Sum).unwrap();
            (comm.run(Call::new(Collective::AllToAll, &data, &mut out))).unwrap();
            comm.barrier().unwrap();
            if comm.rank().0 > 0 {
                std::thread::sleep(std::time::Duration::from_millis(200));
                return comm.abort();
            }
            let [mut one, mut other] = [(); 2].map(|()| comm.device().alloc::<f64>(1).unwrap());
            let mut group = Group::new();
            let sum = Call::in_place(Collective::AllReduce(Op::Sum), &mut data);
            let mut outcome = group.add(&comm, sum);
            for (peer, buffer) in [(1, &mut one), (2, &mut other)]
                .into_iter()
                .filter(|_| is_paced)
            {
                outcome = outcome.and(group.add(&comm, Call::receive(buffer, Rank(peer))));
            }
            assert_error(&outcome.and(group.run()), ErrorKind::Remote, "abort");
        });
    }
}

#[test]
fn slow_operations_reach_the_cost_model() {
    let plugins = plugins();
    cluster("limited,limited", &plugins).run(|comm| {
        let mut data = comm.device().alloc::<f32>(2).unwrap();
        let mut group = Group::new();
        let call = Call::in_place(Collective::AllReduce(Op::Sum), &mut data);
        group.add(&comm, call).unwrap();
        // A send and a reduction, each with its two calls for flags.
        assert!(group.estimate().as_micros() >= 2 * (200 + 2 * 100));
    });
}

#[test]
fn a_device_opens_in_the_applications_context_if_its_plugin_takes_one() {
    let plugins = plugins();
    let runtime = runtime(&[("ANYCCL_PLUGIN_PATH", plugins.path().to_str().unwrap())]);
    // SAFETY: any address is a context for `limited`, and `cpu` refuses them all.
    let open = |plugin, address: usize| unsafe { runtime.device_in(plugin, 0, address as _) };
    let device = open("limited", 0x50).unwrap();
    assert_eq!(
        device.properties().name.to_string(),
        "limited in context 0x50"
    );
    assert_eq!(device, open("limited", 0x50).unwrap());
    assert_ne!(device, open("limited", 0x60).unwrap());
    assert_ne!(device, runtime.device("limited", 0).unwrap());
    assert_error(&open("limited", 0), ErrorKind::InvalidArgument, "null");
    assert_error(&open("cpu", 0x50), ErrorKind::Unsupported, "no context");
}

#[test]
fn the_setting_names_a_plugin_and_an_ordinal() {
    let plugins = plugins();
    let path = ("ANYCCL_PLUGIN_PATH", plugins.path().to_str().unwrap());
    let device = |name| runtime(&[path, ("ANYCCL_DEVICE", name)]).default_device();
    assert_eq!(device("limited").unwrap().to_string(), "limited:0");
    assert_eq!(device("Limited:1").unwrap().to_string(), "limited:1");
    let kind = ErrorKind::InvalidArgument;
    assert_error(&device("limited:2"), kind, "no device limited:2");
    for wrong in ["cpu:", ":0", "cpu:-1", "cpu:0:0"] {
        let settings = anyccl::Settings::load_with(&[("ANYCCL_DEVICE", wrong)]);
        assert_error(&settings, kind, "such as cpu or cuda:1");
    }
}
