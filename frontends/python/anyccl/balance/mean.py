"""Reads from a loss's autograd graph what it is a mean over.

The balancer does not act on this but to refuse a loss whose weight it would get wrong.
"""

import math
import re
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

Number: TypeAlias = float | Tensor

# Nodes by their names, without "Backward" and what follows.
_COPIES = {"Alias", "Clone", "Neg", "Squeeze", "ToCopy", "UnsafeView", "Unsqueeze", "View"}
_SUMS = {"Add", "Sub", "Rsub"}
# Their outputs are their inputs, in order.
_RELAYS = {"_DDPSink", "BackwardHookFunction"}
_OF_ONE_TENSOR = _COPIES | {"Abs", "Exp", "LinalgVectorNorm", "Log", "Mean", "Norm", "Sqrt", "Sum"}
_OF_ONE_TENSOR |= {"AccumulateGrad", "Cat", "Pow", "Select", "Slice", "Stack", "T"}
# PyTorch's numbers for a loss function's `reduction`.
_MEAN, _SUM = 1, 2


class Share(NamedTuple):
    """What one element counts for in a loss: 1/n in a mean over n. Several terms' are added up."""

    value: Number
    tolerance: float


class _Path(NamedTuple):
    """From the loss to a node's output, with the product of the factors on the way."""

    node: Any
    output: int = 0
    factor: Number = 1.0
    is_summed: bool = False
    is_scaled: bool = False


def share_of_an_element(loss: Tensor) -> Share | None:
    """None if a term is neither a mean that the graph shows nor a function of parameters alone."""
    total: Number = 0.0
    walk, paths = _Walk(), [_Path(loss.grad_fn, loss.output_nr)]
    while paths:
        path = paths.pop()
        if path.node is None:
            continue
        path, inputs = walk.step(path)
        if inputs:
            paths += (path._replace(node=node, output=output) for node, output in inputs)
        elif not _is_of_parameters(path.node):
            if not (path.is_summed and path.is_scaled):
                return None
            total = total + abs(path.factor)
    return Share(total, walk.tolerance)


class _Walk:
    def __init__(self) -> None:
        self.tolerance = 1e-6

    def step(self, path: _Path) -> tuple[_Path, list[tuple[Any, int]]]:
        """The path through its node, and the inputs that it goes on to. None ends a term."""
        node, name = path.node, _name(path.node)
        inputs = list(node.next_functions)
        if name in _COPIES or (name in _SUMS and not path.is_summed):
            return path, inputs
        if name in _RELAYS:
            return path, inputs[path.output : path.output + 1]
        if name == "Stack":
            return _Path(node, factor=path.factor / len(inputs)), inputs
        if name in ("Mul", "Div"):
            return self._scale(path, name, inputs)
        if name in ("Mean", "Sum"):
            sizes = node._saved_self_sym_sizes
            if not sizes:
                return path, inputs
            if name == "Sum":
                return path._replace(is_summed=True), inputs
            # A negative dimension is saved as an unsigned number.
            dims = [dim - (dim >> 63 << 64) for dim in getattr(node, "_saved_dim", None) or ()]
            return self._mean(path, math.prod([sizes[dim] for dim in dims] or sizes)), inputs
        reduction = getattr(node, "_saved_reduction", None)
        if reduction == _SUM:
            return path._replace(is_summed=True), []
        if reduction == _MEAN and hasattr(type(node), "_saved_total_weight"):
            return self._mean(path, node._saved_total_weight), []
        if reduction == _MEAN and hasattr(type(node), "_saved_self"):
            return self._mean(path, node._saved_self.numel()), []
        return path, []

    def _scale(self, path: _Path, name: str, inputs: list[Any]) -> tuple[_Path, list[Any]]:
        constant = _constant(path.node)
        if constant is not None:
            factor = self._times(path.factor, constant, name == "Div")
            return path._replace(factor=factor, is_scaled=True), inputs
        # Weights for the elements may have been normalised over this rank's share alone.
        if name == "Mul" and any(each is None for each, _ in inputs):
            return path._replace(is_scaled=False), []
        # A weight that is learned is the same on every rank.
        for own, other in [inputs, inputs[::-1]][: 2 if name == "Mul" else 1]:
            if not path.is_summed and other[0] is not None and _is_of_parameters(other[0]):
                return path, [own]
        return path, []

    def _mean(self, path: _Path, count: Number) -> _Path:
        factor = self._times(path.factor, count, divides=True)
        return path._replace(factor=factor, is_summed=True, is_scaled=True)

    def _times(self, factor: Number, number: Number, divides: bool) -> Number:
        if isinstance(number, Tensor):
            if number.is_floating_point():
                self.tolerance = max(self.tolerance, 2 * torch.finfo(number.dtype).eps)
            # Reading a GPU's number would wait for the GPU.
            number = number.item() if number.is_cpu else number.detach().double().reshape(())
        if not divides:
            return factor * number
        return factor / number if isinstance(number, Tensor) or number else math.inf


def _constant(node: Any) -> Number | None:
    """The operand of a product or the divisor of a quotient, if it is one number with no gradient."""
    first, *rest = (each for each, _ in node.next_functions)
    if not any(rest):
        number = node._saved_other
    elif first is None and _name(node) == "Mul":
        number = node._saved_self
    else:
        return None
    return None if isinstance(number, Tensor) and number.numel() != 1 else number


def _is_of_parameters(top: Any) -> bool:
    """Whether no data enters, as in a penalty on the weights, which any share leaves right."""
    nodes, seen = [top], {top}
    while nodes:
        node = nodes.pop()
        name, inputs = _name(node), [each for each, _ in node.next_functions]
        is_closed = name in _SUMS | {"Mul", "Div"} and all(inputs)
        is_scaling = name in ("Mul", "Div") and _constant(node) is not None
        if not (name in _OF_ONE_TENSOR or is_closed or is_scaling):
            return False
        new = {each for each in inputs if each is not None} - seen
        nodes += new
        seen |= new
    return True


def _name(node: Any) -> str:
    return re.sub(r"Backward\d*$", "", type(node).__name__)
