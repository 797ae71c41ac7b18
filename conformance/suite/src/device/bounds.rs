//! Checks that go to the bounds on flags, operations, streams, events and allocations.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyccl_plugin_api::Device;
use anyccl_plugin_api::abi::{
    CONTEXT_ALLOCATIONS, Flag, MAX_EVENTS, MAX_FLAGS, MAX_STREAMS, MAX_WAITING_STREAMS, MemoryKind,
    STREAM_DEPTH,
};
use bytemuck::pod_read_unaligned;

use super::case::sum;
use super::limits::{limits, require_mapping};
use super::rig::{DEFAULT, Rig, Word};
use super::{PluginFile, tables};
use crate::compare::{assert_bits, assert_elements, assert_is};
use crate::options::options;
use crate::pages::Pages;
use crate::rule::rules;
use crate::wait::{A_WHILE, eventually};

rules! { Bounds;
    1 Rig(every_flag_of_a_call_is_stored) "`write_flags` stores up to `MAX_FLAGS` flags in order, be their values higher or lower than before.";
    2 Rig(every_flag_of_a_call_holds_the_stream) "Each of up to `MAX_FLAGS` flags holds the stream, and is read in its turn, not when the call is made.";
    3 Rig(a_held_stream_takes_its_depth) "A held stream takes `STREAM_DEPTH` operations of any kind, and no call blocks.";
    4 Rig(a_full_stream_loses_nothing) "Past `STREAM_DEPTH` a call may block, but thousands of waits and other operations all run, in order.";
    5 Rig(waiting_streams_advance_in_any_order) "`MAX_WAITING_STREAMS` streams fork from one event, wait at once, end in any order, and join. With `fused`, two do, and with `limits`, as many as it states.";
    6 Rig(many_streams_and_events_live_at_once) "The streams of a communicator, and the events of many, live at once.";
    7 Rig(many_allocations_live_at_once) "`CONTEXT_ALLOCATIONS` allocations of each kind live at once, and each keeps its own contents.";
    8 Rig(many_mappings_live_at_once) "`CONTEXT_ALLOCATIONS` ranges from `map_host` live at once, a large one among them, and each is reached at its end.";
}

fn every_flag_of_a_call_is_stored(device: &PluginFile, rig: &Rig) {
    let stream = rig.stream();
    let (words, done) = (rig.words(MAX_FLAGS + 1), rig.word());
    let mut expected = vec![0; words.len()];
    let store = |mut flags: Vec<Flag>| {
        let round = done.get() + 1;
        // SAFETY: the rig owns the stream and the words.
        unsafe { device.write_flags(stream, &flags) }.unwrap();
        // The array was only lent.
        flags.fill(words[MAX_FLAGS].at(1));
        // SAFETY: the rig owns the stream and the word.
        unsafe { device.write_flags(stream, &[done.at(round)]) }.unwrap();
        done.reaches(round, "a stream did not store its flags");
        Vec::from_iter(words.iter().map(|word| word.get()))
    };
    for count in 1..=MAX_FLAGS {
        for (index, value) in expected[..count].iter_mut().enumerate() {
            *value = scattered(count * MAX_FLAGS + index);
        }
        let flags = (0..count).map(|index| words[index].at(expected[index]));
        let what = format_args!("the words after one call with {count} flags");
        assert_elements(what, &store(flags.collect()), &expected);

        let found = store((1..=count as u64).map(|n| words[0].at(n)).collect())[0];
        let what = format_args!("a word that one call set to each of 1 to {count}");
        assert_is(what, found, count as u64);
    }
}

