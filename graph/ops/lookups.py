"""Ops that read tables. Users add `embedding` ops; the passes turn them into fewer, wider `lookup` ops."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from slotgraph.graph.backend import Array, Backend
from slotgraph.graph.ir import Graph, Op
from slotgraph.graph.opdef import Role, declare, define, expect
from slotgraph.graph.ops.sequences import pool
from slotgraph.graph.specs import Spec
from slotgraph.graph.types import BATCH, TensorType

T = TypeVar("T")


def _embedding_type(table: TensorType, ids: TensorType, *, padding_idx: int | None) -> TensorType:
    expect(ids.is_integer, "ids must be int64 or uint64")
    expect(ids.batched or not table.keyed, "a growing table counts examples' ids, so they need a batch axis")
    rows = 2**64 if table.keyed else table.shape[0]
    expect(padding_idx is None or 0 <= padding_idx < rows, f"padding_idx {padding_idx} is not a row")
    shape = ids.shape[:-1] if ids.shape[-1:] == (1,) else ids.shape
    return TensorType((*shape, table.shape[1]), "float32", ids.sequence)


def _rows(table: Array, ids: Array, padding_idx: int | None) -> Array:
    return table[ids] if padding_idx is None else table[ids] * (ids != padding_idx)[..., None]


@define("embedding", _embedding_type)
def _embedding(backend: Backend, table: Array, ids: Array, *, padding_idx: int | None) -> Array:
    type = backend.op.type
    return _rows(table, ids, padding_idx).reshape(*ids.shape[: type.batched], *type.item_shape)


def describe_value(graph: Graph, name: str) -> str:
    """Returns a value's name for a message, with the feeds that it is computed from."""
    if graph.producers[name].kind == "feed":
        return repr(name)
    sources = graph.ancestors([name])
    feeds = ", ".join(repr(op.output) for op in graph.of_kind("feed") if op.output in sources)
    return f"{name!r} (computed from {feeds})"


def outside_table(graph: Graph, ids: str, table: str) -> str:
    """Returns the end of a message about an id that a fixed table lacks."""
    last = graph.types[table].shape[0] - 1
    return f" in {describe_value(graph, ids)} is outside the table {table!r}, whose ids are 0 to {last}"


MOST_CROSS_BITS = 24


def cross_multiplier(bits: int) -> int:
    """Returns the multiplier that hashes a feature cross.

    The golden ratio spreads runs of small ids evenly, so a large table has almost no collisions.
    """
    return int(2**bits * 0.6180339887) | 1


def crossed(ids: Sequence[Array], bits: int, xp: Any = np) -> Array:
    """Hashes a combination of ids to a row below 2**bits.

    Stored tables depend on this hash. The modulus is a power of two, so an overflow does not change the
    result.
    """
    row = ids[0]
    for each in ids[1:]:
        row = xp.remainder(row * cross_multiplier(bits) + each, 2**bits)
    return row


def _cross_type(*ids: TensorType, bits: int) -> TensorType:
    one_each = TensorType((BATCH, 1), "int64")
    expect(len(ids) > 1 and set(ids) == {one_each}, "it takes two or more slots of one int64 id")
    expect(1 <= bits <= MOST_CROSS_BITS, f"bits lies between 1 and {MOST_CROSS_BITS}, unlike {bits}")
    return one_each


@define("cross", _cross_type, differentiable=False)
def _cross(backend: Backend, *ids: Array, bits: int) -> Array:
    """Returns the row for a combination of ids, in a table of 2**bits rows."""
    return crossed(ids, bits, backend.xp)


def _count_clicks_type(table: TensorType, click: TensorType) -> tuple[()]:
    one_each = click.batched and click.sequence is None and click.item_size == 1
    expect(table.keyed and one_each and click.is_float, "a click is one number for each example")
    return ()


declare("count_clicks", _count_clicks_type, role=Role.EFFECT, for_test=lambda op: None)


