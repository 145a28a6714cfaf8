"""The id map of a growing group on one device: a record for each row, and an index over their keys."""

import copy
from typing import Any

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
FREE = 2**16 - 1  # the `slice` value that marks an unused row
_SCANNED_ROWS = 1 << 20


class ReferenceKeyIndex:
    """A hash index from keys to rows. It is the reference for the native core's key_index.h."""

    def __init__(self, records: np.ndarray) -> None:
        self._records = records
        self._rows: dict[tuple[int, int], int] = {}

    def _keys(self, rows: np.ndarray) -> list[tuple[int, int]]:
        return self._records[rows][["slice", "id"]].tolist()

    def find(self, keys: Keys, rows: np.ndarray) -> None:
        pairs = zip(keys.slices.tolist(), keys.ids.tolist(), strict=True)
        rows[:] = [self._rows.get(pair, -1) for pair in pairs]

    def add(self, rows: np.ndarray) -> None:
        self._rows.update(zip(self._keys(rows), rows.tolist(), strict=True))

    def remove(self, rows: np.ndarray) -> None:
        for key in self._keys(rows):
            del self._rows[key]


class IdRows:
    """Assigns rows to keys. No result depends on which row a key gets.

    A key costs 24 bytes of record, and 6 to 12 bytes of index.
    """

    def __init__(self, slices: int) -> None:
        self.sizes = np.zeros(slices, np.int64)
        # How many rows were ever assigned, and how many of them are free.
        self._extent = np.zeros(2, np.int64)
        self._free = np.zeros(0, np.int32)  # a stack, with the lowest row on top
        self._records = np.zeros(0, RECORD)
        self.reserve(1024)

    @property
    def used(self) -> int:
        """The number of rows that were ever assigned. All later rows are unused."""
        return int(self._extent[0])

    @property
    def native_fields(self) -> tuple[Any, ...]:
        """The index and the arrays that the native core changes when it admits keys."""
        return self._index, self._free, self._extent, self.sizes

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
        free, self._free = self._free[: self._extent[1]], np.empty(capacity, np.int32)
        self._records, self._free[: len(free)] = np.empty(capacity, RECORD), free
        self._records.view(np.uint8)[: old.nbytes] = old.view(np.uint8)
        cells, core = np.zeros(capacity * 3 // 2, np.uint32), native.core()
        as_bytes = self._records.view(np.uint8)
        self._index = core.KeyIndex(as_bytes, cells) if core else ReferenceKeyIndex(self._records)
        self._index_bytes = cells.nbytes
        self._index.add(self.rows_of(None))

    def rows_of(self, table_slice: int | None) -> np.ndarray:
        """Returns a slice's rows in increasing order or, with None, the rows of all slices."""
        size = self.sizes.sum() if table_slice is None else self.sizes[table_slice]
        rows, found = np.empty(size, np.int32), 0
        for start in range(0, self.used, _SCANNED_ROWS):
            slices = self.records["slice"][start : start + _SCANNED_ROWS]
            own = start + np.flatnonzero(slices != FREE if table_slice is None else slices == table_slice)
            rows[found : found + len(own)], found = own, found + len(own)
        return rows

    def find(self, keys: Keys) -> np.ndarray:
        """Returns each key's row, or -1 if it has none."""
        self._index.find(keys, rows := np.empty(keys.size, np.int32))
        return rows

    def add(self, keys: Keys, steps: np.ndarray) -> np.ndarray:
        """Assigns rows to distinct new keys, and returns them. `steps` has each slice's current step."""
        used, free = self._extent.tolist()
        reused = min(keys.size, free)
        end = used + keys.size - reused
        self.reserve(end)
        rows = np.concatenate([self._free[free - reused : free][::-1], np.arange(used, end, dtype=np.int32)])
        self._extent[:] = end, free - reused
        fields = (keys.ids, keys.shows, keys.clicks, steps[keys.slices], keys.slices, 0)
        for name, values in zip(RECORD.names or (), fields, strict=True):
            self._records[name][rows] = values
        self._enter(rows)
        return rows

    def _enter(self, rows: np.ndarray) -> None:
        self._index.add(rows)
        self.sizes += np.bincount(self._records["slice"][rows], minlength=len(self.sizes))

    def _set_free(self, rows: np.ndarray) -> None:
        self._free[: len(rows)], self._extent[1] = np.sort(rows)[::-1], len(rows)

    def remove(self, rows: np.ndarray) -> None:
        if len(rows):
            self._index.remove(rows)
            self.sizes -= np.bincount(self._records["slice"][rows], minlength=len(self.sizes))
            self._records["slice"][rows] = FREE
            self._set_free(np.concatenate([self._free[: self._extent[1]], rows]))

    def restore(self, rows: np.ndarray, records: np.ndarray) -> None:
        """Restores each row to the first of the records that are listed for it, which may mark it as free."""
        rows, firsts = np.unique(rows, return_index=True)
        self.remove(rows[self._records["slice"][rows] != FREE])
        self._records[rows] = records[firsts]
        self._enter(live := rows[self._records["slice"][rows] != FREE])
        self._set_free(np.setdiff1d(self._free[: self._extent[1]], live))

    def frozen(self) -> "IdRows":
        """Returns a snapshot whose records can be listed. It has no index, so it cannot be searched."""
        frozen = copy.copy(self)
        frozen._records, frozen.sizes = self.records.view(np.uint8).copy().view(RECORD), self.sizes.copy()
        frozen._index, frozen._extent = None, self._extent.copy()
        return frozen
