"""Proposes which layers each stage of a pipeline should hold."""

import copy
import itertools
import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from .clock import Stopwatch
from .team import Team

_TIMED_PASSES = 5
# Of a GPU's free memory, what is left for the allocator's waste and for kernels' work space.
_SPARE = 0.1


class Stages(NamedTuple):
    """For each rank, in the order of the pipeline."""

    layers: list[range]
    seconds: list[float]
    """For one micro-batch, forward and backward."""
    bytes: list[int]


class Costs(NamedTuple):
    """What each layer would take on one rank, and how many bytes the rank has."""

    seconds: list[float]
    bytes: list[float]
    memory: float


def propose_stages(
    layers: Sequence[nn.Module],
    micro_batch: Tensor | tuple[Any, ...],
    *,
    device: torch.device | str = "cpu",
    memory: int | None = None,
    in_flight: int | None = None,
    optimizer_states: int = 2,
    group: dist.ProcessGroup | None = None,
) -> Stages:
    """The split of `layers` whose slowest stage is fastest, of those that fit in memory.

    All ranks of the pipeline call it, and rank `i` is stage `i`. Each times a copy of one layer at
    a time on its `device`. A layer's arguments are the last one's results, at first `micro_batch`.

    `memory` is this rank's, in bytes: by default most of what a GPU has free, and no bound on a CPU.
    A stage holds the activations of `in_flight` micro-batches, by default as many as under 1F1B,
    and for each trained parameter a gradient and `optimizer_states` more tensors of its size.
    """
    team, device = Team(group, is_model_parallel=False), torch.device(device)
    team.agree(len(layers), "numbers of layers")
    if in_flight is None:
        in_flight = team.size - team.rank
    room = math.inf if memory is None else memory
    if memory is None and device.type == "cuda":
        room = torch.cuda.mem_get_info(device)[0] * (1 - _SPARE)
    costs, values = Costs([], [], room), micro_batch
    # Dropout would use up random numbers.
    with torch.random.fork_rng([] if device.type == "cpu" else [device]), torch.enable_grad():
        for layer in layers:
            try:
                seconds, saved, values = _measure(layer, values, device)
            except torch.OutOfMemoryError:
                # The layers after it have no input here, so this rank can hold none of them either.
                break
            trained = sum(each.nbytes for each in layer.parameters() if each.requires_grad)
            held = sum(each.nbytes for each in [*layer.parameters(), *layer.buffers()])
            costs.seconds.append(seconds)
            costs.bytes.append(held + trained * (1 + optimizer_states) + saved * in_flight)
    return partition(len(layers), team.gather(costs))


def partition(layers: int, ranks: Sequence[Costs]) -> Stages:
    """Gives each rank at least one layer. A rank cannot hold a layer that it has no costs for."""
    # For a number of layers, the best split of them over the ranks so far: the slowest stage's
    # time, the sum of all stages' times, and where each stage ends.
    best: dict[int, tuple[float, float, list[int]]] = {0: (0.0, 0.0, [0])}
    for costs in ranks:
        longer: dict[int, tuple[float, float, list[int]]] = {}
        for start, (slowest, total, ends) in best.items():
            seconds = size = 0.0
            for last in range(start, len(costs.seconds)):
                seconds, size = seconds + costs.seconds[last], size + costs.bytes[last]
                if size > costs.memory:
                    break
                found = max(slowest, seconds), total + seconds, [*ends, last + 1]
                longer[last + 1] = min(found, longer.get(last + 1, found))
        best = longer
    if layers not in best:
        raise ValueError(
            f"no split of {layers} layers gives each of {len(ranks)} ranks at least one and fits "
            f"in their memory, which is {[each.memory for each in ranks]} bytes"
        )
    stages = [range(start, end) for start, end in itertools.pairwise(best[layers][2])]
    pairs = list(zip(ranks, stages, strict=True))
    return Stages(
        stages,
        [sum(costs.seconds[layer] for layer in stage) for costs, stage in pairs],
        [int(sum(costs.bytes[layer] for layer in stage)) for costs, stage in pairs],
    )


def _measure(original: nn.Module, values: Any, device: torch.device) -> tuple[float, int, Any]:
    """The seconds of both passes, the bytes that the first keeps for the second, and the results."""
    layer = copy.deepcopy(original).to(device)
    arguments = tree_map_only(
        Tensor,
        lambda each: each.detach().to(device).requires_grad_(each.requires_grad),
        values if isinstance(values, tuple) else (values,),
    )
    own = {each.untyped_storage().data_ptr() for each in [*layer.parameters(), *layer.buffers()]}
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in own:
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    def both_passes(watch: Stopwatch) -> Any:
        # A layer may write to its input.
        copies = tree_map_only(Tensor, torch.clone, arguments)
        watch.start()
        results = layer(*copies)
        leaves = [each for each in tree_leaves(results) if getattr(each, "requires_grad", False)]
        if leaves:
            torch.autograd.backward(leaves, [torch.ones_like(each) for each in leaves])
        watch.stop()
        return results

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        results = both_passes(Stopwatch(device))
    watches = [Stopwatch(device) for _ in range(_TIMED_PASSES)]
    for watch in watches:
        both_passes(watch)
    results = tree_map_only(
        Tensor, lambda each: each.detach().requires_grad_(each.requires_grad), results
    )
    return statistics.median(each.seconds() for each in watches), sum(saved.values()), results
