//! Messages on a connection that fails, or that one end leaves.

use anyccl_plugin_api::Error;
use anyccl_plugin_api::abi::{LINK_SLOTS, STATUS_INVALID, STATUS_PEER_LOST};

use super::Network;
use super::flow::{End, Flow, POISON, Script};
use crate::compare::list;
use crate::peer::Peer;
use crate::rule::rules;
use crate::wait::{A_WHILE, await_value, eventually, within};

rules! { Messages;
    15 Plain(a_longer_message_fails) "A message that is longer than its buffer fails the connection with `STATUS_INVALID`, and writes nothing past the buffer.";
    16 Plain(disconnect_cancels) "`disconnect` cancels what is pending, and afterwards no buffer is read or written.";
    17 Plain(drained_sends_are_delivered) "Sends that have `drained` are delivered after a `disconnect`, and before the failure is reported.";
    18 Plain(a_disconnect_is_noticed) "When one end disconnects, the other's `test` says `STATUS_PEER_LOST`, that is final, and no `SIGPIPE` is raised.";
    19 Plain(a_death_is_noticed) "When a process is killed, the ends that it sent to and received from say `STATUS_PEER_LOST`, and no `SIGPIPE` is raised.";
}

/// More than any plugin holds for a receiver that has gone.
pub(super) fn endless() -> Script {
    Script::of(&[1 << 16], usize::MAX / 2)
}

pub(super) fn failure(end: &mut End, what: &str) -> Error {
    let error = await_value(what, || end.turn().err());
    for _ in 0..3 {
        let again = end.connection.test(LINK_SLOTS);
        assert!(again.is_err(), "a failure was not final: {error}");
    }
    error
}

fn assert_lost(end: &mut End, what: &str) {
    let error = failure(end, what);
    let is_lost = error.status == STATUS_PEER_LOST;
    assert!(
        is_lost,
        "a lost peer must be STATUS_PEER_LOST, not {}: {error}",
        error.status
    );
}

fn a_longer_message_fails() {
    let net = Network::impatient();
    for size in [9, 100_000] {
        let mut script = Script::of(&[size], 1);
        script.slack = -1;
        let (_listener, flow) = net.flow(&script);
        let mut receiver = flow.receiver;
        // Either end may be the one that finds out, and the core then disconnects it.
        let mut sender = Some(flow.sender);
        let mut errors = Vec::new();
        eventually("the receiver fails", || {
            if let Some(Err(error)) = sender.as_mut().map(End::turn) {
                errors.push(error);
                sender = None;
            }
            receiver.turn().map_err(|error| errors.push(error)).is_err()
        });
        failure(&mut receiver, "it fails again");
        receiver.assert_guards(0);
        errors.extend(sender.and_then(|mut sender| sender.turn().err()));
        let is_invalid = errors.iter().any(|error| error.status == STATUS_INVALID);
        let said = list(
            errors
                .iter()
                .map(|error| format!("{error} ({})", error.status)),
        );
        assert!(is_invalid, "neither end says STATUS_INVALID: {said}");
    }
}

fn disconnect_cancels() {
    let net = Network::impatient();
    let script = Script::of(&[1 << 20, 8], LINK_SLOTS);
    for (sender_leaves, is_under_way) in
        [(false, false), (false, true), (true, false), (true, true)]
    {
        let (_listener, mut flow) = net.flow(&script);
        if is_under_way {
            flow.turn();
        }
        let (mut leaver, mut other) = match sender_leaves {
            true => (flow.sender, flow.receiver),
            false => (flow.receiver, flow.sender),
        };
        leaver.turn().unwrap();
        drop(leaver.connection);
        let mut memory = leaver.memory;
        let bytes = memory.bytes;
        memory.part(0, bytes).fill(POISON);
        // A receive that completes with the poison fails its own check.
        within(3 * A_WHILE, || other.turn().is_err());
        std::thread::sleep(A_WHILE);
        let is_untouched = *memory.part(0, bytes) == *vec![POISON; bytes];
        assert!(is_untouched, "a buffer was written after `disconnect`");
    }
}

fn drained_sends_are_delivered() {
    let net = Network::impatient();
    for size in [8, 300_000] {
        let (_listener, flow) = net.flow(&Script::of(&[size], LINK_SLOTS));
        let mut sender = flow.sender;
        let mut receiver = flow.receiver;
        let mut is_drained = || sender.turn().unwrap() && sender.connection.drained().unwrap();
        // The receiver takes no more than the sender needs it to.
        eventually("the sends complete and drain", || {
            within(A_WHILE / 4, &mut is_drained) || receiver.turn().map(|_| false).unwrap()
        });
        drop(sender);
        receiver.script.count += 1;
        assert_lost(&mut receiver, "the receiver sees the disconnect");
        let done = receiver.done;
        let cause = match receiver.connection.discarded {
            0 => "",
            _ => {
                ": `test` gave completions together with a failure, and those are discarded; \
                  return them with STATUS_OK, and fail in the next call"
            }
        };
        assert!(
            done == LINK_SLOTS,
            "{done} of {LINK_SLOTS} drained sends arrived{cause}"
        );
    }
}

fn a_disconnect_is_noticed() {
    let net = Network::impatient();
    for (sender_leaves, messages) in [(true, 0), (true, 5), (false, 0), (false, 5)] {
        let (_listener, mut flow) = net.flow(&endless());
        eventually("messages pass", || {
            flow.receiver.done >= messages || flow.turn()
        });
        let (leaver, mut other, name) = match sender_leaves {
            true => (flow.sender, flow.receiver, "receiver"),
            false => (flow.receiver, flow.sender, "sender"),
        };
        drop(leaver);
        assert_lost(&mut other, &format!("the {name} sees the disconnect"));
    }
}

fn a_death_is_noticed() {
    let net = Network::impatient();
    let mut peer = Peer::start(|first| {
        let from = net.connect_to(first);
        let (_listener, to) = net.accept_from(first);
        let mut flow = Flow::new(from, to, &endless());
        first.receive_while(|| _ = flow.turn());
    });
    let (_listener, to) = net.accept_from(&mut peer);
    let mut flow = Flow::new(net.connect_to(&mut peer), to, &endless());
    eventually("messages pass both ways", || {
        flow.turn();
        flow.sender.done.min(flow.receiver.done) > LINK_SLOTS
    });
    drop(peer);
    assert_lost(
        &mut flow.receiver,
        "the receiver sees that its peer has died",
    );
    assert_lost(&mut flow.sender, "the sender sees that its peer has died");
}
