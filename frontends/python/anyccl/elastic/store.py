"""The store of a new default group, since the first one's server may have died with its rank."""

import itertools
import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ..backend.mailbox import Mailbox

Value = str | bytes


class GroupStore(dist.Store):
    """Rank 0 has the values, and the others ask for them in notes. So it opens no port.

    Rank 0 must have made its own before any other rank uses one. PyTorch does not let a store in
    Python delete or count its keys.
    """

    def __init__(self, mailbox: Mailbox) -> None:
        super().__init__()
        self._mailbox, self._table = mailbox, _Table()
        self._requests = itertools.count()
        self.set_timeout(timedelta(seconds=mailbox.timeout))
        # This also keeps the object alive, which PyTorch's C++ does not.
        mailbox.handlers["store"] = self._serve
        mailbox.listen()

    def set(self, key: str, value: Value) -> None:
        self._ask("set", key, _text(value))

    def get(self, key: str) -> bytes:
        while (value := self._ask("get", key)) is None:
            self.wait([key])
        return value.encode("latin-1")

    def add(self, key: str, value: int) -> int:
        if (total := self._ask("add", key, value)) is None:
            raise dist.DistStoreError(f"the value of {key!r} is not a number")
        return total

    def compare_set(self, key: str, expected_value: Value, desired_value: Value) -> bytes:
        value = self._ask("compare_set", key, _text(expected_value), _text(desired_value))
        return value.encode("latin-1")

    def check(self, keys: Sequence[str]) -> bool:
        return self._ask("has", list(keys))

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        start, timeout = time.monotonic(), timeout or self.timeout
        while not self.check(keys):
            self._mailbox.handle.check()
            if (waited := time.monotonic() - start) > timeout.total_seconds():
                raise dist.DistStoreError(f"no rank has set {list(keys)} within {timeout}")
            time.sleep(min(0.001 + waited / 16, 0.1))

    def clone(self) -> "GroupStore":
        """Threads can share it, since no request holds up another."""
        return self

    def _ask(self, method: str, *arguments: object) -> Any:
        mailbox = self._mailbox
        if mailbox.rank == 0:
            return self._table.apply(method, arguments)
        reply = f"store {next(self._requests)}"
        mailbox.send(0, "store", reply, method, arguments)
        wait = mailbox.wait_for(0, "to answer for the store")
        return mailbox.take(0, reply, lambda: mailbox.handle.call("check_present", 0), wait)[0]

    def _serve(self, sender: int, reply: str, method: str, arguments: list) -> None:
        self._mailbox.put(sender, reply, [self._table.apply(method, arguments)])


class _Table:
    """A value is text with a character for each byte. No method blocks or raises."""

    def __init__(self) -> None:
        self._values: dict[str, str] = {}
        self._lock = threading.Lock()

    def apply(self, method: str, arguments: Sequence[object]) -> Any:
        with self._lock:
            return getattr(self, method)(*arguments)

    def set(self, key: str, value: str) -> None:
        self._values[key] = value

    def get(self, key: str) -> str | None:
        return self._values.get(key)

    def add(self, key: str, amount: int) -> int | None:
        try:
            total = int(self._values.get(key, "0")) + amount
        except ValueError:
            return None
        self._values[key] = str(total)
        return total

    def compare_set(self, key: str, expected: str, desired: str) -> str:
        if self._values.get(key, "") == expected:
            self._values[key] = desired
        return self._values.get(key, expected)

    def has(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)


def _text(value: Value) -> str:
    return (value.encode() if isinstance(value, str) else value).decode("latin-1")
