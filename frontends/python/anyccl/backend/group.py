"""The process group: PyTorch's names for each collective, and the choice of the rank's device."""

import contextlib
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
from ..errors import ArgumentError, RemoteError, Unsupported
from .job import Job
from .messages import Envelope, Messages
from .queue import JobQueue, fail_followers
from .rendezvous import Handshake, StoreRendezvous
from .work import Reports, Work, Works

CPU = torch.device("cpu")
Tensors = Sequence[Tensor]


class ProcessGroup(dist.ProcessGroup):
    """What `init_process_group("anyccl")` and `new_group` make.

    The ranks meet at once on their CPUs, to learn of each other's failures. Collectives get a
    second communicator at the first of them, when the device is known.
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
        self._collectives: JobQueue | None = None
        self._lock = threading.Lock()
        self._messages = Messages(rank, size, self._make_message_queue)
        store = dist.PrefixStore("host", self._store)
        self._host = JobQueue(self._ranks, rank, CPU, self._timeout, lambda: None)
        self._host.rendezvous = met = StoreRendezvous(store, self._ranks, rank, self._timeout)
        self._host.join()
        # No other group has used these keys, nor an earlier attempt at this one.
        self._own_store = dist.PrefixStore(met.token, self._store)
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
        queue = self._collectives
        if queue is None:
            work = Work(self._handshake(None))
            self._host.run(work, _is_async(opts))
            return self._note(work)
        work = Work(queue.job())
        work.job.calls.append(Call(Kind.BARRIER))
        work.blocks = True
        # On a GPU, the queue's own stream has the copies of the earlier collectives.
        queue.run(work, _is_async(opts) or queue.device != CPU)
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
        fail_followers()
        # All of them first, since freeing one's GPU memory waits for the others' work.
        for queue in self._queues():
            queue.abort()
        self.shutdown()

    def shutdown(self) -> None:
        """Finishes what was started, but for receives that nobody has waited for.

        It raises a failure of those calls that the program has not been given, since closing lets
        the program read their outputs.
        """
        self._stop_receiving()
        failures = [
            failure for queue in self._queues() for failure in (queue.finish(), queue.close())
        ]
        _open[:] = [entry for entry in _open if entry[1] is not self]
        for failure in filter(None, failures):
            Reports.note()
            raise failure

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
        # This is also the only sign of `init_process_group`'s `device_id`.
        if device.type == "cuda" and device.index is not None and self._gpu is None:
            self._gpu = device
        return SimpleNamespace(
            name=self.getBackendName, supports_splitting=False, supports_coalescing=False
        )

    def _run(
        self, opts: Any, tensors: Tensors, add: Callable[..., None], calls: Sequence[tuple]
    ) -> Work:
        with self._lock:
            queue = self._collectives or self._make_queue(range(self._size), *tensors[:1])
            job = queue.job()
            parts: list[int] = []
            for index, arguments in enumerate(calls):
                add(job, *arguments)
                parts += [index] * (len(job.uses) - len(parts))
            # Not before, since a call with wrong arguments is as if it had not been made.
            if self._collectives is None:
                queue.rendezvous = handshake = self._handshake(add.__name__.removesuffix("_list"))
                work = Work(handshake)
                handshake.outcome = work.outcome
                self._host.run(work, in_background=True)
                self._collectives = queue
        if queue.device == CPU and tensors and tensors[0].is_cuda:
            warnings.warn(_THROUGH_HOST, stacklevel=1)
        if len(calls) > 1 and job.has_dependent_parts(parts):
            return self._note(_run_apart(queue, add, calls, _is_async(opts)))
        work = Work(job)
        queue.run(work, _is_async(opts))
        return self._note(work)

    def _note(self, work: Work) -> Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _handshake(self, collective: str | None) -> Handshake:
        return Handshake(self._host, self._ranks, self._rank, self._timeout, collective)

    def _make_queue(
        self, members: Sequence[int], first: Tensor | None = None, receiver: int | None = None
    ) -> JobQueue:
        return JobQueue(
            [self._ranks[member] for member in members],
            members.index(self._rank),
            self._device(first),
            self._timeout,
            lambda: self._check_members(members, receiver),
        )

    def _make_message_queue(self, envelope: Envelope, first: Tensor) -> JobQueue:
        members = envelope.sender, envelope.receiver
        queue = self._make_queue(
            members, first, envelope.receiver if envelope.sender == self._rank else None
        )
        store = dist.PrefixStore("{}-{}-{}".format(*envelope), self._own_store)
        ranks = [self._ranks[member] for member in members]
        queue.rendezvous = StoreRendezvous(store, ranks, members.index(self._rank), self._timeout)
        return queue

    def _check_members(self, members: Sequence[int], receiver: int | None) -> None:
        """Raises if one of them will never join a queue, which may be one to a `receiver`."""
        self._host.handle.check()
        for member in members:
            self._host.handle.call("check_present", member)
        is_leaving = False
        # The store goes when its host does, which the checks above report better.
        with contextlib.suppress(RuntimeError):
            is_leaving = receiver is not None and self._own_store.check([f"leaving-{receiver}"])
        if is_leaving:
            sender, receiver = (self._ranks[member] for member in members)
            raise RemoteError(f"rank {receiver} has left without receiving from rank {sender}")

    def _stop_receiving(self) -> None:
        queues = self._messages.queues
        for envelope, queue in queues.items():
            if envelope.receiver == self._rank:
                queue.give_up(in_streams_too=True)
        if any(
            envelope.sender == self._rank and not queue.is_joined
            for envelope, queue in queues.items()
        ):
            # This rank stays until its message is received, and so may one that sends to it.
            with contextlib.suppress(RuntimeError):
                self._own_store.set(f"leaving-{self._rank}", "")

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

    def _queues(self) -> list[JobQueue]:
        """Those that receive come first, since closing one that sends waits for its peer's."""
        envelopes = sorted(
            self._messages.queues, key=lambda envelope: envelope.sender == self._rank
        )
        collectives = [self._collectives] if self._collectives else []
        return [
            *(self._messages.queues[envelope] for envelope in envelopes),
            *collectives,
            self._host,
        ]


