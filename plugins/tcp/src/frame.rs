//! How a message lies in the stream: a header, and then its payload in pieces. The header and each
//! piece are followed by a CRC-32, since TCP's own checksum is weak and middleboxes recompute it.

use anyccl_plugin_api::abi::Completion;

use crate::wire::Id;

pub(crate) const CHECK_BYTES: usize = size_of::<Check>();
pub(crate) const HEADER_BYTES: usize = 16 + CHECK_BYTES;
/// A stream resumes only at the start of a piece, so one must fit a new socket's window.
pub(crate) const PIECE_BYTES: usize = 32 << 10;
/// A whole piece and its check.
pub(crate) const STRIDE: usize = PIECE_BYTES + CHECK_BYTES;
/// One system call moves about this many pieces, so that the kernel's copy and the checksum find
/// them in the same core's cache.
pub(crate) const PIECES_PER_CALL: usize = 8;

pub(crate) type Check = [u8; 4];

/// The payload's length and the tag, each 64 bits, and their check.
pub(crate) type Header = [u8; HEADER_BYTES];

/// One connection's checksum. It depends on the offset too, so intact bytes in the wrong place or
/// the wrong connection do not pass.
///
/// It is `None`, and every check is zero, on an encrypted connection, whose tags prove more.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Checksum(Option<u32>);

impl Checksum {
    pub(crate) fn new(id: &Id, is_encrypted: bool) -> Self {
        Self((!is_encrypted).then(|| crc32fast::hash(id)))
    }

    /// The check of `bytes`, which start at `offset` in the stream.
    pub(crate) fn of(self, offset: u64, bytes: &[u8]) -> Check {
        let Some(seed) = self.0 else {
            return [0; _];
        };
        let mut hasher = crc32fast::Hasher::new_with_initial(seed ^ offset as u32);
        hasher.update(bytes);
        hasher.finalize().to_le_bytes()
    }

    pub(crate) fn encode(self, offset: u64, message: Completion) -> Header {
        let fields = (u128::from(message.tag) << 64 | u128::from(message.bytes)).to_le_bytes();
        let mut header = [0; HEADER_BYTES];
        header[..16].copy_from_slice(&fields);
        header[16..].copy_from_slice(&self.of(offset, &fields));
        header
    }

    /// `None` means that the header is damaged.
    pub(crate) fn decode(self, offset: u64, header: &Header) -> Option<Completion> {
        let (fields, check) = header.split_first_chunk()?;
        let number = u128::from_le_bytes(*fields);
        (self.of(offset, fields) == check).then_some(Completion {
            tag: (number >> 64) as u64,
            bytes: number as u64,
        })
    }
}

pub(crate) fn piece_count(payload_bytes: usize) -> usize {
    payload_bytes.div_ceil(PIECE_BYTES)
}

/// How much of the stream a message takes.
pub(crate) fn stream_bytes(payload_bytes: usize) -> usize {
    HEADER_BYTES + payload_bytes + piece_count(payload_bytes) * CHECK_BYTES
}

/// Where a piece starts, in a message that starts at `start`.
pub(crate) fn piece_offset(start: u64, index: usize) -> u64 {
    start + (HEADER_BYTES + index * STRIDE) as u64
}

/// The stream of these tags and payloads, for tests to compare with.
#[cfg(test)]
pub(crate) fn reference(checksum: Checksum, messages: &[(u64, Vec<u8>)]) -> Vec<u8> {
    let mut stream = Vec::new();
    for (tag, payload) in messages {
        let fields = [payload.len() as u64, *tag].map(u64::to_le_bytes);
        for part in std::iter::once(fields.as_flattened()).chain(payload.chunks(32 << 10)) {
            let check = checksum.of(stream.len() as u64, part);
            stream.extend_from_slice(part);
            stream.extend(check);
        }
    }
    stream
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_check_holds_only_in_its_own_place_and_connection() {
        let check = |id, offset| Checksum::new(&[id; _], false).of(offset, &[0; 1000]);
        assert_ne!(check(1, 20), check(1, 20 + STRIDE as u64));
        assert_ne!(check(1, 20), check(2, 20));
    }
}
