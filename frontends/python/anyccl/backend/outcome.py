"""How far a job has got. It holds none of the job's tensors, so a queue can keep it for long."""

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from ..errors import Error
from .signals import INTERRUPTED

# A wait for a GPU polls without a pause for this many seconds.
_SPIN = 0.002
# A wait is watched for a deadlock after this many seconds.
_WATCH_AFTER = 1.0


class Latch:
    """A `threading.Event` that is set once, and is much cheaper to make and to set.

    Once it is set, anyone may open the gate, which may be open already.
    """

    def __init__(self) -> None:
        self._is_set = False
        self._gate = threading.Lock()
        self._gate.acquire()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        try:
            self._gate.release()
        except RuntimeError:
            pass

    def wait(self, seconds: float | None = None) -> bool:
        try:
            if not self._is_set:
                self._gate.acquire(timeout=-1 if seconds is None else max(seconds, 0))
        finally:
            # Each waiter wakes the next, even if a signal's handler has raised.
            if self._is_set:
                try:
                    self._gate.release()
                except RuntimeError:
                    pass
        return self._is_set


class Outcome:
    """A job *ends* when the host is through with it. On a GPU it is then in a stream."""

    error: BaseException | None = None
    # On a GPU: an event behind the job.
    event: Any = None
    # Whether the program may use the results.
    is_awaited = False
    # For a message: what a thread enters while it waits long for the end.
    watch: Callable[[], AbstractContextManager] | None = None

    def __init__(self) -> None:
        self.ended = Latch()
        # On a GPU, it raises the failure of the job's communicator.
        self.check: Callable[[], None] = _do_nothing
        # Fails the job on every rank.
        self.fail: Callable[[BaseException], None] = _do_nothing

    def has_succeeded(self) -> bool:
        if not self.ended.is_set() or self.error is not None:
            return False
        return self.event is None or self.event.query()

    def await_end(self, seconds: float | None = None) -> bool:
        """Raises the job's failure, and returns False if the time runs out."""
        if not (self.ended.is_set() or self._block(self._await_latch, seconds)):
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
                self._block(time.sleep, min(waited / 32, 0.002))
        return True

    def _await_latch(self, seconds: float | None) -> bool:
        if seconds is not None or self.watch is None:
            return self.ended.wait(seconds)
        watch = self.watch
        if not self.ended.wait(_WATCH_AFTER):
            with watch():
                self.ended.wait()
        return True

    def _block(self, wait: Callable[[Any], Any], seconds: float | None) -> Any:
        """Only a signal's handler raises here, and then nobody is left to wait for the job."""
        try:
            return wait(seconds)
        except BaseException:
            self.fail(Error(INTERRUPTED))
            raise


def _do_nothing(*_: object) -> None:
    pass
