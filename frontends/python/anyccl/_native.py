"""The library in `src/`. Every call into it releases the GIL."""

import atexit
import ctypes
import functools
import os
import struct
import sys
import threading
import weakref
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from ctypes import byref, c_bool, c_char, c_char_p, c_double, c_int32, c_int64, c_uint32, c_void_p
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from . import _plugins
from .errors import ArgumentError, Error, RemoteError, Timeout, Unsupported

PREFIX = Path(__file__).parent / "_tree"
"""The package's own `bin`, `lib` and `include`, as `make install` lays them out."""

ID_BYTES = 128

OWN_STREAM = 2**64 - 1
"""For calls whose buffers are ready. Ranks that shared stream zero would hold each other up."""

T = TypeVar("T")


class Kind(IntEnum):
    ALL_REDUCE = 0
    REDUCE = 1
    REDUCE_SCATTER = 2
    ALL_GATHER = 3
    BROADCAST = 4
    SEND = 5
    RECEIVE = 6
    ALL_TO_ALL = 7
    GATHER = 8
    SCATTER = 9
    BARRIER = 10
    ALL_TO_ALL_V = 11


class Mode(IntEnum):
    WAIT = 0
    ENQUEUE = 1
    ENQUEUE_IF_CONNECTED = 2


OPS = {"sum": 0, "product": 1, "max": 2, "min": 3, "mean": 4}
TYPES = {
    "int8": 0,
    "uint8": 1,
    "int32": 2,
    "uint32": 3,
    "int64": 4,
    "uint64": 5,
    "float16": 6,
    "float32": 7,
    "float64": 8,
    "bfloat16": 9,
    "float8_e4m3fn": 10,
    "float8_e5m2": 11,
}


# An address and a number of bytes.
Span = tuple[int, int]


class Call(NamedTuple):
    """A collective on addresses, with blocks of `length` elements. By default they are bytes."""

    kind: Kind
    input: int = 0
    output: int = 0
    length: int = 0
    rank: int = 0
    data_type: int = TYPES["uint8"]
    op: int = 0
    # For each rank the start and the end of what is sent, and then those of what is received.
    ranges: "array[int] | None" = None

    @staticmethod
    def all_to_all_v(sends: Sequence[Span], receives: Sequence[Span]) -> "Call":
        ranges, bases = array("Q"), []
        for spans in sends, receives:
            bases.append(base := min((address for address, size in spans if size), default=0))
            for address, size in spans:
                ranges.extend((address - base, address - base + size) if size else (0, 0))
        return Call(Kind.ALL_TO_ALL_V, bases[0], bases[1], len(sends), ranges=ranges)


class Facts(ctypes.Structure):
    _fields_ = (
        ("rank", c_uint32),
        ("size", c_uint32),
        ("ordinal", c_uint32),
        ("is_host", c_bool),
        ("plugin", c_char * 64),
    )


class _Heading(ctypes.Structure):
    _fields_ = (("mailbox", ctypes.c_uint64), ("sender", ctypes.c_uint64), ("len", ctypes.c_size_t))


class Handle:
    """A communicator, from before it joins until after it closes."""

    def __init__(self) -> None:
        self.address: int = _library().anyccl_py_new()
        self._process = os.getpid()
        weakref.finalize(self, _free, self.address, self._process).atexit = False  # type: ignore[misc]
        _handles.add(self)

    def join(
        self,
        plugin: str | None,
        ordinal: int,
        id: bytes,
        rank: int,
        size: int,
        timeout: float,
        names: Sequence[int] | None = None,
        context: int | None = None,
    ) -> None:
        """Warnings and errors call rank `r` by `names[r]`, if there are names."""
        if len(id) != ID_BYTES:
            raise ArgumentError(f"a unique id has {ID_BYTES} bytes, not {len(id)}")
        if not 0 <= rank < size < 2**32:
            raise ArgumentError(f"there is no rank {rank} among {size} ranks")
        numbers = None if names is None else (c_uint32 * size)(*names)
        name = plugin and plugin.encode()
        self.call("join", name, ordinal, id, rank, size, numbers, timeout, context)

    def shrink(self, excluded: Sequence[int]) -> "Handle":
        child = Handle()
        self.call("shrink", child.address, (c_uint32 * len(excluded))(*excluded), len(excluded))
        return child

    def facts(self) -> Facts:
        facts = Facts()
        self.call("facts", byref(facts))
        return facts

    def set_name(self, name: str) -> None:
        """Gives it a name in `anyccl status`, in metrics and in traces."""
        self.call("set_name", name.replace("\0", "\\0").encode(errors="backslashreplace"))

    def counters(self) -> str:
        """In JSON."""
        self._refuse_child()
        return text("counters", self.address)

    def check(self) -> None:
        self.call("check")

    def failure(self) -> Error | None:
        """What `check` would raise."""
        return _error(_library().anyccl_py_check(self.address))

    def fail(self, reason: str) -> None:
        """Fails every rank."""
        self.call("fail", reason.encode(errors="replace"))

    def abort(self) -> None:
        self.call("abort")

    def close(self) -> None:
        """Raises if data was lost and no call has said so."""
        self.call("close")

    def leak(self) -> None:
        """Leaves it as it is when the program ends."""
        _handles.discard(self)

    def call(self, name: str, *arguments: object) -> None:
        self._refuse_child()
        _raise(getattr(_library(), f"anyccl_py_{name}")(self.address, *arguments))

    def _refuse_child(self) -> None:
        if self._process != os.getpid():
            raise Error("a communicator cannot be used in a child that was forked after it began")


