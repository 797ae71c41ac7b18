"""The process's asynchronous work that nobody has waited for.

A queue keeps its own calls in order, but not those of other queues, nor on a GPU the copies around
them. So a job looks here for the earlier work that uses the same memory, and follows it.
"""

import os
import threading
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .regions import Region

if TYPE_CHECKING:
    from .staging import Staging
    from .work import Work

# By queue, each in the order of its calls.
_works: dict[object, dict["Work", None]] = {}
# A signal's handler may make a call while the thread holds it.
_lock = threading.RLock()


def add(work: "Work") -> None:
    with _lock:
        _works.setdefault(work.job.queue, {})[work] = None


def remove(work: "Work") -> None:
    # The two refer to each other, which would keep the tensors until a garbage collection.
    work.message = None
    if not _works:
        return
    with _lock:
        works = _works.get(work.job.queue)
        if works is not None:
            works.pop(work, None)
            if not works:
                _works.pop(work.job.queue, None)


def forget(queue: object) -> None:
    with _lock:
        _works.pop(queue, None)


def everything() -> list["Work"]:
    with _lock:
        return [work for works in list(_works.values()) for work in list(works)]


def remove_finished() -> None:
    """Removes what GPUs have finished. A CPU's work removes itself."""
    for queue in list(_works):
        is_capturing = torch.cuda.is_current_stream_capturing()
        while (work := _oldest(queue)) is not None and work.is_over(is_capturing):
            remove(work)


def conflicts(job: "Staging", tensor: Tensor, writes: bool, is_copied: bool) -> list["Work"]:
    """The work that writes to `tensor`, and if the job `writes` also that which reads it."""
    if not _works:
        return []
    found, region = [], None
    for queue, works in list(_works.items()):
        is_own = queue is job.queue and job.is_ordered
        if is_own and job.is_blocking:
            continue
        others = list(works)
        if is_own and not is_copied:
            others = [work for work in others if work.job.has_copies]
        if others:
            region = region or Region(tensor)
            start, end = region.start, region.end
            others = [w for w in others if (span := w.job.span)[0] < end and start < span[1]]
            found += [work for work in others if work.job.conflicts_with(region, writes)]
    return found


def _oldest(queue: object) -> "Work | None":
    with _lock:
        return next(iter(_works.get(queue, ())), None)


def _start_afresh() -> None:
    global _lock
    _lock = threading.RLock()
    _works.clear()


os.register_at_fork(after_in_child=_start_afresh)
