//! The connections with which one host tries ports and times flows.

use std::sync::Arc;
use std::time::Duration;

use anyccl_host::{Connection, Listener, NetContext, Region};
use anyccl_planner::{LinkClass, LinkKey, Rank};
use anyccl_plugin_api::abi::{Address, Completion, Credentials, LINK_SLOTS, NO_PORT};
use anyccl_process::Instant;
use anyccl_socket::Key;

use super::infer::{FASTEST, Sample};
use super::networks::{Flow, PortId, Reached};
use crate::Result;
use crate::link::greeting;

/// A port that has not answered for this long after the last one that did is out of reach.
const SILENCE: Duration = Duration::from_millis(1200);
const MESSAGE_BYTES: u64 = 64 << 10;
/// A flow is timed for the second of these, after the first. Each lasts so many round trips at least.
const WARM_UP: (Duration, u32) = (Duration::from_millis(60), 12);
const TIMED: (Duration, u32) = (Duration::from_millis(200), 8);
const FEWEST_MESSAGES: u64 = 6;
/// A flow that has moved this much at the fastest rate that counts need not go on.
const ENOUGH_BYTES: u64 = 8 << 20;
const LONGEST_ROUND: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_micros(200);

pub(super) struct Prober<'a> {
    pub net: &'a Arc<NetContext>,
    pub port: (u32, Credentials),
    pub secret: &'a Key,
    pub listener: Listener,
    /// This host's number.
    pub host: usize,
    /// Each with its sender's host as the peer, the round's number as the class, and its network.
    pub accepted: Vec<(LinkKey, Connection)>,
}

/// One end of a connection, which sends or receives as fast as it can.
pub(super) struct Stream {
    /// These are dropped in order: each uses those after it.
    connection: Connection,
    region: Region,
    buffer: Vec<u8>,
    posted: u64,
    completed: u64,
}

/// The receiving end of a flow.
struct Timing {
    stream: Stream,
    flow: Flow,
    /// When messages had arrived, and how many: first, after the warm-up, and last.
    marks: Vec<(Instant, u64)>,
}

impl Prober<'_> {
    /// The targets that take a connection, each with the port by which that leaves.
    pub fn reach(
        &mut self,
        targets: Vec<(PortId, Address)>,
        keep_going: &dyn Fn() -> Result<()>,
    ) -> Result<Vec<Reached>> {
        let tries = targets
            .iter()
            .map(|(to, address)| (*to, self.connect(to.0, (0, 0), address)));
        let mut tries = Vec::from_iter(tries.filter_map(|(to, made)| Some((to, made.ok()?))));
        let mut reached = Vec::new();
        let mut last = Instant::now();
        while !tries.is_empty() && last.elapsed() < SILENCE {
            keep_going()?;
            self.accept();
            tries.retain_mut(|(to, connection)| {
                let outcome = connection.is_established();
                if outcome == Ok(true) {
                    let port = connection.describe().map_or(NO_PORT, |path| path.port);
                    let from = (self.host, port as usize);
                    reached.extend(
                        (from.1 < self.net.ports.len()).then_some(Reached { from, to: *to }),
                    );
                    last = Instant::now();
                }
                outcome == Ok(false)
            });
            std::thread::sleep(PAUSE);
        }
        Ok(reached)
    }

    /// Runs this host's flows of a round. A receiver gives the rate, and a sender the round trip.
    ///
    /// It reports those when it has them, and goes on while `keep_going` allows. Flows that share a
    /// wire must all run for as long as any is timed.
    pub fn measure(
        &mut self,
        (round, flows): (u16, &[Flow]),
        address: impl Fn(&Flow) -> Option<Address>,
        report: impl FnOnce(Vec<Sample>),
        keep_going: impl Fn() -> bool,
    ) {
        let start = Instant::now();
        let sample = |flow, rate, round_trip_ns| Sample {
            flow,
            round,
            rate,
            round_trip_ns,
        };
        let own = flows.iter().filter(|flow| flow.from.0 == self.host);
        let mut dialling = Vec::from_iter(own.filter_map(|flow| {
            let made = self.connect(flow.to.0, (round, flow.network), &address(flow)?);
            Some((*flow, made.ok()?))
        }));
        let mut awaited = Vec::from_iter(flows.iter().filter(|flow| flow.to.0 == self.host));
        let (mut sending, mut receiving) = (Vec::new(), Vec::<Timing>::new());
        let mut samples = Vec::new();
        let mut report = Some(report);
        let mut round_trip = Duration::ZERO;
        while keep_going() {
            self.accept();
            self.accepted.retain(|(key, _)| key.class.0 >= round);
            for (key, connection) in self
                .accepted
                .extract_if(.., |(key, _)| key.class.0 == round)
            {
                let is_it = |flow: &&Flow| {
                    (flow.from.0, flow.network) == (key.peer.index(), key.channel.into())
                };
                if let Some(index) = awaited.iter().position(is_it) {
                    let flow = *awaited.swap_remove(index);
                    receiving.extend(Stream::new(connection).map(|stream| Timing {
                        stream,
                        flow,
                        marks: Vec::new(),
                    }));
                    // A handshake takes about two, and this works through a relay too.
                    round_trip =
                        round_trip.max(start.elapsed().min(Duration::from_millis(400)) / 3);
                }
            }
            for (flow, mut connection) in
                dialling.extract_if(.., |(_, each)| each.is_established() != Ok(false))
            {
                samples.extend(
                    connection
                        .describe()
                        .map(|path| sample(flow, 0, path.round_trip_ns)),
                );
                sending.extend(Stream::new(connection));
            }
            let mut has_moved = false;
            sending.retain_mut(|stream| {
                stream
                    .advance(true, u64::MAX)
                    .map(|moved| has_moved |= moved)
                    .is_ok()
            });
            receiving.retain_mut(|timing| {
                let moved = timing.stream.advance(false, u64::MAX);
                if moved == Ok(true) {
                    has_moved = true;
                    timing.mark(round_trip);
                }
                moved.is_ok()
            });
            let is_done =
                dialling.is_empty() && awaited.is_empty() && receiving.iter().all(Timing::is_done);
            if let Some(report) = report.take_if(|_| is_done || start.elapsed() > LONGEST_ROUND) {
                samples.extend(
                    receiving
                        .iter()
                        .map(|timing| sample(timing.flow, timing.rate(), 0)),
                );
                report(std::mem::take(&mut samples));
            }
            if !has_moved {
                std::thread::sleep(PAUSE);
            }
        }
    }

    /// A listener's failure shows as flows that do not move.
    pub fn accept(&mut self) {
        while let Ok(Some((connection, greeting))) = self.listener.accept() {
            let key = greeting::read(self.secret, Rank(self.host as u32), &greeting);
            self.accepted.extend(key.map(|key| (key, connection)));
        }
    }

    fn connect(
        &self,
        to: usize,
        (number, network): (u16, usize),
        address: &Address,
    ) -> Result<Connection> {
        let key = LinkKey {
            peer: Rank(to as u32),
            class: LinkClass(number),
            channel: network as u16,
        };
        let greeting = greeting::write(self.secret, Rank(self.host as u32), key);
        (self.net).connect(self.port.0, &self.port.1, address, &greeting)
    }
}

