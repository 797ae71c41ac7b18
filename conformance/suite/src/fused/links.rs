//! Lanes that run to their end.

use std::sync::atomic::Ordering::SeqCst;

use anyccl_plugin_api::Device;
use anyccl_plugin_api::abi::{
    DataType, Health, LINK_SLOTS, MAX_OPERANDS, MemoryKind, OPERAND_SCALED, OPERAND_WIDE, Operand,
    complement, tag,
};

use super::work::{Arena, SIGNATURE, Visible, Work, local, pattern, sum};
use crate::compare::{assert_bits, assert_elements, assert_is};
use crate::device::PluginFile;
use crate::rule::rules;
use crate::wait::eventually;

rules! { Fused;
    1 Arena(two_ranks_sum_any_length_and_alignment) "Two submissions sum through links in host or device memory, and each launch starts where the last one stopped.";
    2 Arena(a_producer_keeps_the_protocol) "A producer waits for a free slot, and writes payload, tag, complement, stamp and `posted`.";
    3 Arena(a_consumer_keeps_the_protocol) "A consumer waits for a stamp and frees its slot, with positions of more than 32 bits.";
    4 Arena(a_step_joins_eight_links_to_eight) "One step joins eight links to eight.";
    5 Arena(a_waiting_lane_holds_up_no_other) "A lane that waits holds up no other, however many there are.";
    6 Arena(steps_see_what_earlier_ones_wrote) "Each step sees what the earlier ones of its lane wrote.";
    7 Arena(a_reused_slot_is_read_afresh) "A slot that is used again is read afresh.";
    8 Arena(long_steps_start_at_any_byte) "Long steps start at any byte, and stay in bounds.";
    9 Arena(long_sums_scale_their_sources) "Long sums scale their sources.";
    10 Arena(a_wide_link_carries_unrounded_sums) "A wide link carries sums that are not rounded.";
}

/// More than a ring holds, and no multiple of it.
const ROUNDS: usize = 2 * LINK_SLOTS + 1;

/// The links live through all the launches, so each must start where the last one stopped.
fn two_ranks_sum_any_length_and_alignment(arena: &Arena) {
    let health = arena.health();
    for kind in [MemoryKind::Host, MemoryKind::Device] {
        let links = [(); 2].map(|()| arena.link(kind, 64 << 10));
        for (count, offset) in [(2, 0), (24, 1), (25, 0), (1024, 0), (3001, 6), (16_384, 4)] {
            let total = ROUNDS * count + 3;
            let inputs = [0, 1].map(|rank| pattern(2 * count % 1000 + rank, total));
            let buffers = [0, 1].map(|rank| arena.buffer(&inputs[rank], offset * rank));
            let works = [0, 1].map(|rank| {
                let mut work = Work::new(health, ROUNDS);
                let to = work.sender(links[rank]);
                let from = work.receiver(links[1 - rank]);
                let exchange = |work: &mut Work, first: usize, count| {
                    let own = local(buffers[rank] + 4 * first as u64, count);
                    work.step(count, &[own], &[to]);
                    work.step(count, &[own, from], &[own]);
                };
                exchange(&mut work, 0, count);
                work.repeat(1);
                exchange(&mut work, total - 3, 3);
                work
            });
            arena.run(&works.each_ref(), || ());
            for buffer in buffers {
                let memory = ["device", "host"][kind as usize];
                let what =
                    format_args!("{count} words at offset {offset}, through {memory} memory");
                arena.assert_holds(what, buffer, &sum(&inputs[0], &inputs[1]));
            }
        }
    }
}

fn a_producer_keeps_the_protocol(arena: &Arena) {
    for count in [24, 25] {
        let health = arena.health();
        let link = arena.link(MemoryKind::Host, 128);
        let input = pattern(1, ROUNDS * count);
        let mut work = Work::new(health, ROUNDS);
        work.send(count, local(arena.buffer(&input, 0), count), link);

        arena.run(&[&work], || {
            let wants = || link.control.producer_wants.load(SeqCst);
            eventually("the full ring is reported", || {
                wants() == LINK_SLOTS as u64 + 1
            });
            link.assert_stamps("a full ring", [1, 2, 3, 4]);
            for (n, chunk) in input.chunks(count).enumerate() {
                let slot = &link.control.slots[n % LINK_SLOTS];
                eventually("a chunk comes", || slot.stamp.load(SeqCst) == n as u64 + 1);
                let tag = tag(SIGNATURE, 4 * count as u32);
                assert_bits(format_args!("chunk {n}'s tag"), slot.tag.load(SeqCst), tag);
                let found = slot.complement.load(SeqCst);
                assert_bits(
                    format_args!("chunk {n}'s complement"),
                    found,
                    complement(tag),
                );
                arena.assert_holds(
                    format_args!("chunk {n}"),
                    link.payload_of(n, 4 * count),
                    chunk,
                );
                link.control.freed.store(n as u64 + 1, SeqCst);
            }
        });
        assert_is("`posted`", link.control.posted.load(SeqCst), ROUNDS as u64);
    }
}

