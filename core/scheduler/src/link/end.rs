//! One rank's end of a link.

use std::collections::VecDeque;
use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use anyccl_host::DeviceFlag;
use anyccl_planner::{Executor, LinkKey, Planner, Rank, RouteKind};
use anyccl_plugin_api::abi::{self, INLINE_BYTES, LinkControl, LinkEnd, Slot};
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::protocol::{self, SLOTS, Word};
use crate::memory::Block;

/// Which end of a link a rank has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    /// It sends.
    Produce,
    /// It receives.
    Consume,
}

/// Names an end among those of a rank.
pub type EndKey = (LinkKey, Direction);

/// The room in front of a payload ring: a `LinkControl`, and what else the ends tell each other.
pub const HEADER_BYTES: u64 = 4096;

/// This rank's end of a link. A *position* counts the link's chunks from zero.
pub struct End {
    /// The link.
    pub key: LinkKey,
    /// Which end it is.
    pub direction: Direction,
    /// How chunks get to the other end.
    pub kind: RouteKind,
    /// Its addresses on the device.
    pub on_device: LinkEnd,
    /// Whether two CPU ranks map it, so that one core reads the chunks where another wrote them.
    pub(crate) is_between_cpus: bool,
    /// How many chunks it will have moved once all submitted work is done. Replays move more.
    pub demand: AtomicU64,
    /// The bytes of those chunks. It orders nothing.
    pub bytes: AtomicU64,
    /// A producer's count of chunks up to the last that it lends from a registered buffer.
    pub(crate) lent: AtomicU64,
    /// Whether a graph has captured it.
    pub captured: AtomicBool,
    /// The next position that the basic executor enqueues. The queue's lock orders it.
    pub(crate) enqueued: AtomicU64,
    seen_freed: AtomicU64,
    /// The positions and tags that a stream waits for, since it cannot report a wrong tag itself.
    expected: Mutex<VecDeque<(u64, u64)>>,
    /// Starts with the `LinkControl`.
    header: Block,
    /// The payload ring, unless that follows the header.
    ring: Option<Block>,
}

/// What a stream must do around one step, to move a chunk through each of the step's links.
#[derive(Default)]
pub(crate) struct StepFlags {
    pub wait_before: SmallVec<[DeviceFlag; 16]>,
    pub wait_after: SmallVec<[DeviceFlag; 8]>,
    pub write_last: SmallVec<[DeviceFlag; 16]>,
}

impl End {
    /// The end of `rank`, in this memory.
    ///
    /// # Safety
    ///
    /// `header` must be host memory whose first `HEADER_BYTES` are initialised. The ring, in `ring`
    /// or else after those bytes, must have room for all slots, and an annex if the link has one.
    pub unsafe fn new(
        (key, direction): EndKey,
        topology: &dyn Planner,
        rank: Rank,
        header: Block,
        ring: Option<Block>,
    ) -> Self {
        let control = header.allocation.device;
        let payload = ring.as_ref().map(|ring| ring.allocation.device);
        let produces = direction == Direction::Produce;
        let kind = topology.route(rank, key.peer).kind;
        // The peer's stream may publish to such a link directly, and garbage once it is released.
        let is_guarded = !produces
            && kind != RouteKind::Pumped
            && topology.executor(key.peer) != Executor::Fused;
        let is_host = |rank| topology.member(rank).device.is_host;
        let joins_hosts = is_host(rank) && is_host(key.peer);
        let end = Self {
            key,
            direction,
            kind,
            on_device: LinkEnd {
                control,
                payload: payload.unwrap_or(control + HEADER_BYTES),
                slot_bytes: topology.slot_bytes(rank, key.peer, key.class) as u32,
                flags: u32::from(produces) * abi::END_PRODUCES
                    + u32::from(is_guarded) * abi::END_GUARDED
                    + u32::from(topology.has_annex(rank, key.peer)) * abi::END_HAS_ANNEX,
            },
            is_between_cpus: joins_hosts && kind == RouteKind::Mapped,
            demand: AtomicU64::new(0),
            bytes: AtomicU64::new(0),
            lent: AtomicU64::new(0),
            captured: AtomicBool::new(false),
            enqueued: AtomicU64::new(0),
            seen_freed: AtomicU64::new(0),
            expected: Mutex::default(),
            header,
            ring,
        };
        if produces || kind == RouteKind::Pumped {
            protocol::open(end.control());
        }
        end
    }

