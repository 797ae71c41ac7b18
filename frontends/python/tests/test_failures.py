"""A rank that dies, is late or makes another call gives the others an exception."""

import os
import sys
import threading
from datetime import timedelta

import anyccl
import pytest
import torch
import torch.distributed as dist
from ranks import run, succeed
from torch.nn.parallel import DistributedDataParallel


def all_reduce(rank, count=4, group=None):
    # Only with a timeout does the host wait for a GPU.
    tensor = torch.ones(count, device=rank.device)
    dist.all_reduce(tensor, group=group, async_op=True).wait(timedelta(seconds=200))


def death(rank):
    all_reduce(rank)
    if rank.number == 1:
        os._exit(0)
    with pytest.raises(anyccl.RemoteError, match="rank 1 on host"):
        all_reduce(rank)


def lateness(rank):
    all_reduce(rank)
    group = dist.new_group(timeout=timedelta(seconds=8))
    all_reduce(rank, group=group)
    if rank.number == rank.size - 1:
        return rank.expect("timed-out")
    with pytest.raises(anyccl.Timeout, match=f"rank {rank.size - 1}"):
        all_reduce(rank, group=group)
    rank.signal("timed-out")


@pytest.mark.parametrize("check", [death, lateness])
def test_the_error_names_the_rank(check, devices):
    run(check, devices)


def death_before_any_call(rank):
    group = dist.new_group([1, 2])
    dist.barrier()
    if rank.number == 2:
        os._exit(0)
    if rank.number == 1:
        with pytest.raises(anyccl.RemoteError, match="rank 2 on host"):
            all_reduce(rank, group=group)
    with pytest.raises(anyccl.RemoteError, match="rank 2 on host"):
        dist.recv(torch.ones(1), 2)


def death_during_ddp(rank):
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    loss = model(torch.ones(2)).sum()
    if rank.number == 2:
        os._exit(0)
    with pytest.raises(RuntimeError, match="rank 2 on host"):
        loss.backward()


def different_calls(rank):
    with pytest.raises(anyccl.Error, match="another call"):
        all_reduce(rank, count=4 + rank.number)


def abort_from_another_thread(rank):
    all_reduce(rank)
    if rank.number:
        return rank.expect("aborted")
    work = dist.all_reduce(torch.ones(4), async_op=True)
    with pytest.raises(anyccl.Timeout, match="still running"):
        work.wait(timedelta(milliseconds=10))
    threading.Thread(target=dist.group.WORLD.abort).start()
    with pytest.raises(anyccl.Error, match="aborted"):
        work.wait()
    rank.signal("aborted")


@pytest.mark.parametrize(
    "check", [death_before_any_call, death_during_ddp, different_calls, abort_from_another_thread]
)
def test_nothing_hangs(check):
    run(check, "cpu,cpu,cpu")


def two_programs(folder, rest):
    """Two ranks that end as programs do. Rank 1 is the `child` of rank 0."""
    start = f"""
import os, sys, anyccl
assert "torch" not in sys.modules
import torch, torch.distributed as dist
child = os.fork()
dist.init_process_group("anyccl", "file://{folder}/store", world_size=2, rank=int(not child))
"""
    return succeed(sys.executable, "-c", start + rest, timeout=300)


def test_a_program_may_end_with_work_pending(tmp_path):
    rest = """
dist.all_reduce(total := torch.ones(1), async_op=True).wait()
print(total.item())
dist.irecv(total, int(bool(child)))
if child:
    assert os.waitpid(child, 0)[1] == 0
"""
    assert two_programs(tmp_path, rest).count("2.0") == 2


def test_an_exception_before_the_first_collective_reaches_the_others(tmp_path):
    rest = """
dist.barrier()
assert child
try:
    dist.all_reduce(torch.ones(1))
except anyccl.RemoteError as error:
    print(error)
"""
    assert "rank 1 on host" in two_programs(tmp_path, rest)
