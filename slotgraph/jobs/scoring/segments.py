"""Metrics and calibration for each value of a column, or for each day or hour."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from slotgraph.executor.data.columns import Batch, values_of
from slotgraph.executor.data.features.fit.fitting import Period
from slotgraph.executor.data.features.plan.reference import SEGMENT, TIME
from slotgraph.executor.data.features.plan.times import ORDER
from slotgraph.executor.data.features.source import RawSource
from slotgraph.executor.data.features.spec import FeatureSpec, Time, TimeColumn
from slotgraph.executor.data.formats.format import ReadOptions
from slotgraph.executor.data.rows import find_name
from slotgraph.executor.metrics.base import Accumulator
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.scoring import measures
from slotgraph.jobs.scoring.model import Itemised, Model

MOST_SEGMENTS = 10_000
_GATHERED_EXAMPLES = 1 << 17
_PERIODS = {"day": "datetime64[D]", "hour": "datetime64[h]"}


class Segment(NamedTuple):
    """The examples that have one value in the column, as it is written."""

    value: str
    examples: int
    metrics: dict[str, float]


class _Totals:
    """Each segment's accumulators. Batches are gathered first, as a batch has few rows of any one segment."""

    def __init__(self, column: str, values_in: Callable[[Batch], Any]) -> None:
        self._column, self._values_in = column, values_in
        self._values: list[np.ndarray] = []
        self._batches: list[dict[str, Itemised]] = []
        self._examples: dict[str, int] = {}
        self._accumulators: dict[str, dict[str, Accumulator]] = {}

    def add(self, batch: Batch, metrics: dict[str, Itemised]) -> None:
        self._values.append(np.asarray(self._values_in(batch)))
        self._batches.append(metrics)
        if len(self._values) * len(self._values[0]) >= _GATHERED_EXAMPLES:
            self._settle()

    def _settle(self) -> None:
        if not self._values:
            return
        values, places, counts = np.unique(
            np.concatenate(self._values), return_inverse=True, return_counts=True
        )
        names = list(map(str, values))
        if len(self._examples.keys() | set(names)) > MOST_SEGMENTS:
            raise JobError(f"{self._column!r} has over {MOST_SEGMENTS:,} values, the most that --by takes")
        metrics = {name: Itemised.joined([each[name] for each in self._batches]) for name in self._batches[0]}
        self._values, self._batches = [], []
        for value, rows in zip(
            names, np.split(np.argsort(places, kind="stable"), counts.cumsum()[:-1]), strict=True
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


def _periods(seconds: np.ndarray, name: str) -> np.ndarray:
    return np.floor(seconds).astype(np.int64).astype("datetime64[s]").astype(_PERIODS[name])


def _time_behind(
    column: str, spec: FeatureSpec, files: Sequence[str], reading: Mapping[str, Any]
) -> TimeColumn | None:
    """Returns the column of times that `day` or `hour` comes from, unless a column has that very name."""
    parts = (
        TimeColumn(column=each.source, format=each.format) for each in spec.features if isinstance(each, Time)
    )
    time = spec.time or next(parts, None)
    if column not in _PERIODS or not time or time.format == ORDER:
        return None
    options = {key: value for key, value in reading.items() if key not in ("rows", "last")}
    source = RawSource(files, stored=spec.format, **{"format": None, **options})
    with contextlib.closing(source.rows(ReadOptions((time.column,), optional=(column,)))) as chunks:
        names = [*next(chunks).columns, *(name for join in spec.joins or () for name in join.columns or ())]
    return None if find_name(column, names) else time


def segmented(
    model: Model, column: str, data: Any, *, period: Period = None, **reading: Any
) -> tuple[Any, Callable[[Batch], Any], bool]:
    """Returns a dataset, a function that gives a batch's segments, and whether those are periods of time."""
    if time := _time_behind(column, model.features.spec, data, reading):
        timed = replace(model, features=model.features.respecified(time=time))
        dataset = timed.dataset(
            data,
            period=period or (None if model.features.spec.reads_events else (-math.inf, math.inf)),
            **reading,
        )
        return dataset, lambda batch: _periods(values_of(batch[TIME]).ravel(), column), True
    dataset = replace(model, features=model.features.segmented(column)).dataset(
        data, period=period, **reading
    )
    return dataset, lambda batch: batch[SEGMENT], False


def by_segment(
    model: Model,
    files: Sequence[str],
    column: str,
    shown: Mapping[str, measures.Column],
    reading: Mapping[str, Any],
) -> list[Segment]:
    """Returns each segment's metrics and calibration: the largest first, or else the earliest."""
    metrics = list(dict.fromkeys([*(each.metric for each in shown.values()), *model.segment_metrics]))
    dataset, values_in, is_time = segmented(model, column, files, **reading)
    totals = _Totals(column, values_in)
    model.itemise(dataset, totals.add, metrics=metrics)
    return sorted(totals.segments()) if is_time else totals.segments()
