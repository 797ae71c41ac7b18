//! How two ends prove the key to each other. Each proof is an HMAC under the key.
//!
//! | From | Message | Holds |
//! |---|---|---|
//! | Dialer | dial | The mark, a nonce, and a proof of the listener's id and that nonce |
//! | Listener | answer | A nonce, and a proof of both nonces; or a refusal |
//! | Dialer | confirmation | Another proof of both nonces |
//!
//! The session's keys come from both nonces too, so nothing recorded is of use again.
//!
//! The dialer's nonce ends in a checksum that needs the listener's id, but no key. So a refusal can say
//! whether the dialer has come to the wrong listener, or to the right one with the wrong key.

use std::io::{self, Read};
use std::net::SocketAddr;

use anyccl_plugin_api::Result;
use anyccl_plugin_api::abi::{CREDENTIALS_ENCRYPT, Credentials};
use socket2::Socket;

use crate::{Key, Stream, random, would_block};

pub(crate) type Nonce = [u8; 16];

const PROTOCOL_ID_BYTES: usize = 8;
const PROOF_BYTES: usize = size_of::<Key>();
pub(crate) const DIAL_BYTES: usize = PROTOCOL_ID_BYTES + size_of::<Nonce>() + PROOF_BYTES;
pub(crate) const ANSWER_BYTES: usize = size_of::<Nonce>() + PROOF_BYTES;
pub(crate) const CONFIRMATION_BYTES: usize = PROOF_BYTES;
pub(crate) const WRONG_KEY: [u8; ANSWER_BYTES] = [0; _];
const WRONG_LISTENER: [u8; ANSWER_BYTES] = [0xff; _];

/// What both ends must have alike.
#[derive(Clone, Debug)]
pub struct PreSharedKey {
    protocol_id: [u8; PROTOCOL_ID_BYTES],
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
    /// For a [`Cipher`](crate::Cipher) of what this end sends.
    pub sending: Key,
    /// For a [`Cipher`](crate::Cipher) of what this end receives.
    pub receiving: Key,
    /// Whether payloads must be encrypted.
    pub encrypt: bool,
}

impl PreSharedKey {
    /// `mark` names the protocol that follows the handshake, and its version.
    pub fn new(protocol_id: [u8; PROTOCOL_ID_BYTES], key: &Key, encrypt: bool) -> Self {
        let key = key.derive("pass", &[&protocol_id, &[encrypt.into()]]);
        Self {
            protocol_id,
            key,
            encrypt,
        }
    }

    /// The pass of a net plugin's `listen` or `connect`.
    pub fn of(protocol_id: [u8; PROTOCOL_ID_BYTES], credentials: &Credentials) -> Self {
        let encrypt = credentials.flags & CREDENTIALS_ENCRYPT != 0;
        Self::new(protocol_id, &Key(credentials.key), encrypt)
    }

    pub(crate) fn dial(&self, id: [u8; 8], nonce: Nonce) -> Vec<u8> {
        [
            &self.protocol_id[..],
            &nonce,
            &self.key.derive("dial", &[&id, &nonce]).0,
        ]
        .concat()
    }

    /// Whether a dial could start like this.
    pub(crate) fn fits(&self, start: &[u8]) -> bool {
        self.protocol_id
            .starts_with(&start[..start.len().min(PROTOCOL_ID_BYTES)])
    }

    /// The nonce of a real dial.
    pub(crate) fn check_dial(&self, id: [u8; 8], dial: &[u8]) -> Option<Nonce> {
        let (nonce, proof) = dial.get(PROTOCOL_ID_BYTES..)?.split_first_chunk()?;
        self.key
            .verifies("dial", &[&id, nonce], proof)
            .then_some(*nonce)
    }

    pub(crate) fn answer(&self, [dialer, listener]: [Nonce; 2]) -> Vec<u8> {
        [
            &listener[..],
            &self.key.derive("answer", &[&dialer, &listener]).0,
        ]
        .concat()
    }

    /// Both nonces, if the answer is real.
    pub(crate) fn check_answer(&self, dialer: Nonce, answer: &[u8]) -> Option<[Nonce; 2]> {
        let (listener, proof) = answer.split_first_chunk()?;
        let real = self.key.verifies("answer", &[&dialer, listener], proof);
        real.then_some([dialer, *listener])
    }

    pub(crate) fn confirmation(&self, nonces: [Nonce; 2]) -> [u8; CONFIRMATION_BYTES] {
        self.key.derive("confirm", &[nonces.as_flattened()]).0
    }

    pub(crate) fn check_confirmation(&self, nonces: [Nonce; 2], proof: &[u8]) -> bool {
        self.key
            .verifies("confirm", &[nonces.as_flattened()], proof)
    }

    pub(crate) fn session(
        &self,
        socket: Stream,
        peer: SocketAddr,
        nonces: [Nonce; 2],
        is_dialer: bool,
    ) -> Session {
        let key = |from_dialer: bool| {
            let details = [nonces.as_flattened(), &[from_dialer.into()]];
            self.key.derive("session", &details)
        };
        Session {
            socket,
            // A scope means nothing on another host.
            peer: SocketAddr::new(peer.ip(), peer.port()),
            sending: key(is_dialer),
            receiving: key(!is_dialer),
            encrypt: self.encrypt,
        }
    }
}

/// A fresh nonce for a dial at the listener `id`.
pub(crate) fn nonce_for(id: [u8; 8]) -> Result<Nonce> {
    Ok(with_checksum(id, random()?))
}

/// What the listener `id` answers to a dial that is not real.
pub(crate) fn refusal(id: [u8; 8], dial: &[u8]) -> [u8; ANSWER_BYTES] {
    match dial.get(PROTOCOL_ID_BYTES..).and_then(<[u8]>::first_chunk) {
        Some(&nonce) if with_checksum(id, nonce) == nonce => WRONG_KEY,
        _ => WRONG_LISTENER,
    }
}

fn with_checksum(id: [u8; 8], mut nonce: Nonce) -> Nonce {
    let (fresh, checksum) = nonce.split_at_mut(12);
    checksum.copy_from_slice(&Key([0; _]).derive("listener", &[&id, fresh]).0[..4]);
    nonce
}

/// Reads on until `heard` has `bytes`, and no further. Says whether it has.
pub(crate) fn hear(mut socket: &Socket, heard: &mut Vec<u8>, bytes: usize) -> io::Result<bool> {
    let mut buffer = [0; DIAL_BYTES];
    match socket.read(&mut buffer[..bytes - heard.len()]) {
        Ok(0) => return Err(io::ErrorKind::ConnectionReset.into()),
        Ok(length) => heard.extend(&buffer[..length]),
        Err(error) if would_block(&error) => {}
        Err(error) => return Err(error),
    }
    Ok(heard.len() == bytes)
}

/// A new socket has room for a message this short.
pub(crate) fn say(socket: &Socket, message: &[u8]) -> io::Result<()> {
    match socket.send_with_flags(message, libc::MSG_NOSIGNAL)? == message.len() {
        true => Ok(()),
        false => Err(io::ErrorKind::WriteZero.into()),
    }
}
