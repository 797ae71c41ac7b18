"""The factor that makes the ranks' average loss the whole batch's mean."""

import math
from typing import Any, Literal, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from .exchange import Exchange
from .mean import share_of_an_element

Over: TypeAlias = Literal["samples"] | float | Tensor | None

_ADVICE = (
    "pass what the loss is a mean over, as in balancer.backward(loss, over=(labels != -100).sum()) "
    'for tokens, or over="samples" if each sample counts alike'
)


def weight_of_count(count: float | Tensor, device: torch.device, group: Any) -> Tensor:
    """It waits for every rank's count, on a GPU in the current stream."""
    own = torch.as_tensor(count, dtype=torch.float64, device=device).detach().reshape(())
    total = own.clone()
    dist.all_reduce(total, group=group)
    return torch.where(total == 0, 0, own * dist.get_world_size(group) / total)


def check_over(over: Over) -> None:
    if isinstance(over, Tensor):
        is_valid = over.numel() == 1
    elif isinstance(over, str):
        is_valid = over == "samples"
    else:
        is_valid = over is None or 0 <= over < math.inf
    if not is_valid:
        raise ValueError(f'over must be "samples" or one count, such as mask.sum(), not {over!r}')


class SampleCheck:
    """Finds out, during the backward pass, whether a loss is a mean over samples.

    In such a mean, an element's share times the rank's samples is the same on every rank.
    """

    def __init__(self, group: Any, device: torch.device) -> None:
        self._exchange = Exchange(group, device)
        self._is_pending = False

    def start(self, loss: Tensor, samples: int) -> None:
        share = share_of_an_element(loss)
        # Every rank raises, and so none is left waiting.
        value, tolerance = (0.0, -1.0) if share is None else share
        self._exchange.start([value * samples, tolerance])
        self._is_pending = True

    def finish(self) -> None:
        if not self._is_pending:
            return
        self._is_pending = False
        values, tolerances = zip(*self._exchange.finish(), strict=True)
        if min(tolerances) < 0:
            raise ValueError(f"the balancer cannot tell what this loss is a mean over; {_ADVICE}")
        for rank, value in enumerate(values):
            if not math.isclose(value, values[0], rel_tol=max(tolerances)):
                ratio = value / values[0] if values[0] else math.inf
                raise ValueError(
                    f"this loss is not a mean over samples: an element of rank {rank} would count "
                    f"{ratio:.6g} times as much as one of rank 0; {_ADVICE}"
                )
