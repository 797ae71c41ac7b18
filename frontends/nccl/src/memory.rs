//! Allocation and registration.

use std::collections::BTreeMap;

use anyccl::{Buffer, Error, Result};
use parking_lot::Mutex;

use crate::argument::{Address, Out};
use crate::handle::Handle;
use crate::runtime;

pub fn alloc(out: &Out<Address>, bytes: usize) -> Result<()> {
    out.set("ptr", 0)?;
    if bytes == 0 {
        return Ok(());
    }
    let buffer = runtime()?.default_device()?.alloc::<u8>(bytes)?;
    let address = buffer.address() as Address;
    ALLOCATED.lock().insert(address, buffer);
    out.set("ptr", address)
}

pub fn free(address: Address) -> Result<()> {
    // Freeing may wait for the device, so it happens after the lock is gone.
    let buffer = ALLOCATED.lock().remove(&address);
    if buffer.is_none() && address != 0 {
        return Err(Error::argument(format!(
            "{address:#x} is not from ncclMemAlloc, or has been freed"
        )));
    }
    Ok(())
}

/// Every buffer works unregistered. As NCCL does when it has no use for a registration, this
/// succeeds with a null handle.
pub fn register(comm: Handle, buffer: Address, bytes: usize, out: &Out<Address>) -> Result<()> {
    comm.find()?;
    if buffer == 0 && bytes != 0 {
        return Err(Error::argument("buff is NULL"));
    }
    out.set("the place for the handle", 0)
}

/// This works on a failed communicator too: PyTorch deregisters before it aborts.
pub fn deregister(comm: Handle, registration: Address) -> Result<()> {
    comm.find()?;
    if registration != 0 {
        return Err(Error::argument(format!(
            "{registration:#x} is not a registration of this communicator"
        )));
    }
    Ok(())
}

static ALLOCATED: Mutex<BTreeMap<Address, Buffer<u8>>> = Mutex::new(BTreeMap::new());
