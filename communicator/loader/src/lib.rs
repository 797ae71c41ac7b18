//! What a rank finds on its host: the plugins, and how near each NIC is to each device.

mod catalogue;
mod folders;
mod library;
pub mod locality;

pub use catalogue::Catalogue;
