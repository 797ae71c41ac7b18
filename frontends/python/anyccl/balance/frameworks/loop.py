"""What all frameworks need: a balancer and its loader, in place of the program's own loader."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any, Literal, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from ..balancer import Balancer, Count
from ..step import Step
from ..team import Team

# The settings of a loader that do not concern which samples it takes.
_KEPT = """
    collate_fn num_workers pin_memory timeout worker_init_fn multiprocessing_context generator
    prefetch_factor persistent_workers in_order
""".split()  # noqa: SIM905


@dataclass
class Options:
    """The arguments of `enable`."""

    limit: int | None
    count: Count | Literal["samples"] | None
    lengths: Sequence[int] | None
    padded: bool
    lockstep: bool


class Loop:
    """A framework's training loop, with a balancer in it."""

    balancer: Balancer | None = None
    """It is made at the first step, when the framework has wrapped the model."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._loaded: dict[str, Any] | None = None
        self._has_new_loader = False

    def _adopt(self, loader: Any, ranks: int, accumulation: int, seed: int | None) -> None:
        """Takes over a loader, of which each of the `ranks` would take `accumulation` batches a step."""
        self._shuffle, self._seed = _order_of(loader, seed)
        self._original: DataLoader = loader
        self._samples = len(cast(Sized, loader.dataset))
        self._batch: int = loader.batch_size * ranks * accumulation
        whole, rest = divmod(self._samples, self._batch)
        self._steps_in_epoch = whole + (rest > 0 and not loader.drop_last)
        self._has_new_loader = True

    def _start(self, model: nn.Module, optimizer: torch.optim.Optimizer | None, ranks: int) -> None:
        if not self._has_new_loader:
            return
        if ranks != (dist.get_world_size() if dist.is_initialized() else 1):
            raise ValueError("the balancer needs the framework's ranks in torch.distributed")
        options, original, seed = self._options, self._original, self._seed
        if seed is None:
            own = (original.generator or torch.default_generator).initial_seed()
            seed = Team(None, is_model_parallel=False).gather(own % 2**62)[0]
        if self.balancer is not None and self._loaded is None:
            self._loaded = self.balancer.state_dict() | {"seed": seed}
        self._has_new_loader = False
        self.balancer = Balancer(
            self._samples,
            self._batch,
            limit=original.batch_size if options.limit is None else options.limit,
            accumulate=True,
            lengths=options.lengths,
            padded=options.padded,
            lockstep=options.lockstep,
            model=model,
            optimizer=optimizer,
            shuffle=self._shuffle,
            seed=seed,
            drop_last=original.drop_last,
        )
        kept = {name: getattr(original, name) for name in _KEPT}
        self._loader = DataLoader(original.dataset, batch_sampler=self.balancer.sampler, **kept)

    def _steps(self, epoch: int, position: int, count: Count | None = None) -> Iterator[Step]:
        """The rest of an epoch. The framework says where it is, so the two cannot drift apart."""
        assert self.balancer is not None
        if position >= min(self._samples, self._steps_in_epoch * self._batch):
            return iter(())
        present = self.balancer.state_dict()
        wanted = present | {"epoch": epoch, "position": position}
        loaded, self._loaded = self._loaded, None
        if loaded is not None:
            wanted |= {"shares": loaded["shares"], "seed": loaded["seed"]}
        if loaded is not None or wanted != present:
            self.balancer.load_state_dict(wanted)
        own = self._options.count
        if own is not None:
            count = None if isinstance(own, str) else own
        return self.balancer.steps(self._loader, count=count)

    def _weigh(self, loss: Tensor) -> Tensor:
        assert self.balancer is not None
        return self.balancer.weigh(
            loss, over="samples" if self._options.count == "samples" else None
        )

    def _state(self) -> dict[str, Any]:
        if self._loaded is not None or self.balancer is None:
            return self._loaded or {}
        return self.balancer.state_dict()

    def _load(self, state: Mapping[str, Any] | None) -> None:
        self._loaded = dict(state) if state else None


def _order_of(loader: Any, seed: int | None) -> tuple[bool, int | None]:
    """Whether the loader shuffles, and with which seed. `None` means that of rank 0's generator."""
    if type(loader) is not DataLoader:
        raise TypeError(f"the balancer needs a plain DataLoader, not {type(loader).__name__}")
    if isinstance(loader.dataset, IterableDataset) or loader.batch_size is None:
        raise ValueError(
            "the balancer chooses each rank's samples, so it needs a data set with indices, and a "
            "loader with a batch_size"
        )
    sampler = loader.sampler
    if type(sampler) is DistributedSampler:
        return sampler.shuffle, sampler.seed
    samples = len(cast(Sized, loader.dataset))
    if type(sampler) is SequentialSampler and len(sampler) == samples:
        return False, seed
    if type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == samples:
        return True, seed
    raise ValueError(
        f"the balancer takes each sample once, in order or shuffled, and cannot follow this "
        f"{type(sampler).__name__}. To group samples by length, pass lengths="
    )
