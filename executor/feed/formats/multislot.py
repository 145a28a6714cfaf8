"""MultiSlot text: one example a line and, for each slot in order, a count and that many values."""

from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from slotgraph.executor import native
from slotgraph.executor.feed import chunks
from slotgraph.executor.feed.chunks import BadLines, Input, Job, Parser, text_jobs
from slotgraph.executor.feed.columns import Block, Column, Origin, Ragged, Slot
from slotgraph.executor.feed.formats.format import Format, Request
from slotgraph.executor.feed.formats.lines import (
    BadLine,
    explain,
    offsets_of,
    pack_strings,
    read_lines,
    split_tokens,
)
from slotgraph.executor.feed.tokens import quoted, read_real, read_whole
from slotgraph.graph.errors import DataError

if TYPE_CHECKING:
    from slotgraph.executor.feed.rows import Rows

# In the order of the native core's Kind.
_READERS: dict[str, Any] = {
    "uint64": read_whole,
    "int64": partial(read_whole, low=-(2**63)),
    "bool": partial(read_whole, high=1),
    "float32": read_real,
    "text": bytes,
}


class Declared(NamedTuple):
    name: str
    kind: str
    width: int = 1
    ragged: bool = True


class Parsed(NamedTuple):
    """One slot's values. Integers are 64 raw bits; the examples named, or -1, say how to read them."""

    values: Any
    offsets: np.ndarray
    first_negative: int
    first_huge: int


def read_line(line: bytes, slots: Sequence[Declared]) -> list[list[Any]] | None:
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


def _read_value(token: bytes, slot: Declared) -> Any:
    try:
        return _READERS[slot.kind](token)
    except ValueError as why:
        raise BadLine(f"slot {slot.name!r}: {quoted(token)} {why}") from None


def _reference(
    data: bytes, slots: Sequence[Declared], max_bad_lines: int
) -> tuple[Any, np.ndarray, np.ndarray]:
    examples, good, bad = read_lines(data, partial(read_line, slots=slots), max_bad_lines)
    columns = []
    for number, slot in enumerate(slots):
        lists = [example[number] for example in examples]
        flat = [value for values in lists for value in values]
        negative = huge = -1
        if slot.kind == "text":
            values: Any = pack_strings(flat)
        elif slot.kind == "float32":
            values = np.array(flat, np.float32)
        else:
            values = np.array([value % 2**64 for value in flat], np.uint64)
            negative = next((row for row, items in enumerate(lists) if min(items, default=0) < 0), -1)
            huge = next((row for row, items in enumerate(lists) if max(items, default=0) >= 2**63), -1)
        columns.append((values, offsets_of(lists), negative, huge))
    return columns, good, bad


def parse(
    data: bytes, line: int, slots: Sequence[Declared], prefix: str, max_bad_lines: int
) -> tuple[list[Parsed], np.ndarray, BadLines]:
    """The slots, the line of each example, and the bad lines."""
    if core := native.core():
        kinds = list(_READERS)
        declared = [(kinds.index(slot.kind), slot.width, slot.ragged) for slot in slots]
        columns, good, bad = core.parse_multislot(data, declared, chunks.MAX_EXAMPLE_VALUES, max_bad_lines)
    else:
        columns, good, bad = _reference(data, slots, max_bad_lines)
    problems = explain(data, bad, partial(read_line, slots=slots), prefix, line)
    return [Parsed(*column) for column in columns], good + line, problems


def _leading_slots(format: Format) -> list[Declared]:
    return [Declared(name, "text", ragged=False) for name in ("ins_id", "content") if getattr(format, name)]


def variable_jobs(
    input: Input, format: Format, variables: Sequence[Slot], max_bad_lines: int
) -> Generator[Job[tuple[Block, BadLines]], None, None]:
    """Parses straight into the variables' columns."""
    shapes = {variable.name: variable.type.item_shape for variable in variables}
    slots = _leading_slots(format)
    slots += [
        Declared(v.name, v.type.dtype, v.type.item_size, v.type.sequence is not None) for v in variables
    ]

    def parse_block(data: bytes, line: int) -> tuple[Block, BadLines]:
        parsed, lines, bad = parse(data, line, slots, input.prefix, max_bad_lines)
        origin = Origin.of_lines(input.prefix, lines)
        columns = {
            slot.name: _column(slot, values, shapes.get(slot.name, ()), origin)
            for slot, values in zip(slots, parsed, strict=True)
        }
        return Block(columns, len(lines), origin), bad

    return text_jobs(input, lambda head: Parser(parse_block))


def _column(slot: Declared, parsed: Parsed, shape: tuple[int, ...], origin: Origin) -> Column:
    values = parsed.values
    if slot.kind == "text":
        text, offsets = values[0].tobytes(), values[1].tolist()
        return np.array([text[a:b].decode() for a, b in pairwise(offsets)], np.dtypes.StringDType())
    if min(parsed.first_negative, parsed.first_huge) >= 0:
        raise DataError(
            f"{origin.where(parsed.first_negative)}: slot {slot.name!r} has a negative number here and an id "
            f"of 2**63 or more at {origin.where(parsed.first_huge)}; no 64-bit type fits both"
        )
    if slot.kind == "bool":
        values = values.astype(bool)
    elif slot.kind == "int64" and parsed.first_huge < 0:
        values = values.view(np.int64)
    values = values.reshape(-1, *shape)
    if not slot.ragged:
        return values
    return Ragged(values, parsed.offsets if slot.width == 1 else parsed.offsets // slot.width)


def count_slots(line: bytes) -> int:
    """How many slots a line has, or 0 if its counts don't add up."""
    tokens = split_tokens(line)
    slots = at = 0
    while at < len(tokens) and tokens[at].isdigit() and len(tokens[at]) < 20:
        slots, at = slots + 1, at + 1 + int(tokens[at])
    return slots if at == len(tokens) else 0


def jobs(input: Input, format: Format, request: Request) -> "Generator[Job[Rows], None, None]":
    """Without variables, every value stays text for the features to read."""
    from slotgraph.executor.feed.rows import Rows, string_lists

    def make_parser(head: bytes) -> Parser[Rows]:
        leading = _leading_slots(format)
        counts = Counter(filter(None, map(count_slots, head.lstrip().split(b"\n", 20)[:20])))
        count = max(counts, key=counts.__getitem__, default=0) - len(leading)
        names = format.columns or tuple(f"slot_{number}" for number in range(max(count, 1)))
        if count == len(names) - len(request.omissible):
            names = tuple(name for name in names if name not in request.omissible)
        slots = leading + [Declared(name, "text") for name in names]

        def parse_rows(data: bytes, line: int) -> Rows:
            parsed, lines, bad = parse(data, line, slots, input.prefix, request.max_bad_lines)
            columns = {s.name: string_lists(p.values, p.offsets) for s, p in zip(slots, parsed, strict=True)}
            origin = Origin.of_lines(input.prefix, lines)
            return Rows(columns, len(lines), origin, bad, format=replace(format, columns=names), slots=True)

        return Parser(parse_rows)

    return text_jobs(input, make_parser)