/// The link is old enough for its positions to need more than 32 bits.
fn a_consumer_keeps_the_protocol(arena: &Arena) {
    const FIRST: usize = (1 << 32) - 3;
    for count in [24, 25] {
        let health = arena.health();
        let link = arena.link(MemoryKind::Host, 128);
        let input = pattern(2, ROUNDS * count);
        let output = arena.take(MemoryKind::Device, 4 * input.len());
        let mut work = Work::new(health, ROUNDS);
        work.receive(count, link, local(output, count));

        let freed = || link.control.freed.load(SeqCst) as usize;
        link.control.freed.store(FIRST as u64, SeqCst);
        link.control.consumed.store(FIRST as u64, SeqCst);
        arena.run(&[&work], || {
            let wants = || link.control.consumer_wants.load(SeqCst);
            eventually("the empty ring is reported", || wants() == FIRST as u64 + 1);
            for (n, chunk) in (FIRST..).zip(input.chunks(count)) {
                eventually("a slot is free", || freed() + LINK_SLOTS > n);
                arena.write(link.payload_of(n, 4 * count), chunk);
                link.publish(n, tag(SIGNATURE, 4 * count as u32));
            }
        });
        assert_is("`freed`", freed(), FIRST + ROUNDS);
        arena.assert_holds("the output", output, &input);
    }
}

fn a_step_joins_eight_links_to_eight(arena: &Arena) {
    let (health, count) = (arena.health(), 100);
    let links = || [(); MAX_OPERANDS].map(|()| arena.link(MemoryKind::Device, 512));
    let (inward, outward) = (links(), links());
    let mut hub = Work::new(health, ROUNDS);
    let mut spokes = Work::default();
    let from = inward.map(|link| hub.receiver(link));
    let to = outward.map(|link| hub.sender(link));
    hub.step(count, &from, &to);

    let mut expected = vec![0; ROUNDS * count];
    let mut buffers = Vec::new();
    for spoke in 0..MAX_OPERANDS {
        let input = pattern(spoke, ROUNDS * count);
        expected = sum(&expected, &input);
        buffers.push(arena.buffer(&input, 0));
        spokes.lane(health, ROUNDS);
        spokes.send(count, local(buffers[spoke], count), inward[spoke]);
        spokes.receive(count, outward[spoke], local(buffers[spoke], count));
    }
    arena.run(&[&hub, &spokes], || ());
    for buffer in buffers {
        arena.assert_holds("the sum", buffer, &expected);
    }
}

/// Sizes for `relay`. On our own GPUs they put the program in the kernel's arguments, in shared
/// memory, and in a workspace.
pub fn relay_sizes(device: &PluginFile) -> [usize; 3] {
    let lanes = device.properties().unwrap().lanes.min(32) as usize;
    [3, 10 * lanes, 60 * lanes + 1]
}

fn a_waiting_lane_holds_up_no_other(arena: &Arena) {
    for pairs in relay_sizes(arena.device) {
        let health = arena.health();
        let (work, input, output) = relay(arena, health, pairs);
        let values = pattern(pairs % 1000, pairs * ROUNDS);
        arena.write(input, &values);
        arena.run(&[&work], || ());
        arena.assert_holds("the output", output, &values);
    }
}

/// Work that copies `pairs * ROUNDS` words between the two addresses returned. Every consumer
/// comes before every producer, and neither can finish alone.
pub fn relay(arena: &Arena, health: Visible<Health>, pairs: usize) -> (Work, u64, u64) {
    let [input, output] = [(); 2].map(|()| arena.take(MemoryKind::Device, 4 * pairs * ROUNDS));
    let links = Vec::from_iter((0..pairs).map(|_| arena.link(MemoryKind::Host, 128)));
    let mut work = Work::default();
    for produces in [false, true] {
        for (pair, &link) in links.iter().enumerate() {
            let part = |buffer| local(buffer + (4 * pair * ROUNDS) as u64, 1);
            work.lane(health, ROUNDS);
            match produces {
                true => work.send(1, part(input), link),
                false => work.receive(1, link, part(output)),
            }
        }
    }
    (work, input, output)
}

/// Copies onto themselves are dropped, be they a destination, a step, a loop or a whole lane.
fn steps_see_what_earlier_ones_wrote(arena: &Arena) {
    let (health, count) = (arena.health(), 5000);
    let input = pattern(3, count);
    let own = arena.buffer(&input, 0);
    let other = arena.buffer(&vec![0; count], 0);
    let whole = [own, other].map(|address| local(address, 0));
    let mut work = Work::new(health, 2);
    work.step(count, &[whole[0]], &[whole[0]]);
    work.lane(health, 1);
    work.step(count, &[whole[0]], &[whole[0]]);
    work.repeat(3);
    work.step(count, &[whole[0]], &[whole[0], whole[1]]);
    work.step(count, &[whole[1]], &[whole[1]]);
    // Shifted, so that threads read what other threads wrote.
    let shifted = local(other + 4004, 0);
    work.step(count - 1001, &[whole[0], shifted], &[whole[0]]);
    arena.run(&[&work], || ());

    let mut expected = input;
    for _ in 0..3 {
        let sums = sum(&expected, &expected[1001..]);
        expected[..sums.len()].copy_from_slice(&sums);
    }
    arena.assert_holds("the sum", own, &expected);
}

