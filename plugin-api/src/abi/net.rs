use std::ffi::c_void;

use abi_stable::StableAbi;

use super::{HostTable, Status, Text};

/// The port reaches only ranks on its own host.
pub const PORT_IS_LOCAL: u32 = 1;
/// The port obeys `CREDENTIALS_ENCRYPT`.
pub const PORT_ENCRYPTS: u32 = 2;
/// The port may reach device memory, through `DirectTable`.
pub const PORT_IS_DIRECT: u32 = 4;

/// One way into a network, such as a NIC. Speeds are estimates.
///
/// `name` must not be empty, and `streams` and `speed` must not be zero. The rest may be.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, StableAbi)]
pub struct PortProperties {
    /// The name, for people.
    pub name: Text,
    /// The PCI address, such as `0000:3b:00.0`, or empty.
    pub pci_address: Text,
    /// Two ports can connect only if their domains are equal.
    pub domain: Text,
    /// `PORT_*` bits.
    pub flags: u32,
    /// How many busy connections it takes to reach `speed` in one direction.
    pub streams: u32,
    /// How many threads are worth driving this host's connections, over all of its ranks.
    pub threads: u32,
    /// Nanoseconds that a small message takes one way.
    pub latency_ns: u32,
    /// Bytes a second in each direction.
    pub speed: u64,
}

/// The size of an `Address`.
pub const ADDRESS_BYTES: usize = 128;

/// Where a listener can be reached. The core hands it to the other ranks.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
pub struct Address {
    /// The plugin's own format.
    pub bytes: [u8; ADDRESS_BYTES],
}

/// The size of a `Greeting`.
pub const GREETING_BYTES: usize = 48;

/// What the connecting end tells the accepting end. The core authenticates it.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
pub struct Greeting {
    /// The core's own format.
    pub bytes: [u8; GREETING_BYTES],
}

/// The size of the key in `Credentials`.
pub const KEY_BYTES: usize = 32;
/// Payloads must cross the network encrypted. Set only for a port with `PORT_ENCRYPTS`.
pub const CREDENTIALS_ENCRYPT: u32 = 1;

/// What the ranks of one communicator, and nobody else, give to `listen` and `connect`.
///
/// A plugin may ignore the key. The core still refuses a stranger's greeting, but only a plugin
/// that proves the key by a challenge can refuse a copy of a real one.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq, Eq, StableAbi)]
pub struct Credentials {
    /// A secret that must never be sent or logged.
    pub key: [u8; KEY_BYTES],
    /// `CREDENTIALS_*` bits.
    pub flags: u32,
}

impl std::fmt::Debug for Credentials {
    /// Leaves out the key.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Credentials(flags: {})", self.flags)
    }
}

/// What every net plugin provides: connections. It must also have `messages` or `mapping`.
///
/// A connection carries data one way, from the end that connected to the end that accepted. The
/// life cycle is `open`, `listen`, then `connect` and `established` at one end and `accept` at the
/// other, then data, `disconnect`, `unlisten` and `close`.
///
/// No function blocks, and none calls a GPU runtime. Any thread may call any function, but only one
/// at a time uses a given listener or connection. Structures that a function is lent, such as an
/// address or credentials, are valid only during the call.
///
/// A plugin raises no `SIGPIPE`, which would end the program: send with `MSG_NOSIGNAL`.
#[repr(C)]
#[derive(Debug, StableAbi)]
pub struct NetTable {
    /// Finds the ports. `STATUS_UNAVAILABLE` says why there are none.
    pub open: unsafe extern "C" fn(host: *const HostTable, context: *mut *mut c_void) -> Status,
    /// Closes a context that has no listeners or connections left.
    pub close: unsafe extern "C" fn(context: *mut c_void),
    /// Counts the ports, which are numbered best first.
    pub port_count: unsafe extern "C" fn(context: *mut c_void, count: *mut u32) -> Status,
    /// Describes a port.
    pub port_properties: unsafe extern "C" fn(
        context: *mut c_void,
        port: u32,
        properties: *mut PortProperties,
    ) -> Status,

    /// Starts to listen, for any number of connections.
    pub listen: unsafe extern "C" fn(
        context: *mut c_void,
        port: u32,
        credentials: *const Credentials,
        address: *mut Address,
        listener: *mut *mut c_void,
    ) -> Status,
    /// Stops listening. Accepted connections live on.
    pub unlisten: unsafe extern "C" fn(context: *mut c_void, listener: *mut c_void),
    /// Starts to connect.
    pub connect: unsafe extern "C" fn(
        context: *mut c_void,
        port: u32,
        credentials: *const Credentials,
        address: *const Address,
        greeting: *const Greeting,
        connection: *mut *mut c_void,
    ) -> Status,
    /// Advances a `connect`: `STATUS_WOULD_BLOCK` until the connection can be used. If the network
    /// allows, that is before the other end accepts.
    pub established: unsafe extern "C" fn(context: *mut c_void, connection: *mut c_void) -> Status,
    /// Takes a connection whose greeting has arrived, or returns `STATUS_WOULD_BLOCK`. One that
    /// stays silent or breaks off does not hold up the others, and is not an error.
    pub accept: unsafe extern "C" fn(
        context: *mut c_void,
        listener: *mut c_void,
        greeting: *mut Greeting,
        connection: *mut *mut c_void,
    ) -> Status,
    /// Cancels what is pending and frees the connection. On return the plugin touches none of its
    /// buffers, and its mapping is gone. Sends that have `drained` are still delivered.
    pub disconnect: unsafe extern "C" fn(context: *mut c_void, connection: *mut c_void),

