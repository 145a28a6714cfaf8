"""Parses MultiSlot text: one example a line and, for each slot in order, a count and that many values."""

import math
from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from slotgraph.executor import native
from slotgraph.executor.data.columns import Block, Origin, Ragged, Slot
from slotgraph.executor.data.files import chunks
from slotgraph.executor.data.files.chunks import BadLines, Chunk, ChunkedFile, Parser, text_chunker
from slotgraph.executor.data.formats.format import Format, ReadOptions
from slotgraph.executor.data.formats.lines import BadLine, explain, read_lines, split_tokens
from slotgraph.executor.data.records import (
    TEXT,
    Layout,
    RecordField,
    count_bytes,
    join_records,
    packed_block,
    records_of,
)
from slotgraph.executor.data.tokens import quoted, read_real, read_whole

if TYPE_CHECKING:  # Arrow takes long to import, and declared slots don't need it
    from slotgraph.executor.data.rows import RawRows

# In the order of the native core's Kind.
_READERS: dict[str, Any] = {
    "uint64": read_whole,
    "int64": partial(read_whole, low=-(2**63)),
    "bool": partial(read_whole, high=1),
    "float32": read_real,
    "text": bytes,
}


class SlotType(NamedTuple):
    """What one slot of a line must hold."""

    name: str
    kind: str
    item_shape: tuple[int, ...] = ()
    ragged: bool = True

    @property
    def field(self) -> RecordField:
        return RecordField(
            self.name, TEXT if self.kind == "text" else np.dtype(self.kind), self.item_shape, self.ragged
        )

    @property
    def width(self) -> int:
        return math.prod(self.item_shape)


def read_line(line: bytes, slots: Sequence[SlotType]) -> list[list[Any]] | None:
    tokens = split_tokens(line)
    if not tokens:
        return None
    example, at = [], 0
    for number, slot in enumerate(slots):
        if at == len(tokens):
            raise BadLine(
                f"too few slots: the line ends after {number} of {len(slots)}, before {slot.name!r}"
            )
        where = f"slot {slot.name!r}"
        if not tokens[at].isdigit():
            raise BadLine(f"{where}: {quoted(tokens[at])} is not a count")
        count, left = int(tokens[at].lstrip(b"0")[:20] or 0), len(tokens) - at - 1
        counted = f"{where}: the count {quoted(tokens[at])}"
        if count > left:
            raise BadLine(f"{counted} is larger than the {left} values that follow")
        if at - number + count > chunks.MAX_EXAMPLE_VALUES:
            raise BadLine(f"{counted} passes the limit of {chunks.MAX_EXAMPLE_VALUES:,} values in an example")
        if slot.ragged and count % slot.width:
            raise BadLine(f"{counted} is not a multiple of the slot's width, {slot.width}")
        if not slot.ragged and count != slot.width:
            raise BadLine(f"{counted} is not {slot.width}; a slot whose length varies needs lod_level=1")
        example.append([_read_value(token, slot) for token in tokens[at + 1 : at + 1 + count]])
        at += 1 + count
    if at < len(tokens):
        raise BadLine(
            f"too many slots: {quoted(tokens[at])} follows the last of {len(slots)}, {slots[-1].name!r}"
        )
    return example


def _read_value(token: bytes, slot: SlotType) -> Any:
    try:
        return _READERS[slot.kind](token)
    except ValueError as why:
        raise BadLine(f"slot {slot.name!r}: {quoted(token)} {why}") from None


def _reference(
    data: bytes, slots: Sequence[SlotType], max_bad_lines: int
) -> tuple[Any, np.ndarray, np.ndarray]:
    examples, good, bad = read_lines(data, partial(read_line, slots=slots), max_bad_lines)
    records = join_records([b"".join(map(_field_bytes, slots, example)) for example in examples])
    first_negative, first_huge = np.full((2, len(slots)), -1)
    for row, example in reversed(list(enumerate(examples))):
        for number, values in enumerate(example):
            if values and slots[number].kind.endswith("int64"):
                first_negative[number] = row if min(values) < 0 else first_negative[number]
                first_huge[number] = row if max(values) >= 2**63 else first_huge[number]
    return (records.values, records.offsets, first_negative, first_huge), good, bad


