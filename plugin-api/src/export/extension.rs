//! The extension tables. Each function is named in the export macros, after the semicolon.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::NonNull;

use super::argument::{Argument, Out};
use super::net::port;
use super::{drop_handle, entry, give, into_handle, poll, run};
use crate::abi::{
    Address, AddressTable, BusProperties, BusTable, ContextTable, CostTable, DeviceCosts,
    DeviceLimits, DeviceRange, Extension, FeatureTable, FenceTable, Float8Table, HostTable,
    IpcHandle, LaunchArguments, LimitTable, MemoryProperties, OneSidedTable, OptionTable,
    PathProperties, PathTable, PreparedTable, RegionTable, RegistrationTable, Relocation,
    RelocationTable, ResendTable, STATUS_OK, Status, Stream, Submission, Text,
    VendorSuspensionTable,
};
use crate::{
    Addresses, Bus, Context, Costs, Error, Features, Fence, Float8, Host, Limits, OneSided,
    Options, Paths, Prepared, Regions, Registration, Relocatable, Resends, VendorSuspension,
};

/// The table of [`Addresses`].
pub const fn addresses<D: Addresses>() -> AddressTable {
    extern "C" fn is_device_memory<D: Addresses>(address: u64) -> u32 {
        (poll(|| Ok(D::is_device_memory(address))) == STATUS_OK).into()
    }
    AddressTable {
        bytes: size_of::<AddressTable>(),
        is_device_memory: is_device_memory::<D>,
    }
}

/// The table of [`Bus`].
pub const fn bus<D: Bus>() -> BusTable {
    BusTable {
        bytes: size_of::<BusTable>(),
        peer_link: entry!(D: Bus, |device, id: &Text, out: Out<u32>| {
            give(out, || device.peer_link(id))
        }),
        describe: entry!(D: Bus, |device, out: Out<BusProperties>| give(out, || device.bus())),
    }
}

/// The table of [`Context`].
pub const fn context<D: Context>() -> ContextTable {
    unsafe extern "C" fn open<D: Context>(
        host: *const HostTable,
        ordinal: u32,
        native: *mut c_void,
        out: *mut *mut c_void,
    ) -> Status {
        // SAFETY: the core passes a valid table and a writable pointer.
        let (host, out) = unsafe { (Host::from_table(&*host), Out::from_raw(out)) };
        give(out, || {
            let native =
                NonNull::new(native).ok_or_else(|| Error::invalid("the context is null"))?;
            // SAFETY: the application has vouched for its context.
            unsafe { D::open_in(&host, ordinal, native) }.map(into_handle)
        })
    }
    ContextTable {
        bytes: size_of::<ContextTable>(),
        open: open::<D>,
    }
}

/// The table of [`Costs`].
pub const fn costs<D: Costs>() -> CostTable {
    CostTable {
        bytes: size_of::<CostTable>(),
        describe: entry!(D: Costs, |device, out: Out<DeviceCosts>| give(out, || device.costs())),
    }
}

/// The table of [`Limits`].
pub const fn limits<D: Limits>() -> LimitTable {
    LimitTable {
        bytes: size_of::<LimitTable>(),
        describe: entry!(D: Limits, |device, out: Out<DeviceLimits>| give(out, || device.limits())),
    }
}

/// The table of [`Fence`].
pub const fn fence<N: Fence>() -> FenceTable {
    FenceTable {
        bytes: size_of::<FenceTable>(),
        lend: entry!(N: Fence, |net, connection: &mut N::Connection, range: &DeviceRange| {
            // SAFETY: the core keeps the range until it has disconnected.
            run(|| unsafe { net.lend(connection, range) })
        }),
    }
}

/// The table of [`Float8`].
pub const fn float8<D: Float8>() -> Float8Table {
    Float8Table {
        bytes: size_of::<Float8Table>(),
        use_native: entry!(D: Float8, |device, out: Out<u32>| give(out, || device.use_native())),
    }
}

/// The table of [`Features`].
pub const fn features<D: Features>() -> FeatureTable {
    FeatureTable {
        bytes: size_of::<FeatureTable>(),
        flags: D::FLAGS,
    }
}

/// The table of [`OneSided`].
pub const fn one_sided<D: OneSided>() -> OneSidedTable {
    OneSidedTable {
        bytes: size_of::<OneSidedTable>(),
        serve: entry!(D: OneSided, |device, stream: Stream, mailbox: u64, health: u64, ticket: u64| {
            // SAFETY: the core passes a live stream, and keeps all that the call uses.
            run(|| unsafe { device.serve(stream, mailbox, health, ticket) })
        }),
    }
}

/// The table of [`Options`].
pub const fn options<P: Options>() -> OptionTable {
    OptionTable {
        bytes: size_of::<OptionTable>(),
        options: P::OPTIONS.as_ptr().cast(),
        option_count: P::OPTIONS.len(),
        aliases: P::ALIASES.as_ptr(),
        roles: P::ROLES,
    }
}

