"""Averages an array over the ranks of a job, without PyTorch.

mpirun --oversubscribe -np 4 python examples/numpy_all_reduce.py
"""

import anyccl
import numpy as np

with anyccl.init() as comm:
    data = np.full(1000, float(comm.rank))
    comm.all_reduce(data, "mean")
    print(f"rank {comm.rank} of {comm.size} on {comm.device} has the mean {data.mean()}")
