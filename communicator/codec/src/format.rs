//! A *frame* holds one chunk, whose length the decoder is told. It has a plane for each block of the
//! chunk, in one of the forms of [`Form`]; then the last `length % 128` bytes as they are; and then a
//! CRC-32 of all that. Both ends run one release, so frames have no version.

/// The unit of all work: one vector of bytes, or one 64-bit mask.
pub(crate) const LINE: usize = 64;
pub(crate) type Line = [u8; LINE];
/// The lowest bit of each byte.
pub(crate) const ONES: u64 = u64::MAX / 255;
/// The planes of a block stay in a core's own cache.
pub(crate) const BLOCK_LINES: usize = 2048;
/// Planes nest no deeper, which bounds the stack and the scratch memory of any frame.
pub(crate) const MOST_DEPTH: usize = 12;
/// No plane is larger than the one that holds it, but for rounding. Only what is used is touched.
pub(crate) const SCRATCH_LINES: usize = (MOST_DEPTH + 1) * (BLOCK_LINES + 2);

/// The first byte of a plane says how it is stored. Other planes follow within most forms.
pub(crate) struct Form;

impl Form {
    /// Its bytes.
    pub(crate) const RAW: u8 = 0;
    /// The plane of the low bytes, and that of the high bytes, of its 16-bit words. Each word is first
    /// rotated left by a bit, which gives the exponent of a bf16 or f32 a byte of its own.
    pub(crate) const ROTATED: u8 = 1;
    /// The same, with no rotation.
    pub(crate) const HALVED: u8 = 2;
    /// A byte; a bit for each line, set unless the line is all that byte; and the plane of those lines.
    pub(crate) const RUNS: u8 = 3;
    /// The mean of each line, and the plane of the differences. Rows of gradients differ in scale.
    pub(crate) const CENTERED: u8 = 4;
    /// A number `n`; the low `n` bits of every byte; and the plane of the other bits.
    pub(crate) const STRIPPED: u8 = 5;
    /// A number `n`; the `2^n - 1` most frequent bytes; for each line `n` masks, with a bit each of
    /// every byte's code; and the plane of the bytes whose code is zero. Nested, this is a prefix code
    /// within about 0.1 bit of the entropy, in which no byte's place depends on the one before.
    pub(crate) const CODED: u8 = 6;
}

/// A frame that is not one of a chunk of that length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the compressed data is damaged")]
pub struct Damaged;
