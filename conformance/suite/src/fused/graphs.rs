//! Capture and replay.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use anyccl_conformance::graph::{Graph, Mode, loaded_runtime};
use anyccl_plugin_api::abi::{Callback, FEATURE_CAPTURES_WAITS, FLAG_RELEASED, Stream};
use anyccl_plugin_api::{Device, Graphs};

use super::links::{relay, relay_sizes};
use super::waiting::use_everything_that_must_not_wait;
use super::work::{Arena, pattern};
use crate::compare::assert_is;
use crate::device::{PluginFile, Rig};
use crate::outcome::skip;
use crate::plugin::require_feature;
use crate::rule::rules;
use crate::wait::{A_WHILE, eventually};

rules! { Graphs;
    1 Arena(replays_mix_with_eager_launches_and_see_fresh_data) "A captured launch can be replayed between other launches, and sees fresh data.";
    2 Rig(a_callback_runs_when_its_graph_is_gone) "`capture_id` tells a capture, and what `retain` got is called once, when the graph is gone.";
    3 Arena(a_replay_is_ordered_against_work_outside_its_graph) "`wait_on_replay` and `record_on_replay` order a replay against work outside its graph.";
    4 Arena(no_call_disturbs_a_capture) "No call disturbs a capture on another stream or thread.";
    5 Rig(a_captured_wait_holds_each_replay) "With `FEATURE_CAPTURES_WAITS`, a captured `wait_flags` holds each replay.";
    6 Arena(events_fork_and_join_a_capture) "An event forks and joins streams in one capture after another, even from a stream that has no work yet.";
}

fn replays_mix_with_eager_launches_and_see_fresh_data(arena: &Arena) {
    let (gpu, rig) = (arena.device, &arena.rig);
    let stream = rig.stream();
    for pairs in relay_sizes(gpu) {
        let (work, input, output) = relay(arena, arena.health(), pairs);
        let (other, ..) = relay(arena, arena.health(), pairs);
        let graph = capture(gpu, stream, || work.launch(gpu, stream).unwrap());
        for round in 0..4 {
            let values = pattern(round, 9 * pairs);
            arena.write(input, &values);
            // This would overwrite the graph's program if it could take its buffer.
            other.launch(gpu, stream).unwrap();
            match round {
                2 => work.launch(gpu, stream).unwrap(),
                // SAFETY: the stream is live, and the arena outlives its work.
                _ => unsafe { graph.replay(stream) },
            }
            // SAFETY: the stream is live.
            unsafe { gpu.stream_synchronize(stream) }.unwrap();
            arena.assert_holds("the output", output, &values);
        }
    }
}

fn a_callback_runs_when_its_graph_is_gone(gpu: &PluginFile, rig: &Rig) {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    unsafe extern "C" fn function(_: *mut c_void) {
        CALLS.fetch_add(1, SeqCst);
    }
    let (stream, data) = (rig.stream(), null_mut());
    // SAFETY: the stream is live, and the callback uses only a static.
    unsafe {
        assert_is(
            "before a capture, `capture_id`",
            gpu.capture_id(stream).unwrap(),
            0,
        );
        let graph = capture(gpu, stream, || {
            assert!(
                gpu.capture_id(stream).unwrap() != 0,
                "in a capture, `capture_id` is 0"
            );
            assert_is(
                "another stream's `capture_id`",
                gpu.capture_id(Stream(0)).unwrap(),
                0,
            );
            gpu.retain(stream, Callback { function, data }).unwrap();
        });
        graph.replay(stream);
        gpu.stream_synchronize(stream).unwrap();
        assert!(
            CALLS.load(SeqCst) == 0,
            "the callback ran while the graph lived"
        );
    }
    eventually("the callback runs", || CALLS.load(SeqCst) == 1);
}

