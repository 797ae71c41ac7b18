//! The running test program: the plugin files that Cargo builds beside it, and running it again.

use std::path::PathBuf;
use std::process::Command;

/// The file of a plugin that the running test's package depends on.
pub fn plugin_file(name: &str) -> PathBuf {
    let test = std::env::current_exe().unwrap();
    test.with_file_name(format!("libanyccl_{name}.so"))
}

/// Makes a folder that holds only the [`plugin_file`]s of those names.
pub fn plugin_folder(names: &[&str]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for file in names.iter().map(|name| plugin_file(name)) {
        let link = folder.path().join(file.file_name().unwrap());
        std::os::unix::fs::symlink(&file, link).unwrap();
    }
    folder
}

/// The running test program, to be run again in another environment.
pub fn this_program() -> Command {
    Command::new(std::env::current_exe().unwrap())
}

/// The same, in a mount namespace in which `script` has run. Without one a test must skip.
pub fn with_mounts(script: &str) -> Option<Command> {
    let unshare = |script: &str| {
        let mut program = Command::new("unshare");
        program.args(["-rm", "sh", "-c", script]);
        program
    };
    if !unshare(script)
        .status()
        .is_ok_and(|status| status.success())
    {
        skip("this user cannot make a mount namespace");
        return None;
    }
    let mut program = unshare(&format!("{script} && exec \"$0\" \"$@\""));
    program.arg(std::env::current_exe().unwrap());
    Some(program)
}

/// Runs a test program, and panics unless at least that many tests ran, and all passed.
#[track_caller]
pub fn assert_tests_pass(program: &mut Command, at_least: usize) {
    let output = program.output().unwrap();
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    let summary = stdout.rsplit_once("test result: ok. ");
    let passed = summary.and_then(|(_, rest)| rest.split(' ').next()?.parse().ok());
    let enough = output.status.success() && passed >= Some(at_least);
    assert!(enough, "{program:?}: {}\n{stdout}{stderr}", output.status);
}

/// Says why the running test is skipped. It fails instead if `CI` is set.
#[track_caller]
pub fn skip(reason: &str) {
    assert!(
        std::env::var_os("CI").is_none(),
        "CI must not skip this test: {reason}"
    );
    eprintln!("skipped: {reason}");
}
