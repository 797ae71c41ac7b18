"""`monitored_barrier`, in which rank 0 names the ranks that are late. The group outlasts that."""

import time

from ..errors import Error, RemoteError, Timeout
from .mailbox import Mailbox

# How long a note may take to arrive after word that its sender has gone.
_GRACE = 1.0


def barrier(mailbox: Mailbox, number: int, seconds: float, names_all: bool) -> None:
    """It is the `number`th of the group. Without `names_all`, only the first late rank is named."""
    key = f"barrier {number}"
    if mailbox.rank != 0:
        mailbox.put(0, key, True)
        _await_verdict(mailbox, key)
        return
    end = time.monotonic() + seconds
    late, causes = [], []
    for peer in mailbox.peers():
        try:
            if _poll(mailbox, peer, key, end) is None:
                late.append(peer)
        except RemoteError as error:
            late.append(peer)
            causes.append(str(error))
        if late and not names_all:
            break
    verdict = ""
    if late:
        ranks = ", ".join(str(mailbox.ranks[peer]) for peer in late)
        # These are Gloo's words, for which scripts search logs.
        verdict = f"Rank{'s' * names_all} {ranks} failed to pass monitoredBarrier"
        verdict = "; ".join([f"{verdict} in {seconds * 1000:.0f} ms", *causes])
    for peer in mailbox.peers():
        mailbox.put(peer, key, verdict)
    if late:
        raise (RemoteError if causes else Timeout)(verdict)


def _await_verdict(mailbox: Mailbox, key: str) -> None:
    start, wait = time.monotonic(), mailbox.wait_for(0, "to end a monitored barrier")
    while (verdict := _poll(mailbox, 0, key, time.monotonic() + 0.1)) is None:
        wait.check(time.monotonic() - start)
    if verdict:
        raise RemoteError(f"rank {mailbox.ranks[0]} has found that {verdict}")


def _poll(mailbox: Mailbox, peer: int, key: str, end: float) -> object:
    """The peer's value, or None at the time `end`. Raises if the peer has gone."""
    while (value := mailbox.poll(peer, key, min(end - time.monotonic(), 0.1))) is None:
        try:
            mailbox.handle.call("check_present", peer)
        except Error:
            if (value := mailbox.poll(peer, key, _GRACE)) is None:
                raise
            break
        if time.monotonic() >= end:
            break
    return value