class Wait:
    """A wait for a late rank outside any call, with the warning and the timeout that a call has."""

    def __init__(self, who: str, awaited: str, timeout: float) -> None:
        self._arguments = who.encode(), awaited.encode(), timeout
        self._has_warned = c_bool()

    def check(self, seconds: float) -> None:
        _raise(_library().anyccl_py_wait(*self._arguments, seconds, byref(self._has_warned)))


class Inbox:
    """The notes of all handles that have called `receive_notes`. Only one thread may read it."""

    def __init__(self) -> None:
        self._heading = _Heading()
        self._buffer = ctypes.create_string_buffer(1024)

    def take(self, milliseconds: int) -> tuple[int, int, bytes] | None:
        """The next note's mailbox, sender and bytes, unless the time runs out."""
        heading, buffer = self._heading, self._buffer
        _raise(_library().anyccl_py_take_note(milliseconds, byref(heading), buffer, len(buffer)))
        if not heading.mailbox:
            return None
        if heading.len > len(buffer):
            self._buffer = ctypes.create_string_buffer(heading.len)
            return self.take(0)
        return heading.mailbox, heading.sender, ctypes.string_at(buffer, heading.len)


def interruptibly(action: Callable[[], T], cancel: Callable[[], None]) -> T:
    """Makes a call that runs no signal handlers, such as a join, on a thread of its own.

    If a handler raises meanwhile, `cancel` must end the call.
    """
    if threading.current_thread() is not threading.main_thread():
        return action()
    future: Future[T] = Future()

    def perform() -> None:
        try:
            future.set_result(action())
        except Exception as error:  # noqa: BLE001 (it is the future's to raise)
            future.set_exception(error)

    threading.Thread(target=perform, name="anyccl", daemon=True).start()
    try:
        future.exception()
    except BaseException:
        cancel()
        future.exception()
        raise
    return future.result()


def run(calls: Sequence[tuple[Handle, Call]], stream: int = 0, mode: Mode = Mode.WAIT) -> bool:
    """Starts the calls as one group, and says whether it has."""
    if not calls:
        return True
    calls[0][0]._refuse_child()
    if odd := [c.rank for _, c in calls if not 0 <= c.rank < 2**32]:
        raise ArgumentError(f"there is no rank {odd[0]}")
    packed = b"".join([_pack(each.address, call) for each, call in calls])
    started = c_bool()
    _raise(_library().anyccl_py_run(packed, len(calls), stream, mode, byref(started)))
    return started.value


def make_id(*, launched: bool = False, timeout: float = 0) -> bytes:
    """A new id, or if `launched` the one that all ranks of the launcher's job make alike."""
    id = ctypes.create_string_buffer(ID_BYTES)
    _raise(_library().anyccl_py_id(launched, timeout, id))
    return id.raw


def launch() -> str:
    """`RANK SIZE LOCAL_RANK PORT HOST` from `os.environ`, or nothing without a launcher."""
    lines = (f"{name}={value}".replace("\n", " ") for name, value in os.environ.items())
    place = ctypes.create_string_buffer(512)
    _raise(_library().anyccl_py_launch(os.fsencode("\n".join(lines)), place))
    return place.value.decode()


def setting(name: str) -> str:
    """A setting's value, from wherever anyccl takes it."""
    value = ctypes.create_string_buffer(512)
    _raise(_library().anyccl_py_setting(name.encode(), value))
    return value.value.decode()


def text(name: str, *arguments: object) -> str:
    """Calls one of the functions that reply with text."""
    reply = c_char_p()
    _raise(getattr(_library(), f"anyccl_py_{name}")(*arguments, byref(reply)))
    return (reply.value or b"").decode()


