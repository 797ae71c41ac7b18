//! Lossless compression of tensors, at the speed of a network.
//!
//! In a tensor of floats the exponents take few values, and the other bits are noise or constant. So
//! the codec separates the bytes of each place in an element into a *plane*, and codes each plane as
//! a sample of it suggests. It is not told the type: it halves a plane for as long as the even and
//! the odd bytes differ in kind.
//!
//! A *frame* holds one chunk, whose length the decoder is told. It has a plane for each block of the
//! chunk, in one of the forms of [`Form`]; then the last `length % 128` bytes as they are; and then a
//! CRC-32 of all that. Both ends run one release, so frames have no version.

mod decode;
mod encode;
mod gain;
mod planes;
mod sample;
mod vector;

pub use gain::{Balance, FASTEST_WIRE, SMALLEST_CHUNK, Trial};
pub use vector::Instructions;
use vector::with_vector;

/// The unit of all work: one vector of bytes, or one 64-bit mask.
const LINE: usize = 64;
type Line = [u8; LINE];
/// The lowest bit of each byte.
const ONES: u64 = u64::MAX / 255;
/// The planes of a block stay in a core's own cache.
const BLOCK_LINES: usize = 2048;
/// Planes nest no deeper, which bounds the stack and the scratch memory of any frame.
const MOST_DEPTH: usize = 12;
/// No plane is larger than the one that holds it, but for rounding. Only what is used is touched.
const SCRATCH_LINES: usize = (MOST_DEPTH + 1) * (BLOCK_LINES + 2);

/// The first byte of a plane says how it is stored. Other planes follow within most forms.
struct Form;

impl Form {
    /// Its bytes.
    const RAW: u8 = 0;
    /// The plane of the low bytes, and that of the high bytes, of its 16-bit words. Each word is first
    /// rotated left by a bit, which gives the exponent of a bf16 or f32 a byte of its own.
    const ROTATED: u8 = 1;
    /// The same, with no rotation.
    const HALVED: u8 = 2;
    /// A byte; a bit for each line, set unless the line is all that byte; and the plane of those lines.
    const RUNS: u8 = 3;
    /// The mean of each line, and the plane of the differences. Rows of gradients differ in scale.
    const CENTERED: u8 = 4;
    /// A number `n`; the low `n` bits of every byte; and the plane of the other bits.
    const STRIPPED: u8 = 5;
    /// A number `n`; the `2^n - 1` most frequent bytes; for each line `n` masks, with a bit each of
    /// every byte's code; and the plane of the bytes whose code is zero. Nested, this is a prefix code
    /// within about 0.1 bit of the entropy, in which no byte's place depends on the one before.
    const CODED: u8 = 6;
}

/// A frame that is not one of a chunk of that length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the compressed data is damaged")]
pub struct Damaged;

/// Working memory, of about a chunk and half a megabyte. It keeps nothing from chunk to chunk.
pub struct Codec {
    instructions: Instructions,
    frame: Vec<u8>,
    scratch: Vec<u8>,
}

impl Default for Codec {
    fn default() -> Self {
        Self::new(Instructions::available()[0])
    }
}

impl Codec {
    /// All instructions give the same frames.
    pub fn new(instructions: Instructions) -> Self {
        Self {
            instructions,
            frame: Vec::new(),
            scratch: vec![0; (SCRATCH_LINES + 1) * LINE],
        }
    }

    /// Gives the chunk's frame, which for noise is a few bytes longer than the chunk.
    pub fn encode(&mut self, chunk: &[u8]) -> &[u8] {
        let frame = &mut self.frame;
        frame.clear();
        let (body, tail) = chunk.split_at(body_bytes(chunk.len()));
        for block in body.as_chunks().0.chunks(BLOCK_LINES) {
            let scratch = aligned(&mut self.scratch);
            with_vector!(self.instructions, vector => encode::block(vector, block, scratch, frame));
        }
        frame.extend(tail);
        frame.extend(crc32fast::hash(frame).to_le_bytes());
        frame
    }

    /// Replaces the frame in the first `frame_bytes` of `chunk` by the chunk, which fills it.
    pub fn decode_in_place(&mut self, chunk: &mut [u8], frame_bytes: usize) -> Result<(), Damaged> {
        let mut frame = std::mem::take(&mut self.frame);
        frame.clear();
        frame.extend(chunk.get(..frame_bytes).ok_or(Damaged)?);
        let outcome = self.decode(&frame, chunk);
        self.frame = frame;
        outcome
    }

    /// Fills `chunk`. After an error it holds anything.
    pub fn decode(&mut self, frame: &[u8], chunk: &mut [u8]) -> Result<(), Damaged> {
        let (content, check) = frame.split_last_chunk().ok_or(Damaged)?;
        let mut rest = content;
        let (body, tail) = chunk.split_at_mut(body_bytes(chunk.len()));
        for block in body.as_chunks_mut().0.chunks_mut(BLOCK_LINES) {
            let scratch = aligned(&mut self.scratch);
            with_vector!(self.instructions, vector => decode::block(vector, &mut rest, block, scratch))?;
        }
        if rest.len() != tail.len() || crc32fast::hash(content).to_le_bytes() != *check {
            return Err(Damaged);
        }
        tail.copy_from_slice(rest);
        Ok(())
    }
}

fn body_bytes(chunk_bytes: usize) -> usize {
    chunk_bytes - chunk_bytes % (2 * LINE)
}

fn aligned(bytes: &mut [u8]) -> &mut [Line] {
    let start = bytes.as_ptr().align_offset(LINE);
    bytes[start..].as_chunks_mut().0
}
