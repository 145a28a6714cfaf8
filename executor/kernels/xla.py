"""The kernels in plain XLA: what accelerators run, and what the native kernels are tested against."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from slotgraph.executor.kernels import Bags, DenseUpdate, PartUpdate, RowGradients, RowTerms, RuleAtStep
from slotgraph.executor.kernels.attending import xla_attend
from slotgraph.executor.kernels.segments import sums_by_position
from slotgraph.graph.ir import Graph, Op
from slotgraph.graph.smoothing import Smoothing, stamp_of, steps_since
from slotgraph.graph.types import TensorType


def _bag_of_each_id(bags: Bags) -> Array:
    """Padding gets the number after the last bag's."""
    return jnp.zeros(len(bags.rows), jnp.int32).at[bags.offsets[1:]].add(1, mode="drop").cumsum()


def _weighted(vectors: Array, bags: Bags) -> Array:
    return vectors if bags.weights is None else vectors * bags.weights[:, None]


def _updated(how: RuleAtStep, gradient: Array, weight: Array, *slots: Array) -> tuple[Array, ...]:
    gradient = how.gradient_scale * gradient + how.l2 * weight
    return how.rule.update(jnp, how.coefficients, weight, gradient, *slots)


def _caught_up(rows: Array, part: PartUpdate) -> Array:
    if part.catch_up is None:
        return rows
    smoothing, now, stamp_column, average_column = part.catch_up
    steps, own = steps_since(rows[:, stamp_column, None], now), slice(part.column, part.column + part.width)
    if average_column is not None:
        average = slice(average_column, average_column + part.width)
        rows = rows.at[:, average].set(smoothing.averaged(jnp, steps, rows[:, own], rows[:, average]))
    return (
        rows.at[:, own]
        .set(smoothing.decayed(jnp, steps, rows[:, own]))
        .at[:, stamp_column]
        .set(stamp_of(now))
    )


def _updated_dense(update: DenseUpdate) -> tuple[Array, ...]:
    how, gradient, state, momentum = update
    if not momentum:
        return _updated(how, gradient, *state)
    return *_updated(how, gradient, *state[:-1]), state[-1] + (1 - momentum) * (state[0] - state[-1])


class XlaKernels:
    """The kernels in plain JAX, for any device. Checkpoints record this class's name."""

    def __init__(self, *, accelerated: bool = False) -> None:
        self.accelerated = accelerated

    def reserve(self, shape: tuple[int, int]) -> Array:
        return jnp.zeros(shape, jnp.float32)

    def unpack(self, packed: Array, at: Array, starts: Sequence[int], shapes: Sequence[Any]) -> list[Array]:
        words, each = packed[at], zip(starts, shapes, strict=True)
        return [words[start:][: like.size].view(like.dtype).reshape(like.shape) for start, like in each]

    def pull(
        self,
        table: Array,
        bags: Bags,
        count: Array,
        columns: Sequence[int],
        shapes: Sequence[tuple[int, ...]],
    ) -> list[Array]:
        first, span = columns[0], columns[-1] + shapes[-1][-1] - columns[0]
        read = jax.vmap(lambda row: jax.lax.dynamic_slice(table, (row, jnp.int32(first)), (1, span))[0])
        vectors = read(bags.rows)
        pooled = jax.ops.segment_sum(
            _weighted(vectors, bags), _bag_of_each_id(bags), len(bags.offsets) - 1, indices_are_sorted=True
        ).reshape(*shapes[0][:2], span)
        pooled = jnp.where(jnp.arange(len(pooled))[:, None, None] < count, pooled, pooled[:1])
        each = zip(columns, shapes, strict=True)
        return [pooled[..., column - first :][..., : shape[-1]] for column, shape in each]

    def decays(self, table: Array, rows: Array, stamp_column: int, smoothing: Smoothing, now: Array) -> Array:
        return smoothing.decayed(jnp, steps_since(table.at[rows, stamp_column].get(mode="clip"), now), 1.0)

    def row_gradients(self, terms: RowTerms) -> tuple[Array, Array]:
        pulls, _, capacity, widths = terms
        parts = [jnp.zeros((capacity, width), jnp.float32) for width in widths]
        for bags, cotangents in pulls:
            owners = _bag_of_each_id(bags)
            for at, cotangent in enumerate(cotangents):
                if cotangent is not None:
                    vectors = cotangent.reshape(-1, widths[at]).at[owners].get(mode="fill", fill_value=0)
                    parts[at] = parts[at].at[bags.rows].add(_weighted(vectors, bags))
        return jnp.concatenate(parts, 1), jnp.stack([jnp.vdot(part, part) for part in parts])

    def gradients_to_push(self, terms: RowTerms) -> RowGradients:
        return RowGradients(*self.row_gradients(terms))

    def push(
        self,
        table: Array,
        unique_rows: Array,
        count: Array,
        gradients: Array | RowTerms,
        parts: Sequence[PartUpdate],
        reads: Sequence[Array],
    ) -> Array:
        if isinstance(gradients, RowTerms):
            gradients, _ = self.row_gradients(gradients)
        # XLA copies the table unless the update depends on every read of it. Rows are always finite.
        for read in reads:
            count = jnp.where(jnp.isfinite(read).any(), count, 0)
        rows = table.at[unique_rows].get(mode="clip")
        for part in parts:
            rows = _caught_up(rows, part)
            widths = [part.width, *(1 if slot.per_row else part.width for slot in part.how.rule.slots)]
            columns = (part.column, *part.slot_columns)
            spans = [slice(at, at + width) for at, width in zip(columns, widths, strict=True)]
            gradient = gradients[:, part.gradient_column : part.gradient_column + part.width]
            updated = _updated(part.how, gradient, *(rows[:, span] for span in spans))
            for span, values in zip(spans, updated, strict=True):
                rows = rows.at[:, span].set(values)
        real = jnp.where(jnp.arange(len(unique_rows)) < count, unique_rows, len(table))
        return table.at[real].set(rows, mode="drop")

    def fused(self, ops: Sequence[Op], graph: Graph) -> Sequence[Op]:
        return ops

    def evaluate(
        self, op: Op, types: Mapping[str, TensorType], operands: Sequence[Array], count: Array | None
    ) -> None:
        return None

    def take_items(self, x: Array, positions: Array) -> Array:
        return x.at[positions].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    def combine_items(self, items: Array, positions: Array, count: int, *, largest: bool) -> Array:
        if self.accelerated and not largest:
            return sums_by_position(items, positions, count)
        return (jax.ops.segment_max if largest else jax.ops.segment_sum)(items, positions, count)

    def moments(self, x: Array) -> None:
        return None

    def attend(self, *operands: Array) -> tuple[Array, Array]:
        return xla_attend(*operands)

    def attention(self, query: Array, key: Array, value: Array, offsets: Array, window: int) -> None:
        return None

    def sums_of_squares(self, arrays: Sequence[Array]) -> Sequence[Array]:
        return [jnp.sum(array * array) for array in arrays]

    def update_dense(self, updates: Sequence[DenseUpdate], all_finite: Array) -> list[Array]:
        return [
            jnp.where(all_finite, new, old)
            for update in updates
            for new, old in zip(_updated_dense(update), update.state, strict=True)
        ]
