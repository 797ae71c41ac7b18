//! Messages between two ends that both stay.

use std::os::fd::BorrowedFd;
use std::time::Instant;

use anyccl_plugin_api::abi::{LINK_SLOTS, Wakeup};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Network;
use super::flow::{End, Flow, Script};
use super::table::messages;
use crate::options::options;
use crate::outcome::{Kind, LOWER_HUGE, skip};
use crate::peer::Peer;
use crate::rule::rules;
use crate::usage::need_memory;
use crate::wait::{A_WHILE, eventually, limit, within};

rules! { Messages;
    1 Net(any_length_and_alignment) "A message of any length and alignment arrives whole with its 64-bit tag, and nothing outside its buffer is written.";
    2 Net(empty_messages) "An empty message arrives like any other.";
    3 Net(a_huge_message) "A huge message arrives whole.";
    4 Net(order_is_kept) "Sends and receives match, and complete, in the order of posting, and none is lost.";
    5 Net(a_completed_send_is_free) "The buffer of a completed send may be reused, even if the receiver is late.";
    6 Net(back_pressure_loses_nothing) "Each end takes `LINK_SLOTS` pending operations, and past its limit says `STATUS_WOULD_BLOCK` and loses nothing.";
    7 Net(test_keeps_to_its_capacity) "`test` reports no more than its capacity, and keeps the rest for later.";
    8 Net(no_call_blocks) "`isend`, `irecv`, `test`, `drained` and `wakeup` return at once while the other end does nothing.";
    9 Net(a_stalled_connection_holds_up_no_other) "A connection whose receiver does nothing holds up no other.";
    10 Net(a_sleeper_is_woken) "An end that is tested only when its `wakeup` fires still finishes.";
    11 Net(regions_come_and_go) "A region can be freed while nothing is pending, and another takes its place.";
    12 Net(unregistered_memory) "With `takes_unregistered`, any host memory needs no region.";
    13 Net(threads_share_a_context) "Threads use connections side by side, and a connection may pass from thread to thread.";
    14 Net(between_processes) "Messages pass between processes.";
}

/// Small and large ones, so that a plugin with a path for each must keep them in order.
const MIXED: [usize; 7] = [8, 200_000, 1, 96, 33_000, 4096, 97];

pub(super) fn run(net: &Network, script: &Script) {
    let (_listener, mut flow) = net.flow(script);
    flow.finish();
}

fn any_length_and_alignment(net: &Network) {
    let edges = (1..=18).flat_map(|power| [-1, 0, 1].map(|step| ((1 << power) + step) as usize));
    let sizes: Vec<_> = edges.collect();
    for slack in [0, 1000] {
        let mut script = Script::of(&sizes, sizes.len());
        (script.is_aligned, script.slack, script.window) = (false, slack, 1);
        run(net, &script);
    }
}

fn empty_messages(net: &Network) {
    for slack in [0, 64] {
        let mut script = Script::of(&[0, 0, 5], 13);
        script.slack = slack;
        run(net, &script);
    }
}

fn a_huge_message(net: &Network) {
    let bytes = options().huge(Kind::Net);
    need_memory(2 * bytes);
    let script = Script::of(&[bytes], 1);
    let (_listener, from, to) = net.pair();
    let refused = |error| format!("cannot register {bytes} bytes; {LOWER_HUGE}: {error}");
    let end = |own, sends| End::new(own, &script, sends).unwrap_or_else(|e| skip(refused(e)));
    let sender = end(from, true);
    let receiver = end(to, false);
    Flow { sender, receiver }.finish();
}

fn order_is_kept(net: &Network) {
    let mut script = Script::of(&MIXED, 150);
    script.slack = 200_000;
    run(net, &script);
}

fn a_completed_send_is_free(net: &Network) {
    let (_listener, mut flow) = net.flow(&Script::of(&MIXED, 3 * MIXED.len()));
    // A buffer is overwritten as soon as its send completes.
    within(A_WHILE, || flow.sender.turn().unwrap());
    flow.finish();
}

fn back_pressure_loses_nothing(net: &Network) {
    let mut script = Script::of(&[1000, 3], 600);
    script.window = 300;
    for (sends, call) in [(true, "isend"), (false, "irecv")] {
        let (_listener, mut flow) = net.flow(&script);
        let [end, _] = flow.ends(sends);
        end.post().unwrap();
        let taken = end.posted;
        assert!(taken >= LINK_SLOTS, "`{call}` took only {taken} operations");
        within(A_WHILE, || end.turn().unwrap());
        flow.finish();
    }
}

fn test_keeps_to_its_capacity(net: &Network) {
    let mut script = Script::of(&[16], 5 * LINK_SLOTS);
    script.batch = 1;
    let (_listener, mut flow) = net.flow(&script);
    // The pause lets completions pile up.
    eventually("all messages complete", || {
        std::thread::sleep(A_WHILE / 10);
        flow.turn()
    });
}

