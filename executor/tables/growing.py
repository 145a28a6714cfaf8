"""Which ids a growing group holds: admission, eviction and shrinking.

Every decision depends only on the ids and their counts, never on rows, devices or the order of keys.
"""

import copy
from collections.abc import Sequence

import numpy as np

from slotgraph.executor.data.tokens import mix
from slotgraph.executor.distributed.mesh import Mesh
from slotgraph.executor.tables.id_rows import IdRows
from slotgraph.executor.tables.keys import Keys
from slotgraph.graph.errors import DataError
from slotgraph.graph.growth import CountFilterEntry, ProbabilityEntry, Retention
from slotgraph.graph.layout.groups import TableGroup
from slotgraph.graph.randomness import Streams, stream_key

# Making room takes a pass over the table, so it is made for many steps at once.
_FREED_SHARE, _FORGOTTEN_SHARE = 16, 4
HISTORY = STEPS, ADMITTED, EVICTED = range(3)


def _scores(records: np.ndarray, retention: Retention) -> np.ndarray:
    shows, clicks = records["shows"].astype(np.float64), records["clicks"].astype(np.float64)
    return retention.show_weight * np.maximum(shows - clicks, 0) + retention.click_weight * clicks


def _lowest(mesh: Mesh, ranks: Sequence[np.ndarray], count: int) -> list[np.ndarray]:
    """On each device, which of its distinct rows of digits are among the `count` lowest of all devices."""
    chosen = [np.zeros(len(each), bool) for each in ranks]
    tied = [np.arange(len(each), dtype=np.int32) for each in ranks]
    for place in range(ranks[0].shape[1]):
        digits = [each[rows, place] for each, rows in zip(ranks, tied, strict=True)]
        own = np.array([np.bincount(each, minlength=256) for each in digits])
        below = np.append(0, mesh.gather("evicting rows", own).sum(0).cumsum())
        edge = int(np.searchsorted(below, count, side="right")) - 1
        for at, each in enumerate(digits):
            chosen[at][tied[at][each < edge]] = True
            tied[at] = tied[at][each == edge]
        count -= below[edge]
        if not count:
            break
    return chosen


def _digits(records: np.ndarray, scores: np.ndarray | int) -> np.ndarray:
    """Bytes that sort as the score, then the last step, then the id do."""
    ranks = np.empty(len(records), [("score", ">f4"), ("last_step", ">u4"), ("id", ">u8")])
    ranks["score"], ranks["last_step"], ranks["id"] = scores, records["last_step"], records["id"]
    return ranks.view(np.uint8).reshape(len(records), ranks.itemsize)


