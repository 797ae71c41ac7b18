//! The connection to one peer: its sockets, and when it dials another.
//!
//! Either end dials again when it has no socket, or hears nothing. So there may be two for a while.
//!
//! A firewall can reset sockets and refuse new ones, just as the host of a dead process does. But it
//! never closes one in order, so only that, and then a refusal, shows a death on another host. A
//! process that dies with unread bytes resets its socket too. So a connection may also have a
//! *sentinel*: a socket on which nothing is sent, and which a death always closes in order.
//!
//! A connection that neither end must keep *sleeps* once both have said that they are idle. It then
//! has no socket and no timeouts, and the next message wakes it. One that is kept sleeps only while
//! [another watches its peer](super::sharing).

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

use anyccl_socket::{Endpoint, ProcessTag};

use super::liveness::{Liveness, Timeouts};
use super::resend::Frame;
use super::{Action, Cause, DialStatus, Event, Loss, Socket, SocketId};
use crate::message::{Message, encode};
use crate::{Error, Instant, PeerId};

/// What the connections of one listener share.
pub(crate) struct Context {
    /// Where peers are told to dial back.
    pub endpoint: Endpoint,
    pub timeouts: Timeouts,
    /// The time of the last input or advance.
    pub now: Instant,
    /// While this is set, no host is reported as silent.
    pub tolerates_silence: bool,
    pub close_by: Option<Instant>,
    pub owners: BTreeMap<SocketId, PeerId>,
    pub actions: Vec<Action>,
    pub events: VecDeque<(PeerId, Event)>,
}

pub(crate) struct Connection {
    endpoint: Endpoint,
    /// An address that has led to the peer.
    proved_address: Option<IpAddr>,
    /// Each with the time of its last frame.
    pub sockets: Vec<(Socket, Instant)>,
    sentinels: Vec<SocketId>,
    /// The earliest time to dial a sentinel. `None` means that none is wanted.
    next_sentinel: Option<Instant>,
    dial: Option<Dial>,
    next_dial: Instant,
    /// The frames of the messages that follow the first `acknowledged`.
    unacknowledged: VecDeque<Vec<u8>>,
    acknowledged: u64,
    /// How many messages have been delivered.
    received: u64,
    pub(super) liveness: Liveness,
    /// Whether the peer has answered, since the connection last woke.
    pub has_connected: bool,
    pub has_slept: bool,
    /// Whether the peer has said that its process is about to end.
    pub is_exiting: bool,
    /// A retired connection does not dial, and reports no loss.
    pub(super) is_retired: bool,
    /// Whether this end must notice the loss of the peer.
    pub(super) is_kept: bool,
    may_sleep: bool,
    /// Whether it is kept, has slept, and has had no socket since.
    pub(super) is_waking: bool,
    /// When the last message passed, and after how many heartbeats without one it is idle.
    last_used: Instant,
    idle_heartbeats: u32,
    /// Whether each end has said that it is idle, since the last message.
    has_said_idle: bool,
    has_heard_idle: bool,
    /// Whether a message has come since the peer may last have slept.
    has_spoken: bool,
}

/// What is known of the dial in progress.
#[derive(Default)]
struct Dial {
    trusts_refusals: bool,
    host_answers: bool,
    problems: String,
    /// The limit that it last met, and when.
    limit: Option<(Error, Instant)>,
    has_reported_limit: bool,
}

/// A connection is idle after so many heartbeats with no message. For one that is kept, the number
/// doubles with each sleep, so that a communicator in regular use soon stops dialling.
const IDLE_HEARTBEATS: u32 = 2;
const MOST_IDLE_HEARTBEATS: u32 = 64;
const BETWEEN_DIALS: Duration = Duration::from_millis(20);
/// While a limit lasts, a dial meets it far more often than this.
const LIMIT_LAPSES_AFTER: Duration = Duration::from_secs(2);

impl Context {
    pub fn reset(&mut self, socket: SocketId) {
        self.owners.remove(&socket);
        self.actions.push(Action::Reset(socket));
    }

    fn send(&mut self, socket: SocketId, frame: &Frame<'_>) {
        self.actions.push(Action::Send(socket, encode(frame)));
    }
}

