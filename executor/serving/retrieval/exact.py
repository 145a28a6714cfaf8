"""Exact search for one user at a time. An 8-bit copy of the vectors rules most items out first."""

from functools import cached_property
from typing import Any

import numpy as np

from slotgraph.executor import native
from slotgraph.executor.data.columns import Ragged
from slotgraph.executor.metrics.search import NONE, Best, best_items, dot_products

_FEW_USERS, _MANY_ITEMS, _CODED_AT_ONCE = 4, 4096, 1 << 16
_ROUNDING = 1e-5  # of a product of two norms


class ExactSearch:
    """Gives what `best_items` does. A few users' search waits for memory, so it reads a quarter as much."""

    def __init__(self, vectors: np.ndarray) -> None:
        self.vectors = vectors

    @cached_property
    def _coded(self) -> tuple[np.ndarray, np.ndarray, float]:
        """The codes in blocks, their scales, and the most that they change a unit vector's score by."""
        core: Any = native.core()
        block, width, error = core.SHORTLIST_BLOCK, self.vectors.shape[1], 0.0
        codes = np.empty((-(-len(self.vectors) // block), width, block), np.int8)
        scales = np.empty(len(codes) * block, np.float32)
        for start in range(0, len(self.vectors), _CODED_AT_ONCE):
            part = self.vectors[start : start + _CODED_AT_ONCE]
            part = np.pad(part, [(0, -len(part) % block), (0, 0)])
            steps = np.maximum(np.abs(part).max(1, keepdims=True) / 127, np.finfo(np.float32).tiny)
            rounded, stop = np.rint(part / steps), start + len(part)
            codes[start // block : stop // block] = rounded.reshape(-1, block, width).swapaxes(1, 2)
            scales[start:stop] = steps.ravel()
            errors = np.linalg.norm(part - rounded * steps, axis=1) + _ROUNDING * np.linalg.norm(part, axis=1)
            error = max(error, float(errors.max()))
        return codes, scales, error

    def best_of(self, user: np.ndarray, places: np.ndarray, k: int) -> Best:
        """Returns one user's best `k` among the items at these rising places."""
        scores = dot_products(user, self.vectors.take(places, 0))
        order = np.argsort(-scores, kind="stable")[:k]
        return Best(places[order], scores[order])

    def _for_one(self, user: np.ndarray, k: int, seen: np.ndarray, allowed: np.ndarray | None) -> Best:
        core: Any = native.core()
        (codes, scales, error), places = self._coded, np.empty(len(self.vectors), np.int64)
        margin = 2 * error * float(user @ user) ** 0.5  # two scores may each be off, in opposite ways
        places = places[: core.shortlist(codes, scales, user, allowed, k + len(seen), margin, places)]
        return self.best_of(user, places[~np.isin(places, seen)] if len(seen) else places, k)

    def best_items(
        self, users: np.ndarray, k: int, excluded: Ragged | None, allowed: np.ndarray | None
    ) -> Best:
        if len(users) > _FEW_USERS or len(self.vectors) < _MANY_ITEMS or not native.core():
            return best_items(users, self.vectors, k, excluded, allowed)
        return one_by_one(self._for_one, users, min(k, len(self.vectors)), excluded, allowed)


def one_by_one(search: Any, users: np.ndarray, k: int, excluded: Ragged | None, allowed: Any) -> Best:
    """Calls `search(user, k, seen, allowed)` for each user, and pads the results."""
    best = Best(np.full((len(users), k), NONE), np.full((len(users), k), -np.inf, np.float32))
    for row, user in enumerate(users):
        seen = (
            np.empty(0, int) if excluded is None else excluded.values[slice(*excluded.offsets[row : row + 2])]
        )
        found = search(user, k, seen.ravel(), allowed)
        best.items[row, : len(found.items)], best.scores[row, : len(found.items)] = found
    return best
