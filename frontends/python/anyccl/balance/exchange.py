"""Tells every rank a few numbers of every other, behind the training's back."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist

# Whatever defaults the program has set.
_PLAIN: dict[str, Any] = {"device": "cpu", "dtype": torch.float32}


class Exchange:
    """An all-gather that is read a step after it starts, so that nobody waits for it."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self._group = group
        self._device = torch.device("cpu") if dist.get_backend(group) == "gloo" else device
        # Reading from the current stream would wait for the rest of the step.
        self._stream = torch.cuda.Stream(device) if self._device.type == "cuda" else None
        self._pending: Any = None

    def start(self, own: Sequence[float]) -> None:
        with self._aside():
            rows = torch.zeros(dist.get_world_size(self._group), len(own), **_PLAIN)
            rows[dist.get_rank(self._group)] = torch.tensor(own, **_PLAIN)
            rows = rows.to(self._device)
            self._pending = rows, dist.all_reduce(rows, group=self._group, async_op=True)

    def finish(self) -> list[list[float]]:
        """Each rank's numbers."""
        (rows, work), self._pending = self._pending, None
        with self._aside():
            work.wait()
            return rows.tolist()

    def _aside(self) -> Any:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)
