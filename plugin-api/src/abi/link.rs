use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use abi_stable::StableAbi;

/// The number of slots in a link's ring.
pub const LINK_SLOTS: usize = 4;

/// A payload of at most this many bytes travels inside its slot.
pub const INLINE_BYTES: usize = 96;

/// The value that releases every wait on a flag. No counter or tag reaches it, and it is not so
/// high that a cyclic comparison takes it for a low one.
pub const FLAG_RELEASED: u64 = 1 << 62;

/// The descriptor of one chunk in a link. It fills two cache lines.
#[repr(C)]
#[derive(Debug, StableAbi)]
pub struct Slot {
    /// The chunk's position in the link, plus one. Storing it publishes the slot and its payload.
    pub stamp: AtomicU64,
    /// The call's signature (30 bits) times 2^32, plus the payload's length in bytes.
    pub tag: AtomicU64,
    /// `FLAG_RELEASED - 1 - tag`. With it, two waits for "at least" test the tag for equality.
    pub complement: AtomicU64,
    /// Zero, unless the payload lies at this address instead. A device is lent one only as
    /// `OPERAND_LENT` says.
    pub lent: AtomicU64,
    /// The payload, if it has at most `INLINE_BYTES`.
    // Atomic only so that it may change behind a `&Slot`. `stamp` and `freed` order its plain copies.
    #[sabi(unsafe_change_type = [u8; INLINE_BYTES])]
    pub tiny: [AtomicU8; INLINE_BYTES],
}

/// The host-visible part of a link: a one-way ring of slots between a producer and a consumer.
///
/// Chunk `n`, counted from zero over the link's life, uses slot `n % LINK_SLOTS`. Its payload lies
/// in the slot if it is tiny, and otherwise at `payload + (n % LINK_SLOTS) * slot_bytes`.
///
/// - The producer waits for `freed + LINK_SLOTS > n`, writes the payload, `tag` and `complement`,
///   and then stores `stamp = n + 1` with release ordering at system scope.
/// - The consumer waits for `stamp >= n + 1` with acquire ordering, checks `tag`, reads the
///   payload, which it may overwrite, and then stores `freed = n + 1` with release ordering.
///
/// An executor takes its first position from `posted` or `consumed`, and leaves them up to date, so
/// that any executor can follow it, and a replayed graph needs no host call.
#[repr(C)]
#[derive(Debug, StableAbi)]
pub struct LinkControl {
    /// The ring.
    pub slots: [Slot; LINK_SLOTS],
    /// How many chunks the producer has published. Only the producer reads it, so it may lag
    /// until the end of the lane.
    pub posted: AtomicU64,
    /// Gives `posted` cache lines of its own.
    pub after_posted: [u64; 15],
    /// How many chunks the consumer has finished with.
    pub freed: AtomicU64,
    /// The same as `freed`, but read only by the consumer, since an abort raises `freed`.
    pub consumed: AtomicU64,
    /// Gives those two cache lines of their own.
    pub after_consumed: [u64; 14],
    /// For diagnosis: a fused producer that has waited long for chunk `n`'s slot stores `n + 1`.
    pub producer_wants: AtomicU64,
    /// For diagnosis: a fused consumer that has waited long for chunk `n` stores `n + 1`.
    pub consumer_wants: AtomicU64,
    /// Not zero while the producer's chunks can be trusted. A stream whose waits are released runs
    /// on and publishes garbage, so the core clears this first.
    pub intact: AtomicU64,
    /// Pads the structure to whole pairs of cache lines.
    pub after_intact: [u64; 13],
}

/// The host-visible words through which a communicator's lanes are stopped, and report a fault.
#[repr(C)]
#[derive(Debug, StableAbi)]
pub struct Health {
    /// Not zero: every lane of the communicator must end at once, and publish nothing more.
    /// A waiting lane polls it.
    pub abort: AtomicU32,
    /// Set to one by an executor that found a tag other than the one it expected, or a guarded
    /// link that is not intact. It leaves that slot as it is, publishes nothing from it,
    /// stores `wrong_link` and `expected_tag`, then this, and then sets `abort`.
    pub mismatch: AtomicU32,
    /// The `control` address of the link that holds the wrong tag.
    pub wrong_link: AtomicU64,
    /// The tag that the executor expected.
    pub expected_tag: AtomicU64,
}

/// The tag of a chunk of `bytes` that belongs to a call with `signature`.
pub const fn tag(signature: u32, bytes: u32) -> u64 {
    (signature as u64) << 32 | bytes as u64
}

/// The value of [`Slot::complement`] that goes with `tag`.
pub const fn complement(tag: u64) -> u64 {
    (FLAG_RELEASED - 1).wrapping_sub(tag)
}
