"""Joins side tables, such as users and items. Fitted features hold them, so a request needs only keys."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from slotgraph.executor.data.arrow_columns import is_list, relisted
from slotgraph.executor.data.columns import Origin
from slotgraph.executor.data.datasets.reading import UNMATCHED
from slotgraph.executor.data.features.log_spec import Join
from slotgraph.executor.data.features.plan.cells import MISSING_KEY, Cells, has_null_words
from slotgraph.executor.data.id_map import new_id_map
from slotgraph.executor.data.rows import RawRows, Rules, find_name
from slotgraph.executor.data.tokens import MISSING, mix
from slotgraph.graph.errors import DataError, suggestion

_TEXT, _LISTS = pa.large_string(), pa.large_list(pa.large_string())
_GROUPED = r"^\s*[-+]?[1-9]\d{0,2}([\p{Zs}']\d{3})+,\d+\s*$"


def state_name(join: Join) -> str:
    return f"@join:{join.name}"


def match_name(join: Join) -> str:
    return UNMATCHED + join.name


def as_text(cells: Cells) -> Any:
    """Returns the cells as text, or lists of text, that no longer depend on the file's decimal mark."""
    text = cells.as_written()
    if cells.rows.decimal_comma:
        ungrouped = pc.replace_substring_regex(text, r"[\p{Zs}']", "")
        text = cells.with_points(pc.if_else(pc.match_substring_regex(text, _GROUPED), ungrouped, text))
    return text if cells.offsets is None else pa.LargeListArray.from_arrays(cells.offsets, text)


def stored_text(rows: RawRows, name: str) -> Any:
    """Returns a column as text, in which from version 3 only a blank is a missing value."""
    cells = Cells.of(rows, name)
    return as_text(cells.without([int(MISSING_KEY)]) if rows.rules.version > 2 else cells)


def _own_first(rows: RawRows, name: str, joined: Any, separator: str | None) -> tuple[Any, np.ndarray]:
    """Returns the rows' own values, with joined ones in the gaps, and a mask of the rows that had one."""
    own = Cells.of(rows, name)
    is_given = own.try_keys()[1] != MISSING if own.offsets is None else own.lengths > 0
    if not is_given.any():
        return joined, is_given
    both = [as_text(own), joined]
    if is_list(both[0]) != is_list(both[1]):
        sides = (Cells.of(replace(rows, columns={name: each}, decimal_comma=False), name) for each in both)
        both = [as_text(each.split(separator or "\n")) for each in sides]
    return pc.if_else(is_given, *both), is_given


def _keys(rows: RawRows, columns: Sequence[str]) -> np.ndarray:
    """Returns one key for each row's values in these columns. It is missing if any of them is."""
    keys, *others = (Cells.of(rows, name).single().keys() for name in columns)
    for each in others:
        keys = np.where((keys == MISSING_KEY) | (each == MISSING_KEY), MISSING_KEY, mix(keys + 1) ^ each)
    return keys


def _read_keys(join: Join, rows: RawRows, rules: Rules, time_format: str | None) -> tuple[np.ndarray, ...]:
    """Returns the keys of a side table's rows, and the times from which they hold."""
    pairs = zip(join.keys, join.file_keys, strict=True)
    notations = {own: rules.notations[key] for key, own in pairs if key in rules.notations}
    rows.rules = rules._replace(null_words=False, notations=notations)
    for cells in (Cells.of(rows, name).single() for name in join.file_keys):
        cells.refuse(cells.keys() == MISSING_KEY, "is not a key")
    times = np.zeros(rows.size)
    if join.time:
        cells = Cells.of(rows, join.time).single()
        cells.refuse(np.isnan(times := cells.seconds(time_format)), "is not a time")
    if rows.bad.first:
        raise DataError(rows.bad.first[1])
    return _keys(rows, join.file_keys), times


