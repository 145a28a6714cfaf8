"""Counts a window's keys in one shard of a growing group, and admits new ones. Both can be undone.

The native core's admission.h does it in one call. The reference here goes step by step.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from slotgraph.executor import native
from slotgraph.executor.data.tokens import mix
from slotgraph.executor.tables.id_rows import FREE, RECORD, IdRows
from slotgraph.executor.tables.keys import Keys, KeysByStep
from slotgraph.graph.growth import CountFilterEntry, ProbabilityEntry
from slotgraph.graph.layout.groups import Growing
from slotgraph.graph.randomness import Streams, stream_key


class Journal(NamedTuple):
    """An undo log for an id map: each key's row, or -1, and the record that the row had before the window."""

    ids: IdRows
    rows: np.ndarray
    before: np.ndarray

    def count_keys(self, keys: Keys, places: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Adds the shows and clicks of the keys at `places` to their records.

        Returns the places of the keys that were shown but have no row.
        """
        rows = self.rows[places] = self.ids.find(keys.take(places))
        records, shown = self.ids.records, keys.shows[places] > 0
        self.before[places[rows >= 0]] = records[rows[rows >= 0]]
        counted, at = keys.take(places[shown & (rows >= 0)]), rows[shown & (rows >= 0)]
        records["shows"][at] += counted.shows
        records["clicks"][at] += counted.clicks
        records["last_step"][at], records["unseen_days"][at] = steps[counted.slices], 0
        return places[shown & (rows < 0)]

    def add(self, keys: Keys, places: np.ndarray, steps: np.ndarray) -> None:
        self.rows[places], self.before["slice"][places] = self.ids.add(keys, steps), FREE

    def undo(self, first_key: int) -> None:
        places = first_key + np.flatnonzero(self.rows[first_key:] >= 0)
        self.ids.restore(self.rows[places], self.before[places])


class EntryRule(NamedTuple):
    """The condition for a new key to get a row: a minimum of shows, or a probability for each show."""

    least_shows: int  # 0 without a count filter
    probability: float
    stream_key: np.ndarray

    @classmethod
    def of(cls, policy: Growing) -> "EntryRule":
        least = policy.entry.count_filter if isinstance(policy.entry, CountFilterEntry) else 0
        chance = policy.entry.probability if isinstance(policy.entry, ProbabilityEntry) else 1.0
        return cls(least, chance, stream_key(policy.seed, "@admission"))


class Admission:
    """Counts and admits one window's keys in one shard, and keeps what is needed to undo that.

    `steps[s, t]` is the number that the window's step s has in the history of table slice t.
    """

    def __init__(
        self, kept: IdRows, waiting: IdRows, rule: EntryRule, keys: KeysByStep, steps: np.ndarray
    ) -> None:
        self.edges, size, core = keys.edges, keys.keys.size, native.core()
        self.kept, self.waiting = (
            Journal(ids, np.full(length, -1, np.int32), np.empty(length, RECORD))
            for ids, length in ((kept, size), (waiting, size if rule.least_shows else 0))
        )
        self.admitted, step = np.zeros(size, bool), 0
        while core and step < keys.steps:
            for ids in (kept, waiting) if rule.least_shows else (kept,):
                ids.reserve(int(ids.sizes.sum() + keys.edges[step + 1] - keys.edges[step]))
            maps = (
                (*ids.native_fields, rows, old.view(np.uint8)) for ids, rows, old in (self.kept, self.waiting)
            )
            step = core.count_and_admit(*maps, rule, *keys, steps, step, self.admitted)
        for edges, own in () if core else zip(pairwise(keys.edges), steps, strict=True):
            self._take_step(rule, keys.keys, np.arange(*edges), own)

    def _take_step(self, rule: EntryRule, keys: Keys, places: np.ndarray, steps: np.ndarray) -> None:
        places = self.kept.count_keys(keys, places, steps)
        new, counters = keys.take(places), mix(keys.ids[places]) + steps[keys.slices[places]]
        streams = Streams(rule.stream_key, counters.astype(np.uint32), (counters >> 32).astype(np.uint32))
        passing = streams.uniform(np.uint32(0)) < 1 - (1 - rule.probability) ** new.shows.astype(np.float64)
        if rule.least_shows:  # an admitted key keeps the counts that it gathered while it waited
            unknown = self.waiting.count_keys(keys, places, steps)
            self.waiting.add(keys.take(unknown), unknown, steps)
            totals = self.waiting.ids.records[self.waiting.rows[places]]
            new = new._replace(shows=totals["shows"], clicks=totals["clicks"])
            passing = new.shows >= rule.least_shows
            self.waiting.ids.remove(self.waiting.rows[places[passing]])
        self.kept.add(new.take(passing), places[passing], steps)
        self.admitted[places[passing]] = True

    def undo(self, first_step: int) -> None:
        for journal in (self.kept, self.waiting):
            journal.undo(self.edges[first_step])
