//! C programs against the tree that `make install` lays out, with CPU ranks on loopback.

mod devices;
mod table;
mod tree;
mod vendor;

use std::process::Stdio;

use tree::{compile, prefix, program, ranks, succeed};

#[test]
fn every_collective_is_right_between_processes() {
    scenario(&["collectives", "processes", "3"]);
}

#[test]
fn every_collective_is_right_between_threads() {
    scenario(&["collectives", "threads", "2"]);
}

#[test]
fn every_collective_is_right_for_a_lone_rank() {
    scenario(&["collectives", "threads", "1"]);
}

#[test]
fn every_collective_is_right_over_tcp() {
    scenario_over("tcp", &["collectives", "processes", "2"]);
}

#[test]
fn types_and_operators_have_the_numbers_that_nccl_gives_them() {
    scenario(&["operators", "processes", "2"]);
}

#[test]
fn nested_groups_span_communicators_and_launch_at_the_outermost_end() {
    scenario(&["groups", "processes", "3"]);
    scenario(&["groups", "threads", "2"]);
}

#[test]
fn splits_order_ranks_by_key_and_outlive_their_parent() {
    scenario(&["splits", "processes", "4"]);
}

#[test]
fn one_thread_makes_and_drives_several_ranks() {
    scenario(&["one-thread"]);
}

#[test]
fn queries_answer_and_structs_of_older_releases_are_accepted() {
    scenario(&["queries", "threads", "2"]);
}

#[test]
fn puts_reach_their_windows_and_wrong_ones_are_refused() {
    scenario(&["puts", "processes", "3"]);
    scenario(&["puts", "threads", "1"]);
    scenario_over("tcp", &["puts", "processes", "2"]);
    scenario(&["puts-from-one-thread"]);
    scenario(&["wait-without-blocking", "processes", "2"]);
}

#[test]
fn a_dead_peer_ends_a_wait_for_its_signal() {
    scenario(&["wait-for-the-dead", "processes", "2"]);
    scenario_over("tcp", &["wait-for-the-dead", "processes", "2"]);
}

#[test]
fn a_non_blocking_communicator_never_waits_for_a_peer() {
    scenario(&["non-blocking", "processes", "2"]);
}

#[test]
fn nccls_variable_makes_a_communicator_without_a_config_non_blocking() {
    let mut job = program(ranks());
    succeed(
        job.args(["blocking-variable", "processes", "2"])
            .env("NCCL_COMM_BLOCKING", "0"),
    );
}

#[test]
fn abort_ends_a_call_that_waits_for_a_peer() {
    scenario(&["abort-call", "processes", "2"]);
}

#[test]
fn abort_ends_a_split() {
    scenario(&["abort-split", "processes", "2"]);
}

#[test]
fn abort_ends_an_init() {
    scenario(&["abort-init"]);
}

#[test]
fn a_peer_that_exits_gives_an_error_that_names_it() {
    scenario(&["peer-exit", "processes", "2"]);
}

#[test]
fn the_survivors_of_a_death_shrink_and_go_on() {
    scenario(&["shrink", "processes", "4"]);
}

#[test]
fn revoke_ends_a_call_and_leaves_the_communicator_able_to_split() {
    scenario(&["revoke", "processes", "2"]);
}

#[test]
fn a_suspended_communicator_gives_its_memory_back() {
    scenario(&["suspension", "processes", "3"]);
    scenario(&["suspension-without-blocking", "threads", "2"]);
    scenario(&["suspension-from-one-thread"]);
}

#[test]
fn a_communicator_shrinks_and_grows_again() {
    scenario(&["grow", "processes", "4"]);
}

#[test]
fn pytorchs_new_backend_creates_splits_registers_and_aborts() {
    scenario(&["pytorch-life", "processes", "3"]);
}

#[test]
fn pytorchs_new_backend_replaces_a_dead_rank() {
    scenario(&["pytorch-reconfigure", "processes", "4"]);
}

#[test]
fn rccls_cpp_call_for_the_flight_recorder_succeeds() {
    let dump = compile("dump", &["tests/c/dump.cc", "-lrccl", "-lstdc++"]);
    succeed(&mut program(&dump));
}

