"""Pairs each receive with a message, by sender and tag, and says what may start.

Two communicators carry a rank's messages to another, each in order.

- Those of tag 0 have the first, so the n-th receive takes the n-th message, and starts at once. Only
  for a receive from any source do the senders report how many they have sent.
- All other tags share the second, and a note announces each message's tag and size. A receive starts
  when its message has been announced. Messages ahead of it are then *held* in buffers of their own.

A send starts as soon as its data is there. All methods run under `lock`, but `soon` and `drain`.
"""

import contextlib
import functools
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _native
from ..errors import Error, RemoteError
from . import pending, signals
from .mailbox import Mailbox
from .outcome import Latch
from .queue import JobQueue
from .work import Work, work_of

# How long a note may take to arrive after word that its sender has gone.
_GRACE = 1.0


@dataclass(eq=False, slots=True)
class Message:
    """A send or a receive. `peer` is None for a receive from any source, and until then so is `queue`."""

    matcher: "Matcher"
    work: Work
    sends: bool
    peer: int | None
    tag: int
    queue: JobQueue | None
    tensor: Tensor
    # Of a receive: what its call fills.
    buffer: Tensor | None = None
    # Its place among the messages of its communicator, from 1, once that is known.
    number: int = 0
    # On a GPU: the event that it follows.
    ready: Any = None
    has_started: bool = False
    has_callbacks: bool = False
    posted_at: float = 0.0
    # Of a receive that waits for a note.
    wait: _native.Wait | None = None
    hopeless_since: float | None = None

    def describe(self) -> str:
        mailbox = self.matcher.mailbox
        peer = "any rank" if self.peer is None else f"rank {mailbox.ranks[self.peer]}"
        call, way = ("send", "to") if self.sends else ("receive", "from")
        own = mailbox.ranks[mailbox.rank]
        return f"rank {own} is in {call} of {self.tensor.nbytes} bytes {way} {peer} with tag {self.tag}"


@dataclass(eq=False, slots=True)
class Arrival:
    """A tagged message that has been announced."""

    sender: int
    tag: int
    nbytes: int
    number: int
    held: Work | None = None


