//! Where a pumped link's ring lies, and that the right bytes cross it either way.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Barrier, LazyLock};
use std::time::Duration;

use anyccl::{Call, Collective, Communicator, Contents, DataType, Op, Rank};
use anyccl_conformance::hip::stand_in;
use anyccl_conformance::program::{assert_tests_pass, plugin_folder, this_program, with_mounts};

use crate::case::Case;
use crate::cluster::{Cluster, runtime};
use crate::fallback::in_child;
use crate::nic::{BUS, Ledger, ledger, restart};
use crate::walled::REGISTER;

/// Set when the device is `hip` on the stand-in for ROCm.
pub const ON_STAND_IN: &str = "TEST_ON_STAND_IN";

#[test]
fn a_ring_is_registered_by_dma_buf_first() {
    for port in run("first", &[("SYS", ""), ("SYS", "")], exercise) {
        assert!(port.by_dma_buf > 0 && port.by_address == 0, "{port:?}");
        assert!(port.sent_from_device > 0 && port.flushes > 0, "{port:?}");
    }
    assert_logged("first0 uses GPUDirect by dma-buf");
}

#[test]
fn without_dma_buf_it_is_registered_by_address() {
    for port in run("second", &[("SYS", "dma-buf"); 2], exercise) {
        assert!(port.by_dma_buf == 0 && port.by_address > 0, "{port:?}");
        assert!(port.sent_from_device > 0 && port.flushes > 0, "{port:?}");
    }
    assert_logged(
        "second0 uses GPUDirect by peer memory; no dma-buf: plugin nic: this NIC refuses",
    );
}

#[test]
fn an_end_that_is_refused_both_ways_stages_and_does_not_ask_again() {
    let ports = run("third", &[("SYS", "third"), ("SYS", "")], exercise);
    assert!(ports[0].refused == 2 && is_staged(&ports[0]), "{ports:?}");
    assert!(ports[1].sent_from_device > 0 && ports[1].flushes > 0);
    assert_logged("third0 stages through pinned host memory; no dma-buf: ");
}

#[test]
fn a_refusal_of_one_connection_leaves_the_others_direct() {
    let ports = run("once", &[("SYS", "once"), ("SYS", "")], exercise);
    assert!(ports[0].refused == 2 && !is_staged(&ports[0]), "{ports:?}");
}

#[test]
fn a_port_that_fails_its_test_stages_and_warns_once() {
    let ranks = [("SYS", "dma-buf,peer"), ("SYS", "writes"), ("SYS", "")];
    for _ in 0..2 {
        let ports = run("tried", &ranks, exercise);
        assert!(
            ports[0].refused == 2 && ports[..2].iter().all(is_staged),
            "{ports:?}"
        );
        assert!(ports[2].sent_from_device > 0 && ports[2].flushes > 0);
    }
    let failed = "stages through pinned host memory, since a test of GPUDirect has failed:";
    assert_logged(&format!("tried0 {failed} no dma-buf: "));
    assert_logged(&format!("tried1 {failed} the bytes came back changed"));
}

#[test]
fn a_nic_on_the_gpus_switch_is_direct_by_default_and_flushes_as_the_gpu_asks() {
    let switch = "/sys/bus/tree/pcifffe:00/fffe:00:01.0/fffe:01:00.0";
    let script = format!(
        "mount -t tmpfs none /sys/bus && mkdir -p /sys/bus/pci/devices && for n in 3 4; do \
         at={switch}/fffe:02:0$n.0/fffe:0$n:00.0; mkdir -p $at; ln -s $at /sys/bus/pci/devices/; done"
    );
    let Some(mut program) = with_mounts(&script) else {
        return;
    };
    program
        .env("ANYCCL_NIC_PCI", "fffe:04:00.0")
        .env_remove("TEST_DEVICES");
    in_child(program, || {
        let ports = run("near", &[("", ""), ("LOC", "")], exercise);
        assert!(ports[0].sent_from_device > 0 && ports[0].lent > 0 && is_staged(&ports[1]));
        run("near", &[("", ""), ("LOC", "")], |comm| {
            for root in [Rank(0), Rank(1)] {
                if comm.rank() == Rank(0) {
                    REGISTER.store(0, Relaxed);
                }
                Case::new(Collective::Broadcast(root), DataType::U8, 5000).check(comm);
                comm.barrier().unwrap();
                assert!(comm.rank() != Rank(0) || REGISTER.load(Relaxed) == 1);
            }
        });
    });
}

