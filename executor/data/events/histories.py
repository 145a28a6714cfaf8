"""Sorts users' events by time, and gives their histories. An event's history excludes simultaneous ones."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from slotgraph.executor.data.columns import Block, Ragged, range_indices, values_of
from slotgraph.executor.data.features.plan.reference import NANOSECONDS, TIME
from slotgraph.executor.data.tokens import mix

EVENTS = "@events/"  # starts the names of the stored arrays
_NANOSECONDS = EVENTS + "nanoseconds"


def exact_times(seconds: np.ndarray, nanoseconds: np.ndarray | None) -> np.ndarray:
    """Returns times that keep their order even where float64 rounds their seconds alike.

    The nanoseconds become the imaginary part, by which NumPy sorts and compares numbers of equal real parts.
    """
    return seconds if nanoseconds is None or not nanoseconds.any() else seconds + 1j * nanoseconds


def times_of(block: Block) -> np.ndarray:
    """Returns the rows' exact times. A row without one comes after all others."""
    if TIME not in block.columns:
        return np.full(block.size, np.inf)
    seconds = values_of(block.columns[TIME]).ravel()
    fine = values_of(block.columns[NANOSECONDS]).ravel() if NANOSECONDS in block.columns else None
    fine = None if fine is None else np.where(np.isnan(fine), 0, fine)
    return exact_times(np.where(np.isnan(seconds), np.inf, seconds), fine)


def extended(stored: Ragged, given: Ragged, length: int | None = None) -> Ragged:
    """Appends each row's given items to its stored ones, and keeps the last `length`.

    The given items have no times. Where they begin with the last of the stored ones, those count once.
    """
    kept = stored.lengths
    for row in np.flatnonzero(given.lengths * kept).tolist():
        old, new = (
            each.values[each.offsets[row] : each.offsets[row + 1]].ravel() for each in (stored, given)
        )
        overlaps = (
            at for at in np.flatnonzero(old == new[0]) if np.array_equal(old[at:], new[: len(old) - at])
        )
        kept[row] = next(overlaps, len(old))
    starts = np.stack([stored.offsets[:-1], given.offsets[:-1] + len(stored.values)], 1).ravel()
    items = np.append(stored.values, given.values)[
        range_indices(starts, np.stack([kept, given.lengths], 1).ravel())
    ]
    both = Ragged.from_lengths(items[:, None], kept + given.lengths)
    return Span(both.offsets[:-1], both.offsets[1:]).last(length).of(items) if length else both


class Span(NamedTuple):
    """A range of events for each row."""

    starts: np.ndarray
    stops: np.ndarray

    def take(self, rows: np.ndarray | slice) -> "Span":
        return Span(self.starts[rows], self.stops[rows])

    def last(self, length: int) -> "Span":
        return Span(np.maximum(self.starts, self.stops - length), self.stops)

    def of(self, values: np.ndarray) -> Ragged:
        lengths = self.stops - self.starts
        return Ragged.from_lengths(values[range_indices(self.starts, lengths), None], lengths)


class Events(NamedTuple):
    """Events, sorted by user and then by time."""

    users: np.ndarray  # keys
    times: np.ndarray  # as from `exact_times`
    items: np.ndarray  # ids, as the model reads them

    def take(self, rows: np.ndarray) -> "Events":
        return Events._make(column[rows] for column in self)

    def of_users(self, users: np.ndarray) -> Span:
        return Span(self.users.searchsorted(users), self.users.searchsorted(users, "right"))

    def before(self, users: np.ndarray, times: np.ndarray, delay: float = 0.0) -> Span:
        """Returns the range of each user's events that are earlier than the time, by at least `delay`."""
        starts, stops = self.of_users(users)
        low, high = starts.copy(), stops
        while len(rows := np.flatnonzero(low < high)):  # a binary search within each user's events
            middle = (low[rows] + high[rows]) // 2
            is_seen = (self.times[middle] < times[rows]) & (self.times[middle] <= times[rows] - delay)
            low[rows[is_seen]], high[rows[~is_seen]] = middle[is_seen] + 1, middle[~is_seen]
        return Span(starts, low)

    def among(self, users: np.ndarray) -> "Events":
        starts, stops = self.of_users(np.unique(users))
        return self.take(range_indices(starts, stops - starts))

    def latest(self, length: int, delay: float = 0.0, *, keeps_seen: bool = False) -> "Events":
        """Keeps each user's last `length` events, and those that a later row may not yet see.

        If it `keeps_seen`, it also keeps a user's last event with each other item.
        """
        last_times = self.times[self.of_users(self.users).stops - 1]
        stops = self.before(self.users, last_times, delay).stops if delay else self.of_users(self.users).stops
        is_kept = stops - np.arange(len(self.users)) <= length
        if keeps_seen:
            is_kept[::-1][np.unique(self.pairs()[::-1], return_index=True)[1]] = True
        return self.take(is_kept)

    def pairs(self) -> np.ndarray:
        """Returns a key for each event's user and item."""
        return mix(self.users) + self.items.astype(np.uint64)

    def around(self, users: np.ndarray, times: np.ndarray, most: float = np.inf) -> Ragged:
        """Returns up to `most` of each user's items but the one at that time, going round as in a ring."""
        starts, stops = self.of_users(users)
        places = self.before(users, times).stops
        is_own = (places < stops) & (np.append(self.times, 0)[places] == times)
        lengths = np.minimum(stops - starts - is_own, most).astype(np.int64)
        ring = range_indices(places - starts - lengths, lengths) % (stops - starts).repeat(lengths)
        return Ragged.from_lengths(self.items[starts.repeat(lengths) + ring, None], lengths)

    def merged(self, stored: "Events", first_known: int) -> "Events":
        """Adds the stored events, but for those that are here too, so that logs which overlap count once.

        Ids below `first_known` stood for rare items, which may have got their own since.
        """
        if not len(stored.users):
            return self
        is_rare = stored.items < first_known
        is_here = np.isin(stored._hashes(stored.items), self._hashes(self.items))
        is_here |= is_rare & np.isin(stored._hashes(0), self._hashes(0))
        return Events.joined([stored.take(~is_here), self])

    def _hashes(self, items: np.ndarray | int) -> np.ndarray:
        hashes = mix(self.users)
        for part in (self.times.real, self.times.imag):
            hashes = mix(hashes + (part + 0.0).view(np.uint64))
        return hashes + np.asarray(items).astype(np.uint64)

    @classmethod
    def joined(cls, parts: Sequence["Events"]) -> "Events":
        """Joins events into one order. Simultaneous ones keep theirs."""
        every = cls._make(map(np.concatenate, zip(*parts, strict=True)))
        return every.take(np.lexsort((every.times, every.users)))

    def to_states(self) -> dict[str, np.ndarray]:
        states = {EVENTS + name: column.real.copy() for name, column in self._asdict().items()}
        return states | ({_NANOSECONDS: self.times.imag.copy()} if np.iscomplexobj(self.times) else {})

    @classmethod
    def from_states(cls, states: Mapping[str, np.ndarray]) -> "Events | None":
        if EVENTS + "users" not in states:
            return None
        users, seconds, items = (states[EVENTS + name] for name in cls._fields)
        return cls(users, exact_times(seconds, states.get(_NANOSECONDS)), items)
