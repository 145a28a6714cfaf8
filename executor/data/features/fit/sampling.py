"""Draws a bounded, uniform sample of the rows during a pass."""

from collections.abc import Sequence

import numpy as np

from slotgraph.executor import native
from slotgraph.executor.data.columns import Block, Origin
from slotgraph.executor.data.features.plan.buffers import Extracted
from slotgraph.executor.data.records import RecordField
from slotgraph.executor.data.tokens import mix
from slotgraph.executor.data.workers.shared_chunks import HeldChunk
from slotgraph.executor.distributed.process_group import ProcessGroup

SAMPLE_ROWS, _LEAST_ROWS, _SAMPLE_CELLS = 1 << 17, 1 << 15, 1 << 21
_MOST_WAITING_BYTES = 1 << 26  # of drawn rows, beyond which those that are no longer drawn are dropped
_ORIGIN = Origin.from_line("sampled row ", 1)


class RowSample:
    """About SAMPLE_ROWS rows, or fewer wide ones, in order. Chunks and workers make no difference to it."""

    def __init__(self, fields: Sequence[RecordField]) -> None:
        self._fields, self._size = fields, min(max(_SAMPLE_CELLS // len(fields), _LEAST_ROWS), SAMPLE_ROWS)
        self._parts: list[
            tuple[np.ndarray, np.ndarray, np.ndarray]
        ] = []  # a buffer, rows of it, and ordinals
        self._waiting_bytes = 0
        self.seen = 0

    def _is_drawn(self, ordinals: np.ndarray) -> np.ndarray:
        return mix(ordinals.astype(np.uint64)) <= min((self._size << 64) // self.seen, 2**64 - 1)

    def add(self, examples: Extracted | HeldChunk) -> None:
        """Counts the rows, and samples them unless another worker holds them."""
        first, self.seen = self.seen, self.seen + examples.size
        if isinstance(examples, Extracted):
            rows = np.flatnonzero(self._is_drawn(np.arange(first, self.seen)))
            words = self._take([(examples.words, rows + examples.start)])
            self._parts.append((words, np.arange(len(rows)), rows + first))
            self._waiting_bytes += words.nbytes
            if self._waiting_bytes > _MOST_WAITING_BYTES:
                self._merge()

    def _take(self, parts: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        if core := native.core():
            return core.take_rows(parts)
        blocks = [Extracted.whole(words, _ORIGIN).block(self._fields).take(rows) for words, rows in parts]
        return Extracted.of(Block.concat(blocks), self._fields, slots=False).words

    def _merge(self) -> None:
        """Copies the rows that are still drawn into one buffer."""
        drawn = [
            (words, rows[kept], own[kept])
            for words, rows, own in self._parts
            for kept in [self._is_drawn(own)]
        ]
        if drawn:
            ordinals = np.concatenate([part[2] for part in drawn])
            self._parts = [(self._take([part[:2] for part in drawn]), np.arange(len(ordinals)), ordinals)]
        self._waiting_bytes = 0

    def result(self, workers: ProcessGroup) -> Extracted:
        """Returns the sample that one process would have drawn from all the workers' rows."""
        self._merge()
        if workers.count > 1:
            own = dict(zip(("words", "rows", "ordinals"), *self._parts, strict=True)) if self._parts else {}
            everyones = [each for each in workers.gather("sampling rows", own) if each]
            words = self._take([(each["words"], each["rows"]) for each in everyones])
            order = np.argsort(np.concatenate([each["ordinals"] for each in everyones]))
            return Extracted.whole(self._take([(words, order)]), _ORIGIN)
        return Extracted.whole(self._parts[0][0], _ORIGIN)
