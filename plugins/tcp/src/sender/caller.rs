//! Makes a sender's lines, and keeps count of how they have fared.

use std::time::Duration;

use anyccl_plugin_api::abi::Greeting;
use anyccl_plugin_api::{Error, Host, Result};
use anyccl_socket::{Dial, Instant, random};

use super::call::{Call, Target};
use super::setbacks::{Setbacks, Verdict};
use crate::fault::{Fault, Path};
use crate::frame::Checksum;
use crate::line::{Line, sender_probing};
use crate::wire::{Hello, Purpose};

/// On one host a round trip is far shorter than a copy, and the copy would take the processor that
/// the receiver needs. So a large message is copied only if its receiver is this late.
const LOCAL_WAIT: Duration = Duration::from_millis(2);
/// On a long path the caller's few buffers cannot fill a round trip, so copies have to.
const LONGEST_REMOTE_WAIT: Duration = Duration::from_micros(200);

/// How long a sender with nothing else to do waits for an acknowledgement before it copies.
pub(super) fn copy_after(is_local: bool, round_trip: Duration) -> Duration {
    match is_local {
        true => LOCAL_WAIT,
        false => LONGEST_REMOTE_WAIT.min(2 * round_trip),
    }
}

#[derive(Debug)]
pub(crate) struct Caller {
    pub(super) host: Host,
    pub(super) target: Target,
    /// That of the next line.
    hello: Hello,
    /// That of the last line.
    path: Option<Path>,
    pub(super) is_local: bool,
    /// How long a large message waits for its acknowledgement before it is copied.
    pub(super) copy_after: Duration,
    pub(super) for_data: Calls,
    pub(super) for_acknowledgements: Calls,
    /// Since when messages have waited for a line that this host cannot open.
    pub(super) wanting_since: Option<Instant>,
    /// Why the path is given up. One last call tells the receiver, whose rank may be the only one
    /// that waits for the data.
    verdict: Option<Fault>,
}

/// The calls for one kind of line.
#[derive(Debug, Default)]
pub(super) struct Calls {
    pub(super) current: Option<Call>,
    pub(super) setbacks: Setbacks,
}

impl Calls {
    /// Starts a call, unless one is under way.
    pub(super) fn start(&mut self) -> &mut Call {
        let pause = self.setbacks.pause();
        self.current.get_or_insert_with(|| Call::after(pause))
    }
}

impl Caller {
    pub(crate) fn new(host: Host, target: Target, greeting: Greeting) -> Result<Self> {
        let mut for_data = Calls::default();
        for_data.start();
        Ok(Self {
            hello: Hello {
                id: random()?,
                serial: 0,
                purpose: Purpose::Data,
                greeting: bytemuck::cast(greeting.bytes),
            },
            host,
            target,
            path: None,
            is_local: false,
            copy_after: Duration::ZERO,
            for_data,
            for_acknowledgements: Calls::default(),
            wanting_since: None,
            verdict: None,
        })
    }

    pub(super) fn checksum(&self) -> Checksum {
        Checksum::new(&self.hello.id, self.target.psk.encrypts())
    }

    pub(super) fn patience(&self) -> Duration {
        self.target.network.patience
    }

    pub(super) fn has_reached(&self) -> bool {
        self.path.is_some()
    }

    pub(super) fn has_given_up(&self) -> bool {
        self.verdict.is_some()
    }

    pub(super) fn is_calling(&self) -> bool {
        self.for_data.current.is_some() || self.for_acknowledgements.current.is_some()
    }

    pub(super) fn dials(&self) -> impl Iterator<Item = &Dial> {
        let calls = [&self.for_data, &self.for_acknowledgements];
        (calls.into_iter()).filter_map(|calls| calls.current.as_ref()?.dial.as_ref())
    }

    pub(super) fn hang_up(&mut self) {
        (self.for_data.current, self.for_acknowledgements.current) = (None, None);
    }

    pub(super) fn gone(&self) -> Error {
        Error::peer_lost(format!("{} closed the connection", self.target.endpoint))
    }

    pub(super) fn note_damage(&self) {
        if let Some(path) = self.path {
            self.target.paths.note_damage(&self.host, path);
        }
    }

    /// Counts a line that carried nothing.
    pub(super) fn set_back(&mut self, purpose: Purpose, fault: Fault) {
        let patience = self.patience();
        let verdict = self.calls(purpose).setbacks.count(fault, patience);
        match (verdict, self.path) {
            (Verdict::WarnAndTryAgain(fault), Some(path)) => self.host.warn(fault.error(path)),
            (Verdict::GiveUp(fault), _) => {
                self.verdict = Some(fault);
                self.for_data.start();
            }
            _ => {}
        }
    }

    /// Advances one of the calls, and greets on the line that it gives.
    pub(super) fn advance(&mut self, purpose: Purpose) -> Result<Option<Line>> {
        let Some(mut call) = self.calls(purpose).current.take() else {
            return Ok(None);
        };
        let last_word = self.verdict.zip(self.path);
        let last_word = last_word.map(|(fault, path)| fault.error(path));
        let session = match call.advance(&self.target, self.path) {
            Ok(Some(session)) => session,
            Ok(None) if call.is_overdue(&self.target) => {
                self.verdict = Some(Fault::Loss);
                return Err(last_word.unwrap_or_else(|| self.unanswered()));
            }
            Ok(None) => {
                self.calls(purpose).current = Some(call);
                return Ok(None);
            }
            Err(error) => return Err(last_word.unwrap_or(error)),
        };
        let mut line = Line::new(session, sender_probing(self.patience()));
        let (from, to) = (line.own_address(), line.peer.ip());
        self.path = Some(Path { from, to });
        self.is_local = to.is_loopback() || from == to;
        self.copy_after = copy_after(self.is_local, line.round_trip());
        self.hello.purpose = self.verdict.map_or(purpose, Purpose::GiveUp);
        // A line that is broken already shows so when it is read.
        let _ = line.say_hello(self.hello);
        self.hello.serial += 1;
        last_word.map_or(Ok(Some(line)), Err)
    }

    fn unanswered(&self) -> Error {
        Error::peer_lost(format!(
            "{} has taken a call and not answered it within {:?}; its process is stopped, or a \
             proxy or firewall on the path there drops what is sent",
            self.target.endpoint, self.target.stop_patience
        ))
    }

    fn calls(&mut self, purpose: Purpose) -> &mut Calls {
        match purpose {
            Purpose::Acknowledgements => &mut self.for_acknowledgements,
            _ => &mut self.for_data,
        }
    }
}
