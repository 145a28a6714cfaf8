"""Parses CSV and the tab-separated formats with fixed columns.

Cells stay text, so that no guessed type rounds an id.
"""

import re
from collections.abc import Generator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from slotgraph.executor.data.columns import Origin
from slotgraph.executor.data.files.chunks import (
    BadLines,
    Chunk,
    ChunkedFile,
    Parser,
    count_lines,
    last_line_end,
    text_chunker,
)
from slotgraph.executor.data.formats.dialect import DelimitedRow, Dialect, sniff, split_records
from slotgraph.executor.data.formats.format import Format, ReadOptions
from slotgraph.executor.data.rows import RawRows, Unsplit, plain_name, select_names
from slotgraph.executor.data.tokens import quoted
from slotgraph.graph.errors import DataError


def chunks_of(
    input: ChunkedFile, format: Format, read_options: ReadOptions
) -> Generator[Chunk[RawRows | Unsplit], None, None]:
    def make_parser(head: bytes) -> Parser[RawRows | Unsplit]:
        dialect = sniff(head, format, read_options, input.prefix)
        table = _Table(dialect, format, read_options, input.prefix)
        start = sum(len(line) + 1 for line in head.split(b"\n", dialect.header_lines)[: dialect.header_lines])
        return Parser(table.unsplit if read_options.unsplit else table.parse, start, table.last_record_end)

    return text_chunker(input, make_parser)


