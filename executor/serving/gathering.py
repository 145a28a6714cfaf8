"""Gathers a request's columns into the dense function's inputs, straight from the mapped tables.

This is the reference for the native version, which does no Python work for a slot.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from slotgraph.executor import native
from slotgraph.executor.data.columns import Ragged, slice_column, values_of
from slotgraph.executor.export.tables import TableLayer, read_layers
from slotgraph.executor.tables.bags import POOLINGS
from slotgraph.graph.ops.lookups import crossed


class Input(NamedTuple):
    """A column that a request must have, unless it is the cross of some `parts`."""

    name: str
    dtype: str
    item_shape: tuple[int, ...]
    aligned_with: int  # the first input with the same lengths; -1 if it has one row for each example
    parts: Sequence[int] = ()  # numbers of earlier inputs
    multiplier: int = 0
    bits: int = 0


class Read(NamedTuple):
    """One slot's lookup in one table, which fills some columns of a matrix."""

    ids: int  # numbers of inputs
    weights: int  # -1 for none
    pooling: int  # a position in POOLINGS
    padding: int | None
    last_id: int
    matrix: int
    column: int
    layers: Sequence[TableLayer]


class Copy(NamedTuple):
    """An input that goes into one of the dense function's matrices unchanged."""

    input: int
    matrix: int
    column: int


class Buffers(NamedTuple):
    """The arrays that a request is gathered into."""

    matrices: list[np.ndarray]
    offsets: np.ndarray  # [slots, examples + 1], for the slots whose items the device sees
    owners: np.ndarray  # [slots, items]


class Request(Protocol):
    """A request's columns, checked and ready to be gathered a range at a time."""

    @property
    def size(self) -> int: ...

    def items(self, start: int, stop: int) -> int:
        """Returns these examples' largest item count in any slot whose items the device sees."""

    def fill(self, start: int, stop: int, workspace: Any) -> tuple[int, int] | None:
        """Gathers these examples into the workspace, which must have room for them.

        If an id is outside its table, returns the number of the read and the id's position.
        """


class Gatherer(Protocol):
    """Turns a request's columns into a Request."""

    def bind(self, columns: dict[str, Any]) -> Request | None:
        """Returns a Request, or None unless every input is present exactly as it was declared."""


def _is_exact(array: Any, dtype: str, item_shape: tuple[int, ...]) -> bool:
    if not (isinstance(array, np.ndarray) and array.ndim and array.flags.c_contiguous):
        return False
    if array.shape[1:] != item_shape and not (array.ndim == 1 and math.prod(item_shape) == 1):
        return False
    if array.dtype == np.int64 and dtype == "uint64":
        return bool(array.min(initial=0) >= 0)
    return bool(array.dtype == dtype or (array.dtype == np.uint64 and dtype == "int64"))


def _has_offsets(column: Ragged) -> bool:
    offsets = column.offsets
    if not (_is_exact(offsets, "int64", ()) and len(offsets)):
        return False
    return bool(offsets[0] == 0 and offsets[-1] == len(column.values) and (offsets[1:] >= offsets[:-1]).all())


class _ReferenceGatherer(NamedTuple):
    """The Python reference for the native Gatherer."""

    inputs: Sequence[Input]
    reads: Sequence[Read]
    copies: Sequence[Copy]
    segmented: Sequence[int]

    def bind(self, columns: dict[str, Any]) -> Request | None:
        bound: list[Any] = []
        for name, dtype, item_shape, aligned_with, parts, _, bits in self.inputs:
            if parts and len(set(map(len, bound))) == 1:
                bound.append(crossed([bound[at].view(np.int64).ravel() for at in parts], bits))
                continue
            column: Any = columns.get(name)
            bound.append(column)
            ragged = aligned_with >= 0
            if ragged != isinstance(column, Ragged) or not _is_exact(values_of(column), dtype, item_shape):
                return None
            if ragged and not (
                _has_offsets(column) and np.array_equal(column.offsets, bound[aligned_with].offsets)
            ):
                return None
        return _ReferenceRequest(self, bound) if len(set(map(len, bound))) <= 1 else None


def _pooled(vectors: np.ndarray, lengths: np.ndarray, pooling: str | None) -> np.ndarray:
    if pooling != "sum":
        divisors = lengths.repeat(lengths).astype(np.float32)[:, None]
        vectors = vectors / (divisors if pooling == "mean" else np.sqrt(divisors))
    sums = np.zeros((len(lengths), vectors.shape[1]), np.float32)
    sums[lengths > 0] = np.add.reduceat(vectors, (lengths.cumsum() - lengths)[lengths > 0])
    return sums


class _ReferenceRequest:
    """The Python reference for the native Request."""

    def __init__(self, gatherer: _ReferenceGatherer, columns: Sequence[Any]) -> None:
        self._gatherer, self._columns = gatherer, columns
        self.size = len(columns[0]) if columns else 0

    def items(self, start: int, stop: int) -> int:
        offsets = (self._columns[number].offsets for number in self._gatherer.segmented)
        return max((int(each[stop] - each[start]) for each in offsets), default=0)

    def fill(self, start: int, stop: int, workspace: Buffers) -> tuple[int, int] | None:
        gatherer = self._gatherer
        columns: list[Any] = [slice_column(column, start, stop) for column in self._columns]

        def put(values: np.ndarray, rows: int, matrix: int, column: int) -> None:
            if rows:
                flat = workspace.matrices[matrix].reshape(len(workspace.matrices[matrix]), -1)
                flat[:rows, column : column + values.size // rows] = values.reshape(rows, -1)

        for number, read in enumerate(gatherer.reads):
            column, per_row = columns[read.ids], math.prod(gatherer.inputs[read.ids].item_shape)
            ids, ragged = values_of(column).view(np.uint64).ravel(), isinstance(column, Ragged)
            if (outside := ids > read.last_id).any():
                first = self._columns[read.ids].offsets[start] if ragged else start
                return number, int(first * per_row + outside.argmax())
            vectors, rows = read_layers(read.layers, ids).decoded(), len(values_of(column))
            if read.padding is not None:
                vectors[ids == read.padding] = 0
            if read.weights >= 0:
                vectors *= values_of(columns[read.weights]).reshape(-1, 1)
            if pooling := POOLINGS[read.pooling]:
                lengths = column.lengths if ragged else np.full(rows, per_row)
                vectors, rows = _pooled(vectors, lengths, pooling), stop - start
            put(vectors, rows, read.matrix, read.column)
        for number, matrix, at in gatherer.copies:
            put(values_of(columns[number]), len(values_of(columns[number])), matrix, at)
        for number, offsets, owners in zip(gatherer.segmented, *workspace[1:], strict=True):
            own = columns[number].offsets
            offsets[:], owners[:] = own[-1], 0
            offsets[: len(own)], owners[: own[-1]] = own, np.arange(stop - start).repeat(np.diff(own))
        return None


class Gathering:
    """Creates gatherers and workspaces, all native or all in Python, since the two kinds don't mix."""

    def __init__(self) -> None:
        self._core = native.core()

    def gatherer(
        self, inputs: Sequence[Input], reads: Sequence[Read], copies: Sequence[Copy], segmented: Sequence[int]
    ) -> Gatherer:
        if self._core:
            return self._core.Gatherer(inputs, reads, copies, segmented, Ragged)
        return _ReferenceGatherer(inputs, reads, copies, segmented)

    def workspace(self, buffers: Buffers) -> Any:
        return self._core.Workspace(*buffers) if self._core else buffers
