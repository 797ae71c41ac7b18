//! The plugins in `examples/`, copied out of the workspace and built as their guide says.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::{anyccl, list, stdout, text};

#[test]
fn the_device_in_c_builds_alone_conforms_and_joins_an_all_reduce() {
    let folder = copy_of(
        "device-plugin",
        &["Makefile", "device.c", "reduce.c", "reduce.h"],
    );
    let include = format!("INCLUDE={}", root().join("plugin-api/include").display());
    text(Command::new("make").current_dir(&folder).arg(include));

    assert_conforms(&folder.path().join("libanyccl_toy.so"), &[]);
    let log = all_reduce(folder.path(), "toy,cpu,toy", &[]);
    assert!(log.contains("rank 0 (toy) <-> rank 1 (cpu)"), "{log}");
}

#[test]
fn the_net_in_rust_builds_alone_conforms_and_joins_an_all_reduce() {
    let folder = copy_of(
        "net-plugin",
        &["Cargo.toml", "src/lib.rs", "src/connection.rs"],
    );
    let manifest = folder.path().join("Cargo.toml");
    let moved = fs::read_to_string(&manifest).unwrap();
    let moved = moved.replace("../..", root().to_str().unwrap());
    fs::write(&manifest, moved).unwrap();
    // It gets the releases of its dependencies that are already here.
    fs::copy(root().join("Cargo.lock"), folder.path().join("Cargo.lock")).unwrap();
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).join("example");
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(&folder).args(["build", "--offline"]);
    cargo.env("CARGO_PROFILE_DEV_DEBUG", "false");
    text(cargo.env("CARGO_TARGET_DIR", &target));

    let built = target.join("debug");
    assert_conforms(&built.join("libanyccl_unix.so"), &[]);
    let log = all_reduce(&built, "cpu", &[("ANYCCL_TRANSPORTS", "unix")]);
    assert!(log.contains("via unix"), "{log}");
}

#[track_caller]
pub fn assert_conforms(file: &Path, arguments: &[&str]) {
    text(anyccl("conform --huge 4M").args(arguments).arg(file));
}

/// Runs checked all-reduces on three processes, and gives their log.
#[track_caller]
pub fn all_reduce(plugins: &Path, devices: &str, variables: &[(&str, &str)]) -> String {
    let mut bench = anyccl("bench all_reduce -n 3 -b 8 -e 2M -f 64 --iters 2 --json --devices");
    bench.arg(devices).envs(variables.iter().copied());
    bench.env("ANYCCL_PLUGIN_PATH", plugins);
    let output = bench.env("NCCL_DEBUG", "INFO").output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr).into_owned();
    let report: serde_json::Value = serde_json::from_str(&stdout(output)).unwrap();
    let results = list(&report["results"]);
    assert!(
        results.len() >= 4 && results.iter().all(|row| row["wrong"] == 0),
        "{report}"
    );
    log
}

fn copy_of(example: &str, files: &[&str]) -> TempDir {
    let (from, to) = (
        root().join("examples").join(example),
        tempfile::tempdir().unwrap(),
    );
    for file in files {
        fs::create_dir_all(to.path().join(file).parent().unwrap()).unwrap();
        fs::copy(from.join(file), to.path().join(file)).unwrap();
    }
    to
}

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}
