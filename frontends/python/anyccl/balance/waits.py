"""Stops a rank's stopwatch while it waits for other ranks.

FSDP, ZeRO-3 and tensor parallelism wait inside the passes, and have no hooks around their waits.
But all of them wait through a few calls of PyTorch's, whatever the backend. This wraps those calls
when a balancer first steps, and outside a balancer's steps the wrappers only pass them on.

On a CPU, the thread waits in a collective or in its work's `wait`. On a GPU it is the stream that
waits, there or for an event of the stream that communicates.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .clock import Stopwatch

# A backend may do all of a call's work before it returns. The names are those of all releases.
_COLLECTIVES = """
    allreduce allreduce_coalesced reduce broadcast allgather allgather_coalesced _allgather_base
    all_gather_single all_gather_single_coalesced allgather_into_tensor_coalesced gather
    gather_single gather_into_tensor scatter reduce_scatter _reduce_scatter_base
    reduce_scatter_single reduce_scatter_single_coalesced reduce_scatter_tensor_coalesced alltoall
    alltoall_base all_to_all_single send recv recv_anysource barrier _end_coalescing
""".split()  # noqa: SIM905
# DTensor's collectives are operators, which reach the process group from C++.
_OPERATORS = """
    wait_tensor all_reduce all_gather_into_tensor reduce_scatter_tensor all_to_all_single broadcast
""".split()  # noqa: SIM905


class _Loop(NamedTuple):
    thread: int
    watch: Callable[[], Stopwatch]
    before_collective: Callable[[], None]


_loops: list[_Loop] = []
_wrapped: set[tuple[type, str]] = set()


@contextmanager
def left_out(
    watch: Callable[[], Stopwatch], before_collective: Callable[[], None]
) -> Iterator[None]:
    """Meanwhile, pauses the stopwatch for each wait of this thread and of its backward passes."""
    _wrap_operators()
    for name in _COLLECTIVES:
        _wrap_method(dist.ProcessGroup, name)
    # A backend in Python has its own kinds of work, and may have been loaded since the last time.
    kinds = [dist.Work]
    for kind in kinds:
        _wrap_method(kind, "wait")
        kinds += kind.__subclasses__()
    # `wait_stream` goes through it too.
    _wrap_method(torch.cuda.Stream, "wait_event")
    _loops.append(loop := _Loop(threading.get_ident(), watch, before_collective))
    try:
        yield
    finally:
        _loops.remove(loop)


def _pausing(call: Callable[..., Any], name: str) -> Callable[..., Any]:
    is_collective = not name.startswith("wait")

    # The compiler would otherwise trace it, where it leaves the caller to run eagerly.
    @torch.compiler.disable
    def wrapper(*arguments: Any, **named: Any) -> Any:
        # A GPU's backward pass has a thread of its own.
        is_in_pass = torch._C._current_graph_task_id() >= 0
        for loop in _loops[-1:]:
            if is_in_pass or loop.thread == threading.get_ident():
                if is_collective:
                    loop.before_collective()
                if loop.watch().is_held_up_by(arguments[0] if name == "wait_event" else None):
                    with loop.watch().paused():
                        return call(*arguments, **named)
        return call(*arguments, **named)

    return wrapper


def _wrap_method(kind: type, name: str) -> None:
    if name not in vars(kind) or (kind, name) in _wrapped:
        return
    _wrapped.add((kind, name))
    original = getattr(kind, name)

    def method(self: object, *arguments: Any, **named: Any) -> Any:
        return original(self, *arguments, **named)

    # For a subclass in Python, C++ calls the wrapper back, unless its caller has the method's name.
    method.__code__ = method.__code__.replace(co_name=name)
    setattr(kind, name, _pausing(method, name))


@functools.cache
def _wrap_operators() -> torch.library.Library:
    """The cache keeps the library, whose kernels would go with it."""
    library = torch.library.Library("_c10d_functional", "IMPL")
    for name in _OPERATORS:
        operator = getattr(torch.ops._c10d_functional, name).default
        # Each has one kernel for all devices, which one for a device takes precedence over.
        general = torch._C.DispatchKey.CompositeExplicitAutograd
        for key in "CPU", "CUDA":
            if not operator.has_kernel_for_dispatch_key(getattr(torch._C.DispatchKey, key)):
                library.impl(name, _pausing(functools.partial(operator._op_dk, general), name), key)
    return library
