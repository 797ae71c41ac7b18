//! The unique id, which leads ranks to their rendezvous.

use std::collections::HashSet;
use std::fmt;

use anyccl_settings::Settings;
use anyccl_socket::{Endpoint, Key};
use bytemuck::{Pod, Zeroable};

use crate::message::WIRE_VERSION;
use crate::{Error, Result};

/// Names a communicator that is about to start: where its ranks meet, and their secret.
///
/// One rank makes it, and hands it to the others by any means. It serves one communicator.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct UniqueId(Layout);

#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
struct Layout {
    magic: [u8; 6],
    /// This and `magic` keep their places in every release.
    version: u8,
    flags: u8,
    /// The rendezvous's listener. There is room for four IPv6 addresses, or fourteen of IPv4.
    endpoint: [u8; 84],
    /// A hash of its network namespace.
    namespace: [u8; 4],
    secret: [u8; 32],
}

/// What an id says of a rendezvous that rank 0 has yet to open, besides its address.
#[derive(Clone, Copy, Default)]
pub(crate) struct Fixed {
    /// Other hosts may know rank 0's by another address, so it listens on all.
    pub everywhere: bool,
    /// The user did not choose the port, so a spare one will do even for a job without a name.
    pub may_move: bool,
}

const MAGIC: [u8; 6] = *b"anyccl";
const FIXED: u8 = 1;
const EVERYWHERE: u8 = 2;
const MAY_MOVE: u8 = 4;

impl UniqueId {
    /// The size of an id, which is that of `ncclUniqueId`.
    pub const BYTES: usize = 128;

    /// The id as bytes, to hand to the other ranks.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        bytemuck::cast(self.0)
    }

    /// The id that [`to_bytes`](Self::to_bytes) gave.
    pub fn from_bytes(bytes: &[u8; Self::BYTES]) -> Result<Self> {
        let id = Self(bytemuck::cast(*bytes));
        let Layout { magic, version, .. } = id.0;
        if magic == MAGIC && version != WIRE_VERSION {
            return Err(Error::usage(format_args!(
                "the unique id has wire version {version} and this rank has {WIRE_VERSION}; \
                 install the same anyccl on every host"
            )));
        }
        let has_known_flags = id.0.flags & !(FIXED | EVERYWHERE | MAY_MOVE) == 0;
        if magic != MAGIC || !has_known_flags || id.endpoint().is_err() {
            return Err(Error::argument(
                "this is not a unique id of anyccl's: it is damaged, or the rank that made it \
                 runs another library",
            ));
        }
        Ok(id)
    }

    /// The same rendezvous with another secret.
    #[doc(hidden)]
    pub fn with_secret(mut self, secret: &Key) -> Self {
        self.0.secret = secret.0;
        self
    }

    /// Those of `ids` over which `size` ranks can be spread. An id that names an address has no
    /// secret, and ranks often pass the same one many times.
    #[doc(hidden)]
    pub fn distinct(ids: &[Self], size: u32) -> Vec<Self> {
        let are_open = ids.iter().all(|id| id.fixed().is_none());
        let mut seen = HashSet::new();
        let distinct = ids.iter().filter(|id| seen.insert(id.to_bytes())).copied();
        Vec::from_iter(distinct.take(if are_open { size as usize } else { 1 }))
    }

    /// The id of a rendezvous that has just opened in `namespace`.
    pub(crate) fn open(endpoint: &Endpoint, namespace: [u8; 4], secret: &Key) -> Self {
        Self(Layout {
            magic: MAGIC,
            version: WIRE_VERSION,
            flags: 0,
            endpoint: endpoint.to_bytes(),
            namespace,
            secret: secret.0,
        })
    }

    /// The id of a rendezvous that rank 0 will open.
    pub(crate) fn unopened(endpoint: &Endpoint, fixed: Fixed) -> Self {
        let mut id = Self::open(endpoint, [0; _], &Key([0; _]));
        id.0.flags = FIXED
            | (EVERYWHERE * u8::from(fixed.everywhere))
            | (MAY_MOVE * u8::from(fixed.may_move));
        id
    }

    pub(crate) fn fixed(&self) -> Option<Fixed> {
        let has = |flag| self.0.flags & flag != 0;
        has(FIXED).then(|| Fixed {
            everywhere: has(EVERYWHERE),
            may_move: has(MAY_MOVE),
        })
    }

    pub(crate) fn endpoint(&self) -> Result<Endpoint> {
        Ok(Endpoint::from_bytes(&self.0.endpoint)?)
    }

    pub(crate) fn namespace(&self) -> [u8; 4] {
        self.0.namespace
    }

    pub(crate) fn secret(&self) -> Key {
        Key(self.0.secret)
    }
}

/// What ranks prove to each other: the id's secret and the user's together.
pub(crate) fn key(secret: &Key, settings: &Settings) -> Key {
    let given = settings.secret.as_ref().map_or("", |secret| &secret.0);
    secret.derive("given", &[given.as_bytes()])
}

/// A hash of at most 32 bytes that is the same on every host.
pub(crate) fn hash<const N: usize>(parts: &[&[u8]]) -> [u8; N] {
    let all = Key([0; _]).derive("hash", parts);
    std::array::from_fn(|index| all.0[index])
}

/// A port below those that the kernel hands out, and those that `Launch::port` gives.
pub(crate) fn spare_port(seed: [u8; 8]) -> u16 {
    10_300 + (u64::from_le_bytes(seed) % 9_700) as u16
}

impl fmt::Debug for UniqueId {
    /// Leaves out the secret.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let endpoint = self.endpoint().map(|endpoint| endpoint.to_string());
        write!(f, "UniqueId({})", endpoint.unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_survives_being_bytes() {
        for address in ["127.0.0.1:65535", "[::1]:1"] {
            let id = UniqueId::at(address).unwrap();
            assert_eq!(UniqueId::from_bytes(&id.to_bytes()), Ok(id));
        }
    }

    #[test]
    fn foreign_bytes_and_other_versions_are_refused() {
        let error = UniqueId::from_bytes(&[0; _]).unwrap_err();
        assert!(error.to_string().contains("not a unique id"), "{error}");
        let mut bytes = UniqueId::at("127.0.0.1:1").unwrap().to_bytes();
        bytes[MAGIC.len()] = 99;
        let error = UniqueId::from_bytes(&bytes).unwrap_err();
        assert!(error.to_string().contains("wire version 99"), "{error}");
    }
}
