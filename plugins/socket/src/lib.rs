//! TCP connections that only holders of a key can make, and that never block. The core's control
//! plane and the net plugins share them.
//!
//! One end binds a [`Listener`] and hands out its [`Endpoint`]. The other makes a [`Dial`], which
//! tries all of the endpoint's addresses. After a Noise handshake both ends have a [`Session`]: a
//! socket and a [`Cipher`]. A [`Channel`] carries small messages over one, and a [`Reactor`] does
//! a plugin's background work.
//!
//! ```
//! use std::time::Duration;
//!
//! use anyccl_socket::{Channel, Listener, Key, Dial, Network, PreSharedKey};
//!
//! let network = Network::parse("lo=127.0.0.1", None, Duration::from_secs(20))?;
//! let pass = PreSharedKey::new(*b"example1", &Key::random()?, false);
//! let (mut listener, endpoint) = Listener::bind(&network, &pass)?;
//!
//! let mut dial = Dial::new(&network, &pass, &endpoint);
//! let mut dialer = loop {
//!     listener.accept()?;
//!     if let Some(session) = dial.advance()? {
//!         break Channel::new(session, 1024);
//!     }
//! };
//! dialer.send(b"hello");
//! let mut acceptor = loop {
//!     if let Some(session) = listener.accept()? {
//!         break Channel::new(session, 1024);
//!     }
//! };
//! while acceptor.receive()?.is_none() {}
//! # Ok::<(), anyccl_plugin_api::Error>(())
//! ```

mod channel;
mod cipher;
mod dial;
mod endpoint;
mod failure;
mod handshake;
mod key;
mod listener;
mod network;
mod nonces;
mod reactor;
mod relay;
mod shared_port;
mod spare;
mod stream;

pub use anyccl_process::Instant;
pub use channel::{Channel, Frames};
pub use cipher::{Cipher, MAX_PLAINTEXT, RECORD_OVERHEAD, TAG_BYTES, record_bytes};
pub use dial::Dial;
pub use endpoint::Endpoint;
pub use failure::{explain, explain_thread, would_block};
pub use handshake::{PreSharedKey, ProtocolId, Response, Session, WRONG_LISTENER, receive, send};
pub use key::{Key, random};
pub use listener::Listener;
pub use network::{Interface, Network};
pub use reactor::{Reactor, Shared, SharedCell, Spawned, Spawner, Task, Waker};
pub use relay::{Entrance, ProcessTag, RelayRequest};
pub use shared_port::Ports;
pub use stream::{Stream, accept_stream, connect_stream, open_stream, unacknowledged_bytes};