#[test]
fn a_library_that_is_opened_with_deep_binding_reads_the_variables() {
    let mut opener = program(&compile("deep-bind", &["tests/c/deep_bind.c", "-ldl"]));
    opener.arg(prefix().join("lib/libnccl.so.2"));
    let error = succeed(opener.env("ANYCCL_TIMEOUT", "junk"));
    assert!(error.contains("ANYCCL_TIMEOUT"), "{error}");
}

#[test]
fn parameters_are_the_settings() {
    let dump = succeed(program(ranks()).arg("parameters"));
    assert!(dump.contains("\nANYCCL_IB_TC=106 (NCCL_IB_TC)\n"), "{dump}");
    assert!(dump.contains("\nANYCCL_SECRET=(hidden) "), "{dump}");
}

#[test]
fn the_pins_of_vllm_and_sglang_fix_the_order_of_sums_until_they_are_lifted() {
    scenario_over("tcp", &["pinned-order", "processes", "4"]);
}

#[test]
fn the_last_error_shows_both_calls_of_ranks_that_disagree() {
    scenario(&["mismatch", "processes", "3"]);
}

#[test]
fn destroy_reports_a_message_that_nobody_received() {
    for transport in ["shm", "tcp"] {
        scenario_over(transport, &["unreceived", "processes", "2"]);
    }
}

#[test]
fn ranks_join_only_with_the_same_key() {
    scenario_over("tcp", &["encryption", "processes", "2"]);
}

#[test]
fn forked_children_neither_harm_their_parent_nor_mask_its_death() {
    for transport in ["shm", "tcp"] {
        scenario_over(transport, &["forks", "processes", "2"]);
    }
}

#[test]
fn the_example_loses_a_rank_and_finishes_its_training() {
    let example = compile("lose", &["../../examples/lose_a_rank.c", "-lnccl"]);
    let output = succeed(&mut program(&example));
    let count = |words| output.lines().filter(|line| line.contains(words)).count();
    assert_eq!(count("rank 2 on host"), 3, "{output}");
    assert_eq!(count("among 3 ranks with y = 3.000x -1.000"), 3, "{output}");
}

#[test]
fn bad_arguments_and_handles_give_errors() {
    scenario(&["bad-arguments"]);
}

#[test]
fn rccls_all_to_all_v_meets_nccls_grouped_sends_and_receives() {
    let rocm = compile("rocm", &["tests/c/vendors.c", "-DROCM", "-lrccl"]);
    let cuda = compile("cuda", &["tests/c/vendors.c", "-lnccl"]);
    let mut first = program(&rocm).stdout(Stdio::piped()).spawn().unwrap();
    let second = program(&cuda).stdin(first.stdout.take().unwrap()).status();
    assert!(first.wait().unwrap().success() && second.unwrap().success());
}

#[test]
fn both_libraries_work_in_one_process_and_refuse_each_others_handles() {
    let libraries = tree::LIBRARIES.map(|name| prefix().join("lib").join(name));
    for scope in ["local", "global"] {
        succeed(program(tree::loaded()).arg(scope).args(&libraries));
    }
}

#[test]
fn a_bad_setting_is_an_error_that_names_it() {
    let mut command = program(ranks());
    command.arg("one-thread").env("ANYCCL_DEVICE", "abacus");
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("abacus"));
}

#[test]
fn the_headers_are_valid_c99_and_cpp() {
    let header = prefix().join("include/rccl/rccl.h");
    for language in [["-xc", "-std=c99"], ["-xc++", "-std=c++11"]] {
        let checks = ["-fsyntax-only", "-Wall", "-Wextra", "-pedantic", "-Werror"];
        succeed(
            program("cc".as_ref())
                .args(checks)
                .args(language)
                .arg(&header),
        );
    }
}

#[test]
fn the_example_prints_the_sum_on_every_rank() {
    let example = compile("example", &["../../examples/all_reduce.c", "-lnccl"]);
    let output = succeed(&mut program(&example));
    let mut lines: Vec<_> = output.lines().collect();
    lines.sort_unstable();
    let expected: Vec<_> = (0..4).map(|rank| format!("rank {rank}: 10")).collect();
    assert_eq!(lines, expected);
}

fn scenario(arguments: &[&str]) {
    succeed(program(ranks()).args(arguments));
}

fn scenario_over(transport: &str, arguments: &[&str]) {
    succeed(
        program(ranks())
            .args(arguments)
            .env("ANYCCL_TRANSPORTS", transport),
    );
}
