//! Which device a GPU program gets, and what its 8-bit floats mean, on the stand-in for ROCm.

use std::path::PathBuf;
use std::sync::LazyLock;

use anyccl_conformance::hip::{installed, stand_in};

use crate::tree::{compile, program, succeed};

#[test]
fn a_program_whose_first_call_is_nccls_gets_gpu_ranks() {
    for scenario in ["init-all", "init-rank", "mem-alloc"] {
        first_call(scenario, &[]);
    }
}

#[test]
fn a_cpu_rank_refuses_a_gpus_memory_and_streams() {
    first_call("cpu-rank", &[("ANYCCL_DEVICE", "cpu")]);
}

#[test]
fn eight_bit_floats_are_fnuz_on_gfx942_unless_the_user_says_otherwise() {
    first_call("fnuz", &[]);
    first_call("ocp", &[("ANYCCL_HIP_FP8", "ocp")]);
}

fn first_call(scenario: &str, variables: &[(&str, &str)]) {
    static BUILT: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
        let [(_, rocm), _] = stand_in()?;
        let headers = format!("-isystem{}", installed("include-7")?.display());
        let runtime = format!("{}/lib/libamdhip64.so.7", rocm.display());
        let path = format!("-Wl,-rpath,{}/lib", rocm.display());
        let source = ["tests/c/first_call.c", "-DROCM", "-D__HIP_PLATFORM_AMD__"];
        let links = [&headers, &runtime, &path, "-lrccl"];
        Some(compile("first-call", &[&source[..], &links].concat()))
    });
    let Some((built, environment)) = BUILT.as_ref().zip(stand_in()) else {
        return;
    };
    let mut command = program(built);
    command.env_remove("ANYCCL_DEVICE").envs(environment);
    succeed(command.arg(scenario).envs(variables.iter().copied()));
}
