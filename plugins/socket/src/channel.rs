use std::collections::VecDeque;
use std::io::{ErrorKind, Read};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsFd;
use std::time::Duration;

use anyccl_plugin_api::{Error, Result};
use rustix::event::{PollFd, PollFlags};
use socket2::Socket;

use crate::{Cipher, Key, Session, Stream, TAG_BYTES, explain};

/// Messages both ways over a session. Each is authenticated, and encrypted if the pass says so.
#[derive(Debug)]
pub struct Channel {
    socket: Stream,
    peer: SocketAddr,
    sending: Frames,
    receiving: Frames,
    inbox: Vec<u8>,
    outbox: VecDeque<u8>,
    /// Whether it has met a reset, after which reading finds only an end.
    was_reset: bool,
    was_closed: bool,
}

/// One direction of a [`Channel`], without its socket. A frame is the message's length in 32 bits,
/// little-endian, then the message, then a tag over both.
#[derive(Debug)]
pub struct Frames {
    cipher: Cipher,
    encrypt: bool,
    longest: usize,
}

const LENGTH_BYTES: usize = size_of::<u32>();

impl Channel {
    /// A message of more than `longest` bytes fails the channel before it is read.
    pub fn new(session: Session, longest: usize) -> Self {
        Self {
            socket: session.socket,
            peer: session.peer,
            sending: Frames::new(session.sending, session.encrypt, longest),
            receiving: Frames::new(session.receiving, session.encrypt, longest),
            inbox: Vec::new(),
            outbox: VecDeque::new(),
            was_reset: false,
            was_closed: false,
        }
    }

    /// Sends what it can now, and the rest within later calls. A failure shows in `receive`.
    pub fn send(&mut self, message: &[u8]) {
        self.outbox.extend(self.sending.write(message));
        self.flush();
    }

    /// Advances both directions, and gives the next message. An error is final, and comes after
    /// all messages that arrived whole.
    pub fn receive(&mut self) -> Result<Option<Vec<u8>>> {
        self.flush();
        loop {
            if let Some(message) = self.receiving.read(&mut self.inbox)? {
                return Ok(Some(message));
            }
            let (mut buffer, peer) = ([0; 16 << 10], self.peer);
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

    /// What to sleep on, once [`receive`](Self::receive) has given nothing.
    pub fn wakeup(&self) -> PollFd<'_> {
        let mut events = PollFlags::IN;
        events.set(PollFlags::OUT, !self.is_flushed());
        PollFd::from_borrowed_fd(self.socket.as_fd(), events)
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
    /// No other writer may have `key`.
    pub fn new(key: Key, encrypt: bool, longest: usize) -> Self {
        let cipher = Cipher::new(key);
        Self {
            cipher,
            encrypt,
            longest,
        }
    }

    /// The next frame.
    pub fn write(&mut self, message: &[u8]) -> Vec<u8> {
        let length = u32::try_from(message.len()).unwrap_or(u32::MAX);
        let mut frame = [&length.to_le_bytes(), message].concat();
        let plain = self.plain_bytes(&frame);
        let (plain, hidden) = frame.split_at_mut(plain);
        let tag = self.cipher.seal(plain, hidden);
        frame.extend(tag);
        frame
    }

    /// Takes the next frame from the front of `bytes`, if it is whole.
    pub fn read(&mut self, bytes: &mut Vec<u8>) -> Result<Option<Vec<u8>>> {
        let Some(&length) = bytes.first_chunk() else {
            return Ok(None);
        };
        let length = u32::from_le_bytes(length) as usize;
        if length > self.longest {
            let longest = self.longest;
            return Err(Error::peer_lost(format!(
                "a message has {length} bytes, and the most is {longest}"
            )));
        }
        let Some(frame) = bytes.get_mut(..LENGTH_BYTES + length + TAG_BYTES) else {
            return Ok(None);
        };
        let (frame, tag) = frame.split_last_chunk_mut().expect("it has room for a tag");
        let (plain, hidden) = frame.split_at_mut(self.plain_bytes(frame));
        self.cipher.open(plain, hidden, *tag)?;
        let message = frame[LENGTH_BYTES..].to_vec();
        bytes.drain(..LENGTH_BYTES + length + TAG_BYTES);
        Ok(Some(message))
    }

    fn plain_bytes(&self, frame: &[u8]) -> usize {
        if self.encrypt {
            LENGTH_BYTES
        } else {
            frame.len()
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn pair(encrypt: bool) -> [Frames; 2] {
        [(); 2].map(|()| Frames::new(Key([3; _]), encrypt, 100))
    }

    proptest! {
        #[test]
        fn messages_survive_any_cutting(
            messages in vec(vec(any::<u8>(), 0..=100), 0..5), piece in 1usize..200, encrypt: bool,
        ) {
            let [mut writer, mut reader] = pair(encrypt);
            let wire: Vec<u8> = messages.iter().flat_map(|m| writer.write(m)).collect();
            let (mut inbox, mut read) = (Vec::new(), Vec::new());
            for piece in wire.chunks(piece) {
                inbox.extend(piece);
                read.extend(std::iter::from_fn(|| reader.read(&mut inbox).unwrap()));
            }
            prop_assert_eq!(read, messages);
        }

        #[test]
        fn a_changed_bit_gives_no_message(
            message in vec(any::<u8>(), 0..=100), bit: prop::sample::Index, encrypt: bool,
        ) {
            let [mut writer, mut reader] = pair(encrypt);
            let mut frame = writer.write(&message);
            let bit = bit.index(8 * frame.len());
            frame[bit / 8] ^= 1 << (bit % 8);
            prop_assert!(!matches!(reader.read(&mut frame), Ok(Some(_))));
        }
    }

    #[test]
    fn a_frame_serves_once() {
        let [mut writer, mut reader] = pair(false);
        let mut twice = writer.write(b"abort").repeat(2);
        assert_eq!(reader.read(&mut twice), Ok(Some(b"abort".into())));
        assert!(reader.read(&mut twice).is_err());
    }

    #[test]
    fn a_length_is_bounded_before_its_message_comes() {
        let error = pair(false)[0].read(&mut vec![101, 0, 0, 0]).unwrap_err();
        assert!(error.message.contains("the most is 100"), "{error}");
    }
}
