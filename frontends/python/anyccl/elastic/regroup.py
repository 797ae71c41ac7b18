"""How ranks agree on their next group, though any of them may die meanwhile.

A death can leave some ranks with a new group that others have failed to make. So a rank keeps every
group that it has made on the way, until a barrier in the last one shows that all ranks have that.
After a failure it shrinks its newest group. If a rank that still lives has left that one, no rank
can have passed the barrier, and all go back to the group before.
"""

import contextlib
import ctypes
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from .. import _native
from .._native import Call, Handle, Kind
from ..backend.devices import CPU
from ..backend.group import Group
from ..backend.queue import JobQueue
from ..errors import Error, RemoteError, Timeout
from . import losses
from .store import GroupStore

# The id of a new group, its size, its timeout, and a new rank's number in it.
_INVITATION = struct.Struct(f"<{_native.ID_BYTES}sIdI")
# For how many seconds new ranks may hold up the job.
_JOIN_TIMEOUT = 60.0
# How often ranks try again although none was lost.
_RETRIES = 3


class Regrouped(NamedTuple):
    group: Group
    store: GroupStore
    # The ranks of the old group that are not in this one.
    lost: list[int]


def shrink(group: Group) -> Regrouped:
    """All ranks that are not lost call it. The caller must then abort the old group."""
    with _attempts(group) as attempts:
        return attempts.recover()


def grow(group: Group, joiners: Sequence[Handle]) -> Regrouped:
    """Like `shrink`, for a group that works. Rank 0 has a communicator with each new rank.

    If any rank fails meanwhile, the result may lack the new ones.
    """
    with _attempts(group) as attempts:
        try:
            return attempts.renew(joiners)
        except Error as error:
            if group.rank == 0:
                _native.warn(f"the job could not take its new ranks: {error}")
            return attempts.recover()


def join(sponsor: Handle) -> Regrouped:
    """A new rank's side of `grow`. `sponsor` is its communicator with rank 0."""

    def check() -> None:
        sponsor.check()
        sponsor.call("check_present", 0)

    id, size, timeout, rank = _INVITATION.unpack(_broadcast(sponsor, bytes(_INVITATION.size)))
    with _attempts(group := _meet(id, rank, size, timeout, check)) as attempts:
        try:
            return attempts.confirm()
        except Error:
            regrouped = attempts.recover()
    _abort(group)
    return regrouped


class _Attempt(NamedTuple):
    group: Group
    # For each of its ranks that were in the first group, the number there. New ranks come last.
    origins: list[int]


class _Attempts:
    """The group that the ranks have started from, and those that this rank has made since."""

    def __init__(self, first: Group) -> None:
        self.stack = [_Attempt(first, list(range(len(first.ranks))))]

    def recover(self) -> Regrouped:
        sizes: list[int] = []
        while True:
            self._shrink()
            sizes.append(len(self.stack[-1].group.ranks))
            try:
                return self.renew([])
            except Error:
                if sizes.count(sizes[-1]) > _RETRIES:
                    raise

    def renew(self, joiners: Sequence[Handle]) -> Regrouped:
        """Starts afresh, which also has errors call the ranks by their new numbers."""
        group, origins = self.stack[-1]
        members, start = len(group.ranks), time.monotonic()
        id = _native.make_id(timeout=group.timeout) if group.rank == 0 else b""
        invitation = _INVITATION.pack(id, members + len(joiners), group.timeout, 0)
        id, size, _, _ = _INVITATION.unpack(_broadcast(group.host.handle, invitation))
        for rank, joiner in enumerate(joiners, members):
            _broadcast(joiner, _INVITATION.pack(id, size, group.timeout, rank))

        def check() -> None:
            group.check_members()
            for joiner in joiners:
                joiner.call("check_present", 1)
            if joiners and time.monotonic() > start + _JOIN_TIMEOUT:
                raise Timeout(f"a new rank has not come within {_JOIN_TIMEOUT:.0f} s")

        self.stack.append(_Attempt(_meet(id, group.rank, size, group.timeout, check), origins))
        return self.confirm()

    def confirm(self) -> Regrouped:
        group, origins = self.stack[-1]
        store = GroupStore(group.mailbox)
        _native.run([(group.host.handle, Call(Kind.BARRIER))])
        for attempt in self.stack[1:-1]:
            _abort(attempt.group)
        return Regrouped(group, store, sorted({*self.stack[0].origins} - {*origins}))

    def _shrink(self) -> None:
        while True:
            group, origins = self.stack[-1]
            lost = losses.known(group)
            if group.rank in lost:
                raise RemoteError(
                    f"the others have given up rank {group.ranks[group.rank]}, which can come back "
                    "only as a new rank"
                )
            _interrupt(group, lost)
            try:
                child = group.shrink(lost, aborts=False)
            except Timeout:
                raise
            except Error:
                if losses.await_more(group, lost) != lost:
                    continue
                if len(self.stack) == 1:
                    raise
                _abort(self.stack.pop().group)
            else:
                left = [origin for rank, origin in enumerate(origins) if rank not in lost]
                self.stack.append(_Attempt(child, left))
                return


@contextlib.contextmanager
def _attempts(first: Group) -> Iterator[_Attempts]:
    """A rank that gives up leaves all of its groups, so that no other waits for it."""
    attempts = _Attempts(first)
    try:
        yield attempts
    except BaseException as error:
        for attempt in reversed(attempts.stack):
            if not isinstance(error, Error):
                losses.resign(attempt.group)
            _abort(attempt.group)
        raise


def _interrupt(group: Group, lost: list[int]) -> None:
    """Fails the group on every rank, so that those which have noticed nothing come too."""
    reason = "the ranks must form a new group"
    if lost:
        reason = f"ranks {[group.ranks[rank] for rank in lost]} are lost, so {reason}"
    group.host.fail(RemoteError(reason))
    group.release_streams()


class _KnownId(NamedTuple):
    """The rendezvous of ranks that have their id already."""

    id: bytes

    def meet(self, check: Callable[[], None]) -> contextlib.AbstractContextManager[bytes]:
        return contextlib.nullcontext(self.id)

    def withdraw(self, error: BaseException) -> None:
        """The others find out when this rank interrupts the group that it has come from."""


def _meet(id: bytes, rank: int, size: int, timeout: float, check: Callable[[], None]) -> Group:
    ranks = list(range(size))
    host = JobQueue(ranks, rank, CPU, timeout, check)
    host.rendezvous = _KnownId(id)
    try:
        host.join()
    except BaseException:
        host.close()
        raise
    return Group(host, ranks, rank, timeout)


def _broadcast(handle: Handle, data: bytes) -> bytes:
    """Rank 0's `data`."""
    buffer = ctypes.create_string_buffer(data, len(data))
    address = ctypes.addressof(buffer)
    _native.run([(handle, Call(Kind.BROADCAST, address, address, len(data)))])
    return buffer.raw


def _abort(group: Group) -> None:
    with contextlib.suppress(Error):
        group.abort()
