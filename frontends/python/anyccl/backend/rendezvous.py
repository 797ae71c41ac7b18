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
from ..errors import Error, RemoteError
from .job import Job
from .mailbox import Mailbox
from .outcome import Outcome

Check = Callable[[], None]


class Rendezvous(Protocol):
    def meet(self, check: Check) -> contextlib.AbstractContextManager[bytes]:
        """Gives the id for as long as the rank joins. `check` raises if it should give up."""

    def withdraw(self, error: BaseException) -> None:
        """Tells the other ranks that this one will not join, if nothing else would."""


class StoreRendezvous:
    """Through PyTorch's store, which may still hold what an earlier group or attempt wrote.

    So each rank draws a ticket from a counter, and rank 0 offers its id for the tickets that it has
    seen. A rank 0 that has died cannot have seen a new one.
    """

    def __init__(self, store: dist.Store, ranks: Sequence[int], rank: int, timeout: float) -> None:
        self._store, self._ranks, self._rank, self._timeout = store, ranks, rank, timeout

    @contextlib.contextmanager
    def meet(self, check: Check) -> Iterator[bytes]:
        if self._rank != 0:
            yield self._await_offer(check)
            return
        id = _native.make_id(timeout=self._timeout)
        done = threading.Event()
        thread = threading.Thread(target=self._offer, args=(id, done), name="anyccl", daemon=True)
        thread.start()
        try:
            yield id
        finally:
            done.set()
            thread.join()

    def withdraw(self, error: BaseException) -> None:
        """The others find out from the start-up that this rank has aborted, or at their timeout."""

    def _offer(self, id: bytes, done: threading.Event) -> None:
        start, offered = time.monotonic(), 0
        token = os.urandom(16).hex()
        # If the store has gone, the other ranks get its error.
        with contextlib.suppress(RuntimeError):
            while not done.is_set():
                if (tickets := self._store.add("tickets", 0)) != offered:
                    self._store.set("offer", f"{tickets} {token} {id.hex()}")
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
                    return bytes.fromhex(id)
            check()
            waited = time.monotonic() - start
            wait.check(waited)
            time.sleep(_pause(waited))


class PairRendezvous:
    """Through notes, for one of the two communicators that carry a rank's messages to another.

    The sender makes the id only once the receiver is there, so that neither waits in start-up.
    """

    def __init__(self, mailbox: Mailbox, peer: int, sends: bool, is_tagged: bool) -> None:
        self._mailbox, self._peer, self._sends = mailbox, peer, sends
        self._name = f"{'tagged' if is_tagged else 'plain'} from {mailbox.rank if sends else peer}"

    @contextlib.contextmanager
    def meet(self, check: Check) -> Iterator[bytes]:
        mailbox, peer = self._mailbox, self._peer
        if self._sends:
            wait = mailbox.wait_for(peer, "to receive its first message from this rank")
            mailbox.take(peer, f"ready {self._name}", check, wait)
            id = _native.make_id(timeout=mailbox.timeout)
            mailbox.put(peer, f"id {self._name}", id.hex())
            yield id
        else:
            mailbox.put(peer, f"ready {self._name}", "")
            wait = mailbox.wait_for(peer, "to send its first message to this rank")
            yield bytes.fromhex(mailbox.take(peer, f"id {self._name}", check, wait))

    def withdraw(self, error: BaseException) -> None:
        self._mailbox.put(self._peer, f"failed {self._name}", str(error))

    def check(self) -> None:
        """Raises if the peer will never join."""
        mailbox, peer = self._mailbox, self._peer
        mailbox.handle.check()
        mailbox.handle.call("check_present", peer)
        own, other = mailbox.ranks[mailbox.rank], mailbox.ranks[peer]
        if (reason := mailbox.peek(peer, f"failed {self._name}")) is not None:
            raise RemoteError(f"rank {other} has failed: {reason}")
        if self._sends and mailbox.peek(peer, "leaving") is not None:
            raise RemoteError(f"rank {other} has left without receiving from rank {own}")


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

    def withdraw(self, error: BaseException) -> None:
        self.outcome.fail(error)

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
