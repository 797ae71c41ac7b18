//! Drives the plugin through its traits.

use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use anyccl_plugin_api::abi::{self, Address, Completion, Credentials, Greeting};
use anyccl_plugin_api::{Error, Host, Messages, Net, Result};
use anyccl_tcp::{Connection, Listener, Tcp};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

pub const GREETING: Greeting = Greeting { bytes: [9; _] };
pub const PLAIN: Credentials = Credentials {
    key: [4; _],
    flags: 0,
};
pub const ENCRYPTED: Credentials = Credentials {
    flags: abi::CREDENTIALS_ENCRYPT,
    ..PLAIN
};
/// More than the kernel's buffers hold.
pub const HUGE: usize = 64 << 20;

pub fn open(interfaces: &str) -> Result<Tcp> {
    Tcp::open(&Host::default().with("interfaces", interfaces))
}

pub fn accept(tcp: &Tcp, listener: &mut Listener) -> Connection {
    let (receiver, greeting) = until(|| tcp.accept(listener).unwrap());
    assert_eq!(greeting, GREETING);
    receiver
}

pub fn connect(tcp: &Tcp, address: &Address) -> Result<Connection> {
    connect_with(tcp, &PLAIN, address)
}

pub fn connect_with(tcp: &Tcp, credentials: &Credentials, address: &Address) -> Result<Connection> {
    let mut connection = tcp.connect(0, credentials, address, &GREETING)?;
    until(|| {
        tcp.established(&mut connection)
            .map(|done| done.then_some(()))
            .transpose()
    })?;
    Ok(connection)
}

pub fn pair(interfaces: &str) -> (Tcp, Connection, Connection) {
    let tcp = open(interfaces).unwrap();
    let (mut listener, address) = tcp.listen(0, &PLAIN).unwrap();
    let sender = connect(&tcp, &address).unwrap();
    let receiver = accept(&tcp, &mut listener);
    (tcp, sender, receiver)
}

pub fn send(tcp: &Tcp, sender: &mut Connection, message: &[u8], tag: u64) -> Result<bool> {
    // SAFETY: every test keeps its messages for as long as it drives the connection.
    unsafe { tcp.isend(sender, NonNull::from(message), None, tag) }
}

pub fn receive(tcp: &Tcp, receiver: &mut Connection, buffer: &mut [u8]) -> Result<bool> {
    // SAFETY: every test leaves a buffer alone until it completes or the connection fails.
    unsafe { tcp.irecv(receiver, NonNull::from(buffer), None) }
}

pub fn test(tcp: &Tcp, connection: &mut Connection) -> Result<Vec<Completion>> {
    let mut completions = [Completion::default(); 3];
    let count = tcp.test(connection, &mut completions)?;
    Ok(completions[..count].to_vec())
}

pub fn complete(tcp: &Tcp, connection: &mut Connection) -> Result<Completion> {
    until(|| test(tcp, connection).map(|mut done| done.pop()).transpose())
}

pub fn send_now(tcp: &Tcp, sender: &mut Connection, message: &[u8]) {
    assert!(send(tcp, sender, message, 0).unwrap());
    complete(tcp, sender).unwrap();
}

pub fn receive_now(tcp: &Tcp, receiver: &mut Connection, capacity: usize) -> Result<Vec<u8>> {
    let mut buffer = vec![0; capacity];
    assert!(receive(tcp, receiver, &mut buffer)?);
    buffer.truncate(complete(tcp, receiver)?.bytes as usize);
    Ok(buffer)
}

pub fn is_ready(tcp: &Tcp, connection: &mut Connection) -> bool {
    let wakeup = tcp.wakeup(connection).unwrap();
    if wakeup.descriptor < 0 {
        return true;
    }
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

pub fn assert_lost(error: Error) {
    assert_eq!(error.status, abi::STATUS_PEER_LOST, "{error}");
    assert!(error.message.contains("127.0.0.1"), "{error}");
}

pub fn pattern(seed: usize, bytes: usize) -> Vec<u8> {
    let period: Vec<_> = (seed..seed + 251)
        .map(|index| (index % 251) as u8)
        .collect();
    let mut pattern = period.repeat(bytes.div_ceil(251));
    pattern.truncate(bytes);
    pattern
}

pub fn until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(Instant::now() < deadline, "no progress");
        std::thread::sleep(Duration::from_micros(50));
    }
}

/// Passes messages of these sizes, overwrites each as it completes, and checks all that arrives.
/// `meanwhile` is told how many have.
pub fn stream(
    tcp: &Tcp,
    sender: &mut Connection,
    receiver: &mut Connection,
    sizes: impl IntoIterator<Item = usize>,
    mut meanwhile: impl FnMut(usize),
) {
    let sizes = Vec::from_iter(sizes);
    let each = || sizes.iter().copied().enumerate();
    let mut messages: Vec<_> = each().map(|(index, size)| pattern(index, size)).collect();
    let mut buffers: Vec<_> = each()
        .map(|(_, size)| vec![0; size + size % 3 * 5000])
        .collect();
    let tag = |index| u64::MAX - index as u64;
    let mut posted_sends = 0;
    let mut posted_receives = 0;
    let mut sent = Vec::new();
    let mut received = Vec::new();
    until(|| {
        while let Some(message) = messages.get(posted_sends)
            && send(tcp, sender, message, tag(posted_sends)).unwrap()
        {
            posted_sends += 1;
        }
        while let Some(buffer) = buffers.get_mut(posted_receives)
            && receive(tcp, receiver, buffer).unwrap()
        {
            posted_receives += 1;
        }
        for completion in test(tcp, sender).unwrap() {
            assert!(messages[sent.len()] == pattern(sent.len(), sizes[sent.len()]));
            messages[sent.len()].fill(0);
            sent.push(completion);
        }
        meanwhile(received.len());
        received.extend(test(tcp, receiver).unwrap());
        (sent.len() == sizes.len() && received.len() == sizes.len()).then_some(())
    });
    for (index, size) in each() {
        let expected = Completion {
            tag: tag(index),
            bytes: size as u64,
        };
        assert_eq!((sent[index], received[index]), (expected, expected));
        assert!(
            buffers[index].starts_with(&pattern(index, size)),
            "message {index}"
        );
    }
}
