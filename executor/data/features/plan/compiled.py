"""Compiles fitted features into the one plan that training, scoring and serving run on raw rows."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from slotgraph.executor import native
from slotgraph.executor.data.columns import Block, Origin, Ragged
from slotgraph.executor.data.features.plan.buffers import Extracted, items_per_row
from slotgraph.executor.data.features.plan.encoders import Encoding, FeatureEncoder, Kind
from slotgraph.executor.data.features.plan.extraction import ExtractionPlan
from slotgraph.executor.data.features.plan.reference import Extractor
from slotgraph.executor.data.files.chunks import BadLines
from slotgraph.executor.data.id_map import IdMap
from slotgraph.executor.data.python.typed_parts import DictRows, uniform_parts
from slotgraph.executor.data.records import TEXT, Layout, RecordField, records_of
from slotgraph.executor.data.rows import RawRows, rows_from_table
from slotgraph.executor.native.description import described
from slotgraph.graph.errors import DataError


class Reference(Protocol):
    """The Python implementation of the features, which handles whatever the native core declines."""

    extractor: Extractor

    def encode_extracted(self, block: Block, rows: RawRows) -> Block: ...

    def count_unseen(self, block: Block) -> tuple[int, int]: ...


@dataclass(frozen=True)
class _Counted(Block):
    """A packed block whose unseen values were counted as it was encoded. A slice of it is a plain block."""

    counts: tuple[int, int] = (0, 0)


def _encoded(field: RecordField, encoder: FeatureEncoder | None) -> RecordField:
    if encoder is None:
        return field
    # A raw id is checked against its table only later, so it keeps all of its bits.
    rows = (encoder.encoding.kind != Kind.KEYS and encoder.rows) or 2**64
    return field._replace(
        dtype=np.dtype(encoder.dtype), halvings=sum(rows <= 2**bits for bits in (8, 16, 32))
    )


def _encoding(raw: RecordField, field: RecordField, encoder: FeatureEncoder | None) -> dict[str, Any]:
    if field.dtype == TEXT:
        return Encoding(Kind.TEXT)._asdict() | {"width": 0, "value_bytes": 1}
    unchanged = Encoding(Kind.NUMBER if field.dtype == np.float32 else Kind.KEYS)
    return (encoder.encoding if encoder else unchanged)._asdict() | {
        "single": raw.dtype == np.float32,
        "width": items_per_row(field),
        "value_bytes": field.dtype.itemsize >> field.halvings,
    }


class FeaturePlan:
    """Extracts and encodes, with no Python work for each column. Any number of threads may use it."""

    def __init__(self, reference: Reference, encoders: Mapping[str, FeatureEncoder]) -> None:
        """Compiles the plan. `encoders` has an encoder for each output that needs one."""
        self._reference, self.extraction = reference, ExtractionPlan(reference.extractor)
        self.layout = Layout([_encoded(field, encoders.get(field.name)) for field in self.extraction.fields])
        self._dict_rows = functools.lru_cache(64)(DictRows)
        core = native.core()
        fields = zip(self.extraction.fields, self.layout.fields, strict=True)
        self.encodings = [_encoding(raw, field, encoders.get(field.name)) for raw, field in fields]
        for each in self.encodings if core else ():
            if isinstance(each["vocabulary"], IdMap):  # it was fitted while the native core was turned off
                each["vocabulary"] = each["vocabulary"].keys()
        self._native = core and core.Encoder(described(self.encodings))

    def records(self, examples: Extracted, bad: BadLines) -> tuple[Block, BadLines]:
        """Encodes a whole chunk as a packed block, without the rows whose numbers are too large."""
        if self._native and (encoded := self._native.encode(examples.words)):
            values, offsets, unseen, total = encoded
            return _Counted(
                {"records": Ragged(values, offsets)}, examples.size, examples.origin, (unseen, total)
            ), bad
        rows = RawRows({}, examples.size, examples.origin, bad, slots=examples.slots)
        block = self._reference.encode_extracted(examples.block(self.extraction.fields), rows)
        return self.layout.pack(block), bad

    def count_unseen(self, packed: Block) -> tuple[int, int]:
        if isinstance(packed, _Counted):
            return packed.counts
        return self._reference.count_unseen(self.layout.unpack(packed))

    def to_words(self, packed: Block) -> tuple[np.ndarray, Any]:
        """Serialises a packed block for the cache: its offsets, then its bytes, and its counts as notes."""
        values, offsets = (records := records_of(packed)).values, records.offsets
        words = np.zeros(len(offsets) + -(-len(values) // 8), np.uint64)
        words[: len(offsets)], words[len(offsets) :].view(np.uint8)[: len(values)] = offsets, values
        return words, [packed.size, *self.count_unseen(packed)]

    def from_words(self, words: np.ndarray, notes: Any, origin: Origin) -> Block:
        size, unseen, total = notes
        offsets, values = words[: size + 1].view(np.int64), words[size + 1 :].view(np.uint8)
        return _Counted({"records": Ragged(values[: offsets[-1]], offsets)}, size, origin, (unseen, total))

    def _from_python(self, table: Any) -> tuple[Extracted | None, Any]:
        """Returns the extracted examples, or None if the native core can't read them, and the table.

        A list of dicts is returned as a dict of columns.
        """
        if isinstance(table, list | tuple):
            # If every feature has a fixed value, a placeholder column keeps the number of rows.
            table = self._dict_rows(self.extraction.columns_in(table)).columns(table) or {
                "": [None] * len(table)
            }
        elif type(table) is not dict or not all(type(name) is str for name in table):
            return None, table
        return self.extraction.from_python(list(table.values()), tuple(table)), table

    def extracted(self, table: Any) -> Block:
        """Returns the keys and numbers of a table's good rows, in no particular order."""
        extracted, table = self._from_python(table)
        wanted = self.extraction.columns_in(table)
        parts = (
            [extracted]
            if extracted
            else [
                examples
                for numbers, part in uniform_parts(table, wanted)
                for examples in self.extraction.from_table(rows_from_table(part, wanted, numbers))
            ]
        )
        return Block.concat([examples.block(self.extraction.fields) for examples in parts])

    def transform(self, table: Any) -> Block:
        extracted, table = self._from_python(table)
        if extracted is None:
            return self._from_arrow(table)
        packed, bad = self.records(extracted, BadLines())
        if bad.first:
            raise DataError(bad.first[1])
        return self.layout.unpack(packed)

    def _from_arrow(self, table: Any) -> Block:
        wanted, blocks, places, problems = self.extraction.columns_in(table), [], [], []
        for numbers, part in uniform_parts(table, wanted):
            rows = rows_from_table(part, wanted, numbers)
            blocks += [self.records(examples, rows.bad)[0] for examples in self.extraction.from_table(rows)]
            places += [] if numbers is None else [numbers]
            problems += [rows.bad.first] if rows.bad.first else []
        if problems:
            raise DataError(min(problems)[1])
        return self.layout.unpack(
            Block.concat(blocks), np.argsort(np.concatenate(places)) if places else None
        )