fn no_call_blocks(net: &Network) {
    let script = Script::of(&[1 << 20], 64);
    for sends in [true, false] {
        let (_listener, mut flow) = net.flow(&script);
        let [end, _] = flow.ends(sends);
        assert_quick("a call on a connection whose other end is idle", || {
            end.turn().unwrap();
            end.connection.wakeup().unwrap();
            if sends {
                end.connection.drained().unwrap();
            }
        });
    }
}

/// Catches a call that waits for a moment, without blaming the plugin for a busy host.
pub(super) fn assert_quick(what: &str, mut call: impl FnMut()) {
    const CALLS: u32 = 1000;
    let (start, mut slow) = (Instant::now(), 0);
    for _ in 0..CALLS {
        let before = Instant::now();
        call();
        slow += u32::from(before.elapsed() > limit() / 10_000);
        assert!(
            slow < CALLS / 2 && start.elapsed() < limit(),
            "{what} blocks"
        );
    }
}

fn a_stalled_connection_holds_up_no_other(net: &Network) {
    let (mut listener, mut stalled) = net.flow(&Script::of(&[1 << 18], 40));
    within(A_WHILE, || stalled.sender.turn().unwrap());
    let (from, to) = net.join(&mut listener, 1);
    Flow::new(from, to, &Script::of(&MIXED, 20)).finish();
    stalled.finish();
}

fn a_sleeper_is_woken(net: &Network) {
    for sender_sleeps in [false, true] {
        let (_listener, mut flow) = net.flow(&Script::of(&[8, 1 << 20, 70_000], 12));
        let [sleeper, other] = flow.ends(sender_sleeps);
        while !sleeper.is_done() {
            sleeper.post().unwrap();
            if sleeper.poll().unwrap() {
                continue;
            }
            let wakeup = sleeper.connection.wakeup().unwrap();
            eventually("the descriptor that `wakeup` gave is ready", || {
                other.turn().unwrap();
                is_ready(wakeup)
            });
        }
        flow.finish();
    }
}

fn is_ready(Wakeup { descriptor, events }: Wakeup) -> bool {
    if descriptor < 0 {
        return true;
    }
    // SAFETY: the connection owns the descriptor, and outlives this call.
    let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
    let events = PollFlags::from_bits_retain(events.cast_unsigned());
    let mut all = [PollFd::from_borrowed_fd(descriptor, events)];
    let ready = poll(&mut all, Some(&Timespec::default()));
    let is_open = !all[0].revents().contains(PollFlags::NVAL);
    assert!(is_open, "`wakeup` gave a descriptor that is not open");
    ready == Ok(1)
}

fn regions_come_and_go(net: &Network) {
    let (_listener, mut flow) = net.flow(&Script::of(&MIXED, MIXED.len()));
    for _ in 0..3 {
        flow.finish();
        flow.sender.move_house();
        flow.receiver.move_house();
        flow.extend(MIXED.len());
    }
    flow.finish();
}

fn unregistered_memory(net: &Network) {
    match messages().takes_unregistered {
        0 => skip("it does not claim `takes_unregistered`"),
        claim => assert!(claim == 1, "`takes_unregistered` is {claim}, not 0 or 1"),
    }
    let mut script = Script::of(&MIXED, 20);
    (script.is_registered, script.is_aligned) = (false, false);
    run(net, &script);
}

fn threads_share_a_context(net: &Network) {
    let mut listener = net.listen();
    let mut flows = [0, 1, 2].map(|seed| {
        let (from, to) = net.join(&mut listener, seed);
        let mut script = Script::of(&MIXED, 15);
        script.seed = 50 * seed;
        Flow::new(from, to, &script)
    });
    for _ in 0..3 {
        std::thread::scope(|scope| {
            for Flow { sender, receiver } in &mut flows {
                scope.spawn(|| {
                    sender.finish();
                    eventually("the sends drain", || {
                        sender.poll().unwrap();
                        sender.connection.drained().unwrap()
                    });
                });
                scope.spawn(|| receiver.finish());
            }
        });
        flows.iter_mut().for_each(|flow| flow.extend(15));
    }
}

fn between_processes(net: &Network) {
    let script = Script::of(&MIXED, 50);
    let mut peer = Peer::start(|first| {
        let mut sender = End::sender(net.connect_to(first), &script);
        first.receive_while(|| _ = sender.turn().unwrap());
        sender.finish();
    });
    let (_listener, to) = net.accept_from(&mut peer);
    let mut receiver = End::receiver(to, &script);
    receiver.finish();
    peer.send(&[]);
    // The sender may need to hear from this end, which may in turn see it disconnect.
    peer.receive_while(|| drop(receiver.poll()));
}
