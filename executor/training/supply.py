"""From a pass's batches to functions that each launch one step, with the work before that done ahead."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial

from slotgraph.executor.data.columns import Batch, Block
from slotgraph.executor.data.sharing import SharedSource
from slotgraph.executor.inputs.host import HostBlock
from slotgraph.executor.runtime.results import Launched
from slotgraph.executor.runtime.runner import Runner
from slotgraph.executor.system.prefetch import prefetched, read_ahead
from slotgraph.executor.system.stopwatch import Stopwatch

_BATCHES_AHEAD, _RUNS_AHEAD, _LONGEST_RUN = 12, 2, 64

Launches = Generator[Callable[[], Launched], None, None]


def _runs(batches: Iterator[Batch], longest: int) -> Iterator[list[Batch]]:
    """Batches of one block are at hand together, so no run waits for the source."""
    run: list[Batch] = []
    for batch in batches:
        if run and batch.block is not run[0].block:
            yield run
            run = []
        run.append(batch)
        if batch.stop == batch.block.size or len(run) == longest:
            yield run
            run = []
    if run:
        yield run


class Supply:
    def __init__(self, runner: Runner, source: SharedSource, batches: Generator[Batch, None, None]) -> None:
        self._runner, self._source, self._batches = runner, source, batches
        self.watch = Stopwatch()  # the feed thread's

    def _bound_runs(self, longest: int) -> Generator[tuple[HostBlock, list[Batch]], None, None]:
        bound: tuple[Block, HostBlock] | None = None
        with closing(self._batches):
            for run in _runs(self._batches, longest):
                if bound is None or bound[0] is not run[0].block:
                    bound = run[0].block, HostBlock(self._runner.step.plan, run[0].block)
                self.watch.lap("feed thread: reading")
                yield bound[1], run
                self.watch.lap(None)

    def _prepared(self) -> Launches:
        runner, batch_size = self._runner, self._source.batch_size
        with closing(self._bound_runs(1)) as runs:
            for host, (batch,) in runs:
                prepared = runner.feeder.prepare(batch, host, batch_size)
                self.watch.lap("feed thread: mapping ids")
                yield partial(runner.launch, prepared, batch_size)

    def one_by_one(self) -> Launches:
        if self._runner.workers.count > 1:  # they agree on each batch, which only the main thread may do
            return self._prepared()
        return read_ahead(self._prepared(), _BATCHES_AHEAD, self._source.interrupt)

    def stacked(self, callers_watch: Stopwatch) -> Launches:
        """The caller's thread maps the ids, while the device works through the steps that it has queued."""
        with prefetched(self._bound_runs(_LONGEST_RUN), _RUNS_AHEAD, self._source.interrupt) as runs:
            for host, run in runs:
                callers_watch.lap("waiting for input")
                while run:
                    steps = self._runner.stacker.prepare(run, host, self._source.batch_size)
                    del run[: len(steps)]
                    callers_watch.lap("mapping ids")
                    yield from (partial(self._runner.queue, routed) for routed in steps)
