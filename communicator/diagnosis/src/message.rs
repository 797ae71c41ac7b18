//! What one rank tells another about calls.

use serde::{Deserialize, Serialize};

use crate::Rank;
use crate::chain::WaitChain;
use crate::delivery::Counts;
use crate::journal::{Digest, History, Needs};

pub(crate) type Outbox = Vec<(Rank, Message)>;

#[derive(Serialize, Deserialize)]
pub(crate) enum Message {
    /// Sent unasked, whenever it has changed.
    Digest(Digest),
    HistoryRequest,
    History(History),
    /// The sender has made its last call.
    Counts(Counts),
    /// The reply to that, with the sender's own if it has made its last call too.
    CountsReply(Option<Counts>),
    /// The sender waits for the receiver.
    Waiting(Needs),
    /// What keeps the sender from meeting those needs. `None` means that it knows of nothing.
    Chain(Option<WaitChain>),
}
