"""Rank 0 is a trainer, and sends its weights to a server of vLLM's in batch-invariant mode."""

import engine_rank  # noqa: F401 (the wrappers need it)
import torch
from rank import RANK, SIZE, by_name, meet, run_checks, shared_port
from torch_rank import DEVICE, data, expect_equal, needs_gpu
from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator
from vllm.distributed.device_communicators.pynccl_wrapper import NCCLLibrary
from vllm.distributed.utils import StatelessProcessGroup
from vllm.distributed.weight_transfer import packed_tensor
from vllm.utils.nccl import pin_nccl_env, unpinned_nccl_env

COUNTS = {"embedding": 20_000_003, "bias": 17, "head": 3_000_001}
WEIGHTS = {name: data(0, count).bfloat16() for name, count in COUNTS.items()}


def by_store() -> None:
    group = StatelessProcessGroup.create("127.0.0.1", shared_port(), RANK, SIZE)
    with unpinned_nccl_env():
        comm = PyNcclCommunicator(group, DEVICE)
    for name, wanted in WEIGHTS.items():
        tensor = wanted.to(DEVICE) if RANK == 0 else torch.zeros_like(wanted, device=DEVICE)
        comm.broadcast(tensor, src=0)
        expect_equal(tensor, wanted, name)
    meet()
    comm.destroy()


def packed_by_unique_id() -> None:
    """Buffers take turns, each on a stream of its own."""
    needs_gpu()
    unique_id = meet(bytes(NCCLLibrary().ncclGetUniqueId()) if RANK == 0 else None)
    with unpinned_nccl_env():
        comm = PyNcclCommunicator.from_unique_id_bytes(unique_id, RANK, SIZE, DEVICE)
    if RANK == 0:
        packed_tensor.packed_nccl_broadcast_producer(
            iter(WEIGHTS.items()), comm, 0, lambda item: item[1].to(DEVICE), 8 << 20
        )
    else:
        loaded = {}
        shapes = ((name, (list(each.shape), each.dtype)) for name, each in WEIGHTS.items())
        packed_tensor.packed_nccl_broadcast_consumer(
            shapes, comm, 0, loaded.update, 8 << 20, device=DEVICE
        )
        for name, wanted in WEIGHTS.items():
            expect_equal(loaded[name], wanted, name)
    meet()
    comm.destroy()


if RANK != 0:
    channels = {"NCCL_MIN_NCHANNELS": "1", "NCCL_MAX_NCHANNELS": "1"}
    pin_nccl_env({"NCCL_ALGO": "ring,tree;allreduce:tree", **channels})
    # The server has made its own communicators by now, and the library has read the pins.
    NCCLLibrary().ncclGetUniqueId()
run_checks(by_name(by_store, packed_by_unique_id))
