//! The process in which rules run.

use std::panic;
use std::sync::Mutex;

use crate::calling::name_the_call_on_signals;
use crate::channel::{Channel, Message};
use crate::device::{self, PluginFile, Rig, Runner};
use crate::fused::Arena;
use crate::net::Network;
use crate::outcome::{Outcome, skip};
use crate::peer::{FIRST, RULE, SECOND, exit};
use crate::plugin::{self, subject, table};
use crate::rule::{Check, Group, Rule};

const UNWRAPPED: &str = "called `Result::unwrap()` on an `Err` value";

/// Runs the rules that the parent names, until it has gone.
pub(crate) fn serve(mut parent: Channel) -> std::io::Result<()> {
    let reporter = Mutex::new(parent.try_clone()?);
    panic::set_hook(Box::new(move |panic| {
        let reporter = reporter.lock();
        let text = panic.payload_as_str().unwrap_or("a panic");
        let text = text.replace(UNWRAPPED, "a call failed");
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

/// The device stays open for the next rule, since a GPU's kernels take long to load.
fn check(rule: &Rule, device: &mut Option<PluginFile>) {
    if let Some(reason) = lacks(rule.group) {
        skip(reason);
    }
    // These hold streams. A new context has all of the GPU's hardware queues to give them.
    if (Group::Streams..=Group::Fused).contains(&rule.group) || rule.group == Group::Graphs {
        *device = None;
    }
    match rule.check {
        Check::Plain(check) | Check::Fresh(check) => check(),
        Check::Device(check) => check(device.get_or_insert_with(device::open)),
        Check::Rig(check) => {
            let device = device.get_or_insert_with(device::open);
            check(device, &Rig::new(device));
        }
        Check::Reductions(check) => {
            check(&mut Runner::new(device.get_or_insert_with(device::open)))
        }
        Check::Arena(check) => check(&Arena::new(device.get_or_insert_with(device::open))),
        Check::Net(check) => check(&Network::open()),
    }
}

/// Why a group's rules do not apply, if the plugin does not claim its capability.
fn lacks(group: Group) -> Option<String> {
    let root = subject().root;
    let is_null = match group {
        Group::Fused => table(root.device).fused.is_null(),
        Group::Ipc => table(root.device).ipc.is_null(),
        Group::DmaBuf => table(root.device).dma_buf.is_null(),
        Group::Graphs => table(root.device).graphs.is_null(),
        Group::Vendor => table(root.device).vendor.is_null(),
        Group::Messages => table(root.net).messages.is_null(),
        Group::Mapping => table(root.net).mapping.is_null(),
        Group::Direct => table(root.net).direct.is_null(),
        _ => false,
    };
    is_null.then(|| format!("it has no `{}` table", group.name()))
}
