//! Launches whose memory moves between runs.

use std::sync::atomic::Ordering::SeqCst;

use anyccl_plugin_api::abi::{Forwarding, Health, MemoryKind, Relocation, RelocationTable};

use super::work::{Arena, Link, Visible, Work, assert_held_until_abort, local, pattern};
use crate::compare::{assert_bits, assert_elements};
use crate::device::Rig;
use crate::plugin::{require_table, subject};
use crate::rule::rules;

rules! { Fused;
    22 Arena(a_run_follows_its_forwardings) "With `relocation`, a run follows each forwarding that holds its key, and no other.";
    23 Arena(memory_that_is_gone_is_a_fault) "With `relocation`, memory that is gone is reported, and the launch lasts until the abort.";
}

const KEY: u64 = 0x1234_5678_9abc_def1;
const COUNT: usize = 32;

/// A lane that sends the second half of a buffer. Both the buffer and the link can move.
struct Sender<'a> {
    arena: &'a Arena<'a>,
    table: &'static RelocationTable,
    work: Work,
    health: Visible<'a, Health>,
    link: Link<'a>,
    /// Of the link, and of the buffer.
    relocations: [Relocation; 2],
}

fn a_run_follows_its_forwardings(arena: &Arena) {
    let sender = Sender::new(arena);
    let link = arena.link(MemoryKind::Device, 128);
    let buffer = arena.buffer(&pattern(2, 2 * COUNT), 0);
    for (key, used, seed) in [(KEY + 1, sender.link, 1), (KEY, link, 2)] {
        sender.forward(0, key, link.control.address, link.payload);
        sender.forward(1, key, buffer, 0);
        sender.run();
        let what = "the run has not used the old link once";
        assert_elements(what, &sender.link.stamps(), &[1, 0, 0, 0]);
        used.assert_stamps("the link that the run should use", [1, 0, 0, 0]);
        arena.assert_holds(
            "its payload",
            used.payload,
            &pattern(seed, 2 * COUNT)[COUNT..],
        );
    }
}

fn memory_that_is_gone_is_a_fault(arena: &Arena) {
    for gone in 0..2 {
        let sender = Sender::new(arena);
        let health = sender.health;
        health.wrong_link.store(1, SeqCst);
        sender.forward(gone, KEY, 0, 0);
        assert_held_until_abort(&health, || sender.run());
        assert_bits("`wrong_link`", health.wrong_link.load(SeqCst), 0);
        sender.link.assert_stamps("the old link", [0; 4]);
    }
}

impl<'a> Sender<'a> {
    fn new(arena: &'a Arena<'a>) -> Self {
        let health = arena.health();
        let link = arena.link(MemoryKind::Device, 128);
        let buffer = arena.buffer(&pattern(1, 2 * COUNT), 0);
        let mut work = Work::new(health, 1);
        work.send(COUNT, local(buffer + 4 * COUNT as u64, 0), link);
        let ranges = [(link.control.address, 1), (buffer, 8 * COUNT as u64)];
        let relocations = ranges.map(|(address, bytes)| Relocation {
            address,
            bytes,
            forwarding: arena.take(MemoryKind::Device, size_of::<Forwarding>()),
            key: KEY,
        });
        Self {
            table: require_table(),
            arena,
            work,
            health,
            link,
            relocations,
        }
    }

    fn forward(&self, index: usize, key: u64, address: u64, payload: u64) {
        let halves = [key, address, payload].map(|word| [word as u32, (word >> 32) as u32]);
        (self.arena).write(self.relocations[index].forwarding, halves.as_flattened());
    }

    fn run(&self) {
        let device = self.arena.device;
        let rig = Rig::new(device);
        let stream = rig.stream();
        let submission = self.work.submission(1);
        let mut sorted = self.relocations;
        sorted.sort_by_key(|relocation| relocation.address);
        // SAFETY: the rig waits for its stream when it is dropped, and the arena outlives that.
        let launch = |_: *mut ()| unsafe {
            (self.table.launch)(device.context(), stream, &submission, sorted.as_ptr(), 2)
        };
        subject().get("launch", launch).unwrap();
    }
}
