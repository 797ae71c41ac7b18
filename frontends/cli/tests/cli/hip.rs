//! The `hip` plugin's file, on the real runtime without a GPU and on a stand-in with two.

use std::path::Path;

use anyccl_conformance::hip::{installed, stand_in};
use anyccl_conformance::program::plugin_folder;
use serde_json::Value;

use crate::bench::{COLLECTIVES, QUICK};
use crate::info::named;
use crate::{anyccl, json, list, stdout, text};

/// What `anyccl info` says, with that ROCm.
fn report(rocm: &Path) -> String {
    let plugins = plugin_folder(&["hip"]);
    let mut info = anyccl("info");
    // On a host with a GPU, the first hides it.
    info.env("ROCR_VISIBLE_DEVICES", "").env("ROCM_PATH", rocm);
    text(info.env("ANYCCL_PLUGIN_PATH", plugins.path()))
}

#[test]
fn info_names_a_missing_or_broken_rocm() {
    let rocm = tempfile::tempdir().unwrap();
    let missing = report(rocm.path());
    assert!(missing.contains("no ROCm: no libamdhip64"), "{missing}");
    std::fs::create_dir(rocm.path().join("lib")).unwrap();
    std::fs::write(rocm.path().join("lib/libamdhip64.so.6"), "torn").unwrap();
    let broken = report(rocm.path());
    assert!(broken.contains("libamdhip64 does not load"), "{broken}");
}

/// The plugin gets this far only once it has found every function.
#[test]
fn the_real_runtime_has_every_function_and_finds_no_device() {
    if let Some(report) = installed("rocm").as_deref().map(report) {
        assert!(report.contains("ROCm finds no AMD GPU"), "{report}");
    }
}

#[test]
fn every_collective_is_right_between_hip_and_cpu_processes() {
    let Some(environment) = stand_in() else {
        return;
    };
    let plugins = plugin_folder(&["hip"]);
    let program = |arguments: &str| {
        let mut program = anyccl(arguments);
        program
            .envs(environment.clone())
            .env("ANYCCL_PLUGIN_PATH", plugins.path());
        program
    };
    let info = json(&mut program("info --json"));
    let capabilities = &named(&info["plugins"], "hip")["capabilities"];
    assert_eq!(
        *capabilities,
        serde_json::json!(["vendor", "fused", "ipc", "dma-buf", "graphs"])
    );

    for (collective, executor) in COLLECTIVES
        .iter()
        .flat_map(|c| [(c, "fused"), (c, "basic")])
    {
        let how = "-n 3 --devices hip,cpu,hip -b 0 -e 1M -f 211 -r 1";
        let mut bench = program(&format!("bench {collective} {how} {QUICK}"));
        let output = bench
            .env("ANYCCL_EXECUTOR", executor)
            .env("NCCL_DEBUG", "INFO")
            .output()
            .unwrap();
        let log = String::from_utf8_lossy(&output.stderr).into_owned();
        let report: Value = serde_json::from_str(&stdout(output)).unwrap();
        assert!(log.contains("via shm and device memory"), "{log}");
        let results = list(&report["results"]);
        assert!(
            !results.is_empty() && results.iter().all(|row| row["wrong"] == 0),
            "{report:#}"
        );
    }
}
