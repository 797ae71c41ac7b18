//! Revoke, shrink and grow.

use std::sync::{Barrier, OnceLock};
use std::time::Duration;

use anyccl::{Buffer, Call, Cancel, Collective, Communicator, DataType, ErrorKind, Op, Rank};

use crate::case::Case;
use crate::cluster::{Cluster, assert_error, runtime};

const SUM: Collective = Collective::AllReduce(Op::Sum);

fn check_sum(comm: &Communicator) -> Buffer<u8> {
    Case::new(SUM, DataType::F32, 70_001).check_and_keep(comm)
}

#[test]
fn survivors_revoke_a_stuck_call_shrink_and_grow_again() {
    for transport in ["shm", "tcp"] {
        let met = Barrier::new(4);
        let id = OnceLock::new();
        Cluster::of(4)
            .with("ANYCCL_TRANSPORTS", transport)
            .run(move |comm| {
                let cancel = Cancel::default();
                let old = comm.rank();
                let (_first, mut data) = (
                    check_sum(&comm),
                    comm.device().alloc::<f32>(70_001).unwrap(),
                );
                met.wait();
                if old == Rank(1) {
                    // It never makes the call, and comes back as a new rank.
                    met.wait();
                    let runtime = runtime(&[("ANYCCL_TRANSPORTS", transport)]);
                    let device = runtime.device(comm.device().plugin(), 0).unwrap();
                    let grown =
                        Communicator::join(&runtime, &device, id.get().unwrap(), Rank(3), 4);
                    return check_sum(&grown.unwrap());
                }
                std::thread::scope(|scope| {
                    scope.spawn(|| {
                        std::thread::sleep(Duration::from_millis(100));
                        comm.revoke();
                    });
                    comm.run(Call::in_place(SUM, &mut data)).unwrap_err();
                });
                comm.quiesce(&cancel).unwrap();
                let smaller = comm.shrink(&[Rank(1)], &cancel).unwrap();
                assert_eq!(
                    (smaller.rank().0, smaller.size()),
                    (old.0.saturating_sub(1), 3)
                );
                let _second = check_sum(&smaller);

                let own =
                    (old == Rank(2)).then(|| *id.get_or_init(|| smaller.id_for_growth().unwrap()));
                met.wait();
                let grown = smaller.grow(4, own.as_ref(), &cancel).unwrap();
                assert_eq!(grown.rank(), smaller.rank());
                check_sum(&grown)
            });
    }
}

#[test]
fn a_rank_that_needs_one_that_has_revoked_gets_an_error() {
    let done = Barrier::new(2);
    let results = Cluster::on_cpu(2).run(move |comm| {
        if comm.rank() == Rank(1) {
            comm.revoke();
        }
        let result = comm.barrier();
        done.wait();
        result
    });
    assert_error(
        &results[0],
        ErrorKind::Remote,
        "rank 1 on host here revoked",
    );
    assert_error(&results[1], ErrorKind::Aborted, "has revoked");
}

#[test]
fn a_shrink_that_loses_another_rank_can_be_tried_again() {
    Cluster::on_cpu(5).run(|comm| {
        if [Rank(0), Rank(3)].contains(&comm.rank()) {
            return;
        }
        let cancel = Cancel::default();
        assert_error(
            &comm.shrink(&[Rank(0)], &cancel),
            ErrorKind::Remote,
            "rank 3 on host here",
        );
        check_sum(&comm.shrink(&[Rank(3), Rank(0)], &cancel).unwrap());
    });
}

#[test]
fn ranks_that_exclude_different_ranks_are_told_so() {
    let done = Barrier::new(4);
    let results = Cluster::on_cpu(4).run(move |comm| {
        let lists: [&[Rank]; 2] = [&[Rank(2), Rank(3)], &[Rank(3)]];
        let result = lists
            .get(comm.rank().index())
            .map(|list| comm.shrink(list, &Cancel::default()).map(drop));
        done.wait();
        result
    });
    for result in results.iter().flatten() {
        assert_error(
            result,
            ErrorKind::InvalidUsage,
            "rank 1 on host here excludes rank 3, and",
        );
    }
}

#[test]
fn a_grow_needs_one_id_of_its_own() {
    let results = Cluster::on_cpu(2).run(|comm| {
        let foreign = runtime(&[]).unique_id().unwrap();
        let cancel = Cancel::default();
        assert_error(
            &comm.grow(3, Some(&foreign), &cancel),
            ErrorKind::InvalidArgument,
            "not made for",
        );
        let result = comm.grow(3, None, &cancel).map(drop);
        check_sum(&comm);
        result
    });
    assert_error(&results[0], ErrorKind::InvalidUsage, "one id");
}

#[test]
fn the_last_two_ranks_hear_of_each_other_after_all_between_them_have_left() {
    // Ranks 0 and 3 of 11 are not neighbours.
    let met = Barrier::new(2);
    Cluster::on_cpu(11).run(move |comm| {
        if ![Rank(0), Rank(3)].contains(&comm.rank()) {
            return;
        }
        std::thread::sleep(Duration::from_millis(1500));
        comm.check().unwrap();
        met.wait();
        if comm.rank() == Rank(0) {
            assert_error(
                &comm.receive(&mut [0u8], Rank(3)),
                ErrorKind::Remote,
                "rank 3 on host here",
            );
        }
    });
}
