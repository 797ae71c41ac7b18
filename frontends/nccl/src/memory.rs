//! Allocation and registration.

use std::collections::BTreeMap;

use anyccl::{Buffer, Communicator, Error, Registration, Result};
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
    let Some(buffer) = ALLOCATED.lock().remove(&address) else {
        let message = format!("{address:#x} is not from ncclMemAlloc, or has been freed");
        return (address == 0).then_some(()).ok_or(Error::argument(message));
    };
    let is_within = |entry: &Registered| (address..address + buffer.len()).contains(&entry.address);
    let mut all = REGISTERED.lock();
    let within = all.entries.values_mut().filter(|entry| is_within(entry));
    let ended = Vec::from_iter(within.map(|entry| entry.registration.take()));
    (all.entries).retain(|_, entry| entry.is_named || entry.registration.is_some());
    drop((all, ended));
    Ok(())
}

pub fn register(comm: Handle, buffer: Address, bytes: usize, out: &Out<Address>) -> Result<()> {
    out.set("the place for the handle", 0)?;
    out.set("the place for the handle", add(comm, buffer, bytes, true)?)
}

/// The window is null, which tells PyTorch that there is no symmetric memory. So only `free` can end
/// the registration, and other memory gets none.
pub fn register_window(
    comm: Handle,
    buffer: Address,
    bytes: usize,
    out: &Out<Address>,
) -> Result<()> {
    out.set("the place for the handle", 0)?;
    let holds =
        |(start, ours): (&Address, &Buffer<u8>)| buffer.saturating_add(bytes) <= start + ours.len();
    let is_ours = ALLOCATED
        .lock()
        .range(..=buffer)
        .next_back()
        .is_some_and(holds);
    match is_ours || buffer == 0 {
        true => add(comm, buffer, bytes, false).map(drop),
        false => comm.find().map(drop),
    }
}

/// This works on a failed communicator too: PyTorch deregisters before it aborts.
pub fn deregister(comm: Handle, handle: Address) -> Result<()> {
    comm.find()?;
    let mut all = REGISTERED.lock();
    let is_known = |entry: &Registered| entry.is_named && entry.comm == comm;
    if handle != 0 && !all.entries.get(&handle).is_some_and(is_known) {
        return Err(Error::argument(format!(
            "{handle:#x} is not a registration of this communicator"
        )));
    }
    let ended = all.entries.remove(&handle);
    drop((all, ended));
    Ok(())
}

/// Returns the handle. As in NCCL, that is null if there is no use for a registration.
fn add(comm: Handle, address: Address, bytes: usize, is_named: bool) -> Result<Address> {
    let joined = comm.find()?.comm.query(Communicator::clone);
    if address == 0 && bytes != 0 {
        return Err(Error::argument("buff is NULL"));
    }
    let (Ok(core), 1..) = (joined, bytes) else {
        return Ok(0);
    };
    // SAFETY: NCCL too asks that the memory stays until it is deregistered.
    let registration = Some(unsafe { core.register_raw(address as u64, bytes as u64) }?);
    let all = &mut *REGISTERED.lock();
    all.entries.retain(|_, entry| entry.comm.find().is_ok());
    all.count += 1;
    let entry = Registered {
        comm,
        address,
        is_named,
        registration,
    };
    all.entries.insert(all.count, entry);
    Ok(all.count)
}

struct Registered {
    comm: Handle,
    address: Address,
    /// Whether the program was given its handle.
    is_named: bool,
    /// `None` once the memory is freed.
    registration: Option<Registration>,
}

struct Registrations {
    /// How many there have been.
    count: Address,
    /// By handle.
    entries: BTreeMap<Address, Registered>,
}

static ALLOCATED: Mutex<BTreeMap<Address, Buffer<u8>>> = Mutex::new(BTreeMap::new());
static REGISTERED: Mutex<Registrations> = Mutex::new(Registrations {
    count: 0,
    entries: BTreeMap::new(),
});
