"""Metrics over a histogram of the scores, with the positives' and the negatives' weight in each bucket."""

import numpy as np

from slotgraph.executor.metrics.base import Accumulator, Columns, run_starts


def _sides(examples: Columns) -> Columns:
    positive = np.where(np.isnan(examples["score"]), np.nan, examples["weight"] * examples["label"])
    return {"positive": positive, "negative": examples["weight"] - positive}


def _bucketed(totals: Columns, order: np.ndarray, starts: np.ndarray) -> Columns:
    sums = {side: np.add.reduceat(totals[side][order], starts) for side in ("positive", "negative")}
    return {"key": totals["key"][order[starts]], **sums}


class Auc(Accumulator):
    """AUC from a histogram over the scores' float bits, so that its resolution follows their scale.

    It is exact up to `MOST_BUCKETS` distinct scores. Beyond that it drops low bits to stay within the limit.
    """

    name = "auc"
    MOST_BUCKETS = 1 << 18

    def _summary(self, examples: Columns) -> Columns:
        score = examples["score"].astype(np.float32) + np.float32(0)  # makes -0.0 into 0.0
        bits = score.view(np.uint32)
        key = np.where(bits >> 31, ~bits, bits | np.uint32(1 << 31))  # sorts as the scores do
        return {"key": key, **_sides(examples), "dropped_bits": np.zeros(1, np.uint32)}

    def _compacted(self, totals: Columns) -> Columns:
        order = np.argsort(totals["key"])
        keys, dropped = totals["key"][order], totals["dropped_bits"].max(keepdims=True)
        while len(starts := run_starts(keys >> dropped)) > self.MOST_BUCKETS:
            dropped += 1
        return _bucketed(totals, order, starts) | {"dropped_bits": dropped}

    def _value(self, totals: Columns) -> float:
        positive, negative = totals["positive"], totals["negative"]
        return float(
            (positive * (np.cumsum(negative) - negative / 2)).sum() / (positive.sum() * negative.sum())
        )


class BucketError(Accumulator):
    """Paddle's measure of calibration: the relative error in windows of scores that hold enough examples."""

    name = "bucket_error"
    _BUCKETS = 1_000_000
    _WIDEST = 10_000  # buckets from a window's first to its last
    _PRECISION = 0.05  # a window closes once the standard error of its rate is this share of it

    def _summary(self, examples: Columns) -> Columns:
        buckets = np.nan_to_num(examples["score"].astype(np.float64) * self._BUCKETS)
        return {"key": buckets.clip(0, self._BUCKETS - 1).astype(np.int32), **_sides(examples)}

    def _compacted(self, totals: Columns) -> Columns:
        order = np.argsort(totals["key"])
        return _bucketed(totals, order, run_starts(totals["key"][order]))

    def _value(self, totals: Columns) -> float:
        if np.isnan(totals["positive"]).any():
            return float("nan")
        first, shown, clicked, predicted, error, counted = 0, 0.0, 0.0, 0.0, 0.0, 0.0
        for key, positive, negative in zip(
            *(totals[k].tolist() for k in ("key", "positive", "negative")), strict=True
        ):
            if key - first > self._WIDEST:
                # Windows follow one another through empty buckets too.
                first, shown, clicked, predicted = key - (key - first) % (self._WIDEST + 1), 0.0, 0.0, 0.0
            shown, clicked = shown + positive + negative, clicked + positive
            predicted += (positive + negative) * key / self._BUCKETS
            if 1 - predicted / shown < self._PRECISION**2 * predicted:
                error, counted = error + abs(clicked / predicted - 1) * shown, counted + shown
                first, shown, clicked, predicted = key + 1, 0.0, 0.0, 0.0
        return error / counted if counted else float("nan")
