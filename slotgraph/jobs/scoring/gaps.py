"""Scores models on the same rows, and tells whether the gaps between their metrics are noise."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from slotgraph.executor.data.columns import Batch
from slotgraph.executor.data.tokens import mix
from slotgraph.jobs.errors import JobError
from slotgraph.jobs.scoring import measures
from slotgraph.jobs.scoring.model import Itemised, Model
from slotgraph.jobs.scoring.segments import segmented

_BLOCKS = 40


class Gap(NamedTuple):
    """One model's metric less another's, with its 95% interval."""

    gap: float
    low: float
    high: float
    verdict: str


class Scored(NamedTuple):
    """One model's metrics, example by example, by their label and their name."""

    metrics: dict[tuple[str, str], Itemised]
    labels: dict[str, np.ndarray]
    groups: np.ndarray | None
    segments: np.ndarray | None

    @classmethod
    def of(
        cls,
        model: Model,
        wanted: Iterable[tuple[str, str]],
        rows: Mapping[str, Any],
        by: str | None = None,
        negatives_kept: float = 1.0,
    ) -> "Scored":
        """`rows` has the arguments of the model's `dataset`, and `wanted` each metric's label and name."""
        labels, names = (list(dict.fromkeys(each)) for each in zip(*wanted, strict=True))
        dataset, segments_in = segmented(model, by, **rows)[:2] if by else (model.dataset(**rows), None)
        batches, truths, groups, segments = [], [], [], []

        def receive(batch: Batch, itemised: dict[str, Itemised]) -> None:
            batches.append(itemised)
            truths.append([np.array(model.labels_in(batch, label)) for label in labels])
            if (own := model.groups_in(batch)) is not None:
                groups.append(own.copy())
            if segments_in:
                segments.append(np.array(segments_in(batch)))

        model.itemise(dataset, receive, metrics=names, negatives_kept=negatives_kept)
        metrics = {
            (each.target.label, each.metric): Itemised.joined([own[name] for own in batches])
            for name, each in model.columns(names).items()
        }
        return cls(
            metrics,
            dict(zip(labels, map(np.concatenate, zip(*truths, strict=True)), strict=True)),
            *(np.concatenate(each) if each else None for each in (groups, segments)),
        )

    @property
    def size(self) -> int:
        return len(next(iter(self.labels.values())))

    def by_segment(self) -> dict[str, np.ndarray]:
        """Returns each segment's rows, the largest first."""
        if self.segments is None:
            return {}
        values, places, counts = np.unique(self.segments, return_inverse=True, return_counts=True)
        rows = np.split(np.argsort(places, kind="stable"), counts.cumsum()[:-1])
        return {str(values[at]): rows[at] for at in np.argsort(-counts, kind="stable")}


def shared_metrics(models: Sequence[Model], metrics: Sequence[str]) -> dict[tuple[str, str], str]:
    """Returns the name to show for each label and metric that all the models have: these, or their jobs'."""
    offered = [
        {(each.target.label, each.metric): name for name, each in model.columns(metrics or own).items()}
        for model, own in ((model, model.validation_metrics) for model in models)
    ]
    if not (shared := {key: name for key, name in offered[0].items() if all(key in own for own in offered)}):
        raise JobError(
            "the runs have no label and metric in common; name a metric that suits them all with --metric"
        )
    return shared


class Jackknife:
    """Measures noise by leaving out each of 40 blocks of the rows in turn.

    Two models lose the same block, so the noise that they share cancels.
    """

    def __init__(self, scored: Mapping[str, Scored]) -> None:
        """`scored` has each model's scores, by the name to call it in an error."""
        (first_name, first), *others = scored.items()
        for name, own in others:
            if not all(np.array_equal(own.labels[key], each) for key, each in first.labels.items()):
                raise JobError(f"{first_name} and {name} read different rows or labels from these files")
        # A group's examples are not independent, so they leave together.
        units = next((own.groups for own in scored.values() if own.groups is not None), np.arange(first.size))
        self._blocks = mix(units.astype(np.uint64)) % np.uint64(_BLOCKS)

    def interval(
        self, value: Callable[[np.ndarray], float], rows: np.ndarray | None = None, tests: int = 1
    ) -> tuple[float, float]:
        """Returns a function of the rows, and its margin. Those of so many `tests` all hold with 95%."""
        rows = np.arange(len(self._blocks)) if rows is None else rows
        blocks = self._blocks[rows]
        if len(present := np.unique(blocks)) < 2:
            return value(rows), math.nan
        without = np.array([value(rows[blocks != block]) for block in present])
        freedom = len(present) - 1
        return value(rows), float(stdtrit(freedom, 1 - 0.025 / tests) * np.sqrt(freedom * without.var()))

    def gap(
        self, metric: str, first: Itemised, other: Itemised, rows: np.ndarray | None = None, tests: int = 1
    ) -> Gap:
        gap, margin = self.interval(lambda rows: other.value(rows) - first.value(rows), rows, tests)
        if math.isnan(margin):
            verdict = "undefined"
        elif abs(gap) <= margin:
            verdict = "noise"
        else:
            verdict = ("worse", "differs", "better")[int(np.sign(measures.direction(metric) * gap)) + 1]
        return Gap(gap, gap - margin, gap + margin, verdict)
