"""Turns one of PyTorch's collectives into anyccl's calls."""

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._native import OPS, TYPES, Call, Kind, Span
from ..errors import ArgumentError, Unsupported
from .regions import Region
from .staging import Staging, plain

if TYPE_CHECKING:
    from .work import Work

_TYPES = {getattr(torch, name): number for name, number in TYPES.items() if hasattr(torch, name)}
_OP_NAMES = {op: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}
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
# What gives the same in the lowest bit of a byte.
_BITWISE_OPS = {"BAND": "min", "BOR": "max", "BXOR": "sum"}
# Types that anyccl reduces as wider ones.
_WIDER = {torch.int16: torch.int32, torch.uint16: torch.uint32}


class Job(Staging):
    """Calls that start together. None is left out for being empty, since its peer's may not be."""

    # In seconds, if the call has one of its own.
    timeout: float | None = None
    # If further calls depend on the results of `calls`: what replaces those with them.
    next_round: Callable[[], None] | None = None

    def __init__(self, queue: object, device: torch.device, rank: int, size: int) -> None:
        super().__init__(queue, device)
        self.rank, self.size = rank, size
        self.calls: list[Call] = []

    def advance(self) -> bool:
        """Once the calls are done, moves on to the next round, if there is one."""
        next_round, self.next_round = self.next_round, None
        if next_round is not None:
            self.calls = []
            next_round()
        return next_round is not None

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
            self.reduce_scatter(output, self.joined(parts), op)
            return
        for root, part in enumerate(self.inputs(parts, [output])):
            self._reduce(Kind.REDUCE, part, output if root == self.rank else None, op, root)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        if root == self.rank:
            data = self.input(tensor)
            self.results.append(tensor)
        else:
            data = self.output(tensor)
        self._add(Kind.BROADCAST, data, data, data.nbytes, root)

    def all_gather(self, whole: Tensor, own: Tensor) -> None:
        self._check_blocks(whole, own)
        self._add(Kind.ALL_GATHER, self.input(own), self.output(whole), own.nbytes)

    def all_gather_list(self, parts: Sequence[Tensor], own: Tensor) -> None:
        self._check_list(parts, own)
        if any(part.numel() != own.numel() for part in parts):
            (data,) = self.inputs([own], parts)
            for root, part in enumerate(parts):
                source = data if root == self.rank else None
                self._add(Kind.BROADCAST, source, self.output(part), part.nbytes, root)
            return
        whole = self.buffer((self.size, own.numel()), own.dtype)
        self._add(Kind.ALL_GATHER, self.input(own), whole, own.nbytes)
        for part, row in zip(parts, whole, strict=True):
            self.output_from(part, row.view(part.shape))

    def gather(self, parts: Sequence[Tensor], own: Tensor, root: int) -> None:
        """The parts lie anywhere and may differ in size, so they travel as messages.

        An empty gather goes first, which gives them a place among the collectives, and a root.
        """
        self._add(Kind.GATHER, None, None, 0, root)
        if root != self.rank:
            self.send(own, root)
            return
        self._check_list(parts, own)
        self._exchange({root: own}, dict(enumerate(parts)))

    def gather_into(self, whole: Tensor, own: Tensor, root: int) -> None:
        output = None
        if root == self.rank:
            self._check_blocks(whole, own)
            output = self.output(whole)
        self._add(Kind.GATHER, self.input(own), output, own.nbytes, root)

    def scatter(self, own: Tensor, parts: Sequence[Tensor], root: int) -> None:
        """As `gather`, the other way."""
        self._add(Kind.SCATTER, None, None, 0, root)
        if root != self.rank:
            self.receive(own, root)
            return
        self._check_list(parts, own)
        self._exchange(dict(enumerate(parts)), {root: own})

    def all_to_all(
        self, output: Tensor, input: Tensor, gets: Sequence[int], gives: Sequence[int]
    ) -> None:
        """`gets` and `gives` are the rows for each rank, or are empty for equal parts."""
        _check_types(output, input)
        is_in_place = Region(plain(input)).may_overlap(Region(plain(output)))
        source, target = self.input(input, copy=is_in_place), self.output(output)
        self._all_to_all(self._split(source, gives), self._split(target, gets))

    def all_to_all_list(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        if not len(outputs) == len(inputs) == self.size:
            raise ArgumentError(f"an all-to-all needs {self.size} inputs and as many outputs")
        sources, targets = self.inputs(inputs, outputs), [self.output(each) for each in outputs]
        self._all_to_all(
            [(each.data_ptr(), each.nbytes) for each in sources],
            [(each.data_ptr(), each.nbytes) for each in targets],
        )

    def send(self, tensor: Tensor, peer: int) -> None:
        self._add(Kind.SEND, self.input(tensor), None, tensor.nbytes, peer)

    def receive(self, tensor: Tensor, peer: int) -> Tensor:
        """Returns the buffer that the message fills."""
        self._add(Kind.RECEIVE, None, buffer := self.output(tensor), tensor.nbytes, peer)
        return buffer

    def receive_from(self, buffer: Tensor, earlier: "Work") -> None:
        """Has a receive fill its `buffer` with what an `earlier` one has received instead."""
        (source,) = earlier.job.results
        self.calls = []
        self.tensors.append(source)
        self.before_load.append(earlier)
        self.has_copies = True
        self._loads.append(lambda: bytes_of(buffer).copy_(source))

    def _split(self, data: Tensor, rows: Sequence[int]) -> list[Span]:
        address, total = data.data_ptr(), len(data) if data.dim() else 1
        rows = rows or [total // self.size] * self.size
        if len(rows) != self.size or sum(rows) != total or min(rows) < 0:
            raise ArgumentError(f"{total} rows do not split among {self.size} ranks as {rows}")
        sizes = [count and data.nbytes // total * count for count in rows]
        return list(zip(itertools.accumulate(sizes, initial=address), sizes, strict=False))

    def _all_to_all(self, sends: list[Span], receives: list[Span]) -> None:
        sent, received = sends[self.rank][1], receives[self.rank][1]
        if sent != received:
            raise ArgumentError(f"this rank sends itself {sent} bytes, but receives {received}")
        self.calls.append(Call.all_to_all_v(sends, receives))

    def _exchange(self, inputs: dict[int, Tensor], outputs: dict[int, Tensor]) -> None:
        """Sends and receives, by peer. What is sent is what the inputs held before."""
        sources = self.inputs(list(inputs.values()), list(outputs.values()))
        for peer, source in zip(inputs, sources, strict=True):
            self._add(Kind.SEND, source, None, source.nbytes, peer)
        for peer, output in outputs.items():
            self.receive(output, peer)

    def _reduce(
        self, kind: Kind, input: Tensor, output: Tensor | None, op: Any, root: int = 0
    ) -> None:
        name, dtype = _OP_NAMES[op.op], _WIDER.get(input.dtype, input.dtype)
        ours = (_TRUTH_OPS if dtype == torch.bool else _OPS).get(name)
        if not ours and name in _BITWISE_OPS and not (dtype.is_floating_point or dtype.is_complex):
            self._reduce_bits(kind, input, output, OPS[_BITWISE_OPS[name]], root)
            return
        element = torch.uint8 if dtype == torch.bool else dtype.to_real()
        if not ours or element not in _TYPES or (dtype.is_complex and ours not in ("sum", "mean")):
            raise Unsupported(f"anyccl cannot reduce {input.dtype} by {name}")
        factor = op.__getstate__()[1] if name == "PREMUL_SUM" else None
        source = self.input(input, dtype, factor=factor)
        if output is input:
            target = self.output_in_place(input, source)
        else:
            target = None if output is None else self.output(output, dtype)
        length = (source if target is None else target).nbytes // element.itemsize
        self._add(kind, source, target, length, root, _TYPES[element], OPS[ours])

    def _reduce_bits(
        self, kind: Kind, input: Tensor, output: Tensor | None, op: int, root: int
    ) -> None:
        """A device plugin need not have bitwise operators, so each bit travels as a byte."""
        data = bytes_of(self.input(input))
        source = self.buffer((len(data), 8), torch.uint8)
        shifts = torch.arange(8, dtype=torch.uint8, device=self.device)
        self.tensors.append(shifts)
        self.has_copies = True
        self._loads.append(lambda: source.copy_((data[:, None] >> shifts) & 1))
        if output is None:
            self._add(kind, source, None, source.numel(), root, op=op)
            return
        target = source if output is input else self.buffer((output.nbytes, 8), torch.uint8)
        self._add(kind, source, target, target.numel(), root, op=op)
        packed = self.buffer(output.shape, output.dtype)

        def pack() -> None:
            bytes_of(packed).copy_(((target & 1) << shifts).sum(1, dtype=torch.uint8))

        self._on_store(self.device, pack)
        self.output_from(output, packed)

    def _add(
        self,
        kind: Kind,
        source: Tensor | None,
        target: Tensor | None,
        length: int,
        rank: int = 0,
        data_type: int = TYPES["uint8"],
        op: int = 0,
    ) -> None:
        if not 0 <= rank < self.size:
            raise ArgumentError(f"there is no rank {rank} in a group of {self.size}")
        input = 0 if source is None else source.data_ptr()
        output = 0 if target is None else target.data_ptr()
        self.calls.append(Call(kind, input, output, length, rank, data_type, op))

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


def bytes_of(buffer: Tensor) -> Tensor:
    return buffer.as_strided([buffer.numel()], [1]).view(torch.uint8)


def _check_types(one: Tensor, other: Tensor) -> None:
    if one.dtype != other.dtype:
        raise ArgumentError(f"the tensors must be of one type, not {one.dtype} and {other.dtype}")
