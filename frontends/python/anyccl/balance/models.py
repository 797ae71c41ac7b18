"""What the balancer needs to know of how a model is spread over the ranks."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Model:
    """Without a module, it assumes that every pass communicates, which is right for any model."""

    def __init__(self, module: nn.Module | None) -> None:
        self._modules = [] if module is None else list(module.modules())
        self._replicated = [m for m in self._modules if isinstance(m, DistributedDataParallel)]
        self._engine: Any = module if hasattr(module, "zero_optimization_stage") else None
        self._parameters = [] if module is None else list(module.parameters())
        self._meshes = {p.device_mesh for p in self._parameters if hasattr(p, "device_mesh")}
        self._is_fsdp1 = any(type(m).__name__ == "FullyShardedDataParallel" for m in self._modules)
        if self._engine is not None and self._engine.gradient_accumulation_steps() != 1:
            raise ValueError(
                "the balancer chooses the micro-batches, so DeepSpeed's "
                "gradient_accumulation_steps must be 1"
            )

    @property
    def is_sharded(self) -> bool:
        """Whether the ranks meet at every layer."""
        return (
            bool(self._meshes)
            or (self._engine is not None and self._engine.zero_optimization_stage() == 3)
            or self._is_fsdp1
        )

    @property
    def needs_lockstep(self) -> bool:
        """Whether each rank must make as many passes as the others."""
        return (
            not self._replicated
            or self.is_sharded
            or any(each.static_graph for each in self._replicated)
            or any(isinstance(each, nn.SyncBatchNorm) for each in self._modules)
        )

    def reaches_beyond(self, group: Any) -> bool:
        """Whether ranks outside the group hold parts of this rank's layers."""
        if not self._meshes:
            return False
        own = set(dist.get_process_group_ranks(group or dist.group.WORLD))
        spans = [set(mesh.mesh.flatten().tolist()) for mesh in self._meshes]
        # FSDP2 shards over ranks with different samples, and all other sharding needs the same.
        if any(len(span & own) > 1 for span in spans) and self._fsdp_sizes() != {len(own)}:
            raise ValueError(
                "the balancer's group must be the ranks that get different samples: those of "
                'FSDP2\'s mesh, and no two of one tensor-parallel group. Pass group=mesh["dp"]'
                ".get_group()"
            )
        return any(span - own for span in spans)

    @contextmanager
    def micro_batch(self, is_last: bool) -> Iterator[None]:
        """Keeps the gradients on this rank until the last pass, where the model can."""
        if self._engine is not None:
            self._engine.set_gradient_accumulation_boundary(is_last)
        # With a static graph, DDP fails if its first pass does not communicate.
        quiet = [] if is_last else [each for each in self._replicated if not each.static_graph]
        for each in quiet:
            each.require_backward_grad_sync = False
        try:
            yield
        finally:
            for each in quiet:
                each.require_backward_grad_sync = True

    def gradient_mark(self) -> Callable[[], bool]:
        """A function that says whether a gradient is still as it is now. One stands for all."""
        # These two move the gradients elsewhere between passes.
        if self._engine is not None or self._is_fsdp1:
            return lambda: True
        for parameter in self._parameters:
            if (gradient := parameter.grad) is not None:
                break
        else:
            return lambda: True
        version = gradient._version
        return lambda: parameter.grad is gradient and gradient._version == version

    def _fsdp_sizes(self) -> set[int]:
        fsdp = sys.modules.get("torch.distributed.fsdp")
        sizes = set()
        for module in self._modules:
            if fsdp is not None and isinstance(module, fsdp.FSDPModule):
                state = module._get_fsdp_state()
                groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
                sizes |= {each.mesh_info.mesh.size() for each in groups if each is not None}
        return sizes
