"""Traces ops into the native scorer's nodes. They are ONNX's, with a few that are simpler or faster."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slotgraph.executor.export.onnx_arrays import Axes, Inexpressible, OnnxArrays, Operand, broadcast_shapes
from slotgraph.executor.export.symbolic import Symbolic, SymbolicBackend, varies
from slotgraph.graph.backend import Array, ScanStep
from slotgraph.graph.types import TensorType

_WIDEST_VECTOR = 16


def type_code(dtype: Any) -> int:
    """Returns the native core's Type for a dtype. It holds truth values as floats."""
    return {"i": 1, "u": 2}.get(np.dtype(dtype).kind, 0)


def _reduction(kind: str) -> Callable[..., Symbolic]:
    def apply(
        self: "NativeArrays", x: Symbolic, axis: Axes, keepdims: bool = False, initial: Any = 0
    ) -> Symbolic:
        axes = [each % x.ndim for each in np.ravel(axis).tolist()]
        shape = [1 if at in axes else size for at, size in enumerate(x.shape) if keepdims or at not in axes]
        return self.node(kind, [x], shape, x.dtype, keepdims=keepdims, axes=axes)

    return apply


class NativeArrays(OnnxArrays):
    """Stands in for NumPy. Signed and unsigned integers mix freely, and are compared exactly."""

    sum, max, min = map(_reduction, ["ReduceSum", "ReduceMax", "ReduceMin"])

    def signed(self, x: Symbolic) -> Symbolic:
        return x

    def ordered(self, x: Symbolic) -> Symbolic:
        return x

    def alike(self, *operands: Operand) -> list[Symbolic]:
        if all(np.result_type(getattr(each, "dtype", each)).kind in "iu" for each in operands):
            return list(map(self.asarray, operands))
        return super().alike(*operands)

    def astype(self, x: Symbolic, dtype: Any) -> Symbolic:
        if x.dtype != bool and np.dtype(dtype) == bool:
            return x != 0
        if type_code(x.dtype) == type_code(dtype):
            return replace(x, dtype=np.dtype(dtype))
        return self.node("Cast", [x], x.shape, dtype, to=type_code(dtype))

    def maximum(self, x: Operand, y: Operand) -> Symbolic:
        return self.elementwise("Max", *self.alike(x, y))

    def minimum(self, x: Operand, y: Operand) -> Symbolic:
        return self.elementwise("Min", *self.alike(x, y))

    def log1p(self, x: Symbolic) -> Symbolic:
        return self.elementwise("Log1p", x)

    def mean(self, x: Symbolic, axis: Axes, keepdims: bool = False) -> Symbolic:
        return self.sum(x, axis, keepdims) / float(math.prod(x.shape[at] for at in np.ravel(axis)))

    def cumsum(self, x: Symbolic, axis: int) -> Symbolic:
        return self.node("CumSum", [x], x.shape, x.dtype, axis=axis)

    def top_positions(self, x: Symbolic, k: int) -> Symbolic:
        return self.node("TopPositions", [x], (*x.shape[:-1], k), np.int64, k=k)

    def argmax(self, x: Symbolic, axis: int, keepdims: bool = False) -> Symbolic:
        others = [at for at in range(x.ndim) if at != axis % x.ndim]
        shape = [size if at in others else 1 for at, size in enumerate(x.shape) if keepdims or at in others]
        return self.top_positions(x.transpose(*others, axis % x.ndim), 1).reshape(shape)

    def _packed(self, x: Symbolic) -> Symbolic:
        return self.node("Pack", [x], x.shape, x.dtype)

    def matmul(self, x: Symbolic, y: Symbolic, bias: Symbolic | None = None, relu: bool = False) -> Symbolic:
        shape = (*broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1])
        inputs, columns = [x, self._packed(y)], y.shape[-1]
        if varies(columns):
            inputs, columns = [*inputs, y], -1
        elif bias is not None:
            inputs.append(self.concatenate([bias, self.zeros([-columns % _WIDEST_VECTOR], bias.dtype)], 0))
        return self.node("MatMul", inputs, shape, x.dtype, relu=relu, columns=columns)

    def getitem(self, x: Symbolic, key: Any) -> Symbolic:
        return self.take(x, key) if isinstance(key, Symbolic) else super().getitem(x, key)


class NativeBackend(SymbolicBackend):
    """Evaluates ops as the native scorer's nodes. It checks the values of the ops that are `checked`."""

    checked: set[str]

    def count(self, x: Array, type: TensorType) -> Array:
        return self.xp.sizes(x.shape[:1]).reshape(())

    def _segments_reduced(self, kind: str, x: Array, owners: Array, count: int) -> Array:
        return self.xp.node(kind, [x, owners, self.xp.sizes([count])], (count, *x.shape[1:]), x.dtype)

    def segment_sum(self, x: Array, owners: Array, count: int) -> Array:
        return self._segments_reduced("SegmentSum", x, owners, count)

    def segment_max(self, x: Array, owners: Array, count: int) -> Array:
        return self._segments_reduced("SegmentMax", x, owners, count)

    def erf(self, x: Array) -> Array:
        return self.xp.elementwise("Erf", x)

    def softmax(self, x: Array, axis: int) -> Array:
        weights = self.xp.exp(x - x.max(axis, keepdims=True))
        return weights / weights.sum(axis, keepdims=True)

    def top_positions(self, x: Array, k: int) -> Array:
        return self.xp.top_positions(x, k)

    def call_exported(self, name: str, code: bytes, inputs: Sequence[Array]) -> list[Array]:
        raise Inexpressible(f"the JAX function {name!r}")

    def scan(self, step: ScanStep, state: Any, inputs: Sequence[Any], reverse: bool) -> tuple[Any, Array]:
        """Unrolls the loop."""
        outputs: list[Array] = [None] * len(inputs[0])
        for at in range(len(outputs))[:: -1 if reverse else 1]:
            state, output = step(state, tuple(each[at] for each in inputs))
            outputs[at] = output[None]
        return state, self.xp.concatenate(outputs, 0)

    def check(self, test: Callable[[], Array], x: Array, rule: str) -> None:
        type = self.input_types[0]
        if self.op.output in self.checked and type.batched:
            offsets = [self.segments(type).offsets] if type.sequence else []
            texts = [f"{self.op.inputs[0]!r} holds ", f", but {rule}"]
            self.xp.node("Check", [test(), x, *offsets], (), bool, offsets=2 if offsets else -1, texts=texts)
