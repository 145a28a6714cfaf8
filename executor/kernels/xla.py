"""The kernels in plain XLA: what accelerators run, and what the native kernels are tested against."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from slotgraph.executor.kernels import (
    Bags,
    DenseUpdate,
    Layer,
    PartUpdate,
    RowGradients,
    RowTerms,
    RuleAtStep,
    items,
)
from slotgraph.executor.kernels.attending import xla_attend
from slotgraph.executor.kernels.segments import runs_of, scattered, sums_of_runs
from slotgraph.graph.ir import Graph, Op
from slotgraph.graph.layout.halving import Halving
from slotgraph.graph.smoothing import Smoothing, stamp_of, steps_since
from slotgraph.graph.types import TensorType


def _bag_of_each_id(bags: Bags) -> Array:
    """Returns the number of each id's bag. Padding gets the number after the last bag's."""
    return jnp.zeros(len(bags.rows), jnp.int32).at[bags.offsets[1:]].add(1, mode="drop").cumsum()


def _weighted(vectors: Array, bags: Bags) -> Array:
    return vectors if bags.weights is None else vectors * bags.weights[:, None]


def _updated(how: RuleAtStep, gradient: Array, weight: Array, *slots: Array) -> tuple[Array, ...]:
    gradient = how.gradient_scale * gradient + how.l2 * weight
    return how.rule.update(jnp, how.coefficients, weight, gradient, *slots)


def gathered(table: Array, rows: Array, column: int | Array, width: int) -> Array:
    """Gathers some columns of these rows. Unlike a slice of a gather, XLA fuses this into its readers."""
    return jax.vmap(lambda row: jax.lax.dynamic_slice(table, (row, jnp.int32(column)), (1, width))[0])(rows)


def _with_rows(table: Array, unique_rows: Array, count: Array, values: Array) -> Array:
    """Writes `values` to the first `count` of these rows."""
    return scattered(table, unique_rows, values, jnp.arange(len(unique_rows)) < count)


def _updated_columns(
    read: Callable[[int, int], Array], gradient: Array, part: PartUpdate
) -> dict[int, Array]:
    """Returns one table's new weights and optimizer state, keyed by the first column of each."""
    weight, changed = read(part.column, part.width), {}
    if part.catch_up:
        smoothing, now, stamp_column, average_column = part.catch_up
        steps = steps_since(read(stamp_column, 1), now)
        if average_column is not None:
            changed[average_column] = smoothing.averaged(jnp, steps, weight, read(average_column, part.width))
        weight = smoothing.decayed(jnp, steps, weight)
        changed[stamp_column] = jnp.full_like(steps, stamp_of(now))
    slots = zip(part.slot_columns, part.how.rule.slots, strict=True)
    state = (read(column, 1 if slot.per_row else part.width) for column, slot in slots)
    updated = _updated(part.how, gradient, weight, *state)
    return changed | dict(zip((part.column, *part.slot_columns), updated, strict=True))


def _updated_dense(update: DenseUpdate) -> tuple[Array, ...]:
    how, gradient, state, momentum = update
    if not momentum:
        return _updated(how, gradient, *state)
    return *_updated(how, gradient, *state[:-1]), state[-1] + (1 - momentum) * (state[0] - state[-1])


