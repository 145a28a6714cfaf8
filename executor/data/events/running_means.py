"""Ordered target statistics: each example sees the label's mean over the earlier examples with its key."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from slotgraph.executor import native
from slotgraph.executor.data.columns import Column, Ragged, values_of
from slotgraph.graph.ops.lookups import cross_multiplier

_NO_OFFSETS = np.empty(0, np.int64)


class Keys(NamedTuple):
    """Each example's row of a table of sums or, with `offsets`, any number of rows."""

    rows: np.ndarray
    offsets: np.ndarray = _NO_OFFSETS

    @classmethod
    def of(cls, column: Column) -> "Keys":
        rows = values_of(column).ravel().astype(np.int64, copy=False)
        return cls(rows, column.offsets) if isinstance(column, Ragged) else cls(rows)

    def crossed(self, other: "Keys", bits: int) -> "Keys":
        """Combines two keys by the rule of the op `cross`. At most one of them may be a list."""
        offsets = max(self.offsets, other.offsets, key=len)
        first, second = (
            each.rows if len(each.offsets) == len(offsets) else each.rows.repeat(np.diff(offsets))
            for each in (self, other)
        )
        rows = first * cross_multiplier(bits)
        rows += second
        rows &= 2**bits - 1
        return Keys(rows, offsets)


def combined(columns: Sequence[Column], bits: int) -> Keys:
    keys = Keys.of(columns[0])
    for column in columns[1:]:
        keys = keys.crossed(Keys.of(column), bits)
    return keys


def fold(
    sums: np.ndarray, keys: Keys, values: np.ndarray, weights: np.ndarray, is_first: np.ndarray, prior: float
) -> np.ndarray:
    """Adds the examples to `sums`, whose rows hold a weight and a weighted sum of values, in float64.

    Returns what each example saw before it was added: the mean, shrunk towards 0 by the weight `prior`, and
    one over the weight behind it. A list gets the average of its items'. The examples from one that
    `is_first` up to the next don't see each other.
    """
    seen = np.zeros((len(values), 2), np.float32)
    if core := native.core():
        core.fold_means(sums, *keys, values, weights, is_first, prior, seen)
        return seen
    offsets = keys.offsets if len(keys.offsets) else np.arange(len(values) + 1)
    owners, items = np.arange(len(values)).repeat(lengths := np.diff(offsets)), np.empty((len(keys.rows), 2))
    added = np.stack([weights, weights * values], 1)[owners]
    for start, stop in pairwise(offsets[[0, *np.flatnonzero(is_first[1:]) + 1, len(values)]].tolist()):
        items[start:stop] = sums[keys.rows[start:stop]]
        np.add.at(sums, keys.rows[start:stop], added[start:stop])
    share = 1 / (items[:, 0] + prior)
    for at, each in enumerate((items[:, 1] * share, share)):
        seen[:, at] = np.bincount(owners, each, len(values)) / np.maximum(lengths, 1)
    return seen