/// Small elements are loaded word by word, which a cache could answer from the slot's last use.
fn a_reused_slot_is_read_afresh(arena: &Arena) {
    let health = arena.health();
    let link = arena.link(MemoryKind::Host, 256);
    let words = 64;
    let input = pattern(4, ROUNDS * words);
    let output = arena.buffer(&vec![0; input.len()], 0);
    let mut work = Work::new(health, ROUNDS);
    let from = work.receiver(link);
    work.loops[0].arithmetic.data_type = DataType::U8;
    let own = local(output, words);
    work.step(4 * words, &[from, own], &[own]);

    arena.run(&[&work], || {
        for (n, chunk) in input.chunks(words).enumerate() {
            eventually("the ring is empty", || {
                link.control.freed.load(SeqCst) == n as u64
            });
            let payload = arena.on_host(link.payload_of(n, 4 * words)) as *mut u32;
            // SAFETY: the slot is free host memory.
            unsafe { payload.copy_from(chunk.as_ptr(), words) };
            link.publish(n, tag(SIGNATURE, 4 * words as u32));
        }
    });
    arena.assert_holds("the output", output, &input);
}

/// Long copies and float sums take a path of their own. Whole numbers this small add exactly.
fn long_steps_start_at_any_byte(arena: &Arena) {
    let (health, count) = (arena.health(), 2100);
    let floats = |factor| (0..count).map(move |index| ((factor * index) as f32).to_bits());
    let [ones, twos, threes] = [1, 2, 3].map(|factor| floats(factor).collect::<Vec<_>>());
    let guarded = |values: &[u32]| [&[!0], values, &[!0]].concat();
    for offset in 0..16 {
        let from = [(&ones, 15 - offset), (&twos, offset)];
        let from = from.map(|(values, offset)| local(arena.buffer(values, offset), 0));
        let to = [(); 2].map(|()| arena.buffer(&vec![!0; count + 2], offset));
        let mut work = Work::new(health, 1);
        work.loops[0].arithmetic.data_type = DataType::F32;
        work.step(count, &from[..1], &[local(to[0] + 4, 0)]);
        work.step(count, &from, &[local(to[1] + 4, 0)]);
        arena.run(&[&work], || ());
        let [copied, summed] = to.map(|address| arena.read(address, count + 2));
        assert_elements(
            format_args!("a copy to offset {offset}"),
            &copied,
            &guarded(&ones),
        );
        assert_elements(
            format_args!("a sum to offset {offset}"),
            &summed,
            &guarded(&threes),
        );
    }
}

/// Each of these types has its own scaled sum on that path: here, 3 times 1, plus 2.
fn long_sums_scale_their_sources(arena: &Arena) {
    let (health, words) = (arena.health(), 1100);
    for (data_type, [one, two, five]) in [
        (DataType::F32, [1f32, 2.0, 5.0].map(f32::to_bits)),
        (DataType::F16, [0x3c00_3c00, 0x4000_4000, 0x4500_4500]),
        (DataType::Bf16, [0x3f80_3f80, 0x4000_4000, 0x40a0_40a0]),
    ] {
        for position in [0, 1] {
            let filled = |bits| local(arena.buffer(&vec![bits; words], 0), 0);
            let mut from = [filled(one), filled(two)];
            from[0].flags = OPERAND_SCALED;
            from.swap(0, position);
            let mut work = Work::new(health, 1);
            work.loops[0].arithmetic.data_type = data_type;
            work.loops[0].arithmetic.scale = 3f32.to_bits().into();
            let to = filled(0);
            work.step(4 * words / data_type.bytes() as usize, &from, &[to]);
            arena.run(&[&work], || ());
            let found = arena.read(to.address, words);
            let what = format_args!("the words of a scaled sum of {}", data_type.name());
            assert_elements(what, &found, &vec![five; words]);
        }
    }
}

/// In bf16, 256 + 1 + 1 is 256 if the first sum is rounded, and otherwise 258.
fn a_wide_link_carries_unrounded_sums(arena: &Arena) {
    let health = arena.health();
    let link = arena.link(MemoryKind::Host, 256);
    let words = 20;
    let filled = |bits| local(arena.buffer(&vec![bits; words], 0), 0);
    let large = filled(0x4380_4380);
    let one = filled(0x3f80_3f80);
    let flags = OPERAND_WIDE;
    let mut work = Work::new(health, 1);
    let to = work.sender(link);
    let from = work.receiver(link);
    work.loops[0].arithmetic.data_type = DataType::Bf16;
    work.step(2 * words, &[large, one], &[Operand { flags, ..to }]);
    work.step(2 * words, &[Operand { flags, ..from }, one], &[large]);
    arena.run(&[&work], || ());

    arena.assert_holds("pairs of bf16", large.address, &vec![0x4381_4381; words]);
    let sent = link.control.slots[0].tag.load(SeqCst);
    assert_bits(
        "the wide chunk's tag",
        sent,
        tag(SIGNATURE, 8 * words as u32),
    );
}
