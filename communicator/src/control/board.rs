//! One party's door and lines. It never blocks but in [`Board::advance`].

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use anyccl_socket::{Channel, Dial, Endpoint, Instant, Interface, Listener, Network, PreSharedKey};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::line::{self, Event, Frame, Line, Own};
use super::{Message, Party, Secret};
use crate::{Result, Settings};

pub(super) struct Board {
    own: Own,
    door: Option<Listener>,
    /// Accepted, and yet to say hello. Each with the time at which it came.
    arrivals: Vec<(Channel, Duration)>,
    lines: BTreeMap<Party, Line>,
    opened: Instant,
    next_beat: Duration,
    pub events: VecDeque<(Party, Event)>,
}

const PROTOCOL_ID: [u8; 8] = *b"anycctl1";
const LONGEST_BEAT: Duration = Duration::from_secs(1);
const WHILE_MENDING: Duration = Duration::from_millis(20);
const LONGEST_HELLO: Duration = Duration::from_secs(120);

impl Board {
    /// Opens a door on a free port, or else `at` the place that others expect.
    pub fn open(
        settings: &Settings,
        interfaces: Vec<Interface>,
        secret: &Secret,
        at: Option<&Endpoint>,
    ) -> Result<Self> {
        let network = Network {
            interfaces,
            ports: settings.port_range.clone(),
            // The lines keep their own time.
            patience: Duration::MAX,
        };
        let pass = PreSharedKey::new(PROTOCOL_ID, secret, settings.encrypt);
        let (door, endpoint) = match at {
            Some(endpoint) => (
                Listener::bind_at(&network, &pass, endpoint)?,
                endpoint.clone(),
            ),
            None => Listener::bind(&network, &pass)?,
        };
        let silence = settings.silence_timeout;
        Ok(Self {
            own: Own {
                network,
                pass,
                endpoint,
                clock: Duration::ZERO,
                beat: silence.map_or(LONGEST_BEAT, |time| (time / 8).min(LONGEST_BEAT)),
                silence,
                stop: settings.stopped_timeout,
                reprieve: Duration::ZERO,
                is_closing: false,
            },
            door: Some(door),
            arrivals: Vec::new(),
            lines: BTreeMap::new(),
            opened: Instant::now(),
            next_beat: Duration::ZERO,
            events: VecDeque::new(),
        })
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.own.endpoint
    }

    /// Tells other parties of these among the door's addresses, and of no other.
    pub fn offer(&mut self, addresses: Vec<IpAddr>) {
        self.own.endpoint.addresses = addresses;
    }

    /// Stops listening on the addresses that are not offered.
    pub fn close_unoffered(&mut self) {
        if let Some(door) = &mut self.door {
            door.keep_only(&self.own.endpoint.addresses);
        }
    }

    pub fn door(&self) -> Option<&Listener> {
        self.door.as_ref()
    }

    /// A call that is no part of any line, to find out whether a door is there.
    pub fn knock(&self, endpoint: &Endpoint, patience: Duration) -> Dial {
        let network = Network {
            patience,
            ..self.own.network.clone()
        };
        Dial::new(&network, &self.own.pass, endpoint)
    }

    /// Opens a line, unless there is one.
    pub fn call(&mut self, endpoint: &Endpoint) -> Party {
        let line = self.lines.entry(endpoint.id);
        line.or_insert_with(|| Line::new(&self.own, endpoint.clone()));
        endpoint.id
    }

    pub fn send(&mut self, parties: impl IntoIterator<Item = Party>, message: &Message) {
        let body = line::encode(message);
        for party in parties {
            self.lines
                .get_mut(&party)
                .into_iter()
                .for_each(|line| line.send(&body));
        }
    }

    /// Lets a line end without notice. It still carries messages for as long as it is connected.
    pub fn retire(&mut self, party: Party) {
        self.lines
            .get_mut(&party)
            .into_iter()
            .for_each(|line| line.is_watched = false);
    }

    /// Drops a line that never met its party, so that it can be called afresh.
    pub fn forget(&mut self, party: Party) {
        self.lines.remove(&party);
    }

    pub fn close_door(&mut self) {
        self.door = None;
    }

    /// Makes sure that the death of a party on another host shows at once.
    pub fn watch_closely(&mut self, party: Party) {
        self.lines
            .get_mut(&party)
            .into_iter()
            .for_each(Line::want_sentinel);
    }

    /// Notes that a party has said that its process is about to end.
    pub fn expect_exit(&mut self, party: Party) {
        if let Some(line) = self.lines.get_mut(&party) {
            line.is_exiting = true;
        }
    }

    pub fn is_exiting(&self, party: Party) -> bool {
        self.lines.get(&party).is_some_and(|line| line.is_exiting)
    }

    /// Whether a party has all that it was sent, or cannot be expected to say so.
    pub fn has_delivered(&self, party: Party) -> bool {
        self.lines.get(&party).is_none_or(|line| {
            let is_mute =
                !line.has_met() || line.is_exiting || line.stopped_for(&self.own).is_some();
            line.is_settled() || is_mute
        })
    }

    pub fn ask_for_acknowledgements(&mut self) {
        let lines = self.lines.values_mut().filter(|line| !line.is_settled());
        lines.for_each(|line| line.beat(true));
    }

