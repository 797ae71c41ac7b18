//! How two ends prove the key to each other. Each proof is an HMAC under the key.
//!
//! | From | Message | Holds |
//! |---|---|---|
//! | Caller | knock | The mark, a nonce, and a proof of the door's id and that nonce |
//! | Door | answer | A nonce, and a proof of both nonces; or a refusal |
//! | Caller | confirmation | Another proof of both nonces |
//!
//! The session's keys come from both nonces too, so nothing recorded is of use again.
//!
//! The caller's nonce ends in a checksum that needs the door's id, but no key. So a refusal can say
//! whether the caller has come to the wrong door, or to the right one with the wrong key.

use std::io::{self, Read};
use std::net::SocketAddr;

use anyccl_plugin_api::Result;
use anyccl_plugin_api::abi::{CREDENTIALS_ENCRYPT, Credentials};
use socket2::Socket;

use crate::{Key, Private, random, would_block};

pub(crate) type Nonce = [u8; 16];

const MARK_BYTES: usize = 8;
const PROOF_BYTES: usize = size_of::<Key>();
pub(crate) const KNOCK_BYTES: usize = MARK_BYTES + size_of::<Nonce>() + PROOF_BYTES;
pub(crate) const ANSWER_BYTES: usize = size_of::<Nonce>() + PROOF_BYTES;
pub(crate) const CONFIRMATION_BYTES: usize = PROOF_BYTES;
pub(crate) const WRONG_KEY: [u8; ANSWER_BYTES] = [0; _];
const WRONG_DOOR: [u8; ANSWER_BYTES] = [0xff; _];

/// What both ends must have alike.
#[derive(Clone, Copy, Debug)]
pub struct Pass {
    mark: [u8; MARK_BYTES],
    key: Key,
    encrypt: bool,
}

/// A connection whose other end has proved the key.
#[derive(Debug)]
pub struct Session {
    /// Nothing after the handshake has been read from it. `TCP_NODELAY` is set.
    pub socket: Private,
    /// The other end.
    pub peer: SocketAddr,
    /// For a [`Cipher`](crate::Cipher) of what this end sends.
    pub sending: Key,
    /// For a [`Cipher`](crate::Cipher) of what this end receives.
    pub receiving: Key,
    /// Whether payloads must be encrypted.
    pub encrypt: bool,
}

impl Pass {
    /// `mark` names the protocol that follows the handshake, and its version.
    pub fn new(mark: [u8; MARK_BYTES], key: &Key, encrypt: bool) -> Self {
        let key = key.derive("pass", &[&mark, &[encrypt.into()]]);
        Self { mark, key, encrypt }
    }

    /// The pass of a net plugin's `listen` or `connect`.
    pub fn of(mark: [u8; MARK_BYTES], credentials: &Credentials) -> Self {
        let encrypt = credentials.flags & CREDENTIALS_ENCRYPT != 0;
        Self::new(mark, &Key(credentials.key), encrypt)
    }

    pub(crate) fn knock(&self, id: [u8; 8], nonce: Nonce) -> Vec<u8> {
        [
            &self.mark[..],
            &nonce,
            &self.key.derive("knock", &[&id, &nonce]).0,
        ]
        .concat()
    }

    /// Whether a knock could start like this.
    pub(crate) fn fits(&self, start: &[u8]) -> bool {
        self.mark.starts_with(&start[..start.len().min(MARK_BYTES)])
    }

    /// The nonce of a real knock.
    pub(crate) fn check_knock(&self, id: [u8; 8], knock: &[u8]) -> Option<Nonce> {
        let (nonce, proof) = knock.get(MARK_BYTES..)?.split_first_chunk()?;
        self.key
            .verifies("knock", &[&id, nonce], proof)
            .then_some(*nonce)
    }

    pub(crate) fn answer(&self, [caller, door]: [Nonce; 2]) -> Vec<u8> {
        [&door[..], &self.key.derive("answer", &[&caller, &door]).0].concat()
    }

    /// Both nonces, if the answer is real.
    pub(crate) fn check_answer(&self, caller: Nonce, answer: &[u8]) -> Option<[Nonce; 2]> {
        let (door, proof) = answer.split_first_chunk()?;
        let real = self.key.verifies("answer", &[&caller, door], proof);
        real.then_some([caller, *door])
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
        socket: Private,
        peer: SocketAddr,
        nonces: [Nonce; 2],
        is_caller: bool,
    ) -> Session {
        let key = |from_caller: bool| {
            let details = [nonces.as_flattened(), &[from_caller.into()]];
            self.key.derive("session", &details)
        };
        Session {
            socket,
            // A scope means nothing on another host.
            peer: SocketAddr::new(peer.ip(), peer.port()),
            sending: key(is_caller),
            receiving: key(!is_caller),
            encrypt: self.encrypt,
        }
    }
}

/// A fresh nonce for a knock at the door `id`.
pub(crate) fn nonce_for(id: [u8; 8]) -> Result<Nonce> {
    Ok(with_checksum(id, random()?))
}

/// What the door `id` answers to a knock that is not real.
pub(crate) fn refusal(id: [u8; 8], knock: &[u8]) -> [u8; ANSWER_BYTES] {
    match knock.get(MARK_BYTES..).and_then(<[u8]>::first_chunk) {
        Some(&nonce) if with_checksum(id, nonce) == nonce => WRONG_KEY,
        _ => WRONG_DOOR,
    }
}

fn with_checksum(id: [u8; 8], mut nonce: Nonce) -> Nonce {
    let (fresh, checksum) = nonce.split_at_mut(12);
    checksum.copy_from_slice(&Key([0; _]).derive("door", &[&id, fresh]).0[..4]);
    nonce
}

/// Reads on until `heard` has `bytes`, and no further. Says whether it has.
pub(crate) fn hear(mut socket: &Socket, heard: &mut Vec<u8>, bytes: usize) -> io::Result<bool> {
    let mut buffer = [0; KNOCK_BYTES];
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
