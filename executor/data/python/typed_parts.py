"""Splits rows of Python values into parts that Arrow can type without one row changing another's meaning.

Arrow gives a column one type, so 1 beside 2.5 becomes 1.0, and text beside a list has no type at all.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from slotgraph.executor import native
from slotgraph.executor.data.columns import Ragged, take_column
from slotgraph.executor.data.python.feeds import check_dicts, columns_by_name, name_of, with_text_keys
from slotgraph.executor.data.rows import find_name, select_names
from slotgraph.graph.errors import DataError, suggestion

_LISTS = (list, tuple, np.ndarray)
_ABSENT = object()  # a key that no row has. None won't do: csv.DictReader puts surplus cells under it


def _kind(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.dtype, value.ndim
    if isinstance(value, _LISTS):
        return frozenset(map(_kind, value))
    return "huge" if type(value) is int and abs(value) >> 63 else type(value)


def _kinds(column: Any) -> list[Any] | None:
    """Returns each value's kind, or None if the column has a dtype of its own or its values are all alike."""
    if not (isinstance(column, list | tuple) or getattr(column, "dtype", None) == object):  # noqa: E721
        return None
    if len(types := set(map(type, column)) - {type(None)}) <= 1 and types <= {str, float, bool}:
        return None
    kinds = list(map(_kind, column))
    return kinds if len(set(kinds) - {type(None), frozenset()}) > 1 or frozenset() in kinds else None


@functools.lru_cache(64)
def _lookalikes(wanted: tuple[str, ...]) -> Callable[[str], list[str]]:
    """Returns a cached function that finds the wanted names which a key spells or misspells."""

    @functools.lru_cache(4096)
    def of(key: str) -> list[str]:
        return [name for name in wanted if find_name(name, [key]) or suggestion(name, [key])]

    return of


def match_names(wanted: Sequence[str], given: Collection[str]) -> list[str | None]:
    """Returns the given key for each wanted name, or None where a record leaves it out.

    Raises on a likely misspelling, or if no name is found. The error's text completes a sentence about the
    record.
    """
    # Each record may have other keys, so this must not compare every key with every missing name.
    similar, lookalikes = defaultdict(list), _lookalikes(tuple(wanted))
    for key in set(given).difference(wanted) if set(wanted).difference(given) else ():
        for name in lookalikes(key):
            similar[name].append(key)
    found = [name if name in given else find_name(name, similar[name]) for name in wanted]
    # A struct or a list of them that is missing as a whole is no misspelling of its fields.
    others = set(given) - set(found) - {name.rpartition(".")[0] for name in wanted}
    for name, match in zip(wanted, found, strict=True):
        if match is not None:
            continue
        near = others.intersection(similar[name])
        hint = suggestion(name, near) if near else ""
        if hint or not any(found):
            raise DataError(f"has no column {name!r}, only {', '.join(list(given)[:50]) or 'nothing'}{hint}")
    return found


def flattened(row: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Flattens nested dicts into dotted names, as a struct's fields are named."""
    flat: dict[str, Any] = {}
    for key, value in row.items():
        name = prefix + name_of(key)
        flat |= flattened(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return flat


def dict_columns(rows: Sequence[Any], wanted: Container[Any] | None = None) -> dict[Any, Sequence[Any]]:
    """Transposes dicts into columns in native code, for the first row's keys or the `wanted` among them.

    Returns {} if there is no native core, or if any row is not a plain dict that has these keys.
    """
    if not ((core := native.core()) and rows and type(rows[0]) is dict):
        return {}
    keys = tuple(rows[0] if wanted is None else filter(wanted.__contains__, rows[0]))
    return dict(zip(keys, core.dict_columns(tuple(rows), keys) or (), strict=False))


class DictRows:
    """Reads dicts as rows. A row may omit missing values, but not misspell a column or omit them all."""

    def __init__(self, wanted: Sequence[str]) -> None:
        self._wanted, self._nested = dict.fromkeys(wanted), any("." in name for name in wanted)
        self._keys_for = functools.lru_cache(1024)(self._find_keys)

    def _find_keys(self, keys: tuple[Any, ...]) -> list[Any]:
        given = {name_of(key): key for key in keys}
        return [_ABSENT if name is None else given[name] for name in match_names([*self._wanted], given)]

    def columns(self, rows: Sequence[Mapping[Any, Any]]) -> dict[str, Sequence[Any]]:
        """Returns the wanted columns of these rows."""
        if not self._nested and len(columns := dict_columns(rows, self._wanted)) == len(self._wanted):
            return {name: columns[name] for name in self._wanted}
        check_dicts(rows)
        by_row: list[Sequence[Any]] = []
        keys, wanted = None, []
        for row in map(flattened, rows) if self._nested else rows:
            try:
                wanted = wanted if keys == (keys := tuple(row)) else self._keys_for(keys)
            except DataError as problem:
                raise DataError(f"the table, row {len(by_row)} {problem}") from None
            by_row.append(list(map(row.get, wanted)))
        return {name: [values[at] for values in by_row] for at, name in enumerate(self._wanted)}


def uniform_parts(table: Any, wanted: Sequence[str]) -> Iterator[tuple[np.ndarray | None, Any]]:
    """Splits a table into parts whose columns each hold one kind of value.

    Yields each part's row numbers and its columns. The numbers are None if the table is not split.
    """
    given = with_text_keys(columns_by_name(table))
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
