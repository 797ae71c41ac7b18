//! Buffers the encrypted stream, as records of the session's [`Cipher`].
//!
//! The cipher copies as it encrypts and decrypts. To keep that the only copy, a large part of the
//! stream is a record of its own, less a tag's length: the receiver's matching part then has the
//! room that the cipher needs to decrypt straight into it. Small parts are gathered.

use std::io::{IoSlice, IoSliceMut, Read};
use std::ops::Range;

use anyccl_socket::{Cipher, MAX_PLAINTEXT, RECORD_OVERHEAD, TAG_BYTES, record_bytes};

use crate::fault::Break;

/// A part of this size costs more to copy than another record does.
const LARGE_PART: usize = 8 << 10;
/// Four full records and the small ones between them: enough to be worth a system call, and few
/// enough to stay in the cache.
const BUFFER_BYTES: usize = 4 * MAX_PLAINTEXT + 1024;
/// One call writes no more, so that the caller's other connections get their turn.
const BYTES_PER_TURN: usize = 1 << 20;

/// Serves one direction: either `write` or `read`.
#[derive(Debug, Default)]
pub(crate) struct Records {
    /// Allocated on first use.
    buffer: Vec<u8>,
    /// The records in `buffer` that are not yet wholly sent, or not yet decrypted.
    pending: Range<usize>,
    /// How many bytes of the pending records have been sent.
    sent: usize,
    /// Small parts that are gathered for a record, or a record that did not fit the reader's part.
    plaintext: Vec<u8>,
    /// The part of `plaintext` that the reader has yet to get.
    unread: Range<usize>,
    /// An error to report once the bytes before it have been returned.
    broken: Option<Break>,
}

