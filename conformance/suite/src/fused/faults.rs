//! Lanes that are stopped.

use std::sync::atomic::Ordering::SeqCst;

use anyccl_plugin_api::abi::{
    END_GUARDED, END_HOLDS, END_OPEN_PLACES, FEATURE_HOLDS, FEATURE_OPEN_PLACES, Health,
    MemoryKind, complement, tag,
};

use super::work::{Arena, Link, SIGNATURE, Visible, Work, assert_held_until_abort, local};
use crate::compare::{assert_bits, assert_elements, assert_is};
use crate::plugin::require_feature;
use crate::rule::rules;
use crate::wait::eventually;

rules! { Fused;
    11 Arena(an_abort_ends_waiting_lanes_and_no_others) "An abort ends its communicator's waiting lanes, and no others.";
    12 Arena(an_aborted_lane_does_not_start) "A lane that is already aborted publishes nothing.";
    13 Arena(an_abort_ends_a_lane_that_never_waits) "An abort ends a lane that never waits.";
    14 Arena(a_wrong_tag_is_reported_and_left) "A wrong tag is reported in `Health`, and its slot is left as it is.";
    15 Arena(a_guarded_end_takes_nothing_from_a_poisoned_link) "A guarded end takes nothing from a link that is not intact.";
    20 Arena(open_places_match_any) "With `FEATURE_OPEN_PLACES`, tags are compared, and complemented, without their open bits.";
    21 Arena(a_fault_holds_the_stream) "With `FEATURE_HOLDS`, a wrong tag or a poisoned link is reported, and the launch lasts until the abort.";
}

fn an_abort_ends_waiting_lanes_and_no_others(arena: &Arena) {
    let (mut work, doomed, [empty, unused]) = forwarder(arena);
    let [full, late] = [(); 2].map(|()| arena.link(MemoryKind::Host, 128));
    send(&mut work, arena, doomed, full, 100);
    send(&mut work, arena, arena.health(), late, 5);

    arena.run(&[&work], || {
        eventually("both lanes wait", || {
            empty.control.consumer_wants.load(SeqCst) == 1
                && full.control.producer_wants.load(SeqCst) == 5
        });
        doomed.abort.store(1, SeqCst);
        std::thread::sleep(std::time::Duration::from_millis(20));
        late.control.freed.store(1, SeqCst);
    });
    unused.assert_stamps("an aborted lane's onward link", [0; 4]);
    full.assert_stamps("an aborted lane's full link", [1, 2, 3, 4]);
    late.assert_stamps("another communicator's link", [5, 2, 3, 4]);
    assert_is(
        "after an abort, `mismatch`",
        doomed.mismatch.load(SeqCst),
        0,
    );
}

fn an_aborted_lane_does_not_start(arena: &Arena) {
    let health = arena.health();
    let links = [(); 40].map(|()| arena.link(MemoryKind::Host, 128));
    let mut work = Work::default();
    for link in links {
        send(&mut work, arena, health, link, 1);
    }
    arena.run(&[&work], || ());
    health.abort.store(1, SeqCst);
    arena.run(&[&work], || ());
    for (lane, link) in links.iter().enumerate() {
        link.assert_stamps(&format!("aborted lane {lane}"), [1, 0, 0, 0]);
    }
}

fn an_abort_ends_a_lane_that_never_waits(arena: &Arena) {
    const ROUNDS: usize = 1 << 30;
    let health = arena.health();
    let link = arena.link(MemoryKind::Host, 128);
    let mut work = Work::default();
    send(&mut work, arena, health, link, ROUNDS);
    link.control.freed.store(ROUNDS as u64, SeqCst);
    arena.run(&[&work], || {
        eventually("the lane runs", || link.stamps()[0] > 20);
        health.abort.store(1, SeqCst);
    });
    let ran_on = link.control.posted.load(SeqCst) >= ROUNDS as u64;
    assert!(!ran_on, "the lane ran to its end after the abort");
}

