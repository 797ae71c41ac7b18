"""Releases the GPU streams that a failure holds, for a program that will discard the step."""

import atexit
import threading
from collections.abc import Callable, Sequence

from .group import Group

_INTERVAL = 0.1


class Watchdog:
    """Without it, a thread that waits for the GPU would never come to learn of the failure.

    What the released streams compute is garbage. So its owner must look at `failure` after it has
    waited for the GPU, and before it keeps a result.
    """

    def __init__(
        self, groups: Callable[[], Sequence[Group]], should_release: Callable[[], bool]
    ) -> None:
        """It releases all `groups` once one has failed, if `should_release` agrees."""
        self.failure: BaseException | None = None
        self._groups, self._should_release = groups, should_release
        self._is_stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="anyccl", daemon=True)
        self._thread.start()
        # At the end of the program, it must not take a group that is closing for one that failed.
        atexit.register(self.stop)

    def stop(self) -> None:
        atexit.unregister(self.stop)
        self._is_stopped.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._is_stopped.wait(_INTERVAL):
            groups = self._groups()
            failure = next(filter(None, (group.failure() for group in groups)), None)
            if failure is not None and self._should_release():
                self.failure = failure
                for group in groups:
                    group.release_streams()
                return