_THROUGH_HOST = (
    "this rank is on the CPU, so anyccl copies its GPU tensors through host memory; call "
    "torch.cuda.set_device before the first collective, and do not set ANYCCL_DEVICE=cpu"
)
_open: list[tuple[int, ProcessGroup]] = []


@_native.at_exit
def _leave() -> None:
    groups = [group for process, group in reversed(_open) if process == os.getpid()]
    queues = [queue for group in groups for queue in group._queues()]
    if _native.is_failing():
        fail_followers()
        for queue in queues:
            queue.abort()
    for queue in queues:
        queue.give_up(in_streams_too=False)
    for group in groups:
        group._stop_receiving()
    for queue in queues:
        failure = queue.finish()
        if failure is not None and queue.device != CPU:
            # Its stream stays held, since the program's exit handlers may yet read the outputs.
            queue.handle.leak()
        else:
            failure = queue.close() or failure
        if failure is not None:
            _native.fail_at_exit(failure)


def _run_apart(
    queue: JobQueue, add: Callable[..., None], calls: Sequence[tuple], is_async: bool
) -> Work:
    """Runs coalesced calls one after another. The last one's work stands for them all."""
    works: list[Work] = []
    for arguments in calls:
        work = Work(queue.job())
        add(work.job, *arguments)
        if len(works) == len(calls) - 1:
            work.job.before_store += works
            work.job.results[:0] = [result for each in works for result in each.job.results]
        queue.run(work, is_async)
        works.append(work)
    return works[-1]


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
    op = dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)
    return dist.ReduceOp(op) if isinstance(op, dist.ReduceOp.RedOpType) else op


def _root(opts: Any) -> int:
    return opts if isinstance(opts, int) else getattr(opts, "rootRank", 0)


def _is_async(opts: Any) -> bool:
    return getattr(opts, "asyncOp", True)
