//! Submissions built by hand, and the memory and links that they use.
#![allow(
    missing_docs,
    reason = "only the tests of our own plugins use this from outside"
)]

use std::fmt::Display;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use anyccl_plugin_api::abi::*;
use anyccl_plugin_api::{Fused, Result};
use bytemuck::{cast_slice, pod_collect_to_vec};

use crate::compare::assert_elements;
use crate::device::{PluginFile, Rig};
use crate::wait::{A_WHILE, eventually};

pub const SIGNATURE: u32 = 0x2345_6789;
const ARENA_BYTES: u64 = 16 << 20;

/// Zeroed host and device memory, handed out in pieces.
pub struct Arena<'a, D: Fused = PluginFile> {
    pub device: &'a D,
    pub(crate) rig: Rig<'a, D>,
    /// By `MemoryKind`, each with the bytes used.
    areas: [(Allocation, AtomicU64); 2],
}

/// Something in host memory, whose address on the device may be another.
pub struct Visible<'a, T> {
    host: &'a T,
    pub address: u64,
}

#[derive(Clone, Copy)]
pub struct Link<'a> {
    pub control: Visible<'a, LinkControl>,
    pub payload: u64,
    pub slot_bytes: u32,
}

#[derive(Default)]
pub struct Work {
    pub lanes: Vec<Lane>,
    pub loops: Vec<Loop>,
    pub steps: Vec<Step>,
    pub operands: Vec<Operand>,
    pub ends: Vec<LinkEnd>,
}

impl<'a, D: Fused> Arena<'a, D> {
    pub fn new(device: &'a D) -> Self {
        let rig = Rig::new(device);
        let areas = [MemoryKind::Device, MemoryKind::Host].map(|kind| {
            let area = rig.alloc(kind, ARENA_BYTES as usize);
            rig.upload(area.device, &vec![0; ARENA_BYTES as usize]);
            (area, AtomicU64::new(0))
        });
        Self { device, rig, areas }
    }

    pub fn take(&self, kind: MemoryKind, bytes: usize) -> u64 {
        let (area, used) = &self.areas[kind as usize];
        let bytes = (bytes as u64).next_multiple_of(128);
        let start = used.fetch_add(bytes, SeqCst);
        assert!(start + bytes <= ARENA_BYTES, "the check is too large");
        area.device + start
    }

    /// Device memory that holds `values`, `offset` bytes past an aligned address.
    pub fn buffer(&self, values: &[u32], offset: usize) -> u64 {
        let address = self.take(MemoryKind::Device, offset + size_of_val(values)) + offset as u64;
        self.write(address, values);
        address
    }

    pub fn health(&self) -> Visible<'_, Health> {
        self.visible()
    }

    /// The host's address of host memory that `take` has given.
    pub fn on_host(&self, address: u64) -> u64 {
        let (area, _) = &self.areas[MemoryKind::Host as usize];
        address - area.device + area.host
    }

    /// `T` must consist of integers.
    fn visible<T>(&self) -> Visible<'_, T> {
        let address = self.take(MemoryKind::Host, size_of::<T>());
        // SAFETY: the memory is zeroed and aligned, and lives as long as the arena.
        let host = unsafe { &*(self.on_host(address) as *const T) };
        Visible { host, address }
    }

    pub fn link(&self, kind: MemoryKind, slot_bytes: u32) -> Link<'_> {
        let payload = self.take(kind, LINK_SLOTS * slot_bytes as usize);
        self.link_at(payload, slot_bytes)
    }

    /// A link whose ring the caller has placed.
    pub fn link_at(&self, payload: u64, slot_bytes: u32) -> Link<'_> {
        Link {
            control: self.visible(),
            payload,
            slot_bytes,
        }
    }

    pub fn write(&self, address: u64, values: &[u32]) {
        self.rig.upload(address, cast_slice(values));
    }

    pub fn read(&self, address: u64, count: usize) -> Vec<u32> {
        pod_collect_to_vec(&self.rig.download(address, 4 * count))
    }

    /// Fails at the first word from `address` on that is not the expected one.
    pub(crate) fn assert_holds(&self, what: impl Display, address: u64, expected: &[u32]) {
        assert_elements(what, &self.read(address, expected.len()), expected);
    }

    /// Runs each piece of work on a stream and thread of its own, and `host` meanwhile.
    pub fn run(&self, all: &[&Work], host: impl FnOnce()) {
        let device = self.device;
        let rig = Rig::new(device);
        let streams = Vec::from_iter(all.iter().map(|_| rig.stream()));
        std::thread::scope(|scope| {
            let ranks = all.iter().zip(&streams).map(|(work, &stream)| {
                // SAFETY: the rig owns the stream, and the arena outlives the work.
                scope.spawn(move || unsafe {
                    device.launch(stream, &work.submission(all.len())).unwrap();
                    device.stream_synchronize(stream).unwrap();
                })
            });
            let ranks: Vec<_> = ranks.collect();
            host();
            eventually("the lanes end", || {
                ranks.iter().all(|rank| rank.is_finished())
            });
        });
    }
}

impl<T> Copy for Visible<'_, T> {}

impl<T> Clone for Visible<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> std::ops::Deref for Visible<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.host
    }
}

