"""Finds ranks that wait for each other's sends and receives, in any groups.

Messages have communicators of their own and run on threads, so only the backend knows what the
program waits for. A rank that has waited for a while sends its peer a probe. If the peer has not
posted the other half of the message, and waits too, it adds itself and passes the probe on. A probe
that comes back twice through the same waits has found a cycle (Chandy, Misra and Haas).
"""

import contextlib
import functools
import itertools
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

from .. import _native
from ..errors import Error
from . import pending
from .matching import Matcher, Message

# For each wait that a probe has passed: its name, its words, and whether nothing else in its process
# could post a message.
Path = list[list[Any]]


class _Wait:
    def __init__(self, message: Message) -> None:
        self.message = message
        self.name = f"{_process()} {next(_numbers)}"
        self.since = self.next_probe = time.monotonic()
        # The names of the waits that its last probe came back through.
        self.cycle: list[str] = []
        self.has_warned = False

    def probe(self, path: Path) -> None:
        message = self.message
        if (need := message.matcher.need(message)) is not None:
            peer, *fields = need
            own = [self.name, message.describe(), _is_stuck()]
            message.matcher.mailbox.send(peer, "probe", fields, [*path, own])

    def fail(self, text: str, cycle: list[str]) -> None:
        """The next rank hears first, or it would only learn that this one has failed."""
        message = self.message
        if (need := message.matcher.need(message)) is not None:
            message.matcher.mailbox.send(need[0], "deadlock", text, cycle)
        message.work.outcome.fail(Error(text))


def serve(matcher: Matcher) -> None:
    """Has a group's mailbox take part."""

    def on_probe(sender: int, need: list[Any], path: Path) -> None:
        if not matcher.can_meet(sender, *need):
            _pass_on(path)

    matcher.mailbox.handlers["probe"] = functools.partial(matcher.soon, on_probe)
    matcher.mailbox.handlers["deadlock"] = _on_deadlock
    matcher.mailbox.timers.append(_send_probes)


@contextlib.contextmanager
def waiting(message: Message) -> Iterator[None]:
    """The calling thread does nothing else until the message has ended."""
    thread = threading.current_thread()
    if thread.name != "anyccl":
        _waits[thread] = _Wait(message)
    try:
        yield
    finally:
        _waits.pop(thread, None)


def _send_probes() -> None:
    now = time.monotonic()
    for wait in list(_waits.values()):
        if now >= wait.next_probe:
            # A late rank may keep a whole pipeline waiting for minutes.
            wait.next_probe = now + min(1 + (now - wait.since) / 8, 10)
            wait.probe([])


def _pass_on(path: Path) -> None:
    names = [name for name, _, _ in path]
    is_own = [name.startswith(_process()) for name in names]
    for wait in list(_waits.values()):
        if not any(is_own):
            wait.probe(path)
        elif wait.name == names[0] and wait.message.matcher.need(wait.message) is not None:
            if wait.cycle == names:
                _report(wait, path)
            wait.cycle = names


def _report(wait: _Wait, path: Path) -> None:
    text = f"ranks wait for each other in a cycle: {'; '.join(words for _, words, _ in path)}"
    if all(is_stuck for _, _, is_stuck in path):
        wait.fail(text, wait.cycle)
    elif not wait.has_warned:
        wait.has_warned = True
        _native.warn(f"{text}. They go on waiting, since another thread may make the missing call")


def _on_deadlock(_sender: int, text: str, cycle: list[str]) -> None:
    for thread, wait in list(_waits.items()):
        if wait.name in cycle:
            _waits.pop(thread, None)
            wait.fail(text, cycle)


def _is_stuck() -> bool:
    """Whether no other thread, and no future's callback, could post a message."""
    threads = [each for each in threading.enumerate() if each.name != "anyccl" and each.is_alive()]
    running = [work.message for work in pending.everything() if not work.outcome.ended.is_set()]
    has_callbacks = any(message is None or message.has_callbacks for message in running)
    return len(threads) == 1 and not has_callbacks


def _process() -> str:
    return f"{_token} {os.getpid()};"


_token = os.urandom(8).hex()
_numbers = itertools.count()
_waits: dict[threading.Thread, _Wait] = {}
os.register_at_fork(after_in_child=_waits.clear)