impl Connection {
    pub fn new(endpoint: Endpoint, now: Instant) -> Self {
        Self {
            endpoint,
            proved_address: None,
            sockets: Vec::new(),
            sentinels: Vec::new(),
            next_sentinel: None,
            dial: None,
            next_dial: now,
            unacknowledged: VecDeque::new(),
            acknowledged: 0,
            received: 0,
            liveness: Liveness::new(now),
            has_connected: false,
            has_slept: false,
            is_exiting: false,
            is_retired: false,
            is_kept: true,
            may_sleep: false,
            is_waking: false,
            last_used: now,
            idle_heartbeats: IDLE_HEARTBEATS,
            has_said_idle: false,
            has_heard_idle: false,
            has_spoken: false,
        }
    }

    pub fn let_sleep(&mut self, now: Instant) {
        (self.is_kept, self.may_sleep, self.last_used) = (false, true, now);
    }

    /// Lets a connection that is kept sleep, or wakes it.
    pub fn allow_sleep(&mut self, may_sleep: bool, now: Instant) {
        self.may_sleep = may_sleep;
        if !may_sleep && self.has_said_idle {
            self.wake(now);
        }
    }

    pub fn process(&self) -> ProcessTag {
        self.endpoint.process()
    }

    pub fn wants_sentinel(&self) -> bool {
        self.next_sentinel.is_some()
    }

    pub fn is_asleep(&self) -> bool {
        self.has_said_idle && self.has_heard_idle && self.sockets.is_empty()
    }

    /// The limit that keeps its dial from finding out how the peer is.
    pub fn limit(&self, now: Instant) -> Option<&Error> {
        let (error, at) = self.dial.as_ref()?.limit.as_ref()?;
        (now - *at < LIMIT_LAPSES_AFTER).then_some(error)
    }

    pub fn send(&mut self, body: &[u8], context: &mut Context) {
        self.wake(context.now);
        let number = self.acknowledged + self.unacknowledged.len() as u64;
        let frame = encode(&Frame::Message { number, body });
        for (socket, _) in &self.sockets {
            context.actions.push(Action::Send(socket.id, frame.clone()));
        }
        self.unacknowledged.push_back(frame);
    }

    pub fn send_heartbeat(&self, wants_reply: bool, context: &mut Context) {
        for (socket, _) in &self.sockets {
            context.send(socket.id, &self.heartbeat(wants_reply));
        }
    }

    /// Sends the regular heartbeat, or falls asleep.
    pub fn beat(&mut self, context: &mut Context) {
        let idle_after = self.idle_heartbeats * context.timeouts.heartbeat();
        let is_unused = self.may_sleep && context.now - self.last_used > idle_after;
        if !is_unused || !self.unacknowledged.is_empty() || self.sockets.is_empty() {
            return self.send_heartbeat(false, context);
        }
        if self.has_said_idle && self.has_heard_idle {
            for (socket, _) in std::mem::take(&mut self.sockets) {
                context.reset(socket.id);
            }
            return self.fall_asleep(context);
        }
        self.has_said_idle = true;
        self.has_spoken &= self.is_kept;
        let received = self.received;
        for (socket, _) in &self.sockets {
            context.send(socket.id, &Frame::Idle { received });
        }
    }

    /// Takes on a socket after its hello.
    pub fn add_socket(&mut self, socket: Socket, context: &mut Context) {
        let now = context.now;
        // The peer may have left this end out of its gossip, or the reverse.
        if self.has_said_idle {
            context.events.push_back((self.endpoint.id, Event::Woke));
            self.wake(now);
        }
        if self.endpoint.addresses.contains(&socket.address) {
            self.proved_address = Some(socket.address);
        }
        for frame in &self.unacknowledged {
            context.actions.push(Action::Send(socket.id, frame.clone()));
        }
        // A process that is about to exit waits for the reply, in one communicator after another.
        let wants_reply = std::mem::take(&mut self.is_waking) || context.close_by.is_some();
        context.send(socket.id, &self.heartbeat(wants_reply));
        // The peer sends again what the stale ones have not delivered.
        let stale_after = context.timeouts.stale_after();
        let is_stale = |(_, heard): &mut (_, Instant)| now - *heard >= stale_after;
        for (stale, _) in self.sockets.extract_if(.., is_stale) {
            context.reset(stale.id);
        }
        context.owners.insert(socket.id, self.endpoint.id);
        self.sockets.push((socket, now));
        self.liveness.heard = now;
        self.liveness.closed = None;
        self.has_connected = true;
    }

    pub fn keep_sentinel(&mut self, context: &mut Context) {
        if self.next_sentinel.is_none() {
            self.next_sentinel = Some(context.now);
            self.wake(context.now);
            (self.is_kept, self.may_sleep) = (true, false);
        }
    }