fn every_flag_of_a_call_holds_the_stream(device: &PluginFile, rig: &Rig) {
    let stream = rig.stream();
    let words = rig.words(MAX_FLAGS);
    let [gate, before, after] = [(); 3].map(|()| rig.word());
    // The flag at `late` is high enough when the call is made, and falls before its turn.
    let check = |count: usize, late: usize, watch: Duration| {
        let round = after.get() + 1;
        let value = |index| scattered(round as usize * MAX_FLAGS + index);
        (0..count).for_each(|index| words[index].set(value(index)));
        let mut flags = Vec::from_iter((0..count).map(|index| words[index].at(value(index))));
        // SAFETY: the rig owns the stream and the words.
        unsafe {
            device.wait_flags(stream, &[gate.at(round)]).unwrap();
            device.write_flags(stream, &[before.at(round)]).unwrap();
            device.wait_flags(stream, &flags).unwrap();
            // The array was only lent.
            flags.fill(gate.at(0));
            device.write_flags(stream, &[after.at(round)]).unwrap();
        }
        // An earlier flag of the same call holds the stream meanwhile, if there is one.
        if late > 0 {
            words[0].set(0);
            gate.set(round);
            before.reaches(round, "the work before a wait did not run");
            std::thread::sleep(watch / 4);
        }
        words[late].set(value(late) - 1);
        words[0].set(value(0) - u64::from(late == 0));
        gate.set(round);
        before.reaches(round, "the work before a wait did not run");
        std::thread::sleep(watch);
        assert!(
            after.get() < round,
            "the stream passed flag {late} of {count}, whose word is {:#x}, not {:#x} or more",
            words[late].get(),
            value(late),
        );
        words[late].set(value(late));
        let stayed = format!("the stream stayed held after all of {count} flags were reached");
        after.reaches(round, &stayed);
    };
    for late in 0..MAX_FLAGS {
        check(MAX_FLAGS, late, A_WHILE / 10);
        check(late + 1, late, A_WHILE / 10);
    }
    for late in [0, MAX_FLAGS - 1] {
        check(MAX_FLAGS, late, A_WHILE);
    }
}

fn a_held_stream_takes_its_depth(device: &PluginFile, rig: &Rig) {
    let (stream, event) = (rig.stream(), rig.event());
    let [gate, done, open] = [(); 3].map(|()| rig.word());
    let memory = rig.memory(16);
    let double = sum(1, &[memory; 2], memory + 8);
    let flags = [open.at(0); MAX_FLAGS];
    // SAFETY: the rig owns the stream, the event, the words and the memory.
    let kinds: [(_, _, &(dyn Fn() -> _ + Sync)); 8] = unsafe {
        [
            ("copy", 1, &|| device.copy(stream, memory + 8, memory, 8)),
            ("reduce", 1, &|| device.reduce(stream, &double)),
            ("write_flags", 1, &|| {
                device.write_flags(stream, &flags[..1])
            }),
            ("wait_flags", 1, &|| device.wait_flags(stream, &flags[..1])),
            ("write_flags", MAX_FLAGS, &|| {
                device.write_flags(stream, &flags)
            }),
            ("wait_flags", MAX_FLAGS, &|| {
                device.wait_flags(stream, &flags)
            }),
            ("event_record", 1, &|| device.event_record(event, stream)),
            ("event_wait", 1, &|| device.event_wait(event, stream)),
        ]
    };
    for (round, (name, weight, enqueue)) in (1..).zip(kinds) {
        let calls = (STREAM_DEPTH - 2) / weight;
        std::thread::scope(|scope| {
            // SAFETY: the rig owns the stream and the words.
            let caller = scope.spawn(|| unsafe {
                device.wait_flags(stream, &[gate.at(round)]).unwrap();
                (0..calls).for_each(|_| enqueue().unwrap());
                device.write_flags(stream, &[done.at(round)]).unwrap();
            });
            let what = format!("{calls} calls of `{name}` return, behind a wait");
            eventually(&what, || caller.is_finished());
        });
        assert_is("a flag behind a held wait", done.get(), round - 1);
        gate.set(round);
        done.reaches(round, "a stream that was full did not run to its end");
        // SAFETY: the rig owns the stream.
        unsafe { device.stream_synchronize(stream) }.unwrap();
    }
}

