"""Blocking collectives on NumPy arrays and other DLPack objects."""

import json
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_bool
from typing import Any, Literal

from . import _native, _sycl
from ._dlpack import Array, View, view
from ._native import OPS, TYPES, Call, Handle, Kind
from .errors import ArgumentError, Unsupported
from .launcher import Launch

Op = Literal["sum", "product", "max", "min", "mean"]


def init(*, device: str | None = None, timeout: float | None = None) -> "Communicator":
    """Joins the job that torchrun, mpirun or srun has started."""
    launch = Launch.detect()
    id = _native.make_id(launched=True, timeout=timeout or 0)
    return Communicator(id, launch.rank, launch.size, device=device, timeout=timeout)


def unique_id() -> bytes:
    """The id of a new communicator. One rank makes it, and hands it to the others by any means."""
    return _native.make_id()


class Communicator:
    """One rank of a set that make the same calls in the same order.

    A call returns when it is done, and releases the GIL until then. Arrays must be contiguous
    and on this rank's device. With `n` ranks, a *block* is one `n`-th of the larger array.
    """

    rank: int
    size: int
    device: str

    def __init__(
        self,
        id: bytes,
        rank: int,
        size: int,
        *,
        device: str | None = None,
        timeout: float | None = None,
        context: Any = None,
    ) -> None:
        """Waits until all ranks have joined.

        `device` is such as "cpu", "cuda:0" or "hip:1"; by default it is `ANYCCL_DEVICE`, else the
        GPU in use, else the CPU. `timeout` is the most seconds to wait for a late rank.
        `context` is the program's own, for a plugin that takes one: its address, or a
        `dpctl.SyclContext`.
        """
        plugin, _, ordinal = (device or "").partition(":")
        if ordinal and not (ordinal.isdecimal() and int(ordinal) < 2**32):
            raise ArgumentError(f"{device!r} is not a device, such as 'cpu' or 'cuda:0'")
        if timeout is not None and not timeout > 0:
            raise ArgumentError(f"the timeout must be positive, not {timeout}")
        handle = Handle()
        native = _sycl.address_of(context)
        handle.join(plugin or None, int(ordinal or 0), id, rank, size, timeout or 0, context=native)
        self._adopt(handle, context)

    def all_reduce(self, data: Array, op: Op = "sum", *, out: Array | None = None) -> None:
        """Every rank gets the reduction of all ranks' `data`, in `out` or else in place."""
        self._reduce(Kind.ALL_REDUCE, data, data if out is None else out, op)

    def reduce(self, data: Array, root: int, op: Op = "sum", *, out: Array | None = None) -> None:
        """The root gets the reduction of all ranks' `data`, in `out` or else in place."""
        target = data if out is None else out
        self._reduce(Kind.REDUCE, data, target if root == self.rank else None, op, root)

    def reduce_scatter(self, data: Array, out: Array, op: Op = "sum") -> None:
        """Rank `r` gets the reduction of all the blocks `r`."""
        self._reduce(Kind.REDUCE_SCATTER, data, out, op, blocks=self.size)

    def broadcast(self, data: Array, root: int) -> None:
        """Every rank's `data` becomes the root's."""
        own = self._view(data, "data", writes=root != self.rank)
        self._run(Call(Kind.BROADCAST, own.address, own.address, own.nbytes, root), own)

    def all_gather(self, data: Array, out: Array) -> None:
        """Block `r` of `out` becomes the `data` of rank `r`."""
        self._move(Kind.ALL_GATHER, data, 1, out, self.size)

    def all_to_all(self, data: Array, out: Array) -> None:
        """Block `r` of `data` goes to rank `r`, and block `r` of `out` comes from it."""
        self._move(Kind.ALL_TO_ALL, data, self.size, out, self.size)

    def gather(self, data: Array, out: Array | None, root: int) -> None:
        """Block `r` of the root's `out` becomes the `data` of rank `r`."""
        self._move(Kind.GATHER, data, 1, out, self.size if root == self.rank else 0, root)

    def scatter(self, data: Array | None, out: Array, root: int) -> None:
        """Rank `r` gets block `r` of the root's `data`."""
        self._move(Kind.SCATTER, data, self.size if root == self.rank else 0, out, 1, root)

    def send(self, data: Array, to: int) -> None:
        """Sends `data`. Ranks that send to each other must do so in a `group`."""
        self._move(Kind.SEND, data, 1, None, 0, to)

    def recv(self, out: Array, source: int) -> None:
        """Fills `out` with the next message from `source`, which must have as many bytes."""
        self._move(Kind.RECEIVE, None, 0, out, 1, source)

    def barrier(self) -> None:
        """Returns once every rank has called it."""
        self._run(Call(Kind.BARRIER))

    @contextmanager
    def group(self) -> Iterator[None]:
        """Collects this thread's calls, and runs them side by side at the end of the block."""
        if hasattr(self._thread, "group"):
            yield
            return
        collected: list[tuple[Call, object]] = []
        self._thread.group = collected
        try:
            yield
        finally:
            del self._thread.group
        _native.run([(self._handle, call) for call, _ in collected], self._stream)

    def split(self, color: int | None, key: int = 0) -> "Communicator | None":
        """The ranks of one color, ordered by key. All ranks call it; no color gives nothing."""
        if not (0 <= (color or 0) < 2**32 and -(2**31) <= key < 2**31):
            raise ArgumentError(f"color {color} or key {key} is out of range")
        child = Handle()
        self._handle.call("split", child.address, -1 if color is None else color, key)
        return None if color is None else self._child(child)

    def shrink(self, excluded: Iterable[int]) -> "Communicator":
        """The other ranks, in their order, all of which call it alike. It works after a failure."""
        ranks = list(excluded)
        if odd := [rank for rank in ranks if not 0 <= rank < self.size]:
            raise ArgumentError(f"there is no rank {odd[0]} among {self.size} ranks")
        return self._child(self._handle.shrink(ranks))

    def lost_ranks(self) -> list[int]:
        """The ranks that this one knows to have died or gone silent, for `shrink`."""
        flags = [c_bool() for _ in range(self.size)]
        for rank, flag in enumerate(flags):
            self._handle.call("is_lost", rank, byref(flag))
        return [rank for rank, flag in enumerate(flags) if flag]

    def counters(self) -> dict[str, Any]:
        """What this rank is doing, how long it has waited, and what it has sent."""
        counters: dict[str, Any] = json.loads(self._handle.counters())
        return counters

    def set_name(self, name: str) -> None:
        """Gives it a name in `anyccl status`, in metrics and in traces."""
        self._handle.set_name(name)

    def revoke(self) -> None:
        """Like `abort`, but this rank can still `shrink`."""
        self._handle.call("revoke")

    def abort(self) -> None:
        """Ends this rank's calls, from any thread. Ranks that need more of it get an error."""
        self._handle.abort()

    def close(self) -> None:
        """Leaves the communicator, once what this rank has sent is delivered.

        It raises if data was lost and no call has said so, as when a message was never received.
        """
        self._handle.close()

    def __enter__(self) -> "Communicator":  # noqa: PYI034
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            self.abort()
        self.close()

    def __repr__(self) -> str:
        return f"<anyccl.Communicator: rank {self.rank} of {self.size} on {self.device}>"

    def _child(self, handle: Handle) -> "Communicator":
        return Communicator.__new__(Communicator)._adopt(handle, self._context)

    def _adopt(self, handle: Handle, context: Any) -> "Communicator":
        facts = handle.facts()
        self._handle, self._thread, self._context = handle, threading.local(), context
        self.rank, self.size = facts.rank, facts.size
        self.device = "cpu" if facts.is_host else f"{facts.plugin.decode()}:{facts.ordinal}"
        self._stream = _native.OWN_STREAM if self.device.startswith("sycl:") else 0
        return self

    def _view(self, array: Array | None, name: str, writes: bool) -> View:
        if array is None:
            raise ArgumentError(f"rank {self.rank} needs {name} for this call")
        found = view(array, name, writes)
        if found.device != self.device:
            raise ArgumentError(f"{name} is on {found.device}, but this rank is on {self.device}")
        if found.device.startswith("sycl:"):
            _sycl.prepare(array, name, self._context)
        return found

    def _reduce(
        self, kind: Kind, data: Array, out: Array | None, op: Op, root: int = 0, blocks: int = 1
    ) -> None:
        if op not in OPS:
            raise ArgumentError(f"{op!r} is not one of {', '.join(OPS)}")
        source = target = self._view(data, "data", writes=out is data)
        if out is not None and out is not data:
            target = self._view(out, "out", writes=True)
        _check_fit(source, blocks, target, 1)
        if source.type_name not in TYPES:
            raise Unsupported(f"anyccl cannot reduce {source.type_name}, only {', '.join(TYPES)}")
        data_type = TYPES[source.type_name]
        call = Call(kind, source.address, target.address, target.length, root, data_type, OPS[op])
        self._run(call, source, target)

    def _move(
        self, kind: Kind, data: Array | None, ins: int, out: Array | None, outs: int, rank: int = 0
    ) -> None:
        """`ins` and `outs` are how many blocks each array has. One with none is not used."""
        source = self._view(data, "data", writes=False) if ins else None
        target = self._view(out, "out", writes=True) if outs else None
        if source and target:
            _check_fit(source, ins, target, outs)
        sides = ((source, ins), (target, outs))
        block = next(side.nbytes // blocks for side, blocks in sides if side)
        addresses = (source.address if source else 0, target.address if target else 0)
        self._run(Call(kind, *addresses, block, rank), source, target)

    def _run(self, call: Call, *views: View | None) -> None:
        if hasattr(self._thread, "group"):
            self._thread.group.append((call, views))
        else:
            _native.run([(self._handle, call)], self._stream)


def _check_fit(source: View, ins: int, target: View, outs: int) -> None:
    if source.type_name != target.type_name:
        raise ArgumentError(f"data holds {source.type_name}, but out holds {target.type_name}")
    if source.length % ins or source.length // ins * outs != target.length:
        raise ArgumentError(
            f"data and out must be {ins} and {outs} blocks of one size, "
            f"but have {source.length} and {target.length} elements"
        )
