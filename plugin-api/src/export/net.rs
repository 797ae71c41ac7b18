//! The tables of a [`Net`].

use std::ffi::c_void;
use std::ptr::{NonNull, null};

use super::{drop_handle, entry, give, into_handle, poll};
use crate::abi::*;
use crate::{Direct, Error, Host, Mapping, Messages, Net, Result};

type Handle = *mut c_void;

/// The required table, with no capabilities.
pub const fn table<N: Net>() -> NetTable {
    NetTable {
        open: open::<N>,
        close: drop_handle::<N>,
        port_count: entry!(N: Net, |net, out: *mut u32| give(out, || Ok(net.ports().len() as u32))),
        port_properties: entry!(N: Net, |net, index: u32, out: *mut PortProperties| {
            give(out, || Ok(net.ports()[port(net, index)?]))
        }),
        listen: entry!(N: Net, |
            net, index: u32, credentials: *const Credentials, address: *mut Address,
            out: *mut Handle
        | {
            give(out, || {
                let (listener, bound) = net.listen(port(net, index)?, &*credentials)?;
                address.write(bound);
                Ok(into_handle(listener))
            })
        }),
        unlisten: release::<N::Listener>,
        connect: entry!(N: Net, |
            net, index: u32, credentials: *const Credentials, address: *const Address,
            greeting: *const Greeting, out: *mut Handle
        | {
            give(out, || {
                let port = port(net, index)?;
                net.connect(port, &*credentials, &*address, &*greeting).map(into_handle)
            })
        }),
        established: entry!(N: Net, |net, connection: Handle| {
            poll(|| net.established(&mut *connection.cast()))
        }),
        accept: entry!(N: Net, |net, listener: Handle, greeting: *mut Greeting, out: *mut Handle| {
            poll(|| {
                let Some((connection, received)) = net.accept(&mut *listener.cast())? else {
                    return Ok(false);
                };
                greeting.write(received);
                out.write(into_handle(connection));
                Ok(true)
            })
        }),
        disconnect: release::<N::Connection>,
        messages: null(),
        mapping: null(),
        direct: null(),
    }
}

/// The table of [`Messages`].
pub const fn messages<N: Messages>() -> MessageTable {
    MessageTable {
        takes_unregistered: N::TAKES_UNREGISTERED as u32,
        register_memory: entry!(N: Messages, |
            net, connection: Handle, data: Handle, bytes: u64, out: *mut Handle
        | {
            give(out, || {
                let region = net.register_memory(&mut *connection.cast(), memory(data, bytes));
                region.map(into_handle)
            })
        }),
        deregister_memory: release::<N::Region>,
        isend: entry!(N: Messages, |
            net, connection: Handle, data: *const c_void, bytes: u64, region: Handle, tag: u64
        | {
            let message = memory(data.cast_mut(), bytes);
            let region = region.cast::<N::Region>().as_ref();
            poll(|| net.isend(&mut *connection.cast(), message, region, tag))
        }),
        irecv: entry!(N: Messages, |
            net, connection: Handle, data: Handle, capacity: u64, region: Handle
        | {
            let region = region.cast::<N::Region>().as_ref();
            poll(|| net.irecv(&mut *connection.cast(), memory(data, capacity), region))
        }),
        test: entry!(N: Messages, |
            net, connection: Handle, completions: *mut Completion, capacity: usize, out: *mut usize
        | {
            completions.write_bytes(0, capacity);
            let completions = std::slice::from_raw_parts_mut(completions, capacity);
            give(out, || net.test(&mut *connection.cast(), completions))
        }),
        drained: entry!(N: Messages, |net, connection: Handle| {
            poll(|| net.drained(&mut *connection.cast()))
        }),
        wakeup: entry!(N: Messages, |net, connection: Handle, out: *mut Wakeup| {
            give(out, || net.wakeup(&mut *connection.cast()))
        }),
    }
}

/// The table of [`Direct`].
pub const fn direct<N: Direct>() -> DirectTable {
    DirectTable {
        register_device: entry!(N: Direct, |
            net, connection: Handle, range: *const DeviceRange, out: *mut Handle
        | {
            give(out, || net.register_device(&mut *connection.cast(), &*range).map(into_handle))
        }),
        flush: entry!(N: Direct, |net, connection: Handle, data: Handle, bytes: u64, region: Handle| {
            poll(|| net.flush(&mut *connection.cast(), memory(data, bytes), &*region.cast()))
        }),
    }
}

/// The table of [`Mapping`].
pub const fn mapping<N: Mapping>() -> MappingTable {
    MappingTable {
        map: entry!(N: Mapping, |net, connection: Handle, bytes: u64, out: *mut Handle| {
            poll(|| {
                let memory = net.map(&mut *connection.cast(), bytes as usize)?;
                Ok(memory.map(|memory| out.write(memory.as_ptr().cast())).is_some())
            })
        }),
    }
}

unsafe extern "C" fn open<N: Net>(host: *const HostTable, out: *mut Handle) -> Status {
    // SAFETY: the core passes a valid table and a writable pointer.
    unsafe { give(out, || N::open(&Host::from_table(&*host)).map(into_handle)) }
}

unsafe extern "C" fn release<T>(_context: Handle, handle: Handle) {
    // SAFETY: the core releases each handle once, through the entry of its type.
    unsafe { drop_handle::<T>(handle) }
}

fn port(net: &impl Net, index: u32) -> Result<usize> {
    let count = net.ports().len();
    if index as usize >= count {
        return Err(Error::invalid(format!(
            "no port {index}: there are {count}"
        )));
    }
    Ok(index as usize)
}

/// An empty message may have a null pointer.
fn memory(data: Handle, bytes: u64) -> NonNull<[u8]> {
    let start = NonNull::new(data.cast()).unwrap_or(NonNull::dangling());
    NonNull::slice_from_raw_parts(start, bytes as usize)
}