fn a_full_stream_loses_nothing(device: &PluginFile, rig: &Rig) {
    const ROUNDS: u64 = 8 * STREAM_DEPTH as u64 + 1;
    let stream = rig.stream();
    let [gate, done] = [(); 2].map(|()| rig.word());
    let memory = rig.memory(24);
    let [total, copied, one] = [0, 8, 16].map(|offset| memory + offset);
    rig.upload(memory, bytemuck::cast_slice(&[0u64, 0, 1]));
    let increment = sum(1, &[copied, one], total);
    let enqueued = AtomicUsize::new(0);
    std::thread::scope(|scope| {
        let caller = scope.spawn(|| {
            for round in 1..=ROUNDS {
                let waits = [gate.at(1), done.at(round - 1)];
                // SAFETY: the rig owns the stream, the words and the memory.
                unsafe {
                    device.wait_flags(stream, &waits).unwrap();
                    device.copy(stream, copied, total, 8).unwrap();
                    device.reduce(stream, &increment).unwrap();
                    device.write_flags(stream, &[done.at(round)]).unwrap();
                }
                enqueued.fetch_add(1, Relaxed);
            }
        });
        // The stream stays held until it has taken all that it will.
        let mut seen = 0;
        while !caller.is_finished() {
            std::thread::sleep(A_WHILE);
            let now = enqueued.load(Relaxed);
            if std::mem::replace(&mut seen, now) == now && now > 0 {
                break;
            }
        }
        assert_is("a flag behind a held wait", done.get(), 0);
        gate.set(1);
        // The deadline starts anew with each round.
        for round in 1..=ROUNDS {
            done.reaches(round, "a stream that was full did not run to its end");
        }
    });
    let found = pod_read_unaligned(&rig.download(total, 8));
    assert_is("the count of the rounds that ran in order", found, ROUNDS);
}

/// How many streams the core lets wait at once on this device.
fn waiting_streams() -> usize {
    // One launch runs all of a group's sends and receives.
    match limits().waiting_streams {
        _ if !tables().fused.is_null() => 2,
        0 => MAX_WAITING_STREAMS,
        limit => MAX_WAITING_STREAMS.min(limit as usize),
    }
}

/// The basic executor does this for an all-to-all, with a stream for each peer and direction.
fn waiting_streams_advance_in_any_order(device: &PluginFile, rig: &Rig) {
    let count = waiting_streams();
    let streams = Vec::from_iter((0..count).map(|_| rig.stream()));
    let (first, others) = (streams[0], &streams[1..]);
    let [gates, started, ended] = [(); 3].map(|()| rig.words(count));
    let [fork, joined] = [(); 2].map(|()| rig.word());
    let event = rig.event();
    let backwards = Vec::from_iter((0..count).rev());
    let odd_ones_first = (1..count).step_by(2).chain((0..count).step_by(2));
    let orders = [backwards, odd_ones_first.collect(), (0..count).collect()];
    for (round, order) in (1..).zip(orders) {
        // SAFETY: the rig owns the streams, the event and the words.
        unsafe {
            device.wait_flags(first, &[fork.at(round)]).unwrap();
            device.event_record(event, first).unwrap();
            for &stream in others {
                device.event_wait(event, stream).unwrap();
            }
            for (index, &stream) in streams.iter().enumerate() {
                let flag = |words: &[Word]| [words[index].at(round)];
                device.write_flags(stream, &flag(&started)).unwrap();
                device.wait_flags(stream, &flag(&gates)).unwrap();
                device.write_flags(stream, &flag(&ended)).unwrap();
            }
            for &stream in others {
                device.event_record(event, stream).unwrap();
                device.event_wait(event, first).unwrap();
            }
            device.write_flags(first, &[joined.at(round)]).unwrap();
        }
        std::thread::sleep(A_WHILE);
        for (index, word) in started.iter().enumerate() {
            let is_held = word.get() < round;
            assert!(is_held, "stream {index} passed an event too early");
        }
        fork.set(round);
        for (released, index) in order.into_iter().enumerate() {
            if released == count - 1 {
                joined.stays(round - 1, "a stream passed an event too early");
            }
            let is_held = ended[index].get() < round;
            assert!(is_held, "stream {index} passed a flag that was too low");
            gates[index].set(round);
            let waiting = count - 1 - released;
            let stalled = format!(
                "stream {index} of {count} stalled while {waiting} others waited, as if they shared \
                 a hardware queue"
            );
            ended[index].reaches(round, &stalled);
        }
        joined.reaches(round, "a stream stayed held after its events were reached");
    }
}

