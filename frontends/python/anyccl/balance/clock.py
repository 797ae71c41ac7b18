"""Measures the time for which a rank is busy."""

import time
from typing import Any

import torch


class Stopwatch:
    """Adds up stretches of one step. On a GPU they are stretches of the current stream."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks: list[Any] = []

    def start(self) -> None:
        if not self.is_running():
            self._mark()

    def stop(self) -> None:
        if self.is_running():
            self._mark()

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
        event.record(torch.cuda.current_stream(self._device))
        self._marks.append(event)
