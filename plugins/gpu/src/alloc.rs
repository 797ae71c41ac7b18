//! Allocations, with errors that say what was asked for.

use anyccl_plugin_api::abi::{Allocation, MemoryKind};
use anyccl_plugin_api::{Error, Result};

use crate::runtime::Memory;

pub(crate) fn alloc(entered: &impl Memory, kind: MemoryKind, bytes: u64) -> Result<Allocation> {
    let address = entered.alloc(kind, bytes as usize);
    let device = address.map_err(|error| cannot_allocate(kind, bytes, error))?;
    Ok(Allocation {
        device,
        host: if kind == MemoryKind::Host { device } else { 0 },
        bytes,
    })
}

pub(crate) fn cannot_allocate(kind: MemoryKind, bytes: u64, error: Error) -> Error {
    let what = match kind {
        MemoryKind::Device => "GPU",
        MemoryKind::Host => "pinned host",
    };
    Error::failed(format!(
        "cannot allocate {bytes} bytes of {what} memory: {error}"
    ))
}
