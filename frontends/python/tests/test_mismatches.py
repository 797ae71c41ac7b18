"""Ranks that make different calls fail, and no later call gets the data of the odd one."""

import contextlib
import functools

import anyccl
import pytest
import torch
import torch.distributed as dist
from ranks import run


def stale(count):
    return torch.full((count,), -7.0)


def unexpected_rows(me, size, group):
    """Rank 1 expects nothing from rank 0, which sends."""
    gets = [0 if (me, peer) == (1, 0) else 4 for peer in range(size)]
    dist.all_to_all_single(stale(sum(gets)), stale(4 * size), gets, [4] * size, group)


def unexpected_tensor(me, size, group):
    outputs = [stale(0 if (me, peer) == (1, 0) else 4) for peer in range(size)]
    dist.all_to_all(outputs, [stale(4)] * size, group)


def gather(root, me, size, group):
    dist.gather(stale(4), [stale(4) for _ in range(size)] if me == root else None, root, group)


def other_gather_root(me, size, group):
    """Nobody takes itself for the root, so every rank only sends."""
    gather((me + 1) % size, me, size, group)


def other_scatter_root(me, size, group):
    dist.scatter(stale(4), [stale(4)] * size, me, group)


def gather_against_all_to_all(me, size, group):
    if me == 1:
        gather(0, me, size, group)
    else:
        dist.all_to_all_single(stale(4 * size), stale(4 * size), group=group)


def empty_all_reduce(me, size, group):
    dist.all_reduce(stale(0 if me == 1 else 4), group=group)


def empty_broadcast(me, size, group):
    dist.broadcast(stale(4 if me == 0 else 0), 0, group)


def later_calls(me, size, group, first):
    """Each one's values are its own, so none can pass with another's data."""
    ranks = torch.arange(float(size))[:, None].expand(size, 4)

    def all_to_all(value):
        dist.all_to_all_single(out := torch.zeros(size, 4), 0 * ranks + me + value, group=group)
        assert torch.equal(out, ranks + value)

    def gathers(value):
        for root in range(size):
            out = torch.zeros(size, 4)
            dist.gather(ranks[me] + value + root, list(out) if me == root else None, root, group)
            assert me != root or torch.equal(out, ranks + value + root)

    def all_reduce(value):
        dist.all_reduce(out := torch.full((4,), float(value)), group=group)
        assert out.tolist() == [size * value] * 4

    calls = [all_to_all, gathers, all_reduce]
    for step, call in enumerate(calls[first:] + calls):
        call(10 * step)


def collectives(rank):
    mistakes = [unexpected_rows, unexpected_tensor, other_gather_root, other_scatter_root]
    mistakes += [gather_against_all_to_all, empty_all_reduce, empty_broadcast]
    for mistake in mistakes:
        for first in range(3):
            group, name = dist.new_group(), f"{mistake.__name__}-{first}"
            with pytest.raises(anyccl.Error, match="another call|never received|in a cycle"):
                mistake(rank.number, rank.size, group)
                later_calls(rank.number, rank.size, group, first)
            rank.signal(f"{name}-{rank.number}")
            for other in range(rank.size):
                rank.expect(f"{name}-{other}")
            dist.destroy_process_group(group)


def test_no_collective_gets_the_data_of_another():
    run(collectives, "cpu,cpu,cpu")


def empty_message(rank):
    for count in 0, 4, 0:
        (dist.recv if rank.number else dist.send)(
            x := torch.ones(count) * rank.number, 1 - rank.number
        )
        assert not x.any()
    if rank.number == 0:
        with contextlib.suppress(anyccl.Error):
            dist.send(stale(4), 1)
            dist.send(torch.ones(4), 1)
            dist.destroy_process_group()
    else:
        with pytest.raises(anyccl.Error, match="another call"):
            dist.recv(torch.ones(0), 0)


def one_of_two_raises(rank, name, leave):
    try:
        leave()
    except anyccl.Error as error:
        assert f"rank {1 - rank.number}" in str(error)
        rank.signal(f"raised-{name}")
    rank.signal(f"left-{name}-{rank.number}")
    rank.expect(f"left-{name}-{1 - rank.number}")
    assert (rank.folder / f"raised-{name}").exists()


def lost_message(rank):
    """The first message of a pair has no communicator yet, and a later one has."""
    peer = 1 - rank.number
    for case, (senders, is_first) in enumerate([([0], True), ([0, 1], True), ([0], False)]):
        group = dist.new_group()
        if not is_first:
            (dist.recv if rank.number else dist.send)(torch.ones(4), peer, group)
        if rank.number in senders:
            dist.isend(stale(4), peer, group)
        one_of_two_raises(rank, case, functools.partial(dist.destroy_process_group, group))


@pytest.mark.parametrize("check", [empty_message, lost_message])
def test_a_message_must_be_received_as_it_was_sent(check):
    run(check, "cpu,cpu")


def arrays(rank):
    if rank.number == 0:
        (rank.folder / "id").write_bytes(anyccl.unique_id())
        rank.signal("made")
    rank.expect("made")
    comm = anyccl.Communicator((rank.folder / "id").read_bytes(), rank.number, 2)
    for count in 4, 1 << 20:
        x = torch.arange(2.0 * count) + 2 * count * rank.number
        comm.all_to_all(x, x)
        wanted = torch.arange(4.0 * count).view(2, 2, count)[:, rank.number]
        assert torch.equal(x, wanted.flatten())
        x, y, z = torch.ones(count), torch.zeros(count), torch.zeros(count)
        with comm.group():
            comm.all_reduce(x, out=y)
            comm.all_reduce(y, out=z)
        assert z.unique().tolist() == [4]
    if rank.number:
        comm.recv(torch.ones(4), 0)
    else:
        comm.send(torch.ones(4), 1)
        comm.send(stale(4), 1)
    one_of_two_raises(rank, "close", comm.close)


def test_arrays_may_overlap_and_a_lost_message_is_reported():
    run(arrays, "cpu,cpu", backend=None)
