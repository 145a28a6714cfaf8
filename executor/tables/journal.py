"""Records the rows of one shard that a round of geo training trains, with their values before the round."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from slotgraph.executor.system.pages import grown_memory
from slotgraph.executor.tables.merging import RowList, mark_rows
from slotgraph.executor.tables.storage import copy_rows


class RowJournal:
    """Saves each row's value before a round first trains it. `storages` hold copies of the same shard.

    It reuses two buffers: one for this round, and one for the round before.
    """

    def __init__(self, storages: Sequence[Any]) -> None:
        self._storages, self._width = storages, storages[0].width
        self._marks, self._rows, self._count = np.zeros(0, np.uint8), list[np.ndarray](), 0
        self._values, self._earlier_values = np.empty((2, 0, self._width), np.float32)

    def _in_place(self) -> np.ndarray | None:
        return self._storages[0].in_place() if len(self._storages) == 1 else None

    def note(self, rows: Sequence[np.ndarray]) -> None:
        """Saves the values of rows that a window is about to train, unless this round already has them."""
        if (missing := self._storages[0].capacity // 8 + 1 - len(self._marks)) > 0:
            self._marks = np.append(self._marks, np.zeros(missing, np.uint8))
        self._rows.append(fresh := np.concatenate([mark_rows(self._marks, each) for each in rows]))
        start, self._count = self._count, self._count + len(fresh)
        if self._count > len(self._values):
            memory = np.frombuffer(grown_memory(None, 4 * self._width * 4 * self._count), np.float32)
            earlier, self._values = self._values[:start], memory.reshape(-1, self._width)
            self._values[:start] = earlier
        if (table := self._in_place()) is None:
            self._values[start : self._count] = self._storages[0].read(fresh, 0, self._width)
        else:
            copy_rows(self._values, np.arange(start, self._count, dtype=np.int32), table, fresh)

    def end_round(self) -> RowList:
        """Returns the round's rows and their saved values, which stay valid until the next round ends."""
        rows = np.concatenate([np.empty(0, np.int32), *self._rows])
        self._marks[rows >> 3 if len(rows) < len(self._marks) // 16 else slice(None)] = 0
        self._values, self._earlier_values = self._earlier_values, self._values
        self._rows, self._count = [], 0
        return RowList.of(rows, self._earlier_values)

    @contextlib.contextmanager
    def opened(self, *lists: RowList) -> Iterator[tuple[np.ndarray, list[RowList]]]:
        """Yields a writable array that holds the lists' rows, and the lists renumbered to index it.

        If the array is a copy, its rows are written back on exit.
        """
        if (table := self._in_place()) is not None:
            yield table, list(lists)
            return
        rows = np.unique(np.concatenate([each.rows for each in lists]))
        table = self._storages[0].read(rows, 0, self._width).copy()
        yield table, [each._replace(rows=np.searchsorted(rows, each.rows).astype(np.int32)) for each in lists]
        for storage in self._storages:
            storage.write(rows, table)
