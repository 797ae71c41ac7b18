"""Runs jobs in order on one communicator."""

import functools
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from .. import _native
from .._native import Handle, Mode
from ..errors import ArgumentError, Error, Unsupported
from . import devices, pending, signals
from .job import Job
from .outcome import Outcome
from .rendezvous import Rendezvous
from .work import Reports, Work
from .worker import Worker

# How many outcomes a queue keeps before it looks for those that it can drop.
_KEPT = 32

J = TypeVar("J", bound=Job)


class JobQueue:
    """A communicator that joins when it is first used.

    `ranks` are the global ranks of its members, and `health` raises if one of them will never join.
    """

    # Only until it has joined, since it may hold a store, and that a port.
    rendezvous: Rendezvous | None = None

    def __init__(
        self,
        ranks: Sequence[int],
        rank: int,
        device: torch.device,
        timeout: float,
        health: Callable[[], None],
    ) -> None:
        self.device, self.handle, self.worker = device, Handle(), Worker()
        self.is_blocking = not devices.has_streams(device)
        self.is_joined = False
        self._name = ""
        self._ranks, self._rank = ranks, rank
        self._timeout, self._health = timeout, health
        self._failure: BaseException | None = None
        self._is_aborted = False
        # Of the jobs that are not known to have succeeded, but for captured ones.
        self._outcomes: deque[Outcome] = deque()
        self._has_captured = False
        self._last_call = 0.0
        # The last job on a GPU that has a timeout of its own, for as long as that is in force.
        self._timed: Outcome | None = None
        if not self.is_blocking:
            _on_gpus.add(self)

    def job(self, kind: type[J] = Job) -> J:  # type: ignore[assignment]
        if not self.is_blocking:
            pending.remove_finished()
        return kind(self, self.device, self._rank, len(self._ranks))

    def set_timeout(self, seconds: float) -> None:
        self._timeout = seconds
        if self.is_joined:
            self.handle.call("set_timeout", seconds, True)

    def run(self, work: Work, in_background: bool) -> None:
        """Starts a collective.

        A GPU's is always enqueued by the caller: another thread's launch can stall for as long as
        the caller waits for the GPU.
        """
        try:
            self.admit(work)
            if in_background or work.job.crosses_devices:
                pending.add(work)
            if self.is_blocking:
                work.worker = self.worker if in_background else None
                start = self.worker.later if in_background else self.worker.now
                start(functools.partial(self._run_on_host, work, in_background))
                return
            current = torch.cuda.current_stream(self.device)
            self.join()
            if work.job.timeout is not None or self._timed is not None:
                self._time_on_gpu(work)
            while work.job.next_round is not None:
                # Its buffers are made on the way, and belong to the current stream.
                in_background = False
                self._run_round(work.job, current)
            if in_background:
                self.stream.wait_stream(current)
            enqueue([(self, work)], self.stream if in_background else current, in_background)
        except BaseException as error:
            self.refuse(work, error)
            raise

    def admit(self, work: Work) -> None:
        """Takes note of a job that is about to start. A GPU reads its inputs now, if it can."""
        self._last_call = time.monotonic()
        work.outcome.fail = self.fail
        if not work.is_on_host:
            if not work.job.before_load:
                work.job.load()
            if torch.cuda.is_current_stream_capturing():
                self._has_captured = work.is_captured = True
                return
        while len(self._outcomes) > _KEPT and self._outcomes[0].has_succeeded():
            self._outcomes.popleft()
        self._outcomes.append(work.outcome)

    def forget(self, work: Work) -> None:
        """Undoes `admit`."""
        if work.outcome in self._outcomes:
            self._outcomes.remove(work.outcome)

    def refuse(self, work: Work, error: BaseException) -> None:
        """Ends a job with the error that its caller is about to get."""
        self.forget(work)
        pending.remove(work)
        work.end(error)
        if not isinstance(error, ArgumentError | Unsupported):
            self.fail(error)
            Reports.note()

    def post(self, work: Work, ready: Any, is_caller: bool) -> None:
        """Starts a message that was admitted, without waiting for its peer to have called.

        On a GPU it follows the event `ready`, and only the program's own thread enqueues it at once.
        """
        if work.is_on_host:
            self.worker.append(functools.partial(self._run_on_host, work, True))
            return

        def attempt(mode: Mode) -> bool:
            self.stream.wait_event(ready)
            return enqueue([(self, work)], self.stream, True, mode)

        def task() -> None:
            try:
                with torch.cuda.device(self.device):
                    self.join()
                    attempt(Mode.ENQUEUE)
            except Exception as error:  # noqa: BLE001 (it is the work's to raise)
                self.fail(error)
                work.end(error)

        earlier = work.job.before_load + work.job.before_store
        may_wait = not all(each.outcome.event is not None for each in earlier)
        is_ready = is_caller and self.is_joined and self.worker.is_idle() and not may_wait
        if not (is_ready and attempt(Mode.ENQUEUE_IF_CONNECTED)):
            self.worker.append(task)

    @functools.cached_property
    def stream(self) -> Any:
        return torch.cuda.Stream(self.device, priority=-1)

    def join(self) -> None:
        """Waits for all ranks, unless it has before."""
        self._raise_failure()
        if self.is_joined:
            return
        assert self.rendezvous is not None
        done = threading.Event()
        watcher = threading.Thread(
            target=self._watch_join, args=(done,), name="anyccl", daemon=True
        )
        watcher.start()
        timeout = self._timeout
        try:
            with self.rendezvous.meet(self._raise_failure) as id:
                place = self._rank, len(self._ranks)
                device = devices.plugin(self.device), self.device.index or 0
                arguments = *device, id, *place, timeout, self._ranks
                _native.interruptibly(lambda: self.handle.join(*arguments), self.handle.abort)
            self.adopt(self.handle)
            if timeout != self._timeout:
                self.set_timeout(self._timeout)
        except BaseException as error:
            if self._failure is not None and isinstance(error, Error):
                raise self._failure from None
            self.fail(error)
            raise
        finally:
            done.set()
            watcher.join()

    def adopt(self, handle: Handle) -> None:
        """Takes a communicator that has joined."""
        self.handle = handle
        self.is_joined = True
        self.rendezvous = None
        self.set_name(self._name)

    def set_name(self, name: str) -> None:
        """What `anyccl status` is to call its communicator."""
        self._name = name
        if name and self.is_joined:
            self.handle.set_name(name)

    def check(self) -> None:
        """Raises if a job that started now could only fail."""
        self._raise_failure()
        self.handle.check() if self.is_joined else self._health()

    def prepare(self) -> None:
        """Has the thread join. A failure is raised by the next `join`."""

        def task() -> None:
            try:
                with torch.cuda.device(self.device):
                    self.join()
            except Exception as error:  # noqa: BLE001
                self._failure = self._failure or error

        if not self.is_joined:
            self.worker.later(task)

    def fail(self, error: BaseException) -> None:
        """Fails every rank, or they would take this one's next call for one that it has not made.

        A GPU's stream stays held.
        """
        error, rendezvous = signals.as_failure(error), self.rendezvous
        if self.is_joined:
            self.handle.fail(str(error))
            return
        self._failure = self._failure or error
        self.handle.abort()
        if rendezvous is not None:
            rendezvous.withdraw(self._failure)

    def give_up(self, in_streams_too: bool) -> None:
        """Aborts if a job that nobody has waited for has yet to end, or is still in a stream."""
        outcomes = list(self._outcomes)
        if all(
            each.has_succeeded() if in_streams_too else each.ended.is_set() for each in outcomes
        ):
            return
        # `finish` reports a failure.
        if self.settle_awaited() is None and not outcomes[-1].has_succeeded():
            self.abort()

    def settle_awaited(self) -> BaseException | None:
        """Waits for the jobs whose results the program may read, and returns a failure of theirs."""
        outcomes = list(self._outcomes)
        return self._settle([each for each in outcomes if each.is_awaited and each.ended.is_set()])

    def abort(self) -> None:
        """Releases a GPU's stream, with garbage in the outputs of the calls that are left."""
        rank = self._ranks[self._rank]
        self._failure = self._failure or Error(f"rank {rank} has aborted the group")
        self._is_aborted = True
        self.handle.abort()

    def revoke(self) -> None:
        """Like `abort`, but the communicator can still shrink."""
        self._is_aborted = True
        self.handle.call("revoke")

    def failure(self) -> BaseException | None:
        return self._failure or (self.handle.failure() if self.is_joined else None)

    def await_jobs(self) -> None:
        if (failure := self._settle(list(self._outcomes))) is not None:
            raise failure

    def finish(self) -> BaseException | None:
        """Waits for the jobs, and returns a failure of theirs that the program has not been given."""
        self.worker.close()
        # A job that has not ended by now was interrupted.
        failure = self._settle([each for each in list(self._outcomes) if each.ended.is_set()])
        if failure is None and self._has_captured:
            failure = self.handle.failure()
        if failure is not None:
            self.fail(failure)
            fail_followers()
        return self._if_unreported(failure)

    def close(self) -> BaseException | None:
        """Leaves, after `finish`. Returns a mistake that only shows now, such as a lost message."""
        _on_gpus.discard(self)
        pending.forget(self)
        self._outcomes.clear()
        self._has_captured = False
        self.rendezvous = None
        try:
            self.handle.close()
        except Error as error:
            return self._if_unreported(error)
        return None

    def _if_unreported(self, failure: BaseException | None) -> BaseException | None:
        return None if self._is_aborted or Reports.latest >= self._last_call else failure

    def _settle(self, outcomes: Sequence[Outcome]) -> BaseException | None:
        try:
            for outcome in () if self._is_aborted else outcomes:
                outcome.await_device(meanwhile=fail_followers)
        except Exception as error:  # noqa: BLE001
            return error
        return None

    def _is_in_stream(self) -> bool:
        return any(each.event and not each.event.query() for each in list(self._outcomes))

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def _time_on_gpu(self, work: Work) -> None:
        """The timeout is the communicator's, so a job's own applies to all until that job is done."""
        if work.is_captured:
            return
        if work.job.timeout is not None:
            self._timed = work.outcome
            self.handle.call("set_timeout", work.job.timeout, False)
        elif self._timed is not None and self._timed.has_succeeded():
            self._timed = None
            self.set_timeout(self._timeout)

    def _run_round(self, job: Job, stream: Any) -> None:
        job.load()
        _native.run([(self.handle, call) for call in job.calls], stream.cuda_stream, Mode.ENQUEUE)
        outcome = Outcome()
        outcome.event = stream.record_event()
        outcome.check = self.handle.check
        outcome.ended.set()
        outcome.await_device()
        self.handle.check()
        job.advance()

    def _run_on_host(self, work: Work, in_background: bool) -> None:
        job = work.job
        try:
            self.join()
            job.load()
            if job.timeout is not None:
                self.handle.call("set_timeout", job.timeout, False)
            stream = _native.OWN_STREAM if self.device.type == "xpu" else 0
            _native.run([(self.handle, call) for call in job.calls], stream)
            while job.advance():
                _native.run([(self.handle, call) for call in job.calls], stream)
            if job.timeout is not None:
                self.set_timeout(self._timeout)
            job.store()
        except Exception as error:  # noqa: BLE001 (it is the work's to raise)
            if in_background or not isinstance(error, ArgumentError | Unsupported):
                self.fail(error)
                work.end(error)
            else:
                self.refuse(work, error)
        else:
            work.end()

    def _watch_join(self, done: threading.Event) -> None:
        """A rank that has died or left will never join, and only the group knows of it."""
        while not done.wait(0.1):
            try:
                self._health()
            except Error as error:
                # It may have joined first, and then this rank is about to.
                if not done.wait(1):
                    self.fail(error)
                return


