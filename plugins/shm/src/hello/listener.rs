use std::collections::{HashSet, VecDeque};
use std::os::fd::{AsFd, BorrowedFd};

use anyccl_plugin_api::Result;
use anyccl_plugin_api::abi::Greeting;
use anyccl_socket::{Stream, accept_stream, explain, receive, would_block};
use socket2::SockAddr;

use super::{HELLO_BYTES, Nonce, PROTOCOL_ID, Protocol, open};

/// How many unfinished hellos are kept. One more pushes the oldest out. None is dropped for its
/// age, since its dialer may be stopped.
const MAX_WAITING: usize = 128;

/// A listening socket that yields only connections which have said hello.
#[derive(Debug)]
pub(crate) struct Listener {
    protocol: Protocol,
    socket: Stream,
    /// Oldest first.
    waiting: VecDeque<Dialer>,
    /// The nonces of real hellos, so that a copy of one earns nothing.
    heard: HashSet<Nonce>,
}

/// An accepted socket, of which nothing after the hello has been read, and its greeting.
type Arrival = (Stream, Greeting);

impl Listener {
    /// Listens at `address`, which errors call `name`.
    pub(crate) fn bind(protocol: Protocol, address: &SockAddr, name: &str) -> Result<Self> {
        let socket = open()?;
        // The kernel cuts the backlog down to the most that it allows.
        let listening = socket.bind(address).and_then(|()| socket.listen(i32::MAX));
        listening.map_err(|error| explain(format_args!("cannot listen on {name}"), error))?;
        Ok(Self {
            protocol,
            socket,
            waiting: VecDeque::new(),
            heard: HashSet::new(),
        })
    }

    /// Takes a connection whose hello is complete and real, if there is one.
    pub(crate) fn accept(&mut self) -> Result<Option<Arrival>> {
        let mut index = 0;
        while let Some(dialer) = self.waiting.get_mut(index) {
            match dialer.hear(&self.protocol, &mut self.heard) {
                Hello::Real(greeting) => {
                    let dialer = self.waiting.remove(index);
                    return Ok(dialer.map(|dialer| (dialer.socket, greeting)));
                }
                Hello::Unfinished => index += 1,
                Hello::Bad => drop(self.waiting.remove(index)),
            }
        }
        // Bounded, so that a flood of connections cannot keep the thread here.
        for _ in 0..MAX_WAITING {
            let mut dialer = match accept_stream(&self.socket) {
                Ok((socket, _)) => Dialer::new(socket),
                Err(error) if would_block(&error) => break,
                Err(error) if error.raw_os_error() == Some(libc::ECONNABORTED) => continue,
                // A silent dialer must not hold the descriptor that a real one needs.
                Err(error) if error.raw_os_error() == Some(libc::EMFILE) && self.evict() => {
                    continue;
                }
                Err(error) => return Err(explain("cannot accept a connection", error)),
            };
            if (self.protocol.admit)(&dialer.socket).is_err() {
                continue;
            }
            match dialer.hear(&self.protocol, &mut self.heard) {
                Hello::Real(greeting) => return Ok(Some((dialer.socket, greeting))),
                Hello::Unfinished => self.waiting.push_back(dialer),
                Hello::Bad => {}
            }
            if self.waiting.len() > MAX_WAITING {
                self.evict();
            }
        }
        Ok(None)
    }

    /// Whether an accepted socket has yet to finish its hello.
    pub(crate) fn has_unfinished(&self) -> bool {
        !self.waiting.is_empty()
    }

