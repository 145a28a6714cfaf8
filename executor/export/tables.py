"""An artifact's tables: rows sorted by id, at some precision, with the changes from deltas laid over them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from slotgraph.executor.tables.bookkeeping import IDS
from slotgraph.executor.tables.rows import Rows, row_blocks
from slotgraph.graph.errors import StorageError
from slotgraph.graph.types import TensorType

PRECISIONS = ("fp32", "fp16", "int8")
SCALES, EVICTED = "@scales", "@evicted"
_NO_IDS = np.zeros(0, np.uint64)


def stored_dtype(precision: str, width: int) -> np.dtype:
    """Returns the dtype that a table is stored in.

    A narrow table uses float16 for "int8", since int8 with its scale would take as much room.
    """
    if precision == "int8" and width > 4:
        return np.dtype(np.int8)
    return np.dtype(np.float32 if precision == "fp32" else np.float16)


def search(sorted_ids: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Returns each id's position in `sorted_ids`, or -1 if it is absent."""
    if not len(sorted_ids):
        return np.full(ids.shape, -1)
    places = np.searchsorted(sorted_ids, ids).clip(max=len(sorted_ids) - 1)
    return np.where(sorted_ids[places] == ids, places, -1)


class TableLayer(NamedTuple):
    """A set of table rows in their stored precision."""

    values: np.ndarray
    scales: np.ndarray | None = None  # [rows, 1], for int8
    ids: np.ndarray | None = None  # sorted; None if a row's number is its id

    @classmethod
    def zeros(cls, rows: int, width: int, dtype: np.dtype, ids: np.ndarray | None = None) -> "TableLayer":
        scales = np.zeros((rows, 1), np.float32) if dtype == np.int8 else None
        return cls(np.zeros((rows, width), dtype), scales, ids)

    @classmethod
    def encoded(cls, name: str, rows: np.ndarray, dtype: np.dtype) -> "TableLayer":
        if dtype == np.float32:
            return cls(rows)
        largest = np.abs(rows).max(1, keepdims=True)
        if not (fits := largest <= np.finfo(np.float32 if dtype == np.int8 else dtype).max).all():
            raise StorageError(f"the table {name!r} holds {largest[~fits][0]}, which {dtype} cannot store")
        if dtype == np.float16:
            return cls(rows.astype(dtype))
        scales = largest / np.float32(127)
        return cls(np.rint(rows / np.where(scales > 0, scales, 1)).clip(-127, 127).astype(dtype), scales)

    @classmethod
    def stored(cls, name: str, arrays: Mapping[str, np.ndarray], width: int, dtype: np.dtype) -> "TableLayer":
        """Loads a table's arrays and checks their shapes and dtypes. Native code does not check again."""
        layer = cls(arrays[name], arrays[name + SCALES] if dtype == np.int8 else None, arrays.get(name + IDS))
        rows = len(layer.values)
        expected = ((rows, width), dtype), ((rows, 1), np.float32), ((rows,), np.uint64)
        for part, (shape, its_dtype) in zip(layer, expected, strict=True):
            if part is not None and (part.shape, part.dtype) != (shape, its_dtype):
                raise ValueError(f"{name!r} has {part.dtype}{list(part.shape)} in place of {list(shape)}")
        return layer

    def decoded(self) -> np.ndarray:
        values = self.values.astype(np.float32, copy=False)
        return values if self.scales is None else values * self.scales

    def take(self, chosen: np.ndarray | slice) -> "TableLayer":
        scales, ids = (None if part is None else part[chosen] for part in self[1:])
        return TableLayer(self.values[chosen], scales, ids)

    def put(self, places: np.ndarray, other: "TableLayer") -> None:
        self.values[places] = other.values
        if self.scales is not None:
            self.scales[places] = other.scales

    def find(self, ids: np.ndarray) -> np.ndarray:
        if self.ids is None:
            return np.where(ids < len(self.values), ids.view(np.int64), -1)
        return search(self.ids, ids)


def read_layers(layers: Sequence[TableLayer], ids: np.ndarray) -> TableLayer:
    """Returns each id's row from the first layer that has it, or zeros."""
    rows = TableLayer.zeros(len(ids), layers[0].values.shape[1], layers[0].values.dtype)
    for layer in layers[::-1]:
        places = layer.find(ids)
        rows.put(places >= 0, layer.take(places[places >= 0]))
    return rows


