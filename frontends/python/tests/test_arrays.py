"""The small API, on ranks that are threads: none could finish if a call held the GIL."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anyccl
import numpy as np
import pytest
from ranks import run

SIZE = 3


def on_threads(function, size=SIZE, timeout=200):
    id = anyccl.unique_id()

    def main(rank):
        with anyccl.Communicator(id, rank, size, device="cpu", timeout=timeout) as comm:
            return function(comm)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(main, range(size)))


def test_every_collective():
    def main(comm):
        all, me = np.arange(18.0).reshape(SIZE, 6) ** 2, comm.rank
        for op in "sum", "max", "min", "mean":
            comm.all_reduce(data := all[me].copy(), op)
            np.testing.assert_allclose(data, getattr(all, op)(0))
        for dtype in np.int8, np.uint32, np.int64, np.float16, np.float32:
            comm.all_reduce(np.full(2, me + 2, dtype), "product", out=(out := np.zeros(2, dtype)))
            assert out.tolist() == [24, 24]
        comm.reduce(data := all[me].copy(), root=1)
        assert (data == (all.sum(0) if me == 1 else all[me])).all()
        comm.reduce_scatter(all[me], out := np.zeros(2))
        assert (out == all.sum(0).reshape(SIZE, 2)[me]).all()
        comm.broadcast(data := np.array([me == 2, True]), root=2)
        assert data.all()
        comm.all_gather(all[me], out := np.zeros_like(all))
        assert (out == all).all()
        comm.all_to_all(all[me], out := np.zeros((SIZE, 2)))
        assert (out == all[:, 2 * me : 2 * me + 2]).all()
        comm.gather(all[me], whole := np.zeros_like(all) if me == 1 else None, root=1)
        comm.scatter(None if whole is None else -whole, out := np.zeros(6), root=1)
        assert (out == -all[me]).all()
        comm.barrier()
        with comm.group():
            comm.send(np.full(2 << 20, me), (me + 1) % SIZE)
            comm.recv(out := np.zeros(2 << 20, int), (me - 1) % SIZE)
        assert (out == (me - 1) % SIZE).all()
        half = comm.split(None if me == 1 else 0, key=-me)
        return half and (half.rank, half.size, half.device)

    assert on_threads(main) == [(1, 2, "cpu"), None, (0, 2, "cpu")]


def test_bad_arrays_are_refused_and_spoil_nothing():
    def main(comm):
        data, fixed = np.ones(4), np.ones(4)
        fixed.flags.writeable = False
        for text, call in {
            "not speak DLPack": lambda: comm.all_reduce([1.0]),
            "not contiguous": lambda: comm.all_reduce(np.ones((2, 2)).T),
            "read-only": lambda: comm.all_reduce(fixed),
            "cannot be shared": lambda: comm.all_reduce(np.array(["a"])),
            "cannot reduce int16": lambda: comm.all_reduce(np.ones(2, np.int16)),
            "not one of sum": lambda: comm.all_reduce(data, "median"),
            "have 4 and 5 elements": lambda: comm.all_gather(data, np.ones(5)),
            "out holds float32": lambda: comm.all_gather(data, np.ones(8, np.float32)),
            "no rank 2": lambda: comm.broadcast(data, 2),
            "no rank -1": lambda: comm.send(data, -1),
        }.items():
            with pytest.raises(anyccl.Error, match=text):
                call()
        comm.all_reduce(fixed, out=data)
        comm.close()
        with pytest.raises(anyccl.Error, match="closed"):
            comm.barrier()
        return data.tolist()

    assert on_threads(main, 2) == [[2.0] * 4] * 2
    with pytest.raises(ValueError, match="128 bytes"):
        anyccl.Communicator(b"short", 0, 1)
    with pytest.raises(ValueError, match="unknown plugin"):
        anyccl.Communicator(anyccl.unique_id(), 0, 1, device="abacus")
    with pytest.raises(anyccl.Unsupported, match="takes no context"):
        anyccl.Communicator(anyccl.unique_id(), 0, 1, device="cpu", context=64)


def test_an_abort_ends_a_call_and_reaches_the_peer():
    def main(comm):
        if comm.rank == 0:
            threading.Timer(0.1, comm.abort).start()
        with pytest.raises(anyccl.Error, match="rank 0 .*aborted") as caught:
            comm.recv(np.ones(1), 1 - comm.rank)
        return caught.type

    assert on_threads(main, 2) == [anyccl.Error, anyccl.RemoteError]


def joins_with_two_timeouts(rank):
    def join(timeout):
        return anyccl.Communicator(anyccl.unique_id(), 0, 1, device="cpu", timeout=timeout)

    with join(100), join(200):
        names = [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]
        assert names.count("anyccl-tcp") == 1


def test_communicators_with_other_timeouts_share_their_plugins():
    run(joins_with_two_timeouts, "cpu", backend=None)


def survives(rank, id):
    with anyccl.Communicator(id, rank.number, rank.size, device="cpu") as comm:
        comm.barrier()
        rank.signal(f"joined-{comm.rank}")
        if comm.rank == 1:
            rank.expect("joined-0")
            rank.expect("joined-2")
            os._exit(0)
        with pytest.raises(anyccl.RemoteError, match="rank 1"):
            comm.all_reduce(np.ones(1))
        comm.revoke()
        while not comm.lost_ranks():
            time.sleep(0.01)
        with comm.shrink(comm.lost_ranks()) as rest:
            rest.all_reduce(data := np.array([comm.rank + 1]))
            assert (rest.rank, rest.size, data.item()) == (comm.rank // 2, 2, 4)


def test_the_survivors_shrink_and_go_on():
    run(survives, "cpu,cpu,cpu", anyccl.unique_id(), backend=None)


def tensors(rank):
    import torch
    import torch.distributed as dist

    dist.broadcast_object_list(ids := [anyccl.unique_id() if rank.number == 0 else None])
    with anyccl.Communicator(ids[0], rank.number, rank.size, device=rank.device) as comm:
        comm.all_reduce(tensor := torch.ones(1000, dtype=torch.bfloat16, device=rank.device))
        assert tensor.tolist() == [rank.size] * 1000
        if rank.device == "cuda":
            with pytest.raises(ValueError, match="is on cpu, but this rank is on cuda:0"):
                comm.all_reduce(np.ones(1))


def test_it_takes_torch_tensors(devices):
    run(tensors, devices)
