//! A rank's place in a communicator that is about to start, and its visit to the meeting point.

use std::net::IpAddr;
use std::time::Duration;

use anyccl_planner::Rank;
use anyccl_socket::{Endpoint, Instant, Interface};
use serde::{Deserialize, Serialize};

use super::board::Board;
use super::fixed::Search;
use super::line::{Cause, Ending, Event};
use super::stack::Stack;
use super::{BUILD, Contact, Message, Secret, UniqueId, WIRE_VERSION, hash, id, meeting};
use crate::communicator::Names;
use crate::{Cancel, Error, ErrorKind, Result, Settings, interfaces};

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
    /// Whether all ranks share a host and its network stack, and so need only loopback.
    pub is_local: bool,
}

const TICK: Duration = Duration::from_millis(20);
/// How much longer a rank waits than the meeting point, which can say who is absent.
const LEEWAY: Duration = Duration::from_secs(2);
/// How long a meeting point that has closed its door may take to call back with its last words.
const CALL_BACK: Duration = Duration::from_millis(500);

impl Seat {
    pub fn new(settings: &Settings, key: Secret) -> Result<Self> {
        Self::on(interfaces::usable(settings)?, settings, key)
    }

    /// Listens on loopback too, and tells others only of the `offered` interfaces.
    fn on(offered: Vec<Interface>, settings: &Settings, key: Secret) -> Result<Self> {
        let loopback = interfaces::loopback(settings);
        let listening = offered.iter().chain([&loopback]).cloned().collect();
        let mut board = Board::open(settings, listening, &key, None)?;
        let mut bound = board.endpoint().addresses.clone();
        let loopback = Some(loopback.address).filter(|address| bound.contains(address));
        if bound.len() > 1 {
            bound.retain(|&address| offered.iter().any(|each| each.address == address));
        }
        board.offer(bound);
        let contact = Contact {
            endpoint: board.endpoint().clone(),
            host: settings.host.clone(),
            stack: Stack::own()?,
            loopback,
        };
        Ok(Self {
            contact,
            names: Names::default(),
            key,
            board,
        })
    }

    /// Stops listening where none of the ranks that `welcome` tells of will call.
    pub fn narrow(&mut self, welcome: &mut Welcome) {
        if let Some(loopback) = self.contact.loopback.filter(|_| welcome.is_local) {
            for contact in welcome.neighbours.iter_mut().chain([&mut self.contact]) {
                contact.endpoint.addresses = vec![loopback];
            }
            self.board.offer(vec![loopback]);
        }
        self.board.close_unoffered();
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
        let search = id.fixed.map(|fixed| Search::new(id, fixed, size, settings));
        let mut search = search.transpose()?;
        let mut seat = match &search {
            Some(search) if search.is_private() && settings.interfaces.is_none() => Self::on(
                vec![interfaces::loopback(settings)],
                settings,
                search.key.clone(),
            )?,
            Some(search) => Self::new(settings, search.key.clone())?,
            None => Self::new(settings, id::key(&id.secret(), settings))?,
        };
        let mut place = match search.take_if(|_| rank == Rank(0)) {
            Some(search) => search.host(&seat.board, settings, cancel)?,
            None => (search.as_ref()).map_or(id.endpoint()?, |search| search.first().clone()),
        };
        let job = settings.job(size);
        let job = job.filter(|_| settings.environment.has_place(rank, size));
        let join = Message::Join {
            version: WIRE_VERSION,
            build: BUILD.into(),
            job: job.map(|name| hash(&[name.as_bytes()])),
            rank,
            size,
            contact: seat.contact.clone(),
            is_host: search.is_none() && meeting::is_hosted_here(place.id),
        };
        let (own, first) = (names.of(rank), names.of(Rank(0)));
        // One rank's names are enough, and those of all would be a lot.
        let tells_names = rank == Rank(0) || meeting::is_hosted_here(place.id);
        let board = &mut seat.board;
        let report = |board: &mut Board, place: &Endpoint| {
            let party = board.call(place);
            if tells_names {
                board.send([party], &Message::Names(names.clone()));
            }
            board.send([party], &join);
        };
        let mut is_searching = search.is_some();
        if !is_searching {
            report(board, &place);
        }

        let mut deadline = Instant::now() + settings.start_up_timeout() + LEEWAY;
        let mut owner = "the process that made the unique id (usually that of rank 0)".to_owned();
        let mut lost = None;
        // Once the meeting point has answered, it says who is late.
        let mut warn_at = Some(Instant::now() + settings.warn_after);
        while Instant::now() < deadline {
            if !board.has_met(place.id) && warn_at.take_if(|at| *at < Instant::now()).is_some() {
                let late = match id.fixed.is_some() {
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
            if let Some(search) = search.as_mut().filter(|_| is_searching)
                && let Some(found) = search.advance(board)?
            {
                (place, is_searching) = (found, false);
                report(board, &place);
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
                    // It has closed since it was found, and rank 0 may open another.
                    Some(Event::Ended(ending)) if search.is_some() && !ending.has_met => {
                        board.forget(place.id);
                        is_searching = true;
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
        let is_beyond_reach = id.fixed.is_none()
            && place.addresses.iter().all(IpAddr::is_loopback)
            && !id.is_from(seat.contact.stack.namespace);
        Err(match (lost, search.filter(|_| is_searching)) {
            (Some(ending), _) if is_beyond_reach && !ending.has_met => Error::usage(format_args!(
                "the host that made the unique id offers only loopback ({place}), which this one \
                 cannot reach; set NCCL_SOCKET_IFNAME there to an interface that the other hosts \
                 reach"
            )),
            (Some(ending), _) => explain(&ending, &owner),
            (None, Some(Search { problem, .. })) => Error::new(
                ErrorKind::Timeout,
                format_args!(
                    "start-up timed out ({limit}) with {first} absent from {place}: {problem}"
                ),
            ),
            (None, None) => Error::new(
                ErrorKind::Timeout,
                format_args!("timed out ({limit}) at the meeting point {place}: no answer"),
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
        let first = &contacts[0];
        let is_local = first.loopback.is_some() && contacts.iter().all(|c| c.is_beside(first));
        Self {
            nonce,
            neighbours,
            is_local,
        }
    }
}

impl Contact {
    /// Whether it offers only loopback.
    pub(super) fn is_private(&self) -> bool {
        self.endpoint.addresses.iter().all(IpAddr::is_loopback)
    }

    fn is_beside(&self, other: &Self) -> bool {
        (self.stack, self.loopback, &self.host) == (other.stack, other.loopback, &other.host)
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
