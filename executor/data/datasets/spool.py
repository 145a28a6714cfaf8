"""Shuffles or sorts a whole log in bounded memory, through a temporary file.

Rows are written in runs, each in the order of its buckets. A bucket is then read from all the runs, and put
in order in memory.
"""

import math
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import filterfalse

import numpy as np

from slotgraph.executor.data.columns import Block, Origin, Ragged
from slotgraph.executor.data.records import Layout, records_of, take_records
from slotgraph.executor.data.tokens import mix
from slotgraph.executor.system.pages import passing_array
from slotgraph.graph.errors import StorageError

BUCKET_ROWS = 1 << 16
LATENESS = "@lateness"  # a column of the blocks that a spool gives back
_MOST_BUCKETS, _WRITE_BYTES, _MARK_ROWS = 1024, 1 << 24, 1024
_ROW = np.dtype([("unit", "u8"), ("lateness", "f8"), ("line", "i8"), ("file", "i4"), ("bytes", "i4")])


def chances(units: np.ndarray, *key: int) -> np.ndarray:
    """Returns a uniform number below 1 for each unit, which depends on the unit and the key alone."""
    salt = np.random.SeedSequence([len(key), *key]).generate_state(1, np.uint64)
    return (mix(units + salt) >> np.uint64(11)) / 2.0**53


def _with_lateness(block: Block, lateness: np.ndarray) -> Block:
    return replace(block, columns={**block.columns, LATENESS: lateness[:, None].copy()})


def _stable_order(places: np.ndarray) -> np.ndarray:
    """Sorts stably. NumPy's unstable sort is vectorised, so two of those are several times quicker."""
    order = np.argsort(places)
    ranks = np.append(0, np.cumsum((ordered := places[order])[1:] != ordered[:-1]))
    return np.sort(ranks << 32 | order) & (2**32 - 1)


