"""Metrics that are functions of a few weighted sums."""

import numpy as np

from slotgraph.executor.metrics.base import Accumulator, Columns


class _Sums(Accumulator):
    """A metric that keeps only the weighted sum of each operand."""

    def _summary(self, examples: Columns) -> Columns:
        weight = examples["weight"]
        names = {role: "sum" if role == "value" else role for role in examples}
        return {names[role]: column * weight for role, column in examples.items()} | {"weight": weight}

    def _compacted(self, totals: Columns) -> Columns:
        return {key: column.sum(keepdims=True) for key, column in totals.items()}


class Mean(_Sums):
    """The weighted mean of a value."""

    name = "mean"

    def _value(self, totals: Columns) -> float:
        return float(totals["sum"][0] / totals["weight"][0])


class RootMean(Mean):
    """The square root of a value's weighted mean."""

    name = "root_mean"

    def _value(self, totals: Columns) -> float:
        return float(np.sqrt(super()._value(totals)))


class Count(_Sums):
    """The examples' total weight."""

    name = "count"
    when_empty = 0.0

    def _value(self, totals: Columns) -> float:
        return float(totals["weight"][0])


class Copc(_Sums):
    """The ratio of clicks to predicted clicks."""

    name = "copc"

    def _value(self, totals: Columns) -> float:
        return float(totals["label"][0] / totals["score"][0])


class NormalizedEntropy(_Sums):
    """The log loss divided by that of always predicting the mean label."""

    name = "normalized_entropy"

    def _value(self, totals: Columns) -> float:
        loss, rate = (totals[key][0] / totals["weight"][0] for key in ("sum", "label"))
        return float(loss / -(rate * np.log(rate) + (1 - rate) * np.log1p(-rate)))