#[test]
fn it_takes_a_level_that_covers_the_distance_and_a_port_that_claims_it() {
    let ranks = [("", ""), ("PHB", ""), ("SYS", "direct"), ("SYS", "")];
    let ports = run("level", &ranks, exercise);
    assert!(ports[..3].iter().all(is_staged), "{ports:?}");
    assert!(ports[3].sent_from_device > 0 && ports[3].flushes > 0);
    assert_logged(
        "level0 stages through pinned host memory; GPUDirect needs NCCL_NET_GDR_LEVEL=SYS",
    );
}

#[test]
fn a_cpu_rank_keeps_host_memory_and_lends_its_buffers_to_a_direct_peer() {
    let ports = run_on("mixed", &["cpu", &gpu()], &[("SYS", ""); 2], exercise);
    assert!(is_staged(&ports[0]) && ports[1].flushes > 0, "{ports:?}");
}

#[test]
fn a_chunk_is_two_messages_only_towards_a_direct_end_and_a_tiny_one_needs_no_flush() {
    let ports = run("pairs", &[("SYS", ""), ("", "")], |comm| {
        Case::new(Collective::AllToAll, DataType::U8, 96).check(comm);
    });
    assert_eq!((ports[0].sent, ports[1].sent), (1, 2));
    assert_eq!((ports[0].sent_from_device, ports[0].flushes), (0, 0));
}

#[test]
fn a_nic_moves_registered_buffers_themselves() {
    // Under compute-sanitizer, a wait for a stream that has run a kernel waits for all of the GPU's
    // kernels. So no rank starts a call while another may still wait for a stream.
    static START: Barrier = Barrier::new(3);
    let devices = std::env::var("TEST_DEVICES").unwrap_or_default();
    let second = devices.split(',').nth(1).map_or_else(gpu, String::from);
    run_on(
        "own",
        &[&gpu(), &second, "cpu"],
        &[("SYS", ""); 3],
        |comm| {
            const BYTES: u64 = 300_001;
            let port = format!("own{}", comm.rank().0);
            let mut all = comm.device().alloc::<u8>(3 * BYTES as usize).unwrap();
            let range = all.address()..all.address() + 3 * BYTES;
            let is_within = |other: &&std::ops::Range<u64>| range.contains(&other.start);
            let registration = comm.register(&all).unwrap();
            START.wait();
            comm.run(Call::in_place(Collective::AllGather, &mut all))
                .unwrap();
            let moved = ledger(&port).buffers;
            let moved: u64 = (moved.iter().filter(is_within))
                .map(|each| each.end - each.start)
                .sum();
            let expected = u64::from(comm.device().plugin() != "walled") * 4 * BYTES;
            assert_eq!((moved, comm.zero_copy_bytes()), (expected, expected));
            drop(registration);
            assert_eq!(ledger(&port).regions.iter().find(is_within), None);

            for (index, collective) in Case::collectives(Op::Sum, Rank(1)).into_iter().enumerate() {
                let case = Case::new(collective, DataType::U64, BYTES as usize / 8);
                let is_registered = (comm.rank().index() + index) % 4 != 0;
                Case {
                    is_registered,
                    start: Some(&START),
                    ..case
                }
                .check(comm);
            }
        },
    );
}

#[test]
fn a_nic_writes_to_a_registered_buffer_only_after_the_streams_earlier_work() {
    run_on(
        "early",
        &[&gpu(), "cpu", "cpu"],
        &[("SYS", ""); 3],
        |comm| {
            const BYTES: usize = 256 << 10;
            let mut data = comm.device().alloc::<u8>(BYTES).unwrap();
            let _registration = comm.register(&data).unwrap();
            let (stream, at) = (comm.device().stream().unwrap(), data.address());
            // In the second round the links exist. Rank 1 is late, and its message is overwritten.
            for pause in [0, 200] {
                data.write(0, &[comm.rank().0 as u8; BYTES]).unwrap();
                comm.barrier().unwrap();
                if comm.rank() != Rank(0) {
                    std::thread::sleep(Duration::from_millis(pause * u64::from(comm.rank().0 % 2)));
                    comm.send(&data, Rank(0)).unwrap();
                    continue;
                }
                for peer in [Rank(1), Rank(2)] {
                    // SAFETY: the buffer and the stream outlive the wait below.
                    unsafe {
                        let call =
                            Call::raw(Collective::Receive(peer), 0, at, BYTES as u64, DataType::U8);
                        comm.enqueue(call, stream.raw()).unwrap();
                    }
                }
                comm.finalize().unwrap();
                let mut found = vec![0; BYTES];
                data.read(0, &mut found).unwrap();
                assert!(found == [2; BYTES]);
            }
        },
    );
}

