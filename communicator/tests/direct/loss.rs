//! A network that completes sends, and only later finds that they will never arrive.

use std::sync::LazyLock;

use anyccl::{Call, Collective, ErrorKind, Op};

use crate::cluster::{Cluster, assert_error};
use crate::rings::LOG;

#[test]
fn ranks_that_have_sent_all_and_only_wait_learn_that_it_was_lost() {
    LazyLock::force(&LOG);
    let cluster = Cluster::on_cpu(2)
        .with("ANYCCL_TRANSPORTS", "nic")
        .with("ANYCCL_NIC_NAME", "lossy")
        .with("ANYCCL_NIC_REFUSES", "direct,delivery");
    let outcomes = cluster.run(|comm| {
        let input = comm.device().alloc::<u32>(2)?;
        let mut output = comm.device().alloc(2)?;
        comm.run(Call::new(
            Collective::AllReduce(Op::Sum),
            &input,
            &mut output,
        ))
    });
    for outcome in &outcomes {
        assert_error(outcome, ErrorKind::Remote, "this NIC has lost what it sent");
    }
}
