"""Evaluates ops under JAX, on padded arrays."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from slotgraph.executor.kernels import Kernels, Layer, Repeats, attending, items
from slotgraph.executor.kernels.bfloat16_layers import bfloat16_layer, is_worth_rounding
from slotgraph.executor.system import exported_functions
from slotgraph.graph.backend import Array, Backend, ScanStep, Segments, along_rows
from slotgraph.graph.ir import Op
from slotgraph.graph.plans.buffers import DEVICE_DTYPES
from slotgraph.graph.plans.step import axis_of
from slotgraph.graph.source import fail
from slotgraph.graph.types import TensorType

# A split's gradient is a concatenation, and XLA doesn't vectorise what it fuses into one. Slices' gradients
# are vectorised, but each is as large as the whole.
_FEW_PIECES = 4


def fits_device(values: np.ndarray) -> np.ndarray:
    limits = np.iinfo(np.int32)
    return (values >= limits.min) & (values <= limits.max)


@jax.custom_vjp
def _with_gradient(x: Array, gradient: Array) -> Array:
    return x


_with_gradient.defvjp(lambda x, gradient: (x, gradient), lambda gradient, cotangent: (gradient, None))


class JaxBackend(Backend):
    """Evaluates ops under JAX. Padding is masked out of whatever crosses rows, so its cotangents are zero.

    Padding also repeats the first row, since a zero cotangent times an infinite slope would still be NaN.
    """

    xp = jnp

    def __init__(
        self,
        segments: Mapping[str, Segments],
        counts: Mapping[str, Array],
        seed: int,
        kernels: Kernels | None = None,
        product_dtype: str = "float32",
    ) -> None:
        super().__init__(segments, seed=seed)
        self._counts, self._kernels, self._product_dtype = counts, kernels, product_dtype
        self.repeats: dict[str, Repeats] = {}  # of looked-up values, by name

    def evaluate(
        self, op: Op, types: Mapping[str, TensorType], values: Mapping[str, Array]
    ) -> dict[str, Array]:
        operands = {name: values[name] for name in op.inputs}
        # A slot with no items at all has no first row to repeat, so no gradient may leave its padding.
        if op.type.sequence is not None:
            has_items = self._counts[axis_of(op.type)] > 0
            for name, value in operands.items():
                if types[name].is_float and types[name].sequence is None:
                    operands[name] = jnp.where(has_items, value, jax.lax.stop_gradient(value))
        count = self._counts.get(axis_of(op.type)) if op.type.batched else None
        if op.kind == "layer" and (output := self._layer(op, operands, count)) is not None:
            return {op.output: output}
        if op.kind == "reshape" and op.inputs[0] in self.repeats and len(op.type.shape) == 2:
            self.repeats[op.output] = self.repeats[op.inputs[0]]
        own = self._kernels and self._kernels.evaluate(
            op, types, [operands[name] for name in op.inputs], count
        )
        return dict(zip(op.outputs, own, strict=True)) if own else super().evaluate(op, types, operands)

    def _layer(self, op: Op, operands: Mapping[str, Array], count: Array | None) -> Array | None:
        own = len(op.inputs) - op.attrs.get("parts", 0)
        parts, weight = op.inputs[own:] or op.inputs[:1], operands[op.inputs[1]]
        layer = Layer(
            [operands[name] for name in parts],
            weight,
            operands[op.inputs[2]] if own == 3 else None,
            op.attrs["relu"],
            self._product_dtype == "bfloat16" and is_worth_rounding(weight),
            [self.repeats.get(name) if operands[name].ndim == 2 else None for name in parts],
        )
        output = self._kernels.layer(layer, count) if self._kernels and count is not None else None
        return bfloat16_layer(layer) if output is None and layer.rounds else output

    def dtype(self, name: str) -> Any:
        return np.dtype(DEVICE_DTYPES[name])

    def literal(self, value: np.ndarray) -> Array:
        if value.dtype.kind in "iu" and not fits_device(value).all():
            problem = "an integer beyond 32 bits can be combined with feeds, but not with computed values"
            fail(problem, self.op.source)
        return jnp.asarray(super().literal(value))

    def count(self, x: Array, type: TensorType) -> Array:
        return self._counts[axis_of(type)]

    def masked(self, x: Array, type: TensorType, fill: Any) -> Array:
        return jnp.where(along_rows(jnp.arange(len(x)) < self.count(x, type), x), x, fill)

    def mirrored(self, x: Array, type: TensorType) -> Array:
        return self.masked(x, type, jax.lax.stop_gradient(x[:1]))

    def items_at(self, x: Array, positions: Array, present: Array | None = None) -> Array:
        if self._kernels and x.dtype == jnp.float32 and x.size:
            return items.take_items(
                self._kernels, x, positions if present is None else jnp.where(present, positions, -1)
            )
        return super().items_at(x, positions, present)

    def segment_sum(self, x: Array, owners: Array, count: int) -> Array:
        if self._kernels and x.size:
            return items.combine_items(self._kernels, x, owners, count, largest=False)
        return jax.ops.segment_sum(x, owners, count)

    def segment_max(self, x: Array, owners: Array, count: int) -> Array:
        if self._kernels and x.size:
            return items.combine_items(self._kernels, x, owners, count, largest=True)
        return jax.ops.segment_max(x, owners, count)

    def split(self, x: Array, sizes: Sequence[int], axis: int) -> list[Array]:
        if len(sizes) > _FEW_PIECES:
            return list(jax.lax.split(x, sizes, axis % x.ndim))
        edges = pairwise(accumulate(sizes, initial=0))
        return [jax.lax.slice_in_dim(x, start, stop, axis=axis % x.ndim) for start, stop in edges]

    def scan(self, step: ScanStep, state: Any, inputs: Sequence[Any], reverse: bool) -> tuple[Any, Array]:
        return jax.lax.scan(step, state, inputs, reverse=reverse)

    def moments(self, x: Array) -> tuple[Array, Array]:
        own = self._kernels.moments(x) if self._kernels else None
        return super().moments(x) if own is None else own

    def rivals(self, query: Array, ids: Array, candidates: Array, candidate_ids: Array, bias: Array) -> Array:
        attend = self._kernels.attend if self._kernels else attending.xla_attend
        return attending.rivals(
            attend, query, ids, self.count(query, self.op.type), candidates, candidate_ids, bias
        )

    def attention(self, query: Array, key: Array, value: Array, window: int) -> Array:
        offsets, owners = self.segments(self.op.type)
        own = self._kernels.attention(query, key, value, offsets, window) if self._kernels else None
        return attending.banded_attention(query, key, value, offsets[owners], window) if own is None else own

    def stored(self, x: Array) -> Array:
        return self._kernels.stored(x) if self._kernels else x

    def softplus(self, x: Array) -> Array:
        if self._kernels and x.shape[-1:] == (1,):  # XLA would not vectorise a single column
            return self.stored(super().softplus(self.stored(x.ravel()))).reshape(x.shape)
        return super().softplus(x)

    def sigmoid(self, x: Array) -> Array:
        return jax.nn.sigmoid(x)

    def erf(self, x: Array) -> Array:
        return jax.lax.erf(x)

    def top_positions(self, x: Array, k: int) -> Array:
        return jax.lax.top_k(jax.lax.stop_gradient(x), k)[1]

    def with_gradient(self, x: Array, gradient: Array) -> Array:
        return _with_gradient(x, jax.lax.stop_gradient(gradient))

    def call_exported(self, name: str, code: bytes, inputs: Sequence[Array]) -> list[Array]:
        return exported_functions.call(name, code, *inputs)

    def stop_gradient(self, x: Array) -> Array:
        return jax.lax.stop_gradient(x)

    def check(self, test: Callable[[], Array], x: Array, rule: str) -> None:
        """Does nothing, since a traced array has no values to check."""