class _Runs:
    """Encoded rows on disk, each with a unit and a lateness."""

    def __init__(self, layout: Layout | None, write_bytes: float) -> None:
        self.size, self._layout, self._write_bytes = 0, layout, write_bytes
        self._file = tempfile.TemporaryFile(prefix="slotgraph-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._prefixes: dict[str, int] = {}
        self._waiting: list[tuple[np.ndarray, np.ndarray]] = []
        self._runs: list[np.ndarray] = []  # for each, where each bucket's rows and their records start

    def _add(self, block: Block, units: np.ndarray, lateness: np.ndarray) -> None:
        self._layout = self._layout or Layout.like(block)
        records, rows = records_of(self._layout.pack(block)), np.empty(block.size, _ROW)
        origin = (block.origin or Origin.from_line("example ", self.size)).take(np.arange(block.size))
        files = np.array([self._prefixes.setdefault(each, len(self._prefixes)) for each in origin.prefixes])
        rows["unit"], rows["lateness"], rows["bytes"] = units, lateness, records.lengths
        rows["file"], rows["line"] = files[origin.files], origin.lines
        self._waiting.append((rows, records.values))
        self.size += block.size
        if sum(values.nbytes for _, values in self._waiting) >= self._write_bytes:
            self._write()

    def _arranged(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the order in which a run's rows are written, and where each bucket starts in it."""
        raise NotImplementedError

    def _write(self) -> None:
        if not self._waiting:
            return
        rows, values = map(np.concatenate, zip(*self._waiting, strict=True))
        self._waiting.clear()
        order, edges = self._arranged(rows)
        records = take_records(Ragged.from_lengths(values, rows["bytes"]), order)
        start = self._file.tell()
        self._runs.append(np.stack([edges * _ROW.itemsize, rows.nbytes + records.offsets[edges]]) + start)
        try:
            self._file.write(rows.take(order).data)
            self._file.write(records.values.data)
            self._file.flush()
        except OSError as error:
            raise StorageError(
                f"cannot arrange the rows through {tempfile.gettempdir()}: {error}. "
                "Set TMPDIR to a folder with room for about as much as the training files"
            ) from None

    def _read(self, spans: Sequence[Sequence[int]]) -> np.ndarray:
        data, at = passing_array(sum(stop - start for start, stop in spans), np.uint8), 0
        for start, stop in spans:
            while start < stop:
                count = os.preadv(self._file.fileno(), [data[at : at + stop - start].data], start)
                at, start = at + count, start + count
        return data

    def _bucket(self, bucket: int, places: Callable[[np.ndarray], np.ndarray]) -> tuple[Block, np.ndarray]:
        """Returns a bucket's block in the order of its rows' places, with their units and lateness."""
        assert self._layout
        rows, data = (
            self._read([run[part, bucket : bucket + 2].tolist() for run in self._runs]) for part in (0, 1)
        )
        rows = rows.view(_ROW)
        starts = np.cumsum(rows["bytes"], dtype=np.int64) - rows["bytes"]
        order = _stable_order(places(rows))
        columns, rows = self._layout.columns(data, starts[order]), rows.take(order)
        origin = Origin(tuple(self._prefixes), np.arange(len(rows)), rows["file"], rows["line"])
        return Block(columns, len(rows), origin), rows

    def _is_empty(self, bucket: int) -> bool:
        return all(run[0, bucket] == run[0, bucket + 1] for run in self._runs)


class Spool(_Runs):
    """Shuffles rows. Those of one unit, such as copies or a group, stay next to each other.

    A row's place is its lateness, from 0 to 1, of which the share `spread` is replaced by chance. So a spread
    of 1 is a full shuffle, and 0 keeps the order. Each epoch draws the places within a bucket afresh.
    """

    def __init__(self, expected_rows: float, spread: float, seed: int, layout: Layout | None = None) -> None:
        self.buckets = min(max(math.ceil(expected_rows / BUCKET_ROWS), 1), _MOST_BUCKETS)
        super().__init__(layout, _WRITE_BYTES * math.sqrt(self.buckets / 64))
        self._spread, self._seed = spread, seed

    def _places(self, rows: np.ndarray, *key: int) -> np.ndarray:
        return (1 - self._spread) * rows["lateness"] + self._spread * chances(rows["unit"], self._seed, *key)

    def add(self, block: Block, units: np.ndarray, lateness: np.ndarray, chosen: np.ndarray) -> Block | None:
        """Adds the rows of a block for which `chosen` is true, and returns any, with their lateness."""
        if not len(numbers := np.flatnonzero(chosen)):
            return None
        block = block if len(numbers) == block.size else block.take(numbers)
        self._add(block, units[numbers], lateness[numbers])
        return _with_lateness(block, lateness[numbers])

    def _arranged(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        buckets = np.minimum(self._places(rows) * self.buckets, self.buckets - 1).astype(np.uint16)
        order = np.argsort(buckets, kind="stable")
        return order, np.searchsorted(buckets[order], np.arange(self.buckets + 1))

    def blocks(self, epoch: int = 0, buckets: range | None = None) -> Iterator[tuple[Block, np.ndarray]]:
        """Yields each bucket's rows in this epoch's order, with whether each row is its unit's first."""
        self._write()
        for bucket in filterfalse(self._is_empty, range(self.buckets) if buckets is None else buckets):
            block, rows = self._bucket(bucket, lambda rows: self._places(rows, epoch))
            yield (
                _with_lateness(block, rows["lateness"]),
                np.append(True, rows["unit"][1:] != rows["unit"][:-1]),
            )


class SortedRows(_Runs):
    """Sorts blocks' rows by a number. Those with equal numbers keep their order, and share a block."""

    def __init__(self, blocks: Iterable[Block], key: Callable[[Block], np.ndarray]) -> None:
        super().__init__(None, _WRITE_BYTES)
        self._marks: list[np.ndarray] = []  # evenly spaced keys of each run
        for block in (each for each in blocks if each.size):
            self._add(block, np.zeros(block.size, np.uint64), key(block))
        self._write()
        marks = np.sort(np.concatenate([[], *self._marks]))
        step = max(BUCKET_ROWS // _MARK_ROWS, len(marks) // (8 * _MOST_BUCKETS), 1)
        bounds = np.unique(marks[step::step])
        self._buckets = len(bounds) + 1
        self._runs = [self._cut(run, bounds) for run in self._runs]

    def _arranged(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(rows["lateness"], kind="stable")
        self._marks.append(rows["lateness"][order[::_MARK_ROWS]])
        return order, np.array([0, len(rows)])

    def _cut(self, run: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        rows = self._read([run[0].tolist()]).view(_ROW)
        edges = np.concatenate([[0], rows["lateness"].searchsorted(bounds), [len(rows)]])
        offsets = np.append(0, np.cumsum(rows["bytes"], dtype=np.int64))
        return np.stack([edges * _ROW.itemsize, offsets[edges]]) + run[:, :1]

    def __iter__(self) -> Iterator[Block]:
        for bucket in filterfalse(self._is_empty, range(self._buckets)):
            yield self._bucket(bucket, lambda rows: rows["lateness"])[0]