impl Stream {
    pub fn new(mut connection: Connection) -> Result<Self> {
        let mut buffer = vec![0; LINK_SLOTS * MESSAGE_BYTES as usize];
        let address = buffer.as_mut_ptr().expose_provenance() as u64;
        // SAFETY: the stream drops the buffer after the region.
        let region = unsafe { connection.register(address, buffer.len() as u64) }?;
        Ok(Self {
            connection,
            region,
            buffer,
            posted: 0,
            completed: 0,
        })
    }

    /// Moves on towards `count` messages, and returns whether any has completed.
    pub fn advance(&mut self, sends: bool, count: u64) -> Result<bool> {
        let slots = LINK_SLOTS as u64;
        while self.posted < count.min(self.completed + slots) {
            let at = self.buffer.as_ptr().addr() as u64 + self.posted % slots * MESSAGE_BYTES;
            // SAFETY: only the connection uses the buffer, which outlives it, and this part is free.
            let is_posted = unsafe {
                match sends {
                    true => self
                        .connection
                        .send(at, MESSAGE_BYTES, Some(&self.region), 0),
                    false => self.connection.receive(at, MESSAGE_BYTES, &self.region),
                }
            }?;
            if !is_posted {
                break;
            }
            self.posted += 1;
        }
        let done = self
            .connection
            .test(&mut [Completion::default(); LINK_SLOTS])?
            .len();
        self.completed += done as u64;
        Ok(done > 0)
    }
}

impl Timing {
    /// Notes that messages have just arrived.
    fn mark(&mut self, round_trip: Duration) {
        let now = (Instant::now(), self.stream.completed);
        let has_lasted = |since: Instant, (time, trips): (Duration, u32)| {
            now.0 - since > time.max(round_trip * trips)
        };
        match self.marks[..] {
            [first] if now.1 * MESSAGE_BYTES >= ENOUGH_BYTES && self.rate() >= FASTEST => {
                self.marks.extend([first, now])
            }
            [first] if !has_lasted(first.0, WARM_UP) => {}
            [_, from] if !has_lasted(from.0, TIMED) || now.1 - from.1 < FEWEST_MESSAGES => {}
            [_, _, _] => {}
            _ => self.marks.push(now),
        }
    }

    fn is_done(&self) -> bool {
        self.marks.len() == 3
    }

    /// That between its last two marks, or for a flow that was cut short, since its last.
    fn rate(&self) -> u64 {
        let (from, to) = match self.marks[..] {
            [] => return 0,
            [_, from, to] => (from, to),
            [.., from] => (from, (Instant::now(), self.stream.completed)),
        };
        (((to.1 - from.1) * MESSAGE_BYTES) as f64 / (to.0 - from.0).as_secs_f64()) as u64
    }
}
