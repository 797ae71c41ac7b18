//! Which source of a setting wins, and what a wrong one is told.

use std::fs;

use anyccl::planner::Policy;
use anyccl::{ErrorKind, Runtime, Settings};
use anyccl_conformance::manual::assert_has_table;
use anyccl_conformance::program::plugin_file;
use anyccl_cpu as _;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

/// The settings when `variable` names a file of these bytes.
fn load(variable: &str, bytes: &[u8]) -> anyccl::Result<Settings> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    fs::write(&path, bytes).unwrap();
    Settings::load_with(&[(variable, path.to_str().unwrap())])
}

fn origin_and_value(settings: &Settings, name: &str) -> (String, String) {
    let mut report = settings.report().into_iter();
    let setting = report.find(|setting| setting.name == name).unwrap();
    (setting.origin, setting.value)
}

#[test]
fn a_pinned_tree_means_reproducible_mode_unless_our_own_variables_say_otherwise() {
    let policy = |changes: &[(&str, &str)]| {
        let pins = [
            ("NCCL_ALGO", "allreduce:tree"),
            ("NCCL_MIN_NCHANNELS", "8"),
            ("NCCL_MAX_NCHANNELS", "8"),
        ];
        let policy = Settings::load_with(&[&pins, changes].concat())
            .unwrap()
            .policy();
        (policy.reproducible, policy.algorithms)
    };
    assert_eq!(policy(&[]), (true, String::new()));
    assert_eq!(
        policy(&[("ANYCCL_REPRODUCIBLE", "1")]),
        (true, String::new())
    );
    for (change, algorithms) in [
        (("ANYCCL_REPRODUCIBLE", "0"), "allreduce:tree"),
        (("ANYCCL_ALGO", "ring"), "ring"),
        (("NCCL_MAX_NCHANNELS", "16"), "allreduce:tree"),
        (("NCCL_ALGO", "tree"), "tree"),
        (("NCCL_ALGO", "^NVLS"), ""),
    ] {
        assert_eq!(policy(&[change]), (false, algorithms.into()));
    }
}

#[test]
fn our_variables_beat_nccls_which_beat_its_file_which_beats_ours() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| {
        let path = folder.path().join(name);
        fs::write(&path, text).unwrap();
        path.to_str().unwrap().to_owned()
    };
    let json = write(
        "a.json",
        r#"{"hostid": "json", "transports": ["shm", "tcp"], "lanes": 3}"#,
    );
    let conf = write(
        "nccl.conf",
        "# A comment\r\n#NCCL_HOSTID=no\r\nNCCL_HOSTID = conf\r\n",
    );
    let sources = [
        ("ANYCCL_CONFIG", json.as_str()),
        ("NCCL_CONF_FILE", &conf),
        ("NCCL_HOSTID", "nccl"),
        ("ANYCCL_HOSTID", "anyccl"),
    ];
    for (count, winner) in (1..).zip(["json", "conf", "nccl", "anyccl"]) {
        let settings = Settings::load_with(&sources[..count]).unwrap();
        assert_eq!(origin_and_value(&settings, "ANYCCL_HOSTID").1, winner);
        let transports = (
            format!("\"transports\" in {json}, line 1"),
            "shm,tcp".into(),
        );
        assert_eq!(origin_and_value(&settings, "ANYCCL_TRANSPORTS"), transports);
        assert_eq!(settings.policy().lanes, Some(3));
    }
}

