"""A process group for torchft's `Manager`. Only this module needs torchft."""

import contextlib
import threading
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torchft.process_group import ProcessGroupWrapper

from .backend import patches
from .backend.group import Group
from .backend.watchdog import Watchdog
from .backend.work import NO_TIMEOUT
from .errors import ArgumentError, Error, Unsupported

__all__ = ["ProcessGroupAnyccl"]


class ProcessGroupAnyccl(ProcessGroupWrapper):
    """Takes the place of `ProcessGroupNCCL` or `ProcessGroupGloo`, for tensors on any device.

    `timeout` is how long start-up and each call wait for a late rank. A death is noticed at once.
    """

    def __init__(self, timeout: timedelta = timedelta(seconds=60)) -> None:
        super().__init__(timeout)
        self._group: Group | None = None
        self._watchdog: Watchdog | None = None
        # Why the last group has ended, until there is another.
        self._failure: BaseException | None = None
        self._ending = threading.RLock()

    def allreduce(self, tensors: list[Tensor], opts: object) -> dist.Work | None:
        """If the group fails, `wait` returns False, and `errored` has the cause.

        torchft's DistributedDataParallel cannot go on from an all-reduce that raises. The manager
        asks `errored` before it commits a step.
        """
        try:
            work = super().allreduce(tensors, opts)
        except (ArgumentError, Unsupported):
            raise
        except Error as error:
            self._failure = self._failure or error
            return _QuietWork(None, tensors)
        # A call that is not asynchronous need not return work.
        return None if work is None else _QuietWork(work, tensors)

    def errored(self) -> BaseException | None:
        """The failure since the last `configure`, if any. It first waits for all collectives."""
        group, watchdog = self._group, self._watchdog
        if group is None or watchdog is None:
            return self._failure
        try:
            group.await_calls()
            failure = group.failure()
        except Error as error:
            failure = error
        # These come last, since they are set before any stream is released.
        return self._failure or watchdog.failure or failure

    def abort(self, errored: bool = True) -> None:
        """Ends this rank's calls, from any thread. torchft also calls it before each new group."""
        with self._ending:
            if self._group is not None and self._watchdog is not None:
                cause = self._watchdog.failure or self._group.failure()
                self._failure = cause or Error(f"rank {self._group.rank} has aborted the group")
            self._forget_group()
            with contextlib.suppress(Error):
                super().abort(errored)
            self._pg = None

    def shutdown(self) -> None:
        """Finishes this rank's calls, and leaves the group."""
        try:
            if (group := self._pg) is not None:
                group.shutdown()
        finally:
            with self._ending:
                self._forget_group()
                super().shutdown()

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        if (group := self._group) is not None:
            group.set_timeout(timeout.total_seconds())

    def rank(self) -> int:
        return self.parent.rank()

    def getBackendName(self) -> str:
        return "torchft-anyccl"

    @property
    def parent(self) -> dist.ProcessGroup:
        if (group := self._pg) is None:
            cause = f": {self._failure}" if self._failure else ""
            raise Error(f"the process group must be configured{cause}")
        return group

    def _create_pg(self, store: dist.Store, rank: int, world_size: int) -> dist.ProcessGroup:
        try:
            group = Group.meet(store, list(range(world_size)), rank, self._timeout.total_seconds())
        except RuntimeError as error:
            self._failure = error
            raise
        backend = patches.backend_of(group, f"torchft quorum {self._quorum_id}")
        process_group = dist.ProcessGroup(store, rank, world_size)
        custom = dist.ProcessGroup.BackendType.CUSTOM
        process_group._set_default_backend(custom)
        for device in dist.Backend.backend_capability["anyccl"]:
            process_group._register_backend(torch.device(device), custom, backend)
        # The manager waits for the GPU before it asks `errored`.
        self._watchdog = Watchdog(lambda: [group], lambda: True)
        self._group, self._failure = group, None
        return process_group

    def _forget_group(self) -> None:
        watchdog, self._watchdog, self._group = self._watchdog, None, None
        if watchdog is not None:
            watchdog.stop()


class _QuietWork(dist.Work):
    """Work that does not raise its failure. Without `work`, the call has failed to start."""

    def __init__(self, work: dist.Work | None, tensors: list[Tensor]) -> None:
        super().__init__()
        self._work, self._tensors = work, tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._work is None:
            return False
        try:
            return self._work.wait(timeout or NO_TIMEOUT)
        except Error:
            # Then it is only the wait that has timed out, and `errored` would say nothing.
            if self._work.exception() is None:
                raise
            return False

    def block_current_stream(self) -> None:
        self.wait()

    synchronize = block_current_stream

    def get_future(self) -> Future:
        if self._work is not None:
            with contextlib.suppress(Error):
                return self._work.get_future().then(lambda _: self._tensors)
        future: Future = Future()
        future.set_result(self._tensors)
        return future
