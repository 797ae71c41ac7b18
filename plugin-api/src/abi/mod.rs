//! Everything that crosses the plugin boundary. `include/anyccl_plugin.h` is generated from here.

mod average;
mod bus;
mod device;
mod extension;
mod link;
mod net;
mod number;
mod one_sided;
mod options;
mod paths;
mod plugin;
mod prepared;
mod registration;
mod resends;
mod submission;
mod suspension;
mod text;
mod vendor;

pub use average::*;
pub use bus::*;
pub use device::*;
pub use extension::*;
pub use link::*;
pub use net::*;
pub use number::*;
pub use one_sided::*;
pub use options::*;
pub use paths::*;
pub use plugin::*;
pub use prepared::*;
pub use registration::*;
pub use resends::*;
pub use submission::*;
pub use suspension::*;
pub use text::*;
pub use vendor::*;
