"""Joins the policy, the schedule and the clock to a training loop."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from . import passes
from .clock import Stopwatch
from .exchange import Exchange
from .policy import Policy
from .sampler import SHARD_ONCE, Sampler
from .schedule import Batch, Schedule
from .weights import Over, SampleCheck, check_over, weight_of_count

T = TypeVar("T")

# The first steps allocate memory and choose kernels, and DDP rebuilds its buckets in the second.
_WARM_UP = 2


class Balancer:
    """Splits each batch among the ranks of a group, all of which make one and step together.

    Without a process group it is a single rank, and gives the batches that the ranks would share.
    """

    shares: list[int]
    """How many samples each rank has in the present step."""
    seconds: list[float]
    """For how long each rank was busy in a recent step. Empty at first."""

    def __init__(
        self,
        samples: int,
        batch: int,
        *,
        limit: int | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        """`batch` counts the samples of all ranks, and `limit` is the most that this one can hold.

        The steps of an `optimizer` count as busy time, so it must not communicate.
        """
        self._group, self._optimizer = group, optimizer
        self._has_peers = dist.is_available() and dist.is_initialized()
        self._rank = dist.get_rank(group) if self._has_peers else 0
        self._data = {"samples": samples, "shuffle": shuffle, "seed": seed}
        self._batch, self._drop_last = batch, drop_last
        self._agree({**self._data, "batch": batch, "drop_last": drop_last}, "arguments")
        self._limits: list[int] = self._gather(batch if limit is None else limit)
        if min(self._limits) < 1:
            raise ValueError(f"the batch and each limit must be at least 1, not {self._limits}")

        self._is_shared, self._is_stepping = len(self._limits) > 1, False
        self.sampler = Sampler(self)
        self.seconds = []
        self._device = torch.device("cpu")
        self._watch = Stopwatch(self._device)
        self._exchange: Exchange | None = None
        self._measured: deque[tuple[list[int], Stopwatch]] = deque()
        self._exchanged: list[int] | None = None
        self._current: Batch | None = None
        self._is_weighed = False
        # The present step's, if it is not by samples.
        self._weight: Tensor | None = None
        self._check: SampleCheck | None = None
        self._steps = 0
        self._restart([])

    @property
    def epoch(self) -> int:
        """How many epochs are complete."""
        return self._schedule.epoch

    @property
    def weight(self) -> float:
        """What `backward` multiplies by, so that the ranks' average is the whole batch's mean."""
        if self._weight is not None:
            return self._weight.item()
        return self.shares[self._rank] * len(self.shares) / sum(self.shares)

    def __iter__(self) -> Iterator[list[int]]:
        """`steps` for a program without a loader: it gives the numbers of this rank's samples."""
        return self.steps(self.sampler)

    def steps(self, loader: Iterable[T]) -> Iterator[T]:
        """The rest of this epoch, from a loader that takes its batches from `sampler` in order."""
        self.sampler.check_loader(loader)
        with ExitStack() as hooks:
            self._is_stepping = True
            hooks.callback(setattr, self, "_is_stepping", False)
            batches = iter(loader)
            if self._optimizer is not None:
                before = self._optimizer.register_step_pre_hook(lambda *_: self._watch.start())
                after = self._optimizer.register_step_post_hook(lambda *_: self._watch.stop())
                hooks.callback(before.remove)
                hooks.callback(after.remove)
            while True:
                passes_before = passes.count() if self._is_shared else None
                self._watch = Stopwatch(self._device)
                self._watch.start()
                try:
                    batch = next(batches)
                except StopIteration:
                    if self.sampler.is_exhausted and (left := len(self._schedule.drawn)):
                        raise RuntimeError(
                            f"the loader has drawn {left} batches that it has not given (to stop "
                            f"early, use break). {SHARD_ONCE}"
                        ) from None
                    return
                if not self._schedule.drawn:
                    raise RuntimeError("the loader must have batch_sampler=balancer.sampler")
                self._current = self._schedule.drawn[0]
                self.shares = self._current.shares
                self._is_weighed, self._weight = False, None
                self._watch.catch_up()
                yield batch
                self._end_step(passes_before)

    def backward(self, loss: Tensor, *, over: Over = None) -> None:
        """Takes the place of `loss.backward()`, for this rank's mean loss. See `weigh`."""
        self.weigh(loss, over=over).backward()

    def weigh(self, loss: Tensor, *, over: Over = None) -> Tensor:
        """What to give a framework's `backward`, once in each step, for this rank's mean loss.

        `over` is what the loss is a mean over: this rank's count, such as of its tokens, or
        "samples". Without it, the backward pass raises unless the loss's graph shows a mean over
        samples. All ranks must choose the same of the three.
        """
        batch = self._current
        if batch is None or self._is_weighed:
            raise RuntimeError("call backward or weigh once in each step of the balancer")
        check_over(over)
        self._device, self._is_weighed = loss.device, True
        if self._is_shared and over is None:
            self._check = self._check or SampleCheck(self._group, loss.device)
            self._check.start(loss, self.shares[self._rank])
        elif self._is_shared and over is not None and not isinstance(over, str):
            with self.paused():
                self._weight = weight_of_count(over, loss.device, self._group)
        weighted = loss * (self.weight if self._weight is None else self._weight.to(loss.dtype))
        engine = torch.autograd.Variable._execution_engine

        def end_pass() -> None:
            # It is the first of the pass's final callbacks. A later one is DDP's wait for the
            # other ranks.
            if self._current is batch:
                self._watch.stop()
                engine.queue_callback(self._count_batch)

        weighted.register_hook(lambda _: engine.queue_callback(end_pass))
        return weighted

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keeps a wait for other ranks out of this rank's time, if it comes before `backward`."""
        was_running = self._watch.is_running()
        self._watch.stop()
        try:
            yield
        finally:
            if was_running:
                self._watch.start()

    def state_dict(self) -> dict[str, Any]:
        """The same on every rank. A batch counts as done from its `backward` on."""
        place = {"epoch": self.epoch, "position": self._schedule.position}
        return {**self._data, **place, "shares": self._policy.shares}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a state, even one of other ranks or another batch size. All ranks call it."""
        self._agree(dict(state), "states")
        if state["samples"] != self._data["samples"]:
            raise ValueError(
                f"the state is of {state['samples']} samples, not {self._data['samples']}"
            )
        shares = state["shares"] if len(state["shares"]) == len(self._limits) else []
        self._restart(shares, state["epoch"], state["position"])
        self._data = {name: state[name] for name in self._data}

    def _restart(self, shares: list[int], epoch: int = 0, position: int = 0) -> None:
        policy = Policy(self._batch, self._limits, shares)
        schedule = Schedule(self._data["samples"], self._batch, policy.shares, self._drop_last)
        schedule.resume(epoch, position)
        self._policy, self._schedule, self.shares = policy, schedule, policy.shares
        self._measured.clear()
        if self._exchange is not None and self._exchanged is not None:
            self._exchange.finish()
        self._exchanged = None

    def _count_batch(self) -> None:
        if self._check is not None:
            self._check.finish()
        self._schedule.advance()
        self._current = None

    def _end_step(self, passes_before: int | None) -> None:
        self._watch.stop()
        if self._current is not None:
            if passes_before is not None and passes.count() != passes_before:
                raise RuntimeError(
                    "a backward pass has gone round the balancer, which can then neither weigh nor "
                    "time it; write balancer.backward(loss), or give a framework the weighed loss, "
                    "as in accelerator.backward(balancer.weigh(loss)) or "
                    "scaler.scale(balancer.weigh(loss)).backward()"
                )
            # The loop has skipped this batch.
            self._count_batch()
            self._watch = Stopwatch(self._device)
        self._steps += 1
        if self._steps > _WARM_UP and self._has_peers:
            self._measured.append((self.shares, self._watch))
            self._rebalance()

    def _rebalance(self) -> None:
        self._exchange = self._exchange or Exchange(self._group, self._device)
        if self._exchanged is not None:
            seconds, depths = zip(*self._exchange.finish(), strict=True)
            self.seconds = list(seconds)
            if self._policy.observe(self._exchanged, seconds):
                self._schedule.change(self._policy.shares, ahead=int(max(depths)) - 1)
            self._exchanged = None
        # A GPU is still at work on the latest step.
        if len(self._measured) > 1:
            self._exchanged, watch = self._measured.popleft()
            self._exchange.start([watch.seconds(), self._schedule.depth])

    def _gather(self, own: object) -> list[Any]:
        if not self._has_peers:
            return [own]
        everyones = [None] * dist.get_world_size(self._group)
        dist.all_gather_object(everyones, own, self._group)
        return everyones

    def _agree(self, own: object, what: str) -> None:
        first, *others = self._gather(own)
        for rank, other in enumerate(others, 1):
            if other != first:
                raise ValueError(f"the {what} differ: rank 0 has {first}, and rank {rank} {other}")
