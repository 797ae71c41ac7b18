use std::ffi::{CStr, c_void};

use super::{DeviceRange, Extension, Status, Text};

/// The device cannot use the other's memory.
pub const PEER_LINK_NONE: u32 = 0;
/// It can, over PCIe. The core does so only within `NCCL_P2P_LEVEL`.
pub const PEER_LINK_PCI: u32 = 1;
/// It can, over a link of their own, such as NVLink or xGMI.
pub const PEER_LINK_FABRIC: u32 = 2;

/// The device has a coherent link to its processor, whose NICs are as good as those of a PCIe switch.
pub const BUS_COHERENT: u32 = 1;
/// A read does not flush what a NIC has written with relaxed ordering. It takes a strictly ordered write.
pub const BUS_FLUSHES_BY_WRITE: u32 = 2;

/// What a NIC's access to a device's memory takes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BusProperties {
    /// `BUS_*` bits. The core ignores those that it does not know.
    pub flags: u32,
    /// Zero, or the host address of a 32-bit register that lives as long as the context. Any thread
    /// stores one to it before a NIC reads what the device has written, and after a NIC has written.
    pub flush_register: u64,
}

/// The extension `bus`, version 1: how a device is joined to other devices and to NICs. Without it,
/// `IpcTable::reaches` alone says which peers it uses, at any distance.
#[repr(C)]
#[derive(Debug)]
pub struct BusTable {
    /// The size of this table.
    pub bytes: usize,
    /// Gives the `PEER_LINK_*` to another device of this plugin and host, by its `id`. That device
    /// may be hidden from this process. The core tries to attach its memory before relying on it.
    pub peer_link:
        unsafe extern "C" fn(context: *mut c_void, id: *const Text, link: *mut u32) -> Status,
    /// Describes the device's side of the bus.
    pub describe:
        unsafe extern "C" fn(context: *mut c_void, properties: *mut BusProperties) -> Status,
}

// SAFETY: it is `#[repr(C)]`, starts with its size, and has a name of its own.
unsafe impl Extension for BusTable {
    const NAME: &'static CStr = c"bus";
    const VERSION: u32 = 1;
}

/// The size of the range that `FenceTable::lend` gets.
pub const FENCE_BYTES: u64 = 4096;

/// The extension `fence`, version 1: a net plugin with `direct` can flush for a device that has
/// `BUS_FLUSHES_BY_WRITE`.
#[repr(C)]
#[derive(Debug)]
pub struct FenceTable {
    /// The size of this table.
    pub bytes: usize,
    /// Lends the accepting end some memory of its device, until it disconnects. Each `flush` then
    /// writes there with strict ordering, and reads that back. It is called once, after a
    /// `register_device`, and a failure leaves the connection usable.
    pub lend: unsafe extern "C" fn(
        context: *mut c_void,
        connection: *mut c_void,
        range: *const DeviceRange,
    ) -> Status,
}

// SAFETY: it is `#[repr(C)]`, starts with its size, and has a name of its own.
unsafe impl Extension for FenceTable {
    const NAME: &'static CStr = c"fence";
    const VERSION: u32 = 1;
}
