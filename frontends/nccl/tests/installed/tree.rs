//! Installs the project once, and builds and runs C programs against it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

pub const LIBRARIES: [&str; 2] = ["libnccl.so.2", "librccl.so.1"];

pub fn prefix() -> &'static Path {
    static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| {
        let prefix = Path::new(env!("CARGO_TARGET_TMPDIR")).join("nccl");
        let mut make = Command::new("make");
        make.args(["-C", "../..", "install", "PROFILE=dev"]);
        // Build scripts watch the variables that cargo sets for a test, and would run again.
        let for_this_test = ["CARGO_PKG_", "CARGO_MANIFEST_", "OUT_DIR"];
        without_variables(&mut make, &for_this_test);
        // Another build in the test's own folder would replace libraries that later tests link.
        make.env(
            "CARGO_TARGET_DIR",
            concat!(env!("CARGO_TARGET_TMPDIR"), "/build"),
        );
        succeed(make.env("PREFIX", &prefix));
        prefix
    });
    &PREFIX
}

/// The program of `tests/c/harness.c`.
pub fn ranks() -> &'static Path {
    static RANKS: LazyLock<PathBuf> = LazyLock::new(|| {
        let arguments = [
            "tests/c/harness.c",
            "tests/c/arguments.c",
            "tests/c/collectives.c",
            "tests/c/failures.c",
            "tests/c/groups.c",
            "tests/c/pytorch.c",
            "tests/c/recovery.c",
            "tests/c/settings.c",
            "tests/c/one_sided.c",
            "tests/c/suspension.c",
            "-lnccl",
        ];
        compile("ranks", &arguments)
    });
    &RANKS
}

/// The program of `tests/c/loaded.c`.
pub fn loaded() -> &'static Path {
    static LOADED: LazyLock<PathBuf> =
        LazyLock::new(|| compile("loaded", &["tests/c/loaded.c", "-ldl"]));
    &LOADED
}

pub fn compile(name: &str, arguments: &[&str]) -> PathBuf {
    let (prefix, output) = (prefix().display(), prefix().join("bin").join(name));
    let mut cc = Command::new("cc");
    cc.args(["-Wall", "-Wextra", "-Werror", "-pthread"]);
    cc.arg(format!("-I{prefix}/include"));
    cc.arg(format!("-L{prefix}/lib"));
    cc.arg(format!("-Wl,-rpath,{prefix}/lib"));
    succeed(cc.args(arguments).arg("-o").arg(&output));
    output
}

/// A command whose ranks are CPU ranks on loopback, whatever the user's settings are.
pub fn program(path: &Path) -> Command {
    let mut command = Command::new(path);
    without_variables(&mut command, &["ANYCCL_", "NCCL_", "LD_"]);
    command.env("ANYCCL_DEVICE", "cpu");
    command.env("NCCL_SOCKET_IFNAME", "lo");
    command
}

/// Runs a command that must succeed, and gives its standard output.
pub fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|b| String::from_utf8_lossy(b));
    let status = output.status;
    assert!(status.success(), "{command:?}: {status}\n{stdout}{stderr}");
    stdout.into_owned()
}

fn without_variables(command: &mut Command, prefixes: &[&str]) {
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if prefixes.iter().any(|prefix| text.starts_with(prefix)) {
            command.env_remove(&name);
        }
    }
}
