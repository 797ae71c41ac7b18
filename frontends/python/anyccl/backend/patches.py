"""Changes to PyTorch's `ProcessGroup`, made when a program makes its first group on anyccl.

Each makes up for something that PyTorch does not pass to or from a backend in Python, and leaves
the groups of other backends as they were.
"""

import functools
import sys
import types
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d
from torch._C._dynamo import eval_frame
from torch.distributed import ProcessGroup, distributed_c10d
from torch.nn.parallel import DistributedDataParallel

from .._imports import after_import
from . import kernels, placeholders
from .backend import CAN_SUBCLASS, Backend, latest
from .group import Group
from .lookup import BY_PLACEHOLDER, backend_for, backends_of, patch
from .work import HostWork, Work, Works

# The methods that return work, under the names of all releases.
_CALLS = """
    allreduce allreduce_coalesced reduce broadcast allgather allgather_coalesced _allgather_base
    all_gather_single all_gather_single_coalesced allgather_into_tensor_coalesced gather
    gather_single gather_into_tensor scatter reduce_scatter _reduce_scatter_base
    reduce_scatter_single reduce_scatter_single_coalesced reduce_scatter_tensor_coalesced alltoall
    alltoall_base all_to_all_single send recv recv_anysource barrier _end_coalescing
""".split()  # noqa: SIM905
_SHARDED = "torch.distributed._shard.sharded_tensor.api"


def create(options: Any, pg_options: object) -> Any:
    """What `init_process_group` and `new_group` register in their process group.

    If the ranks have met already, `pg_options` is their group.
    """
    _install()
    if isinstance(pg_options, Group):
        return backend_of(pg_options, options.group_id)
    ranks = list(options.global_ranks_in_group) or list(range(options.group_size))
    group = Group.meet(options.store, ranks, options.group_rank, options.timeout.total_seconds())
    return backend_of(group, options.group_id)


def backend_of(group: Group, name: str) -> Any:
    """What a process group must register for its calls to reach `group`."""
    _install()
    backend = Backend(group, name)
    return backend if CAN_SUBCLASS else placeholders.make(backend)


@functools.cache
def _install() -> None:
    entries: list[Any] = kernels.register(backend_for)
    if not CAN_SUBCLASS:
        placeholders.install()
    for name in _CALLS:
        if hasattr(ProcessGroup, name):
            entries.append(patch(ProcessGroup, name, _return_own_work))
    for name in () if CAN_SUBCLASS else ("allreduce", "broadcast", "send", "recv"):
        entries.append(patch(ProcessGroup, name, kernels.shortcut(name, backend_for)))
    for name in "name", "_get_backend_name":
        patch(ProcessGroup, name, _name)
    patch(ProcessGroup, "_register_backend", _register_backend)
    patch(ProcessGroup, "_get_sequence_number_for_group", _sequence_number)
    patch(ProcessGroup, "split_group", _split_group)
    patch(distributed_c10d, "_get_split_source", _split_source)
    patch(distributed_c10d, "_create_process_group_wrapper", _debug_wrapper)
    patch(c10d.Reducer, "_set_forward_pass_work_handle", _hold_work)
    patch(DistributedDataParallel, "_get_ddp_logging_data", _logging_data)
    patch(DistributedDataParallel, "_register_builtin_comm_hook", _builtin_hook)
    after_import(_SHARDED, _patch_sharded_tensor)
    for kind in Backend, Work, HostWork, Works:
        entries += vars(kind).values()
    # Where `torch.compile` leaves a call to run eagerly, it would compile the functions under it.
    skip = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)
    for entry in entries:
        if isinstance(entry, types.FunctionType):
            eval_frame.set_code_exec_strategy(entry.__code__, skip)


