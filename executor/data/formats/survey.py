"""Learns from the start or the footer of each file which columns it has, and about how many rows."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from slotgraph.executor.data.files.chunks import check_text, count_lines, last_line_end
from slotgraph.executor.data.files.opening import file_size, open_text
from slotgraph.executor.data.files.partitions import partition_of
from slotgraph.executor.data.formats import parquet
from slotgraph.executor.data.formats.dialect import sniff
from slotgraph.executor.data.formats.format import Format, ReadOptions
from slotgraph.executor.data.rows import plain_name
from slotgraph.graph.errors import DataError

_HEAD_BYTES = 1 << 16
_HEAD_LINES = 20


def _head(path: str, format: Format) -> bytes:
    with open_text(path, format.encoding) as stream:
        return stream.read(_HEAD_BYTES)


def _column_names(path: str, format: Format) -> list[str]:
    """Returns a file's column names, or [] on an error, which reading the file will report later."""
    with suppress(DataError):
        if format.name == "parquet":
            return parquet.column_names(path)
        head = _head(path, format)
        head = b"".join(head[: last_line_end(head)].lstrip(b"\r\n").splitlines(True)[:_HEAD_LINES])
        check_text(head, path, 1)
        return list(filter(None, sniff(head, replace(format, decimal="."), ReadOptions(), path).names))
    return []


def with_uneven_columns(format: Format, files: Sequence[str]) -> Format:
    """Sets the format's `may_lack` to the columns that some of the files have, and others don't."""
    names_own_columns = format.header is not False and not format.columns
    if len(files) < 2 or "may_lack" not in format.definition.options or not names_own_columns:
        return format
    layouts = dict.fromkeys(
        (*names, *partition_of(path)) for path in files if (names := _column_names(path, format))
    )
    every = {plain_name(name): name for layout in reversed(layouts) for name in layout}
    common = set(every).intersection(*(map(plain_name, layout) for layout in layouts))
    uneven = sorted(name for key, name in every.items() if key not in common)
    # Files with nothing in common are not parts of one table.
    if not (uneven and common):
        return format
    return replace(format, may_lack=tuple(dict.fromkeys([*(format.may_lack or ()), *uneven])))


def _row_count(path: str, format: Format) -> float:
    if format.name == "parquet":
        return parquet.row_count(path)
    head = _head(path, format)
    if len(head) == _HEAD_BYTES:
        return max(count_lines(head), 1) * max(file_size(path) / _HEAD_BYTES, 1)
    has_header = format.name == "csv" and format.header is not False
    return max(len(head.splitlines()) - has_header, 0)


def files_of_rows(files: Sequence[str], format: Format, most: int) -> np.ndarray:
    """Returns the number of each row's file, for all the rows, or for `most` that are evenly spaced."""
    ends = np.cumsum([_row_count(path, format) for path in files])
    if not ends[-1]:
        return np.arange(len(files))
    return np.searchsorted(ends, np.linspace(0, ends[-1], min(int(ends[-1]), most), endpoint=False), "right")
