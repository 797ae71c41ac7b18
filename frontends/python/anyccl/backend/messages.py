"""Sends and receives.

Each sender, receiver and tag have a queue of their own, so a message never waits behind a
collective or behind a message that its peer has yet to post.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import ArgumentError
from . import pending
from .job import Job
from .queue import JobQueue, enqueue
from .staging import plain
from .work import Work

MOST_TAGS = 64


class Envelope(NamedTuple):
    sender: int
    receiver: int
    tag: int


class Messages:
    """`make_queue` takes an envelope and its first tensor.

    A batch's messages start together, so its sends get what their tensors held before it.
    """

    def __init__(
        self, rank: int, size: int, make_queue: Callable[[Envelope, Tensor], JobQueue]
    ) -> None:
        self._rank, self._size, self._make_queue = rank, size, make_queue
        self.queues: dict[Envelope, JobQueue] = {}
        self._tags: set[int] = set()
        self._batch: list[tuple[JobQueue, Work]] = []
        # What a batch sends to its own rank, and receives from it, each with its buffer.
        self._to_self: list[tuple[Tensor, bool, Work]] = []
        self._is_coalescing = False

    def post(self, tensor: Tensor, peer: int, tag: int, sends: bool) -> Work:
        length = _length_of_batch()
        in_batch = self._is_coalescing or length is not None
        try:
            if peer == self._rank and in_batch:
                self._to_self.append(entry := _to_self(tensor, sends))
                work = entry[2]
            else:
                queue = self._queue(tensor, peer, tag, sends)
                work = Work(queue.job())
                if sends:
                    work.job.send(tensor, 1)
                else:
                    work.job.receive(tensor, 0)
                self._batch.append((queue, work))
                # These are stored last.
                later = [each for _, sent, each in self._to_self if not sent]
                work.job.before_store = [w for w in work.job.before_store if w not in later]
            if work.job.before_load and any(each in self._works() for each in work.job.before_load):
                raise ArgumentError(
                    "a batch cannot send a tensor that it has begun to receive; put the send first "
                    "to exchange the tensor, or send it after the batch to pass it on"
                )
            pending.add(work)
        except BaseException:
            for each in self._works():
                pending.remove(each)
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

    def _queue(self, tensor: Tensor, peer: int, tag: int, sends: bool) -> JobQueue:
        envelope = Envelope(self._rank, peer, tag) if sends else Envelope(peer, self._rank, tag)
        if envelope in self.queues:
            return self.queues[envelope]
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
        self.queues[envelope] = self._make_queue(envelope, tensor)
        return self.queues[envelope]

    def _works(self) -> list[Work]:
        return [entry[-1] for entry in (*self._batch, *self._to_self)]  # type: ignore[misc]

    def _launch(self) -> None:
        works = self._works()
        batch, to_self, self._batch, self._to_self = self._batch, self._to_self, [], []
        # Those that are still here after an error have not started.
        unstarted = {work: queue for queue, work in batch}
        try:
            _copy(to_self)
            _start(unstarted)
            for _, sends, work in to_self:
                if not sends:
                    work.job.store()
                    work.end()
        except Exception as error:
            for work, queue in unstarted.items():
                queue.refuse(work, error)
            for work in works[len(batch) :]:
                pending.remove(work)
                work.end(error)
            raise


def _start(queues: dict[Work, JobQueue]) -> None:
    """Takes each message out of `queues` once it has started."""
    on_gpus: dict[torch.device, list[tuple[JobQueue, Work]]] = {}
    is_single = len(queues) == 1
    for work, queue in list(queues.items()):
        queue.admit(work)
        if queue.device.type == "cpu" or is_single:
            queue.post(work)
            del queues[work]
        else:
            on_gpus.setdefault(queue.device, []).append((queue, work))
            queue.prepare()
    # A GPU's streams share a few queues, so only one group keeps messages independent.
    for device, works in on_gpus.items():
        for queue, _ in works:
            queue.worker.drain()
            queue.join()
        stream = works[0][0].stream
        stream.wait_stream(torch.cuda.current_stream(device))
        enqueue(works, stream, is_aside=True)
        for _, work in works:
            del queues[work]


def _to_self(tensor: Tensor, sends: bool) -> tuple[Tensor, bool, Work]:
    """The caller copies such a message, so its work is the host's wherever the tensor is."""
    job = Job(object(), plain(tensor).device, 0, 1)
    return job.input(tensor) if sends else job.output(tensor), sends, Work(job, on_host=True)


def _copy(messages: list[tuple[Tensor, bool, Work]]) -> None:
    """Ends the sends, and fills the buffers of the receives."""
    sources = [buffer for buffer, sends, _ in messages if sends]
    targets = [buffer for buffer, sends, _ in messages if not sends]
    if [(t.numel(), t.dtype) for t in sources] != [(t.numel(), t.dtype) for t in targets]:
        raise ArgumentError("what a batch sends to its own rank is not what it receives from it")
    for _, _, work in messages:
        work.job.load()
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source.view(target.shape))
    for _, sends, work in messages:
        if sends:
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
