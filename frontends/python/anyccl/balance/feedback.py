"""Brings every rank's times to the policy, and its decisions to the schedule."""

from collections import deque
from typing import NamedTuple

import torch

from .clock import Stopwatch
from .exchange import Exchange
from .policy import Policy
from .schedule import Schedule
from .team import Team

# The first steps allocate memory and choose kernels, and DDP rebuilds its buckets in the second.
_WARM_UP = 2


class Measurement(NamedTuple):
    watch: Stopwatch
    speeds: list[int]
    """What the step's batch was cut by."""
    work: int
    """This rank's, or 0 if the step says nothing of its speed."""


class Feedback:
    def __init__(self, team: Team, policy: Policy, schedule: Schedule) -> None:
        self._team, self._policy, self._schedule = team, policy, schedule
        self.seconds: list[float] = []
        self._steps = 0
        self._measured: deque[Measurement] = deque()
        self._exchange: Exchange | None = None
        self._exchanged: list[int] | None = None

    def add(self, step: Measurement, device: torch.device) -> None:
        """All ranks call it after each step."""
        self._steps += 1
        if self._steps <= _WARM_UP or not self._team.exists:
            return
        self._measured.append(step)
        self.finish()
        # A GPU is still at work on the latest step.
        if len(self._measured) > 1:
            watch, speeds, work = self._measured.popleft()
            seconds = watch.seconds()
            # What the rank would have taken, had the batch been divisible exactly as intended.
            intended = seconds * speeds[self._team.rank] / work if work else 0
            self._exchange = self._exchange or Exchange(self._team.deciders, device)
            self._exchange.start([seconds, intended, self._schedule.depth])
            self._exchanged = speeds

    def finish(self) -> None:
        """Reads the times that are under way."""
        speeds, self._exchanged = self._exchanged, None
        if self._exchange is None or speeds is None:
            return
        seconds, intended, depths = zip(*self._exchange.finish(), strict=True)
        # A replica is as slow as the slowest of its ranks.
        self.seconds = self._team.by_replica(seconds, max)
        if self._policy.observe(speeds, self._team.by_replica(intended, max)):
            self._schedule.change(self._policy.shares, ahead=int(max(depths)) - 1)
