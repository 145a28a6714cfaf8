"""Builds reductions and softmaxes."""

from typing import Protocol

from slotgraph.graph.ops.reductions import Axes
from slotgraph.graph.program import Variable, apply, cast


class Reduction(Protocol):
    """The signature that `sum`, `mean`, `max` and `min` share."""

    def __call__(self, x: Variable, axis: Axes = None, *, keepdim: bool = False) -> Variable: ...


def _reduction(how: str, doc: str) -> Reduction:
    def build(x: Variable, axis: Axes = None, *, keepdim: bool = False) -> Variable:
        return apply(how, cast(x, "float32") if how == "mean" else x, axis=axis, keepdim=keepdim)

    build.__name__ = build.__qualname__ = how
    build.__doc__ = f"{doc} along the given axes, or over all of them."
    return build


sum = _reduction("sum", "Returns the sum")
mean = _reduction("mean", "Returns the mean")
max = _reduction("max", "Returns the largest value")
min = _reduction("min", "Returns the smallest value")


def argmax(x: Variable, axis: int = -1, *, keepdim: bool = False) -> Variable:
    """Returns the position of the first largest value along an axis."""
    return apply("argmax", x, axis=axis, keepdim=keepdim)


def cumsum(x: Variable, axis: int) -> Variable:
    """Returns the running sum along an axis."""
    return apply("cumsum", x, axis=axis)


def softmax(x: Variable, axis: int = -1) -> Variable:
    """Returns exp(x), scaled to add up to 1 along an axis."""
    return apply("softmax", x, axis=axis)


def log_softmax(x: Variable, axis: int = -1) -> Variable:
    """Returns the logarithm of softmax, computed without overflow."""
    return apply("log_softmax", x, axis=axis)
