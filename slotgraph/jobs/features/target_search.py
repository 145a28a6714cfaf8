"""Chooses the features, and the combinations of them, whose target means are worth an input."""

import heapq
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np

from slotgraph.executor.data.columns import Block, values_of
from slotgraph.executor.data.events.fold import before_unit, combined, fold_sums
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.jobs.features.target_means import countable, is_list, label_of, moments
from slotgraph.jobs.settings.values import TargetMean

MOST_FEATURES, _MOST_COMBINATIONS, _MOST_PARTS = 40, 24, 6
_LEAST_EVIDENCE, _CHANCE = (
    2.25,
    3.5,
)  # in standard errors. The best of many useless means may reach the latter
_LEAST_GAIN = 1e-4  # of the variance that is left
_LEAST_REPEATS = 0.1  # the share of the examples whose key has come before
_PERIODS = 8
_COMBINED_PRIOR = 4  # times a feature's, as what its parts leave unexplained is smaller
_SEARCH_BITS, _MOST_BITS, _ROOMY_ROWS = 18, 22, 1 << 17
_PENALTY = 5.0
Names = tuple[str, ...]


def evidence_of(inputs: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Returns each input's correlation with the residuals, in standard errors."""
    products = inputs * residuals.astype(inputs.dtype)
    found = np.abs(products.sum(1)) / np.maximum(np.sqrt(np.einsum("ij,ij->i", products, products)), 1e-30)
    # Training would not learn to use an input that is mostly 0.
    return found * (np.count_nonzero(products, axis=1) >= _LEAST_REPEATS * len(residuals))


def residuals_after(inputs: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Subtracts a ridge fit on these inputs."""
    inputs = inputs.astype(float, copy=False)
    weights = np.linalg.solve(inputs @ inputs.T + _PENALTY * np.eye(len(inputs)), inputs @ residuals)
    return residuals - weights @ inputs


class Residuals(Protocol):
    """The part of some examples' labels that has yet to be explained by keys."""

    def evidence(self, names: Names) -> float: ...

    def explain(self, by: list[Names]) -> None: ...


class _Sample:
    """Examples' ids, and the part of their standardised labels that has yet to be explained."""

    def __init__(
        self, block: Block, labels: np.ndarray, is_first: np.ndarray, prior: float, rows: dict[str, int]
    ) -> None:
        self._rows = rows  # of each feature's table
        self._block, self._residuals, self._visible, self._prior = block, labels, before_unit(is_first), prior
        self._weights, self._sums = np.ones(block.size), np.empty((2**_SEARCH_BITS, 2))

    def means(self, names: Names) -> np.ndarray:
        """Returns, for each example, the mean residual of the earlier examples that have its ids."""
        bits = min(math.prod(self._rows[name] for name in names).bit_length() + 2, _SEARCH_BITS)
        keys, sums = combined([self._block.columns[name] for name in names], bits), self._sums[: 2**bits]
        sums.fill(0)
        keys = keys if names[1:] else keys._replace(rows=keys.rows & (2**bits - 1))
        prior = self._prior * (_COMBINED_PRIOR if names[1:] else 1)
        return fold_sums(sums, keys, self._residuals, self._weights, self._visible, prior)[:, 0].astype(float)

    def evidence(self, names: Names) -> float:
        return float(evidence_of(self.means(names)[None], self._residuals)[0])

    def explain(self, by: list[Names]) -> None:
        self._residuals = residuals_after(np.stack([self.means(names) for names in by]), self._residuals)


def _by_chance(candidates: int, rank: int) -> float:
    """Returns the evidence that the candidate of this rank would have if all were useless."""
    return math.sqrt(2 * math.log(candidates / rank))


def best_combinations(
    sample: Residuals,
    first: Iterable[Names],
    features: list[str],
    lists: set[str],
    least: float,
    most: int = _MOST_COMBINATIONS,
    most_parts: int = _MOST_PARTS,
) -> dict[Names, float]:
    """Chooses greedily among the `first` candidates, and among the chosen ones with one more feature.

    Returns each one's evidence. A choice seldom adds to another's, so only the leader is tested again.
    """
    queue, tried, chosen = list[tuple[float, Names, int]](), set[frozenset[str]](), dict[Names, float]()

    def offer(names: Names) -> None:
        if (
            (key := frozenset(names)) not in tried
            and len(key) == len(names) <= most_parts
            and len(key & lists) < 2
        ):
            tried.add(key)
            heapq.heappush(queue, (-math.inf, names, -1))

    for names in first:
        offer(names)
    while queue and len(chosen) < most:
        negated, names, measured_after = heapq.heappop(queue)
        if measured_after == len(chosen):
            if -negated < _by_chance(len(tried), len(chosen) + 1):
                break
            chosen[names] = -negated
            sample.explain([names])
            for name in features:
                offer((*names, name))
        elif (evidence := sample.evidence(names)) >= least:
            heapq.heappush(queue, (-evidence, names, len(chosen)))
    return chosen


def _bits(names: Names, sample: Block, examples: int) -> int:
    """Returns the bits of a combination's table. New keys keep coming, but more slowly than the examples."""
    counts = np.bincount(combined([sample.columns[name] for name in names], _MOST_BITS).rows)
    distinct = np.count_nonzero(counts) + np.sum(counts == 1) * max(examples / sample.size - 1, 0) ** 0.7
    rows = max(2 * distinct, min(16 * distinct, _ROOMY_ROWS), 2)  # a small table can afford few collisions
    return min(math.ceil(math.log2(rows)), _MOST_BITS)


class Found(NamedTuple):
    """Target means, and the share of the label's variance that the combinations among them explain."""

    means: list[TargetMean]
    gain: float = 0.0


def worthwhile_means(
    features: FittedFeatures, block: Block, examples: int, width: int, *, in_time: bool
) -> Found:
    """Returns the target means that a sample of the job's `examples`, without copies, gives evidence for.

    It combines the `width` strongest features.
    A sample that is `in_time` is cut into periods, and a mean counts only if it holds in later ones.
    """
    label = label_of(features)
    known = {name: each for name, each in countable(features).items() if name in block.columns}
    labels = values_of(block.columns[label.name]).ravel().astype(float) if label else np.zeros(1)
    if label is None or not known or not labels.std():
        return Found([])
    is_first = np.arange(block.size) % (-(-block.size // _PERIODS) if in_time else 1) == 0
    prior = float(moments(label, labels.mean())[2])
    sample = _Sample(
        block,
        (labels - labels.mean()) / labels.std(),
        is_first,
        prior,
        {name: each.rows or 0 for name, each in known.items()},
    )
    evidence = {name: sample.evidence((name,)) for name in known}
    strongest = sorted(known, key=evidence.__getitem__, reverse=True)
    ranks = {name: rank for rank, name in enumerate(strongest[:MOST_FEATURES], 1)}
    bars = {name: max(_LEAST_EVIDENCE, _by_chance(len(known), rank)) for name, rank in ranks.items()}
    singles = [name for name in known if evidence[name] >= bars.get(name, math.inf)]
    for _ in range(2 if singles else 0):
        sample.explain([(name,) for name in singles])
    # A mean takes time on every example, so a longer log asks more of it.
    least = max(_LEAST_EVIDENCE * (1 + examples / 100_000) ** 0.15, math.sqrt(_LEAST_GAIN * block.size))
    lists = {name for name, each in known.items() if is_list(each)}
    parts = strongest[:width]
    chosen = best_combinations(sample, itertools.combinations(parts, 2), parts, lists, least)
    # A number's buckets are few and full, so their embeddings do as well.
    means = [
        TargetMean(features=(name,))
        for name in singles
        if not known[name].ordered and (known[name].rows or 0) <= 2**_MOST_BITS
    ]
    means += [TargetMean(features=each, bits=_bits(each, block, examples)) for each in chosen]
    return Found(means, sum(max(each**2 - _CHANCE**2, 0) for each in chosen.values()) / block.size)
