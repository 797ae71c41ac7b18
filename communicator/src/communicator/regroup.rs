//! New communicators from an old one: split, shrink and grow, and the revoke that may come first.

use std::time::Duration;

use anyccl_planner::Rank;

use super::join::{Offers, assemble};
use super::{Communicator, Farewell, GRACE, Names, gone};
use crate::control::{self, Seat, Welcome};
use crate::{Cancel, Error, Result, UniqueId, vendor};

impl Communicator {
    /// Makes a communicator of the ranks that give the same `color`, in the order of their keys and
    /// then of their ranks here. Every rank must call it; one without a color gets nothing. If one
    /// rank has revoked this communicator, all must have.
    pub fn split(&self, color: Option<u32>, key: i32, cancel: &Cancel) -> Result<Option<Self>> {
        self.0.condition.state.check_process()?;
        let made = match self.0.condition.farewell() {
            Some(Farewell::Revoked) => self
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
        self.end_calls(Farewell::Revoked);
    }

    /// Waits until the device has no work of this communicator's, whether it ended well or not.
    /// After a revoke, that releases the same thread's other failed communicators if they are in the way.
    pub fn quiesce(&self, cancel: &Cancel) -> Result<()> {
        self.0.condition.state.check_process()?;
        let (condition, start) = (&self.0.condition, std::time::Instant::now());
        // Another thread may still be returning from a call.
        while self.0.queue.try_lock().is_none() || !self.0.is_quiet() {
            cancel.check()?;
            if condition.farewell().is_some() && start.elapsed() > GRACE {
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
        let lost = self.0.condition.departures.lost();
        let mut ranks: Vec<_> = lost.into_iter().map(|(rank, ..)| rank).collect();
        ranks.sort();
        ranks
    }

    /// Makes the id with which new ranks [`join`](Self::join) when this communicator grows.
    pub fn id_for_growth(&self) -> Result<UniqueId> {
        self.0.condition.status()?;
        control::host_meeting_with(self.0.runtime.settings(), self.0.secret.derive("grow", &[]))
    }

    /// Makes a communicator of `size` ranks, in which those of this one keep their numbers.
    ///
    /// Every rank must call it, and the one that made the `id` must pass it. The new ranks join
    /// with that id.
    pub fn grow(&self, size: u32, id: Option<&UniqueId>, cancel: &Cancel) -> Result<Self> {
        let (inner, condition) = (&self.0, &self.0.condition);
        condition.status()?;
        if size <= self.size() {
            return Err(Error::argument(format_args!(
                "a communicator of {} ranks cannot grow to {size}",
                self.size()
            )));
        }
        // Only the place travels. The secret follows from this communicator's.
        let named = |door| UniqueId::of(door, inner.secret.derive("grow", &[]));
        if id.is_some_and(|id| *id != named(id.door)) {
            return Err(Error::argument(
                "the id was not made for this communicator to grow",
            ));
        }
        let (own, timeout) = (
            id.map(|id| id.door.to_vec()),
            inner.runtime.settings().timeout,
        );
        let doors = inner.mesh.lock().exchange(&own, timeout, cancel);
        let mut doors: Vec<_> = doors
            .map_err(|e| condition.fail(e))?
            .into_iter()
            .flatten()
            .collect();
        doors.dedup();
        let door = <[_; 1]>::try_from(doors)
            .ok()
            .and_then(|[door]| door.try_into().ok());
        let door = door.ok_or_else(|| Error::usage("the ranks must pass one id between them"))?;
        let (runtime, device) = (&inner.runtime, &inner.device);
        let place = (self.rank(), size, Names::default());
        Self::join_unless(runtime, device, &named(door), place, cancel, &|| {
            self.check()?;
            let lost = condition.departures.lost();
            lost.first()
                .map_or(Ok(()), |&(rank, how, _)| Err(gone(condition, rank, how)))
        })
    }

    /// A split that starts no vendor's library.
    pub(crate) fn split_plain(
        &self,
        color: Option<u32>,
        key: i32,
        cancel: &Cancel,
    ) -> Result<Option<(Self, Offers)>> {
        let (inner, settings) = (&self.0, self.0.runtime.settings());
        inner.condition.status()?;
        // A rank that dropped out of the exchange would leave the others waiting.
        let fail = |error| inner.condition.fail(error);
        let mut seat = self.seat().map_err(fail)?;
        let own = (
            color,
            key,
            seat.contact.clone(),
            control::random().map_err(fail)?,
        );
        let all = inner
            .mesh
            .lock()
            .exchange(&own, settings.timeout, cancel)
            .map_err(fail)?;
        if color.is_none() {
            return Ok(None);
        }
        let members = all.into_iter().enumerate().filter(|(_, m)| m.0 == color);
        let mut members: Vec<_> = members.collect();
        members.sort_by_key(|(rank, member)| (member.1, *rank));
        let rank = members.partition_point(|(r, m)| (m.1, *r) < (key, self.rank().index()));
        let (place, nonce) = ((Rank(rank as u32), members.len() as u32), members[0].1.3);
        seat.names = self.names_of(members.iter().map(|member| Rank(member.0 as u32)));
        let contacts: Vec<_> = members.into_iter().map(|(_, member)| member.2).collect();
        let welcome = Welcome::of(place.0, &contacts, nonce);
        assemble(&inner.runtime, &inner.device, seat, place, welcome, cancel).map(Some)
    }

    fn shrink_plain(&self, excluded: &[Rank], cancel: &Cancel) -> Result<(Self, Offers)> {
        let (inner, own) = (&self.0, self.rank());
        inner.condition.state.check_process()?;
        if inner
            .condition
            .farewell()
            .is_some_and(|farewell| farewell != Farewell::Revoked)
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
        let before = excluded.partition_point(|&rank| rank < own);
        let place = (
            Rank(own.0 - before as u32),
            self.size() - excluded.len() as u32,
        );
        let within = |error: Error| {
            error.within(format_args!(
                "{} cannot shrink",
                inner.condition.describe(own)
            ))
        };
        let mut seat = self.seat().map_err(within)?;
        let ranks = self.topology().ranks();
        seat.names = self.names_of(ranks.filter(|rank| excluded.binary_search(rank).is_err()));
        let welcome = inner
            .mesh
            .lock()
            .regroup(&excluded, &seat, inner.runtime.settings(), cancel);
        assemble(
            &inner.runtime,
            &inner.device,
            seat,
            place,
            welcome.map_err(within)?,
            cancel,
        )
    }

    fn names_of(&self, ranks: impl Iterator<Item = Rank>) -> Names {
        ranks.map(|rank| self.0.condition.name_of(rank)).collect()
    }

    /// A seat in a communicator that is made from this one.
    fn seat(&self) -> Result<Seat> {
        self.0.device.arena().collect();
        Seat::new(
            self.0.runtime.settings(),
            self.0.secret.derive("child", &[]),
        )
    }
}
