"""Gives a loader this rank's samples, and refuses the uses that would lose some."""

from collections.abc import Iterable, Iterator, Sized
from typing import TYPE_CHECKING

import torch

from . import passes

if TYPE_CHECKING:
    from .balancer import Balancer

SHARD_ONCE = (
    "balancer.sampler gives each rank its own samples already, so a loader must pass on all of its "
    "batches; with Accelerate, leave the loader out of accelerator.prepare, and move each batch to "
    "accelerator.device yourself"
)


class Sampler:
    """A `batch_sampler` for a `DataLoader`: this rank's share of each batch left in the epoch."""

    def __init__(self, balancer: "Balancer") -> None:
        self._balancer = balancer
        # Whether the latest pass over it has reached the epoch's end.
        self.is_exhausted = False

    def __len__(self) -> int:
        return len(self._balancer._schedule)

    def __iter__(self) -> Iterator[list[int]]:
        balancer, data = self._balancer, self._balancer._data
        if data["shuffle"]:
            generator = torch.Generator().manual_seed(data["seed"] + balancer.epoch)
            order = torch.randperm(data["samples"], generator=generator, device="cpu")
        else:
            order = torch.arange(data["samples"], device="cpu")
        self.is_exhausted, before = False, None
        for batch in balancer._schedule.draw():
            # A loader may draw ahead before the steps begin, but nothing may train meanwhile.
            if balancer._is_shared and not balancer._is_stepping:
                before = passes.count()
            yield order[batch.of(balancer._rank)].tolist()
            if before is not None and not balancer._is_stepping and passes.count() != before:
                raise RuntimeError(
                    "the program trains on balancer.sampler outside the balancer's steps; write "
                    "`for batch in balancer.steps(loader):`, and in it balancer.backward(loss)"
                )
            before = None
        self.is_exhausted = True

    @property
    def batch_size(self) -> int:
        """It has none. A framework asks for it when it is about to shard the batches again."""
        if self._balancer._is_shared:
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
