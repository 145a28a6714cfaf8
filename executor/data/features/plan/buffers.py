"""Stores extracted examples: the keys and numbers that are counted, encoded and cached.

They lie in one flat buffer of 8-byte words: the number of rows, and then each column. A column is a header,
its rows' offsets if it is ragged, its values, and for each item the position of its value, a code. Values are
keys, float64 numbers or the bytes of text. A chunk repeats most of them, so they are stored, counted and
looked up once. The native core's extracted.h reads and writes the same.
"""

import struct
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from slotgraph.executor.data.columns import Block, Column, Origin, Ragged, take_column, values_of
from slotgraph.executor.data.records import TEXT, RecordField, text_bytes, text_of

# The numbers of values and items, the bytes of a value and of a code (0 for none), and whether it is ragged.
_HEADER = struct.Struct("<IIBB?5x")


def items_per_row(field: RecordField) -> int:
    """Returns a field's fixed number of items in a row, or 0 if that varies."""
    return 0 if field.ragged or field.dtype == TEXT else field.item_shape[0]


def _stored_dtype(field: RecordField) -> type:
    return np.uint8 if field.dtype == TEXT else np.float64 if field.dtype.kind == "f" else np.uint64


class _Coded(NamedTuple):
    """One column of a buffer. Without codes, each value is an item."""

    values: np.ndarray
    codes: np.ndarray | None
    offsets: np.ndarray | None


def _buffer(rows: int, columns: Sequence[_Coded]) -> np.ndarray:
    parts = [rows.to_bytes(8, "little")]
    for values, codes, offsets in columns:
        items, code_bytes = (len(values), 0) if codes is None else (len(codes), codes.itemsize)
        parts.append(_HEADER.pack(len(values), items, values.itemsize, code_bytes, offsets is not None))
        arrays = (None if offsets is None else offsets.astype(np.uint32), values, codes)
        parts += [array.tobytes() for array in arrays if array is not None]
    return np.frombuffer(b"".join(part + bytes(-len(part) % 8) for part in parts), np.uint64)


@dataclass(frozen=True)
class Extracted:
    """The rows of a buffer from `start` to `stop`."""

    words: np.ndarray
    origin: Origin  # of all the buffer's rows
    start: int
    stop: int
    slots: bool = False  # whether messages call its columns slots

    @classmethod
    def whole(cls, words: np.ndarray, origin: Origin, slots: bool = False) -> "Extracted":
        return cls(words, origin, 0, int(words[0]), slots)

    @classmethod
    def of(cls, block: Block, fields: Sequence[RecordField], slots: bool) -> "Extracted":
        """Packs a block that the reference extractor made into a buffer."""
        columns = []
        for field in fields:
            column = block.columns[field.name]
            column = text_bytes(values_of(column)) if field.dtype == TEXT else column
            values: np.ndarray = values_of(column).astype(_stored_dtype(field), copy=False).ravel()
            columns.append(_Coded(values, None, column.offsets if isinstance(column, Ragged) else None))
        assert block.origin is not None
        return cls.whole(_buffer(block.size, columns), block.origin, slots)

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def nbytes(self) -> int:
        return self.words.nbytes

    def slice(self, start: int, stop: int) -> "Extracted":
        return replace(self, start=self.start + start, stop=min(self.start + stop, self.stop))

    def _columns(
        self, fields: Sequence[RecordField], names: Container[str] | None = None
    ) -> Iterator[tuple[RecordField, _Coded]]:
        rows, at = int(self.words[0]), 1

        def take(count: int, dtype: type | str) -> np.ndarray:
            nonlocal at
            array = np.frombuffer(self.words, dtype, count, 8 * at)
            at += -(-array.nbytes // 8)
            return array

        for field in fields:
            count, items, value_bytes, code_bytes, ragged = _HEADER.unpack_from(self.words.data, 8 * at)
            at += _HEADER.size // 8
            if names is not None and field.name not in names:
                at += (
                    ragged * (rows // 2 + 1) + (count * value_bytes + 7) // 8 + (items * code_bytes + 7) // 8
                )
                continue
            offsets = take(rows + 1, np.uint32).astype(np.int64) if ragged else None
            values = take(count, _stored_dtype(field))
            yield field, _Coded(values, take(items, f"u{code_bytes}") if code_bytes else None, offsets)

    def block(self, fields: Sequence[RecordField], names: Container[str] | None = None) -> Block:
        """Decodes the rows into the block that the reference would give, or only the columns in `names`."""
        columns: dict[str, Column] = {}
        for field, (values, codes, offsets) in self._columns(fields, names):
            if field.dtype == TEXT and offsets is not None:
                columns[field.name] = text_of(values, offsets)
                continue
            values = values.astype(field.dtype)[slice(None) if codes is None else codes].reshape(
                -1, *field.item_shape
            )
            columns[field.name] = values if offsets is None else Ragged(values, offsets)
        return Block(columns, int(self.words[0]), self.origin).slice(self.start, self.stop)

    def take(self, fields: Sequence[RecordField], rows: np.ndarray) -> "Extracted":
        """Copies some rows into a new buffer. `rows` index the whole buffer, not just this range."""
        columns = []
        for field, (values, codes, offsets) in self._columns(fields):
            items = values if codes is None else codes
            taken = take_column(
                items.reshape(-1, items_per_row(field)) if offsets is None else Ragged(items, offsets), rows
            )
            items, offsets = values_of(taken).ravel(), taken.offsets if isinstance(taken, Ragged) else None
            columns.append(_Coded(items, None, offsets) if codes is None else _Coded(values, items, offsets))
        return Extracted.whole(_buffer(len(rows), columns), self.origin.take(rows), self.slots)
