"""The metrics that a job can name, and which of them suit a model's output."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

from slotgraph.graph import builder as sg
from slotgraph.graph.errors import suggestion
from slotgraph.jobs.errors import JobError

Kind = Literal["probability", "number", "rank", "classes", "vector"]
_PROBABILITY: tuple[Kind, ...] = ("probability",)
_VALUES: tuple[Kind, ...] = ("probability", "number")
_SCORES: tuple[Kind, ...] = ("probability", "number", "rank")


class Measure(NamedTuple):
    """A metric that a job can name: how to build it, which way is better, and the outputs that it suits."""

    build: Callable[..., sg.Variable]  # (score, label, perhaps group, **options)
    direction: int  # 1 if more is better, -1 if less is, 0 if neither
    kinds: tuple[Kind, ...]
    grouped: bool = False
    in_label_units: bool = False


MEASURES = {
    "auc": Measure(sg.metrics.auc, 1, ("probability", "rank")),
    "log_loss": Measure(sg.metrics.log_loss, -1, _PROBABILITY),
    "normalized_entropy": Measure(sg.metrics.normalized_entropy, -1, _PROBABILITY),
    "accuracy": Measure(sg.metrics.accuracy, 1, _PROBABILITY),
    "copc": Measure(sg.metrics.copc, 0, _PROBABILITY),
    "bucket_error": Measure(sg.metrics.bucket_error, -1, _PROBABILITY),
    "rmse": Measure(sg.metrics.rmse, -1, _VALUES, in_label_units=True),
    "mae": Measure(sg.metrics.mae, -1, _VALUES, in_label_units=True),
    "mean_label": Measure(lambda score, label, **options: sg.metrics.mean(label, **options), 0, _SCORES),
    "mean_prediction": Measure(lambda score, label, **options: sg.metrics.mean(score, **options), 0, _SCORES),
    "count": Measure(lambda score, label, **options: sg.metrics.count(label, **options), 0, _SCORES),
    "user_auc": Measure(sg.metrics.user_auc, 1, ("probability", "rank"), True),
    "unweighted_user_auc": Measure(
        functools.partial(sg.metrics.user_auc, by_impressions=False), 1, ("probability", "rank"), True
    ),
    "map": Measure(sg.metrics.mean_average_precision, 1, _SCORES, True),
    "mrr": Measure(sg.metrics.mean_reciprocal_rank, 1, _SCORES, True),
    "ndcg": Measure(sg.metrics.ndcg, 1, _SCORES, True),
    "pair_ratio": Measure(sg.metrics.pair_ratio, 1, _SCORES, True),
}
# For a label with several classes, whose score is a probability for each.
CLASS_MEASURES: dict[str, Callable[..., sg.Variable]] = {
    "log_loss": lambda chances, label, **options: sg.metrics.mean(
        sg.nn.cross_entropy(chances, label.astype("int64"), use_softmax=False), **options
    ),
    "accuracy": lambda chances, label, **options: sg.metrics.mean(
        sg.equal(sg.argmax(chances, keepdim=True).astype("float32"), label).astype("float32"), **options
    ),
    "count": MEASURES["count"].build,
}
_USUAL: dict[Kind, tuple[str, ...]] = {
    "probability": ("auc", "log_loss", "user_auc", "map"),
    "number": ("rmse", "mae"),
    "rank": ("map", "mrr", "ndcg", "pair_ratio"),
    "classes": ("log_loss", "accuracy"),
}
_NEED_TWO_CLASSES = ("auc", "user_auc", "unweighted_user_auc")


def measure(name: str) -> Measure:
    base, at, k = name.partition("@")
    if base not in MEASURES:
        raise JobError(f"the metric {name!r} is not one of {', '.join(MEASURES)}{suggestion(base, MEASURES)}")
    if not at:
        return MEASURES[base]
    if base != "ndcg" or not k.isdecimal() or not int(k):
        raise JobError(f"the metric {name!r} is not valid: only ndcg takes a cutoff, as in ndcg@10")
    return MEASURES[base]._replace(build=functools.partial(sg.metrics.ndcg, k=int(k)))


def direction(metric: str) -> int:
    """Returns 1 if more of a metric is better, -1 if less is, and 0 if neither."""
    return 1 if metric.startswith("recall@") else measure(metric).direction


class Target(NamedTuple):
    """A label, and what the model gives for it."""

    label: str
    kind: Kind
    deviation: float | None  # of a label that is a number


class Column(NamedTuple):
    """One metric of one label."""

    target: Target
    metric: str

    def merit(self, value: float) -> float:
        """Returns the value so that larger is better, and labels of any scale count alike."""
        rule = measure(self.metric)
        return rule.direction * value / ((self.target.deviation or 1) if rule.in_label_units else 1)


def suits(metric: str, target: Target, grouped: bool) -> bool:
    if target.kind == "classes":
        return metric in CLASS_MEASURES
    rule = measure(metric)
    graded = target.deviation is not None and metric in _NEED_TWO_CLASSES
    return target.kind in rule.kinds and not graded and (grouped or not rule.grouped)


def columns(metrics: Sequence[str] | None, targets: Sequence[Target], grouped: bool) -> dict[str, Column]:
    """Returns each label's metrics, or its usual ones, by the names under which they are shown."""
    for metric in metrics or ():
        if not any(suits(metric, target, True) for target in targets):
            kinds = ", ".join(sorted({target.kind for target in targets}))
            raise JobError(f"the metric {metric!r} does not apply to this model's labels and score ({kinds})")
        if measure(metric).grouped and not grouped:
            raise JobError(f"the metric {metric!r} needs groups; name their column with --group in training")
    return {
        f"{target.label}/{metric}" if len(targets) > 1 else metric: Column(target, metric)
        for target in targets
        for metric in metrics or (("auc",) if target.kind == "rank" and not grouped else _USUAL[target.kind])
        if suits(metric, target, grouped)
    }


def deciding(shown: Mapping[str, Column], values: Mapping[str, float]) -> dict[str, str]:
    """Returns each label's first metric that is defined and can rank models."""
    first: dict[str, str] = {}
    for name, column in shown.items():
        if measure(column.metric).direction and not math.isnan(values[name]):
            first.setdefault(column.target.label, name)
    return first


def merit(shown: Mapping[str, Column], values: Mapping[str, float]) -> float:
    merits = [shown[name].merit(values[name]) for name in deciding(shown, values).values()]
    return sum(merits) if merits else math.nan
