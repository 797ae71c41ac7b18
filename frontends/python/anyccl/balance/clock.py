"""Measures the time for which a rank is busy."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Stopwatch:
    """Adds up stretches of one step. On a GPU they are of the stream that was current at first."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = None if device.type == "cpu" else torch.cuda.current_stream(device)
        self._marks: list[Any] = []

    def start(self) -> None:
        if not self.is_running():
            self._mark()

    def stop(self) -> None:
        if self.is_running():
            self._mark()

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_running = self.is_running()
        self.stop()
        try:
            yield
        finally:
            if was_running:
                self.start()

    def is_held_up_by(self, stream: torch.cuda.Stream | None) -> bool:
        """Whether a wait of that stream, or else of the current one, would count as busy time."""
        if not self.is_running():
            return False
        if self._stream is None:
            return True
        # An event in a graph that is being captured could not be read.
        if torch.cuda.is_current_stream_capturing():
            return False
        waiter = torch.cuda.current_stream(self._device) if stream is None else stream
        return waiter == self._stream

    def catch_up(self) -> None:
        """Waits until the GPU has begun the step.

        A host that ran ahead would do its part while the GPU waits for other ranks, unmeasured.
        """
        if self._device.type != "cpu":
            self._marks[0].synchronize()

    def is_running(self) -> bool:
        return len(self._marks) % 2 == 1

    def seconds(self) -> float:
        """It waits for the GPU to pass the last stretch."""
        stretches = list(zip(self._marks[::2], self._marks[1::2], strict=True))
        if self._device.type == "cpu":
            return sum(end - start for start, end in stretches)
        for mark in self._marks:
            mark.synchronize()
        return sum(start.elapsed_time(end) for start, end in stretches) / 1000

    def _mark(self) -> None:
        if self._device.type == "cpu":
            self._marks.append(time.perf_counter())
            return
        event = torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        self._marks.append(event)
