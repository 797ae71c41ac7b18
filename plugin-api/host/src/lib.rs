//! The calling side of the plugin ABI: safe wrappers of its tables, and the error that they and
//! the rest of anyccl return. Raw handles stop here.

mod declaration;
mod device;
mod element;
mod error;
mod handles;
mod net;
mod one_sided;
mod owned;
mod plugin;
mod prepared;
mod registration;
mod vendor;

pub use declaration::{Declaration, DeclaredOption};
pub use device::DeviceContext;
pub use element::{Element, F8E4M3, F8E5M2, Float8, widen};
pub use error::{Error, ErrorKind, Result, spawn};
pub use handles::{DeviceFlag, DeviceSlice, LiveStream};
pub use net::{Connection, Listener, NetContext, Region};
pub use owned::{OwnedEvent, OwnedStream};
pub use plugin::Plugin;
pub use prepared::PreparedLaunch;
pub use vendor::VendorCommunicator;
