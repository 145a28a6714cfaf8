"""From labelled groups of candidates to pairs of a better and a worse one."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from slotgraph.executor.feed.batching import permutation
from slotgraph.executor.feed.columns import Block, range_indices, take_column, values_of
from slotgraph.graph.errors import DataError


def draw_pairs(block: Block, label: str, group: str, negatives: Mapping[str, str], *key: int) -> Block:
    """Positive examples, each with columns of a negative one from its group, under the names in `negatives`.

    Every example of a group that has both kinds is used, the rarer kind several times. `key` decides which
    meet.
    """
    positive = values_of(block.columns[label]).ravel() > 0
    _, groups = np.unique(values_of(block.columns[group]).ravel(), return_inverse=True)
    shuffled = permutation(block.size, *key).astype(np.int64)
    order = shuffled[
        np.lexsort((positive[shuffled], groups[shuffled]))
    ]  # each group's negatives, then positives
    sizes = np.bincount(groups)
    positives = np.bincount(groups, positive).astype(np.int64)
    others = sizes - positives
    counts = np.where((positives > 0) & (others > 0), np.maximum(positives, others), 0)
    if not counts.any():
        raise DataError(
            f"no {group!r} has both a positive and a negative {label!r}, so there are no pairs to learn from"
        )
    owners = np.repeat(np.arange(len(sizes)), counts)
    turns = range_indices(np.zeros(len(sizes), np.int64), counts)
    starts = (np.cumsum(sizes) - sizes)[owners]
    better = block.take(order[starts + others[owners] + turns % positives[owners]])
    worse = order[starts + turns % others[owners]]
    added = {name: take_column(block.columns[source], worse) for source, name in negatives.items()}
    return replace(better, columns={**better.columns, **added})
