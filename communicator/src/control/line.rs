//! Messages between two parties, each delivered once and in order, whatever becomes of the
//! connections under them.
//!
//! Either end knocks again when it has no connection, or hears nothing. So there may be two for a
//! while. Each starts with all that is unacknowledged, and a message that came before is dropped.
//!
//! A firewall can reset connections and refuse new ones, just as the host of a dead process does.
//! But it never closes one in order, so only that, and then a refusal, shows a death on another host.
//! A process that dies with unread bytes resets its connection too. So a line may also have a
//! *sentinel*: a connection on which nothing is sent, and which a death always closes in order.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::Duration;

use anyccl_socket::{Channel, Dial, Endpoint, Network, PreSharedKey, Session};
use rustix::event::PollFd;
use serde::{Deserialize, Serialize};

use super::{Message, Party};
use crate::{Error, Result};

/// What the lines of one party have in common.
pub(super) struct Own {
    pub network: Network,
    pub pass: PreSharedKey,
    pub endpoint: Endpoint,
    /// How long it has been running. It stands still while the process is stopped.
    pub clock: Duration,
    pub beat: Duration,
    /// How long the other party's host may be silent, and the party itself while its host answers.
    pub silence: Option<Duration>,
    pub stop: Option<Duration>,
    /// Until then no line ends for its host's silence.
    pub reprieve: Duration,
    /// It is about to close, and wants its messages acknowledged at once.
    pub is_closing: bool,
}

pub(super) struct Line {
    endpoint: Endpoint,
    /// An address that has led to the other party.
    proved: Option<IpAddr>,
    /// Each with the time at which it was last heard.
    channels: Vec<(Channel, Duration)>,
    sentinels: Vec<Channel>,
    /// From when on it may open a sentinel, if it wants one.
    next_sentinel: Option<Duration>,
    knock: Option<Dial>,
    next_knock: Duration,
    unacknowledged: VecDeque<Vec<u8>>,
    acknowledged: u64,
    received: u64,
    heard: Duration,
    /// When the other host last held a knock that its party had yet to answer.
    host_answered: Duration,
    /// When the other party last closed a connection in order.
    closed: Option<Duration>,
    has_met: bool,
    /// Whether the other party has said that its process is about to end.
    pub is_exiting: bool,
    /// Whether it is mended, and its end reported.
    pub is_watched: bool,
}

pub(super) enum Event {
    Heard(Message),
    /// It is no longer watched.
    Ended(Ending),
}

pub(super) struct Ending {
    pub cause: Cause,
    /// Whether the other party has ever answered.
    pub has_met: bool,
    /// Whether only the party is silent, and its host still answers.
    pub is_stopped: bool,
    pub detail: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Cause {
    /// Its host answers, and its door is not there.
    Gone,
    /// Another job's door is in its place.
    Stranger,
    Silent,
}

/// It stays as it is in every release, so that ranks can tell each other their versions.
#[derive(Serialize, Deserialize)]
pub(super) enum Frame<'a> {
    /// Opens a connection, with the caller's own door.
    Hello(#[serde(with = "super::endpoint")] Endpoint),
    Beat {
        received: u64,
        wants_one: bool,
    },
    Message {
        number: u64,
        body: &'a [u8],
    },
    /// Opens a sentinel of the caller's line.
    Sentinel(Party),
}

const LONGEST_FRAME: usize = 64 << 20;
/// After this many beats unheard, a new connection may get through sooner than the kernel's retry.
const BEATS_MISSED: u32 = 3;
/// Every IP path carries packets of this size, so a wrong MTU cannot make a rank look silent.
const SMALLEST_MTU: u32 = 576;
const BETWEEN_KNOCKS: Duration = Duration::from_millis(20);

impl Line {
    pub fn new(own: &Own, endpoint: Endpoint) -> Self {
        Self {
            endpoint,
            proved: None,
            channels: Vec::new(),
            sentinels: Vec::new(),
            next_sentinel: None,
            knock: None,
            next_knock: Duration::ZERO,
            unacknowledged: VecDeque::new(),
            acknowledged: 0,
            received: 0,
            heard: own.clock,
            host_answered: own.clock,
            closed: None,
            has_met: false,
            is_exiting: false,
            is_watched: true,
        }
    }

    pub fn send(&mut self, body: &[u8]) {
        let number = self.acknowledged + self.unacknowledged.len() as u64;
        let frame = encode(&Frame::Message { number, body });
        self.write(&frame);
        self.unacknowledged.push_back(frame);
    }

    /// Shows that this party is alive, and acknowledges what has come.
    pub fn beat(&mut self, wants_one: bool) {
        let received = self.received;
        self.write(&encode(&Frame::Beat {
            received,
            wants_one,
        }));
    }

