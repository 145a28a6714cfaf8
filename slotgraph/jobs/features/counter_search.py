"""Chooses the keys, and their combinations and half-lives, whose recent events bear on the label."""

import itertools
import math

import numpy as np

from slotgraph.executor.data.columns import Block, values_of
from slotgraph.executor.data.events.fold import (
    NOWHERE,
    DecayedSums,
    Events,
    LatestValues,
    Queries,
    Timing,
    old_enough,
)
from slotgraph.executor.data.features.log_spec import HIDDEN_KEY, Counter, Counters, seconds_in
from slotgraph.executor.data.features.plan.reference import KNOWN_LABEL, TIME
from slotgraph.executor.data.id_map import new_id_map
from slotgraph.jobs.features.target_search import Names, best_combinations, evidence_of, residuals_after

_LADDER = ("10s", "2m", "15m", "1h", "4h", "1d", "7d", "30d", "180d")
MOST_KEYS, _MOST_COMBINATIONS, _MOST_COMBINED, _MOST_PARTS, _MOST_SAME = 6, 4, 10, 3, 2
_LEAST_GROWTH = 1.02  # of the number of keys, for a column to add anything to others
_EVENTS_FOR_A_MEAN = 5
_LEAST_EVIDENCE = 3.5  # in standard errors


class _Sample:
    """A stretch of the log in order of time, and the part of its labels that has yet to be explained."""

    def __init__(self, block: Block, names: list[str], spec: Counters, half_lives: list[str]) -> None:
        self._times, self._labels = (
            values_of(block.columns[name]).ravel().astype(float) for name in (TIME, KNOWN_LABEL)
        )
        self._ids = {
            name: new_id_map().insert(values_of(block.columns[HIDDEN_KEY + name]).ravel().view(np.uint64))
            for name in names
        }
        self._residuals = (self._labels - self._labels.mean()) / self._labels.std()
        self._delay, self._prior, self._ones = (
            seconds_in(spec.label_delay),
            spec.moments[2],
            np.ones(block.size),
        )
        self._visible = {delay: old_enough(self._times, self._times, delay) for delay in (0, self._delay)}
        self._rates = np.array([1 / seconds_in(each) for each in half_lives])
        self._cardinalities: dict[frozenset[str], int] = {}
        self.best_rungs: dict[Names, int] = {}

    def _rows(self, names: Names) -> np.ndarray:
        """Numbers the distinct keys, and notes how many there are."""
        rows = np.zeros(len(self._times), np.int64)
        for name in names:
            rows = rows * (self._ids[name].max() + 1) + self._ids[name]
        rows = new_id_map().insert(rows.view(np.uint64)) if names[1:] else rows
        self._cardinalities[frozenset(names)] = int(rows.max()) + 1
        return rows

    def cardinality(self, names: Names) -> int:
        if frozenset(names) not in self._cardinalities:
            self._rows(names)
        return self._cardinalities[frozenset(names)]

    def settles(self, names: Names, other: str) -> bool:
        """Returns whether these columns all but decide the other, as an item does its brand."""
        return self.cardinality((*names, other)) < _LEAST_GROWTH * self.cardinality(names)

    def is_redundant(self, names: Names) -> bool:
        return any(self.settles(tuple(each for each in names if each != name), name) for name in names)

    def _fold(
        self,
        names: Names,
        fold: DecayedSums | LatestValues,
        delay: float,
        weights: np.ndarray,
        values: np.ndarray,
        width: int,
    ) -> np.ndarray:
        rows = self._rows(names)
        state, seen = np.full((rows.max() + 1, fold.width), -np.inf), np.empty((len(rows), width), np.float32)
        queries, timing = (
            Queries(rows, self._times, self._visible[delay], values),
            Timing(-math.inf, 1e300, delay, 1),
        )
        fold.run(state, Events(rows, self._times, weights, values), queries, timing, seen)
        return seen.T

    def means(self, names: Names, rates: np.ndarray) -> np.ndarray:
        """Returns the mean residual of each example's earlier events, at each of these rates of decay."""
        fold = DecayedSums(rates, self._prior * max(len(names), 1) ** 2, 0, NOWHERE, NOWHERE)
        return self._fold(names, fold, self._delay, self._ones, self._residuals, len(rates))

    def _inputs(self, names: Names) -> np.ndarray:
        """Adds, for a single column, how busy its value has been and when it was last seen."""
        means = self.means(names, self._rates)
        if len(names) != 1:
            return means
        fold = DecayedSums(self._rates[:-1], 1, NOWHERE, 0, len(self._rates) - 1)
        activity = np.log(self._fold(names, fold, 0, self._ones, self._ones, len(self._rates)) + 1e-3)
        return np.concatenate([means, activity - activity.mean(1, keepdims=True)])

    def evidence(self, names: Names) -> float:
        if self.is_redundant(names):
            return 0.0
        found = evidence_of(self._inputs(names), self._residuals)
        self.best_rungs[names] = int(found.argmax()) % len(self._rates)
        return float(found.max())

    def explain(self, by: list[Names]) -> None:
        self._residuals = residuals_after(
            np.concatenate([self._inputs(names) for names in by]), self._residuals
        )

    def explain_the_lasting(self, names: list[str]) -> list[str]:
        """Takes out what embeddings would learn anyway. Returns the names, the strongest first."""
        means = np.concatenate([self.means((name,), np.zeros(1)) for name in names])
        strengths = evidence_of(means, self._residuals)
        self._residuals = residuals_after(means, self._residuals)
        return [names[at] for at in np.argsort(-strengths, kind="stable")]

    def repeated(self, key: str, others: list[str]) -> dict[str, float]:
        """Returns the evidence for whether each of the others equals that of the key's last positive."""
        values = np.stack([self._ids[name] for name in others], 1).astype(float)
        fold = LatestValues(len(others), 0, NOWHERE)
        same = self._fold((key,), fold, self._delay, self._labels, values, len(others))
        found = evidence_of(same - same.mean(1, keepdims=True), self._residuals)
        return dict(zip(others, found.tolist(), strict=True))


