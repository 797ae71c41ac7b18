//! Cuts the stream into messages, and puts them into the posted buffers.

use std::collections::VecDeque;
use std::io::IoSliceMut;
use std::ops::Range;
use std::ptr::NonNull;

use anyccl_plugin_api::abi::Completion;
use anyccl_plugin_api::{Error, Result};

use crate::wire::{self, HEADER_BYTES, MAX_PENDING, Tally};

/// Every read reaches this far past the payload that it knows of. So a header costs no system call
/// of its own, and a small message comes whole with its header. Copying this much out again is
/// cheaper than one system call; the rest of a long message goes straight to its buffer.
const LOOKAHEAD_BYTES: usize = HEADER_BYTES + 4096;

/// Fills what it can of the buffers with the stream's next bytes, and says how many.
pub(crate) trait Source: FnMut(&mut [IoSliceMut<'_>]) -> Result<usize> {}

impl<F: FnMut(&mut [IoSliceMut<'_>]) -> Result<usize>> Source for F {}

#[derive(Debug)]
pub(crate) struct Inbox {
    posted: VecDeque<NonNull<[u8]>>,
    /// The message that is coming into the oldest buffer, once its header is known.
    incoming: Option<Incoming>,
    lookahead: Box<[u8]>,
    /// The part of `lookahead` that has been read and not yet used.
    unused: Range<usize>,
    pub(crate) completed: VecDeque<Completion>,
    /// The offset up to which messages have completed.
    pub(crate) delivered: u64,
    pub(crate) tally: Tally,
}

// SAFETY: `post` is lent each buffer whichever thread drives the connection.
unsafe impl Send for Inbox {}

impl Inbox {
    pub(crate) fn new() -> Self {
        Self {
            posted: VecDeque::new(),
            incoming: None,
            lookahead: vec![0; LOOKAHEAD_BYTES].into(),
            unused: 0..0,
            completed: VecDeque::new(),
            delivered: 0,
            tally: Tally::default(),
        }
    }

    /// Queues a buffer, unless too many are pending.
    ///
    /// # Safety
    ///
    /// The buffer must stay valid and otherwise unused until it completes or the inbox is dropped.
    pub(crate) unsafe fn post(&mut self, buffer: NonNull<[u8]>) -> bool {
        let has_room = self.posted.len() + self.completed.len() < MAX_PENDING;
        if has_room {
            self.posted.push_back(buffer);
        }
        has_room
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.posted.is_empty()
    }

    /// Reads until a message is complete or the socket is empty. Reporting a message at once lets
    /// its consumer start while it is still in the cache.
    pub(crate) fn advance(&mut self, mut source: impl Source) -> Result<()> {
        self.deliver()?;
        let mut may_have_more = true;
        while may_have_more && !self.is_idle() && self.completed.is_empty() {
            may_have_more = self.read(&mut source)?;
            self.deliver()?;
        }
        Ok(())
    }

    /// Reads once, and says whether that filled all the room. `deliver` has left at most part of a
    /// header unused, and nothing if a payload is incomplete.
    fn read(&mut self, source: &mut impl Source) -> Result<bool> {
        self.lookahead.copy_within(self.unused.clone(), 0);
        self.unused = 0..self.unused.len();
        let payload = self
            .incoming
            .as_mut()
            .map_or(&mut [][..], Incoming::missing);
        let ahead = &mut self.lookahead[self.unused.end..];
        let (payload_room, room) = (payload.len(), payload.len() + ahead.len());
        let bytes = source(&mut [payload, ahead].map(IoSliceMut::new))?;
        if let Some(incoming) = &mut self.incoming {
            incoming.received += bytes.min(payload_room);
        }
        self.unused.end += bytes.saturating_sub(payload_room);
        Ok(bytes == room)
    }

    /// Moves what was read ahead into the posted buffers, and completes those that are whole.
    fn deliver(&mut self) -> Result<()> {
        while let Some(&buffer) = self.posted.front() {
            let unused = &self.lookahead[self.unused.clone()];
            let Some(incoming) = &mut self.incoming else {
                let Some(header) = unused.first_chunk() else {
                    break;
                };
                self.incoming = Some(Incoming::new(wire::decode(*header), buffer)?);
                self.unused.start += HEADER_BYTES;
                continue;
            };
            let missing = incoming.missing();
            let bytes = missing.len().min(unused.len());
            missing[..bytes].copy_from_slice(&unused[..bytes]);
            incoming.received += bytes;
            self.unused.start += bytes;
            if !incoming.missing().is_empty() {
                break;
            }
            self.completed.push_back(incoming.message);
            self.delivered += (HEADER_BYTES + incoming.received) as u64;
            self.tally.count(incoming.received);
            self.posted.pop_front();
            self.incoming = None;
        }
        Ok(())
    }
}

#[derive(Debug)]
struct Incoming {
    message: Completion,
    /// A posted buffer that is long enough for the message.
    buffer: NonNull<[u8]>,
    received: usize,
}

impl Incoming {
    fn new(message: Completion, buffer: NonNull<[u8]>) -> Result<Self> {
        if message.bytes > buffer.len() as u64 {
            return Err(Error::invalid(format!(
                "a message has {} bytes for a buffer of {}",
                message.bytes,
                buffer.len()
            )));
        }
        Ok(Self {
            message,
            buffer,
            received: 0,
        })
    }

    fn missing(&mut self) -> &mut [u8] {
        // SAFETY: the promise made to `post`; this is dropped when the buffer completes.
        let buffer = unsafe { self.buffer.as_mut() };
        &mut buffer[self.received..self.message.bytes as usize]
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    const CAPACITY: usize = 5000;

    /// The messages of a stream that comes `piece` bytes at a time, and whether it then fails.
    fn parse(mut stream: &[u8], piece: usize) -> (Vec<(u64, Vec<u8>)>, bool) {
        let (mut inbox, mut messages) = (Inbox::new(), Vec::new());
        loop {
            let mut buffer = vec![0xaa; CAPACITY + 1];
            // SAFETY: the buffer is left alone until it completes, or the inbox is used no more.
            assert!(unsafe { inbox.post(NonNull::from(&mut buffer[..CAPACITY])) });
            let Completion { tag, bytes } = loop {
                let outcome = inbox.advance(|parts: &mut [IoSliceMut<'_>]| {
                    let mut front = &stream[..piece.min(stream.len())];
                    let bytes = front.read_vectored(parts).unwrap();
                    stream = &stream[bytes..];
                    Ok(bytes)
                });
                match inbox.completed.pop_front() {
                    Some(completion) => break completion,
                    None if outcome.is_err() || stream.is_empty() => {
                        return (messages, outcome.is_err());
                    }
                    None => {}
                }
            };
            assert_eq!(buffer[CAPACITY], 0xaa);
            messages.push((tag, buffer[..bytes as usize].to_vec()));
        }
    }

    proptest! {
        #[test]
        fn messages_survive_any_cutting_and_a_wild_length_ends_them(
            sizes in vec((any::<u64>(), prop_oneof![0usize..20, 4000..=CAPACITY]), 0..6),
            wild in prop::option::of(prop_oneof![Just(CAPACITY as u64 + 1), 1u64 << 13..]),
            piece in prop_oneof![5usize..40, 40usize..20_000],
        ) {
            let messages = sizes.iter().map(|&(tag, size)| (tag, vec![tag as u8; size]));
            let (messages, mut stream): (Vec<_>, Vec<u8>) = (messages.collect(), Vec::new());
            for (tag, payload) in &messages {
                stream.extend([payload.len() as u64, *tag].map(u64::to_le_bytes).as_flattened());
                stream.extend(payload);
            }
            stream.extend(wild.iter().flat_map(|wild| wild.to_le_bytes().repeat(9)));
            prop_assert_eq!(parse(&stream, piece), (messages, wild.is_some()));
        }

        #[test]
        fn junk_gives_no_more_than_came(junk in vec(prop_oneof![9 => Just(0), 1 => 0u8..], 0..300)) {
            let messages = parse(&junk, 11).0;
            let bytes: usize = messages.iter().map(|(_, payload)| 16 + payload.len()).sum();
            prop_assert!(bytes <= junk.len());
        }
    }
}
