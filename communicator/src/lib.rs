//! One collective across NVIDIA GPUs, AMD GPUs and CPUs.
//!
//! A [`Runtime`] finds the plugins, one rank makes a [`UniqueId`], and every rank joins a
//! [`Communicator`] with it. Ranks may be processes or threads.
//!
//! ```
//! # use {anyccl_cpu as _, anyccl_shm as _};
//! use anyccl::{Call, Collective, Communicator, Group, Op, Rank, Runtime, Settings};
//!
//! let runtime = Runtime::new(Settings::load_with(&[("NCCL_SOCKET_IFNAME", "lo")])?)?;
//! let (device, id) = (runtime.device("cpu", 0)?, runtime.unique_id()?);
//! let rank = |rank: u32| -> anyccl::Result<()> {
//!     let comm = Communicator::join(&runtime, &device, &id, Rank(rank), 2)?;
//!
//!     // Blocking.
//!     let mut data = [rank as f32, 10.0];
//!     comm.all_reduce(&mut data, Op::Sum)?;
//!     assert_eq!(data, [1.0, 20.0]);
//!
//!     // Non-blocking: the closure runs while the call does.
//!     let mut group = Group::new();
//!     group.add(&comm, Call::in_place(Collective::AllReduce(Op::Sum), &mut data))?;
//!     let other_work = group.overlap(|_pending| 6 * 7)?;
//!     assert_eq!((data, other_work), ([2.0, 40.0], 42));
//!     Ok(())
//! };
//! std::thread::scope(|scope| {
//!     let peer = scope.spawn(|| rank(1));
//!     rank(0).and(peer.join().unwrap())
//! })?;
//! # Ok::<(), anyccl::Error>(())
//! ```
//!
//! On a GPU, calls take a [`Buffer`] from [`Device::alloc`] instead of a slice. [`Call::raw`] and
//! [`Group::enqueue`] take a program's own addresses and streams.
//!
//! Plugins are files in `ANYCCL_PLUGIN_PATH` or in the installed `lib/anyccl`. A program can also
//! link one in, by depending on its crate and naming it: `use anyccl_cpu as _;`.

mod call;
mod communicator;
mod device;
mod group;
mod library;
mod link;
pub mod nonblocking;
mod notes;
mod one_sided;
mod registration;
mod runtime;
mod survey;

pub use anyccl_control::{Cancel, UniqueId, parse_control_message};
pub use anyccl_host::{Element, Error, ErrorKind, F8E4M3, F8E5M2, OwnedStream, Result};
pub use anyccl_planner::{DataType, Rank};
pub use anyccl_plugin_api::abi::{self, Stream};
#[doc(hidden)]
pub use anyccl_process::PerProcess;
pub use anyccl_settings::{
    Launch, OptionReport, SettingReport, Settings, parse_bytes, read_small_file, shared_settings,
};
pub use call::{Call, Collective, Extent, Memory, MemoryMut, Op, Scalar};
pub use communicator::{Communicator, Registration, Statistics, Window, status};
pub use device::{Buffer, Device};
pub use group::{Group, Pending};
pub use one_sided::{Access, Counter, Put, WindowId};
pub use runtime::{Contents, HostAddresses, PluginReport, Runtime};

/// Clusters, plans and their costs.
pub mod planner {
    pub use anyccl_planner::*;
    pub use anyccl_topology::*;
}

/// Changes with anything that ranks must do alike: messages, plans and the link protocol.
const BUILD: &str = concat!(env!("CARGO_PKG_VERSION"), "+", env!("SOURCE_HASH"));
