"""Shuffles a whole log in bounded memory, through a temporary file.

Each row has a place between 0 and 1. Rows are written to the bucket of their place, and each epoch sorts one
bucket at a time by places drawn afresh.
"""

import math
import os
import tempfile
import weakref
from collections.abc import Iterator

import numpy as np

from slotgraph.executor.data.columns import Block, Origin, Ragged
from slotgraph.executor.data.records import Layout, records_of, take_records
from slotgraph.executor.data.tokens import mix
from slotgraph.graph.errors import StorageError

BUCKET_ROWS = 1 << 16
LATENESS = "@lateness"  # a column of the blocks that a spool gives back
_MOST_BUCKETS, _WRITE_BYTES = 1024, 1 << 24
_ROW = np.dtype([("unit", "u8"), ("lateness", "f8"), ("line", "i8"), ("file", "i4"), ("bytes", "i4")])


def chances(units: np.ndarray, *key: int) -> np.ndarray:
    """Returns a uniform number below 1 for each unit, which depends on the unit and the key alone."""
    salt = np.random.SeedSequence([len(key), *key]).generate_state(1, np.uint64)
    return (mix(units + salt) >> np.uint64(11)) / 2.0**53


class Spool:
    """Encoded rows on disk. The rows of one unit, such as copies or a group, stay next to each other.

    A row's place is its lateness, of which the share `spread` is replaced by chance. So a spread of 1 is a
    full shuffle, and 0 keeps the order.
    """

    def __init__(self, expected_rows: float, spread: float, seed: int, layout: Layout | None = None) -> None:
        self.buckets = min(max(math.ceil(expected_rows / BUCKET_ROWS), 1), _MOST_BUCKETS)
        self.size = 0
        self._spread, self._seed, self._layout = spread, seed, layout
        self._file = tempfile.TemporaryFile(prefix="slotgraph-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._prefixes: dict[str, int] = {}
        self._waiting: list[tuple[np.ndarray, np.ndarray]] = []
        self._runs: list[np.ndarray] = []  # for each write, where each bucket's rows and their records start

    def _places(self, rows: np.ndarray, *key: int) -> np.ndarray:
        return (1 - self._spread) * rows["lateness"] + self._spread * chances(rows["unit"], self._seed, *key)

    def add(self, block: Block, units: np.ndarray, lateness: np.ndarray, chosen: np.ndarray) -> None:
        """Adds the rows of a block for which `chosen` is true."""
        self._layout = self._layout or Layout.like(block)
        if not len(numbers := np.flatnonzero(chosen)):
            return
        block = block if len(numbers) == block.size else block.take(numbers)
        records, rows = records_of(self._layout.pack(block)), np.empty(block.size, _ROW)
        origin = (block.origin or Origin.from_line("example ", self.size)).take(np.arange(block.size))
        files = np.array([self._prefixes.setdefault(each, len(self._prefixes)) for each in origin.prefixes])
        rows["unit"], rows["lateness"], rows["bytes"] = units[numbers], lateness[numbers], records.lengths
        rows["file"], rows["line"] = files[origin.files], origin.lines
        self._waiting.append((rows, records.values))
        self.size += block.size
        if sum(values.nbytes for _, values in self._waiting) >= _WRITE_BYTES * math.sqrt(self.buckets / 64):
            self._write()

    def _write(self) -> None:
        rows, values = map(np.concatenate, zip(*self._waiting, strict=True))
        self._waiting.clear()
        buckets = np.minimum(self._places(rows) * self.buckets, self.buckets - 1).astype(np.uint16)
        order = np.argsort(buckets, kind="stable")
        records = take_records(Ragged.from_lengths(values, rows["bytes"]), order)
        edges = np.searchsorted(buckets[order], np.arange(self.buckets + 1))
        start = self._file.tell()
        self._runs.append(np.stack([edges * _ROW.itemsize, rows.nbytes + records.offsets[edges]]) + start)
        try:
            self._file.write(rows[order].data)
            self._file.write(records.values.data)
            self._file.flush()
        except OSError as error:
            raise StorageError(
                f"cannot shuffle the rows through {tempfile.gettempdir()}: {error}. "
                "Set TMPDIR to a folder with room for about as much as the training files"
            ) from None

    def _read(self, bucket: int, part: int) -> np.ndarray:
        spans = [run[part, bucket : bucket + 2].tolist() for run in self._runs]
        data, at = np.empty(sum(stop - start for start, stop in spans), np.uint8), 0
        for start, stop in spans:
            while start < stop:
                count = os.preadv(self._file.fileno(), [data[at : at + stop - start].data], start)
                at, start = at + count, start + count
        return data

    def blocks(self, epoch: int = 0, buckets: range | None = None) -> Iterator[tuple[Block, np.ndarray]]:
        """Yields each bucket's rows in this epoch's order, with whether each row is its unit's first."""
        if self._waiting:
            self._write()
        for bucket in range(self.buckets) if buckets is None else buckets:
            if not len(rows := self._read(bucket, 0).view(_ROW)):
                continue
            assert self._layout
            starts = np.cumsum(rows["bytes"], dtype=np.int64) - rows["bytes"]
            order = np.argsort(self._places(rows, epoch), kind="stable")
            columns, rows = self._layout.columns(self._read(bucket, 1), starts[order]), rows[order]
            origin = Origin(tuple(self._prefixes), np.arange(len(rows)), rows["file"], rows["line"])
            columns[LATENESS] = rows["lateness"][:, None].copy()
            yield Block(columns, len(rows), origin), np.append(True, rows["unit"][1:] != rows["unit"][:-1])
