"""Decides which ids a growing group holds: admission, eviction and shrinking.

Every decision depends only on the ids and their counts, never on rows, devices or the order of keys.
"""

import copy
from collections.abc import Sequence

import numpy as np

from slotgraph.executor.distributed.mesh import Mesh
from slotgraph.executor.tables.admission import Admission, EntryRule
from slotgraph.executor.tables.id_rows import IdRows
from slotgraph.executor.tables.keys import Keys, KeysByStep
from slotgraph.graph.errors import DataError
from slotgraph.graph.growth import Retention
from slotgraph.graph.layout.groups import TableGroup

# Eviction takes a pass over the table, so it frees room for many steps at once: a 16th of the most rows, or a
# quarter of the most waiting ids.
_FREED_SHARE, _FORGOTTEN_SHARE = 16, 4
_NO_LIMIT = 2**62
HISTORY = STEPS, ADMITTED, EVICTED = range(3)


def _scores(records: np.ndarray, retention: Retention) -> np.ndarray:
    shows, clicks = records["shows"].astype(np.float64), records["clicks"].astype(np.float64)
    return retention.show_weight * np.maximum(shows - clicks, 0) + retention.click_weight * clicks


def _lowest(mesh: Mesh, ranks: Sequence[np.ndarray], count: int) -> list[np.ndarray]:
    """Selects the `count` lowest ranks of all devices, and returns a mask for each of this worker's devices.

    A rank is a row of bytes, and all are distinct. It is a radix select, which exchanges only histograms.
    """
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
    """Returns a row of bytes for each record, which sorts by score, then by last step, then by id."""
    ranks = np.empty(len(records), [("score", ">f4"), ("last_step", ">u4"), ("id", ">u8")])
    ranks["score"], ranks["last_step"], ranks["id"] = scores, records["last_step"], records["id"]
    return ranks.view(np.uint8).reshape(len(records), ranks.itemsize)