fn a_wrong_tag_is_reported_and_left(arena: &Arena) {
    for wrong in [tag(SIGNATURE + 1, 4), tag(SIGNATURE, 8)] {
        let (mut work, health, [link, onward]) = forwarder(arena);
        let idle = arena.link(MemoryKind::Host, 128);
        send(&mut work, arena, health, idle, 100);
        link.publish(0, wrong);
        arena.run(&[&work], || ());

        let reported = [&health.mismatch, &health.abort].map(|word| word.load(SeqCst));
        assert_elements("`mismatch` and `abort`", &reported, &[1, 1]);
        assert_bits(
            "`wrong_link`",
            health.wrong_link.load(SeqCst),
            work.ends[0].control,
        );
        assert_bits(
            "`expected_tag`",
            health.expected_tag.load(SeqCst),
            tag(SIGNATURE, 4),
        );
        assert_bits(
            "the slot's tag",
            link.control.slots[0].tag.load(SeqCst),
            wrong,
        );
        assert_is("`freed`", link.control.freed.load(SeqCst), 0);
        onward.assert_stamps("the link after a wrong tag", [0; 4]);
    }
}

fn a_guarded_end_takes_nothing_from_a_poisoned_link(arena: &Arena) {
    for intact in [0, 1] {
        let (mut work, health, [link, onward]) = forwarder(arena);
        work.ends[0].flags |= END_GUARDED;
        link.control.intact.store(intact, SeqCst);
        link.publish(0, tag(SIGNATURE, 4));
        arena.run(&[&work], || ());
        let what = format_args!("with `intact` at {intact}, `mismatch`");
        assert_is(what, health.mismatch.load(SeqCst).into(), 1 - intact);
        onward.assert_stamps("the link after a guarded one", [intact, 0, 0, 0]);
    }
}

fn open_places_match_any(arena: &Arena) {
    require_feature(FEATURE_OPEN_PLACES, "FEATURE_OPEN_PLACES");
    // The producer's signature, the consumer's, the lowest that matches that, and if they match.
    let cases = [
        (0x7_1222, 0x7_ffff, 0x7_0000, true),
        (0x7_ffff, 0x7_1222, 0x7_1222, true),
        (0x7_8000, 0x7_ffff, 0x7_0000, true),
        (0x7_1222, 0x7_7fff, 0x7_0000, true),
        (0x7_7fff, 0x7_1222, 0x7_1222, true),
        (0x7_1222, 0x7_1223, 0x7_1223, false),
        (0x7_8000, 0x7_7fff, 0x7_0000, false),
        (0x8_ffff, 0x7_ffff, 0x7_0000, false),
    ];
    for (theirs, own, lowest, matches) in cases {
        let (mut work, health, [link, onward]) = forwarder(arena);
        work.loops[0].signature = own;
        (work.ends.iter_mut()).for_each(|end| end.flags |= END_OPEN_PLACES);
        link.publish(0, tag(theirs, 4));
        arena.run(&[&work], || ());
        let matched = health.mismatch.load(SeqCst) == 0;
        assert_is(
            format_args!("whether {theirs:#x} matches {own:#x}"),
            matched,
            matches,
        );
        if matches {
            let slot = &onward.control.slots[0];
            let written = [&slot.tag, &slot.complement].map(|word| word.load(SeqCst));
            let expected = [tag(own, 4), complement(tag(lowest, 4))];
            assert_elements("the onward tag and its complement", &written, &expected);
        }
    }
}

fn a_fault_holds_the_stream(arena: &Arena) {
    require_feature(FEATURE_HOLDS, "FEATURE_HOLDS");
    for (signature, intact) in [(SIGNATURE + 1, 1), (SIGNATURE, 0)] {
        let (mut work, health, [link, onward]) = forwarder(arena);
        (work.ends.iter_mut()).for_each(|end| end.flags |= END_HOLDS);
        work.ends[0].flags |= END_GUARDED;
        link.control.intact.store(intact, SeqCst);
        link.publish(0, tag(signature, 4));

        assert_held_until_abort(&health, || arena.run(&[&work], || ()));
        onward.assert_stamps("the link after a fault", [0; 4]);
    }
}

/// Adds a lane that sends a word in each round.
fn send(work: &mut Work, arena: &Arena, health: Visible<Health>, link: Link, rounds: usize) {
    work.lane(health, rounds);
    work.send(1, local(arena.buffer(&[7], 0), 0), link);
}

/// A lane that passes one word from the first link to the second.
fn forwarder<'a>(arena: &'a Arena) -> (Work, Visible<'a, Health>, [Link<'a>; 2]) {
    let health = arena.health();
    let links = [(); 2].map(|()| arena.link(MemoryKind::Host, 128));
    let mut work = Work::new(health, 1);
    let from = work.receiver(links[0]);
    work.send(1, from, links[1]);
    (work, health, links)
}
