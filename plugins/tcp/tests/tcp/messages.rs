//! Connections that nothing disturbs.

use std::io::Write;
use std::net::{TcpListener, TcpStream};

use anyccl_conformance::program::skip;
use anyccl_plugin_api::abi::{self, Address};
use anyccl_plugin_api::{Host, Messages, Net};
use anyccl_socket::Endpoint;
use anyccl_tcp::Tcp;

use crate::ends::*;

#[test]
fn messages_of_every_size_arrive_in_order() {
    for credentials in [PLAIN, ENCRYPTED] {
        let tcp = open("lo=127.0.0.1").unwrap();
        let (mut listener, address) = tcp.listen(0, &credentials).unwrap();
        let mut sender = connect_with(&tcp, &credentials, &address).unwrap();
        let mut receiver = accept(&tcp, &mut listener);
        let edges = (4060..4135).chain([0, 0, 1, 15, 16, 17, 9 << 20, 0, 65_537, 3, 1 << 20]);
        let sizes = edges.chain((0..3000).map(|index| index * 37 % 101));
        stream(&tcp, &mut sender, &mut receiver, sizes, |_| ());
    }
}

#[test]
fn far_more_passes_than_a_sender_keeps() {
    let (tcp, mut sender, mut receiver) = pair("lo=127.0.0.1");
    stream(&tcp, &mut sender, &mut receiver, [50_000; 500], |_| ());
}

#[test]
fn a_large_send_completes_while_its_receiver_is_late() {
    let (tcp, mut sender, mut receiver) = pair("lo=127.0.0.1");
    let mut message = pattern(1, 140_000);
    send_now(&tcp, &mut sender, &message);
    message.fill(0);
    assert!(receive_now(&tcp, &mut receiver, 140_000).unwrap() == pattern(1, 140_000));
}

#[test]
fn an_interface_is_one_port_whose_addresses_come_first() {
    let tcp = open("a=127.0.0.2,b=127.0.0.3,a=127.0.0.4").unwrap();
    let [a, b] = tcp.ports() else {
        panic!("{:?}", tcp.ports());
    };
    assert_eq!([a.name, b.name].map(|name| name.to_string()), ["a", "b"]);
    assert_eq!(a.domain.to_string(), b.domain.to_string());
    for (port, expected) in [(0, [2, 4, 3]), (1, [3, 2, 4])] {
        let (_, address) = tcp.listen(port, &PLAIN).unwrap();
        let addresses = Endpoint::from_bytes(&address.bytes).unwrap().addresses;
        assert_eq!(
            addresses,
            expected.map(|last| std::net::IpAddr::from([127, 0, 0, last]))
        );
    }
}

#[test]
fn another_key_or_cipher_is_refused() {
    let tcp = open("lo=127.0.0.1").unwrap();
    let (mut listener, address) = tcp.listen(0, &ENCRYPTED).unwrap();
    for credentials in [
        PLAIN,
        abi::Credentials {
            key: [1; _],
            ..ENCRYPTED
        },
    ] {
        let error = connect_with(&tcp, &credentials, &address).unwrap_err();
        assert!(error.message.contains("another job"), "{error}");
    }
    assert!(tcp.accept(&mut listener).unwrap().is_none());
}

#[test]
fn ipv6_carries_messages() {
    if let Err(error) = TcpListener::bind("[::1]:0") {
        return skip(&format!("this host has no IPv6 loopback: {error}"));
    }
    let (tcp, mut sender, mut receiver) = pair("lo=::1");
    send_now(&tcp, &mut sender, b"six");
    assert_eq!(receive_now(&tcp, &mut receiver, 8).unwrap(), b"six");
}

#[test]
fn a_slow_receiver_holds_the_sender_back_and_wakes_it() {
    let (tcp, mut sender, mut receiver) = pair("lo=127.0.0.1");
    let message = vec![5; HUGE];
    let posted = (0..1000).take_while(|_| send(&tcp, &mut sender, &message, 0).unwrap());
    assert!((abi::LINK_SLOTS..1000).contains(&posted.count()));
    until(|| {
        assert_eq!(test(&tcp, &mut sender).unwrap(), []);
        (!is_ready(&tcp, &mut sender)).then_some(())
    });
    let mut buffer = vec![0; HUGE];
    assert!(receive(&tcp, &mut receiver, &mut buffer).unwrap());
    until(|| {
        if is_ready(&tcp, &mut sender) {
            test(&tcp, &mut sender).unwrap();
        }
        let ready = is_ready(&tcp, &mut receiver);
        ready.then(|| test(&tcp, &mut receiver).unwrap().pop())?
    });
    assert!(buffer == message);
}

#[test]
fn a_large_message_is_copied_if_its_receiver_is_late() {
    let (tcp, mut sender, mut receiver) = pair("lo=127.0.0.1");
    let mut message = pattern(1, 128 << 10);
    send_now(&tcp, &mut sender, &message);
    message.fill(0);
    assert!(receive_now(&tcp, &mut receiver, 128 << 10).unwrap() == pattern(1, 128 << 10));
}

#[test]
fn an_end_with_nothing_posted_does_not_wake() {
    let (tcp, mut sender, mut receiver) = pair("lo=127.0.0.1");
    send_now(&tcp, &mut sender, b"early");
    assert!(!is_ready(&tcp, &mut sender) && !is_ready(&tcp, &mut receiver));
}

