//! What our GPU plugins refuse, although the ABI does not ask them to. The test program supplies
//! `open`.

use std::ffi::c_void;
use std::ptr::null_mut;

use anyccl_plugin_api::abi::{Callback, MemoryKind, STATUS_INVALID, Stream};
use anyccl_plugin_api::{Device, DmaBuf, Graphs, Ipc};
use anyccl_suite::device::take_turn;
use anyccl_suite::fused::{Arena, Work, local};

use crate::open;

#[test]
#[ignore = "needs a GPU"]
fn a_malformed_submission_is_refused() {
    type Damage = fn(&mut Work);
    let cases: [(&str, Damage); 6] = [
        ("no lanes", |work| work.lanes.clear()),
        ("1 steps, but refers to 2", |work| {
            work.loops[0].step_count = 2
        }),
        ("9 sources", |work| work.steps[0].source_count = 9),
        ("another lane", |work| work.lanes[0].end_count = 0),
        ("the other way", |work| work.ends[0].flags = 0),
        ("smaller slots", |work| work.steps[0].count = 33),
    ];
    let (_turn, gpu) = (take_turn(), open());
    let arena = Arena::new(&gpu);
    for (complaint, damage) in cases {
        let mut work = Work::new(arena.health(), 1);
        let to = work.sender(arena.link(MemoryKind::Host, 128));
        work.step(1, &[local(arena.buffer(&[7], 0), 0)], &[to]);
        damage(&mut work);
        let error = work.launch(&gpu, Stream(0)).unwrap_err();
        assert_eq!(error.status, STATUS_INVALID);
        assert!(error.message.contains(complaint), "{error}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn only_device_memory_is_exported() {
    let (_turn, gpu) = (take_turn(), open());
    let memory = Arena::new(&gpu);
    let empty = gpu.export(memory.buffer(&[0], 0), 0).unwrap_err();
    assert_eq!(empty.status, STATUS_INVALID);
    let ordinary = [0u8; 8192];
    let error = gpu.export(ordinary.as_ptr() as u64, 8192).unwrap_err();
    assert!(error.message.contains("takes device memory"), "{error}");
}

#[test]
#[ignore = "needs a GPU"]
fn memory_that_is_released_and_a_stream_outside_a_capture_are_refused() {
    unsafe extern "C" fn function(_: *mut c_void) {}
    let (_turn, gpu) = (take_turn(), open());
    let (shared, handle) = gpu.share(1).unwrap();
    let stream = gpu.stream_create().unwrap();
    let data = null_mut();
    // SAFETY: no work uses the memory or the stream.
    unsafe {
        gpu.release(shared).unwrap();
        assert!(gpu.attach(&handle).is_err());
        assert!(gpu.retain(stream, Callback { function, data }).is_err());
        gpu.stream_destroy(stream).unwrap();
    }
}
