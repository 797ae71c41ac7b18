//! Each broken plugin is caught by its own rule, and each sound base passes.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyccl_conformance::hip::stand_in;
use anyccl_conformance::program::plugin_file;
use anyccl_faulty::{BROKEN, Broken};

use crate::{Report, assert_readable, compile, conform, faulty};

/// The GPUs' kernel source, for the base `emulated`.
static KERNELS: LazyLock<PathBuf> = LazyLock::new(|| {
    let file = Path::new(env!("CARGO_TARGET_TMPDIR")).join("emulated-kernels.so");
    let command = "c++ -std=c++17 -O1 -ffp-contract=off -fno-strict-aliasing";
    compile(command, "plugins/kernel/tests/emulated/platform.cpp", &file);
    file
});

/// For the base `standin`.
static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| {
    anyccl_standin::build_library(&Path::new(env!("CARGO_TARGET_TMPDIR")).join("broken"), &[])
});

fn check(name: &str, base: &str, arguments: &str) -> Report {
    let (file, _folder) = faulty(name);
    let mut command = conform(&file, arguments);
    match base {
        "emulated" => command.args(["-o", &format!("kernels={}", KERNELS.display())]),
        "standin" => command.args(["-o", &format!("vendor_library={}", LIBRARY.display())]),
        "hip" => command.envs(stand_in().expect("its caller has checked")),
        _ => &mut command,
    };
    Report::of(&mut command)
}

fn catch(broken: &Broken) {
    let Broken {
        name,
        base,
        rule,
        symptom,
    } = broken;
    if *base == "hip" && stand_in().is_none() {
        return;
    }
    // These show only when a deadline has passed.
    let scale = match *symptom {
        // The stand-in may have kernels to compile first.
        "gave up" if *base == "hip" => 0.5,
        "it hung" | "gave up" => 0.1,
        "leaked" | "descriptors" | "threads" => 0.4,
        _ => 1.0,
    };
    let run = || check(name, base, &format!("--rules {rule} --time-scale {scale}"));
    // A stream that ignores a wait is seen only if a busy host lets it run while it is watched.
    let is_watched = rule.starts_with("streams") || *rule == "graphs.3";
    let retries = if is_watched { 10 } else { 0 };
    let report = (0..retries)
        .map(|_| run())
        .find(|report| report.status != Some(0));
    let report = report.unwrap_or_else(run);
    let verdict = (report.status, report.rules_with("failed"));
    assert_eq!(verdict, (Some(1), vec![*rule]), "{name}: {:#}", report.json);
    let failure = report.with("failed")[0];
    let said = format!("{} {}", failure["reason"], failure["output"]);
    assert!(said.contains(symptom), "{name}: {said}");
    assert_readable(failure);
}

#[test]
fn each_broken_plugin_is_caught_by_its_rule() {
    assert!(BROKEN.len() >= 20);
    // Most of the time goes into waiting for deadlines.
    std::thread::scope(|scope| {
        for some in BROKEN.chunks(4) {
            scope.spawn(|| some.iter().for_each(catch));
        }
    });
}

#[test]
fn the_bases_keep_the_rules_that_their_faults_break() {
    for base in ["plain", "shm"] {
        let rules = BROKEN.iter().filter(|broken| broken.base == base);
        let rules = Vec::from_iter(rules.map(|broken| broken.rule)).join(",");
        check(base, base, &format!("--rules {rules}")).assert_passes("");
    }
}

#[test]
fn a_device_that_states_what_it_lacks_conforms() {
    let rules = "--rules device,memory,reduce,streams,bounds,limits,collectives --skip reduce.13";
    check("limited", "limited", rules).assert_passes("device.6 memory.4 bounds.8");
}

#[test]
fn a_net_that_takes_every_liberty_of_the_abi_conforms() {
    check("awkward", "awkward", "").assert_passes("options mapping messages.12");
    let (file, _folder) = faulty("awkward");
    let mut command = conform(&file, "--rules direct --memory-of");
    Report::of(command.arg(plugin_file("cpu"))).assert_passes("");
}

/// The stand-in for HIP runs the same source with AMD's wavefronts, and on streams.
#[test]
fn the_kernel_source_conforms_with_narrow_warps() {
    let rules = "--rules reduce,fused --skip fused.16,fused.17 --time-scale 3";
    check("emulated", "emulated", rules).assert_passes("");
}

#[test]
fn an_executor_that_ignores_annexes_conforms() {
    let rules = "--rules fused.18,fused.19 -o annex=false --time-scale 3";
    check("emulated", "emulated", rules).assert_passes("");
}
