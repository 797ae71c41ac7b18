"""Cuts a batch into shares, and shares into micro-batches. It has no clock and no I/O."""

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .policy import split

Share = list[list[int]]
"""A rank's samples, by micro-batch. One is empty if the rank must make a pass and has no sample."""

# How often the search for the slowest rank's time halves its interval.
_HALVINGS = 11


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
            lengths = [self.lengths[sample] for sample in samples]
            sizes = self._sizes_by_work(lengths, speeds, most, self._least_passes(sizes))
        passes = self._least_passes(sizes)
        ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [self._cut(samples[a:b], rank, passes) for rank, (a, b) in enumerate(ends)]

    def work(self, share: Share) -> int:
        """In tokens if the lengths are known, and otherwise in samples."""
        if self.lengths is None:
            return sum(map(len, share))
        if self.is_padded:
            return sum(len(part) * self.lengths[part[0]] for part in share if part)
        return sum(self.lengths[sample] for part in share for sample in part)

    def _least_passes(self, sizes: Sequence[int]) -> int:
        if not self.in_lockstep:
            return 1
        return max(-(-size // limit) for size, limit in zip(sizes, self.limits, strict=True))

    def _cut(self, samples: Sequence[int], rank: int, least: int) -> Share:
        return [list(samples[a:b]) for a, b in self._parts(len(samples), rank, least)]

    def _parts(self, size: int, rank: int, least: int) -> Iterator[tuple[int, int]]:
        """Where each micro-batch of a share begins and ends."""
        count = max(least, -(-size // self.limits[rank]))
        return itertools.pairwise([-(-size * part // count) for part in range(count + 1)])

    def _sizes_by_work(
        self, lengths: Sequence[int], speeds: Sequence[int], most: Sequence[int], passes: int
    ) -> list[int]:
        """Searches for the shortest time in which the ranks, one after another, take all samples."""
        sums = list(itertools.accumulate(lengths, initial=0))

        def padded(start: int, rank: int, size: int) -> int:
            parts = self._parts(size, rank, passes)
            return sum((b - a) * lengths[start + a] for a, b in parts if b > a)

        def within(time: float) -> list[int]:
            sizes, start = [], 0
            for rank, speed in enumerate(speeds):
                # Each later rank needs a sample.
                room = min(most[rank], len(lengths) - start - (len(speeds) - rank - 1))
                size = min(room, bisect.bisect(sums, sums[start] + time * speed) - 1 - start)
                if self.is_padded and size > 1 and padded(start, rank, size) > time * speed:
                    work = functools.partial(padded, start, rank)
                    size = bisect.bisect(range(1, size), time * speed, key=work)
                sizes.append(max(1, size))
                start += sizes[-1]
            return sizes

        low, high = 0.0, sums[-1] / sum(speeds)
        while sum(best := within(high)) < len(lengths):
            low, high = high, 2 * high
        for _ in range(_HALVINGS):
            sizes = within(middle := (low + high) / 2)
            if sum(sizes) == len(lengths):
                high, best = middle, sizes
            else:
                low = middle
        return best
