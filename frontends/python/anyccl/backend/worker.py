"""A thread for what must not block the caller."""

import threading
from collections import deque
from collections.abc import Callable

from ..errors import ArgumentError, Error

Task = Callable[[], None]

# A thread ends after so many seconds without a task, and the next task starts another.
_IDLE = 1.0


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
        self._running = 0
        self._closed = False
        # The thread that is doing a task of `now`.
        self._caller: int | None = None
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
        with self._lock:
            mine = not (self._running or self._queue)
            self._running += mine
        if not mine:
            self.later(task)
            return
        self._caller = threading.get_ident()
        self._perform(task)

    def is_interrupted(self) -> bool:
        """Whether the caller is a signal's handler that has interrupted a task."""
        return self._caller == threading.get_ident()

    def is_idle(self) -> bool:
        with self._lock:
            return not (self._running or self._queue)

    def drain(self) -> None:
        """Waits until the thread has nothing to do."""
        if threading.current_thread() is not self._thread and not self.is_interrupted():
            with self._lock:
                self._drainers += 1
                try:
                    self._changed.wait_for(self.is_idle)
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
        if self.is_interrupted():
            raise ArgumentError(
                "a signal handler cannot use the group whose call it has interrupted"
            )
        with self._lock:
            if self._closed:
                raise Error("the process group has been destroyed")
            self._queue.append(task)
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="anyccl", daemon=True)
                self._thread.start()
            self._changed.notify_all()

    def _serve(self) -> None:
        while True:
            with self._lock:
                self._changed.wait_for(lambda: self._closed or self._queue, _IDLE)
                if not self._queue:
                    self._thread = None
                    return
                self._changed.wait_for(lambda: not self._running)
                task = self._queue.popleft()
                self._running += 1
            self._perform(task)
            del task

    def _perform(self, task: Task) -> None:
        try:
            task()
        finally:
            with self._lock:
                self._running -= 1
                self._caller = None
                if self._queue or self._drainers:
                    self._changed.notify_all()
