//! The scheduler's own `protocol.rs`, under the interleavings and reorderings that loom can find.

mod atomics;
#[path = "../../../scheduler/src/link/protocol.rs"]
mod protocol;

use std::panic::catch_unwind;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use anyccl_plugin_api::abi::{FLAG_RELEASED, LINK_SLOTS, complement};
use loom::cell::UnsafeCell;
use loom::thread;

use atomics::{AtomicU64, ORDERED, WEAKENED, fence};
use protocol::*;

/// The words of the ABI's structure that the protocol uses.
#[derive(Default)]
struct LinkControl {
    slots: [Slot; LINK_SLOTS],
    posted: AtomicU64,
    freed: AtomicU64,
    consumed: AtomicU64,
    intact: AtomicU64,
}

#[derive(Default)]
struct Slot {
    stamp: AtomicU64,
    tag: AtomicU64,
    complement: AtomicU64,
    lent: AtomicU64,
}

#[derive(Default)]
struct Link {
    control: LinkControl,
    seen_freed: AtomicU64,
    /// loom fails the model if two threads could use one of these at once.
    payloads: [UnsafeCell<u64>; LINK_SLOTS],
    /// The first slot's payload, where a released stream may write while the consumer reads.
    contested: AtomicU64,
}

const GOOD: u64 = 1;
const GARBAGE: u64 = 2;

const MODELS: [fn(); 6] = [
    chunks_arrive_whole_as_the_ring_wraps_around,
    a_chunk_that_a_released_producer_overwrites_is_not_trusted,
    garbage_that_a_released_consumer_passes_on_is_not_trusted,
    a_lent_buffer_that_is_reused_after_a_failure_is_not_trusted,
    a_later_chunks_tag_is_no_mismatch,
    whoever_sees_a_chunk_counted_sees_it_published,
];

#[test]
fn chunks_arrive_whole_as_the_ring_wraps_around() {
    model(|| {
        let link = Link::new();
        let chunks = 0..SLOTS + 2;
        let positions = chunks.clone();
        spawn(&link, |link| {
            positions.for_each(|position| link.produce(position))
        });
        chunks.for_each(|position| link.consume(position));
    });
}

#[test]
fn a_chunk_that_a_released_producer_overwrites_is_not_trusted() {
    model(|| {
        let link = Link::new();
        link.contested.store(GOOD, Relaxed);
        (0..SLOTS).for_each(|position| link.produce(position));
        spawn(&link, |link| {
            poison(&link.control);
            release_producer(&link.control);
        });
        spawn(&link, |link| {
            wait(|| has_room(&link.control, &link.seen_freed, SLOTS));
            // A device orders a stream's operations.
            link.contested.store(GARBAGE, Release);
        });
        spawn(&link, Link::check_trust).join().unwrap();
    });
}

#[test]
fn garbage_that_a_released_consumer_passes_on_is_not_trusted() {
    model(|| {
        let input = Link::new();
        let output = Link::new();
        let [aborted, stream] = [(); 2].map(|()| output.clone());
        spawn(&input, move |input| {
            wait(|| is_published(&input.control, 0));
            stream.contested.store(GARBAGE, Relaxed);
            publish(&stream.control, 0, 0);
        });
        spawn(&input, move |input| {
            poison(&aborted.control);
            release_consumer(&input.control);
        });
        output.check_trust();
    });
}

#[test]
fn a_lent_buffer_that_is_reused_after_a_failure_is_not_trusted() {
    model(|| {
        let link = Link::new();
        link.contested.store(GOOD, Relaxed);
        link.produce(0);
        spawn(&link, |link| {
            recall(&link.control);
            link.contested.store(GARBAGE, Relaxed);
        });
        spawn(&link, Link::check_trust).join().unwrap();
    });
}

#[test]
fn whoever_sees_a_chunk_counted_sees_it_published() {
    model(|| {
        let link = Link::new();
        spawn(&link, |link| link.produce(0));
        spawn(&link, |link| {
            assert!(posted(&link.control) == 0 || is_published(&link.control, 0))
        });
    });
}

#[test]
fn a_later_chunks_tag_is_no_mismatch() {
    model(|| {
        let link = Link::new();
        (0..SLOTS).for_each(|position| link.produce(position));
        assert!(has_other_tag(&link.control, 0, tag_of(1)));
        spawn(&link, |link| link.consume(0));
        spawn(&link, |link| link.produce(SLOTS));
        spawn(&link, |link| {
            assert!(!has_other_tag(&link.control, 0, tag_of(0)))
        });
    });
}

