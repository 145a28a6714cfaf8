"""Detects a delimited file's dialect from its head, or says which option would settle an ambiguity."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from slotgraph.executor.data.files import chunks
from slotgraph.executor.data.formats.format import Format, ReadOptions
from slotgraph.executor.data.rows import plain_name
from slotgraph.executor.data.tokens import NUMBER, OTHER, cell_number, quoted
from slotgraph.graph.errors import DataError

_DELIMITERS = ("\t", ";", ",", "|", "::")  # ties go to the earlier, which is rarer inside cells
STAND_IN = "\x1f"  # ASCII's unit separator, for a delimiter of several bytes
_SAMPLE_LINES = 200


@dataclass(frozen=True)
class Dialect:
    """How one delimited file is written."""

    delimiter: str
    quoted: bool
    names: tuple[str, ...]  # "" for a column that has none, which is never read
    header_lines: int  # the number of lines up to and including the header
    decimal_comma: bool
    written: str  # the delimiter in the file, for which `delimiter` may stand in
    settled: Mapping[str, Any]  # the format's options that later files must share with this one


class DelimitedRow(NamedTuple):
    """One row of a delimited file: the lines that it spans, its cells, and what is wrong with it."""

    first: int  # its lines, counted from 0
    stop: int
    cells: list[str]
    problem: str | None = None


def split_records(
    lines: Sequence[str], delimiter: str, quoting: bool, width: int | None = None
) -> Iterator[DelimitedRow]:
    """Yields the records that aren't blank. A record of exactly `width` empty cells is kept too."""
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
            yield DelimitedRow(first, reader.line_num, [], problem)
        else:
            if any(cell.strip() for cell in cells) or max(len(cells), 1) == width:
                yield DelimitedRow(first, reader.line_num, cells or [""])


def sniff(head: bytes, format: Format, read_options: ReadOptions, prefix: str) -> Dialect:
    text = head.decode()
    lines = text.split("\n")[: _SAMPLE_LINES + text.count("\n", 0, len(text) - len(text.lstrip()))]
    fixed = tuple(format.definition.columns)
    wanted = set(map(plain_name, read_options.columns))
    # The tab-separated formats hold free text, in which a quote is only a quote.
    quoting = not fixed if format.quoted is None else format.quoted

    def split(written: str, quoting: bool) -> list[DelimitedRow]:
        delimiter = _one_byte(written)
        own = [line.replace(written, delimiter) for line in lines]
        return [
            each
            for each in split_records(own, delimiter, quoting and delimiter == written)
            if not each.problem
        ]

    splits = {
        each: split(each, quoting) for each in ([format.delimiter] if format.delimiter else _DELIMITERS)
    }
    # A stream's head may be a single line, which only the stated columns tell how to split.
    fitting = [each for each in splits if _usual_width(splits[each]) == len(format.columns or ()) > 1]
    written = max(fitting or splits, key=lambda candidate: _fit(splits[candidate], wanted))
    if fixed and format.delimiter is None and abs(_usual_width(splits[written]) - len(fixed)) > 1:
        written = "\t"
    if fixed and format.quoted is None and written != "\t":
        quoting = True
        splits[written] = split(written, quoting)
    records, delimiter = splits[written], _one_byte(written)
    given, settled = format.columns or fixed, dict[str, Any]()
    if format.name == "pairs" and not format.columns and not read_options.scoring and _lack_groups(records):
        given = settled["columns"] = fixed[1:]
    headerless = format.header is False or (format.header is None and _starts_with_data(records, wanted))
    if not records:
        names, header_lines = given or ("",), 0
    elif given or headerless:
        names, header_lines = _positional_names(records, given, format, read_options)
        settled |= (
            {"header": False, "columns": names}
            if headerless and (format.header is False or not given) and not fixed
            else {}
        )
    else:
        names, header_lines = _header_names(records, format, wanted, prefix)
    body = [record for record in records if record.first >= header_lines]
    # Some writers end every line with the delimiter.
    if body and all(len(r.cells) == len(names) + 1 and not r.cells[-1].strip() for r in body):
        names += ("",)
    decimal = format.decimal or _guess_decimal(text.replace(written, delimiter), delimiter, prefix)
    return Dialect(
        delimiter, quoting and delimiter == written, names, header_lines, decimal == ",", written, settled
    )


