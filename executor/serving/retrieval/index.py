"""Approximate search in the cells of an inverted file, whose recall is measured against the exact search.

USearch's graph is no faster than the exact search at 95% recall, since a user's vector is far from all items.
"""

import math
from collections.abc import Callable

import numpy as np

from slotgraph.executor.data.columns import Ragged, range_indices
from slotgraph.executor.distributed.process_group import notice
from slotgraph.executor.metrics.search import NONE, Best, best_items
from slotgraph.executor.serving.retrieval.exact import BLOCK, Codes, ExactSearch, one_by_one
from slotgraph.graph.errors import ProgramError

MANY_ITEMS = 1_000_000
WANTED_RECALL = 0.97  # requests with filters vary around it
_KS = (10, 100)
_MOST_SEARCHED = 0.25  # of the items, beyond which the exact search is as quick
_SAMPLE_FOR_EACH_CELL, _ASSIGNED_AT_ONCE = 40, 4096


def _centres(vectors: np.ndarray) -> np.ndarray:
    """Clusters a sample into about as many cells as each will have items."""
    try:
        from usearch.index import kmeans
    except ModuleNotFoundError:
        raise ProgramError("an index needs USearch: pip install 'slotgraph[index]'") from None
    cells = math.isqrt(len(vectors))
    sample = vectors[np.random.default_rng(0).permutation(len(vectors))[: cells * _SAMPLE_FOR_EACH_CELL]]
    if cells < 2:
        return sample[:1]
    return kmeans(sample, cells, dtype="f32", max_iterations=8, seed=0)[2].astype(np.float32)


class ItemIndex:
    """Searches exactly within the cells whose centres score best for the user."""

    def __init__(self, exact: ExactSearch, users: Callable[[], np.ndarray]) -> None:
        """`users` gives the vectors on which its recall is measured."""
        self._exact, vectors = exact, exact.vectors
        self._centres = centres = _centres(vectors)
        parts = np.array_split(vectors, len(vectors) // _ASSIGNED_AT_ONCE + 1)
        halves = (centres**2).sum(1) / 2
        cells = np.concatenate([(part @ centres.T - halves).argmax(1) for part in parts])
        sizes = np.bincount(cells, minlength=len(centres))
        self._blocks = -(-sizes // BLOCK)
        self._starts = self._blocks.cumsum() - self._blocks
        places = np.full(self._blocks.sum() * BLOCK, NONE)
        places[range_indices(self._starts * BLOCK, sizes)] = cells.argsort(kind="stable")
        self._places, self._codes = places.reshape(-1, BLOCK), Codes.of(vectors, places)
        self._most = max(len(vectors), MANY_ITEMS // 100) * _MOST_SEARCHED
        self._width = float(4 * _KS[-1])  # the items that are searched
        self.recall = self._tuned(users())  # None if too many would be, so that the search stays exact

    def _tuned(self, users: np.ndarray) -> float | None:
        """Widens the search until it finds enough of these users' best items, or is no longer quick."""
        wanted, size = best_items(users, self._exact.vectors, _KS[-1]).items, len(self._exact.vectors)
        while self._width <= self._most:
            found = one_by_one(self._for_one, users, wanted.shape[1], None, None).items
            is_found = np.array(list(map(np.isin, wanted, found)))
            if (recall := min(float(is_found[:, :k].mean()) for k in _KS)) >= WANTED_RECALL:
                notice(f"the index of {size:,} items finds {recall:.1%} of the exact search's best")
                return recall
            self._width *= 1.3
        notice(f"an index of these {size:,} items finds too few of the best, so the search stays exact")
        return None

    def _for_one(self, user: np.ndarray, k: int, seen: np.ndarray, allowed: np.ndarray | None) -> Best:
        """Takes more cells until enough of their items pass the filters."""
        wanted = searched = max(self._width * max(k / _KS[-1], 1) ** 0.5, 2 * (k + len(seen)))
        order = np.argsort(self._centres @ -user)
        ends = self._blocks[order].cumsum() * BLOCK
        while searched <= min(self._most, ends[-1]):
            cells = order[: ends.searchsorted(searched) + 1]
            blocks = range_indices(self._starts[cells], self._blocks[cells])
            places = self._places[blocks].ravel()
            is_open = places != NONE if allowed is None else (places != NONE) & allowed.take(places)
            if (count := int(np.count_nonzero(is_open))) >= max(0.75 * wanted, k + len(seen)):
                places = places[self._codes.shortlist(user, k + len(seen), is_open, blocks)]
                return self._exact.best_of(user, np.sort(places), k, seen)
            searched = len(places) * min(wanted / max(count, 1), 4)
        return self._exact.for_one(user, k, seen, allowed)

    def best_items(
        self, users: np.ndarray, k: int, excluded: Ragged | None, allowed: np.ndarray | None
    ) -> Best:
        if self.recall is None:
            return self._exact.best_items(users, k, excluded, allowed)
        return one_by_one(self._for_one, users, min(k, len(self._exact.vectors)), excluded, allowed)
