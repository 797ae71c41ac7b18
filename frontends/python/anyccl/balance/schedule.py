"""Cuts epochs into batches, and batches into shares. It has no clock and no I/O."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .policy import split


class Batch(NamedTuple):
    """The places in an epoch's order that one step covers, from `start` on, rank after rank."""

    start: int
    shares: list[int]

    def of(self, rank: int) -> slice:
        start = self.start + sum(self.shares[:rank])
        return slice(start, start + self.shares[rank])


class Schedule:
    """Knows which batches have been drawn and which trained on, since a loader draws ahead."""

    def __init__(self, samples: int, batch: int, shares: Sequence[int], drop_last: bool) -> None:
        self._batch, self._ranks = batch, len(shares)
        self._drop_last, self._samples = drop_last, samples
        self.epoch = self.position = 0
        self.drawn: deque[Batch] = deque()
        # The most batches that have been drawn and not yet trained on.
        self.depth = 1
        self._step = 0
        self._changes = deque([(0, list(shares))])
        self.resume(0, 0)

    def __len__(self) -> int:
        """The batches that are left of this epoch."""
        return (self._end - self.position + self._batch - 1) // self._batch

    def resume(self, epoch: int, position: int) -> None:
        left = self._samples - position
        batches = left // self._batch if self._drop_last else -(-left // self._batch)
        if position < 0 or batches <= 0 or left < batches * self._ranks:
            raise ValueError(
                f"{left} samples in batches of {self._batch} cannot give each of {self._ranks} "
                "ranks a sample in every step; use another batch size, or drop_last"
            )
        self._end = min(self._samples, position + batches * self._batch)
        self.epoch, self.position = epoch, position
        self.drawn.clear()

    def draw(self) -> Iterator[Batch]:
        """The rest of this epoch. What was drawn before and not trained on is drawn again."""
        self.drawn.clear()
        start, end = self.position, self._end
        for later in reversed(range(len(self))):
            # A rank without a sample could not take its step, so a last batch that is too short
            # takes some from those before it.
            total = min(self._batch, end - start - later * self._ranks)
            step = self._step + len(self.drawn)
            shares = next(shares for first, shares in reversed(self._changes) if first <= step)
            if total < self._batch:
                shares = split(total, [1 / share for share in shares], shares)
            self.drawn.append(Batch(start, shares))
            self.depth = max(self.depth, len(self.drawn))
            yield self.drawn[-1]
            start += total

    def advance(self) -> None:
        """Counts the oldest drawn batch as trained on."""
        self.position += sum(self.drawn.popleft().shares)
        self._step += 1
        while len(self._changes) > 1 and self._changes[1][0] <= self._step:
            self._changes.popleft()
        if self.position == self._end:
            self.resume(self.epoch + 1, 0)

    def change(self, shares: Sequence[int], ahead: int) -> None:
        """Uses `shares` after `ahead` more steps, which no rank may have drawn past."""
        if len(self.drawn) > ahead:
            raise RuntimeError("the loader has begun to draw further ahead than it did before")
        self._changes.append((self._step + ahead, list(shares)))
