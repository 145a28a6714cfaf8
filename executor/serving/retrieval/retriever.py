"""Retrieves each user's best items, and each item's neighbours, with a retrieval model's two towers."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from slotgraph.executor.data.columns import Block, Ragged, check_scores, slice_column, values_of
from slotgraph.executor.data.events.catalogue import item_column
from slotgraph.executor.data.events.event_log import USER_NAME, EventLog, log_features
from slotgraph.executor.data.events.histories import Span
from slotgraph.executor.data.features.log_spec import USER_KEY
from slotgraph.executor.data.features.plan.cells import MISSING_KEY
from slotgraph.executor.data.rows import rows_from_table
from slotgraph.executor.distributed.process_group import notice
from slotgraph.executor.metrics.search import Best
from slotgraph.executor.serving.limits import LimitedFeatures
from slotgraph.executor.serving.ranking import Ranker
from slotgraph.executor.serving.retrieval.exact import ExactSearch
from slotgraph.executor.serving.retrieval.index import MANY_ITEMS, ItemIndex
from slotgraph.executor.serving.retrieval.query import Query, Scalar
from slotgraph.executor.serving.retrieval.search import ItemSearch, Scoring, can_be_placed
from slotgraph.executor.serving.retrieval.second_stage import USUAL_CANDIDATES, SecondStage
from slotgraph.executor.serving.scorer import Scorer
from slotgraph.graph.errors import DataError
from slotgraph.graph.passes.editor import prune

_USERS_AT_ONCE, _USERS_FOR_RECALL = 4096, 256
_MOST_RESULTS = 1 << 22  # at once
RowReader = Callable[[int], Mapping[str, Any]]  # gives a log's raw row, by its number


class Retrieved(NamedTuple):
    """One user's best items, by their raw ids as text."""

    user: str
    items: list[str]
    scores: np.ndarray | None  # None where nothing is known of the user, who gets the most popular items


class Similar(NamedTuple):
    """One item's nearest others, with the cosines of their vectors."""

    item: str
    items: list[str]
    scores: np.ndarray


class Users(NamedTuple):
    """A batch of users from an event log, with their embeddings."""

    names: np.ndarray
    keys: np.ndarray
    vectors: np.ndarray
    seen: Ragged  # their items' ids
    is_placed: np.ndarray  # otherwise nothing is known of the user


def row_reader(table: Any) -> RowReader:
    if isinstance(table, list | tuple):
        return table.__getitem__
    columns = functools.cache(lambda: rows_from_table(table).columns)
    return lambda row: {name: column[row].as_py() for name, column in columns().items()}


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.float32(1e-12))