def _return_own_work(call: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch's wrapper does not pass on `exception`, nor before 2.16 `is_completed` or the source."""
    caller = kernels.caller

    def method(*arguments: Any, **named: Any) -> Any:
        latest.work = None
        caller.arguments = (*arguments, *named.values()) if named else arguments
        try:
            wrapper = call(*arguments, **named)
        finally:
            caller.arguments = ()
        work = latest.work and latest.work()
        # In that mode, PyTorch keeps the wrapper until the program waits for it.
        if work is None or c10d._allow_inflight_collective_as_graph_input():
            return wrapper
        return work

    return method


def _hold_work(keep: Callable[..., None]) -> Callable[..., None]:
    """Under `join`, DDP's C++ keeps work for the backward pass."""

    def method(reducer: Any, work: Any, *arguments: Any) -> None:
        keep(reducer, kernels.held(work) if isinstance(work, Work) else work, *arguments)

    return method


def _builtin_hook(register: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    """The C++ hook that compresses takes no future of Python's, so its twin in Python runs."""

    def method(model: Any, comm_hook_type: Any) -> None:
        group = model.process_group
        if comm_hook_type != c10d.BuiltinCommHookType.FP16_COMPRESS or not backends_of(group):
            return register(model, comm_hook_type)
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

        model.register_comm_hook(group, default_hooks.fp16_compress_hook)
        return model.logger._set_comm_hook_name(str(comm_hook_type))

    return method


def _patch_sharded_tensor() -> None:
    """It gathers on a GPU if the backend could, also where there is none."""

    def wrap(prefer: Callable[[Any], torch.device]) -> Callable[[Any], torch.device]:
        def method(tensor: Any) -> torch.device:
            group = tensor._process_group or distributed_c10d._get_default_group()
            if backends_of(group) and not torch.accelerator.is_available():
                return torch.device("cpu")
            return prefer(tensor)

        return method

    patch(sys.modules[_SHARDED].ShardedTensor, "_get_preferred_device", wrap)


def _name(name: Callable[[ProcessGroup], str]) -> Callable[[ProcessGroup], str]:
    """PyTorch calls all backends but its own "custom"."""
    return lambda group: "anyccl" if backends_of(group, alone=True) else name(group)


def _logging_data(get: Callable[[Any], dict]) -> Callable[[Any], dict]:
    """DDP asks C++ for the name."""
    return lambda model: get(model) | {"backend_name": model.process_group.name()}


def _sequence_number(number: Callable[[ProcessGroup], int]) -> Callable[[ProcessGroup], int]:
    """Before 2.16, PyTorch asks only its own backends."""

    def method(group: ProcessGroup) -> int:
        backends = backends_of(group)
        return backends[0]._get_sequence_number_for_group() if backends else number(group)

    return method


def _register_backend(register: Callable[..., None]) -> Callable[..., None]:
    def method(group: ProcessGroup, device: Any, backend_type: Any, backend: Any = None) -> None:
        is_first = not backends_of(group)
        register(group, device, backend_type, backend)
        own = backend_for(group, device)
        if own is None:
            return
        if device.type not in own.device_types:
            own.device_types.append(device.type)
        # `shrink_group` registers a backend for just one of its parent's devices.
        for kind in own.device_types if is_first else ():
            register(group, torch.device(kind), backend_type, backend)
        if is_first:
            _record_flights(group, own)

    return method


def _record_flights(group: ProcessGroup, backend: Backend) -> None:
    """PyTorch 2.14 has the flight recorder's hook, and later releases attach it themselves."""
    is_attached = hasattr(distributed_c10d, "_maybe_attach_flight_recorder")
    if hasattr(c10d, "FlightRecorderHook") and not is_attached:
        backend.cleanups.append(c10d.FlightRecorderHook.attach(group).remove)


def _debug_wrapper(create: Callable[..., Any]) -> Callable[..., Any]:
    """That of TORCH_DISTRIBUTED_DEBUG=DETAIL compares the ranks' calls, which anyccl does anyway."""

    def function(wrapped_pg: Any, *arguments: Any, **named: Any) -> Any:
        is_own = isinstance(wrapped_pg, Backend) or wrapped_pg in BY_PLACEHOLDER
        return wrapped_pg if is_own else create(wrapped_pg, *arguments, **named)

    return function


def _split_group(split: Callable[..., Any]) -> Callable[..., Any]:
    def method(
        group: ProcessGroup,
        ranks: list[int],
        timeout: timedelta | None = None,
        *arguments: Any,
        **named: Any,
    ) -> ProcessGroup | None:
        # Before 2.16, PyTorch crashes when a backend in Python returns no child.
        if backends_of(group) and group.rank() not in ranks:
            return None
        child = split(group, ranks, timeout, *arguments, **named)
        for backend in backends_of(child) if child is not None else ():
            _record_flights(child, backend)
        return child

    return method


def _split_source(source: Callable[..., Any]) -> Callable[..., Any]:
    """`new_group` would give a backend that can split to NCCL, as the parent of its communicator."""

    def function(group: ProcessGroup, *arguments: Any) -> Any:
        found = source(group, *arguments)
        return None if isinstance(found, Backend) else found

    return function
