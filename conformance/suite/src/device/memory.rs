//! Checks of memory and `copy`.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use anyccl_plugin_api::Device;
use anyccl_plugin_api::abi::{Allocation, DEVICE_IS_HOST, DataType, MemoryKind};
use anyccl_process::Pages;

use super::PluginFile;
use super::case::sum;
use super::rig::{DEFAULT, Rig, Word};
use crate::compare::{assert_bits, assert_elements};
use crate::options::options;
use crate::outcome::{Kind, LOWER_HUGE, skip};
use crate::pages::pattern;
use crate::rule::rules;
use crate::usage::{LEAK_BYTES, assert_no_leak, need_memory};

rules! { Memory;
    1 Rig(allocations_are_aligned_and_distinct) "Allocations of both kinds are aligned, and each keeps its own contents.";
    2 Device(an_impossible_allocation_is_an_error) "A size that no machine has is refused with a reason, and the device still works.";
    3 Rig(copies_of_any_length_and_alignment_stay_in_bounds) "A copy within or between the kinds of memory moves exactly its bytes.";
    4 Device(mapped_host_memory_carries_data_and_flags) "After `map_host`, a stream reads, writes, waits and signals through the caller's own pages.";
    5 Rig(empty_work_writes_nothing) "A copy of no bytes and a reduction of no elements succeed, and write nothing.";
    6 Device(huge_work_reaches_every_byte) "A huge copy and a huge reduction are right at both ends, and around 2 and 4 GiB.";
    7 Device(nothing_leaks) "Memory, streams, events and contexts that are released are given back.";
}

const KINDS: [MemoryKind; 2] = [MemoryKind::Device, MemoryKind::Host];

fn name(kind: MemoryKind) -> &'static str {
    ["device", "host"][kind as usize]
}

fn allocations_are_aligned_and_distinct(_: &PluginFile, rig: &Rig) {
    let mut filled = Vec::new();
    for kind in KINDS {
        for bytes in [1, 255, 4097, (3 << 20) + 1] {
            let allocation = rig.alloc(kind, bytes);
            let reachable = kind == MemoryKind::Device || allocation.host != 0;
            let aligned = (allocation.device | allocation.host).is_multiple_of(256);
            let sound = reachable && aligned && allocation.bytes >= bytes as u64;
            let Allocation {
                device,
                host,
                bytes: size,
            } = allocation;
            assert!(
                sound,
                "{bytes} bytes of {} memory gave {size} bytes at {device:#x}, and {host:#x} on the host",
                name(kind)
            );
            let data = pattern(bytes, filled.len());
            rig.upload(allocation.device, &data);
            filled.push((allocation, data));
        }
    }
    for (allocation, data) in filled {
        let what = format_args!("the allocation at {:#x}", allocation.device);
        assert_elements(what, &rig.download(allocation.device, data.len()), &data);
    }
}

fn an_impossible_allocation_is_an_error(device: &PluginFile) {
    for kind in KINDS {
        for bytes in [1 << 60, u64::MAX] {
            let refused = device.alloc(kind, bytes).is_err();
            assert!(refused, "it claims to have allocated {bytes} bytes");
        }
        Rig::new(device).alloc(kind, 1);
    }
}

fn copies_of_any_length_and_alignment_stay_in_bounds(device: &PluginFile, rig: &Rig) {
    const LONGEST: usize = (1 << 20) + 3;
    let [sources, destinations] = [KINDS; 2].map(|all| all.map(|k| rig.alloc(k, LONGEST + 256)));
    for (source, destination) in sources.iter().flat_map(|s| destinations.map(|d| (s, d))) {
        for bytes in (1..=17).chain([31, 32, 33, 64, 65, 4096, 70_001, LONGEST]) {
            for (from, to) in [(0, 64), (1, 64), (16, 67), (5, 77)] {
                let data = pattern(bytes + 256, from);
                let mut expected = vec![0xff; data.len()];
                rig.upload(source.device, &data);
                rig.upload(destination.device, &expected);
                let range = (destination.device + to as u64, source.device + from as u64);
                // SAFETY: both ranges lie in the rig's allocations.
                unsafe { device.copy(DEFAULT, range.0, range.1, bytes as u64) }.expect("copy");
                expected[to..][..bytes].copy_from_slice(&data[from..][..bytes]);
                let what = format_args!("after copying {bytes} bytes from offset {from} to {to}");
                assert_elements(
                    what,
                    &rig.download(destination.device, data.len()),
                    &expected,
                );
            }
        }
    }
}

