"""Packs examples into byte records, the form in which they are parsed, held and shuffled.

A block spends 8 bytes of offset on each variable-length slot of each example, and some Python work on each
column whenever it is cut or joined. A record has an example's fields side by side: for a variable-length
field a count (one byte, or 255 and four more) and its items, and for any other just the item.

A packed block is a block with one variable-length column of bytes, so it is cut and joined like any other.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple, cast

import numpy as np

from slotgraph.executor import native
from slotgraph.executor.data.columns import (
    Block,
    Column,
    Origin,
    Ragged,
    range_indices,
    take_column,
    values_of,
)
from slotgraph.executor.system.pages import passing_array
from slotgraph.graph.errors import DataError

TEXT = np.dtypes.StringDType()
_LONG = 255
_NO_OFFSETS = np.empty(0, np.int64)


class RecordField(NamedTuple):
    """One column's type, as records store it."""

    name: str
    dtype: np.dtype
    item_shape: tuple[int, ...] = ()
    ragged: bool = False
    halvings: int = 0  # records give each of its ids 8 >> halvings bytes, which is enough for all of them


class FieldStorage(NamedTuple):
    """How a field is stored in records. Text is stored as its UTF-8 bytes.

    Fixed fields of one type are unpacked into one array, a stack, so that they cost Python nothing each.
    """

    item_bytes: int
    counted: bool
    halvings: int
    stack: int = 0
    place: int = 0


def packed_block(records: Ragged, origin: Origin | None) -> Block:
    return Block({"records": records}, len(records), origin)


def records_of(block: Block) -> Ragged:
    records = block.columns["records"]
    assert isinstance(records, Ragged)
    return records


def take_records(records: Ragged, rows: np.ndarray) -> Ragged:
    if (core := native.core()) is None:
        return cast(Ragged, take_column(records, rows))
    starts = records.offsets[rows]
    offsets = Ragged.from_lengths(records.values, records.offsets[rows + 1] - starts).offsets
    core.copy_ranges(values := passing_array(int(offsets[-1]), np.uint8), offsets, records.values, starts)
    return Ragged(values, offsets)


def count_bytes(count: int) -> bytes:
    return bytes([count]) if count < _LONG else bytes([_LONG]) + count.to_bytes(4, "little")


def join_records(records: Sequence[bytes]) -> Ragged:
    return Ragged.from_lengths(np.frombuffer(b"".join(records), np.uint8), list(map(len, records)))


