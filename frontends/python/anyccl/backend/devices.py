"""PyTorch's devices, and the plugins that serve them."""

import torch
from torch import Tensor

from .. import _native
from ..errors import ArgumentError

CPU = torch.device("cpu")

# The plugins whose name is not PyTorch's for their devices.
_PLUGINS = {"xpu": "sycl"}


def choose(first: Tensor | None, bound: torch.device | None, timeout: float) -> torch.device:
    """The device of a new communicator. `bound` is the `device_id` of the group.

    A GPU rank's `first` tensor may be on the CPU, as those of object collectives are.
    """
    chosen, _, number = _native.setting("ANYCCL_DEVICE").partition(":")
    if chosen == "cpu":
        return CPU
    device = first.device if first is not None and not first.is_cpu else bound
    if device is None:
        device = _current(is_chosen=bool(chosen))
        device = torch.device(device.type, int(number)) if number else device
    if number and device.index not in (None, int(number)):
        raise ArgumentError(f"ANYCCL_DEVICE is {chosen}:{number}, but this rank uses {device}")
    is_served = device.type in ("cpu", "cuda") or _native.has_plugin(plugin(device), timeout)
    return device if is_served else CPU


def plugin(device: torch.device) -> str:
    if device.type == "cpu":
        return "cpu"
    if device.type == "cuda":
        return "hip" if torch.version.hip else "cuda"
    chosen = _native.setting("ANYCCL_DEVICE").partition(":")[0]
    return chosen if chosen not in ("", "cuda", "hip") else _PLUGINS.get(device.type, device.type)


def has_streams(device: torch.device) -> bool:
    """Whether anyccl enqueues its calls in PyTorch's streams. On any other device, a call blocks."""
    return device.type == "cuda"


def synchronize(device: torch.device) -> None:
    """Waits for the calling thread's stream on the device."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    elif device.type != "cpu":
        torch.accelerator.current_stream(device.index).synchronize()


def _current(is_chosen: bool) -> torch.device:
    """The accelerator, if the program has used it or has asked for it."""
    kind = torch._C._get_accelerator().type
    if kind == "cpu" and not is_chosen:
        return CPU
    module = torch.get_device_module("cuda" if kind == "cpu" else kind)
    if is_chosen or getattr(module, "is_initialized", bool)():
        return torch.device(kind, module.current_device())
    return CPU
