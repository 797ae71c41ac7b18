"""A rank's part of a process group: its queues, from start-up to their end."""

import os
import sys
import threading
import warnings
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _native
from .._native import Call, Kind
from . import batches, devices, monitored, signals
from .devices import CPU
from .job import Job
from .mailbox import Mailbox
from .messages import Messages
from .queue import JobQueue, fail_followers
from .rendezvous import Handshake, StoreRendezvous
from .work import Reports, Work, work_of


class Group:
    """The ranks meet at once on their CPUs, to learn of each other's failures and to pass notes.

    Collectives get a second communicator at the first of them, when the device is known.
    """

    def __init__(self, host: JobQueue, ranks: list[int], rank: int, timeout: float) -> None:
        """`host` has joined on the CPUs, and `ranks` are its members' global numbers."""
        self.ranks, self.rank, self.timeout = ranks, rank, timeout
        # The `device_id` that the program has given.
        self.bound_device: torch.device | None = None
        self.collectives: JobQueue | None = None
        self.host = host
        self._lock = threading.RLock()
        self._monitored_barriers = 0
        self._name = ""
        # Whether a signal's handler has aborted it, and could not close it.
        self._is_abandoned = False
        self.mailbox = Mailbox(host.handle, ranks, rank, timeout)
        self.messages = Messages(self.mailbox, self._choose_device)
        self.mailbox.open()
        _open.append((os.getpid(), self))

    @classmethod
    def meet(cls, store: dist.Store, ranks: list[int], rank: int, timeout: float) -> "Group":
        for group in [each for pid, each in _open if each._is_abandoned and pid == os.getpid()]:
            group.abort()
        host = JobQueue(ranks, rank, CPU, timeout, lambda: None)
        host.rendezvous = StoreRendezvous(dist.PrefixStore("host", store), ranks, rank, timeout)
        host.join()
        return cls(host, ranks, rank, timeout)

    def shrink(self, excluded: Sequence[int], aborts: bool) -> "Group":
        """It works after a failure. With `aborts`, this group's calls end first."""
        if aborts:
            self.release_streams()
            self.host.revoke()
        handle = self.host.handle
        child = _native.interruptibly(lambda: handle.shrink(excluded), handle.abort)
        ranks = [name for rank, name in enumerate(self.ranks) if rank not in excluded]
        rank = ranks.index(self.ranks[self.rank])
        host = JobQueue(ranks, rank, CPU, self.timeout, lambda: None)
        host.adopt(child)
        host.set_timeout(self.timeout)
        return Group(host, ranks, rank, self.timeout)

    def set_name(self, name: str) -> None:
        self._name = f"group {name}"
        self.host.set_name(f"group {name}, notes")

    def set_timeout(self, seconds: float) -> None:
        self.timeout = self.mailbox.timeout = seconds
        for queue in self._queues():
            queue.set_timeout(seconds)

    def run(
        self,
        name: str,
        first: Tensor | None,
        add: Callable[..., None],
        calls: Sequence[tuple],
        is_async: bool,
        timeout: float | None,
        kind: type[Job] = Job,
    ) -> Work:
        """Starts a collective. `add` is the method of a job that takes each of `calls`."""
        signals.refuse_if(signals.is_held(self._lock))
        # The call must not follow messages that will never start.
        batches.incomplete()
        with self._lock:
            queue = self.collectives or self._make_queue(first)
            job = queue.job(kind)
            job.timeout = timeout
            parts: list[int] = []
            for index, arguments in enumerate(calls):
                add(job, *arguments)
                parts += [index] * (len(job.uses) - len(parts))
            # Not before, since a call with wrong arguments is as if it had not been made.
            if self.collectives is None:
                self._start_handshake(queue, name, timeout)
        if first is not None and first.is_cuda and queue.device == CPU:
            warnings.warn(_THROUGH_HOST, stacklevel=1)
        if len(calls) > 1 and job.has_dependent_parts(parts):
            return _run_apart(queue, add, calls, is_async, timeout)
        work = work_of(job)
        work.profile(name)
        queue.run(work, is_async)
        return work

    def barrier(self, is_async: bool, timeout: float | None) -> Work:
        """It follows this rank's earlier collectives, and on a GPU its current stream."""
        if self.collectives is None:
            queue, work = self.host, work_of(self._handshake(None, timeout))
        else:
            queue, work = self.collectives, work_of(self.collectives.job())
            work.job.calls.append(Call(Kind.BARRIER))
            work.job.timeout = timeout
            work.blocks = True
        work.profile("barrier")
        # On a GPU, the queue's own stream has the copies of the earlier collectives.
        queue.run(work, is_async or not queue.is_blocking)
        return work

    def monitored_barrier(self, timeout: float | None, names_all: bool) -> None:
        self._monitored_barriers += 1
        seconds = self.timeout if timeout is None else timeout
        monitored.barrier(self.mailbox, self._monitored_barriers, seconds, names_all)

    def failure(self) -> BaseException | None:
        """That of one of its communicators, if any has failed."""
        return next(filter(None, (queue.failure() for queue in self._queues())), None)

    def check_members(self) -> None:
        """Raises if one of them will never join."""
        self.host.handle.check()
        for member in range(len(self.ranks)):
            self.host.handle.call("check_present", member)

    def await_calls(self) -> None:
        for queue in filter(None, (self.host, self.collectives)):
            queue.await_jobs()

    def release_streams(self) -> None:
        """Ends its collectives and messages, from any thread. It can still shrink."""
        self._abort(but=self.host)

    def abort(self) -> None:
        if signals.has_interrupted_a_call():
            self._abandon()
            return
        self._abort()
        self.shutdown()

    def shutdown(self) -> None:
        """Finishes what was started, but for receives that no message comes for.

        It raises a failure of those calls that the program has not been given, since closing lets
        the program read their outputs.
        """
        if signals.has_interrupted_a_call():
            self._leave_from_handler()
            return
        # A program that is on its way out with an exception has a better one.
        unmatched = None if sys.exc_info()[0] else self.messages.await_receives()
        self.messages.stop_receiving()
        lost = self.messages.finish()
        failures = [
            failure for queue in self._queues() for failure in (queue.finish(), queue.close())
        ]
        self._close()
        for failure in filter(None, [*failures, lost, unmatched]):
            Reports.note()
            raise failure

    def _leave_from_handler(self) -> None:
        failures = [queue.settle_awaited() for queue in self._queues()]
        self._abandon()
        for failure in filter(None, failures):
            Reports.note()
            raise failure

    def _abandon(self) -> None:
        """The interrupted call may hold any lock, so the rest waits for a new group or the exit."""
        self._is_abandoned = True
        self._abort_communicators()

    def _abort(self, but: JobQueue | None = None) -> None:
        self._abort_communicators(but)
        self.messages.abort()

    def _abort_communicators(self, but: JobQueue | None = None) -> None:
        self.messages.refuse_more()
        fail_followers()
        # All of them first, since freeing one's GPU memory waits for the others' work.
        for queue in self._queues():
            if queue is not but:
                queue.abort()

    def _close(self) -> None:
        self.messages.close()
        self.mailbox.close()
        _open[:] = [entry for entry in _open if entry[1] is not self]

    def _handshake(self, collective: str | None, timeout: float | None) -> Handshake:
        handshake = Handshake(self.host, self.ranks, self.rank, self.timeout, collective)
        handshake.timeout = timeout
        return handshake

    def _start_handshake(self, queue: JobQueue, collective: str, timeout: float | None) -> None:
        queue.rendezvous = handshake = self._handshake(collective, timeout)
        work = Work(handshake)
        handshake.outcome = work.outcome
        try:
            self.host.run(work, in_background=True)
            self.collectives = queue
        except BaseException as error:
            self.host.fail(error)
            raise

    def _make_queue(self, first: Tensor | None) -> JobQueue:
        device = self._choose_device(first)
        queue = JobQueue(self.ranks, self.rank, device, self.timeout, self.check_members)
        queue.set_name(self._name)
        return queue

    def _choose_device(self, first: Tensor | None) -> torch.device:
        return devices.choose(first, self.bound_device, self.timeout)

    def _queues(self) -> list[JobQueue]:
        """In the order in which they close."""
        collectives = [self.collectives] if self.collectives else []
        return [*self.messages.queues(), *collectives, self.host]


