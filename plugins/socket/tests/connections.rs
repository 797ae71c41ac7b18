//! Listeners and dials, over loopback. A test that needs a closed port has an address of its own,
//! so that no other test can take the port over.

use std::io::{Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use anyccl_conformance::program::skip;
use anyccl_plugin_api::Result;
use anyccl_plugin_api::abi::STATUS_PEER_LOST;
use anyccl_socket::{
    Channel, Dial, Endpoint, Entrance, Key, Listener, Network, PreSharedKey, RelayRequest, Session,
    would_block,
};
use socket2::{Domain, Socket, Type};

/// Longer than any test waits, so an error shows that the patience was not waited out.
const ENDLESS: Duration = Duration::from_secs(600);

#[test]
fn messages_pass_both_ways_on_either_family() {
    for interfaces in [
        "lo=127.0.0.1",
        "lo=::1",
        "lo=::1,lo=127.0.0.1,again=127.0.0.1",
    ] {
        if interfaces == "lo=::1" && TcpListener::bind("[::1]:0").is_err() {
            skip("this host has no IPv6 loopback");
            continue;
        }
        let (mut listener, endpoint) = open(interfaces);
        let sessions = meet(&mut listener, dial(&endpoint)).unwrap();
        let [mut dialer, mut acceptor] = sessions.map(|session| Channel::new(session, 9));
        dialer.send(b"there");
        acceptor.send(b"back");
        assert_eq!(until(|| acceptor.receive().unwrap()), b"there");
        assert_eq!(until(|| dialer.receive().unwrap()), b"back");
    }
}

#[test]
fn the_one_address_that_leads_to_the_listener_is_found() {
    let (mut listener, mut endpoint) = open("lo=127.0.1.5");
    let at = |last| IpAddr::from([127, 0, 1, last]);
    let namesake = Endpoint {
        id: [0; 8],
        port: endpoint.port,
        addresses: vec![at(1)],
    };
    let mut other = Listener::bind_at(&network("lo=127.0.1.1"), &psk(1), &namesake).unwrap();
    let _mute = TcpListener::bind((at(2), endpoint.port)).unwrap();
    let _full = unanswering(at(3), endpoint.port);
    endpoint.addresses = vec![at(1), at(2), at(3), at(4), at(5)];
    let mut dial = dial(&endpoint);
    let session = until(|| {
        assert!(other.accept().unwrap().is_none());
        listener.accept().unwrap();
        dial.advance().unwrap()
    });
    assert_eq!(session.peer.ip(), at(5));
}

#[test]
fn a_closed_listener_fails_before_the_patience_is_over_and_names_every_address() {
    let (_, mut endpoint) = open("lo=127.0.2.1");
    endpoint.addresses.insert(0, [127, 0, 2, 2].into());
    let _full = unanswering(endpoint.addresses[0], endpoint.port);
    let mut dial = dial(&endpoint);
    let error = until(|| dial.advance().err());
    assert!(dial.is_refused() && error.status == STATUS_PEER_LOST);
    assert!(error.message.contains("127.0.2.2") && error.message.contains("127.0.2.1"));
}

#[test]
fn an_address_that_this_host_has_too_does_not_end_the_patience() {
    let (_, mut endpoint) = open("bridge=127.0.3.1");
    endpoint.addresses.push([127, 0, 3, 2].into());
    let _full = unanswering(endpoint.addresses[1], endpoint.port);
    let patience = Duration::from_secs(3);
    let network = Network {
        patience,
        ..network("bridge=127.0.3.1")
    };
    let mut dial = Dial::new(&network, &psk(1), &endpoint);
    let error = until(|| dial.advance().err());
    assert!(
        error.message.contains("within 3s") && !dial.is_refused(),
        "{error}"
    );
}

#[test]
fn behind_nat_only_the_relay_can_say_that_a_listener_is_gone() {
    // It stands for a private address that this host has too, and leads no further than loopback.
    let (_, mut endpoint) = open("lo=127.0.5.1");
    endpoint.addresses = vec![[0, 0, 0, 0].into()];
    let entrance = TcpListener::bind("127.0.0.1:0").unwrap();
    let network = Network {
        entrance: Some(Entrance {
            address: entrance.local_addr().unwrap(),
            tag: [1; _],
            key: Key([1; _]),
        }),
        ..network("lan=0.0.0.0")
    };
    let answers = [RelayRequest::LATER, RelayRequest::LATER, RelayRequest::GONE];
    let relay = std::thread::spawn(move || {
        for answer in answers {
            let (mut stream, _) = entrance.accept().unwrap();
            stream.read_exact(&mut [0; RelayRequest::BYTES]).unwrap();
            stream.write_all(&answer).unwrap();
        }
    });
    let mut dial = Dial::new(&network, &psk(1), &endpoint);
    until(|| dial.advance().err());
    assert!(dial.is_refused());
    until(|| relay.is_finished().then_some(()));
}

#[test]
fn calls_that_are_taken_and_dropped_use_up_the_patience() {
    let (_, endpoint) = open("lo=127.0.4.1");
    let proxy = TcpListener::bind(("127.0.4.1", endpoint.port)).unwrap();
    proxy.set_nonblocking(true).unwrap();
    let patience = Duration::from_millis(300);
    let network = Network {
        patience,
        ..network("lo=127.0.0.1")
    };
    let mut dial = Dial::new(&network, &psk(1), &endpoint);
    let error = until(|| {
        drop(proxy.accept());
        dial.advance().err()
    });
    assert!(error.message.contains("within 300ms"), "{error}");
}

#[test]
fn a_late_owner_is_waited_for_past_the_patience() {
    let (mut listener, endpoint) = open("lo=127.0.0.1");
    let network = Network {
        patience: Duration::from_millis(100),
        ..network("lo=127.0.0.1")
    };
    let mut dial = Dial::new(&network, &psk(1), &endpoint);
    for _ in 0..5 {
        assert!(dial.advance().unwrap().is_none());
        std::thread::sleep(network.patience);
    }
    meet(&mut listener, dial).unwrap();
}

#[test]
fn listeners_stay_within_the_port_range_and_name_it_when_it_is_full() {
    let network = Network {
        ports: Some(20_000..=20_002),
        ..network("a=127.0.5.1,b=127.0.5.2")
    };
    let _taken = TcpListener::bind("127.0.5.2:20001").unwrap();
    let listeners = [(); 2].map(|()| Listener::bind(&network, &psk(1)).unwrap());
    let mut ports = listeners.each_ref().map(|(_, endpoint)| endpoint.port);
    ports.sort_unstable();
    assert_eq!(ports, [20_000, 20_002]);
    let error = Listener::bind(&network, &psk(1)).unwrap_err();
    assert!(
        error.message.contains("20000 to 20002 is in use; widen"),
        "{error}"
    );
}

#[test]
fn another_key_or_cipher_is_told_so() {
    let (mut listener, endpoint) = open("lo=127.0.0.1");
    for psk in [psk(2), PreSharedKey::new(*b"testmark", &Key([1; _]), true)] {
        let dial = Dial::new(&network("lo=127.0.0.1"), &psk, &endpoint);
        let error = meet(&mut listener, dial).unwrap_err();
        assert!(error.message.contains("ANYCCL_SECRET"), "{error}");
    }
}

#[test]
fn the_wrong_key_is_told_from_the_wrong_listener() {
    let (mut listener, endpoint) = open("lo=127.0.0.1");
    let elsewhere = Endpoint {
        id: [7; 8],
        ..endpoint.clone()
    };
    for (wanted, is_right_listener) in [(&elsewhere, false), (&endpoint, true)] {
        for _ in 0..2 {
            let mut dial = Dial::new(&network("lo=127.0.0.1"), &psk(2), wanted);
            until(|| {
                assert!(listener.accept().unwrap().is_none());
                dial.advance().err()
            });
            assert_eq!(dial.has_wrong_key(), is_right_listener);
        }
        assert_eq!(listener.peer_with_wrong_key().is_some(), is_right_listener);
    }
}

#[test]
fn junk_and_silence_neither_enter_nor_pile_up_nor_delay() {
    let (mut listener, endpoint) = open("lo=127.0.0.1");
    let forged = [&b"testmark"[..], &[0; 99]].concat();
    let junk = [&b""[..], b"test", b"GET / HTTP/1.1\r\n", &forged];
    let mut strays = Vec::new();
    for junk in junk.repeat(100) {
        strays.push(call(&endpoint, junk));
        assert!(listener.accept().unwrap().is_none());
    }
    assert!(listener.descriptors().count() <= 1 + 64);
    meet(&mut listener, dial(&endpoint)).unwrap();
}

#[test]
fn a_recorded_handshake_earns_nothing() {
    let (mut listener, endpoint) = open("lo=127.0.0.1");
    let tap = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = tap.local_addr().unwrap().port();
    let mut real = dial(&Endpoint {
        port,
        ..endpoint.clone()
    });
    until(|| {
        real.advance()
            .map(|_| {
                real.sockets()
                    .any(|(_, events)| events == rustix::event::PollFlags::IN)
            })
            .unwrap()
            .then_some(())
    });
    let (mut near, _) = tap.accept().unwrap();
    let mut first = [0; 64];
    let mut answer = [0; 48];
    let mut last = [0; 20];
    near.read_exact(&mut first).unwrap();
    let mut far = call(&endpoint, &first);
    assert_eq!(hear(&mut listener, &mut far, &mut answer), 48);
    near.write_all(&answer).unwrap();
    until(|| real.advance().unwrap());
    near.read_exact(&mut last).unwrap();
    far.write_all(&last).unwrap();
    until(|| listener.accept().unwrap());

    let recording = [&first[..], &last].concat();
    assert_eq!(
        hear(&mut listener, &mut call(&endpoint, &recording), &mut answer),
        0
    );
    // A listener that has forgotten the dial answers it, with another challenge.
    drop((listener, far));
    let network = network("lo=127.0.6.1");
    let endpoint = Endpoint {
        addresses: vec![network.interfaces[0].address],
        ..endpoint
    };
    let mut listener = Listener::bind_at(&network, &psk(1), &endpoint).unwrap();
    let mut copy = call(&endpoint, &recording);
    assert_eq!(
        [(); 2].map(|()| hear(&mut listener, &mut copy, &mut answer)),
        [48, 0]
    );
}

#[test]
fn a_forked_child_holds_neither_listeners_nor_sessions() {
    let (mut listener, endpoint) = open("lo=127.0.7.1");
    let [dialer, acceptor] = meet(&mut listener, dial(&endpoint)).unwrap();
    // SAFETY: the child makes only system calls.
    let child = unsafe { libc::fork() };
    let mut status = 0;
    if child == 0 {
        let is_sent = dialer.socket.send(b"from the child").is_ok();
        // SAFETY: these calls take no pointers.
        unsafe {
            libc::raise(libc::SIGSTOP);
            libc::_exit(is_sent.into());
        }
    }
    // SAFETY: the child is this process's own, and `status` is writable.
    unsafe { libc::waitpid(child, &mut status, libc::WUNTRACED) };
    drop((listener, dialer));
    let mut acceptor = Channel::new(acceptor, 9);
    let mut dial = dial(&endpoint);
    let errors = [
        until(|| acceptor.receive().err()),
        until(|| dial.advance().err()),
    ];
    // SAFETY: the child is this process's own and has not been reaped, and `status` is writable.
    unsafe {
        libc::kill(child, libc::SIGCONT);
        libc::waitpid(child, &mut status, 0);
    }
    assert!(
        errors[0].message.contains("closed") && dial.is_refused(),
        "{errors:?}"
    );
    assert_eq!(status, 0);
}

fn network(interfaces: &str) -> Network {
    Network::parse(interfaces, None, ENDLESS).unwrap()
}

fn psk(key: u8) -> PreSharedKey {
    PreSharedKey::new(*b"testmark", &Key([key; _]), false)
}

fn open(interfaces: &str) -> (Listener, Endpoint) {
    Listener::bind(&network(interfaces), &psk(1)).unwrap()
}

fn dial(endpoint: &Endpoint) -> Dial {
    Dial::new(&network("lo=127.0.0.1"), &psk(1), endpoint)
}

/// The dialer's session, and the listener's.
fn meet(listener: &mut Listener, mut dial: Dial) -> Result<[Session; 2]> {
    let dialer = until(|| {
        assert!(listener.accept().unwrap().is_none());
        dial.advance().transpose()
    })?;
    Ok([dialer, until(|| listener.accept().unwrap())])
}

fn call(endpoint: &Endpoint, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect((endpoint.addresses[0], endpoint.port)).unwrap();
    stream.write_all(bytes).unwrap();
    stream.set_nonblocking(true).unwrap();
    stream
}

/// How much the listener says next, or zero if it hangs up. It must let nobody in meanwhile.
fn hear(listener: &mut Listener, stream: &mut TcpStream, room: &mut [u8]) -> usize {
    until(|| {
        assert!(listener.accept().unwrap().is_none());
        match stream.read(room) {
            Err(error) if would_block(&error) => None,
            outcome => Some(outcome.unwrap_or(0)),
        }
    })
}

/// A listener whose backlog is full drops calls, as a firewall does.
fn unanswering(address: IpAddr, port: u16) -> (Socket, TcpStream) {
    let address = std::net::SocketAddr::new(address, port);
    let listener = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    listener.bind(&address.into()).unwrap();
    listener.listen(0).unwrap();
    (listener, TcpStream::connect(address).unwrap())
}

fn until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(Instant::now() < deadline, "no progress");
        std::thread::sleep(Duration::from_millis(1));
    }
}