#[test]
fn a_buffer_that_is_sent_without_a_copy_is_reused_only_after_the_pump_has_read_it() {
    model(|| {
        let link = Link::new();
        spawn(&link, |link| {
            wait(|| is_published(&link.control, 0));
            assert_eq!(tag(&link.control, 0), tag_of(0));
            assert_eq!(zero_copy(&link.control, 0), Some(0x1000));
            // SAFETY: loom checks that no other thread uses it.
            link.payload(0).with(|buffer| unsafe { buffer.read() });
            set_zero_copy(&link.control, 0, 0);
            free(&link.control, 0);
        });
        set_zero_copy(&link.control, 0, 0x1000);
        publish(&link.control, 0, tag_of(0));
        wait(|| freed(&link.control) > 0);
        // SAFETY: loom checks that no other thread uses it.
        link.payload(0).with_mut(|buffer| unsafe { *buffer = 1 });
        assert_eq!(zero_copy(&link.control, 0), None);
    });
}

#[test]
fn a_stream_that_follows_the_words_and_a_host_thread_understand_each_other() {
    model(|| {
        let (there, back) = (Link::new(), Link::new());
        // A device orders a stream's operations.
        let has_reached = |(word, value): Word<'_>| word.load(Acquire) >= value;
        let write = |(word, value): Word<'_>| word.store(value, Release);
        let answer = back.clone();
        spawn(&there, move |there| {
            wait(|| has_reached(arrival(&there.control, 0)));
            let matches = |tag| tag_bounds(&there.control, 0, tag).map(has_reached) == [true; 2];
            assert!(matches(tag_of(0)) && !matches(tag_of(0) + 1) && !matches(tag_of(0) - 1));
            assert!(has_reached(integrity(&there.control)));
            consumption(&there.control, 0).into_iter().for_each(write);
            assert!(has_reached(room(&answer.control, 0)));
            (publication(&answer.control, 0, tag_of(0)).into_iter()).for_each(write);
        });
        there.produce(0);
        back.consume(0);
        assert!(has_room(&there.control, &there.seen_freed, SLOTS));
    });
}

#[test]
fn releasing_ends_every_wait() {
    model(|| {
        let link = Link::new();
        let (control, far) = (&link.control, 1 << 40);
        release_producer(control);
        release_consumer(control);
        for position in far..far + SLOTS {
            let slot = slot(control, position);
            assert!(
                has_room(control, &link.seen_freed, position) && is_published(control, position)
            );
            let flags = [&slot.tag, &slot.complement, &control.intact];
            assert_eq!(flags.map(|flag| flag.load(Relaxed)), [FLAG_RELEASED; 3]);
        }
    });
}

/// So the models are sharp enough. The one `SeqCst` is there for devices, which loom cannot model.
#[test]
fn weakening_any_one_ordering_fails_a_model() {
    let source = (1..).zip(include_str!("../../../scheduler/src/link/protocol.rs").lines());
    let is_ordered = |text: &str| text.contains("Acquire)") || text.contains("Release)");
    let lines = Vec::from_iter(source.filter(|(_, text)| is_ordered(text)));
    for &(line, text) in &lines {
        WEAKENED.set(Some(line));
        let is_caught = MODELS
            .iter()
            .rev()
            .any(|model| catch_unwind(model).is_err());
        assert!(is_caught, "no model needs the ordering in: {text}");
    }
    assert!(
        !lines.is_empty()
            && ORDERED
                .take()
                .into_iter()
                .eq(lines.iter().map(|line| line.0))
    );
}

impl Link {
    fn new() -> Arc<Self> {
        let link = Self::default();
        open(&link.control);
        link.into()
    }

    fn produce(&self, position: u64) {
        wait(|| has_room(&self.control, &self.seen_freed, position));
        // SAFETY: loom checks that no other thread uses it.
        self.payload(position)
            .with_mut(|payload| unsafe { *payload = position });
        publish(&self.control, position, tag_of(position));
    }

    fn consume(&self, position: u64) {
        wait(|| is_published(&self.control, position));
        let slot = slot(&self.control, position);
        let tag = tag_of(position);
        let words = [&slot.tag, &slot.complement].map(|word| word.load(Relaxed));
        assert_eq!(words, [tag, complement(tag)]);
        // SAFETY: loom checks that no other thread uses it. A consumer may overwrite what it read.
        let payload = self
            .payload(position)
            .with_mut(|payload| unsafe { payload.replace(u64::MAX) });
        assert_eq!(payload, position);
        free(&self.control, position);
    }

    /// Takes the first chunk as an executor does.
    fn check_trust(&self) {
        wait(|| is_published(&self.control, 0));
        let payload = self.contested.load(Relaxed);
        assert!(is_poisoned(&self.control) || payload == GOOD);
    }

    fn payload(&self, position: u64) -> &UnsafeCell<u64> {
        &self.payloads[(position % SLOTS) as usize]
    }
}

fn tag_of(position: u64) -> u64 {
    100 + position
}

fn model(body: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(2));
    builder.check(body);
}

fn spawn(link: &Arc<Link>, body: impl FnOnce(&Link) + 'static) -> thread::JoinHandle<()> {
    let link = link.clone();
    thread::spawn(move || body(&link))
}

fn wait(is_over: impl Fn() -> bool) {
    while !is_over() {
        thread::yield_now();
    }
}
