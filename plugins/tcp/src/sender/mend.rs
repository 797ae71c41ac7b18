//! The keeper's side of a sender: it makes the lines, notices breaks and cuts, and sends again what
//! they lost.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyccl_plugin_api::abi::{Greeting, STATUS_PEER_LOST};
use anyccl_plugin_api::{Error, Host, Result};
use anyccl_socket::{Endpoint, Knock, Network, Pass, random};
use rustix::event::epoll::EventFlags;

use super::{Sender, copy_after};
use crate::keeper::{Bell, Charge};
use crate::line::{Break, Line, sender_probing};
use crate::wire::{GONE, Hello};

/// The longest that a [`Knock`] may be left alone.
const KNOCK_INTERVAL: Duration = Duration::from_millis(50);
/// How often a line that has data on its way is looked at.
const LOOK_INTERVAL: Duration = Duration::from_millis(500);
/// A path that takes calls but breaks this often without passing a byte is given up, once the
/// patience is over too.
const MOST_FRUITLESS_BREAKS: u32 = 20;
/// However long the patience, a limit of this host's that holds messages up is named after this.
const LONGEST_WANT: Duration = Duration::from_secs(20);

/// What it takes to call the receiver, and how the calls have gone.
#[derive(Debug)]
pub(crate) struct Caller {
    host: Host,
    network: Network,
    pass: Pass,
    endpoint: Endpoint,
    /// That of the next line.
    hello: Hello,
    /// Where the door last answered.
    proved: Option<IpAddr>,
    is_local: bool,
    /// How long a large message waits for its acknowledgement before it is copied.
    pub(super) copy_after: Duration,
    for_data: Option<Knock>,
    for_acknowledgements: Option<Knock>,
    /// Since when messages have waited for a line that this host cannot open.
    wanting_since: Option<Instant>,
    look: Option<Look>,
    /// Where the stream last resumed, and since when and how often it has broken without moving on.
    resumed_at: u64,
    fruitless: Option<(Instant, u32)>,
}

/// What the keeper last saw of the data line.
#[derive(Clone, Copy, Debug)]
struct Look {
    at: Instant,
    /// The offset sent, and the bytes that the kernel still had.
    state: (u64, u64),
    is_unanswered: bool,
    /// When it was last seen to be moving or empty.
    moved_at: Instant,
}

/// Whether bytes are queued, and the other host has confirmed none between two states of a [`Look`].
fn is_stuck((sent_before, queued_before): (u64, u64), (sent, queued): (u64, u64)) -> bool {
    queued > 0 && sent + queued_before <= sent_before + queued
}

impl Caller {
    pub(crate) fn new(
        host: Host,
        network: Network,
        pass: Pass,
        endpoint: Endpoint,
        greeting: Greeting,
    ) -> Result<Self> {
        Ok(Self {
            for_data: Some(Knock::new(&network, &pass, &endpoint)),
            for_acknowledgements: None,
            hello: Hello {
                id: random()?,
                serial: 0,
                is_for_data: true,
                greeting,
            },
            host,
            network,
            pass,
            endpoint,
            proved: None,
            is_local: false,
            copy_after: Duration::ZERO,
            wanting_since: None,
            look: None,
            resumed_at: 0,
            fruitless: None,
        })
    }

    pub(super) fn has_reached(&self) -> bool {
        self.proved.is_some()
    }

    pub(super) fn hang_up(&mut self) {
        (self.for_data, self.for_acknowledgements) = (None, None);
    }

    pub(super) fn gone(&self) -> Error {
        Error::peer_lost(format!("{} closed the connection", self.endpoint))
    }

    pub(super) fn blame(&self, error: Error) -> Error {
        Error::new(error.status, format!("from {}: {error}", self.endpoint))
    }

    fn knock(&self) -> Knock {
        match self.proved {
            Some(proved) => Knock::again(&self.network, &self.pass, &self.endpoint, proved),
            None => Knock::new(&self.network, &self.pass, &self.endpoint),
        }
    }

