"""The ranks that split a batch, and those that must agree on the split."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


class Team:
    """The ranks of `group` split each batch. Without a process group, it is a single rank.

    Under model parallelism the job has several such groups. Their ranks of one number are a replica
    of the model, and must get the same samples, so all ranks of the job decide together.
    """

    def __init__(self, group: Any, is_model_parallel: bool) -> None:
        self.exists = dist.is_available() and dist.is_initialized()
        self.group, self.deciders = group, None if is_model_parallel else group
        self.rank = dist.get_rank(group) if self.exists else 0
        self.size = dist.get_world_size(group) if self.exists else 1
        if self.rank < 0:
            raise ValueError("this rank is not in the balancer's group")
        self._replicas: list[int] = self.gather(self.rank)

    def gather(self, own: object) -> list[Any]:
        """From each rank that decides."""
        if not self.exists:
            return [own]
        everyones = [None] * dist.get_world_size(self.deciders)
        dist.all_gather_object(everyones, own, self.deciders)
        return everyones

    def agree(self, own: object, what: str) -> None:
        first, *others = self.gather(own)
        for rank, other in enumerate(others, 1):
            if other != first:
                raise ValueError(f"the {what} differ: rank 0 has {first}, and rank {rank} {other}")

    def by_replica(self, gathered: Sequence[T], choose: Callable[[list[T]], T]) -> list[T]:
        """One value for each rank of the group, chosen among those of its replica."""
        values: list[list[T]] = [[] for _ in range(self.size)]
        for replica, value in zip(self._replicas, gathered, strict=True):
            values[replica].append(value)
        return [choose(each) for each in values]
