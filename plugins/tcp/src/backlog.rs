//! All of the stream that the receiver has not acknowledged, and so may have to be sent again.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::ptr::NonNull;

use anyccl_plugin_api::abi::Completion;
use anyccl_plugin_api::{Error, Result};
use anyccl_process::discard;

use crate::frame::{
    Check, Checksum, Header, PIECE_BYTES, PIECES_PER_CALL, STRIDE, piece_count, piece_offset,
    stream_bytes,
};
use crate::wire::{AckCounter, LARGE_BYTES, MAX_PENDING, MOST_KEPT_BYTES};

/// Room for copies up to this size is kept, since a steady stream of small messages needs it.
const RESERVE_BYTES: usize = 1 << 20;
/// More is halved once this many acknowledgements in a row have found it three quarters empty.
const SHRINK_AFTER: u32 = 256;
/// One call offers no piece that starts this far past its first byte.
pub(crate) const OFFER_BYTES: u64 = (PIECES_PER_CALL * STRIDE) as u64;
/// The copies; each message's header, last piece and check; and the whole pieces with theirs.
const MOST_PARTS: usize = 2 + 3 * MAX_PENDING + 2 * (PIECES_PER_CALL + 1);

/// Copies of completed messages, and after them the posted ones, in the caller's buffers. A message
/// that the kernel has taken completes when it is either acknowledged or copied.
#[derive(Debug, Default)]
pub(crate) struct Backlog {
    checksum: Checksum,
    kept: VecDeque<u8>,
    /// Counts towards [`SHRINK_AFTER`].
    times_sparse: u32,
    posted: VecDeque<Posted>,
    /// The checksums of the posted messages' pieces that have been offered to the socket.
    checks: VecDeque<Check>,
    /// The offsets at which `posted` starts and ends.
    start: u64,
    end: u64,
    /// The next offset to send, and the highest that this has been.
    sent: u64,
    furthest: u64,
    /// The receiver holds all before this offset, and has found it sound.
    confirmed: u64,
    pub(crate) completed: VecDeque<Completion>,
    /// Counts the messages that were copied.
    pub(crate) ack_counter: AckCounter,
}

#[derive(Clone, Copy, Debug)]
struct Posted {
    header: Header,
    tag: u64,
    payload: NonNull<[u8]>,
}

impl Posted {
    fn pieces(&self) -> std::slice::Chunks<'_, u8> {
        // SAFETY: the caller of `post` keeps the message until it completes, which drops this.
        unsafe { self.payload.as_ref() }.chunks(PIECE_BYTES)
    }
}

// SAFETY: `post` is lent each message whichever thread drives the connection.
unsafe impl Send for Backlog {}

impl Backlog {
    pub(crate) fn new(checksum: Checksum) -> Self {
        Self {
            checksum,
            ..Self::default()
        }
    }

    /// Queues a message, unless too many are pending.
    ///
    /// # Safety
    ///
    /// The message must stay valid and unchanged until it completes or the backlog is dropped.
    pub(crate) unsafe fn post(&mut self, payload: NonNull<[u8]>, tag: u64) -> bool {
        let has_room = self.posted.len() + self.completed.len() < MAX_PENDING;
        if has_room {
            let bytes = payload.len() as u64;
            let header = self.checksum.encode(self.end, Completion { tag, bytes });
            self.posted.push_back(Posted {
                header,
                tag,
                payload,
            });
            self.end += stream_bytes(payload.len()) as u64;
        }
        has_room
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.posted.is_empty()
    }

    pub(crate) fn has_unsent(&self) -> bool {
        self.sent < self.end
    }

    pub(crate) fn sent(&self) -> u64 {
        self.sent
    }

    /// Whether the receiver would lack a completed message if the last `in_doubt` bytes were lost.
    pub(crate) fn owes(&self, in_doubt: u64) -> bool {
        !self.kept.is_empty() && self.sent < self.start.saturating_add(in_doubt)
    }

