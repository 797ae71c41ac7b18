//! What ranks and rendezvous tell each other.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Contact, Error, ExitReason, Names, PeerId, Rank, Result, Welcome};

/// Changes with the form of an id, or of a [`JoinRequest`].
pub const WIRE_VERSION: u8 = 3;
/// How much longer a rank waits than the rendezvous or a shrink's leader, who can say who is absent.
pub(crate) const LEEWAY: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Message {
    /// To the rendezvous. It stays the first variant in every release.
    Join(JoinRequest),
    /// From the rendezvous: the communicator cannot start. It stays the second variant.
    Refused(Error),
    /// To the rendezvous, ahead of a `Join`.
    Names(Names),
    /// From the rendezvous: it runs in the process of this rank, on this host.
    HostedBy(Rank, String),
    /// From the rendezvous: how long it has waited, and for whom.
    Overdue(String),
    /// From the rendezvous: it stays open as a hub, and whether this rank is hidden from it.
    StaysOpen { is_hidden: bool },
    /// From the rendezvous: all ranks have joined.
    Welcome(Welcome),

    /// The first message between two ranks, with the sender's rank and host.
    Hello(Rank, String),
    /// The number of a round of an all-gather, and its values.
    Gathered(u32, Values),
    /// The same, for the all-gathers that run beside the program's calls.
    GatheredAside(u32, Values),
    /// Gossip: these ranks make no more calls. A lost one comes with its host.
    Exits(Vec<(Rank, ExitReason, Option<String>)>),
    /// Gossip: the communicator has failed.
    Failed(Error),
    /// Gossip, while some rank cannot hear another.
    Reports(Vec<Report>),
    /// The sender was cut off for too long, and has given the receiver up.
    CutOff,
    /// The sender's process is exiting with success.
    Exiting,
    /// To the leader of a shrink. `None` withdraws the sender's last request.
    ShrinkRequest(Option<ShrinkRequest>),
    /// The leader's answer to the request that had this listener.
    ShrinkReply(PeerId, Result<Welcome>),
    /// Bytes of the layer above.
    Payload(Vec<u8>),
}

/// One value of each of some ranks. They lie in one piece, since there may be many thousands.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Values {
    pub lengths: Vec<u32>,
    pub bytes: Vec<u8>,
}

/// A rank's request to a rendezvous.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JoinRequest {
    /// The [`WIRE_VERSION`]. It stays the first field in every release.
    pub version: u8,
    /// Changes with anything else that ranks must do alike: messages, plans and the link protocol.
    pub build: String,
    /// A hash of the job's name, if the rank and the size are those of the launcher.
    pub job: Option<[u8; 8]>,
    /// The rank that it claims.
    pub rank: Rank,
    /// The number of ranks.
    pub size: u32,
    /// How its neighbours reach it.
    pub contact: Contact,
    /// Whether the rendezvous runs in the rank's own process.
    pub is_host: bool,
}

/// Shows that a rank can be reached, and whom it cannot hear.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Report {
    pub rank: Rank,
    /// Counts the rank's reports.
    pub serial: u64,
    /// The neighbours that it has not heard for long.
    pub suspects: Vec<Rank>,
    /// Whether every rank should answer with its own.
    pub wants_replies: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ShrinkRequest {
    /// Sorted.
    pub excluded: Vec<Rank>,
    /// The sender's in the new communicator.
    pub contact: Contact,
}

impl Message {
    /// The sender has proved the key, so only another release sends what this one cannot read.
    pub fn decode(bytes: &[u8]) -> Self {
        postcard::from_bytes(bytes).unwrap_or_else(|_| {
            Self::Refused(Error::usage(
                "a rank speaks another wire version; install the same anyccl on every host",
            ))
        })
    }
}

/// The bytes of a message or a payload.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("postcard refuses only sequences of unknown length")
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn message() -> impl Strategy<Value = Message> {
        let bytes = || vec(any::<u8>(), 0..200);
        let rank = || any::<u32>().prop_map(Rank);
        let exit = (rank(), Just(ExitReason::Died), any::<Option<String>>());
        prop_oneof![
            (rank(), any::<String>()).prop_map(|(rank, host)| Message::Hello(rank, host)),
            (any::<u32>(), vec(any::<u32>(), 0..4), bytes()).prop_map(|(round, lengths, bytes)| {
                Message::Gathered(round, Values { lengths, bytes })
            }),
            vec(exit, 0..4).prop_map(Message::Exits),
            any::<String>().prop_map(|text| Message::Failed(Error::remote(text))),
            bytes().prop_map(Message::Payload),
        ]
    }

    fn is_refusal(bytes: &[u8]) -> bool {
        let message = Message::decode(bytes);
        matches!(message, Message::Refused(error) if error.to_string().contains("wire version"))
    }

    proptest! {
        #[test]
        fn a_message_survives_being_bytes_and_no_part_of_it_is_a_message(message in message()) {
            let bytes = encode(&message);
            prop_assert_eq!(Message::decode(&bytes), message);
            prop_assert!(crate::parse_control_message(&bytes));
            for length in 0..bytes.len() {
                prop_assert!(is_refusal(&bytes[..length]));
            }
        }

        /// The small bytes make other variants, and the large ones huge lengths.
        #[test]
        fn a_damaged_message_is_refused_or_no_larger_than_its_bytes(
            message in message(),
            damage in vec((any::<prop::sample::Index>(), prop_oneof![0u8..16, any::<u8>()]), 1..4),
        ) {
            let mut bytes = encode(&message);
            for (index, byte) in damage {
                *index.get_mut(&mut bytes) = byte;
            }
            let again = encode(&Message::decode(&bytes));
            prop_assert!(is_refusal(&bytes) || again.len() <= bytes.len());
        }
    }

    #[test]
    fn a_length_beyond_the_bytes_is_refused_without_being_allocated() {
        let mut bytes = encode(&Message::Exits(Vec::new()));
        bytes.pop();
        bytes.extend(encode(&(u64::MAX / 2)));
        assert!(is_refusal(&bytes));
    }
}
