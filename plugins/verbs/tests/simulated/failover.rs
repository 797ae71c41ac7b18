use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::BorrowedFd;

use anyccl_plugin_api::Resends;
use anyccl_plugin_api::abi::STATUS_PEER_LOST;
use anyccl_verbs::adapter::{Event, EventKind, Verb};
use proptest::prelude::*;
use rustix::net::{connect_unspec, getpeername, sockopt};

use crate::fabric::{Cut, Fabric};
use crate::link::{Link, open, pattern, until};
use crate::nic::Nic;

const SIZES: [usize; 10] = [
    100_000, 8, 0, 70_000, 90_000, 300, 200_000, 8, 80_000, 66_000,
];

pub fn cut(link: &Link, nic: usize, after: u32, loses_only_the_ack: bool) {
    link.fabric.lock().nics[nic].cut = Some(Cut {
        after,
        loses_only_the_ack,
    });
}

#[test]
fn any_cable_may_be_pulled_at_any_request() {
    for nic in 0..4 {
        for after in 0..32 {
            for loses_only_the_ack in [false, true] {
                let mut link = Link::of(&[100, 100], &[100, 100]);
                cut(&link, nic, after, loses_only_the_ack);
                link.transfer(&SIZES).unwrap();
            }
        }
    }
}

#[test]
fn only_what_a_dead_path_has_lost_counts_as_resent() {
    for is_cut in [false, true] {
        let mut link = Link::of(&[100, 100], &[100, 100]);
        if is_cut {
            cut(&link, 0, 6, false);
        }
        link.transfer(&SIZES).unwrap();
        let connection = link.sender.connection.as_mut().unwrap();
        let resent = link.sender.net.resent_bytes(connection).unwrap();
        assert_eq!(resent > 0, is_cut);
        assert!(resent < SIZES.iter().sum::<usize>() as u64);
    }
}

#[test]
fn hosts_of_two_ports_may_each_lose_a_different_one() {
    for nics in [[0, 3], [1, 2]] {
        let mut link = Link::of(&[100, 100], &[100, 100]);
        nics.into_iter().for_each(|nic| cut(&link, nic, 6, true));
        link.transfer(&SIZES).unwrap();
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(100))]

    /// The last port of each end is left alone, and those two always have a path.
    #[test]
    fn all_ports_but_one_may_die_even_during_a_recovery(
        ports in [2..5usize, 2..5],
        cuts in prop::collection::vec((0..8usize, 0..30u32, any::<bool>()), 1..6),
    ) {
        let mut link = Link::of(&vec![100; ports[0]], &vec![100; ports[1]]);
        for (nic, after, loses_only_the_ack) in cuts {
            if nic != ports[0] - 1 && nic < ports[0] + ports[1] - 1 {
                cut(&link, nic, after, loses_only_the_ack);
            }
        }
        link.transfer(&SIZES).unwrap();
    }
}

/// The receiver has its message, and is never called again or has even left, when the sender
/// learns of the failure.
#[test]
fn a_message_whose_acknowledgement_was_lost_is_not_sent_again() {
    for (ports, leaves) in [(2, false), (2, true), (1, false), (1, true)] {
        let mut link = Link::of(&vec![100; ports], &vec![100; ports]);
        // The offer and the payload pass.
        cut(&link, 0, 2, true);
        link.receiver.receive(0, 1000).unwrap();
        link.receiver.test().unwrap();
        link.sender.send(0, &pattern(0, 1000), 7).unwrap();
        let early = link.sender.test().unwrap();
        assert_eq!(link.receiver.wait().unwrap().tag, 7);
        link.receiver.memory.fill(0);
        link.receiver.connection.take_if(|_| leaves);
        let sent = early.unwrap_or_else(|| link.sender.wait().unwrap());
        assert_eq!(sent.tag, 7);
        assert_eq!(link.receiver.memory[..1000], [0; 1000]);
    }
}

