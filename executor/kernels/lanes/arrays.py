"""Arrays of slots that work with NumPy's functions, so that evaluating an op records its instructions."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from slotgraph.executor.kernels.lanes.instructions import Code, Slots, Tape
from slotgraph.graph.backend import Backend

_CODES = {
    np.add: Code.ADD,
    np.subtract: Code.SUBTRACT,
    np.multiply: Code.MULTIPLY,
    np.divide: Code.DIVIDE,
    np.maximum: Code.MAXIMUM,
    np.minimum: Code.MINIMUM,
    np.less: Code.LESS,
    np.less_equal: Code.LESS_EQUAL,
    np.equal: Code.EQUAL,
    np.logical_and: Code.MINIMUM,
    np.logical_or: Code.MAXIMUM,
    np.log: Code.LOG,
    np.log1p: Code.LOG1P,
    np.sqrt: Code.SQRT,
    np.tanh: Code.TANH,
}
_COMPOSED: dict[np.ufunc, Callable[..., Any]] = {
    np.negative: lambda x: x * -1.0,
    np.absolute: lambda x: np.where(x < 0, -x, x),
    np.invert: lambda x: 1.0 - x,
    np.exp: lambda x: x.each(Code.EXP_OF_DIFFERENCE, x, 0.0),
    np.greater: lambda x, y: y < x,
    np.greater_equal: lambda x, y: y <= x,
}


class LaneArray(np.lib.mixins.NDArrayOperatorsMixin):
    """A symbolic tensor for a batch of one example, which records its arithmetic. A bool is 0 or 1."""

    def __init__(self, tape: Tape, slots: Slots) -> None:
        self.tape, self.slots = tape, np.asarray(slots)
        self.shape, self.ndim = self.slots.shape, self.slots.ndim

    def _like(self, slots: Slots) -> "LaneArray":
        return LaneArray(self.tape, slots)

    def slots_of(self, x: Any) -> Slots:
        return x.slots if isinstance(x, LaneArray) else self.tape.constant(x)

    def each(self, code: Code, *operands: Any) -> "LaneArray":
        return self._like(self.tape.each(code, *map(self.slots_of, operands)))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any) -> Any:
        if ufunc is np.matmul:
            return self._like(self.tape.matmul(*map(self.slots_of, operands)))
        if ufunc is np.divide and 4 * self.slots_of(operands[1]).size <= self.slots_of(operands[0]).size:
            return operands[0] * self.each(Code.DIVIDE, 1.0, operands[1])  # dividing is several times slower
        return _COMPOSED[ufunc](*operands) if ufunc in _COMPOSED else self.each(_CODES[ufunc], *operands)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        first, *others = arguments
        if function is np.where:
            return self.each(Code.SELECT, *arguments)
        if function is np.concatenate:
            return self._like(function(list(map(self.slots_of, first)), *others))
        if function is np.split:
            return list(map(self._like, function(first.slots, *others)))
        return self._like(function(first.slots, *others)) if function is np.take else NotImplemented

    def __getitem__(self, key: Any) -> "LaneArray":
        return self._like(self.slots[key])

    def reshape(self, *shape: Any) -> "LaneArray":
        return self._like(self.slots.reshape(*shape))

    def transpose(self, *order: Any) -> "LaneArray":
        return self._like(self.slots.transpose(*order))

    def _reduced(self, code: Code, axis: int | tuple[int, ...], keepdims: bool = False) -> "LaneArray":
        axes = np.atleast_1d(axis).tolist()
        moved = np.moveaxis(self.slots, axes, range(-len(axes), 0))
        results = self.tape.reduce(code, moved.reshape(*moved.shape[: self.ndim - len(axes)], -1))
        return self._like(np.expand_dims(results, axes) if keepdims else results)

    sum = functools.partialmethod(_reduced, Code.SUM)
    max = functools.partialmethod(_reduced, Code.LARGEST)

    def min(self, axis: tuple[int, ...], keepdims: bool = False) -> Any:
        return -(-self).max(axis, keepdims)

    def mean(self, axis: tuple[int, ...], keepdims: bool = False) -> Any:
        total = self.sum(axis, keepdims)
        return total * (total.slots.size / self.slots.size)


class LaneBackend(Backend):
    """Evaluates ops on LaneArrays. Constants stay NumPy arrays until they are combined with one."""

    def sigmoid(self, x: LaneArray) -> LaneArray:
        return x.each(Code.SIGMOID, x)

    def stop_gradient(self, x: LaneArray) -> LaneArray:
        return x.each(Code.COPY, x)

    def softmax(self, x: LaneArray, axis: int) -> Any:
        weights = x.each(Code.EXP_OF_DIFFERENCE, x, self.stop_gradient(x.max(axis, True)))
        return weights / weights.sum(axis, True)
