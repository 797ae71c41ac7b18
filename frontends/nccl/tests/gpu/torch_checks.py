"""A rank of the PyTorch suite. The argument is the mode, whose variables `jobs.py` sets."""

import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
import torch_collectives as calls
import torch_training as training
from rank import RANK, SIZE, by_name, expect, meet, run_checks
from torch_rank import (
    DEVICE,
    blank,
    data,
    everyones,
    expect_equal,
    join,
    mine,
    needs_gpu,
)

MODE = sys.argv[1]


def graph() -> None:
    """Replays with fresh data, between eager calls on the same communicator."""
    needs_gpu()
    count = 200_003
    source, gathered, passed = blank(count), blank(SIZE * count), blank(count)

    def step() -> torch.Tensor:
        total = source * 2
        dist.all_reduce(total)
        dist.all_gather_into_tensor(gathered, source, async_op=True).wait()
        send = dist.P2POp(dist.isend, source, calls.NEXT)
        receive = dist.P2POp(dist.irecv, passed, calls.PREVIOUS)
        for work in dist.batch_isend_irecv([send, receive]):
            work.wait()
        return total + 1

    step()
    captured = _new_graph()
    with torch.cuda.graph(captured):
        total = step()
    for seed in range(4):
        source.copy_(mine(count, seed))
        eager = mine(count, seed + 10)
        for _ in range(1 + seed % 2):
            captured.replay()
        dist.all_reduce(eager, async_op=True).wait()
        inputs = everyones(count, seed)
        expect_equal(total, 2 * inputs.sum(0) + 1, f"all-reduce of replay {seed}")
        expect_equal(gathered, inputs, f"all-gather of replay {seed}")
        expect_equal(passed, inputs[calls.PREVIOUS], f"receive of replay {seed}")
        expect_equal(eager, everyones(count, seed + 10).sum(0), f"eager call {seed}")
    captured.reset()


def graph_before_links() -> None:
    """The captured call is the first of its kind, so its links are made during the capture."""
    needs_gpu()
    group, count = dist.new_group(), 3_000_001
    dist.broadcast(blank(1), 0, group=group)
    tensor, captured = blank(count), _new_graph()
    with torch.cuda.graph(captured):
        dist.all_reduce(tensor, group=group)
    for seed in range(2):
        tensor.copy_(mine(count, seed))
        captured.replay()
        expect_equal(tensor, everyones(count, seed).sum(0), f"replay {seed}")
    captured.reset()
    dist.destroy_process_group(group)


def memory_pool() -> None:
    """Tensors from a registered pool. PyTorch offers ncclMemAlloc only on GPUs with multicast."""
    needs_gpu()
    dist.all_reduce(blank(1))
    backend = dist.group.WORLD._get_backend(DEVICE)
    allocator = backend.mem_allocator if backend.supports_tensor_alloc(DEVICE) else None
    # Only a call that does not fit in the rings leaves its data in place.
    pool, count = torch.cuda.MemPool(allocator), 20_000_001 if MODE == "pool" else 500_001
    with torch.cuda.use_mem_pool(pool):
        tensor = torch.empty(SIZE, count, device=DEVICE)
    backend.register_mem_pool(pool)
    # A peer attaches the pool during the first calls.
    for seed in range(4):
        dist.all_gather_into_tensor(tensor, tensor[RANK].copy_(mine(count, seed)))
        expect_equal(tensor, everyones(count, seed), f"all-gather {seed}")
    dist.all_reduce(tensor[0].copy_(mine(count)))
    expect_equal(tensor[0], everyones(count).sum(0), "all-reduce")
    backend.deregister_mem_pool(pool)
    del tensor, pool
    torch.cuda.empty_cache()


def time_estimate() -> None:
    needs_gpu()
    dist.all_reduce(blank(1))
    tensor = mine(1 << 20)
    with dist._time_estimator(group=dist.group.WORLD, device=DEVICE) as estimate:
        dist.all_reduce(tensor)
    expect(estimate.estimated_time > 0, f"the estimate is {estimate.estimated_time}")
    expect_equal(tensor, data(RANK, len(tensor)), "the untouched input")


def watchdog_abort() -> None:
    """Only rank 0 calls. Its watchdog must free the GPU, and other groups must go on working."""
    needs_gpu()
    group, tensor = dist.new_group(), mine(1_000_003)
    dist.all_reduce(tensor, group=group)
    torch.cuda.synchronize()
    meet()
    if RANK == 0:
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1), group)
        dist.all_reduce(tensor, group=group, async_op=True)
        torch.cuda.synchronize()
        error = group._get_backend(DEVICE).get_error()
        expect("TIMEOUT" in str(error), f"the group's state is {error}")
    meet()
    dist.distributed_c10d._abort_process_group(group)
    tensor = mine(1001)
    dist.all_reduce(tensor)
    expect_equal(tensor, everyones(1001).sum(0), "all-reduce in another group")


def _new_graph() -> torch.cuda.CUDAGraph:
    # PyTorch's watchdog must be done with earlier calls before a capture starts.
    torch.cuda.synchronize()
    time.sleep(0.3)
    return torch.cuda.CUDAGraph()


CHECKS = by_name(
    calls.all_reduce,
    calls.all_to_all,
    calls.batched_send_and_receive,
    calls.sub_groups,
    training.ddp,
)
if MODE != "launch-blocking":
    CHECKS |= by_name(training.fsdp2, graph)
if MODE == "lazy":
    CHECKS |= by_name(
        calls.types_and_operators,
        calls.scaled_sum,
        calls.rooted,
        calls.gather_and_scatter_by_all,
        calls.uneven_lists,
        calls.objects_and_barrier,
        calls.coalesced,
        calls.many_streams,
        calls.send_and_receive,
        training.tensor_parallel,
        training.pipeline,
        graph_before_links,
        memory_pool,
        time_estimate,
    )
# A launch that blocks until the call ends is one that the watchdog never hears of.
if MODE != "launch-blocking":
    CHECKS |= by_name(watchdog_abort)

if MODE == "pool":
    CHECKS = by_name(memory_pool)

# The watchdog is to abort at once, without waiting for a trace, and to spare the process.
os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"
os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "50"
os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "0"
join(eagerly=MODE != "lazy")
run_checks(CHECKS)
dist.destroy_process_group()
