"""Finds out whether tensors share memory."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


class Region:
    """The memory of a tensor, which lies between the addresses `start` and `end`."""

    __slots__ = ("end", "start", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.start = tensor, tensor.data_ptr()
        if tensor.is_contiguous():
            self.end = self.start + tensor.nbytes
            return
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        self.end = self.start + (last + 1) * tensor.itemsize

    def may_overlap(self, other: "Region") -> bool:
        """It is also true of tensors that only interleave, as the columns of a matrix do."""
        return (
            max(self.start, other.start) < min(self.end, other.end)
            and self.tensor.device == other.tensor.device
        )

    def overlaps(self, other: "Region") -> bool:
        if not self.may_overlap(other):
            return False
        if self.start == other.start or (
            self.tensor.is_contiguous() and other.tensor.is_contiguous()
        ):
            return True
        first = min(self.start, other.start)
        unit = math.gcd(self.tensor.itemsize, other.tensor.itemsize, self.start - other.start)
        # A flag for each unit of memory. Only those of the two tensors are ever touched.
        length = (max(self.end, other.end) - first) // unit
        flags = torch.empty(length, dtype=torch.bool, device="cpu")
        own = self._among(flags, first, unit).fill_(False)
        other._among(flags, first, unit).fill_(True)
        return bool(own.any())

    def _among(self, flags: Tensor, first: int, unit: int) -> Tensor:
        width = self.tensor.itemsize // unit
        strides = [step * width for step in self.tensor.stride()]
        offset = (self.start - first) // unit
        return flags.as_strided([*self.tensor.shape, width], [*strides, 1], offset)


def pairs_that_may_overlap(regions: Sequence[Region]) -> Iterator[tuple[int, int]]:
    """Their indices, the lower one first."""
    earlier: list[int] = []
    for index in sorted(range(len(regions)), key=lambda index: regions[index].start):
        region = regions[index]
        earlier = [other for other in earlier if regions[other].end > region.start]
        for other in earlier:
            if region.may_overlap(regions[other]):
                yield min(index, other), max(index, other)
        earlier.append(index)
