//! Chunks that stay in the application's buffers.

use std::sync::atomic::Ordering::SeqCst;

use anyccl_plugin_api::abi::*;

use super::device_slots::Annexed;
use super::work::{
    Arena, Link, SIGNATURE, Visible, Work, assert_held_until_abort, local, pattern, sum,
};
use crate::compare::assert_elements;
use crate::plugin::require_table;
use crate::rule::rules;
use crate::wait::{A_WHILE, eventually};

rules! { Fused;
    25 Arena(a_lender_waits_for_its_consumer) "With `registration`, a lent destination is named and not written, and the launch lasts until it is freed or aborted.";
    26 Arena(a_borrower_reads_what_is_named) "With `registration`, a lent source is read where its slot says.";
    27 Arena(loans_mix_with_copies) "With `registration`, lent and copied chunks follow each other on a link with an annex.";
    28 Arena(an_abort_ends_the_loans) "With `registration`, a consumer reports a chunk whose lender has aborted, and does not read it.";
}

const COUNT: usize = 1001;
const BYTES: usize = 4 * COUNT;
const SLOT_BYTES: u32 = 4096;

fn a_lender_waits_for_its_consumer(arena: &Arena) {
    require_table::<RegistrationTable>();
    for aborts in [false, true] {
        let (health, link) = (arena.health(), arena.link(MemoryKind::Device, SLOT_BYTES));
        let [a, b, output] = [1, 2, 3].map(|seed| arena.buffer(&pattern(seed, 2 * COUNT), seed));
        let mut work = Work::new(health, 2);
        let loan = lent(work.sender(link), output);
        let [from_a, from_b, to] = [a, b, output].map(|address| local(address, COUNT));
        work.step(COUNT, &[from_a, from_b], &[to, loan]);
        let was_held = std::thread::scope(|scope| {
            let launch = scope.spawn(|| arena.run(&[&work], || ()));
            eventually("both chunks are published", || link.stamps()[1] == 2);
            link.control.freed.store(1, SeqCst);
            std::thread::sleep(A_WHILE);
            let was_held = !launch.is_finished();
            match aborts {
                true => health.abort.store(1, SeqCst),
                false => link.control.freed.store(2, SeqCst),
            }
            was_held
        });
        let named = [0, 1].map(|slot| link.control.slots[slot].lent.load(SeqCst));
        assert_elements(
            "the slots name other addresses",
            &named,
            &[output, output + BYTES as u64],
        );
        assert!(was_held, "the launch ended while a chunk was lent");
        let expected = sum(&pattern(1, 2 * COUNT), &pattern(2, 2 * COUNT));
        arena.assert_holds("the output", output, &expected);
        arena.assert_holds("the ring was written", link.payload, &[0; COUNT]);
    }
}

fn a_borrower_reads_what_is_named(arena: &Arena) {
    require_table::<RegistrationTable>();
    let (health, link) = (arena.health(), arena.link(MemoryKind::Device, SLOT_BYTES));
    let output = arena.buffer(&pattern(3, 3 * COUNT), 1);
    let mut work = Work::new(health, 3);
    let from = lent(work.receiver(link), 0);
    work.step(COUNT, &[from], &[local(output, COUNT)]);
    let publish = |chunk: usize, address| {
        let slot = &link.control.slots[chunk % LINK_SLOTS];
        slot.lent.store(address, SeqCst);
        link.publish(chunk, tag(SIGNATURE, BYTES as u32));
    };
    publish(0, arena.buffer(&pattern(1, COUNT), 2));
    arena.write(link.payload_of(1, BYTES), &pattern(2, COUNT));
    publish(1, 0);
    publish(2, output + 2 * BYTES as u64);
    arena.run(&[&work], || ());
    let expected = [
        &pattern(1, COUNT),
        &pattern(2, COUNT),
        &pattern(3, 3 * COUNT)[2 * COUNT..],
    ];
    arena.assert_holds("a chunk was read elsewhere", output, &expected.concat());
}

fn loans_mix_with_copies(arena: &Arena) {
    require_table::<RegistrationTable>();
    const ROUNDS: usize = LINK_SLOTS + 1;
    let annexed = Annexed::new(arena, &pattern(9, ANNEX_BYTES as usize / 4));
    for (seed, lends) in [true, false, true, false].into_iter().enumerate() {
        let pair = Pair::new(arena, annexed.link, (seed, ROUNDS), lends);
        arena.run(&[&pair.producer, &pair.consumer], || ());
        let what = format_args!("launch {seed} has received other data");
        arena.assert_holds(what, pair.output, &pattern(seed, ROUNDS * COUNT));
    }
}

fn an_abort_ends_the_loans(arena: &Arena) {
    require_table::<RegistrationTable>();
    for earlier in [1, LINK_SLOTS] {
        let annexed = Annexed::new(arena, &pattern(9, ANNEX_BYTES as usize / 4));
        let link = annexed.link;
        let pair = Pair::new(arena, link, (1, earlier), false);
        arena.run(&[&pair.producer, &pair.consumer], || ());

        let pair = Pair::new(arena, link, (2, 1), true);
        arena.run(&[&pair.producer], || {
            eventually("the chunk is published", || {
                link.stamps().contains(&(earlier as u64 + 1))
            });
            link.control.intact.store(0, SeqCst);
            pair.healths[0].abort.store(1, SeqCst);
        });
        assert_held_until_abort(&pair.healths[1], || arena.run(&[&pair.consumer], || ()));
        arena.assert_holds("the chunk was read", pair.output, &[0; COUNT]);
    }
}

/// Both ends of a link with an annex, each of another rank.
struct Pair<'a> {
    producer: Work,
    consumer: Work,
    healths: [Visible<'a, Health>; 2],
    output: u64,
}

impl<'a> Pair<'a> {
    fn new(arena: &'a Arena, link: Link, (seed, rounds): (usize, usize), lends: bool) -> Self {
        link.control.intact.store(1, SeqCst);
        let input = arena.buffer(&pattern(seed, rounds * COUNT), 0);
        let output = arena.buffer(&vec![0; rounds * COUNT], 0);
        let healths = [(); 2].map(|()| arena.health());
        let [mut producer, mut consumer] = healths.map(|health| Work::new(health, rounds));
        let (to, from) = (producer.sender(link), consumer.receiver(link));
        let to = if lends { lent(to, input) } else { to };
        producer.step(COUNT, &[local(input, COUNT)], &[to]);
        consumer.step(COUNT, &[lent(from, 0)], &[local(output, COUNT)]);
        for work in [&mut producer, &mut consumer] {
            work.ends[0].flags |= END_HAS_ANNEX | END_HOLDS;
        }
        Self {
            producer,
            consumer,
            healths,
            output,
        }
    }
}

fn lent(link: Operand, address: u64) -> Operand {
    Operand {
        end: link.end,
        flags: OPERAND_LENT,
        ..local(address, COUNT)
    }
}
