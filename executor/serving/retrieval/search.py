"""Searches the items that a retrieval model lists."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from slotgraph.executor.data.columns import Ragged, take_column, values_of
from slotgraph.executor.data.events.catalogue import Items, item_column, item_output
from slotgraph.executor.data.features.fitted import FittedFeatures, Output
from slotgraph.executor.data.features.plan.cells import MISSING_KEY
from slotgraph.executor.data.rows import find_name
from slotgraph.executor.distributed.process_group import notice
from slotgraph.executor.metrics.search import NONE, Best, first_items
from slotgraph.executor.serving.retrieval.exact import ExactSearch
from slotgraph.executor.serving.retrieval.filters import ItemColumn
from slotgraph.executor.serving.retrieval.index import ItemIndex
from slotgraph.executor.serving.retrieval.query import Condition, Query, Scalar
from slotgraph.graph.errors import DataError, listed, suggestion

Scoring = Callable[[np.ndarray], np.ndarray]  # gives a ranker's scores for the items at these places


def can_be_placed(seen: Ragged, columns: Mapping[str, Any], attributes: Iterable[Output]) -> np.ndarray:
    """Marks the users who have a history, or a known value among their attributes."""
    found = seen.lengths > 0
    for each in attributes:
        values = values_of(column := columns[each.name])
        is_known = values >= each.first_known if each.first_known else (values != 0) & (values != MISSING_KEY)
        owners = np.arange(len(found)).repeat(column.lengths if isinstance(column, Ragged) else 1)
        found[owners[is_known.any(1)]] = True
    return found


class ItemSearch:
    """The listed items, with their vectors and columns. Results are places among them."""

    def __init__(self, features: FittedFeatures, vectors_of: Callable[[np.ndarray], np.ndarray]) -> None:
        """`vectors_of` runs the item tower on ids."""
        self._features, self.items = features, (items := Items.of(features))
        self.ids, self.names = items.first + items.listed, items.names[items.listed]
        self.exact = ExactSearch(vectors_of(self.ids))
        self.places = np.full(items.first + len(items.names), NONE)  # by id
        self.places[self.ids] = np.arange(len(self.ids))
        self.index: ItemIndex | None = None
        self._by_popularity = np.argsort(-items.counts[items.listed], kind="stable")
        self._columns: dict[str, ItemColumn] = {}

    @cached_property
    def _id_reader(self) -> FittedFeatures:
        return self._features.for_prediction().only([item_output(self._features).name], ids=False)

    def ids_of(self, names: list[Scalar]) -> np.ndarray:
        block = self._id_reader.transform({item_column(self._features): names})
        return values_of(block.columns[item_output(self._features).name]).ravel().astype(np.int64)

    def column(self, name: str) -> ItemColumn:
        known = self.items.table.columns if self.items.table else {}
        key = item_column(self._features)
        if (found := find_name(name, known)) is None:
            if find_name(name, [key]):
                raise DataError(f"{name!r} holds the items' ids; list those under `among` or `exclude`")
            only = f"only {', '.join(known)}{suggestion(name, known)}"
            lack = f"as the model has no table of them; train with --join FILE --join-key {key}"
            raise DataError(f"the items have no column {name!r:.80}, {only if self.items.table else lack}")
        if found not in self._columns:
            self._columns[found] = ItemColumn(found, known[found], self._features, key)
        return self._columns[found]

    def allowed(self, query: Query) -> np.ndarray | None:
        """Marks the items that pass a query's filters, or returns None if it has none."""
        for name in query.at_most:
            self.column(name)
        if not (query.where or query.exclude or query.among is not None):
            return None
        allowed = np.full(len(self.ids) + 1, query.among is None)  # the last one stands for NONE
        for names, is_allowed in ((query.among, True), (query.exclude, False)):
            if names:
                allowed[self.places[self.ids_of(names)]] = is_allowed
        for condition in query.where:
            allowed[:-1] &= self.column(condition.column).passes(condition)
        return allowed[:-1]

    def warn_of_unmatched(self, query: Query) -> None:
        """Names the values and ids that no item has, which are likely to be mistyped."""
        for column, operator, values in query.where:
            for value in values if operator in ("=", "!=") else ():
                if not self.column(column).passes(Condition(column, "=", [value])).any():
                    notice(f"warning: no listed item's {column!r} is {value!r:.80}")
        if names := [*query.exclude, *(query.among or ())]:
            unknown = [
                name for name, id in zip(names, self.ids_of(names), strict=True) if id < self.items.first
            ]
            if unknown:
                notice(f"warning: no item is called {listed(map(repr, unknown))}")

    def places_of(self, ids: Ragged) -> Ragged:
        return Ragged(self.places[ids.values], ids.offsets)

    def popular(
        self, users: int, k: int, excluded: Ragged | None, allowed: np.ndarray | None = None
    ) -> np.ndarray:
        order = self._by_popularity if allowed is None else self._by_popularity[allowed[self._by_popularity]]
        return first_items(order, users, k, excluded)

    def best(
        self,
        vectors: np.ndarray,
        is_placed: np.ndarray,
        k: int,
        excluded: Ragged | None,
        allowed: np.ndarray | None = None,
    ) -> Best:
        """Finds each user's best items. One who is not placed gets the most popular, with scores of NaN."""
        search = (self.index or self.exact).best_items
        if is_placed.all():
            return search(vectors, k, excluded, allowed)
        shape = len(vectors), min(k, len(self.ids))
        best = Best(np.full(shape, NONE), np.full(shape, np.nan, np.float32))
        placed, others = np.flatnonzero(is_placed), np.flatnonzero(~is_placed)
        own: Any = None if excluded is None else take_column(excluded, placed)
        found, popular = (
            search(vectors[placed], k, own, allowed),
            self.popular(1, k, None, allowed),
        )
        best.items[placed, : found.items.shape[1]], best.scores[placed, : found.items.shape[1]] = found
        best.items[others, : popular.shape[1]] = popular
        return best

    def chosen(
        self, found: Best, again: Callable[[np.ndarray], Best], query: Query, scoring: Scoring | None = None
    ) -> Best:
        """Ranks one user's candidates, and takes the best k that keep within the query's limits.

        While limits leave too few, `again` searches on among the items that a mask allows.
        """
        columns = [(self.column(name), most, Counter[int]()) for name, most in query.at_most.items()]
        taken: list[tuple[int, float]] = []
        is_open = None
        while len(places := found.items[is_item := found.items != NONE]):
            scores = scoring(places) if scoring else found.scores[is_item]
            for at in np.argsort(-scores, kind="stable").tolist():
                codes = [(column.codes_of(places[at]), most, counts) for column, most, counts in columns]
                if all(counts[code] < most for own, most, counts in codes for code in own):
                    for own, _, counts in codes:
                        counts.update(own)
                    taken.append((places[at], scores[at]))
                    if len(taken) == query.k:
                        break
            if len(taken) == query.k or not (columns and is_item.all()):
                break
            is_open = np.ones(len(self.ids), bool) if is_open is None else is_open
            is_open[places] = False
            for column, most, counts in columns:
                is_open &= ~column.has_any([code for code, count in counts.items() if count >= most])
            found = again(is_open)
        items, scores = (
            np.array([each[0] for each in taken], int),
            np.array([each[1] for each in taken], np.float32),
        )
        order = np.argsort(-scores, kind="stable")
        return Best(items[order], scores[order])