#[test]
fn the_capability_is_reported() {
    LazyLock::force(&LOG);
    let mut reports = runtime(&[("ANYCCL_NIC_NAME", "shown")])
        .plugins()
        .into_iter();
    let report = reports.find(|report| report.name == "nic").unwrap();
    let Ok(Contents::Ports { capabilities, .. }) = report.contents else {
        panic!("{report:?}");
    };
    assert_eq!(capabilities, ["messages", "direct"]);
}

#[test]
fn the_fused_executor_of_hip_uses_such_rings() {
    let Some(environment) = stand_in() else {
        return;
    };
    let tests = [
        "rings::a_ring_is_registered_by_dma_buf_first",
        "rings::a_cpu_rank_keeps_host_memory_and_lends_its_buffers_to_a_direct_peer",
        "rings::a_nic_moves_registered_buffers_themselves",
        "rings::a_nic_writes_to_a_registered_buffer_only_after_the_streams_earlier_work",
    ];
    let plugins = plugin_folder(&["hip"]);
    let mut program = this_program();
    program.args(["--test-threads=1", "--exact"]).args(tests);
    program.envs(environment).env(ON_STAND_IN, "1");
    program.env("ANYCCL_PLUGIN_PATH", plugins.path());
    program.env("TEST_DEVICES", "hip");
    assert_tests_pass(&mut program, tests.len());
}

/// The device under test.
pub fn gpu() -> String {
    let devices = std::env::var("TEST_DEVICES").unwrap_or("walled".into());
    devices.split(',').next().unwrap().into()
}

/// Sizes on both sides of what fits a slot, and one that goes round the ring several times.
fn exercise(comm: &Communicator) {
    let collectives = [
        Collective::AllReduce(Op::Sum),
        Collective::AllToAll,
        Collective::Broadcast(Rank(1)),
    ];
    for count in [1, 97, 96, 700_001, 5, 4099] {
        for collective in collectives.clone() {
            Case::new(collective, DataType::U8, count).check(comm);
        }
    }
}

fn run(name: &'static str, ranks: &[(&str, &str)], body: fn(&Communicator)) -> Vec<Ledger> {
    run_on(name, &vec![&*gpu(); ranks.len()], ranks, body)
}

/// Runs ranks that each have a level and a NIC with refusals, and gives the NICs' ledgers.
fn run_on(
    name: &'static str,
    devices: &[&str],
    ranks: &[(&str, &str)],
    body: fn(&Communicator),
) -> Vec<Ledger> {
    LazyLock::force(&LOG);
    // Opening a GPU may wait for its kernels.
    LazyLock::force(&BUS);
    let names: Vec<_> = (0..ranks.len()).map(|r| format!("{name}{r}")).collect();
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    let (levels, refusals): (Vec<_>, Vec<_>) = ranks.iter().copied().unzip();
    Cluster::on(devices.iter().copied())
        .with("ANYCCL_TRANSPORTS", "nic")
        .with("ANYCCL_CHUNK_BYTES", "64K")
        .with("ANYCCL_VENDOR", "off")
        .with_each("ANYCCL_HOSTID", &names)
        .with_each("ANYCCL_NIC_NAME", &names)
        .with_each("ANYCCL_NIC_REFUSES", &refusals)
        .with_each("NCCL_NET_GDR_LEVEL", &levels)
        .run(move |comm| {
            restart(&format!("{name}{}", comm.rank().0));
            body(&comm);
        });
    let ports: Vec<_> = names.into_iter().map(ledger).collect();
    let is_clean = |port: &Ledger| port.regions.is_empty() && !port.freed_while_registered;
    assert!(ports.iter().all(is_clean), "{ports:?}");
    ports
}

fn is_staged(port: &Ledger) -> bool {
    port.sent > 0 && port.by_dma_buf + port.by_address + port.sent_from_device + port.flushes == 0
}

/// The first runtime of a process decides where all of them log.
pub static LOG: LazyLock<String> = LazyLock::new(|| {
    let file = Box::leak(Box::new(tempfile::tempfile().unwrap()));
    let path = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(file));
    runtime(&[("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_FILE", &path)]);
    path
});

#[track_caller]
fn assert_logged(words: &str) {
    let log = std::fs::read_to_string(&*LOG).unwrap();
    assert_eq!(log.matches(words).count(), 1, "{log}");
}
