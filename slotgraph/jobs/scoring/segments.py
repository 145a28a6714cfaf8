"""Metrics and calibration for each value of a column."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from slotgraph.executor.data.columns import Batch
from slotgraph.executor.data.features.plan.reference import SEGMENT
from slotgraph.executor.metrics.base import Accumulator
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.scoring import measures
from slotgraph.jobs.scoring.model import Itemised, Model

MOST_SEGMENTS = 10_000
_CALIBRATION = ("mean_label", "mean_prediction", "copc")
_GATHERED_EXAMPLES = 1 << 17


class Segment(NamedTuple):
    """The examples that have one value in the column, as it is written."""

    value: str
    examples: int
    metrics: dict[str, float]


class _Totals:
    """Each segment's accumulators. Batches are gathered first, as a batch has few rows of any one segment."""

    def __init__(self, column: str) -> None:
        self._column = column
        self._values: list[np.ndarray] = []
        self._batches: list[dict[str, Itemised]] = []
        self._examples: dict[str, int] = {}
        self._accumulators: dict[str, dict[str, Accumulator]] = {}

    def add(self, batch: Batch, metrics: dict[str, Itemised]) -> None:
        self._values.append(np.asarray(batch[SEGMENT]))
        self._batches.append(metrics)
        if len(self._values) * len(self._values[0]) >= _GATHERED_EXAMPLES:
            self._settle()

    def _settle(self) -> None:
        if not self._values:
            return
        values, places, counts = np.unique(
            np.concatenate(self._values), return_inverse=True, return_counts=True
        )
        if len(self._examples.keys() | set(values.tolist())) > MOST_SEGMENTS:
            raise JobError(f"{self._column!r} has over {MOST_SEGMENTS:,} values, the most that --by takes")
        metrics = {name: Itemised.joined([each[name] for each in self._batches]) for name in self._batches[0]}
        self._values, self._batches = [], []
        for value, rows in zip(
            values.tolist(), np.split(np.argsort(places, kind="stable"), counts.cumsum()[:-1]), strict=True
        ):
            self._examples[value] = self._examples.get(value, 0) + len(rows)
            own = self._accumulators.setdefault(
                value, {name: each.accumulator() for name, each in metrics.items()}
            )
            for name, each in metrics.items():
                own[name].add(each.take(rows))
                own[name].totals()  # now, or every segment would hold on to its own rows

    def segments(self) -> list[Segment]:
        self._settle()
        return [
            Segment(value, examples, {name: each.value() for name, each in self._accumulators[value].items()})
            for value, examples in sorted(self._examples.items(), key=lambda item: (-item[1], item[0]))
        ]


def by_segment(
    model: Model,
    files: Sequence[str],
    column: str,
    shown: Mapping[str, measures.Column],
    reading: Mapping[str, Any],
) -> list[Segment]:
    """Returns the segments, largest first, with these metrics and then those of calibration."""
    suited = (
        name for name in _CALIBRATION if any(measures.suits(name, target, True) for target in model.targets)
    )
    metrics = list(dict.fromkeys([*(each.metric for each in shown.values()), *suited]))
    dataset = replace(model, features=model.features.segmented(column)).dataset(files, **reading)
    model.itemise(dataset, (totals := _Totals(column)).add, metrics=metrics)
    return totals.segments()
