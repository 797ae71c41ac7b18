//! `anyccl selftest`, on the stand-in for ROCm and with a broken plugin.

use std::path::Path;
use std::process::Command;

use anyccl_conformance::hip::stand_in;
use anyccl_conformance::program::{plugin_file, plugin_folder};

use crate::{anyccl, assert_fails, text};

fn selftest(arguments: &str, folder: &Path) -> Command {
    let mut command = anyccl(&format!("selftest --quick {arguments}"));
    command
        .current_dir(folder)
        .env("ANYCCL_PLUGIN_PATH", folder);
    command
}

fn report(folder: &Path) -> String {
    std::fs::read_to_string(folder.join("anyccl-report.txt")).unwrap()
}

#[test]
fn two_gpus_are_checked_in_graphs_and_with_registered_buffers() {
    let Some(environment) = stand_in() else {
        return;
    };
    let folder = plugin_folder(&["hip"]);
    let run = |arguments| text(selftest(arguments, folder.path()).envs(environment.clone()));
    let listed = run("--list");
    for words in [
        "conform --huge 1M /",
        "barrier -n 3 --devices 'hip:0,hip:1,cpu'",
        "=always",
    ] {
        assert_eq!(listed.matches(words).count(), 1, "{listed}");
    }
    let printed = run("--only --transports");
    assert!(printed.contains("No check of 17 failed"), "{printed}");
    let report = report(folder.path());
    for words in [
        "--graph --transports tcp --threads",
        "all-gather --register --transports shm -n",
    ] {
        assert_eq!(report.matches(words).count(), 2, "{report}");
    }
    assert_eq!(report.matches("#wrong").count(), 2 * 16, "{report}");
    assert_eq!(report.matches("zero-copy bytes").count(), 2 * 8, "{report}");
}

#[test]
fn a_broken_plugin_fails_with_its_output_in_a_report_that_is_kept() {
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join("it's here");
    std::fs::create_dir(&folder).unwrap();
    let file = folder.join("libanyccl_dirty_mapping.so");
    std::os::unix::fs::symlink(plugin_file("faulty"), file).unwrap();
    assert_fails(
        &mut selftest("--only conform", &folder),
        "1 of 2 checks failed",
    );
    let written = report(&folder);
    assert!(
        written.contains("is not zeroed")
            && written.contains("it's here/libanyccl_dirty_mapping.so\""),
        "{written}"
    );

    assert_fails(
        &mut selftest("--only conform", &folder),
        "--report names another",
    );
    assert_eq!(report(&folder), written);
    assert_fails(&mut selftest("--only nothing", &folder), "no check has");
}

#[test]
fn a_check_that_outlasts_its_time_is_ended() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = selftest("--only all-to-all-v --timeout 0", folder.path());
    assert_fails(&mut command, "of 2 checks failed");
    assert!(report(folder.path()).contains("it was ended after"));
}

#[test]
fn what_is_left_out_is_named_and_no_transport_at_all_is_a_failure() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = selftest("--only barrier", folder.path());
    let printed = text(command.env("NCCL_SHM_DISABLE", "1"));
    assert!(
        printed.contains("skip all checks of shm: SHM_DISABLE"),
        "{printed}"
    );
    assert!(report(folder.path()).contains("NCCL_SHM_DISABLE"));
    assert_fails(
        command.env("NCCL_SOCKET_IFNAME", "absent"),
        "no transport can be used",
    );
}
