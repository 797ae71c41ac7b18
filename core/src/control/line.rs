//! Messages between two parties, each delivered once and in order, whatever becomes of the
//! connections under them.
//!
//! Either end knocks again when it has no connection, or hears nothing. So there may be two for a
//! while. Each starts with all that is unacknowledged, and a message that came before is dropped.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::Duration;

use anyccl_socket::{Channel, Endpoint, Knock, Network, Pass, Session};
use rustix::event::PollFd;
use serde::{Deserialize, Serialize};

use super::Message;
use crate::{Error, Result};

/// What the lines of one party have in common.
pub(super) struct Own {
    pub network: Network,
    pub pass: Pass,
    pub endpoint: Endpoint,
    /// How long it has been running. It stands still while the process is stopped.
    pub clock: Duration,
    pub beat: Duration,
    pub silence: Option<Duration>,
    /// It is about to close, and wants its messages acknowledged at once.
    pub is_closing: bool,
}

pub(super) struct Line {
    endpoint: Endpoint,
    /// An address that has led to the other party.
    proved: Option<IpAddr>,
    /// Each with the time at which it was last heard.
    channels: Vec<(Channel, Duration)>,
    knock: Option<Knock>,
    next_knock: Duration,
    unacknowledged: VecDeque<Vec<u8>>,
    acknowledged: u64,
    received: u64,
    heard: Duration,
    has_met: bool,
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
            knock: None,
            next_knock: Duration::ZERO,
            unacknowledged: VecDeque::new(),
            acknowledged: 0,
            received: 0,
            heard: own.clock,
            has_met: false,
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
        self.channels
            .retain(|&(_, heard)| own.clock - heard < BEATS_MISSED * own.beat);
        self.channels.push((channel, own.clock));
        (self.heard, self.has_met) = (own.clock, true);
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
                self.channels.remove(index);
            }
        }
        if !self.is_watched || own.is_closing && self.is_settled() {
            (self.is_watched, self.knock) = (false, None);
            return Ok(());
        }
        let ending = match self.mend(own)? {
            None if own.silence.is_some_and(|most| self.quiet_for(own) > most) => {
                let quiet = self.quiet_for(own);
                Some((
                    Cause::Silent,
                    format!("no answer from {} for {quiet:.0?}", self.endpoint),
                ))
            }
            refusal => refusal,
        };
        if let Some((cause, detail)) = ending {
            (self.is_watched, self.knock) = (false, None);
            let has_met = self.has_met;
            report(Event::Ended(Ending {
                cause,
                has_met,
                detail,
            }));
        }
        Ok(())
    }

    pub fn has_met(&self) -> bool {
        self.has_met
    }

    pub fn quiet_for(&self, own: &Own) -> Duration {
        own.clock - self.heard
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
        channels.chain(self.knock.iter().flat_map(Knock::wakeups))
    }

    fn write(&mut self, frame: &[u8]) {
        self.channels
            .iter_mut()
            .for_each(|(channel, _)| channel.send(frame));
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
    fn mend(&mut self, own: &Own) -> Result<Option<(Cause, String)>> {
        let needed = self.channels.is_empty() || self.quiet_for(own) > BEATS_MISSED * own.beat;
        if needed && self.knock.is_none() && own.clock >= self.next_knock {
            let (network, pass, endpoint) = (&own.network, &own.pass, &self.endpoint);
            let knock = match self.proved {
                Some(address) => Knock::again(network, pass, endpoint, address),
                None => Knock::new(network, pass, endpoint),
            };
            self.knock = Some(knock.with_mtu(SMALLEST_MTU));
        }
        let Some(knock) = &mut self.knock else {
            return Ok(None);
        };
        match knock.advance() {
            Ok(None) => return Ok(None),
            Ok(Some(session)) => {
                let mut channel = channel(session);
                channel.send(&encode(&Frame::Hello(own.endpoint.clone())));
                self.adopt(own, channel);
            }
            // Its last words may be on their way over the other connection.
            Err(_) if knock.is_refused() && !needed => {}
            Err(error) if knock.is_refused() => {
                let cause = if knock.met_stranger() {
                    Cause::Stranger
                } else {
                    Cause::Gone
                };
                return Ok(Some((cause, error.message)));
            }
            Err(error) => return Err(error.into()),
        }
        (self.knock, self.next_knock) = (None, own.clock + BETWEEN_KNOCKS);
        Ok(None)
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
