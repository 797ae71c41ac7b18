//! Lets the other GPUs of a host read a registered buffer.
//!
//! A rank in another process must attach it first, which only its caller may do. So the owner makes
//! an offer over the control plane, the peer answers at its next call, and calls copy until then.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use anyccl_planner::Rank;
use anyccl_plugin_api::abi::IpcHandle;
use anyccl_scheduler::{Block, End};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Entry, Handle};
use crate::{Error, Result};

/// What lies between the callers and the control thread.
#[derive(Default)]
pub(crate) struct Inbox {
    /// It orders nothing: a caller that sees it late only copies for longer.
    needs_caller: AtomicBool,
    incoming: Mutex<Vec<(Rank, Vec<u8>)>>,
    outgoing: Mutex<Vec<(Rank, Vec<u8>)>>,
}

/// Each names a registration by its owner's number.
#[derive(Serialize, Deserialize)]
enum Message {
    /// With an IPC handle, and the shift if that were attached at address zero.
    Offer(u64, Vec<u8>, u64),
    /// With the shift, or why there is none.
    Answer(u64, Result<u64, String>),
    Withdraw(u64),
}

#[derive(Default)]
pub(super) struct Peers {
    lent: HashMap<(Rank, u64), Access>,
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

impl Inbox {
    pub fn deliver(&self, rank: Rank, message: Vec<u8>) {
        self.incoming.lock().push((rank, message));
        self.needs_caller.store(true, Relaxed);
    }

    pub fn take_outgoing(&self) -> Vec<(Rank, Vec<u8>)> {
        std::mem::take(&mut self.outgoing.lock())
    }

    #[inline]
    pub(super) fn needs_caller(&self) -> bool {
        self.needs_caller.load(Relaxed)
    }
}

impl Peers {
    /// As [`Lender::reach`](anyccl_scheduler::Lender::reach), for a link between two kernels.
    pub fn lend(
        &mut self,
        comm: &Handle,
        entry: &Entry,
        end: &Arc<End>,
        until: u64,
    ) -> Option<u64> {
        let peer = end.key.peer;
        let access = self.lent.entry((peer, entry.number)).or_insert_with(|| {
            Access::open(comm, entry, peer)
                .map_err(|why| comm.log_copy(&entry.range, why))
                .unwrap_or_default()
        });
        let (shift, end) = (access.shift?, Arc::downgrade(end));
        (access.links).retain(|(other, _)| !other.ptr_eq(&end) && other.strong_count() > 0);
        access.links.push((end, until - 1));
        Some(shift)
    }

    /// Has the peers release a buffer, once they have read what was lent.
    pub fn withdraw(&mut self, comm: &Handle, number: u64) {
        for (key, access) in &mut self.lent {
            access.is_deregistered |= key.1 == number;
        }
        self.send_withdrawals(comm);
    }

    #[cold]
    pub fn serve(&mut self, comm: &Handle) {
        let (inbox, arena) = (&comm.condition.registrations, comm.device.arena());
        inbox.needs_caller.store(false, Relaxed);
        let incoming = std::mem::take(&mut *inbox.incoming.lock());
        for (peer, message) in incoming {
            match postcard::from_bytes(&message) {
                Ok(Message::Offer(number, handle, shift)) => {
                    let bytes = handle.try_into().unwrap_or([0; _]);
                    let shift = arena.attach(&IpcHandle { bytes }).map(|block| {
                        let address = block.allocation.device;
                        self.attached.insert((peer, number), block);
                        address.wrapping_add(shift)
                    });
                    let shift = shift.map_err(|why| why.to_string());
                    send(comm, peer, &Message::Answer(number, shift));
                }
                Ok(Message::Answer(number, Ok(shift))) => {
                    (self.lent.entry((peer, number))).and_modify(|own| own.shift = Some(shift));
                }
                Ok(Message::Answer(_, Err(why))) => {
                    tracing::info!(target: "ALLOC", "{peer} gets copies of a registered buffer: {why}");
                }
                Ok(Message::Withdraw(number)) => {
                    self.has_retired |= self.attached.remove(&(peer, number)).is_some();
                }
                Err(error) => tracing::warn!("{peer} has sent a damaged message: {error}"),
            }
        }
        // Its owner cannot have the memory back until then.
        self.has_retired = self.has_retired && !arena.collect();
        inbox.needs_caller.fetch_or(self.has_retired, Relaxed);
        self.send_withdrawals(comm);
    }

    fn send_withdrawals(&mut self, comm: &Handle) {
        self.lent.retain(|&(peer, number), access| {
            if !access.is_deregistered {
                return true;
            }
            let is_read = |(end, last): &(Weak<End>, u64)| {
                end.upgrade()
                    .is_some_and(|end| end.has_loans() && !end.is_freed(*last))
            };
            let is_read = access.links.iter().any(is_read);
            (comm.condition.registrations.needs_caller).fetch_or(is_read, Relaxed);
            if !is_read && access.is_offered {
                send(comm, peer, &Message::Withdraw(number));
            }
            is_read
        });
    }
}

impl Access {
    fn open(comm: &Handle, entry: &Entry, peer: Rank) -> Result<Self> {
        let [own, other] = [comm.condition.rank, peer].map(|rank| comm.queue.topology.member(rank));
        let is_local = own.process == other.process;
        if !is_local || own.device.id != other.device.id {
            if !entry.is_coherent() {
                return Err(Error::usage("other GPUs do not see it during a kernel"));
            }
            let (handle, offset) = comm.device.context().export_memory(entry.range.start)?;
            if !is_local {
                let shift = offset.wrapping_sub(entry.range.start);
                send(
                    comm,
                    peer,
                    &Message::Offer(entry.number, handle.bytes.into(), shift),
                );
            }
        }
        Ok(Self {
            shift: is_local.then_some(0),
            is_offered: !is_local,
            ..Self::default()
        })
    }
}

fn send(comm: &Handle, peer: Rank, message: &Message) {
    let bytes = postcard::to_stdvec(message).expect("it is plain data");
    let condition = &comm.condition;
    condition.registrations.outgoing.lock().push((peer, bytes));
    condition.control_thread.wake();
}
