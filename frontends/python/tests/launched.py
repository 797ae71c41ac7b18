"""One rank of the job that the tests of the launchers start."""

import socket

import anyccl
import torch
import torch.distributed as dist

with anyccl.init(timeout=200) as comm:
    comm.all_reduce(first := torch.tensor(comm.rank + 1))
anyccl.Launch.detect().export()
dist.init_process_group("anyccl")
dist.all_reduce(second := torch.full((1 << 18,), dist.get_rank() + 1.0))
print(f"rank {dist.get_rank()} on {socket.gethostname()} has {first} and {second.mean()}")
dist.destroy_process_group()
