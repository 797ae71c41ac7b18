//! Checks with large work, with much work, and with several devices.

use std::time::Instant;

use anyccl_plugin_api::Device;
use anyccl_plugin_api::abi::{DataType, MemoryKind, OPERAND_UNCACHED};

use super::arithmetic::{every_sum, varied};
use super::case::{Runner, sum};
use super::rig::Rig;
use super::{PluginFile, open};
use crate::compare::{assert_elements, assert_is};
use crate::options::options;
use crate::pages::pattern;
use crate::plugin::host;
use crate::rule::rules;
use crate::usage::assert_no_steady_growth;
use crate::wait::{limit, within};

rules! { Bounds;
    9 Device(large_reductions_of_every_type) "Reductions of every type are right in every element, past 2^24 of them and with an odd tail.";
    10 Rig(nothing_overtakes_large_work) "A flag, an event, a later operation and `stream_synchronize` each come after all of a large copy or reduction.";
    11 Rig(operations_leak_nothing) "Tens of thousands of operations and events leave nothing behind.";
    12 Plain(devices_work_side_by_side) "One thread drives up to eight devices, each of which runs while others are held, or two contexts of the only device.";
}

fn large_reductions_of_every_type(device: &PluginFile) {
    // The count, and not the size, is what overflows a grid or an index.
    let count = options().large() / 8;
    let mut runner = Runner::with_arena(device, 3 * 8 * count + (1 << 20));
    for mut case in every_sum([2]) {
        case.count = count + (runner.awkward.below(2000) | 1);
        case.destinations[0].flags = OPERAND_UNCACHED * runner.awkward.below(2) as u32;
        runner.check(&case);
    }
    // These take other kernels than a plain sum.
    for case in every_sum([1, 3, 8]) {
        let mut case = varied(case, 2, true, &mut runner.awkward);
        case.count = (count / 8 / case.sources.len() + runner.awkward.below(2000)) | 1;
        runner.check(&case);
    }
}

/// What shows that a stream's work has ended.
#[derive(Clone, Copy)]
enum Signal {
    Flag,
    Event,
    Synchronize,
    LaterCopy,
    LaterReduction,
}

/// A runtime may give large copies to another engine than its kernels and flags.
fn nothing_overtakes_large_work(device: &PluginFile, rig: &Rig) {
    const TAIL: usize = 4096;
    let bytes = options().large() / 2 + 8;
    let (stream, event, done) = (rig.stream(), rig.event(), rig.word());
    let [source, zeros] = [(); 2].map(|()| rig.memory(bytes));
    let [output, echo] = [bytes, TAIL].map(|bytes| rig.alloc(MemoryKind::Host, bytes));
    let tail = output.device + (bytes - TAIL) as u64;
    let expected = pattern(bytes, 0);
    rig.upload(source, &expected);
    rig.upload(zeros, &vec![0; bytes]);
    let signals = [
        (Signal::Flag, "the flag after it was stored"),
        (Signal::Event, "the event after it was reached"),
        (Signal::Synchronize, "`stream_synchronize` returned"),
        (Signal::LaterCopy, "the next copy ran"),
        (Signal::LaterReduction, "the next reduction ran"),
    ];
    let cases = ["copy", "reduction"].map(|work| signals.map(|signal| (work, signal)));
    for (round, (work, (signal, when))) in (1..).zip(cases.into_iter().flatten()) {
        let mut found = vec![0; TAIL];
        // SAFETY: the rig owns the stream, the event and the memory. If the plugin keeps the rule,
        // the host and the stream take turns with the output.
        unsafe {
            (output.host as *mut u8).write_bytes(0xff, bytes);
            match work {
                "copy" => device.copy(stream, output.device, source, bytes as u64),
                _ => device.reduce(stream, &sum(bytes / 8, &[source, zeros], output.device)),
            }
            .unwrap();
            let mut seen = output.host + (bytes - TAIL) as u64;
            match signal {
                Signal::Flag => {
                    device.write_flags(stream, &[done.at(round)]).unwrap();
                    watch(when, || done.get() == round);
                }
                Signal::Event => {
                    device.event_record(event, stream).unwrap();
                    watch(when, || device.event_query(event).unwrap());
                }
                Signal::Synchronize => device.stream_synchronize(stream).unwrap(),
                Signal::LaterCopy | Signal::LaterReduction => {
                    let mut add = sum(TAIL, &[tail, zeros], echo.device);
                    add.arithmetic.data_type = DataType::U8;
                    match signal {
                        Signal::LaterCopy => device.copy(stream, echo.device, tail, TAIL as u64),
                        _ => device.reduce(stream, &add),
                    }
                    .unwrap();
                    device.stream_synchronize(stream).unwrap();
                    seen = echo.host;
                }
            }
            // The end comes first, since a check from the start might never catch up with the work.
            (seen as *const u8).copy_to(found.as_mut_ptr(), TAIL);
            let what = format_args!("the end of a {work} of {bytes} bytes, when {when}");
            assert_elements(what, &found, &expected[bytes - TAIL..]);
            let whole = std::slice::from_raw_parts(output.host as *const u8, bytes);
            assert_elements(format_args!("a {work}, when {when}"), whole, &expected);
            device.stream_synchronize(stream).unwrap();
        }
    }
}