fn a_replay_is_ordered_against_work_outside_its_graph(arena: &Arena) {
    let (gpu, rig) = (arena.device, &arena.rig);
    let captured = rig.stream();
    let outside = rig.stream();
    let before = rig.event();
    let after = rig.event();
    let gate = rig.word();
    let (work, ..) = relay(arena, arena.health(), 1);
    // SAFETY: the streams and events are live, and the arena outlives their work.
    unsafe {
        let graph = capture(gpu, captured, || {
            gpu.wait_on_replay(before, captured).unwrap();
            work.launch(gpu, captured).unwrap();
            gpu.record_on_replay(after, captured).unwrap();
        });
        // A replay that does not wait must have time to end, on a slow device too.
        let start = std::time::Instant::now();
        graph.replay(captured);
        gpu.stream_synchronize(captured).unwrap();
        let patience = A_WHILE + 3 * start.elapsed();
        gpu.wait_flags(outside, &[gate.at(FLAG_RELEASED)]).unwrap();
        gpu.event_record(before, outside).unwrap();
        graph.replay(captured);
        std::thread::sleep(patience);
        let early = gpu.event_query(after);
        gate.set(FLAG_RELEASED);
        assert!(
            !early.unwrap(),
            "the replay passed an event that was not reached"
        );
        eventually("the replay ends", || gpu.event_query(after).unwrap());
    }
}

fn a_captured_wait_holds_each_replay(gpu: &PluginFile, rig: &Rig) {
    require_feature(FEATURE_CAPTURES_WAITS, "FEATURE_CAPTURES_WAITS");
    let stream = rig.stream();
    let end = rig.event();
    let gate = rig.word();
    // SAFETY: the rig keeps the stream, the event and the word until their work is done.
    unsafe {
        let graph = capture(gpu, stream, || {
            gpu.wait_flags(stream, &[gate.at(1)]).unwrap()
        });
        for _ in 0..2 {
            gate.set(0);
            graph.replay(stream);
            gpu.event_record(end, stream).unwrap();
            std::thread::sleep(A_WHILE);
            let early = gpu.event_query(end);
            gate.set(1);
            assert!(!early.unwrap(), "the replay passed its flag");
            eventually("the replay ends", || gpu.event_query(end).unwrap());
        }
    }
}

fn events_fork_and_join_a_capture(arena: &Arena) {
    let (gpu, rig) = (arena.device, &arena.rig);
    let [origin, first, second] = [(); 3].map(|()| rig.stream());
    let event = rig.event();
    let (work, input, output) = relay(arena, arena.health(), 1);
    // SAFETY: the streams and the event are live, and the arena outlives their work.
    unsafe {
        let follow = |before, after| {
            gpu.event_record(event, before).unwrap();
            gpu.event_wait(event, after).unwrap();
        };
        for round in 0..2 {
            let graph = capture(gpu, origin, || {
                follow(origin, first);
                follow(first, second);
                work.launch(gpu, second).unwrap();
                follow(second, first);
                follow(first, origin);
            });
            let values = pattern(round, 9);
            arena.write(input, &values);
            graph.replay(origin);
            gpu.stream_synchronize(origin).unwrap();
            arena.assert_holds("a replay's output", output, &values);
        }
    }
}

fn no_call_disturbs_a_capture(arena: &Arena) {
    let (gpu, rig) = (arena.device, &arena.rig);
    let stream = rig.stream();
    let use_all = || use_everything_that_must_not_wait(arena)();
    // Ending a capture fails if anything has disturbed it.
    capture(gpu, stream, || {
        use_all();
        std::thread::scope(|scope| scope.spawn(use_all).join().unwrap());
    });
}

pub(super) fn capture(gpu: &PluginFile, stream: Stream, record: impl FnOnce()) -> Graph {
    let Some(runtime) = loaded_runtime() else {
        skip("the suite captures through CUDA or HIP, and the plugin has loaded neither");
    };
    gpu.make_current().unwrap();
    // SAFETY: every rule passes a live stream.
    unsafe { Graph::capture(runtime, stream, Mode::Global, record) }
}
