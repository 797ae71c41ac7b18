//! Cuts the stream into messages, and puts them into the posted buffers. A message completes only
//! once all of it has been checked.

use std::collections::VecDeque;
use std::io::{IoSliceMut, Read};
use std::ops::Range;
use std::ptr::NonNull;

use anyccl_plugin_api::Error;
use anyccl_plugin_api::abi::Completion;
use anyccl_socket::TAG_BYTES;

use crate::fault::Break;
use crate::frame::{CHECK_BYTES, Checksum, HEADER_BYTES, stream_bytes};
use crate::incoming::{Buffer, Incoming};
use crate::wire::{AckCounter, MAX_PENDING, MOST_KEPT_BYTES};

/// Every read reaches this far past the payload that it knows of. So a header costs no system call
/// of its own, and a small message comes whole with its header. Copying this much out again is
/// cheaper than one system call; the rest of a long message goes straight to its buffer.
const LOOKAHEAD_BYTES: usize = HEADER_BYTES + 16384 + CHECK_BYTES + TAG_BYTES;

/// Fills what it can of the buffers with the stream's next bytes, and returns how many.
pub(crate) trait Source: FnMut(&mut [IoSliceMut<'_>]) -> Result<usize, Break> {}

impl<F: FnMut(&mut [IoSliceMut<'_>]) -> Result<usize, Break>> Source for F {}

/// How much to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    /// Reporting a message at once lets its consumer start while it is still in the cache.
    OneMessage,
    /// Messages with no buffer yet are kept, up to all that their sender can have completed.
    All,
}

#[derive(Debug)]
pub(crate) enum Stop {
    /// The stream can go on from [`Inbox::rewind`].
    Break(Break),
    Failed(Error),
}

#[derive(Debug, Default)]
pub(crate) struct Inbox {
    checksum: Checksum,
    posted: VecDeque<NonNull<[u8]>>,
    /// Sound messages that came before their buffers.
    early: VecDeque<(Completion, Vec<u8>)>,
    /// The next message, once its header is known.
    incoming: Option<Incoming>,
    /// Empty while the connection sleeps.
    lookahead: Box<[u8]>,
    /// The part of `lookahead` that has been read and not yet used.
    unused: Range<usize>,
    pub(crate) completed: VecDeque<Completion>,
    /// The offsets up to which messages have completed, and have arrived.
    pub(crate) delivered: u64,
    arrived: u64,
    pub(crate) ack_counter: AckCounter,
    /// Counts the latest messages, as long as each has come in one read.
    pub(crate) small_in_a_row: u32,
}

// SAFETY: `post` is lent each buffer whichever thread drives the connection.
unsafe impl Send for Inbox {}

impl Inbox {
    pub(crate) fn new(checksum: Checksum) -> Self {
        Self {
            checksum,
            lookahead: vec![0; LOOKAHEAD_BYTES].into(),
            ..Self::default()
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

    pub(crate) fn has_early(&self) -> bool {
        !self.early.is_empty()
    }

    /// Whether the next header has come, and its message has nowhere to go.
    pub(crate) fn is_full(&self) -> bool {
        self.incoming.is_none() && self.unused.len() >= HEADER_BYTES
    }

    /// Frees its memory, unless it holds any part of a message. Returns whether it did.
    pub(crate) fn sleep(&mut self) -> bool {
        let is_empty = self.early.is_empty() && self.incoming.is_none() && self.unused.is_empty();
        if is_empty {
            (self.lookahead, self.unused) = Default::default();
        }
        is_empty
    }

    /// Must come before the stream goes on.
    pub(crate) fn wake(&mut self) {
        if self.lookahead.is_empty() {
            self.lookahead = vec![0; LOOKAHEAD_BYTES].into();
        }
    }

    /// Forgets the bytes that are not checked, and gives the offset from which they must come
    /// again.
    pub(crate) fn rewind(&mut self) -> u64 {
        self.unused = 0..0;
        self.incoming
            .as_mut()
            .map_or(self.arrived, Incoming::rewind)
    }

    /// Reads as far as `reach` says, or until the source is empty.
    pub(crate) fn advance(&mut self, reach: Reach, mut source: impl Source) -> Result<(), Stop> {
        self.deliver(reach)?;
        let mut may_have_more = !self.lookahead.is_empty();
        while may_have_more && self.wants_more(reach) {
            may_have_more = self.read(&mut source).map_err(Stop::Break)?;
            self.deliver(reach)?;
        }
        Ok(())
    }

    fn wants_more(&self, reach: Reach) -> bool {
        match reach {
            Reach::OneMessage => !self.is_idle() && self.completed.is_empty(),
            Reach::All => !self.is_full(),
        }
    }

    /// Reads once, and returns whether that filled all the room. `deliver` has left at most part of
    /// a header unused, and nothing if a payload is incomplete.
    fn read(&mut self, source: &mut impl Source) -> Result<bool, Break> {
        self.lookahead.copy_within(self.unused.clone(), 0);
        self.unused = 0..self.unused.len();
        let ahead = &mut self.lookahead[self.unused.end..];
        let Some(incoming) = &mut self.incoming else {
            self.unused.end += source(&mut [IoSliceMut::new(ahead)])?;
            return Ok(self.unused.end == self.lookahead.len());
        };
        let filled = incoming.fill(self.checksum, ahead, source)?;
        self.unused.end += filled.beyond;
        Ok(filled.was_full)
    }

    /// Moves what was read ahead into buffers, and completes those that are whole.
    fn deliver(&mut self, reach: Reach) -> Result<(), Stop> {
        loop {
            self.deliver_early()?;
            if self.incoming.is_none() {
                self.incoming = self.read_header(reach)?;
            }
            let Some(incoming) = &mut self.incoming else {
                return Ok(());
            };
            if !incoming.is_whole() && !self.unused.is_empty() {
                let mut unused = &self.lookahead[self.unused.clone()];
                let copy = |parts: &mut [IoSliceMut<'_>]| {
                    unused.read_vectored(parts).map_err(Break::Broken)
                };
                incoming
                    .fill(self.checksum, &mut [], copy)
                    .map_err(Stop::Break)?;
                self.unused.start = self.unused.end - unused.len();
            }
            let Some(whole) = self.incoming.take_if(|incoming| incoming.is_whole()) else {
                return Ok(());
            };
            self.arrived = whole.end();
            match whole.buffer {
                Buffer::Posted(_) => self.complete(whole.message),
                Buffer::Own(payload) => self.early.push_back((whole.message, payload)),
            }
        }
    }

    fn deliver_early(&mut self) -> Result<(), Stop> {
        while let Some(&(mut buffer)) = self.posted.front()
            && let Some((message, payload)) = self.early.pop_front()
        {
            check_room(message, buffer)?;
            // SAFETY: the caller of `post` has lent the buffer, and no message is coming into it.
            unsafe { buffer.as_mut()[..payload.len()].copy_from_slice(&payload) };
            self.complete(message);
        }
        Ok(())
    }

    /// Starts the next message, if its header has come and there is a place for it.
    fn read_header(&mut self, reach: Reach) -> Result<Option<Incoming>, Stop> {
        let is_wanted = !self.is_idle() || reach == Reach::All;
        let header = self.lookahead[self.unused.clone()].first_chunk();
        let Some(header) = header.filter(|_| is_wanted) else {
            return Ok(None);
        };
        let message = self.checksum.decode(self.arrived, header);
        let message = message.ok_or(Stop::Break(Break::Damaged))?;
        let room = MOST_KEPT_BYTES.saturating_sub((self.arrived - self.delivered) as usize);
        let bytes = message.bytes as usize;
        let buffer = match self.posted.front() {
            Some(&buffer) => check_room(message, buffer).map(|()| Buffer::Posted(buffer))?,
            None if bytes <= room && stream_bytes(bytes) <= room => Buffer::Own(vec![0; bytes]),
            None => return Ok(None),
        };
        self.unused.start += HEADER_BYTES;
        // SAFETY: the caller of `post` lends a buffer until it completes, which drops this.
        Ok(Some(unsafe {
            Incoming::new(self.arrived, message, buffer)
        }))
    }

    fn complete(&mut self, message: Completion) {
        self.posted.pop_front();
        self.completed.push_back(message);
        self.delivered += stream_bytes(message.bytes as usize) as u64;
        self.ack_counter.count(message.bytes as usize);
        let is_small = stream_bytes(message.bytes as usize) <= LOOKAHEAD_BYTES;
        self.small_in_a_row = if is_small { self.small_in_a_row + 1 } else { 0 };
    }
}

fn check_room(message: Completion, buffer: NonNull<[u8]>) -> Result<(), Stop> {
    if message.bytes <= buffer.len() as u64 {
        return Ok(());
    }
    Err(Stop::Failed(Error::invalid(format!(
        "a message has {} bytes for a buffer of {}",
        message.bytes,
        buffer.len()
    ))))
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;
    use crate::frame::reference;

    const CAPACITY: usize = 300_000;

    type Messages = Vec<(u64, Vec<u8>)>;

    fn checksum() -> Checksum {
        Checksum::new(&[7; _], false)
    }

    fn messages() -> impl Strategy<Value = Messages> {
        let sizes = prop_oneof![
            0usize..20,
            16_300usize..16_500,
            32_760usize..32_780,
            0..=CAPACITY
        ];
        let message = |(tag, size): (u64, usize)| {
            let payload = tag.to_le_bytes()[..7].repeat(size.div_ceil(7));
            (tag, payload[..size].to_vec())
        };
        vec((any::<u64>(), sizes).prop_map(message), 1..6)
    }

    /// Reads a stream that comes `piece` bytes at a time. After damage it goes on with `again`.
    /// Returns the messages, and the offsets at which it found damage.
    fn parse<'a>(
        mut stream: &'a [u8],
        again: &'a [u8],
        piece: usize,
        early_reads: usize,
    ) -> Result<(Messages, Vec<u64>), Error> {
        let mut inbox = Inbox::new(checksum());
        let mut messages = vec![];
        let mut damages = vec![];
        let mut buffer = vec![0xaa; CAPACITY + 1];
        for turn in 0.. {
            if turn >= early_reads && inbox.is_idle() {
                // SAFETY: the buffer is left alone until it completes, or the inbox is used no
                // more.
                assert!(unsafe { inbox.post(NonNull::from(&mut buffer[..CAPACITY])) });
            }
            let reach = if turn < early_reads {
                Reach::All
            } else {
                Reach::OneMessage
            };
            let outcome = inbox.advance(reach, |parts: &mut [IoSliceMut<'_>]| {
                let mut front = &stream[..piece.min(stream.len())];
                let bytes = front.read_vectored(parts).unwrap();
                stream = &stream[bytes..];
                Ok(bytes)
            });
            match outcome {
                Ok(()) => {}
                Err(Stop::Failed(error)) => return Err(error),
                Err(Stop::Break(_)) => {
                    damages.push(inbox.rewind());
                    stream = &again[inbox.rewind() as usize..];
                }
            }
            match inbox.completed.pop_front() {
                Some(done) => messages.push((done.tag, buffer[..done.bytes as usize].to_vec())),
                None if stream.is_empty() && !inbox.is_idle() => break,
                None => {}
            }
        }
        assert_eq!(buffer[CAPACITY], 0xaa);
        Ok((messages, damages))
    }

    proptest! {
        #[test]
        fn messages_survive_any_cutting_whenever_their_buffers_come(
            messages in messages(), piece in 300usize..400_000, early_reads in 0usize..4,
        ) {
            let stream = reference(checksum(), &messages);
            prop_assert!(parse(&stream, &[], piece, early_reads) == Ok((messages, vec![])));
        }

        #[test]
        fn a_changed_bit_is_found_within_a_piece_and_never_handed_on(
            messages in messages(), bit: Index, piece in 300usize..400_000, early_reads in 0usize..4,
        ) {
            let sound = reference(checksum(), &messages);
            let mut damaged = sound.clone();
            let bit = bit.index(8 * sound.len());
            damaged[bit / 8] ^= 1 << (bit % 8);
            let (parsed, damages) = parse(&damaged, &sound, piece, early_reads).unwrap();
            prop_assert!(parsed == messages && damages.len() == 1);
            prop_assert!(bit as u64 / 8 - damages[0] < 33_000);
        }

        #[test]
        fn junk_gives_nothing(junk in vec(prop_oneof![9 => Just(0), 1 => 0u8..], 0..300)) {
            prop_assert!(parse(&junk, &[], 11, 1).unwrap().0.is_empty());
        }
    }

    #[test]
    fn a_stream_may_be_cut_at_every_byte() {
        let messages = vec![(1, vec![]), (2, vec![5; 32_769]), (3, vec![6])];
        let stream = reference(checksum(), &messages);
        assert!(parse(&stream, &[], 1, 0) == Ok((messages, vec![])));
    }

    #[test]
    fn a_message_that_is_too_long_fails_though_it_came_early() {
        let stream = reference(checksum(), &[(0, vec![1; CAPACITY + 1])]);
        for early_reads in [0, 1] {
            let error = parse(&stream, &[], usize::MAX, early_reads).unwrap_err();
            assert!(error.message.contains("300001 bytes"), "{error}");
        }
    }
}
