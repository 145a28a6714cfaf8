"""The dataset that holds its examples. A shuffle moves none of them; it only changes the order of reading."""

from collections.abc import Generator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import closing
from dataclasses import replace
from threading import Event, Thread
from typing import Any

from slotgraph.executor.data.columns import Batch, Block, checksum_of
from slotgraph.executor.data.datasets import batching
from slotgraph.executor.data.datasets.batching import Piece, cut, permutation
from slotgraph.executor.data.datasets.dataset import Dataset
from slotgraph.executor.data.datasets.reading import Summary
from slotgraph.executor.data.datasets.store import PackedExamples
from slotgraph.executor.data.python.feeds import block_from_feed
from slotgraph.executor.distributed.process_group import current_workers
from slotgraph.executor.system.interrupts import result_of
from slotgraph.graph.errors import DataError, suggestion

# Several blocks are alive at once, on top of all the examples.
_BLOCK_BYTES = batching.BLOCK_BYTES // 2


class InMemoryDataset(Dataset):
    """Loads its files, or takes a table, once. Every pass then reads from memory."""

    def __init__(self) -> None:
        super().__init__()
        self._preload: tuple[Future[None], Event] | None = None
        self._examples: Block | PackedExamples | None = None
        self._loaded_from: dict[str, Any] = {}
        self._shuffle: int | None = None  # the pass number of the shuffle in force
        self._shuffled_slots: list[str] = []

    def load_into_memory(self, data: Any = None) -> None:
        """Reads the files or else takes `data`: arrays by name, a data frame, an Arrow table or a block.

        Arrays of the right type are held as they are, not copied.
        """
        self.release_memory()
        if data is None:
            self._load_files(Event())
            return
        if self.features and not isinstance(data, Block):
            data = self.features.transform(data)
        elif self.variables:
            extras = data.columns if isinstance(data, Block) else {}
            data = block_from_feed(data, self.variables)
            data = replace(data, columns={**extras, **data.columns})
        elif not isinstance(data, Block):
            raise DataError("the dataset doesn't know what to read; call init() with use_var or features")
        start, stop = self._reading.rows
        stop = data.size if stop is None else min(stop, data.size)
        if start >= stop:
            raise DataError("there are no examples in the data given to load_into_memory()")
        self._examples = data.slice(start, stop)
        self.summary = Summary(examples=stop - start)
        if self.features:
            self.summary.unseen_values, self.summary.values = self.features.count_unseen(self._examples)
            self.summary.count_unmatched(self._examples)

    def _load_files(self, abandoned: Event) -> None:
        files = super().fingerprint()["files"]
        # Another worker may have all the examples.
        if current_workers().count > 1 and not any(size for _, size, _ in files):
            self._examples, self._loaded_from = Block({}, 0), {"files": files}
            return
        plan = self._plan()

        def block_of(piece: Piece[Block]) -> Block:
            if abandoned.is_set():
                raise CancelledError
            return piece.block

        with closing(self._pieces(plan)) as pieces:
            self._examples = PackedExamples(map(block_of, pieces), plan.layout)
        self._loaded_from = {"files": files}

    def preload_into_memory(self, thread_num: int | None = None) -> None:
        """Starts `load_into_memory` in the background; `thread_num` replaces the dataset's."""
        self.release_memory()
        if thread_num is not None:
            self._reading, self._reader = replace(self._reading, thread_num=thread_num), None
        done: Future[None] = Future()
        abandoned = Event()

        def load() -> None:
            try:
                self._load_files(abandoned)
                done.set_result(None)
            except BaseException as error:
                done.set_exception(error)

        self._preload = done, abandoned
        Thread(target=load, name="slotgraph-preload", daemon=True).start()

    def wait_preload_done(self) -> None:
        """Raises whatever the load raised."""
        if self._preload:
            try:
                result_of(self._preload[0])
            except BaseException:
                self.release_memory()
                raise
            self._preload = None

    def release_memory(self) -> None:
        if self._preload:
            (done, abandoned), self._preload = self._preload, None
            abandoned.set()
            self.interrupt()
            done.exception()
        self._examples, self._loaded_from, self._shuffle, self._shuffled_slots = None, {}, None, []

    def held(self) -> Block | PackedExamples:
        self.wait_preload_done()
        if self._examples is None:
            raise DataError("the dataset holds no examples; call load_into_memory() first")
        return self._examples

    def get_memory_data_size(self, fleet: object = None) -> int:
        """The number of examples that this worker holds or, given `fleet`, that the whole job does."""
        self.wait_preload_done()
        own = {"size": self._examples.size if self._examples else 0}
        everyones = (
            [own] if fleet is None else current_workers().gather("counting examples", own | self._identity())
        )
        same = all(each == everyones[0] for each in everyones)
        return own["size"] if same else sum(each["size"] for each in everyones)

    def local_shuffle(self) -> None:
        """A new order, which depends only on the seed and the pass number."""
        self.held()
        self._shuffle = self._passes.take()

    def global_shuffle(self, fleet: object = None) -> None:
        """The same as `local_shuffle`: in a job, either order is one of all the workers' examples."""
        self.local_shuffle()

    def _contents(self) -> str:
        return (
            f"{self.get_memory_data_size():,} examples"
            if self.get_memory_data_size()
            else super()._contents()
        )

    def slots_shuffle(self, slots: Sequence[Any]) -> None:
        """Deals these slots out to other examples, to measure their importance, and restores the rest."""
        examples = self.held()
        columns = examples.slice(0, 1).columns
        names = [getattr(slot, "name", slot) for slot in ([slots] if isinstance(slots, str) else slots)]
        for name in names:
            if examples.size and name not in columns:
                raise DataError(f"the dataset has no slot {name!r}{suggestion(str(name), columns)}")
        # Weights go with their ids.
        outputs = self.features.outputs if self.features else []
        self._shuffled_slots = sorted({*names, *(output.name for output in outputs if output.of in names)})

    def to_block(self) -> Block:
        """All the examples, in the order in which a pass gives them."""
        size = self.held().size
        return next(self._blocks(self._shuffle, self._shuffled_slots, 0, size))

    def _blocks(
        self, shuffle: int | None, slots: list[str], first: int, step: int
    ) -> Generator[Block, None, None]:
        examples, seed = self.held(), self._batcher.seed
        order = None if shuffle is None else permutation(examples.size, seed, shuffle)
        donors = permutation(examples.size, seed) if slots else None
        for start in range(first, examples.size, step):
            rows = slice(start, start + step) if order is None else order[start : start + step]
            block = examples.slice(start, start + step) if isinstance(rows, slice) else examples.take(rows)
            if donors is not None:
                dealt = examples.take(donors[rows]).columns
                block = replace(block, columns={**block.columns, **{name: dealt[name] for name in slots}})
            yield block

    def starting_cursor(self, cursor: Any) -> dict[str, Any]:
        if self._batcher.shuffle_buffer:
            raise DataError("shuffle_buffer is for a QueueDataset; an InMemoryDataset has local_shuffle()")
        return cursor or {"epoch": self._shuffle, "slots": self._shuffled_slots, "examples": 0}

    def batches(self, cursor: Any = None) -> Generator[Batch, None, None]:
        state, examples, batch_size = self.starting_cursor(cursor), self.held(), self.batch_size
        rows = min(batching.BLOCK_ROWS, _BLOCK_BYTES * examples.size // max(examples.nbytes, 1))
        if isinstance(examples, Block) and state["epoch"] is None and not state["slots"]:
            yield from cut(examples, batch_size, 0, state, state["examples"])
            return
        first = state["examples"]
        for block in self._blocks(
            state["epoch"], state["slots"], first, max(rows // batch_size, 1) * batch_size
        ):
            yield from cut(block, batch_size, first, state)
            first += block.size

    def _identity(self) -> dict[str, Any]:
        if isinstance(self._examples, Block) and not self._loaded_from:
            self._loaded_from = {"files": [], "checksum": checksum_of(self._examples)}
        return self._loaded_from

    def fingerprint(self) -> dict[str, Any]:
        return self._settings() | {"examples": self.held().size} | self._identity()