impl Records {
    /// Returns how many bytes of `parts` are in records that were wholly sent. The next call must
    /// start with the rest.
    pub(crate) fn write(
        &mut self,
        cipher: &mut Cipher,
        mut parts: &mut [IoSlice<'_>],
        mut send: impl FnMut(&[u8]) -> Result<usize, Break>,
    ) -> Result<usize, Break> {
        let mut written = 0;
        while !parts.is_empty() && written < BYTES_PER_TURN {
            if self.pending.is_empty() {
                self.encrypt(cipher, parts);
            }
            match send(&self.buffer[self.pending.clone()][self.sent..]) {
                Ok(sent) => self.sent += sent,
                Err(error) if written == 0 => return Err(error),
                // The next call fails too.
                Err(_) => {}
            }
            while let Ok(Some(size)) = record_bytes(&self.buffer[self.pending.clone()])
                && size <= self.sent
            {
                self.pending.start += size;
                self.sent -= size;
                IoSlice::advance_slices(&mut parts, size - RECORD_OVERHEAD);
                written += size - RECORD_OVERHEAD;
            }
            if !self.pending.is_empty() {
                break;
            }
        }
        Ok(written)
    }

    /// Returns how many authenticated bytes it put in `parts`, whose other bytes it may overwrite.
    /// It leaves room only if no whole record is left here.
    pub(crate) fn read(
        &mut self,
        cipher: &mut Cipher,
        mut parts: &mut [IoSliceMut<'_>],
        mut receive: impl FnMut(&mut [u8]) -> Result<usize, Break>,
    ) -> Result<usize, Break> {
        let mut read = 0;
        let mut may_have_more = true;
        while !parts.is_empty() && self.broken.is_none() {
            match self.decrypt(cipher, parts) {
                Ok(Some(bytes)) => {
                    IoSliceMut::advance_slices(&mut parts, bytes);
                    read += bytes;
                }
                Ok(None) if may_have_more => match self.fill(&mut receive) {
                    Ok(is_full) => may_have_more = is_full,
                    Err(error) => self.broken = Some(error),
                },
                Ok(None) => break,
                Err(_) => self.broken = Some(Break::Damaged),
            }
        }
        self.broken.take_if(|_| read == 0).map_or(Ok(read), Err)
    }

    /// Fills the buffer with records of the first parts.
    fn encrypt(&mut self, cipher: &mut Cipher, parts: &[IoSlice<'_>]) {
        self.allocate();
        self.pending = 0..0;
        self.plaintext.clear();
        let mut push = |plaintext: &[u8]| {
            let room = &mut self.buffer[self.pending.end..];
            let fits = plaintext.len() + RECORD_OVERHEAD <= room.len();
            if fits && !plaintext.is_empty() {
                self.pending.end += cipher.encrypt(plaintext, room);
            }
            fits
        };
        for mut part in parts.iter().flat_map(|part| part.chunks(MAX_PLAINTEXT)) {
            if part.len() >= LARGE_PART || self.plaintext.len() + part.len() > MAX_PLAINTEXT {
                if !push(&self.plaintext) {
                    return;
                }
                self.plaintext.clear();
            }
            if part.len() >= LARGE_PART {
                let body;
                (body, part) = part.split_at(part.len() - TAG_BYTES);
                if !push(body) {
                    return;
                }
            }
            self.plaintext.extend_from_slice(part);
        }
        push(&self.plaintext);
    }

    /// Puts the next plaintext in `parts`, and returns how much. `None` means that no whole record
    /// is here.
    fn decrypt(
        &mut self,
        cipher: &mut Cipher,
        parts: &mut [IoSliceMut<'_>],
    ) -> anyccl_plugin_api::Result<Option<usize>> {
        if self.unread.is_empty() {
            let pending = &self.buffer[self.pending.clone()];
            let Some(record) = record_bytes(pending)?.and_then(|size| pending.get(..size)) else {
                return Ok(None);
            };
            self.pending.start += record.len();
            let room = record.len() - RECORD_OVERHEAD + TAG_BYTES;
            if parts[0].len() >= room {
                return cipher.decrypt(record, &mut parts[0]).map(Some);
            }
            if self.plaintext.len() < room {
                self.plaintext = vec![0; room];
            }
            self.unread = 0..cipher.decrypt(record, &mut self.plaintext)?;
        }
        let copied = (&self.plaintext[self.unread.clone()]).read_vectored(parts);
        let bytes = copied.expect("a slice can be read");
        self.unread.start += bytes;
        Ok(Some(bytes))
    }

    /// Reads once, and returns whether that filled the buffer.
    fn fill(
        &mut self,
        receive: impl FnOnce(&mut [u8]) -> Result<usize, Break>,
    ) -> Result<bool, Break> {
        self.allocate();
        if self.pending.start > 0 {
            self.buffer.copy_within(self.pending.clone(), 0);
            self.pending = 0..self.pending.len();
        }
        self.pending.end += receive(&mut self.buffer[self.pending.end..])?;
        Ok(self.pending.end == self.buffer.len())
    }

    fn allocate(&mut self) {
        if self.buffer.is_empty() {
            self.buffer = vec![0; BUFFER_BYTES];
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    /// Writes the messages to a socket that takes `piece` bytes at a time.
    fn seal(mut cipher: Cipher, messages: &[Vec<u8>], piece: usize) -> Vec<u8> {
        let mut records = Records::default();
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
    fn open(mut cipher: Cipher, mut wire: &[u8], piece: usize, room: usize) -> (Vec<u8>, Break) {
        let mut records = Records::default();
        let mut stream = Vec::new();
        let mut room = vec![0; room];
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
            sizes in vec(prop_oneof![1usize..99, LARGE_PART - 2..LARGE_PART + 2, MAX_PLAINTEXT - 2..2 * BUFFER_BYTES], 0..5),
            [written, read, room] in [50usize..99_999, 50..99_999, 50..99_999],
        ) {
            let messages: Vec<_> = sizes.iter().map(|&size| vec![size as u8; size]).collect();
            let [sender, receiver] = Cipher::pair().unwrap();
            let (stream, end) = open(receiver, &seal(sender, &messages, written), read, room);
            prop_assert!(stream == messages.concat() && matches!(end, Break::Closed));
        }

        #[test]
        fn nothing_from_a_changed_record_on_is_handed_on(
            messages in vec(vec(any::<u8>(), 1..50), 1..5), bit: prop::sample::Index,
        ) {
            let [sender, receiver] = Cipher::pair().unwrap();
            let mut wire = seal(sender, &messages, 999);
            let bit = bit.index(8 * wire.len());
            wire[bit / 8] ^= 1 << (bit % 8);
            let mut end = 0;
            let whole = messages.iter().take_while(|message| {
                end += RECORD_OVERHEAD + message.len();
                end <= bit / 8
            });
            let (stream, end) = open(receiver, &wire, 7, 30);
            prop_assert_eq!(stream, whole.flatten().copied().collect::<Vec<_>>());
            prop_assert!(matches!(end, Break::Damaged));
        }

        #[test]
        fn junk_gives_nothing(junk in vec(prop_oneof![Just(0), any::<u8>()], 0..200)) {
            let [_, receiver] = Cipher::pair().unwrap();
            prop_assert!(open(receiver, &junk, 64, 64).0.is_empty());
        }
    }

    #[test]
    fn a_length_is_bounded_before_its_record_comes() {
        let [_, receiver] = Cipher::pair().unwrap();
        // 32,769, and its complement.
        let end = open(receiver, &[0x01, 0x80, 0xfe, 0x7f], 4, 4).1;
        assert!(matches!(end, Break::Damaged), "{end:?}");
    }
}
