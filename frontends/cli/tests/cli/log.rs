//! The log obeys NCCL's variables.

use std::collections::BTreeSet;

use crate::{anyccl, text};

const BENCH: &str = "bench all-reduce -n 3 -e 8 --transports tcp";

/// What each process of a run logged, in files named by `%p`.
fn logs(variables: &[(&str, &str)]) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    let mut command = anyccl(BENCH);
    command.env("NCCL_DEBUG_FILE", folder.path().join("%h.%p"));
    text(command.envs(variables.iter().copied()));
    let files = folder.path().read_dir().unwrap().map(|file| {
        let path = file.unwrap().path();
        assert!(!path.file_name().unwrap().as_encoded_bytes().contains(&b'%'));
        std::fs::read_to_string(path).unwrap()
    });
    files.collect()
}

#[test]
fn info_names_each_pairs_devices_and_transport() {
    let all = logs(&[("NCCL_DEBUG", "INFO")]).concat();
    for line in [
        "rank 0 (cpu) <-> ranks 1 to 2 (cpu) via tcp",
        "rank 1 (cpu) <-> rank 0 (cpu) via tcp",
        "rank 1 (cpu) <-> rank 2 (cpu) via tcp",
        "rank 2 (cpu) <-> ranks 0 to 1 (cpu) via tcp",
    ] {
        assert_eq!(all.matches(line).count(), 1, "{line} in {all}");
    }
    assert!(!all.contains("runs as"), "{all}");
}

#[test]
fn a_variable_without_effect_is_logged_once_by_each_process() {
    let logs = logs(&[
        ("NCCL_DEBUG", "INFO"),
        ("NCCL_NTHREADS", "64"),
        ("NCCL_NO_CACHE", "ALL"),
    ]);
    assert!(logs.len() >= 3);
    for log in logs {
        let line = "NCCL_NTHREADS is set, but has no effect";
        assert_eq!(log.matches(line).count(), 1, "{log}");
        assert!(!log.contains("NCCL_DEBUG is set, but"), "{log}");
        assert!(!log.contains("NCCL_NO_CACHE is set, but"), "{log}");
    }
}

#[test]
fn a_variable_that_ours_overrides_is_logged_as_overridden() {
    let all = logs(&[
        ("NCCL_DEBUG", "INFO"),
        ("NCCL_SOCKET_IFNAME", "absent"),
        ("ANYCCL_SOCKET_IFNAME", "lo"),
        ("NCCL_IB_TC", "1"),
        ("ANYCCL_IB_TC", "2"),
        // Our `LANES` has no variable of NCCL's.
        ("NCCL_LANES", "2"),
        ("ANYCCL_LANES", "1"),
    ]);
    let all = all.concat();
    let said = all.lines().filter_map(|line| line.split_once(" NCCL_"));
    let said = BTreeSet::from_iter(said.map(|(_, rest)| rest).filter(|s| s.contains("is set")));
    let expected = [
        "IB_TC is set, but is overridden by ANYCCL_IB_TC",
        "LANES is set, but has no effect on anyccl",
        "SOCKET_IFNAME is set, but is overridden by ANYCCL_SOCKET_IFNAME",
    ];
    assert_eq!(said, expected.into(), "{all}");
}

#[test]
fn subsystems_choose_what_is_logged_and_by_default_nothing_is() {
    let all = logs(&[("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_SUBSYS", "TUNING")]).concat();
    assert!(all.contains("runs as") && !all.contains("<->"), "{all}");
    assert_eq!(logs(&[]).concat(), "");
}
