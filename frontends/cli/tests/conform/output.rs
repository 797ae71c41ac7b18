//! What the command prints, its exit status, and its page in the manual.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyccl_conformance::program::plugin_file;

use crate::{Report, conform, faulty, in_repository};

/// The exit status, and all that it printed.
fn run(command: &mut Command) -> (i32, String) {
    let output = command.output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat());
    (output.status.code().unwrap(), text.unwrap())
}

/// What a real XML parser finds in a JUnit report: its counts, and each case that did not pass.
fn junit(file: &Path) -> String {
    const READ: &str = "import sys, xml.etree.ElementTree as xml
suite = xml.parse(sys.argv[1]).getroot()
print(*(suite.get(count) for count in ('tests', 'failures', 'errors', 'skipped')), len(suite))
for case in suite:
    for part in case:
        print(case.get('name').split()[0], part.tag, part.get('message'))";
    let (status, text) = run(Command::new("python3").args(["-c", READ]).arg(file));
    assert_eq!(status, 0, "{text}");
    text
}

#[test]
fn the_manual_lists_exactly_the_registered_rules() {
    let listed = Report::of(&mut conform("unused".as_ref(), "--list")).json;
    let rows = listed["rules"].as_array().unwrap().iter().map(|rule| {
        let [id, text] = ["rule", "text"].map(|key| rule[key].as_str().unwrap());
        (id, format!("| `{id}` | {text} |\n"))
    });
    let (ids, table): (Vec<_>, String) = rows.unzip();
    for (index, id) in ids.iter().enumerate() {
        let group = &id[..=id.find('.').unwrap()];
        let number = ids[..=index]
            .iter()
            .filter(|id| id.starts_with(group))
            .count();
        assert_eq!(*id, format!("{group}{number}"), "a gap or a double");
    }

    const HEADING: &str = "| Rule | Text |\n|---|---|\n";
    let path = in_repository("docs/plugins/conformance.md");
    let page = fs::read_to_string(&path).unwrap();
    let expected = [page.split(HEADING).next().unwrap(), HEADING, &table].concat();
    if std::env::var_os("ANYCCL_REGENERATE").is_some() {
        return fs::write(path, expected).unwrap();
    }
    assert!(
        page == expected,
        "stale: rerun this test with ANYCCL_REGENERATE=1"
    );
}

#[test]
fn a_crash_is_one_named_failure_and_the_run_goes_on() {
    let (file, folder) = faulty("crashes_when_empty");
    let xml = folder.path().join("report.xml");
    let mut command = conform(&file, "--rules memory.5,streams.3,ipc.1,net --junit");
    let (status, text) = run(command.arg(&xml));
    assert_eq!(status, 1, "{text}");
    for words in [
        "FAIL memory.5 ",
        "it crashed: signal: 11 (SIGSEGV)",
        "| it was in the plugin's `copy`",
        "ok   streams.3 ",
        "skip ipc.1 ",
        "it has no `ipc` table",
        "breaks memory.5 (6 passed, 1 skipped)",
    ] {
        assert!(text.contains(words), "`{words}` in: {text}");
    }
    let report = junit(&xml);
    assert!(
        report.starts_with("8 1 0 1 8\nmemory.5 failure it crashed"),
        "{report}"
    );
    assert!(
        report.ends_with("ipc.1 skipped it has no `ipc` table\n"),
        "{report}"
    );
}

#[test]
fn a_plugin_that_cannot_run_here_is_no_pass() {
    let folder = tempfile::tempdir().unwrap();
    let xml = folder.path().join("report.xml");
    let mut command = conform(&plugin_file("hip"), "--junit");
    // The path has what XML must escape.
    let report = Report::of(
        command
            .arg(&xml)
            .env("ROCM_PATH", folder.path().join("<&\"\u{1b}")),
    );
    assert_eq!(
        (report.status, &report.json["verdict"]),
        (Some(3), &"unchecked".into())
    );
    assert_eq!(report.rules_with("unavailable"), ["file.4"]);
    let text = junit(&xml);
    assert!(
        text.starts_with("5 0 1 1 5\n") && text.contains("error cannot run here"),
        "{text}"
    );
    assert!(text.contains("<&\""), "{text}");
}