_THROUGH_HOST = (
    "this rank is on the CPU, so anyccl copies its GPU tensors through host memory; call "
    "torch.cuda.set_device before the first collective, and do not set ANYCCL_DEVICE=cpu"
)
_open: list[tuple[int, Group]] = []


@_native.at_exit
def _leave() -> None:
    groups = [group for process, group in reversed(_open) if process == os.getpid()]
    queues = [queue for group in groups for queue in group._queues()]
    if _native.is_failing():
        for group in groups:
            group._abort()
    for queue in queues:
        queue.give_up(in_streams_too=False)
    for group in groups:
        group.messages.stop_receiving()
    for group in groups:
        if (lost := group.messages.finish()) is not None:
            _native.fail_at_exit(lost)
    for queue in queues:
        failure = queue.finish()
        if failure is not None and not queue.is_blocking:
            # Its stream stays held, since the program's exit handlers may yet read the outputs.
            queue.handle.leak()
        else:
            failure = queue.close() or failure
        if failure is not None:
            _native.fail_at_exit(failure)
    for group in groups:
        group._close()


def _run_apart(
    queue: JobQueue,
    add: Callable[..., None],
    calls: Sequence[tuple],
    is_async: bool,
    timeout: float | None,
) -> Work:
    """Runs coalesced calls one after another. The last one's work stands for them all."""
    works: list[Work] = []
    for arguments in calls:
        work = work_of(queue.job())
        work.job.timeout = timeout
        add(work.job, *arguments)
        if len(works) == len(calls) - 1:
            work.job.before_store += works
            work.job.results[:0] = [result for each in works for result in each.job.results]
        queue.run(work, is_async)
        works.append(work)
    return works[-1]
