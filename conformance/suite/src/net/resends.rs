//! The extension `resends`.

use anyccl_plugin_api::abi::ResendTable;

use super::Network;
use super::flow::Script;
use crate::plugin::require_table;
use crate::rule::rules;
use crate::wait::eventually;

rules! { Messages;
    21 Net(only_resends_are_counted) "With `resends`, the count never falls, and leaves out what was sent only once.";
}

const BYTES: usize = 100_000;
const MESSAGES: usize = 60;

fn only_resends_are_counted(net: &Network) {
    require_table::<ResendTable>();
    let (_listener, mut flow) = net.flow(&Script::of(&[BYTES], MESSAGES));
    let mut last = 0;
    eventually("all messages complete", || {
        let is_done = flow.turn();
        let count = flow.sender.connection.resent_bytes().unwrap();
        assert!(count >= last, "the count fell from {last} to {count}");
        last = count;
        is_done
    });
    let sent = (BYTES * MESSAGES) as u64;
    assert!(
        last < sent,
        "of {sent} bytes on a sound path, {last} count as sent again"
    );
}
