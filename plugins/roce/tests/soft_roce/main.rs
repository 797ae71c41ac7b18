//! The plugin against real libibverbs and the kernel's Soft-RoCE driver.
//!
//! One test boots a guest, and in it runs this program's ignored tests, one at a time. They use a
//! fresh `make install`, or the tree in `SOFT_ROCE_TREE`. `SOFT_ROCE_FILTER` picks among them.

mod build;
mod cables;
mod collectives;
mod jobs;
mod ranks;
mod ring;
mod verbs;

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Set only in the guest, to the installed tree.
const GUEST_TREE: &str = "SOFT_ROCE_GUEST_TREE";

#[test]
fn the_ignored_tests_pass_in_a_guest() {
    let kernel = Command::new("apt-cache")
        .args(["show", "linux-image-amd64"])
        .output();
    if !kernel.is_ok_and(|output| output.status.success()) {
        let reason = "the guest takes x86-64 Debian with package lists: run .ci/install-rdma";
        assert!(env::var_os("CI").is_none(), "{reason}");
        return eprintln!("skipped: {reason}");
    }
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let tree = env::var_os("SOFT_ROCE_TREE").unwrap_or_else(|| {
        // Another build in the test's own folder would replace libraries that later tests link.
        let build = concat!(env!("CARGO_TARGET_TMPDIR"), "/build");
        let mut make = make("install PROFILE=debug PREFIX=/");
        output(
            make.env("CARGO_TARGET_DIR", build)
                .env("DESTDIR", folder.path()),
        );
        folder.path().into()
    });
    let mut guest = Command::new(repository().join(".ci/with-soft-roce"));
    guest.arg(env::current_exe().unwrap()).current_dir(&folder);
    guest.args(["--ignored", "--test-threads=1"]);
    guest.args(env::var_os("SOFT_ROCE_FILTER"));
    // Traffic within one device skips the cable, so two hosts with two rails take four.
    guest.envs([("SOFT_ROCE_DEVICES", "4"), ("SOFT_ROCE_TIMEOUT", "1200")]);
    let report = output(guest.env(GUEST_TREE, tree));
    println!("{report}");
    assert!(report.contains("test result: ok") && !report.contains("ok. 0 passed"));
}

/// The installed tree. Outside the guest a test must not go on, since it changes interfaces.
fn tree() -> PathBuf {
    let tree = env::var_os(GUEST_TREE);
    tree.expect("this test runs only in the guest").into()
}

/// The variables of a rank on a host that has these devices.
fn host<'a>(name: &'a str, devices: &'a str) -> Vec<(&'a str, &'a str)> {
    vec![
        ("ANYCCL_HOSTID", name),
        ("NCCL_IB_HCA", devices),
        ("NCCL_SOCKET_IFNAME", "lo"),
        // A hang becomes a failure, but a slow guest does not.
        ("ANYCCL_TIMEOUT", "300"),
        ("ANYCCL_SILENCE_TIMEOUT", "300"),
    ]
}

fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

fn make(arguments: &str) -> Command {
    let mut make = Command::new("make");
    make.current_dir(repository()).args(arguments.split(' '));
    make
}

/// What a command that must succeed printed.
#[track_caller]
fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|t| String::from_utf8_lossy(t));
    assert!(
        output.status.success(),
        "{}\n{stdout}{stderr}",
        output.status
    );
    stdout.into_owned()
}
