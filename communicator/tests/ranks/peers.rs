//! Whose memory the GPUs of one host use, with two processes on the stand-in for ROCm.

use std::process::{Command, Stdio};
use std::time::Duration;

use anyccl::planner::RouteKind;
use anyccl::{Call, Collective, Communicator, DataType, Op, Rank, UniqueId};
use anyccl_conformance::hip::stand_in;
use anyccl_conformance::program::{assert_tests_pass, plugin_folder, this_program, with_mounts};

use crate::case::Case;
use crate::cluster::runtime;

/// In a child: its rank and its GPU, and the communicator's id, as JSON.
const PLACE: &str = "TEST_PLACE";
const HAS_OWN_SYSFS: &str = "TEST_HAS_OWN_SYSFS";
const QUIRKS: &str = "STAND_IN_QUIRKS";

#[test]
fn gpus_use_each_others_memory_only_where_it_is_near_and_can_be_attached() {
    if let Some(comm) = join_as_child() {
        return report_route(&comm);
    }
    let cases = [
        ("", "", true),
        ("", "NVL", true),
        ("", "LOC", false),
        ("pcie", "", false),
        ("pcie", "SYS", true),
        ("no-export", "", false),
        ("no-import", "", false),
    ];
    for (quirk, level, is_direct) in cases {
        let mut programs = [this_program(), this_program()];
        for program in &mut programs {
            program.env(QUIRKS, quirk).env("NCCL_P2P_LEVEL", level);
        }
        for log in run(programs, [0, 1]) {
            assert!(
                log.contains(&format!("direct: {is_direct}")),
                "{quirk} {level}: {log}"
            );
            let warnings = log.matches("through host memory").count();
            assert_eq!(warnings, usize::from(quirk.starts_with("no-")), "{log}");
        }
    }
}

#[test]
fn processes_that_each_see_one_gpu_keep_the_link_between_those() {
    if let Some(comm) = join_as_child() {
        return report_route(&comm);
    }
    if std::env::var_os(HAS_OWN_SYSFS).is_none() {
        if let Some(mut program) = with_mounts("mount -t tmpfs none /sys/bus") {
            program.args(["--exact", std::thread::current().name().unwrap()]);
            assert_tests_pass(program.env(HAS_OWN_SYSFS, "1"), 1);
        }
        return;
    }
    for (hives, is_direct) in [(["7", "7"], true), (["7", "8"], false)] {
        let programs = [0, 1].map(|gpu| {
            let folder = format!("/sys/bus/pci/devices/ffff:0{gpu}:00.0/xgmi_hive_info");
            std::fs::create_dir_all(&folder).unwrap();
            std::fs::write(format!("{folder}/xgmi_hive_id"), hives[gpu]).unwrap();
            let mut program = this_program();
            program.env(QUIRKS, format!("only-{gpu}"));
            program
        });
        for log in run(programs, [0, 0]) {
            assert!(log.contains(&format!("direct: {is_direct}")), "{log}");
        }
    }
}

#[test]
fn a_sender_keeps_its_memory_until_a_late_receiver_has_read_it() {
    let Some(comm) = join_as_child() else {
        return drop(run([this_program(), this_program()], [0, 1]));
    };
    let mut message = comm.device().alloc::<u32>(1000).unwrap();
    for round in 1..=2 {
        if comm.rank() == Rank(0) {
            message.write(0, &[round; 1000]).unwrap();
            comm.send(&message, Rank(1)).unwrap();
            continue;
        }
        comm.receive(&mut message, Rank(0)).unwrap();
        let mut found = [0; 1000];
        message.read(0, &mut found).unwrap();
        assert_eq!(found, [round; 1000]);
        std::thread::sleep(Duration::from_secs((2 - round).into()));
    }
}

#[test]
fn another_process_attaches_a_registered_buffer_until_it_is_deregistered() {
    let Some(comm) = join_as_child() else {
        return drop(run([this_program(), this_program()], [0, 1]));
    };
    let mapped = || {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        maps.matches("hip-stand-in").count()
    };
    let mut data = comm.device().alloc::<u8>(1 << 18).unwrap();
    let registration = comm.register(&data).unwrap();
    // Both ranks learn whether either has reached its goal.
    let until = |is_done: &dyn Fn() -> bool, data: &mut anyccl::Buffer<u8>| {
        let reached = (1..100).any(|round| {
            let value = if comm.rank() == Rank(0) { round } else { 0 };
            data.write(0, &[value; 1 << 18]).unwrap();
            comm.broadcast(data, Rank(0)).unwrap();
            crate::registration::assert_holds(data, round);
            data.write(0, &[is_done().into()]).unwrap();
            let at = data.address();
            // SAFETY: the buffer has a byte, and outlives the call.
            let any = unsafe { Call::raw(Collective::AllReduce(Op::Max), at, at, 1, DataType::U8) };
            comm.run(any).unwrap();
            let mut verdict = [0];
            data.read(0, &mut verdict).unwrap();
            verdict == [1]
        });
        assert!(reached);
    };
    until(&|| comm.zero_copy_bytes() > 0, &mut data);
    let attached = mapped();
    drop(registration);
    until(&|| comm.rank() == Rank(1) && mapped() < attached, &mut data);
}

fn report_route(comm: &Communicator) {
    Case::new(Collective::AllReduce(Op::Sum), DataType::U32, 5000).check(comm);
    let kind = comm.topology().route(Rank(0), Rank(1)).kind;
    println!("direct: {}", kind == RouteKind::Device);
}

fn join_as_child() -> Option<Communicator> {
    let place = std::env::var(PLACE).ok()?;
    let (rank, gpu, id): (u32, u32, Vec<u8>) = serde_json::from_str(&place).unwrap();
    let id = UniqueId::from_bytes(id[..].try_into().unwrap()).unwrap();
    let runtime = runtime(&[
        ("ANYCCL_VENDOR", "off"),
        ("NCCL_DEBUG", "WARN"),
        ("ANYCCL_CHUNK_BYTES", "4K"),
    ]);
    let device = runtime.device("hip", gpu).unwrap();
    Some(Communicator::join(&runtime, &device, &id, Rank(rank), 2).unwrap())
}

/// Has each program run this test as a rank on its GPU, and gives their logs.
fn run(programs: [Command; 2], gpus: [u32; 2]) -> Vec<String> {
    let Some(environment) = stand_in() else {
        return Vec::new();
    };
    let (plugins, runtime) = (plugin_folder(&["hip"]), runtime(&[]));
    let id = runtime.unique_id().unwrap().to_bytes().to_vec();
    let ranks = (0..)
        .zip(programs)
        .zip(gpus)
        .map(|((rank, mut program), gpu)| {
            program.args([
                "--exact",
                "--nocapture",
                std::thread::current().name().unwrap(),
            ]);
            program.env(PLACE, serde_json::to_string(&(rank, gpu, &id)).unwrap());
            program
                .envs(environment.clone())
                .env("ANYCCL_PLUGIN_PATH", plugins.path());
            program
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()
                .unwrap()
        });
    let logs = Vec::from_iter(ranks).into_iter().map(|rank| {
        let output = rank.wait_with_output().unwrap();
        let log = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(log.contains("test result: ok. 1 passed"), "{log}");
        log
    });
    logs.collect()
}
