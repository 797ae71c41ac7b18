"""How a new process and the job's rank 0 find each other.

The process draws a ticket in a store, and rank 0 answers with the id of a communicator for the two.
Anyone may be able to write to the store, so rank 0 takes nothing from it but the count of tickets.
Only a process with the job's key can join that communicator, and all else goes through it.
"""

import contextlib
import threading
import time

import torch.distributed as dist

from .. import _native
from .._native import Handle
from ..errors import ArgumentError, Error, RemoteError, Timeout
from . import regroup

_TICKETS, _ANSWERED = "anyccl/tickets", "anyccl/answered"
_INTERVAL = 0.1
# For how many seconds an answer is good, and how many may be open at once.
_ANSWER_TIMEOUT = 20.0
_MOST_OPEN = 32
# How often a new process tries. A try fails if the job loses a rank just then.
_TRIES = 4


def check_key() -> None:
    if not _native.setting("ANYCCL_SECRET"):
        raise ArgumentError(
            "anyone who can read the store could join the job; give its ranks and the new ones the "
            "same ANYCCL_SECRET"
        )


class Admission:
    """Rank 0's side. It runs on threads, so a process that never comes holds up no step."""

    def __init__(self, store: dist.Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._expected: dict[Handle, threading.Thread] = {}
        self._arrived: list[Handle] = []
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="anyccl", daemon=True)
        self._thread.start()

    def has_joiners(self) -> bool:
        """Whether a process has proved that it has the key, and still waits."""
        with self._lock:
            gone = [each for each in self._arrived if not _is_present(each)]
            self._arrived = [each for each in self._arrived if each not in gone]
            has_any = bool(self._arrived)
        for each in gone:
            dismiss(each)
        return has_any

    def take(self) -> list[Handle]:
        """The communicator with each such process, which the caller must `dismiss`."""
        with self._lock:
            arrived, self._arrived = self._arrived, []
        return arrived

    def close(self) -> None:
        self._is_closed.set()
        # It may be waiting for a store whose host is silent.
        self._thread.join(_ANSWER_TIMEOUT)
        with self._lock:
            expected = dict(self._expected)
        for handle, thread in expected.items():
            handle.abort()
            thread.join()
        for handle in self.take():
            dismiss(handle)

    def _serve(self) -> None:
        try:
            # An earlier rank 0 may have answered some.
            answered = self._count(_ANSWERED)
            while not self._is_closed.wait(_INTERVAL):
                tickets = self._count(_TICKETS)
                while answered < tickets and len(self._expected) < _MOST_OPEN:
                    self._answer(answered := answered + 1)
        except (RuntimeError, ValueError) as error:
            _native.warn(f"the job goes on, but can take no new ranks: {error}")

    def _count(self, key: str) -> int:
        """Adding zero would make a `FileStore` grow."""
        return int(self._store.get(key)) if self._store.check([key]) else 0

    def _answer(self, ticket: int) -> None:
        id, handle = _native.make_id(timeout=_ANSWER_TIMEOUT), Handle()
        thread = threading.Thread(target=self._await, args=(handle, id), name="anyccl", daemon=True)
        with self._lock:
            self._expected[handle] = thread
            thread.start()
        self._store.set(_answer_key(ticket), id.hex())
        self._store.set(_ANSWERED, str(ticket))

    def _await(self, handle: Handle, id: bytes) -> None:
        try:
            handle.join("cpu", 0, id, 0, 2, _ANSWER_TIMEOUT)
            with self._lock:
                self._arrived.append(handle)
        except Error:
            if not self._is_closed.is_set():
                _native.warn("a process has asked to join, but has died or has another key")
        finally:
            with self._lock:
                del self._expected[handle]


def join(store: dist.Store, timeout: float) -> regroup.Regrouped:
    """The new process's side. It waits so many seconds for the job to take it."""
    end = time.monotonic() + timeout
    for _ in range(_TRIES):
        id, sponsor = _ask(store, end), Handle()
        try:
            _native.interruptibly(
                lambda: sponsor.join("cpu", 0, id, 1, 2, _ANSWER_TIMEOUT),  # noqa: B023 (it runs now)
                sponsor.abort,
            )
            sponsor.call("set_timeout", max(end - time.monotonic(), _INTERVAL), False)
            return regroup.join(sponsor)
        except Error as error:
            if time.monotonic() > end:
                raise Timeout(f"the job has not taken this process in time: {error}") from None
            failure = error
        finally:
            dismiss(sponsor)
    raise RemoteError(f"this process cannot join; is its ANYCCL_SECRET the job's? {failure}")


def dismiss(handle: Handle) -> None:
    handle.abort()
    with contextlib.suppress(Error):
        handle.close()


def _ask(store: dist.Store, end: float) -> bytes:
    key = _answer_key(store.add(_TICKETS, 1))
    while not store.check([key]):
        if time.monotonic() > end:
            raise Timeout("no job has answered in time; it must be running, with the same store")
        time.sleep(_INTERVAL / 5)
    answer = store.get(key)
    try:
        return bytes.fromhex(answer.decode())
    except ValueError:
        raise Error(f"the store's {key} is not an answer of anyccl's") from None


def _answer_key(ticket: int) -> str:
    return f"anyccl/answer/{ticket}"


def _is_present(joiner: Handle) -> bool:
    try:
        joiner.check()
        joiner.call("check_present", 1)
    except Error:
        return False
    return True
