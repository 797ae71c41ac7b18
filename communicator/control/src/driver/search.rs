//! A rendezvous at an address that the ranks know beforehand, and that other jobs may want too.
//!
//! Its listener's id comes from the job's name, so no rank joins another job's. If the port is taken,
//! rank 0 moves on to spare ports that come from that id, and the others look there as well.

use std::net::IpAddr;
use std::time::Duration;

use anyccl_settings::Settings;
use anyccl_socket::{Dial, Endpoint, Key};

use super::key_file::UserSecret;
use super::reactor::Reactor;
use crate::id::{Fixed, hash, spare_port};
use crate::rendezvous::FixedAddress;
use crate::{Cancel, Error, ErrorKind, Instant, Result, UniqueId, interfaces};

/// One rank's search for its job's rendezvous.
pub(super) struct Search {
    /// What every listener of the job asks for.
    pub key: Key,
    /// Why the first port has not led there so far.
    pub problem: String,
    /// The given port, and then the spare ones.
    candidates: Vec<(Endpoint, Option<Dial>)>,
    everywhere: bool,
    address: FixedAddress,
    spares_from: Instant,
    wrong_keys: u32,
}

const SPARE_PORTS: u8 = 3;
/// How long a rank waits for an answer from the first port before it tries the spare ones too.
const HEAD_START: Duration = Duration::from_secs(2);
/// How long one dial goes on at an address that is out of reach.
const PATIENCE: Duration = Duration::from_secs(3);
const WHILE_PROBING: Duration = Duration::from_millis(2);

impl Search {
    pub fn new(id: &UniqueId, fixed: Fixed, size: u32, settings: &Settings) -> Result<Self> {
        let secret = UserSecret::of(settings)?;
        let job = settings.job(size);
        let mut first = id.endpoint()?;
        let name = job.as_deref().unwrap_or_default().as_bytes();
        // A name may resolve differently on each host, so only the port is common to all.
        first.id = hash(&[name, &first.port.to_le_bytes()]);
        let spares = (0..SPARE_PORTS).filter(|_| fixed.may_move || job.is_some());
        let spares = spares.map(|number| spare_port(hash(&[&first.id, &[number]])));
        let candidates = [first.port].into_iter().chain(spares).map(|port| {
            let mut endpoint = first.clone();
            endpoint.port = port;
            (endpoint, None)
        });
        Ok(Self {
            key: id
                .secret()
                .derive("job", &[&first.id, secret.text.as_bytes()]),
            problem: "no answer".into(),
            candidates: candidates.collect(),
            everywhere: fixed.everywhere,
            address: FixedAddress {
                is_named: job.is_some(),
                key_advice: secret.advice(),
            },
            spares_from: Instant::now() + HEAD_START,
            wrong_keys: 0,
        })
    }

    /// Where the rendezvous is, unless its port is taken.
    pub fn first(&self) -> &Endpoint {
        &self.candidates[0].0
    }

    /// Whether no other host can come to it.
    pub fn is_private(&self) -> bool {
        !self.everywhere && self.first().addresses.iter().all(IpAddr::is_loopback)
    }

    /// For rank 0: opens the rendezvous, and returns its endpoint. If a job that cannot be told from
    /// this one has it open already, that is returned. It fails both jobs when this rank joins.
    pub fn host(
        &self,
        own: &Reactor,
        settings: &Settings,
        build: &str,
        cancel: &Cancel,
    ) -> Result<Endpoint> {
        let addresses = self.listening_addresses(settings)?;
        let mut failures = Vec::new();
        for (endpoint, _) in &self.candidates {
            let mut endpoint = endpoint.clone();
            endpoint.addresses.clone_from(&addresses);
            match Reactor::bind(settings, interfaces::all()?, &self.key, Some(&endpoint)) {
                Ok((reactor, connections)) => {
                    let fixed = Some((self.address.clone(), cancel.clone()));
                    let key = self.key.clone();
                    super::rendezvous::spawn(reactor, connections, key, settings, build, fixed)?;
                    return Ok(endpoint);
                }
                Err(_) if is_open(own, &endpoint) => return Ok(endpoint),
                Err(error) => failures.push(error),
            }
        }
        let fix = "give this job another MASTER_PORT, or another address in ANYCCL_COMM_ID or NCCL_COMM_ID";
        let first = failures.swap_remove(0);
        Err(Error::new(first.kind(), format_args!("{first}; {fix}")))
    }

    /// For the other ranks: dials without blocking, and returns the endpoint once it has answered.
    pub fn advance(&mut self, own: &Reactor) -> Result<Option<Endpoint>> {
        for (index, (endpoint, slot)) in self.candidates.iter_mut().enumerate() {
            if index > 0 && Instant::now() < self.spares_from {
                break;
            }
            let dial = slot.get_or_insert_with(|| own.probe(endpoint, PATIENCE));
            let error = match dial.advance().map_err(Error::from) {
                Ok(None) => continue,
                Ok(Some(_)) => {
                    *slot = None;
                    return Ok(Some(endpoint.clone()));
                }
                Err(error) if error.kind() == ErrorKind::Remote => error,
                Err(error) => return Err(error),
            };
            // One such answer may only be that to a damaged dial.
            self.wrong_keys += u32::from(dial.has_wrong_key());
            if self.wrong_keys > 1 {
                return Err(Error::remote(format_args!(
                    "the keys differ between this rank and rank 0 at {endpoint}: {}",
                    self.address.key_advice
                )));
            }
            if index == 0 {
                self.problem = error.to_string();
                if dial.met_stranger() {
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

    /// This host's own come first, since rank 0 dials them too.
    fn listening_addresses(&self, settings: &Settings) -> Result<Vec<IpAddr>> {
        let given = &self.first().addresses;
        let all = interfaces::all()?;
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

/// Whether this very listener, with this key, answers at `endpoint`.
fn is_open(own: &Reactor, endpoint: &Endpoint) -> bool {
    let mut dial = own.probe(endpoint, HEAD_START).without_relay();
    let start = Instant::now();
    while start.elapsed() < HEAD_START && !dial.met_stranger() {
        match dial.advance() {
            Ok(None) => std::thread::sleep(WHILE_PROBING),
            outcome => return outcome.is_ok(),
        }
    }
    false
}