    pub fn add_sentinel(&mut self, socket: Socket, context: &mut Context) {
        if self.is_asleep() && self.is_kept {
            return context.reset(socket.id);
        }
        // Each end dials one. Any more were reset without this end's knowledge.
        if self.sentinels.len() == 2 {
            context.reset(self.sentinels.remove(0));
        }
        context.owners.insert(socket.id, self.endpoint.id);
        self.sentinels.push(socket.id);
    }

    pub fn receive(&mut self, id: SocketId, frame: &[u8], context: &mut Context) {
        let Some(index) = self.sockets.iter().position(|(socket, _)| socket.id == id) else {
            return;
        };
        match postcard::from_bytes(frame) {
            Ok(Frame::Heartbeat {
                received,
                wants_reply,
            }) => {
                self.acknowledge(received);
                if wants_reply {
                    self.send_heartbeat(false, context);
                }
            }
            Ok(Frame::Idle { received }) => {
                self.acknowledge(received);
                self.has_heard_idle =
                    self.acknowledged == received && self.unacknowledged.is_empty();
            }
            Ok(Frame::Message { number, .. }) if number < self.received => {}
            Ok(Frame::Message { number, body }) if number == self.received => {
                self.received += 1;
                self.has_spoken = true;
                self.wake(context.now);
                let event = Event::Message(Message::decode(body));
                context.events.push_back((self.endpoint.id, event));
            }
            _ => return self.end(id, false, context),
        }
        self.liveness.heard = context.now;
        self.sockets[index].1 = context.now;
    }

    /// Drops a socket that has ended.
    pub fn end(&mut self, id: SocketId, was_closed: bool, context: &mut Context) {
        self.sockets.retain(|(socket, _)| socket.id != id);
        self.sentinels.retain(|&sentinel| sentinel != id);
        if was_closed {
            self.liveness.closed = Some(context.now);
        }
        context.reset(id);
        self.fall_asleep(context);
    }

    pub fn handle_dial(&mut self, status: DialStatus, context: &mut Context) {
        let needs_socket = self.needs_socket(context);
        let needs_sentinel = self.needs_sentinel(context);
        match status {
            DialStatus::Pending {
                host_answers,
                problems,
            } => {
                if let Some(dial) = &mut self.dial {
                    dial.host_answers = host_answers;
                    dial.problems = problems;
                }
                return;
            }
            DialStatus::Blocked(error) => {
                if let Some(dial) = &mut self.dial {
                    dial.limit = Some((error, context.now));
                }
                return;
            }
            DialStatus::Connected(socket) if needs_sentinel && !needs_socket => {
                context.send(socket.id, &Frame::Sentinel(context.endpoint.id));
                self.add_sentinel(socket, context);
            }
            DialStatus::Connected(socket) => {
                context.send(socket.id, &Frame::Hello(context.endpoint.clone()));
                self.add_socket(socket, context);
            }
            // A socket still works, and the peer's last messages may be on their way over it.
            DialStatus::Refused { .. } if !needs_socket || self.is_retired => {}
            DialStatus::Refused {
                by_stranger,
                detail,
            } => match by_stranger {
                true => self.report(Cause::Stranger, detail, context),
                false => self.report(Cause::Refused, detail, context),
            },
        }
        if needs_sentinel {
            self.next_sentinel = Some(context.now + context.timeouts.heartbeat());
        }
        self.dial = None;
        self.next_dial = context.now + BETWEEN_DIALS;
    }

    /// Dials if need be, and reports a peer that has been silent for too long. Returns when it must
    /// be called again.
    pub fn advance(&mut self, context: &mut Context) -> Instant {
        let deadline = self.dial_if_needed(context);
        if self.is_retired || self.is_asleep() {
            return deadline;
        }
        let now = context.now;
        if self.needs_socket(context)
            && let Some(error) = self.limit(now).cloned()
        {
            self.wait_for_limit(error, context);
            return deadline;
        }
        if self.needs_socket(context) && self.dial.as_ref().is_some_and(|dial| dial.host_answers) {
            self.liveness.host_answered = now;
        }
        let timeouts = context.timeouts;
        let exceeds = |time, limit: Option<Duration>| limit.is_some_and(|limit| time > limit);
        let stopped_for = self.liveness.stopped_for(timeouts, now).unwrap_or_default();
        let cause = if exceeds(stopped_for, timeouts.stopped) {
            Cause::Stopped
        } else if exceeds(self.liveness.silent_for(now), timeouts.silence)
            && !context.tolerates_silence
        {
            Cause::Silent
        } else {
            return deadline;
        };
        let time = now - self.liveness.heard;
        let detail = match &self.dial {
            Some(dial) if cause == Cause::Silent => {
                format!("for {time:.0?} it could not connect {}", dial.problems)
            }
            _ => format!("no answer from {} for {time:.0?}", self.endpoint),
        };
        self.report(cause, detail, context);
        deadline
    }

