//! The protocol of [`LinkControl`]: which words each side awaits and stores, and in what order.
//!
//! The first half names the words, which the basic executor gives to a stream as flags. The second
//! half is how a host thread uses the same words, of which the public part is for pumps.
//! `core/loom` compiles this very file.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use anyccl_plugin_api::abi::{FLAG_RELEASED, LINK_SLOTS, complement, lowest_match, tags_match};

use super::{AtomicU64, LinkControl, Slot, fence};

/// The number of slots in a link's ring.
pub const SLOTS: u64 = LINK_SLOTS as u64;

/// A word of a link, and the least value to wait for in it, or the value to store.
pub(super) type Word<'a> = (&'a AtomicU64, u64);

pub(super) fn slot(control: &LinkControl, position: u64) -> &Slot {
    &control.slots[(position % SLOTS) as usize]
}

/// What the producer awaits before it writes a chunk.
pub(super) fn room(control: &LinkControl, position: u64) -> Word<'_> {
    (&control.freed, (position + 1).saturating_sub(SLOTS))
}

/// What the producer stores, in order, once it has written a chunk.
pub(super) fn publication(control: &LinkControl, position: u64, tag: u64) -> [Word<'_>; 4] {
    let slot = slot(control, position);
    [
        (&slot.tag, tag),
        (&slot.complement, complement(lowest_match(tag))),
        arrival(control, position),
        (&control.posted, position + 1),
    ]
}

/// What the consumer awaits before it reads a chunk.
pub(super) fn arrival(control: &LinkControl, position: u64) -> Word<'_> {
    (&slot(control, position).stamp, position + 1)
}

/// Two waits that both end only if a chunk that has arrived matches `tag`.
pub(super) fn tag_bounds(control: &LinkControl, position: u64, tag: u64) -> [Word<'_>; 2] {
    let slot = slot(control, position);
    [
        (&slot.tag, lowest_match(tag)),
        (&slot.complement, complement(tag)),
    ]
}

/// What the consumer awaits after it has read a chunk, and before it passes anything on.
pub(super) fn integrity(control: &LinkControl) -> Word<'_> {
    (&control.intact, 1)
}

/// What the consumer stores, in order, once it is done with a chunk.
pub(super) fn consumption(control: &LinkControl, position: u64) -> [Word<'_>; 2] {
    [&control.consumed, &control.freed].map(|word| (word, position + 1))
}

/// How many chunks the consumer is done with.
pub(super) fn freed(control: &LinkControl) -> u64 {
    // Acquires the consumer's last use of their payloads.
    control.freed.load(Acquire)
}

/// `seen_freed` is the producer's own copy, so that it seldom needs the consumer's cache line.
pub(super) fn has_room(control: &LinkControl, seen_freed: &AtomicU64, position: u64) -> bool {
    let (_, needed) = room(control, position);
    if seen_freed.load(Relaxed) >= needed {
        return true;
    }
    let freed = freed(control);
    seen_freed.store(freed, Relaxed);
    freed >= needed
}

/// Says where a chunk's payload lies instead of in the ring, or with zero that it lies there.
#[inline]
pub fn set_zero_copy(control: &LinkControl, position: u64, address: u64) {
    // The producer's store is published with the slot, and the consumer's when it frees the slot.
    slot(control, position).lent.store(address, Relaxed);
}

/// Hands a chunk whose payload is written to the consumer. Only the producer may.
#[inline]
pub fn publish(control: &LinkControl, position: u64, tag: u64) {
    let [tag, complement, stamp, posted] = publication(control, position, tag);
    // Publishes to `has_other_tag` that the slot's last chunk was consumed.
    tag.0.store(tag.1, Release);
    complement.0.store(complement.1, Relaxed);
    // Publishes the slot and its payload.
    stamp.0.store(stamp.1, Release);
    // Publishes the stamp to `posted`.
    posted.0.store(posted.1, Release);
}

/// How many chunks the producer has published. Any thread of the producer's may ask.
pub(super) fn posted(control: &LinkControl) -> u64 {
    // Acquires their stamps, so that a rank that leaves sees what it has yet to send.
    control.posted.load(Acquire)
}

pub(super) fn is_published(control: &LinkControl, position: u64) -> bool {
    let (stamp, needed) = arrival(control, position);
    // Acquires the slot and its payload.
    stamp.load(Acquire) >= needed
}

/// The tag of a published chunk. Only its consumer may ask.
#[inline]
pub fn tag(control: &LinkControl, position: u64) -> u64 {
    slot(control, position).tag.load(Relaxed)
}

/// Where the payload of a published chunk lies, if not in the link. Only its consumer may ask.
#[inline]
pub fn zero_copy(control: &LinkControl, position: u64) -> Option<u64> {
    Some(slot(control, position).lent.load(Relaxed)).filter(|&address| address != 0)
}

/// Frees the slots of all chunks up to and including this one.
#[inline]
pub fn free(control: &LinkControl, position: u64) {
    let [consumed, freed] = consumption(control, position);
    consumed.0.store(consumed.1, Relaxed);
    // Publishes that the payload has been read, and perhaps overwritten.
    freed.0.store(freed.1, Release);
}

/// Whether a chunk waits in its slot with another tag. Any thread may ask.
pub(super) fn has_other_tag(control: &LinkControl, position: u64, tag: u64) -> bool {
    is_published(control, position)
        && !tags_match(slot(control, position).tag.load(Acquire), tag)
        // A slot that has been freed meanwhile may hold a later chunk's tag.
        && control.consumed.load(Relaxed) <= position
}

/// Lets the consumer trust a new link. The first chunk publishes this.
pub(super) fn open(control: &LinkControl) {
    let (intact, value) = integrity(control);
    intact.store(value, Relaxed);
}

pub(super) fn poison(control: &LinkControl) {
    // Must be visible, to a device too, before anything that the released stream publishes.
    control.intact.store(0, SeqCst);
}

/// Poisons a link whose consumer may be reading a buffer that the caller is about to get back.
pub(super) fn recall(control: &LinkControl) {
    poison(control);
    // Publishes that to whoever reads what the caller then writes there.
    fence(Release);
}

pub(super) fn is_poisoned(control: &LinkControl) -> bool {
    let (intact, needed) = integrity(control);
    // Keeps the reads of the payload before this one.
    fence(Acquire);
    intact.load(Relaxed) < needed
}

pub(super) fn release_producer(control: &LinkControl) {
    raise(&control.freed);
}

pub(super) fn release_consumer(control: &LinkControl) {
    let slots = control.slots.iter();
    let flags = slots.flat_map(|slot| [&slot.stamp, &slot.tag, &slot.complement]);
    flags.chain([&control.intact]).for_each(raise);
}

fn raise(flag: &AtomicU64) {
    // Publishes `poison` to whoever sees it.
    flag.store(FLAG_RELEASED, Release);
}
