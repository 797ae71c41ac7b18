//! A communicator's control connections, as its caller uses them.
//!
//! Each rank has lines to the ranks 1, 2, 4, ... places after it. So it has O(log n) of them, an
//! exchange takes O(log n) rounds, and news reaches every rank round any one that is gone. More
//! are opened only to a rank that it waits for, and past ranks that have left.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use anyccl_planner::Rank;
use parking_lot::{Condvar, Mutex};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::server::Server;
use super::survivors::Request;
use super::{Contact, Message, Party, Seat, Welcome};
use crate::communicator::{Condition, Farewell, Wait};
use crate::{Cancel, Error, ErrorKind, Result};

pub(crate) struct Mesh {
    pub contact: Contact,
    pub(super) shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

pub(super) struct Shared {
    pub condition: Arc<Condition>,
    pub size: u32,
    /// Every rank's, once the ranks have told each other.
    pub contacts: OnceLock<Vec<Contact>>,
    pub mail: Mutex<Mail>,
    pub delivered: Condvar,
}

#[derive(Default)]
pub(super) struct Mail {
    pub outgoing: Vec<(Rank, Message)>,
    /// By round.
    pub shares: Vec<VecDeque<Vec<Vec<u8>>>>,
    /// Each rank's last, and the last answer to this rank's own.
    pub requests: HashMap<Rank, Request>,
    pub reply: Option<(Party, Result<Welcome>)>,
    /// Whether the neighbours have yet to hear that this process is exiting.
    pub exiting: bool,
    pub closing: bool,
}

/// How often a caller that waits for mail looks for a reason to give up.
pub(super) const TICK: Duration = Duration::from_millis(20);

impl Mesh {
    pub fn start(
        seat: Seat,
        size: u32,
        welcome: Welcome,
        condition: Arc<Condition>,
    ) -> Result<Self> {
        let shared = Arc::new(Shared {
            condition,
            size,
            contacts: OnceLock::new(),
            mail: Mutex::new(Mail {
                shares: vec![VecDeque::new(); rounds(size) as usize],
                ..Mail::default()
            }),
            delivered: Condvar::new(),
        });
        let server = Server::new(seat.board, shared.clone(), &welcome.neighbours);
        Ok(Self {
            contact: seat.contact,
            thread: Some(anyccl_host::spawn("anyccl-control", || server.run())?),
            shared,
        })
    }

    /// Lets this rank reach any other.
    pub fn introduce(&self, contacts: Vec<Contact>) {
        let _ = self.shared.contacts.set(contacts);
    }

    /// Tells the neighbours that this rank's end, when it comes, is no death. Waits until they
    /// have heard, for at most `patience`.
    pub fn announce_exit(&self, patience: Duration) {
        let mut mail = self.shared.mail.lock();
        mail.exiting = true;
        self.shared.condition.alarm.ring();
        let delivered = &self.shared.delivered;
        delivered.wait_while_for(&mut mail, |mail| mail.exiting, patience);
    }

    /// Gives every rank's value, by rank. All ranks must make their exchanges in the same order.
    pub fn exchange<T: Serialize + DeserializeOwned>(
        &self,
        value: &T,
        timeout: Option<Duration>,
        cancel: &Cancel,
    ) -> Result<Vec<T>> {
        let (condition, size) = (&self.shared.condition, self.shared.size as usize);
        let garbled = |error: &dyn std::fmt::Display| {
            Error::new(ErrorKind::Internal, format!("garbled exchange: {error}"))
        };
        let _exchanging = condition.calls.exchange();
        // Bruck's all-gather: `values[i]` is that of the rank `i` places before this one.
        let mut values = vec![postcard::to_stdvec(value).map_err(|error| garbled(&error))?];
        for round in 0..rounds(self.shared.size) {
            let (own, distance) = (condition.rank.index(), values.len());
            let count = distance.min(size - distance);
            let [target, source] =
                [distance, size - distance].map(|d| Rank(((own + d) % size) as u32));
            let mut wait = Wait::new(condition, timeout);
            let mut mail = self.shared.mail.lock();
            let share = Message::Share {
                round,
                values: values[..count].to_vec(),
            };
            mail.outgoing.push((target, share));
            condition.alarm.ring();
            values.extend(loop {
                match mail.shares[round as usize].pop_front() {
                    Some(share) if share.len() == count => break share,
                    Some(_) => return Err(garbled(&"a share has the wrong length")),
                    None => {}
                }
                cancel.check()?;
                wait.check([source], "to take part in making a communicator")?;
                self.shared.delivered.wait_for(&mut mail, TICK);
            });
        }
        values.reverse();
        values.rotate_right((condition.rank.index() + 1) % size);
        let values = values.iter().map(|value| postcard::from_bytes(value));
        values
            .collect::<Result<_, _>>()
            .map_err(|error| garbled(&error))
    }
}

impl Drop for Mesh {
    fn drop(&mut self) {
        // Any other farewell, or a failure, has been recorded before.
        self.shared.condition.leave(Farewell::Aborted);
        self.shared.mail.lock().closing = true;
        self.shared.condition.alarm.ring();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

fn rounds(size: u32) -> u32 {
    u64::from(size).next_power_of_two().ilog2()
}