def has_plugin(name: str, timeout: float) -> bool:
    """Whether a device plugin of that name has a device on this host."""
    return _library().anyccl_py_check_plugin(name.encode(), timeout) is None


def warn(text: str) -> None:
    """Writes to anyccl's log."""
    _raise(_library().anyccl_py_warn(text.encode()))


def is_failing() -> bool:
    """Whether the program is ending with an exception that nobody caught."""
    return hasattr(sys, "last_value") or hasattr(sys, "last_exc")


def at_exit(action: Callable[[], None]) -> None:
    """Has `action` run when the program ends, after the exit handlers that it has registered since
    it imported anyccl."""
    _exit_actions.append(action)


def fail_at_exit(failure: BaseException) -> None:
    """Reports a failure that nothing could raise, and has the program end with status 1."""
    print(f"anyccl: the program has ended after a failure: {failure}", file=sys.stderr)
    _raise(_library().anyccl_py_fail_at_exit())


_exit_actions: list[Callable[[], None]] = []
_LIBRARY = str(PREFIX / "lib/libanyccl_python.so")
_PACKED = struct.Struct("PPQQQIIII")
_handles: "weakref.WeakSet[Handle]" = weakref.WeakSet()
_ERRORS = {
    "InvalidArgument": ArgumentError,
    "Unsupported": Unsupported,
    "Remote": RemoteError,
    "Timeout": Timeout,
}


@functools.cache
def _library() -> ctypes.CDLL:
    _plugins.announce()
    try:
        library = ctypes.CDLL(_LIBRARY)
    except OSError as error:
        raise Error(f"{error}; install the package with pip, which builds this file") from None
    signatures: dict[str, list[Any]] = {
        "id": [c_bool, c_double, c_void_p],
        "launch": [c_char_p, c_void_p],
        "setting": [c_char_p, c_void_p],
        "join": [
            c_void_p,
            c_char_p,
            c_uint32,
            c_char_p,
            c_uint32,
            c_uint32,
            c_void_p,
            c_double,
            c_void_p,
        ],
        "wait": [c_char_p, c_char_p, c_double, c_double, c_void_p],
        "check_present": [c_void_p, c_uint32],
        "fail": [c_void_p, c_char_p],
        "fail_at_exit": [],
        "check_plugin": [c_char_p, c_double],
        "warn": [c_char_p],
        "set_timeout": [c_void_p, c_double, c_bool],
        "receive_notes": [c_void_p, ctypes.c_uint64],
        "send_note": [c_void_p, c_uint32, c_char_p, ctypes.c_size_t],
        "take_note": [c_uint32, c_void_p, c_void_p, ctypes.c_size_t],
        "split": [c_void_p, c_void_p, c_int64, c_int32],
        "shrink": [c_void_p, c_void_p, c_void_p, ctypes.c_size_t],
        "is_lost": [c_void_p, c_uint32, c_void_p],
        "facts": [c_void_p, c_void_p],
        "set_name": [c_void_p, c_char_p],
        "counters": [c_void_p, c_void_p],
        "all_counters": [c_bool, c_void_p],
        "status": [c_double, c_void_p],
        "run": [c_char_p, ctypes.c_size_t, c_void_p, c_uint32, c_void_p],
        **{name: [c_void_p] for name in ("check", "revoke", "abort", "close", "free")},
    }
    for name, arguments in signatures.items():
        function = getattr(library, f"anyccl_py_{name}")
        function.argtypes, function.restype = arguments, c_char_p
    library.anyccl_py_new.restype = c_void_p
    return library


def _pack(handle: int, call: Call) -> bytes:
    kind, input, output, length, rank, data_type, op, ranges = call
    table = 0 if ranges is None else ranges.buffer_info()[0]
    return _PACKED.pack(handle, table, input, output, length, kind, data_type, op, rank)


def _error(report: bytes | None) -> Error | None:
    if report is None:
        return None
    kind, message = report.decode().split(" ", 1)
    return _ERRORS.get(kind, Error)(message)


def _raise(report: bytes | None) -> None:
    if report is not None and (error := _error(report)) is not None:
        # If a signal handler has raised, that is the cause. This kind of library keeps the GIL.
        ctypes.PyDLL(_LIBRARY).anyccl_py_raise_interruption()
        raise error


def _free(address: int, process: int) -> None:
    if process == os.getpid():
        _library().anyccl_py_free(address)


@atexit.register
def _leave() -> None:
    """A rank that ends without closing its communicators looks dead to the others."""
    for action in _exit_actions:
        action()
    for handle in list(_handles):
        if handle._process == os.getpid():
            if is_failing():
                handle.abort()
            try:
                handle.close()
            except Error as error:
                fail_at_exit(error)
