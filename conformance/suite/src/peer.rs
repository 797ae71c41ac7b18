//! The second process that some rules need.

use std::cell::RefCell;
use std::time::Duration;

use crate::channel::{Channel, Message, Process};
use crate::outcome::{Outcome, skip};
use crate::wait::await_value;

thread_local! {
    pub(crate) static RULE: RefCell<String> = const { RefCell::new(String::new()) };
    /// The channel to the rule's first process, if this is its second.
    pub(crate) static FIRST: RefCell<Option<Channel>> = const { RefCell::new(None) };
}

/// The rule's other process, from either side. The second is killed when the first drops this.
pub(crate) struct Peer(Side);

enum Side {
    First(Process),
    Second(Channel),
}

pub(crate) const SECOND: &str = "CONFORM_PEER_OF_ANYCCL";

impl Peer {
    /// Starts a second process, which runs the same rule as far as this call, then `body`, and
    /// ends.
    pub fn start(body: impl FnOnce(&mut Self)) -> Self {
        Self::start_with(&[], body)
    }

    /// Like `start`, with more variables in its environment.
    pub fn start_with(variables: &[(&str, &str)], body: impl FnOnce(&mut Self)) -> Self {
        if let Some(channel) = FIRST.take() {
            let mut first = Self(Side::Second(channel));
            body(&mut first);
            first.channel().send(&Message::Done(Outcome::Passed, None));
            exit();
        }
        let process = Process::start(|command| {
            command.env(SECOND, "1").envs(variables.iter().copied());
        });
        let process = process.expect("cannot start a second process");
        let rule = RULE.with_borrow(String::clone);
        let as_peer = true;
        process.channel.send(&Message::Run { rule, as_peer });
        Self(Side::First(process))
    }

    pub fn send(&mut self, data: &[u8]) {
        self.channel().send(&Message::Data(data.to_vec()));
    }

    pub fn receive(&mut self) -> Vec<u8> {
        self.receive_while(|| ())
    }

    /// Waits for the other's next `send`, or for the end of its body, and keeps calling `work`.
    pub fn receive_while(&mut self, mut work: impl FnMut()) -> Vec<u8> {
        let message = await_value("the other process answers", || {
            work();
            let received = self.channel().receive(Some(Duration::from_micros(100)));
            received.expect("the other process has crashed")
        });
        match message {
            Message::Data(data) => data,
            Message::Done(Outcome::Passed, _) => Vec::new(),
            Message::Done(Outcome::Skipped(why), _) => skip(why),
            Message::Done(Outcome::Failed(why) | Outcome::Unavailable(why), _) => {
                panic!("in the second process: {why}")
            }
            Message::Run { .. } => unreachable!("a rule was sent to a process that runs one"),
        }
    }

    pub fn receive_array<const N: usize>(&mut self) -> [u8; N] {
        self.receive().try_into().expect("what the rule sent")
    }

    /// Waits for the end of the second process's body.
    pub fn finish(mut self) {
        self.receive();
    }

    fn channel(&mut self) -> &mut Channel {
        match &mut self.0 {
            Side::First(process) => &mut process.channel,
            Side::Second(channel) => channel,
        }
    }
}

/// Ends without the plugin's destructors, which may wait for work that will never be done.
pub(crate) fn exit() -> ! {
    // SAFETY: it has no preconditions.
    unsafe { libc::_exit(0) }
}
