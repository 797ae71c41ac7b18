use std::ptr::NonNull;

use anyccl_plugin_api::abi::{Credentials, STATUS_INVALID, STATUS_PEER_LOST};
use anyccl_plugin_api::{Messages, Net};
use anyccl_verbs::adapter::Verb;

use crate::fabric::Fabric;
use crate::firewall;
use crate::link::{CREDENTIALS, GREETING, Link, connect, open, pattern, until};
use crate::nic::{Nic, gid};

const MIB: usize = 1 << 20;

#[test]
fn a_handshake_that_is_reset_starts_again() {
    let fabric = Fabric::default();
    let [from, to] =
        [0, 1].map(|number| open::<true>(&fabric, vec![Nic::roce(number)], &[]).unwrap());
    let (mut listener, address) = to.listen(0, &CREDENTIALS).unwrap();
    let (done, is_done) = std::sync::mpsc::channel();
    let (address, relay) = firewall::before(&address, move || is_done.try_recv().is_ok());
    let mut sending = from.connect(0, &CREDENTIALS, &address, &GREETING).unwrap();
    until(|| from.established(&mut sending).map(|is| is.then_some(()))).unwrap();
    let (_receiving, greeting) = until(|| to.accept(&mut listener)).unwrap();
    assert_eq!(greeting, GREETING);
    done.send(()).unwrap();
    relay.join().unwrap();
}

#[test]
fn messages_of_any_size_arrive_in_order_over_any_ports() {
    let sizes = [0, 1, 128, 129, 4097, 65535, 65536, 65537, MIB, 0, 0, 8].repeat(4);
    for (sender, receiver) in [(1, 1), (2, 2), (1, 3), (3, 2), (9, 7)] {
        let mut link = Link::of(&vec![100; sender], &vec![100; receiver]);
        link.transfer(&sizes).unwrap();
    }
}

#[test]
fn a_small_message_is_an_inline_write_with_one_completion() {
    let mut link = Link::of(&[100, 100], &[100, 100]);
    link.transfer(&[96]).unwrap();
    let mut requests = link.fabric.lock().requests.clone();
    requests.retain(|&(nic, _)| nic < 2);
    let [(_, payload), (_, header)] = requests[..] else {
        panic!("{requests:?}");
    };
    assert!(payload.is_inline && !payload.is_signalled);
    assert!(header.is_inline && matches!(header.verb, Verb::Write(_, Some(_))));
}

#[test]
fn no_payload_has_an_immediate_value_that_would_keep_it_from_adaptive_routing() {
    let mut link = Link::of(&[100], &[100]);
    link.transfer(&[8193, MIB]).unwrap();
    let requests = link.fabric.lock().requests.clone();
    let long = requests.iter().filter(|each| each.1.local.bytes > 64);
    let are_plain = long.map(|each| matches!(each.1.verb, Verb::Write(_, None)));
    assert_eq!(Vec::from_iter(are_plain), [true; 2]);
}

#[test]
fn the_senders_number_of_queue_pairs_share_a_message_and_fail_over_together() {
    let fabric = crate::fabric::Fabric::default();
    let nets = [(0, "4"), (2, "1")].map(|(first, queues)| {
        let nics = vec![Nic::roce(first), Nic::roce(first + 1)];
        crate::link::open(&fabric, nics, &[("qps_per_connection", queues)]).unwrap()
    });
    let mut link = Link::<true>::between(fabric, nets, 0);
    link.transfer(&[MIB]).unwrap();
    let requests = link.fabric.lock().requests.clone();
    let lengths = requests.iter().map(|each| each.1.local.bytes as usize);
    assert_eq!(
        Vec::from_iter(lengths.filter(|&bytes| bytes > 64)),
        [MIB / 8; 8]
    );
    crate::failover::cut(&link, 0, 3, true);
    link.transfer(&[MIB; 8]).unwrap();
}

