"""Many examples in little more memory than their values, with fast access to any of them.

A block spends 8 bytes of offset on each variable-length slot of each example, which doubles a slot of
one id. Here an example's slots lie side by side, with one byte of length each and one offset for all.
"""

import mmap
from collections.abc import Sequence

import numpy as np

from slotgraph.executor.feed.columns import (
    Block,
    Column,
    Origin,
    Ragged,
    range_indices,
    same_signedness,
    values_of,
)

_LONG = 255  # a length from here up is kept in a side list


class _Buffer:
    """An array that grows without a second copy, and whose memory goes straight back to the system."""

    def __init__(self, dtype: np.dtype | type, item_shape: tuple[int, ...] = ()) -> None:
        self._empty = np.empty((0, *item_shape), dtype)
        self._memory = _anonymous(mmap.PAGESIZE)
        self.nbytes = 0

    def append(self, values: np.ndarray) -> None:
        end = self.nbytes + values.nbytes
        if end > len(self._memory):
            self._grow(2 * end)
        self._memory[self.nbytes : end] = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
        self.nbytes = end

    def _grow(self, size: int) -> None:
        try:
            self._memory.resize(size)
        except SystemError:  # only Linux can remap pages
            old, self._memory = self._memory, _anonymous(size)
            self._memory[: self.nbytes] = memoryview(old)[: self.nbytes]

    @property
    def array(self) -> np.ndarray:
        flat = np.frombuffer(self._memory, self._empty.dtype, self.nbytes // self._empty.itemsize)
        return flat.reshape(-1, *self._empty.shape[1:])


def _anonymous(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


def _bits(values: np.ndarray) -> np.ndarray:
    """int64 and uint64 are stored alike, since a later block may turn a column from one to the other."""
    return values.view(np.uint64) if values.dtype == np.int64 else values


class _SlotGroup:
    """Variable-length columns whose items have the same type and shape."""

    def __init__(self, names: list[str], like: np.ndarray) -> None:
        self.names = names
        self._values = _Buffer(like.dtype, like.shape[1:])
        self._lengths = _Buffer(np.uint8, (len(names),))
        self._starts = _Buffer(np.int64)
        self._long_at, self._long_lengths = _Buffer(np.int64), _Buffer(np.int64)

    def append(self, columns: Sequence[Ragged]) -> None:
        by_slot = np.diff(np.stack([column.offsets for column in columns]))
        lengths = np.ascontiguousarray(by_slot.T)
        starts = (np.cumsum(lengths) - lengths.ravel()).reshape(lengths.shape)
        values = np.concatenate([_bits(column.values) for column in columns])
        # Where each slot of each example starts in `values`, which goes slot by slot.
        sources = (np.cumsum(by_slot) - by_slot.ravel()).reshape(by_slot.shape).T
        long = np.flatnonzero(lengths >= _LONG)
        self._long_at.append(long + self._lengths.nbytes)
        self._long_lengths.append(lengths.ravel()[long])
        self._lengths.append(np.minimum(lengths, _LONG).astype(np.uint8))
        self._starts.append(starts[:, 0] + len(self._values.array))
        self._values.append(values.take(range_indices(sources.ravel(), lengths.ravel()), axis=0))

    def take(self, rows: np.ndarray) -> list[Ragged]:
        values, starts, columns = self._values.array, self._starts.array[rows], []
        for slot, short in enumerate(self._lengths.array.take(rows, axis=0).T):
            lengths = short.astype(np.int64)
            long = np.flatnonzero(lengths == _LONG)
            found = np.searchsorted(self._long_at.array, rows[long] * len(self.names) + slot)
            lengths[long] = self._long_lengths.array[found]
            columns.append(Ragged.from_lengths(values.take(range_indices(starts, lengths), axis=0), lengths))
            starts += lengths
        return columns


class PackedExamples:
    """Filled with blocks that have the same columns, then read like one."""

    def __init__(self) -> None:
        self.size = 0
        self.nbytes = 0  # as blocks
        self._dense: dict[str, _Buffer] = {}
        self._texts: dict[str, list[np.ndarray]] = {}
        self._groups: list[_SlotGroup] = []
        self._extremes: dict[str, np.ndarray] = {}  # of each column, which decide its type
        self._origins: list[Origin] = []
        self._sizes: list[int] = []

    def _lay_out(self, block: Block) -> None:
        alike: dict[object, list[str]] = {}
        for name, column in block.columns.items():
            values = _bits(values_of(column))
            if isinstance(column, Ragged):
                alike.setdefault((values.dtype, values.shape[1:]), []).append(name)
            elif values.dtype.kind == "T":
                self._texts[name] = []
            else:
                self._dense[name] = _Buffer(values.dtype, values.shape[1:])
            self._extremes[name] = values_of(column).ravel()[:0].copy()
        self._groups = [
            _SlotGroup(names, _bits(values_of(block.columns[names[0]]))) for names in alike.values()
        ]

    def append(self, block: Block) -> None:
        if not self._extremes:
            self._lay_out(block)
        for name, column in block.columns.items():
            if (values := values_of(column)).dtype.kind in "iu" and values.size:
                # Only a negative int64 or a huge uint64 rules out the other type.
                extreme = values.min(keepdims=True) if values.dtype.kind == "i" else values.max(keepdims=True)
                both = np.concatenate(same_signedness(name, [self._extremes[name], extreme.ravel()]))
                self._extremes[name] = np.sort(both)[[0, -1]]
        for name, buffer in self._dense.items():
            buffer.append(values_of(block.columns[name]))
        for name, parts in self._texts.items():
            parts.append(values_of(block.columns[name]))
        for group in self._groups:
            group.append(
                [column for name in group.names if isinstance(column := block.columns[name], Ragged)]
            )
        assert block.origin is not None
        self._origins.append(block.origin)
        self._sizes.append(block.size)
        self.size += block.size
        self.nbytes += block.nbytes

    def finish(self) -> None:
        self._origins, self._sizes = [Origin.concat(self._origins, self._sizes)], [self.size]
        self._texts = {name: [np.concatenate(parts)] for name, parts in self._texts.items()}

    def take(self, rows: np.ndarray) -> Block:
        rows = rows.astype(np.int64)
        columns: dict[str, Column] = {name: parts[0][rows] for name, parts in self._texts.items()}
        for name, buffer in self._dense.items():
            columns[name] = buffer.array.take(rows, axis=0).view(self._extremes[name].dtype)
        for group in self._groups:
            for name, column in zip(group.names, group.take(rows), strict=True):
                columns[name] = Ragged(column.values.view(self._extremes[name].dtype), column.offsets)
        return Block({name: columns[name] for name in self._extremes}, len(rows), self._origins[0].take(rows))

    def slice(self, start: int, stop: int) -> Block:
        return self.take(np.arange(start, min(stop, self.size)))
