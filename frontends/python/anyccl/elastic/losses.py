"""Which ranks of a group are gone for good.

A rank that has only aborted or destroyed the group is not among them. It may be going on in another
group without this rank, and then the job would run twice.
"""

import contextlib
import time
from ctypes import byref, c_bool

from ..backend.group import Group
from ..errors import Error

# The most seconds by which news of a loss may follow the failure that it has caused.
_NEWS_DELAY = 3.0
_RESIGNED = "resigned"


def known(group: Group) -> list[int]:
    """The ranks that have died, were evicted or have resigned, as far as this one has heard."""
    group.mailbox.listen()
    lost = []
    for rank in range(len(group.ranks)):
        is_lost = c_bool()
        # A group that is closed knows of none.
        with contextlib.suppress(Error):
            group.host.handle.call("is_lost", rank, byref(is_lost))
        if is_lost or group.mailbox.peek(rank, _RESIGNED):
            lost.append(rank)
    return lost


def await_more(group: Group, than: list[int]) -> list[int]:
    """Like `known`, after a failure that a loss other than those may have caused."""
    end = time.monotonic() + _NEWS_DELAY
    while (lost := known(group)) == than and time.monotonic() < end:
        time.sleep(0.005)
    return lost


def resign(group: Group) -> None:
    """Tells the others that they may go on without this rank, which is about to abort."""
    for peer in group.mailbox.peers():
        group.mailbox.put(peer, _RESIGNED, True)
