"""Explains a job's model on files or a table, whose rows get the inputs that `predict` gives them."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from slotgraph.executor.data.columns import Block, values_of
from slotgraph.executor.data.events.replay import blocks_of
from slotgraph.executor.serving.explaining import Explainer, Explanation, importance
from slotgraph.executor.serving.scorer import Scorer
from slotgraph.executor.serving.sizes import USUAL_ITEMS, USUAL_SIZES, Compiling
from slotgraph.executor.training.saved_executor import SavedExecutor
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.scoring.model import Model

_ROWS_AT_ONCE, _ROWS_READ = 256, 200_000
_SUMMARY_COST, _LEAST_ROWS, _MOST_ROWS = 1e8, 16, 2000


def first_rows(model: Model, data: Any, reading: Mapping[str, Any], *, labels: bool = False) -> Block:
    """Encodes up to 200,000 rows."""
    parts, size = [], 0
    with contextlib.closing(blocks_of(model.dataset(data, labels=labels, **reading))) as blocks:
        for block in blocks:
            parts.append(block)
            if (size := size + block.size) >= _ROWS_READ:
                break
    return Block.concat(parts) if parts else Block({}, 0)


def scorer_of(model: Model) -> Scorer:
    """Returns a saved model's scorer, for large batches."""
    assert isinstance(model.executor, SavedExecutor)
    return Scorer(model.executor.artifact, Compiling.of(USUAL_SIZES[-1:], USUAL_ITEMS, wait=True))


def explainer_of(model: Model, output: str | None = None, background: Block | None = None) -> Explainer:
    return Explainer.of(scorer_of(model), output, background)


def explained(
    model: Model, explainer: Explainer, data: Any, reading: Mapping[str, Any]
) -> Iterator[tuple[np.ndarray | None, Explanation]]:
    """Yields every row's explanation in order, some at a time, with their ids if they have any."""
    for block in blocks_of(replace(model, batch_size=_ROWS_AT_ONCE).dataset(data, labels=False, **reading)):
        for start in range(0, block.size, _ROWS_AT_ONCE):
            rows = block.slice(start, min(start + _ROWS_AT_ONCE, block.size))
            ids = values_of(rows.columns[name]).ravel() if (name := model.features.spec.id) else None
            yield ids, explainer.explain(rows)


def summary_rows(explainer: Explainer, rows: Block) -> np.ndarray:
    """Picks as many of the rows at random as can be explained in a few seconds."""
    count = int(np.clip(_SUMMARY_COST * rows.size / explainer.cost(rows), _LEAST_ROWS, _MOST_ROWS))
    return np.sort(np.random.default_rng(0).choice(rows.size, min(count, rows.size), replace=False))


def summary(model: Model, explainer: Explainer, data: Any, reading: Mapping[str, Any]) -> dict[str, float]:
    if not (rows := first_rows(model, data, reading)).size:
        raise JobError("there are no rows to explain")
    return importance(explainer.explain(rows.take(summary_rows(explainer, rows))).parts)
