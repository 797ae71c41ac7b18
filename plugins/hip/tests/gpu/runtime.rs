//! Living with HIP's own ways.

use anyccl_conformance::graph::{Graph, Mode, runtime};
use anyccl_plugin_api::abi::{Flag, MemoryKind};
use anyccl_plugin_api::{Device, Ipc};
use anyccl_suite::device::take_turn;
use anyccl_suite::eventually;
use anyccl_suite::fused::{Arena, pattern};

use crate::{Gpu, PLUGIN, open, open_number};

#[test]
#[ignore = "needs a GPU"]
fn more_streams_than_hardware_queues_wait_for_each_other() {
    let (_turn, gpu) = (take_turn(), open());
    let arena = Arena::new(&gpu);
    let address = arena.take(MemoryKind::Host, 8);
    let streams = [(); 7].map(|()| gpu.stream_create().unwrap());
    let flag = |value| [Flag { address, value }];
    // SAFETY: the streams are live, and the arena outlives their work.
    unsafe {
        // Each waits for the one that is filled after it.
        for (value, &stream) in streams.iter().enumerate().rev() {
            gpu.wait_flags(stream, &flag(value as u64)).unwrap();
            gpu.write_flags(stream, &flag(value as u64 + 1)).unwrap();
        }
        eventually("the last stream runs", || {
            (address as *const u64).read_volatile() == 7
        });
        for stream in streams {
            gpu.stream_synchronize(stream).unwrap();
            gpu.stream_destroy(stream).unwrap();
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn asking_about_an_event_of_a_captured_stream_invalidates_nothing() {
    let (_turn, gpu) = (take_turn(), open());
    let stream = gpu.stream_create().unwrap();
    let event = gpu.event_create().unwrap();
    // SAFETY: the stream and the event are live.
    unsafe {
        gpu.event_record(event, stream).unwrap();
        Graph::capture(PLUGIN, stream, Mode::Global, || {
            gpu.event_query(event).unwrap();
        });
        eventually("the event is reached", || gpu.event_query(event).unwrap());
        gpu.event_destroy(event).unwrap();
        gpu.stream_destroy(stream).unwrap();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_application_finds_no_error_of_ours() {
    let (_turn, gpu) = (take_turn(), open());
    let runtime = runtime(PLUGIN);
    // SAFETY: that is the function's type.
    let last_error = unsafe { runtime.get::<extern "C" fn() -> u32>(b"hipGetLastError") };
    assert!(gpu.alloc(MemoryKind::Device, 1 << 60).is_err());
    assert_eq!(last_error.unwrap()(), 0);
}

#[test]
#[ignore = "needs a GPU"]
fn a_second_gpu_attaches_memory_and_is_current_only_when_asked() {
    let (_turn, first) = (take_turn(), open());
    if Gpu::count() == Ok(1) {
        return eprintln!("skipped: there is one GPU");
    }
    let second = open_number(1);
    second.make_current().unwrap();
    let (shared, handle) = first.share(400).unwrap();
    Arena::new(&first).write(shared, &pattern(1, 100));
    assert_eq!(Gpu::current(), Some(1));
    first.make_current().unwrap();
    let reaches = second.reaches(&first.properties().unwrap().id).unwrap();
    // The second time, access is enabled already.
    for _ in (0..2).filter(|_| reaches) {
        let attached = second.attach(&handle).unwrap();
        assert_eq!(Arena::new(&second).read(attached, 100), pattern(1, 100));
        // SAFETY: no work uses the memory.
        unsafe { second.release(attached) }.unwrap();
    }
    assert_eq!(Gpu::current(), Some(0));
    // SAFETY: no work uses the memory.
    unsafe { first.release(shared) }.unwrap();
}
