"""Tells every rank a few numbers of every other, behind the training's back."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# Whatever defaults the program has set.
_PLAIN: dict[str, Any] = {"device": "cpu", "dtype": torch.float64}


class Exchange:
    """An all-gather that is read well after it starts, so that nobody waits for it."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self._group = group
        self._device = _device_for(dist.get_backend(group), device)
        # Reading from the current stream would wait for the rest of the step.
        self._stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None
        self._pending: Any = None

    def start(self, own: Sequence[float | Tensor]) -> None:
        """A tensor is one number, which the current stream may have yet to compute."""
        if self._stream is not None and any(isinstance(each, Tensor) for each in own):
            ready = torch.cuda.current_stream(self._device).record_event()
        rank = dist.get_rank(self._group)
        with self._aside():
            rows = torch.zeros(dist.get_world_size(self._group), len(own), **_PLAIN)
            known = [0 if isinstance(each, Tensor) else each for each in own]
            rows[rank] = torch.tensor(known, **_PLAIN)
            rows = rows.to(self._device)
            for index, each in enumerate(own):
                if isinstance(each, Tensor):
                    if self._stream is not None:
                        self._stream.wait_event(ready)
                    rows[rank, index] = each
            # It keeps the tensors, whose memory the current stream would otherwise reuse.
            self._pending = rows, dist.all_reduce(rows, group=self._group, async_op=True), own

    def finish(self) -> list[list[float]]:
        """Each rank's numbers."""
        (rows, work, _own), self._pending = self._pending, None
        with self._aside():
            work.wait()
            return rows.tolist()

    def _aside(self) -> Any:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)


def _device_for(backend: str, preferred: torch.device) -> torch.device:
    if backend == "gloo":
        return torch.device("cpu")
    # Before the first loss, the balancer does not know its device.
    if backend in ("nccl", "cuda:nccl", "cuda:anyccl") and preferred.type == "cpu":
        return torch.device("cuda", torch.cuda.current_device())
    return preferred
