//! `--data`, and the bytes that compression saves.

use std::fs;
use std::process::Command;

use anyccl_conformance::program::plugin_file;
use serde_json::Value;

use crate::bench::{COLLECTIVES, QUICK};
use crate::{anyccl, assert_fails, json, list, text};

fn bench(arguments: &str) -> Command {
    let mut command = anyccl(&format!(
        "bench {arguments} --transports tcp --sizes 1500000"
    ));
    command.env("ANYCCL_COMPRESS", "1");
    command
}

/// The part of its bytes that each row saved.
pub fn saved(report: &Value) -> Vec<f64> {
    assert_eq!(report["wrong"], 0);
    let number = |row: &Value, field| row[field].as_f64().unwrap();
    let rows = list(&report["results"]).iter();
    Vec::from_iter(rows.map(|row| number(row, "bytes_saved") / number(row, "bytes_sent")))
}

#[test]
fn every_collective_and_message_saves_a_third_of_bf16_weights() {
    for collective in COLLECTIVES.iter().filter(|name| **name != "barrier") {
        let report = json(&mut bench(&format!(
            "{collective} -n 3 -d bf16 --data weights {QUICK}"
        )));
        assert_eq!(report["data"], "weights");
        assert!((0.3..0.35).contains(&saved(&report)[0]), "{report:#}");
    }
}

#[test]
fn the_default_data_does_not_compress() {
    for collective in ["all-reduce", "all-gather"] {
        let report = json(&mut bench(&format!(
            "{collective} -n 4 --threads -d all {QUICK}"
        )));
        assert_eq!(report["data"], "noise");
        assert!(
            saved(&report).iter().all(|&share| share < 0.005),
            "{:?}",
            saved(&report)
        );
    }
}

#[test]
fn the_table_and_the_log_say_what_was_saved() {
    let mut command = bench("broadcast -n 2 -d u8 --data weights --iters 2 --out-of-place");
    let table = text(&mut command);
    assert!(
        table.contains("# Data: weights\n") && table.contains("compression saved 33."),
        "{table}"
    );
    let log = command.env("ANYCCL_DEBUG", "INFO").output().unwrap().stderr;
    let log = String::from_utf8(log).unwrap();
    let counts = log.split("bytes_saved=").skip(1);
    let counts = counts.map(|rest| rest.lines().next().unwrap().parse::<u64>().unwrap());
    assert!(
        (1_900_000..2_100_000).contains(&counts.sum::<u64>()),
        "{log}"
    );
}

#[test]
fn a_frame_that_the_transport_damages_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let link = folder.path().join("libanyccl_flips_bits.so");
    std::os::unix::fs::symlink(plugin_file("faulty"), link).unwrap();
    let mut command =
        anyccl("bench broadcast -n 2 --threads --transports flips_bits --sizes 1M --data weights");
    command
        .env("ANYCCL_PLUGIN_PATH", folder.path())
        .env("ANYCCL_COMPRESS", "1");
    assert_fails(
        command.env("ANYCCL_DEBUG", "NONE"),
        "the compressed data is damaged",
    );
}

#[test]
fn a_file_is_repeated_to_fill_a_call_and_a_bad_one_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let with = |collective, name| {
        let mut command = bench(&format!("{collective} -n 3 {QUICK}"));
        command.current_dir(folder.path()).args(["--data", name]);
        command
    };
    let numbers = (0..10_001).flat_map(|index: u32| (index as f32).to_le_bytes());
    fs::write(folder.path().join("my\nnumbers"), Vec::from_iter(numbers)).unwrap();
    for collective in ["all-reduce", "all-to-all"] {
        let report = json(&mut with(collective, "my\nnumbers"));
        assert_eq!(report["data"], r#"the file "my\nnumbers""#);
        assert!(saved(&report)[0] > 0.3, "{report:#}");
    }
    fs::write(folder.path().join("empty"), "").unwrap();
    for (name, phrase) in [
        ("empty", "has fewer than 8 bytes"),
        ("wieghts", "give noise, weights"),
        (".", "is not a regular file"),
    ] {
        assert_fails(&mut with("broadcast", name), phrase);
    }
}

#[test]
fn the_cost_model_gains_on_a_slow_wire_and_not_on_a_fast_one() {
    let folder = tempfile::tempdir().unwrap();
    let predict = |speed: &str, data: &str| {
        let ports = format!(r#"[{{"transport": "tcp", "speed": "{speed}"}}]"#);
        let hosts = format!(
            r#"[{{"name": "h", "count": 2, "devices": [{{"plugin": "cuda"}}], "ports": {ports}}}]"#
        );
        fs::write(
            folder.path().join("two.json"),
            format!(r#"{{"hosts": {hosts}}}"#),
        )
        .unwrap();
        let mut command = anyccl(&format!(
            "plan two.json -d bf16 --sizes 64M --json --data {data}"
        ));
        let row = json(command.current_dir(folder.path()))["results"][0].take();
        let number = |value: &Value| value.as_f64().unwrap();
        let with = &row["compression"];
        assert_eq!(with["network_bytes"], 64 << 20);
        let gain = number(&row["simulated_us"]) / number(&with["simulated_us"]);
        [number(&with["bytes_saved"]) / f64::from(64 << 20), gain].map(|each| (10.0 * each).round())
    };
    assert_eq!(predict("1 Gbit/s", "weights"), [3.0, 15.0]);
    assert_eq!(predict("1 Gbit/s", "noise"), [0.0, 10.0]);
    assert_eq!(predict("100 Gbit/s", "weights"), [0.0, 10.0]);
}
