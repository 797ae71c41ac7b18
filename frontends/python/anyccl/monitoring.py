"""What `anyccl status` shows, from inside the program. Any thread may ask, also during a call."""

import json
from typing import Any

from . import _native
from .errors import ArgumentError


def counters() -> list[dict[str, Any]]:
    """The counters of each rank of this process, those of PyTorch's process groups too."""
    ranks: list[dict[str, Any]] = json.loads(_native.text("all_counters", True))
    return ranks


def prometheus() -> str:
    """The same counters as Prometheus text."""
    return _native.text("all_counters", False)


def status(timeout: float = 0.7) -> dict[str, Any]:
    """What `anyccl status --json` prints for this process's job.

    It is no collective. Ranks that take over `timeout` seconds count as not answering.
    """
    if not 0 < timeout <= 600:
        raise ArgumentError(f"the timeout must be above 0 and up to 600, not {timeout}")
    found: dict[str, Any] = json.loads(_native.text("status", timeout))
    return found