    /// Takes on a connection, after its hello.
    pub fn adopt(&mut self, own: &Own, mut channel: Channel) {
        let address = channel.peer().ip();
        if self.endpoint.addresses.contains(&address) {
            self.proved = Some(address);
        }
        self.unacknowledged
            .iter()
            .for_each(|frame| channel.send(frame));
        let (received, wants_one) = (self.received, own.is_closing);
        channel.send(&encode(&Frame::Beat {
            received,
            wants_one,
        }));
        // What the old ones have not delivered comes again.
        let is_stale =
            |(_, heard): &mut (_, Duration)| own.clock - *heard >= BEATS_MISSED * own.beat;
        let stale = self.channels.extract_if(.., is_stale);
        stale.for_each(|(channel, _)| channel.reset());
        self.channels.push((channel, own.clock));
        (self.heard, self.closed, self.has_met) = (own.clock, None, true);
    }

    /// Has it keep a sentinel, if the other party is on another host.
    pub fn want_sentinel(&mut self) {
        self.next_sentinel.get_or_insert(Duration::ZERO);
    }

    pub fn adopt_sentinel(&mut self, channel: Channel) {
        // Each end opens one. Any more were reset without this end's knowledge.
        if self.sentinels.len() == 2 {
            self.sentinels.remove(0).reset();
        }
        self.sentinels.push(channel);
    }

    /// Reads the connections that are `ready`, and mends the line. An error is this host's own.
    pub fn advance(
        &mut self,
        own: &Own,
        ready: &dyn Fn(RawFd) -> bool,
        report: &mut dyn FnMut(Event),
    ) -> Result<()> {
        for index in (0..self.channels.len()).rev() {
            let descriptor = self.channels[index].0.socket().as_fd().as_raw_fd();
            if ready(descriptor) && !self.hear(own, index, report) {
                let (channel, _) = self.channels.remove(index);
                self.discard(own, channel);
            }
        }
        for index in (0..self.sentinels.len()).rev() {
            let sentinel = &mut self.sentinels[index];
            if ready(sentinel.socket().as_raw_fd()) && sentinel.receive().is_err() {
                let sentinel = self.sentinels.remove(index);
                self.discard(own, sentinel);
            }
        }
        if !self.is_watched || own.is_closing && self.is_settled() {
            (self.is_watched, self.knock) = (false, None);
            return Ok(());
        }
        if let Some(ending) = self.mend(own)?.or_else(|| self.silence(own)) {
            (self.is_watched, self.knock) = (false, None);
            report(Event::Ended(ending));
        }
        Ok(())
    }

    pub fn has_met(&self) -> bool {
        self.has_met
    }

    /// For how long not even the other party's host has answered.
    pub fn cut_for(&self, own: &Own) -> Duration {
        own.clock - self.heard.max(self.host_answered)
    }

    /// For how long the other party has been silent, if its host answers.
    pub fn stopped_for(&self, own: &Own) -> Option<Duration> {
        let answers = self.host_answered > self.heard && self.cut_for(own) < own.beat;
        answers.then(|| own.clock - self.heard)
    }

    /// Whether there is no point in waiting for it to deliver more.
    pub fn is_settled(&self) -> bool {
        !self.is_watched || self.unacknowledged.is_empty()
    }

    /// Whether it has more to do soon, even if none of its `wakeups` comes.
    pub fn is_mending(&self) -> bool {
        self.is_watched && (self.knock.is_some() || self.channels.is_empty())
    }

    /// Whether it would knock now.
    pub fn is_due(&self, own: &Own) -> bool {
        self.knock.is_none() && own.clock >= self.next_knock
    }

    pub fn wakeups(&self) -> impl Iterator<Item = PollFd<'_>> {
        let channels = self.channels.iter().map(|(channel, _)| channel.wakeup());
        let sentinels = self.sentinels.iter().map(Channel::wakeup);
        channels
            .chain(sentinels)
            .chain(self.knock.iter().flat_map(Dial::wakeups))
    }

    fn write(&mut self, frame: &[u8]) {
        self.channels
            .iter_mut()
            .for_each(|(channel, _)| channel.send(frame));
    }

    fn discard(&mut self, own: &Own, channel: Channel) {
        if channel.was_closed() {
            self.closed = Some(own.clock);
        }
        channel.reset();
    }