fn mapped_host_memory_carries_data_and_flags(device: &PluginFile) {
    super::limits::require_mapping();
    let pages = ManuallyDrop::new(Pages::new(1).unwrap());
    let (page, bytes) = pages.extent();
    let page = page as *mut c_void;
    // SAFETY: the page stays until `unmap_host`, and for good if the check fails.
    let address = unsafe { device.map_host(page, bytes) }.expect("map_host");
    let [go, done, input, output] = [0, 1, 2, 3].map(|index| Word {
        // SAFETY: the word lies in the page, and is not used after it is unmapped.
        host: unsafe { AtomicU64::from_ptr(page.cast::<u64>().add(index)) },
        address: address + 8 * index as u64,
    });

    let rig = Rig::new(device);
    let stream = rig.stream();
    let staging = rig.memory(8);
    // SAFETY: the rig and the page outlive the work.
    let enqueued = unsafe {
        [
            device.wait_flags(stream, &[go.at(1)]),
            device.copy(stream, staging, input.address, 8),
            device.copy(stream, output.address, staging, 8),
            device.write_flags(stream, &[done.at(1)]),
        ]
    };
    input.set(0x0123_4567_89ab_cdef);
    go.set(1);
    enqueued.into_iter().for_each(Result::unwrap);
    done.reaches(1, "a flag in mapped memory was not seen, or not written");
    assert_bits(
        "a word copied through mapped memory",
        output.get(),
        input.get(),
    );
    drop(rig);

    // SAFETY: the stream is done, and nothing else uses the page.
    unsafe { device.unmap_host(page) }.expect("unmap_host");
    drop(ManuallyDrop::into_inner(pages));
}

fn empty_work_writes_nothing(device: &PluginFile, rig: &Rig) {
    let start = rig.memory(512);
    let data = pattern(512, 0);
    rig.upload(start, &data);
    let nothing = sum(0, &[start, start + 128], start + 256);
    // SAFETY: the rig owns the memory.
    unsafe {
        device.copy(DEFAULT, start + 256, start, 0).unwrap();
        device.reduce(DEFAULT, &nothing).unwrap();
    }
    assert_elements("after empty work", &rig.download(start, 512), &data);
}

fn huge_work_reaches_every_byte(device: &PluginFile) {
    const WINDOW: usize = 4096;
    let bytes = options().huge(Kind::Device) + 3;
    if device.properties().unwrap().flags & DEVICE_IS_HOST != 0 {
        need_memory(2 * bytes);
    }
    let rig = Rig::new(device);
    let [a, b] = [(); 2].map(|()| rig.try_alloc(MemoryKind::Device, bytes + WINDOW));
    let too_huge = |error| skip(format!("{LOWER_HUGE}: {error}"));
    let [a, b] = [a, b].map(|allocation| allocation.unwrap_or_else(too_huge).device);
    let starts = [
        0,
        (1 << 31) - WINDOW / 2,
        (1 << 32) - WINDOW / 2,
        bytes / 2,
        bytes - WINDOW,
    ];
    let check = |what: &str, factor: u8| {
        for start in starts.into_iter().filter(|start| start + WINDOW <= bytes) {
            let expected = pattern(WINDOW, start).into_iter();
            let found = rig.download(b + start as u64, WINDOW);
            let expected = Vec::from_iter(expected.map(|x| x.wrapping_mul(factor)));
            let what = format_args!("a {what} of {bytes} bytes, from byte {start} on");
            assert_elements(what, &found, &expected);
        }
        let what = format_args!("past the end of a {what} of {bytes} bytes");
        assert_elements(
            what,
            &rig.download(b + bytes as u64, WINDOW),
            &[0xff; WINDOW],
        );
    };

    // Whole periods of the pattern, which then double on the device.
    let mut filled = 251 << 10;
    rig.upload(a, &pattern(filled, 0));
    rig.upload(b + bytes as u64, &[0xff; WINDOW]);
    let mut double = sum(bytes, &[a, b], b);
    double.arithmetic.data_type = DataType::U8;
    // SAFETY: the rig owns the memory.
    unsafe {
        while filled < bytes {
            let more = filled.min(bytes - filled);
            device
                .copy(DEFAULT, a + filled as u64, a, more as u64)
                .unwrap();
            filled += more;
        }
        device.copy(DEFAULT, b, a, bytes as u64).unwrap();
        check("copy", 1);
        device.reduce(DEFAULT, &double).unwrap();
        check("reduction", 2);
    }
}

fn nothing_leaks(device: &PluginFile) {
    let data = pattern(LEAK_BYTES, 0);
    let cycle = |device| {
        let rig = Rig::new(device);
        let stream = rig.stream();
        let event = rig.event();
        let done = rig.word();
        for kind in KINDS {
            rig.upload(rig.alloc(kind, data.len()).device, &data);
        }
        // SAFETY: the rig owns the stream, the event and the word.
        unsafe {
            Device::write_flags(device, stream, &[done.at(1)]).unwrap();
            Device::event_record(device, event, stream).unwrap();
        }
    };
    assert_no_leak("allocating and freeing", || cycle(device));
    assert_no_leak("opening and closing", || drop(super::open()));

    // The host cannot count a device's own memory, so this takes more in all than any has.
    let bytes = options().huge(Kind::Device) / 4;
    let start = Instant::now();
    for round in (0..400).take_while(|_| start.elapsed() < Duration::from_secs(2)) {
        if let Err(error) = Rig::new(device).try_alloc(MemoryKind::Device, bytes) {
            return assert!(
                round == 0,
                "{round} allocations that were freed leaked: {error}"
            );
        }
    }
}
