use std::collections::VecDeque;
use std::io::Read;
use std::time::{Duration, Instant};

use anyccl_plugin_api::Result;
use anyccl_plugin_api::abi::{GREETING_BYTES, Greeting};
use socket2::{SockAddr, Socket};

use super::{HELLO_BYTES, MARK_BYTES, Protocol};
use crate::failure::broke_off;
use crate::{explain, would_block};

/// How many unfinished hellos are kept. One more pushes the oldest out.
const MAX_WAITING: usize = 128;
/// How long an unfinished hello is kept.
const PATIENCE: Duration = Duration::from_secs(60);

/// A listening socket that yields only connections which have said hello.
#[derive(Debug)]
pub struct Listener {
    protocol: Protocol,
    socket: Socket,
    /// Oldest first.
    waiting: VecDeque<Caller>,
}

/// An accepted connection. Nothing after its hello has been read.
#[derive(Debug)]
pub struct Arrival {
    /// It never blocks, and `exec` closes it.
    pub socket: Socket,
    /// The other end.
    pub peer: SockAddr,
    /// What the other end said.
    pub greeting: Greeting,
}

impl Listener {
    /// Listens at `address`, which errors call `name`, on a socket from [`open`](crate::open).
    pub fn bind(
        protocol: Protocol,
        socket: Socket,
        address: &SockAddr,
        name: &str,
    ) -> Result<Self> {
        // The kernel cuts the backlog down to the most that it allows.
        let listening = socket.bind(address).and_then(|()| socket.listen(i32::MAX));
        listening.map_err(|error| explain(format_args!("cannot listen on {name}"), error))?;
        Ok(Self {
            protocol,
            socket,
            waiting: VecDeque::new(),
        })
    }

    /// The listening socket.
    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    /// Takes a connection whose hello is complete, if there is one.
    pub fn accept(&mut self) -> Result<Option<Arrival>> {
        self.accept_at(Instant::now())
    }

    fn accept_at(&mut self, now: Instant) -> Result<Option<Arrival>> {
        let mut index = 0;
        while let Some(caller) = self.waiting.get_mut(index) {
            match caller.hear(&self.protocol) {
                Hello::Complete => return Ok(self.waiting.remove(index).map(Caller::arrive)),
                Hello::Unfinished if now - caller.since < PATIENCE => index += 1,
                _ => drop(self.waiting.remove(index)),
            }
        }
        // Bounded, so that a flood of connections cannot keep the thread here.
        for _ in 0..MAX_WAITING {
            let mut caller = match self
                .socket
                .accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK)
            {
                Ok((socket, peer)) => Caller::new(socket, peer, now),
                Err(error) if would_block(&error) => break,
                Err(error) if broke_off(&error) => continue,
                // A silent caller must not hold the descriptor that a real one needs.
                Err(error) if error.raw_os_error() == Some(libc::EMFILE) && self.evict() => {
                    continue;
                }
                Err(error) => return Err(explain("cannot accept a connection", error)),
            };
            if (self.protocol.admit)(&caller.socket).is_err() {
                continue;
            }
            match caller.hear(&self.protocol) {
                Hello::Complete => return Ok(Some(caller.arrive())),
                Hello::Unfinished => self.waiting.push_back(caller),
                Hello::Bad => {}
            }
            if self.waiting.len() > MAX_WAITING {
                self.evict();
            }
        }
        Ok(None)
    }

    fn evict(&mut self) -> bool {
        self.waiting.pop_front().is_some()
    }
}

#[derive(Debug)]
struct Caller {
    socket: Socket,
    peer: SockAddr,
    since: Instant,
    hello: [u8; HELLO_BYTES],
    heard: usize,
}

enum Hello {
    Complete,
    Unfinished,
    Bad,
}

impl Caller {
    fn new(socket: Socket, peer: SockAddr, since: Instant) -> Self {
        Self {
            socket,
            peer,
            since,
            hello: [0; HELLO_BYTES],
            heard: 0,
        }
    }

