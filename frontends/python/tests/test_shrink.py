"""A PyTorch program learns which ranks were lost, and goes on without them."""

import itertools
import os
import signal
import socket
from datetime import timedelta

import anyccl
import pytest
import torch
import torch.distributed as dist
from anyccl import elastic
from anyccl.backend.group import Group
from anyccl.elastic import losses, regroup
from ranks import PATIENCE, run
from test_failures import two_programs
from torch.nn.parallel import DistributedDataParallel


def numbers(rank, group=None):
    """The numbers with which the group's present ranks have started."""
    everyones = torch.zeros(dist.get_world_size(group), device=rank.device)
    everyones[dist.get_rank(group)] = rank.number
    dist.all_reduce(everyones, group=group, async_op=True).wait(timedelta(seconds=PATIENCE))
    return everyones.int().tolist()


def lose(rank, *victims):
    """They die once every rank has finished a call, and the others then fail in the next."""
    members = numbers(rank)
    rank.signal(f"{victims}-{rank.number}")
    if rank.number in victims:
        for other in members:
            rank.expect(f"{victims}-{other}")
        os._exit(0)
    with pytest.raises(anyccl.RemoteError):
        numbers(rank)


def die_at(owner, name, call=1, after=False, last_word=lambda: None):
    """Has the process die before that call of a function, or once it or a later one returns."""
    original, calls = getattr(owner, name), itertools.count(1)

    def function(*arguments, **named):
        if next(calls) < call:
            return original(*arguments, **named)
        # It is kept, or a group would close in good order.
        _result = after and original(*arguments, **named)
        last_word()
        os._exit(0)

    setattr(owner, name, function)


def death_in_backward(rank):
    pair = dist.new_group([1, 2])
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    loss = model(torch.ones(2)).sum()
    assert elastic.lost_ranks() == []
    rank.signal(f"ready-{rank.number}")
    if rank.number == 2:
        rank.expect("ready-0"), rank.expect("ready-1")
        os._exit(0)
    with pytest.raises(RuntimeError):
        loss.backward()
    assert elastic.lost_ranks() == [2]
    if rank.number == 1:
        assert elastic.lost_ranks(pair) == [1]
    assert elastic.shrink() == [2]
    assert (numbers(rank), elastic.lost_ranks()) == ([0, 1], [])


def test_the_lost_rank_is_known_after_an_exception_of_pytorchs():
    run(death_in_backward, "cpu,cpu,cpu")


def loopback_store(rank):
    """Rank 0 is its server."""
    options = {"timeout": timedelta(seconds=PATIENCE), "wait_for_workers": False}
    if rank.number != 0:
        rank.expect("serving")
        return dist.TCPStore("127.0.0.1", int((rank.folder / "port").read_text()), **options)
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach(), **options
    )
    (rank.folder / "port").write_text(str(port))
    rank.signal("serving")
    return store


def death_of_the_store(rank):
    place = {"rank": rank.number, "world_size": rank.size}
    dist.init_process_group("anyccl", store=loopback_store(rank), **place)
    lose(rank, 0)
    assert elastic.shrink() == [0]
    assert (dist.get_rank(), numbers(rank)) == (rank.number - 1, [1, 2, 3])
    for backend in "anyccl", "gloo":
        group = dist.new_group([1, 2], backend=backend)
        if rank.number != 1:
            assert numbers(rank, group) == [2, 3]

    store, key = dist.group.WORLD.get_group_store().clone(), f"key {rank.number}"
    store.set(key, b"\0\xff")
    assert (store.get(key), store.compare_set(key, "other", "new")) == (b"\0\xff", b"\0\xff")
    with pytest.raises(RuntimeError, match="not a number"):
        store.add(key, 1)
    with pytest.raises(RuntimeError, match="no rank has set"):
        store.wait(["unset"], timedelta(milliseconds=10))

    lose(rank, 1)
    # Errors use the new numbers.
    with pytest.raises(anyccl.RemoteError, match="rank 0 on host [^:]* died"):
        numbers(rank)
    assert (elastic.shrink(), numbers(rank)) == ([0], [2, 3])


def test_new_groups_can_be_made_after_rank_0_has_died_with_the_store():
    run(death_of_the_store, "cpu,cpu,cpu,cpu", backend=None)


def two_deaths(rank):
    lose(rank, 0, 2)
    assert (elastic.shrink(), numbers(rank)) == ([0, 2], [1, 3])
    lose(rank, 1)
    assert (elastic.shrink(), numbers(rank)) == ([0], [3])


def test_two_ranks_die_at_once_and_then_all_but_one():
    run(two_deaths, "cpu,cpu,cpu,cpu")


MOMENTS = {
    "after the shrink": (Group, "shrink", 1, True),
    "before the meeting": (regroup, "_meet"),
    "after the meeting": (regroup, "_meet", 1, True),
}


def death_in_recovery(rank, victim, moment):
    lose(rank, 3)
    if rank.number == victim:
        die_at(*MOMENTS[moment])
    assert elastic.shrink() == [victim, 3]
    assert numbers(rank) == [each for each in range(3) if each != victim]


@pytest.mark.parametrize(("victim", "moment"), list(zip([1, 0, 1], MOMENTS, strict=True)))
def test_a_rank_dies_during_the_shrink(victim, moment):
    run(death_in_recovery, "cpu,cpu,cpu,cpu", victim, moment)


def uneven_meeting(rank):
    """As when a death lets only some ranks finish the start-up of the new group."""
    meet = regroup._meet

    def fail_once(*arguments):
        regroup._meet = meet
        meet(*arguments).abort()
        raise anyccl.RemoteError("start-up has failed")

    # No rank dies, so there is no news to wait for.
    losses._NEWS_DELAY = 0
    if rank.number == 1:
        regroup._meet = fail_once
    assert (elastic.shrink(), numbers(rank)) == ([], [0, 1, 2])


def test_ranks_agree_though_only_some_have_made_the_new_group():
    run(uneven_meeting, "cpu,cpu,cpu")


def eviction(rank):
    os.environ["ANYCCL_STOPPED_TIMEOUT"] = "3"
    rank.join()
    pids = [None] * rank.size
    dist.all_gather_object(pids, os.getpid())
    rank.signal(f"ready-{rank.number}")
    if rank.number == 2:
        rank.expect("ready-0"), rank.expect("ready-1")
        os.kill(os.getpid(), signal.SIGSTOP)
        with pytest.raises(anyccl.Error):
            elastic.shrink()
        return
    with pytest.raises(anyccl.RemoteError):
        numbers(rank)
    assert (elastic.shrink(), numbers(rank)) == ([2], [0, 1])
    os.kill(pids[2], signal.SIGCONT)


def test_a_rank_that_was_given_up_does_not_go_on_alone():
    run(eviction, "cpu,cpu,cpu", backend=None)


def test_a_rank_that_ends_with_an_exception_is_lost(tmp_path):
    rest = """
from anyccl import elastic
dist.all_reduce(torch.ones(1))
assert child
try:
    dist.all_reduce(torch.ones(1))
except anyccl.RemoteError:
    print(elastic.lost_ranks(), elastic.shrink(), dist.get_world_size())
"""
    assert two_programs(tmp_path, rest).strip() == "[1] [1] 1"


def other_backend(rank):
    with pytest.raises(anyccl.ArgumentError, match="init_process_group"):
        elastic.lost_ranks()
    rank.join("cpu:gloo,cuda:anyccl")
    with pytest.raises(anyccl.Unsupported, match='must be "anyccl"'):
        elastic.shrink()


def test_only_a_group_of_anyccls_shrinks():
    run(other_backend, "cpu", backend=None)
