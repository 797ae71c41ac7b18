"""One rank of a job that `launch.py` started: runs checks in step with the others."""

import faulthandler
import json
import os
import pickle
import re
import socket
import time
import traceback
from collections.abc import Callable, Mapping
from itertools import count
from pathlib import Path
from typing import Any

_ORDERS = json.loads(os.environ["CHECK_ORDERS"])
RANK: int = _ORDERS["rank"]
SIZE: int = _ORDERS["size"]
FOLDER = Path(_ORDERS["folder"])
REHEARSAL: bool = _ORDERS["rehearse"]

_failures: list[str] = []
_meetings = count()

faulthandler.enable()
# Starting is slow while many processes load their libraries at once.
faulthandler.dump_traceback_later(2 * _ORDERS["patience"], exit=True)


class Skip(Exception):
    """Raised by all ranks alike, with the reason."""


def expect(condition: object, what: str) -> None:
    """Notes a failure and goes on, since the other ranks do too."""
    if not condition:
        _failures.append(f"rank {RANK}: {what}")


def meet(gift: object = None) -> Any:
    """Waits for all ranks, without the library under test. Gives rank 0's gift."""
    number = next(_meetings)
    paths = [FOLDER / f"meeting-{number}-{rank}" for rank in range(SIZE)]
    draft = paths[RANK].with_suffix(".draft")
    draft.write_bytes(pickle.dumps(gift))
    draft.rename(paths[RANK])
    while not all(path.exists() for path in paths):
        time.sleep(0.001)
    return pickle.loads(paths[0].read_bytes())


def shared_port() -> int:
    """A loopback port that was free a moment ago, the same on all ranks."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    return meet(port)


def run_checks(checks: Mapping[str, Callable[[], str | None]]) -> None:
    """A check may give a note, for people."""
    for name, check in checks.items():
        if name in _ORDERS["done"] or not re.search(_ORDERS["only"], name):
            continue
        meet()
        faulthandler.dump_traceback_later(_ORDERS["patience"], exit=True)
        _report("BEGIN", name, 0)
        _failures.clear()
        start = time.monotonic()
        try:
            note = check()
        except Skip as reason:
            _report("SKIP", name, 0, str(reason))
            continue
        except Exception:  # noqa: BLE001
            traceback.print_exc()
            # An orderly exit would wait for ranks that wait for this one.
            os._exit(1)
        verdict, seconds = "FAIL" if _failures else "PASS", time.monotonic() - start
        _report(verdict, name, seconds, note or "", "\n".join(_failures[:10]))
    meet()
    faulthandler.dump_traceback_later(_ORDERS["patience"], exit=True)


def by_name(*checks: Callable[[], str | None]) -> dict[str, Callable[[], str | None]]:
    return {check.__name__: check for check in checks}


def _report(*outcome: object) -> None:
    os.write(1, f"CHECK {json.dumps(outcome)}\n".encode())
