"""A rank that dies, is late or makes another call gives the others an exception."""

import contextlib
import itertools
import os
import re
import sys
import threading
import time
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


def miss_a_call(rank, signal, group=None):
    rank.expect(signal)
    # It raises if data of that call has arrived.
    with contextlib.suppress(anyccl.Error):
        dist.destroy_process_group(group)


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
        return miss_a_call(rank, "timed-out", group)
    with pytest.raises(anyccl.Timeout, match=f"rank {rank.size - 1}.* the group's timeout"):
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
        return miss_a_call(rank, "aborted")
    work = dist.all_reduce(torch.ones(4), async_op=True)
    with pytest.raises(anyccl.Timeout, match="still running"):
        work.wait(timedelta(milliseconds=10))
    threading.Thread(target=dist.group.WORLD.abort).start()
    with pytest.raises(anyccl.Error, match="aborted"):
        work.wait()
    rank.signal("aborted")


def leaving_before_any_call(rank):
    if rank.number == 2:
        return
    with pytest.raises(anyccl.RemoteError, match="rank 2 on host"):
        dist.recv(torch.ones(1), 2)
    with pytest.raises(anyccl.RemoteError, match="rank 2 on host"):
        all_reduce(rank)


@pytest.mark.parametrize(
    "check",
    [
        *(death_before_any_call, death_during_ddp, different_calls),
        *(abort_from_another_thread, leaving_before_any_call),
    ],
)
def test_nothing_hangs(check):
    run(check, "cpu,cpu,cpu")


def barrier_against_all_reduce(rank):
    for is_first in True, False:
        group = dist.new_group()
        dist.barrier(group)
        if not is_first:
            all_reduce(rank, group=group)
        with pytest.raises(anyccl.Error, match="another call") as caught:
            dist.barrier(group) if rank.number == 1 else all_reduce(rank, group=group)
        if is_first or rank.device == "cpu":
            assert re.search("barrier.*all.reduce|all.reduce.*barrier", str(caught.value))
        rank.signal(f"failed-{is_first}-{rank.number}")
        for other in range(rank.size):
            rank.expect(f"failed-{is_first}-{other}")
        dist.destroy_process_group(group)


def test_a_barrier_against_a_collective_fails_at_once(devices):
    run(barrier_against_all_reduce, devices)


def unseen_failure(rank):
    """Each rank would next read the output of a call that has failed."""
    group, alone = dist.new_group(), dist.new_group([2])
    all_reduce(rank, group=group)
    rank.signal(f"ready-{rank.number}")
    if rank.number == 3:
        for other in range(3):
            rank.expect(f"ready-{other}")
        os._exit(0)
    work = dist.all_reduce(x := torch.ones(4), group=group, async_op=True)
    with pytest.raises(anyccl.RemoteError, match="rank 3 on host"):
        if rank.number == 0:
            dist.destroy_process_group(group)
        while rank.number == 1 and not work.is_completed():
            time.sleep(0.001)
        if rank.number == 2:
            dist.all_reduce(x, group=alone)


def test_a_failure_is_raised_even_if_nobody_waits():
    run(unseen_failure, "cpu,cpu,cpu,cpu")


def late_ranks(rank):
    log = rank.folder / "warnings"
    os.environ.update(ANYCCL_WARN_AFTER="0.3", NCCL_DEBUG_FILE=str(log))
    rank.join()

    def await_warning(late, start):
        """The late rank comes only when the other has named it."""
        while not re.search(rf"(for|absent:) rank {late}\b", log.read_text()[start:]):
            time.sleep(0.01)

    def make():
        groups.append(dist.new_group([1, 2]))

    def message():
        (dist.send if rank.number == 1 else dist.recv)(torch.ones(1), 3 - rank.number, groups[-1])

    def collective():
        all_reduce(rank, group=groups[-1])

    # In the group, ranks 1 and 2 are ranks 0 and 1.
    groups, steps = [], [make, message, collective, collective] if rank.number else []
    for index, (late, step) in enumerate(itertools.product([1, 2], steps)):
        if rank.number == late:
            rank.expect(f"waiting-{index}")
            await_warning(late, int((rank.folder / "start").read_text()))
        else:
            (rank.folder / "start").write_text(str(len(log.read_text())))
            rank.signal(f"waiting-{index}")
        step()


def test_a_warning_names_the_late_rank_of_a_sub_group_by_its_global_number():
    run(late_ranks, "cpu,cpu,cpu", backend=None)


def attempt(rank, folder, dies):
    """As under torchrun, the store outlives the ranks. Rank 0 is the last to start again."""
    store = dist.FileStore(f"{folder}/store", -1)
    if rank.number == 0 and not dies:
        rank.expect("starting")
        time.sleep(0.3)
    rank.signal("starting")
    if dies:
        # Rank 1 never makes the call, and the launcher then kills rank 0.
        die = threading.Timer(0.5, os._exit, [0])
    if dies == "init":
        die.start()
        if rank.number == 1:
            die.join()
    dist.init_process_group("anyccl", store=store, rank=rank.number, world_size=2)
    if dies == "call":
        die.start()
        if rank.number == 1:
            die.join()
    x, y = torch.full((4,), rank.number + 1.0), torch.full((4,), rank.number + 1.0)
    works = [(dist.irecv if rank.number else dist.isend)(x, 1 - rank.number)]
    works.append(dist.all_reduce(y, async_op=True))
    if dies:
        die.join()
    for work in works:
        work.wait()
    assert (x.tolist(), y.tolist()) == ([1] * 4, [3] * 4)


@pytest.mark.parametrize("dies", ["init", "call"])
def test_a_restart_does_not_take_an_id_of_the_last_attempt(tmp_path, dies):
    run(attempt, "cpu,cpu", tmp_path, dies, backend=None)
    run(attempt, "cpu,cpu", tmp_path, None, backend=None)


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


def test_a_failure_that_nobody_has_seen_fails_the_program(tmp_path):
    rest = """
sys.stderr = sys.stdout
dist.all_reduce(torch.ones(1))
work = dist.all_reduce(torch.ones(1 + bool(child)), async_op=True)
if child:
    print("status", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os._exit(0)
work.outcome.ended.wait()
"""
    assert re.search("(?s)after a failure: .*another call.*status 1", two_programs(tmp_path, rest))