    fn evict(&mut self) -> bool {
        self.waiting.pop_front().is_some()
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[derive(Debug)]
struct Dialer {
    socket: Stream,
    hello: Vec<u8>,
}

enum Hello {
    Real(Greeting),
    Unfinished,
    Bad,
}

impl Dialer {
    fn new(socket: Stream) -> Self {
        let hello = Vec::new();
        Self { socket, hello }
    }

    fn hear(&mut self, protocol: &Protocol, nonces: &mut HashSet<Nonce>) -> Hello {
        let Ok(is_whole) = receive(&self.socket, &mut self.hello, HELLO_BYTES) else {
            return Hello::Bad;
        };
        let protocol_id = &self.hello[..self.hello.len().min(PROTOCOL_ID.len())];
        if !PROTOCOL_ID.starts_with(protocol_id) {
            Hello::Bad
        } else if !is_whole {
            Hello::Unfinished
        } else {
            let hello = protocol.read(&self.hello);
            let real = hello.filter(|&(nonce, _)| nonces.insert(nonce));
            real.map_or(Hello::Bad, |(_, greeting)| Hello::Real(greeting))
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use anyccl_plugin_api::Error;
    use anyccl_socket::Key;

    use super::*;
    use crate::hello::Dial;

    const PROTOCOL: Protocol = Protocol {
        key: Key([1; _]),
        admit: |_| Ok(()),
    };
    const GREETING: Greeting = Greeting { bytes: [7; _] };

    fn listen(protocol: Protocol, test: &str) -> (Listener, SockAddr) {
        let address = SockAddr::unix(format!("\0anyccl-{test}-{}", std::process::id())).unwrap();
        let listener = Listener::bind(protocol, &address, test);
        (listener.unwrap(), address)
    }

    fn call(address: &SockAddr, bytes: &[u8]) -> Stream {
        let socket = open().unwrap();
        socket.connect(address).unwrap();
        assert_eq!(socket.send(bytes).unwrap(), bytes.len());
        socket
    }

    fn is_closed(socket: &Stream) -> bool {
        !(&**socket)
            .read(&mut [0])
            .is_err_and(|error| would_block(&error))
    }

    #[test]
    fn a_hello_may_come_in_pieces() {
        let (mut listener, address) = listen(PROTOCOL, "pieces");
        let dialer = call(&address, b"");
        for byte in &PROTOCOL.write(&GREETING).unwrap() {
            assert!(listener.accept().unwrap().is_none());
            dialer.send(&[*byte]).unwrap();
        }
        assert_eq!(listener.accept().unwrap().unwrap().1, GREETING);
    }

    #[test]
    fn silent_dialers_are_bounded_in_number() {
        let (mut listener, address) = listen(PROTOCOL, "number");
        let mut dialers = Vec::new();
        for _ in 0..MAX_WAITING + 10 {
            dialers.push(call(&address, b""));
            assert!(listener.accept().unwrap().is_none());
        }
        assert!(dialers[..10].iter().all(is_closed));
        assert!(!dialers[10..].iter().any(is_closed));
    }

    #[test]
    fn a_dialer_that_is_not_admitted_is_dropped() {
        let protocol = Protocol {
            admit: |_| Err(Error::failed("a stranger")),
            ..PROTOCOL
        };
        let (mut listener, address) = listen(protocol, "admit");
        let dialer = call(&address, &PROTOCOL.write(&GREETING).unwrap());
        assert!(listener.accept().unwrap().is_none());
        assert!(is_closed(&dialer));
    }

    #[test]
    fn a_copied_or_changed_hello_is_dropped() {
        let (mut listener, address) = listen(PROTOCOL, "copy");
        let hello = PROTOCOL.write(&GREETING).unwrap();
        for place in 0..hello.len() {
            let mut changed = hello.clone();
            changed[place] ^= 1;
            let dialer = call(&address, &changed);
            assert!(listener.accept().unwrap().is_none() && is_closed(&dialer));
        }
        let [_real, copy] = [(); 2].map(|()| call(&address, &hello));
        assert!(listener.accept().unwrap().is_some());
        assert!(listener.accept().unwrap().is_none() && is_closed(&copy));
    }

    #[test]
    fn a_full_backlog_only_delays_a_dial() {
        let (mut listener, address) = listen(PROTOCOL, "backlog");
        listener.socket.listen(0).unwrap();
        let _first = call(&address, b"");
        let socket = open().unwrap();
        let mut dial = Dial::new(PROTOCOL, address, "the test".into(), &GREETING).unwrap();
        assert_eq!(dial.advance(&socket), Ok(false));
        assert!(listener.accept().unwrap().is_none());
        assert_eq!(dial.advance(&socket), Ok(true));
        assert_eq!(listener.accept().unwrap().unwrap().1, GREETING);
    }
}
