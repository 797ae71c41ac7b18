//! Plugin files are found and checked, and one that is wrong is skipped with its reason.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyccl::{Contents, Runtime, Settings};
use {anyccl_cpu as _, anyccl_tcp as _};

/// Builds a plugin in C whose entry point returns `result`. Its network never opens.
fn build(folder: &Path, name: &str, symbol: &str, level: u32, result: &str) {
    let source = format!(
        r#"#include "anyccl_plugin.h"
        static const char *why(void) {{ return "no cable"; }}
        static AnycclStatus fail(const AnycclHostTable *host, void **context) {{
            return ANYCCL_STATUS_UNAVAILABLE;
        }}
        static const AnycclNetTable net = {{.open = fail}};
        static const AnycclPlugin plugin = {{{level}, "7.7", why, NULL, &net}};
        const AnycclPlugin *{symbol}(uint32_t level) {{ return {result}; }}"#
    );
    compile(folder, name, &source);
}

fn compile(folder: &Path, name: &str, source: &str) {
    let path = folder.join(format!("{name}.c"));
    fs::write(&path, source).unwrap();
    let include = concat!("-I", env!("CARGO_MANIFEST_DIR"), "/../plugin-api/include");
    let mut compiler = Command::new("cc");
    compiler
        .args(["-shared", "-fPIC", include])
        .arg(path)
        .arg("-o");
    assert!(
        compiler
            .arg(folder.join(format!("libanyccl_{name}.so")))
            .status()
            .unwrap()
            .success()
    );
}

fn runtime(variables: &[(&str, &str)]) -> Runtime {
    let variables = [&[("NCCL_SOCKET_IFNAME", "lo")], variables].concat();
    Runtime::new(Settings::load_with(&variables).unwrap()).unwrap()
}

#[test]
fn each_wrong_file_is_skipped_with_its_reason() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    build(folder, "in-c", "anyccl_plugin_in_c", 1, "&plugin");
    build(folder, "future", "anyccl_plugin_future", 2, "&plugin");
    build(folder, "choosy", "anyccl_plugin_choosy", 2, "NULL");
    build(folder, "renamed", "anyccl_plugin_other", 1, "&plugin");
    build(folder, "tcp", "anyccl_plugin_tcp", 1, "&plugin");
    fs::write(folder.join("libanyccl_junk.so"), "junk").unwrap();

    let runtime = runtime(&[("ANYCCL_PLUGIN_PATH", folder.to_str().unwrap())]);
    let reports = runtime.plugins();
    let report = |name| reports.iter().find(|report| report.name == name).unwrap();
    let reasons = [
        ("in-c", "no cable"),
        ("future", "it has ABI level 2"),
        ("choosy", "it needs an ABI level above"),
        ("renamed", "does not export anyccl_plugin_renamed"),
        ("junk", "libanyccl_junk.so"),
        // A file beats the built-in plugin of its name.
        ("tcp", "no cable"),
    ];
    for (name, reason) in reasons {
        let error = report(name).contents.clone().unwrap_err().to_string();
        assert!(error.contains(reason), "{name}: {error}");
    }
    assert_eq!(report("in-c").version, "7.7");
    assert_eq!(report("cpu").origin, "built in");
    assert_eq!(runtime.default_device().unwrap().plugin(), "cpu");
}

#[test]
fn a_file_that_would_crash_or_hang_the_loader_is_skipped() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let file = |name: &str| folder.join(format!("libanyccl_{name}.so"));
    build(folder, "whole", "anyccl_plugin_whole", 1, "&plugin");
    let whole = fs::read(file("whole")).unwrap();
    let mut expected = Vec::new();
    let mut write = |name: &str, bytes: &[u8], reason| {
        fs::write(file(name), bytes).unwrap();
        expected.push((file(name), reason));
    };
    // The second copy says that it has no section headers, so only its segments tell.
    let mut stripped = whole.clone();
    stripped[0x28..0x30].fill(0);
    for length in [40, 700, 4096, 8192] {
        write(&format!("cut{length}"), &whole[..length], "cut short");
        write(&format!("bare{length}"), &stripped[..length], "cut short");
    }
    let mut unfinished = whole.clone();
    unfinished[4096..].fill(0);
    write("unfinished", &unfinished, "damaged");
    let mut foreign = whole.clone();
    foreign[18] = 8;
    write("foreign", &foreign, "not built for");
    write("empty", b"", "not a shared library");
    write("tcp", b"junk", "not a shared library");

    let bomb = "__attribute__((constructor)) static void run(void) { __builtin_trap(); }";
    compile(folder, "bomb", bomb);
    rustix::fs::mkfifoat(rustix::fs::CWD, file("pipe"), rustix::fs::Mode::RWXU).unwrap();
    std::os::unix::fs::symlink("nowhere", file("dangling")).unwrap();
    fs::write(folder.join("libother.so.1"), &whole).unwrap();
    expected.extend([
        (file("bomb"), "does not export anyccl_plugin_bomb"),
        (file("pipe"), "not a regular file"),
        (file("dangling"), "cannot read it"),
        (folder.join("libother.so.1"), "its name is not"),
    ]);

    let runtime = runtime(&[
        ("ANYCCL_PLUGIN_PATH", folder.to_str().unwrap()),
        ("ANYCCL_TRANSPORTS", "cut4096,tcp"),
    ]);
    let skipped = runtime.skipped_files();
    expected.sort();
    assert_eq!(skipped.len(), expected.len(), "{skipped:?}");
    for ((path, reason), (file, words)) in skipped.iter().zip(expected) {
        assert!(
            *path == file && reason.contains(words),
            "{path:?}: {reason}"
        );
    }
    // The built-in plugin stands in for the broken file of its name.
    assert_eq!(runtime.transport_names().unwrap(), ["tcp"]);
}

