//! The stable ABI between anyccl and its plugins, and safe traits for writing a plugin in Rust.
//!
//! # Decisions
//!
//! - A plugin is a file `libanyccl_NAME.so` that exports `anyccl_plugin_NAME` (see
//!   [`abi::Plugin`]). Everything that crosses is a `#[repr(C)]` table or plain data, so a plugin
//!   can be written in C from `include/anyccl_plugin.h`, which is generated from [`abi`].
//! - The core validates; plugins stay thin. A plugin may assume what its table's comments promise.
//! - A released table never changes. What is new comes as an [`abi::Extension`]: a table that the
//!   core asks for by name and version, and can do without.
//! - An optional capability is a table of its own, and null when absent.
//! - No panic, allocation or Rust type crosses. A failure is a [`abi::Status`], and its text is
//!   kept per thread by the plugin.
//!
//! A Rust author implements [`Device`] or [`Net`], plus the traits of any capability, and calls
//! [`export_device!`] or [`export_net!`].

pub mod abi;
mod device;
mod error;
#[doc(hidden)]
pub mod export;
mod host;
mod net;
mod options;
mod vendor;

pub use device::{
    Addresses, Bus, Context, Costs, Device, DmaBuf, Features, Float8, Fused, Graphs, Ipc, Limits,
    OneSided, Prepared, Registration, Relocatable,
};
pub use error::{Error, Result};
pub use export::Builtin;
pub use host::Host;
pub use net::{Direct, Fence, Mapping, Messages, Net, Paths, Regions, Resends};
pub use options::{Options, PluginOption};
pub use vendor::{Vendor, VendorLibrary, VendorSuspension};
