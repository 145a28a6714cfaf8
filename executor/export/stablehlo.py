"""An artifact's program as StableHLO, with a symbolic batch, 64-bit ids and no native kernel."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from slotgraph.executor.export.symbolic import FIRST_STAND_IN, Symbolic, SymbolicBackend, varies
from slotgraph.executor.export.tables import SCALES, stored_dtype
from slotgraph.executor.system import exported_functions
from slotgraph.executor.system.jax_private import exporting_in_linear_time, without_tracebacks
from slotgraph.executor.tables.bookkeeping import IDS
from slotgraph.graph.backend import Array, ScanStep, Segments, along_rows
from slotgraph.graph.ir import Graph, Op
from slotgraph.graph.types import TensorType

_BEYOND_NUMPY: dict[str, Any] = {"getitem": operator.getitem, "sigmoid": jax.nn.sigmoid}
Arrays = Mapping[str, Any]


class _Namespace:
    """Provides jax.numpy's functions on `Symbolic` arrays."""

    inf = np.inf

    def __init__(self) -> None:
        self._stand_ins: dict[Any, int] = {}

    def wrapped(self, tree: Any) -> Any:
        def wrap(array: Any) -> Symbolic:
            shape = tuple(
                size
                if isinstance(size, int)
                else self._stand_ins.setdefault(size, FIRST_STAND_IN + len(self._stand_ins))
                for size in array.shape
            )
            return Symbolic(self, array, shape, array.dtype)

        return jax.tree.map(wrap, tree)

    def unwrapped(self, tree: Any) -> Any:
        def unwrap(leaf: Any) -> Any:
            if isinstance(leaf, Symbolic):
                return leaf.handle
            return list(self._stand_ins)[leaf - FIRST_STAND_IN] if varies(leaf) else leaf

        return jax.tree.map(unwrap, tree)

    def call(self, function: Callable[..., Any], *operands: Any, **options: Any) -> Any:
        return self.wrapped(function(*self.unwrapped(operands), **options))

    def not_equal(self, x: Symbolic, y: Any) -> Symbolic:
        """Compares as arrays, since a large padding id could be mistaken for a stand-in size."""
        return ~self.equal(x, np.asarray(y, x.dtype) if isinstance(y, int) else y)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = _BEYOND_NUMPY.get(name) or getattr(jnp, name)
        return lambda *operands, **options: self.call(function, *operands, **options)


class _Backend(SymbolicBackend):
    """Evaluates ops with JAX on symbolic shapes.

    A symbolic size is at least 1, so a slot may have items past its last offset, which are ignored.
    """

    def count(self, x: Array, type: TensorType) -> Array:
        return self.xp.asarray(len(x)) if type.sequence is None else self.segments(type).offsets[-1]

    def masked(self, x: Array, type: TensorType, fill: Any) -> Array:
        return self.xp.where(along_rows(self.xp.arange(len(x)) < self.count(x, type), x), x, fill)

    def segment_sum(self, x: Array, owners: Array, count: int) -> Array:
        return self.xp.call(jax.ops.segment_sum, x, owners, count)

    def segment_max(self, x: Array, owners: Array, count: int) -> Array:
        return self.xp.call(jax.ops.segment_max, x, owners, count)

    def split(self, x: Array, sizes: Sequence[int], axis: int) -> list[Array]:
        return list(self.xp.call(jax.lax.split, x, sizes, axis % x.ndim))

    def erf(self, x: Array) -> Array:
        return self.xp.call(jax.lax.erf, x)

    def top_positions(self, x: Array, k: int) -> Array:
        return self.xp.call(jax.lax.top_k, x, k)[1]

    def call_exported(self, name: str, code: bytes, inputs: Sequence[Array]) -> list[Array]:
        return list(self.xp.call(exported_functions.call, name, code, *inputs))

    def scan(self, step: ScanStep, state: Any, inputs: Sequence[Any], reverse: bool) -> tuple[Any, Array]:
        def body(*arguments: Any) -> Any:
            return self.xp.unwrapped(step(*self.xp.wrapped(arguments)))

        return self.xp.call(jax.lax.scan, body, state, inputs, reverse=reverse)


def _segments(offsets: jax.Array, items: Any) -> Segments:
    ends = jnp.zeros(items, jnp.int32).at[offsets[1:]].add(1, mode="drop")
    return Segments(offsets, jnp.minimum(jnp.cumsum(ends), offsets.shape[0] - 2))


def _rows_input(graph: Graph, embedding: Op) -> str | None:
    """Returns the name of the input that gives the rows of a feed's ids in a growing table.

    It is None for a fixed table, and for computed ids, which the program looks up itself.
    """
    table, ids = embedding.inputs
    return (
        f"{ids}@rows({table})" if graph.types[table].keyed and graph.producers[ids].kind == "feed" else None
    )


