"""Makes batches from Python generators."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, Self, TypeAlias

import numpy as np

from slotgraph.executor.data.columns import Batch, Block, Ragged, Slot
from slotgraph.executor.data.datasets.batching import MOST_BATCH_SIZE, BatchCutter, PassNumbers, Piece
from slotgraph.executor.data.datasets.dataset import check_variables
from slotgraph.executor.data.python.feeds import block_from_feed
from slotgraph.executor.data.workers.sharing import followed
from slotgraph.executor.distributed.process_group import current_workers
from slotgraph.executor.system.prefetch import read_ahead
from slotgraph.graph.errors import DataError, ProgramError, SlotgraphError, check_count

Reader: TypeAlias = Callable[[], Iterable[Any]]


class EOFException(SlotgraphError):
    """A started loader's pass is over. Call its `reset()`, then `start()` for the next."""


def batch(
    reader: Reader,
    batch_size: int,
    drop_last: bool = False,
    *,
    calc_batch_size: Callable[[Any], float] | None = None,
    can_over_batch_size: bool = True,
) -> Callable[[], Iterator[list[Any]]]:
    """Turns a reader of samples into a reader of lists of samples.

    With `calc_batch_size`, each sample has that cost and `batch_size` is a budget. The sample that crosses
    it stays in the batch if `can_over_batch_size`, and otherwise starts the next.
    """
    _check_reader(reader)
    check_count("batch_size", batch_size, 1, most=MOST_BATCH_SIZE)

    def lists() -> Iterator[list[Any]]:
        samples: list[Any] = []
        spent: float = 0
        for sample in reader():
            cost = calc_batch_size(sample) if calc_batch_size else 1
            if not cost >= 0:
                raise DataError(f"calc_batch_size gave {cost!r}, but a cost is a number from 0 up")
            if samples and spent + cost > batch_size and not can_over_batch_size:
                yield samples
                samples, spent = [], 0
            samples.append(_snapshot(sample))
            spent += cost
            if spent >= batch_size:
                yield samples
                samples, spent = [], 0
        if samples and not drop_last:
            yield samples

    return lists


