"""The messages that a thread has posted, until they start together."""

import sys
import threading
from types import FrameType

import torch.distributed as dist
from torch import Tensor

from ..errors import Error
from . import pending
from .matching import Message
from .work import Work


class Batch:
    """That of a `batch_isend_irecv` whose frame is `call`, of PyTorch's coalescing, or of one."""

    def __init__(self, call: FrameType | None = None, is_coalescing: bool = False) -> None:
        self.call, self.is_coalescing = call, is_coalescing
        self.messages: list[Message] = []
        # What it sends to its own rank, and receives from it, each with its buffer.
        self.to_self: list[tuple[Tensor, bool, Work]] = []
        # Whether its peers may have heard of it.
        self.is_launched = False

    def works(self) -> list[Work]:
        return [*(each.work for each in self.messages), *(work for _, _, work in self.to_self)]

    def is_complete(self) -> bool:
        if self.call is None:
            return not self.is_coalescing
        operations = self.call.f_locals[_BATCH.co_varnames[0]]
        return len(self.messages) + len(self.to_self) >= len(operations)

    def discard(self, error: BaseException) -> None:
        """It is then as if the messages had not been posted."""
        for work in self.works():
            pending.remove(work)
            work.end(error)
        self.messages, self.to_self = [], []


class _Thread(threading.local):
    def __init__(self) -> None:
        # By their groups' `Messages`.
        self.batches: dict[object, Batch] = {}


_thread = _Thread()


def incomplete() -> dict[object, Batch]:
    """The calling thread's, after discarding any whose `batch_isend_irecv` has raised."""
    batches = _thread.batches
    for owner, batch in list(batches.items()) if batches else ():
        if batch.call is not None and batch.call is not current_call(sys.getrecursionlimit()):
            batch.discard(Error("its batch_isend_irecv has raised an exception"))
            del batches[owner]
    return batches


def current_call(depth: int = 16) -> FrameType | None:
    """The frame of the `batch_isend_irecv` that is calling, if one is.

    It gives its messages one by one, and marks neither end, to a backend that returns work for each.
    """
    frame = sys._getframe(1)
    for _ in range(depth):
        if frame.f_code is _BATCH:
            return frame
        if frame.f_back is None:
            break
        frame = frame.f_back
    return None


_BATCH = dist.batch_isend_irecv.__code__
