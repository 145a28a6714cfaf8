"""What a request asks of the catalogue. Its values are only ever compared with the items' own."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from slotgraph.graph.errors import DataError, check_count

Scalar = bool | int | float | str
ORDERINGS = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal}
MOST_CONDITIONS = 64
_WRITTEN = re.compile(r"(?s)(.+?)(!=|<=|>=|=|<|>| in )(.*)")
_FORMS = "COLUMN=VALUE, COLUMN!=VALUE, COLUMN<NUMBER, COLUMN>=NUMBER or 'COLUMN in A,B'"


class Condition(NamedTuple):
    """A test of one of the items' columns. `=` passes any of its values, and `!=` none of them."""

    column: str
    operator: str
    values: list[Scalar]


def scalars(name: str, given: Any) -> list[Scalar]:
    """Returns one value or several as a list."""
    is_many = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    values = [
        each.item() if isinstance(each, np.generic) else each for each in (given if is_many else [given])
    ]
    for value in values:
        if not isinstance(value, Scalar):
            raise DataError(f"{name} takes text or numbers, not {value!r:.80}")
    return values


def _parsed(text: object) -> Condition:
    if not (match := isinstance(text, str) and _WRITTEN.fullmatch(text)):
        raise DataError(f"a filter is written as {_FORMS}, not {text!r:.80}")
    column, operator, value = (each.strip() for each in match.groups())
    if operator == "=" and value.startswith("="):
        raise DataError(f"a filter has a single =, as in {column}={value[1:].strip()}")
    if operator == "=" and value.startswith(("<", ">")) and value[1:].strip()[:1].isdigit():
        raise DataError(f"a filter's = comes last, as in {column}{value[0]}={value[1:].strip()}")
    try:
        values = next(csv.reader([value], skipinitialspace=True)) if operator == "in" else [value]
    except csv.Error as error:
        raise DataError(f"the values of the filter on {column!r} are no line of CSV: {error}") from None
    return Condition(column, "=" if operator == "in" else operator, list(values))


def _conditions(where: Any) -> Iterator[Condition]:
    if not isinstance(where, Mapping):
        yield from map(_parsed, where if isinstance(where, list | tuple) else [where])
        return
    for column, tests in where.items():
        for operator, given in (tests if isinstance(tests, Mapping) else {"=": tests}).items():
            values = scalars(name := f"the filter on {column!r}", given)
            if operator not in ("=", "!=", "in", *ORDERINGS):
                raise DataError(
                    f"{name} has {operator!r:.80}, which is not one of =, !=, <, <=, >, >= and in"
                )
            if operator in ORDERINGS and len(values) != 1:
                raise DataError(f"{name} takes one value for {operator}")
            yield Condition(str(column), "=" if operator == "in" else operator, values)


class Query(NamedTuple):
    """How many items are wanted, and which may be among them."""

    k: int
    where: list[Condition]
    exclude: list[Scalar]
    among: list[Scalar] | None
    at_most: dict[str, int]  # items with one value, by column
    candidates: int | None  # that a ranker scores
    exclude_seen: bool

    @classmethod
    def of(
        cls,
        k: int = 10,
        *,
        where: Any = None,
        exclude: Any = None,
        among: Any = None,
        at_most: Mapping[str, int] | None = None,
        candidates: int | None = None,
        exclude_seen: bool = False,
    ) -> "Query":
        check_count("k", k, 1)
        if candidates is not None:
            check_count("candidates", candidates, k)
        if not isinstance(at_most := at_most or {}, Mapping):
            raise DataError(
                f"at_most gives a number for each column, as {{'brand': 2}} does, unlike {at_most!r:.80}"
            )
        for column, count in at_most.items():
            check_count(f"at_most for {column!r}", count, 1)
        conditions = [] if where is None else list(_conditions(where))
        if len(conditions) + len(at_most) > MOST_CONDITIONS:
            raise DataError(f"a request may have {MOST_CONDITIONS} filters and limits")
        excluded = [] if exclude is None else scalars("exclude", exclude)
        chosen = None if among is None else scalars("among", among)
        return cls(k, conditions, excluded, chosen, dict(at_most), candidates, exclude_seen)
