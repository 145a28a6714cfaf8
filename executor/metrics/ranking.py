"""Metrics within groups. Tied scores get what a random order of them would give on average.

A group's examples may arrive at any time, so every example is kept.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from slotgraph.executor.metrics.base import Accumulator, Columns, run_starts


class _Runs:
    """The runs of equal rows in sorted columns. Every method but `sums` returns a value for each row."""

    def __init__(self, *columns: np.ndarray) -> None:
        self.starts = run_starts(*columns)
        self.sizes = np.diff(self.starts, append=len(columns[0]))
        self.size = self.sizes.repeat(self.sizes)
        self.place = np.arange(len(columns[0])) - self.starts.repeat(self.sizes)

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Returns the sum of `values` in each run."""
        return np.add.reduceat(values, self.starts, dtype=np.float64)

    def total(self, values: np.ndarray) -> np.ndarray:
        return self.sums(values).repeat(self.sizes)

    def first(self, values: np.ndarray) -> np.ndarray:
        return values[self.starts].repeat(self.sizes)

    def before(self, values: np.ndarray) -> np.ndarray:
        """Returns, for each row, the sum over the earlier rows of its run."""
        running = np.cumsum(values, dtype=np.float64) - values
        return running - self.first(running)


class _Ranking(NamedTuple):
    """Examples sorted by group, and then by descending score."""

    columns: Columns
    groups: _Runs
    ties: _Runs

    @classmethod
    def of(cls, columns: Columns) -> "_Ranking":
        order = np.lexsort((-columns["score"], columns["group"]))
        ranked = {role: column[order] for role, column in columns.items()}
        return cls(ranked, _Runs(ranked["group"]), _Runs(ranked["group"], ranked["score"]))

    def above(self, values: np.ndarray) -> np.ndarray:
        """Returns, for each example, the sum over its group's examples that have a higher score."""
        return self.ties.first(self.groups.before(values))

    def pairs(self, better: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each group's weight of correctly ordered (better, other) pairs, and of all such pairs."""
        weight = self.columns["weight"].astype(np.float64)
        high, low = weight * better, weight * (1 - better)
        right = low * (self.above(high) + self.ties.total(high) / 2)
        return self.groups.sums(right), self.groups.sums(high) * self.groups.sums(low)


class _Grouped(Accumulator):
    """A metric that ranks each group's examples, and averages over the groups."""

    def _summary(self, examples: Columns) -> Columns:
        types: dict[str, DTypeLike] = {"group": np.uint64, "score": examples["score"].dtype}
        return {role: column.astype(types.get(role, np.float32)) for role, column in examples.items()}

    def _value(self, totals: Columns) -> float:
        return float("nan") if np.isnan(totals["score"]).any() else self._of(_Ranking.of(totals))

    def _of(self, ranking: _Ranking) -> float:
        """Returns the metric's mean over the groups where it is defined."""
        values, weights = self._each(ranking), self._group_weights(ranking)
        defined = ~np.isnan(values)
        return float((values * weights)[defined].sum() / weights[defined].sum())

    def _each(self, ranking: _Ranking) -> np.ndarray:
        raise TypeError("use one of the ranking metrics")

    def _group_weights(self, ranking: _Ranking) -> np.ndarray:
        return ranking.groups.sums(ranking.columns["weight"]) / ranking.groups.sizes


class MeanAveragePrecision(_Grouped):
    """The groups' mean average precision."""

    name = "map"

    def _each(self, ranking: _Ranking) -> np.ndarray:
        hit, groups, ties = ranking.columns["label"] > 0, ranking.groups, ranking.ties
        tied_hits = ties.total(hit)
        # A place in a tie holds a positive with chance hits / tied; given that, each place before it
        # holds one of the other positives with chance (hits - 1) / (tied - 1).
        hits = ranking.above(hit) + 1 + ties.place * (tied_hits - 1) / np.maximum(ties.size - 1, 1)
        return groups.sums(tied_hits / ties.size * hits / (groups.place + 1)) / groups.sums(hit)


class MeanReciprocalRank(_Grouped):
    """The groups' mean of 1 / the rank of their first relevant example."""

    name = "mrr"

    def _each(self, ranking: _Ranking) -> np.ndarray:
        hit, groups, ties = ranking.columns["label"] > 0, ranking.groups, ranking.ties
        # The chance that a place holds a positive, given that the tie's earlier places don't.
        chance = np.minimum(ties.total(hit) / (ties.size - ties.place), 1)
        certain = chance == 1
        unmet = np.exp(groups.before(np.log1p(-np.where(certain, 0, chance)))) * (groups.before(certain) == 0)
        return np.where(groups.sums(hit) > 0, groups.sums(unmet * chance / (groups.place + 1)), np.nan)


class Ndcg(_Grouped):
    """The groups' mean normalised discounted cumulative gain."""

    name = "ndcg"

    def _each(self, ranking: _Ranking) -> np.ndarray:
        columns, groups, ties = ranking
        gain = columns["label"]
        discount = (groups.place < columns.get("cutoff", np.inf)) / np.log2(groups.place + 2)
        ideal = gain[np.lexsort((-gain, columns["group"]))]
        return groups.sums(ties.total(gain) / ties.size * discount) / groups.sums(ideal * discount)


class UserAuc(_Grouped):
    """The groups' mean AUC, weighted by their sizes."""

    name = "user_auc"

    def _each(self, ranking: _Ranking) -> np.ndarray:
        right, every = ranking.pairs(ranking.columns["label"])
        return np.where(every > 0, right / every, np.nan)

    def _group_weights(self, ranking: _Ranking) -> np.ndarray:
        return ranking.groups.sums(ranking.columns["weight"])


class UnweightedUserAuc(UserAuc):
    """The groups' mean AUC, with equal weight for each group."""

    name = "unweighted_user_auc"

    def _group_weights(self, ranking: _Ranking) -> np.ndarray:
        return np.ones(len(ranking.groups.sizes))


class PairRatio(_Grouped):
    """The ratio of correctly ordered pairs to wrongly ordered ones."""

    name = "pair_ratio"

    def _of(self, ranking: _Ranking) -> float:
        columns = ranking.columns
        groups, grades = (np.unique(columns[role], return_inverse=True)[1] for role in ("group", "label"))
        right = every = np.float64(0)
        # Each pair of unequal grades is counted at the highest bit in which they differ.
        for bit in range(int(grades.max()).bit_length()):
            alike = groups * (grades.max() + 1) + (grades >> (bit + 1))
            part = _Ranking.of(columns | {"group": alike, "label": (grades >> bit) & 1})
            found = part.pairs(part.columns["label"])
            right, every = right + found[0].sum(), every + found[1].sum()
        return float(right / max(every - right, np.float64(0)))
