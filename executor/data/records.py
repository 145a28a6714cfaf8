"""Examples as byte records: the form in which they are parsed, held and shuffled.

A block spends 8 bytes of offset on each variable-length slot of each example, and some Python work on each
column whenever it is cut or joined. A record has an example's fields side by side: for a variable-length
field a count (one byte, or 255 and four more) and its items, and for any other just the item.

A packed block is a block with one variable-length column of bytes, so it is cut and joined like any other.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from slotgraph.executor import native
from slotgraph.executor.data.columns import Block, Column, Origin, Ragged, values_of
from slotgraph.executor.system.pages import passing_array
from slotgraph.graph.errors import DataError

TEXT = np.dtypes.StringDType()
_LONG = 255
_NO_OFFSETS = np.empty(0, np.int64)


class Field(NamedTuple):
    """One column's type, as records store it."""

    name: str
    dtype: np.dtype
    item_shape: tuple[int, ...] = ()
    ragged: bool = False

    @property
    def stored_as(self) -> tuple[int, bool]:
        """The bytes of an item, and whether there is a count. Text is its UTF-8 bytes."""
        if self.dtype == TEXT:
            return 1, True
        return self.dtype.itemsize * math.prod(self.item_shape), self.ragged


def packed_block(records: Ragged, origin: Origin | None) -> Block:
    return Block({"records": records}, len(records), origin)


def records_of(block: Block) -> Ragged:
    records = block.columns["records"]
    assert isinstance(records, Ragged)
    return records


def count_bytes(count: int) -> bytes:
    return bytes([count]) if count < _LONG else bytes([_LONG]) + count.to_bytes(4, "little")


def join_records(records: Sequence[bytes]) -> Ragged:
    return Ragged.from_lengths(np.frombuffer(b"".join(records), np.uint8), list(map(len, records)))


class Layout:
    """The fields of one pass's records.

    int64 and uint64 have the same bits, so it also notes which fields have held a negative number or one
    from 2**63, and gives each the type that fits.
    """

    def __init__(self, fields: Sequence[Field]) -> None:
        self.fields = list(fields)
        self._stored = [field.stored_as for field in fields]
        self._negative: dict[int, str] = {}
        self._huge: dict[int, str] = {}
        self._noted = np.zeros((2, len(fields)), bool)

    @classmethod
    def like(cls, block: Block) -> "Layout":
        columns = [(name, values_of(c), isinstance(c, Ragged)) for name, c in block.columns.items()]
        return cls([Field(name, values.dtype, values.shape[1:], ragged) for name, values, ragged in columns])

    def to_json(self) -> list[Any]:
        return [(name, "T" if dtype == TEXT else dtype.str, *rest) for name, dtype, *rest in self.fields]

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "Layout":
        return cls(
            [Field(name, np.dtype(dtype), tuple(shape), ragged) for name, dtype, shape, ragged in fields]
        )

    def no_examples(self) -> Block:
        return self.unpack(packed_block(join_records([]), None))

    def note_signs(self, first_negative: np.ndarray, first_huge: np.ndarray, block: Block) -> None:
        """For each field, the first of the block's examples with such a value, or -1."""
        for places, rows, noted in zip(
            (self._negative, self._huge), (first_negative, first_huge), self._noted, strict=True
        ):
            for number in ((rows >= 0) > noted).nonzero()[0].tolist():
                places[number] = block.where(rows[number])
                noted[number] = True
                if number in self._negative and number in self._huge:
                    raise DataError(
                        f"{self._negative[number]}: slot {self.fields[number].name!r} has a negative number "
                        f"here and an id of 2**63 or more at {self._huge[number]}; no 64-bit type fits both"
                    )

    def pack(self, block: Block) -> Block:
        """Of a block whose columns have the types of the fields."""
        columns = []
        for field in self.fields:
            column = block.columns[field.name]
            if field.dtype == TEXT:
                column = join_records([text.encode() for text in values_of(column).tolist()])
            items = np.ascontiguousarray(values_of(column)).reshape(-1).view(np.uint8)
            columns.append((items, column.offsets if isinstance(column, Ragged) else _NO_OFFSETS))
        pack = core.pack_records if (core := native.core()) else _pack
        return packed_block(Ragged(*pack(self._stored, columns, block.size)), block.origin)

    def split(self, records: Ragged, rows: np.ndarray | None = None) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each field's bytes and offsets, for all the records or for some in any order."""
        starts = records.offsets[:-1] if rows is None else records.offsets[rows]
        if core := native.core():
            return core.unpack_records(self._stored, records.values, starts, passing_array)
        return _unpack(self._stored, records.values, starts)

    def unpack(self, packed: Block, rows: np.ndarray | None = None) -> Block:
        columns: dict[str, Column] = {}
        parts = self.split(records_of(packed), rows)
        for number, (field, (items, offsets)) in enumerate(zip(self.fields, parts, strict=True)):
            if field.dtype == TEXT:
                data = items.tobytes()
                columns[field.name] = np.array(
                    [data[a:b].decode() for a, b in pairwise(offsets.tolist())], TEXT
                )
                continue
            values = items.view(np.uint64 if number in self._huge else field.dtype).reshape(
                -1, *field.item_shape
            )
            columns[field.name] = Ragged(values, offsets) if field.ragged else values
        if rows is None:
            return Block(columns, packed.size, packed.origin)
        return Block(columns, len(rows), packed.origin and packed.origin.take(rows))


def _pack(
    stored: Sequence[tuple[int, bool]], columns: Sequence[tuple[np.ndarray, np.ndarray]], size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The reference for the native core's records.h, as is `_unpack`."""
    fields = []
    for (item_bytes, ragged), (items, offsets) in zip(stored, columns, strict=True):
        data, ranges = items.tobytes(), pairwise(offsets.tolist() if ragged else range(size + 1))
        fields.append(
            [count_bytes(b - a) * ragged + data[a * item_bytes : b * item_bytes] for a, b in ranges]
        )
    records = join_records([b"".join(parts) for parts in zip(*fields, strict=True)])
    return records.values, records.offsets


def _unpack(
    stored: Sequence[tuple[int, bool]], data: np.ndarray, starts: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray]]:
    view = data.data
    fields: list[list[bytes]] = [[] for _ in stored]
    for at in starts.tolist():
        for (item_bytes, ragged), parts in zip(stored, fields, strict=True):
            count, at = (view[at], at + 1) if ragged else (1, at)
            if count == _LONG:
                count, at = int.from_bytes(view[at : at + 4], "little"), at + 4
            parts.append(bytes(view[at : at + count * item_bytes]))
            at += count * item_bytes
    return [
        (joined.values.copy(), joined.offsets // item_bytes if ragged else _NO_OFFSETS)
        for (item_bytes, ragged), joined in zip(stored, map(join_records, fields), strict=True)
    ]
