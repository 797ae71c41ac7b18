"""What the arrays of a SYCL device need beyond DLPack."""

import sys
from typing import Any

from .errors import ArgumentError

# The library knows a context by its address, which must therefore never be another's.
_contexts: list[Any] = []


def address_of(context: Any) -> int | None:
    """The `sycl::context*` of a `dpctl.SyclContext`. An address, or `None`, stays as it is."""
    if context is None or isinstance(context, int):
        return context
    if not hasattr(context, "addressof_ref"):
        raise ArgumentError(f"context is a {type(context).__name__}, not an address or dpctl's")
    if context not in _contexts:
        _contexts.append(context)
    return int(_contexts[_contexts.index(context)].addressof_ref())


def prepare(array: Any, name: str, context: Any) -> None:
    """Checks that a rank in `context` can use the array, and waits for the work in its queue.

    SYCL has no default stream before which the array's owner could order that work.
    """
    if queue := getattr(array, "sycl_queue", None):
        expected = queue.sycl_device.sycl_platform.default_context if context is None else context
        if not isinstance(expected, int) and queue.sycl_context != expected:
            raise ArgumentError(
                f"{name} is in another SYCL context than this rank; give that one as context="
            )
        queue.wait()
    elif getattr(array, "is_xpu", False):
        sys.modules["torch"].xpu.current_stream(array.device).synchronize()