def _one_byte(delimiter: str) -> str:
    return delimiter if len(delimiter.encode()) == 1 else STAND_IN


def _lack_groups(records: Sequence[DelimitedRow]) -> bool:
    return _usual_width(records) == 3 and _is_number(records[-1].cells[-1])


def _starts_with_data(records: Sequence[DelimitedRow], wanted: set[str]) -> bool:
    """Returns whether the first line is data: all numbers, and no wanted name.

    The line 0, 1, 2, ..., which pandas writes, is a header.
    """
    cells = [cell.strip() for cell in records[0].cells if cell.strip()] if records else []
    if not cells or not all(map(_is_number, cells)) or _matches(records[0], wanted):
        return False
    return not _counts_columns(records[0])


def _counts_columns(record: DelimitedRow) -> bool:
    cells = [cell.strip() for cell in record.cells if cell.strip()]
    return len(cells) > 2 and cells == [str(number) for number in range(len(cells))]


def _usual_width(records: Sequence[DelimitedRow]) -> int:
    widths = Counter(len(record.cells) for record in records)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _matches(record: DelimitedRow, names: set[str]) -> int:
    return len(names & {plain_name(cell.strip('"')) for cell in record.cells})


def _fit(records: Sequence[DelimitedRow], wanted: set[str]) -> tuple[int, float]:
    """Scores a delimiter: by the wanted names it reveals, then by the share of rows of the usual width."""
    width = _usual_width(records)
    regular = sum(len(record.cells) == width for record in records) / len(records) if width > 1 else 0
    return max((_matches(record, wanted) for record in records[:50]), default=0), regular


def _positional_names(
    records: Sequence[DelimitedRow], given: tuple[str, ...] | None, format: Format, read_options: ReadOptions
) -> tuple[tuple[str, ...], int]:
    width = _usual_width(records)
    names = given or tuple(f"c{number}" for number in range(width))
    if width == len(names) - len(read_options.omissible):
        names = tuple(name for name in names if name not in read_options.omissible)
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


def _first_whole_record(records: Sequence[DelimitedRow]) -> DelimitedRow:
    """Returns the likely header, skipping titles and notes, which have fewer cells or many empty ones."""
    width = _usual_width(records)
    ends_in_delimiter = not any(record.cells[-1].strip() for record in records if len(record.cells) == width)
    full = [record for record in records if 2 * sum(bool(cell.strip()) for cell in record.cells) > width]
    whole = (record for record in full if width - ends_in_delimiter <= len(record.cells) <= width)
    found, first = next(whole, records[0]), records[0]
    # Names above rows that all have too many cells are still the header, and the rows are to blame.
    is_names = len(first.cells) > 1 and all(cell.strip() and not _is_number(cell) for cell in first.cells)
    is_data = any(map(_is_number, found.cells)) and not _names_numbers(found, records)
    return first if is_names and is_data else found


def _names_numbers(header: DelimitedRow, records: Sequence[DelimitedRow]) -> bool:
    """Returns whether a cell of `header` is a word with nothing but numbers below it."""
    rows = [
        each.cells for each in records if each.first > header.first and len(each.cells) == len(header.cells)
    ]
    return any(
        name.strip()
        and cell_number(name.encode())[1] == OTHER
        and not _is_number(name)
        and all(map(_is_number, column))
        for name, *column in zip(header.cells, *rows, strict=True)
        if rows
    )


def _header_names(
    records: Sequence[DelimitedRow], format: Format, wanted: set[str], prefix: str
) -> tuple[tuple[str, ...], int]:
    header = max(records[:50], key=lambda record: _matches(record, wanted))
    if not _matches(header, wanted):
        header = _first_whole_record(records)
    number = next(filter(_is_number, header.cells), None)
    is_known = format.header or _names_numbers(header, records) or _counts_columns(header)
    if number is not None and not is_known and not _matches(header, wanted - {plain_name(number)}):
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
    # Unless a semicolon hints at the locale, only an unambiguous decimal comma overrules the point.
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
