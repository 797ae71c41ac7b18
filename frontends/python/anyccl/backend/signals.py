"""A signal's handler runs in the middle of whatever the main thread does, and may raise there.

Python runs it on entry to a function, after a call into C, and in a loop. So the backend takes its
locks by `with` on the lock itself, undoes state in a `finally` before any call, and fails the group
where it cannot tell how far it has got.
"""

import itertools
import sys
import threading
import traceback
from typing import Any

from ..errors import ArgumentError, Error

INTERRUPTED = "a signal has interrupted its call"


def as_failure(error: BaseException) -> BaseException:
    """What other calls get, so that a `KeyboardInterrupt` is raised only once."""
    return error if isinstance(error, Exception) else Error(INTERRUPTED)


def refuse_if(is_interrupting: bool) -> None:
    if is_interrupting:
        raise ArgumentError("a signal handler cannot use the group whose call it has interrupted")


def is_held(lock: Any) -> bool:
    """Whether the calling thread holds that `RLock`."""
    return lock._is_owned()


def has_interrupted_a_call() -> bool:
    """Whether the main thread has come into the backend from a handler, and was in it before."""
    if threading.current_thread() is not threading.main_thread():
        return False
    frames = traceback.walk_stack(sys._getframe())
    packages = [frame.f_globals.get("__package__") for frame, _ in frames]
    return [package for package, _ in itertools.groupby(packages)].count(__package__) > 1
