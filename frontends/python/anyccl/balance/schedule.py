"""Cuts epochs into batches. It has no clock and no I/O."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from .dealer import Dealer, Share


class Batch(NamedTuple):
    """The samples of one step."""

    shares: list[Share]
    speeds: list[int]
    """The proportions that the shares were cut by."""

    @property
    def sizes(self) -> list[int]:
        return [sum(map(len, share)) for share in self.shares]

    def samples(self, rank: int) -> Share:
        """A pass without a sample of its own repeats one, whose loss must count for nothing."""
        spare = next(part for share in reversed(self.shares) for part in share if part)[-1:]
        return [part or spare for part in self.shares[rank]]


class Schedule:
    """Knows which batches have been drawn and which trained on, since a loader draws ahead."""

    def __init__(
        self, samples: int, batch: int, drop_last: bool, dealer: Dealer, speeds: Sequence[int]
    ) -> None:
        self._samples, self._batch, self._drop_last = samples, batch, drop_last
        self._dealer = dealer
        self.epoch = self.position = 0
        self.drawn: deque[Batch] = deque()
        # The most batches that may have been drawn and not yet trained on.
        self.depth = 1
        self._step = 0
        self._changes = deque([(0, list(speeds))])
        self.resume(0, 0)

    def __len__(self) -> int:
        """The batches that are left of this epoch."""
        return (self._end - self.position + self._batch - 1) // self._batch

    def resume(self, epoch: int, position: int) -> None:
        left = self._samples - position
        batches = left // self._batch if self._drop_last else -(-left // self._batch)
        if position < 0 or batches <= 0:
            raise ValueError(
                f"{left} samples make no batch of {self._batch}; use a smaller batch, or leave "
                "out drop_last"
            )
        self._end = min(self._samples, position + batches * self._batch)
        self.epoch, self.position = epoch, position
        self.drawn.clear()

    def draw(self, order: Callable[[slice], Sequence[int]]) -> Iterator[Batch]:
        """The rest of this epoch. What was drawn before and not trained on is drawn again.

        `order` gives the samples at some places of the epoch.
        """
        self.drawn.clear()
        end = self._end
        for start in range(self.position, end, self._batch):
            step = self._step + len(self.drawn)
            speeds = next(speeds for first, speeds in reversed(self._changes) if first <= step)
            samples = order(slice(start, min(end, start + self._batch)))
            self.drawn.append(Batch(self._dealer.deal(samples, speeds), speeds))
            self.depth = max(self.depth, len(self.drawn))
            yield self.drawn[-1]

    def advance(self) -> None:
        """Counts the oldest drawn batch as trained on."""
        self.position += sum(self.drawn.popleft().sizes)
        self._step += 1
        while len(self._changes) > 1 and self._changes[1][0] <= self._step:
            self._changes.popleft()
        if self.position == self._end:
            self.resume(self.epoch + 1, 0)

    def change(self, speeds: Sequence[int], ahead: int) -> None:
        """Uses `speeds` after `ahead` more steps, which no rank may have drawn past."""
        if len(self.drawn) > ahead:
            raise RuntimeError("the loader has begun to draw further ahead than it did before")
        self._changes.append((self._step + ahead, list(speeds)))
