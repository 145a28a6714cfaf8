"""Holds examples in columns, the one form in which every source hands data to the executor."""

from collections.abc import Callable, Container, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from zlib_ng import zlib_ng

from slotgraph.executor.system.pages import passing_array
from slotgraph.graph.errors import DataError
from slotgraph.graph.types import TensorType


class Slot(Protocol):
    """What the feed needs to know of a program's input variable."""

    @property
    def name(self) -> str: ...

    @property
    def type(self) -> TensorType: ...


@dataclass(frozen=True)
class Ragged:
    """A variable-length column: example i holds `values[offsets[i]:offsets[i + 1]]`.

    `offsets` is int64, starts at 0 and ends at `len(values)`.
    """

    values: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_lengths(cls, values: np.ndarray, lengths: Sequence[int] | np.ndarray) -> "Ragged":
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        return cls(values, offsets)

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def tolist(self) -> list[list[Any]]:
        return [self.values[a:b].tolist() for a, b in zip(self.offsets, self.offsets[1:], strict=False)]


Column: TypeAlias = np.ndarray | Ragged


def slice_column(column: Column, start: int, stop: int) -> Column:
    if isinstance(column, Ragged):
        offsets = column.offsets[start : stop + 1]
        return Ragged(column.values[offsets[0] : offsets[-1]], offsets - offsets[0])
    return column[start:stop]


