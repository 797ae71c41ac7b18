//! The control plane: how ranks find each other, exchange what they need at start-up, and learn
//! that one has failed, left or died. It holds the core's only sockets.
//!
//! A `line` carries messages between two parties through resets and cuts, and a `board` is one
//! party's door and lines. A rank's `seat` visits the `meeting`, and then becomes part of the
//! `mesh`, whose `server` thread runs for as long as the communicator lives.

mod address;
mod alarm;
mod board;
mod fixed;
mod id;
mod line;
mod meeting;
mod mesh;
mod roll_call;
mod seat;
mod secret;
mod server;
mod stack;
mod survivors;

pub(crate) use alarm::Alarm;
use anyccl_planner::Rank;
use anyccl_socket::Endpoint;
pub(crate) use anyccl_socket::Key as Secret;
pub use id::UniqueId;
pub(crate) use meeting::{host_local_meeting, host_meeting, host_meeting_with};
pub(crate) use mesh::Mesh;
pub(crate) use seat::{Seat, Welcome};
use serde::{Deserialize, Serialize};

use crate::communicator::{Farewell, Names};
use crate::diagnosis::Remark;
use crate::{Error, Result};

/// Changes with the form of an id, or of a `Join`.
const WIRE_VERSION: u16 = 2;
/// Changes with anything else that ranks must do alike: messages, plans and the link protocol.
const BUILD: &str = concat!(env!("CARGO_PKG_VERSION"), "+", env!("SOURCE_HASH"));

/// Names a party: the id of its door.
type Party = [u8; 8];

/// A rank that has gone, with its host if it is lost.
type Notice = (Rank, Farewell, Option<String>);

/// How a rank is reached, and what errors call its host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Contact {
    #[serde(with = "endpoint")]
    endpoint: Endpoint,
    pub host: String,
    stack: stack::Stack,
    /// Where its door listens too, until the rank knows whether all others share its stack.
    loopback: Option<std::net::IpAddr>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Message {
    /// To the meeting point. It stays the first variant, with the version first, in every release.
    Join {
        version: u16,
        build: String,
        /// A hash of the job's name, if the rank and the size are those of the launcher.
        job: Option<[u8; 8]>,
        rank: Rank,
        size: u32,
        contact: Contact,
        /// Whether the meeting point is in the rank's own process.
        is_host: bool,
    },
    /// From the meeting point: the communicator cannot start. It stays the second variant.
    Refused(Error),
    /// From the meeting point: it lives in the process of this rank.
    HostedBy(Rank, String),
    /// From the meeting point: all have come.
    Welcome(Welcome),
    /// Opens a line of the mesh, with the sender's rank and host.
    Hello(Rank, String),
    /// One round of an exchange.
    Share { round: u32, values: Vec<Vec<u8>> },
    /// Passed on to every rank: these will do no more.
    Gone(Vec<Notice>),
    /// Passed on to every rank: the communicator has failed.
    Failed(Error),
    /// Between two ranks, about their calls.
    Remark(Remark),
    /// To the first of a shrink's survivors. Nothing withdraws the last one.
    Request(Option<survivors::Request>),
    /// Its answer, for the seat that asked.
    Reply(Party, Result<Welcome>),
    /// To the meeting point, ahead of a `Join`.
    Names(Names),
    /// From the meeting point: how long it has waited, and for whom.
    Overdue(String),
    /// Passed on to every rank, while some rank cannot hear another.
    Reports(Vec<roll_call::Report>),
    /// The sender was cut off for too long, and has given the receiver up.
    CutOff,
    /// The sender's process is exiting with success.
    Exiting,
}

/// Reads bytes as a frame and as a message, for fuzzing. Says whether they are either.
#[doc(hidden)]
pub fn parse_control_message(bytes: &[u8]) -> bool {
    let frame = postcard::from_bytes::<line::Frame<'_>>(bytes);
    frame.is_ok() | postcard::from_bytes::<Message>(bytes).is_ok()
}

pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    Ok(anyccl_socket::random()?)
}

/// A hash of at most 32 bytes that is the same on every host.
pub(crate) fn hash<const N: usize>(parts: &[&[u8]]) -> [u8; N] {
    let all = Secret([0; _]).derive("hash", parts).0;
    std::array::from_fn(|index| all[index])
}

/// Serde for an [`Endpoint`].
mod endpoint {
    use anyccl_socket::Endpoint;
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(endpoint: &Endpoint, to: S) -> Result<S::Ok, S::Error> {
        let bytes = endpoint.to_bytes::<256>();
        to.serialize_bytes(&bytes[..bytes.len().min(10 + 17 * endpoint.addresses.len())])
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<Endpoint, D::Error> {
        Endpoint::from_bytes(<&[u8]>::deserialize(from)?).map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        /// Small bytes reach deep into the variants, and large ones make huge lengths.
        #[test]
        fn a_message_that_parses_is_no_larger_than_its_bytes(
            bytes in vec(prop_oneof![4 => 0u8..12, 1 => any::<u8>()], 0..80),
        ) {
            if let Ok(message) = postcard::from_bytes::<Message>(&bytes) {
                let again = postcard::to_stdvec(&message).unwrap();
                prop_assert!(again.len() <= 4 * bytes.len());
                prop_assert!(parse_control_message(&again));
            }
        }
    }
}
