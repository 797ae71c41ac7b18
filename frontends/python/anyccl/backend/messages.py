"""Sends and receives, alone and in batches.

They have queues of their own, for each sender and receiver, so a message never waits behind a
collective or behind a message that its peer has yet to post.
"""

import functools
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import ArgumentError, Error
from . import batches, deadlocks, devices, pending, signals
from .batches import Batch
from .job import Job
from .mailbox import Mailbox
from .matching import Matcher, Message
from .queue import JobQueue, enqueue
from .rendezvous import PairRendezvous
from .staging import plain
from .work import Reports, Work, work_of

# How many seconds a GPU's batch waits to learn where its tagged messages are, so that it can start
# them all together. Of ranks that send to each other, the last one knows at once, which is enough.
_BATCH_PATIENCE = 0.1
# How many seconds a rank that leaves gives the receives that nobody has waited for.
_LAST_RECEIVES = 1.0


class Route(NamedTuple):
    peer: int
    sends: bool
    is_tagged: bool


class Messages:
    """`choose_device` takes a queue's first tensor.

    A batch's messages start together, so its sends get what their tensors held before it.
    """

    def __init__(self, mailbox: Mailbox, choose_device: Callable[[Tensor], torch.device]) -> None:
        self._mailbox, self._choose_device = mailbox, choose_device
        self._queues: dict[Route, JobQueue] = {}
        self._matcher = Matcher(mailbox, functools.partial(self._queue, False), _start_apart)
        deadlocks.serve(self._matcher)
        # What `pending` files the sends and the receives under that keep no queue's order.
        self._unordered = {True: object(), False: object()}
        # Why no more messages can be posted.
        self._refusal: str | None = None

    def queues(self) -> list[JobQueue]:
        """Those that receive come first, since closing one that sends waits for its peer's."""
        queues = list(self._queues.items())
        return [queue for _, queue in sorted(queues, key=lambda entry: entry[0].sends)]

    def post(self, tensor: Tensor, peer: int | None, tag: int, sends: bool) -> Work:
        """Without a `peer`, it receives from any."""
        signals.refuse_if(signals.is_held(self._matcher.lock))
        incomplete = batches.incomplete()
        batch = incomplete.get(self) or Batch(batches.current_call())
        try:
            work = self._add(batch, tensor, peer, tag, sends)
            if batch.is_complete():
                incomplete.pop(self, None)
                self._launch(batch)
            else:
                incomplete[self] = batch
        except BaseException as error:
            self._undo(batch, error)
            raise
        return work

    def start_coalescing(self) -> None:
        batches.incomplete().setdefault(self, Batch(is_coalescing=True))

    def end_coalescing(self) -> None:
        batch = batches.incomplete().pop(self, None) or Batch()
        try:
            self._launch(batch)
        except BaseException as error:
            self._undo(batch, error)
            raise

    def await_receives(self) -> Error | None:
        """Before the rank leaves. Returns an error if a receive is still without its message."""
        self._discard_batch()
        end = time.monotonic() + _LAST_RECEIVES
        while left := [each for each in self._unfinished() if not each.sends]:
            # After a failure, the program is not surprised.
            if Reports.latest >= left[0].posted_at:
                return None
            if time.monotonic() > end:
                return Error(
                    f"the group was destroyed while {left[0].describe()}, which has got no "
                    "message; wait for each receive, or abort the group"
                )
            time.sleep(0.005)
        return None

    def refuse_more(self) -> None:
        self._refusal = "the process group has been destroyed"

    def stop_receiving(self) -> None:
        self.refuse_more()
        self._discard_batch()
        self._withdraw(self._after("destroyed"), sends=False)
        for route, queue in list(self._queues.items()):
            if not route.sends:
                queue.give_up(in_streams_too=True)
        if any(route.sends and not queue.is_joined for route, queue in list(self._queues.items())):
            # This rank stays until its message is received, and so may one that sends to it.
            for peer in self._mailbox.peers():
                self._mailbox.put(peer, "leaving", True)

    def finish(self) -> Error | None:
        """Lets the sends start. Returns an error if a message is held, and so lost without a sign."""
        for message in self._unfinished():
            if message.sends and not message.has_started:
                message.work.outcome.ended.wait()
        with self._matcher.lock:
            arrivals = [each for same in self._matcher.unclaimed.values() for each in same]
            self._matcher.unclaimed.clear()
        ranks = self._mailbox.ranks
        for arrival in arrivals:
            if arrival.held is not None and arrival.held.outcome.error is None:
                return Error(
                    f"rank {ranks[self._mailbox.rank]} has never received the {arrival.nbytes} "
                    f"bytes that rank {ranks[arrival.sender]} sent with tag {arrival.tag}"
                )
        return None

    def abort(self) -> None:
        self.refuse_more()
        for sends in True, False:
            self._withdraw(self._after("aborted"), sends)
        self._matcher.soon(self._matcher.unclaimed.clear)

    def close(self) -> None:
        for key in self._unordered.values():
            pending.forget(key)

    def _unfinished(self) -> list[Message]:
        messages = [work.message for work in pending.everything() if not work.is_captured]
        own = [message for message in messages if message and message.matcher is self._matcher]
        return [m for m in own if not (m.work.outcome.error or m.work.outcome.has_succeeded())]

    def _after(self, verb: str) -> Error:
        return Error(f"rank {self._mailbox.ranks[self._mailbox.rank]} has {verb} the group")

    def _discard_batch(self) -> None:
        if (batch := batches.incomplete().pop(self, None)) is not None:
            batch.discard(self._after("destroyed"))

    def _withdraw(self, error: BaseException, sends: bool) -> None:
        with self._matcher.lock:
            for message in self._unfinished():
                if message.sends == sends and not message.has_started:
                    if message.queue is not None:
                        message.queue.forget(message.work)
                    self._matcher.withdraw(message, error)
        self._matcher.drain()

    def _add(self, batch: Batch, tensor: Tensor, peer: int | None, tag: int, sends: bool) -> Work:
        if self._refusal is not None:
            raise Error(self._refusal)
        if peer == self._mailbox.rank and (batch.is_coalescing or batch.call is not None):
            batch.to_self.append(entry := _to_self(tensor, sends))
            work = entry[2]
        else:
            batch.messages.append(message := self._message(tensor, peer, tag, sends))
            work = message.work
            # These are stored last.
            if later := [each for _, sent, each in batch.to_self if not sent]:
                work.job.before_store = [w for w in work.job.before_store if w not in later]
        if work.job.before_load and any(each in batch.works() for each in work.job.before_load):
            raise ArgumentError(
                "a batch cannot send a tensor that it has begun to receive; put the send first "
                "to exchange the tensor, or send it after the batch to pass it on"
            )
        pending.add(work)
        work.profile("send" if sends else "recvAnySource" if peer is None else "recv")
        return work

    def _message(self, tensor: Tensor, peer: int | None, tag: int, sends: bool) -> Message:
        self._mailbox.listen()
        queue = None if peer is None else self._queue(sends, peer, tag, tensor)
        # The device of its queue is not known yet, and the host can copy from any.
        job = Job(None, devices.CPU, 1, 2) if queue is None else queue.job()
        if tag != 0 or queue is None:
            job.queue = self._unordered[sends]
            job.is_ordered = False
        work = work_of(job)
        work.message = message = Message(self._matcher, work, sends, peer, tag, queue, tensor)
        if sends:
            job.send(tensor, 1)
        else:
            message.buffer = job.receive(tensor, 0)
        message.posted_at = time.monotonic()
        work.outcome.watch = functools.partial(deadlocks.waiting, message)
        return message

    def _queue(self, sends: bool, peer: int, tag: int, first: Tensor) -> JobQueue:
        route, mailbox = Route(peer, sends, tag != 0), self._mailbox
        if route in self._queues:
            return self._queues[route]
        if peer == mailbox.rank:
            raise ArgumentError("a rank can send to itself only in batch_isend_irecv")
        if not 0 <= peer < len(mailbox.ranks):
            raise ArgumentError(f"there is no rank {peer} in a group of {len(mailbox.ranks)}")
        members = (mailbox.rank, peer) if sends else (peer, mailbox.rank)
        ranks = [mailbox.ranks[member] for member in members]
        rendezvous = PairRendezvous(mailbox, *route)
        device = self._choose_device(first)
        queue = JobQueue(ranks, int(not sends), device, mailbox.timeout, rendezvous.check)
        queue.rendezvous = rendezvous
        return self._queues.setdefault(route, queue)

    def _launch(self, batch: Batch) -> None:
        _copy(batch.to_self)
        batch.is_launched = True
        self._start(batch.messages)
        for _, sends, work in batch.to_self:
            if not sends:
                work.job.store()
                work.end()

    def _undo(self, batch: Batch, error: BaseException) -> None:
        """Ends a batch with the error that its caller is about to get."""
        failure = signals.as_failure(error)
        if batch.is_launched:
            if not isinstance(error, Error):
                self._fail(failure)
            for message in batch.messages:
                if not message.has_started:
                    self._matcher.soon(self._matcher.fail, message, failure)
                    pending.remove(message.work)
                    Reports.note()
            batch.messages = []
        batch.discard(failure)

    def _fail(self, failure: BaseException) -> None:
        """After an exception from anywhere in the matcher, a receive could take the wrong message."""
        self._refusal = f"rank {self._mailbox.ranks[self._mailbox.rank]} has failed: {failure}"
        self._mailbox.handle.fail(str(failure))
        for queue in self.queues():
            queue.fail(failure)
        for sends in True, False:
            self._withdraw(failure, sends)
        Reports.note()

    def _start(self, batch: list[Message]) -> None:
        on_gpus = [message for message in batch if not message.work.is_on_host]
        for message in batch:
            if message.queue is not None:
                message.queue.admit(message.work)
        for message in on_gpus:
            message.ready = torch.cuda.current_stream(message.work.job.device).record_event()
        # A GPU's streams share a few queues, so only one group keeps messages independent.
        is_group = len(batch) > 1 and bool(on_gpus)
        if is_group:
            _join(on_gpus)
        matcher = self._matcher
        try:
            with matcher.lock:
                for message in batch:
                    matcher.post(message)
                if on_gpus and (is_group or on_gpus[0].work.is_captured):
                    is_captured = on_gpus[0].work.is_captured
                    matcher.await_matches(on_gpus, math.inf if is_captured else _BATCH_PATIENCE)
                messages = matcher.take_startable()
                try:
                    _start_together(messages) if is_group else _start_apart(messages, True)
                except Error as error:
                    # They may include some of earlier calls.
                    for message in messages:
                        if not message.has_started:
                            matcher.fail(message, error)
                    raise
        finally:
            matcher.drain()


