"""Signal handlers run while a call blocks."""

import contextlib
import signal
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
