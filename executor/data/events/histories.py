"""Sorts users' events by time, and gives their histories. An event's history excludes simultaneous ones."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from slotgraph.executor.data.columns import Ragged, range_indices

_PREFIX = "@events/"
_NANOSECONDS = _PREFIX + "nanoseconds"


def exact_times(seconds: np.ndarray, nanoseconds: np.ndarray | None) -> np.ndarray:
    """Returns times that keep their order even where float64 rounds their seconds alike.

    The nanoseconds become the imaginary part, by which NumPy sorts and compares numbers of equal real parts.
    """
    return seconds if nanoseconds is None or not nanoseconds.any() else seconds + 1j * nanoseconds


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

    def before(self, users: np.ndarray, times: np.ndarray) -> Span:
        """Returns, for each user and time, the range of that user's events that are strictly earlier."""
        moments, (starts, stops) = np.unique(self.times), self.of_users(users)
        # The index of a user's first event stands for the user, so one integer sorts by user and time.
        order = self.users.searchsorted(self.users) * (len(moments) + 1) + moments.searchsorted(self.times)
        found = order.searchsorted(starts * (len(moments) + 1) + moments.searchsorted(times))
        return Span(starts, np.minimum(found, stops))

    def latest(self, length: int) -> "Events":
        return self.take(self.of_users(self.users).stops - np.arange(len(self.users)) <= length)

    def after(self, earlier: "Events") -> "Events":
        """Adds each user's `earlier` events that are older than their first event here."""
        starts, stops = self.of_users(earlier.users)
        first_times = np.where(starts < stops, np.append(self.times, np.inf)[starts], np.inf)
        both = Events._make(
            map(np.concatenate, zip(earlier.take(earlier.times < first_times), self, strict=True))
        )
        return both.take(np.argsort(both.users, kind="stable"))

    def to_states(self) -> dict[str, np.ndarray]:
        states = {_PREFIX + name: column.real.copy() for name, column in self._asdict().items()}
        return states | ({_NANOSECONDS: self.times.imag.copy()} if np.iscomplexobj(self.times) else {})

    @classmethod
    def from_states(cls, states: Mapping[str, np.ndarray]) -> "Events | None":
        if _PREFIX + "users" not in states:
            return None
        users, seconds, items = (states[_PREFIX + name] for name in cls._fields)
        return cls(users, exact_times(seconds, states.get(_NANOSECONDS)), items)