#[test]
fn a_run_with_reduced_sizes_says_so() {
    for (plugin, huge, is_reduced) in [
        ("cpu", "", false),
        ("cpu", "--huge=4097M", false),
        ("cpu", "--huge=1G", true),
        ("tcp", "--huge=1G", false),
        ("tcp", "--huge=1023M", true),
    ] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_anyccl"));
        command.args(["conform", "--rules", "file"]);
        command
            .args(huge.split_whitespace())
            .arg(plugin_file(plugin));
        let (status, text) = run(&mut command);
        let says_so = text.contains("at reduced sizes, since --huge is 10");
        assert_eq!((status, says_so), (0, is_reduced), "{text}");
        let report = Report::of(&mut command).json;
        assert_eq!(report["reduced_sizes"], is_reduced, "{report:#}");
    }

    let mut command = Command::new(env!("CARGO_BIN_EXE_anyccl"));
    command.args(["conform", "--rules", "memory.5,memory.6", "--huge", "1024G"]);
    let report = Report::of(command.arg(plugin_file("cpu"))).json;
    let summary = report["summary"].as_str().unwrap();
    assert!(summary.contains("since memory.6 did not fit"), "{summary}");
    assert_eq!(report["reduced_sizes"], true);
}

#[test]
fn a_run_can_stop_at_its_first_failure() {
    let (file, _folder) = faulty("crashes_when_empty");
    let (status, text) = run(&mut conform(&file, "--rules memory.5,streams --fail-fast"));
    let has_stopped = text.contains("so no later rule") && !text.contains("streams.1");
    assert!(status == 1 && has_stopped, "{text}");
}

#[test]
fn a_run_that_checks_nothing_is_no_pass() {
    for (plugin, arguments, words) in [
        ("cpu", "--rules fused,net", "none of the chosen rules"),
        ("cpu", "--device 1", "there is no device 1"),
        ("tcp", "--port 7", "there is no port 7"),
    ] {
        let (status, text) = run(&mut conform(&plugin_file(plugin), arguments));
        assert!(status == 3 && text.contains(words), "{text}");
    }
}

#[test]
fn rules_options_and_the_interface_can_be_chosen() {
    let chosen = "--rules MAPPING,net.1 --skip mapping.2,mapping.5 --isolate";
    let report = Report::of(&mut conform(&plugin_file("shm"), chosen));
    let passed = &report.rules_with("passed")[5..];
    assert_eq!(passed, ["net.1", "mapping.1", "mapping.3", "mapping.4"]);
    for (plugin, arguments, words) in [
        (
            "cpu",
            "-o INSTRUCTIONS=mmx",
            "portable, avx2, avx512 or neon",
        ),
        ("tcp", "--interface lo=nonsense", "nonsense"),
    ] {
        let (status, text) = run(&mut conform(&plugin_file(plugin), arguments));
        assert!(
            status == 1 && text.contains("FAIL file.4") && text.contains(words),
            "{text}"
        );
    }
}

#[test]
fn a_file_that_is_no_plugin_breaks_the_first_rule() {
    let (unexported, folder) = faulty("absent");
    let torn = folder.path().join("libanyccl_torn.so");
    fs::write(&torn, "torn").unwrap();
    for (file, words) in [
        (unexported, "not export anyccl_plugin_absent"),
        (torn, "does not load"),
    ] {
        let (status, text) = run(&mut conform(&file, ""));
        assert!(
            status == 1 && text.contains("breaks file.1, so no later") && text.contains(words),
            "{text}"
        );
    }
}

#[test]
fn wrong_arguments_do_not_blame_the_plugin() {
    let cpu = plugin_file("cpu");
    let (capitals, _folder) = faulty("Mine");
    for (file, arguments, words) in [
        (Path::new("libanyccl_none.so"), "", "is not a file"),
        (
            Path::new("Cargo.toml"),
            "",
            "is not named libanyccl_NAME.so",
        ),
        (&capitals, "", "ANYCCL_TRANSPORTS is read in lower case"),
        (&cpu, "--rules memory.99", "no rule or group \"memory.99\""),
        (&cpu, "--time-scale nan", "a number from"),
        (&cpu, "-o blocks", "a name, `=` and a value"),
        (&cpu, "--junit /nowhere/report.xml", "cannot write /nowhere"),
    ] {
        let (status, text) = run(&mut conform(file, arguments));
        assert!(status == 2 && text.contains(words), "{text}");
    }
}
