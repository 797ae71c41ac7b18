//! The steps of one survey, which all ranks take together.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;
use std::time::Duration;

use anyccl_planner::Rank;
use anyccl_plugin_api::abi::{Address, PATH_ONLY};
use anyccl_process::{Instant, PerProcess};
use anyccl_scheduler::Direction;
use anyccl_topology::{Findings, Graph, Wire};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Surveyor;
use super::gate::WORTH_BYTES;
use super::infer::{self, Sample};
use super::networks::{self, Flow, Host, Reached};
use super::probe::Prober;
use super::record::Record;
use crate::{Error, ErrorKind, Result};

/// How long ranks that are behind may take to catch up, and links to fall idle.
const CATCH_UP: Duration = Duration::from_secs(5);
const FALL_IDLE: Duration = Duration::from_secs(2);
/// A rank that has finished a survey may exit before its last messages have gone round.
const AFTER_AN_EXIT: Duration = Duration::from_secs(3);
/// A call's timeout applies too, but probes may take this long.
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(30);
/// Unless the user says otherwise, surveys take this share of the time at most.
const TIMES_AS_LONG: u32 = 50;
const SHORTEST_INTERVAL: Duration = Duration::from_secs(60);

/// Where a rank stands.
#[derive(Serialize, Deserialize)]
struct Standing {
    admitted: u64,
    submitted: u64,
    /// It is above the others' if a call was withdrawn after it was set.
    barrier: Option<u64>,
    bytes: u64,
    is_wanted: bool,
    has_captured: bool,
    is_idle: bool,
    is_impatient: bool,
}

/// What the first rank of a host offers to the probes of the others.
#[derive(Serialize, Deserialize)]
struct Offer {
    host: Host,
    /// For each port, its address with and without `PATH_ONLY`.
    addresses: Vec<[Vec<u8>; 2]>,
}

/// What this process last adopted, and a change that has yet to last.
#[derive(Default)]
struct Memory {
    adopted: Vec<Findings>,
    suspected: Option<Findings>,
}

static MEMORY: PerProcess<Memory> = PerProcess::new();

impl Surveyor {
    pub(super) fn survey(&self) -> Result<()> {
        let Some((changes_plans, count, bytes)) = self.line_up()? else {
            return Ok(());
        };
        let start = Instant::now();
        let has_revision = self.gate.lock().revision != 0;
        let known = self.topology.findings();
        let mut is_in_doubt = false;
        let findings = match known {
            Some(_) if !has_revision => None,
            Some(known) => {
                let (new, records) = self.explore()?;
                let verdict = self.is_first().then(|| lasting_change(&known, &new));
                let (is_lasting, is_change) = self.gather(&verdict)?[0].unwrap_or_default();
                is_in_doubt = is_change && !is_lasting;
                is_lasting.then_some((new, records))
            }
            None => match self.recall()? {
                Some(findings) => Some((findings, Vec::new())),
                None => Some(self.explore()?),
            },
        };
        if let Some((findings, records)) = findings {
            self.adopt(findings)?;
            records.iter().for_each(Record::write);
        }
        let usual = SHORTEST_INTERVAL.max(start.elapsed() * TIMES_AS_LONG);
        let interval = self.members.settings.measure_interval.unwrap_or(usual);
        let mut gate = self.gate.lock();
        gate.sent = None;
        if changes_plans {
            gate.revision = gate.found;
            if !has_revision {
                gate.first_revised = count;
            }
            // A call that waits now must pass, however large it is.
            gate.due_bytes = bytes + WORTH_BYTES;
            gate.due_time = Some(Instant::now() + interval / if is_in_doubt { 4 } else { 1 });
        }
        Ok(())
    }

    /// Brings all ranks to one count. Returns whether the plans are to change there, the count, and
    /// the bytes so far; or `None` if the survey is put off.
    fn line_up(&self) -> Result<Option<(bool, u64, u64)>> {
        let start = Instant::now();
        loop {
            let mut gate = self.gate.lock();
            let is_impatient = start.elapsed() > CATCH_UP;
            if is_impatient {
                // No collective may pass, so that its count stays true.
                gate.barrier = Some(0);
            }
            let chunks = self.links.chunks();
            let own = Standing {
                admitted: gate.admitted,
                submitted: gate.submitted,
                barrier: gate.barrier,
                bytes: gate.bytes,
                is_wanted: gate.is_wanted,
                has_captured: gate.has_captured,
                is_idle: chunks.moved >= chunks.demanded || start.elapsed() > FALL_IDLE,
                is_impatient,
            };
            drop(gate);
            let all = self.gather(&own)?;
            let any = |test: fn(&Standing) -> bool| all.iter().any(test);
            let most = |value: fn(&Standing) -> u64| all.iter().map(value).fold(0, u64::max);
            let (count, bytes) = (most(|each| each.admitted), most(|each| each.bytes));
            if any(|each| each.has_captured) {
                return Err(Error::usage("a graph has captured a call"));
            }
            let is_wanted = any(|each| each.is_wanted);
            let is_level = |each: &Standing| {
                each.submitted == count && each.barrier == Some(count) && each.is_idle
            };
            let mut gate = self.gate.lock();
            let is_first_change = is_wanted && gate.revision == 0;
            let have_all_stopped = all.iter().all(|each| each.is_impatient);
            if all.iter().all(is_level) || is_first_change && have_all_stopped {
                return Ok(Some((is_wanted, count, bytes)));
            }
            if any(|each| each.is_impatient) && !is_first_change {
                gate.due_bytes = 4 * (bytes + WORTH_BYTES);
                gate.due_time = Some(Instant::now() + CATCH_UP);
                return Ok(None);
            }
            if !is_impatient {
                gate.barrier = Some(count);
                self.changed.notify_all();
            }
            drop(gate);
            std::thread::sleep(start.elapsed().min(Duration::from_millis(80)) / 4);
        }
    }

