"""Examples in columns: the one form in which every source hands data to the executor."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np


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


@dataclass(frozen=True)
class Block:
    """Consecutive examples. Every array is C-contiguous and in native byte order."""

    columns: Mapping[str, Column]
    size: int

    def where(self, row: int) -> str:
        """Where an example came from, for error messages."""
        return f"example {row}"


@dataclass(frozen=True)
class Batch:
    """A range of a block. Batches of one block share it, so cutting one costs nothing per slot."""

    block: Block
    start: int
    stop: int
    cursor: Any = None  # plain JSON data: where the pass goes on after this batch

    @property
    def size(self) -> int:
        return self.stop - self.start

    def column(self, name: str) -> Column:
        return slice_column(self.block.columns[name], self.start, self.stop)


class BatchSource(Protocol):
    """What the executor needs from a dataset or a loader."""

    @property
    def batch_size(self) -> int | None:
        """The size of every batch but the last, or None if sizes vary."""

    def batches(self, cursor: Any = None) -> Generator[Batch, None, None]:
        """One pass, from its start or from a batch's cursor. Closing it releases all that it holds."""
