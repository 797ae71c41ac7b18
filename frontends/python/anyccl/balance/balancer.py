"""Joins the policy, the schedule and the clock to a training loop."""

import statistics
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import passes, waits
from .clock import Stopwatch
from .dealer import Dealer
from .exchange import Exchange
from .feedback import Feedback, Measurement
from .models import Model
from .policy import Policy
from .sampler import Sampler
from .schedule import Schedule
from .step import Step
from .team import Team
from .weights import Over, SampleCheck

Count = Callable[[Any], float | Tensor]

# Where lengths differ, shares of work can be finer than a sample. The policy deals in such parts.
_PARTS_OF_A_SAMPLE = 16


class Balancer:
    """Splits each batch among the ranks of a group, all of which make one and step together.

    Without a process group it is a single rank, and gives the batches that the ranks would share.
    """

    shares: list[int]
    """How many samples each rank has in the present step."""

    # All that depends on the ranks, and is made anew when they change.
    _team: Team
    _model: Model
    _dealer: Dealer
    _policy: Policy
    _schedule: Schedule
    _feedback: Feedback
    _step: Step | None
    # Why the ranks cannot step together, until they load one state.
    _disagreement: str

    def __init__(
        self,
        samples: int,
        batch: int,
        *,
        limit: int | None = None,
        accumulate: bool = False,
        lengths: Sequence[int] | None = None,
        padded: bool = True,
        model: nn.Module | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        group: dist.ProcessGroup | None = None,
        model_parallel: bool = False,
        lockstep: bool = False,
    ) -> None:
        """`batch` counts the samples of all ranks, and `limit` is the most that this one can hold.

        With `accumulate`, a share may exceed the limit, and a step is a series of micro-batches.
        Each rank has as few as it needs if `model` is under DDP, unless `lockstep` is set.

        With each sample's tokens in `lengths`, work is counted in tokens. `padded` says whether a
        micro-batch is padded to its longest sample.

        The steps of an `optimizer` count as busy time. `model_parallel` says that the ranks outside
        `group` hold other parts of the model, which a `model` of DTensors shows by itself.
        """
        self._data = {"samples": samples, "shuffle": shuffle, "seed": seed}
        self._batch, self._drop_last, self._accumulates = batch, drop_last, accumulate
        self._limit = batch if limit is None else limit
        self._lengths = None if lengths is None else _checked(lengths, samples)
        self._is_padded, self._wants_lockstep = padded, lockstep
        self._is_model_parallel, self._optimizer = model_parallel, optimizer
        self._has_model = model is not None
        self.sampler = Sampler(self)
        self._device = torch.device("cpu")
        self._watch = Stopwatch(self._device)
        self._loop: ExitStack | None = None
        self._meet(group, model, speed=None, place=(0, 0))

    @property
    def epoch(self) -> int:
        """How many epochs are complete."""
        return self._schedule.epoch

    @property
    def seconds(self) -> list[float]:
        """For how long each rank was busy in a recent step. Empty at first."""
        return self._feedback.seconds

    @property
    def weight(self) -> float:
        """What `backward` multiplies by, so that the ranks' average is the whole batch's mean."""
        if self._step is not None:
            return self._step.weight
        return self.shares[self._team.rank] * len(self.shares) / sum(self.shares)

    def __iter__(self) -> Iterator[Any]:
        """`steps` for a program without a loader: it gives the numbers of this rank's samples."""
        return self.steps(self.sampler)

    def steps(self, loader: Iterable[Any], *, count: Count | None = None) -> Iterator[Any]:
        """The rest of this epoch, from a loader that takes its batches from `sampler` in order.

        With `accumulate`, it gives a `Step` of the loader's batches at a time. `count` says of one
        of them what its loss is a mean over, in place of `over`.
        """
        if self._disagreement:
            raise RuntimeError(self._disagreement)
        self.sampler.check_loader(loader)
        self._end_loop()
        with ExitStack() as loop:
            self._begin_loop(loop)
            batches = iter(loader)
            while self._loop is loop:
                passes_before = passes.count() if self._team.size > 1 else None
                self._watch = Stopwatch(self._device)
                self._watch.start()
                items = self.sampler.take(batches)
                if not items:
                    return
                batch = self._schedule.drawn[0]
                step = Step(items, batch, self._team, self._model)
                self._step, self._is_counted, self.shares = step, False, batch.sizes
                if count is not None:
                    step.start_counting(count, self._count_exchange())
                self._watch.catch_up()
                yield step if self._accumulates else items[0]
                if self._loop is loop:
                    self._end_step(step, passes_before)

    def backward(self, loss: Tensor, *, over: Over = None) -> None:
        """Takes the place of `loss.backward()`, for this rank's mean loss. See `weigh`."""
        self.weigh(loss, over=over).backward()

    def weigh(self, loss: Tensor, *, over: Over = None) -> Tensor:
        """What to give a framework's `backward`, for the mean loss of a share or a micro-batch.

        `over` is what the loss is a mean over: this rank's count, such as of its tokens, or
        "samples". Without it or the steps' `count`, the backward pass raises unless the loss's
        graph shows a mean over samples. All ranks must choose the same.
        """
        step = self._step
        if step is None or self._is_counted:
            raise RuntimeError("call backward or weigh once in each step of the balancer")
        self._device = loss.device
        weighted, is_last = step.weigh(loss, over, self._check), step.is_last
        engine = torch.autograd.Variable._execution_engine

        def end_pass() -> None:
            # It is the first of the pass's final callbacks. A later one is DDP's wait for the
            # other ranks.
            if not is_last:
                engine.queue_callback(step.mark_gradient)
            elif self._step is step and not self._is_counted:
                self._watch.stop()
                engine.queue_callback(self._count_batch)

        weighted.register_hook(lambda _: engine.queue_callback(end_pass))
        return weighted

    def paused(self) -> AbstractContextManager[None]:
        """Keeps a wait outside torch.distributed out of this rank's time."""
        return self._watch.paused()

    def regroup(
        self, group: dist.ProcessGroup | None = None, *, model: nn.Module | None = None
    ) -> None:
        """Goes on with other ranks, from the first step whose backward pass has not succeeded.

        All ranks of the new group call it, but for those that join, which make a balancer instead.
        If they are not at the same step, all must then load one state. The old group is not used.
        """
        if self._has_model and model is None:
            raise ValueError("pass the model too, as it is wrapped for the new group")
        speeds = self._policy.shares
        speed = speeds[self._team.rank] / statistics.mean(speeds)
        self._meet(group, model, speed, (self.epoch, self._schedule.position))

    def state_dict(self) -> dict[str, Any]:
        """The same on every rank. A batch counts as done from its last `backward` on."""
        place = {"epoch": self.epoch, "position": self._schedule.position}
        return {**self._data, **place, "shares": self._policy.shares}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a state, even one of other ranks or another batch size. All ranks call it."""
        self._team.agree(dict(state), "states")
        if state["samples"] != self._data["samples"]:
            raise ValueError(
                f"the state is of {state['samples']} samples, not {self._data['samples']}"
            )
        self._feedback.finish()
        fits = len(state["shares"]) == self._team.size
        self._restart(
            state["shares"] if fits else self._policy.shares, state["epoch"], state["position"]
        )
        self._data = {name: state[name] for name in self._data}
        self._disagreement = ""

    def _meet(
        self, group: Any, module: nn.Module | None, speed: float | None, place: tuple[int, int]
    ) -> None:
        """A new rank and one that regroups make the same calls here."""
        model = Model(module)
        team = Team(group, model.reaches_beyond(group) or self._is_model_parallel)
        lockstep = model.needs_lockstep or self._wants_lockstep or self._is_model_parallel
        arguments = {"samples": self._data["samples"], "batch": self._batch, "ranks": team.size}
        arguments |= {"drop_last": self._drop_last, "accumulate": self._accumulates}
        if self._accumulates:
            arguments["lockstep"] = lockstep
        if self._lengths is not None:
            arguments["checksum of lengths"] = zlib.crc32(repr(self._lengths).encode())
            arguments["padded"] = self._is_padded
        team.agree(arguments, "arguments")
        own = self._limit, speed, place, self._data
        limits, speeds, places, data = zip(*team.gather(own), strict=True)
        if min(limits) < 1:
            raise ValueError(f"the batch and each limit must be at least 1, not {list(limits)}")
        # One that joins may learn the order of the samples from the state.
        if not any(speeds):
            team.agree(self._data, "arguments")
        self._disagreement = ""
        if len(set(places)) > 1 or any(each != data[0] for each in data):
            self._disagreement = (
                f"the ranks differ in their seeds or in their epochs and positions {list(places)}; "
                "call load_state_dict on all of them with one rank's state"
            )
        self._team, self._model = team, model
        least = team.by_replica(limits, min)
        self._dealer = Dealer(least, self._accumulates, lockstep, self._lengths, self._is_padded)
        self._restart(team.by_replica([each or 1.0 for each in speeds], min), *place)

    def _restart(self, speeds: Sequence[float], epoch: int, position: int) -> None:
        limits = [self._batch] * self._team.size if self._accumulates else self._dealer.limits
        if not len(limits) <= self._batch <= sum(limits):
            raise ValueError(
                f"a batch of {self._batch} cannot give each of {len(limits)} ranks at least one "
                f"sample and at most its limit, which are {list(limits)}. With accumulate=True, a "
                "share may be above the limit"
            )
        if self._lengths is None:
            policy = Policy(self._batch, limits, speeds)
        else:
            parts = self._batch * _PARTS_OF_A_SAMPLE
            policy = Policy(parts, [parts] * len(limits), speeds)
        samples = self._data["samples"]
        schedule = Schedule(samples, self._batch, self._drop_last, self._dealer, policy.shares)
        schedule.resume(epoch, position)
        self._end_loop()
        self._policy, self._schedule = policy, schedule
        self.shares = Policy(self._batch, limits, speeds).shares
        self._feedback = Feedback(self._team, policy, schedule)
        self._check = SampleCheck(self._team)
        self._counts: Exchange | None = None
        self._step = None
        self._is_counted = False

    def _begin_loop(self, loop: ExitStack) -> None:
        self._loop = loop
        loop.callback(setattr, self, "_loop", None)
        if self._team.exists:
            loop.enter_context(waits.left_out(lambda: self._watch, self._check_collective))
        if self._optimizer is not None:
            before = self._optimizer.register_step_pre_hook(lambda *_: self._time_optimizer())
            after = self._optimizer.register_step_post_hook(lambda *_: self._watch.stop())
            loop.callback(before.remove)
            loop.callback(after.remove)

    def _time_optimizer(self) -> None:
        # A sharded model's ranks meet just before and after the optimizer's step, so no share of
        # the batch makes up for a slow one.
        if not self._model.is_sharded:
            self._watch.start()

    def _check_collective(self) -> None:
        is_free = self._team.size > 1 and not self._dealer.in_lockstep
        if is_free and self._step is not None and self._step.is_accumulating:
            raise RuntimeError(
                "the program communicates in a micro-batch that is not its step's last, where "
                "other ranks may have none. Communicate once in a step, or pass lockstep=True to "
                "give all ranks as many micro-batches"
            )

    def _end_loop(self) -> None:
        """A loop that was left by an error may be referred to for long after."""
        if self._loop is not None:
            self._loop.close()

    def _count_exchange(self) -> Exchange | None:
        if self._team.size > 1 and self._counts is None:
            self._counts = Exchange(self._team.group, self._device)
        return self._counts

    def _count_batch(self) -> None:
        self._check.finish()
        self._schedule.advance()
        self._is_counted = True

    def _end_step(self, step: Step, passes_before: int | None) -> None:
        self._watch.stop()
        is_typical = self._is_counted and sum(self.shares) == self._batch
        if not self._is_counted:
            if 0 < step.weighed < len(step):
                raise RuntimeError("the step has ended before its last micro-batch")
            if passes_before is not None and passes.count() != passes_before:
                raise RuntimeError(
                    "a backward pass has gone round the balancer, which can then neither weigh nor "
                    "time it; write balancer.backward(loss), or give a framework the weighed loss, "
                    "as in accelerator.backward(balancer.weigh(loss)) or "
                    "scaler.scale(balancer.weigh(loss)).backward()"
                )
            # The loop has skipped this batch.
            step.finish_counting()
            self._count_batch()
        work = self._dealer.work(step.batch.shares[self._team.rank]) if is_typical else 0
        self._feedback.add(Measurement(self._watch, step.batch.speeds, work), self._device)


def _checked(lengths: Sequence[int], samples: int) -> list[int]:
    plain = [int(each) for each in lengths]
    if len(plain) != samples or min(plain, default=0) < 0:
        raise ValueError(f"lengths must be a number of tokens for each of the {samples} samples")
    return [max(1, each) for each in plain]
