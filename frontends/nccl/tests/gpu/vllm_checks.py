"""A rank that makes every call of vLLM's `PyNcclCommunicator`."""

import ctypes
from types import SimpleNamespace

import torch
import torch.distributed as dist
from engine_rank import COUNT, NEXT, PREVIOUS, UNEVEN, gloo_group, reductions
from rank import RANK, SIZE, by_name, expect, run_checks
from torch_rank import DEVICE, blank, data, everyones, expect_equal, mine, needs_gpu
from vllm.distributed.device_communicators import pynccl, pynccl_wrapper
from vllm_decoder import Decoder


def all_reduce() -> None:
    for operator, reference, kind in reductions():
        found = COMM.all_reduce(mine(COUNT).to(kind), op=operator)
        expect_equal(found, reference(everyones(COUNT), 0), f"{operator} of {kind}")
    small = mine(4096).to(torch.float8_e4m3fn)
    expect_equal(COMM.all_reduce(small, small), everyones(4096).sum(0), "float8 in place")


def gather_and_reduce() -> None:
    gathered, part = blank(SIZE, COUNT), blank(COUNT)
    COMM.all_gather(gathered, mine(COUNT))
    expect_equal(gathered, everyones(COUNT), "all_gather")
    COMM.reduce_scatter(part, mine(SIZE * COUNT))
    expect_equal(part, everyones(SIZE * COUNT).sum(0).chunk(SIZE)[RANK], "reduce_scatter")
    for root in range(SIZE):
        total, weights = blank(COUNT), mine(COUNT)
        COMM.reduce(total, mine(COUNT), root)
        expect_equal(total, everyones(COUNT).sum(0) if RANK == root else blank(COUNT), "reduce")
        COMM.broadcast(weights, root)
        expect_equal(weights, data(root, COUNT), "broadcast")


def uneven_sizes() -> None:
    for sizes in UNEVEN:
        rows, own = sum(sizes), sizes[RANK]
        gathered, part = blank(rows), blank(own)
        COMM.all_gatherv(gathered, mine(own), sizes)
        wanted = torch.cat([data(rank, size) for rank, size in enumerate(sizes)])
        expect_equal(gathered, wanted, f"all_gatherv of {sizes}")
        COMM.reduce_scatterv(part, mine(rows), sizes)
        expect_equal(part, everyones(rows).sum(0).split(sizes)[RANK], f"reduce_scatterv of {sizes}")
        COMM.scatter(part, mine(rows), sizes)
        expect_equal(part, data(0, rows).split(sizes)[RANK], f"scatter of {sizes}")
        exchanged = blank(SIZE * own)
        COMM.all_to_all_single(exchanged, mine(rows), [own] * SIZE, sizes)
        expect_equal(exchanged, everyones(rows).split(sizes, 1)[RANK], f"all_to_all of {sizes}")


def send_and_receive() -> None:
    received = blank(COUNT).to(torch.float8_e5m2)
    if RANK == 0:
        COMM.send(mine(COUNT).to(received.dtype), 1)
    elif RANK == 1:
        COMM.recv(received, 0)
        expect_equal(received, data(0, COUNT), "recv")
    sent, received = mine(COUNT), blank(COUNT)
    COMM.group_start()
    COMM.send(sent, NEXT)
    COMM.recv(received, PREVIOUS)
    COMM.group_end()
    expect_equal(received, data(PREVIOUS, COUNT), "a group")
    send = SimpleNamespace(op=dist.isend, tensor=mine(COUNT, 1), group_peer=NEXT)
    receive = SimpleNamespace(op=dist.irecv, tensor=received, group_peer=PREVIOUS)
    COMM.batch_isend_irecv([receive, send])
    expect_equal(received, data(PREVIOUS, COUNT, 1), "batch_isend_irecv")


def windows_and_properties() -> None:
    tensor = mine(1 << 20)
    windows = [COMM.register_comm_window(tensor)]
    windows += [COMM.register_comm_window_raw(tensor.data_ptr(), tensor.nbytes)]
    expect_equal(COMM.all_reduce(tensor, tensor), everyones(1 << 20).sum(0), "all_reduce")
    for window in windows:
        COMM.deregister_comm_window(window)
    properties = pynccl_wrapper.ncclCommProperties(magic=0xCAFEBEEF, ginType=-1)
    properties.size = ctypes.sizeof(properties)
    COMM.nccl.NCCL_CHECK(COMM.nccl.lib.ncclCommQueryProperties(COMM.comm, properties))
    found = properties.rank, properties.nRanks, properties.ginType
    expect(found == (RANK, SIZE, 0), f"the properties are {found}")


def bound_stream() -> None:
    needs_gpu()
    side, tensors = torch.cuda.Stream(), [mine(COUNT, seed) for seed in range(2)]
    COMM.bind_stream(side)
    torch.cuda.synchronize()
    COMM.all_reduce(tensors[0], tensors[0], stream=side)
    COMM.all_reduce(tensors[1], tensors[1])
    torch.cuda.synchronize()
    for seed, tensor in enumerate(tensors):
        expect_equal(tensor, everyones(COUNT, seed).sum(0), f"stream {seed}")


def graph() -> None:
    decoder = Decoder(COMM)
    for seed in range(3):
        decoder.check(seed)


def sleep_mode() -> None:
    """A graph that was captured before a suspend replays after the resume."""
    decoder = Decoder(COMM)
    decoder.check(0)
    for seed in 1, 2:
        torch.cuda.synchronize()
        COMM.suspend()
        expect(_is_suspended(), "the communicator is not suspended")
        COMM.resume()
        expect(not _is_suspended(), "the communicator is still suspended")
        decoder.check(seed)


def _is_suspended() -> bool:
    suspended, value = 1, ctypes.c_uint64()
    COMM.nccl.NCCL_CHECK(COMM.nccl.lib.ncclCommMemStats(COMM.comm, suspended, ctypes.byref(value)))
    return value.value == 1


COMM = pynccl.PyNcclCommunicator(gloo_group(), DEVICE)
# It disables itself if it cannot load the library, and every call then does nothing.
assert not COMM.disabled
run_checks(
    by_name(
        all_reduce,
        gather_and_reduce,
        uneven_sizes,
        send_and_receive,
        windows_and_properties,
        bound_stream,
        graph,
        sleep_mode,
    )
)
COMM.destroy()
dist.destroy_process_group()
