//! A stand-in for the real NCCL, behind anyccl's preloaded library of the same name.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::tree::{loaded, prefix, program, ranks};

const USES_IT: &str = "uses NCCL 2.28.9";

#[test]
fn the_real_library_is_found_by_the_loaders_path_and_keeps_its_calls_to_itself() {
    let paths = format!("{}/lib:{}", prefix().display(), folder().display());
    let log = log_of(scenario("collectives", 3).env("LD_LIBRARY_PATH", paths));
    assert_eq!(log.matches(USES_IT).count(), 3, "{log}");
    assert!(!log.contains("vendor_calls=0"), "{log}");
}

#[test]
fn a_real_library_that_is_already_bound_to_anyccl_is_isolated_too() {
    let both = format!("{}:{}", anyccl().display(), stand_in().display());
    let log = log_of(scenario("operators", 2).env("LD_PRELOAD", both));
    assert_eq!(log.matches(USES_IT).count(), 2, "{log}");
}

#[test]
fn under_run_the_real_librarys_path_leads_a_plugin_to_it_and_the_program_to_anyccl() {
    let mut command = with_stand_in(&prefix().join("bin/anyccl"));
    command.arg("run").arg(loaded()).arg("late");
    command.arg(stand_in().canonicalize().unwrap());
    let log = log_of(command.env("ANYCCL_STANDIN_VENDOR_LIBRARY", stand_in()));
    assert_eq!(log.matches(USES_IT).count(), 2, "{log}");
}

#[test]
fn anyccls_own_library_is_not_taken_for_the_real_one() {
    let log = log_of(scenario("operators", 2).env("ANYCCL_STANDIN_VENDOR_LIBRARY", anyccl()));
    assert!(
        log.contains("is anyccl's own") && !log.contains(USES_IT),
        "{log}"
    );
}

#[test]
fn groups_splits_aborts_and_deaths_behave_as_without_it() {
    for (name, size) in [
        ("groups", 3),
        ("splits", 4),
        ("non-blocking", 2),
        ("abort-call", 2),
        ("peer-exit", 2),
    ] {
        let log = log_of(scenario(name, size).env("ANYCCL_STANDIN_VENDOR_LIBRARY", stand_in()));
        assert!(log.contains(USES_IT), "{name}: {log}");
    }
}

/// It holds the stand-in library, and the device plugin that drives it.
fn folder() -> &'static Path {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("preloaded-standin");
        anyccl_standin::build_library(&folder, &[]);
        let plugin = "libanyccl_standin.so";
        let built = std::env::current_exe().unwrap().with_file_name(plugin);
        std::fs::copy(built, folder.join(plugin)).unwrap();
        folder
    });
    &FOLDER
}

fn stand_in() -> PathBuf {
    folder().join("libnccl.so.2")
}

fn anyccl() -> PathBuf {
    prefix().join("lib/libnccl.so.2")
}

fn scenario(name: &str, size: u32) -> Command {
    let mut command = with_stand_in(ranks());
    command.args([name, "processes", &size.to_string()]);
    command.env("LD_PRELOAD", anyccl());
    command
}

fn with_stand_in(path: &Path) -> Command {
    let mut command = program(path);
    command.env("ANYCCL_DEVICE", "standin");
    command.env("ANYCCL_PLUGIN_PATH", folder());
    command.env("ANYCCL_DEBUG", "INFO");
    command
}

fn log_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(output.status.success(), "{command:?}: {log}");
    log
}
