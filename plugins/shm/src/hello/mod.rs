//! A connection opens with a hello: the protocol id, a nonce, the core's greeting, and a proof of
//! the key over those and the listener's name. The accepting end never writes, so the connecting
//! end need not wait for it. Each end also checks the other's user.

mod dial;
mod listener;

use anyccl_plugin_api::Result;
use anyccl_plugin_api::abi::{Credentials, GREETING_BYTES, Greeting};
use anyccl_socket::{Key, Stream, explain, open_stream, random};
use socket2::{Domain, Socket};

pub(crate) use dial::Dial;
pub(crate) use listener::Listener;

/// What both ends of a listener's connections agree on.
#[derive(Clone, Debug)]
pub(crate) struct Protocol {
    key: Key,
    /// Checks the other end of a connected socket, before any greeting passes.
    admit: fn(&Socket) -> Result<()>,
}

type Nonce = [u8; 16];

/// Tells this plugin and its wire version from a stray client.
const PROTOCOL_ID: [u8; 8] = *b"anycshm2";
const HELLO_BYTES: usize =
    PROTOCOL_ID.len() + size_of::<Nonce>() + GREETING_BYTES + size_of::<Key>();

impl Protocol {
    pub(crate) fn new(credentials: &Credentials, listener: &str) -> Self {
        Self {
            key: Key(credentials.key).derive("shm", &[listener.as_bytes()]),
            admit: crate::reach::require_same_user,
        }
    }

    fn write(&self, greeting: &Greeting) -> Result<Vec<u8>> {
        let nonce: Nonce = random()?;
        let claim = [&PROTOCOL_ID[..], &nonce, &greeting.bytes].concat();
        Ok([&claim[..], &self.key.derive("hello", &[&claim]).0].concat())
    }

    /// `None` means that the hello does not prove the key.
    fn read(&self, hello: &[u8]) -> Option<(Nonce, Greeting)> {
        let (claim, proof) = hello.split_at_checked(HELLO_BYTES - size_of::<Key>())?;
        let (&nonce, greeting) = claim[PROTOCOL_ID.len()..].split_first_chunk()?;
        let bytes = greeting.try_into().ok()?;
        (self.key.verifies("hello", &[claim], proof)).then_some((nonce, Greeting { bytes }))
    }
}

pub(crate) fn open() -> Result<Stream> {
    open_stream(Domain::UNIX).map_err(|error| explain("cannot open a socket", error))
}
