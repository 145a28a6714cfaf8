"""Retrieves each user's best items with a retrieval model's two towers."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from slotgraph.executor.data.columns import Block, Ragged, check_scores, values_of
from slotgraph.executor.data.events.catalogue import Items
from slotgraph.executor.data.events.event_log import USER_NAME, EventLog, log_features
from slotgraph.executor.data.events.histories import Span
from slotgraph.executor.data.features.log_spec import USER_KEY
from slotgraph.executor.data.features.plan.cells import MISSING_KEY
from slotgraph.executor.metrics.search import NONE, Best, best_items, most_popular
from slotgraph.executor.serving.limits import LimitedFeatures
from slotgraph.executor.serving.scorer import Scorer
from slotgraph.graph.errors import DataError, check_count
from slotgraph.graph.passes.editor import prune

_USERS_AT_ONCE = 4096
_MOST_RESULTS = 1 << 22  # at once


class Retrieved(NamedTuple):
    """One user's best items, by their raw ids as text."""

    user: str
    items: list[str]
    scores: np.ndarray | None  # None where the user has no known events, and gets the most popular items


class Users(NamedTuple):
    """A batch of users from an event log, with their embeddings."""

    names: np.ndarray
    vectors: np.ndarray
    seen: Ragged  # their items' places in the catalogue


def best_or_popular(
    items: Items, item_vectors: np.ndarray, vectors: np.ndarray, seen: Ragged, k: int, exclude_seen: bool
) -> Best:
    """Finds each user's best items. One who has seen nothing gets the most popular, with no search."""
    shape, known = (len(vectors), min(k, len(item_vectors))), np.flatnonzero(seen.lengths)
    best = Best(np.full(shape, NONE), np.zeros(shape, np.float32))
    excluded = Ragged.from_lengths(seen.values, seen.lengths[known]) if exclude_seen else None
    best.items[known], best.scores[known] = best_items(vectors[known], item_vectors, k, excluded)
    if len(known) < len(vectors):
        best.items[seen.lengths == 0] = most_popular(items.counts, 1, k)
    return best


class Retriever:
    """Retrieves items with one version of a model, and holds every item's embedding."""

    def __init__(self, model: Scorer, earlier: "Retriever | None" = None) -> None:
        features, artifact = model.features, model.artifact
        if not (features and (histories := features.spec.histories) and histories.retrieves):
            raise DataError(
                "this model scores the rows that it is given; to retrieve items, train two-tower or sasrec"
            )
        self.features, self.items, self._histories = features, Items.of(features), histories
        user, item = (
            prune(replace(artifact.graph, results=(artifact.data["towers"][side],)))
            for side in ("user", "item")
        )
        self._user: Scorer = model.part(user, earlier._user if earlier else None)
        unlimited = model.compiling._replace(sizes=model.compiling.sizes[-1:], most_items=None)
        self._item: Scorer = model.part(item, earlier._item if earlier else None, unlimited)
        (self.item_vectors,) = self._item.run(
            {histories.item: self.items.first + np.arange(len(self.items.names))}
        ).values()
        self._reader = LimitedFeatures(log_features(features, named=USER_NAME), model.compiling.most_items)

    @property
    def columns(self) -> tuple[str, ...]:
        return log_features(self.features).extractor.request().columns

    def read(self, events: Any) -> EventLog:
        """Reads a table of events. Those without a time are taken to be the latest, and in order."""
        block = self._reader.transform(events)
        for row in np.flatnonzero(values_of(block.columns[USER_KEY]).ravel() == MISSING_KEY)[:1]:
            raise DataError(f"{block.where(row)}: the event has no {self._histories.user!r}")
        return EventLog(self.features, block)

    def users(self, log: EventLog, at_once: int = _USERS_AT_ONCE) -> Iterator[Users]:
        """Yields a log's users in batches, in the order of their first rows.

        A user's events in the log extend those that are stored with the model.
        """
        keys, firsts = np.unique(log.users, return_index=True)
        rows = np.sort(firsts[keys != MISSING_KEY])
        every = log.whole_histories(log.users[rows])
        for start in range(0, len(rows), at_once):
            span = Span(every.offsets[:-1], every.offsets[1:]).take(slice(start, start + at_once))
            yield self._encoded(log.rows.take(rows[start : start + at_once]), span, every.values.ravel())

    def _encoded(self, block: Block, span: Span, items: np.ndarray) -> Users:
        history, seen = span.last(self._histories.length).of(items), span.of(items)
        outputs = self._user.run(replace(block, columns={**block.columns, self._histories.name: history}))
        check_scores(outputs, block.where)
        return Users(
            values_of(block.columns[USER_NAME]),
            next(iter(outputs.values())),
            replace(seen, values=seen.values - self.items.first),
        )

    def retrieve(self, log: EventLog, k: int, exclude_seen: bool) -> Iterator[Retrieved]:
        check_count("k", k, 1)
        k = min(k, len(self.items.names))
        for names, vectors, seen in self.users(log, max(min(_USERS_AT_ONCE, _MOST_RESULTS // k), 1)):
            best = best_or_popular(self.items, self.item_vectors, vectors, seen, k, exclude_seen)
            for name, items, scores, count in zip(names.tolist(), *best, seen.lengths, strict=True):
                yield Retrieved(
                    name,
                    self.items.names[items[items != NONE]].tolist(),
                    scores[items != NONE] if count else None,
                )
