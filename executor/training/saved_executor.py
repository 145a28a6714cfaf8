"""Runs a saved model over a dataset, through the scorer that the Predictor and the server use."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from slotgraph.executor.data.columns import Batch, BatchSource, Ragged, concat_columns
from slotgraph.executor.data.workers.sharing import SharedSource
from slotgraph.executor.distributed.process_group import ALONE, ProcessGroup
from slotgraph.executor.export.artifact import Artifact
from slotgraph.executor.metrics.registry import ACCUMULATORS
from slotgraph.executor.runtime.pooling import pool_metrics
from slotgraph.executor.serving.scorer import Scorer
from slotgraph.executor.serving.sizes import Compiling
from slotgraph.executor.system.prefetch import read_ahead
from slotgraph.executor.training.reports import PassResult, Progress
from slotgraph.graph.errors import DataError
from slotgraph.graph.passes.editor import prune
from slotgraph.graph.program import Program

_BATCHES_AHEAD = 16


@dataclass(frozen=True)
class ScoredBatch:
    """What a callback gets after each batch, as it gets a `StepInfo` from an Executor."""

    batch: Batch
    fetches: list[Any]
    examples: int  # so far, in the whole job


class SavedExecutor:
    """Scores with an artifact's mapped tables, which need no room on a device, however large they are.

    Several `workers` each have the whole model, and share the rows.
    """

    def __init__(self, artifact: Artifact, workers: ProcessGroup = ALONE) -> None:
        self.artifact, self._workers = artifact, workers
        self._scorers: dict[Any, Scorer] = {}
        self._scope: Any = None

    def scope_for(self, program: Program) -> Any:
        """Returns a Scope of the artifact's weights, to read or to save again. Scoring does not use it."""
        self._scope = self._scope or self.artifact.program().scope
        return self._scope

    def _scorer(self, program: Program, results: tuple[str, ...], first: Batch, size: int) -> Scorer:
        if (key := (program.graph, results)) not in self._scorers:
            graph = prune(replace(program.graph, results=results))
            lists = [each for each in first.values() if isinstance(each, Ragged)]
            length = max((len(each.values) // max(first.size, 1) for each in lists), default=0)
            feeds = [op.output for op in graph.of_kind("feed")]
            part = replace(self.artifact, graph=graph, feeds=feeds, data={})
            self._scorers[key] = Scorer(part, Compiling.of([size], length + length // 4 + 1))
        return self._scorers[key]

    def infer_from_dataset(
        self,
        program: Program,
        dataset: BatchSource,
        fetch_list: Sequence[str] = (),
        *,
        callback: Progress | None = None,
        collect: bool = False,
    ) -> PassResult:
        """Scores a dataset, as `Executor.infer_from_dataset` does.

        `program` is the artifact's, perhaps with metrics added.
        """
        workers = ALONE if collect or (callback and callback.whole_batches) else self._workers
        source = SharedSource(dataset, workers, whole_batches=False, own_share=workers.count > 1)
        metrics = program.graph.of_kind("metric")
        names = tuple(dict.fromkeys([*fetch_list, *(name for op in metrics for name in op.inputs)]))
        accumulators = {op.output: ACCUMULATORS[op.attrs["metric"]]() for op in metrics}
        result, collected, started = PassResult(), [], time.perf_counter()
        batches = source.batches()
        if not source.exchanges:  # only the main thread may talk to other workers
            batches = read_ahead(batches, _BATCHES_AHEAD, source.interrupt)
        with contextlib.closing(batches):
            for batch in batches:
                scorer = self._scorer(program, names, batch, -(-(source.batch_size or 1) // workers.count))
                values = scorer.run(batch.block.slice(batch.start, batch.stop))
                for op in metrics:
                    operands = zip(op.attrs["operands_are"], op.inputs, strict=True)
                    accumulators[op.output].add({role: values[name].ravel() for role, name in operands})
                result.steps += 1
                result.examples += sum(batch.share.sizes) if batch.share else batch.size
                scored = ScoredBatch(batch, [values[name] for name in fetch_list], result.examples)
                if collect:
                    collected.append(scored.fetches)
                if callback:
                    callback(scored)
        if not result.steps:
            raise DataError("the dataset has no examples")
        pool_metrics(workers, accumulators)
        result.update({name: each.value() for name, each in accumulators.items()})
        result.outputs = list(map(concat_columns, fetch_list, zip(*collected, strict=True)))
        result.seconds = time.perf_counter() - started
        return result