def _start_apart(messages: list[Message], is_caller: bool = False) -> None:
    for message in messages:
        assert message.queue is not None
        if message.work.outcome.ended.is_set():
            continue
        message.work.outcome.fail = message.queue.fail
        try:
            message.queue.post(message.work, message.ready, is_caller)
        except Exception as error:  # noqa: BLE001 (it is the work's to raise)
            message.queue.fail(error)
            message.work.end(error)
        message.has_started = True


def _join(messages: list[Message]) -> None:
    """Waits until the queues of a GPU's batch have joined, and have started all earlier messages."""
    for message in messages:
        assert message.queue is not None
        message.queue.prepare()
    for message in messages:
        assert message.queue is not None
        message.queue.worker.drain()
        message.queue.join()


def _start_together(messages: list[Message]) -> None:
    by_device: dict[torch.device, list[Message]] = {}
    for message in messages:
        assert message.queue is not None
        if message.queue.is_blocking or message.work.is_on_host or not message.queue.is_joined:
            _start_apart([message])
        elif not message.work.outcome.ended.is_set():
            by_device.setdefault(message.queue.device, []).append(message)
    for group in by_device.values():
        works = [(message.queue, message.work) for message in group if message.queue]
        stream = works[0][0].stream
        for message, (queue, work) in zip(group, works, strict=True):
            queue.worker.drain()
            work.outcome.fail = queue.fail
            stream.wait_event(message.ready)
        # One that copies a held message follows the receive of that, which may be among these.
        enqueue([entry for entry in works if entry[1].job.calls], stream, is_aside=True)
        enqueue([entry for entry in works if not entry[1].job.calls], stream, is_aside=True)
        for message in group:
            message.has_started = True


def _to_self(tensor: Tensor, sends: bool) -> tuple[Tensor, bool, Work]:
    """The caller copies such a message, so its work is the host's wherever the tensor is."""
    job = Job(object(), plain(tensor).device, 0, 1)
    return job.input(tensor) if sends else job.output(tensor), sends, Work(job, on_host=True)


def _copy(messages: list[tuple[Tensor, bool, Work]]) -> None:
    """Ends the sends, and fills the buffers of the receives."""
    if not messages:
        return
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
