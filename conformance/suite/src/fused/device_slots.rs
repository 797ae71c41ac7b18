//! Links with a second ring of slots in device memory, which the ABI calls an annex. An executor
//! may use it or ignore it, so the plugin runs both ends of every link here.

use std::sync::atomic::Ordering::SeqCst;

use anyccl_plugin_api::Ipc;
use anyccl_plugin_api::abi::{
    ANNEX_BYTES, END_HAS_ANNEX, Health, LINK_SLOTS, MemoryKind, Slot, complement, tag,
};

use super::work::{Arena, Link, SIGNATURE, Visible, Work, local, pattern};
use crate::compare::{assert_bits, assert_elements, assert_is};
use crate::device::tables;
use crate::rule::rules;
use crate::wait::eventually;

rules! { Fused;
    18 Arena(an_annex_may_start_as_anything) "A link with an annex carries its chunks whatever the annex held, its stamps and counters follow, and nothing past the annex is written.";
    19 Arena(an_annex_hides_no_wrong_tag) "A wrong tag on a link with an annex is reported in any lap.";
}

const SLOT_BYTES: u32 = 16 << 10;
const ANNEX_WORDS: usize = ANNEX_BYTES as usize / 4;
/// What lies after each annex.
const BEYOND: [u32; 256] = [0x5a5a_5a5a; 256];
/// Words in a chunk: the most that go inline, and enough for many threads.
const COUNTS: [usize; 2] = [24, 3001];

fn an_annex_may_start_as_anything(arena: &Arena) {
    for (count, other) in [(COUNTS[0], COUNTS[1]), (COUNTS[1], COUNTS[0])] {
        for garbage in [
            forged(0, count),
            forged(1, count),
            pattern(5, ANNEX_WORDS),
            vec![!0; ANNEX_WORDS],
        ] {
            let link = Annexed::new(arena, &garbage);
            // The first launch ends within the first lap, and the second within the third.
            link.carry(LINK_SLOTS - 1, count, Pace::ConsumerFirst);
            link.carry(LINK_SLOTS + 2, count, Pace::ConsumerFirst);
            link.carry(2 * LINK_SLOTS + 1, other, Pace::Free);
            link.carry(LINK_SLOTS + 1, count, Pace::Free);
        }
    }
}

