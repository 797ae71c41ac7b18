"""Counters from Python, and `anyccl status` beside a program that knows nothing of it."""

import json
import os
import signal
import sys
import time

import anyccl
import numpy as np
import pytest
from anyccl import monitoring
from ranks import PATIENCE, PROCESSES, run, succeed
from test_arrays import on_threads

COMMAND = anyccl.PREFIX / "bin/anyccl"


def until(look, is_wanted):
    end = time.monotonic() + PATIENCE
    while not is_wanted(found := look()):
        assert time.monotonic() < end, found
        time.sleep(0.05)
    return found


def test_counters_and_metrics_have_the_bytes_and_the_name():
    name = 'a"\\\nb\x1b'

    def main(comm):
        comm.set_name(name)
        data = np.zeros(1000, np.uint8)
        comm.send(data, 1) if comm.rank == 0 else comm.recv(data, 0)
        own = comm.counters()
        key = own["communicator"], own["rank"]
        assert key in [(each["communicator"], each["rank"]) for each in monitoring.counters()]
        return own, monitoring.prometheus()

    (sender, metrics), (receiver, _) = on_threads(main, 2)
    assert (sender["name"], sender["bytes_sent"], receiver["bytes_received"]) == (name, 1000, 1000)
    labels = f'communicator="{sender["communicator"]}",rank="0",job_name=""'
    assert f"anyccl_sent_bytes_total{{{labels}}} 1000\n" in metrics
    with pytest.raises(anyccl.ArgumentError, match="timeout"):
        monitoring.status(timeout=-1)


def hang_in_a_subgroup(rank):
    import torch
    import torch.distributed as dist

    pair = dist.new_group([1, 2])
    dist.all_reduce(torch.ones(4))
    if rank.number:
        dist.all_reduce(torch.ones(4), group=pair)
    if rank.number == 2:
        rank.expect("seen")
    if rank.number:
        dist.all_reduce(torch.ones(7), group=pair)
    else:
        if (child := os.fork()) == 0:
            os._exit(len(monitoring.counters()) + len(monitoring.status()["jobs"]))
        assert os.waitpid(child, 0)[1] == 0, "a forked child has no ranks"

        def first():
            text = succeed(COMMAND, "status", "--json", "--pid", os.getpid(), "--timeout", 60)
            return json.loads(text)["jobs"][0]["communicators"][0]

        # This process has no part in the pair.
        shown = until(first, lambda shown: "of 7 f32" in str(shown["ranks"]) and shown["stalled"])
        assert [shown["ranks"][each["rank"]]["job_rank"] for each in shown["stragglers"]] == [2]
        assert [each["state"] for each in shown["ranks"]] == ["waiting", "idle"]
        assert shown["name"] == "group 1"
        rank.signal("seen")
    dist.barrier()


def test_status_finds_a_hang_in_a_process_group_of_other_ranks():
    run(hang_in_a_subgroup, "cpu,cpu,cpu")


def join_and_sleep(id, rank):
    with anyccl.Communicator(id, rank, 2, device="cpu") as comm:
        comm.barrier()
        time.sleep(PATIENCE)


def test_a_dead_rank_is_shown_as_lost():
    id = anyccl.unique_id()
    peer = PROCESSES.Process(target=join_and_sleep, args=(id, 1), daemon=True)
    peer.start()
    comm = anyccl.Communicator(id, 0, 2, device="cpu", timeout=PATIENCE)
    comm.barrier()
    os.kill(peer.pid, signal.SIGKILL)
    peer.join()

    def other():
        shown = [each for job in monitoring.status()["jobs"] for each in job["communicators"]]
        own = [each for each in shown if each["id"] == comm.counters()["communicator"]]
        return own[0]["ranks"][1] if own else {}

    lost = until(other, lambda rank: rank.get("state") == "lost")
    assert lost["failure"].startswith("died") and lost["host"] == comm.counters()["host"]
    comm.abort()
    comm.close()


NCCL_PROGRAM = """
import ctypes, os, struct, subprocess, sys, threading

class Id(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_byte * 128)]

nccl, id, comms = ctypes.CDLL("libnccl.so.2"), Id(), [ctypes.c_void_p(), ctypes.c_void_p()]
assert nccl.ncclGetUniqueId(ctypes.byref(id)) == 0
other = threading.Thread(target=nccl.ncclCommInitRank, args=(ctypes.byref(comms[1]), 2, id, 1))
other.start()
name = ctypes.create_string_buffer(b"experts")
config = struct.pack("=QIIi28xQ", 56, 0xCAFEBEEF, 22703, 1, ctypes.addressof(name))
assert nccl.ncclCommInitRankConfig(ctypes.byref(comms[0]), 2, id, 0, config) == 0
other.join()
subprocess.run([sys.argv[1], "status", "--timeout=60", f"--pid={os.getpid()}"], check=True)
"""


def test_status_sees_a_program_under_anyccl_run():
    program = sys.executable, "-c", NCCL_PROGRAM, COMMAND
    shown = succeed(COMMAND, "run", "--", *program, env=os.environ | {"ANYCCL_DEVICE": "cpu"})
    assert "2 ranks (2 idle)" in shown and "experts" in shown