#[test]
fn a_misspelt_plugin_option_or_folder_is_noticed() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let folder = tempfile::tempdir().unwrap();
    build(folder.path(), "roce", "anyccl_plugin_roce", 1, "&plugin");
    let text = r#"{"plugins": {"tpc": {}, "tcp": {"straems": 2}, "roce": {"tc": 3}},
        "rules": "*<->*=rcoe,tcp", "plugin_path": ["/no/such/folder", "FOLDER"]}"#;
    fs::write(
        &file,
        text.replace("FOLDER", folder.path().to_str().unwrap()),
    )
    .unwrap();
    let slips = runtime(&[
        ("ANYCCL_CONFIG", file.path().to_str().unwrap()),
        ("ANYCCL_TIMOUT", "5"),
        ("ANYCCL_IB_DISABLE", "1"),
    ]);
    let slips = slips.slips();
    let expected = [
        "the nearest is ANYCCL_TIMEOUT",
        "line 1: there is no plugin \"tpc\" here; the nearest name is \"tcp\"",
        "line 2: there is no plugin \"rcoe\" here; the nearest name is \"roce\"",
        "tcp has no option \"straems\"; the nearest is \"streams\"",
        "cannot read the plugin folder /no/such/folder",
    ];
    for words in expected {
        assert!(slips.iter().any(|slip| slip.contains(words)), "{slips:#?}");
    }
    let rightly_set = |slip: &String| slip.contains("IB_DISABLE") || slip.contains("roce.tc");
    assert!(!slips.iter().any(rightly_set), "{slips:#?}");
}

/// A net in C that declares options, an alias and a role. It fails to open, and says with what.
const DECLARING: &str = r#"#include <stdio.h>
    #include <string.h>
    #include "anyccl_plugin.h"
    static char given[999];
    static const char *why(void) { return given; }
    static AnycclStatus echo(const AnycclHostTable *host, void **context) {
        for (size_t i = 0, at = 0; i < host->setting_count; i++)
            at += sprintf(given + at, "%s=%s;", host->settings[i].name, host->settings[i].value);
        return ANYCCL_STATUS_INVALID;
    }
    static const AnycclNetTable net = {.open = echo};
    static const AnycclPlugin plugin = {1, "1", why, NULL, &net};
    const AnycclPlugin *anyccl_plugin_fab(uint32_t level) { return &plugin; }
    static const AnycclOptionEntry entries[] = {
        {"queue_depth", ANYCCL_OPTION_INTEGER, "The depth", NULL, "NCCL_FAB_DEPTH"},
        {"class", ANYCCL_OPTION_INTEGER, "The class", NULL, "NCCL_IB_TC"},
        {"polling", ANYCCL_OPTION_CHOICE, "How to wait", "busy,sleep", NULL}};
    static const AnycclOptionTable table = {sizeof table, entries, 3, "Fabric", ANYCCL_ROLE_RDMA};
    const void *anyccl_extension_fab(const char *name, uint32_t version) {
        return strcmp(name, "options") || version != 1 ? NULL : &table;
    }"#;

