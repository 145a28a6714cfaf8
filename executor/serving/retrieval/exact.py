"""Exact search for one user at a time. An 8-bit copy of the vectors rules most items out first."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from slotgraph.executor import native
from slotgraph.executor.data.columns import Ragged
from slotgraph.executor.metrics.search import NONE, Best, best_items, dot_products

BLOCK = 64  # items whose codes stand side by side, as the native core reads them
_FEW_USERS, _MANY_ITEMS, _CODED_AT_ONCE = 4, 4096, 1 << 16
_ROUNDING = 1e-5  # of a product of two norms


class Codes(NamedTuple):
    """Vectors in 8 bits."""

    values: np.ndarray  # [blocks, dimensions, BLOCK]
    scales: np.ndarray  # [blocks, BLOCK]
    error: float  # the most by which they change a unit vector's score

    @classmethod
    def of(cls, vectors: np.ndarray, places: np.ndarray) -> "Codes":
        """Encodes the vectors at these places, in their order."""
        places, width, error = np.pad(places, (0, -len(places) % BLOCK)), vectors.shape[1], 0.0
        values, scales = np.empty((len(places) // BLOCK, width, BLOCK), np.int8), np.empty(len(places), "f4")
        for start in range(0, len(places), _CODED_AT_ONCE):
            part = vectors[places[start : start + _CODED_AT_ONCE]]
            steps = np.maximum(np.abs(part).max(1, keepdims=True) / 127, np.finfo(np.float32).tiny)
            rounded, stop = np.rint(part / steps), start + len(part)
            values[start // BLOCK : stop // BLOCK] = rounded.reshape(-1, BLOCK, width).swapaxes(1, 2)
            scales[start:stop] = steps.ravel()
            errors = np.linalg.norm(part - rounded * steps, axis=1) + _ROUNDING * np.linalg.norm(part, axis=1)
            error = max(error, float(errors.max()))
        return cls(values, scales.reshape(-1, BLOCK), error)

    def shortlist(
        self, user: np.ndarray, k: int, allowed: np.ndarray, blocks: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        """Returns the rising indices, within these blocks, of the allowed items that may be in the top k."""
        if not (core := native.core()):
            return np.flatnonzero(allowed)
        margin = 2 * self.error * float(user @ user) ** 0.5  # two scores may each be off, in opposite ways
        found = np.empty(len(allowed), np.int64)
        return found[
            : core.shortlist(self.values[blocks], self.scales[blocks], user, allowed, k, margin, found)
        ]


class ExactSearch:
    """Gives what `best_items` does. A few users' search waits for memory, so it reads a quarter as much."""

    def __init__(self, vectors: np.ndarray) -> None:
        self.vectors, self._all = vectors, np.ones(len(vectors), bool)

    @cached_property
    def _codes(self) -> Codes:
        return Codes.of(self.vectors, np.arange(len(self.vectors)))

    def best_of(self, user: np.ndarray, places: np.ndarray, k: int, seen: np.ndarray) -> Best:
        """Returns one user's best `k` among the items at these rising places, without those `seen`."""
        places = places[~np.isin(places, seen)] if len(seen) else places
        scores = dot_products(user, self.vectors.take(places, 0))
        order = np.argsort(-scores, kind="stable")[:k]
        return Best(places[order], scores[order])

    def for_one(self, user: np.ndarray, k: int, seen: np.ndarray, allowed: np.ndarray | None) -> Best:
        places = self._codes.shortlist(user, k + len(seen), self._all if allowed is None else allowed)
        return self.best_of(user, places, k, seen)

    def best_items(
        self, users: np.ndarray, k: int, excluded: Ragged | None, allowed: np.ndarray | None
    ) -> Best:
        if len(users) > _FEW_USERS or len(self.vectors) < _MANY_ITEMS or not native.core():
            return best_items(users, self.vectors, k, excluded, allowed)
        return one_by_one(self.for_one, users, min(k, len(self.vectors)), excluded, allowed)


def one_by_one(
    search: Callable[..., Best],
    users: np.ndarray,
    k: int,
    excluded: Ragged | None,
    allowed: np.ndarray | None,
) -> Best:
    """Calls `search(user, k, seen, allowed)` for each user, and pads the results."""
    best = Best(np.full((len(users), k), NONE), np.full((len(users), k), -np.inf, np.float32))
    for row, user in enumerate(users):
        seen = (
            np.empty(0, int) if excluded is None else excluded.values[slice(*excluded.offsets[row : row + 2])]
        )
        found = search(user, k, seen.ravel(), allowed)
        best.items[row, : len(found.items)], best.scores[row, : len(found.items)] = found
    return best
