//! This program's tests again, with ranks of the `hip` plugin's file on a stand-in for ROCm.

use std::process::Command;

use anyccl_conformance::hip::stand_in;
use anyccl_conformance::program::{assert_tests_pass, plugin_file, plugin_folder, this_program};

fn run(devices: &str, executor: &str, tests: &[&str]) {
    run_with(
        &[("TEST_DEVICES", devices), ("ANYCCL_EXECUTOR", executor)],
        tests,
    );
}

fn run_with(variables: &[(&str, &str)], tests: &[&str]) {
    let Some(environment) = stand_in() else {
        return;
    };
    let plugins = plugin_folder(&["hip"]);
    let mut program = this_program();
    // The tests of one process would share the hardware queues, and wait for each other's memory.
    program.args(["--test-threads=1", "--exact"]).args(tests);
    program
        .envs(environment)
        .env("ANYCCL_PLUGIN_PATH", plugins.path());
    program.envs(variables.iter().copied());
    assert_tests_pass(&mut program, tests.len());
}

const ON_EITHER_EXECUTOR: [&str; 16] = [
    "collectives::a_repeated_call_takes_its_own_buffers_and_scalar",
    "holding::a_group_returns_the_failure_of_any_of_its_communicators",
    "holding::a_failure_holds_the_stream_until_the_program_gives_the_communicator_up",
    "overlap::a_call_may_read_what_another_communicator_wrote",
    "holding::an_abort_fails_the_communicators_that_would_pass_its_garbage_on",
    "sequence::a_gather_with_different_roots_gives_no_later_call_its_data",
    "sequence::a_stray_send_is_no_part_of_the_next_collective",
    "sequence::one_ranks_exchange_may_stand_for_the_others_all_to_all",
    "collectives::any_rank_count_over_shared_memory",
    "collectives::any_rank_count_over_tcp",
    "diagnosis::every_rank_is_shown_both_calls_and_the_odd_rank",
    "diagnosis::ranks_that_wait_in_a_cycle_get_an_error_that_shows_it",
    "recovery::survivors_revoke_a_stuck_call_shrink_and_grow_again",
    "failures::abort_from_another_thread_frees_a_waiting_call_and_fails_the_late_peer",
    "failures::ranks_that_disagree_get_an_error_and_no_data",
    "numbers::a_scalar_on_the_device_is_read_when_the_call_runs",
];

#[test]
fn hip_ranks_join_cpu_ranks_on_the_fused_executor() {
    run("hip,cpu", "fused", &ON_EITHER_EXECUTOR);
}

#[test]
fn hip_ranks_join_cpu_ranks_on_the_basic_executor() {
    run("hip,cpu", "basic", &ON_EITHER_EXECUTOR);
}

#[test]
fn hip_ranks_show_their_waits_and_their_time_on_the_device() {
    let trace = "status::a_trace_shows_when_the_device_ran_an_enqueued_call";
    let hang = "status::a_hung_job_shows_its_late_rank_in_the_first_call_and_in_a_later_one";
    run("hip,cpu,hip", "fused", &[trace, hang]);
    run("hip,cpu,hip", "basic", &[trace]);
}

/// That test reads the log's first line.
#[test]
fn the_environment_of_a_gpu_run_adds_no_warning() {
    let test =
        "diagnosis::a_cycle_through_two_communicators_is_reported_and_another_thread_may_break_it";
    run("hip,cpu", "auto", &[test]);
}

#[test]
fn hip_ranks_capture_and_replay() {
    let tests = [
        "graphs::replays_mix_with_eager_calls_on_any_stream",
        "graphs::abort_ends_a_replay_that_waits_for_its_peer",
        "graphs::calls_that_differ_after_a_capture_fail_every_rank",
        "graphs::ranks_that_number_their_calls_differently_after_replays_may_wait_for_each_other",
        "graphs::a_rank_that_missed_the_first_survey_may_not_capture_what_the_others_called_before_it",
        "graphs::calls_may_be_captured_on_streams_that_are_forked_from_the_capture",
        "graphs::an_eager_call_may_come_in_the_middle_of_another_streams_capture",
        "holding::a_failure_holds_a_replay",
        "suspension::graphs_replay_after_each_suspension",
        "suspension::a_replay_during_a_suspension_fails_and_holds_its_stream",
    ];
    run("hip,cpu", "auto", &tests);
}

#[test]
fn hip_ranks_get_the_reference_bits_in_reproducible_mode() {
    let test = "numbers::ranks_of_every_device_get_the_reference_bits_together";
    run("hip,cpu,hip", "auto", &[test]);
}

