//! Which source of a setting wins, and what a wrong one is told.

mod files;
mod random;

use std::fs;

use anyccl::{ErrorKind, Runtime, Settings};
use anyccl_conformance::manual::assert_has_table;
use anyccl_cpu as _;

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
    let examples = include_str!("../../../docs/cluster/settings.md").split("```json");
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
