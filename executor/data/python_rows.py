"""Sorting rows of Python values into parts that Arrow can type without one row changing another's meaning.

Arrow gives a column one type, so 1 beside 2.5 becomes 1.0, and text beside a list has no type at all.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from slotgraph.executor.data.columns import Ragged, take_column
from slotgraph.executor.data.convert import columns_by_name
from slotgraph.executor.data.rows import find_name, select_names
from slotgraph.graph.errors import DataError, suggestion

_LISTS = (list, tuple, np.ndarray)


def _kind(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.dtype, value.ndim
    if isinstance(value, _LISTS):
        return frozenset(map(_kind, value))
    return "huge" if type(value) is int and abs(value) >> 63 else type(value)


def _kinds(column: Any) -> list[Any] | None:
    """Each value's kind, unless the column has a type of its own or its values are all alike."""
    if not (isinstance(column, list | tuple) or getattr(column, "dtype", None) == object):  # noqa: E721
        return None
    if len(types := set(map(type, column)) - {type(None)}) <= 1 and types <= {str, float, bool}:
        return None
    kinds = list(map(_kind, column))
    return kinds if len(set(kinds) - {type(None), frozenset()}) > 1 or frozenset() in kinds else None


def columns_of_dicts(rows: Sequence[Mapping[Any, Any]], wanted: Sequence[str]) -> dict[str, list[Any]]:
    """A row may leave out missing values. One that seems to misspell a column, or has none, is refused."""
    keys_for: dict[tuple[Any, ...], list[Any]] = {}
    for number, row in enumerate(rows):
        if (keys := tuple(row)) not in keys_for:
            given = {str(key): key for key in keys}
            found = [find_name(name, given) for name in wanted]
            others = given.keys() - set(found)
            for name in (name for name, key in zip(wanted, found, strict=True) if key is None):
                if (hint := suggestion(name, others)) or not any(found):
                    listed = ", ".join(list(given)[:50]) or "nothing"
                    raise DataError(f"the table, row {number} has no column {name!r}, only {listed}{hint}")
            keys_for[keys] = [None if name is None else given[name] for name in found]
    by_row = [list(map(row.get, keys_for[tuple(row)])) for row in rows]
    return {name: [values[at] for values in by_row] for at, name in enumerate(wanted)}


def uniform_parts(table: Any, wanted: Sequence[str]) -> Iterator[tuple[np.ndarray | None, Any]]:
    """Tables whose columns each hold one kind of value, with their rows' numbers; None for all the rows."""
    given = {str(name): column for name, column in columns_by_name(table).items()}
    columns = {name: given[name] for name in select_names(given, wanted)}
    mixed = [kinds for kinds in map(_kinds, columns.values()) if kinds]
    if (
        not mixed
        or len({len(column) if hasattr(column, "__len__") else None for column in columns.values()}) > 1
    ):
        yield None, columns
        return
    alike = defaultdict(list)
    for number, kinds in enumerate(zip(*mixed, strict=True)):
        alike[kinds].append(number)
    for numbers in map(np.array, alike.values()):
        yield numbers, {name: _taken(column, numbers) for name, column in columns.items()}


def _taken(column: Any, numbers: np.ndarray) -> Any:
    if isinstance(column, Ragged | np.ndarray):
        return take_column(column, numbers)
    return column.take(numbers) if hasattr(column, "take") else [column[number] for number in numbers]
