"""Finds how many samples fit in a rank's memory."""

import gc
from collections.abc import Callable

import torch


def largest_batch(trial: Callable[[int], object], most: int, spare: float = 0.1) -> int:
    """A `limit` for this rank: the most samples that fit, less a `spare` part of them.

    `trial(n)` must run forward and backward on `n` samples without communicating, so call this
    before wrapping the model in DDP. Only a GPU reports that it is full; a host's kernel may kill
    the process instead.
    """
    if most < 1 or not 0 <= spare < 1:
        raise ValueError("most must be at least 1, and spare from 0 to below 1")
    fits, fails = 0, int(most / (1 - spare)) + 2
    while fails - fits > 1:
        # Doubling first keeps a trial from being far too large.
        count = min(2 * fits or 1, (fits + fails) // 2)
        try:
            trial(count)
            fits = count
        except (torch.OutOfMemoryError, MemoryError):
            if count == 1:
                raise
            fails = count
        gc.collect()
        torch.cuda.empty_cache()
    return max(1, min(most, int(fits * (1 - spare))))
