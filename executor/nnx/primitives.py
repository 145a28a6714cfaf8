"""Translates JAX's primitives into our ops.

A traced value becomes a variable whose rows each hold that value for a batch of one example, so a
primitive is applied row by row, wherever JAX has put the batch axis. That is right unless the primitive
works along that axis, which each rule refuses.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slotgraph.executor.nnx.tracing import ExampleShape
from slotgraph.graph import builder as sg
from slotgraph.graph.builder import elementwise
from slotgraph.graph.errors import ProgramError
from slotgraph.graph.program import Variable, as_variables
from slotgraph.graph.types import BATCH


class MixesExamples(ProgramError):
    """A primitive would combine values of different examples."""


def reshaped(x: Variable, sizes: Sequence[int]) -> Variable:
    shape = (BATCH, *sizes) if x.type.batched else tuple(sizes)
    return x if x.shape == shape else x.reshape(shape)


def _transposed(x: Variable, order: Sequence[int]) -> Variable:
    if list(order) == sorted(order):
        return x
    return sg.transpose(x, [0, *(axis + 1 for axis in order)] if x.type.batched else order)


def spread(x: Variable, over: Variable | np.ndarray) -> Variable:
    """Broadcasts x against `over`, whose values don't matter."""
    return sg.where(as_variables(over, x)[0].astype("bool"), x, x)


def with_rows(x: Variable, like: Variable) -> Variable:
    """Repeats x for each row of `like`, unless it already has a batch axis."""
    if x.type.batched:
        return x
    column = reshaped(like, [like.type.item_size])[:, :1]
    return spread(x, reshaped(sg.equal(column, column), [1] * len(x.shape)))


@dataclass(frozen=True)
class Value:
    """A traced value, which is added to the program when it is first needed."""

    lazy: Variable  # has size 1 on axes not yet broadcast, and no batch axis if all rows are equal
    shape: ExampleShape

    @property
    def whole(self) -> Variable:
        if self.lazy.type.item_shape == self.shape.sizes:
            return self.lazy
        pairs = zip(self.lazy.type.item_shape, self.shape.sizes, strict=True)
        return spread(self.lazy, np.ones([size if have == 1 else 1 for have, size in pairs], bool))

    def own_axes(self, axes: Iterable[int]) -> list[int]:
        """Maps axes of the traced value to axes of the variable. The batch axis raises MixesExamples."""
        axes = [int(axis) for axis in axes]
        if self.shape.batch_axis in axes:
            raise MixesExamples
        return [axis + self.lazy.type.batched for axis in axes]


Rule = Callable[..., Variable | list[Variable]]  # (the first result's shape, *operands, **params)


def _elementwise(function: Callable[..., Variable]) -> Rule:
    def rule(result: ExampleShape, *operands: Value, **params: Any) -> Variable:
        rank = len(result.sizes)
        return function(*(x.lazy if x.shape.sizes else reshaped(x.lazy, [1] * rank) for x in operands))

    return rule


def _of_floats(function: Callable[..., Variable]) -> Rule:
    """Makes an elementwise rule for floats only, as the primitive means something else on integers."""

    def checked(*operands: Variable) -> Variable:
        if not operands[0].type.is_float:
            raise ProgramError("it is supported for floats only")
        return function(*operands)

    return _elementwise(checked)


def _select(which: Variable, *cases: Variable) -> Variable:
    if which.dtype != "bool":
        raise ProgramError("it is supported for a bool condition only")
    return sg.where(which, cases[1], cases[0])


def _integer_pow(result: ExampleShape, x: Value, *, y: int, **params: Any) -> Variable:
    power = math.prod([x.lazy] * (abs(y) - 1), start=x.lazy) if y else x.lazy * 0 + 1
    return 1.0 / power if y < 0 else power


def ir_dtype(dtype: Any) -> str:
    kind = np.dtype(dtype).kind
    if kind not in "bi" and dtype != np.float32:
        raise ProgramError(f"it computes in {dtype}, but programs have float32, signed integers and bool")
    return {"b": "bool", "i": "int64", "f": "float32"}[kind]


def _reduction(function: Callable[..., Variable]) -> Rule:
    return lambda result, x, *, axes, **params: function(x.whole, x.own_axes(axes))


def _broadcast(
    result: ExampleShape, x: Value, *, broadcast_dimensions: Sequence[int], **params: Any
) -> Variable:
    sizes = dict(zip(broadcast_dimensions, x.lazy.type.item_shape, strict=True))
    return reshaped(x.lazy, [sizes.get(axis, 1) for axis in range(len(result.sizes))])


def _reshape(
    result: ExampleShape, x: Value, *, dimensions: Sequence[int] | None = None, **params: Any
) -> Variable:
    order = dimensions if dimensions is not None and "new_sizes" in params else range(len(x.shape.sizes))
    if x.shape.batch_axis is not None:
        # Examples stay apart only if the number of values before the batch axis is unchanged.
        before = list(order)[: list(order).index(x.shape.batch_axis)]
        if math.prod(x.shape.sizes[axis] for axis in before) != math.prod(result.sizes[: result.batch_axis]):
            raise MixesExamples
    return reshaped(_transposed(x.whole, order), result.sizes)


def _indexed(x: Value, slices: dict[int, slice]) -> Variable:
    own = dict(zip(x.own_axes(slices), slices.values(), strict=True))
    return x.whole[tuple(own.get(axis, slice(None)) for axis in range(len(x.lazy.shape)))]


