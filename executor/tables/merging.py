"""Computes and merges the changes to a group's rows in geo training. Each function has a native version.

Changes are sent as bfloat16. All workers add the same rounded changes to the same values, so their results
are equal bit for bit.
"""

from collections.abc import Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from slotgraph.executor import native
from slotgraph.graph.smoothing import Smoothing, stamp_of, steps_since

# Rounded or overlapping decreases must not make a sum of squares negative, so a change leaves at least this
# share of it.
LEAST_OF_SQUARES = 2**-8


class RowList(NamedTuple):
    """Row numbers in increasing order, with their values. Those of `rows[i]` are `values[places[i]]`."""

    rows: np.ndarray
    places: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, values: np.ndarray) -> "RowList":
        """Builds the list from rows that are in the same order as `values`. Rows of -1 are left out."""
        pairs = np.empty((len(rows), 2), "<i4")
        pairs[:, 0], pairs[:, 1] = np.arange(len(rows), dtype=np.int32), rows
        (keys := pairs.view("<i8").ravel()).sort()  # several times as fast as an argsort
        places, rows = pairs[np.searchsorted(keys, 0) :].T.copy()
        return cls(rows, places, values)

    def among(self, rows: np.ndarray) -> "RowList":
        is_kept = np.isin(self.rows, rows)
        return RowList(self.rows[is_kept], self.places[is_kept], self.values)


class LazyColumns(NamedTuple):
    """The columns and rates of a table whose rows decay or are averaged lazily.

    Two versions of such a row are brought up to the same step before they are compared.
    """

    column: int
    width: int
    stamp_column: int
    average_column: int  # 0 if it has none
    first_step: int
    momentum: float
    table_decay: float


class MergedColumns(NamedTuple):
    """Describes the columns of a group that need special care in a merge."""

    lazy: Sequence[LazyColumns]
    floors: np.ndarray  # the least share of each column's value that a change leaves; 0 if it may change sign

    def caught_up(self, rows: np.ndarray, steps: int) -> np.ndarray:
        for column, width, stamp, average, first_step, momentum, decay in self.lazy:
            how, weights = Smoothing(momentum, decay), rows[:, column : column + width]
            now = np.int32(steps - first_step)
            missed = steps_since(rows[:, stamp, None], now).astype(np.float64)
            # The factors are rounded first, as the native core's are, so that both give the same bits.
            if average:
                own = slice(average, average + width)
                kept = how.averaged(np, missed, weight=0.0, average=1.0).astype(np.float32)
                share = how.averaged(np, missed, weight=1.0, average=0.0).astype(np.float32)
                rows[:, own] = kept * rows[:, own] + share * weights
            weights *= how.decayed(np, missed, 1.0).astype(np.float32)
            rows[:, stamp] = stamp_of(now)
        return rows

    def changed(self, base: np.ndarray, change: np.ndarray) -> np.ndarray:
        return np.where(self.floors > 0, np.maximum(base + change, self.floors * base), base + change)


def _widened(changes: np.ndarray) -> np.ndarray:
    return changes.view(ml_dtypes.bfloat16).astype(np.float32)


def take_changes(
    table: np.ndarray, journal: RowList, columns: MergedColumns, steps: int, changes: np.ndarray
) -> None:
    """Writes to `changes` how the journal's rows have changed, as bfloat16.

    The table's rows are set to their old values plus the rounded changes.
    """
    if core := native.core():
        return core.take_changes(table, journal, columns, steps, changes)
    rows, places, values = journal
    base = values[places] = columns.caught_up(values[places], steps)
    changes[:] = (columns.caught_up(table[rows], steps) - base).astype(ml_dtypes.bfloat16).view(np.uint16)
    table[rows] = columns.changed(base, _widened(changes))


def merge_changes(
    table: np.ndarray,
    changes: Sequence[RowList],
    own: int,
    sent: RowList,
    moved: RowList,
    columns: MergedColumns,
    scales: np.ndarray,
    then: int,
    now: int,
) -> None:
    """Adds all workers' changes, which were taken after step `then`, to the table.

    The summed changes of a row that n workers trained are multiplied by `scales[n - 1]`. `sent` is the
    journal of this worker's changes. `moved` is the journal of the rows that it has trained since: they keep
    that progress on top, and their journal gets the merged values.
    """
    if core := native.core():
        return core.merge_changes(table, changes, own, sent, moved, columns, scales, then, now)
    rows, counts = np.unique(np.concatenate([each.rows for each in changes]), return_counts=True)
    if (scales[0] == 1).all():  # then rows that only this worker trained already have their merged values
        is_wanted = (counts > 1) | ~np.isin(rows, sent.rows)
        rows, counts = rows[is_wanted], counts[is_wanted]
    sent, moved, *changes = (each.among(rows) for each in (sent, moved, *changes))
    total, base = np.zeros_like(table[rows]), table[rows]
    for each in changes:
        total[np.searchsorted(rows, each.rows)] += _widened(each.values[each.places])
    at, places = np.searchsorted(rows, moved.rows), moved.places
    base[at] = moved.values[places]
    base[np.searchsorted(rows, sent.rows)] = sent.values[sent.places]
    merged = columns.changed(columns.caught_up(base, then), scales[counts - 1] * total)
    progress = columns.caught_up(table[rows[at]], now) - columns.caught_up(moved.values[places], now)
    table[rows], moved.values[places] = merged, merged[at]
    table[rows[at]] = columns.changed(columns.caught_up(merged[at], now), progress)


def mark_rows(bits: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Sets the rows' bits, and returns those whose bits were clear, once each."""
    if core := native.core():
        return (fresh := np.empty(len(rows), np.int32))[: core.mark_rows(bits, rows, fresh)]
    fresh = np.unique(rows[bits[rows >> 3] >> (rows & 7) & 1 == 0])
    np.bitwise_or.at(bits, fresh >> 3, (1 << (fresh & 7)).astype(np.uint8))
    return fresh