def worthwhile_counters(
    block: Block, names: list[str], lasting: list[Names], spec: Counters, longest: str, examples: int
) -> list[Counter]:
    """Returns the counters that a stretch of the log gives evidence for. All get the `longest` half-life.

    The `lasting` keys get that alone, as target means, unless their recent events tell more.
    """
    times, labels = (values_of(block.columns[name]).ravel() for name in (TIME, KNOWN_LABEL))
    gaps = np.diff(np.unique(times))
    # A mean that fades long before it may be seen, or between two events, is only noise.
    least = max(seconds_in(spec.label_delay) / 4, float(np.median(gaps)) if len(gaps) else 0)
    ladder = [each for each in _LADDER if least <= seconds_in(each) <= seconds_in(longest) / 4]
    ladder = [each for at, each in enumerate(ladder) if at < 2 or seconds_in(each) <= np.ptp(times)]
    if not (ladder and names and labels.std()):
        return [Counter(half_lives=[*ladder[:2], longest])]
    # A counter takes time on every example, so a longer log asks more of it.
    least_evidence = _LEAST_EVIDENCE * (1 + examples / 100_000) ** 0.2
    sample = _Sample(block, names, spec, [*ladder, longest])
    strongest = sample.explain_the_lasting(names)
    sample.evidence(())
    sample.explain([()])
    parts = strongest[:_MOST_COMBINED]
    # Single columns go first, as a combination would take the credit for its parts.
    chosen = best_combinations(sample, [(name,) for name in names], [], set(), least_evidence, MOST_KEYS)
    pairs = itertools.combinations(parts, 2)
    chosen |= best_combinations(sample, pairs, parts, set(), least_evidence, _MOST_COMBINATIONS, _MOST_PARTS)
    same: dict[Names, list[str]] = {}
    for name in parts if spec.label == "binary" else ():
        others = [each for each in parts if not sample.settles((name,), each)]
        found = sample.repeated(name, others) if others and not sample.is_redundant((name,)) else {}
        best = sorted(found, key=found.__getitem__, reverse=True)[:_MOST_SAME]
        if best := [each for each in best if found[each] >= least_evidence]:
            same[name,] = best

    def lasting_half_lives(key: Names) -> list[str]:
        """A value's rate may drift more slowly than the sample can show, so it also gets a recent mean."""
        rate = len(times) / sample.cardinality(key) / max(np.ptp(times), 1)
        enough = (each for each in _LADDER[3:] if rate * seconds_in(each) >= _EVENTS_FOR_A_MEAN)
        recent = next((each for each in enough if least <= seconds_in(each) <= seconds_in(longest) / 4), None)
        return [recent, longest] if recent and len(key) == 1 else [longest]

    def half_lives(key: Names) -> list[str]:
        rung = max(min(sample.best_rungs[key] - 1, len(ladder) - 3), 0)
        return [*ladder[rung : rung + 3], longest]

    keys = dict.fromkeys([(), *chosen, *same])
    lasting = [key for key in lasting if set(key) not in map(set, keys) and not sample.is_redundant(key)]
    return [
        *(Counter(key=list(key), half_lives=half_lives(key), same=same.get(key, [])) for key in keys),
        *(Counter(key=list(key), half_lives=lasting_half_lives(key), labels_only=True) for key in lasting),
    ]
