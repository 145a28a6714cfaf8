"""Reads a log of events into memory, and makes examples that have their user's history."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from slotgraph.executor.data.columns import Block, Column, checksum_of, values_of
from slotgraph.executor.data.datasets.in_memory import InMemoryDataset
from slotgraph.executor.data.datasets.reading import Summary
from slotgraph.executor.data.datasets.store import PackedExamples
from slotgraph.executor.data.events.catalogue import first_item_id
from slotgraph.executor.data.events.histories import Events, Span, exact_times
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.features.plan.cells import MISSING_KEY
from slotgraph.executor.data.features.plan.reference import NANOSECONDS, TIME
from slotgraph.executor.data.features.spec import USER_KEY, Categorical
from slotgraph.executor.data.rows import is_table

USER_NAME, ITEM_NAME = "@user_name", "@item_name"
_ITEM_KEY = "@item"
_BLOCK_ROWS = 1 << 16


def targets_name(item: str) -> str:
    return f"{item}_next"


def places_name(item: str) -> str:
    return f"{item}_next_after"


def log_features(features: FittedFeatures, *, named: str | None = None, timed: bool = True) -> FittedFeatures:
    """Returns the features for reading a log: without histories, and with the user's and item's keys.

    If `named` is USER_NAME or ITEM_NAME, that column is also read as text.
    """
    spec = features.spec
    assert spec.histories
    item = next(each.source for each in spec.features if each.name == spec.histories.item)
    keys = [
        Categorical(name=name, column=column, encoding="hash")
        for name, column in ((USER_KEY, spec.histories.user), (_ITEM_KEY, item))
    ]
    texts = {named: spec.histories.user if named == USER_NAME else item} if named else {}
    reading = features.respecified(texts, features=[*spec.own_features, *keys], histories=None)
    return reading.within((-np.inf, np.inf) if timed else None, orders_events=spec.version > 2)


class EventLog:
    """A log's encoded rows, in its own order, and the events among them."""

    def __init__(
        self,
        features: FittedFeatures,
        rows: Block | PackedExamples,
        summary: Summary | None = None,
        *,
        are_events: bool = True,
    ) -> None:
        """Finds the events among `rows`, which were encoded by `log_features`.

        If the first label is binary, only the positive rows are events.
        """
        assert features.spec.histories
        self.histories, self.rows, self.summary = features.spec.histories, rows, summary or Summary()
        first = rows.slice(0, 1).columns
        labels = [
            each.name for each in features.spec.labels[:1] if each.kind == "binary" and each.name in first
        ]
        wanted = [USER_KEY, _ITEM_KEY, self.histories.item, *labels, *first.keys() & {TIME, NANOSECONDS}]
        parts = [
            {name: values_of(block.columns[name]).ravel().copy() for name in wanted}
            for block in self._blocks()
        ]
        columns = {name: np.concatenate([part[name] for part in parts]) for name in wanted}
        self.users, self.items = columns[USER_KEY], columns[self.histories.item]
        self.times = columns[TIME] if TIME in first else np.arange(rows.size, dtype=float)
        self._exact_times = exact_times(self.times, columns.get(NANOSECONDS))
        # The items' keys settle ties, so that the order of the rows never matters.
        self.order = np.lexsort((columns[_ITEM_KEY], self._exact_times, self.users))
        self.is_event = (columns[_ITEM_KEY] != MISSING_KEY) & are_events
        self.is_event &= self.items >= first_item_id(features) if self.histories.retrieves else True
        self.is_event &= columns[labels[0]] > 0 if labels else True
        self._stored = features.events

    @classmethod
    def read(
        cls,
        features: FittedFeatures,
        data: Any,
        *,
        named: str | None = None,
        are_events: bool = True,
        **reading: Any,
    ) -> "EventLog":
        """Reads a log from files or a table. `reading` goes to a dataset's `init`."""
        dataset = InMemoryDataset()
        dataset.init(features=log_features(features, named=named), **reading)
        if not is_table(data):
            dataset.set_filelist(data)
        dataset.load_into_memory(data if is_table(data) else None)
        return cls(features, dataset.held(), dataset.summary, are_events=are_events)

    def _blocks(self) -> Any:
        return (
            self.rows.slice(start, start + _BLOCK_ROWS)
            for start in range(0, max(self.rows.size, 1), _BLOCK_ROWS)
        )

    @cached_property
    def event_rows(self) -> np.ndarray:
        """Returns the rows of `own_events`. Rows without a user are left out, as they are in no history."""
        return self.order[(self.is_event & (self.users != MISSING_KEY))[self.order]]

    @cached_property
    def own_events(self) -> Events:
        return Events(self.users, self._exact_times, self.items).take(self.event_rows)

    @cached_property
    def events(self) -> Events:
        """Returns the log's events, together with the earlier ones that the model has stored."""
        return self.own_events.after(self._stored) if self._stored else self.own_events

    def before(self, rows: np.ndarray) -> Span:
        return self.events.before(self.users[rows], self._exact_times[rows])

    def is_last(self) -> np.ndarray:
        """Marks the rows at their user's latest time, if that user has an earlier row or stored event."""
        times = self._exact_times
        every = Events(self.users, times, self.items).take(self.order)
        starts, stops = every.of_users(self.users)
        stored = self._stored.before(self.users, times) if self._stored else Span(starts, starts)
        has_earlier = (every.times[starts] < times) | (stored.starts < stored.stops)
        return (every.times[stops - 1] == times) & has_earlier & (self.users != MISSING_KEY)

    def examples(self, rows: np.ndarray) -> "EventExamples":
        """Returns one example for each of these rows, with its history."""
        return EventExamples(self, rows, self.before(rows), lambda places: {})

    def sequences(self, rows: np.ndarray) -> "EventExamples":
        """Returns sequence examples, each of which has several of these rows as its targets.

        The rows must be sorted as in `order`, and have non-empty histories. A user's events are cut into
        stretches of `histories.length`, from the first on. Each stretch is one example's history. It comes
        with the items that followed, and for each of those the position of the last item that it may see.
        """
        (starts, stops), item = self.before(rows), self.histories.item
        places = (stops - 1 - starts) % self.histories.length
        _, firsts = np.unique(stops - 1 - places, return_index=True)
        own, items = Span(firsts, np.append(firsts[1:], len(rows))), self.items[rows]

        def following(chosen: np.ndarray) -> dict[str, Column]:
            return {
                targets_name(item): own.take(chosen).of(items),
                places_name(item): own.take(chosen).of(places),
            }

        return EventExamples(
            self, rows[firsts], Span((stops - 1 - places)[firsts], stops[own.stops - 1]), following
        )


