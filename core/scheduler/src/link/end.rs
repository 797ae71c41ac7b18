use std::collections::VecDeque;
use std::mem::offset_of;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use anyccl_planner::{LinkKey, RouteKind};
use anyccl_plugin_api::abi::{self, INLINE_BYTES, LinkControl, LinkEnd, Slot};
use anyccl_socket::Instant;
use parking_lot::Mutex;

use super::protocol;
pub(crate) use super::protocol::SLOTS;
use crate::Error;
use crate::device::Block;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Direction {
    Produce,
    Consume,
}

pub(crate) type EndKey = (LinkKey, Direction);

/// This rank's end of a link. The protocol is that of [`LinkControl`].
pub(crate) struct End {
    pub key: LinkKey,
    pub direction: Direction,
    pub kind: RouteKind,
    /// Whether this rank's processor reads chunks where another core wrote them.
    pub reads_from_core: bool,
    /// Its addresses on the device.
    pub on_device: LinkEnd,
    /// How many chunks it will have moved once all submitted work is done. Once a graph has
    /// captured it, replays move more.
    pub demand: AtomicU64,
    pub captured: AtomicBool,
    /// The next chunk that the basic executor enqueues. Only the caller's thread uses it.
    pub enqueued: AtomicU64,
    /// What the producer last saw in `freed`, so that it seldom needs the consumer's cache line.
    seen_freed: AtomicU64,
    /// The positions and tags that a stream waits for; it cannot report a wrong one itself.
    expected: Mutex<VecDeque<(u64, u64)>>,
    /// Why its connection will deliver no more, and since when.
    pub broken: OnceLock<(Error, Instant)>,
    /// Starts with the `LinkControl`.
    header: Block,
    /// The payload ring, unless that follows the header.
    ring: Option<Block>,
}

/// The room in front of a payload ring: a `LinkControl`, and what else the ends tell each other.
pub(super) const HEADER_BYTES: u64 = 4096;

impl End {
    /// `flags` are its `END_*` bits, but for the direction. `joins_hosts` says that both ranks are
    /// on host devices.
    ///
    /// # Safety
    ///
    /// `header` must be host memory whose first `HEADER_BYTES` are initialised. The ring, in `ring`
    /// or else after those bytes, must have room for all slots, and an annex if the flags say so.
    pub(super) unsafe fn new(
        (key, direction): EndKey,
        kind: RouteKind,
        slot_bytes: u64,
        flags: u32,
        joins_hosts: bool,
        header: Block,
        ring: Option<Block>,
    ) -> Self {
        let control = header.allocation.device;
        let payload = ring.as_ref().map(|ring| ring.allocation.device);
        let end = Self {
            key,
            direction,
            kind,
            reads_from_core: joins_hosts
                && (kind, direction) == (RouteKind::Mapped, Direction::Consume),
            on_device: LinkEnd {
                control,
                payload: payload.unwrap_or(control + HEADER_BYTES),
                slot_bytes: slot_bytes as u32,
                flags: flags | (u32::from(direction == Direction::Produce) * abi::END_PRODUCES),
            },
            demand: AtomicU64::new(0),
            captured: AtomicBool::new(false),
            enqueued: AtomicU64::new(0),
            seen_freed: AtomicU64::new(0),
            expected: Mutex::default(),
            broken: OnceLock::new(),
            header,
            ring,
        };
        if direction == Direction::Produce || kind == RouteKind::Pumped {
            // Published with the first chunk.
            end.control().intact.store(1, Relaxed);
        }
        end
    }

    pub fn control(&self) -> &LinkControl {
        // SAFETY: the promise of `new`, and every field that others write is atomic.
        unsafe { &*(self.header.allocation.host as *const LinkControl) }
    }

    pub fn slot(&self, position: u64) -> &Slot {
        protocol::slot(self.control(), position)
    }

    /// The device address of a chunk's slot.
    pub fn slot_address(&self, position: u64) -> u64 {
        self.on_device.control + position % SLOTS * size_of::<Slot>() as u64
    }

    /// The device address of a chunk's payload.
    pub fn payload(&self, position: u64, bytes: u64) -> u64 {
        if bytes <= INLINE_BYTES as u64 {
            return self.slot_address(position) + offset_of!(Slot, tiny) as u64;
        }
        self.in_ring(position)
    }

