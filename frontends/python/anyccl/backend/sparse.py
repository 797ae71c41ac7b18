"""The all-reduce of sparse tensors, as of an embedding's gradient."""

from typing import Any

import torch
from torch import Tensor

from .._native import Call, Kind
from ..errors import Error, Unsupported
from .job import Job

# A header has a rank's number of entries, and then the words for its call, a byte in each element.
_HEADER = 128


class SparseJob(Job):
    """The ranks gather their headers, and then their entries. Each adds those in rank order."""

    def sum(self, tensor: Tensor, op: Any, names: list[int]) -> None:
        """`names` are the ranks' global numbers."""
        if op.op.name not in ("SUM", "AVG"):
            raise Unsupported(f"anyccl reduces only dense tensors by {op.op.name}")
        self._tensor, self._is_mean, self._names = tensor, op.op.name == "AVG", names
        self.results.append(tensor)
        self._read(tensor._values(), is_copied=True)
        self._write(tensor._values(), is_copied=True)
        self._header = self.buffer([_HEADER], torch.int64)
        self._headers = self.buffer([self.size, _HEADER], torch.int64)
        self._loads.append(self._describe)
        self._add(Kind.ALL_GATHER, self._header, self._headers, self._header.nbytes)
        self.next_round = self._exchange_entries
        self._on_store(tensor.device, self._add_parts)

    def _describe(self) -> None:
        self._own = own = self._tensor.detach().to(self.device).coalesce()
        words = (
            f"all_reduce ({'mean' if self._is_mean else 'sum'}) of a sparse {own.dtype} tensor "
            f"with {own.sparse_dim()} sparse dimensions of {list(own.shape)}"
        )
        text = words.encode().ljust(_HEADER)[: _HEADER - 1]
        self._header.copy_(torch.tensor([own._nnz(), *text], device="cpu"))

    def _exchange_entries(self) -> None:
        own, headers = self._own, self._headers.tolist()
        calls = [bytes(header[1:]).decode().strip() for header in headers]
        for name, call in zip(self._names, calls, strict=True):
            if call != calls[0]:
                raise Error(
                    f"rank {name} made another call than rank {self._names[0]}: it called {call}, "
                    f"and not {calls[0]}"
                )
        counts = [header[0] for header in headers]
        dense_shape = own.shape[own.sparse_dim() :]
        self._indices = [self.buffer([own.sparse_dim(), n], torch.int64) for n in counts]
        self._values = [self.buffer([n, *dense_shape], own.dtype) for n in counts]
        for source, targets in (own._indices(), self._indices), (own._values(), self._values):
            self.tensors.append(source := source.contiguous())
            sends = [(source.data_ptr(), source.nbytes)] * self.size
            receives = [(target.data_ptr(), target.nbytes) for target in targets]
            self.calls.append(Call.all_to_all_v(sends, receives))

    def _add_parts(self) -> None:
        """One part at a time, so that every kind of device rounds alike."""
        tensor = self._tensor
        options: Any = {"is_coalesced": True, "check_invariants": False, "device": self.device}
        # The tensor gets new indices and values, which must be of its own kind.
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            total, *rest = (
                torch.sparse_coo_tensor(indices.clone(), values.clone(), tensor.shape, **options)
                for indices, values in zip(self._indices, self._values, strict=True)
            )
            for part in rest:
                total = (total + part).coalesce()
            tensor.copy_(total / self.size if self._is_mean else total)
