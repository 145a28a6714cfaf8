"""Makes examples that have their user's history, from rows that hold all of those users' events."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from slotgraph.executor.data.columns import Block, Column, Ragged, values_of
from slotgraph.executor.data.events.catalogue import first_item_id, item_column
from slotgraph.executor.data.events.histories import Events, Span, extended, times_of
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.executor.data.features.log_spec import USER_KEY
from slotgraph.executor.data.features.plan.cells import MISSING_KEY
from slotgraph.executor.data.features.plan.reference import KNOWN_LABEL, TIME
from slotgraph.executor.data.features.spec import Categorical
from slotgraph.executor.data.tokens import mix

USER_NAME, ITEM_NAME = "@user_name", "@item_name"
IS_LAST, SEEN = "@is_last", "@seen"
ITEM_KEY, EVENT_ID = "@item", "@event_id"
ID_COLUMN = "event_id"  # unless the model has an id column of its own
_ITEMS_AT_ONCE, _SEEN_ROWS_AT_ONCE = 1 << 22, 4096
_ONE_HELD_OUT_IN = np.uint64(5)


def targets_name(item: str) -> str:
    return f"{item}_next"


def places_name(item: str) -> str:
    return f"{item}_next_after"


def log_features(features: FittedFeatures, *, named: str | None = None) -> FittedFeatures:
    """Returns the features that read a log's rows as events.

    If `named` is USER_NAME or ITEM_NAME, that column is also read as text. Users alone need no items.
    """
    features = features.observing()
    if not (histories := features.spec.histories):
        return features
    item = item_column(features)
    key = Categorical(name=ITEM_KEY, column=item, encoding="hash")
    texts = {named: histories.user if named == USER_NAME else item} if named else {}
    features = features.respecified(texts, features=[*features.spec.features, key])
    return features.lacking([item] if named == USER_NAME else [])


def event_features(features: FittedFeatures) -> FittedFeatures:
    """Returns the features that read live events. They need only the keys of the counters and histories."""
    spec, log = features.spec, log_features(features)
    id = Categorical(name=EVENT_ID, column=spec.id or ID_COLUMN, encoding="hash")
    log = log.respecified(features=[*log.spec.features, id], id=None)
    keys = {*(spec.counters.inputs if spec.counters else ()), USER_KEY, ITEM_KEY}
    needed = {name for each in log.spec.features if each.name in keys for name in each.sources}
    needed.update(
        key for join in log.extractor.joins if needed.intersection(join.columns or ()) for key in join.keys
    )
    needed.discard(spec.time.column if spec.time else "")  # a label may come with its event's id alone
    return log.observing(checks_labels=True).lacking(
        [name for name in log.extractor.request().columns if name not in needed]
    )


class EventLog:
    """The rows of some users, as `log_features` encoded them, and the events among them."""

    def __init__(self, features: FittedFeatures, rows: Block, live: Events | None = None) -> None:
        """If the first label is binary, only positive rows are events. `live` ones join the stored ones."""
        assert features.spec.histories
        self.histories, self.rows, self._first_item = features.spec.histories, rows, first_item_id(features)
        self.users, self.items, item_keys = map(self._column, (USER_KEY, self.histories.item, ITEM_KEY))
        self.is_ordered = features.spec.time is not None
        self.is_example = np.ones(rows.size, bool)
        if self.histories.retrieves and features.spec.labels:
            self.is_example = self._column(KNOWN_LABEL) != 0  # a row with no label is taken for an event
        if not self.is_ordered:
            # A hash stands in for the time. So each pair counts once, and a user's last item is a random one.
            pairs = mix(mix(self.users) + item_keys)
            self.rows = replace(
                rows, columns={**rows.columns, TIME: (pairs >> np.uint64(11))[:, None] / 2.0**53}
            )
            chosen, self.is_example = np.flatnonzero(self.is_example), np.zeros(rows.size, bool)
            self.is_example[chosen[np.unique(pairs[chosen], return_index=True)[1]]] = True
        self.times = times_of(self.rows)
        # The items' keys settle ties, so that the order of the rows matters only where they have no times.
        self.order = np.lexsort((item_keys * np.isfinite(self.times), self.times, self.users))
        self.is_event = (item_keys != MISSING_KEY) & (self.users != MISSING_KEY) & self.is_example
        if self.histories.retrieves:
            self.is_event &= self.items >= self._first_item
        elif features.spec.labels and features.spec.labels[0].kind == "binary":
            self.is_event &= self._column(KNOWN_LABEL) > 0
        self._stored = features.events.among(self.users) if features.events else self._own(False)
        if live and len(live.users):
            self._stored = Events.joined([self._stored, live])

    def _column(self, name: str) -> np.ndarray:
        return values_of(self.rows.columns[name]).ravel()

    def _own(self, chosen: np.ndarray | bool) -> Events:
        return Events(self.users, self.times, self.items).take(
            self.order[(self.is_event & chosen)[self.order]]
        )

    @cached_property
    def events(self) -> Events:
        """Returns the events that have times, together with those that the model has stored."""
        return self._own(np.isfinite(self.times)).merged(self._stored, self._first_item)

    @cached_property
    def was_stored(self) -> np.ndarray:
        """Marks the rows that the model has stored as events, and those of their user that are older."""
        if not self.is_ordered:
            return np.isin(self.times, self._stored.times)
        starts, stops = self._stored.of_users(self.users)
        return (starts < stops) & (self.times <= np.append(self._stored.times, 0)[stops - 1])

    def before(self, rows: np.ndarray) -> Span:
        return self.events.before(self.users[rows], self.times[rows], self.histories.delay)

    def whole_histories(self, users: np.ndarray) -> Ragged:
        """Returns each user's items up to their last event here, oldest first. Untimed ones come last.

        Stored events after it are that user's future, as when a part of the training log is retrieved for.
        """
        if not self.is_event.any():
            return self._stored.of_users(users).of(self._stored.items)
        own, events = self._own(True), self.events
        starts, stops = own.of_users(events.users)
        is_future = self.is_ordered & (starts < stops) & (events.times > np.append(own.times, 0)[stops - 1])
        parts = events.take(~is_future), self._own(~np.isfinite(self.times))
        timed, untimed = (each.of_users(users).of(each.items) for each in parts)
        return extended(timed, untimed)

    @cached_property
    def _examples(self) -> Events:
        return Events(self.users, self.times, self.items).take(self.order[self.is_example[self.order]])

    @cached_property
    def is_latest(self) -> np.ndarray:
        """Marks the examples at their user's latest time."""
        latest = np.append(self._examples.times, 0)[self._examples.of_users(self.users).stops - 1]
        return self.is_example & (latest == self.times) & (self.users != MISSING_KEY)

    @cached_property
    def is_last(self) -> np.ndarray:
        """Marks those of the latest examples whose user has an earlier or a stored event.

        Retrieval learns nothing from a lone event, so it marks only some of those that would leave one.
        """
        first = np.append(self._examples.times, 0)[self._examples.of_users(self.users).starts]
        stored = self._stored.before(self.users, self.times if self.is_ordered else self.times + 1)
        is_last = self.is_latest & ((first < self.times) | (stored.starts < stored.stops))
        if self.histories.retrieves:
            starts, stops = self.events.before(self.users[is_last], self.times[is_last])
            is_last[is_last] = (stops - starts != 1) | (mix(self.users[is_last]) % _ONE_HELD_OUT_IN == 0)
        return is_last

    def _block(self, rows: np.ndarray, history: Ragged, more: dict[str, Column]) -> Block:
        block = self.rows.take(rows)
        return replace(block, columns={**block.columns, self.histories.name: history, **more})

    def examples(
        self, rows: np.ndarray, *, with_seen: bool = False, hidden: np.ndarray | None = None
    ) -> Iterator[Block]:
        """Yields one example for each of these rows, with its history, and if asked all its earlier items.

        With no times, a history holds the user's other items, but for those of the `hidden` rows.
        """
        length, events = self.histories.length, self.events
        if not self.is_ordered and hidden is not None:
            events = events.take(~np.isin(events.times, self.times[hidden]))

        def items(rows: np.ndarray, most: int) -> Ragged:
            if self.is_ordered:
                return self.before(rows).last(most).of(events.items)
            return events.around(self.users[rows], self.times[rows], most)

        step = _SEEN_ROWS_AT_ONCE if with_seen else _ITEMS_AT_ONCE // length
        for own in (rows[start : start + step] for start in range(0, len(rows), step)):
            seen = {SEEN: items(own, len(events.items))} if with_seen else {}
            yield self._block(own, items(own, length), {IS_LAST: self.is_last[own, None], **seen})

    def sequences(self, rows: np.ndarray) -> Iterator[Block]:
        """Yields sequence examples, each of which has several of these rows as its targets.

        The rows must be sorted as in `order`, and have non-empty histories. A user's events are cut into
        stretches of `histories.length`, from the first on. Each stretch is one example's history. It comes
        with the items that followed, and for each of those the position of the last item that it may see.
        """
        if not len(rows):
            return
        (starts, stops), item = self.before(rows), self.histories.item
        places = (stops - 1 - starts) % self.histories.length
        _, firsts = np.unique(stops - 1 - places, return_index=True)
        own = Span(firsts, np.append(firsts[1:], len(rows)))
        following = {targets_name(item): own.of(self.items[rows]), places_name(item): own.of(places)}
        history = Span((stops - 1 - places)[firsts], stops[own.stops - 1]).last(self.histories.length)
        yield self._block(rows[firsts], history.of(self.events.items), {**following})
