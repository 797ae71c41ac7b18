//! How some of a communicator's ranks find each other without the rest, who may be dead.
//!
//! Each asks the first of them, which answers once all have asked for the same ranks. A rank that
//! gives up withdraws its request, so that all can try again with fewer.

use std::time::Duration;

use anyccl_planner::Rank;
use anyccl_socket::Instant;
use serde::{Deserialize, Serialize};

use super::mesh::{Mail, TICK};
use super::{Contact, Mesh, Message, Seat, Welcome, random};
use crate::communicator::gone;
use crate::{Cancel, Error, ErrorKind, Result, Settings};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Request {
    excluded: Vec<Rank>,
    contact: Contact,
}

/// How long a request for other ranks may stand. Its sender may be about to withdraw it.
const DISAGREEMENT: Duration = Duration::from_secs(2);
/// How much longer the others wait than the first, which can say who is absent.
const LEEWAY: Duration = Duration::from_secs(2);

impl Mesh {
    /// Waits until all ranks but the `excluded`, which are sorted, have called this with a seat.
    /// The communicator may have failed.
    pub fn regroup(
        &self,
        excluded: &[Rank],
        seat: &Seat,
        settings: &Settings,
        cancel: &Cancel,
    ) -> Result<Welcome> {
        let (shared, condition) = (&self.shared, &self.shared.condition);
        let survivors = (0..shared.size).map(Rank);
        let survivors: Vec<_> = survivors
            .filter(|rank| excluded.binary_search(rank).is_err())
            .collect();
        let (first, leads) = (survivors[0], survivors[0] == condition.rank);
        let names = condition.names.read().clone();
        let request = Request {
            excluded: excluded.to_vec(),
            contact: seat.contact.clone(),
        };
        let mut mail = shared.mail.lock();
        post(
            &mut mail,
            condition.rank,
            first,
            Message::Request(Some(request)),
        );
        condition.alarm.ring();

        let (start, mut differing, mut warned) = (Instant::now(), None, false);
        let timeout = settings.start_up_timeout() + LEEWAY * u32::from(!leads);
        let outcome = loop {
            if leads
                && let Some(contacts) = self.gather(&mail, &survivors, excluded, &mut differing)
            {
                let nonce = random();
                self.answer(&mut mail, &survivors, |place| {
                    Ok(Welcome::of(
                        place,
                        contacts.as_ref().map_err(Error::clone)?,
                        nonce.clone()?,
                    ))
                });
            }
            let own = seat.contact.endpoint.id;
            if let Some((_, reply)) = mail.reply.take_if(|reply| reply.0 == own) {
                break reply;
            }
            // Nobody can finish starting without this rank, so none has a good reason to be gone.
            let left = survivors
                .iter()
                .find_map(|&rank| Some((rank, condition.departures.gone(rank)?)));
            if let Some((rank, farewell)) = left {
                break Err(gone(condition, rank, farewell));
            }
            if let Err(error) = cancel.check() {
                break Err(error);
            }
            let absent = || match leads {
                true => names.list(
                    survivors
                        .iter()
                        .copied()
                        .filter(|r| !mail.requests.contains_key(r)),
                ),
                false => format!("{}, or a rank that it waits for", condition.describe(first)),
            };
            if start.elapsed() > timeout {
                let error = Error::new(
                    ErrorKind::Timeout,
                    format_args!(
                        "timed out ({}); absent: {}",
                        settings.start_up_limit(),
                        absent()
                    ),
                );
                if leads {
                    self.answer(&mut mail, &survivors, |_| Err(error.clone()));
                }
                break Err(error);
            }
            if start.elapsed() > settings.warn_after && !std::mem::replace(&mut warned, true) {
                tracing::warn!(
                    "{} goes on waiting to shrink; absent: {}",
                    names.of(condition.rank),
                    absent()
                );
            }
            shared.delivered.wait_for(&mut mail, TICK);
        };
        if outcome.is_err() {
            post(&mut mail, condition.rank, first, Message::Request(None));
            condition.alarm.ring();
        }
        outcome
    }

    /// The survivors' contacts once all have asked, or why they never will.
    fn gather(
        &self,
        mail: &Mail,
        survivors: &[Rank],
        excluded: &[Rank],
        differing: &mut Option<Instant>,
    ) -> Option<Result<Vec<Contact>>> {
        let requests = survivors
            .iter()
            .map(|rank| Some((*rank, mail.requests.get(rank)?)));
        let odd = requests
            .clone()
            .flatten()
            .find(|(_, request)| request.excluded != excluded);
        let Some((rank, request)) = odd else {
            *differing = None;
            let contacts = requests.map(|request| Some(request?.1.contact.clone()));
            return contacts.collect::<Option<_>>().map(Ok);
        };
        let condition = &self.shared.condition;
        let list = |ranks: &[Rank]| condition.names.read().list(ranks.iter().copied());
        (differing.get_or_insert_with(Instant::now).elapsed() > DISAGREEMENT).then(|| {
            Err(Error::usage(format_args!(
                "ranks must exclude the same ranks, but {} excludes {}, and {} excludes {}",
                condition.describe(rank),
                list(&request.excluded),
                condition.describe(condition.rank),
                list(excluded),
            )))
        })
    }

    /// Answers the survivors that have asked. `reply` gets a rank's place among them.
    fn answer(&self, mail: &mut Mail, survivors: &[Rank], reply: impl Fn(Rank) -> Result<Welcome>) {
        let condition = &self.shared.condition;
        for (place, &rank) in (0..).map(Rank).zip(survivors) {
            if let Some(request) = mail.requests.remove(&rank) {
                let reply = Message::Reply(request.contact.endpoint.id, reply(place));
                post(mail, condition.rank, rank, reply);
            }
        }
        condition.alarm.ring();
    }
}

/// Files a request or a reply that has come from `sender`.
pub(super) fn deliver(mail: &mut Mail, sender: Rank, message: Message) {
    match message {
        Message::Request(Some(request)) => drop(mail.requests.insert(sender, request)),
        Message::Request(None) => drop(mail.requests.remove(&sender)),
        Message::Reply(party, reply) => mail.reply = Some((party, reply)),
        _ => {}
    }
}

fn post(mail: &mut Mail, from: Rank, to: Rank, message: Message) {
    match from == to {
        true => deliver(mail, from, message),
        false => mail.outgoing.push((to, message)),
    }
}
