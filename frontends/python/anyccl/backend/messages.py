"""Sends and receives.

Each sender, receiver and tag have a lane of their own, so a message never waits behind a collective
or behind a message that its peer has yet to post.
"""

import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import ArgumentError
from .job import Job
from .lane import Lane, enqueue
from .work import Work

MOST_TAGS = 64


class Way(NamedTuple):
    sender: int
    receiver: int
    tag: int


class Messages:
    """`make_lane` takes a name, the lane's ranks and its first tensor."""

    def __init__(
        self, rank: int, size: int, make_lane: Callable[[str, Sequence[int], Tensor], Lane]
    ) -> None:
        self._rank, self._size, self._make_lane = rank, size, make_lane
        self.lanes: dict[Way, Lane] = {}
        self._tags: set[int] = set()
        self._batch: list[tuple[Lane, Work]] = []
        self._to_self: list[tuple[Tensor, bool, Work]] = []
        self._is_coalescing = False

    def post(self, tensor: Tensor, peer: int, tag: int, sends: bool) -> Work:
        length = _length_of_batch()
        in_batch = self._is_coalescing or length is not None
        try:
            if peer == self._rank and in_batch:
                work = Work(Job(torch.device("cpu"), 0, 1))
                self._to_self.append((tensor, sends, work))
            else:
                lane = self._lane(tensor, peer, tag, sends)
                work = Work(lane.job())
                if sends:
                    work.job.send(tensor, 1)
                else:
                    work.job.receive(tensor, 0)
                self._batch.append((lane, work))
        except BaseException:
            self._batch, self._to_self = [], []
            raise
        posted = len(self._batch) + len(self._to_self)
        if not self._is_coalescing and posted >= (length or 1):
            self._launch()
        return work

    def start_coalescing(self) -> None:
        self._is_coalescing = True

    def end_coalescing(self) -> None:
        self._is_coalescing = False
        self._launch()

    def _lane(self, tensor: Tensor, peer: int, tag: int, sends: bool) -> Lane:
        way = Way(self._rank, peer, tag) if sends else Way(peer, self._rank, tag)
        if way in self.lanes:
            return self.lanes[way]
        if peer == self._rank:
            raise ArgumentError("a rank can send to itself only in batch_isend_irecv")
        if not 0 <= peer < self._size:
            raise ArgumentError(f"there is no rank {peer} in a group of {self._size}")
        if len(self._tags | {tag}) > MOST_TAGS:
            raise ArgumentError(
                f"a group takes at most {MOST_TAGS} different tags; reuse one, since the messages "
                "of a tag arrive in order"
            )
        self._tags.add(tag)
        self.lanes[way] = self._make_lane("{}-{}-{}".format(*way), way[:2], tensor)
        return self.lanes[way]

    def _launch(self) -> None:
        batch, to_self, self._batch, self._to_self = self._batch, self._to_self, [], []
        _copy(to_self)
        on_gpus: dict[torch.device, list[tuple[Lane, Work]]] = {}
        for lane, work in batch:
            if lane.device.type == "cpu" or len(batch) == 1:
                lane.post(work)
            else:
                on_gpus.setdefault(lane.device, []).append((lane, work))
                lane.prepare()
        # A GPU's streams share a few queues, so only one group keeps messages independent.
        for device, works in on_gpus.items():
            for lane, _ in works:
                lane.drain()
                lane.join()
            stream = works[0][0].stream
            stream.wait_stream(torch.cuda.current_stream(device))
            enqueue(works, stream, is_aside=True)


def _copy(messages: Sequence[tuple[Tensor, bool, Work]]) -> None:
    sources = [tensor for tensor, sends, _ in messages if sends]
    targets = [tensor for tensor, sends, _ in messages if not sends]
    if [(t.numel(), t.dtype) for t in sources] != [(t.numel(), t.dtype) for t in targets]:
        raise ArgumentError("what a batch sends to its own rank is not what it receives from it")
    for source, target in zip(sources, targets, strict=True):
        target.detach().copy_(source.detach().reshape(target.shape))
    for _, _, work in messages:
        work.end()


def _length_of_batch() -> int | None:
    """How many messages the `batch_isend_irecv` has that is calling, if one is.

    PyTorch 2.11 gives them to a group written in Python one by one, and marks neither end.
    """
    frame = sys._getframe(2)
    for _ in range(6):
        if frame.f_code is dist.batch_isend_irecv.__code__:
            return len(frame.f_locals[frame.f_code.co_varnames[0]])
        if frame.f_back is None:
            break
        frame = frame.f_back
    return None