/// The table of [`Paths`].
pub const fn paths<N: Paths>() -> PathTable {
    PathTable {
        bytes: size_of::<PathTable>(),
        address_at: entry!(N: Paths, |
            net, listener: &mut N::Listener, index: u32, flags: u32, out: Out<Address>
        | {
            give(out, || net.address_at(listener, port(net, index)?, flags))
        }),
        steer: entry!(N: Paths, |net, connection: &mut N::Connection, address: &Address| {
            run(|| net.steer(connection, address))
        }),
        describe: entry!(N: Paths, |net, connection: &mut N::Connection, out: Out<PathProperties>| {
            give(out, || net.describe(connection))
        }),
    }
}

/// The table of [`Prepared`].
pub const fn prepared<D: Prepared>() -> PreparedTable {
    PreparedTable {
        bytes: size_of::<PreparedTable>(),
        prepare: entry!(D: Prepared, |device, submission: &Submission, first: *const u8,
                                      out: Out<*mut c_void>| {
            // SAFETY: the core passes a byte for each operand, of which there is at least one, and
            // a submission that keeps the rules of its types.
            give(out, || unsafe {
                let buffers = std::slice::from_raw_parts(first, submission.operand_count);
                device.prepare(submission, buffers).map(into_handle)
            })
        }),
        launch: entry!(D: Prepared, |device, stream: Stream, launch: &mut D::Launch,
                                     arguments: &LaunchArguments| {
            // SAFETY: the core passes a live stream, and shifts that give valid addresses.
            run(|| unsafe { device.launch_prepared(stream, launch, arguments) })
        }),
        release: drop_handle::<D::Launch>,
    }
}

/// The table of [`Regions`].
pub const fn regions<N: Regions>() -> RegionTable {
    RegionTable {
        bytes: size_of::<RegionTable>(),
    }
}

/// The table of [`Registration`].
pub const fn registration<D: Registration>() -> RegistrationTable {
    RegistrationTable {
        bytes: size_of::<RegistrationTable>(),
        identify: entry!(D: Registration, |
            device, address: u64, bytes: u64, out: Out<MemoryProperties>
        | {
            give(out, || device.identify(address, bytes))
        }),
        export_memory: entry!(D: Registration, |
            device, address: u64, handle: Out<IpcHandle>, offset: Out<u64>
        | {
            give(offset, || {
                let (named, offset) = device.export_memory(address)?;
                handle.write(named);
                Ok(offset)
            })
        }),
    }
}

/// The table of [`Relocatable`].
pub const fn relocation<D: Relocatable>() -> RelocationTable {
    RelocationTable {
        bytes: size_of::<RelocationTable>(),
        launch: entry!(D: Relocatable, |device, stream: Stream, submission: &Submission,
                                        first: *const Relocation, count: usize| {
            // SAFETY: the core passes that many relocations, a live stream, and a submission that
            // keeps the rules of its types.
            run(|| unsafe {
                let relocations = std::slice::from_raw_parts(first, count);
                device.launch_relocatable(stream, submission, relocations)
            })
        }),
    }
}

/// The table of [`Resends`].
pub const fn resends<N: Resends>() -> ResendTable {
    ResendTable {
        bytes: size_of::<ResendTable>(),
        resent_bytes: entry!(N: Resends, |net, connection: &mut N::Connection, out: Out<u64>| {
            give(out, || net.resent_bytes(connection))
        }),
    }
}

/// The table of [`VendorSuspension`].
pub const fn vendor_suspension<D: VendorSuspension>() -> VendorSuspensionTable {
    unsafe extern "C" fn suspend<D: VendorSuspension>(communicator: *mut c_void) -> Status {
        // SAFETY: the core passes what `join` made.
        run(|| D::suspend(unsafe { &*communicator.cast() }))
    }
    unsafe extern "C" fn resume<D: VendorSuspension>(communicator: *mut c_void) -> Status {
        // SAFETY: the core passes what `join` made.
        run(|| D::resume(unsafe { &*communicator.cast() }))
    }
    VendorSuspensionTable {
        bytes: size_of::<VendorSuspensionTable>(),
        suspend: suspend::<D>,
        resume: resume::<D>,
    }
}

/// `table`, if it is the one that is asked for.
///
/// # Safety
///
/// `name` must be terminated.
pub unsafe fn offer<T: Extension>(
    table: &'static T,
    name: *const c_char,
    version: u32,
) -> Option<*const c_void> {
    // SAFETY: the name is terminated, and is not kept.
    let is_asked = version == T::VERSION && unsafe { CStr::from_ptr(name) } == T::NAME;
    is_asked.then(|| std::ptr::from_ref(table).cast())
}
