//! New communicators from an old one: split, shrink and grow, and the revoke that may come first.

use std::sync::Arc;
use std::time::Duration;

use anyccl_control::{
    Contact, ExitReason, Joiner, Members, Names, Welcome, interfaces, open_rendezvous,
};
use anyccl_diagnosis::GRACE;
use anyccl_planner::Rank;
use anyccl_socket::{Key, random};
use serde::{Deserialize, Serialize};

use super::join::{Offers, assemble};
use super::{Communicator, vendor};
use crate::{BUILD, Cancel, Error, Result, UniqueId};

/// What a rank tells the others in a split.
#[derive(Serialize, Deserialize)]
struct SplitRequest {
    color: Option<u32>,
    key: i32,
    contact: Contact,
    /// That of a new communicator's first rank counts.
    nonce: [u8; 16],
}

impl Communicator {
    /// Makes a communicator of the ranks that give the same `color`, in the order of their keys and
    /// then of their ranks here. Every rank must call it; one without a color gets nothing. If one
    /// rank has revoked this communicator, all must have.
    pub fn split(&self, color: Option<u32>, key: i32, cancel: &Cancel) -> Result<Option<Self>> {
        self.0.condition.state.check_process()?;
        let made = match self.0.condition.own_exit() {
            Some(ExitReason::Revoked) => self
                .shrink_plain(&[], cancel)?
                .0
                .split_plain(color, key, cancel),
            _ => self.split_plain(color, key, cancel),
        };
        made?
            .map(|(comm, offers)| vendor::start(comm, &offers, cancel))
            .transpose()
    }

    /// Ends this rank's calls and frees its streams, like [`abort`](Self::abort), but leaves it able
    /// to [`shrink`](Self::shrink) or [`split`](Self::split). Ranks that need more of it get an error.
    pub fn revoke(&self) {
        self.end_calls(ExitReason::Revoked);
    }

    /// Waits until the device has no work of this communicator's, whether it ended well or not.
    /// After a revoke, that releases the same thread's other failed communicators if they are in the way.
    pub fn quiesce(&self, cancel: &Cancel) -> Result<()> {
        self.0.condition.state.check_process()?;
        let condition = &self.0.condition;
        let start = std::time::Instant::now();
        // Another thread may still be returning from a call.
        while self.0.queue.is_locked() || !self.0.is_quiet() {
            cancel.check()?;
            if condition.own_exit().is_some() && start.elapsed() > GRACE {
                condition.release_neighbours();
            }
            std::thread::sleep(Duration::from_micros(200));
        }
        Ok(())
    }

    /// Makes a communicator without the `excluded` ranks, in which the others keep their order.
    ///
    /// All the others must call it with the same ranks, and the excluded must not. It works after a
    /// failure, and does not end calls that are still running: [`revoke`](Self::revoke) does. If
    /// another rank is lost meanwhile it fails, and can be called again without that one too.
    pub fn shrink(&self, excluded: &[Rank], cancel: &Cancel) -> Result<Self> {
        let (comm, offers) = self.shrink_plain(excluded, cancel)?;
        vendor::start(comm, &offers, cancel)
    }

    /// Fails if this rank cannot [`shrink`](Self::shrink) by those ranks.
    pub fn check_exclusion(&self, excluded: &[Rank]) -> Result<()> {
        let (own, size) = (self.rank(), self.size());
        let problem = match excluded.iter().find(|&&rank| rank.0 >= size || rank == own) {
            Some(&rank) if rank == own => format!("{own} is excluded, and so must not shrink"),
            Some(rank) => format!("there is no {rank} among {size} ranks"),
            None => return Ok(()),
        };
        Err(Error::argument(problem))
    }

    /// The ranks that this one knows to have died or gone silent, in order. After a failure that
    /// names one, they are what [`shrink`](Self::shrink) should exclude.
    pub fn lost_ranks(&self) -> Vec<Rank> {
        let lost = self.0.condition.members.lost();
        let mut ranks = Vec::from_iter(lost.iter().map(|exit| exit.rank));
        ranks.sort();
        ranks
    }

    /// Makes the id with which new ranks [`join`](Self::join) when this communicator grows.
    pub fn id_for_growth(&self) -> Result<UniqueId> {
        self.0.condition.status()?;
        let settings = self.0.runtime.settings();
        let secret = self.0.secret.derive("grow", &[]);
        let id = open_rendezvous(interfaces::usable(settings)?, settings, BUILD, secret)?;
        *self.0.growth_id.lock() = Some(id);
        Ok(id)
    }

