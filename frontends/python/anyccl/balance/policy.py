"""Decides the shares. It has no clock and no I/O, so ranks that see the same times agree."""

import heapq
import itertools
import math
import statistics
from collections import deque
from collections.abc import Sequence

# How many steps to look back on, and the part of a step's time that new shares must then save,
# beyond what noise explains. A large change is followed at once, a small one when it has lasted.
_EVIDENCE = ((7, 0.05), (21, 0.02), (63, 0.01))
# A change of speed is first known from few steps. After this many more, the shares are corrected.
_CORRECTIONS = (6, 21, 63)
_SMALLEST_CORRECTION = 0.01


def split(total: int, costs: Sequence[float], limits: Sequence[int]) -> list[int]:
    """The shares of `total`, from 1 to each rank's limit, whose slowest rank ends soonest.

    A cost is a rank's time for one sample.
    """
    if not len(costs) <= total <= sum(limits):
        raise ValueError(
            f"a batch of {total} cannot give each of {len(costs)} ranks at least one sample and "
            f"at most its limit, which are {list(limits)}"
        )

    def within(time: float) -> list[int]:
        return [max(1, min(limit, int(time / c))) for c, limit in zip(costs, limits, strict=True)]

    low, high = 0.0, total * max(costs)
    while high - low > min(costs) and low < (middle := (low + high) / 2) < high:
        low, high = (middle, high) if sum(within(middle)) <= total else (low, middle)
    shares = within(low)
    ends = [((share + 1) * costs[rank], rank) for rank, share in enumerate(shares)]
    heapq.heapify(ends)
    for _ in range(total - sum(shares)):
        while shares[(rank := heapq.heappop(ends)[1])] == limits[rank]:
            pass
        shares[rank] += 1
        heapq.heappush(ends, ((shares[rank] + 1) * costs[rank], rank))
    return shares


class Policy:
    """Changes the shares when a rank is slower than its noise explains, and at no other time but
    for a few corrections after that. So noise alone cannot keep them moving.

    Only steps since the last change count, so a cost that does not grow with the share does no harm.
    """

    def __init__(self, batch: int, limits: Sequence[int], shares: Sequence[float] = ()) -> None:
        self._batch, self._limits = batch, limits
        costs = [1 / share for share in shares] or [1.0] * len(limits)
        self.shares = split(batch, costs, limits)
        # For each rank. The older ones still tell of its noise.
        self._costs: list[deque[float]] = [deque(maxlen=_EVIDENCE[-1][0]) for _ in limits]
        self._since_change = 0
        self._is_correcting = False
        # In standard errors of a median: what noise reaches on any rank in about 1 of 10,000 looks.
        self._margin = 1.25 * math.sqrt(2 * math.log(1000 * len(limits)))

    def observe(self, shares: Sequence[int], seconds: Sequence[float]) -> bool:
        """Takes each rank's busy time in a step, and says whether `self.shares` have changed."""
        if list(shares) != self.shares or not all(0 < each < math.inf for each in seconds):
            return False
        for costs, busy, share in zip(self._costs, seconds, shares, strict=True):
            costs.append(busy / share)
        self._since_change += 1
        seen = self._since_change
        for steps, threshold in _EVIDENCE:
            if seen >= steps and seen % (steps // 7) == 0 and self._try(steps, threshold, True):
                self._since_change, self._is_correcting = 0, True
                return True
        is_due = self._is_correcting and seen in _CORRECTIONS
        return is_due and self._try(seen, _SMALLEST_CORRECTION, False)

    def _try(self, steps: int, threshold: float, doubts: bool) -> bool:
        """Adopts the best shares for the last steps, if they save enough."""
        costs = [statistics.median(list(each)[-steps:]) for each in self._costs]
        best = split(self._batch, costs, self._limits)
        to_beat = _time(best, costs) / (1 - threshold)
        for share, cost, history in zip(self.shares, costs, self._costs, strict=True):
            if share * cost <= to_beat:
                continue
            doubt = self._margin * _noise(history) / math.sqrt(steps) if doubts else 0
            if math.log(share * cost / to_beat) > doubt:
                self.shares = best
                return True
        return False


def _noise(costs: Sequence[float]) -> float:
    """Their relative standard deviation, from neighbours, so that a change of speed adds little."""
    return 1.05 * statistics.median(abs(math.log(a / b)) for a, b in itertools.pairwise(costs))


def _time(shares: Sequence[int], costs: Sequence[float]) -> float:
    return max(share * cost for share, cost in zip(shares, costs, strict=True))
