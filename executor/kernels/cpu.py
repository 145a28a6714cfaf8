"""The kernels of the native core, called through XLA's foreign function interface."""

import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from slotgraph.executor import native
from slotgraph.executor.kernels import (
    Bags,
    DenseUpdate,
    Layer,
    PartUpdate,
    RowGradients,
    RowTerms,
    RuleAtStep,
)
from slotgraph.executor.kernels.cpu_layers import (
    LEAST_MOMENTS,
    LEAST_SIZE,
    floats,
    native_attention,
    native_layer,
    native_moments,
    or_empty,
)
from slotgraph.executor.kernels.cpu_ops import NativeOps
from slotgraph.executor.kernels.xla import XlaKernels
from slotgraph.graph.ir import Graph, Op
from slotgraph.graph.layout.halving import Halving
from slotgraph.graph.smoothing import Smoothing
from slotgraph.graph.types import TensorType

# The sizes of the arrays in the core's PartUpdate and Scalars.
_SLOTS, _COEFFICIENTS = 2, 6


@functools.cache
def register_kernels() -> bool:
    """Registers the native kernels, and returns whether this JAX accepts them.

    JAX may refuse them only at their first use, so one is compiled as a test.
    """
    core: Any = native.core()
    try:
        for name, handler in core.ffi_handlers.items():
            jax.ffi.register_ffi_target(name, handler, platform="cpu")
        here = jax.sharding.make_single_device_sharding(jax.local_devices(backend="cpu")[0])
        jax.jit(lambda: NativeKernels().reserve((1, 1)), out_shardings=here).lower().compile()
    except (RuntimeError, ValueError, TypeError) as error:
        logging.getLogger("slotgraph").warning(
            f"JAX {jax.__version__} refuses slotgraph's native kernels, so steps run several times slower, "
            f"on plain XLA: {error}"
        )
        return False
    return True


def _lookups(
    pulls: Sequence[tuple[Bags, Sequence[Array | None]]], widths: Sequence[int]
) -> tuple[list[Array], dict[str, Any]]:
    """Returns the operands and attributes that describe these lookups to a kernel."""
    operands = [or_empty(array) for bags, cotangents in pulls for array in (*bags[:3], *cotangents)]
    return operands, {"widths": np.array(widths, np.int64), "lookups": np.int64(len(pulls))}


def _padded(values: Sequence[Any], size: int) -> list[Any]:
    return [*values, *[0] * (size - len(values))]


def _scalars(rules: Sequence[RuleAtStep]) -> Array:
    rows = [[how.gradient_scale, how.l2, *_padded(how.coefficients, _COEFFICIENTS)] for how in rules]
    return jnp.array(rows, jnp.float32)


def _catching_up(parts: Sequence[PartUpdate]) -> tuple[Array, dict[str, np.ndarray]]:
    """Returns the push kernel's operand and attributes for the parts with lazy decay or averaging."""
    nows, columns, rates = [], [], []
    for part in parts:
        if part.catch_up:
            smoothing, now, stamp_column, average_column = part.catch_up
            nows.append(now)
            columns += [part.column, part.width, stamp_column, average_column or 0]
            rates += [smoothing.momentum, smoothing.table_decay]
    attributes = {"lazy_parts": np.array(columns, np.int64), "rates": np.array(rates, np.float64)}
    return jnp.array(nows, jnp.int32), attributes


