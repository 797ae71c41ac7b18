//! The plugins in `examples/`, copied out of the workspace and built as their guide says.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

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
    assert_declares(folder.path(), "toy", "speed");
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
    let built = build_with_cargo(folder.path());
    assert_conforms(&built.join("libanyccl_unix.so"), &[]);
    assert_declares(&built, "unix", "speed");
    let log = all_reduce(&built, "cpu", &[("ANYCCL_TRANSPORTS", "unix")]);
    assert!(log.contains("via unix"), "{log}");
}

/// The archive holds the plugin API and both examples as version 0.1.0 released them.
#[test]
fn the_examples_built_against_the_first_release_join_an_all_reduce() {
    let folder = tempfile::tempdir().unwrap();
    let archive = root().join("plugin-api/tests/level-1/released.tar.gz");
    text(
        Command::new("tar")
            .current_dir(&folder)
            .arg("-xzf")
            .arg(archive),
    );
    let manifest = r#"package = { name = "anyccl-plugin-api", version = "1.0.0", edition = "2024" }
        [dependencies]
        abi_stable = { version = "0.11.3", default-features = false }
        inventory = "0.3""#;
    fs::write(folder.path().join("plugin-api/Cargo.toml"), manifest).unwrap();
    let device = folder.path().join("examples/device-plugin");
    text(Command::new("make").current_dir(&device));
    let built = build_with_cargo(&folder.path().join("examples/net-plugin"));
    fs::copy(
        built.join("libanyccl_unix.so"),
        device.join("libanyccl_unix.so"),
    )
    .unwrap();

    let variables = [("ANYCCL_TRANSPORTS", "unix"), ("ANYCCL_UNIX_ANYTHING", "1")];
    let log = all_reduce(&device, "toy,cpu,toy", &variables);
    assert!(
        log.contains("rank 0 (toy) <-> rank 1 (cpu) via unix"),
        "{log}"
    );
    assert!(!log.contains("has no option"), "it declares none: {log}");
}

/// Builds a package, and gives a folder that holds its library.
fn build_with_cargo(package: &Path) -> PathBuf {
    // The tests share a target folder for the dependencies, and build libraries of one name.
    static TARGET: Mutex<()> = Mutex::new(());
    let _alone = TARGET.lock();
    // It gets the releases of its dependencies that are already here.
    fs::copy(root().join("Cargo.lock"), package.join("Cargo.lock")).unwrap();
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).join("example");
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(package).args(["build", "--offline"]);
    cargo.env("CARGO_PROFILE_DEV_DEBUG", "false");
    text(cargo.env("CARGO_TARGET_DIR", &target));
    let library = "libanyccl_unix.so";
    fs::copy(target.join("debug").join(library), package.join(library)).unwrap();
    package.to_owned()
}

#[track_caller]
fn assert_declares(plugins: &Path, plugin: &str, option: &str) {
    let schema = crate::json(anyccl("info --schema").env("ANYCCL_PLUGIN_PATH", plugins));
    let options = &schema["properties"]["plugins"]["properties"][plugin]["properties"];
    assert!(options[option]["description"].is_string(), "{options}");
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
