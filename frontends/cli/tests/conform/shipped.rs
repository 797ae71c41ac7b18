//! Every shipped plugin that runs without special hardware conforms, and skips only what it lacks.

use anyccl_conformance::hip::stand_in;
use anyccl_conformance::program::plugin_file;

use crate::{Report, compile, conform};

fn check(name: &str, arguments: &str) -> Report {
    Report::of(&mut conform(&plugin_file(name), arguments))
}

#[test]
fn cpu_conforms() {
    check("cpu", "-o instructions=portable")
        .assert_passes("fused ipc dma-buf graphs vendor extensions limits");
}

#[test]
fn the_vector_kernels_of_cpu_conform() {
    for instructions in ["avx2", "avx512", "neon"] {
        let report = check(
            "cpu",
            &format!("--rules reduce -o instructions={instructions}"),
        );
        let summary = report.json["summary"].as_str().unwrap();
        match summary.contains("this processor lacks") {
            true => eprintln!("skipped: {summary}"),
            false => report.assert_passes(""),
        }
    }
}

#[test]
fn shm_conforms() {
    check("shm", "").assert_passes("messages direct encrypts paths");
}

#[test]
fn tcp_conforms() {
    check("tcp", "").assert_passes("mapping direct");
}

#[test]
fn hip_conforms_on_its_stand_in() {
    if let Some(environment) = stand_in() {
        // The first `open` compiles the kernels.
        let mut command = conform(&plugin_file("hip"), "--time-scale 3");
        Report::of(command.envs(environment)).assert_passes("device.6 vendor limits");
    }
}

#[test]
fn the_vendor_table_conforms_on_a_stand_in_library() {
    let folder = tempfile::tempdir().unwrap();
    let library = anyccl_standin::build_library(folder.path(), &[]);
    let mut command = conform(&plugin_file("standin"), "--rules vendor");
    Report::of(command.env("ANYCCL_STANDIN_VENDOR_LIBRARY", library)).assert_passes("");
}

#[test]
fn a_plugin_built_against_the_frozen_header_loads_and_conforms() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("libanyccl_old.so");
    compile(
        "cc -std=c11 -Wall -Werror",
        "plugin-api/tests/level-1/plugin.c",
        &file,
    );
    Report::of(&mut conform(&file, "")).assert_passes("options messages direct encrypts paths");
}