_on_gpus: "weakref.WeakSet[JobQueue]" = weakref.WeakSet()


def fail_followers() -> None:
    """Fails the queues whose work may be behind a failed call that holds a GPU's stream.

    They would wait for ever, or once the stream is released send that call's output to their peers.
    """
    queues = [queue for queue in list(_on_gpus) if queue.is_joined and not queue._is_aborted]
    for held in queues:
        if (failure := held.handle.failure()) is not None and held._is_in_stream():
            for queue in queues:
                if queue.device == held.device and queue._is_in_stream():
                    queue.fail(failure)


def enqueue(
    works: Sequence[tuple[JobQueue, Work]], stream: Any, is_aside: bool, mode: Mode = Mode.ENQUEUE
) -> bool:
    """Puts the jobs of one GPU's queues, which have joined, in `stream` as one group."""
    for _, work in works:
        if work.job.before_load:
            with torch.cuda.stream(stream):
                work.job.load()
    calls = [(queue.handle, call) for queue, work in works for call in work.job.calls]
    if not _native.run(calls, stream.cuda_stream, mode):
        return False
    for queue, work in works:
        job = work.job
        if is_aside:
            # The allocator must not reuse them before this stream is through with them.
            for tensor in job.tensors:
                if tensor.device == job.device:
                    tensor.record_stream(stream)
        if (job.has_copies or job.before_store) and not job.crosses_devices:
            with torch.cuda.stream(stream):
                job.store()
        work.end_in_stream(stream, queue.handle.check)
    return True
