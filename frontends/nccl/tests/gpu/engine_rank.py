"""A rank of vLLM or SGLang: what their wrappers import besides the files of `wrappers.py`.

In a rehearsal, the wrappers drive CPU ranks.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import torch
import torch.distributed as dist
from rank import FOLDER, RANK, REHEARSAL, SIZE

NEXT, PREVIOUS = (RANK + 1) % SIZE, (RANK - 1) % SIZE
COUNT = 100_003
# The rows that each rank has in a call with uneven sizes. A server's rank may have no tokens.
UNEVEN = [[5 + 1000 * rank for rank in range(SIZE)], [0] * (SIZE - 1) + [7]]
TYPES = [torch.int8, torch.uint8, torch.int32, torch.int64]
TYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64]
OPERATORS = {
    dist.ReduceOp.SUM: torch.sum,
    dist.ReduceOp.PRODUCT: torch.prod,
    dist.ReduceOp.MAX: torch.amax,
    dist.ReduceOp.MIN: torch.amin,
    dist.ReduceOp.AVG: torch.mean,
}


class _NullStream(torch.Stream):
    native_handle = cuda_stream = 0

    def synchronize(self) -> None:
        """A CPU rank's call has run when it returns."""


if REHEARSAL:
    os.environ["ANYCCL_DEVICE"] = "cpu"
    torch.version.cuda = "13.0"
    torch.cuda.Stream = torch.cuda.current_stream = lambda: _NullStream("cpu")
    torch.cuda.device = torch.cuda.stream = nullcontext
    torch.cuda.synchronize = _NullStream("cpu").synchronize
elif not hasattr(torch.Stream, "native_handle"):
    # vLLM is made for a newer PyTorch, which has this name for it.
    torch.cuda.Stream.native_handle = property(lambda stream: stream.cuda_stream)

_PLATFORM = SimpleNamespace(is_rocm=lambda: False, fp8_dtype=lambda: torch.float8_e4m3fn)
sys.modules.update(
    {
        "vllm.logger": Mock(),
        "vllm.platforms": Mock(current_platform=_PLATFORM),
        "vllm.utils.network_utils": Mock(),
        "vllm.utils.system_utils": Mock(),
        "vllm.utils.torch_utils": Mock(current_stream=torch.cuda.current_stream),
        "sglang.srt.runtime_context": Mock(),
        "sglang.srt.utils.device": Mock(get_current_device_stream_fast=torch.cuda.current_stream),
    }
)


def gloo_group() -> dist.ProcessGroup:
    """The group over which the wrappers pass their unique id."""
    store = dist.FileStore(str(FOLDER / "store"), SIZE)
    dist.init_process_group("gloo", store=store, rank=RANK, world_size=SIZE)
    return dist.group.WORLD


def capture(step: Callable[[], object]) -> Callable[[], object]:
    """Returns what replays the step. A rehearsal has no graphs, and runs it again instead."""
    step()
    if REHEARSAL:
        return step
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def reductions() -> Iterator[tuple[dist.ReduceOp, Callable, torch.dtype]]:
    """Each operator with each type for which its result is exact."""
    for operator, reference in OPERATORS.items():
        for kind in TYPES:
            if kind.is_floating_point or operator != dist.ReduceOp.AVG:
                yield operator, reference, kind
