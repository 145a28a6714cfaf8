"""Folds events into a state for each key, and reads that state as of each query.

A query sees the first `visible` events. That one rule gives a counter the events that are older than an
example, and a target mean the examples before it in an epoch. This is the reference for the native fold.h.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from slotgraph.executor import native
from slotgraph.executor.data.columns import Column, Ragged, values_of
from slotgraph.graph.ops.lookups import cross_multiplier

_NO_OFFSETS = np.empty(0, np.int64)
NOWHERE = -1  # as a row of the state, or as a column of the outputs


class Keys(NamedTuple):
    """Each example's row of a table of sums or, with `offsets`, any number of rows."""

    rows: np.ndarray
    offsets: np.ndarray = _NO_OFFSETS

    @classmethod
    def of(cls, column: Column) -> "Keys":
        rows = values_of(column).ravel().astype(np.int64, copy=False)
        return cls(rows, column.offsets) if isinstance(column, Ragged) else cls(rows)

    def crossed(self, other: "Keys", bits: int) -> "Keys":
        """Combines two keys by the rule of the op `cross`. At most one of them may be a list."""
        offsets = max(self.offsets, other.offsets, key=len)
        first, second = (
            each.rows if len(each.offsets) == len(offsets) else each.rows.repeat(np.diff(offsets))
            for each in (self, other)
        )
        rows = first * cross_multiplier(bits)
        rows += second
        rows &= 2**bits - 1
        return Keys(rows, offsets)


def combined(columns: Sequence[Column], bits: int) -> Keys:
    keys = Keys.of(columns[0])
    for column in columns[1:]:
        keys = keys.crossed(Keys.of(column), bits)
    return keys


def before_unit(is_first: np.ndarray) -> np.ndarray:
    """Returns how many examples come before each one's unit, which starts at one that `is_first`."""
    return np.maximum.accumulate(np.arange(len(is_first)) * is_first)


def old_enough(times: np.ndarray, moments: np.ndarray | float, delay: float) -> np.ndarray:
    """Returns how many of the sorted `times` are before each moment, and at least `delay` before it."""
    earlier = times.searchsorted(moments)
    return np.minimum(earlier, times.searchsorted(moments - delay, "right")) if delay else earlier


def _turns(events: int, visible: np.ndarray) -> Iterator[tuple[range, int | None]]:
    """Yields the events to add before each query is read, and then the rest."""
    edges = [0, *visible.tolist(), events]
    for query in range(len(visible) + 1):
        yield range(edges[query], edges[query + 1]), query if query < len(visible) else None


def fold_sums(
    sums: np.ndarray, keys: Keys, values: np.ndarray, weights: np.ndarray, visible: np.ndarray, prior: float
) -> np.ndarray:
    """Adds the examples to `sums`, whose rows hold a weight and a weighted sum of values, and never decay.

    Returns what each example saw: the mean, shrunk towards 0 by the weight `prior`, and one over the weight
    behind it. A list gets the average of its items'.
    """
    seen = np.zeros((len(values), 2), np.float32)
    if core := native.core():
        core.fold_sums(sums, *keys, values, weights, visible, prior, seen)
        return seen
    lengths = np.diff(keys.offsets) if len(keys.offsets) else np.ones(len(values), np.int64)
    owners, starts = np.arange(len(values)).repeat(lengths), keys.rows * len(values)
    order, terms = np.argsort(starts + owners), np.stack([weights, weights * values], 1)[owners]
    places, totals = (starts + owners)[order], np.vstack([[0, 0], terms[order].cumsum(0)])
    earlier = totals[places.searchsorted(starts + visible[owners])] - totals[places.searchsorted(starts)]
    weight, total = (sums[keys.rows] + earlier).T
    shares = 1 / (weight + prior) / lengths[owners]
    np.add.at(seen, owners, np.stack([total * shares, shares], 1))
    np.add.at(sums, keys.rows, terms)
    return seen


def add_sums(sums: np.ndarray, keys: Keys, values: np.ndarray, weights: np.ndarray) -> None:
    """Adds the examples to `sums` as `fold_sums` does, with no queries."""
    if core := native.core():
        core.fold_sums(sums, *keys, values, weights, np.empty(0, np.int64), 1.0, np.empty(0, np.float32))
    else:
        fold_sums(sums, keys, values, weights, np.zeros(len(values), np.int64), 1.0)


class Events(NamedTuple):
    """Events in order of time. One whose weight is not above 0 is passed over."""

    rows: np.ndarray
    times: np.ndarray
    weights: np.ndarray
    values: np.ndarray


