"""The part of NumPy that ops use, implemented on `Symbolic` arrays by adding standard ONNX nodes."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from slotgraph.executor.export.symbolic import FIRST_STAND_IN, Symbolic, varies

OPSET = 18
Operand = Any  # a Symbolic, a NumPy array or a number
Axes = int | Sequence[int]
_LOWEST = np.iinfo(np.int64).min


class Inexpressible(AttributeError):
    """An op uses a function that has no ONNX form here."""


class Node(NamedTuple):
    """One of ONNX's standard ops, on values that are named by their handles."""

    kind: str
    inputs: list[str]
    outputs: list[str]
    attrs: dict[str, Any]


def broadcast_shapes(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(max, itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)))[::-1]


def _unary(kind: str) -> Callable[..., Symbolic]:
    return lambda self, x: self.node(kind, [x], x.shape, x.dtype)


def _binary(kind: str) -> Callable[..., Symbolic]:
    return lambda self, x, y: self.elementwise(kind, *self.alike(x, y))


def _wrapping(kind: str) -> Callable[..., Symbolic]:
    """Makes an arithmetic op that computes uint64 as int64.

    The bits are the same, and runtimes have few kernels for uint64.
    """

    def apply(self: "OnnxArrays", x: Operand, y: Operand) -> Symbolic:
        x, y = self.alike(x, y)
        return self.elementwise(kind, self.signed(x), self.signed(y)).astype(x.dtype)

    return apply


def _comparison(kind: str) -> Callable[..., Symbolic]:
    return lambda self, x, y: self.elementwise(kind, *map(self.ordered, self.alike(x, y)), dtype=bool)


def _reduction(kind: str) -> Callable[..., Symbolic]:
    """Makes a reduction. It ignores `initial`, since ONNX gives that same value for an empty input."""

    def apply(
        self: "OnnxArrays", x: Symbolic, axis: Axes, keepdims: bool = False, initial: Any = 0
    ) -> Symbolic:
        axes = [each % x.ndim for each in np.ravel(axis).tolist()]
        shape = [1 if at in axes else size for at, size in enumerate(x.shape) if keepdims or at not in axes]
        return self.node(kind, [x, axes], shape, x.dtype, keepdims=int(keepdims)) if axes else x

    return apply


