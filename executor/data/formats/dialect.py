"""Decides from the head of a delimited file how it is written, or says which option would."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from slotgraph.executor.data import chunks
from slotgraph.executor.data.formats.format import Format, Request
from slotgraph.executor.data.rows import plain_name
from slotgraph.executor.data.tokens import NUMBER, cell_number, quoted
from slotgraph.graph.errors import DataError

_DELIMITERS = "\t;,|"  # where several fit equally, the earlier is less likely to be part of a cell
_SAMPLE_LINES = 200


@dataclass(frozen=True)
class Dialect:
    """How one delimited file is written."""

    delimiter: str
    quoted: bool
    names: tuple[str, ...]  # "" for a column that has none, which is never read
    header_lines: int  # the header and all that is above it
    decimal_comma: bool


class Record(NamedTuple):
    """One row of a delimited file: the lines that it spans, its cells, and what is wrong with it."""

    first: int  # its lines, counted from 0
    stop: int
    cells: list[str]
    problem: str | None = None


def split_records(lines: Sequence[str], delimiter: str, quoting: bool) -> Iterator[Record]:
    """The records that aren't blank."""
    csv.field_size_limit(max(csv.field_size_limit(), chunks.MAX_LINE_BYTES))
    quotes = csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE
    options: dict[str, Any] = {"delimiter": delimiter, "quoting": quotes}
    options["skipinitialspace"] = delimiter != " "
    lines = [line.rstrip("\r" if delimiter == " " else " \r") + "\n" for line in lines]
    reader = csv.reader(lines, **options)
    while (first := reader.line_num) < len(lines):
        try:
            cells = next(reader)
            if reader.line_num > first + 1:
                # A stray quote would otherwise swallow every line up to the next one.
                next(csv.reader(lines[first : reader.line_num], **options, strict=True))
        except csv.Error:
            spans_lines = reader.line_num > first + 1
            problem = chunks.UNCLOSED_QUOTE if spans_lines else "the line has a stray carriage return"
            yield Record(first, reader.line_num, [], problem)
        else:
            if any(cell.strip() for cell in cells):
                yield Record(first, reader.line_num, cells)


def sniff(head: bytes, format: Format, request: Request, prefix: str) -> Dialect:
    text = head.decode()
    lines = text.split("\n")[: _SAMPLE_LINES + text.count("\n", 0, len(text) - len(text.lstrip()))]
    fixed = tuple(format.definition.columns)
    wanted = set(map(plain_name, request.columns))
    # The tab-separated formats hold free text, in which a quote is only a quote.
    quoting = not fixed if format.quoted is None else format.quoted
    splits = {
        delimiter: [record for record in split_records(lines, delimiter, quoting) if not record.problem]
        for delimiter in format.delimiter or _DELIMITERS
    }
    delimiter = max(splits, key=lambda candidate: _fit(splits[candidate], wanted))
    if fixed and format.delimiter is None and abs(_usual_width(splits[delimiter]) - len(fixed)) > 1:
        delimiter = "\t"
    if fixed and format.quoted is None and delimiter != "\t":
        quoting = True
        splits[delimiter] = list(split_records(lines, delimiter, quoting))
    records = splits[delimiter]
    given = fixed or format.columns
    if not records:
        names, header_lines = given or ("",), 0
    elif given or format.header is False:
        names, header_lines = _positional_names(records, given, format, request)
    else:
        names, header_lines = _header_names(records, format, wanted, prefix)
    body = [record for record in records if record.first >= header_lines]
    # Some writers end every line with the delimiter.
    if body and all(len(r.cells) == len(names) + 1 and not r.cells[-1].strip() for r in body):
        names += ("",)
    decimal = format.decimal or _guess_decimal(text, delimiter, prefix)
    return Dialect(delimiter, quoting, names, header_lines, decimal == ",")


def _usual_width(records: Sequence[Record]) -> int:
    widths = Counter(len(record.cells) for record in records)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _matches(record: Record, names: set[str]) -> int:
    return len(names & {plain_name(cell.strip('"')) for cell in record.cells})