/// The pieces also outnumber the places in a send queue.
#[test]
fn a_message_is_split_at_the_lower_limit_of_the_two_ports() {
    for [own, peer] in [[4096, 1 << 30], [1 << 30, 1000]] {
        let nic = |number, longest| vec![Nic::roce(number).with(|nic| nic.longest = longest)];
        let mut link = Link::<true>::new(nic(0, own), nic(1, peer), &[]);
        link.transfer(&[MIB, 4096, 1000, 1001, 100_000]).unwrap();
    }
}

#[test]
fn every_port_carries_a_stripe_by_its_speed() {
    let cases: [(&[u64], &[u64]); 4] = [
        (&[100, 100], &[100, 100]),
        (&[200, 100], &[100, 400]),
        (&[400], &[100, 100, 200]),
        (&[100, 100, 100], &[200, 100]),
    ];
    for (a, b) in cases.into_iter().flat_map(|(a, b)| [(a, b), (b, a)]) {
        let mut link = Link::of(a, b);
        link.transfer(&[MIB]).unwrap();
        let fabric = link.fabric.lock();
        let mut arrived = vec![0; fabric.nics.len()];
        for (nic, request) in &fabric.requests {
            if let Verb::Write(target, None) = request.verb {
                arrived[*nic] += u64::from(request.local.bytes);
                arrived[fabric.regions[&target.key].0] += u64::from(request.local.bytes);
            }
        }
        let fair = |speeds: &[u64]| -> Vec<_> {
            let total: u64 = speeds.iter().sum();
            speeds.iter().map(|s| s * MIB as u64 / total).collect()
        };
        for (bytes, fair) in arrived.iter().zip([fair(a), fair(b)].concat()) {
            assert!(bytes.abs_diff(fair) <= 4096, "{a:?} {b:?}: {arrived:?}");
        }
    }
}

#[test]
fn ports_of_one_ip_subnet_are_paired_whatever_their_order() {
    let nic = |number, address| Nic::roce(number).with(|n| n.gids = vec![gid(3, address, true)]);
    let sender = vec![nic(0, "192.0.2.1"), nic(1, "198.51.100.1")];
    let receiver = vec![nic(2, "198.51.100.2"), nic(3, "192.0.2.2")];
    let link = Link::<true>::new(sender, receiver, &[]);
    let fabric = link.fabric.lock();
    assert_eq!(fabric.routes.len(), 4);
    for (nic, route) in &fabric.routes {
        assert_eq!(route.global.unwrap().1, fabric.nics[3 - nic].gids[0].bytes);
    }
}

#[test]
fn a_message_longer_than_its_buffer_fails_both_ends_and_writes_nothing() {
    let mut link = Link::of(&[100], &[100]);
    link.sender.send(0, &[1; 8], 1).unwrap();
    link.sender.send(8, &[2; 200], 2).unwrap();
    link.receiver.receive(0, 8).unwrap();
    link.receiver.receive(8, 100).unwrap();
    link.receiver.test().unwrap();
    for end in [&mut link.sender, &mut link.receiver] {
        assert_eq!(end.wait().unwrap().tag, 1);
        for error in [end.wait().unwrap_err(), end.wait().unwrap_err()] {
            assert_eq!(error.status, STATUS_INVALID, "{error}");
        }
    }
    assert!(!link.receiver.memory[..300].contains(&2));
}

#[test]
fn what_a_sender_completed_arrives_after_it_has_left() {
    let mut link = Link::of(&[100, 100], &[100, 100]);
    link.receiver.receive(0, MIB).unwrap();
    link.receiver.receive(MIB, MIB).unwrap();
    link.receiver.test().unwrap();
    link.sender.send(0, &pattern(1, MIB), 5).unwrap();
    link.sender.wait().unwrap();
    // The receiver's thread is held up past its deadline, after a poll that found nothing.
    link.fabric.lock().nics[2].stalls_a_drain = true;
    link.sender.connection = None;
    until(|| Ok(link.fabric.lock().queues.is_empty().then_some(()))).unwrap();
    assert_eq!(link.receiver.wait().unwrap().tag, 5);
    assert!(link.receiver.memory[..MIB] == pattern(1, MIB));
    assert_eq!(link.receiver.wait().unwrap_err().status, STATUS_PEER_LOST);
}

