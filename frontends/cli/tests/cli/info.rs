//! `anyccl info`.

use std::fs;

use serde_json::Value;

use crate::{anyccl, json, list, program, stdout, text};

pub fn named<'a>(entries: &'a Value, name: &str) -> &'a Value {
    let found = list(entries).iter().find(|entry| entry["name"] == name);
    found.unwrap_or_else(|| panic!("no {name} in {entries:#}"))
}

#[test]
fn the_program_works_alone() {
    let plugins = &json(&mut anyccl("info --json"))["plugins"];
    assert_eq!(named(plugins, "cpu")["origin"], "built in");
    assert_eq!(named(plugins, "cpu")["devices"][0]["is_host"], true);
    assert_eq!(named(plugins, "shm")["ports"][0]["local"], true);
    assert_eq!(named(plugins, "tcp")["ports"][0]["name"], "lo");
}

#[test]
fn a_plugin_that_cannot_load_is_shown_with_its_reason() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("libanyccl_torn.so"), "not a library").unwrap();
    let report = text(anyccl("info").env("ANYCCL_PLUGIN_PATH", folder.path()));
    let mut lines = report
        .lines()
        .skip_while(|line| !line.contains("libanyccl_torn.so"));
    assert!(lines.nth(1).unwrap().contains("skipped: "), "{report}");
}

#[test]
fn a_setting_is_shown_with_its_origin() {
    let report = json(anyccl("info --json").env("NCCL_ALGO", "ring"));
    let setting = named(&report["settings"], "ANYCCL_ALGO");
    assert_eq!(setting["value"], "ring");
    assert!(setting["origin"].as_str().unwrap().contains("NCCL_ALGO"));
}

#[test]
fn what_the_file_chose_is_shown_but_never_the_secret() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let config = r#"{"transports": ["tcp", "shm"], "secret": "hunter2",
        "rules": [{"between": ["a*", "b*"], "transports": ["tcp"]}],
        "plugins": {"tcp": {"streams": 3}, "smh": {}}}"#;
    fs::write(&file, config).unwrap();
    let run = |arguments| {
        let mut command = anyccl(arguments);
        command.env("ANYCCL_CONFIG", file.path());
        command.envs([("NCCL_DEBUG", "TRACE"), ("NCCL_DEBUG_SUBSYS", "ALL")]);
        let output = command.output().unwrap();
        assert!(!format!("{output:?}").contains("hunter2"), "{output:?}");
        assert!(format!("{output:?}").contains("WARN"), "{output:?}");
        stdout(output)
    };
    let report = run("info");
    for words in [
        "option streams=3 (",
        "  a*<->b*=tcp\n",
        "no plugin \"smh\"",
        "SECRET=(hidden)",
    ] {
        assert!(report.contains(words), "{words} in {report}");
    }
    let report: Value = run("info --json").parse().unwrap();
    assert_eq!(report["transports"], serde_json::json!(["tcp", "shm"]));
    assert_eq!(report["rules"][0], "a*<->b*=tcp");
    let streams = named(&named(&report["plugins"], "tcp")["options"], "streams");
    assert!(streams["origin"].as_str().unwrap().ends_with("line 3"));
}

#[test]
fn no_plugin_comes_from_the_working_directory_or_from_around_a_loose_program() {
    let top = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let work = top.path().join("work");
    for folder in ["work", "work/anyccl", "work/lib/anyccl", "lib/anyccl"] {
        let folder = top.path().join(folder);
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("libanyccl_planted.so"), "").unwrap();
    }
    let loose = work.join("program");
    fs::hard_link(env!("CARGO_BIN_EXE_anyccl"), &loose).unwrap();
    for (path, found) in [("", false), (":", false), (":/usr: :", false), (".", true)] {
        let mut command = program(&loose, "info");
        command.current_dir(&work).env("ANYCCL_PLUGIN_PATH", path);
        assert_eq!(text(&mut command).contains("planted"), found, "{path:?}");
    }
}

#[test]
fn no_subcommand_minds_a_reader_that_has_left() {
    let topology = "../../examples/topologies/two-vendors.json";
    for arguments in [
        "--help",
        "info",
        "info --json",
        "info --schema",
        &format!("plan {topology}"),
        "conform --list",
        "bench all-reduce -n 2 -b 4 -e 8 --iters 1",
        "doctor --rounds 0 --timeout 240",
    ] {
        let (_, unread) = std::io::pipe().unwrap();
        let output = anyccl(arguments).stdout(unread).output().unwrap();
        let is_clean = output.status.success() && output.stderr.is_empty();
        assert!(is_clean, "{arguments}: {output:?}");
    }
}
