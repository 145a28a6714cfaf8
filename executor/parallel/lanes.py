"""Streaming a pass whose workers each have files of their own.

Each worker's files are a lane, with its own cursor and its part of the batch size. A pass keeps its lanes
when it is resumed by another number of workers: one then reads several, or several slice one.
"""

import contextlib
from collections.abc import Generator, Sequence
from itertools import accumulate
from typing import Any

from slotgraph.executor.feed.columns import Batch, Block
from slotgraph.executor.feed.dataset import QueueDataset
from slotgraph.executor.parallel.edges import even_edges
from slotgraph.executor.parallel.workers import Workers
from slotgraph.graph.errors import DataError


class Lanes:
    def __init__(
        self,
        dataset: QueueDataset,
        workers: Workers,
        files: list[str],
        counts: list[int],
        cursors: Sequence[Any],
    ) -> None:
        """`counts` says how many of the files each worker has, and `cursors` are the earlier workers'."""
        given, resumed = [cursor for cursor in cursors if cursor], dict[str, Any]()
        for cursor in given:
            counts = cursor.get("files", [len(files)])
            resumed |= cursor.get("lanes", {"0": cursor})
        self._epoch = dataset.take_pass_number(given[0]["epoch"] if given else None)
        self._counts, self._workers, self._parent = counts, workers, dataset
        filled = [lane for lane, count in enumerate(counts) if count]
        if dataset.batch_size < len(filled):
            raise DataError(f"the batch size is the global one, so {len(filled)} workers need at least that")
        edges, firsts = even_edges(0, dataset.batch_size, len(filled)), [0, *accumulate(counts)]
        self._datasets = {
            lane: dataset.lane(files[firsts[lane] : firsts[lane + 1]], edges[at + 1] - edges[at], self._epoch)
            for at, lane in enumerate(filled)
            if self._slice(lane, workers.count) != (0, 0)
        }
        self._cursors = {lane: resumed.get(str(lane)) for lane in self._datasets}

    def _slice(self, lane: int, size: int) -> tuple[int, int]:
        """This worker's part of a lane's batch. Both kinds of share are laid along one line."""
        count, lanes = self._workers.count, len(self._counts)
        ends = ((self._workers.index + side) * lanes - lane * count for side in (0, 1))
        start, stop = (size * min(max(end, 0), count) // count for end in ends)
        return (start, stop) if start < stop else (0, 0)

    def cursor(self) -> dict[str, Any]:
        lanes = {str(lane): cursor for lane, cursor in self._cursors.items()}
        return {"epoch": self._epoch, "files": self._counts, "lanes": lanes}

    def interrupt(self) -> None:
        for dataset in self._datasets.values():
            dataset.interrupt()

    def batches(self) -> Generator[Batch, None, None]:
        with contextlib.ExitStack() as stack:
            streams = {
                lane: stack.enter_context(contextlib.closing(dataset.batches(self._cursors[lane])))
                for lane, dataset in self._datasets.items()
            }
            while read := {
                lane: each for lane, stream in streams.items() if (each := next(stream, None)) is not None
            }:
                self._parent.summary = self._datasets[min(read)].summary
                self._cursors |= {lane: batch.cursor for lane, batch in read.items()}
                own = [(batch, self._slice(lane, batch.size)) for lane, batch in read.items()]
                ranges = [
                    (batch.block, batch.start + start, batch.start + stop) for batch, (start, stop) in own
                ]
                if len(ranges) > 1:
                    block = Block.concat([block.slice(start, stop) for block, start, stop in ranges])
                    ranges = [(block, 0, block.size)]
                yield Batch(*ranges[0], self.cursor())