class _Table:
    """Parses the chunks of one delimited file, whose dialect is known."""

    def __init__(self, dialect: Dialect, format: Format, read_options: ReadOptions, prefix: str) -> None:
        self._dialect = dialect
        self._prefix = prefix
        self._format, self._doubts_quotes = replace(format, **dialect.settled), format.quoted is None
        self._empty_width = len(dialect.names) if read_options.scoring else None
        self._unquotes = not dialect.quoted and format.quoted is None
        wanted = () if read_options.everything else read_options.columns
        names = select_names(filter(None, dialect.names), wanted, read_options.optional)
        self._wanted = {name: dialect.names.index(name) for name in names}
        edge = re.escape(dialect.delimiter).encode()
        opening = rb"(?:(?<![^%s\n])|(?<=%s ))" % (edge, edge)
        cell = rb'%s"(?>(?:[^"]+|"")*)"' % opening
        self._records = re.compile(rb'(?:(?>(?:[^"\n]+|%s|(?!%s)")*)\n)*' % (cell, opening))
        self._empty_record = re.compile(rb'(?m)^[%s "]*\r?\n' % edge)
        # Concatenated files repeat their header.
        self._header = sorted(map(plain_name, filter(None, dialect.names))) if dialect.header_lines else []
        longest = re.escape(max(dialect.names, key=len)).encode()
        self._header_name = (
            re.compile(rb'%s(?=[%s\r\n" ])' % (longest, edge)) if len(self._header) > 1 else None
        )

    def last_record_end(self, data: bytes) -> int:
        """Returns the offset after the last whole record. A newline inside quotes does not end one."""
        if self._empty_width == 1:  # blank lines are then records, except at the end of the file
            data = data[: data.find(b"\n", len(data.rstrip())) + 1 or None] if data.strip() else b""
        match = self._records.match(data) if self._dialect.quoted and b'"' in data else None
        return match.end() if match else last_line_end(data)

    def _is_header(self, cells: list[str]) -> bool:
        if not self._header_name or len(cells) < len(self._header):
            return False
        return sorted(filter(None, (plain_name(cell.strip('\ufeff" ')) for cell in cells))) == self._header

    def _repeats_header(self, data: bytes) -> bool:
        end = 0
        while self._header_name and (found := self._header_name.search(data, end)):
            start, end = data.rfind(b"\n", 0, found.start()) + 1, data.find(b"\n", found.start())
            if self._is_header(data[start:end].decode().split(self._dialect.delimiter)):
                return True
        return False

    def _delimited(self, data: bytes) -> bytes:
        written, delimiter = self._dialect.written, self._dialect.delimiter
        return data if written == delimiter else data.replace(written.encode(), delimiter.encode())

    def unsplit(self, data: bytes, line: int) -> RawRows | Unsplit:
        dialect, split = self._dialect, partial(self.parse, data, line)
        if self._repeats_header(data := self._delimited(data)):
            return split()
        return Unsplit(
            data, dialect.delimiter, dialect.names, dialect.decimal_comma, self._prefix, line, split
        )

    def parse(self, data: bytes, line: int) -> RawRows:
        bad, data = BadLines(), self._delimited(data)
        regular = None if self._repeats_header(data) else self._parse_regular(data)
        columns, lines = regular or self._parse_carefully(data, line, bad)
        if self._unquotes and b'"' in data:
            columns = [pc.replace_substring_regex(column, r'^ *"(.*)" *$', r"\1") for column in columns]
        origin = Origin.of_lines(self._prefix, lines + line)
        named = dict(zip(self._wanted, columns, strict=True))
        return RawRows(
            named, len(lines), origin, bad, self._format, decimal_comma=self._dialect.decimal_comma
        )

    def _parse_regular(self, data: bytes) -> tuple[list[Any], np.ndarray] | None:
        """Parses a chunk with Arrow, or returns None unless every line is one good record.

        Arrow is fast, but reports no line numbers.
        """
        dialect = self._dialect
        if not self._wanted or (
            dialect.quoted and b'"' in data and f'{dialect.delimiter} "'.encode() in data
        ):
            return None
        numbers = [str(number) for number in range(len(dialect.names))]
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(column_names=numbers, use_threads=False, block_size=len(data) + 1),
                pyarrow.csv.ParseOptions(
                    delimiter=dialect.delimiter,
                    quote_char=dialect.quoted and '"',
                    newlines_in_values=dialect.quoted,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(numbers, pa.large_string()),
                    include_columns=[numbers[number] for number in self._wanted.values()],
                    check_utf8=False,
                ),
            )
        except pa.ArrowInvalid:
            return None
        if len(table) != count_lines(data):
            return None
        columns = [
            column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns
        ]
        may_be_empty = all(
            pc.min(pc.binary_length(pc.ascii_trim_whitespace(c))).as_py() == 0 for c in columns
        )
        if may_be_empty and self._empty_record.search(data):
            return None
        return columns, np.arange(len(table))

    def _parse_carefully(self, data: bytes, line: int, bad: BadLines) -> tuple[list[Any], np.ndarray]:
        good, dialect, lines = [], self._dialect, data.decode().split("\n")[:-1]
        for record in split_records(lines, dialect.delimiter, dialect.quoted, self._empty_width):
            if self._is_header(record.cells):
                self._check_order(record, line)
            elif (
                problem := self._quote_problem(record, lines)
                or record.problem
                or self._width_problem(record.cells)
            ):
                # Lines that a quote swallowed are each lost, so each counts.
                count = record.stop - record.first if "`quoted`" in problem else 1
                bad.add(count, line + record.first, f"{self._prefix}{line + record.first}: {problem}")
            else:
                good.append(record)
        columns = [
            pa.array([r.cells[number] for r in good], pa.large_string()) for number in self._wanted.values()
        ]
        return columns, np.array([record.first for record in good], np.int64)

    def _check_order(self, header: DelimitedRow, line: int) -> None:
        names = [plain_name(cell.strip('\ufeff" ')) for cell in header.cells]
        if list(filter(None, names)) != [plain_name(name) for name in self._dialect.names if name]:
            raise DataError(
                f"{self._prefix}{line + header.first}: the header comes again here, "
                "with its columns in another "
                "order; give the parts as separate files"
            )

    def _quote_problem(self, record: DelimitedRow, lines: list[str]) -> str | None:
        """Reports a multi-line record whose lines each look like a row, which two stray quotes can cause."""
        own, delimiters = lines[record.first : record.stop], len(self._dialect.names) - 1
        if len(own) == 1 or not (self._doubts_quotes and delimiters) or record.problem:
            return None
        if any(each.count(self._dialect.delimiter) != delimiters for each in own if each.strip()):
            return None
        return (
            f"a quote joins this line to the next {len(own) - 1}, though each looks like a row; set the "
            "format's `quoted` to false if quotes are plain text, or to true if they are one record"
        )

    def _width_problem(self, cells: list[str]) -> str | None:
        names = self._dialect.names
        if len(cells) == len(names):
            return None
        counts = f"{len(cells)} instead of {len(names)}"
        if len(cells) > len(names):
            has_list = any(
                cell.lstrip().startswith("[") and not cell.rstrip().endswith("]") for cell in cells
            )
            advice = (
                f"; a list that holds {self._dialect.written!r} needs quotes around it" if has_list else ""
            )
            extra = quoted(cells[len(names)])
            return f"too many columns, {counts}: {extra} follows the last, {names[-1]!r}{advice}"
        return (
            f"too few columns, {counts}: the line ends with {quoted(cells[-1])}, before {names[len(cells)]!r}"
        )
