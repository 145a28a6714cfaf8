"""Keeps a model's counters: a state for each key, as of a watermark, and the events that still wait."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from slotgraph.executor.data.columns import Block
from slotgraph.executor.data.events.counted_rows import Rows, not_among
from slotgraph.executor.data.events.fold import (
    NOWHERE,
    DecayedSums,
    Events,
    LatestValues,
    Queries,
    Timing,
    old_enough,
)
from slotgraph.executor.data.features.log_spec import (
    COUNTERS,
    Counter,
    Counters,
    seconds_in,
)
from slotgraph.executor.data.id_map import new_id_map

_UNITS_IN_A_HALF_LIFE = 4096
_REMEMBERED_ROWS = 1 << 16  # among which a late row can be told from one that was counted
_LONGEST = 1e300  # seconds, in place of `never`
Source: TypeAlias = Literal["events", "labels", "positives", "column"]  # in the native core's order


class FeedColumn(NamedTuple):
    """One of the values that the counters give an example."""

    # A label's mean in standard units; a share or a recency, which falls towards 0; or any other value.
    kind: Literal["label", "fraction", "plain"]
    counter: Counter
    name: str

    @property
    def is_delayed(self) -> bool:
        """Whether it waits for labels."""
        return self.counter.labels_only or not self.name.startswith(("count ", "last event"))


def columns_of_feed(spec: Counters) -> list[FeedColumn]:
    """Lists the feed's columns, with those of a kind together."""
    found = []
    for each in spec.keys:
        lives = list(each.half_lives or ())
        times = [] if each.labels_only else ["last event", *["last positive"] * (spec.label == "binary")]
        if spec.label and not each.key:  # it tells the model how stale the labels are
            times.append("last label")
        names: dict[Literal["label", "fraction", "plain"], list[str]] = {
            "label": [f"label {life}" for life in lives if spec.label],
            "fraction": [*(f"count {life}" for life in lives), *times],
            "plain": [f"mean of {name} {life}" for name in each.mean_of for life in lives],
        }
        names["plain"] += [f"same {name}" for name in each.same]
        found += [FeedColumn(kind, each, name) for kind, own in names.items() for name in own]
    return sorted(found, key=lambda column: ("label", "fraction", "plain").index(column.kind))