    /// Advances one of the knocks, and greets on the line that it gives.
    fn advance(&mut self, is_for_data: bool) -> Result<Option<Line>> {
        let knock = match is_for_data {
            true => &mut self.for_data,
            false => &mut self.for_acknowledgements,
        };
        let Some(session) = knock.as_mut().map_or(Ok(None), Knock::advance)? else {
            return Ok(None);
        };
        *knock = None;
        let mut line = Line::new(session, sender_probing(self.network.patience));
        let (ip, own) = (line.peer.ip(), line.socket().local_addr().ok());
        let own = own.and_then(|own| own.as_socket());
        self.is_local = ip.is_loopback() || own.is_some_and(|own| own.ip() == ip);
        self.copy_after = copy_after(self.is_local, line.round_trip());
        self.proved = Some(ip);
        self.hello.is_for_data = is_for_data;
        // A line that is broken already shows so when it is read.
        let _ = line.say(&self.hello.to_bytes());
        self.hello.serial += 1;
        Ok(Some(line))
    }
}

impl Charge for Sender {
    fn tend(&mut self, bell: &Bell) -> Option<Instant> {
        if self.failure.is_some() {
            return None;
        }
        let tended = self.mend(bell).and_then(|()| self.watch(bell));
        tended.map_err(|error| self.fail(error)).ok()?
    }
}

impl Sender {
    /// Drops the data line, and calls for another.
    pub(super) fn break_off(&mut self, cause: Break) -> Result<()> {
        let cause = match cause {
            Break::Damaged(error) => return Err(self.caller.blame(error)),
            Break::Closed => "it was closed".into(),
            Break::Broken(error) => error.to_string(),
        };
        self.abandon_lines();
        let caller = &mut self.caller;
        let message = format!("the connection to {} broke: {cause}", caller.endpoint);
        let (since, breaks) = caller.fruitless.get_or_insert((Instant::now(), 0));
        *breaks += 1;
        if *breaks > MOST_FRUITLESS_BREAKS && since.elapsed() > caller.network.patience {
            return Err(Error::peer_lost(format!(
                "{message}; it broke {breaks} times and carried nothing, so check the firewalls"
            )));
        }
        if *breaks == 1 {
            caller.host.info(message);
        }
        if caller.for_data.is_none() {
            caller.for_data = Some(caller.knock());
        }
        Ok(())
    }

    /// What hit the data line has probably hit the other one too.
    fn abandon_lines(&mut self) {
        // An orderly close would say that this end has left.
        if let Some(line) = self.data.take() {
            let _ = line.socket().set_linger(Some(Duration::ZERO));
        }
        (self.acknowledgements, self.caller.look) = (None, None);
    }

    fn mend(&mut self, bell: &Bell) -> Result<()> {
        self.hear_data_line()?;
        self.look_for_cut();
        self.shrink_if_idle(bell)?;
        let is_first = !self.caller.has_reached();
        if let Some(line) = self.call_for_data()? {
            self.abandon_lines();
            (self.data, self.is_resuming, self.is_watched) = (Some(line), !is_first, true);
        }
        if self.wants_acknowledgements && self.caller.for_acknowledgements.is_none() {
            self.caller.for_acknowledgements = Some(self.caller.knock());
        }
        if let Some(line) = self.call_for_acknowledgements()? {
            bell.forget(&line);
            self.caller.wanting_since = None;
            (self.acknowledgements, self.wants_acknowledgements) = (Some(line), false);
        }
        // Nobody calls `test` for messages that have completed.
        if self.backlog.owes(0) {
            self.write(bell)?;
        }
        Ok(())
    }

    /// With a message posted, the caller may be asleep until these acknowledgements can be read.
    fn shrink_if_idle(&mut self, bell: &Bell) -> Result<()> {
        if !self.is_watched && self.backlog.is_idle() && self.backlog.is_oversize() {
            while self.read_acknowledgements(bell)? {}
            self.backlog.shrink();
        }
        Ok(())
    }

    fn call_for_data(&mut self) -> Result<Option<Line>> {
        let caller = &mut self.caller;
        match caller.advance(true) {
            // The call was only a precaution, and the line may well be sound.
            Err(_) if caller.look.is_some_and(|look| !look.is_unanswered) => {
                (caller.for_data, caller.look) = (None, None);
                Ok(None)
            }
            outcome => outcome,
        }
    }