    pub(crate) fn are_completed_confirmed(&self) -> bool {
        self.kept.is_empty() || self.confirmed >= self.start
    }

    /// Whether the receiver has yet to answer for something that was sent.
    pub(crate) fn is_in_doubt(&self) -> bool {
        self.confirmed < self.furthest || self.taken().is_some()
    }

    /// Offers the start of what is unsent to `write`, which returns how much it took.
    pub(crate) fn send<E>(
        &mut self,
        write: impl FnOnce(&mut [IoSlice<'_>]) -> Result<usize, E>,
    ) -> Result<usize, E> {
        let limit = self.sent + OFFER_BYTES;
        self.compute_checks(limit);
        let mut offer = Offer::starting_at(self.sent);
        let (older, newer) = self.kept.as_slices();
        offer.add(self.acknowledged(), older);
        offer.add(self.acknowledged() + older.len() as u64, newer);
        let mut start = self.start;
        let mut first_check = 0;
        for posted in &self.posted {
            if start >= limit {
                break;
            }
            offer.add(start, &posted.header);
            let skipped = self.sent.saturating_sub(piece_offset(start, 0)) as usize / STRIDE;
            for (index, piece) in posted.pieces().enumerate().skip(skipped) {
                let offset = piece_offset(start, index);
                if offset >= limit {
                    break;
                }
                offer.add(offset, piece);
                offer.add(
                    offset + piece.len() as u64,
                    &self.checks[first_check + index],
                );
            }
            start += stream_bytes(posted.payload.len()) as u64;
            first_check += piece_count(posted.payload.len());
        }
        let bytes = write(&mut offer.parts[..offer.count])?;
        self.sent += bytes as u64;
        self.furthest = self.furthest.max(self.sent);
        Ok(bytes)
    }

    /// The length of the oldest posted message, if the kernel has taken all of it.
    pub(crate) fn taken(&self) -> Option<usize> {
        let bytes = self.posted.front()?.payload.len();
        (self.start + stream_bytes(bytes) as u64 <= self.furthest).then_some(bytes)
    }

    /// Whether the oldest posted message is taken, and may be copied.
    pub(crate) fn can_copy(&self) -> bool {
        let fits = |bytes| self.kept.len() + stream_bytes(bytes) <= MOST_KEPT_BYTES;
        self.taken().is_some_and(fits)
    }

    /// Completes the small messages that the kernel has taken.
    pub(crate) fn copy_small(&mut self) {
        while self.taken().is_some_and(|bytes| bytes < LARGE_BYTES) && self.can_copy() {
            self.copy();
        }
    }

    /// Completes the oldest posted message, which `can_copy` must allow.
    pub(crate) fn copy(&mut self) {
        let posted = self.posted[0];
        let needed = self.kept.len() + stream_bytes(posted.payload.len());
        if needed > self.kept.capacity() {
            // Doubling from any other size could overshoot the bound.
            let more = needed.next_power_of_two() - self.kept.len();
            self.kept.reserve_exact(more);
        }
        self.kept.extend(&posted.header);
        for (piece, check) in posted.pieces().zip(&self.checks) {
            self.kept.extend(piece);
            self.kept.extend(check);
        }
        self.ack_counter.count(posted.payload.len());
        self.complete();
    }

    /// Forgets all before an offset that the receiver sent.
    pub(crate) fn acknowledge(&mut self, offset: u64) -> Result<()> {
        if offset > self.furthest {
            return Err(self.impossible(offset));
        }
        if self.is_oversize() {
            self.shrink_if_sparse();
        }
        if offset < self.start {
            let bytes = offset.saturating_sub(self.acknowledged());
            self.kept.drain(..bytes as usize);
        } else {
            // Starts again at the front, which is in the cache.
            self.kept.clear();
            let end = |start: u64, bytes: usize| start + stream_bytes(bytes) as u64;
            while self
                .taken()
                .is_some_and(|bytes| end(self.start, bytes) <= offset)
            {
                self.complete();
            }
        }
        self.confirmed = self.confirmed.max(offset);
        self.sent = self.sent.max(self.acknowledged());
        Ok(())
    }

    /// Whether a late receiver has left more room for copies than is usually needed.
    fn is_oversize(&self) -> bool {
        self.kept.capacity() > RESERVE_BYTES
    }

    pub(crate) fn shrink(&mut self) {
        self.kept.shrink_to(RESERVE_BYTES);
    }

    /// Gives back the room for copies, if it holds none.
    pub(crate) fn free(&mut self) {
        if self.kept.is_empty() {
            let mut room = Vec::from(std::mem::take(&mut self.kept));
            // The allocator would keep the pages, if anything lies after them in its heap.
            let room = NonNull::from(room.spare_capacity_mut());
            // SAFETY: the vector owns the room, which is about to be freed.
            unsafe { discard(NonNull::slice_from_raw_parts(room.cast(), room.len())) };
        }
        self.ack_counter = AckCounter::default();
    }

    /// Goes back to an offset that the receiver sent, and returns whether nothing was lost.
    pub(crate) fn rewind(&mut self, offset: u64) -> Result<bool> {
        if !(self.acknowledged()..=self.furthest).contains(&offset) {
            return Err(self.impossible(offset));
        }
        (self.sent, self.confirmed) = (offset, offset);
        Ok(offset == self.furthest)
    }

    /// Completes what the kernel has taken, which a receiver that has left may well have had.
    pub(crate) fn give_up(&mut self) {
        while self.taken().is_some() {
            self.complete();
        }
        self.kept = VecDeque::new();
    }

    /// Computes the checks of the pieces that start before `limit`. Doing so only just before they
    /// are sent leaves them in the cache for the kernel's copy.
    fn compute_checks(&mut self, limit: u64) {
        let mut start = self.start;
        let mut known = self.checks.len();
        for posted in &self.posted {
            for (index, piece) in posted.pieces().enumerate().skip(known) {
                let offset = piece_offset(start, index);
                if offset >= limit {
                    return;
                }
                prefetch(piece);
                self.checks.push_back(self.checksum.of(offset, piece));
            }
            start += stream_bytes(posted.payload.len()) as u64;
            known = known.saturating_sub(piece_count(posted.payload.len()));
        }
    }

    fn shrink_if_sparse(&mut self) {
        let room = self.kept.capacity();
        let is_sparse = self.kept.len() < room / 4;
        self.times_sparse = if is_sparse { self.times_sparse + 1 } else { 0 };
        if self.times_sparse == SHRINK_AFTER {
            self.kept.shrink_to(RESERVE_BYTES.max(room / 2));
            self.times_sparse = 0;
        }
    }

    fn complete(&mut self) {
        let Posted { tag, payload, .. } = self.posted.pop_front().expect("one was taken");
        self.checks.drain(..piece_count(payload.len()));
        self.start += stream_bytes(payload.len()) as u64;
        let bytes = payload.len() as u64;
        self.completed.push_back(Completion { tag, bytes });
    }

    fn acknowledged(&self) -> u64 {
        self.start - self.kept.len() as u64
    }

    fn impossible(&self, offset: u64) -> Error {
        let first = self.acknowledged();
        let last = self.furthest;
        Error::invalid(format!(
            "the receiver claims to have {offset} bytes, where {first} to {last} are possible"
        ))
    }
}

/// Starts to fetch every page of a piece at once. What a GPU has written is in no core's cache, and
/// the processor's own prefetcher stops at each page, so a checksum would wait for each in turn.
fn prefetch(piece: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    for line in 0..8 {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        for page in piece.as_chunks::<4096>().0 {
            // SAFETY: every x86-64 processor has SSE, and a prefetch changes nothing.
            unsafe { _mm_prefetch::<_MM_HINT_T1>(page[64 * line..].as_ptr().cast()) };
        }
    }
    let _ = piece;
}

/// The parts of one write.
struct Offer<'a> {
    start: u64,
    parts: [IoSlice<'a>; MOST_PARTS],
    count: usize,
}

impl<'a> Offer<'a> {
    fn starting_at(start: u64) -> Self {
        Self {
            start,
            parts: [IoSlice::new(&[]); _],
            count: 0,
        }
    }

    /// Adds the stream's next bytes, which lie at `offset`, less those before the start.
    fn add(&mut self, offset: u64, bytes: &'a [u8]) {
        let skipped = self.start.saturating_sub(offset) as usize;
        if skipped < bytes.len() {
            self.parts[self.count] = IoSlice::new(&bytes[skipped..]);
            self.count += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::frame::reference;

    fn checksum() -> Checksum {
        Checksum::new(&[7; _], false)
    }

    proptest! {
        /// The steps are: send some, copy one, acknowledge, and lose the end of what was sent.
        #[test]
        fn the_stream_is_the_same_whatever_is_lost(
            sizes in vec(prop_oneof![4 => 0usize..40, 1 => 32_760usize..32_780, 1 => 0usize..300_000], 1..=MAX_PENDING),
            steps in vec((0..4, prop_oneof![0usize..90, 0usize..400_000]), 0..60),
        ) {
            let payload = |size: usize| b"a period of 23 letters.".repeat(size.div_ceil(23))[..size].to_vec();
            let mut messages: Vec<_> = (0u64..).zip(sizes.into_iter().map(payload)).collect();
            let mut backlog = Backlog::new(checksum());
            let expected = reference(checksum(), &messages);
            for (tag, message) in &mut messages {
                // SAFETY: a message is changed only once it has completed.
                let is_posted = unsafe { backlog.post(NonNull::from(&mut message[..]), *tag) };
                prop_assert!(is_posted);
            }
            let mut arrived = Vec::<u8>::new();
            let mut acknowledged = 0;
            for (step, amount) in steps.into_iter().chain([(0, usize::MAX); 20]) {
                let offset = arrived.len().saturating_sub(amount).max(acknowledged);
                match step {
                    0 => drop(backlog.send::<()>(|parts| {
                        let before = arrived.len();
                        parts.iter().for_each(|part| arrived.extend_from_slice(part));
                        arrived.truncate(before.saturating_add(amount));
                        Ok(arrived.len() - before)
                    })),
                    1 if backlog.can_copy() => backlog.copy(),
                    2 => {
                        backlog.acknowledge(offset as u64).unwrap();
                        acknowledged = offset;
                    }
                    _ => {
                        arrived.truncate(offset);
                        backlog.rewind(offset as u64).unwrap();
                    }
                }
                messages[..backlog.completed.len()].iter_mut().for_each(|done| done.1.fill(0));
            }
            prop_assert!(arrived == expected);
        }

        #[test]
        fn an_offset_that_was_never_sent_is_refused(offset in 20u64..) {
            let mut backlog = Backlog::new(checksum());
            // SAFETY: the message is static.
            unsafe { backlog.post(NonNull::from(&b"abcdefgh"[..]), 0) };
            backlog.send::<()>(|_| Ok(19)).unwrap();
            prop_assert!(backlog.acknowledge(offset).is_err() && backlog.rewind(offset).is_err());
        }
    }

    #[test]
    fn copies_are_bounded_and_their_room_is_given_back() {
        let mut backlog = Backlog::new(checksum());
        let message = vec![0; 100_000];
        // SAFETY: the message outlives the backlog's last use.
        while unsafe { backlog.post(NonNull::from(&message[..]), 0) } {
            backlog.send::<()>(|_| Ok(100_036)).unwrap();
            backlog.copy_small();
            backlog.completed.clear();
        }
        assert_eq!(backlog.kept.len(), MOST_KEPT_BYTES / 100_036 * 100_036);
        assert_eq!(backlog.kept.capacity(), MOST_KEPT_BYTES);
        for _ in 0..4 * SHRINK_AFTER {
            backlog.acknowledge(backlog.sent()).unwrap();
        }
        assert_eq!(backlog.kept.capacity(), RESERVE_BYTES);
    }
}