    /// Makes a communicator of `size` ranks, in which those of this one keep their numbers.
    ///
    /// Every rank must call it, and the new ranks join with the `id`. If no rank passes that, it is
    /// the one that was last made.
    pub fn grow(&self, size: u32, id: Option<&UniqueId>, cancel: &Cancel) -> Result<Self> {
        let inner = &self.0;
        let condition = &self.0.condition;
        condition.status()?;
        if size <= self.size() {
            return Err(Error::argument(format_args!(
                "a communicator of {} ranks cannot grow to {size}",
                self.size()
            )));
        }
        let secret = inner.secret.derive("grow", &[]);
        if id.is_some_and(|id| *id != id.with_secret(&secret)) {
            return Err(Error::argument(
                "the id was not made for this communicator to grow",
            ));
        }
        let made = inner.growth_id.lock().take();
        // The secret does not travel, since every rank can derive it.
        let public = |id: &UniqueId| id.with_secret(&Key([0; _])).to_bytes().to_vec();
        let own = (id.map(public), made.as_ref().map(public));
        let timeout = inner.runtime.settings().timeout;
        let all = condition.all_gather(&inner.control.lock(), &own, timeout, cancel);
        let (passed, made): (Vec<_>, Vec<_>) =
            all.map_err(|e| condition.fail(e))?.into_iter().unzip();
        let is_passed = passed.iter().any(Option::is_some);
        let ids = if is_passed { passed } else { made };
        let mut ids = Vec::from_iter(ids.into_iter().flatten());
        ids.dedup();
        let bytes = ids.pop().filter(|_| ids.is_empty());
        let bytes = bytes.and_then(|bytes| bytes.try_into().ok());
        let bytes = bytes.ok_or_else(|| Error::usage("the ranks must pass one id between them"))?;
        let id = UniqueId::from_bytes(&bytes)?.with_secret(&secret);
        let place = (self.rank(), size, Names::default());
        Self::join_unless(&inner.runtime, &inner.device, &[id], place, cancel, &|| {
            self.check()?;
            let members = &condition.members;
            match members.lost().first() {
                Some(exit) => Err(members.exit_error(exit.rank, exit.reason)),
                None => Ok(()),
            }
        })
    }

    /// A split that starts no vendor's library.
    fn split_plain(
        &self,
        color: Option<u32>,
        key: i32,
        cancel: &Cancel,
    ) -> Result<Option<(Self, Offers)>> {
        let inner = &self.0;
        let condition = &inner.condition;
        condition.status()?;
        // A rank that dropped out of the all-gather would leave the others waiting.
        let fail = |error| condition.fail(error);
        let joiner = self.joiner().map_err(fail)?;
        let own = SplitRequest {
            color,
            key,
            contact: joiner.contact.clone(),
            nonce: random().map_err(|error| fail(error.into()))?,
        };
        let timeout = inner.runtime.settings().timeout;
        let all = condition.all_gather(&inner.control.lock(), &own, timeout, cancel);
        let all = all.map_err(fail)?;
        if color.is_none() {
            return Ok(None);
        }
        let mut ranks = Vec::from_iter(self.topology().ranks());
        ranks.retain(|rank| all[rank.index()].color == color);
        ranks.sort_by_key(|rank| all[rank.index()].key);
        let members = self.members_of(&ranks);
        let contacts = Vec::from_iter(ranks.iter().map(|rank| all[rank.index()].contact.clone()));
        let welcome = Welcome::among(&contacts, all[ranks[0].index()].nonce)(members.rank);
        assemble(
            &inner.runtime,
            &inner.device,
            joiner,
            members,
            welcome,
            Some(inner.inheritance.of(&ranks)),
            cancel,
        )
        .map(Some)
    }

    fn shrink_plain(&self, excluded: &[Rank], cancel: &Cancel) -> Result<(Self, Offers)> {
        let inner = &self.0;
        inner.condition.state.check_process()?;
        if inner
            .condition
            .own_exit()
            .is_some_and(|reason| reason != ExitReason::Revoked)
        {
            return Err(Error::usage(
                "an aborted communicator cannot shrink; revoke it instead",
            ));
        }
        self.check_exclusion(excluded)?;
        inner.condition.release();
        let mut excluded = excluded.to_vec();
        excluded.sort();
        excluded.dedup();
        let mut ranks = Vec::from_iter(self.topology().ranks());
        ranks.retain(|rank| excluded.binary_search(rank).is_err());
        let own = inner.condition.describe(self.rank());
        let within = |error: Error| error.within(format_args!("{own} cannot shrink"));
        let joiner = self.joiner().map_err(within)?;
        let contact = joiner.contact.clone();
        let welcome = inner.control.lock().shrink(excluded, contact, cancel);
        let welcome = welcome.map_err(within)?;
        let members = self.members_of(&ranks);
        assemble(
            &inner.runtime,
            &inner.device,
            joiner,
            members,
            welcome,
            Some(inner.inheritance.of(&ranks)),
            cancel,
        )
    }

    /// Those of a new communicator of these `ranks`, among which is this one.
    fn members_of(&self, ranks: &[Rank]) -> Arc<Members> {
        let before = ranks.iter().take_while(|&&rank| rank != self.rank());
        let rank = Rank(before.count() as u32);
        let old = &self.0.condition.members;
        let names = ranks.iter().map(|&rank| old.name_of(rank)).collect();
        Arc::new(Members::new(rank, ranks.len() as u32, names, &old.settings))
    }

    /// Listens for the ranks of a communicator that is made from this one.
    fn joiner(&self) -> Result<Joiner> {
        self.0.device.arena().collect();
        Joiner::new(
            self.0.runtime.settings(),
            self.0.secret.derive("child", &[]),
            self.0.control.lock().is_local,
            Some(self.0.runtime.control_thread()),
        )
    }
}
