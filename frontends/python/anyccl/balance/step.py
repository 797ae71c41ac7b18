"""One step of one rank: its micro-batches, and what the loss of each counts for."""

from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

from .exchange import Exchange
from .models import Model
from .schedule import Batch
from .team import Team
from .weights import Over, SampleCheck, check_over, weight_of_count

T = TypeVar("T")


class Step(Generic[T]):
    """This rank's micro-batches of one batch. Each needs a forward and a backward pass, in turn."""

    def __init__(self, items: Sequence[T], batch: Batch, team: Team, model: Model) -> None:
        self.items, self._team, self._model = items, team, model
        self.batch = batch
        self.sizes = [len(part) for part in batch.shares[team.rank]]
        """The samples of each micro-batch. One of none repeats a sample, at weight 0."""
        self._total: float = sum(batch.sizes)
        # What each micro-batch's loss is a mean over, if it was counted beforehand.
        self._counts: list[float] | None = None
        self._exchange: Exchange | None = None
        self._weight: Tensor | None = None
        self._index = 0
        self._is_open = False
        self._is_gradient_intact: Callable[[], bool] = lambda: True
        self.weighed = 0
        """How many of its losses have been weighed."""

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[T]:
        for index, item in enumerate(self.items):
            if self.weighed != index:
                raise RuntimeError("call backward or weigh once for each micro-batch of a step")
            self._index, self._is_open = index, True
            try:
                with self._model.micro_batch(self.is_last):
                    yield item
            finally:
                self._is_open = False

    @property
    def is_last(self) -> bool:
        """Whether the present micro-batch completes the gradient."""
        return self._index == len(self) - 1

    @property
    def is_accumulating(self) -> bool:
        """Whether the program is in a micro-batch that others follow."""
        return self._is_open and not self.is_last

    @property
    def weight(self) -> float:
        if self._weight is not None:
            return self._weight.item()
        self.finish_counting()
        own = (self.sizes if self._counts is None else self._counts)[self._index]
        return own * self._team.size / self._total if own else 0.0

    def start_counting(self, count: Callable[[T], float | Tensor], over: Exchange | None) -> None:
        """The other ranks' counts arrive during the first forward pass."""
        self._counts = []
        for item, size in zip(self.items, self.sizes, strict=True):
            check_over(own := count(item))
            self._counts.append(float(own) if size else 0.0)
        self._total, self._exchange = sum(self._counts), over
        if over is not None:
            over.start([self._total])

    def finish_counting(self) -> None:
        exchange, self._exchange = self._exchange, None
        if exchange is not None:
            self._total = sum(row[0] for row in exchange.finish())

    def mark_gradient(self) -> None:
        """To be called as the pass of a micro-batch ends."""
        self._is_gradient_intact = self._model.gradient_mark()

    def weigh(self, loss: Tensor, over: Over, check: SampleCheck) -> Tensor:
        if self.weighed != self._index:
            raise RuntimeError(
                "call backward or weigh once in each step of the balancer, or with accumulate=True "
                "once in each turn of `for micro_batch in step:`"
            )
        if not self._is_gradient_intact():
            raise RuntimeError(
                "the gradients were zeroed, clipped or replaced between two micro-batches of one "
                "step; do that only after the last backward pass"
            )
        check_over(over)
        size = self.sizes[self._index]
        if self._counts is not None:
            if over is not None:
                raise ValueError("the steps have a count already, so leave out over")
        elif over is None:
            if self._team.size > 1 or len(self) > 1:
                # A repeated sample is one too.
                check.add(loss, max(size, 1), self._index == 0, self.is_last)
        elif not isinstance(over, str):
            if any(len(share) > 1 for share in self.batch.shares):
                raise ValueError(
                    "with micro-batches, all counts must be known before the first backward pass; "
                    "leave out over, and write balancer.steps(loader, count=function)"
                )
            if self._team.size > 1:
                self._weight = weight_of_count(over if size else 0, loss.device, self._team.group)
        self.weighed += 1
        # A mean over nothing is not a number, and would spoil a sum of the losses.
        if self._weight is not None:
            return torch.where(self._weight == 0, 0, loss * self._weight.to(loss.dtype))
        return loss * weight if (weight := self.weight) else loss.nan_to_num() * 0