    /// The link's counters, at the start of its header.
    #[inline]
    pub fn control(&self) -> &LinkControl {
        // SAFETY: `new` was given an initialised header, which `self` keeps, and every field that
        // others write is atomic.
        unsafe { &*(self.header.allocation.host as *const LinkControl) }
    }

    /// The device address of a chunk's payload.
    #[inline]
    pub fn payload(&self, position: u64, bytes: u64) -> u64 {
        if bytes > INLINE_BYTES as u64 {
            return self.in_ring(position);
        }
        let slot = position % SLOTS * size_of::<Slot>() as u64;
        self.on_device.control + slot + offset_of!(Slot, tiny) as u64
    }

    /// The device address of a chunk's place in the ring.
    pub fn in_ring(&self, position: u64) -> u64 {
        self.on_device.payload + position % SLOTS * u64::from(self.on_device.slot_bytes)
    }

    /// The host address of a device address in the header, or in a ring that follows it.
    pub fn on_host(&self, address: u64) -> u64 {
        self.header.allocation.host + (address - self.header.allocation.device)
    }

    pub(crate) fn memory_bytes(&self) -> u64 {
        self.header.charged + self.ring.as_ref().map_or(0, |ring| ring.charged)
    }

    /// The position of its next chunk. Only this rank stores the counter.
    #[inline]
    pub fn position(&self) -> u64 {
        match self.direction {
            Direction::Produce => self.control().posted.load(Relaxed),
            Direction::Consume => self.control().consumed.load(Relaxed),
        }
    }

    /// Whether the producer has published the chunk at `position`.
    #[inline]
    pub fn is_published(&self, position: u64) -> bool {
        protocol::is_published(self.control(), position)
    }

    /// Whether the slot for a chunk is free. Only the producer may ask.
    #[inline]
    pub fn has_room(&self, position: u64) -> bool {
        protocol::has_room(self.control(), &self.seen_freed, position)
    }

    /// Whether a host thread can move the next chunk now.
    #[inline]
    pub(crate) fn is_ready(&self) -> bool {
        match self.direction {
            Direction::Produce => self.has_room(self.position()),
            Direction::Consume => self.is_published(self.position()) && !self.is_poisoned(),
        }
    }

    /// Whether the next chunk, which must have arrived, belongs to the call that expects `tag`.
    #[inline]
    pub(crate) fn next_matches(&self, tag: u64) -> bool {
        abi::tags_match(protocol::tag(self.control(), self.position()), tag)
    }

    /// Publishes or frees the next chunk, from a host thread.
    #[inline]
    pub(crate) fn advance(&self, tag: u64) {
        let position = self.position();
        if self.direction == Direction::Consume {
            return protocol::free(self.control(), position);
        }
        protocol::publish(self.control(), position, tag);
        // A store that changes nothing fetches the next slot while this rank waits anyway.
        if self.is_between_cpus && self.has_room(position + 1) {
            protocol::set_zero_copy(self.control(), position + 1, 0);
        }
    }

    /// Has the pump send the next chunk from `address`. It reads there until the chunk is freed.
    pub(crate) fn send_from(&self, address: u64) {
        protocol::set_zero_copy(self.control(), self.position(), address);
    }

    /// Whether the consumer has yet to finish with a registered buffer of this rank's.
    pub fn has_loans(&self) -> bool {
        let last = self.lent.load(Relaxed).checked_sub(1);
        last.is_some_and(|last| !self.is_freed(last))
    }

    /// Whether the consumer has finished with the chunk at `position`.
    pub fn is_freed(&self, position: u64) -> bool {
        protocol::freed(self.control()) > position
    }

    /// Whether a stream would not have to wait for the next chunk that is not yet enqueued.
    pub(crate) fn is_ready_to_enqueue(&self) -> bool {
        let position = self.enqueued.load(Relaxed);
        match self.direction {
            Direction::Produce => self.has_room(position),
            Direction::Consume => self.is_published(position),
        }
    }

