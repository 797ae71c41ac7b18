//! A meeting point at an address that the ranks know beforehand, and that other jobs may want too.
//!
//! Its door's id comes from the job's name, so no rank enters another job's. If the port is taken,
//! rank 0 moves on to spare ports that come from that id, and the others look there as well.

use std::net::IpAddr;
use std::time::Duration;

use anyccl_plugin_api::abi::STATUS_PEER_LOST;
use anyccl_socket::{Dial, Endpoint, Instant};
use serde::{Deserialize, Serialize};

use super::board::Board;
use super::meeting::{self, Terms};
use super::secret::UserSecret;
use super::{Secret, UniqueId, hash};
use crate::{Cancel, Error, Result, Settings, interfaces};

/// What an id says about such a meeting point, besides its address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Fixed {
    /// Other hosts may know rank 0's by another address, so it listens on all.
    pub everywhere: bool,
    /// The user did not choose the port, so a spare one will do even for a job without a name.
    pub may_move: bool,
}

/// One rank's search for its job's meeting point.
pub(super) struct Search {
    /// What every door of the job asks for.
    pub key: Secret,
    /// Why the first port has not led there so far.
    pub problem: String,
    /// The given port, and then the spare ones.
    places: Vec<(Endpoint, Option<Dial>)>,
    everywhere: bool,
    is_named: bool,
    advice: String,
    spares_from: Instant,
    wrong_keys: u32,
}

const SPARE_PORTS: u8 = 3;
/// How long a rank waits for an answer from the first port before it tries the spare ones too.
const HEAD_START: Duration = Duration::from_secs(2);
/// How long one knock goes on at an address that is out of reach.
const PATIENCE: Duration = Duration::from_secs(3);
const WHILE_PROBING: Duration = Duration::from_millis(2);

impl Search {
    pub fn new(id: &UniqueId, fixed: Fixed, size: u32, settings: &Settings) -> Result<Self> {
        let (secret, job) = (UserSecret::of(settings)?, settings.job(size));
        let mut first = id.endpoint()?;
        let name = job.as_deref().unwrap_or_default().as_bytes();
        // A name may resolve differently on each host, so only the port is common to all.
        first.id = hash(&[name, &first.port.to_le_bytes()]);
        let spares = (0..SPARE_PORTS).filter(|_| fixed.may_move || job.is_some());
        let spares = spares.map(|number| spare_port(hash(&[&first.id, &[number]])));
        let places = [first.port].into_iter().chain(spares).map(|port| {
            let mut place = first.clone();
            place.port = port;
            (place, None)
        });
        Ok(Self {
            key: id
                .secret()
                .derive("job", &[&first.id, secret.text.as_bytes()]),
            problem: "no answer".into(),
            places: places.collect(),
            everywhere: fixed.everywhere,
            is_named: job.is_some(),
            advice: secret.advice(),
            spares_from: Instant::now() + HEAD_START,
            wrong_keys: 0,
        })
    }

    /// Where the meeting point is, unless its port is taken.
    pub fn first(&self) -> &Endpoint {
        &self.places[0].0
    }

    /// Whether no other host can come to it.
    pub fn is_private(&self) -> bool {
        !self.everywhere && self.first().addresses.iter().all(IpAddr::is_loopback)
    }

    /// For rank 0: opens the meeting point, and gives its place. If a job that cannot be told from
    /// this one has it open already, that is the place. It fails both jobs when this rank joins.
    pub fn host(&self, seat: &Board, settings: &Settings, cancel: &Cancel) -> Result<Endpoint> {
        let addresses = self.listening_addresses(settings)?;
        let mut failures = Vec::new();
        for (place, _) in &self.places {
            let mut place = place.clone();
            place.addresses.clone_from(&addresses);
            match Board::open(settings, interfaces::all()?, &self.key, Some(&place)) {
                Ok(board) => {
                    let terms = Terms {
                        cancel: cancel.clone(),
                        is_named: self.is_named,
                        advice: self.advice.clone(),
                    };
                    return meeting::open(board, settings, Some(terms)).map(|()| place);
                }
                Err(_) if is_open(seat, &place) => return Ok(place),
                Err(error) => failures.push(error),
            }
        }
        let fix = "give this job another MASTER_PORT, or another address in ANYCCL_COMM_ID or NCCL_COMM_ID";
        let first = failures.swap_remove(0);
        Err(Error::new(first.kind(), format_args!("{first}; {fix}")))
    }

    /// For the other ranks: knocks without blocking, and gives the place once it has answered.
    pub fn advance(&mut self, seat: &Board) -> Result<Option<Endpoint>> {
        for (index, (place, slot)) in self.places.iter_mut().enumerate() {
            if index > 0 && Instant::now() < self.spares_from {
                break;
            }
            let knock = slot.get_or_insert_with(|| seat.knock(place, PATIENCE));
            let error = match knock.advance() {
                Ok(None) => continue,
                Ok(Some(_)) => {
                    *slot = None;
                    return Ok(Some(place.clone()));
                }
                Err(error) if error.status == STATUS_PEER_LOST => error,
                Err(error) => return Err(error.into()),
            };
            // One such answer may only be that to a damaged knock.
            self.wrong_keys += u32::from(knock.has_wrong_key());
            if self.wrong_keys > 1 {
                return Err(Error::remote(format_args!(
                    "the keys differ between this rank and rank 0 at {place}: {}",
                    self.advice
                )));
            }
            if index == 0 {
                self.problem = error.message;
                if knock.met_stranger() {
                    self.spares_from = Instant::now();
                    self.problem = "another job or program has that port; if that is this job's \
                        rank 0, give all ranks the same ANYCCL_JOB"
                        .into();
                }
            }
            *slot = None;
        }
        Ok(None)
    }

    /// This host's own come first, since rank 0 calls at them too.
    fn listening_addresses(&self, settings: &Settings) -> Result<Vec<IpAddr>> {
        let (given, all) = (&self.first().addresses, interfaces::all()?);
        let is_own = |a: &IpAddr| a.is_loopback() || all.iter().any(|own| own.address == *a);
        let (mut addresses, foreign): (Vec<_>, Vec<_>) = given.iter().partition(|a| is_own(a));
        let allowed = interfaces::usable(settings)?;
        let may_leave_host = allowed.iter().any(|each| !each.address.is_loopback());
        if may_leave_host && addresses.is_empty() {
            tracing::warn!(
                "{} is not an address of rank 0's host {}, which listens on all of its own; the \
                 other ranks come only if it is forwarded there",
                self.first(),
                settings.host
            );
        }
        if may_leave_host && (self.everywhere || addresses.is_empty()) {
            let others = interfaces::routable()?.into_iter();
            addresses.extend(others.filter(|address| !given.contains(address)));
        }
        addresses.extend(foreign);
        Ok(addresses)
    }
}

/// A port below those that the kernel hands out, and those that `Launch::port` gives.
pub(super) fn spare_port(seed: [u8; 8]) -> u16 {
    10_300 + (u64::from_le_bytes(seed) % 9_700) as u16
}

/// Whether this very door, with this key, answers at `place`.
fn is_open(seat: &Board, place: &Endpoint) -> bool {
    let (mut knock, start) = (seat.knock(place, HEAD_START), Instant::now());
    while start.elapsed() < HEAD_START && !knock.met_stranger() {
        match knock.advance() {
            Ok(None) => std::thread::sleep(WHILE_PROBING),
            outcome => return outcome.is_ok(),
        }
    }
    false
}
