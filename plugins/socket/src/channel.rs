use std::collections::VecDeque;
use std::io::{ErrorKind, Read};
use std::net::{Shutdown, SocketAddr};
use std::time::Duration;

use anyccl_plugin_api::{Error, Result};
use socket2::Socket;

use crate::cipher::{Cipher, MAX_PLAINTEXT, RECORD_OVERHEAD, record_bytes};
use crate::{Session, Stream, explain};

/// Encrypted messages both ways over a session.
#[derive(Debug)]
pub struct Channel {
    socket: Stream,
    peer: SocketAddr,
    frames: Frames,
    inbox: Vec<u8>,
    outbox: VecDeque<u8>,
    /// Whether the socket was reset. Later reads cannot tell that from an orderly close.
    was_reset: bool,
    was_closed: bool,
}

/// A [`Channel`] without its socket. A message is a run of full records and one that is not full.
#[derive(Debug)]
pub struct Frames {
    cipher: Cipher,
    longest: usize,
    /// The start of the next message.
    message: Vec<u8>,
}

impl Channel {
    /// A message of more than `longest` bytes fails the channel before it is read.
    pub fn new(session: Session, longest: usize) -> Self {
        Self {
            socket: session.socket,
            peer: session.peer,
            frames: Frames::new(session.cipher, longest),
            inbox: Vec::new(),
            outbox: VecDeque::new(),
            was_reset: false,
            was_closed: false,
        }
    }

    /// Sends what it can now, and the rest within later calls. A failure shows in `receive`.
    pub fn send(&mut self, message: &[u8]) {
        self.outbox.extend(self.frames.write(message));
        self.flush();
    }

    /// Advances both directions, and gives the next message. An error is final, and comes after
    /// all messages that arrived whole.
    pub fn receive(&mut self) -> Result<Option<Vec<u8>>> {
        self.flush();
        loop {
            if let Some(message) = self.frames.read(&mut self.inbox)? {
                return Ok(Some(message));
            }
            let mut buffer = [0; 16 << 10];
            let peer = self.peer;
            match (&*self.socket).read(&mut buffer) {
                Ok(0) => {
                    self.was_closed = !self.was_reset;
                    return Err(Error::peer_lost(format!("{peer} closed the connection")));
                }
                Ok(length) => self.inbox.extend(&buffer[..length]),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) => {
                    self.was_reset = true;
                    return Err(explain(format_args!("cannot hear {peer}"), error));
                }
            }
        }
    }

    /// Whether [`receive`](Self::receive) has failed because the other end closed the connection in
    /// order, and not because of a reset, which may be a firewall's.
    pub fn was_closed(&self) -> bool {
        self.was_closed
    }

    /// Whether it has ended in any other way, which says nothing about the other end's process.
    pub fn was_reset(&self) -> bool {
        self.was_reset
    }

    /// Ends it with a reset, so that the other end does not conclude that this one has left.
    pub fn reset(self) {
        let _ = self.socket.set_linger(Some(Duration::ZERO));
    }

    /// Whether the kernel has taken all that was sent.
    pub fn is_flushed(&self) -> bool {
        self.outbox.is_empty()
    }

    /// The other end.
    pub fn peer(&self) -> SocketAddr {
        self.peer
    }

    /// The socket, for its options.
    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    fn flush(&mut self) {
        while !self.outbox.is_empty() {
            let bytes = self.outbox.as_slices().0;
            match self.socket.send_with_flags(bytes, libc::MSG_NOSIGNAL) {
                Ok(sent) => drop(self.outbox.drain(..sent)),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                // The peer's last messages may still be waiting, so reading reports the end.
                Err(error) => {
                    // A pipe breaks after an orderly close, or after this has noted a reset.
                    self.was_reset |= error.kind() != ErrorKind::BrokenPipe;
                    self.outbox.clear();
                    let _ = self.socket.shutdown(Shutdown::Both);
                }
            }
        }
    }
}

