"""Counts the process's backward passes, so that one that goes round the balancer is noticed."""

import torch

_own = 0


def count() -> int:
    """The engine numbers its passes, and tells the number only to a pass. So this makes one."""
    global _own
    numbers: list[int] = []
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
        leaf.register_hook(lambda _: numbers.append(torch._C._current_graph_task_id()))
        leaf.backward()
    _own += 1
    return numbers[0] - _own
