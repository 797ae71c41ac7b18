"""A rank that asks the GPU's driver and the kernel how much memory vLLM's sleep mode gives back.

What a sleeping communicator keeps is what destroying it then frees. An earlier state is no measure,
since tcp's copies depend on timing. Nothing else may use the GPU meanwhile.
"""

import ctypes
import mmap
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from engine_rank import gloo_group
from rank import REHEARSAL, SIZE, expect, meet, run_checks
from torch_rank import DEVICE
from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator
from vllm_decoder import Decoder

LEAST_SHARE = 0.9
# Destroying also frees plans and threads' stacks, which show beside a CPU rank's few buffers.
HEAP_BYTES = 1 << 20 if DEVICE.type == "cpu" else 0
PATHS = {
    "device-memory": {"NCCL_P2P_DISABLE": "0", "NCCL_SHM_DISABLE": "0"},
    "shm": {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "0"},
    "tcp": {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"},
}


def sleep_mode(variables: dict[str, str]) -> str:
    os.environ.update(variables, NCCL_NO_CACHE="ALL")
    comm = PyNcclCommunicator(GROUP, DEVICE)
    decoder = Decoder(comm)
    _serve(decoder, 0)
    comm.suspend()
    comm.resume()
    _serve(decoder, 1)
    counted = _total_bytes(comm)
    device, host = _freed_by(comm.suspend)
    kept = _total_bytes(comm)
    expect(kept <= (1 - LEAST_SHARE) * counted, f"by its own count it kept {kept} of {counted}")
    del decoder
    # vLLM's own `destroy` aborts, which leaves a GPU's memory to be freed later.
    kept_device, kept_host = _freed_by(lambda: comm.nccl.ncclCommDestroy(comm.comm))
    all_device, all_host = device + kept_device, host + kept_host

    note = f"{device >> 10} of {all_device >> 10} KiB on the GPU"
    note += f", {host >> 10} of {all_host >> 10} KiB on the host"
    buffers = all_device + all_host - HEAP_BYTES
    expect(buffers > 0, f"the measure shows no communicator: {note}")
    expect(device + host >= LEAST_SHARE * buffers, f"it gave back only {note}")
    return note


def _serve(decoder: Decoder, seed: int) -> None:
    """A long prompt, which fills every buffer, and a token."""
    prompt = torch.ones(16 << 20, device=DEVICE)
    expect((decoder.comm.all_reduce(prompt) == SIZE).all(), "the prompt's sum is wrong")
    decoder.check(seed)


def _total_bytes(comm: PyNcclCommunicator) -> int:
    total, value = 3, ctypes.c_uint64()
    comm.nccl.NCCL_CHECK(comm.nccl.lib.ncclCommMemStats(comm.comm, total, ctypes.byref(value)))
    return value.value


def _freed_by(action: Callable[[], None]) -> list[int]:
    before = _bytes_in_use()
    action()
    return (before - _bytes_in_use()).tolist()


def _bytes_in_use() -> torch.Tensor:
    """Those of the whole GPU, and this process's resident pages, among which are the pinned."""
    torch.cuda.synchronize()
    # Otherwise malloc gives back the pages of dead tensors at a moment of its own choosing.
    ctypes.CDLL(None).malloc_trim(0)
    meet()
    free, total = (0, 0) if REHEARSAL else torch.cuda.mem_get_info()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    meet()
    return torch.tensor([total - free, pages * mmap.PAGESIZE])


GROUP = gloo_group()
run_checks({name: partial(sleep_mode, variables) for name, variables in PATHS.items()})
dist.destroy_process_group()
