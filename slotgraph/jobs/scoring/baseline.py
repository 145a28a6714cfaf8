"""Compares a model with predicting the mean, to notice scores that are far off."""

import math
from collections.abc import Mapping, Sequence

from slotgraph.executor.distributed.process_group import notice
from slotgraph.jobs.scoring.model import Model

SAMPLE_ROWS = 20_000
_MARGIN = 1.01  # a model of pure noise lands on either side of the mean
_BY_CHANCE = 4.5  # nats in all, by which few rows' own rate can beat the true one
_SHARE_GIVEN_UP, _MOST_BIAS = 0.1, 1.25
Values = Mapping[str, float]  # of a model's calibration metrics


def far_off(epochs: Sequence[Values]) -> list[bool]:
    """Says of each epoch whether its log loss gives up over a tenth of what the best gains on the mean."""
    gains = [
        sum(1 - value for name, value in each.items() if name.endswith("normalized_entropy"))
        if each
        else math.nan
        for each in epochs
    ]
    best = max((gain for gain in gains if not math.isnan(gain)), default=0)
    return [gain < best - _SHARE_GIVEN_UP * abs(best) for gain in gains]


def _advice(copc: float, is_held_out: bool) -> str:
    if not 1 / _MOST_BIAS < copc < _MOST_BIAS and not math.isnan(copc):
        bias = f"These rows have {copc:.2g} times as many positives as it predicts"
        causes = "set `negatives_kept` if negatives were sampled"
        return f"{bias}, so they may be unlike the others: {causes}"
    if is_held_out:
        return (
            "It has learned nothing that holds there: give it more rows or better columns, or try --model lr"
        )
    return (
        "If the loss was still falling, train for longer. Otherwise training has diverged: "
        "lower optimizer.learning_rate, or look for unscaled values with check-data"
    )


def warn_if_worse_than_the_mean(model: Model, values: Values, *, is_held_out: bool) -> None:
    for name, (target, metric) in model.columns(model.calibration_metrics).items() if values else ():
        error = {("probability", "normalized_entropy"): "log loss", ("number", "rmse"): "RMSE"}.get(
            (target.kind, metric)
        )
        if error and (ratio := values[name] / (target.deviation or 1)) > _MARGIN:
            others = (
                values.get(name.replace(metric, each), math.nan) for each in ("copc", "log_loss", "count")
            )
            copc, loss, count = others if metric != "rmse" else [math.nan] * 3
            if loss * count * (1 - 1 / ratio) < _BY_CHANCE:
                continue
            notice(
                f"warning: for {target.label!r}, the model is worse than predicting the mean: its {error} on "
                f"{'validation' if is_held_out else 'training'} rows is {ratio:.2f} times the mean's. "
                f"{_advice(copc, is_held_out)}"
            )
