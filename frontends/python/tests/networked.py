"""A rank that evaluates each line of its input, and prints the value. `test_networks` drives it."""

import hashlib
import json
import os
import sys
import time

import anyccl
import numpy as np

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
world = anyccl.init(device="cpu")


def values(count, rank):
    """They do not compress, so the wires' counters show every byte."""
    return np.random.default_rng(0).integers(1 << 32, size=count).astype(np.int32) * (rank + 1)


def autocast_sum(mebibytes):
    exact = np.random.default_rng(0).integers(-64, 64, int(mebibytes * (1 << 18))) / np.float32(8)
    data = exact.astype(np.float32)
    world.all_reduce(data)
    return np.array_equal(data, SIZE * exact)


def all_reduce(mebibytes, comm=world):
    count = int(mebibytes * (1 << 18))
    data = values(count, comm.rank)
    comm.all_reduce(data)
    return np.array_equal(data, values(count, comm.size * (comm.size + 1) // 2 - 1))


def message(mebibytes, sender, receiver, comm=world):
    sent = values(int(mebibytes * (1 << 18)), sender)
    got = sent.copy() if comm.rank != receiver else np.zeros_like(sent)
    if comm.rank == sender:
        comm.send(sent, receiver)
    if comm.rank == receiver:
        comm.recv(got, sender)
    return np.array_equal(got, sent)


def everything(comm=world):
    """Each collective, and a message between each two ranks."""
    count, size, rank = 30_000, comm.size, comm.rank
    blocks = np.stack([values(count, each) for each in range(size)])
    own, total, last = blocks[rank], blocks.sum(0, dtype=np.int32), size - 1
    outputs = [np.zeros_like(each) for each in (blocks, blocks, blocks, own, own, own)]
    comm.all_gather(own, outputs[0])
    comm.all_to_all(np.stack([own] * size), outputs[1])
    comm.gather(own, outputs[2], last)
    comm.scatter(blocks, outputs[3], last)
    comm.reduce_scatter(np.stack([own] * size), outputs[4])
    comm.reduce(own, last, out=outputs[5])
    comm.broadcast(shared := own.copy(), last)
    expected = [blocks, blocks, blocks * (rank == last), own, total, total * (rank == last)]
    pairs = [(a, b) for a in range(size) for b in range(size) if a != b]
    checks = [*map(np.array_equal, outputs, expected), np.array_equal(shared, blocks[last])]
    return all([*checks, all_reduce(0.1, comm), *(message(0.1, *pair, comm) for pair in pairs)])


def float_sums(delay=0):
    """A digest of sums whose bits depend on the order of the additions."""
    # Once it has its links, the root of a small broadcast does not wait for the last rank.
    world.broadcast(np.zeros(1), 0)
    time.sleep(delay * (RANK == SIZE - 1))
    world.broadcast(np.zeros(1), 0)
    digest, random = hashlib.sha256(), np.random.default_rng(RANK)
    for count in (1 << 21, 100, 5000, 300_000):
        for kind in (np.float32, np.float16):
            data = random.standard_normal(count >> (kind is np.float16)).astype(kind)
            world.all_reduce(data)
            digest.update(data.tobytes())
    return digest.hexdigest()


for line in sys.stdin:
    print(json.dumps(eval(line)), flush=True)