#[test]
fn a_receiver_that_has_left_is_not_written_to_and_fails_its_sender() {
    let mut link = Link::of(&[100], &[100]);
    link.receiver.receive(0, 8).unwrap();
    link.receiver.test().unwrap();
    link.receiver.connection = None;
    link.sender.send(0, &[1; 8], 0).unwrap();
    assert_eq!(link.sender.wait().unwrap_err().status, STATUS_PEER_LOST);
    assert!(!link.receiver.memory[..8].contains(&1));
}

#[test]
fn a_wrong_buffer_or_direction_is_refused_and_a_full_connection_would_block() {
    let mut link = Link::of(&[100], &[100]);
    let end = &mut link.sender;
    let mut outside = [0; 8];
    let (inside, outside) = (
        NonNull::from(&mut end.memory[..8]),
        (&mut outside[..]).into(),
    );
    let theirs = NonNull::from(&mut link.receiver.memory[..8]);
    let foreign = Some(&link.receiver.region);
    for (buffer, region) in [
        (inside, None),
        (outside, Some(&end.region)),
        (theirs, foreign),
    ] {
        // SAFETY: the buffers outlive the call, which posts nothing.
        let sent = unsafe { (end.net).isend(end.connection.as_mut().unwrap(), buffer, region, 0) };
        assert_eq!(sent.unwrap_err().status, STATUS_INVALID);
    }
    assert_eq!(end.receive(0, 8).unwrap_err().status, STATUS_INVALID);
    assert_eq!(
        link.receiver.send(0, &[], 0).unwrap_err().status,
        STATUS_INVALID
    );
    link.transfer(&[8]).unwrap();
    let posted = (0..100).take_while(|_| link.sender.send(0, &[], 0).unwrap());
    assert_eq!(posted.count(), 8);
}

#[test]
fn a_caller_without_the_key_learns_no_queue() {
    let fabric = Fabric::default();
    let net = open::<true>(&fabric, vec![Nic::roce(0)], &[]).unwrap();
    let (mut listener, address) = net.listen(0, &CREDENTIALS).unwrap();
    let mut stranger = (net.connect(0, &Credentials::default(), &address, &GREETING)).unwrap();
    until(|| net.established(&mut stranger).map(|is| is.then_some(()))).unwrap_err();
    assert!(net.accept(&mut listener).unwrap().is_none());
    assert!(fabric.lock().queues.is_empty());
}

#[test]
fn a_registration_is_shared_only_while_a_region_holds_it() {
    let fabric = Fabric::default();
    let net = open::<true>(&fabric, vec![Nic::roce(0)], &[]).unwrap();
    let [[mut first, mut receiving], [mut second, _]] =
        [(); 2].map(|()| connect([(&net, 0); 2]).unwrap());
    let mut memory = vec![0; 8192];
    let start = memory.as_ptr() as u64;
    let keys = || -> Vec<u32> {
        let mut regions = fabric.lock().regions.clone();
        regions.retain(|_, (_, memory, _)| (start..start + 8192).contains(&memory.address));
        regions.into_keys().collect()
    };
    let mut register = |connection: &mut _, range: std::ops::Range<usize>| {
        // SAFETY: the memory outlives every region.
        unsafe { net.register_memory(connection, (&mut memory[range]).into()) }.unwrap()
    };
    let (one, same) = (
        register(&mut first, 0..5000),
        register(&mut second, 0..5000),
    );
    let shared = keys();
    assert_eq!(shared.len(), 1);
    // One reaches past it, though not past its page, and the other needs more rights.
    let others = (
        register(&mut second, 0..5001),
        register(&mut receiving, 0..5000),
    );
    assert_eq!(keys().len(), 3);
    drop((one, others));
    assert_eq!(keys(), shared);
    // A part must not keep the whole registered, since the rest may then be unmapped.
    let part = register(&mut second, 8..100);
    drop(same);
    assert!(keys().len() == 1 && keys() != shared);
    drop(part);
    assert_eq!(keys(), [0; 0]);
    let _again = register(&mut first, 0..5000);
    assert!(keys().len() == 1 && keys() != shared);
}
