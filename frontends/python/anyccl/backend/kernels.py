"""Takes the dispatcher's collectives to anyccl's backends, where PyTorch's own kernels cannot.

Before 2.14 those call only a backend that is written in C++, and before 2.16 that still holds for
`gather_single`. These kernels come just before them, and so after the profiler, dispatch modes and
tensor subclasses. They pass on the calls of other backends.
"""

import threading
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch._C import DispatchKey
from torch._C import _distributed_c10d as c10d

from ..errors import Unsupported
from .backend import CAN_SUBCLASS, Backend

# Each operator, and the backend's method for it.
_METHODS = {
    "allreduce_": "allreduce",
    "allreduce_coalesced_": "allreduce_coalesced",
    "reduce_": "reduce",
    "broadcast_": "broadcast",
    "allgather_": "allgather",
    "allgather_coalesced_": "allgather_coalesced",
    "_allgather_base_": "all_gather_single",
    "allgather_into_tensor_coalesced_": "all_gather_single_coalesced",
    "reduce_scatter_": "reduce_scatter",
    "_reduce_scatter_base_": "reduce_scatter_single",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter_single_coalesced",
    "gather_": "gather",
    "gather_into_tensor_": "gather_single",
    "scatter_": "scatter",
    "alltoall_": "alltoall",
    "alltoall_base_": "all_to_all_single",
    "send": "send",
    "recv_": "recv",
    "recv_any_source_": "recv_anysource",
    "barrier": "barrier",
    "monitored_barrier_": "monitored_barrier",
}
# The operators' arguments that the methods take as they are. The rest become options.
_POSITIONAL = ("output_split_sizes", "input_split_sizes", "dst", "src", "tag")
_OPS = {
    int(op): dist.ReduceOp(op)
    for name, op in dist.ReduceOp.RedOpType.__members__.items()
    if name != "PREMUL_SUM"
}
_PLAIN_FORMS = [[c10d.AllreduceOptions], [c10d.BroadcastOptions], [int, int]]
_LATER_KEYS = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)

Find = Callable[[dist.ProcessGroup, torch.device], Backend | None]


class _Caller(threading.local):
    """The arguments of the thread's call of a process group, whose `ReduceOp` has its factor."""

    arguments: tuple = ()


caller = _Caller()


class _Wrapper(dist.ProcessGroup):
    """Has PyTorch wrap work in C++ work that keeps it alive, as it does for a group in Python."""

    def __init__(self) -> None:
        super().__init__(0, 1)
        self._thread = threading.local()
        self._options = c10d.BarrierOptions()

    def wrap(self, work: dist.Work) -> dist.Work:
        self._thread.work = work
        return _barrier(self, self._options)

    def barrier(self, _options: object) -> dist.Work:
        return self._thread.__dict__.pop("work")


def held(work: dist.Work) -> dist.Work:
    """Work that C++ may keep after Python has dropped it."""
    return _wrapper.wrap(work)


def shortcut(name: str, find: Find) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Wraps a group's method on one tensor, to skip the dispatcher while nothing there would act.

    The way through a kernel in Python takes longer than all the rest of a small call.
    """

    def wrap(call: Callable[..., Any]) -> Callable[..., Any]:
        def method(group: dist.ProcessGroup, *arguments: Any, **named: Any) -> Any:
            if not named and _is_plain(*arguments) and not _is_observed():
                backend = find(group, arguments[0][0].device)
                if backend is not None:
                    return getattr(backend, name)(*arguments)
            return call(group, *arguments, **named)

        return method

    return wrap


def _is_plain(tensors: Any = None, *rest: Any) -> bool:
    """Whether the call has the form that `torch.distributed` gives it, and no tensor subclass."""
    is_one = type(tensors) is list and len(tensors) == 1 and type(tensors[0]) is torch.Tensor
    return is_one and [*map(type, rest)] in _PLAIN_FORMS


def _is_observed() -> bool:
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch.autograd._profiler_enabled()
        or torch._C._are_functorch_transforms_active()
        or c10d._allow_inflight_collective_as_graph_input()
    )


def register(find: Find) -> list[Callable[..., Any]]:
    """`find` gives a group's backend for a device if that is anyccl's. Returns the kernels."""
    names = [name for name in _METHODS if hasattr(torch.ops.c10d, name)]
    if CAN_SUBCLASS:
        names = ["gather_into_tensor_"] if torch.__version__ < "2.16" else []
    kernels = [
        _kernel(getattr(torch.ops.c10d, name).default, _METHODS[name], find) for name in names
    ]
    for name, kernel in zip(names, kernels, strict=True):
        _library.impl(name, kernel, "BackendSelect", with_keyset=True)
    return kernels


def _kernel(operator: Any, method: str, find: Find) -> Callable[..., Any]:
    schema = operator._schema
    names = [argument.name for argument in schema.arguments]
    defaults = [argument.default_value for argument in schema.arguments]
    tensors = names.index("process_group")
    positional = [index for index, name in enumerate(names) if name in _POSITIONAL]
    is_message, returns = "tag" in names, len(schema.returns)

    def kernel(keys: Any, *arguments: Any) -> Any:
        group, device = dist.ProcessGroup.unbox(arguments[tensors]), _device(arguments[:tensors])
        backend = None if device is None else find(group, device)
        if backend is None:
            return operator.redispatch(keys & _LATER_KEYS, *arguments)
        given = [] if "barrier" in method else [*arguments[:tensors]]
        given += [arguments[index] for index in positional]
        if not is_message:
            values = dict(zip(names, [*arguments, *defaults[len(arguments) :]], strict=True))
            given.append(_options(values))
            if "wait_all_ranks" in values:
                given.append(values["wait_all_ranks"])
        work = getattr(backend, method)(*given)
        boxed = _DONE if work is None else held(work).boxed()
        return (None, boxed, (arguments[0], boxed))[returns]

    return kernel


def _options(values: dict[str, Any]) -> SimpleNamespace:
    options = SimpleNamespace(asyncOp=values.get("async_op"), rootRank=values.get("root_rank"))
    if (milliseconds := values.get("timeout", -1)) >= 0:
        options.timeout = timedelta(milliseconds=milliseconds)
    if "reduce_op" in values:
        options.reduceOp = _OPS.get(values["reduce_op"].op()) or _scaled_sum()
    return options


def _scaled_sum() -> Any:
    """The dispatcher does not show Python the factor."""
    for argument in caller.arguments:
        if type(op := getattr(argument, "reduceOp", argument)) is dist.ReduceOp:
            return op
    raise Unsupported("before PyTorch 2.14, anyccl takes PREMUL_SUM only in a call from Python")


def _device(tensors: Any) -> torch.device | None:
    """That of the first tensor in nested lists."""
    if isinstance(tensors, torch.Tensor):
        return tensors.device
    for each in tensors:
        if (device := _device(each)) is not None:
            return device
    return None


_library = torch.library.Library("c10d", "IMPL")
_barrier = dist.ProcessGroup.barrier
_wrapper = _Wrapper()
_DONE = c10d.FakeWork().boxed()
