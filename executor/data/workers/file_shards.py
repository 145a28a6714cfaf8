"""Streams a pass in which each worker has files of its own.

Each worker's files are a shard, with its own cursor and its part of the batch size. A pass keeps its shards
when it is resumed by another number of workers: one then reads several, or several slice one.
"""

import contextlib
from collections.abc import Generator, Sequence
from itertools import accumulate
from typing import Any, Protocol, runtime_checkable

from slotgraph.executor.data.columns import Batch, BatchSource, Block
from slotgraph.executor.distributed.partition import even_edges
from slotgraph.executor.distributed.process_group import ProcessGroup
from slotgraph.graph.errors import DataError


@runtime_checkable
class StreamedFiles(BatchSource, Protocol):
    """A dataset that streams files, such as a QueueDataset."""

    summary: Any

    @property
    def batch_size(self) -> int: ...

    def take_pass_number(self, resumed: int | None) -> int: ...

    def shared_runs(
        self, workers: ProcessGroup, cursor: Any, *, whole: bool
    ) -> Generator[list[Batch], None, None]: ...

    def shard(self, files: list[str], batch_size: int, epoch: int) -> "StreamedFiles": ...

    def interrupt(self) -> None: ...


class FileShards:
    """The file shards that this worker reads in one pass, joined into its share of each batch."""

    def __init__(
        self,
        dataset: StreamedFiles,
        workers: ProcessGroup,
        files: list[str],
        counts: list[int],
        cursors: Sequence[Any],
    ) -> None:
        """Opens the shards that this worker reads.

        `counts` says how many of the files each worker has. `cursors` come from the workers of the run that
        is resumed.
        """
        given, resumed = [cursor for cursor in cursors if cursor], dict[str, Any]()
        for cursor in given:
            counts = cursor.get("files", [len(files)])
            resumed |= cursor.get("lanes", {"0": cursor})
        self._epoch = dataset.take_pass_number(given[0]["epoch"] if given else None)
        self._counts, self._workers, self._parent = counts, workers, dataset
        filled = [shard for shard, count in enumerate(counts) if count]
        if dataset.batch_size < len(filled):
            raise DataError(f"the batch size is the global one, so {len(filled)} workers need at least that")
        edges, firsts = even_edges(0, dataset.batch_size, len(filled)), [0, *accumulate(counts)]
        self._datasets = {
            shard: dataset.shard(
                files[firsts[shard] : firsts[shard + 1]], edges[at + 1] - edges[at], self._epoch
            )
            for at, shard in enumerate(filled)
            if self._slice(shard, workers.count) != (0, 0)
        }
        self._cursors = {shard: resumed.get(str(shard)) for shard in self._datasets}

    def _slice(self, shard: int, size: int) -> tuple[int, int]:
        """Returns the range that this worker takes of a shard's batch of `size` rows."""
        count, shards = self._workers.count, len(self._counts)
        ends = ((self._workers.index + side) * shards - shard * count for side in (0, 1))
        start, stop = (size * min(max(end, 0), count) // count for end in ends)
        return (start, stop) if start < stop else (0, 0)

    def cursor(self) -> dict[str, Any]:
        shards = {str(shard): cursor for shard, cursor in self._cursors.items()}
        return {"epoch": self._epoch, "files": self._counts, "lanes": shards}

    def interrupt(self) -> None:
        for dataset in self._datasets.values():
            dataset.interrupt()

    def batches(self) -> Generator[Batch, None, None]:
        with contextlib.ExitStack() as stack:
            streams = {
                shard: stack.enter_context(contextlib.closing(dataset.batches(self._cursors[shard])))
                for shard, dataset in self._datasets.items()
            }
            while read := {
                shard: each for shard, stream in streams.items() if (each := next(stream, None)) is not None
            }:
                self._parent.summary = self._datasets[min(read)].summary
                self._cursors |= {shard: batch.cursor for shard, batch in read.items()}
                own = [(batch, self._slice(shard, batch.size)) for shard, batch in read.items()]
                ranges = [
                    (batch.block, batch.start + start, batch.start + stop) for batch, (start, stop) in own
                ]
                if len(ranges) > 1:
                    block = Block.concat([block.slice(start, stop) for block, start, stop in ranges])
                    ranges = [(block, 0, block.size)]
                yield Batch(*ranges[0], self.cursor())
