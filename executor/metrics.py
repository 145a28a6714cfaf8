"""Streaming metrics' totals. They live on the host in float64, so they stay exact at any count."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from slotgraph.graph.errors import DataError

Columns = dict[str, np.ndarray]
_GATHERED_EXAMPLES = 1 << 17


class Accumulator:
    """Batches are gathered, then absorbed together, which costs far less than one by one."""

    name: ClassVar[str]

    def __init__(self, totals: Columns | None = None) -> None:
        self._totals = totals or {}
        self._gathered: list[Mapping[str, np.ndarray]] = []
        self._gathered_examples = 0

    def add(self, batch: Mapping[str, np.ndarray]) -> None:
        self._gathered.append(batch)
        self._gathered_examples += len(next(iter(batch.values())))
        if self._gathered_examples >= _GATHERED_EXAMPLES:
            self._settle()

    def totals(self) -> Columns:
        """All that it holds. These arrays are never changed."""
        self._settle()
        return self._totals

    def value(self) -> float:
        self._settle()
        with np.errstate(invalid="ignore", divide="ignore"):
            return float(self._value(self._totals)) if self._totals else float("nan")

    def _settle(self) -> None:
        if self._gathered:
            joined = {
                role: np.concatenate([batch[role] for batch in self._gathered]).ravel()
                for role in self._gathered[0]
            }
            self._gathered, self._gathered_examples = [], 0
            size = len(next(iter(joined.values())))
            weight = joined["weight"] = joined.get("weight", np.ones(size)).astype(np.float64)
            if not (weight >= 0).all():
                raise DataError(f"a metric's weight is {weight[~(weight >= 0)][0]}, but weights start at 0")
            new = self._summary(joined)
            both = {key: np.append(self._totals.get(key, value[:0]), value) for key, value in new.items()}
            self._totals = self._compacted(both)

    def _summary(self, examples: Columns) -> Columns:
        """Columns that can be joined end to end with other examples' summaries."""
        return examples

    def _compacted(self, totals: Columns) -> Columns:
        return totals

    def _value(self, totals: Columns) -> float:
        raise TypeError("use one of Accumulator's subclasses")


class Mean(Accumulator):
    name = "mean"

    def _summary(self, examples: Columns) -> Columns:
        return {"sum": examples["value"] * examples["weight"], "weight": examples["weight"]}

    def _compacted(self, totals: Columns) -> Columns:
        return {key: column.sum(keepdims=True) for key, column in totals.items()}

    def _value(self, totals: Columns) -> float:
        return float(totals["sum"][0] / totals["weight"][0])


def _run_starts(*sorted_columns: np.ndarray) -> np.ndarray:
    changes = np.logical_or.reduce([column[1:] != column[:-1] for column in sorted_columns])
    return np.flatnonzero(np.append(True, changes))


class Auc(Accumulator):
    """A histogram over the scores' own bits, so its resolution follows their scale.

    It is exact until it would pass `MOST_BUCKETS` distinct scores, and then drops low bits to stay within.
    """

    name = "auc"
    MOST_BUCKETS = 1 << 18

    def _summary(self, examples: Columns) -> Columns:
        score = examples["score"].astype(np.float32) + np.float32(0)  # makes -0.0 into 0.0
        bits = score.view(np.uint32)
        positive = np.where(np.isnan(score), np.nan, examples["weight"] * examples["label"])
        return {
            "key": np.where(bits >> 31, ~bits, bits | np.uint32(1 << 31)),  # sorts as the scores do
            "positive": positive,
            "negative": examples["weight"] - positive,
            "dropped_bits": np.zeros(1, np.uint32),
        }

    def _compacted(self, totals: Columns) -> Columns:
        order = np.argsort(totals["key"])
        keys, dropped = totals["key"][order], totals["dropped_bits"].max(keepdims=True)
        while len(starts := _run_starts(keys >> dropped)) > self.MOST_BUCKETS:
            dropped += 1
        sums = {side: np.add.reduceat(totals[side][order], starts) for side in ("positive", "negative")}
        return {"key": keys[starts], **sums, "dropped_bits": dropped}

    def _value(self, totals: Columns) -> float:
        positive, negative = totals["positive"], totals["negative"]
        return float(
            (positive * (np.cumsum(negative) - negative / 2)).sum() / (positive.sum() * negative.sum())
        )


class MeanAveragePrecision(Accumulator):
    """A group's examples may arrive at any time, so each one's score, label and group are kept."""

    name = "map"

    def _summary(self, examples: Columns) -> Columns:
        return {
            "score": examples["score"],
            "label": examples["label"] > 0,
            "group": examples["group"].astype(np.uint64),
        }

    def _value(self, totals: Columns) -> float:
        order = np.lexsort((-totals["score"], totals["group"]))
        group, score, label = (totals[key][order] for key in ("group", "score", "label"))
        if np.isnan(score).any():
            return float("nan")
        positions, hits_before = np.arange(len(group)), np.cumsum(label) - label

        def runs(*columns: np.ndarray) -> tuple[np.ndarray, ...]:
            """For each example: where its run starts, its size, and its positives."""
            starts = _run_starts(*columns)
            sizes = np.diff(starts, append=len(group))
            return tuple(
                np.repeat(each, sizes) for each in (starts, sizes, np.add.reduceat(label * 1.0, starts))
            )

        (group_start, _, group_hits), (tie_start, tied, tied_hits) = runs(group), runs(group, score)
        # A place in a tie holds a positive with chance hits / tied; given that, each place before it
        # holds one of the other positives with chance (hits - 1) / (tied - 1).
        earlier = hits_before[tie_start] - hits_before[group_start]
        hits = earlier + 1 + (positions - tie_start) * (tied_hits - 1) / np.maximum(tied - 1, 1)
        precision = tied_hits / tied * hits / (positions - group_start + 1)
        groups = np.count_nonzero((positions == group_start) & (group_hits > 0))
        return float((precision / np.maximum(group_hits, 1)).sum() / np.float64(groups))


ACCUMULATORS: dict[str, type[Accumulator]] = {each.name: each for each in (Mean, Auc, MeanAveragePrecision)}
