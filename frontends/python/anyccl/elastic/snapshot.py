"""A copy of the training state in memory, and how it gets to the other ranks."""

import copy
import io
import pickle
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from ..errors import ArgumentError, RemoteError, Unsupported

# A GPU rank copies each part of a broadcast through its device.
_PART_BYTES = 64 << 20
_FOR_EVER = timedelta(days=365)


class Snapshot:
    """`commits` counts those that its state includes, and is -1 while it has none."""

    def __init__(self, objects: Mapping[str, Any], device: torch.device | str | None) -> None:
        """The copies go to `device`, or else stay where their tensors are."""
        for name, each in objects.items():
            _check_object(name, each)
        self.commits = -1
        self._objects, self._device = dict(objects), device
        self._states: dict[str, Any] = {}

    def take(self, commits: int) -> None:
        self._keep({name: _state_of(each) for name, each in self._objects.items()}, commits)

    def model_device(self) -> torch.device:
        """That of the first parameter which is not on the CPU."""
        modules = [each for each in self._objects.values() if isinstance(each, nn.Module)]
        devices = (p.device for module in modules for p in module.parameters() if not p.is_cpu)
        return next(devices, torch.device("cpu"))

    def restore(self) -> None:
        """Gives every rank's objects the newest snapshot that any rank has. All ranks call it."""
        size, device = dist.get_world_size(), self.model_device()
        claim = (self.commits + 1) * size + size - 1 - dist.get_rank()
        count, place = divmod(maximum(claim, device), size)
        if count == 0:
            raise RemoteError("all ranks that had the job's state are lost")
        states = self._broadcast(size - 1 - place, device)
        if states.keys() != self._objects.keys():
            raise ArgumentError(
                f"the job's state is of {sorted(states)}, but this rank has {sorted(self._objects)}"
            )
        # An optimizer goes on using the tensors that it is given, so this must be a copy.
        self._keep(states, count - 1)
        for name, each in self._objects.items():
            _load(each, states[name])

    def _keep(self, states: dict[str, Any], commits: int) -> None:
        tensors = [leaf for leaf in tree_leaves(states) if isinstance(leaf, Tensor)]
        if odd := [type(each) for each in tensors if type(each) not in (Tensor, nn.Parameter)]:
            raise Unsupported(
                f"each rank must have the whole state, but it has a {odd[0].__name__}"
            )
        # The old copy goes first, to make room.
        self._states, self.commits = {}, -1
        copies = {id(t): t.detach().to(self._device or t.device, copy=True) for t in tensors}
        self._states, self.commits = copy.deepcopy(states, copies), commits

    def _broadcast(self, source: int, device: torch.device) -> dict[str, Any]:
        file = io.BytesIO()
        if dist.get_rank() == source:
            torch.save(self._states, file)
        length = maximum(file.tell(), device)
        if dist.get_rank() != source:
            file.seek(length - 1)
            file.write(b"\0")
        for part in torch.frombuffer(file.getbuffer(), dtype=torch.uint8).split(_PART_BYTES):
            _finish(dist.broadcast(part, source, async_op=True))
        file.seek(0)
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise Unsupported(
                "the state may hold only tensors, plain values, and the classes that were given to "
                "torch.serialization.add_safe_globals"
            ) from error


def maximum(own: int, device: torch.device) -> int:
    """That of all ranks. On a GPU too, it returns only if all earlier collectives have succeeded."""
    value = torch.full((), int(own), dtype=torch.int64, device=device)
    work = dist.all_reduce(value, dist.ReduceOp.MAX, async_op=True)
    _finish(work)
    return int(value)


def _finish(work: Any) -> None:
    """Only with a timeout does the host wait for a GPU. That of the group applies all the same."""
    work.wait(_FOR_EVER)


def _check_object(name: str, each: object) -> None:
    if isinstance(each, DistributedDataParallel):
        raise ArgumentError(
            f"{name} is a DistributedDataParallel, which serves only one group; pass its module, "
            "and wrap that in the training function"
        )
    is_stateful = hasattr(each, "state_dict") and hasattr(each, "load_state_dict")
    if not (is_stateful or isinstance(each, dict)):
        raise ArgumentError(f"{name} must be a dict, or have state_dict and load_state_dict")


def _state_of(each: Any) -> Any:
    return dict(each) if isinstance(each, dict) else each.state_dict()


def _load(each: Any, state: Any) -> None:
    if isinstance(each, dict):
        each.clear()
        each.update(state)
        return
    if hasattr(each, "regroup"):
        each.regroup()
    each.load_state_dict(state)
    if isinstance(each, nn.Module | torch.optim.Optimizer):
        # They hold what the failed step had computed.
        each.zero_grad()
