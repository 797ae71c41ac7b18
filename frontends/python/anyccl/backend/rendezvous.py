"""Gets a new communicator's id from its rank 0 to the others."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import torch
import torch.distributed as dist

from .. import _native
from ..errors import Error
from .job import Job
from .outcome import Outcome

Check = Callable[[], None]


class Rendezvous(Protocol):
    def meet(self, check: Check) -> contextlib.AbstractContextManager[bytes]:
        """Gives the id for as long as the rank joins. `check` raises if it should give up."""


class StoreRendezvous:
    """Through PyTorch's store, which may still hold what an earlier group or attempt wrote.

    So each rank draws a ticket from a counter, and rank 0 offers its id for the tickets that it has
    seen. A rank 0 that has died cannot have seen a new one.
    """

    def __init__(self, store: dist.Store, ranks: Sequence[int], rank: int, timeout: float) -> None:
        self._store, self._ranks, self._rank, self._timeout = store, ranks, rank, timeout
        # Once the ranks have met: the same on all of them, and on no others.
        self.token = ""

    @contextlib.contextmanager
    def meet(self, check: Check) -> Iterator[bytes]:
        if self._rank != 0:
            yield self._await_offer(check)
            return
        id, self.token = _native.make_id(timeout=self._timeout), os.urandom(16).hex()
        done = threading.Event()
        thread = threading.Thread(target=self._offer, args=(id, done), daemon=True)
        thread.start()
        try:
            yield id
        finally:
            done.set()
            thread.join()

    def _offer(self, id: bytes, done: threading.Event) -> None:
        start, offered = time.monotonic(), 0
        # If the store has gone, the other ranks get its error.
        with contextlib.suppress(RuntimeError):
            while not done.is_set():
                if (tickets := self._store.add("tickets", 0)) != offered:
                    self._store.set("offer", f"{tickets} {self.token} {id.hex()}")
                    offered = tickets
                done.wait(_pause(time.monotonic() - start))
            if offered:
                self._store.set("offer", "")

    def _await_offer(self, check: Check) -> bytes:
        ticket, start = self._store.add("tickets", 1), time.monotonic()
        own, first = self._ranks[self._rank], self._ranks[0]
        wait = _native.Wait(f"rank {own}", f"rank {first} to make its first call", self._timeout)
        while True:
            # A `get` that blocks would hold up every other user of the store.
            if self._store.check(["offer"]) and (offer := self._store.get("offer")):
                tickets, token, id = offer.decode().split()
                # Rank 0 may still be making the offer of a group that this rank has left.
                if int(tickets) >= ticket and token not in _taken:
                    _taken.add(token)
                    self.token = token
                    return bytes.fromhex(id)
            check()
            waited = time.monotonic() - start
            wait.check(waited)
            time.sleep(_pause(waited))


class Handshake(Job):
    """A group's barrier or first collective, until its collectives have a communicator.

    Both are one all-reduce among the ranks' CPUs, so ranks that disagree find out at once. That of
    the first collective carries the id, and so is its rendezvous.
    """

    _NAME_BYTES = 32

    def __init__(
        self, queue: object, ranks: Sequence[int], rank: int, timeout: float, collective: str | None
    ) -> None:
        """`collective` is its name, or None for a barrier."""
        super().__init__(queue, torch.device("cpu"), rank, len(ranks))
        self._ranks, self._timeout, self._collective = ranks, timeout, collective
        self.outcome = Outcome()
        # A barrier's caller, a collective's name, and the id. Each word has its writer above its
        # byte, so the maximum is what the highest rank wrote.
        length = 1 + self._NAME_BYTES + _native.ID_BYTES
        self._words = torch.zeros(length, dtype=torch.int64, device="cpu")
        self.all_reduce(self._words, dist.ReduceOp(dist.ReduceOp.MAX))
        self.results.clear()

    def load(self) -> None:
        if self._collective is None:
            self._put(0, b"\0")
            return
        self._put(1, self._collective.encode().ljust(self._NAME_BYTES))
        if self.rank == 0:
            self._put(1 + self._NAME_BYTES, _native.make_id(timeout=self._timeout))

    def store(self) -> None:
        barrier, *name = self._words[: 1 + self._NAME_BYTES].tolist()
        if barrier and name[0]:
            one, other = (self._ranks[(word >> 8) - 1] for word in (barrier, name[0]))
            raise Error(
                f"rank {one} made another call than rank {other}: it called barrier, and not "
                f"{bytes(word & 255 for word in name).decode().strip()}"
            )

    @contextlib.contextmanager
    def meet(self, check: Check) -> Iterator[bytes]:
        while not self.outcome.await_end(0.1):
            check()
        yield bytes(word & 255 for word in self._words[1 + self._NAME_BYTES :].tolist())

    def _put(self, start: int, data: bytes) -> None:
        words = torch.tensor([(self.rank + 1) << 8 | byte for byte in data], device="cpu")
        with torch.inference_mode():
            self._words[start : start + len(data)] = words


_taken: set[str] = set()


def _pause(waited: float) -> float:
    return min(0.001 + waited / 16, 0.1)
