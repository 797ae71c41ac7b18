"""What PyTorch 2.11 to 2.13 need besides `kernels`, since their backends must be written in C++.

A process group there holds PyTorch's fake backend in place of anyccl's, and the methods that do not
go through the dispatcher are made to look behind it.
"""

import copy
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.distributed import ProcessGroup, distributed_c10d

from ..errors import Unsupported
from .backend import Backend
from .lookup import BY_PLACEHOLDER, backend_for, backends_of, patch

Method = Callable[..., Any]
_TYPES = ProcessGroup.BackendType
_name = ProcessGroup.name


def make(backend: Backend) -> Any:
    for placeholder, known in BY_PLACEHOLDER.items():
        if known is backend:
            return placeholder
    options = c10d.FakeProcessGroup.Options()
    # It must never seem to have done a collective.
    options.error_on_collective = True
    placeholder = c10d.FakeProcessGroup._create_internal(backend.rank(), backend.size(), options)
    BY_PLACEHOLDER[placeholder] = backend
    return placeholder


def install() -> None:
    patch(ProcessGroup, "_register_backend", _register_backend)
    patch(ProcessGroup, "_get_backend", _get_backend)
    patch(ProcessGroup, "_start_coalescing", _for_device(Backend.start_coalescing))
    patch(ProcessGroup, "_end_coalescing", _for_device(Backend.end_coalescing))
    patch(ProcessGroup, "shutdown", _for_all(Backend.shutdown))
    patch(ProcessGroup, "abort", _for_all(Backend.abort))
    patch(ProcessGroup, "_wait_for_pending_works", _for_all(Backend._wait_for_pending_works))
    patch(ProcessGroup, "set_timeout", _for_all(Backend.set_timeout))
    patch(ProcessGroup, "split_group", _split_group)
    patch(distributed_c10d, "_set_pg_timeout", _set_timeout)
    dist.monitored_barrier = patch(distributed_c10d, "monitored_barrier", _monitored_barrier)


def _register_backend(register: Method) -> Method:
    def method(group: ProcessGroup, device: Any, backend_type: Any, backend: Any = None) -> None:
        backend = make(backend) if type(backend) is Backend else backend
        register(group, device, backend_type, backend)
        if backend in BY_PLACEHOLDER:
            weakref.finalize(group, BY_PLACEHOLDER.pop, backend, None).atexit = False
        # PyTorch gives "cpu:gloo,cuda:anyccl" no default backend, which DDP needs.
        if backend_for(group, device) is not None and _name(group) == "undefined":
            group._set_default_backend(backend_type)

    return method


def _get_backend(get: Method) -> Method:
    return lambda group, device: backend_for(group, device) or get(group, device)


def _for_device(own: Method) -> Callable[[Method], Method]:
    def wrap(original: Method) -> Method:
        def method(group: ProcessGroup, device: torch.device) -> Any:
            backend = backend_for(group, device)
            return original(group, device) if backend is None else own(backend)

        return method

    return wrap


def _for_all(own: Method) -> Callable[[Method], Method]:
    """For a method that each of a group's backends has under the same name."""

    def wrap(original: Method) -> Method:
        def method(group: ProcessGroup, *arguments: Any, **named: Any) -> None:
            backends = backends_of(group)
            if not backends:
                return original(group, *arguments, **named)
            for other in _others(group).values():
                if hasattr(other, own.__name__):
                    getattr(other, own.__name__)(*arguments, **named)
            for backend in backends:
                own(backend, *arguments, **named)

        return method

    return wrap


def _split_group(split: Method) -> Method:
    def method(
        group: ProcessGroup,
        ranks: list[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: list[torch.device] | None = None,
    ) -> ProcessGroup:
        if not (backends := backends_of(group)):
            rest = [] if device_types is None else [device_types]
            return split(group, ranks, timeout, opts, group_name, group_desc, *rest)
        (parent,), others = backends, _others(group)
        if not all(isinstance(other, dist.ProcessGroupGloo) for other in others.values()):
            raise Unsupported("before PyTorch 2.14, anyccl splits only alone or beside Gloo")
        options = copy.copy(parent.options)
        options._timeout = timeout or (opts or options)._timeout
        options.group_name = name = group_name or f"{group.group_name}:split:{ranks}"
        store = dist.PrefixStore(f"{name}/", group.get_group_store())
        place = ranks.index(group.rank()), len(ranks)
        child = ProcessGroup(store, *place)
        child._set_default_backend(_TYPES.CUSTOM)
        own = parent.split(store, ranks, options)
        for device in group._device_types:
            if device not in others:
                child._register_backend(device, _TYPES.CUSTOM, own)
            elif device_types is None or device in device_types:
                prefix = dist.PrefixStore(f"{device}/", store)
                gloo = dist.ProcessGroupGloo(prefix, *place, options._timeout)
                child._register_backend(device, _TYPES.GLOO, gloo)
        child._set_group_name(name)
        child._set_group_desc(group_desc or f"{group.group_desc}:split")
        return child

    return method


def _set_timeout(set_timeout: Method) -> Method:
    def function(timeout: timedelta, group: Any = None) -> None:
        own = group or distributed_c10d._get_default_group()
        if isinstance(own, ProcessGroup) and backends_of(own):
            own.set_timeout(timeout)
        else:
            set_timeout(timeout, group)

    return function


def _monitored_barrier(barrier: Method) -> Method:
    """PyTorch refuses it unless the group's backend is called "gloo"."""

    def function(group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        own = group or distributed_c10d._get_default_group()
        if not isinstance(own, ProcessGroup) or not backends_of(own):
            return barrier(group, timeout, wait_all_ranks)
        if isinstance(timeout, float):
            timeout = timedelta(seconds=timeout)
        return own.monitored_barrier(timeout, wait_all_ranks)

    return function


def _others(group: ProcessGroup) -> dict[torch.device, Any]:
    """The backends that are not anyccl's."""
    devices = [device for device in group._device_types if backend_for(group, device) is None]
    return {device: group._get_backend(device) for device in devices}
