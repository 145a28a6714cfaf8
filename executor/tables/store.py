"""State as rows that can be read a block at a time, and the device arrays that groups of tables live in."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import jax
import numpy as np

from slotgraph.executor.lowering.kernels import choose_kernels
from slotgraph.graph.initializers import Draw, Initializer
from slotgraph.graph.plans.layout import Place, TableGroup
from slotgraph.graph.randomness import stream_key

BLOCK_BYTES = 16 << 20
_DRAW_VALUES = 1 << 15  # few enough for the random numbers' many passes to stay in the cache


class Rows(Protocol):
    """A logical piece of state, wherever it is now."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> str: ...

    def read(self, start: int, stop: int) -> np.ndarray:
        """These rows, as [rows, width]. The result may be a view, which the caller leaves as it is."""


def row_count(shape: tuple[int, ...]) -> int:
    return math.prod(shape[:1])


def row_blocks(shape: tuple[int, ...], block_bytes: int | None = None) -> Iterator[tuple[int, int]]:
    step = max(1, (block_bytes or BLOCK_BYTES) // (4 * math.prod(shape[1:])))
    return ((start, min(start + step, row_count(shape))) for start in range(0, row_count(shape), step))


def read_all(rows: Rows) -> np.ndarray:
    """A copy of the whole value, in its own shape."""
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
        values = np.empty((stop - start, math.prod(self.shape[1:])), self.dtype)
        for first, last in row_blocks(values.shape, 4 * _DRAW_VALUES):
            draw = Draw(
                stream_key(self.seed, self.name),
                self.shape,
                np.arange(start + first, start + last, dtype=np.uint64),
            )
            values[first:last] = self.initializer.sample(draw)
        return values


@dataclass
class ArrayRows:
    """State in an array of its own, on the host or on the device."""

    array: np.ndarray | jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> str:
        return self.array.dtype.name

    def read(self, start: int, stop: int) -> np.ndarray:
        return np.asarray(self.array).reshape(row_count(self.shape), -1)[start:stop]


@partial(jax.jit, donate_argnums=0)
def _write_block(array: jax.Array, block: jax.Array, first_row: int) -> jax.Array:
    return jax.lax.dynamic_update_slice(array, block, (first_row, 0))


@partial(jax.jit, static_argnums=2)
def _read_block(array: jax.Array, first_row: int, rows: int) -> jax.Array:
    return jax.lax.dynamic_slice(array, (first_row, 0), (rows, array.shape[1]))


class RowStore:
    """The array of one group. It is filled and read in blocks of one size, so each takes one compilation."""

    def __init__(self, group: TableGroup, sources: Mapping[str, Rows]) -> None:
        self.group = group
        self._block_rows = next(row_blocks(group.shape))[1]
        self.array = choose_kernels().reserve(group.shape)
        for first, _ in self._blocks(0, group.shape[0]):
            block = np.empty((self._block_rows, group.shape[1]), np.float32)
            for name, place in group.places.items():
                start, stop = (
                    max(first, place.first_row),
                    min(first + len(block), place.first_row + place.rows),
                )
                if start < stop:
                    values = sources[name].read(start - place.first_row, stop - place.first_row)
                    block[start - first : stop - first, place.column : place.column + place.width] = values
            # Waiting keeps one block in memory, not all that are queued.
            self.array = _write_block(self.array, block, first).block_until_ready()

    def _blocks(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Each block's first row, moved back where it would pass the end, and the first row wanted of it."""
        for wanted in range(start, stop, self._block_rows):
            yield min(wanted, self.group.shape[0] - self._block_rows), wanted

    def read(self, start: int, stop: int, columns: slice) -> np.ndarray:
        pieces = [
            np.asarray(_read_block(self.array, first, self._block_rows))[
                wanted - first : stop - first, columns
            ]
            for first, wanted in self._blocks(start, stop)
        ]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


@dataclass(frozen=True)
class ResidentRows:
    """A table, or optimizer state, in its place in a store."""

    store: RowStore
    place: Place
    dtype: str = "float32"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.place.rows, self.place.width

    def read(self, start: int, stop: int) -> np.ndarray:
        first, column = self.place.first_row, self.place.column
        return self.store.read(first + start, first + stop, slice(column, column + self.place.width))
