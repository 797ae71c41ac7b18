//! Finds out why a communicator is stuck, and turns what would be a hang into an error or a warning.
//!
//! Each rank's [`Recorder`] keeps a journal of its recent calls. A few times a second, its control
//! thread gives the [`Diagnosis`] a [`Snapshot`] of the links, and carries messages between the ranks.
//!
//! | Module | Finds |
//! |---|---|
//! | `watchdog` | A stall, and whether it is a timeout or a wait for a rank that has exited |
//! | `losses` | When a lost rank fails the ranks that do not wait for it |
//! | `mismatch` | The rank that made another call |
//! | `wait_for` | The rank that is late, or a cycle of ranks that wait for each other |
//! | `delivery` | Data that was sent and never received |
//! | `activity`, `timeline` | What a rank is doing now, and when its device ran each call |
//!
//! Nothing here does I/O, reads a clock or calls a device, so a simulation can run all of it.

#![forbid(unsafe_code)]

mod activity;
mod chain;
mod delivery;
mod journal;
mod links;
mod losses;
mod message;
mod mismatch;
mod recorder;
mod snapshot;
mod timeline;
mod trace;
mod wait_for;
mod watchdog;
mod words;

use std::sync::Arc;

pub use activity::Activity;
use anyccl_host::{Error, ErrorKind, Result};
use anyccl_planner::Rank;
use anyccl_process::Instant;
use anyccl_scheduler::Chunks;
pub use delivery::{Delivery, Unreceived};
pub use journal::Calls;
pub use links::LinkState;
use message::{Message, Outbox};
pub use recorder::Recorder;
pub use snapshot::Snapshot;
pub use timeline::Timeline;
pub use trace::{Moment, trace_events};
pub use watchdog::{DELIVERY, GRACE, Wait};
pub use words::Words;

/// The control thread's state for one rank of one communicator.
pub struct Diagnosis {
    recorder: Arc<Recorder>,
    watchdog: watchdog::Watchdog,
    losses: losses::Losses,
    mismatch: mismatch::Detector,
    wait_for: wait_for::Tracker,
    outbox: Outbox,
}

/// Why the communicator cannot go on.
#[derive(Debug)]
pub enum Failure {
    /// This rank has noticed it.
    Local(Error),
    /// The ranks have made a mistake together, and the error names them.
    Joint(Error),
}

impl Diagnosis {
    /// It watches the calls of `recorder`.
    pub fn new(recorder: Arc<Recorder>) -> Self {
        Self {
            recorder,
            watchdog: Default::default(),
            losses: Default::default(),
            mismatch: Default::default(),
            wait_for: Default::default(),
            outbox: Vec::new(),
        }
    }

    /// Takes in a payload of the diagnosis of `rank`. All ranks run one build, so any other bytes
    /// are damaged, and are dropped.
    pub fn handle(&mut self, rank: Rank, payload: &[u8], snapshot: &Snapshot<'_>) {
        let Ok(message) = postcard::from_bytes(payload) else {
            return;
        };
        let recorder = &*self.recorder;
        match message {
            Message::Digest(digest) => self.mismatch.handle_digest(rank, digest),
            Message::HistoryRequest => {
                let history = self.mismatch.history_for(rank, recorder);
                self.outbox.push((rank, Message::History(history)));
            }
            Message::History(history) => self.mismatch.handle_history(rank, history),
            Message::Counts(counts) => {
                let own = recorder.delivery.lock().handle(rank, counts);
                self.outbox.push((rank, Message::CountsReply(own)));
            }
            Message::CountsReply(counts) => recorder.delivery.lock().handle_reply(rank, counts),
            Message::Waiting(needs) => {
                // Messages of different sizes may take different links, and so never meet.
                let calls = &recorder.calls;
                if calls.is_exact() && needs.contradict(&calls.journal(), rank, snapshot.call_time)
                {
                    self.mismatch.suspect = Some(rank);
                }
                self.wait_for.handle_needs(rank, needs, snapshot.now);
            }
            Message::Chain(chain) => self.wait_for.handle_chain(rank, chain, snapshot.now),
        }
    }

    /// Returns the communicator's failure, if this has found one. Call it at least every 100 ms.
    pub fn advance(&mut self, snapshot: &Snapshot<'_>) -> Option<Failure> {
        let recorder = &*self.recorder;
        let outbox = &mut self.outbox;
        let counts = recorder.delivery.lock().take_unsent().into_iter();
        outbox.extend(counts.map(|(peer, counts)| (peer, Message::Counts(counts))));
        let mut stall = None;
        if !snapshot.has_failed && snapshot.own_exit.is_none() {
            recorder.calls.note_moved(snapshot.chunks.moved);
            let outcome = self.watchdog.inspect(recorder, snapshot).and_then(|found| {
                stall = found;
                self.losses.inspect(recorder, snapshot, stall.is_some())
            });
            if let Err(error) = outcome {
                return Some(Failure::Local(error));
            }
        }
        let stall = stall.as_ref();
        let cycle = self.wait_for.advance(recorder, snapshot, stall, outbox);
        let mismatch = self.mismatch.advance(recorder, snapshot, stall, outbox);
        // Ranks that made different calls wait for each other too, but that says less.
        let cycle = cycle.filter(|_| !self.mismatch.is_comparing());
        mismatch.or(cycle).map(Failure::Joint)
    }

    /// What to send to other ranks, for their [`handle`](Self::handle).
    pub fn payloads(&mut self) -> impl Iterator<Item = (Rank, Vec<u8>)> {
        let messages = self.outbox.drain(..);
        messages.map(|(rank, message)| (rank, anyccl_control::encode(&message)))
    }
}