class DataLoader:
    """Feeds a program from a Python generator.

    Iterate over it for feeds or, if it isn't iterable, `start()` it and run its program with no feed.
    """

    def __init__(self, variables: Sequence[Slot], capacity: int, iterable: bool, cache: bool) -> None:
        self.variables = variables
        self._capacity = capacity
        self._iterable = iterable
        self._caches = cache
        self._passes = PassNumbers()
        self._running: Generator[Batch, None, None] | None = None
        self._reader: Reader | None = None
        self._convert = self._from_columns
        self._batcher: BatchCutter | None = None
        self._cache: list[Block] | None = None

    @classmethod
    def from_generator(
        cls, feed_list: Sequence[Slot], capacity: int = 0, *, iterable: bool = True, cache: bool = False
    ) -> Self:
        """Makes a loader for the variables in `feed_list`.

        `capacity` batches are made ahead, on a thread. With `cache`, later passes replay the first.
        """
        check_count("capacity", capacity, 0)
        if not feed_list:
            raise DataError("feed_list is empty; list the variables that the reader gives values for")
        loader = cls(check_variables(feed_list, "feed_list"), capacity, iterable, cache)
        if not iterable:
            variable: Any = feed_list[0]
            variable.program.readers.append(loader)
        return loader

    def set_sample_generator(
        self,
        reader: Reader,
        batch_size: int,
        drop_last: bool = False,
        *,
        shuffle_buffer: int = 0,
        seed: int = 0,
    ) -> Self:
        """Sets a reader that yields samples: tuples in the order of `feed_list`, or dicts by name."""
        check_count("shuffle_buffer", shuffle_buffer, 0)
        check_count("seed", seed, 0)
        lists = batch(reader, batch_size, drop_last)
        return self._set(lists, self._from_samples, BatchCutter(batch_size, shuffle_buffer, seed, batch_size))

    def set_sample_list_generator(self, reader: Reader) -> Self:
        """Sets a reader that yields a list of samples for each batch, such as one from `batch()`."""
        return self._set(reader, self._from_samples, None)

    def set_batch_generator(self, reader: Reader) -> Self:
        """Sets a reader that yields batches: columns in `feed_list` order, or a dict, frame or table."""
        return self._set(reader, self._from_columns, None)

    decorate_sample_generator = set_sample_generator
    decorate_sample_list_generator = set_sample_list_generator
    decorate_batch_generator = set_batch_generator

    def _set(self, reader: Reader, convert: Any, batcher: BatchCutter | None) -> Self:
        _check_reader(reader)
        self._reader, self._convert, self._batcher, self._cache = reader, convert, batcher, None
        return self

    @property
    def batch_size(self) -> int | None:
        return self._batcher.batch_size if self._batcher else None

    def set_epoch(self, epoch: int) -> None:
        """Fixes the pass number that, with the seed, decides every shuffle from now on."""
        check_count("epoch", epoch, 0)
        self._passes.fix(epoch)

    def fingerprint(self) -> dict[str, Any]:
        """Returns JSON data that identifies a pass, as far as is known without running the reader."""
        return {
            "variables": [f"{variable.name}: {variable.type}" for variable in self.variables],
            "batch_size": self.batch_size,
            "shuffle_buffer": self._batcher and self._batcher.shuffle_buffer,
            "seed": self._batcher and self._batcher.seed,
        }

    def __iter__(self) -> Generator[Batch, None, None]:
        if not self._iterable:
            raise ProgramError("this loader has iterable=False; start() it and run the program with no feed")
        return self._begin_pass()

    __call__ = __iter__

    @property
    def started(self) -> bool:
        return self._running is not None

    def start(self) -> None:
        if self._iterable:
            raise ProgramError(
                "start() is for a loader with iterable=False; loop over this one and feed its batches"
            )
        if self.started:
            raise ProgramError("the loader is already started; call reset() before starting another pass")
        self._running = self._begin_pass()

    def next_batch(self) -> Batch:
        if self._running is None:
            raise ProgramError("the loader is not started; call its start() first")
        try:
            return next(self._running)
        except StopIteration:
            raise EOFException("the loader's pass is over; call its reset(), then start()") from None

    def reset(self) -> None:
        running, self._running = self._running, None
        if running:
            running.close()

    def _begin_pass(self) -> Generator[Batch, None, None]:
        """Returns the batches of a pass that the user drives, by a loop or by `start()`."""

        def begin(cursor: Any) -> Generator[Batch, None, None]:
            batches = self.batches(cursor)
            return read_ahead(batches, self._capacity) if self._capacity else batches

        return followed(self, begin)

    def batches(self, cursor: Any = None) -> Generator[Batch, None, None]:
        """Yields one pass. To resume at a cursor the reader is run again, so it must be deterministic."""
        if self._reader is None:
            raise DataError("the loader has no reader; call one of its set_..._generator methods")
        epoch = self._passes.take(cursor and cursor["epoch"])
        if self._batcher:
            return self._batcher.batches(self._pieces, epoch, cursor)
        return self._as_given(epoch, cursor["batches"] if cursor else 0)

    def _as_given(self, epoch: int, done: int) -> Generator[Batch, None, None]:
        with closing(self._blocks(done)) as blocks:
            for number, block in enumerate(blocks, done + 1):
                if block.size:
                    yield Batch(block, 0, block.size, {"epoch": epoch, "batches": number})

    def _pieces(self, mark: None, first: int) -> Generator[Piece, None, None]:
        assert self._batcher
        # Only the last batch can be short, so rounding up is right for a cursor at the very end too.
        with closing(self._blocks(-(-first // self._batcher.batch_size))) as blocks:
            yield from map(Piece, blocks)

    def _blocks(self, skip: int) -> Generator[Block, None, None]:
        if self._cache is not None:
            yield from self._cache[skip:]
            return
        assert self._reader
        kept, count, examples = [], 0, 0
        for count, item in enumerate(self._reader(), 1):
            if count > skip or self._caches:
                block = self._convert(item, count - 1)
                examples += block.size
                if self._caches:
                    kept.append(block)
                if count > skip:
                    yield block
        if count < skip:
            raise DataError(f"the reader ended after {count} batches, but gave {skip} before the restart")
        if not (examples or skip or current_workers().count > 1):  # another worker may have them all
            raise DataError("the reader gave no examples; it must start afresh each time that it is called")
        if self._caches:
            self._cache = kept

    def _by_name(self, values: Any) -> Any:
        if isinstance(values, Mapping) or hasattr(values, "columns"):
            return values
        names = [variable.name for variable in self.variables]
        if len(names) == 1 and not (isinstance(values, list | tuple) and len(values) == 1):
            return {names[0]: values}
        if not hasattr(values, "__len__") or len(values) != len(names):
            given = f"{len(values)} values" if hasattr(values, "__len__") else repr(values)
            raise DataError(f"it has {given}, not one for each of {', '.join(names)}")
        return dict(zip(names, values, strict=True))

    def _from_columns(self, columns: Any, number: int) -> Block:
        try:
            block = block_from_feed(self._by_name(columns), self.variables)
        except DataError as error:
            raise DataError(f"batch {number} of the reader: {error}") from None
        return Block(_snapshot(block.columns), block.size, block.origin)

    def _from_samples(self, samples: Any, number: int) -> Block:
        if not isinstance(samples, list | tuple):
            raise DataError(
                f"batch {number} of the reader is {type(samples).__name__}, not a list of samples"
            )
        try:
            return self._stack(samples)
        except DataError as error:
            for index, sample in enumerate(samples):
                try:
                    self._stack([sample])
                except DataError as own:
                    raise DataError(f"sample {index} of batch {number} of the reader: {own}") from None
            raise DataError(f"batch {number} of the reader: {error}") from None

    def _stack(self, samples: Sequence[Any]) -> Block:
        named = [self._by_name(sample) for sample in samples]
        names = [v.name for v in self.variables if all(v.name in sample for sample in named)]
        return block_from_feed({name: [sample[name] for sample in named] for name in names}, self.variables)


def _check_reader(reader: Any) -> None:
    if not callable(reader):
        raise DataError(f"a reader is a function that each pass calls for an iterable, unlike {reader!r:.60}")


def _snapshot(value: Any) -> Any:
    """Copies a sample, because a reader may refill a list or array that we still hold."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, Ragged):
        return Ragged(value.values.copy(), value.offsets.copy())
    if isinstance(value, dict):
        return {name: _snapshot(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        is_flat = set(map(type, value)) <= {int, float}
        return type(value)(value if is_flat else map(_snapshot, value))
    return value
