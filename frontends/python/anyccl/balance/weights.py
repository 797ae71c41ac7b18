"""The factor that makes the ranks' average loss the whole batch's mean."""

import math
from typing import Any, Literal, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from .exchange import Exchange
from .mean import Number, share_of_an_element
from .team import Team

Over: TypeAlias = Literal["samples"] | float | Tensor | None

_ADVICE = (
    "pass what the loss is a mean over, as in balancer.backward(loss, over=(labels != -100).sum()) "
    'for tokens, or over="samples" if each sample counts alike. With micro-batches or a framework, '
    "pass count=, a function of a batch that gives this number"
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
    """Finds out, during a step's last backward pass, whether its losses are means over samples.

    In such a mean, an element's share times the number of samples is the same in every pass.
    """

    def __init__(self, team: Team) -> None:
        self._team = team
        self._exchange: Exchange | None = None
        self._values: list[Number] = []
        self._tolerances: list[float] = []
        self._own: list[Number] | None = None

    def add(self, loss: Tensor, samples: int, is_first: bool, is_last: bool) -> None:
        if is_first:
            self._values, self._tolerances = [], []
        # Every rank raises, and so none is left waiting.
        value, tolerance = share_of_an_element(loss) or (0.0, math.inf)
        self._values.append(value * samples)
        self._tolerances.append(tolerance)
        if not is_last:
            return
        self._own = [*_extremes(self._values), max(self._tolerances)]
        if self._team.size > 1:
            self._exchange = self._exchange or Exchange(self._team.group, loss.device)
            self._exchange.start(self._own)

    def finish(self) -> None:
        own, self._own = self._own, None
        if own is None:
            return
        rows = [list(map(float, own))] if self._exchange is None else self._exchange.finish()
        tolerance, first = max(row[2] for row in rows), rows[0][0]
        if tolerance == math.inf:
            raise ValueError(f"the balancer cannot tell what this loss is a mean over; {_ADVICE}")
        for rank, row in enumerate(rows):
            for value in row[:2]:
                if not math.isclose(value, first, rel_tol=tolerance):
                    ratio = value / first if first else math.inf
                    raise ValueError(
                        f"this loss is not a mean over samples: an element of rank {rank} would "
                        f"count {ratio:.6g} times as much as one of rank 0; {_ADVICE}"
                    )


def _extremes(values: list[Number]) -> tuple[Number, Number]:
    """The least and the greatest, without reading a number that a GPU has yet to compute."""
    device = next((each.device for each in values if isinstance(each, Tensor)), None)
    if device is None:
        return min(values), max(values)
    tensors = [torch.as_tensor(each, dtype=torch.float64, device=device) for each in values]
    return torch.stack(tensors).aminmax()