#[test]
fn a_third_partys_declarations_count_like_those_of_the_shipped_plugins() {
    let folder = tempfile::tempdir().unwrap();
    compile(folder.path(), "fab", DECLARING);
    let path = ("ANYCCL_PLUGIN_PATH", folder.path().to_str().unwrap());
    let with = |variables: &[(&str, &str)]| runtime(&[&[path], variables].concat());
    let given = |variables: &[(&str, &str)]| with(variables).why_unused("fab").unwrap();

    let file = folder.path().join("settings.json");
    let text = r#"{"ib_tc": 5, "plugins": {"fab": {"queueDepth": 1e2, "Polling": "BUSY"}}}"#;
    fs::write(&file, text).unwrap();
    let config = ("ANYCCL_CONFIG", file.to_str().unwrap());
    let depth = ("NCCL_FAB_DEPTH", "0x10");
    let cases: [(&[_], _); 6] = [
        (&[depth], "queue_depth=16;"),
        (&[config, depth], "queue_depth=100;"),
        (&[config, ("ANYCCL_FAB_QUEUE_DEPTH", "7")], "queue_depth=7;"),
        (&[config], "class=5;"),
        (&[config], "polling=busy;"),
        (&[("NCCL_IB_DISABLE", "1")], "NCCL_IB_DISABLE rules it out"),
    ];
    for (variables, expected) in cases {
        assert!(given(variables).contains(expected), "{}", given(variables));
    }

    let by_alias = with(&[("NCCL_NET", "fabric")]);
    let error = by_alias.transport_names().unwrap_err().to_string();
    assert!(error.contains("plugin fab"), "{error}");
    assert!(by_alias.why_unused("tcp").unwrap().contains("NCCL_NET"));

    let mut warnings = with(&[config, ("ANYCCL_FAB_POLING", "busy")]).slips();
    warnings.retain(|warning| warning.contains("fab"));
    let typo = "ANYCCL_FAB_POLING: fab has no option \"poling\"; the nearest is \"polling\"";
    assert_eq!(warnings, [typo]);
    let schema: serde_json::Value = by_alias.schema().parse().unwrap();
    let polling = &schema["properties"]["plugins"]["properties"]["fab"]["properties"]["polling"];
    assert_eq!(polling["enum"], serde_json::json!(["busy", "sleep"]));
}

#[test]
fn a_runtime_says_why_a_transport_is_unused() {
    let usual = runtime(&[]);
    assert_eq!(usual.why_unused("tcp"), None);
    let settings = Settings::load_with(&[("ANYCCL_TRANSPORTS", "shm")]).unwrap();
    let why = usual.with_settings(settings).why_unused("tcp").unwrap();
    assert!(why.contains("ANYCCL_TRANSPORTS"), "{why}");
    assert!(usual.why_unused("efa").unwrap().contains("unknown plugin"));
}

#[test]
fn a_host_device_that_declares_nothing_is_still_the_default() {
    let folder = tempfile::tempdir().unwrap();
    // It hides the built-in plugin, and has that one's root table but no extensions.
    let source = format!(
        r#"#include <dlfcn.h>
        void *anyccl_plugin_cpu(unsigned level) {{
            void *(*entry)(unsigned) = dlsym(dlopen({:?}, RTLD_NOW), "anyccl_plugin_cpu");
            return entry(level);
        }}"#,
        anyccl_conformance::program::plugin_file("cpu")
    );
    compile(folder.path(), "cpu", &source);
    let runtime = runtime(&[("ANYCCL_PLUGIN_PATH", folder.path().to_str().unwrap())]);
    assert!(!runtime.schema().contains("instructions"));
    assert!(runtime.default_device().unwrap().is_host());
}

#[test]
fn a_device_that_does_not_exist_is_named() {
    let error = |result: anyccl::Result<anyccl::Device>| result.unwrap_err().to_string();
    let runtime = runtime(&[("ANYCCL_DEVICE", "abacus")]);
    assert!(error(runtime.default_device()).contains("unknown plugin \"abacus\""));
    assert!(error(runtime.device("cpu", 1)).contains("no device cpu:1"));
    assert!(error(runtime.device("tcp", 0)).contains("tcp is not a device"));
}

#[test]
fn a_plugin_gets_its_options_from_variables_before_the_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(
        &file,
        r#"{"plugins": {"tcp": {"streams": 5, "threads": 9}}}"#,
    )
    .unwrap();
    let config = ("ANYCCL_CONFIG", file.path().to_str().unwrap());
    let reports = runtime(&[config, ("ANYCCL_TCP_THREADS", "3")]).plugins();
    let tcp = reports
        .into_iter()
        .find(|report| report.name == "tcp")
        .unwrap();
    let Ok(Contents::Ports { ports, .. }) = tcp.contents else {
        panic!("{tcp:?}");
    };
    assert_eq!((ports[0].streams, ports[0].threads), (5, 3));
}
