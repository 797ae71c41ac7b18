use anyccl::Collective::*;
use anyccl::{Call, Communicator, Op, Rank, Result};

use crate::ranks::{multiples_of, on_hosts};

#[test]
#[ignore = "runs in the guest"]
fn every_collective_is_right_between_hosts_with_unequal_rails() {
    let results = on_hosts(&["rxe0,rxe1", "rxe2", "rxe3"], &[], |comm| {
        [3, 50_000]
            .into_iter()
            .try_for_each(|count| check(&comm, count))?;
        comm.barrier()
    });
    assert_eq!(results, [Ok(()), Ok(()), Ok(())]);
}

#[test]
#[ignore = "runs in the guest"]
fn no_byte_of_a_registered_message_is_copied() {
    const COUNT: usize = 100_000;
    let results = on_hosts(&["rxe0,rxe1", "rxe2"], &[], |comm| {
        for round in 1..3 {
            let mut data = multiples_of(round + comm.rank().0, COUNT);
            // SAFETY: the registration is dropped first.
            let _registration =
                unsafe { comm.register_raw(data.as_ptr() as u64, 4 * COUNT as u64) }?;
            match comm.rank() {
                Rank(0) => comm.send(&data, Rank(1))?,
                _ => comm.receive(&mut data, Rank(0))?,
            }
            assert!(data == multiples_of(round, COUNT));
        }
        Ok(comm.zero_copy_bytes())
    });
    assert_eq!(results, [Ok(8 * COUNT as u64), Ok(8 * COUNT as u64)]);
}

#[test]
#[ignore = "runs in the guest"]
fn ranks_put_into_each_others_windows() {
    const COUNT: usize = 150_000;
    let results = on_hosts(&["rxe0", "rxe2"], &[], |comm| {
        let (own, mut memory) = (comm.rank().0, vec![0u32; COUNT]);
        let peer = Rank(1 - own);
        // SAFETY: the window is dropped first, and the memory is read only after the wait.
        let window = unsafe { comm.window(memory.as_mut_ptr() as u64, 4 * COUNT as u64) }?;
        comm.put(&multiples_of(own + 1, COUNT), peer, &window, 0)?;
        comm.wait_signals(&[(peer, 1)])?;
        Ok(memory == multiples_of(peer.0 + 1, COUNT))
    });
    assert_eq!(results, [Ok(true), Ok(true)]);
}

/// Rank `r` has the factor `r + 1`, and its block `b` is multiplied by `10^b` too.
fn check(comm: &Communicator, count: usize) -> Result<()> {
    let blocks = |factors: &[u32]| -> Vec<_> {
        let each: Vec<_> = factors.iter().map(|&f| multiples_of(f, count)).collect();
        each.concat()
    };
    let rank = comm.rank().0;
    let (own, place) = (rank + 1, 10u32.pow(rank));
    let one = blocks(&[own]);
    let three = blocks(&[own, 10 * own, 100 * own]);
    let at_root = |factors| blocks(if rank == 1 { factors } else { &[] });
    let exchanged = blocks(&[place, 2 * place, 3 * place]);
    // Rank `r` takes `r` halves of its block from everyone.
    let (block, half) = (count as u64, count / 2);
    let taken = rank as usize * half;
    let sends = (0..3)
        .map(|to| to * block..to * (block + half as u64))
        .collect();
    let receives = (0..3)
        .map(|from| from * taken as u64..(from + 1) * taken as u64)
        .collect();
    let uneven = [1, 2, 3]
        .map(|from| multiples_of(from * place, taken))
        .concat();

    for (collective, input, expected) in [
        (AllReduce(Op::Sum), &one, blocks(&[6])),
        (Reduce(Op::Sum, Rank(1)), &one, at_root(&[6])),
        (ReduceScatter(Op::Sum), &three, blocks(&[6 * place])),
        (AllGather, &one, blocks(&[1, 2, 3])),
        (Broadcast(Rank(2)), &one, blocks(&[3])),
        (AllToAll, &three, exchanged),
        (AllToAllV { sends, receives }, &three, uneven),
        (Gather(Rank(1)), &one, at_root(&[1, 2, 3])),
        (Scatter(Rank(1)), &three, blocks(&[2 * place])),
    ] {
        let mut output = vec![0; expected.len()];
        comm.run(Call::new(collective.clone(), input, &mut output))?;
        assert!(output == expected, "{collective:?} of {count}");
    }

    let mut passed = one;
    if rank > 0 {
        comm.receive(&mut passed, Rank(rank - 1))?;
    }
    if rank < 2 {
        comm.send(&passed, Rank(rank + 1))?;
    }
    assert!(passed == blocks(&[1]));
    Ok(())
}
