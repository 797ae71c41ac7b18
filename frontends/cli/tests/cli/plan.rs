//! `anyccl plan`, on the example topologies.

use std::fs;
use std::process::Command;

use crate::{anyccl, assert_fails, json, list, text};

fn plan(arguments: &str) -> Command {
    let mut command = anyccl(&format!("plan {arguments}"));
    command.current_dir(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../examples/topologies"
    ));
    command
}

#[test]
fn a_slow_link_makes_the_choice_faster_than_a_ring() {
    let arguments = "one-slow-link.json -b 64M -e 64M --json";
    let chosen = &json(&mut plan(arguments))["results"][0];
    let ring = &json(plan(arguments).env("NCCL_ALGO", "ring"))["results"][0];
    assert_eq!(ring["algorithm"], "ring");
    let [chosen, ring] = [chosen, ring].map(|row| row["simulated_us"].as_f64().unwrap());
    assert!(ring > 1.3 * chosen, "{ring} against {chosen}");
}

#[test]
fn every_algorithm_has_a_prediction_or_a_reason() {
    let report = json(&mut plan("two-vendors.json all-gather -d bf16 --json"));
    assert_eq!(report["ranks"], 12);
    for row in list(&report["results"]) {
        let candidates = list(&row["candidates"]);
        assert!(
            candidates
                .iter()
                .any(|each| each["algorithm"] == row["algorithm"])
        );
        for each in candidates {
            assert_ne!(
                each["predicted_us"].is_number(),
                each["ruled_out"].is_string()
            );
        }
    }
}

#[test]
fn thousands_of_mixed_ranks_are_simulated_and_labelled_so() {
    let report = text(&mut plan("mixed-4096.json -b 8 -e 8"));
    assert!(report.contains("ranks: 4096"), "{report}");
    assert!(report.contains("GB/s bus (simulated"), "{report}");
}

#[test]
fn the_drawing_shows_every_host() {
    let drawing = text(&mut plan("two-vendors.json --dot"));
    assert!(drawing.starts_with("graph "), "{drawing}");
    assert!(drawing.contains("nvidia-0") && drawing.contains("amd-0"));
}

#[test]
fn a_benchmarks_report_gives_the_plans_that_it_ran() {
    let sizes = "-b 8 -e 2M -f 64 --json";
    let measured = text(&mut anyccl(&format!(
        "bench all-reduce -n 3 --iters 1 {sizes}"
    )));
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, &measured).unwrap();
    let reports = [
        json(plan(sizes).arg(file.path())),
        measured.parse().unwrap(),
    ];
    let [planned, measured] = reports.map(|report| {
        let rows = list(&report["results"]).iter();
        rows.map(|row| row["algorithm"].to_string())
            .collect::<Vec<_>>()
    });
    assert_eq!(planned, measured);
}

#[test]
fn a_bad_request_or_file_is_named() {
    assert_fails(&mut plan("absent.json"), "absent.json");
    assert_fails(&mut plan("two-vendors.json gather"), "no algorithms");
    assert_fails(&mut plan("two-vendors.json reduce -r 12"), "rank 12");
    assert_fails(&mut plan("two-vendors.json -b 0"), "empty call");
    assert_fails(&mut plan("/dev/zero"), "not a regular file");
    let endless = fs::File::open("/dev/zero").unwrap();
    assert_fails(plan("-").stdin(endless), "larger than 1 MiB");
    let file = tempfile::NamedTempFile::new().unwrap();
    for (contents, phrase) in [
        ("{", "line 1: unterminated object at column 1"),
        (
            r#"{"hots": []}"#,
            "\"hots\"; the nearest known one is \"hosts\"",
        ),
        (r#"{"members": []}"#, "rank"),
    ] {
        fs::write(&file, contents).unwrap();
        assert_fails(plan("").arg(file.path()), phrase);
    }
}
