"""Runs jobs in order on one communicator."""

import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .. import _native
from .._native import Handle, Mode
from ..errors import Error, Timeout
from .job import Job
from .work import Work


class Lane:
    """A communicator that joins when it is first used, and a thread for what must not block.

    `ranks` are the global ranks of its members, and `health` raises if the group has failed.
    """

    def __init__(
        self,
        store: dist.Store,
        ranks: Sequence[int],
        rank: int,
        device: torch.device,
        timeout: float,
        health: Callable[[], None],
    ) -> None:
        self.device, self.handle = device, Handle(ranks)
        self._store, self._ranks, self._rank = store, ranks, rank
        self._timeout, self._health = timeout, health
        self._joined = False
        self._failure: Exception | None = None
        self._changed = threading.Condition()
        self._queue: deque[Callable[[], None]] = deque()
        self._running = 0
        self._closed = False
        self._last_ended: threading.Event | None = None
        self._thread: threading.Thread | None = None

    def job(self) -> Job:
        return Job(self.device, self._rank, len(self._ranks))

    def run(self, work: Work, in_background: bool) -> None:
        """Starts a collective.

        A GPU's is always enqueued by the caller: another thread's launch can stall for as long as
        the caller waits for the GPU.
        """
        if self.device.type == "cpu":
            self._last_ended = work.ended
            task = functools.partial(self._run_on_host, work)
            if in_background:
                self.later(task)
            else:
                self.now(task)
            return
        current = torch.cuda.current_stream(self.device)
        self.join()
        if in_background:
            self.stream.wait_stream(current)
        enqueue([(self, work)], self.stream if in_background else current, in_background)

    def post(self, work: Work) -> None:
        """Starts a message, without waiting for its peer to have called."""
        if self.device.type == "cpu":
            self.run(work, in_background=True)
            return
        ready = torch.cuda.current_stream(self.device).record_event()

        def attempt(mode: Mode) -> bool:
            self.stream.wait_event(ready)
            return enqueue([(self, work)], self.stream, True, mode)

        def task() -> None:
            try:
                with torch.cuda.device(self.device):
                    self.join()
                    attempt(Mode.ENQUEUE)
            except Exception as error:  # noqa: BLE001 (it is the work's to raise)
                work.end(error)

        if not (self._joined and self._is_idle() and attempt(Mode.ENQUEUE_IF_CONNECTED)):
            self._last_ended = work.ended
            self.later(task)

    @functools.cached_property
    def stream(self) -> Any:
        return torch.cuda.Stream(self.device, priority=-1)

    def join(self) -> None:
        """Waits for all ranks, unless it has before."""
        if self._failure is not None:
            raise self._failure
        if self._joined:
            return
        done = threading.Event()
        threading.Thread(target=self._watch_join, args=(done,), daemon=True).start()
        try:
            plugin = "cpu" if self.device.type == "cpu" else "hip" if torch.version.hip else "cuda"
            id, size = self._share_id(), len(self._ranks)
            self.handle.join(plugin, self.device.index or 0, id, self._rank, size, self._timeout)
            self._joined = True
        except Exception as error:
            if self._failure is None:
                self._failure = error
                raise
            raise self._failure from None
        finally:
            done.set()

    def prepare(self) -> None:
        """Has the thread join. A failure is raised by the next `join`."""

        def task() -> None:
            try:
                with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
                    self.join()
            except Exception as error:  # noqa: BLE001
                self._failure = self._failure or error

        if not self._joined:
            self.later(task)

    def later(self, task: Callable[[], None]) -> None:
        """Has the thread do `task`, which must not raise, after those before it."""
        with self._changed:
            if self._closed:
                raise Error("the process group has been destroyed")
            self._queue.append(task)
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="anyccl", daemon=True)
                self._thread.start()
            self._changed.notify_all()
        # A future's callback may wait for the call that it makes.
        if threading.current_thread() is self._thread:
            while self._queue:
                self._queue.popleft()()

    def now(self, task: Callable[[], None]) -> None:
        """Like `later`, but saves waking the thread if there is nothing before it."""
        with self._changed:
            mine = self._is_idle()
            self._running += mine
        if mine:
            self._perform(task)
        else:
            self.later(task)

    def _is_idle(self) -> bool:
        with self._changed:
            return not (self._running or self._queue)

    def give_up(self) -> None:
        """Aborts if a job has yet to end, which nobody can have waited for."""
        if self._last_ended is not None and not self._last_ended.is_set():
            self.abort()

    def drain(self) -> None:
        """Waits until the thread has nothing to do."""
        if threading.current_thread() is not self._thread:
            with self._changed:
                self._changed.wait_for(self._is_idle)

    def abort(self, reason: Exception | None = None) -> None:
        rank = self._ranks[self._rank]
        self._failure = self._failure or reason or Error(f"rank {rank} has aborted the group")
        self.handle.abort()

    def close(self) -> None:
        self.drain()
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        # A thread that outlives the interpreter cannot let go of its tensors.
        if self._thread not in (None, threading.current_thread()):
            self._thread.join()  # type: ignore[union-attr]
        self.handle.close()

    def _run_on_host(self, work: Work) -> None:
        try:
            self.join()
            _native.run([(self.handle, call) for call in work.job.calls])
            work.job.copy_back()
        except Exception as error:  # noqa: BLE001 (it is the work's to raise)
            work.end(error)
        else:
            work.end()

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or (self._queue and not self._running))
                if not self._queue:
                    return
                task = self._queue.popleft()
                self._running += 1
            self._perform(task)
            del task

    def _perform(self, task: Callable[[], None]) -> None:
        try:
            task()
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    def _share_id(self) -> bytes:
        """Each rank takes its own copy away, so that a later group cannot find a stale one."""
        if self._rank == 0:
            id = _native.make_id(timeout=self._timeout)
            for rank in range(1, len(self._ranks)):
                self._store.set(str(rank), id.hex())
            return id
        # A blocking `get` would hold up every other user of the store.
        key, start = str(self._rank), time.monotonic()
        while not self._store.check([key]):
            waited = time.monotonic() - start
            if self._failure is not None:
                raise self._failure
            if 0 < self._timeout < waited:
                raise Timeout(
                    f"rank {self._ranks[self._rank]} has waited {waited:.1f}s for rank "
                    f"{self._ranks[0]} to make its first call, which is longer than the timeout"
                )
            time.sleep(min(0.001 + waited / 16, 0.1))
        id = bytes.fromhex(self._store.get(key).decode())
        self._store.delete_key(key)
        return id

    def _watch_join(self, done: threading.Event) -> None:
        """A rank that has died will never join, and only the group knows of it."""
        while not done.wait(0.1):
            try:
                self._health()
            except Error as error:
                self.abort(error)
                return


def enqueue(
    works: Sequence[tuple[Lane, Work]], stream: Any, is_aside: bool, mode: Mode = Mode.ENQUEUE
) -> bool:
    """Puts the jobs of one GPU's lanes, which have joined, in `stream` as one group."""
    calls = [(lane.handle, call) for lane, work in works for call in work.job.calls]
    if not _native.run(calls, stream.cuda_stream, mode):
        return False
    for lane, work in works:
        job = work.job
        if is_aside:
            # The allocator must not reuse them before this stream is through with them.
            for tensor in job.tensors:
                if tensor.device == job.device:
                    tensor.record_stream(stream)
        if not job.crosses_devices():
            with torch.cuda.stream(stream):
                job.copy_back()
        work.end_in_stream(stream, lane.handle.check)
    return True