    /// Returns when it must be called again.
    pub fn dial_if_needed(&mut self, context: &mut Context) -> Instant {
        let later = context.now + context.timeouts.check_every();
        if context.close_by.is_some() && self.is_drained() {
            self.retire(context);
        }
        if self.is_retired || self.is_asleep() {
            return later;
        }
        if self.dial.is_none() && (self.needs_socket(context) || self.needs_sentinel(context)) {
            if context.now < self.next_dial {
                return self.next_dial;
            }
            self.dial = Some(Dial::default());
            let action = Action::Dial(self.endpoint.clone(), self.proved_address);
            context.actions.push(action);
        }
        // A peer that has never heard of this one loses nothing if this one leaves without a word.
        let trusts_refusals = self.liveness.has_closed(context.timeouts)
            || self.is_exiting
            || context.close_by.is_some() && !self.has_connected;
        if let Some(dial) = &mut self.dial
            && trusts_refusals
            && !std::mem::replace(&mut dial.trusts_refusals, true)
        {
            context
                .actions
                .push(Action::TrustRefusals(self.endpoint.id));
        }
        later
    }

    pub fn retire(&mut self, context: &mut Context) {
        self.is_retired = true;
        if self.dial.take().is_some() {
            context.actions.push(Action::CancelDial(self.endpoint.id));
        }
    }

    /// Whether there is no point in waiting for it to deliver more.
    pub fn is_drained(&self) -> bool {
        self.is_retired || self.unacknowledged.is_empty()
    }

    /// The peer may be well, so this accuses it of nothing.
    fn wait_for_limit(&mut self, error: Error, context: &mut Context) {
        self.liveness.host_answered = context.now;
        if context.now - self.liveness.heard > context.timeouts.longest_silence()
            && let Some(dial) = &mut self.dial
            && !std::mem::replace(&mut dial.has_reported_limit, true)
        {
            let event = Event::Blocked(error);
            context.events.push_back((self.endpoint.id, event));
        }
    }

    /// Notes a message.
    fn wake(&mut self, now: Instant) {
        if self.is_asleep() {
            self.liveness = Liveness::new(now);
            if self.is_kept {
                self.is_waking = true;
                self.idle_heartbeats = MOST_IDLE_HEARTBEATS.min(2 * self.idle_heartbeats);
            } else {
                (self.has_connected, self.has_slept) = (false, true);
            }
        }
        self.last_used = now;
        (self.has_said_idle, self.has_heard_idle) = (false, false);
    }

    fn fall_asleep(&mut self, context: &mut Context) {
        if !self.is_asleep() {
            return;
        }
        if self.dial.take().is_some() {
            context.actions.push(Action::CancelDial(self.endpoint.id));
        }
        for sentinel in self.sentinels.drain(..) {
            context.reset(sentinel);
        }
    }

    fn acknowledge(&mut self, received: u64) {
        while self.acknowledged < received && self.unacknowledged.pop_front().is_some() {
            self.acknowledged += 1;
        }
    }

    fn heartbeat(&self, wants_reply: bool) -> Frame<'static> {
        Frame::Heartbeat {
            received: self.received,
            wants_reply,
        }
    }

    fn needs_socket(&self, context: &Context) -> bool {
        let silence = context.now - self.liveness.heard;
        self.sockets.is_empty() || silence > context.timeouts.stale_after()
    }

    /// Within a host, a dial can tell a death from a firewall by itself.
    fn needs_sentinel(&self, context: &Context) -> bool {
        self.sentinels.is_empty()
            && self.next_sentinel.is_some_and(|next| context.now >= next)
            && self.sockets.iter().any(|(socket, _)| socket.is_remote)
    }

    fn report(&mut self, cause: Cause, detail: String, context: &mut Context) {
        self.retire(context);
        let event = Event::Lost(Loss {
            cause,
            has_connected: self.has_connected,
            is_exiting: self.is_exiting,
            has_spoken: self.has_spoken,
            detail,
        });
        context.events.push_back((self.endpoint.id, event));
    }
}
