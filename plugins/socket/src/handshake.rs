//! How two ends prove the pre-shared key to each other: the [Noise] handshake `NNpsk0`.
//!
//! | From | Message | Holds |
//! |---|---|---|
//! | Dialer | request | The protocol id, the listener's id, and Noise's `psk, e` |
//! | Listener | response | Noise's `e, ee`; or a refusal |
//! | Dialer | confirmation | An empty record |
//!
//! A request can be replayed, so the listener accepts only after the confirmation. The two ids are
//! in the clear, so that a refusal can say whether the dialer has reached the wrong listener, or
//! the right one with the wrong key. Noise's prologue authenticates them.
//!
//! Sessions that encrypt have forward secrecy. The others skip the key exchange: see [`Nonces`].
//!
//! [Noise]: https://noiseprotocol.org/noise.html

use std::io::{self, Read};
use std::net::SocketAddr;

use anyccl_plugin_api::abi::{CREDENTIALS_ENCRYPT, Credentials};
use anyccl_plugin_api::{Error, Result};
use snow::resolvers::{BoxedCryptoResolver, DefaultResolver, FallbackResolver, RingResolver};
use snow::{Builder, HandshakeState};
use socket2::Socket;

use crate::cipher::{Cipher, RECORD_OVERHEAD, TAG_BYTES};
use crate::key::Key;
use crate::nonces::Nonces;
use crate::stream::Stream;
use crate::would_block;

/// Names the protocol that follows the handshake.
pub type ProtocolId = [u8; 8];
pub(crate) type ListenerId = [u8; 8];
/// An ephemeral public key and a tag, or a refusal.
pub type Response = [u8; 32 + TAG_BYTES];

const NOISE: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
const IDS_BYTES: usize = size_of::<ProtocolId>() + size_of::<ListenerId>();
pub(crate) const REQUEST_BYTES: usize = IDS_BYTES + size_of::<Response>();
pub(crate) const CONFIRMATION_BYTES: usize = RECORD_OVERHEAD;
pub(crate) const WRONG_KEY: Response = [0; _];
/// What a listener answers while its process has no descriptor to keep the connection with.
pub(crate) const NO_DESCRIPTOR: Response = [0xfc; _];
/// What a listener answers to a request for another.
pub const WRONG_LISTENER: Response = [0xff; _];

/// What both ends must agree on: the protocol, the key, and whether bulk data is encrypted.
#[derive(Clone, Debug)]
pub struct PreSharedKey {
    pub(crate) protocol: ProtocolId,
    key: Key,
    encrypt: bool,
}

/// A connection whose other end has proved the key.
#[derive(Debug)]
pub struct Session {
    /// Nothing after the handshake has been read from it. `TCP_NODELAY` is set.
    pub socket: Stream,
    /// The other end.
    pub peer: SocketAddr,
    /// Has keys that no other session has.
    pub cipher: Cipher,
    /// Whether bulk data must be encrypted too.
    pub encrypt: bool,
    /// Whether this end dialled through a relay. `peer` is then only where the listener listens.
    pub is_relayed: bool,
}

/// The dialer's side of a handshake, between its request and the response.
#[derive(Debug)]
pub(crate) struct Initiator(Box<HandshakeState>);

impl PreSharedKey {
    /// Ends that differ in any argument cannot connect.
    pub fn new(protocol: ProtocolId, key: &Key, encrypt: bool) -> Self {
        Self {
            protocol,
            key: key.clone(),
            encrypt,
        }
    }

    /// The key for a net plugin's `listen` or `connect`.
    pub fn of(protocol: ProtocolId, credentials: &Credentials) -> Self {
        let encrypt = credentials.flags & CREDENTIALS_ENCRYPT != 0;
        Self::new(protocol, &Key(credentials.key), encrypt)
    }

    /// Whether its sessions encrypt bulk data.
    pub fn encrypts(&self) -> bool {
        self.encrypt
    }

    /// Starts a handshake with that listener, and returns the request.
    pub(crate) fn initiate(&self, id: ListenerId) -> Result<(Initiator, Vec<u8>)> {
        let mut noise = self.noise(id, true).map_err(failed)?;
        let mut message: Response = [0; _];
        noise.write_message(&[], &mut message).map_err(failed)?;
        let request = [&self.protocol[..], &id, &message].concat();
        Ok((Initiator(Box::new(noise)), request))
    }

