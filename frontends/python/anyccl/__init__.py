"""Collectives across NVIDIA GPUs, AMD GPUs and CPUs.

Importing this registers the torch.distributed backend "anyccl". It does not import PyTorch.
"""

import importlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from . import monitoring
from ._imports import after_import
from ._native import PREFIX
from .communicator import Communicator, init, unique_id
from .errors import ArgumentError, Error, RemoteError, Timeout, Unsupported
from .launcher import Launch

__all__ = [
    "PREFIX",
    "ArgumentError",
    "Communicator",
    "Error",
    "Launch",
    "RemoteError",
    "Timeout",
    "Unsupported",
    "init",
    "monitoring",
    "unique_id",
]

if TYPE_CHECKING:
    from . import balance as balance
    from . import elastic as elastic
else:

    def __getattr__(name: str) -> object:
        # They need PyTorch.
        if name in ("balance", "elastic"):
            return importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _register() -> None:
    """PyTorch calls this too, through the package's entry point, when a program names "anyccl"."""
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend("anyccl", _create, extended_api=True, devices=["cpu", "cuda"])
        # Not in the call above, which would make anyccl the default for a device that has none yet.
        dist.Backend.backend_capability["anyccl"] = _Devices(["cpu", "cuda"])


class _Devices(list):
    """Those that it has, and the accelerator, whose package may be imported after this one."""

    def __iter__(self) -> Iterator[str]:
        import torch

        return iter(dict.fromkeys([*super().__iter__(), torch._C._get_accelerator().type]))

    def __contains__(self, device: object) -> bool:
        return any(device == each for each in self)


def _create(options: object, pg_options: object) -> object:
    from .backend import patches

    return patches.create(options, pg_options)


after_import("torch", _register)
