//! What `anyccl conform` leaves out, on a real GPU: `cargo test -p anyccl-hip -- --ignored`. One
//! test that is not ignored runs them all on the stand-in.

#[path = "../../../gpu/tests/checks/mod.rs"]
mod checks;
mod runtime;

use anyccl_conformance::hip::stand_in;
use anyccl_conformance::program::{assert_tests_pass, plugin_file, this_program};
use anyccl_plugin_api::{Device, Host};
use anyccl_suite::device::PluginFile as Gpu;

const PLUGIN: &str = "hip";

#[test]
fn every_test_for_a_gpu_passes_on_the_stand_in() {
    if let Some(environment) = stand_in() {
        assert_tests_pass(this_program().arg("--ignored").envs(environment), 7);
    }
}

fn open() -> Gpu {
    open_number(0)
}

fn open_number(ordinal: u32) -> Gpu {
    Gpu::load(&plugin_file(PLUGIN));
    Gpu::open(&Host::default(), ordinal).unwrap()
}