    /// The device address of a chunk's place in the ring.
    pub(super) fn in_ring(&self, position: u64) -> u64 {
        self.on_device.payload + position % SLOTS * u64::from(self.on_device.slot_bytes)
    }

    /// The host address of a device address in the header, or in a ring that follows it.
    pub(super) fn on_host(&self, address: u64) -> u64 {
        self.header.allocation.host + (address - self.header.allocation.device)
    }

    pub fn memory_bytes(&self) -> u64 {
        self.header.charged() + self.ring.as_ref().map_or(0, Block::charged)
    }

    /// Its next chunk. Only this rank stores the counter.
    pub fn position(&self) -> u64 {
        match self.direction {
            Direction::Produce => self.control().posted.load(Relaxed),
            Direction::Consume => self.control().consumed.load(Relaxed),
        }
    }

    pub fn is_published(&self, position: u64) -> bool {
        protocol::is_published(self.control(), position)
    }

    /// Whether the slot for a chunk is free. Only the producer may ask.
    pub fn has_room(&self, position: u64) -> bool {
        protocol::has_room(self.control(), &self.seen_freed, position)
    }

    pub fn publish(&self, position: u64, tag: u64) {
        protocol::publish(self.control(), position, tag);
    }

    pub fn free(&self, position: u64) {
        protocol::free(self.control(), position);
    }

    /// A number that changes whenever a chunk moves.
    pub fn progress(&self) -> u64 {
        let control = self.control();
        let stamps = control.slots.iter().map(|slot| slot.stamp.load(Relaxed));
        stamps.fold(control.freed.load(Relaxed), u64::wrapping_add)
    }

    /// Whether this rank's work cannot finish unless the peer does more.
    pub fn needs_peer(&self) -> bool {
        let control = self.control();
        let wanted = |word: &AtomicU64| self.demand.load(Relaxed).max(word.load(Relaxed));
        match self.direction {
            Direction::Consume => {
                let last = wanted(&control.consumer_wants).checked_sub(1);
                last.is_some_and(|last| {
                    !self.is_published(last) || self.is_spoiled() && self.position() <= last
                })
            }
            Direction::Produce => {
                let full = wanted(&control.producer_wants) > control.freed.load(Relaxed) + SLOTS;
                full || self.has_unsent()
            }
        }
    }

    /// Whether a chunk is published that the network has not taken yet.
    pub fn has_unsent(&self) -> bool {
        (self.kind, self.direction) == (RouteKind::Pumped, Direction::Produce)
            && self.is_published(self.control().freed.load(Relaxed))
    }

    /// Whether this rank can see a published chunk that the consumer has yet to take.
    pub fn has_untaken(&self) -> bool {
        (self.kind, self.direction) != (RouteKind::Pumped, Direction::Produce)
            && self.is_published(self.control().consumed.load(Relaxed))
    }

    /// Notes that a stream will wait for this tag.
    pub fn expect(&self, position: u64, tag: u64) {
        let mut expected = self.expected.lock();
        self.forget_freed(&mut expected);
        expected.push_back((position, tag));
    }

    /// The tag that a stream waits for, if the slot holds another.
    pub fn unmet_expectation(&self) -> Option<u64> {
        let mut expected = self.expected.lock();
        self.forget_freed(&mut expected);
        let &(position, tag) = expected.front()?;
        protocol::has_other_tag(self.control(), position, tag).then_some(tag)
    }

    /// Whether the producer's stream was released, so that what has been read from the link may be
    /// garbage. It means something only once a chunk is published.
    pub fn is_spoiled(&self) -> bool {
        protocol::is_spoiled(self.control())
    }

    /// Whether submitted work has yet to move a chunk through it.
    pub fn is_busy(&self) -> bool {
        self.position() < self.demand.load(Relaxed)
    }

    /// Marks a producer's end, before any stream is released.
    pub fn spoil(&self) {
        if self.direction == Direction::Produce {
            protocol::spoil(self.control());
        }
    }

    /// Ends every wait of a stream on this end. The peer may lower the flags again.
    pub fn release(&self) {
        match self.direction {
            Direction::Produce => protocol::release_producer(self.control()),
            Direction::Consume => protocol::release_consumer(self.control()),
        }
    }

    fn forget_freed(&self, expected: &mut VecDeque<(u64, u64)>) {
        let freed = self.position();
        while expected
            .pop_front_if(|(position, _)| *position < freed)
            .is_some()
        {}
    }
}