impl Frames {
    /// Reading refuses a message of more than `longest` bytes.
    pub fn new(cipher: Cipher, longest: usize) -> Self {
        Self {
            cipher,
            longest,
            message: Vec::new(),
        }
    }

    /// The records of the next message.
    pub fn write(&mut self, message: &[u8]) -> Vec<u8> {
        let full = message.chunks_exact(MAX_PLAINTEXT);
        let parts = full.clone().chain([full.remainder()]);
        Vec::from_iter(parts.map(|part| self.cipher.encrypt_to_vec(part))).concat()
    }

    /// Takes whole records from the front of `bytes`, and returns a message once they complete one.
    pub fn read(&mut self, bytes: &mut Vec<u8>) -> Result<Option<Vec<u8>>> {
        while let Some(size) = record_bytes(bytes)? {
            let start = self.message.len();
            let length = start + size - RECORD_OVERHEAD;
            if length > self.longest {
                return Err(Error::peer_lost(format!(
                    "a message has {length} bytes or more, and the most is {}",
                    self.longest
                )));
            }
            let Some(record) = bytes.get(..size) else {
                break;
            };
            self.message.resize(length, 0);
            let part = self.cipher.decrypt(record, &mut self.message[start..])?;
            bytes.drain(..size);
            if part < MAX_PLAINTEXT {
                return Ok(Some(std::mem::take(&mut self.message)));
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn pair(longest: usize) -> [Frames; 2] {
        Cipher::pair()
            .unwrap()
            .map(|cipher| Frames::new(cipher, longest))
    }

    proptest! {
        #[test]
        fn messages_survive_any_cutting(
            messages in vec(vec(any::<u8>(), 0..=100), 0..5), piece in 1usize..200,
        ) {
            let [mut writer, mut reader] = pair(100);
            let wire: Vec<u8> = messages.iter().flat_map(|m| writer.write(m)).collect();
            let mut inbox = Vec::new();
            let mut read = Vec::new();
            for piece in wire.chunks(piece) {
                inbox.extend(piece);
                read.extend(std::iter::from_fn(|| reader.read(&mut inbox).unwrap()));
            }
            prop_assert_eq!(read, messages);
        }

        #[test]
        fn a_changed_bit_gives_no_message(
            message in vec(any::<u8>(), 0..=100), bit: prop::sample::Index,
        ) {
            let [mut writer, mut reader] = pair(100);
            let mut frame = writer.write(&message);
            let bit = bit.index(8 * frame.len());
            frame[bit / 8] ^= 1 << (bit % 8);
            prop_assert!(!matches!(reader.read(&mut frame), Ok(Some(_))));
        }
    }

    #[test]
    fn a_frame_serves_once() {
        let [mut writer, mut reader] = pair(100);
        let mut twice = writer.write(b"abort").repeat(2);
        assert_eq!(reader.read(&mut twice), Ok(Some(b"abort".into())));
        assert!(reader.read(&mut twice).is_err());
    }

    #[test]
    fn a_length_is_bounded_before_its_message_comes() {
        let [mut writer, mut reader] = pair(100);
        let error = reader
            .read(&mut writer.write(&[0; 101])[..4].into())
            .unwrap_err();
        assert!(error.message.contains("the most is 100"), "{error}");
    }

    #[test]
    fn a_message_may_take_several_records_up_to_its_bound() {
        let [mut writer, mut reader] = pair(3 * MAX_PLAINTEXT);
        for length in [
            MAX_PLAINTEXT - 1,
            MAX_PLAINTEXT,
            MAX_PLAINTEXT + 1,
            3 * MAX_PLAINTEXT,
        ] {
            let message = Vec::from_iter((0..length).map(|index| (index % 251) as u8));
            assert!(reader.read(&mut writer.write(&message)) == Ok(Some(message)));
        }
        assert!(
            reader
                .read(&mut writer.write(&[0; 3 * MAX_PLAINTEXT + 1]))
                .is_err()
        );
    }
}