impl Link<'_> {
    /// Publishes chunk `n`, as a producer does.
    pub fn publish(&self, n: usize, tag: u64) {
        let slot = &self.control.slots[n % LINK_SLOTS];
        slot.tag.store(tag, SeqCst);
        slot.complement.store(complement(tag), SeqCst);
        slot.stamp.store(n as u64 + 1, SeqCst);
    }

    /// Where chunk `n` has its payload, if that has `bytes`.
    pub fn payload_of(&self, n: usize, bytes: usize) -> u64 {
        if bytes <= INLINE_BYTES {
            let offset = n % LINK_SLOTS * size_of::<Slot>() + std::mem::offset_of!(Slot, tiny);
            return self.control.address + offset as u64;
        }
        self.payload + (n % LINK_SLOTS) as u64 * u64::from(self.slot_bytes)
    }

    pub(crate) fn assert_stamps(&self, what: &str, expected: [u64; LINK_SLOTS]) {
        assert_elements(
            format_args!("the stamps of {what}"),
            &self.stamps(),
            &expected,
        );
    }

    pub fn stamps(&self) -> [u64; LINK_SLOTS] {
        std::array::from_fn(|slot| self.control.slots[slot].stamp.load(SeqCst))
    }
}

impl Work {
    /// Work of one lane so far.
    pub fn new(health: Visible<Health>, rounds: usize) -> Self {
        let mut work = Self::default();
        work.lane(health, rounds);
        work
    }

    /// Starts a lane with a first loop of that many rounds. The next ends and loops belong to it.
    pub fn lane(&mut self, health: Visible<Health>, rounds: usize) {
        self.lanes.push(Lane {
            health: health.address,
            first_loop: self.loops.len() as u32,
            loop_count: 0,
            first_end: self.ends.len() as u32,
            end_count: 0,
        });
        self.repeat(rounds);
    }

    /// Adds a step that sends `count` words over a new end.
    pub fn send(&mut self, count: usize, from: Operand, link: Link) {
        let to = self.sender(link);
        self.step(count, &[from], &[to]);
    }

    /// Adds a step that receives `count` words over a new end.
    pub fn receive(&mut self, count: usize, link: Link, to: Operand) {
        let from = self.receiver(link);
        self.step(count, &[from], &[to]);
    }

    pub fn sender(&mut self, link: Link) -> Operand {
        self.end(link, END_PRODUCES)
    }

    pub fn receiver(&mut self, link: Link) -> Operand {
        self.end(link, 0)
    }

    /// Starts a loop of `u32` sums, to which the next steps belong.
    pub fn repeat(&mut self, rounds: usize) {
        self.lanes.last_mut().unwrap().loop_count += 1;
        self.loops.push(Loop {
            arithmetic: Arithmetic {
                data_type: DataType::U32,
                operator: Operator::Sum,
                scale: 0,
                scale_address: 0,
            },
            rounds: rounds as u64,
            first_step: self.steps.len() as u32,
            step_count: 0,
            signature: SIGNATURE,
        });
    }

    pub fn step(&mut self, count: usize, sources: &[Operand], destinations: &[Operand]) {
        self.loops.last_mut().unwrap().step_count += 1;
        self.steps.push(Step {
            count: count as u64,
            first_operand: self.operands.len() as u32,
            divisor: 0,
            source_count: sources.len() as u32,
            destination_count: destinations.len() as u32,
        });
        self.operands.extend(sources.iter().chain(destinations));
    }

    pub fn launch(&self, device: &impl Fused, stream: Stream) -> Result<()> {
        // SAFETY: the tests keep their arena until its work is done.
        unsafe { device.launch(stream, &self.submission(1)) }
    }

    pub fn submission(&self, sharers: usize) -> Submission {
        Submission {
            lanes: self.lanes.as_ptr(),
            lane_count: self.lanes.len(),
            loops: self.loops.as_ptr(),
            loop_count: self.loops.len(),
            steps: self.steps.as_ptr(),
            step_count: self.steps.len(),
            operands: self.operands.as_ptr(),
            operand_count: self.operands.len(),
            ends: self.ends.as_ptr(),
            end_count: self.ends.len(),
            sharers: sharers as u32,
        }
    }

    fn end(&mut self, link: Link, flags: u32) -> Operand {
        self.lanes.last_mut().unwrap().end_count += 1;
        self.ends.push(LinkEnd {
            control: link.control.address,
            payload: link.payload,
            slot_bytes: link.slot_bytes,
            flags,
        });
        Operand {
            end: self.ends.len() as u32 - 1,
            ..local(0, 0)
        }
    }
}

/// Panics unless `run` reports a fault, and then lasts until the abort.
pub fn assert_held_until_abort(health: &Health, run: impl FnOnce() + Send) {
    let was_held = std::thread::scope(|scope| {
        let launch = scope.spawn(run);
        eventually("the fault is reported", || {
            health.mismatch.load(SeqCst) == 1
        });
        std::thread::sleep(A_WHILE);
        let was_held = !launch.is_finished() && health.abort.load(SeqCst) == 0;
        health.abort.store(1, SeqCst);
        eventually("the abort ends the launch", || launch.is_finished());
        was_held
    });
    assert!(was_held, "the stream ran on after a fault");
}

/// Memory that advances by `count` words in each round.
pub fn local(address: u64, count: usize) -> Operand {
    Operand {
        address,
        stride: 4 * count as u64,
        end: NO_LINK,
        flags: 0,
    }
}

/// Words that differ in every byte from their neighbours, and from those of another seed.
pub fn pattern(seed: usize, count: usize) -> Vec<u32> {
    let word = |index| ((seed << 20) as u32 + index as u32 + 1).wrapping_mul(0x9e37_79b1);
    (0..count).map(word).collect()
}

pub fn sum(a: &[u32], b: &[u32]) -> Vec<u32> {
    a.iter().zip(b).map(|(a, b)| a.wrapping_add(*b)).collect()
}
