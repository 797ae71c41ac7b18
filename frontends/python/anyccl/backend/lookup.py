"""Finds anyccl's backend in a process group, and replaces PyTorch's functions."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import ProcessGroup

from .backend import Backend

BY_PLACEHOLDER: dict[object, Backend] = {}
"""Before PyTorch 2.14, a process group holds a placeholder for each backend."""

_get_backend = ProcessGroup._get_backend


def backend_for(group: ProcessGroup, device: torch.device) -> Backend | None:
    """The group's backend for the device, if it has one and that is anyccl's."""
    try:
        backend = _get_backend(group, device)
    except RuntimeError:
        return None
    return backend if isinstance(backend, Backend) else BY_PLACEHOLDER.get(backend)


def backends_of(group: ProcessGroup, alone: bool = False) -> list[Backend]:
    """Those that are anyccl's. With `alone`, there are none if the group has another too."""
    found = dict.fromkeys(backend_for(group, device) for device in group._device_types)
    return [] if alone and None in found else [backend for backend in found if backend is not None]


def patch(owner: Any, name: str, wrap: Callable[[Any], Callable[..., Any]]) -> Callable[..., Any]:
    """Replaces a function of a class or a module with what `wrap` makes of it."""
    original = getattr(owner, name)
    setattr(owner, name, replacement := functools.wraps(original)(wrap(original)))
    return replacement