class Retriever:
    """Retrieves items with one version of a model, and holds every listed item's embedding."""

    def __init__(
        self,
        model: Scorer,
        earlier: "Retriever | None" = None,
        ranker: Ranker | None = None,
        index: bool | None = False,
    ) -> None:
        """An `index` of None is built if the catalogue is large."""
        features, artifact = model.features, model.artifact
        if not (features and (histories := features.spec.histories) and histories.retrieves):
            raise DataError(
                "this model scores the rows that it is given; to retrieve items, train two-tower or sasrec"
            )
        self.features, self._model, self._histories = features, model, histories
        towers = {
            side: prune(replace(artifact.graph, results=(name,)))
            for side, name in artifact.data["towers"].items()
        }
        self._attributes = [
            each
            for each in features.outputs
            if "new_user" in towers and each.name in towers["new_user"].types
        ]
        self._user: Scorer = model.part(towers["user"], earlier._user if earlier else None)
        unlimited = model.compiling._replace(sizes=model.compiling.sizes[-1:], most_items=None)
        self._item: Scorer = model.part(towers["item"], earlier._item if earlier else None, unlimited)
        self._reader = LimitedFeatures(log_features(features, named=USER_NAME), model.compiling.most_items)
        self.search = search = ItemSearch(features, self._item_vectors)
        self.second_stage = SecondStage(ranker, search, item_column(features)) if ranker else None
        if index is None and len(search.ids) >= MANY_ITEMS and not find_spec("usearch"):
            notice("with so many items, an index searches faster: pip install 'slotgraph[index]'")
        elif index or (index is None and len(search.ids) >= MANY_ITEMS):
            search.index = ItemIndex(search.exact, self._some_users)

    def _item_vectors(self, ids: np.ndarray) -> np.ndarray:
        return next(iter(self._item.run({self._histories.item: ids}).values()))

    def _some_users(self) -> np.ndarray:
        """Returns the vectors of some stored histories, as those of users with no attributes."""
        events = self.features.events
        assert events
        users = np.unique(events.users)[:_USERS_FOR_RECALL]  # keys are hashes, so these are a fair sample
        block = self._reader.transform({name: [None] * len(users) for name in self.columns})
        return self._encoded(block, events.of_users(users), events.items).vectors

    @property
    def columns(self) -> tuple[str, ...]:
        """The raw columns that a request's events should have."""
        own = log_features(self.features).extractor.request().columns
        return tuple(dict.fromkeys([*own, *(self.second_stage.context_columns if self.second_stage else ())]))

    def read(self, events: Any) -> EventLog:
        """Reads a table of events. Those without a time are taken to be the latest, and in order."""
        block = self._reader.transform(events)
        users = values_of(block.columns[USER_KEY]).ravel()
        if MISSING_KEY in users:
            where = block.where(int(np.argmax(users == MISSING_KEY)))
            raise DataError(f"{where}: the event has no {self._histories.user!r}")
        return EventLog(self.features, block, self._model.live_events(users))

    def users(self, log: EventLog, at_once: int = _USERS_AT_ONCE) -> Iterator[Users]:
        """Yields a log's users in batches, in the order of their first rows.

        A user's events in the log extend those that are stored with the model.
        """
        keys, firsts = np.unique(log.users, return_index=True)
        rows = np.sort(firsts[keys != MISSING_KEY])
        every = log.whole_histories(log.users[rows])
        for start in range(0, len(rows), at_once):
            span = Span(every.offsets[:-1], every.offsets[1:]).take(slice(start, start + at_once))
            block = (
                log.rows
                if len(rows) == log.rows.size <= at_once
                else log.rows.take(rows[start : start + at_once])
            )
            yield self._encoded(block, span, every.values.ravel())

    def _encoded(self, block: Block, span: Span, items: np.ndarray) -> Users:
        history, seen = span.last(self._histories.length).of(items), span.of(items)
        outputs = self._user.run(replace(block, columns={**block.columns, self._histories.name: history}))
        check_scores(outputs, block.where)
        names, keys = (values_of(block.columns[name]).ravel() for name in (USER_NAME, USER_KEY))
        is_placed = can_be_placed(seen, block.columns, self._attributes)
        return Users(names, keys, next(iter(outputs.values())), seen, is_placed)

    def _scoring(self, log: EventLog, raw: RowReader) -> Callable[[int], Scoring]:
        """Returns a function that gives a user's ranking. The context is their last row."""
        stage = self.second_stage
        assert stage
        users, first = log.users[log.order], self.search.items.first

        def scoring(user: int) -> Scoring:
            rows = log.order[users.searchsorted(user) : users.searchsorted(user, "right")]
            items = self.search.items.names[log.items[rows[log.is_event[rows]]].astype(np.int64) - first]
            return functools.partial(stage.scores, raw(int(rows[-1])), new_items=items.tolist())

        return scoring

    def pool_size(self, query: Query) -> int:
        """Returns how many items are searched for at first, for each user."""
        if query.candidates and not self.second_stage:
            raise DataError(
                "`candidates` are for a ranker to score, and there is none; give it with --ranker"
            )
        wanted = (
            max(query.candidates or USUAL_CANDIDATES, query.k)
            if self.second_stage
            else query.k * (4 if query.at_most else 1)
        )
        return min(wanted, len(self.search.ids))

    def _lists(
        self,
        find: Callable[[slice, Ragged | None, np.ndarray | None], Best],
        excluded: Ragged | None,
        allowed: np.ndarray | None,
        query: Query,
        scorings: Iterator[Scoring] | None = None,
    ) -> Iterator[tuple[list[str], np.ndarray]]:
        """Yields the names and scores of each row's final items. `find` searches for some of the rows."""
        for row, found in enumerate(map(Best, *find(slice(None), excluded, allowed))):

            def again(is_open: np.ndarray, row: int = row) -> Best:
                own: Any = None if excluded is None else slice_column(excluded, row, row + 1)
                found = find(slice(row, row + 1), own, is_open if allowed is None else is_open & allowed)
                return Best(found.items[0], found.scores[0])

            if scorings or query.at_most:
                found = self.search.chosen(found, again, query, next(scorings) if scorings else None)
            yield self.search.names[found.items[found.items >= 0]].tolist(), found.scores[found.items >= 0]

    def retrieve(self, log: EventLog, query: Query, raw: RowReader | None = None) -> Iterator[Retrieved]:
        """Yields each user's items. A ranker needs the log's `raw` rows."""
        search, size = self.search, self.pool_size(query)
        allowed, scoring = (
            search.allowed(query),
            self._scoring(log, raw) if raw and self.second_stage else None,
        )
        for users in self.users(log, max(min(_USERS_AT_ONCE, _MOST_RESULTS // size), 1)):

            def find(
                rows: slice, excluded: Ragged | None, allowed: np.ndarray | None, users: Users = users
            ) -> Best:
                return search.best(users.vectors[rows], users.is_placed[rows], size, excluded, allowed)

            excluded = search.places_of(users.seen) if query.exclude_seen else None
            lists = self._lists(find, excluded, allowed, query, map(scoring, users.keys) if scoring else None)
            for name, is_placed, (items, scores) in zip(
                users.names.tolist(), users.is_placed, lists, strict=True
            ):
                yield Retrieved(name, items, scores if is_placed or scoring else None)

    @functools.cached_property
    def _by_cosine(self) -> ExactSearch | ItemIndex:
        vectors = self.search.exact.vectors
        is_unit = np.allclose(np.einsum("ij,ij->i", vectors, vectors), 1, atol=1e-4)
        return self.search.index or self.search.exact if is_unit else ExactSearch(_unit(vectors))

    def similar(self, items: Sequence[Scalar], query: Query) -> Iterator[Similar]:
        """Yields each item's nearest listed items, by cosine. The item itself may be delisted."""
        search, allowed, size = self.search, self.search.allowed(query), query.k * (4 if query.at_most else 1)
        if (is_unknown := (every := search.ids_of(list(items))) < search.items.first).any():
            name = items[int(is_unknown.argmax())]
            raise DataError(f"the item {name!r:.80} is neither in the training log nor in the catalogue")
        step = max(min(_USERS_AT_ONCE, _MOST_RESULTS // size), 1)
        for ids in (every[start : start + step] for start in range(0, len(every), step)):
            vectors = _unit(self._item_vectors(ids))

            def find(
                rows: slice,
                excluded: Ragged | None,
                allowed: np.ndarray | None,
                vectors: np.ndarray = vectors,
            ) -> Best:
                return self._by_cosine.best_items(vectors[rows], size, excluded, allowed)

            lists = self._lists(
                find, Ragged(search.places[ids, None], np.arange(len(ids) + 1)), allowed, query
            )
            for name, own in zip(search.items.names[ids - search.items.first].tolist(), lists, strict=True):
                yield Similar(name, *own)
