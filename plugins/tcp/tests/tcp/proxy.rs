//! A path that can be made to fail. Unlike a network, it also loses what it has acknowledged.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyccl_plugin_api::abi::Address;
use anyccl_socket::Endpoint;
use socket2::SockRef;

pub struct Proxy {
    pub address: Address,
    path: Arc<Mutex<Path>>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
pub struct Path {
    /// New connections are reset.
    pub is_cut: bool,
    /// What dialers send is dropped.
    pub swallows: bool,
    /// Each connection is reset once its dialer has sent this much.
    pub budget: Option<usize>,
    /// What each dialer sends after this much is dropped.
    pub swallows_after: Option<usize>,
    pub damage: Option<Damage>,
    /// The start of all that dialers have sent.
    pub seen: Vec<u8>,
    pub connections: usize,
    pipes: Vec<Pipe>,
    /// Dialers' sides that stay open, and are not read.
    orphans: Vec<TcpStream>,
    is_over: bool,
}

/// Changes a bit of the byte at one position in a connection.
#[derive(Clone, Copy)]
pub struct Damage {
    /// 0 for what the dialer sends, and 1 for the answers.
    pub side: usize,
    pub position: usize,
    /// In how many more connections.
    pub times: usize,
}

/// The dialer's side comes first.
struct Pipe {
    sockets: [TcpStream; 2],
    unsent: [Vec<u8>; 2],
    read: [usize; 2],
    passed: usize,
}

impl Proxy {
    pub fn to(address: &Address) -> Self {
        let mut endpoint = Endpoint::from_bytes(&address.bytes).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let target = std::mem::replace(&mut endpoint.port, listener.local_addr().unwrap().port());
        let path = Arc::<Mutex<Path>>::default();
        let own = path.clone();
        let thread = thread::spawn(move || {
            while own.lock().unwrap().turn(&listener, target) {
                thread::sleep(Duration::from_micros(500));
            }
        });
        Self {
            address: Address::from(&endpoint),
            path,
            thread: Some(thread),
        }
    }

    pub fn path(&self) -> MutexGuard<'_, Path> {
        self.path.lock().unwrap()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.path
            .lock()
            .unwrap_or_else(|lock| lock.into_inner())
            .is_over = true;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Path {
    /// Resets both sides of every connection, and stops swallowing.
    pub fn reset(&mut self) {
        self.swallows = false;
        self.pipes
            .drain(..)
            .for_each(|pipe| pipe.sockets.iter().for_each(abort_on_close));
    }

    /// Resets every connection in a way that its dialer does not see.
    pub fn reset_listeners(&mut self) {
        for pipe in self.pipes.drain(..) {
            let [dialer, listener] = pipe.sockets;
            abort_on_close(&listener);
            self.orphans.push(dialer);
        }
    }

    fn turn(&mut self, listener: &TcpListener, target: u16) -> bool {
        while let Ok((dialer, _)) = listener.accept() {
            self.connections += 1;
            let listener = (!self.is_cut).then(|| TcpStream::connect(("127.0.0.1", target)));
            let Some(Ok(listener)) = listener else {
                abort_on_close(&dialer);
                continue;
            };
            let sockets = [dialer, listener];
            for socket in &sockets {
                socket.set_nonblocking(true).unwrap();
                socket.set_nodelay(true).unwrap();
            }
            let (unsent, read, passed) = Default::default();
            self.pipes.push(Pipe {
                sockets,
                unsent,
                read,
                passed,
            });
        }
        for mut pipe in std::mem::take(&mut self.pipes) {
            match self
                .forward(&mut pipe, 0)
                .and_then(|open| Ok(open && self.forward(&mut pipe, 1)?))
            {
                Ok(true) => self.pipes.push(pipe),
                Ok(false) => {}
                Err(()) => pipe.sockets.iter().for_each(abort_on_close),
            }
        }
        !self.is_over
    }

    /// Returns whether the side is still open. An error resets the connection.
    fn forward(&mut self, pipe: &mut Pipe, from: usize) -> Result<bool, ()> {
        let unsent = &mut pipe.unsent[from];
        if unsent.is_empty() {
            let mut room = vec![0; 256 << 10];
            match pipe.sockets[from].read(&mut room) {
                Ok(0) => return Ok(false),
                Ok(bytes) => unsent.extend_from_slice(&room[..bytes]),
                Err(error) if anyccl_socket::would_block(&error) => return Ok(true),
                Err(_) => return Err(()),
            }
            let start = pipe.read[from];
            pipe.read[from] += unsent.len();
            self.corrupt(from, start, unsent);
            if from == 0 {
                self.meddle(start, unsent);
            }
        }
        let left = self
            .budget
            .filter(|_| from == 0)
            .map(|all| all.saturating_sub(pipe.passed));
        let allowed = unsent.len().min(left.unwrap_or(usize::MAX));
        match pipe.sockets[1 - from].write(&unsent[..allowed]) {
            Ok(bytes) if Some(bytes) == left => return Err(()),
            Ok(bytes) => {
                pipe.passed += bytes * (1 - from);
                unsent.drain(..bytes);
            }
            Err(error) if anyccl_socket::would_block(&error) => {}
            Err(_) => return Err(()),
        }
        Ok(true)
    }

    fn corrupt(&mut self, side: usize, start: usize, piece: &mut [u8]) {
        if let Some(damage) = &mut self.damage
            && damage.side == side
            && damage.times > 0
            && (start..start + piece.len()).contains(&damage.position)
        {
            piece[damage.position - start] ^= 1;
            damage.times -= 1;
        }
    }

    fn meddle(&mut self, start: usize, piece: &mut Vec<u8>) {
        if self.seen.len() < 1 << 20 {
            self.seen.extend_from_slice(piece);
        }
        if let Some(most) = self.swallows_after {
            piece.truncate(most.saturating_sub(start));
        }
        if self.swallows {
            piece.clear();
        }
    }
}

fn abort_on_close(socket: &TcpStream) {
    SockRef::from(socket)
        .set_linger(Some(Duration::ZERO))
        .unwrap();
}
