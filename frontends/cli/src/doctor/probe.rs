//! Measures pairs of ranks, with the transport and device memory that a job would use.

use std::time::{Duration, Instant};

use anyccl::{Buffer, Communicator, Device, Rank, Runtime, UniqueId};
use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

use super::compare::Facts;
use super::tree::Tree;
use super::within;

/// Messages grow from the first size to the last, until one takes long enough to time.
const FIRST_BYTES: u64 = 64 << 10;
const LAST_BYTES: u64 = 16 << 20;
const LONG_ENOUGH: Duration = Duration::from_millis(10);
/// The best of this many tries is kept, unless they would take longer than `TOO_LONG` together.
const REPEATS: usize = 3;
const TOO_LONG: Duration = Duration::from_millis(200);
/// A rank that has reached no other host is left out after this many tries, each of which may last
/// until the timeout.
const MOST_FAILURES: usize = 4;

/// One direction of a pair, as its sender saw it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Path {
    pub from: usize,
    pub to: usize,
    pub round: usize,
    pub transport: String,
    /// The sender's port, and the bytes a second that it is said to carry.
    pub port: String,
    pub port_speed: u64,
    /// Bytes a second.
    pub speed: f64,
    pub latency_us: f64,
    /// If this is set, the transport and the figures are empty.
    pub error: Option<String>,
}

#[derive(Clone)]
pub struct Prober {
    runtime: Runtime,
    device: Device,
    timeout: Duration,
}

/// What a rank tells the others before a round.
#[derive(Serialize, Deserialize)]
enum Offer {
    /// The lower rank of a pair gives the id of its communicator.
    Initiator(Result<Vec<u8>, String>),
    Responder,
    Absent,
}

impl Prober {
    pub fn new(runtime: &Runtime, device: &Device, timeout: Duration) -> Self {
        Self {
            runtime: runtime.with_settings(runtime.settings().for_probe(timeout)),
            device: device.clone(),
            timeout,
        }
    }

    /// Takes part in every round, and gives the paths that start at this rank.
    pub fn run(
        &self,
        tree: &Tree,
        facts: &[Facts],
        rounds: impl Iterator<Item = Vec<(usize, usize)>>,
    ) -> Result<Vec<Path>> {
        let own = tree.0.rank().index();
        let mut paths = Vec::<Path>::new();
        let is_far = |peer: usize| facts[peer].host != facts[own].host;
        for (round, pairs) in rounds.enumerate() {
            let far = || paths.iter().filter(|path| is_far(path.to));
            let is_cut_off = far().count() >= MOST_FAILURES && far().all(|p| p.error.is_some());
            let pair = pairs.iter().find(|&&(a, b)| a == own || b == own);
            let peer = pair.map(|&(a, b)| if a == own { b } else { a });
            // Ranks that disagree cannot join, which is already a finding.
            let peer = peer.filter(|&peer| facts[peer].policy == facts[own].policy);
            let peer = peer.filter(|&peer| !(is_cut_off && is_far(peer)));
            let offers = tree.share(match peer {
                Some(peer) if own < peer => {
                    let id = self.runtime.unique_id().map_err(|error| error.to_string());
                    Offer::Initiator(id.map(|id| id.to_bytes().into()))
                }
                Some(_) => Offer::Responder,
                None => Offer::Absent,
            })?;
            let Some(peer) = peer else { continue };
            if let (Offer::Initiator(id), Offer::Responder) =
                (&offers[own.min(peer)], &offers[own.max(peer)])
            {
                let prober = self.clone();
                let id = id.clone();
                let path = within(3 * self.timeout, move || {
                    let id = id.map_err(|error| anyhow!(error))?;
                    let id = UniqueId::from_bytes(id[..].try_into()?)?;
                    prober.measure(&id, Rank((own > peer).into()))
                });
                let path = path.unwrap_or_else(|error| Path {
                    error: Some(format!("{error:#}")),
                    ..Path::default()
                });
                paths.push(Path {
                    from: own,
                    to: peer,
                    round,
                    ..path
                });
            }
        }
        Ok(paths)
    }

