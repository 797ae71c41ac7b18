//! The plugin through its traits, over loopback.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use anyccl_plugin_api::abi::{self, Address, Completion, GREETING_BYTES, Greeting, Text};
use anyccl_plugin_api::{Error, Host, Messages, Net, Result};
use anyccl_tcp::{Connection, Tcp};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

const GREETING: Greeting = Greeting {
    bytes: [9; GREETING_BYTES],
};
/// More than the kernel's buffers hold.
const HUGE: usize = 64 << 20;

#[test]
fn messages_of_every_size_arrive_in_order() {
    let (tcp, mut sender, mut receiver) = pair("lo=127.0.0.1");
    let edges = (4060..4135).chain([0, 0, 1, 15, 16, 17, 8 << 20, 0, 65_537, 3, 1 << 20]);
    let sizes = edges.chain((0..600).map(|index| index * 37 % 101));
    let messages: Vec<_> = sizes
        .enumerate()
        .map(|(index, size)| pattern(index, size))
        .collect();
    let room = |message: &Vec<u8>| vec![0; message.len() + message.len() % 3 * 5000];
    let mut buffers: Vec<_> = messages.iter().map(room).collect();
    let tag = |index| u64::MAX - index as u64;
    let (mut posted_sends, mut posted_receives) = (0, 0);
    let (mut sent, mut received) = (Vec::new(), Vec::new());
    until(|| {
        while let Some(message) = messages.get(posted_sends)
            && send(&tcp, &mut sender, message, tag(posted_sends)).unwrap()
        {
            posted_sends += 1;
        }
        while let Some(buffer) = buffers.get_mut(posted_receives)
            && receive(&tcp, &mut receiver, buffer).unwrap()
        {
            posted_receives += 1;
        }
        sent.extend(test(&tcp, &mut sender).unwrap());
        received.extend(test(&tcp, &mut receiver).unwrap());
        (sent.len() == messages.len() && received.len() == messages.len()).then_some(())
    });
    for (index, message) in messages.iter().enumerate() {
        let expected = Completion {
            tag: tag(index),
            bytes: message.len() as u64,
        };
        assert_eq!((sent[index], received[index]), (expected, expected));
        assert!(buffers[index].starts_with(message), "message {index}");
    }
}