    /// Whether a party's host has been silent for at least half as long as it may be.
    pub fn is_fading(&self, party: Party) -> bool {
        let most = self.own.silence.unwrap_or(Duration::MAX);
        self.lines
            .get(&party)
            .is_some_and(|line| line.cut_for(&self.own) > most / 2)
    }

    /// For how long a party has been silent, if its host answers.
    pub fn stopped_for(&self, party: Party) -> Option<Duration> {
        self.lines.get(&party)?.stopped_for(&self.own)
    }

    /// The longest that a line waits for such a party.
    pub fn longest_stop(&self) -> Option<Duration> {
        self.own.stop
    }

    /// Lets no line end for its host's silence within `time`.
    pub fn reprieve(&mut self, time: Duration) {
        self.own.reprieve = self.own.clock + time;
    }

    /// Whether a party has ever answered.
    pub fn has_met(&self, party: Party) -> bool {
        self.lines.get(&party).is_some_and(Line::has_met)
    }

    /// Sleeps until a line has something, `alarm` can be read or `timeout` has passed, and then
    /// fills `events`. An error is this host's own, and leaves the lines as they are.
    pub fn advance(&mut self, alarm: Option<BorrowedFd<'_>>, timeout: Duration) -> Result<()> {
        let mut ready = self.sleep(alarm, timeout);
        self.own.clock = self.opened.elapsed();

        let mut outcome = self.accept(&mut ready);
        let beats = self.own.clock >= self.next_beat;
        if beats {
            self.next_beat = self.own.clock + self.own.beat;
        }
        for (&party, line) in &mut self.lines {
            let mut report = |event| self.events.push_back((party, event));
            outcome = outcome.and(line.advance(&self.own, &|fd| ready.contains(&fd), &mut report));
            if beats {
                line.beat(false);
            }
        }
        outcome
    }

    /// The longest that a line waits for its party, or a long time if there is no limit.
    pub fn longest_cut(&self) -> Duration {
        self.own.silence.unwrap_or(LONGEST_HELLO)
    }

    /// Gives the last messages at most `patience` to arrive.
    pub fn close(&mut self, patience: Duration) {
        let deadline = self.start_closing(patience);
        while self.settle(deadline) {}
    }

    /// Asks for the last messages to be acknowledged, and gives the deadline for `settle`.
    pub fn start_closing(&mut self, patience: Duration) -> Instant {
        self.own.is_closing = true;
        self.ask_for_acknowledgements();
        Instant::now() + patience
    }

    /// Advances once, unless there is no more to wait for. Says whether it did.
    pub fn settle(&mut self, deadline: Instant) -> bool {
        let goes_on = !self.lines.values().all(Line::is_settled) && Instant::now() < deadline;
        goes_on && self.advance(None, WHILE_MENDING).is_ok()
    }

    /// Gives the descriptors that are ready.
    fn sleep(&self, alarm: Option<BorrowedFd<'_>>, mut timeout: Duration) -> HashSet<RawFd> {
        for line in self.lines.values().filter(|line| line.is_mending()) {
            timeout = timeout.min(if line.is_due(&self.own) {
                Duration::ZERO
            } else {
                WHILE_MENDING
            });
        }
        timeout = timeout.min(self.next_beat.saturating_sub(self.own.clock));
        let readable = self
            .door
            .iter()
            .flat_map(Listener::descriptors)
            .chain(alarm);
        let mut all: Vec<_> = readable
            .map(|descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN))
            .chain(self.arrivals.iter().map(|(channel, _)| channel.wakeup()))
            .chain(self.lines.values().flat_map(Line::wakeups))
            .collect();
        // An interruption is only an early wake-up, after which all are worth a look.
        let failed = poll(&mut all, Timespec::try_from(timeout).ok().as_ref()).is_err();
        let ready = all
            .iter()
            .filter(|each| failed || !each.revents().is_empty());
        ready.map(|each| each.as_fd().as_raw_fd()).collect()
    }

    /// Hands new connections to their lines, and counts them as `ready`.
    fn accept(&mut self, ready: &mut HashSet<RawFd>) -> Result<()> {
        let is_ready =
            |door: &&mut Listener| door.descriptors().any(|d| ready.contains(&d.as_raw_fd()));
        let mut outcome = Ok(());
        if let Some(door) = self.door.as_mut().filter(is_ready) {
            let sessions =
                std::iter::from_fn(|| door.accept().map_err(|e| outcome = Err(e)).ok()?);
            self.arrivals
                .extend(sessions.map(|session| (line::channel(session), self.own.clock)));
        }
        for (mut channel, since) in std::mem::take(&mut self.arrivals) {
            match channel.receive() {
                Ok(None) if self.own.clock - since < LONGEST_HELLO => {
                    self.arrivals.push((channel, since))
                }
                Ok(Some(frame)) => match postcard::from_bytes(&frame) {
                    Ok(Frame::Hello(endpoint)) => {
                        ready.insert(channel.socket().as_raw_fd());
                        let line = self.lines.entry(endpoint.id);
                        line.or_insert_with(|| Line::new(&self.own, endpoint))
                            .adopt(&self.own, channel);
                    }
                    Ok(Frame::Sentinel(party)) if let Some(line) = self.lines.get_mut(&party) => {
                        line.adopt_sentinel(channel);
                    }
                    _ => channel.reset(),
                },
                _ => channel.reset(),
            }
        }
        // A door that cannot take its callers would never let this sleep again.
        Ok(outcome.inspect_err(|_| self.close_door())?)
    }
}