#[test]
fn a_wrong_value_is_named_with_its_origin() {
    let cases = [
        ("ANYCCL_TIMEOUT", "soon"),
        ("ANYCCL_TIMEOUT", "1e300"),
        ("ANYCCL_LANES", "0"),
        ("ANYCCL_CHUNK_BYTES", "4X"),
        ("ANYCCL_LINK_SPEEDS", "100M"),
        ("ANYCCL_EXECUTOR", "fast"),
        ("ANYCCL_SOCKET_FAMILY", "AF_UNIX"),
        ("ANYCCL_P2P_DISABLE", "maybe"),
        ("ANYCCL_IB_DISABLE", "0x1"),
        ("ANYCCL_NET_GDR_LEVEL", "PXN"),
    ];
    for (name, value) in cases {
        let error = Settings::load_with(&[(name, value)]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert!(
            error
                .to_string()
                .starts_with(&format!("{name} is {value:?}")),
            "{error}"
        );
    }
}

/// The meanings are those of `ncclLoadParam`, `ncclGetLevel`, `parseStringList` and their callers.
#[test]
fn nccls_variables_mean_what_they_do_to_nccl() {
    let cases = [
        ("IB_DISABLE", "0x1", "1"),
        ("IB_DISABLE", "-2", "1"),
        ("IB_DISABLE", "1;", "1"),
        ("IB_DISABLE", "true", "0"),
        ("IB_DISABLE", "99999999999999999999", "0"),
        ("P2P_DISABLE", "01", "1"),
        ("P2P_DISABLE", "2", "0"),
        ("SHM_DISABLE", "1.0", "1"),
        ("SHM_DISABLE", "maybe", "0"),
        ("NET_GDR_LEVEL", "PXN", "PXB"),
        ("NET_GDR_LEVEL", "NVL", "LOC"),
        ("NET_GDR_LEVEL", "0x3", "PHB"),
        ("NET_GDR_LEVEL", "10", "SYS"),
        ("NET_GDR_LEVEL", "-1", "PXB"),
        ("P2P_LEVEL", "NVB", "NVL"),
        ("P2P_LEVEL", "0", "LOC"),
        ("P2P_LEVEL", "5", "SYS"),
        ("P2P_LEVEL", "near", "PXB"),
        ("COMM_BLOCKING", "0x0", "0"),
        ("COMM_BLOCKING", "2", ""),
        ("SOCKET_FAMILY", "AF_UNIX", ""),
        ("SOCKET_IFNAME", "^=eth0:1,,ib0", "^=eth0,ib0"),
        ("SOCKET_IFNAME", "*", ""),
        ("SOCKET_IFNAME", "=,", ""),
        ("IB_HCA", "=a:1:0:2,b:,c:-1,d:2x,e:x", "=a:1,b,c,d:2,e:0"),
        ("IB_TC", "0x6a", "106"),
        ("IB_TC", "0150", "104"),
        ("IB_TIMEOUT", "50", "31"),
        ("IB_RETRY_CNT", "1000", "7"),
        ("IB_GID_INDEX", "-2", ""),
        ("COMM_ID", "node1:29500,node2:29500", "node1:29500"),
        ("COMM_ID", "[fe80::1%eth0]:7/", "[fe80::1%eth0]:7"),
        ("ALGO", ":Ring;allreduce::Tree:x", "Ring;allreduce:Tree"),
    ];
    for (name, text, meaning) in cases {
        let line = format!("NCCL_{name}={text}\t # a comment, with: marks\r\n");
        let from_variable = Settings::load_with(&[(&format!("NCCL_{name}"), text)]);
        // The suite's own variables would win over the file.
        let is_unset = std::env::var_os(format!("NCCL_{name}")).is_none();
        let from_file = is_unset.then(|| load("NCCL_CONF_FILE", line.as_bytes()));
        for settings in from_file.into_iter().chain([from_variable]) {
            let value = origin_and_value(&settings.unwrap(), &format!("ANYCCL_{name}")).1;
            assert_eq!(value, meaning, "NCCL_{name}={text}");
        }
    }
}

#[test]
fn the_first_of_nccls_values_wins_even_if_it_is_empty() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("nccl.conf");
    let net = |conf: &str, variables: &[(&str, &str)]| {
        fs::write(&path, conf).unwrap();
        let file = [("NCCL_CONF_FILE", path.to_str().unwrap())];
        let settings = Settings::load_with(&[&file, variables].concat()).unwrap();
        origin_and_value(&settings, "ANYCCL_NET").1
    };
    assert_eq!(net("NCCL_NET=a\nNCCL_NET=b", &[]), "a");
    assert_eq!(net("export NCCL_NET=a\nNCCL_NET='b' # c", &[]), "b");
    assert_eq!(net("NCCL_NET=\nNCCL_NET=b", &[]), "");
    assert_eq!(net("NCCL_NET=a", &[("NCCL_NET", "")]), "");
}

