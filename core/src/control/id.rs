use std::fmt;
use std::net::ToSocketAddrs;

use anyccl_socket::Endpoint;

use super::{Secret, WIRE_VERSION};
use crate::{Error, Result, Settings};

/// Names a communicator that is about to start: where its ranks meet, and their secret.
///
/// One rank makes it, and hands it to the others by any means. It serves one communicator.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct UniqueId {
    /// The meeting point's door.
    pub(crate) door: [u8; DOOR_BYTES],
    pub(crate) secret: Secret,
    /// Nobody listens yet: rank 0 will.
    pub(super) hosted_by_rank_zero: bool,
}

const MAGIC: [u8; 6] = *b"anyccl";
/// Room for four IPv6 addresses, or fourteen of IPv4.
const DOOR_BYTES: usize = 84;

impl UniqueId {
    /// The size of an id, which is that of `ncclUniqueId`.
    pub const BYTES: usize = 128;

    /// An id that every rank can make for itself from `HOST:PORT`, where rank 0 will listen.
    ///
    /// It holds no secret: unless `ANYCCL_SECRET` is set, whoever can reach the address during
    /// start-up can join.
    pub fn at(address: &str) -> Result<Self> {
        let problem = |cause: &dyn fmt::Display| {
            Error::argument(format_args!(
                "{address:?} is not a usable HOST:PORT: {cause}"
            ))
        };
        let found = address.to_socket_addrs().map_err(|error| problem(&error))?;
        let mut found: Vec<_> = found.filter(|address| address.port() != 0).collect();
        found.sort_by_key(|address| address.is_ipv6());
        found.dedup();
        let first = found
            .first()
            .ok_or_else(|| problem(&"no address, or port 0"))?;
        let endpoint = Endpoint {
            id: [0; _],
            port: first.port(),
            addresses: found.iter().map(|address| address.ip()).collect(),
        };
        Ok(Self {
            door: endpoint.to_bytes(),
            // A name may resolve differently on each host, so only the port is common to all.
            secret: Secret([0; _]).derive("address", &[&endpoint.port.to_le_bytes()]),
            hosted_by_rank_zero: true,
        })
    }

    /// The id as bytes, to hand to the other ranks.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let fields = (&self.door[..], self.secret.0, self.hosted_by_rank_zero);
        let mut bytes = [0; _];
        postcard::to_slice(&(MAGIC, WIRE_VERSION, fields), &mut bytes).expect("it needs under 128");
        bytes
    }

    /// The id that [`to_bytes`](Self::to_bytes) gave.
    pub fn from_bytes(bytes: &[u8; Self::BYTES]) -> Result<Self> {
        let foreign = || {
            Error::argument(
                "this is not a unique id of anyccl's: it is damaged, or the rank that made it \
                 runs another library",
            )
        };
        let head = postcard::take_from_bytes::<([u8; 6], u16)>(bytes);
        let Ok(((MAGIC, version), rest)) = head else {
            return Err(foreign());
        };
        if version != WIRE_VERSION {
            return Err(Error::usage(format_args!(
                "the unique id has wire version {version} and this rank has {WIRE_VERSION}; \
                 install the same anyccl on every host"
            )));
        }
        let (door, secret, hosted_by_rank_zero): (&[u8], _, _) =
            postcard::from_bytes(rest).map_err(|_| foreign())?;
        let id = Self {
            door: door.try_into().map_err(|_| foreign())?,
            secret: Secret(secret),
            hosted_by_rank_zero,
        };
        id.endpoint().map(|_| id).map_err(|_| foreign())
    }

    /// The id of a meeting point that is open already.
    pub(crate) fn of(door: [u8; DOOR_BYTES], secret: Secret) -> Self {
        Self {
            door,
            secret,
            hosted_by_rank_zero: false,
        }
    }

    pub(super) fn endpoint(&self) -> Result<Endpoint> {
        Ok(Endpoint::from_bytes(&self.door)?)
    }

    /// What the ranks prove to each other: the id's secret and the user's together.
    pub(super) fn key(&self, settings: &Settings) -> Result<Secret> {
        if self.hosted_by_rank_zero && settings.encrypt && settings.secret.is_none() {
            return Err(Error::argument(
                "ANYCCL_ENCRYPT needs a key, and an id from an address has none; set ANYCCL_SECRET",
            ));
        }
        Ok(key(&self.secret, settings))
    }
}

pub(super) fn key(secret: &Secret, settings: &Settings) -> Secret {
    let given = settings.secret.as_ref().map_or("", |secret| &secret.0);
    secret.derive("given", &[given.as_bytes()])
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
