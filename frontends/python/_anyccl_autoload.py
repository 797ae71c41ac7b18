"""Lets a PyTorch older than 2.14 find the backend "anyccl" by its name.

Every `import torch` runs this. It imports anyccl only once a program names it, since those releases
treat strings such as "cpu:gloo" differently as soon as any backend has been registered.
"""

import functools
import importlib
from typing import Any


def watch() -> None:
    import torch.distributed as dist

    if not dist.is_available() or hasattr(dist.Backend, "_ensure_backend_registered"):
        return
    parse = dist.BackendConfig.__init__

    @functools.wraps(parse)
    def import_and_parse(self: Any, backend: str) -> None:
        if "anyccl" in str(backend).lower():
            importlib.import_module("anyccl")
        parse(self, backend)

    dist.BackendConfig.__init__ = import_and_parse  # type: ignore[method-assign]
