//! The tables of a [`Net`].

use std::ffi::c_void;
use std::ptr::{NonNull, null};

use super::argument::{Argument, Out};
use super::{drop_handle, entry, give, into_handle, poll};
use crate::abi::*;
use crate::{Direct, Error, Host, Mapping, Messages, Net, Result};

type Handle = *mut c_void;

/// The required table, with no capabilities.
pub const fn table<N: Net>() -> NetTable {
    NetTable {
        open: open::<N>,
        close: drop_handle::<N>,
        port_count: entry!(N: Net, |net, out: Out<u32>| give(out, || Ok(net.ports().len() as u32))),
        port_properties: entry!(N: Net, |net, index: u32, out: Out<PortProperties>| {
            give(out, || Ok(net.ports()[port(net, index)?]))
        }),
        listen: entry!(N: Net, |
            net, index: u32, credentials: &Credentials, address: Out<Address>,
            out: Out<Handle>
        | {
            give(out, || {
                let (listener, bound) = net.listen(port(net, index)?, credentials)?;
                address.write(bound);
                Ok(into_handle(listener))
            })
        }),
        unlisten: release::<N::Listener>,
        connect: entry!(N: Net, |
            net, index: u32, credentials: &Credentials, address: &Address,
            greeting: &Greeting, out: Out<Handle>
        | {
            give(out, || {
                let port = port(net, index)?;
                net.connect(port, credentials, address, greeting).map(into_handle)
            })
        }),
        established: entry!(N: Net, |net, connection: &mut N::Connection| {
            poll(|| net.established(connection))
        }),
        accept: entry!(N: Net, |
            net, listener: &mut N::Listener, greeting: Out<Greeting>, out: Out<Handle>
        | {
            poll(|| {
                let Some((connection, received)) = net.accept(listener)? else {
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
            net, connection: &mut N::Connection, data: Handle, bytes: u64, out: Out<Handle>
        | {
            // SAFETY: the core keeps the memory until it deregisters the region.
            let mut register = || unsafe { net.register_memory(connection, memory(data, bytes)) };
            give(out, || register().map(into_handle))
        }),
        deregister_memory: release::<N::Region>,
        isend: entry!(N: Messages, |
            net, connection: &mut N::Connection, data: *const c_void, bytes: u64,
            region: Option<&N::Region>, tag: u64
        | {
            let message = memory(data.cast_mut(), bytes);
            // SAFETY: the core leaves the message unchanged until `test` reports it.
            poll(|| unsafe { net.isend(connection, message, region, tag) })
        }),
        irecv: entry!(N: Messages, |
            net, connection: &mut N::Connection, data: Handle, capacity: u64,
            region: Option<&N::Region>
        | {
            // SAFETY: the core leaves the buffer alone until `test` reports it.
            poll(|| unsafe { net.irecv(connection, memory(data, capacity), region) })
        }),
        test: entry!(N: Messages, |
            net, connection: &mut N::Connection, completions: *mut Completion, capacity: usize,
            out: Out<usize>
        | {
            // SAFETY: the core passes room for that many, and zeros are a valid `Completion`.
            let completions = unsafe {
                completions.write_bytes(0, capacity);
                std::slice::from_raw_parts_mut(completions, capacity)
            };
            give(out, || net.test(connection, completions))
        }),
        drained: entry!(N: Messages, |net, connection: &mut N::Connection| {
            poll(|| net.drained(connection))
        }),
        wakeup: entry!(N: Messages, |net, connection: &mut N::Connection, out: Out<Wakeup>| {
            give(out, || net.wakeup(connection))
        }),
    }
}

/// The table of [`Direct`].
pub const fn direct<N: Direct>() -> DirectTable {
    DirectTable {
        register_device: entry!(N: Direct, |
            net, connection: &mut N::Connection, range: &DeviceRange, out: Out<Handle>
        | {
            // SAFETY: the core keeps the range until it deregisters the region.
            give(out, || unsafe { net.register_device(connection, range) }.map(into_handle))
        }),
        flush: entry!(N: Direct, |
            net, connection: &mut N::Connection, data: Handle, bytes: u64,
            region: Option<&N::Region>
        | {
            let region = region.ok_or_else(|| Error::invalid("a flush needs a region"));
            // SAFETY: the core flushes only a message that it has received into that region.
            poll(|| unsafe { net.flush(connection, memory(data, bytes), region?) })
        }),
    }
}

/// The table of [`Mapping`].
pub const fn mapping<N: Mapping>() -> MappingTable {
    MappingTable {
        map: entry!(N: Mapping, |
            net, connection: &mut N::Connection, bytes: u64, out: Out<Handle>
        | {
            poll(|| {
                let memory = net.map(connection, bytes as usize)?;
                Ok(memory.map(|memory| out.write(memory.as_ptr().cast())).is_some())
            })
        }),
    }
}

unsafe extern "C" fn open<N: Net>(host: *const HostTable, out: *mut Handle) -> Status {
    // SAFETY: the core passes a valid table and a writable pointer.
    let (host, out) = unsafe { (Host::from_table(&*host), Out::from_raw(out)) };
    give(out, || N::open(&host).map(into_handle))
}

unsafe extern "C" fn release<T>(_context: Handle, handle: Handle) {
    // SAFETY: the core releases each handle once, through the entry of its type.
    unsafe { drop_handle::<T>(handle) }
}

pub(super) fn port(net: &impl Net, index: u32) -> Result<usize> {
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
