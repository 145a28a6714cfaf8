"""Noticing a finished model that is worse than predicting the mean."""

from slotgraph.executor.data.dataset import Dataset
from slotgraph.executor.distributed.process_group import notice
from slotgraph.jobs.scoring.model import Model

SAMPLE_ROWS = 20_000
_MARGIN = 1.01  # a model of pure noise lands on either side of the mean
_METRICS = {"probability": "normalized_entropy", "number": "rmse"}


def warn_if_worse_than_the_mean(model: Model, sample: Dataset, whose: str, negatives_kept: float) -> None:
    metrics = list(dict.fromkeys(_METRICS[each.kind] for each in model.targets if each.kind in _METRICS))
    if not metrics:
        return
    values = model.evaluate(sample, metrics=metrics, negatives_kept=negatives_kept)
    for name, (target, _) in model.columns(metrics).items():
        ratio = values[name] / (target.deviation or 1)
        if name.endswith(_METRICS.get(target.kind, "/")) and ratio > _MARGIN:
            error = "log loss" if target.kind == "probability" else "RMSE"
            notice(
                f"warning: for {target.label!r}, the model is worse than predicting the mean: its "
                f"{error} on {whose} rows is {ratio:.2f} times "
                "the mean's. Lower optimizer.learning_rate, or look for unscaled values with check-data"
            )
