"""Cuts a batch into shares, and shares into micro-batches. It has no clock and no I/O."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from .policy import split

Share = list[list[int]]
"""A rank's samples, by micro-batch. One is empty if the rank must make a pass and has no sample."""

# How often the search for the slowest rank's time halves its interval.
_HALVINGS = 16


@dataclass(frozen=True)
class Dealer:
    limits: Sequence[int]
    """The most samples in a micro-batch, for each rank."""
    accumulates: bool = False
    """Whether a share may have several micro-batches."""
    in_lockstep: bool = False
    """Whether all ranks must have as many micro-batches, because each pass communicates."""
    lengths: Sequence[int] | None = None
    is_padded: bool = True
    """Whether each sample of a micro-batch costs as much as the longest."""

    def deal(self, samples: Sequence[int], speeds: Sequence[int]) -> list[Share]:
        """Gives each rank work in proportion to its speed, as far as the limits allow."""
        total, ranks = len(samples), len(speeds)
        most = [total] * ranks if self.accumulates else self.limits
        if total < ranks:
            fastest = sorted(range(ranks), key=lambda rank: -speeds[rank])[:total]
            sizes = [int(rank in fastest) for rank in range(ranks)]
        else:
            sizes = split(total, [1 / speed for speed in speeds], most)
        if self.lengths is not None and total > ranks:
            # Neighbours in length need the least padding.
            samples = sorted(samples, key=self.lengths.__getitem__, reverse=True)
            sizes = self._sizes_by_work(samples, speeds, most, self._least_passes(sizes))
        passes = self._least_passes(sizes)
        ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [self._cut(samples[a:b], rank, passes) for rank, (a, b) in enumerate(ends)]

    def work(self, share: Share) -> int:
        """In tokens if the lengths are known, and otherwise in samples."""
        if self.lengths is None:
            return sum(map(len, share))
        if self.is_padded:
            return sum(len(part) * int(self.lengths[part[0]]) for part in share if part)
        return sum(int(self.lengths[sample]) for part in share for sample in part)

    def _least_passes(self, sizes: Sequence[int]) -> int:
        if not self.in_lockstep:
            return 1
        return max(-(-size // limit) for size, limit in zip(sizes, self.limits, strict=True))

    def _cut(self, samples: Sequence[int], rank: int, least: int) -> Share:
        count = max(least, -(-len(samples) // self.limits[rank]))
        ends = [-(-len(samples) * part // count) for part in range(count + 1)]
        return [list(samples[a:b]) for a, b in itertools.pairwise(ends)]

    def _sizes_by_work(
        self, samples: Sequence[int], speeds: Sequence[int], most: Sequence[int], passes: int
    ) -> list[int]:
        """Searches for the shortest time in which the ranks, one after another, take all samples."""

        def within(time: float) -> list[int]:
            sizes, start = [], 0
            for rank, speed in enumerate(speeds):
                room = min(most[rank], len(samples) - start - (len(speeds) - rank - 1))

                def work(size: int, start: int = start, rank: int = rank) -> int:
                    return self.work(self._cut(samples[start : start + size], rank, passes))

                sizes.append(1 + bisect.bisect(range(2, room + 1), time * speed, key=work))
                start += sizes[-1]
            return sizes

        low, high = 0.0, max(1, self.work([list(samples)])) / sum(speeds)
        while sum(best := within(high)) < len(samples):
            low, high = high, 2 * high
        for _ in range(_HALVINGS):
            sizes = within(middle := (low + high) / 2)
            if sum(sizes) == len(samples):
                high, best = middle, sizes
            else:
                low = middle
        return best