fn many_streams_and_events_live_at_once(device: &PluginFile, rig: &Rig) {
    // Beside those that wait, the core has the same few streams on any device.
    let count = MAX_STREAMS + 1 - (MAX_WAITING_STREAMS - waiting_streams());
    let streams = Vec::from_iter((0..count).map(|_| rig.stream()));
    let words = rig.words(count);
    let events = Vec::from_iter((0..32 * MAX_EVENTS).map(|_| rig.event()));
    let gate = rig.word();
    for (index, (&stream, word)) in streams.iter().zip(&words).enumerate() {
        // SAFETY: the rig owns the stream and the word.
        unsafe { device.write_flags(stream, &[word.at(1)]) }.unwrap();
        word.reaches(1, &format!("stream {index} of {count} did not run"));
    }

    let (early, late) = events.split_at(events.len() / 2);
    // SAFETY: the rig owns the events.
    let is_reached = |&event: &_| unsafe { device.event_query(event) }.unwrap();
    // SAFETY: the rig owns the stream and the events.
    let record = |&event: &_| unsafe { device.event_record(event, streams[0]) }.unwrap();
    early.iter().for_each(record);
    // SAFETY: the rig owns the stream and the word.
    unsafe { device.wait_flags(streams[0], &[gate.at(1)]) }.unwrap();
    late.iter().for_each(record);
    eventually("the events before a wait are reached", || {
        early.iter().all(is_reached)
    });
    if let Some(index) = late.iter().position(is_reached) {
        panic!("event {index} behind a wait was reached in a held stream");
    }
    gate.set(1);
    eventually("every event is reached", || late.iter().all(is_reached));
}

fn many_allocations_live_at_once(device: &PluginFile, rig: &Rig) {
    // The two that `exchange` takes count too.
    for kind in [MemoryKind::Device, MemoryKind::Host] {
        let own = Rig::new(device);
        let all = (0..CONTEXT_ALLOCATIONS - 2).map(|index| {
            let refused = |error| panic!("allocation {index} was refused: {error}");
            own.try_alloc(kind, 4096).unwrap_or_else(refused).device + 4088
        });
        exchange(device, rig, &Vec::from_iter(all), "allocation");
    }
}

fn many_mappings_live_at_once(device: &PluginFile, rig: &Rig) {
    require_mapping();
    let sizes = std::iter::repeat_n(1, CONTEXT_ALLOCATIONS - 1).chain([options().large()]);
    let mut all = Vec::from_iter(sizes.map(Pages::new));
    let ends = all.iter().enumerate().map(|(index, pages)| {
        // SAFETY: the pages stay until they are unmapped, or until the process ends at a failure.
        let start = unsafe { device.map_host(pages.address() as _, pages.bytes as u64) };
        let start = start.unwrap_or_else(|error| panic!("mapping {index} was refused: {error}"));
        start + pages.bytes as u64 - 8
    });
    exchange(device, rig, &Vec::from_iter(ends), "mapping");
    for (index, pages) in all.iter_mut().enumerate() {
        let found = pod_read_unaligned(pages.part(pages.bytes - 8, 8));
        let what = format_args!("on the host, the last word of mapping {index}");
        assert_bits(what, found, scattered(index));
        // SAFETY: the stream is done with the pages.
        unsafe { device.unmap_host(pages.address() as _) }.unwrap();
    }
}

/// Copies a word of its own to each address, and then all of them back.
fn exchange(device: &PluginFile, rig: &Rig, addresses: &[u64], what: &str) {
    let values = Vec::from_iter((0..addresses.len()).map(scattered));
    let bytes = size_of_val(&values[..]);
    let sent = rig.memory(2 * bytes);
    let returned = sent + bytes as u64;
    rig.upload(sent, bytemuck::cast_slice(&values));
    let each = || (0..).step_by(8).zip(addresses);
    // SAFETY: the caller's memory and the rig's outlive the download, which waits for the stream.
    unsafe {
        each().for_each(|(at, &own)| device.copy(DEFAULT, own, sent + at, 8).unwrap());
        each().for_each(|(at, &own)| device.copy(DEFAULT, returned + at, own, 8).unwrap());
    }
    let found = bytemuck::pod_collect_to_vec(&rig.download(returned, bytes));
    assert_elements(format_args!("a word of each {what}"), &found, &values);
}

/// Values in no order, which use both halves of a flag, and are neither zero nor `FLAG_RELEASED`.
fn scattered(seed: usize) -> u64 {
    (seed as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 3 | 2
}
