"""Parses JSON Lines: an object on each line. A key that a line leaves out is a missing value."""

import json
from collections.abc import Generator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from slotgraph.executor.data.arrow_columns import is_list, readable
from slotgraph.executor.data.columns import Origin
from slotgraph.executor.data.files.chunks import Chunk, ChunkedFile, Parser, count_lines, text_chunker
from slotgraph.executor.data.formats.format import Format, ReadOptions
from slotgraph.executor.data.formats.lines import BadLine, explain, read_lines
from slotgraph.executor.data.python.typed_parts import flattened, match_names
from slotgraph.executor.data.rows import RawRows, absent_names, as_text, find_name
from slotgraph.graph.errors import DataError

MAX_KEYS, _MOST_DEPTH = 4096, 64
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise BadLine(f"the key {max(record, key=keys.count)!r} is given twice")
    return record


def _spelt_as_float(number: str) -> str | None:
    """Respells a number as in a chunk that Arrow reads, 2.10 as 2.1, unless a float would round it."""
    if number == "NaN":
        return None
    return repr(float(number)) if abs(float(number)) < 2**53 else number


# Numbers stay text, so that no id is rounded.
_decode = json.JSONDecoder(
    parse_int=str, parse_float=_spelt_as_float, parse_constant=_spelt_as_float, object_pairs_hook=_unique_keys
).decode


def _by_field(value: Any) -> Any:
    """Turns each list of objects into an object of lists."""
    if isinstance(value, dict):
        return {key: _by_field(each) for key, each in value.items()}
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        items = list(map(flattened, value))
        return {key: [item.get(key) for item in items] for key in dict.fromkeys(k for i in items for k in i)}
    return value


def read_line(line: bytes) -> dict[str, Any] | None:
    if not line.strip():
        return None
    try:
        if not isinstance(record := _decode(line.decode().removeprefix("\ufeff")), dict):
            raise BadLine("the line is JSON, but not an object; each line must hold one {...}")
        record = flattened(_by_field(record))
        if b"\\u" in line:
            json.dumps(record, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise BadLine(f"the line is not one JSON object: {error.msg}, at character {error.colno}") from None
    except UnicodeEncodeError:
        raise BadLine("the line escapes half of a surrogate pair, which is no character") from None
    except RecursionError:
        raise BadLine("the line is nested too deeply") from None
    return record


def _with_text_for_times(type: Any) -> Any:
    if pa.types.is_struct(type):
        return pa.struct([field.with_type(_with_text_for_times(field.type)) for field in type])
    if pa.types.is_list(type):
        return pa.list_(_with_text_for_times(type.value_type))
    return pa.string() if pa.types.is_timestamp(type) else type


def _may_be_rounded(column: Any) -> bool:
    values = column.flatten() if is_list(column) else column
    return pa.types.is_floating(values.type) and (pc.max(pc.abs(values)).as_py() or 0) >= 2**53


def _parse_regular(data: bytes) -> dict[str, Any] | None:
    """Parses a chunk with Arrow, or returns None where that is not safe.

    Arrow is fast, but reports no line numbers, and gives each key one type.
    """
    lines = count_lines(data)
    if not data.startswith(b"{") or data.count(b"\n{") != lines - 1 or not _is_modest(data):
        return None
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    try:
        table = pyarrow.json.read_json(pa.BufferReader(data), reading)
        if (as_written := pa.schema(_with_text_for_times(pa.struct(table.schema)))) != table.schema:
            table = pyarrow.json.read_json(
                pa.BufferReader(data), reading, pyarrow.json.ParseOptions(as_written)
            )
        table.validate(full=True)
    except pa.ArrowException:
        return None
    columns = readable({name: table[name].combine_chunks() for name in table.column_names})[0]
    return None if len(table) != lines or any(map(_may_be_rounded, columns.values())) else columns


def _is_modest(data: bytes) -> bool:
    """Returns whether the nesting is shallow enough for Arrow, which recurses until its stack overflows."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in data else data
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    is_quote = marks == ord('"')
    brackets = marks[~(is_quote | np.logical_xor.accumulate(is_quote))]  # those outside strings
    depths = np.cumsum(np.where((brackets == ord("{")) | (brackets == ord("[")), 1, -1))
    return bool(depths.max(initial=0) <= _MOST_DEPTH)


def _parse(data: bytes, line: int, format: Format, read_options: ReadOptions, prefix: str) -> RawRows:
    if (columns := _parse_regular(data)) is not None:
        good, bad = np.arange(count_lines(data)), np.empty(0, np.int64)
    else:
        records, good, bad = read_lines(data, read_line, read_options.max_bad_lines)
        names = dict.fromkeys(name for record in records for name in record)
        _check_keys(len(names), prefix, line)
        columns = {name: as_text([record.get(name) for record in records]) for name in names}
    _check_keys(len(columns), prefix, line)
    absent = absent_names(_own_columns(read_options), columns)
    columns |= {name: pa.nulls(len(good)) for name in absent if not read_options.everything}
    return RawRows(
        columns,
        len(good),
        Origin.of_lines(prefix, good + line),
        explain(data, bad, read_line, prefix, line),
        format,
    )


def _own_columns(read_options: ReadOptions) -> list[str]:
    return [name for name in read_options.columns if not find_name(name, read_options.elsewhere)]


def _check_keys(count: int, prefix: str, line: int) -> None:
    if count > MAX_KEYS:
        raise DataError(
            f"{prefix}{line}: the lines from here on have over {MAX_KEYS:,} different keys, the limit"
        )


def chunks_of(
    input: ChunkedFile, format: Format, read_options: ReadOptions
) -> Generator[Chunk[RawRows], None, None]:
    def make_parser(head: bytes) -> Parser[RawRows]:
        first = _parse(
            head.rstrip() + b"\n",
            1,
            format,
            ReadOptions(everything=True, max_bad_lines=len(head)),
            input.prefix,
        )
        try:
            if first.size and not read_options.everything:
                match_names(_own_columns(read_options), first.columns)
        except DataError as problem:
            raise DataError(f"{input.prefix.removesuffix(':')} {problem}") from None
        return Parser(partial(_parse, format=format, read_options=read_options, prefix=input.prefix))

    return text_chunker(input, make_parser)
