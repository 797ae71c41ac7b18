//! Checks of streams, flags and events.

use std::time::{Duration, Instant};

use anyccl_plugin_api::abi::{DataType, FLAG_RELEASED, MemoryKind, OPERAND_SCALED};
use anyccl_plugin_api::{Device, Result};

use super::PluginFile;
use super::case::sum;
use super::rig::{DEFAULT, Rig, Word};
use crate::compare::{assert_bits, assert_elements, assert_is};
use crate::options::options;
use crate::outcome::{Kind, skip};
use crate::pages::Pages;
use crate::rule::rules;
use crate::wait::eventually;

rules! { Streams;
    1 Rig(work_runs_in_stream_order) "Each copy and reduction sees all that the earlier ones wrote.";
    2 Rig(a_wait_holds_the_stream_until_every_flag_is_reached) "A wait compares all 64 bits, passes at its value or above, and holds later work until then.";
    3 Rig(flag_released_ends_any_wait) "Raising a flag to `FLAG_RELEASED` lets through every wait for it, whatever the value.";
    4 Rig(flags_order_two_streams) "Two streams advance independently, and a flag carries one's writes to the other.";
    5 Rig(a_scale_address_is_read_when_the_reduction_runs) "The scale is the one in memory when the stream gets there, not when the call was made.";
    6 Rig(an_event_is_reached_when_its_stream_gets_there) "An event starts out reached, and each recording makes it wait for the work before it.";
    7 Rig(an_event_wait_keeps_the_recording_that_it_saw) "A wait for an event holds its stream, even once the event is recorded again and destroyed.";
    8 Device(no_call_waits_for_a_held_stream) "While a stream is held, enqueueing, allocating, mapping, and making streams and events do not wait for it.";
    9 Rig(a_held_stream_leaves_the_default_one_free) "A held stream does not hold the default stream.";
    10 Device(threads_enqueue_side_by_side) "Threads allocate, enqueue and free side by side.";
    11 Device(threads_share_a_stream_and_an_event) "Threads enqueue on one stream, record and query one event, and synchronize, all at once, and no work is lost.";
    12 Plain(subnormals_survive_a_flushing_caller) "Subnormals are kept, though the thread that opens the device and enqueues flushes them to zero.";
}

fn work_runs_in_stream_order(device: &PluginFile, rig: &Rig) {
    const COUNT: usize = 10_000;
    const ROUNDS: u32 = 30;
    let [a, b, c] = [(); 3].map(|()| rig.memory(8 * COUNT));
    let stream = rig.stream();
    let multiples = |factor: u64| -> Vec<u8> {
        let bytes = |index: u64| (index * factor).to_le_bytes();
        (0..COUNT as u64).flat_map(bytes).collect()
    };
    rig.upload(a, &multiples(1));
    let double = sum(COUNT, &[a, b], c);
    let add = sum(COUNT, &[a, c], a);
    // SAFETY: the rig owns the stream and the memory.
    unsafe {
        for _ in 0..ROUNDS {
            device.copy(stream, b, a, 8 * COUNT as u64).unwrap();
            device.reduce(stream, &double).unwrap();
            device.reduce(stream, &add).unwrap();
        }
        device.stream_synchronize(stream).unwrap();
    }
    let found = rig.download(a, 8 * COUNT);
    let what = "work ran out of order, or outlasted `stream_synchronize`";
    assert_elements(what, &found, &multiples(3u64.pow(ROUNDS)));
}

fn a_wait_holds_the_stream_until_every_flag_is_reached(device: &PluginFile, rig: &Rig) {
    const HIGH: u64 = 1 << 40;
    let [first, second, before, after] = [(); 4].map(|()| rig.word());
    let stream = rig.stream();
    let waits = [first.at(5), second.at(HIGH)];
    let writes = [before.at(2), after.at(HIGH)];
    // SAFETY: the rig owns the stream and the words.
    unsafe {
        device.write_flags(stream, &[before.at(1)]).unwrap();
        device.wait_flags(stream, &waits).unwrap();
        device.write_flags(stream, &writes).unwrap();
    }
    before.reaches(1, "the work before a wait did not run");
    first.set(4);
    after.stays(0, "the stream passed a flag that was too low");
    first.set(6);
    second.set(HIGH - 1);
    after.stays(0, "the stream passed its second flag too early");
    second.set(HIGH);
    after.reaches(HIGH, "the stream stayed held after its flags were reached");
    assert_is("flags were stored out of order: the first", before.get(), 2);
}

fn flag_released_ends_any_wait(device: &PluginFile, rig: &Rig) {
    let stream = rig.stream();
    let gate = rig.word();
    let done = rig.word();
    // SAFETY: the rig owns the stream and the words.
    unsafe {
        for value in [1, 1 << 31, 1 << 32, FLAG_RELEASED] {
            device.wait_flags(stream, &[gate.at(value)]).unwrap();
        }
        device.write_flags(stream, &[done.at(1)]).unwrap();
    }
    done.stays(0, "the stream passed a flag that was zero");
    gate.set(FLAG_RELEASED);
    done.reaches(1, "FLAG_RELEASED did not release the stream");
}