def _field_bytes(slot: SlotType, values: list[Any]) -> bytes:
    if slot.kind == "text":
        return count_bytes(len(text := b" ".join(values))) + text
    is_id = slot.kind.endswith("int64")
    items = np.array([value % 2**64 for value in values], np.uint64) if is_id else np.array(values, slot.kind)
    return count_bytes(len(values) // slot.width) * slot.ragged + items.tobytes()


class Slots:
    """Parses one pass's chunks to packed blocks, which `layout` unpacks."""

    def __init__(self, format: Format, slots: Sequence[SlotType], max_bad_lines: int) -> None:
        self.declared = _leading_slots(format) + list(slots)
        self.layout = Layout([slot.field for slot in self.declared])
        self._for_core = [
            (list(_READERS).index(slot.kind), slot.width, slot.ragged) for slot in self.declared
        ]
        self._max_bad_lines = max_bad_lines

    @classmethod
    def of_variables(cls, format: Format, variables: Sequence[Slot], max_bad_lines: int) -> "Slots":
        slots = [
            SlotType(v.name, v.type.dtype, v.type.item_shape, v.type.sequence is not None) for v in variables
        ]
        return cls(format, slots, max_bad_lines)

    def parse(self, data: bytes, line: int, prefix: str) -> tuple[Block, BadLines]:
        if core := native.core():
            limits = (chunks.MAX_EXAMPLE_VALUES, self._max_bad_lines)
            parsed, good, bad = core.parse_multislot(np.frombuffer(data, np.uint8), self._for_core, *limits)
        else:
            parsed, good, bad = _reference(data, self.declared, self._max_bad_lines)
        values, offsets, first_negative, first_huge = parsed
        block = packed_block(Ragged(values, offsets), Origin.of_lines(prefix, good + line))
        self.layout.note_signs(first_negative, first_huge, block)
        return block, explain(data, bad, partial(read_line, slots=self.declared), prefix, line)

    def chunks_of(self, input: ChunkedFile) -> Generator[Chunk[tuple[Block, BadLines]], None, None]:
        has_text = any(slot.kind == "text" for slot in self.declared)
        parser = Parser(partial(self.parse, prefix=input.prefix), has_text=has_text)
        return text_chunker(input, lambda head: parser)


def _leading_slots(format: Format) -> list[SlotType]:
    return [SlotType(name, "text", ragged=False) for name in ("ins_id", "content") if getattr(format, name)]


def count_slots(line: bytes) -> int:
    """Returns how many slots a line has, or 0 if its counts don't add up."""
    tokens = split_tokens(line)
    slots = at = 0
    while at < len(tokens) and tokens[at].isdigit() and len(tokens[at]) < 20:
        slots, at = slots + 1, at + 1 + int(tokens[at])
    return slots if at == len(tokens) else 0


def chunks_of(
    input: ChunkedFile, format: Format, read_options: ReadOptions
) -> "Generator[Chunk[RawRows], None, None]":
    """Yields chunks of raw rows, for use without declared variables.

    Values stay text for features to read.
    """
    from slotgraph.executor.data.rows import RawRows, split_strings

    def make_parser(head: bytes) -> Parser[RawRows]:
        counts = Counter(filter(None, map(count_slots, head.lstrip().split(b"\n", 20)[:20])))
        count = max(counts, key=counts.__getitem__, default=0) - len(_leading_slots(format))
        names = format.columns or tuple(f"slot_{number}" for number in range(max(count, 1)))
        if count == len(names) - len(read_options.omissible):
            names = tuple(name for name in names if name not in read_options.omissible)
        slots = Slots(format, [SlotType(name, "text") for name in names], read_options.max_bad_lines)

        def parse_rows(data: bytes, line: int) -> RawRows:
            block, bad = slots.parse(data, line, input.prefix)
            texts = zip(slots.declared, slots.layout.split(records_of(block)), strict=True)
            columns = {slot.name: split_strings(*text) for slot, text in texts}
            assert block.origin is not None
            return RawRows(columns, block.size, block.origin, bad, replace(format, columns=names), slots=True)

        return Parser(parse_rows)

    return text_chunker(input, make_parser)
