"""Parses lines whose tokens name their own slot: slot:id, id:slot, libsvm, libffm and Vowpal Wabbit."""

import re
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from slotgraph.executor import native
from slotgraph.executor.data.columns import Origin
from slotgraph.executor.data.files import chunks
from slotgraph.executor.data.files.chunks import Chunk, ChunkedFile, Parser, text_chunker
from slotgraph.executor.data.files.query_sizes import QuerySizes, has_query_sizes
from slotgraph.executor.data.formats import vowpal_wabbit
from slotgraph.executor.data.formats.format import Format, ReadOptions
from slotgraph.executor.data.formats.lines import (
    BadLine,
    Entry,
    explain,
    offsets_of,
    pack_strings,
    read_lines,
    split_tokens,
)
from slotgraph.executor.data.rows import RawRows, absent_names, find_name, plain_name, string_lists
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
_LAYOUTS |= {"weighted libsvm": _LAYOUTS["libsvm"], "vw": _LAYOUTS["libsvm"]}
_WEIGHTED_LABEL = re.compile(rb"([-+]?[01](?:\.0*)?):[\d.]+(?:[eE][-+]?\d+)?")


def _read_entries(tokens: list[bytes], layout: str, labelled: bool) -> list[Entry]:
    spelling, pattern = _LAYOUTS[layout]
    entries: list[Entry] = []
    for token in tokens:
        if not entries and layout == "weighted libsvm":
            label, colon, weight = token.partition(b":")
            entries += [Entry(b"label", label), Entry(b"weight", weight if colon else b"1")]
        elif labelled and not entries and b":" not in token:
            entries.append(Entry(b"label", token))
        elif match := pattern.fullmatch(token):
            entry = Entry(**match.groupdict())
            is_query = layout.endswith("libsvm") and entry.value == b"qid"
            entries.append(Entry(b"qid", entry.weight) if is_query else entry)
        else:
            raise BadLine(f"{quoted(token)} is not of the form {spelling}")
    return entries


def read_line(line: bytes, layout: str, tags: dict[bytes, None]) -> list[Entry] | None:
    """Parses a line into entries, or None if it has none. A good line's slots are added to `tags`."""
    spelling, labelled = _LAYOUTS[layout][0], "lib" in layout
    tokens = split_tokens(line.partition(b"#")[0] if labelled else line)
    if len(tokens) > chunks.MAX_EXAMPLE_VALUES:
        raise BadLine(f"{len(tokens):,} values pass the limit of {chunks.MAX_EXAMPLE_VALUES:,} in an example")
    entries = (
        vowpal_wabbit.read_entries(tokens)
        if tokens and layout == "vw"
        else _read_entries(tokens, layout, labelled)
    )
    new = {entry.tag: None for entry in entries if entry.tag not in tags}
    if len(tags) + len(new) > MAX_SLOTS:
        advice = "" if ":" not in layout else f"; if tokens are not {spelling}, set the format's `order`"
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


def parse(data: bytes, line: int, format: Format, prefix: str, max_bad_lines: int) -> RawRows:
    layout = format.order or ("weighted libsvm" if format.weighted else format.name)
    if core := native.core():
        limits = (chunks.MAX_EXAMPLE_VALUES, MAX_SLOTS, max_bad_lines)
        slots, good, bad = core.parse_tagged(data, list(_LAYOUTS).index(layout), *limits)
    else:
        slots, good, bad = _reference(data, layout, max_bad_lines)
    columns, weighted = {}, {}
    for tag, values, weights, offsets in slots:
        name = f"field_{tag.decode()}" if layout == "libffm" and tag.isdigit() else tag.decode()
        name = vowpal_wabbit.column_name(tag) if layout == "vw" else name
        columns[name] = string_lists(values, offsets)
        if len(weights[0]):
            columns[f"{name}_value"] = string_lists(weights, offsets)
            # Vowpal Wabbit's values are optional, and a namespace without any needs no weights.
            if layout != "vw" or weights[0].tobytes() != b"1" * offsets[-1]:
                weighted[name] = f"{name}_value"
    read = partial(read_line, layout=layout, tags=dict.fromkeys(slot[0] for slot in slots))
    problems = explain(data, bad, read, prefix, line)
    origin = Origin.of_lines(prefix, good + line)
    return RawRows(
        columns, len(good), origin, problems, format=format, slots=layout != "vw", weights=weighted
    )


