"""Collectives across NVIDIA GPUs, AMD GPUs and CPUs.

Importing this registers the torch.distributed backend "anyccl". It does not import PyTorch.
"""

import importlib
from typing import TYPE_CHECKING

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
    "unique_id",
]

if TYPE_CHECKING:
    from . import balance as balance
else:

    def __getattr__(name: str) -> object:
        # It needs PyTorch.
        if name == "balance":
            return importlib.import_module(".balance", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _register() -> None:
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend("anyccl", _create, extended_api=True, devices=["cpu", "cuda"])


def _create(options: object, _backend_options: object) -> object:
    from .backend.group import ProcessGroup

    return ProcessGroup(options)


after_import("torch", _register)
