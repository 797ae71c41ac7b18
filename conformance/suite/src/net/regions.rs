//! Regions that come and go beside a connection's traffic.

use anyccl_plugin_api::abi::RegionTable;

use super::Network;
use crate::compare::assert_elements;
use crate::pages::{Pages, pattern};
use crate::plugin::require_table;
use crate::rule::rules;
use crate::wait::eventually;

rules! { Messages;
    20 Net(pending_messages_outlive_other_regions) "With `regions`, a pending message arrives though other regions come and go.";
}

const BYTES: usize = 70_000;

fn pending_messages_outlive_other_regions(net: &Network) {
    require_table::<RegionTable>();
    let [mut source, mut target, other] = [(); 3].map(|()| Pages::new(BYTES));
    source.part(0, BYTES).copy_from_slice(&pattern(BYTES, 1));
    let (_listener, mut from, mut to) = net.pair();
    // SAFETY: the memory outlives the connections, and is left alone meanwhile.
    unsafe {
        let sent = from.register(source.address(), BYTES).unwrap();
        let received = to.register(target.address(), BYTES).unwrap();
        assert!(
            to.receive(target.address(), BYTES, received).unwrap(),
            "`irecv` took nothing"
        );
        assert!(
            from.send(source.address(), BYTES, sent, 1).unwrap(),
            "`isend` took nothing"
        );
        for end in [&mut from, &mut to] {
            end.register(other.address(), BYTES).unwrap();
            end.deregister();
        }
    }
    let mut completed = 0;
    eventually("the send and the receive complete", || {
        completed += from.test(1).unwrap().len() + to.test(1).unwrap().len();
        completed == 2
    });
    assert_elements(
        "the message was wrong",
        target.part(0, BYTES),
        &pattern(BYTES, 1),
    );
}
