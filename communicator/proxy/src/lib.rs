//! Moves the chunks of links that cross a network, as NCCL's proxy does.
//!
//! Each such end has a [`Pump`], which follows the link's protocol in place of the far end, and
//! turns its chunks into the messages of a net plugin's connection. A blocking caller polls its own
//! pumps, and the [`Progress`] threads poll them for work on streams. Nothing here knows of a
//! collective, or calls a device.

mod buffers;
mod compressor;
mod flow;
mod progress;
mod pump;
mod set;

pub use compressor::{Coding, Compressor};
pub use flow::Wire;
pub use progress::Progress;
pub use pump::{Leftover, Pump};
pub use set::Pumps;