class XlaKernels:
    """The kernels in plain JAX, for any device. Checkpoints record this class's name.

    On an accelerator, no sum goes through a scatter.
    """

    def __init__(self, *, accelerated: bool = False) -> None:
        self.accelerated = accelerated

    def stored(self, x: Array) -> Array:
        # On a CPU, a gather or a concatenation recomputes a fused operand for each value, without SIMD.
        return x if self.accelerated else jax.lax.optimization_barrier(x)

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
        pooled = []
        for column, shape in zip(columns, shapes, strict=True):
            vectors = _weighted(gathered(table, bags.rows, column, shape[-1]), bags)
            if not bags.is_one_id_each and self.accelerated:
                vectors = sums_of_runs(vectors, _bag_of_each_id(bags), len(bags.offsets) - 1)
            elif not bags.is_one_id_each:
                vectors = jax.ops.segment_sum(vectors, _bag_of_each_id(bags), len(bags.offsets) - 1)
            vectors = vectors[: shape[0] * shape[1]].reshape(shape)
            pooled.append(jnp.where(jnp.arange(shape[0])[:, None, None] < count, vectors, vectors[:1]))
        return pooled

    def decays(self, table: Array, rows: Array, stamp_column: int, smoothing: Smoothing, now: Array) -> Array:
        return smoothing.decayed(jnp, steps_since(table.at[rows, stamp_column].get(mode="clip"), now), 1.0)

    def _terms(self, bags: Bags, cotangents: Sequence[Array | None], widths: Sequence[int]) -> Array:
        """Returns what each id of a lookup adds to its row's gradient."""
        count = len(bags.offsets) - 1
        parts = zip(cotangents, widths, strict=True)
        vectors = jnp.hstack([jnp.zeros((count, n)) if x is None else x.reshape(count, n) for x, n in parts])
        if bags.is_one_id_each:
            return jnp.pad(vectors, ((0, len(bags.rows) - count), (0, 0)))
        return _weighted(self.take_items(vectors, _bag_of_each_id(bags)), bags)

    def row_gradients(self, terms: RowTerms, *, squared: bool = True) -> tuple[Array, Array]:
        pulls, _, capacity, widths, runs = terms
        vectors = jnp.concatenate([self._terms(bags, cotangents, widths) for bags, cotangents in pulls])
        if runs:
            sums = sums_of_runs(vectors[runs.order], runs.owners, capacity)
        else:
            positions = [jnp.where(bags.is_real(), bags.rows, capacity) for bags, _ in pulls]
            sums = self.combine_items(vectors, jnp.concatenate(positions), capacity, largest=False)
        squares = [jnp.vdot(part, part) for part in jax.lax.split(sums, widths, 1)] if squared else []
        return sums, jnp.array(squares, jnp.float32)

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
        for vectors in reads:
            count = jnp.where(jnp.isfinite(vectors).any(), count, 0)

        def read(column: int, width: int) -> Array:
            return self.stored(gathered(table, unique_rows, column, width))

        changed = dict[int, Array]()
        for part in parts:
            changed |= _updated_columns(read, gradients[:, part.gradient_column :][:, : part.width], part)
        pieces, column = [], 0
        while column < table.shape[1]:
            following = min((each for each in changed if each > column), default=table.shape[1])
            pieces.append(changed[column] if column in changed else read(column, following - column))
            column += pieces[-1].shape[1]
        rows = self.stored(jnp.concatenate(list(map(self.stored, pieces)), 1))
        return _with_rows(table, unique_rows, count, rows)

    def widen(self, table: Array, rows: Array, count: Array, halving: Halving) -> Array:
        return halving.widened(jnp, gathered(table, rows, 0, table.shape[1]))

    def narrow(
        self, table: Array, rows: Array, count: Array, values: Array, step: Array, halving: Halving
    ) -> Array:
        return _with_rows(table, rows, count, halving.narrowed(jnp, values, step))

    def fused(self, ops: Sequence[Op], graph: Graph) -> Sequence[Op]:
        return ops

    def layer(self, layer: Layer, count: Array) -> Array | None:
        return None

    def evaluate(
        self, op: Op, types: Mapping[str, TensorType], operands: Sequence[Array], count: Array | None
    ) -> list[Array] | None:
        # The gradients of these two ops would be scatters that add.
        if not (self.accelerated and op.kind in ("take", "take_along_axis") and op.type.is_float):
            return None
        (x, positions), axis = operands, op.attrs["axis"]
        positions = positions.clip(0, x.shape[axis] - 1)
        if op.kind == "take":
            taken = items.take_items(self, jnp.moveaxis(x, axis, 0), positions)
            return [jnp.moveaxis(taken, range(positions.ndim), range(axis, axis + positions.ndim))]
        places = jnp.take_along_axis(jnp.arange(x.size).reshape(x.shape), positions, axis)
        return [items.take_items(self, x.ravel(), places)]

    def take_items(self, x: Array, positions: Array) -> Array:
        return self.stored(x).at[positions].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    def combine_items(self, x: Array, positions: Array, count: int, *, largest: bool) -> Array:
        if self.accelerated and not largest:
            owners, order = runs_of(positions)
            return sums_of_runs(x[order], owners, count)
        return (jax.ops.segment_max if largest else jax.ops.segment_sum)(x, positions, count)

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
