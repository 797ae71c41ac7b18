//! How a dial asks to be relayed, where it has no path of its own to a listener.
//!
//! The dial connects to the *entrance* of its own process, and sends a [`RelayRequest`] that holds
//! its handshake's request. Whatever lies between then passes bytes on, unread. The handshake is
//! still with the listener itself, so a relay needs none of its keys.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use crate::handshake::{ListenerId, ProtocolId, REQUEST_BYTES, Response};
use crate::{Endpoint, Key};

/// Names a process. The id of each of its listeners starts with it.
pub type ProcessTag = [u8; 5];

/// Where the dials of a process go when they have no path. As text it is `ADDRESS/TAG/KEY`.
#[derive(Clone, Debug)]
pub struct Entrance {
    /// It is on loopback.
    pub address: SocketAddr,
    /// That of the process.
    pub tag: ProcessTag,
    /// Signs the requests.
    pub key: Key,
}

/// The first bytes on a connection to a relay.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RelayRequest {
    /// Asks it to give this handshake request to the listener, and to join the two.
    Forward(Endpoint, Vec<u8>),
    /// Leaves the connection with the relay, which uses it in place of a dial to that process. The
    /// random bytes make each request unlike any other.
    Park(ProcessTag, [u8; 8]),
}

pub(crate) const RELAY_PROTOCOL: ProtocolId = *b"anyrela1";
const ENDPOINT_BYTES: usize = 128;
const SIGNED_BYTES: usize = RELAY_PROTOCOL.len() + 1 + ENDPOINT_BYTES + REQUEST_BYTES;

impl RelayRequest {
    /// The size of each.
    pub const BYTES: usize = SIGNED_BYTES + size_of::<Key>();
    /// What a relay or a shared port answers in place of a listener that it knows to have closed.
    pub const GONE: Response = [0xfe; _];
    /// What an entrance behind NAT answers when it has found no way yet. The listener's addresses
    /// may be this host's own there, so their refusals prove nothing.
    pub const LATER: Response = [0xfd; _];

    /// Its bytes, signed with `key`.
    pub fn sign(&self, key: &Key) -> Vec<u8> {
        let mut bytes = match self {
            Self::Forward(endpoint, request) => {
                let endpoint = endpoint.to_bytes::<ENDPOINT_BYTES>();
                [&RELAY_PROTOCOL[..], &[0], &endpoint, request].concat()
            }
            Self::Park(tag, nonce) => [&RELAY_PROTOCOL[..], &[1], tag, nonce].concat(),
        };
        bytes.resize(SIGNED_BYTES, 0);
        bytes.extend(key.derive("relay", &[&bytes]).0);
        bytes
    }

    /// `None` means that the bytes are no request, or were not signed with `key`.
    pub fn verify(bytes: &[u8], key: &Key) -> Option<Self> {
        let (signed, proof) = bytes.split_at_checked(SIGNED_BYTES)?;
        if !key.verifies("relay", &[signed], proof) {
            return None;
        }
        match signed.strip_prefix(&RELAY_PROTOCOL)? {
            [0, rest @ ..] => {
                let (endpoint, request) = rest.split_at(ENDPOINT_BYTES);
                Some(Self::Forward(
                    Endpoint::from_bytes(endpoint).ok()?,
                    request.into(),
                ))
            }
            [1, rest @ ..] => {
                let (tag, rest) = rest.split_first_chunk()?;
                Some(Self::Park(*tag, *rest.first_chunk()?))
            }
            _ => None,
        }
    }
}

impl Endpoint {
    /// The process that listens there, if its [`Network`](crate::Network) had a tag.
    pub fn process(&self) -> ProcessTag {
        *self.id.first_chunk().expect("an id is longer")
    }
}

/// Within a process, ids must differ surely and not only probably, so they are counted.
pub(crate) fn listener_id(tag: ProcessTag, number: u32) -> ListenerId {
    let ([a, b, c, d, e], [f, g, h, _]) = (tag, number.to_le_bytes());
    [a, b, c, d, e, f, g, h]
}

impl fmt::Display for Entrance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (tag, key) = (hex::encode(self.tag), hex::encode(self.key.0));
        write!(f, "{}/{tag}/{key}", self.address)
    }
}

impl FromStr for Entrance {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let read = || {
            let mut parts = text.split('/');
            Some(Self {
                address: parts.next()?.parse().ok()?,
                tag: hex::FromHex::from_hex(parts.next()?).ok()?,
                key: Key(hex::FromHex::from_hex(parts.next()?).ok()?),
            })
        };
        read().ok_or("it is not ADDRESS/TAG/KEY")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_holds_only_whole_and_with_its_key() {
        let endpoint = Endpoint {
            id: [7; _],
            port: 80,
            addresses: vec![[192, 0, 2, 1].into()],
        };
        let key = Key([1; _]);
        let forward = RelayRequest::Forward(endpoint, vec![3; REQUEST_BYTES]);
        for request in [forward, RelayRequest::Park([9; _], [7; _])] {
            let bytes = request.sign(&key);
            assert_eq!(RelayRequest::verify(&bytes, &key), Some(request));
            assert_eq!(RelayRequest::verify(&bytes, &Key([2; _])), None);
            for index in 0..RelayRequest::BYTES {
                let mut changed = bytes.clone();
                changed[index] ^= 1;
                assert_eq!(RelayRequest::verify(&changed, &key), None);
                assert_eq!(RelayRequest::verify(&bytes[..index], &key), None);
            }
        }
    }
}
