//! Where compression enters a link: between a slot and the connection.

use anyccl_host::{Connection, Result};

/// Turns one pumped end's chunks into shorter *frames*, or back. A message that is shorter than its
/// tag says is a frame, so each producer decides by itself, chunk by chunk.
pub trait Compressor: Send {
    /// Gives the length of the frame that it has left at the front of the slot, or `None` if the chunk
    /// is to be sent as it is.
    fn compress(&mut self, chunk: Outgoing<'_>, connection: &mut Connection) -> Option<usize>;

    /// Replaces the frame at the front of `chunk` by the chunk, which fills it.
    fn restore(&mut self, chunk: &mut [u8], frame_bytes: usize) -> Result<()>;
}

/// A chunk that is about to be sent.
pub struct Outgoing<'a> {
    /// Its place in the ring, which is as long as the chunk.
    pub slot: &'a mut [u8],
    /// Its bytes, if they lie in the caller's buffer and not in the slot.
    pub lent: Option<&'a [u8]>,
    /// Whether the wire has no other chunk to carry meanwhile.
    pub is_alone: bool,
}
