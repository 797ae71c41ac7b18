//! Device memory shared between ranks: by address within a process, where a runtime refuses its
//! own handles, and by IPC handle between processes.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use anyccl_plugin_api::abi::{
    BusProperties, IPC_HANDLE_BYTES, IpcHandle, MEMORY_IS_COHERENT, MemoryKind, MemoryProperties,
    PEER_LINK_NONE, Text,
};
use anyccl_plugin_api::{Bus, Error, Ipc, Registration, Result};
use bytemuck::{Pod, Zeroable, cast};

use crate::gpu::{Gpu, Shared};
use crate::{Context, Exported, Extent, GpuDevice, Memory, cannot_allocate};

/// Runtimes pack smaller allocations into blocks of this size, and a handle opens a whole block.
const BLOCK_BYTES: u64 = 2 << 20;

/// What an [`IpcHandle`] of ours holds.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Contents {
    exported: Exported,
    /// In the sharing process.
    address: u64,
    /// Random, to tell that process from another that has the same address.
    nonce: u64,
    unused: [u8; IPC_HANDLE_BYTES - size_of::<Exported>() - 16],
}

impl<C: Context> Bus for GpuDevice<C> {
    fn peer_link(&self, id: &Text) -> Result<u32> {
        self.gpu.context.peer_link(&id.to_string())
    }

    fn bus(&self) -> Result<BusProperties> {
        self.gpu.context.bus()
    }
}

impl<C: Context> Ipc for GpuDevice<C> {
    fn reaches(&self, id: &Text) -> Result<bool> {
        Ok(self.peer_link(id)? != PEER_LINK_NONE)
    }

    fn share(&self, bytes: u64) -> Result<(u64, IpcHandle)> {
        let entered = self.enter()?;
        let bytes = bytes.checked_next_multiple_of(BLOCK_BYTES).unwrap_or(bytes);
        let address = entered.alloc_shared(bytes as usize);
        let address = address.map_err(|error| cannot_allocate(MemoryKind::Device, bytes, error))?;
        let exported = entered.export(address).map_err(|error| {
            // SAFETY: the memory is ours and unused.
            let _ = unsafe { entered.free(MemoryKind::Device, address) };
            Error::unsupported(error)
        })?;

        let handle = handle(exported, address);
        let shared = Shared {
            handle,
            owner: self.gpu.clone(),
            references: 1,
        };
        C::registry().shared.lock().insert(address, shared);
        Ok((address, handle))
    }

    fn attach(&self, handle: &IpcHandle) -> Result<u64> {
        let attached = match reference::<C>(handle) {
            Some((address, owner)) => {
                let reached = self.gpu.context.reach(&owner.context);
                reached.map(|()| address).inspect_err(|_| {
                    // SAFETY: nothing has used the reference.
                    let _ = unsafe { self.release(address) };
                })
            }
            None => {
                let Contents { exported, .. } = cast(handle.bytes);
                self.enter().and_then(|entered| entered.import(&exported))
            }
        };
        attached.map_err(|error| {
            Error::failed(format!(
                "cannot attach another rank's GPU memory: {error}; NCCL_P2P_DISABLE=1 does without"
            ))
        })
    }

    unsafe fn release(&self, address: u64) -> Result<()> {
        let mut all = C::registry().shared.lock();
        let Some(shared) = all.get_mut(&address) else {
            drop(all);
            // SAFETY: this process did not share the address, so `import` gave it, and no work uses
            // it any more.
            return unsafe { self.enter()?.close(address) };
        };
        shared.references -= 1;
        if shared.references > 0 {
            return Ok(());
        }
        let owner = shared.owner.clone();
        all.remove(&address);
        // The device may be waiting for a rank that needs the lock.
        drop(all);
        // SAFETY: this process has no reference left, and the core has waited for the others' reads.
        unsafe { owner.context.enter()?.free(MemoryKind::Device, address) }
    }
}

impl<C: Context> Registration for GpuDevice<C> {
    fn identify(&self, address: u64, bytes: u64) -> Result<MemoryProperties> {
        Ok(MemoryProperties {
            allocation: self.extent(address, bytes)?.id,
            flags: u32::from(self.gpu.context.is_coherent()) * MEMORY_IS_COHERENT,
        })
    }

    fn export_memory(&self, address: u64) -> Result<(IpcHandle, u64)> {
        let start = self.extent(address, 1)?.start;
        Ok((handle(self.enter()?.export(start)?, start), address - start))
    }
}

impl<C: Context> GpuDevice<C> {
    fn extent(&self, address: u64, bytes: u64) -> Result<Extent> {
        let holds = |found: &Extent| address.saturating_add(bytes) <= found.start + found.bytes;
        let found = self.enter()?.extent(address)?.filter(holds);
        found.ok_or_else(|| {
            Error::invalid(format!(
                "{bytes} bytes at {address:#x} are not within one allocation in this GPU's memory"
            ))
        })
    }
}

fn handle(exported: Exported, address: u64) -> IpcHandle {
    let bytes = cast(Contents {
        exported,
        address,
        nonce: RandomState::new().hash_one(std::process::id()),
        unused: [0; _],
    });
    IpcHandle { bytes }
}

/// Takes a reference to the memory, if it is this process that shared it.
fn reference<C: Context>(handle: &IpcHandle) -> Option<(u64, Arc<Gpu<C>>)> {
    let Contents { address, .. } = cast(handle.bytes);
    let mut all = C::registry().shared.lock();
    let shared = all.get_mut(&address)?;
    if shared.handle.bytes != handle.bytes {
        return None;
    }
    shared.references += 1;
    Some((address, shared.owner.clone()))
}
