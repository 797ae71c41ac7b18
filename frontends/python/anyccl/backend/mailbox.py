"""Notes between the ranks of a group, over the control plane of its communicator on the CPUs.

They pass whatever calls are running. One thread of the process reads those of all groups, from when
one of them first needs it.
"""

import contextlib
import itertools
import json
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from .. import _native
from ..errors import Error

_TICK = 0.1


class Mailbox:
    """`ranks` are the global numbers of the group's ranks."""

    def __init__(self, handle: _native.Handle, ranks: list[int], rank: int, timeout: float) -> None:
        self.handle, self.ranks, self.rank, self.timeout = handle, ranks, rank, timeout
        # By kind of note. Each gets the sender and the fields, and must neither block nor raise.
        self.handlers: dict[str, Callable[..., None]] = {"value": self._keep}
        # What the thread calls ten times a second, under the same rules.
        self.timers: list[Callable[[], None]] = []
        self._values: dict[tuple[int, str], Any] = {}
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._number = next(_numbers)

    def open(self) -> None:
        """Once it has its handlers."""
        _Reader.mailboxes[self._number] = self
        self.handle.call("receive_notes", self._number)

    def close(self) -> None:
        _Reader.mailboxes.pop(self._number, None)
        if not _Reader.mailboxes:
            _Reader.stop()

    def listen(self) -> None:
        """Has its notes read from now on."""
        if _Reader.thread is None and self._number in _Reader.mailboxes:
            _Reader.start()

    def peers(self) -> list[int]:
        return [peer for peer in range(len(self.ranks)) if peer != self.rank]

    def send(self, peer: int, kind: str, *fields: object) -> None:
        note = json.dumps([kind, *fields]).encode()
        # A rank that has closed the group has nothing more to say.
        with contextlib.suppress(Error):
            self.handle.call("send_note", peer, note, len(note))

    def put(self, peer: int, key: str, value: object) -> None:
        """Sends a value for the peer to `take`."""
        self.send(peer, "value", key, value)

    def peek(self, peer: int, key: str) -> Any:
        """What the peer has put, or None."""
        return self._values.get((peer, key))

    def poll(self, peer: int, key: str, seconds: float) -> Any:
        """Takes what the peer puts within that time, or gives None."""
        self.listen()
        with self._lock:
            self._changed.wait_for(lambda: (peer, key) in self._values, seconds)
            return self._values.pop((peer, key), None)

    def take(self, peer: int, key: str, check: Callable[[], None], wait: _native.Wait) -> Any:
        """Waits for what the peer puts, until `check` or `wait` raises."""
        start = time.monotonic()
        while (value := self.poll(peer, key, _TICK)) is None:
            check()
            wait.check(time.monotonic() - start)
        return value

    def wait_for(self, peer: int | None, purpose: str) -> _native.Wait:
        """A wait with the group's timeout, for a peer or for any."""
        awaited = "any rank" if peer is None else f"rank {self.ranks[peer]}"
        return _native.Wait(f"rank {self.ranks[self.rank]}", f"{awaited} {purpose}", self.timeout)

    def _keep(self, sender: int, key: str, value: object) -> None:
        with self._lock:
            self._values[sender, key] = value
            self._changed.notify_all()


class _Reader:
    mailboxes: dict[int, Mailbox] = {}  # noqa: RUF012 (there is one for the process)
    thread: threading.Thread | None = None
    # Held by the thread, so that a new one waits for one that has been stopped.
    _turn = threading.Lock()
    _starting = threading.RLock()

    @classmethod
    def start(cls) -> None:
        with cls._starting:
            if cls.thread is None:
                thread = threading.Thread(target=cls._read, name="anyccl", daemon=True)
                thread.start()
                cls.thread = thread

    @classmethod
    def stop(cls) -> None:
        cls.thread = None

    @classmethod
    def start_afresh(cls) -> None:
        cls.mailboxes = {}
        cls.thread = None
        cls._turn = threading.Lock()
        cls._starting = threading.RLock()

    @classmethod
    def _read(cls) -> None:
        # Only after that is it `thread`, and never if a signal's handler has raised in `start`.
        with cls._starting:
            inbox, next_tick = _native.Inbox(), 0.0
        with cls._turn:
            while cls.thread is threading.current_thread():
                if note := inbox.take(int(1000 * _TICK)):
                    cls._deliver(*note)
                if time.monotonic() >= next_tick:
                    next_tick = time.monotonic() + _TICK
                    cls._tick()

    @classmethod
    def _deliver(cls, number: int, sender: int, note: bytes) -> None:
        if mailbox := cls.mailboxes.get(number):
            kind, *fields = json.loads(note)
            mailbox.handlers[kind](sender, *fields)

    @classmethod
    def _tick(cls) -> None:
        for mailbox in list(cls.mailboxes.values()):
            for timer in mailbox.timers:
                timer()


_numbers = itertools.count(1)
os.register_at_fork(after_in_child=_Reader.start_afresh)
