"""A thread for what must not block the caller."""

import threading
from collections import deque
from collections.abc import Callable

from ..errors import Error
from . import signals

Task = Callable[[], None]

# A thread ends after so many seconds without a task, and the next task starts another.
_IDLE = 1.0
# A wait looks again after so many seconds, since a signal's handler can cut a notification short.
_RECHECK = 1.0


class Reservation:
    """A place in a worker's queue for a future's callbacks, and so for the calls that they make.

    Without it, such a call would come before the program's next one on a fast rank, and after it on
    a slow one.
    """

    def __init__(self, callbacks: Task) -> None:
        self._callbacks: Task | None = callbacks

    def __call__(self) -> None:
        callbacks, self._callbacks = self._callbacks, None
        if callbacks is not None:
            callbacks()


class Worker:
    """Does tasks, which must not raise, one at a time and in order."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._drainers = 0
        self._queue: deque[Task] = deque()
        self._closed = False
        # The thread that is doing a task of `now`, and whether the worker's own is doing one.
        self._caller: int | None = None
        self._is_serving = False
        self._thread: threading.Thread | None = None
        # The reservation whose callbacks run before its turn, until they make a call.
        self._early: Reservation | None = None
        self._is_catching_up = False

    def later(self, task: Task) -> None:
        if threading.current_thread() is not self._thread:
            self.append(task)
            return
        # It comes from a future's callback, which may wait for it.
        reservation, self._early = self._early, None
        if reservation is not None:
            self._is_catching_up = True
            while (earlier := self._queue.popleft()) is not reservation:
                earlier()
            self._is_catching_up = False
        task()

    def reserve(self, callbacks: Task) -> Task:
        """Queues them. Returns what the task that they follow calls, to run them without delay."""
        self.append(reservation := Reservation(callbacks))

        def run_early() -> None:
            if not self._is_catching_up:
                self._early = reservation
                reservation()
                self._early = None

        return run_early

    def now(self, task: Task) -> None:
        """Like `later`, but saves waking the thread if there is nothing before it."""
        caller, is_mine = threading.get_ident(), False
        try:
            with self._lock:
                if self._is_idle():
                    self._caller, is_mine = caller, True
            task() if is_mine else self.later(task)
        finally:
            if is_mine:
                self._caller = None
                if self._queue or self._drainers:
                    with self._lock:
                        self._changed.notify_all()

    def is_interrupted(self) -> bool:
        """Whether the caller is a signal's handler that has interrupted a task."""
        return self._caller == threading.get_ident()

    def is_idle(self) -> bool:
        with self._lock:
            return self._is_idle()

    def drain(self) -> None:
        """Waits until the thread has nothing to do."""
        if threading.current_thread() is not self._thread and not self.is_interrupted():
            with self._lock:
                self._drainers += 1
                try:
                    while not self._is_idle():
                        self._changed.wait(_RECHECK)
                finally:
                    self._drainers -= 1

    def close(self) -> None:
        """Ends the thread. One that is inside PyTorch when the interpreter ends would crash it."""
        self.drain()
        with self._lock:
            self._closed = True
            self._changed.notify_all()
            thread = self._thread
        if thread and thread is not threading.current_thread() and not self.is_interrupted():
            thread.join()

    def append(self, task: Task) -> None:
        """Like `later`, but behind all that is queued, whichever thread calls."""
        signals.refuse_if(self.is_interrupted())
        with self._lock:
            if self._closed:
                raise Error("the process group has been destroyed")
            if self._thread is None:
                thread = threading.Thread(target=self._serve, name="anyccl", daemon=True)
                thread.start()
                self._thread = thread
            self._queue.append(task)
            self._changed.notify_all()

    def _is_idle(self) -> bool:
        return self._caller is None and not (self._is_serving or self._queue)

    def _serve(self) -> None:
        while True:
            with self._lock:
                # A signal's handler may have raised while it started.
                if self._thread is not threading.current_thread():
                    return
                self._changed.wait_for(lambda: self._closed or self._queue, _IDLE)
                if not self._queue:
                    self._thread = None
                    return
                while self._caller is not None:
                    self._changed.wait(_RECHECK)
                task = self._queue.popleft()
                self._is_serving = True
            try:
                task()
            finally:
                del task
                with self._lock:
                    self._is_serving = False
                    if self._drainers:
                        self._changed.notify_all()
