//! A relay that resets connections, for the tests of plugins that make their own over a listener.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyccl_plugin_api::abi::Address;
use anyccl_socket::Endpoint;
use rustix::net::sockopt::set_socket_linger;

/// The length of a listener's answer to a dial.
const ANSWER_BYTES: usize = 48;

/// Returns an address that leads to `address`. The first connection is reset once the listener's
/// owner speaks, and the second as soon as `resets` says so, which ends the thread.
pub fn before(
    address: &Address,
    resets: impl Fn() -> bool + Send + 'static,
) -> (Address, JoinHandle<()>) {
    let mut endpoint = Endpoint::from_bytes(&address.bytes).unwrap();
    let target = (endpoint.addresses[0], endpoint.port);
    let listener = TcpListener::bind((target.0, 0)).unwrap();
    endpoint.port = listener.local_addr().unwrap().port();
    let thread = thread::spawn(move || {
        let pair = || {
            [
                listener.accept().unwrap().0,
                TcpStream::connect(target).unwrap(),
            ]
        };
        relay(pair(), |answered| answered > ANSWER_BYTES);
        relay(pair(), |_| resets());
    });
    (Address::from(&endpoint), thread)
}

/// Carries bytes until `is_over`, which is told how many the listener's side has sent.
fn relay(ends: [TcpStream; 2], is_over: impl Fn(usize) -> bool) {
    for end in &ends {
        end.set_nonblocking(true).unwrap();
        set_socket_linger(end, Some(Duration::ZERO)).unwrap();
    }
    let (mut buffer, mut answered) = ([0; 4096], 0);
    for from in [0, 1].into_iter().cycle() {
        let bytes = (&ends[from]).read(&mut buffer).unwrap_or(0);
        answered += from * bytes;
        if is_over(answered) {
            return;
        }
        (&ends[1 - from]).write_all(&buffer[..bytes]).unwrap();
        thread::sleep(Duration::from_micros(200));
    }
}
