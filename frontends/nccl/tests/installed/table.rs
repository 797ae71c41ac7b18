//! Holds the table of calls in `docs/training/nccl.md` to the libraries, headers and tests.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Command;

use crate::tree::{LIBRARIES, loaded, prefix, program, ranks, succeed};

#[test]
fn each_library_has_its_soname_and_exports_the_table_and_its_twins() {
    let expected = with_twins(table().into_keys());
    for name in LIBRARIES {
        let library = prefix().join("lib").join(name);
        assert_same(&symbols(&library, "--defined-only"), &expected);
        let dynamic = succeed(Command::new("readelf").arg("-d").arg(&library));
        assert!(dynamic.contains(&format!("[{name}]")), "{dynamic}");
    }
}

#[test]
fn no_library_calls_an_exported_name() {
    for name in LIBRARIES {
        let library = prefix().join("lib").join(name);
        let relocations = succeed(Command::new("readelf").arg("-rW").arg(library));
        assert_same(&calls_in(relocations.split_whitespace()), &BTreeSet::new());
    }
}

#[test]
fn the_headers_declare_the_calls_that_work() {
    let header = prefix().join("include/rccl/rccl.h");
    let text = succeed(Command::new("cc").args(["-E", "-P"]).arg(header));
    let before_brackets = text.split('(').map(|part| part.trim_end());
    let names = before_brackets.filter_map(|part| part.rsplit([' ', '\n']).next());
    assert_same(&calls_in(names), &with_twins(working()));
}

#[test]
fn the_scenarios_make_every_call_that_works() {
    let mut used = symbols(ranks(), "--undefined-only");
    used.retain(|name| !name.starts_with('p'));
    assert_same(&used, &working().collect());
}

#[test]
fn every_other_call_gives_what_the_table_says_and_explains_itself() {
    let mut table = table();
    table.retain(|_, status| *status != "works");
    for name in LIBRARIES {
        let library = prefix().join("lib").join(name);
        let output = succeed(
            program(loaded())
                .arg("refuse")
                .arg(library)
                .args(table.keys()),
        );
        assert_eq!(output.lines().count(), table.len());
        for ((call, &status), line) in table.iter().zip(output.lines()) {
            let (result, error) = line.split_once(' ').unwrap();
            assert!(error.starts_with(&format!("{call}: anyccl does not support")));
            match status {
                "`ncclInvalidUsage`" => assert_eq!(result, "5", "{call}"),
                "empty team" => assert_eq!(result, "0", "{call}"),
                "-1" => assert_eq!(result, "-1", "{call}"),
                "no effect" => {}
                _ => panic!("{call} has the unknown status {status}"),
            }
        }
    }
}

/// Each call, with the second cell of its row.
fn table() -> BTreeMap<String, &'static str> {
    let page = include_str!("../../../../docs/training/nccl.md");
    let (_, section) = page.split_once("## Supported calls").unwrap();
    let (section, _) = section.split_once("\n## ").unwrap();
    let mut table = BTreeMap::new();
    for row in section.lines().filter(|line| line.starts_with("| `")) {
        let cells: Vec<_> = row.split('|').map(str::trim).collect();
        for call in cells[1].split(", ") {
            let earlier = table.insert(call.trim_matches('`').to_owned(), cells[2]);
            assert!(earlier.is_none(), "{call} is listed twice");
        }
    }
    table
}

fn working() -> impl Iterator<Item = String> {
    let rows = table().into_iter();
    rows.filter_map(|(call, status)| (status == "works").then_some(call))
}

fn with_twins(calls: impl Iterator<Item = String>) -> BTreeSet<String> {
    calls.flat_map(|call| [format!("p{call}"), call]).collect()
}

fn symbols(file: &Path, which: &str) -> BTreeSet<String> {
    let listing = succeed(Command::new("nm").args(["-D", which]).arg(file));
    calls_in(listing.split_whitespace())
}

fn calls_in<'a>(words: impl Iterator<Item = &'a str>) -> BTreeSet<String> {
    let starts = ["nccl", "pnccl", "msccl", "pmsccl"];
    let calls = words.filter(|word| starts.iter().any(|start| word.starts_with(start)));
    calls.map(str::to_owned).collect()
}

#[track_caller]
fn assert_same(found: &BTreeSet<String>, expected: &BTreeSet<String>) {
    let (extra, missing) = (found - expected, expected - found);
    assert!(found == expected, "extra: {extra:?}; missing: {missing:?}");
}