    /// Answers a request to the listener `id`. `None` means that it was made with another key.
    pub(crate) fn respond(
        &self,
        id: ListenerId,
        request: &[u8],
    ) -> Result<Option<(Cipher, Response)>> {
        let mut noise = self.noise(id, false).map_err(failed)?;
        if noise.read_message(&request[IDS_BYTES..], &mut []).is_err() {
            return Ok(None);
        }
        let mut response = [0; _];
        noise.write_message(&[], &mut response).map_err(failed)?;
        let cipher = Cipher::new(noise.into_transport_mode().map_err(failed)?);
        Ok(Some((cipher, response)))
    }

    pub(crate) fn session(&self, socket: Stream, peer: SocketAddr, cipher: Cipher) -> Session {
        Session {
            socket,
            // A scope means nothing on another host.
            peer: SocketAddr::new(peer.ip(), peer.port()),
            cipher,
            encrypt: self.encrypt,
            is_relayed: false,
        }
    }

    fn noise(&self, id: ListenerId, is_dialer: bool) -> Result<HandshakeState, snow::Error> {
        // `ring` has the fast AES-GCM, but does not offer X25519 in the form that Noise needs.
        let exchange: BoxedCryptoResolver = match self.encrypt {
            true => Box::new(DefaultResolver),
            false => Box::new(Nonces::default()),
        };
        let resolver = FallbackResolver::new(Box::new(RingResolver), exchange);
        let prologue = [&self.protocol[..], &id, &[self.encrypt.into()]].concat();
        let builder = Builder::with_resolver(NOISE.parse()?, Box::new(resolver));
        let builder = builder.prologue(&prologue)?.psk(0, &self.key.0)?;
        match is_dialer {
            true => builder.build_initiator(),
            false => builder.build_responder(),
        }
    }
}

impl Initiator {
    /// `None` means that the response is a refusal, or damaged.
    pub(crate) fn finish(mut self, response: &[u8]) -> Option<Cipher> {
        self.0.read_message(response, &mut []).ok()?;
        self.0.into_transport_mode().ok().map(Cipher::new)
    }
}

impl Cipher {
    /// The two ends of a handshake made in memory, for tests and fuzzers.
    pub fn pair() -> Result<[Self; 2]> {
        let psk = PreSharedKey::new([0; _], &Key::random()?, true);
        let (initiator, request) = psk.initiate([0; _])?;
        let (listener, response) = psk.respond([0; _], &request)?.expect("the keys are equal");
        Ok([initiator.finish(&response).expect("it is intact"), listener])
    }
}

/// Reads until `received` has `bytes`, and no further. Returns whether it has. No message is longer
/// than a [`RelayRequest`](crate::RelayRequest).
pub fn receive(mut socket: &Socket, received: &mut Vec<u8>, bytes: usize) -> io::Result<bool> {
    let mut buffer = [0; crate::RelayRequest::BYTES];
    match socket.read(&mut buffer[..bytes - received.len()]) {
        Ok(0) => return Err(io::ErrorKind::ConnectionReset.into()),
        Ok(length) => received.extend(&buffer[..length]),
        Err(error) if would_block(&error) => {}
        Err(error) => return Err(error),
    }
    Ok(received.len() == bytes)
}

/// Sends a message of a handshake, for which a new socket has room.
pub fn send(socket: &Socket, message: &[u8]) -> io::Result<()> {
    match socket.send_with_flags(message, libc::MSG_NOSIGNAL)? == message.len() {
        true => Ok(()),
        false => Err(io::ErrorKind::WriteZero.into()),
    }
}

fn failed(error: snow::Error) -> Error {
    Error::failed(format!("cannot start a handshake: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_end_makes_the_keys_fresh_with_or_without_the_key_exchange() {
        for encrypt in [false, true] {
            let psk = PreSharedKey::new(*b"protocol", &Key([1; _]), encrypt);
            let [(first, request), (second, _)] = [(); 2].map(|()| psk.initiate([2; _]).unwrap());
            let respond = || psk.respond([2; _], &request).unwrap().unwrap();
            let (mut listener, response) = respond();
            assert!(second.finish(&response).is_none());
            let record = first.finish(&response).unwrap().encrypt_to_vec(&[]);
            assert!(respond().0.decrypt(&record, &mut []).is_err());
            assert_eq!(listener.decrypt(&record, &mut []), Ok(0));
        }
    }
}
