use std::fmt;

use anyccl_socket::Endpoint;

use super::fixed::Fixed;
use super::{Secret, WIRE_VERSION};
use crate::{Error, Result, Settings};

/// Names a communicator that is about to start: where its ranks meet, and their secret.
///
/// One rank makes it, and hands it to the others by any means. It serves one communicator.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct UniqueId {
    /// The meeting point's door, and then a hash of its network namespace.
    pub(crate) door: [u8; DOOR_BYTES],
    /// Plain bytes, since an id is `Copy`.
    secret: [u8; 32],
    /// Nobody listens yet: rank 0 will.
    pub(super) fixed: Option<Fixed>,
}

const MAGIC: [u8; 6] = *b"anyccl";
/// Room for four IPv6 addresses, or thirteen of IPv4.
const ENDPOINT_BYTES: usize = 80;
const DOOR_BYTES: usize = ENDPOINT_BYTES + 4;

impl UniqueId {
    /// The size of an id, which is that of `ncclUniqueId`.
    pub const BYTES: usize = 128;

    /// The id as bytes, to hand to the other ranks.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let fields = (&self.door[..], self.secret, self.fixed);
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
        let (door, secret, fixed): (&[u8], _, _) =
            postcard::from_bytes(rest).map_err(|_| foreign())?;
        let id = Self {
            door: door.try_into().map_err(|_| foreign())?,
            secret,
            fixed,
        };
        id.endpoint().map(|_| id).map_err(|_| foreign())
    }

    /// The id of a meeting point that is open already.
    pub(crate) fn of(door: [u8; DOOR_BYTES], secret: Secret) -> Self {
        Self {
            door,
            secret: secret.0,
            fixed: None,
        }
    }

    /// The id of a meeting point that has just opened in `namespace`.
    pub(super) fn open(endpoint: &Endpoint, namespace: [u8; 4], secret: Secret) -> Self {
        let mut door = [0; DOOR_BYTES];
        door[..ENDPOINT_BYTES].copy_from_slice(&endpoint.to_bytes::<ENDPOINT_BYTES>());
        door[ENDPOINT_BYTES..].copy_from_slice(&namespace);
        Self::of(door, secret)
    }

    /// The id of a meeting point that rank 0 will open.
    pub(super) fn fixed(endpoint: &Endpoint, fixed: Fixed) -> Self {
        Self {
            fixed: Some(fixed),
            ..Self::open(endpoint, [0; _], Secret([0; _]))
        }
    }

    pub(crate) fn secret(&self) -> Secret {
        Secret(self.secret)
    }

    pub(super) fn endpoint(&self) -> Result<Endpoint> {
        Ok(Endpoint::from_bytes(&self.door[..ENDPOINT_BYTES])?)
    }

    pub(super) fn is_from(&self, namespace: [u8; 4]) -> bool {
        self.door.ends_with(&namespace)
    }
}

/// What ranks prove to each other: the id's secret and the user's together.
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