#[test]
fn hip_ranks_get_freed_memory_back_and_never_wait_for_it_for_ever() {
    let tests = [
        "memory::freeing_does_not_wait_for_a_replay_whose_peer_is_in_the_process",
        "memory::an_allocation_waits_for_memory_that_was_freed_during_a_call",
        "memory::an_allocation_does_not_wait_for_ever_for_a_peer_that_waits_for_it",
        "memory::neither_freeing_nor_allocating_waits_for_a_stream_that_a_failure_holds",
        "memory::memory_that_a_graph_keeps_from_being_freed_is_used_again",
    ];
    run_with(&[("TEST_DEVICES", "hip"), ("STAND_IN_MIB", "8")], &tests);
}

#[test]
fn hip_ranks_count_the_memory_of_their_links() {
    let tests = [
        "memory::links_count_all_the_device_memory_that_they_take",
        "memory::a_suspension_gives_the_runtime_its_memory_back_beside_a_graph",
    ];
    run("hip", "auto", &tests);
}

#[test]
fn hip_ranks_read_each_others_registered_buffers() {
    let tests = [
        "registration::every_collective_is_right_whichever_ranks_register",
        "registration::only_large_registered_calls_copy_nothing_into_links",
        "registration::a_sender_may_overwrite_its_buffer_though_its_receiver_is_late",
        "registration::a_call_outlives_the_registration_of_its_buffer",
        "registration::nobody_receives_what_a_sender_writes_after_its_abort",
        "registration::a_gpu_copies_memory_that_was_freed_while_it_was_registered",
        "registration::a_longer_message_than_a_registered_receive_is_a_mismatch",
        "registration::a_link_whose_position_replays_have_moved_lends_nothing",
    ];
    run("hip", "auto", &tests);
}

#[test]
fn hip_ranks_put_and_wait_with_cpu_ranks() {
    let tests = [
        "one_sided::every_rank_puts_to_every_rank_before_any_waits",
        "one_sided::a_signal_follows_the_earlier_puts_and_the_last_put_wins",
        "one_sided::a_wait_takes_only_the_signals_of_its_counter_and_needs_no_window",
        "one_sided::a_put_outside_its_window_is_refused_and_writes_nothing",
        "one_sided::a_deregistered_window_is_never_written_and_a_wait_for_its_data_fails",
        "one_sided::an_enqueued_wait_outlives_its_window",
        "one_sided::a_rank_that_has_ended_has_delivered_its_puts",
        "one_sided::a_lost_peer_fails_a_wait_which_holds_its_stream_until_the_abort",
        "one_sided::a_wait_for_a_peer_that_never_signals_times_out_with_its_name",
        "one_sided::an_aborted_wait_fails_the_communicator_that_would_pass_its_window_on",
        "one_sided::a_graph_passes_data_round_a_ring_between_collectives",
    ];
    run("hip,cpu", "auto", &tests);
    run("cpu,hip", "auto", &tests[..6]);
}

const AVERAGES: [&str; 1] = ["averages::three_ranks_average_equal_values_and_pass_over_nans"];

#[test]
fn hip_ranks_average_equal_values_and_pass_over_nans() {
    run("hip,cpu", "auto", &AVERAGES);
}

#[test]
fn a_fused_executor_of_level_one_averages_equal_values() {
    let folder = plugin_folder(&[]);
    let mut compile = Command::new("cc");
    compile.args(["-shared", "-fPIC", "-o"]);
    compile.arg(folder.path().join("libanyccl_hip.so"));
    compile.arg(format!("-DPLUGIN={:?}", plugin_file("hip")));
    compile.arg(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/ranks/level_one.c"
    ));
    assert!(compile.arg("-ldl").status().unwrap().success());
    let variables = [
        ("TEST_DEVICES", "cpu,hip,cpu"),
        (crate::suspension::ON_LEVEL_ONE, "1"),
        ("ANYCCL_EXECUTOR", "fused"),
        ("ANYCCL_PLUGIN_PATH", folder.path().to_str().unwrap()),
    ];
    let refusal = "suspension::a_graph_whose_links_cannot_move_keeps_every_rank_from_suspending";
    let windows = "one_sided::a_plugin_without_the_extension_leaves_every_rank_without_windows";
    run_with(&variables, &[AVERAGES[0], refusal, windows]);
}

#[test]
fn hip_ranks_have_the_eight_bit_floats_of_gfx942_on_either_executor() {
    let tests = [
        "float8::ranks_of_one_format_reduce_in_it",
        "float8::ranks_of_two_formats_move_them_but_refuse_to_reduce_them",
    ];
    for executor in ["fused", "basic"] {
        let variables = [
            (crate::float8::ON_GFX942, "1"),
            ("ANYCCL_EXECUTOR", executor),
        ];
        run_with(&variables, &tests);
    }
}