class Matcher:
    """`queue_from` gives the queue from a sender, for a tag and a first tensor.

    `start` starts messages in their order, and must not wait for a peer.
    """

    def __init__(
        self,
        mailbox: Mailbox,
        queue_from: Callable[[int, int, Tensor], JobQueue],
        start: Callable[[list[Message]], None],
    ) -> None:
        self.mailbox, self._queue_from, self._start = mailbox, queue_from, start
        self.lock = threading.RLock()
        # What may start, in the order in which it must.
        self.startable: list[Message] = []
        self._events: deque[Callable[[], object]] = deque()
        self._has_event = Latch()
        # These count by peer and by whether the messages are tagged.
        self._sent: Counter[tuple[int, bool]] = Counter()
        self._announced: Counter[tuple[int, bool]] = Counter()
        # By peer: the receives of tag 0.
        self._received: Counter[int] = Counter()
        # The peers that ask for a note of each message of tag 0, and whether this rank does.
        self._subscribers: set[int] = set()
        self._has_subscribed = False
        # By peer and tag: the sends that wait for their data.
        self.deferred: dict[tuple[int, int], deque[Message]] = {}
        # By tag: the receives that have no message, and the messages that have no receive.
        self._waiting: dict[int, list[Message]] = {}
        self.unclaimed: dict[int, list[Arrival]] = {}
        # By sender: the announced messages that its queue has yet to get.
        self._unstarted: defaultdict[int, deque[Arrival]] = defaultdict(deque)
        # By sender and by whether they are tagged: its last receive that has started.
        self._latest: dict[tuple[int, bool], Any] = {}
        # By tag: the failure of a receive from any source, whose message no other may take.
        self._failures: dict[int, BaseException] = {}
        mailbox.handlers["subscribe"] = functools.partial(self.soon, self._on_subscription)
        mailbox.handlers["sent"] = functools.partial(self.soon, self._on_count)
        mailbox.handlers["tagged"] = functools.partial(self.soon, self._on_arrival)
        mailbox.timers.append(lambda: self.soon(self._watch) if self._waiting else None)

    def soon(self, event: Callable[..., object], *arguments: object) -> None:
        """Runs it under the lock, without waiting for that: whoever holds it will drain."""
        self._events.append(functools.partial(event, *arguments))
        self._has_event.set()
        self.drain()

    def drain(self) -> None:
        """Must follow each release of the lock."""
        while self._events and not signals.is_held(self.lock):
            try:
                if not self.lock.acquire(blocking=False):
                    return
                self._run_events()
                self._start(self.take_startable())
            finally:
                # A signal's handler can raise before the thread learns whether it has the lock.
                try:
                    self.lock.release()
                except RuntimeError:
                    pass

    def take_startable(self) -> list[Message]:
        messages, self.startable = self.startable, []
        return messages

    def post(self, message: Message) -> None:
        if message.sends:
            self._send(message)
        elif (failure := self._failures.get(message.tag)) is not None:
            message.work.end(failure)
        elif message.tag == 0 and message.peer is not None and 0 not in self._waiting:
            self._claim(message, message.peer, None)
        else:
            if message.tag == 0 and not self._has_subscribed:
                self._has_subscribed = True
                for peer in self.mailbox.peers():
                    self.mailbox.send(peer, "subscribe")
            message.work.outcome.fail = functools.partial(self.soon, self.fail, message)
            self._waiting.setdefault(message.tag, []).append(message)
            self._match(message.tag)

    def await_matches(self, messages: Sequence[Message], seconds: float) -> None:
        """Waits at most that long until the receives among them have their messages."""
        end = time.monotonic() + seconds
        receives = [each for each in messages if not each.sends and each.peer is not None]
        while any(r.work.source is None and not r.work.outcome.ended.is_set() for r in receives):
            if (left := end - time.monotonic()) <= 0:
                return
            self._has_event.wait(min(left, 1))
            self._has_event = Latch()
            self._run_events()

    def fail(self, message: Message, error: BaseException) -> None:
        """Ends a message that may not have started, and all that could be taken for it."""
        if message.queue is not None:
            message.queue.fail(error)
        else:
            self._failures[message.tag] = error
            for other in self._waiting.get(message.tag, [])[:]:
                self.withdraw(other, error)
        self.withdraw(message, error)

    def withdraw(self, message: Message, error: BaseException) -> None:
        """Ends a message unless it has started."""
        if message.has_started or message.work.outcome.ended.is_set():
            return
        if message in self._waiting.get(message.tag, ()):
            _remove(self._waiting, message.tag, message)
        message.work.end(error)

    def need(self, message: Message) -> tuple[int, bool, int, int] | None:
        """The peer whose call alone can end a message, and the arguments for its `can_meet`.

        It may be called without the lock.
        """
        peers = self.mailbox.peers() if message.peer is None else [message.peer]
        if len(peers) != 1 or message.work.outcome.ended.is_set():
            return None
        if message.sends:
            # A small send needs no receive, and may only be behind one that waits for its data.
            if not message.number or any(work.job.before_load for work in pending.everything()):
                return None
        elif message.tag != 0 and message.work.source is not None:
            return None
        number = message.number or self._received[peers[0]] + 1
        return peers[0], message.sends, message.tag, number

    def can_meet(self, peer: int, sends: bool, tag: int, number: int) -> bool:
        """Whether what this rank has posted may yet end a peer's send or receive."""
        if not sends:
            return (peer, tag) in self.deferred if tag else self._sent[peer, False] >= number
        latest = self._latest.get((peer, tag != 0))
        if latest is not None and not latest.ended.is_set():
            return True
        if tag == 0:
            waiting = self._waiting.get(0, ())
            return self._received[peer] >= number or any(r.peer in (None, peer) for r in waiting)
        return not any(arrival.number == number for arrival in self._unstarted[peer])

    def _run_events(self) -> None:
        while self._events:
            self._events.popleft()()

    def _send(self, message: Message) -> None:
        assert message.peer is not None
        if message.tag != 0:
            self.deferred.setdefault(key := (message.peer, message.tag), deque()).append(message)
            self._release(key)
            return
        self._number(message, message.peer)
        if message.peer in self._subscribers:
            self.mailbox.send(message.peer, "sent", message.number)

    def _release(self, key: tuple[int, int]) -> None:
        """A send that waited for its data in the queue would hold up the other tags."""
        sends = self.deferred.get(key)
        while sends and not self._postpone(sends[0].work.job.before_load, self._release, key):
            message = sends.popleft()
            if not message.work.outcome.ended.is_set():
                self._number(message, key[0])
                self.mailbox.send(key[0], "tagged", message.tag, message.tensor.nbytes)
        if not sends:
            self.deferred.pop(key, None)

    def _number(self, send: Message, peer: int) -> None:
        self._sent[peer, send.tag != 0] += 1
        send.number = self._sent[peer, send.tag != 0]
        self.startable.append(send)

    def _postpone(self, earlier: list[Work], event: Callable[..., None], *arguments: Any) -> bool:
        """If some `earlier` work has yet to end, says so, and has `event` run when that has."""
        for work in earlier:
            if not work.outcome.ended.is_set():
                work.when_ended(functools.partial(self.soon, event, *arguments))
                return True
        return False

    def _on_subscription(self, peer: int) -> None:
        self._subscribers.add(peer)
        self.mailbox.send(peer, "sent", self._sent[peer, False])

    def _on_count(self, sender: int, count: int) -> None:
        self._announced[sender, False] = count
        self._match(0)

    def _on_arrival(self, sender: int, tag: int, nbytes: int) -> None:
        self._announced[sender, True] += 1
        arrival = Arrival(sender, tag, nbytes, self._announced[sender, True])
        self._unstarted[sender].append(arrival)
        self.unclaimed.setdefault(tag, []).append(arrival)
        self._match(tag)

    def _match(self, tag: int) -> None:
        """Of two receives that could take a message, the earlier does."""
        for receive in self._waiting.get(tag, [])[:]:
            arrival = None
            if tag == 0:
                sender = self._next_sender() if receive.peer is None else receive.peer
                if sender is None:
                    return
            else:
                if tag not in self.unclaimed:
                    return
                arrivals = (a for a in self.unclaimed[tag] if receive.peer in (None, a.sender))
                if (arrival := next(arrivals, None)) is None:
                    continue
                sender = arrival.sender
                _remove(self.unclaimed, tag, arrival)
            _remove(self._waiting, tag, receive)
            try:
                self._claim(receive, sender, arrival)
            except Exception as error:  # noqa: BLE001 (it is the work's to raise)
                self.fail(receive, error)

    def _next_sender(self) -> int | None:
        """Of those with a message of tag 0, the one that has been received from least."""
        peers = self.mailbox.peers()
        senders = [peer for peer in peers if self._announced[peer, False] > self._received[peer]]
        return min(senders, key=self._received.__getitem__, default=None)

    def _claim(self, receive: Message, sender: int, arrival: Arrival | None) -> None:
        job = receive.work.job
        receive.work.source = sender
        if receive.queue is None:
            receive.queue = self._queue_from(sender, receive.tag, receive.tensor)
            receive.queue.admit(receive.work)
        queue = receive.queue
        if arrival is None:
            self._received[sender] += 1
            receive.number = self._received[sender]
        elif arrival.nbytes != receive.tensor.nbytes:
            raise Error(
                f"rank {self.mailbox.ranks[sender]} made another call than this one: it called "
                f"send of {arrival.nbytes} bytes, but {receive.describe()}"
            )
        held = arrival.held if arrival else None
        if held is None:
            while arrival and (ahead := self._unstarted[sender].popleft()) is not arrival:
                ahead.held = self._hold(queue, sender, ahead.tag, ahead.nbytes)
            # In the queue, a wait for the tensor's earlier uses could be one for a later message.
            is_free = job.is_ordered or all(w.outcome.ended.is_set() for w in job.before_store)
            if is_free and job.device == queue.device:
                self._latest[sender, receive.tag != 0] = receive.work.outcome
                self.startable.append(receive)
                return
            held = self._hold(queue, sender, receive.tag, receive.tensor.nbytes)
        assert receive.buffer is not None
        job.receive_from(receive.buffer, held)
        self._deliver(receive)

    def _deliver(self, receive: Message) -> None:
        if not self._postpone(receive.work.job.before_store, self._deliver, receive):
            self.startable.append(receive)

    def _hold(self, queue: JobQueue, sender: int, tag: int, nbytes: int) -> Work:
        """Receives the queue's next message into a new buffer."""
        with contextlib.ExitStack() as stack:
            if not queue.is_blocking:
                stack.enter_context(torch.cuda.device(queue.device))
                # It then follows nothing that the program has enqueued.
                if not torch.cuda.is_current_stream_capturing():
                    stack.enter_context(torch.cuda.stream(queue.stream))
            work = work_of(queue.job())
            buffer = torch.empty(nbytes, dtype=torch.uint8, device=queue.device)
            work.job.receive(buffer, 0)
            queue.admit(work)
            message = Message(self, work, False, sender, tag, queue, buffer)
            if not queue.is_blocking:
                message.ready = torch.cuda.current_stream().record_event()
        self._latest[sender, tag != 0] = work.outcome
        self.startable.append(message)
        return work

    def _watch(self) -> None:
        """No communicator has the receives that wait, so nothing else would fail them."""
        by_peer = defaultdict(list)
        for receives in self._waiting.values():
            for receive in receives:
                by_peer[receive.peer, receive.tag != 0].append(receive)
        for receives in by_peer.values():
            try:
                self._check(min(receives, key=lambda receive: receive.posted_at))
            except Exception as error:  # noqa: BLE001 (it is the works' to raise)
                for receive in receives:
                    self.fail(receive, error)

    def _check(self, receive: Message) -> None:
        now = time.monotonic()
        purpose = f"to send a message with tag {receive.tag}"
        receive.wait = receive.wait or self.mailbox.wait_for(receive.peer, purpose)
        receive.wait.check(now - receive.posted_at)
        try:
            if receive.queue is None:
                self._check_any_sender()
            else:
                receive.queue.check()
                self.mailbox.handle.call("check_present", receive.peer)
        except Exception:
            receive.hopeless_since = receive.hopeless_since or now
            if now - receive.hopeless_since > _GRACE:
                raise

    def _check_any_sender(self) -> None:
        self.mailbox.handle.check()
        cause = "the group has no other rank"
        for peer in self.mailbox.peers():
            try:
                return self.mailbox.handle.call("check_present", peer)
            except Error as error:
                cause = str(error)
        raise RemoteError(f"no rank is left to receive from: {cause}")


def _remove(lists: dict[int, list[Any]], tag: int, item: object) -> None:
    """A program may use each tag once, so no empty list stays."""
    lists[tag].remove(item)
    if not lists[tag]:
        del lists[tag]