fn an_annex_hides_no_wrong_tag(arena: &Arena) {
    for count in COUNTS {
        for sound in [1, LINK_SLOTS, 2 * LINK_SLOTS + 1] {
            for (signature, sent) in [(SIGNATURE + 1, count), (SIGNATURE, count - 1)] {
                // The annex starts with the very tag that the consumer expects.
                let annexed = Annexed::new(arena, &forged(1, count));
                annexed.carry(sound, count, Pace::Free);

                let Annexed { link, health, .. } = annexed;
                let buffer = || arena.buffer(&vec![0; count], 0);
                let mut producer = annexed.producer(1, sent, buffer(), None);
                producer.loops[0].signature = signature;
                arena.run(&[&producer, &annexed.consumer(1, count, buffer())], || ());

                let reported = [&health.mismatch, &health.abort].map(|word| word.load(SeqCst));
                let what =
                    format_args!("chunk {sound}'s tag was not reported in `mismatch` and `abort`");
                assert_elements(what, &reported, &[1, 1]);
                assert_bits(
                    "`wrong_link`",
                    health.wrong_link.load(SeqCst),
                    link.control.address,
                );
                let expected = tag(SIGNATURE, 4 * count as u32);
                assert_bits("`expected_tag`", health.expected_tag.load(SeqCst), expected);
                let freed = link.control.freed.load(SeqCst);
                assert_is("the wrong chunk was freed: `freed`", freed, sound as u64);
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Pace {
    Free,
    /// Each chunk is held back until the consumer waits for it, and so has met the slot's old
    /// content.
    ConsumerFirst,
}

/// A link with an annex, and the communicator that it belongs to.
pub(super) struct Annexed<'a> {
    arena: &'a Arena<'a>,
    health: Visible<'a, Health>,
    pub link: Link<'a>,
    /// The first address past the annex.
    end: u64,
    is_shared: bool,
}

impl<'a> Annexed<'a> {
    pub fn new(arena: &'a Arena, garbage: &[u32]) -> Self {
        let ring = vec![0; LINK_SLOTS * SLOT_BYTES as usize / 4];
        let content = [&ring, garbage, &BEYOND].concat();
        // Other device memory may be unfit for flags. Without `ipc`, the core makes no such link.
        let is_shared = !tables().ipc.is_null();
        let bytes = size_of_val(&*content);
        let payload = match is_shared {
            true => arena.device.share(bytes as u64).unwrap().0,
            false => arena.take(MemoryKind::Device, bytes),
        };
        arena.write(payload, &content);
        Self {
            arena,
            health: arena.health(),
            link: arena.link_at(payload, SLOT_BYTES),
            end: payload + size_of_val(&*ring) as u64 + u64::from(ANNEX_BYTES),
            is_shared,
        }
    }

    /// Passes chunks of `count` words in one launch of each end, and checks all that it leaves.
    fn carry(&self, chunks: usize, count: usize, pace: Pace) {
        let arena = self.arena;
        let control = self.link.control;
        let first = control.posted.load(SeqCst) as usize;
        let values = pattern(10 + first, chunks * count);
        let output = arena.buffer(&vec![0; values.len()], 0);
        let gate = (pace == Pace::ConsumerFirst).then(|| arena.link(MemoryKind::Host, 128));
        let producer = self.producer(chunks, count, arena.buffer(&values, 0), gate);
        arena.run(&[&producer, &self.consumer(chunks, count, output)], || {
            if let Some(gate) = gate {
                (0..chunks).for_each(|round| self.let_through(first + round, gate, round));
            }
        });

        let total = first + chunks;
        let which = format!("chunks {first} to {} of {count} words", total - 1);
        assert!(self.health.abort.load(SeqCst) == 0, "{which} were refused");
        arena.assert_holds(format_args!("{which} arrived wrong"), output, &values);
        let mut stamps = [0; LINK_SLOTS];
        (0..total).for_each(|n| stamps[n % LINK_SLOTS] = n as u64 + 1);
        self.link
            .assert_stamps(&format!("the link after {which}"), stamps);
        let counters = [&control.posted, &control.freed, &control.consumed];
        let counters = counters.map(|counter| counter.load(SeqCst) as usize);
        let what = format_args!("`posted`, `freed` and `consumed` after {which}");
        assert_elements(what, &counters, &[total; 3]);
        arena.assert_holds(
            format_args!("{which} wrote past the annex"),
            self.end,
            &BEYOND,
        );
    }

    /// Lets the producer send chunk `n`, once the consumer has looked for it in vain.
    fn let_through(&self, n: usize, gate: Link, round: usize) {
        let control = self.link.control;
        let stamp = n as u64 + 1;
        let is_taken = || control.freed.load(SeqCst) >= stamp;
        let has_stopped = || self.health.abort.load(SeqCst) != 0;
        eventually("the empty ring is reported", || {
            control.consumer_wants.load(SeqCst) == stamp || is_taken() || has_stopped()
        });
        let is_fooled = is_taken() || has_stopped();
        assert!(!is_fooled, "chunk {n} was read before it was sent");

        eventually("the gate has a free slot", || {
            gate.control.freed.load(SeqCst) as usize + LINK_SLOTS > round
        });
        gate.publish(round, tag(SIGNATURE, 4));
        eventually("the stamp and `freed` follow the chunk", || {
            self.link.stamps()[n % LINK_SLOTS] == stamp && is_taken()
        });
    }

    /// With a gate, it takes a word from there before each chunk.
    fn producer(&self, chunks: usize, count: usize, input: u64, gate: Option<Link>) -> Work {
        let mut work = Work::new(self.health, chunks);
        let to = work.sender(self.link);
        work.ends[0].flags |= END_HAS_ANNEX;
        if let Some(gate) = gate {
            work.receive(1, gate, local(self.arena.buffer(&[0], 0), 0));
        }
        work.step(count, &[local(input, count)], &[to]);
        work
    }

    fn consumer(&self, chunks: usize, count: usize, output: u64) -> Work {
        let mut work = Work::new(self.health, chunks);
        work.receive(count, self.link, local(output, count));
        work.ends[0].flags |= END_HAS_ANNEX;
        work
    }
}

impl Drop for Annexed<'_> {
    fn drop(&mut self) {
        if self.is_shared {
            // SAFETY: the work is done. A failure here would only hide an earlier one.
            let _ = unsafe { self.arena.device.release(self.link.payload) };
        }
    }
}

/// What an earlier link may have left in the same memory: the slots of that lap, all published.
fn forged(lap: usize, count: usize) -> Vec<u32> {
    let tag = tag(SIGNATURE, 4 * count as u32);
    let mut words = pattern(6, ANNEX_WORDS);
    for (index, slot) in words.chunks_mut(size_of::<Slot>() / 4).enumerate() {
        let stamp = (lap * LINK_SLOTS + index + 1) as u64;
        let head = [stamp, tag, complement(tag), 0].map(|word| [word as u32, (word >> 32) as u32]);
        slot[..8].copy_from_slice(head.as_flattened());
    }
    words
}
