//! Lossless compression of tensors, at the speed of a network.
//!
//! In a tensor of floats the exponents take few values, and the other bits are noise or constant. So
//! the codec separates the bytes of each place in an element into a *plane*, and codes each plane as
//! a sample of it suggests. It is not told the type: it halves a plane for as long as the even and
//! the odd bytes differ in kind.

mod decode;
mod encode;
mod format;
mod gain;
mod planes;
mod sample;
mod traffic;
mod vector;

pub use format::Damaged;
use format::{BLOCK_LINES, LINE, Line, SCRATCH_LINES};
pub use gain::{Capacity, Credit, SMALLEST_CHUNK, Trial};
pub use traffic::Traffic;
pub use vector::Instructions;
use vector::with_vector;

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