#[test]
fn ipv6_carries_messages() {
    if let Err(error) = TcpListener::bind("[::1]:0") {
        return eprintln!("skipped: this host has no IPv6 loopback: {error}");
    }
    let (tcp, mut sender, mut receiver) = pair("lo=::1");
    assert_eq!(tcp.ports()[0].domain.to_string(), "ipv6");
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
fn an_end_with_nothing_posted_does_not_wake() {
    let (tcp, mut sender, mut receiver) = pair("lo=127.0.0.1");
    send_now(&tcp, &mut sender, b"early");
    assert!(!is_ready(&tcp, &mut sender) && !is_ready(&tcp, &mut receiver));
}

#[test]
fn a_sender_may_connect_send_and_leave_before_it_is_accepted() {
    let tcp = open("lo=127.0.0.1").unwrap();
    let (mut listener, address) = tcp.listen(0, &Default::default()).unwrap();
    let mut sender = connect(&tcp, &address).unwrap();
    let message = pattern(1, 9000);
    send_now(&tcp, &mut sender, &message);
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
fn a_message_may_trickle_in_and_a_wild_length_is_refused() {
    let tcp = open("lo=127.0.0.1").unwrap();
    let (mut listener, address) = tcp.listen(0, &Default::default()).unwrap();
    let mut peer = raw_client(&address, &[&b"anyctcp1"[..], &GREETING.bytes].concat());
    let (mut receiver, _) = until(|| tcp.accept(&mut listener).unwrap());
    let mut buffer = [0; 8];
    assert!(receive(&tcp, &mut receiver, &mut buffer).unwrap());
    for byte in [&3_u64.to_le_bytes()[..], &77_u64.to_le_bytes(), b"abc"].concat() {
        assert_eq!(test(&tcp, &mut receiver).unwrap(), []);
        peer.write_all(&[byte]).unwrap();
    }
    assert_eq!(
        complete(&tcp, &mut receiver),
        Ok(Completion { tag: 77, bytes: 3 })
    );
    assert!(buffer.starts_with(b"abc"));
    peer.write_all(&[0xff; 16]).unwrap();
    let error = receive_now(&tcp, &mut receiver, 8).unwrap_err();
    assert_eq!(error.status, abi::STATUS_INVALID);
}

#[test]
fn a_lost_receiver_fails_the_sender() {
    let (tcp, mut sender, receiver) = pair("lo=127.0.0.1");
    drop(receiver);
    let message = vec![0; HUGE];
    assert!(send(&tcp, &mut sender, &message, 0).unwrap());
    assert_lost(complete(&tcp, &mut sender).unwrap_err());
}

#[test]
fn a_closed_listener_is_a_lost_peer() {
    // An address of its own, so that no other test can take over the port.
    let tcp = open("lo=127.0.0.19").unwrap();
    let (_, address) = tcp.listen(0, &Default::default()).unwrap();
    assert_lost(connect(&tcp, &address).unwrap_err());
}

#[test]
fn silent_and_junk_clients_do_not_hold_up_a_real_one() {
    let tcp = open("lo=127.0.0.1").unwrap();
    let (mut listener, address) = tcp.listen(0, &Default::default()).unwrap();
    let mut strays = Vec::new();
    for junk in [&b""[..], b"any", &[b'x'; 200]].repeat(140) {
        strays.push(raw_client(&address, junk));
        assert!(tcp.accept(&mut listener).unwrap().is_none());
    }
    drop(raw_client(&address, b"anyctcp1 and gone"));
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
    assert_eq!((port.streams, port.threads, port.flags), (3, 5, 0));
    for (name, value) in [("streams", "0"), ("streams", "1000"), ("threads", "many")] {
        let error = Tcp::open(&host.clone().with(name, value)).unwrap_err();
        assert!(error.message.contains(name), "{error}");
    }
}

fn open(interfaces: &str) -> Result<Tcp> {
    Tcp::open(&Host::default().with("interfaces", interfaces))
}

fn connect(tcp: &Tcp, address: &Address) -> Result<Connection> {
    let mut connection = tcp.connect(0, &Default::default(), address, &GREETING)?;
    until(|| {
        tcp.established(&mut connection)
            .map(|done| done.then_some(()))
            .transpose()
    })?;
    Ok(connection)
}

fn pair(interfaces: &str) -> (Tcp, Connection, Connection) {
    let tcp = open(interfaces).unwrap();
    let (mut listener, address) = tcp.listen(0, &Default::default()).unwrap();
    let sender = connect(&tcp, &address).unwrap();
    let (receiver, greeting) = until(|| tcp.accept(&mut listener).unwrap());
    assert_eq!(greeting, GREETING);
    (tcp, sender, receiver)
}

fn raw_client(address: &Address, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(
        Text {
            bytes: address.bytes,
        }
        .to_string(),
    )
    .unwrap();
    stream.set_nodelay(true).unwrap();
    stream.write_all(bytes).unwrap();
    stream
}

fn send(tcp: &Tcp, sender: &mut Connection, message: &[u8], tag: u64) -> Result<bool> {
    // SAFETY: every test keeps its messages for as long as it drives the connection.
    unsafe { tcp.isend(sender, NonNull::from(message), None, tag) }
}

fn receive(tcp: &Tcp, receiver: &mut Connection, buffer: &mut [u8]) -> Result<bool> {
    // SAFETY: every test leaves a buffer alone until it completes or the connection fails.
    unsafe { tcp.irecv(receiver, NonNull::from(buffer), None) }
}

fn test(tcp: &Tcp, connection: &mut Connection) -> Result<Vec<Completion>> {
    let mut completions = [Completion::default(); 3];
    let count = tcp.test(connection, &mut completions)?;
    Ok(completions[..count].to_vec())
}

fn complete(tcp: &Tcp, connection: &mut Connection) -> Result<Completion> {
    until(|| test(tcp, connection).map(|mut done| done.pop()).transpose())
}

fn send_now(tcp: &Tcp, sender: &mut Connection, message: &[u8]) {
    assert!(send(tcp, sender, message, 0).unwrap());
    complete(tcp, sender).unwrap();
}

fn receive_now(tcp: &Tcp, receiver: &mut Connection, capacity: usize) -> Result<Vec<u8>> {
    let mut buffer = vec![0; capacity];
    assert!(receive(tcp, receiver, &mut buffer)?);
    buffer.truncate(complete(tcp, receiver)?.bytes as usize);
    Ok(buffer)
}

fn is_ready(tcp: &Tcp, connection: &mut Connection) -> bool {
    let wakeup = tcp.wakeup(connection).unwrap();
    // SAFETY: the connection owns the descriptor, and is borrowed until the poll is over.
    let descriptor = unsafe { BorrowedFd::borrow_raw(wakeup.descriptor) };
    let events = PollFlags::from_bits_retain(wakeup.events as u16);
    poll(
        &mut [PollFd::new(&descriptor, events)],
        Some(&Timespec::default()),
    )
    .unwrap()
        == 1
}

fn assert_lost(error: Error) {
    assert_eq!(error.status, abi::STATUS_PEER_LOST, "{error}");
    assert!(error.message.contains("127.0.0.1"), "{error}");
}

fn pattern(seed: usize, bytes: usize) -> Vec<u8> {
    (seed..seed + bytes)
        .map(|index| (index % 251) as u8)
        .collect()
}

fn until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(Instant::now() < deadline, "no progress");
        std::thread::yield_now();
    }
}
