//! Calls while the GPU waits for the host.

use std::sync::atomic::Ordering::SeqCst;

use anyccl_plugin_api::abi::{Flag, MemoryKind};
use anyccl_plugin_api::{Device, Ipc};

use super::links::{relay, relay_sizes};
use super::work::{Arena, Work, local, pattern};
use crate::compare::assert_elements;
use crate::device;
use crate::pages::Pages;
use crate::rule::rules;
use crate::wait::eventually;

rules! { Fused;
    16 Arena(no_call_waits_for_a_lane_that_waits) "While a lane waits, other calls return and other streams run.";
    17 Arena(queued_submissions_stay_apart) "Launches behind a wait return at once, and each keeps its own submission.";
}

fn no_call_waits_for_a_lane_that_waits(arena: &Arena) {
    let health = arena.health();
    let link = arena.link(MemoryKind::Host, 128);
    let mut work = Work::new(health, 1);
    work.receive(1, link, local(arena.buffer(&[0], 0), 0));

    std::thread::scope(|scope| {
        let mut caller = None;
        arena.run(&[&work], || {
            eventually("the lane waits", || {
                link.control.consumer_wants.load(SeqCst) == 1
            });
            let caller = caller.insert(scope.spawn(|| use_everything_that_must_not_wait(arena)));
            eventually("the calls return", || caller.is_finished());
            health.abort.store(1, SeqCst);
        });
        caller.unwrap().join().unwrap()();
    });
}

fn queued_submissions_stay_apart(arena: &Arena) {
    let (gpu, rig) = (arena.device, &arena.rig);
    let values = pattern(1, 9 * 40);
    let relays: Vec<_> = (0..100).map(|_| relay(arena, arena.health(), 40)).collect();
    let stream = rig.stream();
    let gate = rig.word();
    // A plugin that stages submissions may reuse the buffers of the first pass in the second.
    for value in [1, 2] {
        for &(_, input, output) in &relays {
            arena.write(input, &values);
            arena.write(output, &vec![0; values.len()]);
        }
        // SAFETY: the stream is live, and the arena outlives its work.
        unsafe {
            gpu.wait_flags(stream, &[gate.at(value)]).unwrap();
            let launched = relays.iter().try_for_each(|r| r.0.launch(gpu, stream));
            gate.set(value);
            launched.and(gpu.stream_synchronize(stream)).unwrap();
        }
        for &(_, _, output) in &relays {
            arena.assert_holds("the output", output, &values);
        }
    }
}

/// Returns what undoes it, which may wait.
pub(super) fn use_everything_that_must_not_wait(arena: &Arena) -> impl FnOnce() + Send + use<> {
    let gpu = device::open();
    let stream = gpu.stream_create().unwrap();
    let event = gpu.event_create().unwrap();
    let kinds = [MemoryKind::Device, MemoryKind::Host];
    let [device, host] = kinds.map(|kind| gpu.alloc(kind, 4 << 20).unwrap());
    let shared = (!device::tables().ipc.is_null()).then(|| gpu.share(1).unwrap().0);
    let mut pages = Pages::new(1 << 16);
    let (work, ..) = relay(arena, arena.health(), relay_sizes(&gpu)[2]);
    let flags = (0..300).map(|index| Flag {
        address: host.device + 8 * index,
        value: 1,
    });
    let flags: Vec<_> = flags.collect();
    // SAFETY: the memory, the stream and the event are live until their work is done.
    unsafe {
        let mapped = gpu.map_host(pages.address() as _, 1 << 16).unwrap();
        gpu.write_flags(stream, &flags).unwrap();
        gpu.wait_flags(stream, &flags).unwrap();
        gpu.copy(stream, device.device, host.device, 2400).unwrap();
        gpu.copy(stream, host.device + 2400, device.device, 2400)
            .unwrap();
        gpu.copy(stream, mapped, host.device + 2400, 2400).unwrap();
        work.launch(&gpu, stream).unwrap();
        gpu.event_record(event, stream).unwrap();
        eventually("the work is done", || gpu.event_query(event).unwrap());
        assert_elements(
            "mapped memory",
            pages.part(0, 2400),
            &1u64.to_ne_bytes().repeat(300),
        );
        gpu.event_destroy(event).unwrap();
        gpu.stream_destroy(stream).unwrap();
    }
    // SAFETY: each is released once, and its work is done.
    move || unsafe {
        gpu.unmap_host(pages.address() as _).unwrap();
        shared.inspect(|&address| gpu.release(address).unwrap());
        gpu.free(MemoryKind::Device, &device).unwrap();
        gpu.free(MemoryKind::Host, &host).unwrap();
    }
}
