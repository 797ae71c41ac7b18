//! The process in which rules run, and the second process that some of them need.

use std::cell::{Cell, RefCell};
use std::panic::{self, PanicHookInfo};
use std::sync::Mutex;
use std::time::Duration;

use crate::channel::{Channel, Message, Process};
use crate::device::{self, PluginFile};
use crate::fused::Arena;
use crate::net::Network;
use crate::plugin;
use crate::rule::{Check, Group, Outcome, Rule, skip};
use crate::wait::eventually;

thread_local! {
    /// The function of the plugin's that this thread is in.
    static CALL: Cell<&'static str> = const { Cell::new("") };
    static RULE: RefCell<String> = const { RefCell::new(String::new()) };
    /// The channel to the rule's first process, if this is its second.
    static FIRST: RefCell<Option<Channel>> = const { RefCell::new(None) };
}

/// The rule's other process, from either side. The second is killed when the first drops this.
pub(crate) struct Peer(Side);

enum Side {
    First(Process),
    Second(Channel),
}

/// Runs the rules that the parent names, until it has gone.
pub(crate) fn serve(mut parent: Channel) -> std::io::Result<()> {
    let reporter = Mutex::new(parent.try_clone()?);
    panic::set_hook(Box::new(move |panic| {
        let (reporter, text) = (reporter.lock(), explain(panic));
        // The first process may fail for want of its peer before it reads why.
        if std::env::var_os(SECOND).is_some() {
            eprintln!("the second process: {text}");
        }
        if let Ok(reporter) = &reporter {
            reporter.send(&Message::Done(Outcome::Failed(text), plugin::kind()));
        }
        exit();
    }));
    name_the_call_on_signals();

    let mut device = None;
    while let Ok(Some(Message::Run { rule, as_peer })) = parent.receive(None) {
        let found = Rule::all().into_iter().find(|known| known.id() == rule);
        RULE.set(rule);
        if as_peer {
            // The rule gets the original, which may have read ahead.
            let copy = parent.try_clone()?;
            FIRST.set(Some(std::mem::replace(&mut parent, copy)));
        }
        let run = || check(found.expect("a rule of this program"), &mut device);
        let outcome = match panic::catch_unwind(panic::AssertUnwindSafe(run)) {
            Ok(()) => Outcome::Passed,
            Err(ending) => *ending.downcast().expect("only an outcome unwinds"),
        };
        parent.send(&Message::Done(outcome, plugin::kind()));
    }
    exit()
}

/// Makes a call of the plugin's function of that name, which a crash or a hang then names.
pub(crate) fn calling<T>(name: &'static str, call: impl FnOnce() -> T) -> T {
    CALL.set(name);
    let value = call();
    CALL.set("");
    value
}

const SECOND: &str = "CONFORM_PEER_OF_ANYCCL";

impl Peer {
    /// Starts a second process, which runs the same rule as far as this call, then `body`, and ends.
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
        let (rule, as_peer) = (RULE.with_borrow(String::clone), true);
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
        let mut message = None;
        eventually("the other process answers", || {
            work();
            let received = self.channel().receive(Some(Duration::from_micros(100)));
            message = received.expect("the other process has crashed");
            message.is_some()
        });
        match message {
            Some(Message::Data(data)) => data,
            Some(Message::Done(Outcome::Passed, _)) => Vec::new(),
            Some(Message::Done(Outcome::Skipped(why), _)) => skip(why),
            Some(Message::Done(Outcome::Failed(why) | Outcome::Unavailable(why), _)) => {
                panic!("in the second process: {why}")
            }
            other => unreachable!("{other:?}"),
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

/// The device stays open for the next rule, since a GPU's kernels take long to load.
fn check(rule: &Rule, device: &mut Option<PluginFile>) {
    if let Some(reason) = plugin::lacks(rule.group) {
        skip(reason);
    }
    // These hold streams. A new context has all of the GPU's hardware queues to give them.
    if matches!(rule.group, Group::Streams | Group::Fused | Group::Graphs) {
        *device = None;
    }
    match rule.check {
        Check::Plain(check) | Check::Fresh(check) => check(),
        Check::Device(check) => check(device.get_or_insert_with(device::open)),
        Check::Arena(check) => check(&Arena::new(device.get_or_insert_with(device::open))),
        Check::Net(check) => check(&Network::open()),
    }
}

fn explain(panic: &PanicHookInfo) -> String {
    let text = panic.payload_as_str().unwrap_or("a panic");
    text.replace(
        "called `Result::unwrap()` on an `Err` value",
        "a call failed",
    )
}

/// Ends without the plugin's destructors, which may wait for work that will never be done.
fn exit() -> ! {
    // SAFETY: it has no preconditions.
    unsafe { libc::_exit(0) }
}

/// Each signal then has its default effect. That includes `SIGPIPE`, which Rust ignores, but which
/// ends a C program.
fn name_the_call_on_signals() {
    use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGPIPE, SIGSEGV, SIGTERM};
    extern "C" fn handler(signal: libc::c_int) {
        let call = CALL.get();
        // SAFETY: each of these may be called in a handler, and the texts are static.
        unsafe {
            if !call.is_empty() {
                for part in ["it was in the plugin's `", call, "`\n"] {
                    libc::write(2, part.as_ptr().cast(), part.len());
                }
            }
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
    for signal in [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGPIPE, SIGSEGV, SIGTERM] {
        // SAFETY: the handler has the right type.
        unsafe { libc::signal(signal, handler as *const () as usize) };
    }
}
