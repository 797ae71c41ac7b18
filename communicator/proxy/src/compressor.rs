//! Where compression enters a link: between a slot and the connection.

use std::ptr::NonNull;

use anyccl_host::{Connection, Result};

/// Turns one pumped end's chunks into shorter *frames*, or back. A message that is shorter than its
/// tag says is a frame, so each producer decides by itself, chunk by chunk.
pub trait Compressor: Send {
    /// Starts to put a chunk's frame at the front of its slot, unless the chunk is to be sent as it
    /// is. `lent` has the chunk's bytes if they are not in the slot. `is_alone` says that the wire
    /// has no other chunk to carry meanwhile.
    ///
    /// # Safety
    ///
    /// Until the coding is dropped, it may use the slot alone, and read what is lent.
    unsafe fn compress(
        &mut self,
        slot: NonNull<[u8]>,
        lent: Option<NonNull<[u8]>>,
        is_alone: bool,
        connection: &mut Connection,
    ) -> Option<Box<dyn Coding>>;

    /// Starts to replace the frame at the front of `slot` by the chunk, which fills it.
    ///
    /// # Safety
    ///
    /// Until the coding is dropped, it may use the slot alone.
    unsafe fn restore(
        &mut self,
        slot: NonNull<[u8]>,
        frame_bytes: usize,
        is_alone: bool,
    ) -> Box<dyn Coding>;
}

/// Work on one slot, which another thread may do. Dropping it cancels the work, or waits for it.
pub trait Coding: Send {
    /// Once the work is done, gives the length of the frame that it has made, if any.
    fn poll(&mut self) -> Option<Result<Option<usize>>>;
}
