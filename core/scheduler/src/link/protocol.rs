//! The steps of the protocol of [`LinkControl`], with the orderings that make it work.
//!
//! `core/loom` compiles this very file with loom's atomics, so it takes those from its parent.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use anyccl_plugin_api::abi::{FLAG_RELEASED, LINK_SLOTS, complement, lowest_match, tags_match};

use super::{AtomicU64, LinkControl, Slot, fence};

pub(crate) const SLOTS: u64 = LINK_SLOTS as u64;

pub(super) fn slot(control: &LinkControl, position: u64) -> &Slot {
    &control.slots[(position % SLOTS) as usize]
}

/// `seen_freed` is the producer's own copy, so that it seldom needs the consumer's cache line.
pub(super) fn has_room(control: &LinkControl, seen_freed: &AtomicU64, position: u64) -> bool {
    if seen_freed.load(Relaxed) + SLOTS > position {
        return true;
    }
    // Acquires the consumer's last use of the slot.
    let freed = control.freed.load(Acquire);
    seen_freed.store(freed, Relaxed);
    freed + SLOTS > position
}

pub(super) fn publish(control: &LinkControl, position: u64, tag: u64) {
    let slot = slot(control, position);
    // Publishes to `has_other_tag` that the slot's last chunk was consumed.
    slot.tag.store(tag, Release);
    slot.complement
        .store(complement(lowest_match(tag)), Relaxed);
    // Publishes the slot and its payload.
    slot.stamp.store(position + 1, Release);
}

pub(super) fn is_published(control: &LinkControl, position: u64) -> bool {
    // Acquires the slot and its payload.
    slot(control, position).stamp.load(Acquire) > position
}

pub(super) fn free(control: &LinkControl, position: u64) {
    control.consumed.store(position + 1, Relaxed);
    // Publishes that the payload has been read, and perhaps overwritten.
    control.freed.store(position + 1, Release);
}

/// Whether a chunk waits in its slot with another tag. Any thread may ask.
pub(super) fn has_other_tag(control: &LinkControl, position: u64, tag: u64) -> bool {
    is_published(control, position)
        && !tags_match(slot(control, position).tag.load(Acquire), tag)
        // A slot that has been freed meanwhile may hold a later chunk's tag.
        && control.consumed.load(Relaxed) <= position
}

pub(super) fn spoil(control: &LinkControl) {
    // Must be visible, to a device too, before anything that the released stream publishes.
    control.intact.store(0, SeqCst);
}

pub(super) fn is_spoiled(control: &LinkControl) -> bool {
    // Keeps the reads of the payload before this one.
    fence(Acquire);
    control.intact.load(Relaxed) == 0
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
    // Follows `spoil` for whoever sees it.
    flag.store(FLAG_RELEASED, Release);
}