class Layout:
    """Describes the fields of one pass's records, and packs and unpacks them.

    int64 and uint64 have the same bits, so it also tracks which fields have held a negative number or one of
    2**63 or more, and unpacks each as the type that fits.
    """

    def __init__(self, fields: Sequence[RecordField]) -> None:
        self.fields = list(fields)
        self._stacks: dict[tuple[np.dtype, tuple[int, ...]], list[str]] = {}
        self.stored = list(map(self._stored, fields))
        self._counted = [at for at, stored in enumerate(self.stored) if stored.counted]
        self._names = dict.fromkeys(field.name for field in fields)
        self._records = core.Records(self.stored) if (core := native.core()) else _Reference(self.stored)
        self._negative: dict[int, str] = {}
        self._huge: dict[int, str] = {}
        self._noted = np.zeros((2, len(fields)), bool)

    def _stored(self, field: RecordField) -> FieldStorage:
        if field.dtype == TEXT:
            return FieldStorage(1, True, 0)
        item_bytes = field.dtype.itemsize * math.prod(field.item_shape) >> field.halvings
        if field.ragged:
            return FieldStorage(item_bytes, True, field.halvings)
        (names := self._stacks.setdefault(type := (field.dtype, field.item_shape), [])).append(field.name)
        return FieldStorage(item_bytes, False, field.halvings, list(self._stacks).index(type), len(names) - 1)

    @classmethod
    def like(cls, block: Block) -> "Layout":
        columns = [(name, values_of(c), isinstance(c, Ragged)) for name, c in block.columns.items()]
        return cls(
            [RecordField(name, values.dtype, values.shape[1:], ragged) for name, values, ragged in columns]
        )

    def to_json(self) -> list[Any]:
        return [(name, "T" if dtype == TEXT else dtype.str, *rest) for name, dtype, *rest in self.fields]

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "Layout":
        return cls(
            [RecordField(name, np.dtype(dtype), tuple(shape), *rest) for name, dtype, shape, *rest in fields]
        )

    def no_examples(self) -> Block:
        return self.unpack(packed_block(join_records([]), None))

    def note_signs(self, first_negative: np.ndarray, first_huge: np.ndarray, block: Block) -> None:
        """Records which fields of a block hold a negative number, or one of 2**63 or more.

        Each array gives, for each field, the first example with such a value, or -1.
        """
        for sign, rows in enumerate((first_negative, first_huge)):
            for number in ((rows >= 0) > self._noted[sign]).nonzero()[0].tolist():
                self.note_sign(sign, number, block.where(rows[number]))

    def note_sign(self, sign: int, number: int, place: str) -> None:
        """Records that field `number` has a negative value (`sign` 0) or one of 2**63 or more (`sign` 1).

        Raises if the field has had both.
        """
        (self._negative, self._huge)[sign].setdefault(number, place)
        self._noted[sign, number] = True
        if number in self._negative and number in self._huge:
            raise DataError(
                f"{self._negative[number]}: slot {self.fields[number].name!r} has a negative number "
                f"here and an id of 2**63 or more at {self._huge[number]}; no 64-bit type fits both"
            )

    @property
    def signs(self) -> list[tuple[int, int, str]]:
        """Returns the signs recorded so far, as arguments for `note_sign`."""
        return [
            (sign, *each)
            for sign, own in enumerate((self._negative, self._huge))
            for each in own.copy().items()
        ]

    def pack(self, block: Block) -> Block:
        """Packs a block into records. Its columns must have the types of the fields."""
        columns = []
        for field in self.fields:
            column = block.columns[field.name]
            if field.dtype == TEXT:
                column = text_bytes(values_of(column))
            items = np.ascontiguousarray(
                values_of(column), f"u{8 >> field.halvings}" if field.halvings else None
            )
            offsets = column.offsets if isinstance(column, Ragged) else _NO_OFFSETS
            columns.append((items.reshape(-1).view(np.uint8), offsets))
        return packed_block(Ragged(*self._records.pack(columns, block.size)), block.origin)

    def split(self, records: Ragged) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns each field's bytes and offsets. All the fields must be variable-length."""
        return self._records.unpack(records.values, records.offsets[:-1], [], passing_array)

    def unpack(self, packed: Block, rows: np.ndarray | None = None) -> Block:
        """Unpacks all the records into columns, or only `rows`, in that order."""
        records = records_of(packed)
        columns = self.columns(
            records.values, records.offsets[:-1] if rows is None else records.offsets[rows]
        )
        if rows is None:
            return Block(columns, packed.size, packed.origin)
        return Block(columns, len(rows), packed.origin and packed.origin.take(rows))

    def columns(self, data: np.ndarray, starts: np.ndarray) -> dict[str, Column]:
        """Unpacks the records that start at the byte offsets `starts` into columns."""
        columns: dict[str, Any] = self._names.copy()
        stacks = []
        for (dtype, item_shape), names in self._stacks.items():
            size = len(starts) * dtype.itemsize * math.prod(item_shape)
            # A stride of an odd number of cache lines spreads the columns over the CPU's cache sets.
            stride = (-(-size // 64) | 1) * 64
            stacks.append(passing_array(len(names) * stride, np.uint8).reshape(-1, stride))
            views = stacks[-1][:, :size].view(dtype).reshape(len(names), len(starts), *item_shape)
            columns.update(zip(names, views, strict=True))
        counted = self._records.unpack(data, starts, stacks, passing_array)
        for number, (items, offsets) in zip(self._counted, counted, strict=True):
            name, dtype, item_shape, *_ = self.fields[number]
            columns[name] = (
                text_of(items, offsets)
                if dtype == TEXT
                else Ragged(items.view(dtype).reshape(-1, *item_shape), offsets)
            )
        for name in [self.fields[number].name for number in list(self._huge)]:
            values = values_of(column := columns[name]).view(np.uint64)
            columns[name] = Ragged(values, column.offsets) if isinstance(column, Ragged) else values
        return columns


def text_bytes(texts: np.ndarray) -> Ragged:
    return join_records([text.encode() for text in texts.tolist()])


def text_of(data: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    whole = data.tobytes()
    return np.array([whole[a:b].decode() for a, b in pairwise(offsets.tolist())], TEXT)


class _Reference(NamedTuple):
    """The reference for the native core's records.h."""

    stored: Sequence[FieldStorage]

    def pack(
        self, columns: Sequence[tuple[np.ndarray, np.ndarray]], size: int
    ) -> tuple[np.ndarray, np.ndarray]:
        fields = []
        for (item_bytes, counted, *_), (items, offsets) in zip(self.stored, columns, strict=True):
            data, ranges = items.tobytes(), pairwise(offsets.tolist() if counted else range(size + 1))
            fields.append(
                [count_bytes(b - a) * counted + data[a * item_bytes : b * item_bytes] for a, b in ranges]
            )
        records = join_records([b"".join(parts) for parts in zip(*fields, strict=True)])
        return records.values, records.offsets

    def unpack(
        self, data: np.ndarray, starts: np.ndarray, stacks: Sequence[np.ndarray], empty: object
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        at, ragged = starts.astype(np.int64), []
        for item_bytes, counted, halvings, stack, place in self.stored:
            counts = data[at].astype(np.int64) if counted else np.ones(len(at), np.int64)
            long = np.flatnonzero(counts == _LONG)
            at += counted
            counts[long] = data[at[long, None] + np.arange(4)].view("<u4").ravel()
            at[long] += 4
            items = data[range_indices(at, counts * item_bytes)]
            at += counts * item_bytes
            items = items.view(f"u{8 >> halvings}").astype(np.uint64).view(np.uint8) if halvings else items
            if counted:
                ragged.append((items, Ragged.from_lengths(items, counts).offsets))
            else:
                stacks[stack][place, : len(items)] = items
        return ragged