    /// What the first rank's process has found for these hosts in another communicator.
    fn recall(&self) -> Result<Option<Findings>> {
        let ranks = self.topology.ranks();
        let hosts = BTreeSet::from_iter(ranks.map(|rank| &*self.topology.member(rank).host));
        let own = self.is_first().then(|| {
            let memory = MEMORY.lock();
            let mut adopted = memory.adopted.iter().rev();
            adopted.find_map(|findings| infer::among(findings, &self.net.plugin.name, &hosts))
        });
        let graphs = own.flatten().map(|found| (found.outline, found.measured));
        let graphs = self.gather(&graphs)?.swap_remove(0);
        Ok(graphs.map(|(outline, measured)| Findings { outline, measured }))
    }

    fn explore(&self) -> Result<(Findings, Vec<Record>)> {
        let firsts = Vec::from_iter(self.topology.hosts().iter().map(|ranks| ranks[0]));
        let own = firsts.iter().position(|&rank| rank == self.members.rank);
        let mut listening = own.map(|own| self.listen(own)).transpose();
        let offer = listening
            .as_mut()
            .map(|own| own.as_mut().and_then(|own| own.1.take()));
        let offers = self.gather(&offer.map_err(|error| error.clone()))?;
        let offers = offers.into_iter().collect::<Result<Vec<_>>>()?;
        let offers = Vec::from_iter(offers.into_iter().flatten());
        let hosts = Vec::from_iter(offers.iter().map(|offer| offer.host.clone()));
        let mut prober = listening?.map(|own| own.0);
        let address = |host: usize, port: usize, is_only: bool| {
            let bytes = offers[host].addresses[port][usize::from(!is_only)].as_slice();
            bytes.try_into().ok().map(|bytes| Address { bytes })
        };
        let keep_going = || self.state.status();

        let mut reached: Vec<Reached> = Vec::new();
        if networks::are_in_doubt(&hosts) {
            let found = prober.as_mut().map(|prober| {
                let targets = networks::targets(&hosts, prober.host).into_iter();
                let targets = targets.filter_map(|to| Some((to, address(to.0, to.1, true)?)));
                prober.reach(targets.collect(), &keep_going)
            });
            // This host takes connections until the last one is done.
            let accept = || prober.iter_mut().for_each(Prober::accept);
            let all = self.gather_while(&found.unwrap_or(Ok(Vec::new())), accept)?;
            reached = all.into_iter().collect::<Result<Vec<_>>>()?.concat();
        }
        let networks = networks::find(&hosts, &reached);
        let mut samples: Vec<Sample> = Vec::new();
        let rounds = networks::rounds(&hosts, &networks);
        let address = |flow: &Flow| {
            let is_direct = reached
                .iter()
                .any(|each| (each.from, each.to) == (flow.from, flow.to));
            address(flow.to.0, flow.to.1, is_direct)
        };
        let home = own.and_then(|_| self.members.settings.home());
        let records = (networks.iter()).map(|ports| Record::new(home.as_deref(), &hosts, ports));
        let mut records = Vec::from_iter(records);
        let notes = self.gather(&Vec::from_iter(records.iter().map(Record::read)))?;
        let mut numbers = 1..;
        let mut sites = Vec::new();
        for looks in 1.. {
            for (flows, number) in rounds.iter().zip(&mut numbers) {
                samples.extend(self.run_round(prober.as_mut(), (number, flows), address)?);
            }
            let settled = records.iter_mut().enumerate().map(|(index, record)| {
                let noted = notes.iter().find_map(|own| own[index].as_ref());
                record.settle(&infer::readings(&networks, index, &samples), noted)
            });
            sites = Vec::from_iter(settled);
            if records.iter().all(|record| record.looks_needed <= looks) {
                break;
            }
        }
        tracing::debug!(target: "INIT", "the survey's samples: {samples:?}");
        let transport = &self.net.plugin.name;
        let findings = infer::findings(transport, &hosts, &networks, &sites, &samples);
        Ok((findings, records))
    }