class EventExamples:
    """A log's examples, which can be sliced and indexed like one block.

    Histories are built only when they are asked for, to save memory.
    """

    def __init__(
        self, log: EventLog, rows: np.ndarray, earlier: Span, more: Callable[[np.ndarray], dict[str, Column]]
    ) -> None:
        self.log, self.rows, self.earlier, self._more, self.size = log, rows, earlier, more, len(rows)
        self.nbytes = self.size * (log.rows.nbytes // max(log.rows.size, 1) + 8 * log.histories.length)

    def take(self, rows: np.ndarray) -> Block:
        block, histories = self.log.rows.take(self.rows[rows]), self.log.histories
        history = self.earlier.take(rows).last(histories.length).of(self.log.events.items)
        return replace(block, columns={**block.columns, histories.name: history, **self._more(rows)})

    def slice(self, start: int, stop: int) -> Block:
        return self.take(np.arange(start, min(stop, self.size)))

    @cached_property
    def checksum(self) -> int:
        arrays = (self.rows, *self.earlier, *self.log.events, self.log.items)
        return checksum_of(Block({str(at): array for at, array in enumerate(arrays)}, 0))


class EventDataset(InMemoryDataset):
    """An in-memory dataset of `EventExamples`."""

    def __init__(self, examples: EventExamples, batch_size: int, seed: int = 0) -> None:
        super().__init__()
        self.init(batch_size, seed=seed)
        self.examples = self._examples = examples  # type: ignore[assignment]
        self._loaded_from, self.summary = {"files": [], "checksum": examples.checksum}, examples.log.summary