def range_indices(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns `range(start, start + length)` for each pair, concatenated."""
    if np.all(lengths == 1):
        return starts
    lengths = lengths.astype(np.int64, copy=False)
    indices = np.repeat(starts - np.cumsum(lengths) + lengths, lengths)
    indices += np.arange(len(indices))
    return indices


def take_column(column: Column, rows: np.ndarray) -> Column:
    if isinstance(column, Ragged):
        starts = column.offsets[rows]
        lengths = column.offsets[rows + 1] - starts
        return Ragged.from_lengths(column.values.take(range_indices(starts, lengths), axis=0), lengths)
    return column.take(rows, axis=0)


def values_of(column: Column) -> np.ndarray:
    return column.values if isinstance(column, Ragged) else column


def same_signedness(name: str, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """Gives int64 and uint64 arrays one type. NumPy would concatenate them as float64, which rounds ids."""
    if {array.dtype.kind for array in arrays} != {"i", "u"}:
        return arrays
    if all(array.min(initial=0) >= 0 for array in arrays):
        return [array.view(np.uint64) for array in arrays]
    if all(array.max(initial=0) < 2**63 for array in arrays):
        return [array.view(np.int64) for array in arrays]
    raise DataError(f"{name!r} holds both negative numbers and ids of 2**63 or more; no 64-bit type fits")


def concat_columns(name: str, columns: Sequence[Column]) -> Column:
    parts = same_signedness(name, [values_of(column) for column in columns])
    dtype, room = np.result_type(*{part.dtype for part in parts}), None
    if dtype.kind in "biuf":
        room = passing_array(sum(part.size for part in parts), dtype).reshape(
            sum(map(len, parts)), *parts[0].shape[1:]
        )
    values = np.concatenate(parts, out=room)
    lengths = [column.lengths for column in columns if isinstance(column, Ragged)]
    return Ragged.from_lengths(values, np.concatenate(lengths)) if lengths else values


@dataclass(frozen=True)
class Origin:
    """The file and line of each example, stored as runs of consecutive lines to take little memory.

    Run i starts at example `rows[i]`, which is line `lines[i]` of `prefixes[files[i]]`, such as "a.csv:".
    """

    prefixes: tuple[str, ...]
    rows: np.ndarray
    files: np.ndarray
    lines: np.ndarray

    @classmethod
    def from_line(cls, prefix: str, line: int) -> "Origin":
        """Returns the origin of any number of examples on consecutive lines, starting at `line`."""
        return cls((prefix,), np.zeros(1, np.int64), np.zeros(1, np.int32), np.array([line]))

    @classmethod
    def of_lines(cls, prefix: str, lines: np.ndarray) -> "Origin":
        unbroken = len(lines) and lines[-1] - lines[0] == len(lines) - 1  # line numbers only rise
        rows = np.zeros(1, np.int64) if unbroken else np.flatnonzero(np.diff(lines, prepend=lines[:1]) != 1)
        return cls((prefix,), rows, np.zeros(len(rows), np.int32), lines[rows])

    @classmethod
    def concat(cls, origins: Sequence["Origin"], sizes: Sequence[int]) -> "Origin":
        numbers: dict[str, int] = {}
        rows, files, start = [], [], 0
        for origin, size in zip(origins, sizes, strict=True):
            renumbered = [numbers.setdefault(prefix, len(numbers)) for prefix in origin.prefixes]
            files.append(np.array(renumbered, np.int32)[origin.files])
            rows.append(origin.rows + start)
            start += size
        starts, own, lines = map(np.concatenate, (rows, files, [origin.lines for origin in origins]))
        breaks = np.ones(len(starts), bool)
        breaks[1:] = (own[1:] != own[:-1]) | (np.diff(lines) != np.diff(starts))
        return cls(tuple(numbers), starts[breaks], own[breaks], lines[breaks])

    def _runs(self, rows: np.ndarray, start_at: np.ndarray) -> "Origin":
        runs = np.searchsorted(self.rows, rows, side="right") - 1
        return Origin(self.prefixes, start_at, self.files[runs], self.lines[runs] + rows - self.rows[runs])

    def take(self, rows: np.ndarray) -> "Origin":
        return self._runs(rows, np.arange(len(rows)))

    def slice(self, start: int, stop: int) -> "Origin":
        rows = np.append(start, self.rows[(self.rows > start) & (self.rows < stop)])[: stop - start]
        return self._runs(rows, rows - start)

    def line(self, row: int) -> int:
        return int(self.take(np.array([row])).lines[0])

    def where(self, row: int) -> str:
        one = self.take(np.array([row]))
        return f"{self.prefixes[one.files[0]]}{one.lines[0]}"


@dataclass(frozen=True)
class Block:
    """Consecutive examples. Every array is C-contiguous and in native byte order."""

    columns: Mapping[str, Column]
    size: int
    origin: Origin | None = None

    def where(self, row: int) -> str:
        """Returns the file and line of an example, for error messages."""
        return self.origin.where(row) if self.origin else f"example {row}"

    @property
    def nbytes(self) -> int:
        offsets = sum(column.offsets.nbytes for column in self.columns.values() if isinstance(column, Ragged))
        return offsets + sum(values_of(column).nbytes for column in self.columns.values())

    def slice(self, start: int, stop: int) -> "Block":
        stop = min(stop, self.size)
        if (start, stop) == (0, self.size):
            return self
        columns = {name: slice_column(column, start, stop) for name, column in self.columns.items()}
        return Block(columns, stop - start, self.origin and self.origin.slice(start, stop))

    def take(self, rows: np.ndarray) -> "Block":
        rows = np.asarray(rows, np.int64)
        columns = {name: take_column(column, rows) for name, column in self.columns.items()}
        return Block(columns, len(rows), self.origin and self.origin.take(rows))

    def without(self, names: Container[str]) -> "Block":
        return Block(
            {name: each for name, each in self.columns.items() if name not in names}, self.size, self.origin
        )

    @staticmethod
    def concat(blocks: Sequence["Block"]) -> "Block":
        """Concatenates one or more blocks with the same columns."""
        if len(blocks) == 1:
            return blocks[0]
        sizes = [block.size for block in blocks]
        origins = [block.origin for block in blocks if block.origin]
        names = blocks[0].columns
        columns = {name: concat_columns(name, [block.columns[name] for block in blocks]) for name in names}
        origin = Origin.concat(origins, sizes) if len(origins) == len(blocks) else None
        return Block(columns, sum(sizes), origin)


def check_scores(outputs: Mapping[str, Any], where: Callable[[int], str]) -> None:
    """Raises a DataError for the first example whose score is not finite."""
    for name, values in outputs.items():
        if isinstance(values, np.ndarray) and values.ndim and not np.isfinite(values).all():
            row = int(np.argwhere(~np.isfinite(values))[0, 0])
            raise DataError(
                f"{where(row)}: the score for {name!r} is not finite; the example's values are too large"
            )


def checksum_of(block: Block) -> int:
    checksum = 0
    for column in block.columns.values():
        if values_of(column).dtype.kind in "biuf":
            for array in (column.values, column.offsets) if isinstance(column, Ragged) else (column,):
                checksum = zlib_ng.crc32(np.ascontiguousarray(array).data, checksum)
    return checksum


class Share(NamedTuple):
    """How a batch is divided among the workers of a job."""

    start: int  # the range of the batch that this worker takes
    stop: int
    sizes: tuple[int, ...]  # the number of examples that each worker takes


@dataclass(frozen=True, eq=False)
class Batch(Mapping[str, Column]):
    """A range of a block. Batches of one block share it, so cutting one costs nothing per slot.

    It also reads as a dict of columns.
    """

    block: Block
    start: int
    stop: int
    cursor: Any = None  # JSON data that says where to resume the pass after this batch
    share: Share | None = None

    @property
    def size(self) -> int:
        return self.stop - self.start

    def own_share(self) -> "Batch":
        """Returns the batch without the examples that other workers take."""
        assert self.share
        start, stop, sizes = self.share
        return Batch(
            self.block, self.start + start, self.start + stop, self.cursor, Share(0, stop - start, sizes)
        )

    def column(self, name: str) -> Column:
        return slice_column(self.block.columns[name], self.start, self.stop)

    def __getitem__(self, name: str) -> Column:
        return self.column(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.block.columns)

    def __len__(self) -> int:
        return len(self.block.columns)


class BatchSource(Protocol):
    """What the executor needs from a dataset or a loader."""

    @property
    def batch_size(self) -> int | None:
        """Returns the size of every batch but the last, or None if sizes vary."""

    def batches(self, cursor: Any = None) -> Generator[Batch, None, None]:
        """Yields one pass, from its start or from a batch's cursor. Closing it releases its resources."""

    def fingerprint(self) -> dict[str, Any]:
        """Returns JSON data that identifies what a pass reads.

        A cursor is valid only while this is unchanged.
        """
