"""Stores many examples in little more memory than their values, with fast random access."""

import mmap
from collections.abc import Iterable

import numpy as np

from slotgraph.executor.data.columns import Block, Origin, Ragged
from slotgraph.executor.data.records import Layout, packed_block, records_of
from slotgraph.executor.system.pages import grown_memory, whole_pages


class _Buffer:
    """An append-only byte buffer."""

    def __init__(self) -> None:
        self._memory = grown_memory(None, mmap.PAGESIZE)
        self.nbytes = 0

    def append(self, values: np.ndarray) -> None:
        end = self.nbytes + values.nbytes
        if end > len(self._memory):
            self._memory = grown_memory(self._memory, whole_pages(2 * end))
        # NumPy copies without the GIL, so the parsing threads go on.
        np.frombuffer(self._memory, values.dtype, len(values), self.nbytes)[:] = values
        self.nbytes = end

    def array(self, dtype: type) -> np.ndarray:
        return np.frombuffer(self._memory, np.uint8, self.nbytes).view(dtype)


class PackedExamples:
    """Examples packed into records, which can be sliced and indexed like one block.

    If a `layout` is given, the blocks must already be packed with it.
    """

    def __init__(self, blocks: Iterable[Block], layout: Layout | None) -> None:
        data, offsets, origins, sizes = _Buffer(), _Buffer(), [], []
        offsets.append(np.zeros(1, np.int64))
        are_packed = layout is not None
        for block in blocks:
            layout = layout or Layout.like(block)
            records = records_of(block if are_packed else layout.pack(block))
            offsets.append(records.offsets[1:] + data.nbytes)
            data.append(records.values)
            assert block.origin is not None
            origins.append(block.origin)
            sizes.append(block.size)
        assert layout is not None
        self._layout = layout
        self._packed = packed_block(
            Ragged(data.array(np.uint8), offsets.array(np.int64)), Origin.concat(origins, sizes)
        )
        self.size = self._packed.size
        widening = 1 << max((field.halvings for field in layout.fields), default=0)
        # An upper bound on the size once unpacked.
        self.nbytes = widening * data.nbytes + 8 * self.size * sum(field.ragged for field in layout.fields)

    def take(self, rows: np.ndarray) -> Block:
        return self._layout.unpack(self._packed, rows.astype(np.int64))

    def slice(self, start: int, stop: int) -> Block:
        return self._layout.unpack(self._packed.slice(start, stop))
