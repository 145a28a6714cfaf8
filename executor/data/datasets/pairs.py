"""Draws pairs of a better and a worse example from labelled groups of candidates."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from slotgraph.executor.data.columns import Block, take_column, values_of
from slotgraph.executor.data.datasets.batching import permutation
from slotgraph.graph.errors import DataError


def _bounds(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns, for each of the sorted keys, where its run of equal keys starts and stops."""
    return np.searchsorted(keys, keys), np.searchsorted(keys, keys, side="right")


def draw_pairs(block: Block, label: str, group: str, negatives: Mapping[str, str], *key: int) -> Block:
    """Returns pairs: the better example, plus the worse one's columns under the names in `negatives`.

    Every example is paired with a better and a worse one of its group, if there is one. In a group whose
    labels are all equal and positive, as in a log of clicks, it is paired with one of another group. `key`
    seeds the random choice.
    """
    labels = values_of(block.columns[label]).ravel()
    groups, grades = (
        np.unique(each, return_inverse=True)[1] for each in (values_of(block.columns[group]).ravel(), labels)
    )
    keys = groups * (grades.max() + 1) + grades
    order = np.argsort(keys, kind="stable")
    (group_start, group_stop), (grade_start, grade_stop) = _bounds(groups[order]), _bounds(keys[order])
    chance = permutation(block.size, *key).astype(np.int64)

    def drawn(start: np.ndarray, count: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        at = np.flatnonzero(count)
        return order[at], order[(start[at] + chance[at] % count[at]) % block.size]

    unopposed = (grade_start == group_start) & (grade_stop == group_stop) & (labels[order] > 0)
    pairs = [
        drawn(group_start, grade_start - group_start),
        drawn(grade_stop, group_stop - grade_stop)[::-1],
        drawn(group_stop, unopposed * (block.size - (group_stop - group_start))),
    ]
    better, worse = map(np.concatenate, zip(*pairs, strict=True))
    if not len(better):
        raise DataError(
            f"no example has a better {label!r} than another, so there are no pairs to learn from"
        )
    added = {name: take_column(block.columns[source], worse) for source, name in negatives.items()}
    examples = block.take(better)
    return replace(examples, columns={**examples.columns, **added})
