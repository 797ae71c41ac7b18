//! Ports, listeners and connections.

use anyccl_plugin_api::abi::{
    LISTENER_CONNECTIONS, PORT_ENCRYPTS, PORT_IS_DIRECT, PORT_IS_LOCAL, STATUS_PEER_LOST,
};

use super::flow::End;
use super::messages::assert_quick;
use super::table::net;
use super::{Network, carry, greeting, loss};
use crate::options::options;
use crate::outcome::Kind;
use crate::plugin::{assert_given, read_text};
use crate::rule::rules;
use crate::usage::{allow_all_descriptors, assert_no_leak};
use crate::wait::{await_value, eventually, limit};

rules! { Net;
    1 Net(ports_are_described) "Each port has a name, a speed, streams, and only flags that its tables back.";
    2 Net(a_connection_carries_its_greeting) "A connection is established and accepted with its greeting, and keeps nothing that a call was only lent.";
    3 Net(a_listener_takes_many) "One listener takes `LISTENER_CONNECTIONS` connections at once, each of them once, and each carries its own data.";
    4 Net(no_call_blocks) "`accept` and `established` return at once while the other end does nothing.";
    5 Net(a_silent_connection_holds_up_no_other) "A connection that stays silent or breaks off is no error of `accept`, and holds up no other.";
    6 Net(connections_outlive_their_listener) "Accepted connections live on after `unlisten`.";
    7 Plain(a_missing_listener_is_an_error) "Connecting to a listener that has gone ends in `STATUS_PEER_LOST`, with a reason.";
    8 Plain(contexts_are_independent) "Contexts open and close independently, reach each other, and ignore options that they do not know.";
    9 Net(threads_connect_side_by_side) "Threads listen, connect and disconnect side by side.";
    10 Net(the_key_is_not_in_the_address) "An address does not hold the key.";
    11 Plain(nothing_leaks) "`disconnect`, `unlisten` and `close` give back descriptors, threads and memory.";
}

fn ports_are_described(network: &Network) {
    for index in 0..network.port_count() {
        let port = network.port(index);
        read_text("a port's domain", &port.domain);
        read_text("a port's PCI address", &port.pci_address);
        let numbers = [("streams", port.streams.into()), ("speed", port.speed)];
        assert_given(&format!("port {index}"), &[("name", &port.name)], &numbers);
        let direct = u32::from(!net().direct.is_null()) * PORT_IS_DIRECT;
        let unbacked = port.flags & !(PORT_IS_LOCAL | PORT_ENCRYPTS | direct);
        assert!(
            unbacked == 0,
            "nothing backs the flags {unbacked:#x} of port {index}"
        );
    }
}

fn a_connection_carries_its_greeting(net: &Network) {
    let mut listener = net.listen();
    for seed in [0, 220] {
        let (from, to) = net.join(&mut listener, seed);
        carry(from, to, seed);
    }
}

fn a_listener_takes_many(net: &Network) {
    const MANY: usize = LISTENER_CONNECTIONS;
    // Both ends of each are in this process.
    allow_all_descriptors();
    let mut listener = net.listen();
    let greetings = Vec::from_iter((0..MANY).map(greeting));
    let connect = |greeting| net.connect(&listener.address, greeting).unwrap();
    let mut connecting: Vec<_> = greetings.iter().map(connect).collect();
    let mut accepted: Vec<_> = (0..MANY).map(|_| None).collect();
    eventually("every connection is established and accepted", || {
        let established = connecting
            .iter_mut()
            .map(|from| from.established().unwrap());
        let count = established.filter(|&is_established| is_established).count();
        while let Some((connection, received)) = listener.accept().unwrap() {
            let seed = greetings.iter().position(|&sent| sent == received);
            let earlier = accepted[seed.expect("a greeting has changed")].replace(connection);
            assert!(earlier.is_none(), "one connection was accepted twice");
        }
        count == MANY && accepted.iter().all(Option::is_some)
    });
    let step = if options().reduces_sizes(Kind::Net) {
        15
    } else {
        1
    };
    let pairs = connecting.into_iter().zip(accepted).enumerate();
    for (seed, (from, to)) in pairs.rev().step_by(step) {
        carry(from, to.unwrap(), seed);
    }
}

fn no_call_blocks(net: &Network) {
    let mut listener = net.listen();
    assert_quick("`accept`", || {
        assert!(listener.accept().unwrap().is_none(), "nobody has connected");
    });
    let mut from = net.connect(&listener.address, &greeting(0)).unwrap();
    assert_quick("`established`", || _ = from.established().unwrap());
}

fn a_silent_connection_holds_up_no_other(net: &Network) {
    let mut listener = net.listen();
    let connect = |seed| net.connect(&listener.address, &greeting(seed)).unwrap();
    let _silent = connect(1);
    drop(connect(2));
    let mut broken = connect(3);
    broken.established().unwrap();
    drop(broken);
    let mut from = connect(4);
    let mut to = None;
    eventually("the sound connection is established and accepted", || {
        let is_established = from.established().unwrap();
        match listener.accept().unwrap() {
            Some((connection, received)) if received == greeting(4) => to = Some(connection),
            // The others may have got their greetings through.
            _ => {}
        }
        is_established && to.is_some()
    });
    carry(from, to.unwrap(), 0);
}

fn connections_outlive_their_listener(net: &Network) {
    let (listener, from, to) = net.pair();
    drop(listener);
    carry(from, to, 0);
}

fn a_missing_listener_is_an_error() {
    let network = Network::impatient();
    let address = network.listen().address;
    let connected = network.connect(&address, &greeting(0));
    let connected = connected.and_then(|mut from| {
        let ended = || Some(from.established()).filter(|state| *state != Ok(false));
        await_value("`established` fails", ended).map(|_| from)
    });
    // A network without a handshake finds out when it first sends, and a mapping never does.
    let error = match connected {
        Ok(_) if !net().mapping.is_null() => return,
        Ok(from) => loss::failure(&mut End::sender(from, &loss::endless()), "a send fails"),
        Err(error) => error,
    };
    let is_lost = error.status == STATUS_PEER_LOST;
    assert!(
        is_lost,
        "a lost peer must be STATUS_PEER_LOST, not {}: {error}",
        error.status
    );
}

fn contexts_are_independent() {
    let first = Network::open();
    let second = Network::open_with(limit(), &[("an_option_of_a_later_release", "1")]).unwrap();
    let mut listener = second.listen();
    let (from, to) = first.join(&mut listener, 0);
    carry(from, to, 0);
    let (from, to) = second.join(&mut listener, 1);
    drop(first);
    carry(from, to, 1);
}

fn threads_connect_side_by_side(net: &Network) {
    std::thread::scope(|scope| {
        for thread in 0..4 {
            scope.spawn(move || {
                for seed in 4 * thread..4 * thread + 4 {
                    let mut listener = net.listen();
                    let (from, to) = net.join(&mut listener, seed);
                    carry(from, to, seed);
                }
            });
        }
    });
}

fn the_key_is_not_in_the_address(net: &Network) {
    let address = net.listen().address.bytes;
    let is_in_address = |part| address.windows(8).any(|bytes| bytes == part);
    let is_exposed = net.credentials.key.windows(8).any(is_in_address);
    assert!(!is_exposed, "the address holds a part of the key");
}

fn nothing_leaks() {
    let cycle = |net: &Network| {
        let (_listener, from, to) = net.pair();
        carry(from, to, 0);
    };
    let net = Network::impatient();
    assert_no_leak("connecting and disconnecting", || cycle(&net));
    drop(net);
    assert_no_leak("opening and closing", || cycle(&Network::impatient()));
}
