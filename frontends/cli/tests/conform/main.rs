//! Runs `anyccl conform`, on the shipped plugins and on broken ones.

mod broken;
mod jobs;
mod mutation;
mod output;
mod recorder;
mod shipped;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyccl_conformance::program::plugin_file;
use serde_json::Value;
use tempfile::TempDir;

/// What a run printed as JSON, and its exit status.
struct Report {
    json: Value,
    status: Option<i32>,
}

/// The command with these arguments, with none of the caller's settings, and with small sizes.
fn conform(file: &Path, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_anyccl"));
    command.args(["conform", "--huge", "6M"]).arg(file);
    command.args(arguments.split_whitespace()).env_clear();
    command.env("PATH", std::env::var_os("PATH").unwrap());
    command
}

/// One of the plugins that `anyccl-faulty` exports, in a folder of its own.
fn faulty(name: &str) -> (PathBuf, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let link = folder.path().join(format!("libanyccl_{name}.so"));
    std::os::unix::fs::symlink(plugin_file("faulty"), &link).unwrap();
    (link, folder)
}

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../..")
        .join(path)
}

/// Builds a source of the repository as a shared library.
fn compile(command: &str, source: &str, library: &Path) {
    let (compiler, flags) = command.split_once(' ').unwrap();
    let mut compiler = Command::new(compiler);
    compiler.args(flags.split(' ')).arg(in_repository(source));
    compiler
        .args(["-shared", "-fPIC", "-pthread", "-o"])
        .arg(library);
    assert!(compiler.status().unwrap().success(), "{compiler:?}");
}

/// Asserts that a rule's failure makes sense to someone who has neither Rust nor our sources.
#[track_caller]
fn assert_readable(failure: &Value) {
    let reason = failure["reason"].as_str().unwrap();
    let rust = [
        ".rs:",
        "assertion",
        "left:",
        "unwrap",
        "Ok(",
        "Err(",
        "Some(",
        "None",
        "Status(",
        "::",
        " { ",
        "[",
        "\\\"",
    ];
    let found = rust.iter().find(|&text| reason.contains(text));
    assert!(found.is_none(), "{found:?} is in: {reason}");
}

impl Report {
    fn of(command: &mut Command) -> Self {
        let output = command.arg("--json").output().unwrap();
        let json = serde_json::from_slice(&output.stdout);
        Self {
            json: json.unwrap_or_else(|_| panic!("{output:?}")),
            status: output.status.code(),
        }
    }

    fn results(&self) -> &[Value] {
        self.json["results"].as_array().unwrap()
    }

    fn with(&self, outcome: &str) -> Vec<&Value> {
        Vec::from_iter(
            self.results()
                .iter()
                .filter(|result| result["outcome"] == outcome),
        )
    }

    fn rules_with(&self, outcome: &str) -> Vec<&str> {
        Vec::from_iter(
            self.with(outcome)
                .iter()
                .map(|result| result["rule"].as_str().unwrap()),
        )
    }

    /// Asserts a pass in which exactly these groups and rules were skipped, each with a reason.
    #[track_caller]
    fn assert_passes(&self, skipped: &str) {
        let failed = serde_json::to_string_pretty(&self.with("failed")).unwrap();
        assert_eq!(self.status, Some(0), "{}\n{failed}", self.json["summary"]);
        for result in self.results() {
            let rule = result["rule"].as_str().unwrap();
            let group = rule.split('.').next().unwrap();
            let is_skipped = skipped.split(' ').any(|name| name == rule || name == group);
            let has_reason = result["reason"].as_str().is_some_and(|why| !why.is_empty());
            let outcome = if is_skipped { "skipped" } else { "passed" };
            assert!(
                result["outcome"] == outcome && has_reason == is_skipped,
                "{result:#}"
            );
        }
    }
}
