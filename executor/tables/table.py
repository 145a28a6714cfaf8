"""A table as users see it: rows by id, and statistics."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from slotgraph.executor.data.python.feeds import to_column
from slotgraph.executor.tables.bookkeeping import IDS
from slotgraph.executor.tables.growing import ADMITTED, EVICTED
from slotgraph.executor.tables.keys import Keys
from slotgraph.executor.tables.loading import put
from slotgraph.executor.tables.rows import read_all, row_blocks
from slotgraph.executor.tables.store import ResidentRows, assembled
from slotgraph.graph.errors import DataError, ProgramError
from slotgraph.graph.types import BATCH, Declared, TensorType


class TableStats(NamedTuple):
    """A table's size, and its admission and cache statistics.

    Bytes include all that shares its rows: its optimizer state, and tables that are read with the same ids.
    """

    rows: int
    bytes: int  # including the id map
    device_bytes: int  # the size, on each device, of the array that holds it and the rest of its group
    admitted: int  # by training, since the table was initialised
    evicted: int  # to make room, or by shrink
    waiting: int  # counted, but not yet admitted
    hit_rate: float  # of a batch's distinct ids, the share whose rows were already on the device


class Table:
    """A handle on one table of a scope. It stays valid wherever the table moves."""

    def __init__(
        self, name: str, resident: Callable[[], ResidentRows], begin_change: Callable[[str], bool]
    ) -> None:
        self.name, self._resident, self._begin_change = name, resident, begin_change

    def _checked(self, ids: Any, rows: ResidentRows) -> np.ndarray:
        given = np.asarray(to_column(ids, Declared("ids", TensorType((BATCH,), "int64"))))
        unsigned = given.view(np.uint64)
        if not rows.store.ids and unsigned.max(initial=0) >= rows.shape[0]:
            raise DataError(
                f"id {given[unsigned.argmax()]} is outside the table {self.name!r}, "
                f"whose ids are 0 to {rows.shape[0] - 1}"
            )
        return unsigned

    def ids(self) -> np.ndarray:
        """Returns the ids that have a row, in increasing order, as uint64."""
        rows = self._resident()
        if not rows.store.ids:
            return np.arange(rows.shape[0], dtype=np.uint64)
        return np.sort(read_all(ResidentRows(rows.store, self.name, IDS)))

    def _by_id(self, ids: Any, *, counts: bool) -> np.ndarray:
        rows = self._resident()
        ids = self._checked(ids, rows)
        values = np.empty((len(ids), 2 if counts else rows.shape[1]), np.float32)
        for start, stop in row_blocks(values.shape):
            answers = rows.store.ask("ids", name=self.name, ids=ids[start:stop], counts=counts)
            values[start:stop] = assembled(answers, stop - start)
        return values

    def read(self, ids: Any) -> np.ndarray:
        """Returns each id's embedding, or zeros for an id that has no row."""
        return self._by_id(ids, counts=False)

    def holds(self, ids: Any) -> np.ndarray:
        """Returns whether each id has a row."""
        rows = self._resident()
        ids = self._checked(ids, rows)
        held = np.full(len(ids), rows.store.ids is None)
        for start, stop in row_blocks((len(ids), 2)) if rows.store.ids else ():
            for answer in rows.store.ask("ids", name=self.name, ids=ids[start:stop], counts=True):
                held[start + answer["places"]] = True
        return held

    def counts(self, ids: Any) -> np.ndarray:
        """Returns each id's shows and clicks, as two columns. Every `shrink` decays them."""
        if not self._resident().store.ids:
            raise ProgramError(f"{self.name!r} has a fixed size, and only sparse_embedding counts its ids")
        return self._by_id(ids, counts=True)

    def write(self, ids: Any, vectors: Any) -> None:
        """Sets these ids' embeddings, and keeps their optimizer state. A growing table adds new ids."""
        rows = self._resident()
        ids, group = self._checked(ids, rows), rows.store.group
        vectors = np.asarray(to_column(vectors, Declared(self.name, TensorType((BATCH, rows.shape[1])))))
        if len(vectors) != len(ids):
            raise DataError(f"there are {len(ids):,} ids for {self.name!r}, but {len(vectors):,} vectors")
        if not np.isfinite(vectors).all():
            raise DataError(f"the vectors for {self.name!r} hold a NaN or an infinity")
        ordered = np.sort(ids)
        repeated = ordered[1:][ordered[1:] == ordered[:-1]]
        if len(repeated):
            raise DataError(f"id {repeated[0]} is given twice for {self.name!r}")
        if not self._begin_change("writing a table's rows"):
            return
        most = group.growing and group.growing.retention.max_rows
        if most and (total := len(np.union1d(ordered, self.ids()))) > most:
            raise DataError(f"{self.name!r} would have {total:,} rows, but its max_rows is {most:,}")
        for start, stop in row_blocks((len(ids), group.width)):
            keys = Keys.of(rows.place.table_slice, ids[start:stop])
            put(rows.store, keys, {self.name: vectors[start:stop]})

    def stats(self) -> TableStats:
        rows = self._resident()
        store, table_slice, row_bytes = rows.store, rows.place.table_slice, 4 * rows.store.group.words
        usage = store.ask("usage", table_slice=table_slice)
        lookups, misses = np.sum([each["lookups"] for each in usage], 0).tolist()
        return TableStats(
            rows=rows.shape[0],
            bytes=rows.shape[0] * row_bytes + sum(each["id_bytes"] for each in usage),
            device_bytes=usage[0]["device_bytes"],
            admitted=int(store.ids.history[table_slice, ADMITTED]) if store.ids else 0,
            evicted=int(store.ids.history[table_slice, EVICTED]) if store.ids else 0,
            waiting=int(store.ids.sizes[:, 1, table_slice].sum()) if store.ids else 0,
            hit_rate=1 - misses / lookups if lookups else 1.0,
        )
