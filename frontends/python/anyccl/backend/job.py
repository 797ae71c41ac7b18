"""Turns one of PyTorch's collectives into anyccl's calls, on buffers that the rank can reach."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._native import OPS, TYPES, Call, Kind
from ..errors import ArgumentError, Unsupported

_TYPES = {getattr(torch, name): number for name, number in TYPES.items() if hasattr(torch, name)}
_OPS = {
    "SUM": "sum",
    "PREMUL_SUM": "sum",
    "PRODUCT": "product",
    "MAX": "max",
    "MIN": "min",
    "AVG": "mean",
}
_TRUTH_OPS = {
    "SUM": "max",
    "MAX": "max",
    "BOR": "max",
    "PRODUCT": "min",
    "MIN": "min",
    "BAND": "min",
}
# Types that anyccl reduces as wider ones.
_WIDER = {torch.int16: torch.int32, torch.uint16: torch.uint32}


class Job:
    """Calls that start together. A tensor that is strided, or on another device, is copied."""

    def __init__(self, device: torch.device, rank: int, size: int) -> None:
        self.device, self.rank, self.size = device, rank, size
        self.calls: list[Call] = []
        # All that the calls and copies touch, which must outlive them.
        self.tensors: list[Tensor] = []
        self.results: list[Tensor] = []
        self._copies: list[tuple[Tensor, Tensor]] = []

    def all_reduce(self, tensor: Tensor, op: Any) -> None:
        self._reduce(Kind.ALL_REDUCE, tensor, tensor, op)

    def reduce(self, tensor: Tensor, op: Any, root: int) -> None:
        self._reduce(Kind.REDUCE, tensor, tensor if root == self.rank else None, op, root)

    def reduce_scatter(self, output: Tensor, whole: Tensor, op: Any) -> None:
        self._check_blocks(whole, output)
        self._reduce(Kind.REDUCE_SCATTER, whole, output, op)

    def reduce_scatter_list(self, output: Tensor, parts: Sequence[Tensor], op: Any) -> None:
        self._check_list(parts, output)
        if all(part.numel() == output.numel() for part in parts):
            self.reduce_scatter(output, torch.cat([_plain(p).flatten() for p in parts]), op)
            return
        for root, part in enumerate(parts):
            self._reduce(Kind.REDUCE, part, output if root == self.rank else None, op, root)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        if root == self.rank:
            data = self._input(tensor)
            self.results.append(tensor)
        else:
            data = self._output(tensor)
        self._move(Kind.BROADCAST, data, data, data.nbytes, root)

    def all_gather(self, whole: Tensor, own: Tensor) -> None:
        self._check_blocks(whole, own)
        self._move(Kind.ALL_GATHER, self._input(own), self._output(whole), own.nbytes)

    def all_gather_list(self, parts: Sequence[Tensor], own: Tensor) -> None:
        self._check_list(parts, own)
        data = self._input(own)
        if any(part.numel() != own.numel() for part in parts):
            for root, part in enumerate(parts):
                source = data if root == self.rank else None
                self._move(Kind.BROADCAST, source, self._output(part), part.nbytes, root)
            return
        whole = data.new_empty(self.size, own.numel())
        self._move(Kind.ALL_GATHER, data, whole, own.nbytes)
        for part, row in zip(parts, whole, strict=True):
            self._copy_later(_plain(part), row.view(part.shape))
        self.results += parts

    def gather(self, parts: Sequence[Tensor], own: Tensor, root: int) -> None:
        self.send(own, root)
        if root == self.rank:
            self._check_list(parts, own)
            for peer, part in enumerate(parts):
                self.receive(part, peer)

    def gather_into(self, whole: Tensor, own: Tensor, root: int) -> None:
        output = None
        if root == self.rank:
            self._check_blocks(whole, own)
            output = self._output(whole)
        self._move(Kind.GATHER, self._input(own), output, own.nbytes, root)

    def scatter(self, own: Tensor, parts: Sequence[Tensor], root: int) -> None:
        self.receive(own, root)
        if root == self.rank:
            self._check_list(parts, own)
            for peer, part in enumerate(parts):
                self.send(part, peer)

    def all_to_all(
        self, output: Tensor, input: Tensor, gets: Sequence[int], gives: Sequence[int]
    ) -> None:
        """`gets` and `gives` are the rows for each rank, or are empty for equal parts."""
        _check_types(output, input)
        source, target = self._input(input), self._output(output)
        if _overlap(source, target):
            source = self._input(source.clone())
        sides = [(Kind.SEND, source, gives), (Kind.RECEIVE, target, gets)]
        for kind, data, rows in sides:
            address, total = data.data_ptr(), len(data) if data.dim() else 1
            rows = rows or [total // self.size] * self.size
            if len(rows) != self.size or sum(rows) != total or min(rows) < 0:
                raise ArgumentError(f"{total} rows do not split among {self.size} ranks as {rows}")
            for peer, count in enumerate(rows):
                nbytes = count and data.nbytes // total * count
                self.calls.append(Call(kind, address, address, nbytes, peer))
                address += nbytes

    def all_to_all_list(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        if not len(outputs) == len(inputs) == self.size:
            raise ArgumentError(f"an all-to-all needs {self.size} inputs and as many outputs")
        for peer, (output, input) in enumerate(zip(outputs, inputs, strict=True)):
            self.send(input, peer)
            self.receive(output, peer)

    def send(self, tensor: Tensor, peer: int) -> None:
        self._move(Kind.SEND, self._input(tensor), None, tensor.nbytes, peer)

    def receive(self, tensor: Tensor, peer: int) -> None:
        self._move(Kind.RECEIVE, None, self._output(tensor), tensor.nbytes, peer)

    def crosses_devices(self) -> bool:
        """Whether a result belongs on another device than the job's."""
        return any(target.device != self.device for target, _ in self._copies)

    def copy_back(self) -> None:
        """Puts results where they belong, once the calls are done or before it in the stream."""
        if self._copies:
            # The caller may have been in this mode, and only it can write both kinds of tensor.
            with torch.inference_mode():
                while self._copies:
                    target, source = self._copies.pop()
                    target.copy_(source)

    def _reduce(
        self, kind: Kind, input: Tensor, output: Tensor | None, op: Any, root: int = 0
    ) -> None:
        name, dtype = op.op.name, _WIDER.get(input.dtype, input.dtype)
        ours = (_TRUTH_OPS if dtype == torch.bool else _OPS).get(name)
        element = torch.uint8 if dtype == torch.bool else dtype.to_real()
        if not ours or element not in _TYPES or (dtype.is_complex and ours not in ("sum", "mean")):
            raise Unsupported(f"anyccl cannot reduce {input.dtype} by {name}")
        scaled = input
        if name == "PREMUL_SUM":
            factor = op.__getstate__()[1]
            scaled = _plain(input) * (factor.view(()) if torch.is_tensor(factor) else factor)
        source = self._input(scaled, dtype)
        target = None
        if output is not None:
            target = self._output(output, dtype, spare=source if output is input else None)
        length = (source if target is None else target).nbytes // element.itemsize
        self._add(kind, source, target, length, root, _TYPES[element], OPS[ours])

    def _move(
        self, kind: Kind, source: Tensor | None, target: Tensor | None, nbytes: int, rank: int = 0
    ) -> None:
        self._add(kind, source, target, nbytes, rank, TYPES["uint8"], 0)

    def _add(
        self,
        kind: Kind,
        source: Tensor | None,
        target: Tensor | None,
        length: int,
        rank: int,
        data_type: int,
        op: int,
    ) -> None:
        if not 0 <= rank < self.size:
            raise ArgumentError(f"there is no rank {rank} in a group of {self.size}")
        input = 0 if source is None else source.data_ptr()
        output = 0 if target is None else target.data_ptr()
        self.calls.append(Call(kind, input, output, length, rank, data_type, op))

    def _input(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        data = _plain(tensor)
        if not self._can_use(data, dtype):
            data = data.new_empty(data.shape, dtype=dtype, device=self.device).copy_(data)
        self.tensors.append(data)
        return data

    def _output(
        self, tensor: Tensor, dtype: torch.dtype | None = None, spare: Tensor | None = None
    ) -> Tensor:
        """`spare` is a buffer that will do if the tensor itself does not."""
        self.results.append(tensor)
        data = _plain(tensor)
        if self._can_use(data, dtype):
            self.tensors.append(data)
            return data
        if spare is None:
            spare = data.new_empty(data.shape, dtype=dtype, device=self.device)
        self._copy_later(data, spare)
        return spare

    def _can_use(self, data: Tensor, dtype: torch.dtype | None) -> bool:
        return (
            data.device == self.device
            and data.is_contiguous()
            and dtype in (None, data.dtype)
            and not (data.is_conj() or data.is_neg())
        )

    def _copy_later(self, target: Tensor, source: Tensor) -> None:
        if target.is_cuda and target.device != self.device:
            # No stream orders this copy after the tensor's earlier uses.
            torch.cuda.current_stream(target.device).synchronize()
        self._copies.append((target, source))
        self.tensors += (target, source)

    def _check_blocks(self, whole: Tensor, block: Tensor) -> None:
        _check_types(whole, block)
        if whole.numel() != self.size * block.numel():
            raise ArgumentError(
                f"a tensor of {whole.numel()} elements is not {self.size} of {block.numel()}"
            )

    def _check_list(self, parts: Sequence[Tensor], own: Tensor) -> None:
        if len(parts) != self.size or parts[self.rank].numel() != own.numel():
            raise ArgumentError(
                f"the list needs a tensor for each of {self.size} ranks, with {own.numel()} "
                f"elements for this one, but has {[part.numel() for part in parts]}"
            )
        for part in parts:
            _check_types(part, own)


def _plain(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided or tensor.is_meta:
        raise Unsupported("anyccl takes only dense tensors that hold data")
    # The result of a functional collective wraps the tensor.
    wait = getattr(tensor, "trigger_wait", None)
    return (wait() if wait else tensor).detach()


def _check_types(one: Tensor, other: Tensor) -> None:
    if one.dtype != other.dtype:
        raise ArgumentError(f"the tensors must be of one type, not {one.dtype} and {other.dtype}")


def _overlap(one: Tensor, other: Tensor) -> bool:
    return -one.nbytes < one.data_ptr() - other.data_ptr() < other.nbytes
