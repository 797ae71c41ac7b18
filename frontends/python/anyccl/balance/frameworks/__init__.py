"""Turns balancing on in a framework that has a training loop of its own.

Each framework's module changes one object of the program's, and never the framework's classes.
"""

from collections.abc import Sequence
from typing import Any, Literal

from torch.utils.data import DataLoader

from ..balancer import Count
from .accelerate import AccelerateLoop
from .lightning import LightningLoop
from .loop import Loop, Options
from .trainer import TrainerLoop

__all__ = ["enable"]


def enable(
    framework: Any,
    loader: DataLoader | None = None,
    *,
    limit: int | None = None,
    count: Count | Literal["samples"] | None = None,
    lengths: Sequence[int] | None = None,
    padded: bool = True,
    lockstep: bool = False,
) -> Loop:
    """Balances a Hugging Face or Lightning `Trainer`, or an `Accelerator` and its training `loader`.

    The batch over all ranks stays what the framework's settings make it. `limit` is the most samples
    in one of this rank's micro-batches, by default the batch size for a device. `count` says of a
    micro-batch what its loss is a mean over. The rest is as for `Balancer`, which is the result's
    `balancer` once training has begun.
    """
    if not (count is None or count == "samples" or callable(count)):
        raise ValueError(f'count must be "samples" or a function of a batch, not {count!r}')
    if hasattr(framework, "_anyccl_loop"):
        raise ValueError("balancing is enabled already")
    options = Options(limit, count, lengths, padded, lockstep)
    # By name, since a framework that the program does not use may not be installed.
    kinds = {(kind.__module__.split(".")[0], kind.__name__) for kind in type(framework).__mro__}
    loop: Loop
    if ("accelerate", "Accelerator") in kinds:
        if loader is None:
            raise TypeError("name the training loader too: enable(accelerator, loader)")
        loop = AccelerateLoop(framework, loader, options)
    elif loader is not None:
        raise TypeError("only an Accelerator takes a loader")
    elif ("transformers", "Trainer") in kinds:
        loop = TrainerLoop(framework, options)
    elif kinds & {("lightning", "Trainer"), ("pytorch_lightning", "Trainer")}:
        loop = LightningLoop(framework, options)
    else:
        raise TypeError(
            "enable takes a Trainer of Hugging Face or Lightning, or an Accelerator, not "
            f"{type(framework).__name__}; in any other loop, use a Balancer"
        )
    framework._anyccl_loop = loop
    return loop