fn flags_order_two_streams(device: &PluginFile, rig: &Rig) {
    const ROUNDS: u64 = 20;
    let [ping, pong, left, right] = [(); 4].map(|()| rig.word());
    let adder = rig.stream();
    let copier = rig.stream();
    let double = sum(1, &[left.address; 2], right.address);
    left.set(1);
    // SAFETY: the rig owns the streams and the words.
    unsafe {
        for round in 1..=ROUNDS {
            device.wait_flags(adder, &[pong.at(round - 1)]).unwrap();
            device.reduce(adder, &double).unwrap();
            device.write_flags(adder, &[ping.at(round)]).unwrap();
            device.wait_flags(copier, &[ping.at(round)]).unwrap();
            device.copy(copier, left.address, right.address, 8).unwrap();
            device.write_flags(copier, &[pong.at(round)]).unwrap();
        }
    }
    pong.reaches(ROUNDS, "two streams that wait for each other stalled");
    assert_is(
        "a stream read stale data: the result",
        left.get(),
        1 << ROUNDS,
    );
}

fn a_scale_address_is_read_when_the_reduction_runs(device: &PluginFile, rig: &Rig) {
    let [gate, done, scale, value] = [(); 4].map(|()| rig.word());
    let stream = rig.stream();
    let mut multiply = sum(1, &[value.address], value.address);
    multiply.arithmetic.scale_address = scale.address;
    multiply.sources[0].flags = OPERAND_SCALED;
    value.set(6);
    // SAFETY: the rig owns the stream and the words.
    unsafe {
        device.wait_flags(stream, &[gate.at(1)]).unwrap();
        device.reduce(stream, &multiply).unwrap();
        device.write_flags(stream, &[done.at(1)]).unwrap();
    }
    scale.set(7);
    gate.set(1);
    done.reaches(1, "the reduction did not run");
    assert_is("the scale was read too early: the product", value.get(), 42);
}

fn an_event_is_reached_when_its_stream_gets_there(device: &PluginFile, rig: &Rig) {
    let stream = rig.stream();
    let event = rig.event();
    let gate = rig.word();
    let done = rig.word();
    // SAFETY: the rig owns the event.
    let reached = || unsafe { device.event_query(event) }.unwrap();
    assert!(reached(), "a new event is not reached");
    for round in 1..=2 {
        // SAFETY: the rig owns the stream, the event and the words.
        unsafe {
            device.wait_flags(stream, &[gate.at(round)]).unwrap();
            device.write_flags(stream, &[done.at(round)]).unwrap();
            device.event_record(event, stream).unwrap();
        }
        assert!(!reached(), "an event was reached in a held stream");
        gate.set(round);
        eventually("the event is reached", reached);
        assert_is(
            "an event came before earlier work: its flag",
            done.get(),
            round,
        );
    }
}

fn an_event_wait_keeps_the_recording_that_it_saw(device: &PluginFile, rig: &Rig) {
    let [held, waiter, idle] = [(); 3].map(|()| rig.stream());
    let (gate, done) = (rig.word(), rig.word());
    let event = device.event_create().unwrap();
    // SAFETY: the rig owns the streams and the words, and the event is live until destroyed.
    unsafe {
        device.event_wait(event, waiter).unwrap();
        device.write_flags(waiter, &[done.at(1)]).unwrap();
        device.wait_flags(held, &[gate.at(1)]).unwrap();
        device.event_record(event, held).unwrap();
        device.event_wait(event, waiter).unwrap();
        device.write_flags(waiter, &[done.at(2)]).unwrap();
        device.event_record(event, idle).unwrap();
        device.event_destroy(event).unwrap();
    }
    done.reaches(1, "an event that was never recorded held a stream");
    done.stays(1, "a stream passed an event that was not reached");
    gate.set(1);
    done.reaches(2, "a stream stayed held after its event was reached");
}

fn no_call_waits_for_a_held_stream(device: &PluginFile) {
    let pages = Pages::new(1 << 16);
    let rig = Rig::new(device);
    let [gate, done, from, to] = [(); 4].map(|()| rig.word());
    let (held, event) = (rig.stream(), rig.event());
    let add = sum(1, &[from.address, to.address], to.address);
    let host = pages.address() as _;
    let maps = super::limits::limits().maps_host();
    from.set(21);
    // SAFETY: the rig owns the stream, the event and the words, and the pages outlive their use.
    unsafe {
        device.wait_flags(held, &[gate.at(1)]).unwrap();
        device.copy(held, to.address, from.address, 8).unwrap();
        device.reduce(held, &add).unwrap();
        device.write_flags(held, &[done.at(1)]).unwrap();
        device.event_record(event, held).unwrap();
        device.event_query(event).unwrap();
        device.properties().unwrap();
        rig.alloc(MemoryKind::Device, 1 << 20);
        rig.alloc(MemoryKind::Host, 1 << 20);
        if maps {
            device.map_host(host, pages.bytes as u64).unwrap();
        }
        let new_event = device.event_create().unwrap();
        device.event_destroy(new_event).unwrap();
        let new_stream = device.stream_create().unwrap();
        device.stream_destroy(new_stream).unwrap();
        to.stays(0, "work ran ahead of a wait");
        gate.set(1);
        device.stream_synchronize(held).unwrap();
        assert_is("after `stream_synchronize`, a flag", done.get(), 1);
        assert_is("after `stream_synchronize`, a sum", to.get(), 42);
        if maps {
            device.unmap_host(host).unwrap();
        }
    }
}