    /// Says whether the connection stays.
    fn hear(&mut self, own: &Own, index: usize, report: &mut dyn FnMut(Event)) -> bool {
        loop {
            let frame = match self.channels[index].0.receive() {
                Ok(Some(frame)) => frame,
                Ok(None) => return true,
                Err(error) => {
                    tracing::trace!(target: "BOOTSTRAP", "a control connection ended: {error}");
                    return false;
                }
            };
            match postcard::from_bytes(&frame) {
                Ok(Frame::Beat {
                    received,
                    wants_one,
                }) => {
                    while self.acknowledged < received && self.unacknowledged.pop_front().is_some()
                    {
                        self.acknowledged += 1;
                    }
                    if wants_one {
                        self.beat(false);
                    }
                }
                Ok(Frame::Message { number, .. }) if number < self.received => {}
                Ok(Frame::Message { number, body }) if number == self.received => {
                    self.received += 1;
                    report(Event::Heard(
                        postcard::from_bytes(body).unwrap_or_else(|_| foreign()),
                    ));
                }
                _ => return false,
            }
            (self.heard, self.channels[index].1) = (own.clock, own.clock);
        }
    }

    /// Knocks if need be. Gives the refusal, if there is one.
    fn mend(&mut self, own: &Own) -> Result<Option<Ending>> {
        let needed = self.channels.is_empty() || own.clock - self.heard > BEATS_MISSED * own.beat;
        let lacks_sentinel = self.lacks_sentinel(own);
        if (needed || lacks_sentinel) && self.is_due(own) {
            let (network, pass, endpoint) = (&own.network, &own.pass, &self.endpoint);
            let knock = match self.proved {
                Some(address) => Dial::redial(network, pass, endpoint, address),
                None => Dial::new(network, pass, endpoint),
            };
            self.knock = Some(knock.with_mtu(SMALLEST_MTU));
        }
        let Some(knock) = &mut self.knock else {
            return Ok(None);
        };
        // Its last words may have come a moment later, over another connection.
        let has_closed = self.closed.is_some_and(|at| at + own.beat >= self.heard);
        // A party that has never heard of this one loses nothing if it leaves without a word.
        if has_closed || self.is_exiting || own.is_closing && !self.has_met {
            knock.believe_refusals();
        }
        match knock.advance() {
            Ok(None) => {
                if needed && knock.host_answers() {
                    self.host_answered = own.clock;
                }
                return Ok(None);
            }
            Ok(Some(session)) => {
                let mut channel = channel(session);
                if lacks_sentinel && !needed {
                    channel.send(&encode(&Frame::Sentinel(own.endpoint.id)));
                    self.adopt_sentinel(channel);
                } else {
                    channel.send(&encode(&Frame::Hello(own.endpoint.clone())));
                    self.adopt(own, channel);
                }
            }
            // The line works, and the last words of a party that has gone may be on their way.
            Err(_) if !needed => {}
            Err(error) if knock.is_refused() => {
                let cause = if knock.met_stranger() {
                    Cause::Stranger
                } else {
                    Cause::Gone
                };
                return Ok(Some(self.ending(cause, error.message)));
            }
            Err(error) => return Err(error.into()),
        }
        if lacks_sentinel {
            self.next_sentinel = Some(own.clock + own.beat);
        }
        (self.knock, self.next_knock) = (None, own.clock + BETWEEN_KNOCKS);
        Ok(None)
    }

    /// On this host, a knock can tell a death from a firewall by itself.
    fn lacks_sentinel(&self, own: &Own) -> bool {
        let is_remote = |(channel, _): &(Channel, _)| {
            let (address, interfaces) = (channel.peer().ip(), &own.network.interfaces);
            !address.is_loopback() && interfaces.iter().all(|each| each.address != address)
        };
        self.sentinels.is_empty()
            && self.next_sentinel.is_some_and(|next| own.clock >= next)
            && self.channels.first().is_some_and(is_remote)
    }

    /// The ending, if the other party has been silent for too long.
    fn silence(&self, own: &Own) -> Option<Ending> {
        let is_over = |time, most: Option<Duration>| most.is_some_and(|most| time > most);
        let is_stopped = is_over(self.stopped_for(own).unwrap_or_default(), own.stop);
        let is_cut = is_over(self.cut_for(own), own.silence) && own.clock >= own.reprieve;
        (is_stopped || is_cut).then(|| {
            let (endpoint, quiet) = (&self.endpoint, own.clock - self.heard);
            let detail = match &self.knock {
                Some(knock) if !is_stopped => {
                    format!("for {quiet:.0?} it could not connect {}", knock.problems())
                }
                _ => format!("no answer from {endpoint} for {quiet:.0?}"),
            };
            Ending {
                is_stopped,
                ..self.ending(Cause::Silent, detail)
            }
        })
    }

    fn ending(&self, cause: Cause, detail: String) -> Ending {
        Ending {
            cause,
            has_met: self.has_met,
            is_stopped: false,
            detail,
        }
    }
}

pub(super) fn channel(session: Session) -> Channel {
    Channel::new(session, LONGEST_FRAME)
}

pub(super) fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("every message can be encoded")
}

/// The sender has proved the secret, so only another release says what this one cannot read.
fn foreign() -> Message {
    Message::Refused(Error::usage(
        "a rank speaks another wire version; install the same anyccl on every host",
    ))
}
