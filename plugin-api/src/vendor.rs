use std::sync::atomic::AtomicU32;

use crate::abi::{Text, VendorCall, VendorId};
use crate::{Device, Result};

/// The capability of [`VendorTable`](crate::abi::VendorTable).
pub trait Vendor: Device {
    /// What drives the vendor's collective library.
    type Library: VendorLibrary;

    /// This device's.
    fn library(&self) -> &Self::Library;
}

/// A vendor's collective library. Each method keeps the contract of the function of the same name
/// in [`VendorTable`](crate::abi::VendorTable).
pub trait VendorLibrary {
    /// One rank of one of its communicators. Dropping it is `leave`.
    type Communicator: Send + Sync + 'static;

    /// The host that the library was told it is on, or empty.
    fn alias(&self) -> Text;
    /// Loads the library, and gives its name and version.
    fn load(&self) -> Result<Text>;
    /// Makes the id of a new communicator.
    fn unique_id(&self) -> Result<VendorId>;
    /// Waits until all ranks have joined, or `cancel` is not zero.
    fn join(
        &self,
        id: &VendorId,
        rank: u32,
        size: u32,
        cancel: &AtomicU32,
    ) -> Result<Self::Communicator>;
    /// Enqueues calls as a group.
    ///
    /// # Safety
    ///
    /// Their streams must be live, and their addresses must stay valid until they have run.
    unsafe fn submit<'a>(
        calls: impl Iterator<Item = (&'a Self::Communicator, VendorCall)> + Clone,
    ) -> Result<()>;
    /// The communicator's asynchronous failure.
    fn check(communicator: &Self::Communicator) -> Result<()>;
    /// Has the communicator's work end soon.
    fn abort(communicator: &Self::Communicator) -> Result<()>;
}

/// The extension of [`VendorSuspensionTable`](crate::abi::VendorSuspensionTable).
pub trait VendorSuspension: Vendor {
    /// Frees what the communicator can do without.
    fn suspend(communicator: &<Self::Library as VendorLibrary>::Communicator) -> Result<()>;
    /// Undoes `suspend`.
    fn resume(communicator: &<Self::Library as VendorLibrary>::Communicator) -> Result<()>;
}