class Queries(NamedTuple):
    """Examples in order of time, each with the number of events that it sees."""

    rows: np.ndarray
    times: np.ndarray
    visible: np.ndarray
    values: np.ndarray


class Timing(NamedTuple):
    """How a fold tells the time, in seconds."""

    clock: float  # the time of the latest event of any key
    expiry: float  # a key that has been idle for longer, by that clock, is forgotten
    delay: float  # ages are counted from it
    unit: float  # of the ages


def _fold(
    state: np.ndarray,
    events: Events,
    queries: Queries,
    timing: Timing,
    add: Callable[[np.ndarray, int], None],
    read: Callable[[np.ndarray, int, float], None],
) -> float:
    """Runs a fold whose rows start with the time of their latest event, and returns the new clock."""
    clock, empty = timing.clock, np.append(-np.inf, np.zeros(state.shape[1] - 1))

    def live(row: int) -> np.ndarray:
        return state[row] if row != NOWHERE and clock - float(state[row, 0]) <= timing.expiry else empty

    for added, query in _turns(len(events.times), queries.visible):
        for event in (each for each in added if events.weights[each] > 0):
            row, clock = events.rows[event], max(clock, float(events.times[event]))
            if row != NOWHERE and clock - events.times[event] <= timing.expiry:
                state[row] = live(row)
                add(state[row], event)
        if query is not None:
            own = live(queries.rows[query])
            read(own, query, max(queries.times[query] - own[0] - timing.delay, 0.0))
    return clock


def _decay(age: float, rates: np.ndarray) -> np.ndarray:
    return np.exp2(-age * rates) if age < math.inf else np.zeros(len(rates))


@dataclass(frozen=True)
class DecayedSums:
    """Keeps a weight and a weighted sum of values for each half-life.

    It gives the means, shrunk towards 0 by the weight `prior`; the prior's shares of the weight; and the
    recency of the latest event, which is one over the root of 1 plus its age, or 0 if there is none.
    """

    rates: np.ndarray  # one over each half-life
    prior: float
    means: int  # the columns of the outputs where these go
    shares: int
    recency: int

    @property
    def width(self) -> int:
        return 1 + 2 * len(self.rates)

    def run(
        self, state: np.ndarray, events: Events, queries: Queries, timing: Timing, seen: np.ndarray
    ) -> float:
        """Updates `state`, writes each query's row of `seen`, and returns the new clock."""
        if core := native.core():
            columns = self.means, self.shares, self.recency
            return float(
                core.fold_decayed(state, events, queries, timing, seen, self.rates, self.prior, *columns)
            )

        def add(own: np.ndarray, event: int) -> None:
            time = max(own[0], events.times[event])
            weights = events.weights[event] * _decay(time - events.times[event], self.rates)
            own[1:] *= _decay(time - own[0], self.rates).repeat(2)
            own[1::2] += weights
            own[2::2] += weights * events.values[event]
            own[0] = time

        def read(own: np.ndarray, query: int, age: float) -> None:
            decay = _decay(age, self.rates)
            shares = 1 / (self.prior + own[1::2] * decay)
            outputs = own[2::2] * decay * shares, self.prior * shares, [(1 + age / timing.unit) ** -0.5]
            for column, values in zip((self.means, self.shares, self.recency), outputs, strict=True):
                if column != NOWHERE:
                    seen[query, column : column + len(values)] = values

        return _fold(state, events, queries, timing, add, read)


@dataclass(frozen=True)
class LatestValues:
    """Keeps the latest event's values. It gives whether each equals the query's own, and the event's recency.

    Among simultaneous events the largest values win, so that their order doesn't matter.
    """

    count: int
    same: int  # the columns of the outputs where these go
    recency: int

    @property
    def width(self) -> int:
        return 1 + self.count

    def run(
        self, state: np.ndarray, events: Events, queries: Queries, timing: Timing, seen: np.ndarray
    ) -> float:
        """Updates `state`, writes each query's row of `seen`, and returns the new clock."""
        if core := native.core():
            return float(core.fold_latest(state, events, queries, timing, seen, self.same, self.recency))

        def add(own: np.ndarray, event: int) -> None:
            own[:] = max(own.tolist(), [events.times[event], *events.values[event]])

        def read(own: np.ndarray, query: int, age: float) -> None:
            seen[query, self.same : self.same + self.count] = (own[1:] == queries.values[query]) & (
                age < math.inf
            )
            if self.recency != NOWHERE:
                seen[query, self.recency] = (1 + age / timing.unit) ** -0.5

        return _fold(state, events, queries, timing, add, read)