#[test]
fn the_death_of_the_last_port_names_the_ports_and_the_peer() {
    let mut link = Link::of(&[100, 100], &[100]);
    link.transfer(&SIZES).unwrap();
    cut(&link, 2, 5, false);
    link.transfer(&SIZES).unwrap_err();
    let names = [
        "nic1:1 to nic2:1 (GID 3, 192.0.2.2)",
        "nic2:1 to nic1:1 (GID 3, 192.0.2.1)",
    ];
    for (end, name) in [&mut link.sender, &mut link.receiver]
        .into_iter()
        .zip(names)
    {
        let error = std::iter::repeat_with(|| end.wait())
            .find_map(Result::err)
            .unwrap();
        assert_eq!(error.status, STATUS_PEER_LOST);
        let start = "every RDMA path to 127.0.0.1 has failed";
        assert!(
            error.message.starts_with(start) && error.message.contains(name),
            "{error}"
        );
    }
}

/// Each host's NICs are on switches of their own, and port 1 is the first NIC alone.
pub fn with_spares(prepare: impl FnOnce(&Fabric)) -> Link {
    with_spares_within("SYS", prepare)
}

/// The same, with that `NCCL_NET_GDR_LEVEL`.
pub fn with_spares_within(level: &str, prepare: impl FnOnce(&Fabric)) -> Link {
    let options = [("net_gdr_level", level)];
    let fabric = Fabric::default();
    let nic = |number| {
        let folder = format!("/pci0000:0{number}/0000:0{number}:00.0");
        Nic::roce(number).with(|nic| nic.pci_folder = Some(folder.into()))
    };
    let nets = [0, 3].map(|first| open(&fabric, (first..first + 3).map(nic).collect(), &options));
    prepare(&fabric);
    Link::between(fabric, nets.map(Result::unwrap), 1)
}

pub fn senders_in_use(link: &mut Link) -> [bool; 3] {
    link.transfer(&SIZES).unwrap();
    link.fabric.lock().requests.clear();
    link.transfer(&SIZES).unwrap();
    [0, 1, 2].map(|nic| link.fabric.lock().bytes_from(nic) > 0)
}

#[test]
fn far_ports_carry_nothing_until_the_near_one_dies() {
    let mut link = with_spares(|_| ());
    assert_eq!(senders_in_use(&mut link), [true, false, false]);
    cut(&link, 0, 3, false);
    assert_eq!(senders_in_use(&mut link), [false, true, false]);
    cut(&link, 4, 3, true);
    assert_eq!(senders_in_use(&mut link), [false, false, true]);
}

#[test]
fn a_new_connection_avoids_a_port_that_is_down_or_has_no_route() {
    let mut link = with_spares(|fabric| fabric.lock().nics[0].is_active = false);
    assert_eq!(senders_in_use(&mut link), [false, true, false]);
    for nic in [0, 3] {
        let mut link = with_spares(|fabric| fabric.lock().nics[nic].has_routes = false);
        assert_eq!(senders_in_use(&mut link), [false, true, false]);
    }
}

#[test]
fn a_connection_that_never_worked_says_how_to_do_without_rdma() {
    for has_worked in [false, true] {
        let mut link = Link::of(&[100], &[100]);
        if has_worked {
            link.transfer(&SIZES).unwrap();
        }
        cut(&link, 0, 0, false);
        let error = link.transfer(&SIZES).unwrap_err();
        assert_eq!(
            error.message.contains("NCCL_IB_DISABLE"),
            !has_worked,
            "{error}"
        );
    }
}

