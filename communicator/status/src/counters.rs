//! What a process tells of its ranks. The fields' names are those of `anyccl status --json`.

use serde::{Deserialize, Serialize};

/// One rank of one communicator. Peers have their numbers in that communicator, and *recent* means
/// the last ten seconds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    /// The communicator's id, as in the log.
    pub communicator: String,
    /// The name that the program has given the communicator.
    pub name: Option<String>,
    /// `ANYCCL_JOB`, or the launcher's name for the job.
    pub job: Option<String>,
    /// The number of ranks.
    pub size: u32,
    /// This rank.
    pub rank: u32,
    /// Its number in the whole job, by which errors call it.
    pub job_rank: u32,
    /// Its host.
    pub host: String,
    /// Its process.
    pub pid: u32,
    /// Its device.
    pub device: String,
    /// The transports between it and its peers.
    pub transports: Vec<String>,
    /// Whether a vendor's library serves it, whose waits and bytes are not counted.
    pub uses_vendor: bool,
    /// What it is doing.
    pub state: State,
    /// The call that it is in, or else its last one.
    pub call: Option<String>,
    /// For how long it has neither made a call nor moved data.
    pub still_seconds: f64,
    /// The peers that it is waiting for.
    pub awaits: Vec<u32>,
    /// The communicator's failure.
    pub failure: Option<String>,
    /// The calls that it has made. A group counts as one.
    pub calls: u64,
    /// The collectives among them, unless a graph hides their number.
    pub collectives: Option<u64>,
    /// All the time that it has waited.
    pub wait_seconds: f64,
    /// The part of the recent time that it has waited, from zero to one.
    pub wait_share: f64,
    /// The peers that it has ever waited for, with the most awaited of late first.
    pub waits: Vec<PeerWait>,
    /// The bytes that its calls put into links.
    pub bytes_sent: u64,
    /// The bytes that they take from links.
    pub bytes_received: u64,
    /// Its recent rate of sending.
    pub bytes_per_second: f64,
    /// The bytes that its transports have sent again.
    pub bytes_resent: u64,
    /// The ways by which it sends: those with resends first, and then the busiest.
    pub paths: Vec<Path>,
}

/// What a rank is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// It has no unfinished call, as far as its links show.
    #[default]
    Idle,
    /// It has made a call, and its stream has not come to it.
    Queued,
    /// It is in a call, and lacks nothing from its peers.
    Running,
    /// It is in a call, and lacks a peer's data, or room for its own.
    Waiting,
    /// Its communicator is suspended.
    Suspended,
    /// Its communicator has failed.
    Failed,
    /// It has destroyed, aborted or revoked its communicator.
    Left,
    /// It has died, or the others have given it up.
    Lost,
    /// It did not answer in time, and is not known to be lost.
    NotAnswering,
}

/// A rank's waits for one peer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PeerWait {
    /// The peer.
    pub peer: u32,
    /// All the time.
    pub seconds: f64,
    /// The part of the recent time.
    pub share: f64,
}

/// What a rank sends to one peer by one port.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Path {
    /// The receiver.
    pub peer: u32,
    /// The transport, or `device` for a GPU's memory.
    pub transport: String,
    /// The sender's port, if that is known.
    pub port: Option<String>,
    /// The bytes that calls put into its links.
    pub bytes_sent: u64,
    /// Their recent rate.
    pub bytes_per_second: f64,
    /// The bytes that the transport has sent again.
    pub bytes_resent: u64,
}

/// A rank as the others know it, which serves when it does not answer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    /// As in [`Counters`].
    pub job_rank: u32,
    /// Its host, once start-up has told it.
    pub host: Option<String>,
    /// Its device's plugin, likewise.
    pub device: Option<String>,
    /// `Left`, `Lost`, or else `NotAnswering`.
    pub state: State,
    /// How it has left or was lost.
    pub failure: Option<String>,
}

/// A rank that waits at the rendezvous, and so has no communicator yet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Joining {
    /// As in [`Counters`], like the next four.
    pub job: Option<String>,
    /// The rank that it claims.
    pub rank: u32,
    /// The number of ranks.
    pub size: u32,
    /// Its host.
    pub host: String,
    /// Its process.
    pub pid: u32,
    /// How long it has waited.
    pub seconds: f64,
}

/// One process's answer. All of its communicators belong to one job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// Its ranks.
    pub ranks: Vec<Counters>,
    /// The ids of some of their communicators, each with all of its ranks.
    pub members: Vec<(String, Vec<Member>)>,
    /// Its ranks that have no communicator yet.
    pub joining: Vec<Joining>,
}

impl State {
    /// Its name in JSON and in Prometheus text.
    pub fn name(self) -> &'static str {
        match self {
            Self::Idle => "idle",
            Self::Queued => "queued",
            Self::Running => "running",
            Self::Waiting => "waiting",
            Self::Suspended => "suspended",
            Self::Failed => "failed",
            Self::Left => "left",
            Self::Lost => "lost",
            Self::NotAnswering => "not_answering",
        }
    }
}
