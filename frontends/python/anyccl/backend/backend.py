"""The backend that PyTorch's process group calls, by PyTorch's names for each collective."""

import threading
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from ..errors import ArgumentError, RemoteError, Timeout
from . import batches
from .group import Group
from .job import Job
from .sparse import SparseJob
from .work import Work, Works

Tensors = Sequence[Tensor]

CAN_SUBCLASS = hasattr(c10d.Backend, "allreduce_sparse")
"""Whether PyTorch's C++ can call a backend that is written in Python, as it can from 2.14 on."""

# From then on, the flight recorder takes a call that returns no work for one that never ends.
_RECORDS_COMPLETION = torch.__version__ >= "2.15"


class _Latest(threading.local):
    """The work that the thread's last call has returned, which PyTorch hands on only in a wrapper."""

    work: Callable[[], dist.Work | None] | None = None


latest = _Latest()


class Options(c10d.Backend.Options):
    def __deepcopy__(self, _memo: object) -> "Options":
        return self.__copy__()

    def __copy__(self) -> "Options":
        copy = Options(self.backend, self._timeout)
        copy.global_ranks_in_group = self.global_ranks_in_group
        copy.group_name = self.group_name
        return copy


class Backend(c10d.Backend if CAN_SUBCLASS else object):  # type: ignore[misc]
    """As with NCCL, a call that is not asynchronous need not return work."""

    supports_splitting = True
    supports_shrinking = True
    supports_time_estimate = False

    def __init__(self, group: Group, name: str, parent: "Backend | None" = None) -> None:
        if CAN_SUBCLASS:
            super().__init__(group.rank, len(group.ranks))
        self.group = group
        group.set_name(name)
        # The types of the devices that a process group has registered it for.
        self.device_types: list[str] = [*parent.device_types] if parent else []
        # What must be undone when it closes.
        self.cleanups: list[Callable[[], None]] = []
        if parent is not None:
            group.bound_device = parent.group.bound_device
        self._options = Options("anyccl", timedelta(seconds=group.timeout))
        self._options.global_ranks_in_group = group.ranks
        self._options.group_name = name
        # By thread, while it coalesces: the work of its calls.
        self._coalesced: dict[int, list[Work]] = {}
        self._collective_count = 0
        self._is_closed = False

    def allreduce(self, tensors: Tensor | Tensors, opts: Any = None) -> Work | None:
        tensor = _one(tensors)
        if not tensor.is_sparse:
            return self._run("all_reduce", opts, tensor, Job.all_reduce, [(tensor, _op(opts))])
        calls = [(tensor, _op(opts), self.group.ranks)]
        return self._run("sparse_all_reduce", opts, tensor, SparseJob.sum, calls, SparseJob)

    allreduce_sparse = allreduce

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work | None:
        calls = [(each, _op(opts)) for each in tensors]
        return self._run("all_reduce", opts, _first(tensors), Job.all_reduce, calls)

    def reduce(self, tensors: Tensor | Tensors, opts: Any) -> Work | None:
        tensor = _one(tensors)
        return self._run("reduce", opts, tensor, Job.reduce, [(tensor, _op(opts), _root(opts))])

    def broadcast(self, tensors: Tensor | Tensors, opts: Any = None) -> Work | None:
        tensor = _one(tensors)
        return self._run("broadcast", opts, tensor, Job.broadcast, [(tensor, _root(opts))])

    def allgather(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work | None:
        calls = _pairs(outputs, inputs)
        return self._run("all_gather", opts, _first(inputs), Job.all_gather_list, calls)

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work | None:
        """Here there is a list of outputs for each rank, and not for each input."""
        if len(outputs) != self.size() or any(len(each) != len(inputs) for each in outputs):
            raise ArgumentError(f"the outputs must be {self.size()} lists of {len(inputs)} tensors")
        return self.allgather(list(zip(*outputs, strict=True)), inputs, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work | None:
        return self._run("all_gather", opts, input, Job.all_gather, [(output, input)])

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work | None:
        calls = _pairs(outputs, inputs)
        return self._run("all_gather", opts, _first(inputs), Job.all_gather, calls)

    def reduce_scatter(
        self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None
    ) -> Work | None:
        calls = _pairs(outputs, inputs, _op(opts))
        return self._run("reduce_scatter", opts, _first(outputs), Job.reduce_scatter_list, calls)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work | None:
        calls = [(output, input, _op(opts))]
        return self._run("reduce_scatter", opts, input, Job.reduce_scatter, calls)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work | None:
        calls = _pairs(outputs, inputs, _op(opts))
        return self._run("reduce_scatter", opts, _first(inputs), Job.reduce_scatter, calls)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work | None:
        own, parts = _one(inputs), outputs[0] if outputs else []
        return self._run("gather", opts, own, Job.gather, [(parts, own, _root(opts))])

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work | None:
        return self._run("gather", opts, input, Job.gather_into, [(output, input, _root(opts))])

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work | None:
        own, parts = _one(outputs), inputs[0] if inputs else []
        return self._run("scatter", opts, own, Job.scatter, [(own, parts, _root(opts))])

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work | None:
        calls = [(outputs, inputs)]
        return self._run("all_to_all", opts, _first(inputs), Job.all_to_all_list, calls)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, gets: list[int], gives: list[int], opts: Any = None
    ) -> Work | None:
        return self._run("all_to_all", opts, input, Job.all_to_all, [(output, input, gets, gives)])

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work | None:
        return self._hand_over(self.group.messages.post(_one(tensors), peer, tag, sends=True))

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work | None:
        return self._hand_over(self.group.messages.post(_one(tensors), peer, tag, sends=False))

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work | None:
        return self._hand_over(self.group.messages.post(_one(tensors), None, tag, sends=False))

    def barrier(self, opts: Any = None) -> Work | None:
        self._collective_count += 1
        is_async = _is_async(opts)
        return self._hand_over(self.group.barrier(is_async, _timeout(opts)), is_async)

    def monitored_barrier(self, opts: Any = None, wait_all_ranks: bool = False) -> None:
        timeout = opts if isinstance(opts, timedelta) else getattr(opts, "timeout", None)
        seconds = -1 if timeout is None else timeout.total_seconds()
        self.group.monitored_barrier(seconds if seconds >= 0 else None, wait_all_ranks)

    @property
    def supports_coalescing(self) -> bool:
        """Or `batch_isend_irecv` would return one work for all, and not one for each as on Gloo."""
        return batches.current_call() is None

    def start_coalescing(self) -> None:
        self._coalesced[threading.get_ident()] = []
        self.group.messages.start_coalescing()

    def end_coalescing(self) -> Works:
        works = Works(self._coalesced.pop(threading.get_ident(), []))
        self.group.messages.end_coalescing()
        latest.work = weakref.ref(works)
        return works

    def split(self, store: dist.Store, ranks: Sequence[int], opts: Any) -> "Backend | None":
        """`ranks` are the members' numbers in this group, and only they take part."""
        if self.group.rank not in ranks:
            return None
        if odd := [rank for rank in ranks if not 0 <= rank < self.size()]:
            raise ArgumentError(f"there is no rank {odd[0]} in a group of {self.size()}")
        names, own = [self.group.ranks[rank] for rank in ranks], ranks.index(self.group.rank)
        group = Group.meet(store, names, own, opts._timeout.total_seconds())
        return Backend(group, opts.group_name, self)

    def shrink(self, excluded: Sequence[int], flags: int = 0, opts: Any = None) -> "Backend":
        aborts = bool(flags & dist.distributed_c10d.SHRINK_ABORT)
        child = Backend(self.group.shrink(excluded, aborts), self._options.group_name, self)
        if opts is not None:
            child.set_timeout(opts._timeout)
        return child

    def set_timeout(self, timeout: timedelta) -> None:
        self._options._timeout = timeout
        self.group.set_timeout(timeout.total_seconds())

    _set_default_timeout = set_timeout

    def eager_connect_single_device(self, device: torch.device) -> None:
        """This is how it learns of a `device_id`."""
        self.group.bound_device = device

    def get_error(self) -> Any:
        failure = None if self._is_closed else self.group.failure()
        if failure is None:
            return c10d.ErrorType.SUCCESS
        kinds = {Timeout: c10d.ErrorType.TIMEOUT, RemoteError: c10d.ErrorType.REMOTE_ERROR}
        return kinds.get(type(failure), c10d.ErrorType.COMM_ERROR)  # type: ignore[arg-type]

    def abort(self) -> None:
        self._clean_up()
        self.group.abort()

    def shutdown(self) -> None:
        self._clean_up()
        self.group.shutdown()

    def rank(self) -> int:
        return self.group.rank

    def size(self) -> int:
        return len(self.group.ranks)

    def name(self) -> str:
        return "anyccl"

    getBackendName = _get_backend_name = name

    @property
    def options(self) -> Options:
        return self._options

    def supports_tensor_alloc(self, _device: object) -> bool:
        return False

    def _wait_for_pending_works(self) -> None:
        self.group.await_calls()

    def _get_sequence_number_for_group(self) -> int:
        return self._collective_count

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from zero, so there is nothing to agree on."""

    def _clean_up(self) -> None:
        self._is_closed = True
        while self.cleanups:
            self.cleanups.pop()()

    def _run(
        self,
        name: str,
        opts: Any,
        first: Tensor | None,
        add: Callable[..., None],
        calls: Sequence[tuple],
        kind: type[Job] = Job,
    ) -> Work | None:
        is_async = _is_async(opts)
        work = self.group.run(name, first, add, calls, is_async, _timeout(opts), kind)
        self._collective_count += 1
        return self._hand_over(work, is_async)

    def _hand_over(self, work: Work, is_async: bool = True) -> Work | None:
        if self._coalesced:
            self._coalesced.get(threading.get_ident(), []).append(work)
        if not is_async:
            work.wait()
            if not _RECORDS_COMPLETION:
                return None
        latest.work = weakref.ref(work)
        return work


def _one(tensors: Tensor | Tensors) -> Tensor:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ArgumentError(f"this call takes one tensor for each rank, not {len(tensors)}")
    return tensors[0]


def _first(tensors: Tensors) -> Tensor | None:
    return tensors[0] if tensors else None


def _pairs(outputs: Sequence[Any], inputs: Sequence[Any], *rest: object) -> list[tuple]:
    if len(outputs) != len(inputs):
        raise ArgumentError(f"there are {len(inputs)} inputs, but {len(outputs)} outputs")
    return [(*pair, *rest) for pair in zip(outputs, inputs, strict=True)]


def _op(opts: Any) -> Any:
    """A backend's methods take options, or just the operator."""
    op = dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)
    return dist.ReduceOp(op) if type(op) is dist.ReduceOp.RedOpType else op


def _root(opts: Any) -> int:
    return opts if isinstance(opts, int) else getattr(opts, "rootRank", 0)


def _is_async(opts: Any) -> bool:
    return getattr(opts, "asyncOp", True)


def _timeout(opts: Any) -> float | None:
    """In seconds. PyTorch gives a negative one to a call that has none of its own."""
    timeout = getattr(opts, "timeout", None)
    return timeout.total_seconds() if timeout and timeout.days >= 0 else None