def _kept_apart(rows: RawRows, read_options: ReadOptions) -> RawRows:
    """Adds null columns for absent slots, so that a wanted `a` is not matched to a present `A`."""
    if rows.format and not read_options.everything:
        exact = {*read_options.exact, *rows.format.definition.columns}.intersection(read_options.columns)
        absent = {*absent_names(read_options.columns, rows.columns), *exact.difference(rows.columns)}
        for name in sorted(absent.difference(read_options.elsewhere)):
            if find_name(name, rows.columns):
                rows.columns[name] = pa.nulls(rows.size, pa.large_list(pa.large_string()))
    return rows


def chunks_of(
    input: ChunkedFile, format: Format, read_options: ReadOptions
) -> Generator[Chunk[RawRows], None, None]:
    def make_parser(head: bytes) -> Parser[RawRows]:
        settled = format
        if format.name == "slot" and format.order is None:
            settled = replace(format, order=_guess_order(head, read_options, input.path))
        if format.name == "libsvm" and format.weighted is not False:
            lines = [line for line in head.split(b"\n", 200)[:200] if split_tokens(line.partition(b"#")[0])]
            # Lines that are to be scored may have no label, and then start with a feature.
            is_weighted = not read_options.scoring or all(_is_label(line.split()[0]) for line in lines)
            settled = replace(
                format,
                weighted=(
                    is_weighted if format.weighted else not read_options.scoring and has_label_weights(lines)
                )
                or None,
            )

        def parsed(data: bytes, line: int) -> RawRows:
            rows = parse(data, line, settled, input.prefix, read_options.max_bad_lines)
            if sizes and "qid" not in rows.columns:
                groups = pa.array(sizes.groups(rows.origin.take(np.arange(rows.size)).lines, head)).cast(
                    pa.large_string()
                )
                rows.columns["qid"] = pa.LargeListArray.from_arrays(np.arange(rows.size + 1), groups)
            return _kept_apart(rows, read_options)

        return Parser(parsed)

    sizes, chunk = QuerySizes(input) if format.name == "libsvm" and has_query_sizes(input) else None, None
    with closing(text_chunker(input, make_parser)) as every:
        for chunk in every:
            yield chunk
    if sizes and chunk:
        sizes.check_total(chunk.offset, chunk.line)


def has_label_weights(lines: list[bytes]) -> bool:
    """Returns whether libsvm lines start with `label:weight`: two classes, followed by rising indices."""
    rows = [split_tokens(line.partition(b"#")[0]) for line in lines]
    firsts = [tokens[0] for tokens in rows if tokens]
    if b":" not in b"".join(firsts) or not all(map(_is_label, firsts)):
        return False
    if len({float(token.partition(b":")[0]) for token in firsts}) != 2:
        return False
    indices = [
        [token.partition(b":")[0] for token in tokens[1:] if not token.startswith(b"qid:")] for tokens in rows
    ]
    return any(indices) and all(
        all(map(bytes.isdigit, own)) and own == sorted(set(own), key=lambda index: (len(index), index))
        for own in indices
    )


def _is_label(token: bytes) -> bool:
    return bool(_WEIGHTED_LABEL.fullmatch(token if b":" in token else token + b":1"))


def _guess_order(head: bytes, read_options: ReadOptions, path: str) -> str:
    """Guesses whether tokens are slot:id or id:slot.

    Slots are on the side with far fewer distinct values, or else with words, or else with the wanted names.
    """
    pairs = [token.split(b":") for token in split_tokens(head)[:20_000]]
    sides = [{pair[side].decode() for pair in pairs if len(pair) == 2} for side in (0, 1)]
    wanted = set() if read_options.everything else set(map(plain_name, read_options.columns))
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
