"""Supplies a pass's batches, and does the host's work on their blocks ahead of time on a thread."""

from collections.abc import Generator, Iterator
from contextlib import closing

from slotgraph.executor.data.columns import Block
from slotgraph.executor.data.workers.sharing import Batches, SharedSource
from slotgraph.executor.inputs.host import HostBlock, HostProgram
from slotgraph.executor.inputs.window import MOST_STEPS, BoundBatch
from slotgraph.executor.system.prefetch import Prefetcher
from slotgraph.executor.system.stopwatch import Stopwatch
from slotgraph.graph.errors import DataError

# Two runs of batches must keep a fast model busy while the next block is read and shuffled.
_LONGEST_RUN, _EXAMPLES_PER_SLOT = 256, 512
_FIRST_PAUSE_SECONDS, _PAUSE_SECONDS = 0.002, 0.2


def _slots(run: list[BoundBatch]) -> int:
    """Returns the prefetch slots that a run takes. The queue holds 2 large runs, or 16 small ones."""
    return min(-(-sum(batch.size for batch, _ in run) // _EXAMPLES_PER_SLOT), MOST_STEPS // 2)


def _with_pauses(runs: Prefetcher[list[BoundBatch]]) -> Iterator[list[BoundBatch]]:
    while True:
        patience = _FIRST_PAUSE_SECONDS
        while not runs.arrives_within(patience):
            patience = _PAUSE_SECONDS
            yield []
        if (batches := next(runs, None)) is None:
            return
        yield batches


class InputPipeline:
    """Offers a pass's next batches: as many as are ready, so that no window waits for the source."""

    def __init__(self, program: HostProgram, source: SharedSource, batches: Batches) -> None:
        self._program, self._source, self._batches = program, source, batches
        self.watch = Stopwatch()  # the feed thread's

    def _runs(self, *, ahead: bool) -> Generator[list[BoundBatch], None, None]:
        """Yields runs of consecutive batches.

        If `ahead`, a run ends with its block at the latest. Otherwise it ends with the batches that the
        workers have agreed on.
        """
        bound: tuple[Block, HostBlock] | None = None
        run: list[BoundBatch] = []
        with closing(self._batches):
            for batch in self._batches:
                if bound is None or bound[0] is not batch.block:
                    if run and ahead:
                        yield run
                        run = []
                    try:
                        bound = batch.block, HostBlock(self._program, batch.block)
                    except DataError:  # the batches before it still run
                        if run:
                            yield run
                        raise
                run.append(BoundBatch(batch, bound[1]))
                is_whole = batch.stop == batch.block.size or len(run) == _LONGEST_RUN
                if is_whole if ahead else not self._source.agreed:
                    self.watch.lap("feed thread: reading")
                    yield run
                    run = []
                    self.watch.lap(None)
        if run:
            yield run

    def pending(self) -> Generator[list[BoundBatch], None, None]:
        """Yields a list of ready batches. The caller deletes those that it takes, and gets the rest again.

        It must take them from the front. While a live source has nothing, the list is empty. A source that
        exchanges data with other workers is read without a feed thread, since only the main thread may do
        that.
        """
        if self._source.exchanges:
            with closing(self._runs(ahead=False)) as agreed:
                for batches in agreed:
                    while batches:
                        yield batches
            return
        runs = Prefetcher(self._runs(ahead=True), MOST_STEPS, self._source.interrupt, _slots)
        with closing(runs):
            for batches in _with_pauses(runs) if self._source.is_live else runs:
                if not batches:
                    yield batches
                while batches:
                    while len(batches) < MOST_STEPS and runs.ready:
                        batches += next(runs)
                    yield batches
