"""Bounds the list items that one request may make a model work through.

The size of a request does not bound them: a context is repeated for each candidate, a cross multiplies its
lists, and a short key may join a long text.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow.compute as pc

from slotgraph.executor.data.arrow_columns import is_list
from slotgraph.executor.data.columns import Block, Ragged
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.features.spec import Cross
from slotgraph.executor.data.python.typed_parts import DictRows
from slotgraph.graph.errors import DataError

_BYTES_PER_ITEM = 4


class TooLarge(DataError):
    """A request exceeds a limit."""


def check_items(items: float, most: int | None, advice: str = "send fewer rows, or shorter lists") -> None:
    if most is not None and items > most:
        raise TooLarge(
            f"the request's lists, texts and their crosses come to at least {items:,.0f} items, "
            f"which is over the limit of {most:,} (--max-items); {advice}"
        )


def raw_items(value: Any) -> int:
    """Returns the cost of reading a raw value, in items. A single number costs none."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return len(value) + sum(raw_items(each) for each in value if isinstance(each, str | list | dict))
    return len(value.encode(errors="replace")) // _BYTES_PER_ITEM if isinstance(value, str) else 0


def items_in(block: Block) -> int:
    return sum(len(column.values) for column in block.columns.values() if isinstance(column, Ragged))


def _longest_joined_cell(features: FittedFeatures) -> int:
    """Returns a bound on the items that one row can get from a cell of a joined table."""
    longest = 0
    for join in features.extractor.joins:
        for column in features.extractor.tables[join.name].columns.values():
            measure = pc.list_value_length if is_list(column) else pc.binary_length
            longest = max(longest, pc.max(measure(column)).as_py() or 0)
    return longest


class LimitedFeatures:
    """Transforms rows, or refuses them before they take the memory of over `most` items.

    With a limit, the rows are a list of dicts or a dict of lists.
    """

    def __init__(self, features: FittedFeatures, most: int | None) -> None:
        self._features, self._most, spec = features, most, features.spec
        ragged = [each for each in spec.features if spec.is_ragged(each) and most is not None]
        lists = [each.name for each in ragged if not isinstance(each, Cross)]
        self._crosses = [
            [part.name for part in spec.parts_of(each) if part.name in lists]
            for each in ragged
            if isinstance(each, Cross)
        ]
        self._lists = features.only(lists, ids=False).within(None) if lists else None
        self._joined_per_row = len(lists) * _longest_joined_cell(self._lists) if self._lists else 0
        self._dict_rows = lru_cache(64)(DictRows)

    def transform(self, rows: Any) -> Block:
        self.check(rows)
        block = self._features.transform(rows)
        if self._lists:
            check_items(items_in(block), self._most)
        return block

    def check(self, rows: Any) -> None:
        """Counts what crosses and joins would make, by reading the lists alone, a few rows at a time."""
        if not (self._lists and self._most):
            return
        size = len(rows if isinstance(rows, list) else next(iter(rows.values())))
        if not self._crosses and size * self._joined_per_row <= self._most:
            return
        table = rows
        if isinstance(rows, list):
            table = self._dict_rows(self._features.plan.extraction.columns_in(rows)).columns(rows)
        step, items = max(self._most // max(self._joined_per_row, 1), 1), 0.0
        for start in range(0, size, step):
            try:
                block = self._lists.transform(
                    {name: each[start : start + step] for name, each in table.items()}
                )
            except DataError:
                # This raises the same error, but with the row's number in the whole request.
                self._lists.transform({name: each[: start + step] for name, each in table.items()})
                raise
            lengths = {name: each.lengths for name, each in block.columns.items() if isinstance(each, Ragged)}
            items += items_in(block)
            for parts in self._crosses:
                items += np.prod([lengths[name] for name in parts], axis=0, dtype=float).sum()
            check_items(items, self._most)
