//! Checks the calls that a vendor group's ranks hand to their library, which checks nothing.
//!
//! Each rank writes the signature of every such call into shared memory, and then reads its peers'
//! for the same call. Of two ranks at least one sees the other's, and does not submit a call that
//! differs. So the library never moves data between them. Ranks on different hosts are left to the
//! diagnosis.

use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use anyccl_planner::{Operation, Rank};
use anyccl_plugin_api::abi::{tag, tags_match};
use anyccl_process::SharedMap;
use anyccl_scheduler::Transfer;
use rustix::fs::FallocateFlags;

use crate::{Error, Result};

/// The calls of one kind that a rank may be ahead of a peer, and still be checked against it.
const DEPTH: u64 = 1024;
/// The low bits of an entry, which tell its call from those of other laps.
const NUMBER_BITS: u32 = 20;

/// For each rank: a word that shows it is there, a ring of its collectives, and for each peer one of
/// its sends and one of its receives.
pub(crate) struct RecentCalls {
    map: SharedMap,
    group: Vec<Rank>,
    own: usize,
    /// How many calls this rank has written to each of its rings.
    counts: Vec<u64>,
}

/// The file's name, which is removed on drop.
pub(crate) struct Name(PathBuf);

impl RecentCalls {
    /// Makes or opens the file for a host's `group` of ranks of the communicator with this `id`.
    pub(crate) fn open(id: [u8; 8], group: &[Rank], rank: Rank) -> Result<(Self, Name)> {
        let id = u64::from_le_bytes(id);
        let rings = 1 + 2 * group.len();
        let name = Name(format!("/dev/shm/anyccl-{id:016x}-{}", group[0].0).into());
        let length = group.len() * (1 + rings * DEPTH as usize);
        let map = || {
            let mut options = OpenOptions::new();
            options.read(true).write(true).create(true).mode(0o600);
            let file = options.custom_flags(libc::O_NOFOLLOW).open(&name.0)?;
            // A page that /dev/shm has no room for would otherwise be a SIGBUS.
            rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, 8 * length as u64)?;
            SharedMap::new(file, 8 * length)
        };
        let calls = Self {
            map: map().map_err(|error| Error::system("make a file in /dev/shm", error))?,
            own: group.partition_point(|&other| other < rank),
            group: group.to_vec(),
            counts: vec![0; rings],
        };
        // The ranks' next exchange publishes it.
        calls.words()[calls.own].store(1, SeqCst);
        Ok((calls, name))
    }

    /// Fails unless every rank has opened this very file.
    pub(crate) fn check_shared(&self) -> Result<()> {
        let marks = &self.words()[..self.group.len()];
        match marks.iter().all(|mark| mark.load(SeqCst) == 1) {
            true => Ok(()),
            false => Err(Error::usage(
                "the ranks of the vendor group do not share /dev/shm",
            )),
        }
    }

    /// Enters this rank's next call, and returns a peer whose own differs.
    pub fn enter(&mut self, call: &Transfer) -> Option<Rank> {
        let place = |peer| self.group.partition_point(|&other| other < peer);
        let only = |peer| place(peer)..place(peer) + 1;
        let peer = call.shape.operation.peer();
        if peer.is_some_and(|peer| self.group.get(place(peer)) != Some(&peer)) {
            return None;
        }
        let (ring, their_ring, peers) = match call.shape.operation {
            Operation::Send(to) => (1 + 2 * place(to), 2 + 2 * self.own, only(to)),
            Operation::Receive(from) => (2 + 2 * place(from), 1 + 2 * self.own, only(from)),
            _ => (0, 0, 0..self.group.len()),
        };
        self.counts[ring] += 1;
        let count = self.counts[ring];
        let numbers = (1 << NUMBER_BITS) - 1;
        // Zero is an entry that was never written.
        let low = (call.label.hash >> 32) & !numbers | (1 + count % numbers);
        let entry = tag(call.label.signature(call.place), low as u32);
        self.entry(self.own, ring, count).store(entry, Relaxed);
        // With the same on a peer, at least one of the two loads sees the other's store.
        fence(SeqCst);
        let differs = |&peer: &usize| {
            let theirs = self.entry(peer, their_ring, count).load(Relaxed);
            (theirs ^ entry) & numbers == 0 && !tags_match(theirs, entry)
        };
        peers.into_iter().find(differs).map(|peer| self.group[peer])
    }

    fn entry(&self, rank: usize, ring: usize, count: u64) -> &AtomicU64 {
        let ring = (rank * self.counts.len() + ring) as u64;
        &self.words()[self.group.len() + (ring * DEPTH + count % DEPTH) as usize]
    }

    fn words(&self) -> &[AtomicU64] {
        let memory = self.map.memory();
        // SAFETY: the mapping is aligned, starts as zeros, and lasts until the drop.
        unsafe { std::slice::from_raw_parts(memory.as_ptr().cast(), memory.len() / 8) }
    }
}

impl Drop for Name {
    fn drop(&mut self) {
        // Another rank may have removed it already.
        let _ = std::fs::remove_file(&self.0);
    }
}