#[test]
fn a_value_that_nccl_misreads_is_pointed_out() {
    let warning = |value| {
        let settings = Settings::load_with(&[("NCCL_IB_DISABLE", value)]).unwrap();
        let slips = Runtime::new(settings).unwrap().slips();
        slips.into_iter().find(|slip| slip.contains("IB_DISABLE"))
    };
    let expected = "NCCL_IB_DISABLE is \"true\", which counts as 0, as in NCCL";
    assert_eq!(
        (warning("true"), warning("0x1")),
        (Some(expected.into()), None)
    );
}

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

#[test]
fn compression_is_forced_only_by_a_plain_yes() {
    let with =
        |value| Settings::load_with(&[("ANYCCL_COMPRESS", value)]).map(|all| all.compression());
    let meanings = [Ok(None), Ok(Some(true)), Ok(Some(true)), Ok(Some(false))];
    assert_eq!(["Auto", "1", "on", "0"].map(with), meanings);
    for value in ["-1", "2", "zstd"] {
        assert!(
            with(value)
                .unwrap_err()
                .to_string()
                .contains("expected auto, 0 or 1")
        );
    }
}

#[test]
fn a_secret_is_never_shown() {
    let sources = [
        Settings::load_with(&[("ANYCCL_SECRET", "hunter2")]),
        load("NCCL_CONF_FILE", b"ANYCCL_SECRET=hunter2"),
        load("NCCL_CONF_FILE", b"ANYCCL_SECRET hunter2=="),
        load("ANYCCL_CONFIG", br#"{"secret": "hunter2"}"#),
        load("ANYCCL_CONFIG", br#"{"secret": ["hunter2"]}"#),
        load("ANYCCL_CONFIG", br#"{"secret": hunter2}"#),
        load("ANYCCL_CONFIG", br#"{"secert": "hunter2"}"#),
        load(
            "ANYCCL_CONFIG",
            br#"{"plugins": {"tcp": {"secret": "hunter2"}}}"#,
        ),
    ];
    for result in sources {
        let reports = result
            .as_ref()
            .map(|s| (s.report(), s.option_report("tcp")));
        let shown = format!("{result:?} {reports:?}");
        assert!(!shown.contains("hunter2"), "{shown}");
    }
}

#[test]
fn the_manual_has_the_table_of_settings() {
    let schema: serde_json::Value = Settings::schema().parse().unwrap();
    let code = |text: Option<&str>| text.map(|text| format!("`{text}`")).unwrap_or_default();
    let mut table = "| Variable | Also | Meaning | Default |\n|---|---|---|---|\n".to_owned();
    for setting in Settings::load().unwrap().report() {
        let key = setting.name.trim_start_matches("ANYCCL_").to_lowercase();
        let default = code(schema["properties"][key]["default"].as_str());
        let alias = code(setting.alias.as_deref());
        table += &format!(
            "| `{}` | {alias} | {} | {default} |\n",
            setting.name, setting.meaning
        );
    }
    assert_has_table("cluster/settings.md", &table);
}

#[test]
fn the_manuals_examples_and_the_schemas_choices_are_accepted() {
    let examples = include_str!("../../docs/cluster/settings.md").split("```json");
    for example in examples.skip(1) {
        let example = example.split("```").next().unwrap();
        load("ANYCCL_CONFIG", example.as_bytes()).unwrap();
    }
    let schema: serde_json::Value = Settings::schema().parse().unwrap();
    assert_eq!(schema["properties"]["vendor"]["enum"][1], "off");
    for (key, rules) in schema["properties"].as_object().unwrap() {
        let choices = rules["enum"].as_array().into_iter().flatten();
        for value in choices.chain(rules.get("default")) {
            load("ANYCCL_CONFIG", format!("{{{key:?}: {value}}}").as_bytes()).unwrap();
        }
    }
}

/// JSON that is mostly well formed, and made of words that mean something in the file.
fn json_like() -> impl Strategy<Value = String> {
    let keys = [
        "rules",
        "between",
        "within",
        "transports",
        "plugins",
        "tcp",
        "link_speeds",
    ];
    let keys = [
        &keys[..],
        &["timeout", "lanes", "port_range", "plugin_path", "algo"],
    ]
    .concat();
    let leaves = [
        "null", "true", "-1", "1e999", "2.5", "\"4M\"", "\"*\"", "\"é=\"", "\"\"", "'",
    ];
    let leaf = select(leaves.to_vec()).prop_map(str::to_owned);
    let object = move |inner: BoxedStrategy<String>| {
        let entry =
            (select(keys.clone()), inner).prop_map(|(key, value)| format!("{key:?}:{value}"));
        vec(entry, 0..3).prop_map(|entries| format!("{{{}}}", entries.join(",\n")))
    };
    let nested = object.clone();
    let value = leaf.prop_recursive(3, 12, 3, move |inner| {
        let list = vec(inner.clone(), 0..3).prop_map(|items| format!("[{}]", items.join(",")));
        prop_oneof![list, nested(inner)]
    });
    object(value.boxed())
}

proptest! {
    #[test]
    fn any_json_gives_settings_or_a_mistake_with_its_line(text in json_like()) {
        match load("ANYCCL_CONFIG", text.as_bytes()) {
            Ok(settings) => prop_assert_eq!(settings.policy().check(), Ok(())),
            Err(error) => prop_assert!(error.to_string().contains("line "), "{}", error),
        }
    }

    #[test]
    fn any_value_of_any_setting_is_taken_or_named(
        setting: prop::sample::Index,
        value in "[-+0-9.eEkMGib=,;:^<>*? é]{1,9}|inf|nan|[0-9]{18,22}[KT]?",
    ) {
        let names = Settings::load().unwrap().report();
        let name = &setting.get(&names[1..]).name;
        if let Err(error) = Settings::load_with(&[(name, &value)]) {
            prop_assert!(error.to_string().starts_with(name), "{}", error);
        }
    }

    #[test]
    fn no_value_of_nccls_is_refused(
        setting: prop::sample::Index,
        value in "[-+0-9.xa=,;:^#%\\[\\]\"' é]{1,9}|[0-9]{18,22}",
    ) {
        let report = Settings::load().unwrap().report();
        let names: Vec<_> = report.into_iter().filter_map(|setting| setting.alias).collect();
        let loaded = Settings::load_with(&[(setting.get::<String>(&names), &value)]);
        prop_assert_eq!(loaded.err(), None);
    }

    #[test]
    fn a_size_is_its_number_times_its_unit(
        number in 0..1u64 << 20, power in 1..5usize, tail in "(i?[bB])?", lower: bool,
    ) {
        let text = format!("{number} {}{tail}", ["K", "M", "G", "T"][power - 1]);
        let text = if lower { text.to_lowercase() } else { text };
        prop_assert_eq!(anyccl::parse_bytes(&text), Ok(number * 1024u64.pow(power as u32)));
    }

    #[test]
    fn nccl_conf_gives_its_value_among_any_other_lines(
        noise in vec("(#NCCL_HOSTID=no)?[ -M]{0,12}", 0..4),
        lead in "( |export )?", quote in "[\"']?", host in "[a-z][a-z0-9=#.]{0,9}",
        end in "\n|\r\n|\r", wide: bool,
    ) {
        let line = format!("{lead}NCCL_HOSTID = {quote}{host}{quote}");
        let text = format!("\u{feff}{}{end}{line}{end}{}", noise.join(&end), noise.join(&end));
        let utf16 = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        let bytes: Vec<u8> = if wide { utf16 } else { text.into_bytes() };
        let settings = load("NCCL_CONF_FILE", &bytes).unwrap();
        prop_assert_eq!(settings.host(), host);
    }
}