@dataclass(frozen=True)
class StoredTable:
    """An artifact's table, with any deltas applied.

    As `Rows` it reads in float32, in the order of its ids.
    """

    type: TensorType
    base: TableLayer
    patch: TableLayer | None = None  # the rows that deltas changed; zeros for those that they evicted
    evicted: np.ndarray = field(default_factory=lambda: _NO_IDS)
    dtype: str = "float32"

    @classmethod
    def under(cls, earlier: "StoredTable | None", type: TensorType, dtype: np.dtype) -> "StoredTable":
        """Returns the table that a delta applies to: `earlier` if kind and width match, or an empty one."""
        if earlier and (earlier.type.keyed, earlier.type.shape[1]) == (type.keyed, type.shape[1]):
            return earlier
        return cls(type, TableLayer.zeros(0, type.shape[1], dtype, _NO_IDS if type.keyed else None))

    @property
    def layers(self) -> list[TableLayer]:
        return [self.base] if self.patch is None else [self.patch, self.base]

    @cached_property
    def ids(self) -> np.ndarray | None:
        """The ids that a growing table holds."""
        if self.base.ids is None or self.patch is None or self.patch.ids is None:
            return self.base.ids
        return np.setdiff1d(np.union1d(self.base.ids, self.patch.ids), self.evicted, assume_unique=True)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape if self.ids is None else (len(self.ids), self.type.shape[1])

    def by_id(self, ids: np.ndarray) -> TableLayer:
        return read_layers(self.layers, ids)

    def has(self, ids: np.ndarray) -> np.ndarray:
        if self.base.ids is None:
            return ids < self.shape[0]
        is_stored = np.any([layer.find(ids) >= 0 for layer in self.layers], 0)
        return is_stored & (search(self.evicted, ids) < 0)

    def differs(self, ids: np.ndarray, rows: TableLayer) -> np.ndarray:
        """Marks the ids that it lacks, or has other rows for.

        It compares bits, so that a base with its deltas equals the full export.
        """
        pairs = [
            (a, b)
            for a, b in zip(rows[:2], self.by_id(ids)[:2], strict=True)
            if a is not None and b is not None
        ]
        unequal = [(a.view(f"u{a.itemsize}") != b.view(f"u{b.itemsize}")).any(1) for a, b in pairs]
        return np.any([*unequal, ~self.has(ids)], 0)

    def block(self, start: int, stop: int) -> TableLayer:
        if self.patch is None:
            return self.base.take(slice(start, stop))
        return self.by_id(
            np.arange(start, stop, dtype=np.uint64) if self.ids is None else self.ids[start:stop]
        )

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.block(start, stop).decoded()

    def patched(self, type: TensorType, changed: TableLayer, evicted: np.ndarray) -> "StoredTable":
        """Returns the table with a delta applied.

        Patches are merged, so that a lookup costs the same however many deltas there have been.
        """
        assert changed.ids is not None
        width, dtype = type.shape[1], changed.values.dtype
        layers = [*self.layers[:-1], TableLayer.zeros(len(evicted), width, dtype, evicted), changed]
        ids = np.unique(np.concatenate([layer.ids for layer in layers]))
        patch = TableLayer.zeros(len(ids), width, dtype, ids)
        for layer in layers:
            patch.put(np.searchsorted(ids, np.asarray(layer.ids)), layer)
        gone = np.union1d(np.setdiff1d(self.evicted, changed.ids, assume_unique=True), evicted)
        return replace(self, type=type, patch=patch, evicted=gone)


@dataclass(frozen=True)
class IdsOf:
    """A growing table's ids as `Rows`. A patched table's ids are computed only when they are read."""

    table: StoredTable
    dtype: str = "uint64"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.table.shape[:1]

    def read(self, start: int, stop: int) -> np.ndarray:
        return np.asarray(self.table.ids)[start:stop, None]


def encoded_blocks(name: str, rows: Rows, dtype: np.dtype) -> Iterator[tuple[int, int, TableLayer]]:
    """Yields a table's blocks in this dtype. Rows that are already stored in it are not rounded again."""
    for start, stop in row_blocks(rows.shape):
        if isinstance(rows, StoredTable) and rows.base.values.dtype == dtype:
            yield start, stop, rows.block(start, stop)
        else:
            yield start, stop, TableLayer.encoded(name, rows.read(start, stop), dtype)


def changes_since(earlier: StoredTable, table: StoredTable) -> TableLayer | None:
    """Returns the rows that turn one table into another, with zeros for evicted ids.

    Returns None if the tables differ in their kind, width or precision.
    """
    if len({(each.type.keyed, each.type.shape[1], each.base.values.dtype) for each in (earlier, table)}) > 1:
        return None
    ids = [
        np.setdiff1d(earlier.ids, table.ids) if earlier.ids is not None and table.ids is not None else _NO_IDS
    ]
    for start, stop in row_blocks(table.shape):
        own = np.arange(start, stop, dtype=np.uint64) if table.ids is None else table.ids[start:stop]
        ids.append(own[earlier.differs(own, table.block(start, stop))])
    changed = np.sort(np.concatenate(ids))
    return table.by_id(changed)._replace(ids=changed)
