"""The numbers behind a report."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from slotgraph.executor.data.columns import Block, values_of
from slotgraph.executor.data.datasets.in_memory import InMemoryDataset
from slotgraph.executor.data.features.plan.reference import SEGMENT
from slotgraph.executor.data.tokens import NUMBER, OTHER, cell_number
from slotgraph.executor.metrics.histograms import Auc
from slotgraph.executor.serving.explaining import importance
from slotgraph.executor.training.saved_executor import SavedExecutor
from slotgraph.graph.errors import DataError
from slotgraph.jobs.scoring import measures
from slotgraph.jobs.scoring.explanations import explainer_of, first_rows, summary_rows
from slotgraph.jobs.scoring.model import Model

SAMPLE_ROWS = 200_000
_CURVE_POINTS, _CALIBRATION_BINS = 400, 20
_STRONG_COLUMNS, _LEAST_SHARE, _MOST_VALUES, _LEAST_ROWS = 6, 0.1, 10, 3


@dataclass(frozen=True)
class Findings:
    """What the report shows of one label. A curve is rows of (x, y), and is None where it has no meaning."""

    target: measures.Target
    metrics: dict[str, float]
    roc: np.ndarray | None
    calibration: np.ndarray | None
    causes: "Causes | None"


class Causes(NamedTuple):
    """What moves a label's logit, on some of the rows."""

    rows: int
    importance: dict[str, float]  # the mean size of each column's part
    effects: dict[str, dict[str, float]]  # the strong columns' mean parts, by value or range
    pairs: dict[tuple[str, str], float]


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


def _by_value(texts: np.ndarray, parts: np.ndarray) -> dict[str, float]:
    """Returns the mean part in each of a number's quantiles, or for each of the commonest values."""
    values, places, counts = np.unique(texts, return_inverse=True, return_counts=True)
    read = [cell_number(each.encode(errors="replace")) for each in values.tolist()]
    numbers = np.array([number if status == NUMBER else np.nan for number, status in read])[places]
    if len(values) > _MOST_VALUES and all(status != OTHER for _, status in read):
        edges = np.unique(np.nanquantile(numbers, np.arange(1, _MOST_VALUES) / _MOST_VALUES))
        bins = np.where(np.isnan(numbers), -1, edges.searchsorted(numbers))
        groups = [bins == each for each in np.unique(bins)]
        spans = (
            dict.fromkeys(f"{end:,.4g}" for end in (numbers[own].min(), numbers[own].max())) for own in groups
        )
        return {
            " to ".join(span).replace("nan", ""): parts[own].mean()
            for span, own in zip(spans, groups, strict=True)
        }
    common = [at for at in np.argsort(-counts, kind="stable")[:_MOST_VALUES] if counts[at] >= _LEAST_ROWS]
    return dict(
        sorted(((values[at], parts[places == at].mean()) for at in common), key=lambda item: -item[1])
    )


def _causes(
    model: Model, output: str, block: Block, files: Sequence[str], reading: Mapping[str, Any]
) -> Causes | None:
    """Returns None for a model that cannot be explained. One with no background gets these rows."""
    assert isinstance(model.executor, SavedExecutor)
    try:
        explainer = explainer_of(
            model, output, None if "background" in model.executor.artifact.data else block
        )
    except DataError:
        return None
    rows = block.take(chosen := summary_rows(explainer, block))
    parts, effects = explainer.explain(rows).parts, {}
    sizes = importance(parts)
    strong = [name for name in sizes if sizes[name] > max(sizes.values()) * _LEAST_SHARE][:_STRONG_COLUMNS]
    for name in strong:
        with contextlib.suppress(DataError):  # a list has no one value
            texts = first_rows(
                replace(model, features=model.features.segmented(name)), files, reading, labels=True
            )
            effects[name] = _by_value(values_of(texts.columns[SEGMENT]).ravel()[chosen], parts[name])
    return Causes(
        rows.size, sizes, {name: own for name, own in effects.items() if own}, explainer.pairs(rows, strong)
    )


def analyse(
    model: Model,
    sample: InMemoryDataset,
    columns: Mapping[str, measures.Column],
    values: Mapping[str, float],
    files: Sequence[str],
    reading: Mapping[str, Any],
) -> list[Findings]:
    spec, names = model.features.spec, {output.of: output.name for output in model.outputs}
    outputs = model.collect(sample, [output.variable for output in model.outputs])
    scores = {output.of: each.ravel() for output, each in zip(model.outputs, outputs, strict=True)}
    block, findings = sample.to_block(), []
    weight = values_of(block.columns[spec.weight]).ravel() if spec.weight else np.ones(block.size)
    for target in model.targets:
        examples = scores[target.label], values_of(block.columns[target.label]).ravel(), weight
        findings.append(
            Findings(
                target,
                {column.metric: values[key] for key, column in columns.items() if column.target == target},
                roc_curve(*examples) if target.deviation is None and target.kind != "classes" else None,
                calibration_curve(*examples) if target.kind in ("probability", "number") else None,
                _causes(model, names[target.label], block, files, reading),
            )
        )
    return findings
