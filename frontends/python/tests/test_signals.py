"""Signal handlers run while a call blocks."""

import contextlib
import itertools
import os
import signal
import sys
import threading

import anyccl
import pytest
import torch
import torch.distributed as dist
from ranks import run

CALLS = {
    "new_group": lambda rank: dist.new_group(),
    "all_reduce": lambda rank: dist.all_reduce(torch.ones(4)),
    "wait": lambda rank: dist.all_reduce(torch.ones(4), async_op=True).wait(),
    "barrier": lambda rank: dist.barrier(),
    "message": lambda rank: (dist.send if rank.number else dist.recv)(
        torch.ones(4), 1 - rank.number
    ),
}


def signal_soon(number):
    threading.Timer(0.3, signal.pthread_kill, [threading.get_ident(), number]).start()


def handler(rank):
    """Rank 1 makes each call only when the handler of rank 0 has run."""
    for attempt in "first", "second":
        for name, call in CALLS.items():
            key = f"{attempt} {name}"
            if rank.number == 0:
                signal.signal(signal.SIGUSR1, lambda *_, key=key: rank.signal(key))
                signal_soon(signal.SIGUSR1)
            else:
                rank.expect(key)
            call(rank)


def test_a_call_goes_on_after_a_handler():
    run(handler, "cpu,cpu")


def interrupt(rank, name, is_first):
    if not is_first:
        CALLS[name](rank)
    if rank.number == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal_soon(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            CALLS[name](rank)
        dist.destroy_process_group()
        rank.signal("left")
    rank.expect("left")
    if rank.number == 1:
        with contextlib.suppress(anyccl.Error):
            dist.destroy_process_group()


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c_ends_a_call(name, is_first):
    run(interrupt, "cpu,cpu", name, is_first)


def next_call(rank):
    dist.all_reduce(tensor := torch.ones(4))
    if rank.number == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal_soon(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            dist.all_reduce(tensor)
        rank.signal("interrupted")
    rank.expect("interrupted")
    with pytest.raises(anyccl.Error, match="a signal has interrupted"):
        for _ in range(2):
            dist.all_reduce(tensor)


def test_no_later_call_is_taken_for_an_interrupted_one():
    run(next_call, "cpu,cpu")


# Every so many of the places where Python may run a handler. With 1, the test takes minutes.
STRIDE = int(os.getenv("TEST_SIGNAL_STRIDE", "17"))


def with_handler_at(place, handler, call):
    """Returns whether the call has that many places."""
    places = itertools.count()

    def profile(_frame, event, _argument):
        if event in ("call", "c_return") and next(places) == place:
            handler()

    # The last two are what PyTorch raises for a destroyed group.
    with contextlib.suppress(KeyboardInterrupt, anyccl.Error, ValueError, KeyError):
        try:
            sys.setprofile(profile)
            call()
        finally:
            sys.setprofile(None)
    return next(places) > place


def exchange(group, tensor, peer):
    operations = [
        dist.P2POp(dist.isend, torch.ones(1), peer, group, 1),
        dist.P2POp(dist.irecv, tensor, peer, group, 1),
    ]
    return dist.batch_isend_irecv(operations)


def anywhere(rank, name, destroys):
    """Rank 0 has the handler. Nothing may hang, and no message may get another one's data."""
    peer, is_message = 1 - rank.number, name == "batch"
    calls = {
        "batch": lambda: exchange(group, tensor, peer),
        "blocking": lambda: dist.all_reduce(tensor, group=group) or [],
        "asynchronous": lambda: [dist.all_reduce(tensor, group=group, async_op=True)],
    }

    def call():
        for work in calls[name]():
            work.wait()

    def handler():
        if not destroys:
            raise KeyboardInterrupt
        dist.destroy_process_group(group)

    for place in itertools.count(0, STRIDE):
        group, tensor = dist.new_group(), torch.ones(1)
        call()
        if rank.number == 1:
            rank.signal(f"ready {place}")
            dist.irecv(later := torch.zeros(1), 0, group, 2) if is_message else None
            with contextlib.suppress(anyccl.Error):
                calls["batch" if is_message else "asynchronous"]()
            rank.expect(f"ended {place}")
            group.abort()
            assert not is_message or (tensor.item() == 1 and later.item() in (0, 2))
            if (rank.folder / f"last {place}").exists():
                return
            continue
        rank.expect(f"ready {place}")
        was_reached = with_handler_at(place, handler, call)
        if is_message and not (destroys and was_reached):
            with contextlib.suppress(anyccl.Error):
                dist.send(torch.full([1], 2.0), 1, group, 2)
        if not was_reached:
            rank.signal(f"last {place}")
        rank.signal(f"ended {place}")
        if not (destroys and was_reached):
            with contextlib.suppress(anyccl.Error):
                dist.destroy_process_group(group)
        if not was_reached:
            assert place > 50
            return


@pytest.mark.parametrize("destroys", [False, True])
@pytest.mark.parametrize("name", ["blocking", "asynchronous", "batch"])
def test_a_handler_may_raise_or_destroy_the_group_anywhere_in_a_call(name, destroys):
    run(anywhere, "cpu,cpu", name, destroys)