    /// A want of descriptors often passes, and messages complete by being copied meanwhile.
    fn call_for_acknowledgements(&mut self) -> Result<Option<Line>> {
        let caller = &mut self.caller;
        let error = match caller.advance(false) {
            Err(error) if error.status != STATUS_PEER_LOST => error,
            outcome => return outcome,
        };
        let is_blocked = self.backlog.taken().is_some() && !self.backlog.can_copy();
        let since = caller.wanting_since.unwrap_or_else(Instant::now);
        caller.wanting_since = is_blocked.then_some(since);
        if is_blocked && since.elapsed() > caller.network.patience.min(LONGEST_WANT) {
            return Err(error);
        }
        caller.for_acknowledgements = Some(caller.knock());
        Ok(None)
    }

    fn hear_data_line(&mut self) -> Result<()> {
        match self.data.as_mut().map_or(Ok(None), Line::hear_offset) {
            Ok(Some(GONE)) => Err(self.caller.gone()),
            Ok(Some(offset)) if self.is_resuming => {
                let caller = &mut self.caller;
                if self.backlog.rewind(offset)? || offset > caller.resumed_at {
                    caller.fruitless = None;
                    let message = format!("the connection to {} has resumed", caller.endpoint);
                    caller.host.info(message);
                }
                (caller.resumed_at, self.is_resuming) = (offset, false);
                Ok(())
            }
            Ok(_) => Ok(()),
            Err(cause) => self.break_off(cause),
        }
    }

    /// The kernel would retry for a quarter of an hour, ever more slowly and on one address. So a
    /// line that gets no answer is raced by a new call, and is kept if it moves first.
    fn look_for_cut(&mut self) {
        let (caller, now) = (&mut self.caller, Instant::now());
        let is_due = caller
            .look
            .is_none_or(|last| now >= last.at + LOOK_INTERVAL);
        let Some(line) = self.data.as_ref().filter(|_| self.is_watched && is_due) else {
            return;
        };
        caller.copy_after = copy_after(caller.is_local, line.round_trip());
        let state = (self.backlog.sent(), line.queued());
        let stuck = caller.look.filter(|last| is_stuck(last.state, state));
        let look = Look {
            at: now,
            state,
            moved_at: stuck.map_or(now, |last| last.moved_at),
            is_unanswered: line.is_unanswered(),
        };
        let Some(last) = caller.look.replace(look) else {
            return;
        };
        // A late receiver's full window is probed up to two minutes apart. It would not wait that
        // long after a reset that only it saw.
        let is_overdue = now - look.moved_at > caller.network.patience.max(2 * LOOK_INTERVAL);
        if stuck.is_none() || !(look.is_unanswered || is_overdue) {
            caller.for_data = None;
        } else if (last.is_unanswered || is_overdue) && caller.for_data.is_none() {
            caller.for_data = Some(caller.knock());
        }
        if look.state == (last.state.0, 0) {
            (self.is_watched, caller.look) = (false, None);
        }
    }

    fn watch(&mut self, bell: &Bell) -> Result<Option<Instant>> {
        let mut due = None;
        if let Some(line) = &self.data {
            let mut events = EventFlags::IN;
            events.set(EventFlags::OUT, !self.is_resuming && self.backlog.owes(0));
            bell.watch(line, events)?;
            let looked = self.caller.look.map_or_else(Instant::now, |look| look.at);
            due = self.is_watched.then_some(looked + LOOK_INTERVAL);
        }
        let knocks = [&self.caller.for_data, &self.caller.for_acknowledgements];
        for knock in knocks.into_iter().flatten() {
            for (socket, events) in knock.sockets() {
                bell.watch(socket, EventFlags::from_bits_retain(events.bits().into()))?;
            }
            due = Some(Instant::now() + KNOCK_INTERVAL);
        }
        Ok(due)
    }
}

#[cfg(test)]
mod tests {
    use super::is_stuck;

    #[test]
    fn a_line_is_stuck_only_if_nothing_is_confirmed() {
        assert!(is_stuck((500, 100), (500, 100)));
        assert!(is_stuck((500, 100), (550, 150)));
        assert!(!is_stuck((500, 100), (900, 110)));
        assert!(!is_stuck((500, 0), (500, 0)));
    }
}
