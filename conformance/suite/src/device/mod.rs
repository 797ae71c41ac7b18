//! The rules of device plugins, be they a GPU or the CPU.

mod arithmetic;
mod average;
mod bounds;
mod case;
mod extensions;
mod life;
pub(crate) mod limits;
mod load;
mod memory;
mod rig;
mod sharing;
mod streams;
mod table;
mod vendor;

use std::sync::{Mutex, MutexGuard, PoisonError};

use anyccl_plugin_api::Device;
pub(crate) use case::Runner;
pub(crate) use rig::Rig;
pub use table::PluginFile;
pub(crate) use table::device as tables;

/// Opens the device that the user has chosen.
pub(crate) fn open() -> PluginFile {
    PluginFile::open(&crate::plugin::host(), crate::options::options().device).unwrap()
}

/// Keeps a plugin's own tests from using the device at the same time. A GPU runtime that is freeing
/// one test's memory waits for another's held stream, and meanwhile stalls the calls that would
/// release it.
pub fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}
