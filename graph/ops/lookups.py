"""Reading tables. Users add `embedding` ops; the passes turn them into fewer, wider `lookup` ops."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from slotgraph.graph.analysis import feed_derived
from slotgraph.graph.backend import Array, Backend
from slotgraph.graph.growth import Entry, Growth, Retention
from slotgraph.graph.initializers import Uniform
from slotgraph.graph.opdef import Role, declare, define, expect
from slotgraph.graph.ops.losses import binary_label
from slotgraph.graph.ops.sequences import pool
from slotgraph.graph.ops.state import Attr, as_param_attr, layer_name, make_parameter
from slotgraph.graph.program import Program, apply, program_of, variables
from slotgraph.graph.source import fail
from slotgraph.graph.specs import Spec, plain
from slotgraph.graph.types import BATCH, TensorType
from slotgraph.graph.variable import Variable

T = TypeVar("T")
_SMALL = Uniform(-0.01, 0.01)


def _embedding_type(table: TensorType, ids: TensorType, *, padding_idx: int | None) -> TensorType:
    expect(ids.is_integer, "ids must be int64 or uint64")
    expect(ids.batched, "ids must have a batch axis")
    rows = 2**64 if table.keyed else table.shape[0]
    expect(padding_idx is None or 0 <= padding_idx < rows, f"padding_idx {padding_idx} is not a row")
    shape = ids.shape[:-1] if ids.shape[-1] == 1 else ids.shape
    return TensorType((*shape, table.shape[1]), "float32", ids.sequence)


def _rows(table: Array, ids: Array, padding_idx: int | None) -> Array:
    return table[ids] if padding_idx is None else table[ids] * (ids != padding_idx)[..., None]


@define("embedding", _embedding_type)
def _embedding(backend: Backend, table: Array, ids: Array, *, padding_idx: int | None) -> Array:
    return _rows(table, ids, padding_idx).reshape(len(ids), *backend.op.type.item_shape)


def embedding(
    input: Variable,
    size: Sequence[int],
    *,
    padding_idx: int | None = None,
    param_attr: Attr = None,
    name: str | None = None,
) -> Variable:
    """Look ids up in a table of `size=[rows, width]`. A last axis of size 1 in the ids is dropped.

    `padding_idx` (negative counts from the end) gives zeros and is never trained. Any other id outside
    the table is an error. Rows start uniform in ±0.01.
    """
    program = _program_of_ids("embedding", input)
    if not isinstance(size, Sequence) or len(size) != 2:
        fail(f"embedding: size is [rows, width], not {size!r}")
    name = layer_name(program, "embedding", name)
    table = make_parameter(program, "table", size, param_attr, f"{name}.w", _SMALL)
    if padding_idx is not None and -size[0] <= padding_idx < 0:
        padding_idx += size[0]
    return apply("embedding", table, input, padding_idx=padding_idx)


def _program_of_ids(layer: str, *operands: Variable) -> Program:
    program = program_of(*variables(layer, *operands))
    for operand in operands:
        if operand.op.kind != "feed" and operand.name not in feed_derived(program.graph):
            fail(
                f"{layer}: the values of {operand.name!r} depend on parameters or on other examples, "
                "but ids are mapped to rows before the step, from each example's feeds alone"
            )
    return program


def _count_clicks_type(table: TensorType, click: TensorType) -> tuple[()]:
    one_each = click.batched and click.sequence is None and click.item_size == 1
    expect(table.keyed and one_each and click.is_float, "a click is one number for each example")
    return ()


declare("count_clicks", _count_clicks_type, role=Role.EFFECT, for_test=lambda op: None)


def sparse_embedding(
    input: Variable,
    dim: int,
    *,
    padding_idx: int | None = None,
    entry: Entry = None,
    retention: Retention | None = None,
    click: Variable | None = None,
    param_attr: Attr = None,
    name: str | None = None,
) -> Variable:
    """Look ids up in a table with no vocabulary: any 64-bit id gets a row of its own when training meets it.

    An id without a row gives zeros. `entry` holds rare ids back, and `retention` says which rows are
    dropped, by how often they were shown and, if the label is given as `click`, clicked.
    """
    program = _program_of_ids("sparse_embedding", input, *([] if click is None else [click]))
    if not isinstance(plain(dim), int):
        fail(f"sparse_embedding: dim is the width of a row, not {dim!r}; the table needs no number of rows")
    attr, name = as_param_attr(param_attr), f"{layer_name(program, 'embedding', name)}.w"
    growth = Growth(attr.initializer or _SMALL, entry, retention or Retention())
    table = make_parameter(program, "table", [0, dim], attr, name, _SMALL, growth=growth)
    for trait, given in (("entry", entry), ("retention", retention)):
        if given is not None and given != (first := getattr(table.op.attrs["growth"], trait)):
            fail(
                f"the shared table {table.name!r} has {trait}={given} here, but {first} at {table.op.source}"
            )
    counted = [op.inputs[1] for op in program.graph.of_kind("count_clicks") if op.inputs[0] == table.name]
    if click is not None and not counted:
        program.append("count_clicks", [table, binary_label("sparse_embedding", click, click)])
    elif click is not None and click.name not in program.graph.ancestors(counted):
        fail(f"the shared table {table.name!r} already counts another label than {click.name!r}")
    return apply("embedding", table, input, padding_idx=padding_idx)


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
        (tuple(table.shape[1] for table in slot.tables), None if slot.bag.pool else slot.ids.sequence)
        for slot in slots
    }
    expect(len(layouts) == 1, "its slots differ in their widths or in what their rows count")
    expect(all(slot.ids.is_integer for slot in slots), "ids must be int64 or uint64")
    widths, sequence = layouts.pop()
    vectors = sum(vectors_per_row(slot.bag, slot.ids) for slot in slots)
    return [TensorType((BATCH, vectors, width), "float32", sequence) for width in widths]


def _read_slot(backend: Backend, slot: Slot[Array], part: int, type: TensorType) -> Array:
    shape = (len(slot.ids), type.item_size)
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
    """One output, [rows, vectors, width], for each of the tables that a slot reads side by side."""
    slots = list(zip(slots_of(operands, bags), slots_of(backend.input_types, bags), strict=True))
    return [
        backend.xp.concatenate([_read_slot(backend, slot, part, types.ids) for slot, types in slots], 1)
        for part in range(len(backend.op.outputs))
    ]
