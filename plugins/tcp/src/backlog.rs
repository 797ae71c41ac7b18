//! All of the stream that the receiver has not acknowledged, and so may have to be sent again.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::ptr::NonNull;

use anyccl_plugin_api::abi::Completion;
use anyccl_plugin_api::{Error, Result};

use crate::wire::{self, HEADER_BYTES, Header, LARGE_BYTES, MAX_PENDING, MOST_KEPT_BYTES, Tally};

/// Room for copies up to this size is kept, since a steady stream of small messages needs it.
const RESERVE_BYTES: usize = 1 << 20;
/// More is halved once this many acknowledgements in a row have found it three quarters empty.
const SHRINK_AFTER: u32 = 256;

/// Copies of completed messages, and after them the posted ones, in the caller's buffers. A message
/// that the kernel has taken completes when it is either acknowledged or copied.
#[derive(Debug, Default)]
pub(crate) struct Backlog {
    kept: VecDeque<u8>,
    /// Counts towards [`SHRINK_AFTER`].
    times_sparse: u32,
    posted: VecDeque<(Header, NonNull<[u8]>)>,
    /// The offsets at which `posted` starts and ends.
    start: u64,
    end: u64,
    /// The next offset to send, and the highest that this has been.
    sent: u64,
    furthest: u64,
    pub(crate) completed: VecDeque<Completion>,
    /// Of the messages that were copied.
    pub(crate) tally: Tally,
}

// SAFETY: `post` is lent each message whichever thread drives the connection.
unsafe impl Send for Backlog {}

