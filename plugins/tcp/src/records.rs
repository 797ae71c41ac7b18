//! The stream, encrypted. A record is a length in 32 bits, its complement, that many bytes, and a tag
//! over all. Without the complement, a damaged length could have the receiver wait for ever.

use std::io::{IoSlice, IoSliceMut, Read};
use std::ops::Range;

use anyccl_socket::{Cipher, TAG_BYTES};

use crate::line::Break;

const LENGTH_BYTES: usize = 2 * size_of::<u32>();
/// Long enough to be worth a system call, and short enough to stay in the cache.
const MOST_BYTES: usize = 64 << 10;
const LONGEST_RECORD: usize = LENGTH_BYTES + MOST_BYTES + TAG_BYTES;
/// One call writes no more, so that the caller's other connections get their turn.
const BYTES_PER_TURN: usize = 1 << 20;

/// Serves one direction: either `write` or `read`.
#[derive(Debug, Default)]
pub(crate) struct Records {
    buffer: Vec<u8>,
    /// The part of `buffer` that is sealed, and not yet sent or opened.
    sealed: Range<usize>,
    /// The part that is opened, and not yet handed on.
    opened: Range<usize>,
    /// Why the read after the last bytes that were handed on failed.
    broken: Option<Break>,
}

impl Records {
    /// Bytes count as written once all of their record is, so that none waits here unseen.
    pub(crate) fn write(
        &mut self,
        cipher: &mut Cipher,
        mut parts: &mut [IoSlice<'_>],
        mut send: impl FnMut(&[u8]) -> Result<usize, Break>,
    ) -> Result<usize, Break> {
        let mut written = 0;
        while !parts.is_empty() && written < BYTES_PER_TURN {
            if self.sealed.is_empty() {
                self.seal(cipher, parts);
            }
            match send(&self.buffer[self.sealed.clone()]) {
                Ok(sent) => self.sealed.start += sent,
                Err(error) if written == 0 => return Err(error),
                // The next call fails too.
                Err(_) => {}
            }
            if !self.sealed.is_empty() {
                break;
            }
            let bytes = self.buffer.len() - LENGTH_BYTES - TAG_BYTES;
            IoSlice::advance_slices(&mut parts, bytes);
            written += bytes;
        }
        Ok(written)
    }

    /// Hands on only what has been checked. It leaves room only if no whole record is left here.
    pub(crate) fn read(
        &mut self,
        cipher: &mut Cipher,
        mut parts: &mut [IoSliceMut<'_>],
        mut receive: impl FnMut(&mut [u8]) -> Result<usize, Break>,
    ) -> Result<usize, Break> {
        let (mut read, mut may_have_more) = (0, true);
        while !parts.is_empty() && self.broken.is_none() {
            if !self.opened.is_empty() {
                let copied = (&self.buffer[self.opened.clone()]).read_vectored(parts);
                let bytes = copied.expect("a slice can be read");
                IoSliceMut::advance_slices(&mut parts, bytes);
                self.opened.start += bytes;
                read += bytes;
                continue;
            }
            match self.open(cipher) {
                Ok(true) => {}
                Ok(false) if may_have_more => match self.fill(&mut receive) {
                    Ok(is_full) => may_have_more = is_full,
                    Err(error) => self.broken = Some(error),
                },
                Ok(false) => break,
                Err(error) => self.broken = Some(error),
            }
        }
        self.broken.take_if(|_| read == 0).map_or(Ok(read), Err)
    }

    fn seal(&mut self, cipher: &mut Cipher, parts: &[IoSlice<'_>]) {
        self.buffer.clear();
        self.buffer.extend([0; LENGTH_BYTES]);
        for part in parts {
            let room = LENGTH_BYTES + MOST_BYTES - self.buffer.len();
            self.buffer.extend_from_slice(&part[..room.min(part.len())]);
        }
        let (length, hidden) = self.buffer.split_at_mut(LENGTH_BYTES);
        length.copy_from_slice(&encode_length(hidden.len() as u32));
        let tag = cipher.seal(length, hidden);
        self.buffer.extend(tag);
        self.sealed = 0..self.buffer.len();
    }

    /// Opens the next record, if it is whole.
    fn open(&mut self, cipher: &mut Cipher) -> Result<bool, Break> {
        let Some((length, rest)) = self.buffer[self.sealed.clone()].split_first_chunk_mut() else {
            return Ok(false);
        };
        let bytes = u64::from_le_bytes(*length) as u32 as usize;
        if bytes > MOST_BYTES || *length != encode_length(bytes as u32) {
            return Err(Break::Damaged);
        }
        let record = rest.get_mut(..bytes + TAG_BYTES);
        let Some((hidden, tag)) = record.and_then(<[u8]>::split_last_chunk_mut) else {
            return Ok(false);
        };
        cipher
            .open(length, hidden, *tag)
            .map_err(|_| Break::Damaged)?;
        let start = self.sealed.start + LENGTH_BYTES;
        self.opened = start..start + bytes;
        self.sealed.start = self.opened.end + TAG_BYTES;
        Ok(true)
    }

    /// Reads once, and says whether that filled all the room.
    fn fill(
        &mut self,
        receive: impl FnOnce(&mut [u8]) -> Result<usize, Break>,
    ) -> Result<bool, Break> {
        if self.buffer.is_empty() {
            self.buffer = vec![0; LONGEST_RECORD];
        }
        if self.sealed.start > 0 {
            self.buffer.copy_within(self.sealed.clone(), 0);
            self.sealed = 0..self.sealed.len();
        }
        self.sealed.end += receive(&mut self.buffer[self.sealed.end..])?;
        Ok(self.sealed.end == self.buffer.len())
    }
}

fn encode_length(bytes: u32) -> [u8; LENGTH_BYTES] {
    (u64::from(!bytes) << 32 | u64::from(bytes)).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use anyccl_socket::Key;
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    /// Writes the messages to a socket that takes `piece` bytes at a time.
    fn seal(messages: &[Vec<u8>], piece: usize) -> Vec<u8> {
        let (mut records, mut cipher) = (Records::default(), Cipher::new(Key([5; _])));
        let mut wire = Vec::new();
        for message in messages {
            let mut rest = &message[..];
            while !rest.is_empty() {
                let written = records.write(&mut cipher, &mut [IoSlice::new(rest)], |bytes| {
                    wire.extend_from_slice(&bytes[..piece.min(bytes.len())]);
                    Ok(piece.min(bytes.len()))
                });
                rest = &rest[written.unwrap()..];
            }
        }
        wire
    }

    /// Reads to the first error, from a socket that gives `piece` bytes at a time.
    fn open(mut wire: &[u8], piece: usize, room: usize) -> (Vec<u8>, Break) {
        let (mut records, mut cipher) = (Records::default(), Cipher::new(Key([5; _])));
        let (mut stream, mut room) = (Vec::new(), vec![0; room]);
        loop {
            let read = records.read(&mut cipher, &mut [IoSliceMut::new(&mut room)], |room| {
                let bytes = (&mut wire).take(piece as u64).read(room).unwrap();
                (bytes > 0).then_some(bytes).ok_or(Break::Closed)
            });
            match read {
                Ok(bytes) => stream.extend_from_slice(&room[..bytes]),
                Err(error) => return (stream, error),
            }
        }
    }

    proptest! {
        #[test]
        fn the_stream_survives_any_cutting(
            sizes in vec(prop_oneof![1usize..99, MOST_BYTES - 2..3 * MOST_BYTES], 0..5),
            [written, read, room] in [50usize..99_999, 50..99_999, 50..99_999],
        ) {
            let messages: Vec<_> = sizes.iter().map(|&size| vec![size as u8; size]).collect();
            let (stream, end) = open(&seal(&messages, written), read, room);
            prop_assert!(stream == messages.concat() && matches!(end, Break::Closed));
        }

        #[test]
        fn nothing_from_a_changed_record_on_is_handed_on(
            messages in vec(vec(any::<u8>(), 1..50), 1..5), bit: prop::sample::Index,
        ) {
            let mut wire = seal(&messages, 999);
            let bit = bit.index(8 * wire.len());
            wire[bit / 8] ^= 1 << (bit % 8);
            let mut end = 0;
            let whole = messages.iter().take_while(|message| {
                end += 24 + message.len();
                end <= bit / 8
            });
            let (stream, end) = open(&wire, 7, 30);
            prop_assert_eq!(stream, whole.flatten().copied().collect::<Vec<_>>());
            prop_assert!(matches!(end, Break::Damaged));
        }

        #[test]
        fn junk_gives_nothing(junk in vec(prop_oneof![Just(0), any::<u8>()], 0..200)) {
            prop_assert!(open(&junk, 64, 64).0.is_empty());
        }
    }

    #[test]
    fn a_length_is_bounded_before_its_record_comes() {
        let end = open(&encode_length(MOST_BYTES as u32 + 1), 4, 4).1;
        assert!(matches!(end, Break::Damaged), "{end:?}");
    }
}