#[test]
fn a_reset_of_the_socket_leaves_the_paths_to_carry_on_and_fail_over() {
    // No other test has this address, so it tells the link's socket from theirs.
    let own = Ipv4Addr::new(127, 0, 0, 77);
    let nics = |first| vec![Nic::roce(first), Nic::roce(first + 1)];
    let mut link = Link::<true>::new(nics(0), nics(2), &[("interfaces", &format!("lo={own}"))]);
    // SAFETY: only the link's own socket is changed, which is open. Others are just asked.
    let mut descriptors = (0..1024).map(|raw| unsafe { BorrowedFd::borrow_raw(raw) });
    let socket = descriptors.find(|socket| {
        let peer = getpeername(socket).ok().flatten();
        let peer = peer.and_then(|peer| SocketAddr::try_from(peer).ok());
        peer.is_some_and(|peer| peer.ip() == own)
    });
    assert!(sockopt::socket_keepalive(socket.unwrap()).unwrap());
    connect_unspec(socket.unwrap()).unwrap();
    let is_probed = |nic| {
        let requests = &link.fabric.lock().requests;
        (requests.iter()).any(|(from, r)| *from == nic && matches!(r.verb, Verb::Send))
    };
    until(|| Ok((0..4).all(is_probed).then_some(()))).unwrap();
    cut(&link, 0, 5, true);
    link.transfer(&SIZES).unwrap();
}

#[test]
fn a_port_that_stays_down_loses_its_paths_without_a_time_out_unless_they_are_the_last() {
    let nics = vec![Nic::roce(0), Nic::roce(1)];
    let mut link = Link::<true>::new(nics, vec![Nic::roce(2)], &[("patience", "2")]);
    link.fabric.lock().nics[0].is_active = false;
    until(|| Ok((link.fabric.lock().queues.len() == 2).then_some(()))).unwrap();
    link.fabric.lock().nics[1].is_active = false;
    std::thread::sleep(std::time::Duration::from_secs(4));
    link.transfer(&SIZES).unwrap();
    assert_eq!(link.fabric.lock().bytes_from(0), 0);
}

/// Transfers until the NIC carries data.
pub fn await_use(link: &mut Link, nic: usize) {
    until(|| {
        link.fabric.lock().requests.clear();
        link.transfer(&SIZES)?;
        Ok((link.fabric.lock().bytes_from(nic) > 0).then_some(()))
    })
    .unwrap();
}

#[test]
fn a_cable_that_is_plugged_in_again_is_used_again() {
    let mut link = Link::of(&[100, 100], &[100, 100]);
    for (nic, loses_only_the_ack) in [(0, true), (3, false)] {
        cut(&link, nic, 5, loses_only_the_ack);
        assert!(!senders_in_use(&mut link)[nic % 2]);
        link.fabric.lock().nics[nic].cut = None;
        await_use(&mut link, nic % 2);
    }
}

#[test]
fn a_cable_may_fail_again_at_any_request_of_its_return() {
    std::thread::scope(|scope| {
        for (after, loses_only_the_ack) in (0..8).flat_map(|after| [(after, false), (after, true)])
        {
            scope.spawn(move || {
                let mut link = Link::of(&[100, 100], &[100, 100]);
                cut(&link, 0, 0, false);
                link.transfer(&SIZES).unwrap();
                cut(&link, 0, after, loses_only_the_ack);
                until(|| {
                    link.transfer(&SIZES)?;
                    let cut = &link.fabric.lock().nics[0].cut;
                    Ok(matches!(
                        cut,
                        Some(Cut {
                            after: 0,
                            loses_only_the_ack: false
                        })
                    )
                    .then_some(()))
                })
                .unwrap();
                link.transfer(&SIZES).unwrap();
            });
        }
    });
}

#[test]
fn a_fatal_event_fails_a_queue_that_gives_no_completion_and_is_named() {
    for is_device in [false, true] {
        let mut link = Link::of(&[100], &[100]);
        link.receiver.receive(0, 1000).unwrap();
        let mut fabric = link.fabric.lock();
        let (&number, _) = fabric.queues.iter().find(|each| each.1.nic == 1).unwrap();
        let kind = if is_device {
            EventKind::DeviceFailed
        } else {
            EventKind::QueueFailed(number)
        };
        let events = [
            (kind, "a catastrophe"),
            (EventKind::QueueFailed(0), "another's"),
        ];
        fabric.nics[1].events = events
            .map(|(kind, text)| Event {
                kind,
                text: text.into(),
            })
            .into();
        drop(fabric);
        let error = link.receiver.wait().unwrap_err();
        assert!(error.message.contains("a catastrophe"), "{error}");
    }
}
