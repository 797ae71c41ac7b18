//! A rank's place in a communicator that is about to start, and its visit to the meeting point.

use std::time::Duration;

use anyccl_planner::Rank;
use anyccl_socket::Instant;
use serde::{Deserialize, Serialize};

use super::board::Board;
use super::line::{Cause, Ending, Event};
use super::{Contact, Message, Secret, UniqueId, WIRE_VERSION, meeting};
use crate::communicator::Names;
use crate::{Cancel, Error, ErrorKind, Result, Settings};

pub(crate) struct Seat {
    pub contact: Contact,
    pub names: Names,
    /// What every rank's door asks for.
    key: Secret,
    pub(super) board: Board,
}

/// What a rank needs to join the mesh.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Welcome {
    /// Makes the communicator's secret its own.
    nonce: [u8; 16],
    /// In the order of [`neighbours`].
    pub(super) neighbours: Vec<Contact>,
}

const TICK: Duration = Duration::from_millis(20);
/// How much longer a rank waits than the meeting point, which can say who is absent.
const LEEWAY: Duration = Duration::from_secs(2);
/// How long a meeting point that has closed its door may take to call back with its last words.
const CALL_BACK: Duration = Duration::from_millis(500);

impl Seat {
    pub fn new(settings: &Settings, key: Secret) -> Result<Self> {
        let board = Board::open(settings, &key, None)?;
        let contact = Contact {
            endpoint: board.endpoint().clone(),
            host: settings.host.clone(),
        };
        Ok(Self {
            contact,
            names: Names::default(),
            key,
            board,
        })
    }

    /// The secret of the communicator that `welcome` leads into.
    pub fn secret(&self, welcome: &Welcome) -> Secret {
        self.key.derive("communicator", &[&welcome.nonce])
    }

    /// Waits at the meeting point until all ranks have come, or `is_pointless` gives an error.
    pub fn meet(
        id: &UniqueId,
        (rank, size): (Rank, u32),
        names: Names,
        settings: &Settings,
        cancel: &Cancel,
        is_pointless: &dyn Fn() -> Result<()>,
    ) -> Result<(Self, Welcome)> {
        let (key, place) = (id.key(settings)?, id.endpoint()?);
        if id.hosted_by_rank_zero && rank == Rank(0) {
            meeting::open(
                Board::open(settings, &key, Some(&place))?,
                settings,
                Some(cancel.clone()),
            )?;
        }
        let mut seat = Self::new(settings, key)?;
        let join = Message::Join {
            version: WIRE_VERSION,
            rank,
            size,
            contact: seat.contact.clone(),
            is_host: match id.hosted_by_rank_zero {
                true => rank == Rank(0),
                false => meeting::is_hosted_here(place.id),
            },
        };
        let (own, first) = (names.of(rank), names.of(Rank(0)));
        // One rank's names are enough, and those of all would be a lot.
        let tells_names = rank == Rank(0) || meeting::is_hosted_here(place.id);
        let board = &mut seat.board;
        let report = |board: &mut Board| {
            let party = board.call(&place);
            if tells_names {
                board.send([party], &Message::Names(names.clone()));
            }
            board.send([party], &join);
        };
        report(board);

        let mut deadline = Instant::now() + settings.start_up_timeout() + LEEWAY;
        let mut owner = "the process that made the unique id (usually that of rank 0)".to_owned();
        let (mut problem, mut lost) = ("no answer".to_owned(), None);
        // Once the meeting point has answered, it says who is late.
        let mut warn_at = Some(Instant::now() + settings.warn_after);
        while Instant::now() < deadline {
            if !board.has_met(place.id) && warn_at.take_if(|at| *at < Instant::now()).is_some() {
                let late = match id.hosted_by_rank_zero {
                    true => first.to_string(),
                    false => owner.clone(),
                };
                let waited = settings.warn_after;
                tracing::warn!(
                    "{own} has waited {waited:?} for {late} to answer at the meeting point \
                     {place}, and goes on waiting"
                );
            }
            if let Err(error) = cancel.check().and_then(|()| is_pointless()) {
                // The meeting point must hear of this rank, to know that it has given up.
                board.close(10 * TICK);
                return Err(error);
            }
            board.advance(None, TICK)?;
            // Neighbours that have been welcomed already may speak meanwhile, to the mesh.
            while let Some(index) = board.events.iter().position(|event| event.0 == place.id) {
                match board.events.remove(index).map(|event| event.1) {
                    Some(Event::Heard(Message::Welcome(welcome))) => {
                        board.retire(place.id);
                        return Ok((Self { names, ..seat }, welcome));
                    }
                    Some(Event::Heard(Message::Refused(error))) => return Err(error),
                    Some(Event::Heard(Message::HostedBy(rank, host))) => {
                        owner = format!("{} on host {host}, which holds it,", names.of(rank));
                    }
                    Some(Event::Heard(Message::Overdue(text))) => tracing::warn!("{own}: {text}"),
                    // Rank 0 may be minutes late, and so may its host.
                    Some(Event::Ended(ending))
                        if id.hosted_by_rank_zero
                            && !ending.has_met
                            && ending.cause != Cause::Stranger =>
                    {
                        problem = ending.detail;
                        std::thread::sleep(TICK);
                        board.forget(place.id);
                        report(board);
                    }
                    Some(Event::Ended(ending)) => {
                        deadline = Instant::now() + CALL_BACK * u32::from(ending.has_met);
                        lost = Some(ending);
                    }
                    _ => {}
                }
            }
        }
        let limit = settings.start_up_limit();
        Err(match lost {
            Some(ending) => explain(&ending, &owner),
            None if id.hosted_by_rank_zero => Error::new(
                ErrorKind::Timeout,
                format_args!(
                    "start-up timed out ({limit}) with {first} absent from {place}: {problem}"
                ),
            ),
            None => Error::new(
                ErrorKind::Timeout,
                format_args!("timed out ({limit}) at the meeting point {place}: {problem}"),
            ),
        })
    }
}

impl Welcome {
    /// That of `rank`, given every rank's contact.
    pub fn of(rank: Rank, contacts: &[Contact], nonce: [u8; 16]) -> Self {
        let neighbours = neighbours(rank, contacts.len() as u32);
        let neighbours = neighbours
            .map(|rank| contacts[rank.index()].clone())
            .collect();
        Self { nonce, neighbours }
    }
}

/// The ranks 1, 2, 4, ... places after `rank`.
pub(super) fn neighbours(rank: Rank, size: u32) -> impl Iterator<Item = Rank> {
    let (rank, size) = (u64::from(rank.0), u64::from(size));
    let distances = (0..).map(|round| 1 << round).take_while(move |&d| d < size);
    distances.map(move |distance| Rank(((rank + distance) % size) as u32))
}

fn explain(ending: &Ending, owner: &str) -> Error {
    let why = match (ending.cause, ending.has_met) {
        (Cause::Stranger, false) => "it does not let this rank in".to_owned(),
        (Cause::Silent, true) => format!("{owner} went silent"),
        (_, true) => format!("{owner} died or exited"),
        (Cause::Gone, false) => format!("{owner} has exited, or the id was used before"),
        (Cause::Silent, false) => format!(
            "{owner} has exited or cannot be reached; check NCCL_SOCKET_IFNAME, and let \
             ANYCCL_PORT_RANGE through any firewall"
        ),
    };
    Error::remote(format_args!(
        "lost the meeting point: {why} ({})",
        ending.detail
    ))
}