class _Stream(NamedTuple):
    """One fold of a counter, with what it takes from each event."""

    fold: DecayedSums | LatestValues
    source: Source
    columns: list[int]  # of `Rows.compared` or `Rows.averaged`

    @property
    def is_delayed(self) -> bool:
        return self.source != "events"

    def weights_and_values(self, rows: Rows, moments: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
        match self.source:
            case "events":
                return (ones := np.ones(rows.size)), ones
            case "labels":
                return rows.weights, (rows.labels - moments[0]) / moments[1]
            case "positives":
                return (rows.labels > 0).astype(float), self.compared(rows)
        values = rows.averaged[self.columns[0]]
        return np.where(np.isnan(values), 0, np.maximum(rows.weights, 1)), values

    def compared(self, rows: Rows) -> np.ndarray:
        return rows.compared[self.columns if self.source == "positives" else []].T.copy()


def _streams(spec: Counters, counter: Counter) -> list[_Stream]:
    places = {each.name: at for at, each in enumerate(columns_of_feed(spec)) if each.counter is counter}
    lives, found = counter.half_lives or [], []
    rates = np.array([1 / seconds_in(each) for each in lives])

    def place(name: str) -> int:
        return places.get(name, NOWHERE)

    counts = place(f"count {lives[0]}")
    if not counter.labels_only:
        found.append(_Stream(DecayedSums(rates, 1, NOWHERE, counts, place("last event")), "events", []))
    if spec.label:
        columns = place(f"label {lives[0]}"), counts if counter.labels_only else NOWHERE, place("last label")
        found.append(_Stream(DecayedSums(rates, spec.moments[2], *columns), "labels", []))
    if counter.same or "last positive" in places:
        same = place(f"same {counter.same[0]}") if counter.same else 0
        latest = LatestValues(len(counter.same), same, place("last positive"))
        found.append(_Stream(latest, "positives", list(map(spec.compared.index, counter.same))))
    for name in counter.mean_of:
        sums = DecayedSums(rates, 1, place(f"mean of {name} {lives[0]}"), NOWHERE, NOWHERE)
        found.append(_Stream(sums, "column", [spec.averaged.index(name)]))
    return found


class _Due(NamedTuple):
    """The events that come into view during a fold, and how many of them each query sees."""

    rows: Rows
    visible: np.ndarray


class _Table:
    """One counter's keys, with a row of state for each in every stream."""

    def __init__(self, spec: Counters, number: int) -> None:
        counter = spec.keys[number]
        self._number, self._moments, self.streams = number, spec.moments, _streams(spec, counter)
        shortest = min(*map(seconds_in, counter.half_lives or ()), 86_400)
        expiry = min(seconds_in(spec.expiry), _LONGEST)
        self._timing = Timing(
            -math.inf, expiry, seconds_in(spec.label_delay), shortest / _UNITS_IN_A_HALF_LIFE
        )
        self.clocks = [-math.inf] * len(self.streams)
        self.hold(np.empty(0, np.uint64), [np.empty((0, each.fold.width)) for each in self.streams])

    def hold(self, keys: np.ndarray, states: list[np.ndarray]) -> None:
        self._ids, self.states, self._held = new_id_map(), states, len(keys)
        self._ids.insert(keys)

    def live(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """Returns copies of the keys that have not expired, and of their rows."""
        keys, is_live = self._ids.keys(), np.zeros(len(self._ids), bool)
        for state, clock in zip(self.states, self.clocks, strict=True):
            is_live |= state[: len(keys), 0] >= max(clock, -_LONGEST) - self._timing.expiry
        return keys[is_live], [state[: len(keys)][is_live] for state in self.states]

    def _with(self, keys: np.ndarray, states: list[np.ndarray]) -> "_Table":
        other = copy.copy(self)
        other.clocks = list(self.clocks)
        other.hold(keys, states)
        return other

    def copy(self) -> "_Table":
        return self._with(*self.live())

    def scratch(self, queries: Rows) -> "_Table":
        """Returns a copy that has the keys of these queries alone."""
        (distinct := new_id_map()).insert(queries.keys[self._number])
        rows = self._ids.find(keys := distinct.keys())
        known = np.flatnonzero(rows != NOWHERE)
        states = [_empty_rows(len(keys), each.shape[1]) for each in self.states]
        for own, state in zip(states, self.states, strict=True):
            own[known] = state.take(rows[known], 0)
        return self._with(keys, states)

    def admit(self, events: Rows) -> np.ndarray:
        """Returns the rows of these events' keys, which are added if they are new."""
        rows = self._ids.insert(events.keys[self._number])
        if (lacking := len(self._ids) - len(self.states[0])) > 0:
            room = lacking + len(self._ids) // 2
            self.states = [np.concatenate([each, _empty_rows(room, each.shape[1])]) for each in self.states]
        return rows

    def find(self, events: Rows) -> np.ndarray:
        return self._ids.find(events.keys[self._number])

    def for_the_core(self) -> dict[str, Any]:
        streams = []
        for stream, state, clock in zip(self.streams, self.states, self.clocks, strict=True):
            fold: dict[str, Any] = {"prior": 0, "means": NOWHERE, "shares": NOWHERE, "same": 0}
            fold |= asdict(stream.fold)
            fold |= {"rates": list(fold.get("rates", ())), "state": state[: len(self._ids)], "clock": clock}
            streams.append(
                fold | {"source": get_args(Source).index(stream.source), "columns": stream.columns}
            )
        return {"keys": self._ids.keys(), "unit": self._timing.unit, "streams": streams}

    def expire(self) -> None:
        """Drops the expired keys each time that the keys have doubled. No query can tell."""
        if len(self._ids) > 2 * self._held:
            self.hold(*self.live())

    def run(
        self, due: Sequence[_Due], event_rows: Sequence[np.ndarray], queries: Rows, seen: np.ndarray
    ) -> None:
        """Folds in the events. `due` has those without the delay, and then those with it."""
        query_rows = self.find(queries)
        for at, stream in enumerate(self.streams):
            rows, visible = due[stream.is_delayed]
            events = Events(
                event_rows[stream.is_delayed], rows.times, *stream.weights_and_values(rows, self._moments)
            )
            asked = Queries(query_rows, queries.times, visible, stream.compared(queries))
            timing = self._timing._replace(
                clock=self.clocks[at], delay=self._timing.delay * stream.is_delayed
            )
            self.clocks[at] = stream.fold.run(self.states[at], events, asked, timing, seen)


def _empty_rows(count: int, width: int) -> np.ndarray:
    rows = np.zeros((count, width))
    rows[:, 0] = -np.inf
    return rows


@dataclass(frozen=True)
class _Waiting:
    """A run of events in order of time, and how many of them are folded in, without the delay and with it."""

    rows: Rows
    folded: tuple[int, int] = (0, 0)


class CounterState:
    """The counters after some events, of which the latest happened at the `watermark`."""

    def __init__(self, spec: Counters, states: Mapping[str, np.ndarray] | None = None) -> None:
        """Starts from nothing, or from the arrays that `to_states` gave, if they are among `states`."""
        self.spec, self.width, self._delays = (
            spec,
            len(columns_of_feed(spec)),
            (0.0, seconds_in(spec.label_delay)),
        )
        self._tables = [_Table(spec, number) for number in range(len(spec.keys))]
        self.watermark, self._waiting = -math.inf, list[_Waiting]()
        # The latest rows' times and fingerprints. Any row before `_remembered_from` is taken to be counted.
        self._remembered, self._remembered_from = (np.empty(0), np.empty(0, np.uint64)), -math.inf
        if states and f"{COUNTERS}/marks" in states:
            self._load(states)

    def _still_waiting(self) -> Rows:
        runs = (each.rows.take(slice(each.folded[1], None)) for each in self._waiting)
        return Rows.merged([Rows.none(self.spec), *runs])

    def for_the_core(self) -> dict[str, Any]:
        """Returns the state as the native core's live_state.cc reads it."""
        return {
            "watermark": self.watermark,
            "width": self.width,
            "delay": self._delays[1],
            "expiry": min(seconds_in(self.spec.expiry), _LONGEST),
            "mean": self.spec.moments[0],
            "deviation": self.spec.moments[1],
            "counters": [table.for_the_core() for table in self._tables],
            "waiting": self._still_waiting()._asdict(),
        }

    def _arrays(self) -> Iterator[tuple[str, np.ndarray]]:
        yield "marks", np.array([self.watermark, self._remembered_from])
        yield from zip(("remembered/times", "remembered/rows"), self._remembered, strict=True)
        yield from ((f"waiting/{name}", each) for name, each in self._still_waiting()._asdict().items())
        for number, table in enumerate(self._tables):
            keys, states = table.live()
            yield from ((f"{number}/keys", keys), (f"{number}/clocks", np.array(table.clocks)))
            yield from ((f"{number}/{at}", state) for at, state in enumerate(states))

    def to_states(self) -> dict[str, np.ndarray]:
        return {f"{COUNTERS}/{name}": np.ascontiguousarray(array) for name, array in self._arrays()}

    def _load(self, states: Mapping[str, np.ndarray]) -> None:
        own = {
            name: states[f"{COUNTERS}/{name}"].astype(like.dtype, casting="no")
            for name, like in self._arrays()
        }
        self.watermark, self._remembered_from = own["marks"].tolist()
        self._remembered = own["remembered/times"], own["remembered/rows"]
        rows = Rows._make(own[f"waiting/{name}"] for name in Rows._fields)
        fits = [each.shape for each in rows] == [
            (*each.shape[:-1], rows.size) for each in Rows.none(self.spec)
        ]
        self._waiting = [_Waiting(rows, (int(old_enough(rows.times, self.watermark, 0)), 0))]
        for number, table in enumerate(self._tables):
            keys, table.clocks = own[f"{number}/keys"], own[f"{number}/clocks"].tolist()
            table.hold(keys, [own[f"{number}/{at}"] for at in range(len(table.streams))])
            shapes = [(len(keys), each.fold.width) for each in table.streams]
            fits &= [each.shape for each in table.states] == shapes and len(table.clocks) == len(shapes)
        if not fits:
            raise ValueError("the arrays of the counters do not fit them")

    def copy(self) -> "CounterState":
        other = copy.copy(self)
        other._tables = [table.copy() for table in self._tables]
        vars(other).pop("_settled", None)
        return other

    def _due(self, queries: Rows, until: float) -> tuple[list[_Due], list[_Waiting]]:
        """Returns the events that are in view by this time and not yet folded in, and those left waiting."""
        due, stops = [], []
        for kind, delay in enumerate(self._delays):
            stops.append(
                [
                    max(int(old_enough(each.rows.times, until, delay)), each.folded[kind])
                    for each in self._waiting
                ]
            )
            runs = (
                each.rows.take(slice(each.folded[kind], stop))
                for each, stop in zip(self._waiting, stops[-1], strict=True)
            )
            rows = Rows.merged([self._no_rows, *runs])
            due.append(_Due(rows, old_enough(rows.times, queries.times, delay)))
        left = zip(self._waiting, *stops, strict=True)
        return due, [replace(each, folded=(now, late)) for each, now, late in left if late < each.rows.size]

    @cached_property
    def _no_rows(self) -> Rows:
        return Rows.none(self.spec)

    def uncounted(self, rows: Rows) -> Rows:
        """Leaves out the rows that it has counted, so that logs which overlap count once."""
        old = int(rows.times.searchsorted(self.watermark, "right"))
        if not old:
            return rows
        first = int(rows.times.searchsorted(self._remembered_from))
        known, hashes = self._remembered[1], rows.take(slice(first, old)).fingerprints()
        new = not_among(hashes, known)
        return rows.take(np.append(first + new, np.arange(old, rows.size)))

    def _remember(self, events: Rows) -> None:
        times = np.append(self._remembered[0], events.times)
        hashes: np.ndarray = np.append(self._remembered[1], events.fingerprints())
        if len(times) > _REMEMBERED_ROWS:
            oldest = float(np.partition(times, -_REMEMBERED_ROWS)[-_REMEMBERED_ROWS])
            self._remembered_from = max(self._remembered_from, oldest)
        self._remembered = times[times >= self._remembered_from], hashes[times >= self._remembered_from]

    def advance(
        self, events: Rows, queries: Rows, pool: Executor | None = None, until: float = -math.inf
    ) -> np.ndarray:
        """Adds the events, and returns what each query sees. No query may be before the watermark.

        Both are in order of time. An event may be late, which is before the watermark.
        """
        self.watermark = max(self.watermark, until, *events.times[-1:].tolist(), *queries.times[-1:].tolist())
        self._waiting = [*self._waiting, _Waiting(events)]
        self._remember(events)
        due, self._waiting = self._due(queries, self.watermark)
        seen = np.empty((queries.size, self.width), np.float32)

        def run(table: _Table) -> None:
            table.expire()
            table.run(due, [table.admit(each.rows) for each in due], queries, seen)

        list((pool.map if pool else map)(run, self._tables))
        return seen

    def read(self, queries: Rows) -> np.ndarray:
        """Returns what each query would see if no more events came. They are in order of time.

        One before the watermark sees no events at all, since the state holds its future.
        """
        seen = np.empty((queries.size, self.width), np.float32)
        if early := int(queries.times.searchsorted(self.watermark)):
            seen[:early] = self._nothing.read(queries.take(slice(early)))
        if (queries := queries.take(slice(early, None))).size:
            due, _ = self._due(queries, queries.times[-1])
            changes = any(each.rows.size for each in due)
            for table in self._tables:
                own = table.scratch(queries) if changes else table
                own.run(due, [own.find(each.rows) for each in due], queries, seen[early:])
        return seen

    @cached_property
    def _nothing(self) -> "CounterState":
        return CounterState(self.spec)

    @cached_property
    def _settled(self) -> "CounterState":
        """The state once the last waiting label is in view. Reading it needs no copies."""
        (settled := self.copy()).advance(self._no_rows, self._no_rows, until=self._settles_at)
        return settled

    @property
    def _settles_at(self) -> float:
        return math.nextafter(self.watermark + self._delays[1], math.inf)

    def served(self, block: Block) -> np.ndarray:
        """Returns what each of a request's rows sees of a state that no longer changes."""
        rows = Rows.of(block, self.spec)
        order, seen = rows.times.argsort(), np.empty((rows.size, self.width), np.float32)
        state = self._settled if (rows.times >= self._settles_at).all() else self
        seen[order] = state.read(rows.take(order))
        return seen
