"""gloo.py COLLECTIVE TYPE BYTES: one rank of a timed call on Gloo. It prints JSON."""

import json
import sys
import time

import torch
import torch.distributed as dist

CALLS = 2
TYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "u8": torch.uint8}

collective, kind, size = sys.argv[1], TYPES[sys.argv[2]], int(sys.argv[3])
torch.set_num_threads(1)
dist.init_process_group("gloo")
ranks, data = dist.get_world_size(), torch.ones(size // kind.itemsize, dtype=kind)
own = data[: len(data) // ranks].clone()
call = {
    "all-reduce": lambda: dist.all_reduce(data),
    "broadcast": lambda: dist.broadcast(data, 0),
    "all-gather": lambda: dist.all_gather_into_tensor(data, own),
}[collective]
call()
assert (data == (ranks if collective == "all-reduce" else 1)).all()
dist.barrier()
before, start = time.process_time(), time.perf_counter()
for _ in range(CALLS):
    call()
dist.barrier()
seconds, busy = time.perf_counter() - start, torch.tensor([time.process_time() - before])
dist.all_reduce(busy)
print(json.dumps({"time_us": seconds / CALLS * 1e6, "cores": busy.item() / seconds}))
