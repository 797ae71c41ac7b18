"""Two ranks on one GPU, of which rank 1 dies inside a step: survivor.py FOLDER BACKEND ENDING RANK"""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

# The oldest exit handler runs last. This one lets any thread that is left touch what the others,
# such as the GPU runtime's, have freed.
libc = ctypes.CDLL(None)
libc["__cxa_atexit"](libc.sleep, ctypes.c_void_p(1), None)

import anyccl  # noqa: F401
import torch
import torch.distributed as dist

folder, backend, ending, rank = Path(sys.argv[1]), *sys.argv[2:4], int(sys.argv[4])
torch.cuda.set_device(0)
dist.init_process_group(backend, f"file://{folder}/store", world_size=2, rank=rank)
weights = torch.zeros(1 << 16, device="cuda")
for step in range(4):
    torch.cuda.synchronize()
    if rank == 1 and step == 3:
        while not (folder / "enqueued").exists():
            time.sleep(0.005)
        os.kill(os.getpid(), signal.SIGKILL)
    grad = torch.ones_like(weights)
    dist.all_reduce(grad)
    weights += grad
(folder / "enqueued").touch()

if ending in ("save", "destroy"):
    if ending == "destroy":
        dist.destroy_process_group()
    torch.save(weights, folder / "weights")
    (folder / "saved").touch()
else:
    while "died" not in (folder / "log").read_text():
        time.sleep(0.005)
    if ending == "abort":
        dist.group.WORLD.abort()
        torch.cuda.synchronize()
        (folder / "released").touch()
