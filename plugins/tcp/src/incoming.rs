//! One message on its way into a buffer, and the checking of its pieces.

use std::io::IoSliceMut;
use std::ptr::NonNull;

use anyccl_plugin_api::abi::Completion;

use crate::fault::Break;
use crate::frame::{
    CHECK_BYTES, Check, Checksum, PIECE_BYTES, PIECES_PER_CALL, piece_count, piece_offset,
    stream_bytes,
};

#[derive(Debug)]
pub(crate) struct Incoming {
    pub(crate) message: Completion,
    pub(crate) buffer: Buffer,
    /// The offset of its header.
    start: u64,
    /// How many pieces are intact.
    checked: usize,
    /// How many bytes have come of the next piece and its check, and the start of that check.
    received: usize,
    check: Check,
}

/// Room for at least the whole message.
#[derive(Debug)]
pub(crate) enum Buffer {
    Posted(NonNull<[u8]>),
    Own(Vec<u8>),
}

/// What one read brought.
pub(crate) struct Filled {
    /// How many bytes lie past the message's end.
    pub(crate) beyond: usize,
    /// Whether it filled all the room, so that there may be more.
    pub(crate) was_full: bool,
}

impl Incoming {
    /// # Safety
    ///
    /// A posted buffer must stay valid and otherwise unused for as long as this is filled.
    pub(crate) unsafe fn new(start: u64, message: Completion, buffer: Buffer) -> Self {
        Self {
            message,
            buffer,
            start,
            checked: 0,
            received: 0,
            check: [0; _],
        }
    }

    pub(crate) fn is_whole(&self) -> bool {
        self.checked == piece_count(self.message.bytes as usize)
    }

    pub(crate) fn end(&self) -> u64 {
        self.start + stream_bytes(self.message.bytes as usize) as u64
    }

    /// Forgets the bytes that are not checked, and gives the offset of the first.
    pub(crate) fn rewind(&mut self) -> u64 {
        self.received = 0;
        piece_offset(self.start, self.checked)
    }

    /// Reads the next pieces once, and checks those that are then whole. `beyond` takes what
    /// follows the message.
    pub(crate) fn fill(
        &mut self,
        checksum: Checksum,
        beyond: &mut [u8],
        source: impl FnOnce(&mut [IoSliceMut<'_>]) -> Result<usize, Break>,
    ) -> Result<Filled, Break> {
        let payload = match &mut self.buffer {
            // SAFETY: the caller of `new` has lent the buffer, and nothing else refers to it.
            Buffer::Posted(buffer) => unsafe { buffer.as_mut() },
            Buffer::Own(buffer) => buffer,
        };
        let rest = &mut payload[self.checked * PIECE_BYTES..self.message.bytes as usize];
        let mut checks = [self.check; PIECES_PER_CALL];

        let mut parts: [_; 2 * PIECES_PER_CALL + 1] =
            std::array::from_fn(|_| IoSliceMut::new(&mut []));
        let reaches_end = piece_count(rest.len()) <= PIECES_PER_CALL;
        let pairs = rest.chunks_mut(PIECE_BYTES).zip(&mut checks);
        let pairs = pairs.flat_map(|(piece, check)| [piece, check]);
        let (mut count, mut room) = (0, 0);
        for part in pairs.chain(reaches_end.then_some(beyond)) {
            room += part.len();
            parts[count] = IoSliceMut::new(part);
            count += 1;
        }
        let mut parts = &mut parts[..count];
        IoSliceMut::advance_slices(&mut parts, self.received);
        self.received += source(parts)?;
        let was_full = self.received == room;

        for (piece, check) in rest.chunks(PIECE_BYTES).zip(checks) {
            if self.received < piece.len() + CHECK_BYTES {
                self.check = check;
                break;
            }
            if checksum.of(piece_offset(self.start, self.checked), piece) != check {
                return Err(Break::Damaged);
            }
            self.checked += 1;
            self.received -= piece.len() + CHECK_BYTES;
        }
        let beyond = if self.is_whole() { self.received } else { 0 };
        Ok(Filled { beyond, was_full })
    }
}
