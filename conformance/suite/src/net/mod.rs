//! The rules of net plugins.
//!
//! One thread drives both ends of a connection, and keeps calling both, since either may need the
//! other to get on. All memory is registered.

mod connections;
mod direct;
mod encrypts;
mod flow;
mod loss;
mod mapping;
mod messages;
mod paths;
mod regions;
mod resends;
mod table;

use anyccl_plugin_api::abi::{Address, Greeting};
use flow::{Flow, Script};
pub(crate) use table::Network;
use table::{Connection, Listener};

use crate::compare::assert_elements;
use crate::pages::pattern;
use crate::peer::Peer;
use crate::wait::eventually;

fn greeting(seed: usize) -> Greeting {
    let mut greeting = Greeting {
        bytes: pattern(size_of::<Greeting>(), seed).try_into().unwrap(),
    };
    // The pattern repeats too soon for a listener's connections.
    greeting.bytes[0] = (seed >> 7) as u8;
    greeting
}

impl Network {
    /// A listener, and the connecting and the accepting end of a connection to it.
    fn pair(&self) -> (Listener<'_>, Connection<'_>, Connection<'_>) {
        let mut listener = self.listen();
        let (from, to) = self.join(&mut listener, 0);
        (listener, from, to)
    }

    /// Both ends of a new connection with a script, and their listener.
    fn flow(&self, script: &Script) -> (Listener<'_>, Flow<'_>) {
        let (listener, from, to) = self.pair();
        (listener, Flow::new(from, to, script))
    }

    /// Connects with the greeting of that seed, which no other connection may have.
    fn join<'a, 'b>(
        &'a self,
        listener: &mut Listener<'b>,
        seed: usize,
    ) -> (Connection<'a>, Connection<'b>) {
        let mut from = self.connect(&listener.address, &greeting(seed)).unwrap();
        let mut accepted = None;
        eventually("a connection is established and accepted", || {
            let is_established = from.established().unwrap();
            if let Some((connection, received)) = listener.accept().unwrap() {
                assert_elements(
                    "the greeting has changed",
                    &received.bytes,
                    &greeting(seed).bytes,
                );
                assert!(accepted.is_none(), "one connection was accepted twice");
                accepted = Some(connection);
            }
            is_established && accepted.is_some()
        });
        (from, accepted.unwrap())
    }

    /// Connects to the other process, which calls `accept_from`.
    fn connect_to(&self, peer: &mut Peer) -> Connection<'_> {
        let bytes = peer.receive_array();
        let mut connection = self.connect(&Address { bytes }, &greeting(0)).unwrap();
        eventually("a connection to another process is established", || {
            connection.established().unwrap()
        });
        peer.send(&[]);
        connection
    }

    fn accept_from(&self, peer: &mut Peer) -> (Listener<'_>, Connection<'_>) {
        let mut listener = self.listen();
        let mut accepted = None;
        peer.send(&listener.address.bytes);
        let mut accept = || {
            let arrival = listener.accept().unwrap();
            accepted = accepted.take().or(arrival);
            accepted.is_some()
        };
        peer.receive_while(|| _ = accept());
        eventually("another process's connection is accepted", accept);
        let (connection, received) = accepted.unwrap();
        assert_elements(
            "the greeting has changed",
            &received.bytes,
            &greeting(0).bytes,
        );
        (listener, connection)
    }
}

/// Moves some data, in the way that the core would choose, and disconnects.
fn carry(from: Connection, to: Connection, seed: usize) {
    if table::net().mapping.is_null() {
        let mut script = Script::of(&[100, 70_000], 2);
        script.seed = seed;
        return Flow::new(from, to, &script).finish();
    }
    mapping::share(from, to, 1 << 16, seed);
}