    fn measure(&self, id: &UniqueId, rank: Rank) -> Result<Path> {
        let mut pair = Pair {
            word: self.device.alloc(1)?,
            comm: Communicator::join(&self.runtime, &self.device, id, rank, 2)?,
            peer: Rank(1 - rank.0),
        };
        let topology = pair.comm.topology();
        let transport = topology.route(rank, pair.peer).transport.to_owned();
        let mut ports = topology.member(rank).ports.iter();
        let port = ports.find(|port| port.transport == transport).cloned();
        let port = port.context("the route has no port")?;

        let mut take_turns = || {
            if rank == Rank(1) {
                pair.follow()?;
            }
            let figures = pair.lead()?;
            if rank == Rank(0) {
                pair.follow()?;
            }
            anyhow::Ok(figures)
        };
        let figures = take_turns().inspect_err(|_| pair.comm.abort());
        let (latency, speed) = figures.with_context(|| format!("over {transport}"))?;
        Ok(Path {
            transport,
            port: port.name,
            port_speed: port.speed,
            speed,
            latency_us: latency.as_secs_f64() * 1e6,
            ..Path::default()
        })
    }
}

/// One rank leads by sending words, which the other echoes. A word from `FIRST_BYTES` up announces
/// a message of that size, and zero is the last.
struct Pair {
    comm: Communicator,
    peer: Rank,
    word: Buffer<u64>,
}

impl Pair {
    /// Gives the latency, and the bytes a second.
    fn lead(&mut self) -> Result<(Duration, f64)> {
        let mut latency = Duration::MAX;
        for _ in 0..10 {
            latency = latency.min(self.ping(1)? / 2);
        }
        let mut bytes = FIRST_BYTES;
        let mut speed = 0.0f64;
        let mut repeats = 0;
        let start = Instant::now();
        loop {
            let mut message = self.comm.device().alloc(bytes as usize / 8)?;
            message.write(0, &pattern(bytes))?;
            self.ping(bytes)?;
            let sent = Instant::now();
            self.comm.send(&message, self.peer)?;
            self.comm.receive(&mut self.word, self.peer)?;
            let time = sent.elapsed();
            speed = speed.max(bytes as f64 / time.as_secs_f64());
            match time < LONG_ENOUGH && bytes < LAST_BYTES {
                true => bytes *= 4,
                false => repeats += 1,
            }
            // Even the slowest gets a second try, since the first may have run at a busy moment.
            if repeats >= REPEATS || repeats > 1 && start.elapsed() > TOO_LONG {
                self.ping(0)?;
                return Ok((latency, speed));
            }
        }
    }

    fn ping(&mut self, word: u64) -> Result<Duration> {
        self.word.write(0, &[word])?;
        let start = Instant::now();
        self.comm.send(&self.word, self.peer)?;
        self.comm.receive(&mut self.word, self.peer)?;
        Ok(start.elapsed())
    }

    fn follow(&mut self) -> Result<()> {
        loop {
            let mut word = [0];
            self.comm.receive(&mut self.word, self.peer)?;
            self.word.read(0, &mut word)?;
            let [bytes] = word;
            ensure!(bytes <= LAST_BYTES, "a message arrived changed");
            let alloc = || self.comm.device().alloc::<u64>(bytes as usize / 8);
            let message = (bytes >= FIRST_BYTES).then(alloc).transpose()?;
            self.comm.send(&self.word, self.peer)?;
            if let Some(mut message) = message {
                self.comm.receive(&mut message, self.peer)?;
                self.comm.send(&self.word, self.peer)?;
                let mut start = vec![0; FIRST_BYTES as usize / 8];
                message.read(0, &mut start)?;
                ensure!(start == pattern(bytes), "a message arrived changed");
            }
            if bytes == 0 {
                return Ok(());
            }
        }
    }
}

/// What a message of this size starts with.
fn pattern(bytes: u64) -> Vec<u64> {
    let word = |index: u64| (bytes + index).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (0..FIRST_BYTES / 8).map(word).collect()
}
