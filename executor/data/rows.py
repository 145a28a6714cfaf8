"""Defines raw rows, which every format, frame and table becomes before features read it."""

import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from slotgraph.executor.data.arrow_columns import readable, spelt_out
from slotgraph.executor.data.columns import Block, Column, Origin, Ragged
from slotgraph.executor.data.files.chunks import BadLines
from slotgraph.executor.data.formats.format import Format
from slotgraph.executor.data.python.feeds import columns_by_name, with_text_keys
from slotgraph.graph.errors import DataError, suggestion

TABLE_ORIGIN = Origin.from_line("the table, row ", 0)


def plain_name(name: str) -> str:
    """Normalises a name for matching: case is ignored, and spaces and underscores are the same."""
    return "_".join(unicodedata.normalize("NFC", name).replace("_", " ").casefold().split())


def find_name(name: str, names: Iterable[str]) -> str | None:
    names = list(names)
    if name in names:
        return name
    matches = [other for other in names if plain_name(other) == plain_name(name)]
    return matches[0] if len(matches) == 1 else None


def absent_names(wanted: Collection[str], names: Collection[str]) -> list[str]:
    """Returns the wanted names that match none of `names`. If `a` and `A` are both wanted, they differ."""
    lacking = [name for name in wanted if name not in names]
    unclaimed = set(names).difference(wanted) if lacking else ()
    return [name for name in lacking if find_name(name, unclaimed) is None]


def select_names(names: Iterable[str], wanted: Iterable[str], optional: Iterable[str] = ()) -> list[str]:
    """Returns the columns to parse. If a wanted one is missing it returns all, so the error can list them."""
    names = list(names)
    exact = set(names)
    found = {name if name in exact else find_name(name, names) for name in wanted}
    if None in found or not found:
        return names
    found.update(find_name(name, names) for name in optional)
    return [name for name in names if name in found]


class Rules(NamedTuple):
    """How cells are read. Stored models keep the version that they were trained with."""

    version: int = 1
    missing: tuple[int, ...] = ()  # the keys of further values that stand for a missing one
    missing_numbers: tuple[int, ...] = ()  # the same values' keys where all spellings of a number are one
    null_words: bool = True  # from version 3, whether words such as NA are missing values
    notations: Mapping[str, str] = {}  # as in the spec


@dataclass
class RawRows:
    """Raw columns, as Arrow arrays by name. Rows that features refuse are marked, and `block` drops them."""

    columns: dict[str, Any]
    size: int
    origin: Origin
    bad: BadLines = field(default_factory=BadLines)
    format: Format | None = None  # with the options detected in this file that later files must share
    slots: bool = False  # every column is a list of numbers
    weights: Mapping[str, str] = field(default_factory=dict)  # each weighted column's column of weights
    decimal_comma: bool = False
    joined: frozenset[str] = frozenset()  # columns from side tables, which always use a decimal point
    rules: Rules = field(default_factory=Rules)

    @cached_property
    def refused(self) -> np.ndarray:
        return np.zeros(self.size, bool)

    def describe(self, name: str) -> str:
        return f"{'slot' if self.slots else 'column'} {name!r}"

    def column(self, name: str) -> Any:
        found = name if name in self.columns else find_name(name, self.columns)
        if found is not None:
            return spelt_out(self.columns[found], self.rules.version)
        if self.format and self.format.definition.names_slots:
            return pa.nulls(self.size, pa.large_list(pa.large_string()))
        source = self.origin.prefixes[0].removesuffix(":").removesuffix(", row ")
        names = ", ".join(list(self.columns)[:50]) + (", ..." if len(self.columns) > 50 else "")
        raise DataError(
            f"{source} has no {self.describe(name)}, only {names}{suggestion(name, self.columns)}"
        )

    def refuse(self, rows: np.ndarray, why_first: str) -> None:
        """Marks rows, given in rising order, as bad."""
        count = len(np.unique(rows[~self.refused[rows]]))
        self.refused[rows] = True
        self.bad.add(count, self.origin.line(rows[0]), f"{self.origin.where(rows[0])}: {why_first}")

    def slice(self, start: int, stop: int) -> "RawRows":
        stop = min(stop, self.size)
        columns = {name: column[start:stop] for name, column in self.columns.items()}
        return replace(
            self, columns=columns, size=stop - start, origin=self.origin.slice(start, stop), bad=BadLines()
        )

    def to_table(self) -> pa.Table:
        """Returns an Arrow table that reads as these rows do. Weighted lists become maps again."""
        columns = dict(self.columns)
        for name, weights in self.weights.items():
            keys, values = columns[name], columns.pop(weights)
            columns[name] = pa.MapArray.from_arrays(keys.offsets, keys.values, values.values)
        return pa.table(columns)

    def block(self, columns: Mapping[str, Column]) -> Block:
        block = Block(columns, self.size, self.origin)
        return block.take(np.flatnonzero(~self.refused)) if self.refused.any() else block


class Unsplit(NamedTuple):
    """Whole lines of delimited text, not yet split into columns, which the native core can read directly."""

    data: bytes
    delimiter: str
    names: tuple[str, ...]  # "" for a column that has none
    decimal_comma: bool
    prefix: str
    line: int
    split: Callable[[], RawRows]
    constants: Mapping[str, str] = MappingProxyType({})  # more columns, with one value each