    /// Adds the flags with which a stream moves the next chunk that is not yet enqueued.
    pub(crate) fn enqueue(&self, tag: u64, checks_tag: bool, flags: &mut StepFlags) {
        let control = self.control();
        let position = self.enqueued.load(Relaxed);
        self.enqueued.store(position + 1, Relaxed);
        let flag = |(word, value): Word<'_>| self.header.word(word).flag(value);
        if self.direction == Direction::Produce {
            if !self.has_room(position) {
                (flags.wait_before).push(flag(protocol::room(control, position)));
            }
            (flags.write_last).extend(protocol::publication(control, position, tag).map(flag));
            return;
        }
        (flags.wait_before).push(flag(protocol::arrival(control, position)));
        if checks_tag {
            self.pending_tags().push_back((position, tag));
            (flags.wait_before).extend(protocol::tag_bounds(control, position, tag).map(flag));
        }
        if self.on_device.flags & abi::END_GUARDED != 0 {
            flags.wait_after.push(flag(protocol::integrity(control)));
        }
        (flags.write_last).extend(protocol::consumption(control, position).map(flag));
    }

    /// The tag that a stream waits for, if the slot holds another.
    pub fn unmet_expectation(&self) -> Option<u64> {
        let &(position, tag) = self.pending_tags().front()?;
        protocol::has_other_tag(self.control(), position, tag).then_some(tag)
    }

    /// A number that changes whenever a chunk moves.
    pub fn progress(&self) -> u64 {
        let control = self.control();
        let stamps = control.slots.iter().map(|slot| slot.stamp.load(Relaxed));
        stamps.fold(control.freed.load(Relaxed), u64::wrapping_add)
    }

    /// Whether this rank's work cannot finish unless the peer does more.
    pub fn needs_peer(&self) -> bool {
        let wanted = self.demand.load(Relaxed).max(self.kernel_wants());
        match self.direction {
            Direction::Consume => wanted.checked_sub(1).is_some_and(|last| {
                !self.is_published(last) || self.is_poisoned() && self.position() <= last
            }),
            Direction::Produce => {
                wanted > self.control().freed.load(Relaxed) + SLOTS
                    || self.has_unsent()
                    || self.has_loans()
            }
        }
    }

    /// Whether it needs the peer now, and not only for a later chunk.
    pub fn is_blocked(&self) -> bool {
        let position = self.position();
        self.needs_peer()
            && match self.direction {
                Direction::Consume => !self.is_published(position),
                Direction::Produce => {
                    let room = protocol::freed(self.control()) + SLOTS;
                    position >= room.min(self.demand.load(Relaxed))
                }
            }
    }

    /// One more than the last position for which a fused executor has waited long.
    pub(super) fn kernel_wants(&self) -> u64 {
        match self.direction {
            Direction::Produce => self.control().producer_wants.load(Relaxed),
            Direction::Consume => self.control().consumer_wants.load(Relaxed),
        }
    }

    /// Whether a chunk is published that the network has not taken yet.
    #[inline]
    pub fn has_unsent(&self) -> bool {
        (self.kind, self.direction) == (RouteKind::Pumped, Direction::Produce)
            && self.is_published(self.control().freed.load(Relaxed))
    }

    /// Whether this rank can see a published chunk that the consumer has yet to take.
    pub fn has_untaken(&self) -> bool {
        (self.kind, self.direction) != (RouteKind::Pumped, Direction::Produce)
            && self.is_published(self.control().consumed.load(Relaxed))
    }

    /// Whether the producer's stream was released, so that what has been read from the link may be
    /// garbage. It means something only once a chunk is published.
    #[inline]
    pub fn is_poisoned(&self) -> bool {
        protocol::is_poisoned(self.control())
    }

    /// Whether submitted work has yet to move a chunk through it.
    pub fn is_busy(&self) -> bool {
        let position = match self.direction {
            Direction::Produce => protocol::posted(self.control()),
            Direction::Consume => self.position(),
        };
        position < self.demand.load(Relaxed) || self.has_loans()
    }

    /// Locks `expected`, without the chunks that have been consumed.
    fn pending_tags(&self) -> parking_lot::MutexGuard<'_, VecDeque<(u64, u64)>> {
        let mut expected = self.expected.lock();
        let next = self.position();
        while expected.pop_front_if(|(at, _)| *at < next).is_some() {}
        expected
    }
}