    /// Optional.
    pub messages: *const MessageTable,
    /// Optional. The core prefers it to `messages`.
    pub mapping: *const MappingTable,
    /// Optional, and only with `messages`.
    pub direct: *const DirectTable,
}

// SAFETY: the pointers lead to static tables that never change.
unsafe impl Sync for NetTable {}

/// A finished send or receive.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, StableAbi)]
pub struct Completion {
    /// The tag that the sender gave.
    pub tag: u64,
    /// The length of the message.
    pub bytes: u64,
}

/// Something to sleep on, as `poll` takes it.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
pub struct Wakeup {
    /// A file descriptor that the connection owns, or -1 if the connection must be polled.
    pub descriptor: i32,
    /// The `POLL*` events after which `test` may find more to do.
    pub events: i16,
}

/// Reliable, ordered messages. Sends and receives match, and complete, in the order of posting.
///
/// A connection takes at least `LINK_SLOTS` pending operations; past its limit `isend` and `irecv`
/// return `STATUS_WOULD_BLOCK`. The work may be done inside `test`, by the calling thread.
#[repr(C)]
#[derive(Debug, StableAbi)]
pub struct MessageTable {
    /// One if `isend` and `irecv` take any host memory with a null region, else zero.
    pub takes_unregistered: u32,
    /// Prepares host memory for the connection's transfers.
    pub register_memory: unsafe extern "C" fn(
        context: *mut c_void,
        connection: *mut c_void,
        data: *mut c_void,
        bytes: u64,
        region: *mut *mut c_void,
    ) -> Status,
    /// Frees a region, after its connection is disconnected or has nothing pending.
    pub deregister_memory: unsafe extern "C" fn(context: *mut c_void, region: *mut c_void),
    /// Posts a message. Completion means that the buffer may be reused.
    pub isend: unsafe extern "C" fn(
        context: *mut c_void,
        connection: *mut c_void,
        data: *const c_void,
        bytes: u64,
        region: *mut c_void,
        tag: u64,
    ) -> Status,
    /// Posts a buffer for the next message. A longer message fails the connection with
    /// `STATUS_INVALID`. Bytes of the buffer past the message's length are undefined afterwards.
    pub irecv: unsafe extern "C" fn(
        context: *mut c_void,
        connection: *mut c_void,
        data: *mut c_void,
        capacity: u64,
        region: *mut c_void,
    ) -> Status,
    /// Advances the connection, and reports up to `capacity` completions, oldest first. A failure
    /// is reported after all that completed before it, and is final. Completions that come with a
    /// failure are discarded, so return them with `STATUS_OK`, and fail in the next call. With
    /// nothing to report, set `count` to zero and return `STATUS_OK` or `STATUS_WOULD_BLOCK`.
    pub test: unsafe extern "C" fn(
        context: *mut c_void,
        connection: *mut c_void,
        completions: *mut Completion,
        capacity: usize,
        count: *mut usize,
    ) -> Status,
    /// `STATUS_WOULD_BLOCK` while completed sends are still on this host, where a `disconnect`
    /// might lose them.
    pub drained: unsafe extern "C" fn(context: *mut c_void, connection: *mut c_void) -> Status,
    /// Says what to sleep on after a `test` that completed nothing.
    pub wakeup: unsafe extern "C" fn(
        context: *mut c_void,
        connection: *mut c_void,
        wakeup: *mut Wakeup,
    ) -> Status,
}

/// A range of a device's memory, which the host cannot read or write.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
pub struct DeviceRange {
    /// Its address on the device, which `isend` and `irecv` are then given.
    pub address: u64,
    /// Its size.
    pub bytes: u64,
    /// How far into the dma-buf it starts.
    pub offset: u64,
    /// A dma-buf that holds it, which the caller closes after the call. With -1 the plugin
    /// registers the address itself, which takes a peer-memory driver.
    pub dma_buf: i32,
}

/// Messages that leave from, and arrive in, a device's memory.
///
/// Each end decides for itself: the other end's buffers may be host memory.
#[repr(C)]
#[derive(Debug, StableAbi)]
pub struct DirectTable {
    /// Like `register_memory`. A failure leaves the connection usable, and the core tries the next
    /// way: a dma-buf first, then the address alone, and then host memory. It offers the
    /// port no more device memory then, unless the last refusal was `STATUS_INVALID`.
    pub register_device: unsafe extern "C" fn(
        context: *mut c_void,
        connection: *mut c_void,
        range: *const DeviceRange,
        region: *mut *mut c_void,
    ) -> Status,
    /// Makes the receives that had completed before its first call visible to the device. `data`
    /// and `bytes`, which is not zero, are the last such message in device memory. While it returns
    /// `STATUS_WOULD_BLOCK` the core repeats the call, and may use the connection in between.
    pub flush: unsafe extern "C" fn(
        context: *mut c_void,
        connection: *mut c_void,
        data: *mut c_void,
        bytes: u64,
        region: *mut c_void,
    ) -> Status,
}

/// Memory that both ends of a connection see.
#[repr(C)]
#[derive(Debug, StableAbi)]
pub struct MappingTable {
    /// Gives the connection's one mapping: `bytes` of zeroed, page-aligned memory, the same size
    /// at both ends. The connecting end does not wait for the other; the accepting end gets
    /// `STATUS_WOULD_BLOCK` until it can have it, even if the connecting end has gone since.
    pub map: unsafe extern "C" fn(
        context: *mut c_void,
        connection: *mut c_void,
        bytes: u64,
        memory: *mut *mut c_void,
    ) -> Status,
}