class NativeKernels:
    """The C++ kernels, for a CPU. Checkpoints record this class's name."""

    accelerated = False

    def __init__(self) -> None:
        core: Any = native.core()
        self._rules = core.update_rules
        self._has_rounded_products = core.has_rounded_products
        self._dense_ops = NativeOps()

    def stored(self, x: Array) -> Array:
        return jax.lax.optimization_barrier(x)

    def reserve(self, shape: tuple[int, int]) -> Array:
        return jax.ffi.ffi_call("slotgraph_reserve", floats(*shape))()

    def unpack(self, packed: Array, at: Array, starts: Sequence[int], shapes: Sequence[Any]) -> list[Array]:
        call = jax.ffi.ffi_call("slotgraph_unpack", shapes)
        return list(call(packed, at, starts=np.array(starts, np.int64)))

    def publish(self, packed: Array, starts: Sequence[int], values: Sequence[Array]) -> Array:
        """Copies values into the host's `packed` at `starts`, and wakes the host. Returns the first value."""
        flag = jax.ShapeDtypeStruct((), bool)
        call = jax.ffi.ffi_call("slotgraph_publish", flag, input_output_aliases={1: 0})
        return call(packed, *values, starts=np.array(starts, np.int64))

    def pull(
        self,
        table: Array,
        bags: Bags,
        count: Array,
        columns: Sequence[int],
        shapes: Sequence[tuple[int, ...]],
    ) -> list[Array]:
        call = jax.ffi.ffi_call("slotgraph_pull", [floats(*shape) for shape in shapes])
        operands = table, bags.rows, bags.offsets, or_empty(bags.weights), count
        return list(call(*operands, columns=np.array(columns, np.int64)))

    def decays(self, table: Array, rows: Array, stamp_column: int, smoothing: Smoothing, now: Array) -> Array:
        call = jax.ffi.ffi_call("slotgraph_decays", floats(len(rows)))
        rates = np.array([smoothing.momentum, smoothing.table_decay], np.float64)
        return call(table, rows, now, stamp_column=np.int64(stamp_column), rates=rates)

    def row_gradients(self, terms: RowTerms, *, squared: bool = True) -> tuple[Array, Array]:
        shapes = [floats(terms.capacity, sum(terms.widths)), floats(len(terms.widths) * squared)]
        operands, attributes = _lookups(terms.pulls, terms.widths)
        call = jax.ffi.ffi_call("slotgraph_row_gradients", shapes)
        gradients, squares = call(terms.unique_rows, *operands, **attributes)
        return gradients, squares

    def gradients_to_push(self, terms: RowTerms) -> RowGradients:
        operands, attributes = _lookups(terms.pulls, terms.widths)
        call = jax.ffi.ffi_call("slotgraph_check_row_gradients", floats(len(terms.widths)))
        return RowGradients(terms, call(terms.unique_rows, *operands, **attributes))

    def push(
        self,
        table: Array,
        unique_rows: Array,
        count: Array,
        gradients: Array | RowTerms,
        parts: Sequence[PartUpdate],
        reads: Sequence[Array],
    ) -> Array:
        if any(part.how.rule.name not in self._rules for part in parts):
            return XlaKernels().push(table, unique_rows, count, gradients, parts, reads)
        numbers: list[int] = []
        for how, column, width, gradient_column, slots, _ in parts:
            numbers += [self._rules[how.rule.name], column, width, gradient_column, *_padded(slots, _SLOTS)]
        scalars = _scalars([part.how for part in parts])
        if isinstance(gradients, RowTerms):
            given, (operands, attributes) = None, _lookups(gradients.pulls, gradients.widths)
        else:
            given, (operands, attributes) = gradients, _lookups([], gradients.shape[1:])
        call = jax.ffi.ffi_call("slotgraph_push", floats(*table.shape), input_output_aliases={0: 0})
        attributes["parts"] = np.array(numbers, np.int64)
        nows, lazy = _catching_up(parts)
        return call(
            table, unique_rows, count, or_empty(given), scalars, nows, *operands, *reads, **attributes, **lazy
        )

    def widen(self, table: Array, rows: Array, count: Array, halving: Halving) -> Array:
        call = jax.ffi.ffi_call("slotgraph_widen", floats(len(rows), halving.width))
        return call(table, rows, count, exact=np.array(halving.exact, np.int64))

    def narrow(
        self, table: Array, rows: Array, count: Array, values: Array, step: Array, halving: Halving
    ) -> Array:
        call = jax.ffi.ffi_call("slotgraph_narrow", floats(*table.shape), input_output_aliases={0: 0})
        return call(table, rows, count, values, step, exact=np.array(halving.exact, np.int64))

    def fused(self, ops: Sequence[Op], graph: Graph) -> Sequence[Op]:
        return self._dense_ops.fused(ops, graph)

    def evaluate(
        self, op: Op, types: Mapping[str, TensorType], operands: Sequence[Array], count: Array | None
    ) -> list[Array] | None:
        return self._dense_ops.evaluate(op, types, operands, count)

    def layer(self, layer: Layer, count: Array) -> Array | None:
        can_run = len(layer.weight) >= LEAST_SIZE and (not layer.rounds or self._has_rounded_products())
        return native_layer(layer, count) if can_run else None

    def take_items(self, x: Array, positions: Array) -> Array:
        return jax.ffi.ffi_call("slotgraph_take_items", floats(len(positions), x.shape[1]))(x, positions)

    def combine_items(self, x: Array, positions: Array, count: int, *, largest: bool) -> Array:
        call = jax.ffi.ffi_call("slotgraph_combine_items", floats(count, x.shape[1]))
        return call(x, positions, largest=largest)

    def moments(self, x: Array) -> tuple[Array, Array] | None:
        return native_moments(x)[:2] if x.shape[-1] >= LEAST_MOMENTS else None

    def attend(self, *operands: Array) -> tuple[Array, Array]:
        rows, width = operands[0].shape
        totals, means = jax.ffi.ffi_call("slotgraph_attend", [floats(rows, 1), floats(rows, width)])(
            *operands
        )
        return totals, means

    def attention(self, query: Array, key: Array, value: Array, offsets: Array, window: int) -> Array:
        return native_attention(query, key, value, offsets, window)

    def sums_of_squares(self, arrays: Sequence[Array]) -> Sequence[Array]:
        call = jax.ffi.ffi_call("slotgraph_sums_of_squares", floats(len(arrays)))
        return list(call(*arrays)) if arrays else []

    def update_dense(self, updates: Sequence[DenseUpdate], all_finite: Array) -> list[Array]:
        if not updates or any(update.how.rule.name not in self._rules for update in updates):
            return XlaKernels().update_dense(updates, all_finite)
        state = [array for update in updates for array in update.state]
        scalars = _scalars([update.how for update in updates])
        others = [all_finite, scalars, *(update.gradient for update in updates)]
        shapes = [floats(*array.shape) for array in state]
        aliases = {len(others) + at: at for at in range(len(state))}
        call = jax.ffi.ffi_call("slotgraph_update_dense", shapes, input_output_aliases=aliases)
        rules = np.array([self._rules[update.how.rule.name] for update in updates], np.int64)
        momenta = np.array([update.momentum for update in updates], np.float64)
        return list(call(*others, *state, rules=rules, momenta=momenta))