def _fit(records: Sequence[Record], wanted: set[str]) -> tuple[int, float]:
    """The wanted names that a delimiter reveals, then how regular it makes the file."""
    width = _usual_width(records)
    regular = sum(len(record.cells) == width for record in records) / len(records) if width > 1 else 0
    return max((_matches(record, wanted) for record in records[:50]), default=0), regular


def _positional_names(
    records: Sequence[Record], given: tuple[str, ...] | None, format: Format, request: Request
) -> tuple[tuple[str, ...], int]:
    width = _usual_width(records)
    names = given or tuple(f"c{number}" for number in range(width))
    if width == len(names) - len(request.omissible):
        names = tuple(name for name in names if name not in request.omissible)
    if format.header is not None:
        return names, records[0].stop if format.header else 0
    # Here a header is optional, so only a line that spells out the names, or the label's, counts as one.
    for record in records[:10]:
        cells = [plain_name(cell.strip('"')) for cell in record.cells]
        same = [name for name, cell in zip(names, cells, strict=False) if plain_name(name) == cell]
        if len(cells) == len(names) and ("label" in same or len(same) == len(names)):
            return names, record.stop
        if len(cells) == len(names) and any(map(_is_number, cells)):
            break
    return names, 0


def _is_number(cell: str) -> bool:
    return cell_number(cell.replace(",", ".").encode())[1] == NUMBER


def _first_whole_record(records: Sequence[Record]) -> Record:
    """Titles and notes have fewer cells than the table, or are padded with empty ones."""
    width = _usual_width(records)
    ends_in_delimiter = not any(record.cells[-1].strip() for record in records if len(record.cells) == width)
    full = [record for record in records if 2 * sum(bool(cell.strip()) for cell in record.cells) > width]
    whole = (record for record in full if width - ends_in_delimiter <= len(record.cells) <= width)
    return next(whole, records[0])


def _header_names(
    records: Sequence[Record], format: Format, wanted: set[str], prefix: str
) -> tuple[tuple[str, ...], int]:
    header = max(records[:50], key=lambda record: _matches(record, wanted))
    if not _matches(header, wanted):
        header = _first_whole_record(records)
    number = next(filter(_is_number, header.cells), None)
    if number is not None and not format.header and not _matches(header, wanted - {plain_name(number)}):
        raise DataError(
            f"{prefix}{header.first + 1}: this line holds the number {quoted(number)}, so it may be no "
            "header; set the format's `header` to false (columns are then c0, c1, ...) or to true"
        )
    names = tuple(cell.strip() for cell in header.cells)
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise DataError(f"{prefix}{header.first + 1}: the header names column {name!r} {count} times")
    return names, header.stop


def _guess_decimal(text: str, delimiter: str, prefix: str) -> str:
    if delimiter == ",":
        return "."
    edge = re.escape(delimiter)

    def find(pattern: str, needs: str) -> re.Match[str] | None:
        cell = rf'(?<![^{edge}\n])[ "]*[-+]?({pattern})(?:[eE][-+]?\d+)?[ "\r]*(?![^{edge}\n])'
        return re.search(cell, text) if needs in text else None

    unlike_thousands = r"(?![1-9]\d{0,2}[.,]\d{3}(?![\deE]))"
    comma = find(unlike_thousands + r"\d+,\d+|\d{1,3}(?:[. '\xa0\u202f]\d{3})+,\d+", ",")
    # Without a semicolon to hint at the locale, only plain evidence overrules the point.
    if not comma and delimiter != ";":
        return "."
    point = find(unlike_thousands + r"\d+\.\d+", ".")
    if find(r"\d+,\d+(?:,\d+)+", ",") and (point or delimiter != ";"):
        return "."  # the commas separate lists
    if bool(comma) != bool(point):
        return "," if comma else "."
    unclear = comma or find(r"\d+[.,]\d+", "")
    if unclear:
        line = text.count("\n", 0, unclear.start(1)) + 1
        raise DataError(
            f"{prefix}{line}: {quoted(unclear[1])} can be read in two ways in this file; "
            "set the format's `decimal` to ',' or '.'"
        )
    return "."