class GrowingIds:
    """A growing group's id maps on this worker's devices: ids that have rows, and ids that await one."""

    def __init__(self, group: TableGroup, mesh: Mesh) -> None:
        assert group.growing
        self._group, self._mesh, self._policy = group, mesh, group.growing
        slices = len(group.slices)
        self.kept, self.waiting = ([IdRows(slices) for _ in mesh.local] for _ in range(2))
        self.sizes = np.zeros((mesh.size, 2, slices), np.int64)  # kept and waiting, on every device
        self.history = np.zeros((slices, len(HISTORY)), np.int64)
        self._rule = EntryRule.of(self._policy)
        limits = self._policy.retention.max_rows, getattr(self._policy.entry, "max_waiting", None)
        self._limits = np.array([[min(limit or _NO_LIMIT, _NO_LIMIT)] for limit in limits])

    @property
    def _rows(self) -> np.ndarray:
        """The number of rows in each slice, summed over all devices."""
        return self.sizes[:, 0].sum(0)

    @property
    def steps(self) -> np.ndarray:
        return self.history[:, STEPS].astype(np.uint32)

    def share_sizes(self) -> None:
        own = [(kept.sizes, waiting.sizes) for kept, waiting in zip(self.kept, self.waiting, strict=True)]
        self.sizes = self._mesh.gather("changing a growing table", np.array(own))

    def _drop(self, maps: Sequence[IdRows], table_slice: int, count: int, *, by_score: bool) -> int:
        """Removes up to `count` of a slice's lowest-ranked rows over all devices, and returns how many.

        With `by_score`, rows that the current step trains are spared. Without it, rows rank by their last
        step.
        """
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

    def steps_that_fit(self, keys: Sequence[KeysByStep], most_keys: int) -> int:
        """Counts a window's steps before the first that may evict rows. No step has over `most_keys` keys."""
        steps, room = keys[0].steps, (self._limits - self.sizes.sum(0)).min(0)
        if room.min() >= steps * most_keys:
            return steps
        absent = np.zeros((len(keys), steps * len(room)), np.int64)
        for counts, kept, (own, edges) in zip(absent, self.kept, keys, strict=True):
            cells = (np.arange(steps) * len(room)).repeat(np.diff(edges)) + own.slices
            counts += np.bincount(cells[(kept.find(own) < 0) & (own.shows > 0)], minlength=len(counts))
        arriving = self._mesh.gather("training", absent).sum(0).reshape(steps, -1).cumsum(0)
        return int((arriving <= room).all(1).sum())

    def count_and_admit(self, keys: Sequence[KeysByStep], *, limited: bool) -> list[Admission]:
        """Counts and admits each shard's keys of a window.

        If `limited`, it evicts rows to keep to the limits, which only a window of one step may need.
        """
        steps, before = self.steps + np.arange(1, keys[0].steps + 1, dtype=np.uint32)[:, None], self._rows
        shards = zip(self.kept, self.waiting, keys, strict=True)
        admissions = [Admission(kept, waiting, self._rule, own, steps) for kept, waiting, own in shards]
        self.history[:, STEPS] += len(steps)
        self.share_sizes()
        wanted = self.sizes.sum(0)
        if limited and (wanted > self._limits).any():
            self._keep_to_limits(admissions, keys)
        self.history[:, ADMITTED] += wanted[0] - before
        return admissions

    def trim(self) -> None:
        """Evicts rows that are over the limits. It runs between steps, so no row is spared."""
        self.history[:, STEPS] += 1
        if (self.sizes.sum(0) > self._limits).any():
            self._keep_to_limits([], [])

    def _keep_to_limits(self, admissions: Sequence[Admission], keys: Sequence[KeysByStep]) -> None:
        wanted, (most, most_waiting) = self.sizes.sum(0), self._limits.ravel().tolist()
        for table_slice in np.flatnonzero(wanted[1] > most_waiting).tolist():
            left = most_waiting - most_waiting // _FORGOTTEN_SHARE
            self._drop(self.waiting, table_slice, wanted[1, table_slice] - left, by_score=False)
        try:
            if wanted[0].max() > most:
                self._make_room(admissions, keys, wanted[0], most)
        finally:
            self.share_sizes()

    def _make_room(
        self, admissions: Sequence[Admission], keys: Sequence[KeysByStep], wanted: np.ndarray, most: int
    ) -> None:
        """Evicts rows down to the limit. New keys are removed and added again, to reuse the freed rows."""
        newcomers = []
        for each in admissions:
            records = each.kept.ids.records[rows := each.kept.rows[each.admitted]]
            newcomers.append(Keys(*(records[field] for field in ("slice", "id", "shows", "clicks"))))
            each.kept.ids.remove(rows)
        for table_slice in np.flatnonzero(wanted > most).tolist():
            excess = wanted[table_slice] - most
            dropped = self._drop(self.kept, table_slice, excess + most // _FREED_SHARE, by_score=True)
            self.history[table_slice, EVICTED] += dropped
            if dropped < excess:
                raise DataError(
                    f"a batch trains {wanted[table_slice] - dropped:,} rows of "
                    f"{self._group.slices[table_slice].names[0]!r}, "
                    f"but its max_rows is {most:,}; raise that, or lower the batch size"
                )
        for each, new, own in zip(admissions, newcomers, keys, strict=True):
            each.kept.ids.add(new, self.steps)
            # Eviction may have removed a row that the step only reads.
            each.kept.rows[:] = each.kept.ids.find(own.keys)

    def undo(self, admissions: Sequence[Admission], first_step: int) -> None:
        """Undoes the latest window's changes from `first_step` on, since those steps were never trained."""
        before = self._rows
        for each in admissions:
            each.undo(first_step)
        self.share_sizes()
        self.history[:, STEPS] -= len(admissions[0].edges) - 1 - first_step
        self.history[:, ADMITTED] -= before - self._rows

    def shrink(self, slices: Sequence[int], max_unseen_days: int | None) -> None:
        retention, before = self._policy.retention, self._rows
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
        self.history[:, EVICTED] += before - self._rows

    def frozen(self) -> "GrowingIds":
        frozen = copy.copy(self)
        frozen.kept, frozen.waiting = ([each.frozen() for each in maps] for maps in (self.kept, self.waiting))
        frozen.sizes, frozen.history = self.sizes.copy(), self.history.copy()
        return frozen