def _tally_type(counts: TensorType, increments: TensorType) -> TensorType:
    expect(counts == increments, "the types differ")
    return counts


def _without_tally(op: Op) -> Op:
    return replace(op, kind="identity", inputs=op.inputs[:1])


@define("tally", _tally_type, role=Role.OPAQUE, for_test=_without_tally)
def _tally(backend: Backend, counts: Array, increments: Array) -> Array:
    """Returns `counts`, with a gradient such that an SGD step adds the increments to their table."""
    return backend.with_gradient(counts, backend.masked(-increments, backend.op.type, 0))


@dataclass(frozen=True, repr=False)
class Bag(Spec):
    """How one slot of a lookup is read: a vector for each id, or one pooled vector for each example."""

    pool: str | None = None
    padding_idx: int | None = None
    weighted: bool = False

    def __repr__(self) -> str:
        padding = "" if self.padding_idx is None else f" without {self.padding_idx}"
        return f"{'weighted ' * self.weighted}{self.pool or 'each'}{padding}"


class Slot(NamedTuple, Generic[T]):
    """One slot's share of a lookup's operands, as names, types or arrays."""

    bag: Bag
    tables: tuple[T, ...]
    ids: T
    weights: T | None

    @property
    def operands(self) -> tuple[T, ...]:
        return (*self.tables, self.ids, *([] if self.weights is None else [self.weights]))


def slots_of(operands: Sequence[T], bags: Sequence[Bag]) -> list[Slot[T]]:
    parts = (len(operands) - sum(bag.weighted for bag in bags)) // len(bags) - 1
    remaining = iter(operands)
    return [
        Slot(
            bag,
            tuple(next(remaining) for _ in range(parts)),
            next(remaining),
            next(remaining) if bag.weighted else None,
        )
        for bag in bags
    ]


def vectors_per_row(bag: Bag, ids: TensorType) -> int:
    return 1 if bag.pool else ids.item_size


def _lookup_type(*operands: TensorType, bags: tuple[Bag, ...]) -> list[TensorType]:
    slots = slots_of(operands, bags)
    layouts = {
        (
            tuple(table.shape[1] for table in slot.tables),
            None if slot.bag.pool else slot.ids.sequence,
            slot.ids.batched,
        )
        for slot in slots
    }
    expect(len(layouts) == 1, "its slots differ in their widths or in what their rows count")
    expect(all(slot.ids.is_integer for slot in slots), "ids must be int64 or uint64")
    widths, sequence, is_batched = layouts.pop()
    vectors = sum(vectors_per_row(slot.bag, slot.ids) for slot in slots)
    return [TensorType((BATCH if is_batched else 1, vectors, width), "float32", sequence) for width in widths]


def _read_slot(backend: Backend, slot: Slot[Array], part: int, type: TensorType) -> Array:
    shape = (len(slot.ids) if type.batched else 1, type.item_size)
    rows = _rows(slot.tables[part], slot.ids.reshape(shape), slot.bag.padding_idx)
    if slot.weights is not None:
        rows = rows * slot.weights.reshape(*shape, 1)
    if slot.bag.pool is None:
        return rows
    if type.sequence is not None:
        return pool(backend, rows, type, slot.bag.pool)
    return getattr(rows, slot.bag.pool)(1, keepdims=True)


@define("lookup", _lookup_type)
def _lookup(backend: Backend, *operands: Array, bags: tuple[Bag, ...]) -> list[Array]:
    """Returns one output, [rows, vectors, width], for each of the tables that a slot reads side by side.

    Ids without a batch axis make one row.
    """
    slots = list(zip(slots_of(operands, bags), slots_of(backend.input_types, bags), strict=True))
    return [
        backend.xp.concatenate([_read_slot(backend, slot, part, types.ids) for slot, types in slots], 1)
        for part in range(len(backend.op.outputs))
    ]