def with_constants(chunk: RawRows | Unsplit, constants: Mapping[str, str]) -> Any:
    """Adds a constant column for each of `constants` that the chunk lacks."""
    names = chunk.names if isinstance(chunk, Unsplit) else chunk.columns
    new = {name: value for name, value in constants.items() if find_name(name, names) is None}
    if isinstance(chunk, Unsplit):
        return chunk._replace(constants=new, split=lambda: with_constants(chunk.split(), constants))
    chunk.columns |= {name: pa.repeat(value, chunk.size) for name, value in new.items()}
    return chunk


def string_lists(strings: tuple[np.ndarray, np.ndarray], offsets: np.ndarray) -> Any:
    data, string_offsets = map(pa.py_buffer, strings)
    items = pa.LargeStringArray.from_buffers(len(strings[1]) - 1, string_offsets, data)
    return pa.LargeListArray.from_arrays(offsets, items)


def split_strings(data: np.ndarray, offsets: np.ndarray) -> Any:
    """Splits each string at whitespace into a list. An empty string becomes null."""
    strings = string_lists((data, offsets), offsets[:1]).values
    return pc.ascii_split_whitespace(pc.if_else(np.diff(offsets) == 0, None, strings))


def is_table(data: Any) -> bool:
    """Returns whether `data` is rows in memory, as opposed to paths."""
    if isinstance(data, list | tuple):
        return bool(data) and isinstance(data[0], Mapping)
    return isinstance(data, Mapping) or hasattr(data, "columns")


def rows_from_table(table: Any, wanted: Collection[str] = (), numbers: np.ndarray | None = None) -> RawRows:
    """Converts a frame, an Arrow table, a dict of columns or a list of dicts to raw rows.

    `numbers` are the row numbers that error messages show.
    """
    if isinstance(table, list | tuple):
        names = dict.fromkeys(name for row in table for name in row) or dict.fromkeys(wanted)
        table = {name: [row.get(name) for row in table] for name in names}
    given = with_text_keys(columns_by_name(table))
    origin = TABLE_ORIGIN if numbers is None else Origin.of_lines(TABLE_ORIGIN.prefixes[0], numbers)
    arrays = {name: _to_arrow(given[name], name, origin) for name in select_names(given, wanted)}
    columns, weights = readable(arrays)
    sizes = {len(column): name for name, column in columns.items()}
    if len(sizes) > 1:
        counts = ", ".join(f"{name!r} has {size}" for size, name in sizes.items())
        raise DataError(f"the table's columns differ in their number of rows: {counts}")
    size = len(next(iter(arrays.values()), ()))
    # A column of dicts has only the keys that its rows happen to have. The others are missing values.
    of_dicts = tuple(f"{name}." for name, array in arrays.items() if _may_hold_dicts(array))
    absent = [name for name in absent_names(wanted, columns) if name.startswith(of_dicts)]
    return RawRows(columns | dict.fromkeys(absent, pa.nulls(size)), size, origin, weights=weights)


def _may_hold_dicts(array: Any) -> bool:
    type = getattr(array.type, "value_type", array.type)
    return pa.types.is_struct(type) or pa.types.is_null(type)


def _typed_or_as_text(column: Any) -> Any:
    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):
        return as_text(list(column))


def _is_unicode(value: Any) -> bool:
    try:
        as_text([value])
    except UnicodeEncodeError:
        return False
    return True


def _to_arrow(column: Any, name: str, origin: Origin) -> Any:
    if isinstance(column, str | bytes) or not hasattr(column, "__len__"):
        raise DataError(f"column {name!r} is a single value, not one for each row; a single row is [{{...}}]")
    if isinstance(column, Ragged):
        return pa.LargeListArray.from_arrays(column.offsets, column.values.ravel())
    if getattr(column, "ndim", 1) > 1:
        column = list(np.asarray(column))
    if not isinstance(column, pa.Array | pa.ChunkedArray):
        try:
            column = _typed_or_as_text(column)
        except UnicodeEncodeError as error:
            row = next((at for at, value in enumerate(column) if not _is_unicode(value)), 0)
            problem = f"column {name!r} has {error.object[:40]!a}, which is not Unicode"
            raise DataError(f"{origin.where(row)}: {problem}") from None
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def as_text(values: list[Any]) -> Any:
    """Converts Python values to an Arrow array of text, which gives the same keys and numbers.

    This serves for mixed types and for ids of 2**63 or more, for which Arrow infers no type.
    """

    def text(value: Any) -> str | bytes | None:
        if isinstance(value, bytes):
            return value
        if isinstance(value, bool | np.bool_):
            return str(value).lower()  # as Arrow prints it
        is_null = value is None or (not isinstance(value, str) and str(value) in ("nan", "<NA>"))
        return None if is_null else str(value)

    def texts(value: Any) -> list[str | bytes | None]:
        return (
            []
            if value is None
            else list(map(text, value if isinstance(value, list | tuple | np.ndarray) else [value]))
        )

    if any(isinstance(value, Mapping) for value in values):
        records = [value if isinstance(value, Mapping) else {} for value in values]
        names = list(dict.fromkeys(key for each in records for key in each))
        fields = [as_text([each.get(name) for each in records]) for name in names]
        return pa.StructArray.from_arrays(fields, list(map(str, names))) if names else pa.nulls(len(values))
    if any(isinstance(value, list | tuple | np.ndarray) for value in values):
        lists = list(map(texts, values))
        return pa.array(lists, pa.large_list(_type_of_cells(chain.from_iterable(lists))))
    cells = list(map(text, values))
    return pa.array(cells, _type_of_cells(cells))


def _type_of_cells(cells: Iterable[Any]) -> Any:
    return pa.large_binary() if bytes in map(type, cells) else pa.large_string()
