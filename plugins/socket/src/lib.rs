//! TCP connections that only holders of a key can make, and that never block. The core's control
//! plane and the net plugins share them.
//!
//! One end opens a [`Door`] and hands out its [`Endpoint`]. The other makes a [`Knock`], which
//! tries all of the endpoint's addresses. Both ends then have a [`Session`]: a socket, and fresh
//! keys for each direction. A [`Channel`] carries small messages over one.
//!
//! ```
//! use std::time::Duration;
//!
//! use anyccl_socket::{Channel, Door, Key, Knock, Network, Pass};
//!
//! let network = Network::parse("lo=127.0.0.1", None, Duration::from_secs(20))?;
//! let pass = Pass::new(*b"example1", &Key::random()?, false);
//! let (mut door, endpoint) = Door::open(&network, &pass)?;
//!
//! let mut knock = Knock::new(&network, &pass, &endpoint);
//! let mut caller = loop {
//!     door.accept()?;
//!     if let Some(session) = knock.advance()? {
//!         break Channel::new(session, 1024);
//!     }
//! };
//! caller.send(b"hello");
//! let mut callee = loop {
//!     if let Some(session) = door.accept()? {
//!         break Channel::new(session, 1024);
//!     }
//! };
//! while callee.receive()?.is_none() {}
//! # Ok::<(), anyccl_plugin_api::Error>(())
//! ```

mod channel;
mod cipher;
mod clock;
mod door;
mod endpoint;
mod failure;
mod fork;
mod handshake;
mod key;
mod knock;
mod network;
mod sleep;

pub use channel::{Channel, Frames};
pub use cipher::{Cipher, TAG_BYTES};
pub use clock::Instant;
pub use door::Door;
pub use endpoint::Endpoint;
pub use failure::{explain, explain_thread, would_block};
pub use fork::{Private, PrivateMap};
pub use handshake::{Pass, Session};
pub use key::{Key, random};
pub use knock::Knock;
pub use network::{Interface, Network};
pub use sleep::sleep_on;
