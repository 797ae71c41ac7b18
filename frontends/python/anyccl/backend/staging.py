"""Gives calls flat buffers that the rank can reach, and keeps the uses of a tensor in order."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..errors import Unsupported
from . import devices, pending
from .regions import Region, pairs_that_may_overlap

if TYPE_CHECKING:
    from .work import Work


class Staging:
    """A job's tensors. One that is strided, or on another device, is copied.

    Nothing is read before `load`, since an earlier call may have yet to write it. A tensor that an
    earlier call still uses is not written before `store`. So the job's calls wait only for their
    inputs, and a rank can receive into the tensor that it is sending.
    """

    # Whether the jobs of its `queue` run in the order in which they were made.
    is_ordered = True

    def __init__(self, queue: object, device: torch.device) -> None:
        self.queue, self.device = queue, device
        self.is_blocking = not devices.has_streams(device)
        # All that the calls and copies touch, which must outlive them.
        self.tensors: list[Tensor] = []
        self.results: list[Tensor] = []
        # The program's tensors, each with whether it is written.
        self.uses: list[tuple[Tensor, bool]] = []
        self.before_load: list[Work] = []
        self.before_store: list[Work] = []
        self.has_copies = False
        # Whether a result belongs on another device than the job's.
        self.crosses_devices = False
        self._loads: list[Callable[[], object]] = []
        self._stores: list[tuple[torch.device, Callable[[], object]]] = []

    def load(self) -> None:
        """Readies the inputs, on a GPU in the current stream. A second call does nothing."""
        while self.before_load:
            self.before_load[-1].precede(self.device)
            self.before_load.pop()
        if self._loads:
            loads, self._loads = self._loads, []
            # The caller may have been in this mode, and only it can write both kinds of tensor.
            with torch.inference_mode():
                for load in loads:
                    load()
            if self.is_blocking:
                devices.synchronize(self.device)

    def store(self) -> None:
        """Puts results where they belong, once the calls are done or before it in the stream."""
        while self.before_store:
            self.before_store[-1].precede(self.device)
            self.before_store.pop()
        if self._stores:
            stores, self._stores = self._stores, []
            with torch.inference_mode():
                for _, store in stores:
                    store()
            if self.is_blocking:
                for device in {device for device, _ in stores}:
                    devices.synchronize(device)

    def conflicts_with(self, region: Region, writes: bool) -> bool:
        for own, is_written in self._regions:
            if (writes or is_written) and own.overlaps(region):
                return True
        return False

    def has_dependent_parts(self, parts: Sequence[int]) -> bool:
        """Whether one part writes what another uses. `parts` has the part of each of `uses`."""
        pairs = pairs_that_may_overlap([Region(tensor) for tensor, _ in self.uses])
        return any(parts[a] != parts[b] and (self.uses[a][1] or self.uses[b][1]) for a, b in pairs)

    def input(
        self,
        tensor: Tensor,
        dtype: torch.dtype | None = None,
        *,
        factor: Any = None,
        copy: bool = False,
    ) -> Tensor:
        """A buffer that holds the tensor, times any `factor`, from `load` on."""
        data = plain(tensor)
        is_copied = copy or factor is not None or not self._can_use(data, dtype)
        self._read(data, is_copied)
        if not is_copied:
            return data
        buffer = self.buffer(data.shape, dtype or data.dtype)
        if torch.is_tensor(factor):
            self._read(factor := plain(factor).view(()), is_copied=True)
        self._loads.append(lambda: buffer.copy_(data if factor is None else data * factor))
        return buffer

    def inputs(self, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
        """Buffers for one collective's inputs, which its `outputs` cannot overwrite."""
        regions = [Region(plain(each)) for each in (*tensors, *outputs)]
        shared = {a for a, b in pairs_that_may_overlap(regions) if a < len(tensors) <= b}
        return [self.input(each, copy=index in shared) for index, each in enumerate(tensors)]

    def joined(self, tensors: Sequence[Tensor]) -> Tensor:
        """A new tensor that holds them one after another, from `load` on."""
        parts = [plain(each) for each in tensors]
        for part in parts:
            self._read(part, is_copied=True)
        whole = parts[0].new_empty(sum(part.numel() for part in parts))
        self._loads.append(lambda: torch.cat([part.flatten() for part in parts], out=whole))
        return whole

    def output(
        self, tensor: Tensor, dtype: torch.dtype | None = None, spare: Tensor | None = None
    ) -> Tensor:
        """The buffer for a result. `spare` is one that will do if the tensor itself does not."""
        self.results.append(tensor)
        data = plain(tensor)
        is_usable = self._can_use(data, dtype)
        is_in_use = self._write(data, is_copied=not is_usable)
        if is_usable and not is_in_use:
            return data
        if spare is None or is_usable:
            spare = self.buffer(data.shape, dtype or data.dtype)
        self._store_later(data, spare)
        return spare

    def output_in_place(self, tensor: Tensor, source: Tensor) -> Tensor:
        """Like `output`, for the tensor that `input` has just given `source` for."""
        if self.has_copies:
            return self.output(tensor, source.dtype, spare=source)
        self.results.append(tensor)
        if not self._write(source, is_copied=False):
            return source
        self._store_later(source, target := self.buffer(source.shape, source.dtype))
        return target

    def output_from(self, tensor: Tensor, source: Tensor) -> None:
        """Has `store` copy a result from a buffer."""
        self.results.append(tensor)
        self._write(data := plain(tensor), is_copied=True)
        self._store_later(data, source)

    def buffer(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self.tensors.append(torch.empty(shape, dtype=dtype, device=self.device))
        return self.tensors[-1]

    @functools.cached_property
    def span(self) -> tuple[int, int]:
        """Two addresses between which all of `uses` lie."""
        starts, ends = ([getattr(r, side) for r, _ in self._regions] for side in ("start", "end"))
        return min(starts, default=0), max(ends, default=0)

    @functools.cached_property
    def _regions(self) -> list[tuple[Region, bool]]:
        return [(Region(tensor), is_written) for tensor, is_written in self.uses]

    def _read(self, data: Tensor, is_copied: bool) -> None:
        self.before_load += self._use(data, False, is_copied)

    def _write(self, data: Tensor, is_copied: bool) -> bool:
        """Returns whether earlier work may still use the tensor while the calls run."""
        if users := self._use(data, True, is_copied):
            users = [work for work in users if work not in self.before_load]
            self.before_store += users
        return bool(users)

    def _use(self, data: Tensor, writes: bool, is_copied: bool) -> list["Work"]:
        self.has_copies |= is_copied
        if not data.is_cpu and (self.is_blocking or data.device != self.device):
            # No stream orders the job after the tensor's earlier uses.
            devices.synchronize(data.device)
        self.tensors.append(data)
        self.uses.append((data, writes))
        return pending.conflicts(self, data, writes, is_copied)

    def _store_later(self, target: Tensor, source: Tensor) -> None:
        self._on_store(target.device, functools.partial(target.copy_, source))

    def _on_store(self, device: torch.device, store: Callable[[], object]) -> None:
        """`store` writes a result that lies on `device`."""
        self.has_copies = True
        self.crosses_devices |= device != self.device
        self._stores.append((device, store))

    def _can_use(self, data: Tensor, dtype: torch.dtype | None) -> bool:
        return (
            data.device == self.device
            and data.is_contiguous()
            and dtype in (None, data.dtype)
            and not (data.is_conj() or data.is_neg())
        )


def plain(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided or tensor.is_meta:
        raise Unsupported(
            "anyccl takes only dense tensors that hold data, but for a sum by all_reduce"
        )
    # The result of a functional collective wraps the tensor.
    wait = getattr(tensor, "trigger_wait", None)
    return (wait() if wait else tensor).detach()
