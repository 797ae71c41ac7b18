//! The extension `paths`.

use anyccl_plugin_api::abi::{NO_PORT, PATH_ONLY, PathTable};

use super::flow::{Flow, Script};
use super::{Network, carry};
use crate::options::options;
use crate::plugin::require_table;
use crate::rule::rules;
use crate::wait::eventually;

rules! { Paths;
    1 Plain(addresses_lead_to_the_listener) "An address from `address_at` leads to its listener, and `describe` then names a port or `NO_PORT`.";
    2 Plain(steering_loses_nothing) "Messages arrive whole and in order when their connection is steered meanwhile.";
}

fn addresses_lead_to_the_listener() {
    require_table::<PathTable>();
    let net = Network::open();
    let mut listener = net.listen();
    for (seed, flags) in [0, PATH_ONLY].into_iter().enumerate() {
        listener.address = listener.address_at(options().port, flags).unwrap();
        let (mut from, to) = net.join(&mut listener, seed);
        let port = from.describe().unwrap().port;
        let is_known = port < net.port_count() || port == NO_PORT;
        assert!(
            is_known,
            "`describe` gave port {port}, which does not exist"
        );
        carry(from, to, seed);
    }
}

fn steering_loses_nothing() {
    require_table::<PathTable>();
    let net = Network::open();
    let (mut listener, from, to) = net.pair();
    let mut flow = Flow::new(from, to, &Script::of(&[100, 300_000, 5000], 60));
    let mut steered = 0;
    eventually("all messages complete", || {
        if flow.sender.done >= 10 * steered {
            let address = listener.address_at(steered as u32 % net.port_count(), 0);
            flow.sender.connection.steer(&address.unwrap()).unwrap();
            steered += 1;
        }
        flow.turn()
    });
}
