"""The numbers behind a report."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from slotgraph.executor.data.columns import values_of
from slotgraph.executor.data.datasets.in_memory import InMemoryDataset
from slotgraph.executor.metrics.histograms import Auc
from slotgraph.jobs.progress import progress_bar
from slotgraph.jobs.scoring import measures
from slotgraph.jobs.scoring.model import Model

SAMPLE_ROWS = 200_000
_CURVE_POINTS, _CALIBRATION_BINS = 400, 20


@dataclass(frozen=True)
class Findings:
    """What the report shows of one label. A curve is rows of (x, y), and is None where it has no meaning."""

    target: measures.Target
    metrics: dict[str, float]
    roc: np.ndarray | None
    calibration: np.ndarray | None
    deciding: str | None  # the metric that `importance` is measured in
    importance: dict[str, float]  # how much worse it gets when each slot is shuffled


def roc_curve(score: np.ndarray, label: np.ndarray, weight: np.ndarray) -> np.ndarray | None:
    histogram = Auc()
    histogram.add({"score": score, "label": label, "weight": weight})
    if np.isnan(histogram.value()):
        return None
    sums = [np.append(0, histogram.totals()[side][::-1].cumsum()) for side in ("negative", "positive")]
    points = np.stack([each / each[-1] for each in sums], 1)
    # Both ends of the stretch in which each mark falls, so that a long run of ties stays straight.
    after = np.searchsorted(points.sum(1), np.linspace(0, 2, _CURVE_POINTS)).clip(1, len(points) - 1)
    return points[np.union1d(after - 1, after)]


def calibration_curve(score: np.ndarray, label: np.ndarray, weight: np.ndarray) -> np.ndarray | None:
    """Returns the mean score and the mean label in bins of about equal weight."""
    if not (weight.sum() > 0 and np.isfinite(score).all()):
        return None
    shares = np.arange(1, _CALIBRATION_BINS) / _CALIBRATION_BINS
    bins = np.searchsorted(np.quantile(score, shares, weights=weight, method="inverted_cdf"), score)
    sums = np.stack([np.bincount(bins, weight * values) for values in (score, label, 1.0)], 1)
    filled = sums[sums[:, 2] > 0]
    return filled[:, :2] / filled[:, 2:]


def _importance(
    model: Model, sample: InMemoryDataset, columns: Mapping[str, measures.Column]
) -> dict[str, dict[str, float]]:
    """Returns how much worse each metric gets when each slot is shuffled."""
    metrics = list(dict.fromkeys(column.metric for column in columns.values()))
    slots = [each.name for each in model.features.outputs if each.role in ("ids", "dense", "counters")]
    intact, losses = model.evaluate(sample, metrics=metrics), {name: dict[str, float]() for name in columns}
    with progress_bar("shuffling slots", len(slots), "slots") as show:
        for done, slot in enumerate(slots, 1):
            sample.slots_shuffle([slot])
            shuffled = model.evaluate(sample, metrics=metrics)
            for name, column in columns.items():
                losses[name][slot] = measures.measure(column.metric).direction * (
                    intact[name] - shuffled[name]
                )
            show(done)
    sample.slots_shuffle([])
    return losses


def analyse(
    model: Model, sample: InMemoryDataset, columns: Mapping[str, measures.Column], values: Mapping[str, float]
) -> list[Findings]:
    deciding, spec = measures.deciding(columns, values), model.features.spec
    losses = (
        _importance(model, sample, {name: columns[name] for name in deciding.values()}) if deciding else {}
    )
    outputs = model.collect(sample, [output.variable for output in model.outputs])
    scores = {output.of: each.ravel() for output, each in zip(model.outputs, outputs, strict=True)}
    block, findings = sample.to_block(), []
    weight = values_of(block.columns[spec.weight]).ravel() if spec.weight else np.ones(block.size)
    for target in model.targets:
        examples = scores[target.label], values_of(block.columns[target.label]).ravel(), weight
        name = deciding.get(target.label)
        findings.append(
            Findings(
                target,
                {column.metric: values[key] for key, column in columns.items() if column.target == target},
                roc_curve(*examples) if target.deviation is None and target.kind != "classes" else None,
                calibration_curve(*examples) if target.kind in ("probability", "number") else None,
                columns[name].metric if name else None,
                losses[name] if name else {},
            )
        )
    return findings