class GrowingIds:
    def __init__(self, group: TableGroup, mesh: Mesh) -> None:
        assert group.growing
        self._group, self._mesh, self._policy = group, mesh, group.growing
        slices = len(group.slices)
        self.kept, self.waiting = ([IdRows(slices) for _ in mesh.local] for _ in range(2))
        self.sizes = np.zeros((mesh.size, 2, slices), np.int64)  # kept and waiting, on every device
        self.history = np.zeros((slices, len(HISTORY)), np.int64)

    @property
    def steps(self) -> np.ndarray:
        return self.history[:, STEPS].astype(np.uint32)

    def share_sizes(self) -> None:
        own = [(kept.sizes, waiting.sizes) for kept, waiting in zip(self.kept, self.waiting, strict=True)]
        self.sizes = self._mesh.gather("changing a growing table", np.array(own))

    def _by_chance(self, keys: Keys, probability: float) -> np.ndarray:
        counters = mix(keys.ids) + self.steps[keys.slices]
        halves = counters.astype(np.uint32), (counters >> 32).astype(np.uint32)
        draws = Streams(stream_key(self._policy.seed, "@admission"), *halves).uniform(np.uint32(0))
        return draws < 1 - (1 - probability) ** keys.shows.astype(np.float64)

    def _by_count(self, waiting: IdRows, keys: Keys, least: int) -> np.ndarray:
        """Those that pass take along the counts that they gathered while they waited."""
        rows = waiting.find(keys, self.steps)
        known = rows >= 0
        keys.shows[known], keys.clicks[known] = (
            waiting.records[each][rows[known]] for each in ("shows", "clicks")
        )
        passing = keys.shows >= least
        waiting.remove(rows[known & passing])
        waiting.add(keys.take(~known & ~passing), self.steps)
        return passing

    def _newcomers(self, shard: int, keys: Keys, rows: np.ndarray) -> tuple[np.ndarray, Keys]:
        places = np.flatnonzero(rows < 0)
        places = places[keys.shows[places] > 0]
        new, entry = keys.take(places), self._policy.entry
        if entry is None:
            return places, new
        if isinstance(entry, ProbabilityEntry):
            passing = self._by_chance(new, entry.probability)
        else:
            passing = self._by_count(self.waiting[shard], new, entry.count_filter)
        return places[passing], new.take(passing)

    def _drop(self, maps: Sequence[IdRows], table_slice: int, count: int, *, by_score: bool) -> int:
        """Up to `count` of the slice's rows, on all devices. Rows that the step trains are pinned."""
        candidates, ranks = [], []
        for each in maps:
            rows = each.rows_of(table_slice)
            if by_score:
                rows = rows[each.records["last_step"][rows] != self.steps[table_slice]]
            records = each.records[rows]
            candidates.append(rows)
            ranks.append(_digits(records, _scores(records, self._policy.retention) if by_score else 0))
        count = min(count, int(self._mesh.gather("evicting rows", np.array(list(map(len, ranks)))).sum()))
        for each, rows, chosen in zip(maps, candidates, _lowest(self._mesh, ranks, count), strict=True):
            each.remove(rows[chosen])
        return count

    def _make_room(self, arriving: np.ndarray) -> bool:
        """Whether any row was evicted."""
        entry, most = self._policy.entry, self._policy.retention.max_rows
        kept, waiting = self.sizes.sum(0)
        forgetting = isinstance(entry, CountFilterEntry) and waiting.max() > entry.max_waiting
        if isinstance(entry, CountFilterEntry) and forgetting:
            left = entry.max_waiting - entry.max_waiting // _FORGOTTEN_SHARE
            for table_slice in np.flatnonzero(waiting > entry.max_waiting).tolist():
                self._drop(self.waiting, table_slice, waiting[table_slice] - left, by_score=False)
        evicting = most is not None and (kept + arriving).max() > most
        if most is not None and evicting:
            for table_slice in np.flatnonzero(kept + arriving > most).tolist():
                wanted = kept[table_slice] + arriving[table_slice]
                dropped = self._drop(
                    self.kept, table_slice, wanted - most + most // _FREED_SHARE, by_score=True
                )
                self.history[table_slice, EVICTED] += dropped
                if wanted - dropped > most:
                    self.share_sizes()
                    raise DataError(
                        f"a batch trains {wanted - dropped:,} rows of "
                        f"{self._group.slices[table_slice].names[0]!r}, "
                        f"but its max_rows is {most:,}; raise that, or lower the batch size"
                    )
        if forgetting or evicting:
            self.share_sizes()
        return evicting

    def count_step(
        self, keys: Sequence[Keys]
    ) -> tuple[list[np.ndarray], list[tuple[np.ndarray, Keys]], np.ndarray]:
        """Count a step's keys, and make room for those that it admits.

        Returns each shard's rows, or -1; the places and keys to `admit` there; and their numbers everywhere.
        """
        self.history[:, STEPS] += 1
        rows = [kept.find(own, self.steps) for kept, own in zip(self.kept, keys, strict=True)]
        new = [self._newcomers(shard, *each) for shard, each in enumerate(zip(keys, rows, strict=True))]
        own = [
            (kept.sizes, waiting.sizes, np.bincount(each.slices, minlength=len(kept.sizes)))
            for kept, waiting, (_, each) in zip(self.kept, self.waiting, new, strict=True)
        ]
        sizes = self._mesh.gather("training", np.array(own))
        self.sizes, arriving = sizes[:, :2], sizes[:, 2]
        if self._make_room(arriving.sum(0)):  # a row that was only to be read may be gone
            rows = [kept.find(own) for kept, own in zip(self.kept, keys, strict=True)]
        return rows, new, arriving

    def admit(self, new: Sequence[Keys], arriving: np.ndarray) -> list[np.ndarray]:
        self.sizes[:, 0] += arriving
        self.history[:, ADMITTED] += arriving.sum(0)
        return [kept.add(keys, self.steps) for kept, keys in zip(self.kept, new, strict=True)]

    def shrink(self, slices: Sequence[int], max_unseen_days: int | None) -> None:
        retention, before = self._policy.retention, self.sizes[:, 0].sum(0)
        days = retention.max_unseen_days if max_unseen_days is None else max_unseen_days
        for kept in self.kept:
            for rows in map(kept.rows_of, slices):
                records = kept.records[rows]
                records["shows"] *= np.float32(retention.decay)
                records["clicks"] *= np.float32(retention.decay)
                records["unseen_days"] += records["unseen_days"] < 2**16 - 1
                kept.records[rows] = records
                # A row that was written or loaded without counts has no score yet.
                weak = (_scores(records, retention) < retention.min_score) & (records["shows"] > 0)
                kept.remove(rows[weak | (records["unseen_days"] > days)])
        self.share_sizes()
        self.history[:, EVICTED] += before - self.sizes[:, 0].sum(0)

    def frozen(self) -> "GrowingIds":
        frozen = copy.copy(self)
        frozen.kept, frozen.waiting = ([each.frozen() for each in maps] for maps in (self.kept, self.waiting))
        frozen.sizes, frozen.history = self.sizes.copy(), self.history.copy()
        return frozen
