//! Cuts rings out of shared device memory, which GPU runtimes hand out only in large blocks.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyccl_memory::Arena;
use anyccl_plugin_api::abi::{IPC_HANDLE_BYTES, IpcHandle};
use anyccl_scheduler::Block;

use crate::Result;

/// A slab is a multiple of this, so that the limit counts all that a runtime takes for it.
const SLAB_BYTES: u64 = 2 << 20;
/// A NIC pins device memory in pages of this size, so no two rings share one.
const ALIGNMENT: u64 = 64 << 10;

/// The shared memory between this rank and one user: a peer, or a port. A range is never handed
/// out twice, since the user may outlive it here, and a slab is freed with its last range.
#[derive(Default)]
pub(super) struct Slabs {
    /// The slab with the most room, and where that starts.
    open: Option<(Block, Location)>,
    attached: HashMap<[u8; IPC_HANDLE_BYTES], Block>,
}

/// Tells another rank where a range lies.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Location {
    slab: IpcHandle,
    offset: u64,
}

impl Slabs {
    /// Device memory that another rank can attach.
    pub fn share(&mut self, arena: &Arena, bytes: u64) -> Result<(Block, Location)> {
        let taken = bytes.next_multiple_of(ALIGNMENT);
        let (slab, location) = match self.open.take_if(|open| room(open) >= taken) {
            Some(open) => open,
            None => {
                let (block, slab) = arena.share(taken.next_multiple_of(SLAB_BYTES))?;
                (block, Location { slab, offset: 0 })
            }
        };
        let range = slab.part(location.offset, bytes);
        let offset = location.offset + taken;
        let rest = (slab, Location { offset, ..location });
        self.open = self.open.take().into_iter().chain([rest]).max_by_key(room);
        Ok((range, location))
    }

    /// A range that another rank has shared. Each slab is attached once.
    pub fn attach(&mut self, arena: &Arena, location: &Location, bytes: u64) -> Result<Block> {
        let slab = match self.attached.entry(location.slab.bytes) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(arena.attach(&location.slab)?),
        };
        Ok(slab.part(location.offset, bytes))
    }
}

fn room((slab, next): &(Block, Location)) -> u64 {
    slab.allocation.bytes - next.offset
}
