"""A server replays a captured all-reduce and never polls, and its peer dies.

Rank 0 prints each sum that it reads. It must read no wrong one, and must end with the cause.
"""

import ast
import os
import sys
import time
from pathlib import Path

import cupy
import numpy
from cupy.cuda import nccl

RANK, ID_FILE = int(sys.argv[1]), Path(sys.argv[2])
if RANK == 0:
    draft = ID_FILE.with_suffix(".draft")
    draft.write_text(repr(nccl.get_unique_id()))
    draft.rename(ID_FILE)
while not ID_FILE.exists():
    time.sleep(0.01)

cupy.cuda.Device(RANK % cupy.cuda.runtime.getDeviceCount()).use()
comm = nccl.NcclCommunicator(2, ast.literal_eval(ID_FILE.read_text()), RANK)
stream = cupy.cuda.Stream(non_blocking=True)
stream.use()
data = cupy.asarray(numpy.ones(4096, "f"))


def all_reduce() -> None:
    address = data.data.ptr
    comm.allReduce(address, address, data.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream.ptr)


all_reduce()
stream.synchronize()
stream.begin_capture()
all_reduce()
graph = stream.end_capture()
for step in range(200):
    if RANK == 1 and step == 5:
        # Its last chunk may still be on its way, and would die with it.
        time.sleep(0.5)
        os._exit(0)
    data.set(numpy.ones(data.size, "f"))
    graph.launch(stream)
    stream.synchronize()
    print("sum", data.get().min(), flush=True)
