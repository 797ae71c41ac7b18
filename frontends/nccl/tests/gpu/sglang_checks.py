"""A rank that makes every call of SGLang's `PyNcclCommunicator`."""

import torch
import torch.distributed as dist
from engine_rank import COUNT, NEXT, PREVIOUS, UNEVEN, capture, gloo_group, reductions
from rank import RANK, SIZE, by_name, run_checks
from sglang.srt.distributed.device_communicators.pynccl import PyNcclCommunicator
from torch_rank import DEVICE, blank, data, digest, everyones, expect_equal, mine


def all_reduce() -> str:
    for operator, reference, kind in reductions():
        found = COMM.outplace_all_reduce(mine(COUNT).to(kind), op=operator)
        expect_equal(found, reference(everyones(COUNT), 0), f"{operator} of {kind}")
    rounded = torch.randn(COUNT, generator=torch.Generator().manual_seed(RANK))
    rounded = rounded.to(DEVICE, torch.bfloat16)
    COMM.all_reduce(rounded)
    return digest([rounded])


def gather_and_reduce() -> None:
    for sizes in None, *UNEVEN:
        counts = sizes or [COUNT] * SIZE
        gathered, part = blank(sum(counts)), blank(counts[RANK])
        COMM.all_gather(gathered, mine(counts[RANK]), sizes)
        wanted = torch.cat([data(rank, count) for rank, count in enumerate(counts)])
        expect_equal(gathered, wanted, f"all_gather of {sizes}")
        COMM.reduce_scatter(part, mine(sum(counts)), sizes=sizes)
        wanted = everyones(sum(counts)).sum(0).split(counts)[RANK]
        expect_equal(part, wanted, f"reduce_scatter of {sizes}")


def move() -> None:
    weights, exchanged = mine(COUNT), blank(SIZE * COUNT)
    COMM.broadcast(weights, SIZE - 1)
    expect_equal(weights, data(SIZE - 1, COUNT), "broadcast")
    COMM.all_to_all_single(exchanged, mine(SIZE * COUNT))
    expect_equal(exchanged, everyones(SIZE * COUNT).chunk(SIZE, 1)[RANK], "all_to_all_single")
    sent, received = mine(COUNT), blank(COUNT)
    COMM.group_start()
    COMM.send(sent, NEXT)
    COMM.recv(received, PREVIOUS)
    COMM.group_end()
    expect_equal(received, data(PREVIOUS, COUNT), "recv")


def symmetric_memory() -> None:
    """Its communicator is made with a config, and its memory is NCCL's."""
    comm = PyNcclCommunicator(GROUP, DEVICE, is_symmetric_memory_enabled=True)
    address = comm.nccl.ncclMemAlloc(2 << 20)
    window = comm.register_comm_window_raw(address, 2 << 20)
    tensor, stream = mine(COUNT), torch.cuda.current_stream().cuda_stream
    float32, total = 7, 0
    for source, target in (tensor.data_ptr(), address), (address, tensor.data_ptr()):
        comm.nccl.ncclAllReduce(source, target, COUNT, float32, total, comm.comm, stream)
    expect_equal(tensor, SIZE * everyones(COUNT).sum(0), "two all-reduces")
    comm.deregister_comm_window(window)
    comm.nccl.ncclMemFree(address)
    comm.nccl.ncclCommDestroy(comm.comm)


def graph() -> None:
    source, total, exchanged = (blank(SIZE * COUNT) for _ in range(3))

    def step() -> None:
        COMM.outplace_all_reduce(source, total)
        COMM.all_to_all_single(exchanged, source)

    replay = capture(step)
    for seed in range(3):
        source.copy_(mine(SIZE * COUNT, seed))
        replay()
        inputs = everyones(SIZE * COUNT, seed)
        expect_equal(total, inputs.sum(0), f"all_reduce of replay {seed}")
        expect_equal(exchanged, inputs.chunk(SIZE, 1)[RANK], f"all_to_all of replay {seed}")


GROUP = gloo_group()
COMM = PyNcclCommunicator(GROUP, DEVICE)
with COMM.change_state(enable=True):
    run_checks(by_name(all_reduce, gather_and_reduce, move, symmetric_memory, graph))
COMM.nccl.ncclCommDestroy(COMM.comm)
dist.destroy_process_group()
