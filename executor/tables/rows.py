"""State in its logical form, as rows that can be read a block at a time, wherever they are stored."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from slotgraph.graph.initializers import Draw, Initializer
from slotgraph.graph.randomness import stream_key

BLOCK_BYTES = 16 << 20
_DRAW_VALUES = 1 << 15  # few enough to stay in the cache during the random generator's many passes


class Rows(Protocol):
    """A named piece of state that can be read by ranges of rows, wherever it is stored."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> str: ...

    def read(self, start: int, stop: int) -> np.ndarray:
        """Returns these rows as [rows, width]. The result may be a view, so the caller must not change it."""


def row_count(shape: tuple[int, ...]) -> int:
    return math.prod(shape[:1])


def row_blocks(shape: tuple[int, ...], block_bytes: int | None = None) -> Iterator[tuple[int, int]]:
    step = max(1, (block_bytes or BLOCK_BYTES) // (4 * math.prod(shape[1:])))
    return ((start, min(start + step, row_count(shape))) for start in range(0, row_count(shape), step))


def read_all(rows: Rows) -> np.ndarray:
    """Returns a copy of the whole value, in its own shape."""
    whole = np.empty((row_count(rows.shape), math.prod(rows.shape[1:])), rows.dtype)
    for start, stop in row_blocks(rows.shape):
        whole[start:stop] = rows.read(start, stop)
    return whole.reshape(rows.shape)


@dataclass(frozen=True)
class InitialRows:
    """State that a startup program has initialised. Its values are drawn when they are first needed."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    initializer: Initializer
    seed: int

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.take(np.arange(start, stop))

    def take(self, rows: np.ndarray) -> np.ndarray:
        values = np.empty((len(rows), math.prod(self.shape[1:])), self.dtype)
        key = stream_key(self.seed, self.name)
        for first, last in row_blocks(values.shape, 4 * _DRAW_VALUES):
            values[first:last] = self.initializer.sample(
                Draw(key, self.shape, rows[first:last].astype(np.uint64))
            )
        return values


@dataclass
class ArrayRows:
    """State in an array of its own, on the host or on the device."""

    array: Any  # NumPy's or JAX's

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> str:
        return self.array.dtype.name

    def read(self, start: int, stop: int) -> np.ndarray:
        return np.asarray(self.array).reshape(row_count(self.shape), math.prod(self.shape[1:]))[start:stop]
