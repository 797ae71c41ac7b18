"""How far a job has got. It holds none of the job's tensors, so a queue can keep it for long."""

import threading
import time
from collections.abc import Callable
from typing import Any

# A wait for a GPU polls without a pause for this many seconds.
_SPIN = 0.002


class Latch:
    """A `threading.Event` that is set once, and is much cheaper to make and to set."""

    def __init__(self) -> None:
        self._is_set = False
        self._gate = threading.Lock()
        self._gate.acquire()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        if not self._is_set:
            self._is_set = True
            self._gate.release()

    def wait(self, seconds: float | None = None) -> bool:
        if self._is_set:
            return True
        if self._gate.acquire(timeout=-1 if seconds is None else max(seconds, 0)):
            self._gate.release()
        return self._is_set


class Outcome:
    """A job *ends* when the host is through with it. On a GPU it is then in a stream."""

    def __init__(self) -> None:
        self.ended = Latch()
        self.error: BaseException | None = None
        # On a GPU: an event behind the job, and what raises its communicator's failure.
        self.event: Any = None
        self.check: Callable[[], None] = _do_nothing
        # Whether the program may use the results.
        self.is_awaited = False

    def has_succeeded(self) -> bool:
        if not self.ended.is_set() or self.error is not None:
            return False
        return self.event is None or self.event.query()

    def await_end(self, seconds: float | None = None) -> bool:
        """Raises the job's failure, and returns False if the time runs out."""
        if not self.ended.wait(seconds):
            return False
        if self.error is not None:
            raise self.error
        return True

    def await_device(
        self, seconds: float | None = None, meanwhile: Callable[[], None] | None = None
    ) -> bool:
        """Like `await_end`, until the job is done. It polls, since a failure holds the stream."""
        start = time.monotonic()
        if not self.await_end(seconds):
            return False
        while self.event is not None and not self.event.query():
            self.check()
            waited = time.monotonic() - start
            if seconds is not None and waited > seconds:
                return False
            if waited > _SPIN:
                (meanwhile or _do_nothing)()
                time.sleep(min(waited / 32, 0.002))
        return True


def _do_nothing() -> None:
    pass