    fn listen(&self, host: usize) -> Result<(Prober<'_>, Option<Offer>)> {
        let (index, credentials) = self.port;
        let (mut listener, _) = self.net.listen(index, &credentials)?;
        let settings = &self.members.settings;
        let given = settings.link_speed(&self.net.plugin.name);
        let mut offer = Offer {
            host: Host {
                name: settings.host.clone(),
                ports: Vec::new(),
                own_port: index as usize,
                is_given: given.is_some(),
                is_hidden: self.members.is_hidden(),
            },
            addresses: Vec::new(),
        };
        for (index, port) in (0..).zip(&self.net.ports) {
            let mut at = |flags| {
                listener
                    .address_at(index, flags)
                    .map(|at| at.bytes.to_vec())
            };
            offer
                .addresses
                .push([PATH_ONLY, 0].map(|flags| at(flags).unwrap_or_default()));
            let wire = Wire {
                speed: given.unwrap_or(port.speed),
                latency_ns: port.latency_ns,
            };
            offer.host.ports.push((port.name.to_string(), wire));
        }
        let prober = Prober {
            net: &self.net,
            port: self.port,
            secret: &self.secret,
            listener,
            host,
            accepted: Vec::new(),
        };
        Ok((prober, Some(offer)))
    }

    /// Plans by the findings from now on, and moves the links that exist to their paths.
    fn adopt(&self, mut findings: Findings) -> Result<()> {
        if self.is_first() {
            let adopted = &mut MEMORY.lock().adopted;
            adopted.retain(|old| !infer::has_hosts_of(&findings, old));
            adopted.push(findings.clone());
            infer::log(&findings.measured);
        }
        let has_choice = findings.measured.networks.len() > 1;
        let earlier = self.topology.graph();
        for graph in [&mut findings.outline, &mut findings.measured] {
            *graph = Graph {
                networks: [&graph.networks[..], &earlier.networks].concat(),
                multihomed: earlier.multihomed.clone(),
            };
        }
        let revision = self.topology.revise(findings)?;
        let own = if has_choice {
            &self.own_addresses[..]
        } else {
            &[]
        };
        let all = (0..).map(Rank).zip(self.gather(&own.to_vec())?);
        let addresses = all.flat_map(|(rank, ports)| {
            ports.into_iter().filter_map(move |(port, bytes)| {
                let bytes = bytes.try_into().ok()?;
                Some(((rank, port), Address { bytes }))
            })
        });
        *self.addresses.lock() = addresses.collect();
        self.gate.lock().found = revision;
        for pump in self.pumps.all() {
            if pump.end.direction == Direction::Produce
                && let Some(address) = self.address_for(pump.end.key)
                && let Err(error) = pump.steer(&address)
            {
                tracing::info!(target: "NET", "a link keeps its path: {error}");
            }
        }
        Ok(())
    }

    /// Gives the samples of all hosts. The flows run on a thread of their own until those are in.
    fn run_round(
        &self,
        prober: Option<&mut Prober>,
        round: (u16, &[Flow]),
        address: impl Fn(&Flow) -> Option<Address> + Send,
    ) -> Result<Vec<Sample>> {
        // It orders nothing: the scope joins the thread.
        let is_over = AtomicBool::new(false);
        let keep_going = || !is_over.load(Relaxed) && !self.state.has_failed();
        let (sender, samples) = mpsc::channel();
        std::thread::scope(|scope| {
            let report = move |own| drop(sender.send(own));
            let thread = prober.map(|prober| {
                let builder = std::thread::Builder::new().name("anyccl-probe".into());
                builder.spawn_scoped(scope, || prober.measure(round, address, report, keep_going))
            });
            thread
                .transpose()
                .map_err(|error| (self.fail)(Error::no_thread(error)))?;
            let all = self.gather(&samples.recv().unwrap_or_default());
            is_over.store(true, Relaxed);
            Ok(all?.concat())
        })
    }

    fn gather<T: Serialize + DeserializeOwned>(&self, own: &T) -> Result<Vec<T>> {
        self.gather_while(own, || ())
    }

    fn gather_while<T>(&self, own: &T, mut meanwhile: impl FnMut()) -> Result<Vec<T>>
    where
        T: Serialize + DeserializeOwned,
    {
        let start = Instant::now();
        let timeout = self
            .members
            .settings
            .timeout
            .map(|time| time.max(SHORTEST_TIMEOUT));
        self.aside.all_gather(own, |awaited| {
            meanwhile();
            self.state.status()?;
            if self
                .members
                .first_exit()
                .is_some_and(|at| at.elapsed() > AFTER_AN_EXIT)
            {
                return Err(Error::remote("a rank has left"));
            }
            if timeout.is_some_and(|timeout| start.elapsed() > timeout) {
                let late = self.members.describe(awaited);
                let message = format!("timed out waiting for {late} to measure the network");
                return Err((self.fail)(Error::new(ErrorKind::Timeout, message)));
            }
            Ok(())
        })
    }

    fn is_first(&self) -> bool {
        self.members.rank == Rank(0)
    }
}

/// Whether `new` confirms the change that the last survey saw, and whether it is a change at all.
fn lasting_change(known: &Findings, new: &Findings) -> (bool, bool) {
    let is_change = infer::differ(known, new);
    let suspected = &mut MEMORY.lock().suspected;
    let last = std::mem::replace(suspected, is_change.then(|| new.clone()));
    (
        is_change && last.is_some_and(|last| !infer::differ(&last, new)),
        is_change,
    )
}