fn a_held_stream_leaves_the_default_one_free(device: &PluginFile, rig: &Rig) {
    let held = rig.stream();
    let gate = rig.word();
    let done = rig.word();
    // SAFETY: the rig owns the stream and the words.
    unsafe {
        device.wait_flags(held, &[gate.at(1)]).unwrap();
        device.write_flags(DEFAULT, &[done.at(1)]).unwrap();
    }
    done.reaches(1, "the default stream waited for another");
}

fn threads_enqueue_side_by_side(device: &PluginFile) {
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| work_runs_in_stream_order(device, &Rig::new(device)));
        }
    });
}

/// A missing lock shows only when two threads meet within a few instructions. So each call in turn
/// is repeated as fast as it will go, beside threads whose work would be lost.
fn threads_share_a_stream_and_an_event(device: &PluginFile) {
    let rig = Rig::new(device);
    let [shared, lone, idle] = [(); 3].map(|()| rig.stream());
    let (event, one) = (rig.event(), rig.word());
    one.set(1);
    let count = |stream, batch, total: Word, until: Instant| {
        let increment = sum(1, &[total.address, one.address], total.address);
        while Instant::now() < until {
            let expected = total.get() + batch;
            // SAFETY: the rig owns the stream, the event and the words.
            unsafe {
                for _ in 0..batch {
                    device.reduce(stream, &increment).unwrap();
                    device.event_record(event, stream).unwrap();
                }
                device.stream_synchronize(stream).unwrap();
            }
            assert_is("after `stream_synchronize`, a count", total.get(), expected);
        }
    };
    // SAFETY: the rig owns the stream and the event, and a new stream gets no work.
    let rivals: [&(dyn Fn() -> Result<()> + Sync); 4] = unsafe {
        [
            &|| device.event_query(event).map(drop),
            &|| device.stream_synchronize(idle),
            &|| device.event_record(event, idle),
            &|| device.stream_destroy(device.stream_create()?),
        ]
    };
    // On a stream of one thread's, nobody else makes up for a lost wake-up.
    let counters = [(shared, 16), (shared, 3), (lone, 1)].map(|each| (each, rig.word()));
    let is_reduced = options().reduces_sizes(Kind::Device);
    let duration = Duration::from_millis(if is_reduced { 300 } else { 3000 });
    for rival in rivals {
        let until = Instant::now() + duration;
        std::thread::scope(|scope| {
            for ((stream, batch), total) in counters {
                scope.spawn(move || count(stream, batch, total, until));
                scope.spawn(move || {
                    while Instant::now() < until {
                        (0..16).try_for_each(|_| rival()).unwrap();
                        // SAFETY: the rig owns the stream.
                        unsafe { device.stream_synchronize(idle) }.unwrap();
                    }
                });
            }
        });
    }
}

/// PyTorch's `set_flush_denormal` does this, and so does loading a library built with `-ffast-math`.
fn subnormals_survive_a_flushing_caller() {
    let check = || {
        let device = super::open();
        let rig = Rig::new(&device);
        let word = rig.word();
        for stream in [rig.stream(), DEFAULT] {
            let mut double = sum(1, &[word.address; 2], word.address);
            double.arithmetic.data_type = DataType::F32;
            word.set(3);
            // SAFETY: the rig owns the stream and the word.
            unsafe {
                device.reduce(stream, &double).unwrap();
                device.stream_synchronize(stream).unwrap();
            }
            assert_bits("the sum of two f32 whose bits are 0x3", word.get(), 6);
        }
    };
    if !super::limits::limits().reduces(DataType::F32) {
        skip("its `limits` say that it lacks f32");
    }
    std::thread::scope(|scope| {
        scope.spawn(|| {
            flush_subnormals();
            check();
        });
    });
}

/// For the rest of this thread's life, and in the threads that it starts.
fn flush_subnormals() {
    /// Has room for either processor's `fenv_t`.
    type Environment = [u32; 8];
    unsafe extern "C" {
        fn fegetenv(environment: *mut Environment) -> i32;
        fn fesetenv(environment: *const Environment) -> i32;
    }
    // MXCSR's FTZ and DAZ, or FPCR's FZ.
    let (register, bits) = match cfg!(target_arch = "x86_64") {
        true => (7, 0x8040),
        false => (0, 1 << 24),
    };
    let mut environment = Environment::default();
    // SAFETY: the array is large enough, and the suite computes with no subnormal on this thread.
    unsafe {
        fegetenv(&mut environment);
        environment[register] |= bits;
        fesetenv(&environment);
    }
}
