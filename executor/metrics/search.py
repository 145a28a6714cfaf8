"""Exact search for each user's best items, a block of users and of items at a time."""

from typing import NamedTuple

import numpy as np

from slotgraph.executor.data.columns import Ragged, slice_column

_SCORES, _LEAST_ITEMS = 1 << 21, 16_384  # in a block
_ITEMS_FOR_EACH_WANTED = 64  # in a block, so that merging its best costs less than scoring it
_GROUPS_FOR_EACH_WANTED, _MOST_IN_A_GROUP = 4, 32
_FEW_ALLOWED = 0.2  # of the items, which are then copied out and searched alone
_ROUNDING = np.float32(1e-5)
NONE = -1


class Best(NamedTuple):
    """Each user's top items and scores, best first. NONE fills a row if too few items are left."""

    items: np.ndarray
    scores: np.ndarray


def _by_row_and_score(rows: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Returns the stable order by row and falling score. Packed words sort far faster than lexsort does."""
    bits = (scores + np.float32(0)).view(np.uint32)  # adding 0 makes -0 equal to 0
    falling = np.where(bits >> 31, bits, bits ^ np.uint32(0x7FFF_FFFF)).astype(np.uint64)
    shift = np.uint64(len(rows).bit_length())
    words = (rows.astype(np.uint64) << np.uint64(32) | falling) << shift | np.arange(
        len(rows), dtype=np.uint64
    )
    words.sort()
    return (words & ((np.uint64(1) << shift) - np.uint64(1))).astype(np.int64)


def dot_products(users: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Multiplies row by row. Unlike a matrix product's, its rounding is the same at every place."""
    return np.einsum("ij,ij->i", np.broadcast_to(users, items.shape), items)


def _merged(best: Best, vectors: np.ndarray, block: np.ndarray, scores: np.ndarray, first: int) -> Best:
    """Adds a block of items. Its `scores` only pick the candidates, so that equal vectors tie exactly."""
    users, k = best.items.shape
    floor = best.scores[:, -1:]
    if not first:
        # At least k items reach the kth highest of the groups' maxima, so lower scores can be skipped.
        size = min(max(scores.shape[1] // (k * _GROUPS_FOR_EACH_WANTED), 1), _MOST_IN_A_GROUP)
        highest = scores[:, : scores.shape[1] // size * size].reshape(users, size, -1).max(1)
        floor = np.maximum(floor, np.partition(highest, -k)[:, [-k]])
    floor = floor - _ROUNDING * (1 + np.abs(floor))
    rows, columns = np.divmod(np.flatnonzero(scores > floor), scores.shape[1])
    exact = dot_products(vectors if users == 1 else vectors.take(rows, 0), block.take(columns, 0))
    values = np.concatenate([best.scores.ravel(), exact])
    items = np.concatenate([best.items.ravel(), columns + first])
    rows = np.concatenate([np.arange(users).repeat(k), rows])
    order = _by_row_and_score(rows, values)
    kept = order[rows[order].searchsorted(np.arange(users))[:, None] + np.arange(k)]
    return Best(items[kept], values[kept])


def _among(users: np.ndarray, items: np.ndarray, k: int, excluded: Ragged | None, chosen: np.ndarray) -> Best:
    """Searches the `chosen` items, whose vectors are `items`. Ties go by their order there."""
    if excluded is not None and len(chosen):
        order = chosen.argsort()
        places = order[chosen.searchsorted(excluded.values, sorter=order) % len(chosen)]
        excluded = Ragged(np.where(chosen[places] == excluded.values, places, NONE), excluded.offsets)
    found = best_items(users, items, k, excluded)
    return found._replace(items=np.append(chosen, NONE)[found.items])


def best_items(
    users: np.ndarray,
    items: np.ndarray,
    k: int,
    excluded: Ragged | None = None,
    allowed: np.ndarray | None = None,
) -> Best:
    """Returns each user's top `k` items by dot product, among those `allowed` and without those `excluded`.

    The earlier item wins a tie.
    """
    if allowed is not None and np.count_nonzero(allowed) < _FEW_ALLOWED * len(items):
        return _among(users, items.take(chosen := np.flatnonzero(allowed), 0), k, excluded, chosen)
    k = min(k, len(items))
    found = Best(np.full((len(users), k), NONE), np.full((len(users), k), -np.inf, np.float32))
    # Unlike assigning through a mask, taking the lesser of two arrays has no branches.
    ceilings = None if allowed is None else (allowed.astype(np.float32) - 0.5) * np.float32(np.inf)
    width = max(_LEAST_ITEMS, k * _ITEMS_FOR_EACH_WANTED, _SCORES // max(len(users), 1))
    height = max(_SCORES // width, 1)
    for start in range(0, len(users) if k else 0, height):
        own = slice(start, start + height)
        best, rows, columns = Best(found.items[own], found.scores[own]), np.zeros(0, int), np.zeros(0, int)
        if isinstance(seen := excluded and slice_column(excluded, own.start, own.stop), Ragged):
            rows, columns = np.arange(len(seen)).repeat(seen.lengths), seen.values.ravel()
        for first in range(0, len(items), width):
            scores = users[own] @ (block := items[first : first + width]).T
            if ceilings is not None:
                np.minimum(scores, ceilings[first : first + width], out=scores)
            is_here = (columns >= first) & (columns < first + scores.shape[1])
            scores[rows[is_here], columns[is_here] - first] = -np.inf
            best = _merged(best, users[own], block, scores, first)
        found.items[own], found.scores[own] = best
    return found


def first_items(order: np.ndarray, users: int, k: int, excluded: Ragged | None = None) -> np.ndarray:
    """Returns the first `k` items of an order for each user, without those `excluded`."""
    order = order[: k + (0 if excluded is None else int(excluded.lengths.max(initial=0)))]
    ranks = -np.arange(len(order), dtype=np.float32)[:, None]
    return _among(np.ones((users, 1), np.float32), ranks, k, excluded, order).items