    fn hear(&mut self, protocol: &Protocol) -> Hello {
        match self.socket.read(&mut self.hello[self.heard..]) {
            Ok(bytes @ 1..) => self.heard += bytes,
            Err(error) if would_block(&error) => {}
            _ => return Hello::Bad,
        }
        let mark = &self.hello[..self.heard.min(MARK_BYTES)];
        if !protocol.mark.starts_with(mark) {
            Hello::Bad
        } else if self.heard < HELLO_BYTES {
            Hello::Unfinished
        } else {
            Hello::Complete
        }
    }

    fn arrive(self) -> Arrival {
        let mut bytes = [0; GREETING_BYTES];
        bytes.copy_from_slice(&self.hello[MARK_BYTES..]);
        Arrival {
            socket: self.socket,
            peer: self.peer,
            greeting: Greeting { bytes },
        }
    }
}

#[cfg(test)]
mod tests {
    use anyccl_plugin_api::Error;
    use socket2::Domain;

    use super::*;
    use crate::{Dial, open};

    const PROTOCOL: Protocol = Protocol {
        mark: *b"testmark",
        admit: |_| Ok(()),
    };
    const GREETING: Greeting = Greeting {
        bytes: [7; GREETING_BYTES],
    };

    fn listen(protocol: Protocol, test: &str) -> (Listener, SockAddr) {
        let address = SockAddr::unix(format!("\0anyccl-{test}-{}", std::process::id())).unwrap();
        let listener = Listener::bind(protocol, open(Domain::UNIX).unwrap(), &address, test);
        (listener.unwrap(), address)
    }

    fn call(address: &SockAddr, bytes: &[u8]) -> Socket {
        let socket = open(Domain::UNIX).unwrap();
        socket.connect(address).unwrap();
        assert_eq!(socket.send(bytes).unwrap(), bytes.len());
        socket
    }

    fn is_closed(mut socket: &Socket) -> bool {
        !socket
            .read(&mut [0])
            .is_err_and(|error| would_block(&error))
    }

    #[test]
    fn a_hello_may_come_in_pieces() {
        let (mut listener, address) = listen(PROTOCOL, "pieces");
        let caller = call(&address, b"");
        for byte in PROTOCOL.mark.iter().chain(&GREETING.bytes) {
            assert!(listener.accept().unwrap().is_none());
            caller.send(&[*byte]).unwrap();
        }
        assert_eq!(listener.accept().unwrap().unwrap().greeting, GREETING);
    }

    #[test]
    fn silent_callers_are_bounded_in_number() {
        let (mut listener, address) = listen(PROTOCOL, "number");
        let mut callers = Vec::new();
        for _ in 0..MAX_WAITING + 10 {
            callers.push(call(&address, b""));
            assert!(listener.accept().unwrap().is_none());
        }
        assert!(callers[..10].iter().all(is_closed));
        assert!(!callers[10..].iter().any(is_closed));
    }

    #[test]
    fn silent_callers_are_bounded_in_age() {
        let (mut listener, address) = listen(PROTOCOL, "age");
        let caller = call(&address, b"test");
        let start = Instant::now();
        for (age, closed) in [
            (Duration::ZERO, false),
            (PATIENCE / 2, false),
            (PATIENCE, true),
        ] {
            assert!(listener.accept_at(start + age).unwrap().is_none());
            assert_eq!(is_closed(&caller), closed);
        }
    }

    #[test]
    fn a_caller_that_is_not_admitted_is_dropped() {
        let protocol = Protocol {
            admit: |_| Err(Error::failed("a stranger")),
            ..PROTOCOL
        };
        let (mut listener, address) = listen(protocol, "admit");
        let caller = call(&address, &[&PROTOCOL.mark[..], &GREETING.bytes].concat());
        assert!(listener.accept().unwrap().is_none());
        assert!(is_closed(&caller));
    }

    #[test]
    fn a_full_backlog_only_delays_a_dial() {
        let (mut listener, address) = listen(PROTOCOL, "backlog");
        listener.socket().listen(0).unwrap();
        let _first = call(&address, b"");
        let socket = open(Domain::UNIX).unwrap();
        let mut dial = Dial::new(PROTOCOL, address, "the test".into(), &GREETING);
        assert_eq!(dial.advance(&socket), Ok(false));
        assert!(listener.accept().unwrap().is_none());
        assert_eq!(dial.advance(&socket), Ok(true));
        assert_eq!(listener.accept().unwrap().unwrap().greeting, GREETING);
    }
}
