use std::ptr::NonNull;

use crate::abi::{
    Address, Completion, Credentials, DeviceRange, Greeting, PathProperties, PortProperties, Wakeup,
};
use crate::{Host, Result};

/// An open network. Each method keeps the contract of the function of the same name in
/// [`NetTable`](crate::abi::NetTable). `None` and `false` mean "would block", and dropping a value
/// is `close`, `unlisten` or `disconnect`.
pub trait Net: Sized + Send + Sync + 'static {
    /// Takes connections.
    type Listener: Send;
    /// Either end of a one-way connection.
    type Connection: Send;

    /// Finds the ports, or says why there are none.
    fn open(host: &Host) -> Result<Self>;
    /// The ports, best first.
    fn ports(&self) -> &[PortProperties];
    /// Starts to listen.
    fn listen(&self, port: usize, credentials: &Credentials) -> Result<(Self::Listener, Address)>;
    /// Starts to connect.
    fn connect(
        &self,
        port: usize,
        credentials: &Credentials,
        address: &Address,
        greeting: &Greeting,
    ) -> Result<Self::Connection>;
    /// Advances a `connect`, and says whether the connection can be used.
    fn established(&self, connection: &mut Self::Connection) -> Result<bool>;
    /// Takes a connection whose greeting has arrived.
    fn accept(&self, listener: &mut Self::Listener)
    -> Result<Option<(Self::Connection, Greeting)>>;
}

/// The capability of [`MessageTable`](crate::abi::MessageTable).
///
/// # Safety of the methods
///
/// The caller of an `unsafe` method promises that the memory stays valid, and is otherwise left
/// alone, until the operation completes or the connection is dropped.
#[expect(clippy::missing_safety_doc, reason = "stated once, for the trait")]
pub trait Messages: Net {
    /// Registered memory. Dropping it deregisters.
    type Region: Send + Sync;
    /// Whether `isend` and `irecv` work without a region.
    const TAKES_UNREGISTERED: bool;

    /// Prepares host memory for the connection's transfers.
    unsafe fn register_memory(
        &self,
        connection: &mut Self::Connection,
        memory: NonNull<[u8]>,
    ) -> Result<Self::Region>;
    /// Posts a message, unless too many are pending.
    unsafe fn isend(
        &self,
        connection: &mut Self::Connection,
        message: NonNull<[u8]>,
        region: Option<&Self::Region>,
        tag: u64,
    ) -> Result<bool>;
    /// Posts a buffer, unless too many are pending.
    unsafe fn irecv(
        &self,
        connection: &mut Self::Connection,
        buffer: NonNull<[u8]>,
        region: Option<&Self::Region>,
    ) -> Result<bool>;
    /// Advances the connection, fills in completions, and says how many.
    fn test(
        &self,
        connection: &mut Self::Connection,
        completions: &mut [Completion],
    ) -> Result<usize>;
    /// Whether all completed sends have left this host.
    fn drained(&self, connection: &mut Self::Connection) -> Result<bool>;
    /// Says what to sleep on.
    fn wakeup(&self, connection: &mut Self::Connection) -> Result<Wakeup>;
}

// Outside `abi`, from which the C header is generated.
impl Wakeup {
    /// There is nothing to sleep on, so the connection must be polled.
    pub const POLLED: Self = Self {
        descriptor: -1,
        events: 0,
    };
}

/// The capability of [`DirectTable`](crate::abi::DirectTable). Its `unsafe` methods ask what those
/// of [`Messages`] ask. The slices that `isend` and `irecv` get with such a region are addresses on
/// the device, and must not be read or written.
#[expect(clippy::missing_safety_doc, reason = "stated once, for the trait")]
pub trait Direct: Messages {
    /// Prepares device memory for the connection's transfers.
    unsafe fn register_device(
        &self,
        connection: &mut Self::Connection,
        range: &DeviceRange,
    ) -> Result<Self::Region>;
    /// Advances a flush that ends with `message`, and says whether the device now sees it.
    unsafe fn flush(
        &self,
        connection: &mut Self::Connection,
        message: NonNull<[u8]>,
        region: &Self::Region,
    ) -> Result<bool>;
}

/// The extension [`FenceTable`](crate::abi::FenceTable).
pub trait Fence: Direct {
    /// Takes device memory for the connection's flushes to write and read.
    ///
    /// # Safety
    ///
    /// The range must stay valid for as long as the connection.
    unsafe fn lend(&self, connection: &mut Self::Connection, range: &DeviceRange) -> Result<()>;
}

/// The extension [`RegionTable`](crate::abi::RegionTable).
pub trait Regions: Messages {}

/// The extension [`ResendTable`](crate::abi::ResendTable).
pub trait Resends: Messages {
    /// The bytes that the connection has sent again.
    fn resent_bytes(&self, connection: &mut Self::Connection) -> Result<u64>;
}

/// The extension [`PathTable`](crate::abi::PathTable).
pub trait Paths: Messages {
    /// An address that leads to the listener through `port`.
    fn address_at(&self, listener: &mut Self::Listener, port: usize, flags: u32)
    -> Result<Address>;
    /// Has the connection move to another address of the same listener.
    fn steer(&self, connection: &mut Self::Connection, address: &Address) -> Result<()>;
    /// The way that the connection takes.
    fn describe(&self, connection: &mut Self::Connection) -> Result<PathProperties>;
}

/// The capability of [`MappingTable`](crate::abi::MappingTable).
pub trait Mapping: Net {
    /// Gives the connection's mapping, which lives as long as the connection.
    fn map(&self, connection: &mut Self::Connection, bytes: usize) -> Result<Option<NonNull<u8>>>;
}