impl Backlog {
    /// Queues a message, unless too many are pending.
    ///
    /// # Safety
    ///
    /// The message must stay valid and unchanged until it completes or the backlog is dropped.
    pub(crate) unsafe fn post(&mut self, message: NonNull<[u8]>, tag: u64) -> bool {
        let has_room = self.posted.len() + self.completed.len() < MAX_PENDING;
        if has_room {
            let bytes = message.len() as u64;
            let header = wire::encode(Completion { tag, bytes });
            self.posted.push_back((header, message));
            self.end += HEADER_BYTES as u64 + bytes;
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

    /// Whether completed messages are missing, if the last `in_doubt` bytes sent have not arrived.
    pub(crate) fn owes(&self, in_doubt: u64) -> bool {
        !self.kept.is_empty() && self.sent < self.start.saturating_add(in_doubt)
    }

    /// Offers all that is unsent to `write`, which says how much it took.
    pub(crate) fn send<E>(
        &mut self,
        write: impl FnOnce(&mut [IoSlice<'_>]) -> Result<usize, E>,
    ) -> Result<usize, E> {
        let mut parts = [[IoSlice::new(&[]); 2]; 1 + MAX_PENDING];
        for (pair, (header, payload)) in parts[1..].iter_mut().zip(&self.posted) {
            // SAFETY: the promise made to `post`.
            *pair = [&header[..], unsafe { payload.as_ref() }].map(IoSlice::new);
        }
        let (first, skipped) = match self.sent.checked_sub(self.start) {
            Some(skipped) => (1, skipped),
            None => {
                parts[0] = <[_; 2]>::from(self.kept.as_slices()).map(IoSlice::new);
                (0, self.sent - self.acknowledged())
            }
        };
        let mut parts = parts[first..=self.posted.len()].as_flattened_mut();
        IoSlice::advance_slices(&mut parts, skipped as usize);
        let bytes = write(parts)?;
        self.sent += bytes as u64;
        self.furthest = self.furthest.max(self.sent);
        Ok(bytes)
    }

    /// The length of the oldest posted message, if the kernel has taken all of it.
    pub(crate) fn taken(&self) -> Option<usize> {
        let bytes = self.posted.front()?.1.len();
        (self.start + (HEADER_BYTES + bytes) as u64 <= self.furthest).then_some(bytes)
    }

    /// Whether the oldest posted message is taken, and may be copied.
    pub(crate) fn can_copy(&self) -> bool {
        let fits = |bytes| self.kept.len() + HEADER_BYTES + bytes <= MOST_KEPT_BYTES;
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
        let (header, payload) = self.posted[0];
        let needed = self.kept.len() + HEADER_BYTES + payload.len();
        if needed > self.kept.capacity() {
            // Doubling from any other size could overshoot the bound.
            let more = needed.next_power_of_two() - self.kept.len();
            self.kept.reserve_exact(more);
        }
        self.kept.extend(&header);
        // SAFETY: the promise made to `post`.
        self.kept.extend(unsafe { payload.as_ref() });
        self.tally.count(payload.len());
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
            let end = |start: u64, bytes: usize| start + (HEADER_BYTES + bytes) as u64;
            while self
                .taken()
                .is_some_and(|bytes| end(self.start, bytes) <= offset)
            {
                self.complete();
            }
        }
        self.sent = self.sent.max(self.acknowledged());
        Ok(())
    }

    /// Whether a late receiver has left more room for copies than is usually needed.
    pub(crate) fn is_oversize(&self) -> bool {
        self.kept.capacity() > RESERVE_BYTES
    }

    pub(crate) fn shrink(&mut self) {
        self.kept.shrink_to(RESERVE_BYTES);
    }

    /// Goes back to an offset that the receiver sent, and says whether nothing was lost.
    pub(crate) fn rewind(&mut self, offset: u64) -> Result<bool> {
        if !(self.acknowledged()..=self.furthest).contains(&offset) {
            return Err(self.impossible(offset));
        }
        self.sent = offset;
        Ok(offset == self.furthest)
    }

    /// Completes what the kernel has taken, which a receiver that has left may well have had.
    pub(crate) fn give_up(&mut self) {
        while self.taken().is_some() {
            self.complete();
        }
        self.kept = VecDeque::new();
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
        let (header, payload) = self.posted.pop_front().expect("one was taken");
        self.start += (HEADER_BYTES + payload.len()) as u64;
        self.completed.push_back(wire::decode(header));
    }

    fn acknowledged(&self) -> u64 {
        self.start - self.kept.len() as u64
    }

    fn impossible(&self, offset: u64) -> Error {
        let (first, last) = (self.acknowledged(), self.furthest);
        Error::invalid(format!(
            "the receiver claims to have {offset} bytes, where {first} to {last} are possible"
        ))
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        /// The steps are: send some, copy one, acknowledge, and lose the end of what was sent.
        #[test]
        fn the_stream_is_the_same_whatever_is_lost(
            mut messages in vec(vec(any::<u8>(), 0..40), 1..=MAX_PENDING),
            steps in vec((0..4, 0usize..90), 0..60),
        ) {
            let (mut backlog, mut expected) = (Backlog::default(), Vec::new());
            for (tag, message) in (0u64..).zip(&mut messages) {
                expected.extend([message.len() as u64, tag].map(u64::to_le_bytes).as_flattened());
                expected.extend(&*message);
                // SAFETY: a message is changed only once it has completed.
                let is_posted = unsafe { backlog.post(NonNull::from(&mut message[..]), tag) };
                prop_assert!(is_posted);
            }
            let (mut arrived, mut acknowledged) = (Vec::<u8>::new(), 0);
            for (step, amount) in steps.into_iter().chain([(0, usize::MAX)]) {
                let offset = arrived.len().saturating_sub(amount).max(acknowledged);
                match step {
                    0 => drop(backlog.send::<()>(|parts| {
                        let before = arrived.len();
                        arrived.extend(parts.iter().flat_map(|part| part.iter()).take(amount));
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
                messages[..backlog.completed.len()].iter_mut().for_each(|done| done.fill(0));
            }
            prop_assert_eq!(arrived, expected);
        }

        #[test]
        fn an_offset_that_was_never_sent_is_refused(offset in 20u64..) {
            let mut backlog = Backlog::default();
            // SAFETY: the message is static.
            unsafe { backlog.post(NonNull::from(&b"abcdefgh"[..]), 0) };
            backlog.send::<()>(|_| Ok(19)).unwrap();
            prop_assert!(backlog.acknowledge(offset).is_err() && backlog.rewind(offset).is_err());
        }
    }

    #[test]
    fn copies_are_bounded_and_their_room_is_given_back() {
        let (mut backlog, message) = (Backlog::default(), vec![0; 100_000]);
        // SAFETY: the message outlives the backlog's last use.
        while unsafe { backlog.post(NonNull::from(&message[..]), 0) } {
            backlog.send::<()>(|_| Ok(100_016)).unwrap();
            backlog.copy_small();
            backlog.completed.clear();
        }
        assert_eq!(backlog.kept.len(), MOST_KEPT_BYTES / 100_016 * 100_016);
        assert_eq!(backlog.kept.capacity(), MOST_KEPT_BYTES);
        for _ in 0..4 * SHRINK_AFTER {
            backlog.acknowledge(backlog.sent()).unwrap();
        }
        assert_eq!(backlog.kept.capacity(), RESERVE_BYTES);
    }
}