@partial(jax.jit, static_argnums=2)  # so that tables of one shape share a function
def _take(array: jax.Array, rows: jax.Array, missing: float) -> jax.Array:
    numbers = jax.lax.GatherDimensionNumbers((rows.ndim,), (0,), (0,))
    rows = jax.lax.expand_dims(rows, [rows.ndim])
    found = jax.lax.gather(array, rows, numbers, (1, array.shape[1]), mode="promise_in_bounds")
    inside = jax.lax.lt(rows.astype(np.uint64), np.uint64(array.shape[0]))
    return jnp.where(inside, found.astype(np.float32), missing)


class _Table:
    """One embedding's view of its table. An id outside a fixed table gives NaN, never another id's row."""

    def __init__(self, graph: Graph, embedding: Op, weights: Arrays, inputs: Arrays) -> None:
        self._name, self._weights = embedding.inputs[0], weights
        self._keyed = graph.types[self._name].keyed
        self._rows = inputs.get(_rows_input(graph, embedding) or "")

    def __getitem__(self, ids: Symbolic) -> Symbolic:
        name, weights, rows = self._name, self._weights, ids.handle if self._rows is None else self._rows
        if not weights[name].shape[0]:
            return ids.xp.zeros((*ids.shape, weights[name].shape[1]), np.float32)
        if self._keyed and self._rows is None:
            known, wanted = weights[name + IDS], rows.astype(np.uint64)
            places = jnp.minimum(jnp.searchsorted(known, wanted), known.shape[0] - 1)
            rows = jnp.where(known[places] == wanted, places, -1)
        vectors = _take(weights[name], rows, 0 if self._keyed else np.nan)
        return ids.xp.wrapped(
            vectors * _take(weights[name + SCALES], rows, 0) if name + SCALES in weights else vectors
        )


def _compute(graph: Graph, weights: Arrays, inputs: Arrays) -> dict[str, jax.Array]:
    xp, feeds = _Namespace(), graph.of_kind("feed")
    segments = {
        op.output: xp.wrapped(_segments(inputs[f"{op.output}@offsets"], inputs[op.output].shape[0]))
        for op in feeds
        if op.type.sequence == op.output
    }
    backend, values = _Backend(xp, segments), xp.wrapped({**weights, **inputs})
    for op in graph.ops:
        if op.kind == "embedding":
            values[op.inputs[0]] = _Table(graph, op, weights, inputs)
        if op.output not in values:
            values |= backend.evaluate(op, graph.types, values)
    return {name: values[name].handle.astype(graph.types[name].dtype) for name in graph.results}


def _weights(graph: Graph, sizes: Mapping[str, int], precision: str) -> dict[str, jax.ShapeDtypeStruct]:
    shapes: dict[str, Any] = {
        op.output: (op.type.shape, "float32") for op in graph.of_kind("parameter", "state")
    }
    for op in graph.of_kind("embedding"):
        table, type = op.inputs[0], graph.types[op.inputs[0]]
        dtype = stored_dtype(precision, type.shape[1])
        shapes[table] = (sizes[table], type.shape[1]), dtype
        if dtype == np.int8:
            shapes[table + SCALES] = (sizes[table], 1), "float32"
        if type.keyed and not _rows_input(graph, op):
            shapes[table + IDS] = (sizes[table],), "uint64"
    return {name: jax.ShapeDtypeStruct(*each) for name, each in shapes.items()}


def export(graph: Graph, sizes: Mapping[str, int], precision: str) -> tuple[bytes, dict[str, Any]]:
    """Returns the serialised function `(weights, inputs) -> outputs`, and its arguments for the manifest.

    `sizes` has the number of rows of each table.
    """
    slots = [op.output for op in graph.of_kind("feed") if op.type.sequence == op.output]
    batch, *items = jax.export.symbolic_shape(
        ", ".join(["batch", *(f"items{at}" for at in range(len(slots)))])
    )
    lengths: dict[str | None, Any] = {None: batch}
    lengths.update(zip(slots, items, strict=True))

    def shaped(type: TensorType, dtype: str) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((lengths[type.sequence], *type.item_shape), dtype)

    rows = {name: op.inputs for op in graph.of_kind("embedding") if (name := _rows_input(graph, op))}
    with (
        jax.enable_x64(True),
        without_tracebacks(),
        exporting_in_linear_time(),
        jax.default_matmul_precision("highest"),
    ):
        weights = _weights(graph, sizes, precision)
        inputs = {op.output: shaped(op.type, op.type.dtype) for op in graph.of_kind("feed")}
        inputs |= {f"{slot}@offsets": jax.ShapeDtypeStruct((batch + 1,), "int64") for slot in slots}
        inputs |= {name: shaped(graph.types[ids], "int64") for name, (_, ids) in rows.items()}
        function = jax.jit(lambda weights, inputs: _compute(graph, weights, inputs), keep_unused=True)
        serialized = jax.export.export(function, platforms=exported_functions.PLATFORMS)(
            weights, inputs
        ).serialize()
    return bytes(serialized), {
        "weights": list(weights),
        "inputs": list(inputs),
        "rows": {name: {"feed": ids, "ids": table + IDS} for name, (table, ids) in rows.items()},
    }
