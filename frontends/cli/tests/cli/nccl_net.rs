//! The `nccl-net` plugin's file, over the NCCL plugin of its own tests.

#[path = "../../../../plugins/nccl-net/tests/plugin/mod.rs"]
mod plugin;

use anyccl_conformance::program::plugin_file;
use tempfile::TempDir;

use crate::compression::saved;
use crate::examples::{all_reduce, assert_conforms};
use crate::info::named;
use crate::{anyccl, json};

const FILE: &str = "libanyccl_nccl-net.so";

#[test]
fn an_all_reduce_runs_over_a_plugin_that_is_found_as_nccl_finds_it() {
    for (version, file, name) in [(8, "libnccl-net.so", ""), (12, "libnccl-net-x.so", "x")] {
        let folder = folder(version, file);
        let variables = [
            ("ANYCCL_TRANSPORTS", "nccl-net"),
            ("NCCL_NET_PLUGIN", name),
            ("LD_LIBRARY_PATH", folder.path().to_str().unwrap()),
        ];
        let log = all_reduce(folder.path(), "cpu", &variables);
        assert!(log.contains("via nccl-net"), "{log}");
        let own_line = format!("nccl-net: test plugin of version {version}");
        assert!(log.contains(&own_line), "{log}");
    }
}

#[test]
fn its_chunks_are_compressed() {
    let folder = folder(12, "libnccl-net.so");
    let mut bench =
        anyccl("bench all-reduce -n 2 --sizes 2M -d bf16 --data weights --iters 2 --json");
    bench.envs([("ANYCCL_TRANSPORTS", "nccl-net"), ("ANYCCL_COMPRESS", "1")]);
    bench.envs(["ANYCCL_PLUGIN_PATH", "LD_LIBRARY_PATH"].map(|name| (name, folder.path())));
    assert!(saved(&json(&mut bench))[0] > 0.3);
}

#[test]
fn without_a_library_it_is_skipped_with_the_reason() {
    let folder = folder(8, "unused.so");
    let mut info = anyccl("info --json");
    info.env("ANYCCL_PLUGIN_PATH", folder.path());
    let info = json(info.env("NCCL_NET_PLUGIN", "absent"));
    let report = named(&info["plugins"], "nccl-net").to_string();
    assert!(report.contains("libnccl-net-absent.so"), "{report}");
}

#[test]
fn it_conforms() {
    let folder = folder(12, "libnccl-net.so");
    let library = format!("library={}/libnccl-net.so", folder.path().display());
    assert_conforms(&folder.path().join(FILE), &["-o", &library]);
}

/// Holds our plugin under its installed name, and an NCCL plugin.
fn folder(version: u32, file: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(plugin_file("nccl_net"), folder.path().join(FILE)).unwrap();
    plugin::build(&folder.path().join(file), &[version], &[]);
    folder
}