/// Waits without sleeping, so that late data has no time to arrive.
fn watch(what: &str, mut condition: impl FnMut() -> bool) {
    let mut spin = || (0..1000).any(|_| condition());
    assert!(within(limit(), &mut spin), "gave up waiting until {what}");
}

fn operations_leak_nothing(device: &PluginFile, rig: &Rig) {
    const ROUNDS: u64 = 500;
    let [first, second] = [(); 2].map(|()| rig.stream());
    let (event, done) = (rig.event(), rig.word());
    let memory = rig.memory(24);
    let [total, copied, one] = [0, 8, 16].map(|offset| memory + offset);
    rig.upload(memory, bytemuck::cast_slice(&[0u64, 0, 1]));
    let increment = sum(1, &[copied, one], total);
    let mut round = 0;
    let mut cycle = || {
        // SAFETY: the rig owns the streams, the event, the word and the memory.
        unsafe {
            for _ in 0..ROUNDS {
                device.wait_flags(first, &[done.at(round)]).unwrap();
                round += 1;
                device.copy(first, copied, total, 8).unwrap();
                device.reduce(first, &increment).unwrap();
                device.write_flags(first, &[done.at(round)]).unwrap();
                device.event_record(event, first).unwrap();
                device.event_query(event).unwrap();
                device.event_wait(event, second).unwrap();
                let brief = device.event_create().unwrap();
                device.event_record(brief, second).unwrap();
                device.event_destroy(brief).unwrap();
            }
            device.stream_synchronize(first).unwrap();
            device.stream_synchronize(second).unwrap();
        }
    };
    assert_no_steady_growth("each of the operations", ROUNDS, &mut cycle);
    // A table of handles, or a 16-bit counter, runs out only later. A slow device gets fewer.
    let start = Instant::now();
    let cycles =
        (0..options().large() as u64 / 2000 / ROUNDS).take_while(|_| start.elapsed() < limit() / 3);
    cycles.for_each(|_| cycle());
    let found = bytemuck::pod_read_unaligned(&rig.download(total, 8));
    assert_is("the count of the rounds that ran in order", found, round);
}

fn devices_work_side_by_side() {
    let count = PluginFile::count().unwrap();
    let ordinals = (1..count.clamp(2, 8)).map(|step| (options().device + step) % count);
    let others = ordinals.map(|ordinal| PluginFile::open(&host(), ordinal).unwrap());
    let devices = Vec::from_iter([open()].into_iter().chain(others));
    let rigs = Vec::from_iter(devices.iter().map(Rig::new));
    let prepared = Vec::from_iter(rigs.iter().enumerate().map(|(index, rig)| {
        let (input, output) = (rig.memory(8000), rig.memory(8000));
        rig.upload(input, bytemuck::cast_slice(&[index as u64 + 1; 1000]));
        (rig.stream(), rig.word(), rig.word(), input, output)
    }));
    for (device, &(stream, gate, done, input, output)) in devices.iter().zip(&prepared) {
        let triple = sum(1000, &[input, input, output], output);
        // SAFETY: the device's rig owns the stream, the words and the memory.
        unsafe {
            device.wait_flags(stream, &[gate.at(1)]).unwrap();
            device.copy(stream, output, input, 8000).unwrap();
            device.reduce(stream, &triple).unwrap();
            device.write_flags(stream, &[done.at(1)]).unwrap();
        }
        // Two contexts of one device may share its hardware queues, so they take turns.
        if count == 1 {
            gate.set(1);
            done.reaches(1, "a context's stream did not run");
        }
    }
    for (index, &(_, gate, done, ..)) in prepared.iter().enumerate().rev() {
        gate.set(1);
        done.reaches(1, &format!("device {index} stalled while others were held"));
    }
    for (index, (rig, &(.., output))) in rigs.iter().zip(&prepared).enumerate() {
        let found = bytemuck::pod_collect_to_vec(&rig.download(output, 8000));
        let expected = [3 * (index as u64 + 1); 1000];
        assert_elements(format_args!("a sum in context {index}"), &found, &expected);
    }
}
