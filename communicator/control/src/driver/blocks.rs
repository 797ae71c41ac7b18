//! Start-up through several rendezvous, so that none has a socket for every rank.
//!
//! The ranks are cut into one *block* for each id. The first rank of each block, its *leader*, also
//! meets at the first id. Each meeting becomes a short-lived mesh, and three all-gathers over those
//! give every rank the contacts of all.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Control, ControlThread, Joiner, Turn};
use crate::mesh::Event;
use crate::{Cancel, Contact, Error, ErrorKind, ExitReason, Members, Rank, Result};
use crate::{UniqueId, Welcome};

/// What a rank's meetings have in common.
struct Blocks<'a> {
    members: &'a Members,
    build: &'a str,
    thread: &'a ControlThread,
    cancel: &'a Cancel,
    /// The first failure in any of them, which all then pass on.
    failure: Arc<OnceLock<Error>>,
}

impl Joiner {
    /// Like [`join`](Self::join), with each rendezvous taking a part of the ranks. All ranks must
    /// pass the same `ids`: at least two, all different and open, and no more than there are ranks.
    pub fn join_in_blocks(
        ids: &[UniqueId],
        members: &Members,
        build: &str,
        thread: &ControlThread,
        cancel: &Cancel,
    ) -> Result<(Self, Welcome)> {
        let blocks = Blocks {
            members,
            build,
            thread,
            cancel,
            failure: Arc::default(),
        };
        let mut meetings = Vec::new();
        let joined = blocks.join(ids, &mut meetings);
        // Before the meetings end, so that they tell their ranks.
        joined.map_err(|error| blocks.fail(error))
    }
}

impl Blocks<'_> {
    fn join(&self, ids: &[UniqueId], meetings: &mut Vec<Control>) -> Result<(Joiner, Welcome)> {
        let Members { rank, size, .. } = *self.members;
        let block = |index| block(index, ids.len(), size);
        let own = (0..ids.len()).position(|index| block(index).contains(&rank.0));
        let own = own.expect("the blocks cover all ranks");
        let leaders = (1..ids.len()).map(|index| block(index).start);
        let first = Vec::from_iter(block(0).chain(leaders));
        let wanted = [
            (own > 0).then(|| (&ids[own], Vec::from_iter(block(own)))),
            first.contains(&rank.0).then_some((&ids[0], first)),
        ];
        let [in_block, in_first] = self.meet_side_by_side(wanted)?;
        let (is_in_block, is_in_first) = (in_block.is_some(), in_first.is_some());
        meetings.extend(in_block.into_iter().chain(in_first).flatten());
        self.status()?;

        let settings = &self.members.settings;
        let bytes = Vec::from_iter(ids.iter().flat_map(UniqueId::to_bytes));
        let key = crate::id::key(&ids[0].secret(), settings).derive("blocks", &[&bytes]);
        let joiner = Joiner::new(settings, key, false, None)?;
        let mut known = vec![joiner.contact.clone()];
        for meeting in &*meetings {
            known = self.all_gather(meeting, &known)?.concat();
        }
        if is_in_block {
            known.retain(|_| is_in_first);
            known = self.all_gather(&meetings[0], &known)?.concat();
        }
        self.check(&known)?;
        // The ids serve once, so the key is the communicator's own without a nonce.
        Ok((joiner, Welcome::among(&known, [0; _])(rank)))
    }

    /// A leader that came late to one rendezvous would be named there in place of the rank that
    /// kept it at the other. A meeting that has failed is `Some(None)`.
    fn meet_side_by_side(
        &self,
        [one, other]: [Option<(&UniqueId, Vec<u32>)>; 2],
    ) -> Result<[Option<Option<Control>>; 2]> {
        let meet = |wanted: Option<(&UniqueId, Vec<u32>)>| {
            wanted.map(|(id, ranks)| self.meet(id, &ranks).map_err(|e| self.fail(e)).ok())
        };
        if one.is_none() || other.is_none() {
            return Ok([meet(one), meet(other)]);
        }
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().name("anyccl-join".into());
            let thread = thread.spawn_scoped(scope, || meet(other));
            let thread = thread.map_err(|error| Error::system("start a thread", error))?;
            let one = meet(one);
            let other = thread.join();
            Ok([one, other.unwrap_or_else(|e| std::panic::resume_unwind(e))])
        })
    }

    fn meet(&self, id: &UniqueId, ranks: &[u32]) -> Result<Control> {
        let all = self.members;
        let rank = Rank(ranks.partition_point(|&rank| rank < all.rank.0) as u32);
        let names = ranks.iter().map(|&rank| all.name_of(Rank(rank))).collect();
        let members = Arc::new(Members::new(rank, ranks.len() as u32, names, &all.settings));
        let (joiner, welcome) =
            Joiner::join(id, &members, self.build, self.thread, self.cancel, &|| {
                self.status()
            })?;
        let (failure, known) = (self.failure.clone(), members.clone());
        let take_turn = move |turn: Turn<'_>| {
            for event in turn.mesh.events.drain(..) {
                if let Event::RemoteFailure(error) | Event::LocalFailure(error) = event {
                    let _ = failure.set(error);
                }
            }
            if let Some(exit) = known.lost().first() {
                let _ = failure.set(known.exit_error(exit.rank, exit.reason));
            }
            let failure = failure.get().map(Error::for_peers);
            let exit = match failure {
                Some(_) => ExitReason::Aborted,
                None => ExitReason::Finished,
            };
            turn.mesh.announce(failure, turn.is_closing.then_some(exit));
        };
        Control::start(self.thread, joiner, welcome, members, take_turn, || false)
    }

    /// It needs no timeout: a rank that is late fails a rendezvous, and one that is lost a meeting.
    fn all_gather<T: Serialize + DeserializeOwned>(&self, at: &Control, own: &T) -> Result<Vec<T>> {
        at.all_gather(own, |_| self.cancel.check().and_then(|()| self.status()))
    }

    fn check(&self, contacts: &[Contact]) -> Result<()> {
        if contacts.len() != self.members.size as usize {
            return Err(Error::usage(
                "the ranks must pass the same ids and the same number of ranks",
            ));
        }
        // Its hub is the rendezvous of its own block, of which other blocks know nothing.
        match contacts.iter().find(|contact| contact.is_hidden) {
            None => Ok(()),
            Some(Contact { host, .. }) => Err(Error::new(
                ErrorKind::Unsupported,
                format_args!("host {host} cannot be dialled, so the ranks must start from one id"),
            )),
        }
    }

    fn status(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Gives the other ranks the reason, unless they have one.
    fn fail(&self, error: Error) -> Error {
        let own = self.members.describe(self.members.rank);
        let _ = self.failure.set(error.clone().within(own));
        error
    }
}

/// The ranks of one of `count` blocks.
fn block(index: usize, count: usize, size: u32) -> Range<u32> {
    let start = |index| (index as u64 * u64::from(size) / count as u64) as u32;
    start(index)..start(index + 1)
}