def _duplicate_error(join: Join, chunks: list[RawRows], row: int, first: int) -> DataError:
    origin = Origin.concat([rows.origin for rows in chunks], [rows.size for rows in chunks])
    values = (
        pa.concat_arrays([Cells.of(rows, name).single().as_written() for rows in chunks])[row].as_py()
        for name in join.file_keys
    )
    rule = " and time" if join.time else ", unless the join names its column of times, as in KEY@COLUMN"
    return DataError(
        f"{origin.where(row)}: the key {', '.join(map(repr, values))} is also at {origin.where(first)}; "
        f"a joined table has one row for each key{rule}"
    )


class SideTable:
    """A side table: columns of text, with a row for each key.

    With `times`, a key has a row for each time from which its values hold, sorted by key and then by time.
    """

    def __init__(self, keys: np.ndarray, columns: Mapping[str, Any], times: np.ndarray | None = None) -> None:
        self.keys, self.columns, self.times, self._rows = keys, dict(columns), times, new_id_map()
        self._key_numbers = self._rows.insert(keys)
        self.written_keys: Any = None  # as text, in a table with no times that has just been read

    @classmethod
    def of(cls, join: Join, chunks: list[RawRows], rules: Rules, time_format: str | None) -> "SideTable":
        """Builds a table of every column but the key and the time. A missing or duplicate key is an error."""
        read, parts = [], dict[str, list[Any]]()
        for number, rows in enumerate(chunks):
            read.append(_read_keys(join, rows, rules, time_format))
            rows.rules = rules._replace(null_words=has_null_words(rows.format))
            for name in set(rows.columns) - {find_name(each, rows.columns) for each in join.file_columns}:
                if not pa.types.is_nested(_item_type(rows.columns[name])):
                    parts.setdefault(name, [None] * len(chunks))[number] = stored_text(rows, name)
        keys, times = map(np.concatenate, zip(*read, strict=True))
        order = np.lexsort((times, keys))
        repeats = np.flatnonzero((np.diff(keys[order]) == 0) & (np.diff(times[order]) == 0))
        if len(repeats):
            place = repeats[order[repeats + 1].argmin()]
            raise _duplicate_error(join, chunks, order[place + 1], order[place])
        names = dict.fromkeys(name for rows in chunks for name in rows.columns if name in parts)
        columns = {name: concatenated(parts[name], chunks) for name in names}
        if join.time:
            return cls(keys[order], {name: each.take(order) for name, each in columns.items()}, times[order])
        table = cls(keys, columns)
        written = pa.concat_arrays(
            [Cells.of(rows, join.file_keys[0]).single().as_written() for rows in chunks]
        )
        table.written_keys = pc.ascii_trim_whitespace(written)
        return table

    @cached_property
    def _versions(self) -> np.ndarray:
        """Complex numbers sort by their real part first, so one search finds a key and a time."""
        return self._key_numbers + 1j * np.asarray(self.times)

    def _places(self, keys: np.ndarray, times: np.ndarray | None) -> np.ndarray:
        """Returns each key's row as of its time, or -1."""
        numbers = self._rows.find(keys)
        if times is None:
            return numbers
        places = self._versions.searchsorted(numbers + 1j * np.nan_to_num(times), "right") - 1
        return np.where((places >= 0) & (self._key_numbers[places] == numbers), places, -1)

    def names_beside(self, join: Join, taken: Collection[str]) -> list[str]:
        """Returns the names that features use for its columns. A name in `taken` becomes `key.name`."""
        return [name if find_name(name, taken) is None else f"{join.name}.{name}" for name in self.columns]

    def only(self, join: Join, where: str) -> "SideTable":
        """Returns a table of only the join's columns, under the join's names for them."""
        chosen = {}
        for name in join.columns or ():
            found = find_name(name, self.columns) or find_name(
                name.removeprefix(f"{join.name}."), self.columns
            )
            if found is None:
                raise DataError(
                    f"{where} has no column {name!r}, only "
                    f"{', '.join([*join.file_columns, *self.columns])}{suggestion(name, self.columns)}"
                )
            chosen[name] = self.columns[found]
        return SideTable(self.keys, chosen, self.times)

    def add_columns(
        self,
        join: Join,
        rows: RawRows,
        times: np.ndarray | None,
        fixed: Collection[str] = (),
        separators: Mapping[str, str] | None = None,
    ) -> np.ndarray:
        """Joins its columns onto the rows, except the `fixed` ones. From version 3, a row's own value wins.

        Returns 1 for each row that lacks values because its key is not in the table, or else 0.
        """
        keys = _keys(rows, join.keys)
        places = self._places(keys, times if join.time else None)
        found = pa.array(places, mask=places < 0)
        names = [name for name in self.columns if name not in fixed]
        given = np.zeros(rows.size, np.int64)
        for name in names:
            column = self.columns[name].take(found)
            if rows.rules.version > 2 and find_name(name, rows.columns):
                column, is_given = _own_first(rows, name, column, (separators or {}).get(name))
                given += is_given
            rows.columns[name] = column
            rows.joined |= {name}
        is_unmatched = (places < 0) & (keys != MISSING_KEY) & (given < max(len(names), 1))
        return is_unmatched.astype(np.float32)[:, None]

    def for_the_core(self, fixed: Collection[str]) -> dict[str, Any]:
        """Returns the table without the `fixed` columns, as the native core's plan_reading.cc reads it."""
        columns = []
        for column in (column for name, column in self.columns.items() if name not in fixed):
            lists = relisted(column, column.flatten()).offsets.to_numpy() if is_list(column) else None
            text = (column.flatten() if is_list(column) else column).fill_null("")
            _, edges, data = text.buffers()
            edges = (
                np.frombuffer(edges, np.int64, len(text) + 1, 8 * text.offset)
                if len(text)
                else np.zeros(1, int)
            )
            columns.append({"text": np.frombuffer(data or b"", np.uint8), "edges": edges, "lists": lists})
        return {"keys": self.keys, "times": self.times, "columns": columns}

    def to_state(self) -> np.ndarray:
        """Serialises the table as the bytes of an Arrow IPC stream. The keys and any times come first."""
        first = [self.keys] if self.times is None else [self.keys, self.times]
        batch = pa.record_batch([*first, *self.columns.values()], [""] * len(first) + list(self.columns))
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)
        return np.frombuffer(sink.getvalue(), np.uint8)

    @classmethod
    def from_state(cls, join: Join | None, state: np.ndarray) -> "SideTable":
        """Reads a stored table, which must have the columns of its join, if it has one."""
        try:
            batch = pa.ipc.open_stream(pa.py_buffer(np.ascontiguousarray(state))).read_next_batch()
            batch.validate(full=True)
            keys, *columns = batch.columns
            times = columns.pop(0).cast(pa.float64()).to_numpy() if join and join.time else None
            names = batch.schema.names[batch.num_columns - len(columns) :]
            is_ours = keys.type == pa.uint64() and all(column.type in (_TEXT, _LISTS) for column in columns)
            if is_ours and (not join or names == join.columns):
                table = cls(keys.to_numpy(), dict(zip(names, columns, strict=True)), times)
                order = table._key_numbers if times is None else table._versions
                if (order[1:] > order[:-1]).all():
                    return table
        except (pa.ArrowException, OSError, StopIteration, IndexError):
            pass
        raise ValueError(
            f"the table that is joined by {join.name!r} is malformed"
            if join
            else "its catalogue is malformed"
        )


def _item_type(array: Any) -> Any:
    return array.type.value_type if is_list(array) else array.type


def concatenated(parts: list[Any], chunks: list[RawRows]) -> Any:
    """Concatenates a column over chunks, any of which may lack it, or have single values instead of lists."""
    parts = [
        pa.nulls(rows.size, _TEXT) if part is None else part for part, rows in zip(parts, chunks, strict=True)
    ]
    if any(map(is_list, parts)):
        parts = [
            part if is_list(part) else pa.LargeListArray.from_arrays(np.arange(len(part) + 1), part)
            for part in parts
        ]
    return pa.concat_arrays(parts)