class OnnxArrays:
    """Stands in for NumPy. Each call adds nodes to an ONNX graph."""

    inf = math.inf

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[str, np.ndarray] = {}  # by handle
        self.most_axes = 0  # that any value has
        self._known: dict[Any, Symbolic] = {}
        self._numbers = itertools.count()
        self._sized_by: dict[int, tuple[Symbolic, int]] = {}

    def __getattr__(self, name: str) -> Any:
        raise Inexpressible(name)

    def fresh(self, shape: Sequence[int | None], dtype: Any, name: str | None = None) -> Symbolic:
        """Declares a value without adding a node for it. A size of None is a new dynamic dimension."""
        new = (FIRST_STAND_IN + next(self._numbers) if size is None else size for size in shape)
        value = Symbolic(self, name or f"@{next(self._numbers)}", tuple(new), np.dtype(dtype))
        self.most_axes = max(self.most_axes, value.ndim)
        for axis, size in enumerate(value.shape):
            if varies(size):
                self._sized_by.setdefault(size, (value, axis))
        return value

    def node(
        self, kind: str, inputs: Sequence[Operand], shape: Sequence[int | None], dtype: Any, **attrs: Any
    ) -> Symbolic:
        names, output = [self.asarray(each).handle for each in inputs], self.fresh(shape, dtype)
        self.nodes.append(Node(kind, names, [output.handle], attrs))
        return output

    def constant(self, array: np.ndarray) -> Symbolic:
        value = self.fresh(array.shape, array.dtype)
        self.constants[value.handle] = array
        return value

    def asarray(self, x: Operand, dtype: Any = None) -> Symbolic:
        if isinstance(x, Symbolic):
            return x if dtype is None else x.astype(dtype)
        array = np.asarray(x, dtype)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._known:
            self._known[key] = self.constant(array)
        return self._known[key]

    def sizes(self, shape: Sequence[int]) -> Symbolic:
        """Returns a shape as an int64 vector, with its dynamic sizes measured at run time."""

        def measured(size: int) -> Symbolic:
            if not varies(size):
                return self.asarray([size])
            value, axis = self._sized_by[size]
            return self.node("Shape", [value], [1], np.int64, start=axis, end=axis + 1)

        if not any(map(varies, shape)):
            return self.asarray(shape, np.int64)
        return self.concatenate(list(map(measured, shape)), 0)

    def alike(self, *operands: Operand) -> list[Symbolic]:
        """Casts the operands to one dtype. Nothing is widened to float64."""
        dtype = np.result_type(*(getattr(each, "dtype", each) for each in operands))
        return [self.asarray(each, np.float32 if dtype.kind == "f" else dtype) for each in operands]

    def elementwise(self, kind: str, *operands: Symbolic, dtype: Any = None, **attrs: Any) -> Symbolic:
        shape = broadcast_shapes(*(each.shape for each in operands))
        return self.node(kind, operands, shape, dtype or operands[-1].dtype, **attrs)

    def astype(self, x: Symbolic, dtype: Any) -> Symbolic:
        if x.dtype == dtype:
            return x
        return self.node("Cast", [x], x.shape, dtype, to=np.dtype(dtype))

    def signed(self, x: Symbolic) -> Symbolic:
        return x.astype(np.int64) if x.dtype.kind in "ub" else x

    def ordered(self, x: Symbolic) -> Symbolic:
        """Returns a signed value that sorts as `x` does."""
        if x.dtype != np.uint64:
            return self.signed(x)
        return self.elementwise("BitwiseXor", self.signed(x), self.asarray(_LOWEST))

    exp, log, sqrt, tanh, sigmoid = map(_unary, ["Exp", "Log", "Sqrt", "Tanh", "Sigmoid"])
    absolute, logical_not, relu = map(_unary, ["Abs", "Not", "Relu"])
    add, subtract, multiply = map(_wrapping, ["Add", "Sub", "Mul"])
    divide, power, logical_and, logical_or = map(_binary, ["Div", "Pow", "And", "Or"])
    less, less_equal, equal = map(_comparison, ["Less", "LessOrEqual", "Equal"])
    sum, mean, max, min = map(_reduction, ["ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"])

    def negative(self, x: Symbolic) -> Symbolic:
        return self.elementwise("Neg", self.signed(x)).astype(x.dtype)

    def not_equal(self, x: Operand, y: Operand) -> Symbolic:
        return ~self.equal(x, y)

    def where(self, condition: Symbolic, x: Operand, y: Operand) -> Symbolic:
        x, y = self.alike(x, y)
        return self.elementwise("Where", condition, self.signed(x), self.signed(y)).astype(x.dtype)

    def maximum(self, x: Operand, y: Operand) -> Symbolic:
        x, y = self.alike(x, y)
        return self.elementwise("Max", x, y) if x.dtype.kind == "f" else self.where(x < y, y, x)

    def minimum(self, x: Operand, y: Operand) -> Symbolic:
        x, y = self.alike(x, y)
        return self.elementwise("Min", x, y) if x.dtype.kind == "f" else self.where(x < y, x, y)

    def remainder(self, x: Operand, y: Operand) -> Symbolic:
        x, y = self.alike(x, y)
        if x.dtype.kind != "f":
            return self.elementwise("Mod", x, y)
        rest = self.elementwise("Mod", x, y, fmod=1)
        return self.where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)

    def floor_divide(self, x: Operand, y: Operand) -> Symbolic:
        quotient = self.divide(x - self.remainder(x, y), y)
        return self.elementwise("Round", quotient) if quotient.dtype.kind == "f" else quotient

    def log1p(self, x: Symbolic) -> Symbolic:
        """Computes log(1 + x), by a series near 0, where `1 + x` would round most of x away."""
        return self.where(abs(x) < 0.01, x * (1 - x * (1 / 2 - x / 3)), self.log(1 + x))

    def logaddexp(self, x: Operand, y: Operand) -> Symbolic:
        return self.maximum(x, y) + self.log1p(self.exp(-abs(x - y)))

    def argmax(self, x: Symbolic, axis: int, keepdims: bool = False) -> Symbolic:
        shape = [*x.shape[: axis % x.ndim], *([1] if keepdims else []), *x.shape[axis % x.ndim + 1 :]]
        return self.node("ArgMax", [self.ordered(x)], shape, np.int64, axis=axis, keepdims=int(keepdims))

    def matmul(self, x: Symbolic, y: Symbolic) -> Symbolic:
        shape = (*broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1])
        return self.node("MatMul", [x, y], shape, x.dtype)

    def reshape(self, x: Symbolic, shape: Sequence[int]) -> Symbolic:
        if -1 in shape:
            rest = math.prod(x.shape) // -math.prod(shape)
            if varies(rest) and rest not in self._sized_by:  # a multiple of a size that varies
                return self.node(
                    "Reshape", [x, list(shape)], [None if n == -1 else n for n in shape], x.dtype
                )
            shape = [rest if size == -1 else size for size in shape]
        if tuple(shape) == x.shape:
            return x
        if sum(map(varies, shape)) > 1:
            return self.node("Reshape", [x, self.sizes(shape)], shape, x.dtype, allowzero=1)
        return self.node(
            "Reshape", [x, self.sizes([-1 if varies(each) else each for each in shape])], shape, x.dtype
        )

    def transpose(self, x: Symbolic, order: Sequence[int]) -> Symbolic:
        return self.node("Transpose", [x], [x.shape[axis] for axis in order], x.dtype, perm=list(order))

    def concatenate(self, parts: Sequence[Symbolic], axis: int) -> Symbolic:
        shape: list[int | None] = list(parts[0].shape)
        total = sum(part.shape[axis] for part in parts)
        shape[axis] = None if varies(total) else total
        return self.node("Concat", parts, shape, parts[0].dtype, axis=axis) if len(parts) > 1 else parts[0]

    def split(self, x: Symbolic, edges: Sequence[int], axis: int) -> list[Symbolic]:
        bounds = itertools.pairwise([0, *map(int, edges), x.shape[axis]])
        return [self._sliced(x, axis % x.ndim, slice(*each)) for each in bounds]

    def broadcast_to(self, x: Operand, shape: Sequence[int]) -> Symbolic:
        return self.node("Expand", [x, self.sizes(shape)], shape, x.dtype)

    def zeros(self, shape: Sequence[int], dtype: Any) -> Symbolic:
        return self.broadcast_to(self.asarray(0, dtype), shape)

    def arange(self, size: int) -> Symbolic:
        if not varies(size):
            return self.asarray(np.arange(size))
        return self.node("Range", [0, self.sizes([size]).reshape(()), 1], [size], np.int64)

    def take(self, x: Symbolic, positions: Operand, axis: int = 0) -> Symbolic:
        shape = (*x.shape[:axis], *getattr(positions, "shape", ()), *x.shape[axis + 1 :])
        return self.node("Gather", [x, positions], shape, x.dtype, axis=axis)

    def take_along_axis(self, x: Symbolic, positions: Symbolic, axis: int) -> Symbolic:
        shape = (*x.shape[:axis], positions.shape[axis], *x.shape[axis + 1 :])
        return self.node(
            "GatherElements", [x, self.broadcast_to(positions, shape)], shape, x.dtype, axis=axis
        )

    def cumsum(self, x: Symbolic, axis: int) -> Symbolic:
        return self.node("CumSum", [x, axis], x.shape, x.dtype)

    def scattered(
        self, x: Symbolic, owners: Symbolic, count: int, reduction: str, neutral: float
    ) -> Symbolic:
        """Reduces the rows of `x` by their owners, with ScatterElements.

        ScatterND is avoided, since ONNX Runtime may update its repeated indices concurrently.
        """
        start = self.broadcast_to(self.asarray(neutral, x.dtype), (count, *x.shape[1:]))
        places = self.broadcast_to(owners.reshape(-1, *[1] * (x.ndim - 1)), x.shape)
        return self.node("ScatterElements", [start, places, x], start.shape, x.dtype, reduction=reduction)

    def _sliced(self, x: Symbolic, axis: int, cut: slice) -> Symbolic:
        if cut == slice(None):
            return x
        kept = range(x.shape[axis])[cut]
        shape: list[int | None] = list(x.shape)
        if varies(x.shape[axis]):
            shape[axis], bounds = None, (cut.start or 0, cut.stop or FIRST_STAND_IN, 1)
        else:
            shape[axis], bounds = len(kept), (kept.start, _LOWEST if kept.stop < 0 else kept.stop, kept.step)
        return self.node("Slice", [x, [bounds[0]], [bounds[1]], [axis], [bounds[2]]], shape, x.dtype)

    def getitem(self, x: Symbolic, key: Any) -> Symbolic:
        if isinstance(key, Symbolic):
            # Ops ask for item 0 where there is none, and a slot may have no items at all.
            spare = [self.zeros((1, *x.shape[1:]), x.dtype)] if varies(len(x)) else []
            return self.take(self.concatenate([x, *spare], 0), key)
        entries, axis = list(key) if isinstance(key, tuple) else [key], 0
        for entry in entries:
            if entry is ...:
                axis = x.ndim - sum(each is not None for each in entries[entries.index(...) + 1 :])
            elif isinstance(entry, int):
                x = self.take(x, entry, axis)
            elif entry is None:
                x, axis = x.reshape(*x.shape[:axis], 1, *x.shape[axis:]), axis + 1
            else:
                x, axis = self._sliced(x, axis, entry), axis + 1
        return x