def _slice(
    result: ExampleShape, x: Value, *, start_indices: Any, limit_indices: Any, strides: Any, **params: Any
) -> Variable:
    bounds = zip(start_indices, limit_indices, strides or [1] * len(start_indices), strict=True)
    slices = {axis: slice(*map(int, bound)) for axis, bound in enumerate(bounds)}
    batch = x.shape.batch_axis
    if batch is not None and (result.batch_axis, result.sizes[batch]) == (batch, x.shape.sizes[batch]):
        del slices[batch]
    return _indexed(x, slices)


def _dynamic_slice(result: ExampleShape, x: Value, *starts: Value, **params: Any) -> Variable:
    """Translates a dynamic slice at constant positions, which is how JAX writes a negative index."""
    if any(start.lazy.op.kind != "constant" for start in starts):
        raise ProgramError("it is supported for fixed positions only")
    slices = {}
    for axis, (start, size, full) in enumerate(zip(starts, result.sizes, x.shape.sizes, strict=True)):
        if size != full or (axis == x.shape.batch_axis != result.batch_axis):
            first = int(np.clip(start.lazy.op.attrs["value"].array(), 0, full - size))
            slices[axis] = slice(first, first + size)
    return _indexed(x, slices)


def _concatenate(result: ExampleShape, *parts: Value, dimension: int, **params: Any) -> Variable:
    if dimension == result.batch_axis:
        raise MixesExamples
    rows = next((part.lazy for part in parts if part.lazy.type.batched), None)
    wholes = [part.whole if rows is None else with_rows(part.whole, rows) for part in parts]
    return sg.concat(wholes, dimension + (rows is not None))


def _stack(result: ExampleShape, *parts: Value, axis: int, **params: Any) -> Variable:
    shape = result._replace(sizes=(*result.sizes[:axis], 1, *result.sizes[axis + 1 :]))
    return _concatenate(
        result, *(Value(reshaped(x.whole, shape.sizes), shape) for x in parts), dimension=axis
    )


def _dot(result: ExampleShape, x: Value, y: Value, *, dimension_numbers: Any, **params: Any) -> Variable:
    def as_matrices(value: Value, summed: Sequence[int], paired: Sequence[int], left: bool) -> Variable:
        value.own_axes(summed)
        free = [axis for axis in range(len(value.shape.sizes)) if axis not in (*summed, *paired)]
        groups = [paired, free, summed] if left else [paired, summed, free]
        sizes = [math.prod(value.shape.sizes[axis] for axis in group) for group in groups]
        ordered = _transposed(value.whole, [int(axis) for group in groups for axis in group])
        return reshaped(ordered, sizes if paired else sizes[1:])

    (x_summed, y_summed), (x_paired, y_paired) = dimension_numbers
    product = as_matrices(x, x_summed, x_paired, True) @ as_matrices(y, y_summed, y_paired, False)
    return reshaped(product, result.sizes)


def _cumsum(result: ExampleShape, x: Value, *, axis: int, reverse: bool) -> Variable:
    if reverse:
        raise ProgramError("it is supported forwards only")
    return sg.cumsum(x.whole, *x.own_axes([axis]))


def _dropout(result: ExampleShape, x: Value, *, rate: float, **params: Any) -> Variable:
    return sg.nn.dropout(x.whole, rate)


_ELEMENTWISE: dict[str, Callable[..., Variable]] = {
    "abs": abs,
    "add": elementwise.add,
    "and": elementwise.logical_and,
    "clamp": lambda low, x, high: sg.minimum(sg.maximum(x, low), high),
    "copy": lambda x: x,
    "eq": sg.equal,
    "erf": elementwise.erf,
    "exp": sg.exp,
    "expm1": lambda x: sg.exp(x) - 1.0,
    "ge": lambda x, y: x >= y,
    "gt": lambda x, y: x > y,
    "is_finite": lambda x: abs(x) < math.inf,
    "le": elementwise.less_equal,
    "log": sg.log,
    "log1p": sg.log1p,
    "logistic": sg.nn.sigmoid,
    "lt": elementwise.less,
    "max": sg.maximum,
    "min": sg.minimum,
    "mul": elementwise.multiply,
    "ne": lambda x, y: ~sg.equal(x, y),
    "neg": elementwise.negative,
    "not": elementwise.logical_not,
    "or": elementwise.logical_or,
    "pow": elementwise.power,
    "relu": sg.nn.relu,
    "rsqrt": lambda x: 1.0 / sg.sqrt(x),
    "select_n": _select,
    "sign": lambda x: (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype),
    "sqrt": sg.sqrt,
    "square": sg.square,
    "stop_gradient": lambda x: sg.stop_gradient(x) if x.type.is_float else x,
    "sub": elementwise.subtract,
    "tanh": sg.nn.tanh,
}

RULES: dict[str, Rule] = {name: _elementwise(function) for name, function in _ELEMENTWISE.items()} | {
    "argmax": lambda result, x, *, axes, **params: sg.argmax(x.whole, *x.own_axes(axes)),
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "convert_element_type": lambda result, x, **params: x.lazy.astype(ir_dtype(result.dtype)),
    "cumsum": _cumsum,
    "div": _of_floats(elementwise.divide),
    "dot_general": _dot,
    "dropout": _dropout,
    "dynamic_slice": _dynamic_slice,
    "integer_pow": _integer_pow,
    "reduce_max": _reduction(sg.max),
    "reduce_min": _reduction(sg.min),
    "reduce_sum": _reduction(sg.sum),
    "reshape": _reshape,
    "rev": lambda result, x, *, dimensions, **_: _indexed(
        x, dict.fromkeys(dimensions, slice(None, None, -1))
    ),
    "slice": _slice,
    "split": lambda result, x, *, sizes, axis, **params: sg.split(x.whole, sizes, *x.own_axes([axis])),
    "squeeze": _reshape,
    "stack": _stack,
    "transpose": lambda result, x, *, permutation, **params: _transposed(x.lazy, permutation),
}
