"""Lines whose tokens name their own slot: slot:id, id:slot, libsvm and libffm."""

import re
from collections.abc import Generator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from slotgraph.executor import native
from slotgraph.executor.data import chunks
from slotgraph.executor.data.chunks import Input, Job, Parser, text_jobs
from slotgraph.executor.data.columns import Origin
from slotgraph.executor.data.formats.format import Format, Request
from slotgraph.executor.data.formats.lines import (
    BadLine,
    explain,
    offsets_of,
    pack_strings,
    read_lines,
    split_tokens,
)
from slotgraph.executor.data.rows import Rows, plain_name, string_lists
from slotgraph.executor.data.tokens import OTHER, cell_number, quoted
from slotgraph.graph.errors import DataError

MAX_SLOTS = 4096

# In the order of the native core's Layout: how a token is spelt, and its pattern.
_LAYOUTS = {
    "slot:id": ("slot:id", re.compile(rb"(?P<tag>[^:]+):(?P<value>[^:]*)")),
    "id:slot": ("id:slot", re.compile(rb"(?P<value>[^:]*):(?P<tag>[^:]+)")),
    "libsvm": ("index:value", re.compile(rb"(?P<value>[^:]+):(?P<weight>[^:]+)")),
    "libffm": ("field:index:value", re.compile(rb"(?P<tag>\d+):(?P<value>[^:]+):(?P<weight>[^:]+)")),
}


class Entry(NamedTuple):
    """One token of a line: its slot, its value and its weight."""

    tag: bytes = b"features"
    value: bytes = b""
    weight: bytes = b""


def read_line(line: bytes, layout: str, tags: dict[bytes, None]) -> list[Entry] | None:
    """A good line's slots are added to `tags`."""
    spelling, pattern = _LAYOUTS[layout]
    labelled = layout in ("libsvm", "libffm")
    tokens = split_tokens(line.partition(b"#")[0] if labelled else line)
    if len(tokens) > chunks.MAX_EXAMPLE_VALUES:
        raise BadLine(f"{len(tokens):,} values pass the limit of {chunks.MAX_EXAMPLE_VALUES:,} in an example")
    entries: list[Entry] = []
    for token in tokens:
        if labelled and not entries and b":" not in token:
            entries.append(Entry(b"label", token))
        elif match := pattern.fullmatch(token):
            entry = Entry(**match.groupdict())
            entries.append(
                Entry(b"qid", entry.weight) if (layout, entry.value) == ("libsvm", b"qid") else entry
            )
        else:
            raise BadLine(f"{quoted(token)} is not of the form {spelling}")
    new = {entry.tag: None for entry in entries if entry.tag not in tags}
    if len(tags) + len(new) > MAX_SLOTS:
        advice = "" if labelled else f"; if tokens are not {spelling}, set the format's `order`"
        raise BadLine(f"slot {quoted(list(new)[-1])} passes the limit of {MAX_SLOTS} different slots{advice}")
    tags.update(new)
    return entries or None


def _reference(data: bytes, layout: str, max_bad_lines: int) -> tuple[Any, np.ndarray, np.ndarray]:
    tags: dict[bytes, None] = {}
    examples, good, bad = read_lines(data, partial(read_line, layout=layout, tags=tags), max_bad_lines)
    slots: dict[bytes, list[list[Entry]]] = {tag: [[] for _ in examples] for tag in tags}
    for row, example in enumerate(examples):
        for entry in example:
            slots[entry.tag][row].append(entry)
    columns = []
    for tag, lists in slots.items():
        values = pack_strings([entry.value for entries in lists for entry in entries])
        weights = pack_strings([entry.weight for entries in lists for entry in entries if entry.weight])
        columns.append((tag, values, weights, offsets_of(lists)))
    return columns, good, bad


def parse(data: bytes, line: int, format: Format, prefix: str, max_bad_lines: int) -> Rows:
    layout = format.order or format.name
    if core := native.core():
        limits = (chunks.MAX_EXAMPLE_VALUES, MAX_SLOTS, max_bad_lines)
        slots, good, bad = core.parse_tagged(data, list(_LAYOUTS).index(layout), *limits)
    else:
        slots, good, bad = _reference(data, layout, max_bad_lines)
    columns, weighted = {}, {}
    for tag, values, weights, offsets in slots:
        name = f"field_{tag.decode()}" if layout == "libffm" and tag.isdigit() else tag.decode()
        columns[name] = string_lists(values, offsets)
        if len(weights[0]):
            weighted[name] = f"{name}_value"
            columns[weighted[name]] = string_lists(weights, offsets)
    read = partial(read_line, layout=layout, tags=dict.fromkeys(slot[0] for slot in slots))
    problems = explain(data, bad, read, prefix, line)
    origin = Origin.of_lines(prefix, good + line)
    return Rows(columns, len(good), origin, problems, format=format, slots=True, weights=weighted)


def jobs(input: Input, format: Format, request: Request) -> Generator[Job[Rows], None, None]:
    def make_parser(head: bytes) -> Parser[Rows]:
        settled = format
        if format.name == "slot" and format.order is None:
            settled = replace(format, order=_guess_order(head, request, input.path))
        return Parser(
            partial(parse, format=settled, prefix=input.prefix, max_bad_lines=request.max_bad_lines)
        )

    return text_jobs(input, make_parser)


def _guess_order(head: bytes, request: Request, path: str) -> str:
    """Slots are on the side that has words, or all the names asked for, or far fewer distinct values."""
    pairs = [token.split(b":") for token in split_tokens(head)[:20_000]]
    sides = [{pair[side].decode(errors="replace") for pair in pairs if len(pair) == 2} for side in (0, 1)]
    wanted = set() if request.everything else set(map(plain_name, request.columns))
    words = [any(cell_number(name.encode())[1] == OTHER for name in side) for side in sides]
    shares = [len(wanted & set(map(plain_name, side))) / max(len(side), 1) for side in sides]
    evidence = [
        (len(sides[1]) > 4 * len(sides[0]), len(sides[0]) > 4 * len(sides[1])),
        (words[0], words[1]),
        (shares[0] > 2 * shares[1], shares[1] > 2 * shares[0]),
        (not sides[0], False),  # no token is well formed, which parsing will report
    ]
    for left, right in evidence:
        if left != right:
            return "slot:id" if left else "id:slot"
    raise DataError(
        f"{path}: its tokens could be slot:id or id:slot; set the format's `order` to one of these"
    )
