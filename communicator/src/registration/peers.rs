//! Lets the other GPUs of a host read a registered buffer.
//!
//! A rank in another process must attach it first, which only its caller may do. So the owner makes
//! an offer over the control plane, the peer answers at its next call, and calls copy until then.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use anyccl_host::{Error, Result};
use anyccl_memory::Arena;
use anyccl_planner::{Planner, Rank};
use anyccl_plugin_api::abi::IpcHandle;
use anyccl_scheduler::{Block, Device, End, Queue};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::entry::{Entry, log_copy};
use crate::notes::Notes;

/// Each names a registration by its owner's number.
#[derive(Serialize, Deserialize)]
enum Message {
    /// With an IPC handle, and the shift if that were attached at address zero.
    Offer(u64, Vec<u8>, u64),
    /// With the shift, or why there is none.
    Answer(u64, Result<u64, String>),
    Withdraw(u64),
}

pub(crate) struct Peers {
    rank: Rank,
    topology: Arc<dyn Planner>,
    notes: Arc<Notes>,
    /// Whether a later call must release or withdraw something. It orders nothing.
    has_work_left: AtomicBool,
    /// It is never held across a call of the device.
    lent: Mutex<HashMap<(Rank, u64), Access>>,
    borrowed: Mutex<Borrowed>,
    arena: Arc<Arena>,
    device: Arc<Device>,
}

#[derive(Default)]
struct Borrowed {
    attached: HashMap<(Rank, u64), Block>,
    /// Whether memory that was attached has yet to be released.
    has_retired: bool,
}

/// One peer's use of one buffer.
#[derive(Default)]
struct Access {
    /// What the peer adds to an address, once it can read the buffer.
    shift: Option<u64>,
    is_offered: bool,
    is_deregistered: bool,
    /// The links that have been lent it, each with the position of its last such chunk.
    links: Vec<(Weak<End>, u64)>,
}

impl Peers {
    pub fn new(queue: &Queue, arena: Arc<Arena>, notes: Arc<Notes>) -> Self {
        Self {
            rank: queue.rank(),
            topology: queue.topology.clone(),
            notes,
            has_work_left: AtomicBool::new(false),
            lent: Mutex::default(),
            borrowed: Mutex::default(),
            arena,
            device: queue.device.clone(),
        }
    }

    /// Answers what peers have said of their buffers. It is a caller's work, since it uses the device.
    #[inline]
    pub fn serve(&self) {
        if self.notes.has_incoming() || self.has_work_left.load(Relaxed) {
            self.answer();
        }
    }

    /// As [`Lender::reach`](anyccl_scheduler::Lender::reach), for a link between two kernels.
    /// The queue must be locked, so that no answer is served meanwhile.
    pub(super) fn lend(&self, entry: &Entry, end: &Arc<End>, until: u64) -> Option<u64> {
        let key = (end.key.peer, entry.number);
        if !self.lent.lock().contains_key(&key) {
            let access = self.open(entry, key.0);
            let access = access.map_err(|why| log_copy(&entry.range, why));
            self.lent.lock().insert(key, access.unwrap_or_default());
        }
        let mut lent = self.lent.lock();
        let access = lent
            .get_mut(&key)
            .filter(|access| !access.is_deregistered)?;
        let (shift, end) = (access.shift?, Arc::downgrade(end));
        (access.links).retain(|(other, _)| !other.ptr_eq(&end) && other.strong_count() > 0);
        access.links.push((end, until - 1));
        Some(shift)
    }

    /// Has the peers release a buffer, once they have read what was lent.
    pub(super) fn withdraw(&self, number: u64) {
        for (key, access) in self.lent.lock().iter_mut() {
            access.is_deregistered |= key.1 == number;
        }
        self.send_withdrawals();
    }

    #[cold]
    fn answer(&self) {
        let borrowed = &mut *self.borrowed.lock();
        let arena = &self.arena;
        self.has_work_left.store(false, Relaxed);
        for (peer, message) in self.notes.take_incoming() {
            match postcard::from_bytes(&message) {
                Ok(Message::Offer(number, handle, shift)) => {
                    let bytes = handle.try_into().unwrap_or([0; _]);
                    let shift = arena.attach(&IpcHandle { bytes }).map(|block| {
                        let address = block.allocation.device;
                        borrowed.attached.insert((peer, number), block);
                        address.wrapping_add(shift)
                    });
                    let shift = shift.map_err(|why| why.to_string());
                    self.send(peer, &Message::Answer(number, shift));
                }
                Ok(Message::Answer(number, Ok(shift))) => {
                    (self.lent.lock().entry((peer, number)))
                        .and_modify(|own| own.shift = Some(shift));
                }
                Ok(Message::Answer(_, Err(why))) => {
                    tracing::info!(target: "ALLOC", "{peer} gets copies of a registered buffer: {why}");
                }
                Ok(Message::Withdraw(number)) => {
                    borrowed.has_retired |= borrowed.attached.remove(&(peer, number)).is_some();
                }
                Err(error) => tracing::warn!("{peer} has sent a damaged message: {error}"),
            }
        }
        // Its owner cannot have the memory back until then.
        borrowed.has_retired = borrowed.has_retired && !arena.collect();
        self.has_work_left.fetch_or(borrowed.has_retired, Relaxed);
        self.send_withdrawals();
    }

    fn send_withdrawals(&self) {
        self.lent.lock().retain(|&(peer, number), access| {
            if !access.is_deregistered {
                return true;
            }
            let is_read = |(end, last): &(Weak<End>, u64)| {
                end.upgrade().is_some_and(|end| !end.is_freed(*last))
            };
            let is_read = access.links.iter().any(is_read);
            self.has_work_left.fetch_or(is_read, Relaxed);
            if !is_read && access.is_offered {
                self.send(peer, &Message::Withdraw(number));
            }
            is_read
        });
    }

    fn send(&self, peer: Rank, message: &Message) {
        let bytes = postcard::to_stdvec(message).expect("it is plain data");
        self.notes.send(peer, bytes);
    }

    fn open(&self, entry: &Entry, peer: Rank) -> Result<Access> {
        let [own, other] = [self.rank, peer].map(|rank| self.topology.member(rank));
        let is_local = own.process == other.process;
        if !is_local || own.device.id != other.device.id {
            if !entry.is_coherent() {
                return Err(Error::usage("other GPUs do not see it during a kernel"));
            }
            let (handle, offset) = self.device.context.export_memory(entry.range.start)?;
            if !is_local {
                let shift = offset.wrapping_sub(entry.range.start);
                self.send(
                    peer,
                    &Message::Offer(entry.number, handle.bytes.into(), shift),
                );
            }
        }
        Ok(Access {
            shift: is_local.then_some(0),
            is_offered: !is_local,
            ..Access::default()
        })
    }
}
