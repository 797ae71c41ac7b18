//! Runs the `anyccl` program, on CPU ranks over loopback.

mod bench;
mod compression;
mod doctor;
mod examples;
mod failures;
mod hip;
mod info;
mod installed;
mod launchers;
mod log;
mod meetings;
mod nccl_net;
mod plan;
mod selftest;
mod status;

use std::path::Path;
use std::process::{Command, Output};

use serde_json::Value;

/// The program with these arguments, and with none of the caller's settings.
fn anyccl(arguments: &str) -> Command {
    program(Path::new(env!("CARGO_BIN_EXE_anyccl")), arguments)
}

fn program(path: &Path, arguments: &str) -> Command {
    let mut command = Command::new(path);
    command.args(arguments.split_whitespace()).env_clear();
    command.env("PATH", std::env::var_os("PATH").unwrap());
    command.env("NCCL_SOCKET_IFNAME", "lo");
    // For the key file.
    command.env("HOME", env!("CARGO_TARGET_TMPDIR"));
    // A hang becomes a failure.
    command.env("ANYCCL_TIMEOUT", "120");
    command
}

/// What a run that must succeed printed.
#[track_caller]
fn stdout(output: Output) -> String {
    let stdout = String::from_utf8(output.stdout).unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success(),
        "{}\n{stdout}{stderr}",
        output.status
    );
    stdout
}

#[track_caller]
fn text(command: &mut Command) -> String {
    stdout(command.output().unwrap())
}

#[track_caller]
fn json(command: &mut Command) -> Value {
    serde_json::from_str(&text(command)).unwrap()
}

/// Asserts that the run fails, without a panic, and says `phrase` exactly once.
#[track_caller]
fn assert_fails(command: &mut Command, phrase: &str) {
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(matches!(output.status.code(), Some(1 | 2)), "{output:?}");
    assert!(!stderr.contains("panicked"), "{stderr}");
    let lines = stderr.lines().filter(|line| line.contains(phrase));
    assert_eq!(lines.count(), 1, "`{phrase}` in: {stderr}");
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}
