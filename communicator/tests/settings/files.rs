//! Settings files as people save them, and wrong ones.

use std::fs;

use anyccl::planner::Policy;
use anyccl::{Runtime, Settings};
use anyccl_conformance::program::plugin_file;

use crate::{load, origin_and_value};

#[test]
fn a_wrong_file_is_named_with_the_line_and_cause() {
    let cases = [
        ("{\n\"transports\": [", "line 2: unterminated"),
        (
            "{\n\n\"transprots\": []}",
            "line 3: unknown key \"transprots\"; the nearest known one is \"transports\"",
        ),
        (r#"{"ANYCCL_LANES": 2}"#, "nearest known one is \"lanes\""),
        (r#"{"plugins": {"tcp": 4}}"#, "\"tcp\": expected an object"),
        ("{\n\"timeout\": \"never\"}", "line 2 is \"never\""),
        (
            "{\"lanes\": 2,\n\"Lanes\": 3}",
            "line 2: the key \"Lanes\" is given twice",
        ),
        (
            r#"{"lanes": 999}"#,
            "line 1 is \"999\": the number of lanes",
        ),
        (r#"{"algo": "spiral"}"#, "line 1 is \"spiral\""),
        (r#"{"hostid": {"a": 1}}"#, "expected one text or number"),
        (r#"{"chunk_bytes": 4M}"#, "need quotes"),
        (r#"{"link_speeds": {"tcp": "10Gb"}}"#, "not bits"),
        (
            r#"{"rules": [{"betwen": []}]}"#,
            "nearest known one is \"between\"",
        ),
        (
            r#"{"rules": [{"between": ["a"], "transports": "tcp"}]}"#,
            "two host patterns",
        ),
        (
            r#"{"rules": [{"within": "n[1-4]", "transports": "tcp"}]}"#,
            "not a host pattern",
        ),
        (
            r#"{"rules": [{"within": "*", "transports": []}]}"#,
            "at least one transport",
        ),
        (r#"{"rules": "*=tcp."}"#, "not a transport's name"),
        ("// nothing", "it is empty"),
    ];
    for (text, words) in cases {
        let error = load("ANYCCL_CONFIG", text.as_bytes())
            .unwrap_err()
            .to_string();
        assert!(error.contains("/file") && error.contains(words), "{error}");
    }
}

#[test]
fn a_file_gives_the_same_settings_however_it_is_written() {
    let plain = r#"{"transports": ["shm", "tcp"], "chunk_bytes": 4194304, "reproducible": true,
        "lanes": 2, "plugins": {"cpu": {"instructions": "portable"}},
        "rules": [{"between": ["a*", "b*"], "transports": ["tcp"]}]}"#;
    let loose = r#"// For the whole cluster.
        {"$schema": "settings.schema.json", "Transports": "shm,tcp", "chunkBytes": "4M",
        # Old runs must match.
        "REPRODUCIBLE": "Yes", lanes: 2.0, "timeout": null, /* none */
        "Plugins": {"CPU": {"Instructions": "Portable",},},
        "Rules": [{"Between": ["B*", "A*"], "transports": "TCP"},],}"#;
    let utf16 = format!("\u{feff}{}", loose.replace('\n', "\r\n"));
    let utf16: Vec<u8> = utf16.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [plain.as_bytes(), loose.as_bytes(), &utf16] {
        let settings = load("ANYCCL_CONFIG", bytes).unwrap();
        let expected = Policy {
            reproducible: true,
            lanes: Some(2),
            chunk_bytes: Some(4 << 20),
            rules: vec![anyccl_settings::parse_rule("a*<->b*=tcp").unwrap()],
            ..Policy::default()
        };
        assert_eq!(settings.policy(), expected);
        assert_eq!(
            origin_and_value(&settings, "ANYCCL_TRANSPORTS").1,
            "shm,tcp"
        );
        let runtime = Runtime::new(settings).unwrap();
        assert_eq!(runtime.option_report("cpu")[0].value, "portable");
    }
}

#[test]
fn utf16_without_a_byte_order_mark_is_refused_with_the_cure() {
    for (variable, text) in [("ANYCCL_CONFIG", "{}"), ("NCCL_CONF_FILE", "NCCL_NET=a")] {
        let bytes = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
        let error = load(variable, &bytes).unwrap_err().to_string();
        assert!(
            error.contains("/file") && error.contains("save the file as UTF-8"),
            "{error}"
        );
    }
}

#[test]
fn a_wrong_algorithm_in_a_variable_is_named_before_start_up_fails() {
    let settings = Settings::load_with(&[("NCCL_ALGO", "Spiral")]).unwrap();
    let warnings = Runtime::new(settings).unwrap().slips().join("\n");
    assert!(warnings.contains("NCCL_ALGO is \"Spiral\""), "{warnings}");
}

#[test]
fn a_file_that_is_too_large_or_endless_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let pipe = folder.path().join("pipe");
    rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, rustix::fs::Mode::RWXU).unwrap();
    for (variable, mib) in [("ANYCCL_CONFIG", 1), ("NCCL_CONF_FILE", 16)] {
        let mut bytes = b"{}".to_vec();
        bytes.resize(mib << 20, b' ');
        load(variable, &bytes).unwrap();
        bytes.push(b' ');
        let error = load(variable, &bytes).unwrap_err().to_string();
        assert!(error.contains(&format!("larger than {mib} MiB")), "{error}");
        for path in ["/dev/zero", pipe.to_str().unwrap()] {
            let error = Settings::load_with(&[(variable, path)]).unwrap_err();
            assert!(error.to_string().contains("not a regular file"), "{error}");
        }
    }
    Settings::load_with(&[("NCCL_CONF_FILE", "/dev/null")]).unwrap();
}

#[test]
fn relative_paths_in_a_file_start_from_its_folder() {
    let folder = tempfile::tempdir().unwrap();
    let conf = folder.path().join("nccl.conf");
    let here = folder.path().display();
    fs::write(&conf, "ANYCCL_CONFIG=a.json").unwrap();
    let json = r#"{"plugin_path": ["near", "", "/far"], "plugins": {"hip": {"cache": "kernels"}}}"#;
    fs::write(folder.path().join("a.json"), json).unwrap();
    let settings = Settings::load_with(&[
        ("NCCL_CONF_FILE", conf.to_str().unwrap()),
        ("ANYCCL_PLUGIN_PATH", ""),
    ]);
    let settings = settings.unwrap();
    let folders = origin_and_value(&settings, "ANYCCL_PLUGIN_PATH").1;
    assert_eq!(folders, format!("{here}/near:/far"));
    fs::create_dir(folder.path().join("near")).unwrap();
    std::os::unix::fs::symlink(
        plugin_file("hip"),
        folder.path().join("near/libanyccl_hip.so"),
    )
    .unwrap();
    assert_eq!(
        Runtime::new(settings).unwrap().option_report("hip")[0].value,
        format!("{here}/kernels")
    );
}
