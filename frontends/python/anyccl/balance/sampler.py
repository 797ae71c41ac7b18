"""Gives a loader this rank's samples, and refuses the uses that would lose some."""

import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import TYPE_CHECKING, TypeVar

import torch

from . import passes

if TYPE_CHECKING:
    from .balancer import Balancer

T = TypeVar("T")

SHARD_ONCE = (
    "balancer.sampler gives each rank its own samples already, so a loader must pass on all of its "
    "batches; with Accelerate, leave the loader out of accelerator.prepare, and move each batch to "
    "accelerator.device yourself"
)


class Sampler:
    """A `batch_sampler` for a `DataLoader`: this rank's micro-batches for the rest of the epoch."""

    def __init__(self, balancer: "Balancer") -> None:
        self._balancer = balancer
        # Of the latest pass over it: whether it has reached the epoch's end, and how many of its
        # micro-batches the loader holds.
        self._is_exhausted, self._held = False, 0

    def __len__(self) -> int:
        """The steps that are left. How many micro-batches they will have is not known yet."""
        return len(self._balancer._schedule)

    def __iter__(self) -> Iterator[list[int]]:
        balancer, data = self._balancer, self._balancer._data
        if data["shuffle"]:
            generator = torch.Generator().manual_seed(data["seed"] + balancer.epoch)
            order = torch.randperm(data["samples"], generator=generator, device="cpu")
        else:
            order = torch.arange(data["samples"], device="cpu")
        self._is_exhausted, self._held = False, 0
        for batch in balancer._schedule.draw(lambda places: order[places].tolist()):
            for samples in batch.samples(balancer._team.rank):
                # A loader may draw ahead before the steps begin, but nothing may train meanwhile.
                is_early = balancer._team.size > 1 and balancer._loop is None
                before = passes.count() if is_early else None
                self._held += 1
                yield samples
                if is_early and balancer._loop is None and passes.count() != before:
                    raise RuntimeError(
                        "the program trains on balancer.sampler outside the balancer's steps; "
                        "write `for batch in balancer.steps(loader):`, and in it "
                        "balancer.backward(loss)"
                    )
        self._is_exhausted = True

    def take(self, batches: Iterator[T]) -> list[T]:
        """What the loader makes of the next step's micro-batches. Empty at the epoch's end."""
        schedule = self._balancer._schedule
        items, wanted = list(itertools.islice(batches, 1)), 1
        if items:
            if not schedule.drawn:
                raise RuntimeError("the loader must have batch_sampler=balancer.sampler")
            wanted = len(schedule.drawn[0].shares[self._balancer._team.rank])
            items += itertools.islice(batches, wanted - 1)
        if len(items) < wanted and (items or (self._is_exhausted and schedule.drawn)):
            raise RuntimeError(
                f"the loader has drawn {len(schedule.drawn)} batches that it has not given (to "
                f"stop early, use break). {SHARD_ONCE}"
            )
        self._held -= len(items)
        # With other shares, each micro-batch that the loader holds may be a step of its own.
        schedule.depth = max(schedule.depth, 1 + self._held)
        return items

    @property
    def batch_size(self) -> int:
        """It has none. A framework asks for it when it is about to shard the batches again."""
        if self._balancer._team.size > 1:
            raise RuntimeError(SHARD_ONCE)
        raise AttributeError("the balancer's batches have no fixed size")

    def check_loader(self, loader: Iterable[object]) -> None:
        """The steps count on getting each batch that is drawn, in order."""
        if not getattr(loader, "in_order", True):
            raise RuntimeError("the loader must keep its batches in order; remove in_order=False")
        is_loader = hasattr(loader, "batch_sampler")
        if is_loader and isinstance(loader, Sized) and len(loader) != len(self):
            raise RuntimeError(
                f"the loader has {len(loader)} batches, not {len(self)}, and must have "
                f"batch_sampler=balancer.sampler. {SHARD_ONCE}"
            )
