"""From pieces of any size to equal batches, optionally shuffled, each with the cursor that follows it."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from slotgraph.executor.data.columns import Batch, Block
from slotgraph.executor.data.datasets.pass_hooks import active_observer
from slotgraph.executor.data.records import Layout

# The executor pays once per block, so blocks are as large as is easy on memory.
BLOCK_ROWS = 1 << 16
BLOCK_BYTES = 16 << 20
MOST_BATCH_SIZE = 1 << 24


class Sliceable(Protocol):
    """Consecutive examples in any form, such as a block."""

    @property
    def size(self) -> int: ...

    def slice(self, start: int, stop: int) -> Any: ...


Examples = TypeVar("Examples", bound=Sliceable)


@dataclass(frozen=True)
class Piece(Generic[Examples]):
    """Some consecutive examples, and plain data with which their source can come back to them."""

    block: Examples
    mark: Any = None


class PassNumbers:
    """Numbers the shuffles of one source: upward from 0, until `fix` pins the number.

    In a checkpointed loop a number comes from the epoch instead, so it doesn't depend on earlier epochs
    having run in this process.
    """

    def __init__(self) -> None:
        self._next = 0
        self._is_fixed = False
        self._epoch: tuple[int, int] | None = None
        self._taken_in_epoch = 0

    def fix(self, number: int) -> None:
        self._next, self._is_fixed = int(number), True

    def take(self, resumed: int | None = None) -> int:
        number, observer = self._next, active_observer.get()
        if observer is not None and observer.counts_epochs and not self._is_fixed:
            if self._epoch != (observer.number, observer.epoch):
                self._epoch, self._taken_in_epoch = (observer.number, observer.epoch), 0
            number = observer.epoch + (self._taken_in_epoch << 32)
            self._taken_in_epoch += 1
        number = number if resumed is None else resumed
        if not self._is_fixed:
            self._next = number + 1
        return number


def permutation(size: int, *key: int) -> np.ndarray:
    order = np.arange(size, dtype=np.uint32 if size < 2**32 else np.int64)
    # RandomState, unlike Generator, promises the same stream in every NumPy release.
    np.random.RandomState(np.random.MT19937(np.random.SeedSequence([len(key), *key]))).shuffle(order)
    return order


def cut(block: Block, batch_size: int, first: int, cursor: dict[str, Any], done: int = 0) -> Iterator[Batch]:
    """The batches of a block that starts at example `first` of its pass, less those before `done`."""
    for start in range(max(done - first, 0), block.size, batch_size):
        stop = min(start + batch_size, block.size)
        yield Batch(block, start, stop, {**cursor, "examples": first + stop})


class Stretch(NamedTuple):
    """Consecutive examples that are shuffled together, and make whole batches but for a pass's last."""

    parts: list[Any]
    order: np.ndarray | None
    first: int  # the number of the first in its pass
    done: int  # of the pass's examples, those that were trained on before it was resumed
    cursor: dict[str, Any]


@dataclass(frozen=True)
class BatchCutter:
    """Cuts pieces into batches. Each `shuffle_buffer` examples, rounded up to whole batches, are permuted."""

    batch_size: int
    shuffle_buffer: int = 0
    seed: int = 0
    block_rows: int | None = None
    waits: bool = True  # for a whole batch; otherwise each piece is handed on as it comes

    def batches(
        self,
        pieces: Callable[[Any, int], Generator[Piece[Block], None, None]],
        epoch: int,
        cursor: Any,
        layout: Layout | None = None,
    ) -> Generator[Batch, None, None]:
        """`pieces(mark, first)` gives the examples from number `first` on, packed if there is a `layout`."""
        with closing(self.stretches(pieces, epoch, cursor)) as stretches:
            for parts, order, first, done, place in stretches:
                block = Block.concat(parts)
                parts.clear()
                if layout:
                    block = layout.unpack(block, order)
                elif order is not None:
                    block = block.take(order)
                yield from cut(block, self.batch_size, first, place, done)

    def stretches(
        self, pieces: Callable[[Any, int], Generator[Piece[Any], None, None]], epoch: int, cursor: Any
    ) -> Generator[Stretch, None, None]:
        done, mark = (cursor["examples"], cursor["mark"]) if cursor else (0, None)
        window = -(-self.shuffle_buffer // self.batch_size) * self.batch_size
        first = done - done % window if window else done
        with closing(pieces(mark, first)) as stream:
            as_they_come = ((piece.mark, [piece.block]) for piece in stream)
            for mark, parts in self._regrouped(stream, window) if self.waits or window else as_they_come:
                size = sum(part.size for part in parts)
                order = permutation(size, self.seed, epoch, first // window) if window else None
                yield Stretch(parts, order, first, done, {"epoch": epoch, "mark": mark})
                first += size

    def _regrouped(self, pieces: Iterator[Piece[Block]], window: int) -> Iterator[tuple[Any, list[Block]]]:
        enough_rows = window or max(self.block_rows or BLOCK_ROWS, self.batch_size)
        held: deque[Piece[Block]] = deque()
        rows = nbytes = 0
        for piece in pieces:
            held.append(piece)
            rows += piece.block.size
            nbytes += piece.block.nbytes
            while rows >= enough_rows or (not window and nbytes >= BLOCK_BYTES and rows >= self.batch_size):
                count = window or rows - rows % self.batch_size
                yield _pop_rows(held, count)
                rows, nbytes = rows - count, 0
        if rows:
            yield _pop_rows(held, rows)


def _pop_rows(held: deque[Piece[Block]], count: int) -> tuple[Any, list[Block]]:
    mark, blocks = held[0].mark, []
    while count:
        piece = held.popleft()
        if piece.block.size > count:
            held.appendleft(Piece(piece.block.slice(count, piece.block.size), piece.mark))
        blocks.append(piece.block.slice(0, count))
        count -= blocks[-1].size
    return mark, blocks
