//! Allocation and registration.

use std::collections::BTreeMap;

use anyccl::{Buffer, Communicator, Error, Registration, Result, Window, WindowId};
use parking_lot::Mutex;

use crate::argument::{Address, Out};
use crate::handle::Handle;

pub fn alloc(out: &Out<Address>, bytes: usize) -> Result<()> {
    out.set("ptr", 0)?;
    if bytes == 0 {
        return Ok(());
    }
    let buffer = crate::device::current()?.alloc::<u8>(bytes)?;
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
    let ended = Vec::from_iter(within.map(|entry| entry.held.take()));
    drop((all, ended));
    Ok(())
}

pub fn register(comm: Handle, buffer: Address, bytes: usize, out: &Out<Address>) -> Result<()> {
    add(comm, buffer, bytes, out, |core| {
        // SAFETY: NCCL too asks that the memory stays until it is deregistered.
        let register = || unsafe { core.register_raw(buffer as u64, bytes as u64) };
        (bytes > 0).then(|| register().map(Held::Buffer))
    })
}

/// As in NCCL, the window is null if the communicator has no one-sided calls.
pub fn register_window(
    comm: Handle,
    buffer: Address,
    bytes: usize,
    out: &Out<Address>,
) -> Result<()> {
    out.set("the place for the handle", 0)?;
    // A window that only the other ranks count would give all later ones other numbers.
    comm.find()?.comm.query(|_| ())?;
    add(comm, buffer, bytes, out, |core| {
        // SAFETY: NCCL too asks that the memory stays until it is deregistered, and lets puts write
        // there at any time.
        let register = |()| unsafe { core.window(buffer as u64, bytes as u64) };
        let made = core.check_one_sided().ok().map(register)?;
        Some(made.map(Held::Window))
    })
}

/// The window behind a handle, and its address on this rank.
pub fn window(comm: Handle, handle: Address) -> Result<(WindowId, Address)> {
    let all = REGISTERED.lock();
    let entry = all.entries.get(&handle).filter(|entry| entry.comm == comm);
    match entry.map(|entry| (&entry.held, entry.address)) {
        Some((Some(Held::Window(window)), address)) => Ok((window.id(), address)),
        _ => Err(Error::argument(format!(
            "{handle:#x} is not a window of this communicator, or its memory has been freed"
        ))),
    }
}

pub fn user_pointer(comm: Handle, handle: Address, out: &Out<Address>) -> Result<()> {
    out.set("outUserPtr", 0)?;
    match comm.find()?.comm.query(Communicator::check_one_sided)? {
        Ok(()) => out.set("outUserPtr", window(comm, handle)?.1),
        Err(_) => Ok(()),
    }
}

/// This works on a failed communicator too: PyTorch deregisters before it aborts.
pub fn deregister(comm: Handle, handle: Address) -> Result<()> {
    comm.find()?;
    let mut all = REGISTERED.lock();
    let is_known = |entry: &Registered| entry.comm == comm;
    if handle != 0 && !all.entries.get(&handle).is_some_and(is_known) {
        return Err(Error::argument(format!(
            "{handle:#x} is not a registration of this communicator"
        )));
    }
    let ended = all.entries.remove(&handle);
    drop((all, ended));
    Ok(())
}

/// Gives a handle for what `make` registers. As in NCCL, that is null if it has no use for the memory.
fn add(
    comm: Handle,
    address: Address,
    bytes: usize,
    out: &Out<Address>,
    make: impl FnOnce(&Communicator) -> Option<Result<Held>>,
) -> Result<()> {
    out.set("the place for the handle", 0)?;
    let joined = comm.find()?.comm.query(Communicator::clone);
    if address == 0 && bytes != 0 {
        return Err(Error::argument("buff is NULL"));
    }
    let held @ Some(_) = joined.ok().and_then(|core| make(&core)).transpose()? else {
        return Ok(());
    };
    let all = &mut *REGISTERED.lock();
    all.entries.retain(|_, entry| entry.comm.find().is_ok());
    all.count += 1;
    let entry = Registered {
        comm,
        address,
        held,
    };
    all.entries.insert(all.count, entry);
    out.set("the place for the handle", all.count)
}

struct Registered {
    comm: Handle,
    address: Address,
    /// `None` once the memory is freed.
    held: Option<Held>,
}

enum Held {
    Buffer(#[expect(dead_code, reason = "dropping it deregisters")] Registration),
    Window(Window),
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
