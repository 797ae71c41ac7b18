"""What PyTorch waits on."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from ..errors import Timeout
from .job import Job

NO_TIMEOUT = timedelta(0)


class Work(dist.Work):
    """A job, from its call on. It *ends* when the host is through with it.

    On a CPU it is then done. On a GPU it is then in a stream, and `wait` makes the current stream
    follow it without holding up the host.
    """

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job
        # On a GPU: the stream that the job is in, and an event behind it.
        self._stream: Any = None
        self._after: Any = None
        self._check: Callable[[], None] = lambda: None
        self._error: BaseException | None = None
        self.ended = threading.Event()
        self._lock = threading.Lock()
        self._triggers: list[Future] = []

    def end(self, error: BaseException | None = None) -> None:
        """Runs the callbacks of its futures."""
        with self._lock:
            self._error = error
            self.ended.set()
            triggers, self._triggers = self._triggers, []
        for trigger in triggers:
            trigger.set_result(None)

    def end_in_stream(self, stream: Any, check: Callable[[], None]) -> None:
        """The job is the last in `stream`, and `check` raises its communicator's failure."""
        self._stream, self._after, self._check = stream, stream.record_event(), check
        self.end()

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        """With a timeout, the host waits on a GPU too. The job goes on if the time runs out."""
        deadline = time.monotonic() + timeout.total_seconds() if timeout else None
        self._await_end(timeout)
        if self._after is not None:
            if deadline is not None:
                while not self._after.query():
                    if time.monotonic() > deadline:
                        raise _late(timeout)
                    time.sleep(0.0002)
            elif self.job.crosses_devices() or os.getenv("TORCH_NCCL_BLOCKING_WAIT") == "1":
                self.finish()
            self._check()
            torch.cuda.current_stream(self.job.device).wait_event(self._after)
            self.job.copy_back()
        return True

    def finish(self) -> None:
        """Holds up the host until the job is done."""
        self._await_end(NO_TIMEOUT)
        if self._after is not None:
            self._after.synchronize()
            self._check()

    def is_completed(self) -> bool:
        if not self.ended.is_set() or (self._after is not None and not self._after.query()):
            return False
        if self.exception() is None:
            self.job.copy_back()
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        try:
            self._check()
        except RuntimeError as error:
            return error
        return self._error

    def result(self) -> list[Tensor]:
        return self.job.results

    def synchronize(self) -> None:
        self.wait()

    def get_future(self) -> Future:
        if self.job.device.type != "cpu":
            return self._future_in_stream()
        # Only an exception from a callback is an error to C++, and so to DDP.
        trigger: Future = Future()
        future = trigger.then(self._outcome)
        with self._lock:
            if not self.ended.is_set():
                self._triggers.append(trigger)
                return future
        trigger.set_result(None)
        return future

    def _outcome(self, _trigger: Future) -> list[Tensor]:
        self._await_end(NO_TIMEOUT)
        return self.job.results

    def _future_in_stream(self) -> Future:
        """It is complete at once, and makes the stream of whoever uses it follow the job."""
        self._await_end(NO_TIMEOUT)
        if self.job.crosses_devices():
            self.wait()
        devices = {self.job.device, *(each.device for each in self.job.results if each.is_cuda)}
        future: Future = Future(devices=list(devices))
        with torch.cuda.stream(self._stream):
            future.set_result(self.job.results)
        return future

    def _await_end(self, timeout: timedelta) -> None:
        if not self.ended.wait(timeout.total_seconds() or None):
            raise _late(timeout)
        if self._error is not None:
            raise self._error


class Works(dist.Work):
    """All that was called between the start and the end of PyTorch's coalescing."""

    def __init__(self, works: Sequence[Work]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)


def _late(timeout: timedelta) -> Timeout:
    return Timeout(f"rank {dist.get_rank()} has waited {timeout} for a call that is still running")
