"""Chooses the features, and the pairs of them, whose target means are worth an input."""

import heapq
import itertools
import math

import numpy as np

from slotgraph.executor import native
from slotgraph.executor.data.columns import Block, values_of
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.graph.ops.lookups import cross_multiplier, crossed
from slotgraph.jobs.features.target_means import countable, label_of, prior_examples
from slotgraph.jobs.settings.values import TargetMean

SAMPLE_ROWS = 1 << 17
_MOST_FEATURES, _MOST_PAIRS = 40, 16
_LEAST_EVIDENCE = 2.5  # in standard errors
_SEARCH_BITS, _MOST_BITS, _ROWS_FOR_A_PAIR = 18, 19, 4
_PENALTY, _MOST_TURNOVER = 5.0, 0.1
Names = tuple[str, ...]


class _Sample:
    """Examples' ids, and the part of their standardised labels that has yet to be explained."""

    def __init__(self, ids: dict[str, np.ndarray], labels: np.ndarray, prior: float) -> None:
        self._ids, self._residuals, self._prior = ids, labels, prior

    def rows(self, names: Names) -> np.ndarray:
        return crossed([self._ids[name] for name in names], _SEARCH_BITS)

    def means(self, names: Names) -> np.ndarray:
        """Returns, for each example, the mean residual of the other examples that have its ids."""
        prior = self._prior * len(names)
        if len(names) == 2 and (core := native.core()):
            (first, second), means = map(self._ids.get, names), np.empty(len(self._residuals))
            multiplier = cross_multiplier(_SEARCH_BITS)
            core.left_out_means(first, second, multiplier, _SEARCH_BITS, self._residuals, prior, means)
            return means
        rows = self.rows(names)
        others = np.bincount(rows, self._residuals)[rows] - self._residuals
        return others / (np.bincount(rows)[rows] + (prior - 1))

    def evidence(self, names: Names) -> float:
        """Returns the correlation of the leave-one-out means with the residuals, in standard errors."""
        means = self.means(names)
        error = math.sqrt((means @ means) * (self._residuals @ self._residuals) / len(means))
        return float(means @ self._residuals) / error if error else 0.0

    def explain(self, by: list[Names]) -> None:
        """Subtracts a ridge fit on these means from the residuals. A plain fit could read labels."""
        means = np.stack([self.means(names) for names in by])
        weights = np.linalg.solve(means @ means.T + _PENALTY * np.eye(len(by)), means @ self._residuals)
        self._residuals = self._residuals - weights @ means


def _is_enough(evidence: float, candidates: int, rank: int) -> bool:
    """Whether the evidence beats what chance gives the candidate of this rank, among so many."""
    return evidence >= max(_LEAST_EVIDENCE, math.sqrt(2 * math.log(candidates / rank)))


def _best_pairs(sample: _Sample, features: list[str]) -> list[Names]:
    """Chooses pairs greedily. A choice seldom adds to another's evidence, so only the leader is retested."""
    queue: list[tuple[float, Names, int]] = [
        (-math.inf, pair, -1) for pair in itertools.combinations(features, 2)
    ]
    heapq.heapify(queue)
    chosen, candidates = list[Names](), len(queue)
    while queue and len(chosen) < _MOST_PAIRS:
        negated, pair, measured_after = heapq.heappop(queue)
        if measured_after == len(chosen):
            if not _is_enough(-negated, candidates, len(chosen) + 1):
                break
            chosen.append(pair)
            sample.explain([pair])
        elif (evidence := sample.evidence(pair)) >= _LEAST_EVIDENCE:
            heapq.heappush(queue, (-evidence, pair, len(chosen)))
    return chosen


def _bits(rows: np.ndarray, examples: int) -> int:
    """Returns the bits of a pair's table, from a Good-Turing estimate of its cardinality."""
    counts = np.bincount(rows)
    distinct = np.count_nonzero(counts) + np.sum(counts == 1) * (examples / len(rows) - 1)
    return min(math.ceil(math.log2(_ROWS_FOR_A_PAIR * distinct)), _MOST_BITS)


def _comes_and_goes(ids: np.ndarray) -> bool:
    """Whether the last fifth of the rows has many more new ids than every fifth row has.

    Then examples come in sessions, and a target mean would leak labels from the same session.
    """
    places = np.arange(len(ids))
    late, scattered = (
        np.isin(ids[is_held], ids[~is_held], invert=True).mean()
        for is_held in (places >= len(ids) * 4 // 5, places % 5 == 0)
    )
    return bool(late > scattered + _MOST_TURNOVER)


def worthwhile_means(features: FittedFeatures, block: Block, examples: int) -> list[TargetMean]:
    """Returns the target means that a sample of the job's training `examples` gives evidence for."""
    label, known = label_of(features), countable(features)
    ids = {name: values_of(block.columns[name]).ravel().astype(np.int64) for name in known}
    if label is None or not known:
        return []
    labels = values_of(block.columns[label.name]).ravel().astype(float)
    if not (deviation := float(labels.std())):
        return []
    sample = _Sample(ids, (labels - labels.mean()) / deviation, prior_examples(label, deviation))
    evidence = {name: sample.evidence((name,)) for name in known}
    if any(evidence[name] >= _LEAST_EVIDENCE and _comes_and_goes(ids[name]) for name in known):
        return []
    strongest = sorted(known, key=evidence.__getitem__, reverse=True)[:_MOST_FEATURES]
    ranks = {name: rank for rank, name in enumerate(strongest, 1)}
    names = [name for name in known if name in ranks]
    sample.explain([(name,) for name in names])
    # A number's buckets are few and full, so their vectors do as well.
    singles = [
        name
        for name in names
        if _is_enough(evidence[name], len(known), ranks[name]) and not known[name].ordered
    ]
    return [TargetMean(features=(name,)) for name in singles] + [
        TargetMean(features=pair, bits=_bits(sample.rows(pair), examples))
        for pair in _best_pairs(sample, names)
    ]
