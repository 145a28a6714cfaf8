"""The id map of a growing group on one device: a record for each row, and an index over their keys."""

import copy

import numpy as np

from slotgraph.executor import native
from slotgraph.executor.tables.keys import Keys
from slotgraph.graph.errors import ProgramError
from slotgraph.graph.ops.state import MOST_TABLE_ROWS

RECORD = np.dtype(
    [
        ("id", np.uint64),
        ("shows", np.float32),
        ("clicks", np.float32),
        ("last_step", np.uint32),
        ("slice", np.uint16),
        ("unseen_days", np.uint16),
    ]
)
_FREE = 2**16 - 1  # as a slice
_NO_STEPS = np.zeros(0, np.uint32)
_SCANNED_ROWS = 1 << 20


class ReferenceKeyIndex:
    """The reference for the native core's key_index.h."""

    def __init__(self, records: np.ndarray) -> None:
        self._records = records
        self._rows: dict[tuple[int, int], int] = {}

    def _keys(self, rows: np.ndarray) -> list[tuple[int, int]]:
        return self._records[rows][["slice", "id"]].tolist()

    def find(self, keys: Keys, steps: np.ndarray, rows: np.ndarray) -> None:
        rows[:] = [
            self._rows.get(key, -1) for key in zip(keys.slices.tolist(), keys.ids.tolist(), strict=True)
        ]
        if len(steps):
            counted = (rows >= 0) & (keys.shows > 0)
            shown, at = keys.take(counted), rows[counted]
            self._records["shows"][at] += shown.shows
            self._records["clicks"][at] += shown.clicks
            self._records["last_step"][at], self._records["unseen_days"][at] = steps[shown.slices], 0

    def add(self, rows: np.ndarray) -> None:
        self._rows.update(zip(self._keys(rows), rows.tolist(), strict=True))

    def insert(self, keys: Keys, steps: np.ndarray, rows: np.ndarray) -> None:
        fields = (keys.ids, keys.shows, keys.clicks, steps[keys.slices], keys.slices, 0)
        for name, values in zip(RECORD.names or (), fields, strict=True):
            self._records[name][rows] = values
        self.add(rows)

    def remove(self, rows: np.ndarray) -> None:
        for key in self._keys(rows):
            del self._rows[key]


class IdRows:
    """A key costs 24 bytes of record and 6 to 12 of index. Nothing depends on which row it gets."""

    def __init__(self, slices: int) -> None:
        self.sizes = np.zeros(slices, np.int64)
        self.used = 0  # no row from here on has been given out
        self._free = np.zeros(0, np.int32)
        self._records = np.zeros(0, RECORD)
        self.reserve(1024)

    @property
    def records(self) -> np.ndarray:
        return self._records[: self.used]

    @property
    def bytes_per_row(self) -> float:
        return RECORD.itemsize + self._index_bytes / max(self.sizes.sum(), 1)

    def reserve(self, rows: int) -> None:
        if rows <= len(self._records):
            return
        if rows > MOST_TABLE_ROWS:
            raise ProgramError(f"a device holds at most {MOST_TABLE_ROWS:,} growing rows; use more devices")
        capacity, old = min(1 << (rows - 1).bit_length(), MOST_TABLE_ROWS), self.records
        self._records = np.empty(capacity, RECORD)
        self._records.view(np.uint8)[: old.nbytes] = old.view(np.uint8)
        cells, core = np.zeros(capacity * 3 // 2, np.uint32), native.core()
        self._index = (
            core.KeyIndex(self._records.view(np.uint8), cells) if core else ReferenceKeyIndex(self._records)
        )
        self._index_bytes = cells.nbytes
        self._index.add(self.rows_of(None))

    def rows_of(self, table_slice: int | None) -> np.ndarray:
        """In increasing order; with None, those of all slices."""
        rows, found = (
            np.empty(self.sizes.sum() if table_slice is None else self.sizes[table_slice], np.int32),
            0,
        )
        for start in range(0, self.used, _SCANNED_ROWS):
            slices = self.records["slice"][start : start + _SCANNED_ROWS]
            own = start + np.flatnonzero(slices != _FREE if table_slice is None else slices == table_slice)
            rows[found : found + len(own)], found = own, found + len(own)
        return rows

    def find(self, keys: Keys, steps: np.ndarray = _NO_STEPS) -> np.ndarray:
        """Each key's row, or -1. Given each slice's step, the keys are distinct, and are counted."""
        rows = np.empty(keys.size, np.int32)
        self._index.find(keys, steps, rows)
        return rows

    def add(self, keys: Keys, steps: np.ndarray) -> np.ndarray:
        """Rows for distinct keys that have none."""
        reused = min(keys.size, len(self._free))
        end = self.used + keys.size - reused
        self.reserve(end)
        rows = np.concatenate([self._free[:reused], np.arange(self.used, end, dtype=np.int32)])
        self._free, self.used = self._free[reused:], end
        self._index.insert(keys, steps, rows)
        self.sizes += np.bincount(keys.slices, minlength=len(self.sizes))
        return rows

    def remove(self, rows: np.ndarray) -> None:
        if len(rows):
            self._index.remove(rows)
            self.sizes -= np.bincount(self._records["slice"][rows], minlength=len(self.sizes))
            self._records["slice"][rows] = _FREE
            self._free = np.concatenate([self._free, rows])

    def frozen(self) -> "IdRows":
        """A copy that can be listed, but not searched."""
        frozen = copy.copy(self)
        frozen._records, frozen.sizes = self.records.view(np.uint8).copy().view(RECORD), self.sizes.copy()
        frozen._index = None
        return frozen
