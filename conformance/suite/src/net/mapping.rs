//! Memory that both ends see.

use rustix::param::page_size;

use super::Network;
use super::table::Connection;
use crate::compare::assert_elements;
use crate::options::options;
use crate::outcome::Kind;
use crate::pages::{difference, fill};
use crate::peer::Peer;
use crate::rule::rules;
use crate::usage::need_memory;
use crate::wait::await_value;

rules! { Mapping;
    1 Net(both_ends_see_the_same) "A mapping is zeroed and page-aligned, and each end sees what the other writes.";
    2 Net(a_huge_mapping) "A huge mapping is whole.";
    3 Net(neither_end_waits) "The connecting end maps without the other, and the accepting end does not block before that.";
    4 Net(a_mapping_outlives_the_other_end) "The accepting end gets the memory even if the connecting end has gone since, and either end keeps it when the other goes.";
    5 Net(between_processes) "A mapping is shared between processes, and outlives one that is killed.";
}

/// The caller must not use the memory once the connection has gone.
fn map<'a>(connection: &mut Connection, bytes: usize) -> &'a mut [u8] {
    let memory = await_value("`map` gives the memory", || connection.map(bytes).unwrap());
    let is_aligned = !memory.is_null() && memory.addr().is_multiple_of(page_size());
    assert!(
        is_aligned,
        "the mapping at {memory:p} does not start a page"
    );
    // SAFETY: the ABI promises that much. The ends take turns, with calls of the plugin or of
    // `fill` between them that the compiler cannot see through.
    unsafe { std::slice::from_raw_parts_mut(memory, bytes) }
}

fn assert_holds(memory: &[u8], seed: usize) {
    if let Some(difference) = difference(std::hint::black_box(memory), seed) {
        panic!("the mapping is not what the other end wrote: {difference}");
    }
}

pub(super) fn share(mut from: Connection, mut to: Connection, bytes: usize, seed: usize) {
    let near = map(&mut from, bytes);
    for (page, part) in near.chunks(4096).enumerate() {
        let what = format_args!("page {page} of a new mapping of {bytes} bytes is not zeroed");
        assert_elements(what, part, &[0; 4096][..part.len()]);
    }
    fill(near, seed);
    let far = map(&mut to, bytes);
    assert_holds(far, seed);
    fill(std::hint::black_box(far), seed + 1);
    assert_holds(near, seed + 1);
}

fn both_ends_see_the_same(net: &Network) {
    for pages in [1, 1, 3, 513] {
        let (_listener, from, to) = net.pair();
        share(from, to, pages * page_size(), pages);
    }
}

fn a_huge_mapping(net: &Network) {
    let bytes = options().huge(Kind::Net);
    need_memory(bytes);
    let (_listener, from, to) = net.pair();
    share(from, to, bytes.next_multiple_of(page_size()), 0);
}

fn neither_end_waits(net: &Network) {
    let (_listener, mut from, mut to) = net.pair();
    let mut early = None;
    super::messages::assert_quick("`map`", || {
        early = early.or_else(|| to.map(page_size()).unwrap());
    });
    fill(map(&mut from, page_size()), 0);
    let far = match early {
        // SAFETY: as in `map`.
        Some(memory) => unsafe { std::slice::from_raw_parts(memory, page_size()) },
        None => map(&mut to, page_size()),
    };
    assert_holds(far, 0);
}

fn a_mapping_outlives_the_other_end(net: &Network) {
    let (mut listener, mut from, mut to) = net.pair();
    fill(map(&mut from, page_size()), 1);
    drop(from);
    assert_holds(map(&mut to, page_size()), 1);

    let (mut from, mut to) = net.join(&mut listener, 1);
    let near = map(&mut from, page_size());
    fill(map(&mut to, page_size()), 2);
    drop(to);
    assert_holds(near, 2);
}

fn between_processes(net: &Network) {
    let bytes = 16 * page_size();
    let mut peer = Peer::start(|first| {
        let mut from = net.connect_to(first);
        let memory = map(&mut from, bytes);
        fill(memory, 1);
        first.send(&[]);
        first.receive();
        assert_holds(memory, 2);
        fill(memory, 3);
        first.send(&[]);
        first.receive();
    });
    let (_listener, mut to) = net.accept_from(&mut peer);
    peer.receive();
    let memory = map(&mut to, bytes);
    assert_holds(memory, 1);
    fill(memory, 2);
    peer.send(&[]);
    peer.receive();
    drop(peer);
    assert_holds(memory, 3);
}
