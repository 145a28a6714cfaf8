"""Approximate search through a USearch graph, whose recall is measured against the exact search."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from slotgraph.executor.data.columns import Ragged
from slotgraph.executor.distributed.process_group import notice
from slotgraph.executor.metrics.search import NONE, Best, best_items
from slotgraph.executor.serving.retrieval.exact import ExactSearch, one_by_one
from slotgraph.executor.system.limits import usable_cores
from slotgraph.graph.errors import ProgramError

MANY_ITEMS = 1_000_000
WANTED_RECALL = 0.97  # of the best 100. Requests with another k, or with filters, vary around it
_K, _ADDED_AT_ONCE = 100, 2000
_ITEMS_FOR_EACH_VISIT = 100  # that the exact search scores while the graph's search widens by one
_MOST_CHANGED = 0.05  # of the items, for a graph to serve another catalogue


class _Graph:
    """A USearch index of some items' vectors, which is built on a thread of its own."""

    def __init__(
        self, ids: np.ndarray, vectors: np.ndarray, users: Callable[[], np.ndarray], wait: bool
    ) -> None:
        try:
            from usearch.index import Index
        except ModuleNotFoundError:
            raise ProgramError("an index needs USearch: pip install 'slotgraph[index]'") from None
        self.ids, self.vectors = ids, vectors
        self.index: Any = Index(ndim=vectors.shape[1], metric="ip", dtype="f16")
        self.recall: float | None = None  # once it is built
        self.width, self.is_useful = _K, False
        if wait:
            _build(weakref.ref(self), users(), usable_cores())
        else:  # one core, so that requests keep the others
            threading.Thread(
                target=_build, args=[weakref.ref(self), users(), 1], name="slotgraph-index"
            ).start()

    def nearest(self, user: np.ndarray, count: int) -> np.ndarray:
        """Returns the ids of at least `count` items. Asking for more is what widens USearch's search."""
        return self.index.search(user, max(count, self.width), threads=1).keys.astype(np.int64)

    def tune(self, users: np.ndarray) -> None:
        """Widens the search until it finds enough of these users' best items, or is no longer quick."""
        wanted = self.ids[best_items(users, self.vectors, _K).items]
        while True:
            recall = np.mean(
                [np.isin(own, self.nearest(user, _K)) for user, own in zip(users, wanted, strict=True)]
            )
            if recall >= WANTED_RECALL or self.width * _ITEMS_FOR_EACH_VISIT > len(self.ids):
                break
            self.width = round(self.width * 1.3)
        self.recall, self.is_useful = float(recall), bool(recall >= WANTED_RECALL)
        use = "" if self.is_useful else ", which is too few, so the search stays exact"
        notice(
            f"the index of {len(self.ids):,} items finds {recall:.1%} of the exact search's best {_K}{use}"
        )


def _build(reference: "weakref.ref[_Graph]", users: np.ndarray, threads: int) -> None:
    """Gives up once nobody holds the graph, or the program is ending."""
    done = 0
    while (graph := reference()) and threading.main_thread().is_alive():
        if done >= len(graph.ids):
            return graph.tune(users)
        own, done = slice(done, done + _ADDED_AT_ONCE), done + _ADDED_AT_ONCE
        graph.index.add(graph.ids[own], graph.vectors[own], threads=threads)
        del graph


class ItemIndex:
    """Takes candidates from a graph, and scores them exactly. Until the graph is built, all are scored."""

    def __init__(
        self,
        ids: np.ndarray,
        exact: ExactSearch,
        users: Callable[[], np.ndarray],
        earlier: "ItemIndex | None",
        *,
        wait: bool,
    ) -> None:
        """`ids` rise. The `earlier` version's graph is kept if few vectors have changed."""
        self._exact, vectors, is_indexed = exact, exact.vectors, np.zeros(len(ids), bool)
        if earlier and (graph := earlier._graph).vectors.shape[1] == vectors.shape[1]:
            places = graph.ids.searchsorted(ids) % len(graph.ids)
            is_indexed = (graph.ids[places] == ids) & (graph.vectors[places] == vectors).all(1)
        if is_indexed.mean() < 1 - _MOST_CHANGED:
            graph, is_indexed[:] = _Graph(ids, vectors, users, wait), True
        self._graph: _Graph = graph
        self._others = np.flatnonzero(~is_indexed)
        self._places = np.full(max(ids[-1], graph.ids[-1]) + 1, NONE)
        self._places[ids[is_indexed]] = np.flatnonzero(is_indexed)
        self._live_share = is_indexed.sum() / len(graph.ids)

    @property
    def recall(self) -> float | None:
        """The share of the exact search's items that it finds, or None while the search is exact."""
        return self._graph.recall if self._graph.is_useful else None

    def best_items(
        self, users: np.ndarray, k: int, excluded: Ragged | None, allowed: np.ndarray | None
    ) -> Best:
        """Finds each user's best. The exact search takes over if filters leave too few of the graph's."""
        size = len(self._exact.vectors)
        share = self._live_share * (1 if allowed is None else np.count_nonzero(allowed) / size)
        width = max(self._graph.width, k * (self._graph.width / _K) ** 0.5) / max(share, 1e-9)
        if not self._graph.is_useful or width * _ITEMS_FOR_EACH_VISIT > max(size, MANY_ITEMS):
            return self._exact.best_items(users, k, excluded, allowed)

        def for_one(user: np.ndarray, k: int, seen: np.ndarray, allowed: np.ndarray | None) -> Best:
            places = self._places[self._graph.nearest(user, round(width) + len(seen))]
            places = np.sort(np.append(places[places != NONE], self._others))
            places = places[~np.isin(places, seen)] if len(seen) else places
            places = places if allowed is None else places[allowed[places]]
            if len(places) >= k + len(self._others):
                return self._exact.best_of(user, places, k)
            own = Ragged.from_lengths(seen[:, None], [len(seen)])
            return Best._make(each[0] for each in self._exact.best_items(user[None], k, own, allowed))

        return one_by_one(for_one, users, min(k, size), excluded, allowed)
