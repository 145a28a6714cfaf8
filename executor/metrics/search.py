"""Exact search for each user's best items, a block of users and of items at a time."""

from typing import NamedTuple

import numpy as np

from slotgraph.executor.data.columns import Ragged, slice_column

_USERS, _ITEMS = 128, 16_384  # the size of a block
_SHARED_MAXIMUM = 32  # scores in each group, whose maximum is checked first
NONE = -1


class Best(NamedTuple):
    """Each user's top items and scores, best first. NONE fills a row if too few items are left."""

    items: np.ndarray
    scores: np.ndarray


def _merged(best: Best, scores: np.ndarray, first: int) -> Best:
    users, k = best.items.shape
    # At least k items reach the kth highest of the groups' maxima, so lower scores can be skipped.
    groups = scores.shape[1] // _SHARED_MAXIMUM
    floor = np.nextafter(best.scores[:, -1:], np.float32(np.inf))  # an earlier item wins a tie
    if groups >= k and not first:
        highest = scores[:, : groups * _SHARED_MAXIMUM].reshape(users, -1, groups).max(1)
        floor = np.maximum(floor, np.partition(highest, -k)[:, [-k]])
    rows, columns = np.divmod(np.flatnonzero(scores >= floor), scores.shape[1])
    values = np.concatenate([best.scores.ravel(), scores[rows, columns]])
    items = np.concatenate([best.items.ravel(), columns + first])
    rows = np.concatenate([np.arange(users).repeat(k), rows])
    order = np.lexsort((-values, rows))
    kept = order[rows[order].searchsorted(np.arange(users))[:, None] + np.arange(k)]
    return Best(items[kept], values[kept])


def best_items(users: np.ndarray, items: np.ndarray, k: int, excluded: Ragged | None = None) -> Best:
    """Returns each user's top `k` items by dot product, without those `excluded`.

    The earlier item wins a tie.
    """
    k = min(k, len(items))
    found = Best(np.full((len(users), k), NONE), np.full((len(users), k), -np.inf, np.float32))
    for start in range(0, len(users), _USERS):
        own = slice(start, start + _USERS)
        best, rows, columns = Best(found.items[own], found.scores[own]), np.zeros(0, int), np.zeros(0, int)
        if isinstance(seen := excluded and slice_column(excluded, own.start, own.stop), Ragged):
            rows, columns = np.arange(len(seen)).repeat(seen.lengths), seen.values.ravel()
        for first in range(0, len(items), _ITEMS):
            scores = users[own] @ items[first : first + _ITEMS].T
            is_here = (columns >= first) & (columns < first + scores.shape[1])
            scores[rows[is_here], columns[is_here] - first] = -np.inf
            best = _merged(best, scores, first)
        found.items[own], found.scores[own] = best
    return found


def most_popular(counts: np.ndarray, users: int, k: int, excluded: Ragged | None = None) -> np.ndarray:
    """Returns each user's `k` most popular items, as `best_items` would with counts as scores."""
    longest = 0 if excluded is None else int(excluded.lengths.max(initial=0))
    order = np.argsort(-counts, kind="stable")[: k + longest]
    places = np.full(len(counts), len(order))
    places[order] = np.arange(len(order))
    seen = excluded and Ragged(places[excluded.values], excluded.offsets)
    ranks = -np.arange(len(order), dtype=np.float32)[:, None]
    found = best_items(np.ones((users, 1), np.float32), ranks, k, seen if excluded else None).items
    return np.where(found == NONE, NONE, order[found])