#[test]
fn a_sender_may_connect_send_and_leave_before_it_is_accepted() {
    let tcp = open("lo=127.0.0.1").unwrap();
    let (mut listener, address) = tcp.listen(0, &PLAIN).unwrap();
    let mut sender = connect(&tcp, &address).unwrap();
    let message = pattern(1, 9000);
    send_now(&tcp, &mut sender, &message);
    until(|| tcp.drained(&mut sender).unwrap().then_some(()));
    drop(sender);
    let (mut receiver, _) = until(|| tcp.accept(&mut listener).unwrap());
    drop(listener);
    assert_eq!(receive_now(&tcp, &mut receiver, 9000).unwrap(), message);
    assert_lost(receive_now(&tcp, &mut receiver, 1).unwrap_err());
}

#[test]
fn closing_with_the_kernels_buffers_full_loses_no_completed_send() {
    let (tcp, mut sender, mut receiver) = pair("lo=127.0.0.1");
    let message = pattern(2, 50_000);
    // So that acknowledgements are flowing, which must not cost the closed socket its data.
    stream(&tcp, &mut sender, &mut receiver, [1 << 20; 12], |_| ());
    let mut completed = 0;
    while send(&tcp, &mut sender, &message, 0).unwrap() {
        completed += test(&tcp, &mut sender).unwrap().len();
    }
    drop(sender);
    assert!(completed > 0);
    for _ in 0..completed {
        assert!(receive_now(&tcp, &mut receiver, 50_000).unwrap() == message);
    }
    assert_lost(receive_now(&tcp, &mut receiver, 50_000).unwrap_err());
}

#[test]
fn an_oversize_message_fails_after_those_before_it_and_for_good() {
    let (tcp, mut sender, mut receiver) = pair("lo=127.0.0.1");
    send_now(&tcp, &mut sender, b"fits");
    send_now(&tcp, &mut sender, b"does not");
    let (mut first, mut second) = ([0; 4], [0; 8]);
    assert!(receive(&tcp, &mut receiver, &mut first).unwrap());
    assert!(receive(&tcp, &mut receiver, &mut second[..7]).unwrap());
    assert_eq!(complete(&tcp, &mut receiver).unwrap().bytes, 4);
    let error = complete(&tcp, &mut receiver).unwrap_err();
    assert_eq!(error.status, abi::STATUS_INVALID);
    assert!(
        error.message.contains("8 bytes for a buffer of 7"),
        "{error}"
    );
    assert_eq!(test(&tcp, &mut receiver), Err(error));
    assert_eq!((&first, second), (b"fits", [0; 8]));
}

#[test]
fn a_lost_receiver_fails_the_sender() {
    let (tcp, mut sender, receiver) = pair("lo=127.0.0.1");
    drop(receiver);
    let message = vec![0; HUGE];
    // The reactor may have noticed it already.
    let posted = send(&tcp, &mut sender, &message, 0);
    let outcome = posted.and_then(|_| complete(&tcp, &mut sender));
    assert_lost(outcome.unwrap_err());
}

#[test]
fn a_closed_listener_is_a_lost_peer() {
    // An address of its own, so that no other test can take over the port.
    let tcp = open("lo=127.0.0.19").unwrap();
    let (_, address) = tcp.listen(0, &PLAIN).unwrap();
    assert_lost(connect(&tcp, &address).unwrap_err());
}

#[test]
fn silent_and_junk_clients_do_not_hold_up_a_real_one() {
    let tcp = open("lo=127.0.0.1").unwrap();
    let (mut listener, address) = tcp.listen(0, &PLAIN).unwrap();
    let mut strays = Vec::new();
    for junk in [&b""[..], b"any", &[b'x'; 200]].repeat(140) {
        strays.push(raw_client(&address, junk));
        assert!(tcp.accept(&mut listener).unwrap().is_none());
    }
    drop(raw_client(&address, b"anyctcp3 and gone"));
    let _sender = connect(&tcp, &address).unwrap();
    assert_eq!(until(|| tcp.accept(&mut listener).unwrap()).1, GREETING);
    assert!(tcp.accept(&mut listener).unwrap().is_none());
}

#[test]
fn misuse_is_an_error() {
    let (tcp, mut sender, mut receiver) = pair("lo=127.0.0.1");
    let errors = [
        send(&tcp, &mut receiver, b"", 0).unwrap_err(),
        receive(&tcp, &mut sender, &mut []).unwrap_err(),
        connect(&tcp, &Address { bytes: [0xff; _] }).unwrap_err(),
        open("lo").unwrap_err(),
        open("lo=localhost").unwrap_err(),
    ];
    assert_eq!(errors.map(|error| error.status), [abi::STATUS_INVALID; 5]);
    assert_eq!(open("").unwrap_err().status, abi::STATUS_UNAVAILABLE);
}

#[test]
fn options_override_the_estimates() {
    let host = Host::default().with("interfaces", "lo=127.0.0.1");
    let tcp = Tcp::open(&host.clone().with("streams", "3").with("threads", "5")).unwrap();
    let port = tcp.ports()[0];
    assert_eq!(
        (port.streams, port.threads, port.flags),
        (3, 5, abi::PORT_ENCRYPTS)
    );
    for (name, value) in [
        ("streams", "0"),
        ("streams", "1000"),
        ("threads", "many"),
        ("patience", "-1"),
        ("stop_patience", "-1"),
        ("port_range", "9-8"),
    ] {
        let error = Tcp::open(&host.clone().with(name, value)).unwrap_err();
        assert!(error.message.contains(name), "{error}");
    }
}

fn raw_client(address: &Address, bytes: &[u8]) -> TcpStream {
    let port = Endpoint::from_bytes(&address.bytes).unwrap().port;
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    stream.write_all(bytes).unwrap();
    stream
}
