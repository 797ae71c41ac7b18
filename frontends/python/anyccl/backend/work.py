"""What PyTorch waits on."""

import functools
import os
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import WorkResult
from torch.futures import Future

from ..errors import ArgumentError, Timeout
from . import pending
from .job import Job
from .outcome import Outcome
from .worker import Task, Worker

if TYPE_CHECKING:
    from .matching import Message

NO_TIMEOUT = timedelta(0)
_SUCCESS: Future = Future()
_SUCCESS.set_result(int(WorkResult.SUCCESS))


class Reports:
    """Tells whether the program has been given a failure since some moment."""

    latest = 0.0

    @classmethod
    def note(cls) -> None:
        cls.latest = time.monotonic()


class Work(dist.Work):
    """A job, from its call on.

    On a CPU it is done when it ends. On a GPU it is then in a stream, and `wait` makes the current
    stream follow it without holding up the host.
    """

    # Whether `wait` holds up the host on a GPU too.
    blocks = False
    is_captured = False
    # For a CPU's collective in the background: the worker that has it.
    worker: Worker | None = None
    # For a send or a receive, while it is pending.
    message: "Message | None" = None
    # For a receive that has found its message: the sender's rank in the group.
    source: int | None = None
    _stream: Any = None
    _profiled: Any = None

    def __init__(self, job: Job, on_host: bool = False) -> None:
        super().__init__()
        self.is_on_host = on_host or job.is_blocking
        self.job, self.outcome = job, Outcome()
        self._lock = threading.Lock()
        self._triggers: list[Task] = []

    def profile(self, name: str) -> None:
        """Has a running profiler show the job until it ends, as it shows Gloo's and NCCL's."""
        if torch.autograd._profiler_enabled():
            inputs = [tensor for tensor, is_written in self.job.uses if not is_written]
            enter = torch.autograd._record_function_with_args_enter
            self._profiled = enter(f"anyccl:{name}", *(inputs or self.job.results))

    def when_ended(self, trigger: Task) -> None:
        """Has the thread that ends the job call `trigger`, or calls it now if that has happened."""
        with self._lock:
            if not self.outcome.ended.is_set():
                self._triggers.append(trigger)
                return
        trigger()

    def end(self, error: BaseException | None = None) -> None:
        """Runs the callbacks of its futures. Work that has failed stays pending until it raises."""
        if error is None and self._stream is None:
            pending.remove(self)
        if self._profiled is not None:
            self._end_profile()
        with self._lock:
            self.outcome.error = error
            self.outcome.watch = None
            self.outcome.ended.set()
            triggers, self._triggers = self._triggers, []
        for trigger in triggers:
            trigger()

    def end_in_stream(self, stream: Any, check: Callable[[], None]) -> None:
        """The job is the last in `stream`, and `check` raises its communicator's failure."""
        self._stream = stream
        self.outcome.event, self.outcome.check = stream.record_event(), check
        self.end()

    def precede(self, device: torch.device) -> None:
        """Has a later job on `device` follow this one: in the current stream, if that is enough."""
        outcome = self.outcome
        outcome.is_awaited = True
        outcome.await_end()
        if outcome.event is None:
            return
        if device != self.job.device or self.job.crosses_devices:
            self._finish()
        elif (stream := torch.cuda.current_stream(device)) != self._stream:
            stream.wait_event(outcome.event)

    def is_over(self, is_capturing: bool) -> bool:
        """Whether a GPU's job needs no following. A capture can neither ask nor wait outside it."""
        if self.outcome.event is None:
            return False
        if is_capturing or self.is_captured:
            return is_capturing != self.is_captured
        if not self.outcome.event.query():
            return False
        self._store()
        return True

    def wait(self, timeout: timedelta | float = NO_TIMEOUT) -> bool:
        """With a timeout, the host waits on a GPU too. The job goes on if the time runs out."""
        if not isinstance(timeout, timedelta):
            timeout = timedelta(seconds=timeout)
        try:
            is_in_time = self._wait(timeout.total_seconds() or None)
        except BaseException:
            self._report()
            raise
        if not is_in_time:
            # A group of torchft's needs no default group.
            who = f"rank {dist.get_rank()}" if dist.is_initialized() else "this rank"
            raise Timeout(f"{who} has waited {timeout} for a call that is still running")
        return True

    def is_completed(self) -> bool:
        """It raises a failure, or a program that only polls would read the output."""
        if (error := self.exception()) is not None:
            raise error
        return self.outcome.has_succeeded() and self.wait()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        error = self.outcome.error
        try:
            self.outcome.check()
        except RuntimeError as failure:
            error = failure
        if error is not None:
            self._report()
        return error

    def result(self) -> list[Tensor]:
        self.wait()
        return self.job.results

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def source_rank(self) -> int:
        if self.source is None:
            raise ArgumentError("only a receive that has finished has a source")
        return self.source

    _source_rank = source_rank

    def get_future(self) -> Future:
        if not self.is_on_host:
            return self._future_in_stream()
        # Only an exception from a callback is an error to C++, and so to DDP.
        trigger: Future = Future()
        future = trigger.then(lambda _: self.result())
        complete: Task = functools.partial(trigger.set_result, None)
        with self._lock:
            if not self.outcome.ended.is_set():
                if (message := self.message) is not None:
                    message.has_callbacks = True
                if self.worker is not None:
                    self._triggers.append(self.worker.reserve(complete))
                else:
                    # A message's callbacks may wait for later ones of the thread that ends it.
                    self._triggers.append(threading.Thread(target=complete).start)
                return future
        complete()
        return future

    def _end_profile(self) -> None:
        """Only an event that ends on another thread is asynchronous, as other backends' all are."""
        record, self._profiled = self._profiled, None
        leave = torch.autograd._record_function_with_args_exit
        thread = threading.Thread(target=leave, args=(record,), name="anyccl")
        thread.start()
        thread.join()

    def _wait(self, seconds: float | None) -> bool:
        outcome = self.outcome
        if self.is_on_host:
            if not outcome.await_end(seconds):
                return False
            outcome.is_awaited = True
            return True
        blocks = self.blocks or self.job.crosses_devices or seconds is not None
        if blocks or os.getenv("TORCH_NCCL_BLOCKING_WAIT") == "1":
            if not outcome.await_device(seconds):
                return False
        else:
            outcome.await_end()
        outcome.is_awaited = True
        outcome.check()
        torch.cuda.current_stream(self.job.device).wait_event(outcome.event)
        self._store()
        pending.remove(self)
        return True

    def _future_in_stream(self) -> Future:
        """It is complete at once, and makes the stream of whoever uses it follow the job."""
        outcome = self.outcome
        outcome.is_awaited = True
        outcome.ended.wait()
        if self.blocks or self.job.crosses_devices or outcome.error is not None:
            self.wait()
        devices = {self.job.device, *(each.device for each in self.job.results if each.is_cuda)}
        future: Future = Future(devices=list(devices))
        with torch.cuda.stream(self._stream):
            future.set_result(self.job.results)
        return future

    def _finish(self) -> None:
        self.outcome.await_device()
        self.outcome.check()
        self._store()

    def _store(self) -> None:
        """A result for another device is copied by the first thread that needs it."""
        if self.job.crosses_devices:
            with self._lock:
                self.job.store()

    def _report(self) -> None:
        Reports.note()
        pending.remove(self)


class HostWork(Work):
    """Work whose end is its completion, which PyTorch's flight recorder can therefore be told of."""

    def get_future_result(self) -> Future:
        outcome = self.outcome
        if outcome.has_succeeded():
            return _SUCCESS
        future: Future = Future()

        def complete() -> None:
            result = WorkResult.SUCCESS if outcome.error is None else WorkResult.COMM_ERROR
            if isinstance(outcome.error, Timeout):
                result = WorkResult.TIMEOUT
            future.set_result(int(result))

        self.when_ended(complete)
        return future


def work_of(job: Job) -> Work:
    return HostWork(job) if job.is_blocking else Work(job)


class Works(dist.Work):
    """All that was called between the start and the end of PyTorch's coalescing."""

    def __init__(self, works: Sequence[Work]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: timedelta | float = NO_TIMEOUT) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return next(filter(None, (work.exception() for work in self._works)), None)

    def result(self) -> list[Tensor]:
        return [tensor for work in self._works for tensor in work.result()]

    def synchronize(self) -> None:
        self.wait()

    def get_future(self) -> Future:
        futures = [work.get_future() for work in self._works]
        return torch.futures.collect_all(futures).then(lambda _: self.result())
