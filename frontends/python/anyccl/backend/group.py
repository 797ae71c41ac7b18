"""The process group: PyTorch's names for each collective, and the choice of the rank's device."""

import atexit
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _native
from .._native import Call, Kind
from ..errors import ArgumentError, Error, Unsupported
from .job import Job
from .lane import Lane
from .messages import Messages
from .work import Work, Works

CPU = torch.device("cpu")
Tensors = Sequence[Tensor]


class ProcessGroup(dist.ProcessGroup):
    """What `init_process_group("anyccl")` and `new_group` make.

    The ranks meet at once on their CPUs, for barriers and to learn of each other's failures.
    Collectives get a second communicator at the first of them, when the device is known.
    """

    def __init__(self, options: Any) -> None:
        rank, size = options.group_rank, options.group_size
        super().__init__(rank, size)
        self._store, self._timeout = options.store, options.timeout.total_seconds()
        self._rank, self._size = rank, size
        self._ranks = list(options.global_ranks_in_group) or list(range(size))
        self._name, self._description = options.group_id, "undefined"
        self._gpu: torch.device | None = None
        self._coalesced: list[Work] | None = None
        self._collectives: Lane | None = None
        self._lock = threading.Lock()
        self._messages = Messages(rank, size, self._make_lane)
        store = dist.PrefixStore("host", self._store)
        self._host = Lane(store, self._ranks, rank, CPU, self._timeout, lambda: None)
        self._host.join()
        _open.append((os.getpid(), self))

    def allreduce(self, tensors: Tensor | Tensors, opts: Any = None) -> Work:
        return self.allreduce_coalesced([_one(tensors)], opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        return self._run(opts, tensors, Job.all_reduce, [(each, _op(opts)) for each in tensors])

    def reduce(self, tensors: Tensor | Tensors, opts: Any) -> Work:
        tensor = _one(tensors)
        return self._run(opts, [tensor], Job.reduce, [(tensor, _op(opts), _root(opts))])

    def broadcast(self, tensors: Tensor | Tensors, opts: Any = None) -> Work:
        tensor = _one(tensors)
        return self._run(opts, [tensor], Job.broadcast, [(tensor, _root(opts))])

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        return self._run(opts, inputs, Job.all_gather_list, _pairs(outputs, inputs))

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        """Here there is a list of outputs for each rank, and not for each input."""
        return self.allgather(list(zip(*outputs, strict=True)), inputs, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        return self._run(opts, inputs, Job.all_gather, _pairs(outputs, inputs))

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        return self._run(opts, outputs, Job.reduce_scatter_list, _pairs(outputs, inputs, _op(opts)))

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        return self._run(opts, inputs, Job.reduce_scatter, _pairs(outputs, inputs, _op(opts)))

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        parts = outputs[0] if outputs else []
        return self._run(opts, inputs, Job.gather, [(parts, _one(inputs), _root(opts))])

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._run(opts, [input], Job.gather_into, [(output, input, _root(opts))])

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        parts = inputs[0] if inputs else []
        return self._run(opts, outputs, Job.scatter, [(_one(outputs), parts, _root(opts))])

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._run(opts, inputs, Job.all_to_all_list, [(outputs, inputs)])

    def all_to_all_single(
        self, output: Tensor, input: Tensor, gets: list[int], gives: list[int], opts: Any = None
    ) -> Work:
        return self._run(opts, [input], Job.all_to_all, [(output, input, gets, gives)])

    # Their names in PyTorch 2.11.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self._note(self._messages.post(_one(tensors), peer, tag, sends=True))

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self._note(self._messages.post(_one(tensors), peer, tag, sends=False))

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        raise Unsupported("anyccl cannot receive from any rank; name the source")

    def barrier(self, opts: Any = None) -> Work:
        """It follows this rank's earlier collectives, and on a GPU its current stream."""
        work, lane = Work(self._host.job()), self._collectives
        work.job.calls.append(Call(Kind.BARRIER))
        if lane is not None:
            earlier = Work(lane.job())
            # An empty job, which ends after those before it.
            lane.run(earlier, in_background=lane.device != CPU)
            self._host.later(lambda: self._follow(earlier))
        self._host.run(work, _is_async(opts))
        return self._note(work)

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []
        self._messages.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> Works:
        works, self._coalesced = self._coalesced or [], None
        self._messages.end_coalescing()
        return Works(works)

    start_coalescing, end_coalescing = _start_coalescing, _end_coalescing

    def abort(self) -> None:
        # All of them first, since freeing one's GPU memory waits for the others' work.
        for lane in self._lanes():
            lane.abort()
        self.shutdown()

    def shutdown(self) -> None:
        """Finishes what was started, but for receives that nobody has waited for."""
        for way, lane in self._messages.lanes.items():
            if way.receiver == self._rank:
                lane.give_up()
        for lane in self._lanes():
            lane.close()
        _open[:] = [entry for entry in _open if entry[1] is not self]

    # PyTorch keeps these in a group's C++ backends, of which this one has none.

    def getBackendName(self) -> str:
        return "anyccl"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> dist.Store:
        return self._store

    def _get_backend(self, device: torch.device) -> Any:
        # This is also the only news of `init_process_group`'s `device_id`.
        if device.type == "cuda" and device.index is not None and self._gpu is None:
            self._gpu = device
        return SimpleNamespace(
            name=self.getBackendName, supports_splitting=False, supports_coalescing=False
        )

    def _run(
        self, opts: Any, tensors: Tensors, add: Callable[..., None], calls: Sequence[tuple]
    ) -> Work:
        with self._lock:
            if self._collectives is None:
                first = tensors[0] if tensors else None
                self._collectives = self._make_lane("all", range(self._size), first)
        lane = self._collectives
        if lane.device == CPU and tensors and tensors[0].is_cuda:
            warnings.warn(_THROUGH_HOST, stacklevel=1)
        work = Work(lane.job())
        for arguments in calls:
            add(work.job, *arguments)
        lane.run(work, _is_async(opts))
        return self._note(work)

    def _note(self, work: Work) -> Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _follow(self, earlier: Work) -> None:
        try:
            earlier.finish()
        except Error as error:
            self._host.abort(error)

    def _make_lane(self, name: str, members: Sequence[int], first: Tensor | None) -> Lane:
        return Lane(
            dist.PrefixStore(name, self._store),
            [self._ranks[member] for member in members],
            members.index(self._rank),
            self._device(first),
            self._timeout,
            self._host.handle.check,
        )

    def _device(self, first: Tensor | None) -> torch.device:
        """A GPU rank's first tensor may be on the CPU, as those of object collectives are."""
        chosen = _native.setting("ANYCCL_DEVICE")
        if chosen == "cpu":
            return CPU
        if first is not None and first.is_cuda:
            return first.device
        if self._gpu is not None:
            return self._gpu
        if chosen or torch.cuda.is_initialized():
            return torch.device("cuda", torch.cuda.current_device())
        return CPU

    def _lanes(self) -> list[Lane]:
        """Those that receive come first, since closing one that sends waits for its peer's."""
        ways = sorted(self._messages.lanes, key=lambda way: way.sender == self._rank)
        collectives = [self._collectives] if self._collectives else []
        return [*(self._messages.lanes[way] for way in ways), *collectives, self._host]


_THROUGH_HOST = (
    "this rank is on the CPU, so anyccl copies its GPU tensors through host memory; call "
    "torch.cuda.set_device before the first collective, and do not set ANYCCL_DEVICE=cpu"
)
_open: list[tuple[int, ProcessGroup]] = []


@atexit.register
def _leave() -> None:
    groups = [group for process, group in reversed(_open) if process == os.getpid()]
    lanes = [lane for group in groups for lane in group._lanes()]
    if _native.is_failing():
        # Only a death reaches the ranks that wait for this one to join another lane.
        for group in groups:
            group._host.handle.forsake()
            lanes.remove(group._host)
        for lane in lanes:
            lane.abort()
    for lane in lanes:
        lane.give_up()
    for lane in lanes:
        lane.close()


def _one(tensors: Tensor | Tensors) -> Tensor:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ArgumentError(f"this call takes one tensor for each rank, not {len(tensors)}")
    return tensors[0]


def _pairs(outputs: Sequence[Any], inputs: Sequence[Any], *rest: object) -> list[tuple]:
    if len(outputs) != len(inputs):
        raise ArgumentError(f"there are {len(inputs)} inputs, but {len(outputs)} outputs")
    return [(*pair, *rest) for pair in zip(outputs, inputs, strict=True)]


def _op(opts: Any) -> Any:
    """A group's methods take options, or just the operator."""
    op = getattr(opts, "reduceOp", dist.ReduceOp.SUM if opts is None else opts)
    return dist.ReduceOp(op) if isinstance(op, dist.ReduceOp.RedOpType) else op


def _root(opts: Any) -> int:
    return opts if isinstance(opts, int) else getattr(opts, "rootRank", 0)


def _is_async(opts: Any) -> bool:
    return getattr(opts, "asyncOp", True)
