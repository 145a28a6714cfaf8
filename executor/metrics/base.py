"""The base of all metrics: weights, masks, and totals that can be merged."""

from collections.abc import Mapping
from typing import ClassVar, Self

import numpy as np

from slotgraph.graph.errors import DataError

Columns = dict[str, np.ndarray]
_GATHERED_EXAMPLES = 1 << 17


def _size(columns: Mapping[str, np.ndarray]) -> int:
    return len(next(iter(columns.values()), ()))


class Accumulator:
    """Accumulates a metric. Batches are buffered and added together, which costs far less than one by one."""

    name: ClassVar[str]
    when_empty: ClassVar[float] = float("nan")

    def __init__(self, totals: Columns | None = None) -> None:
        self._totals = totals or {}
        self._gathered: list[Mapping[str, np.ndarray]] = []
        self._gathered_examples = 0

    def add(self, batch: Mapping[str, np.ndarray]) -> None:
        """Adds a batch. Examples with a false `mask` or a `weight` of 0 are left out, whatever they hold."""
        self._gathered.append(batch)
        self._gathered_examples += _size(batch)
        # Absorbing copies the totals, so wait until the buffered examples are at least as many.
        if self._gathered_examples >= max(_GATHERED_EXAMPLES, _size(self._totals)):
            self._settle()

    def merge(self, other: Self) -> None:
        """Adds another accumulator's examples, as if they had been added here."""
        if other.name != self.name:
            raise TypeError(f"cannot merge {other.name} into {self.name}")
        self._absorb(other.totals())

    def totals(self) -> Columns:
        """Returns the accumulated state. These arrays are never modified."""
        self._settle()
        return self._totals

    def value(self) -> float:
        self._settle()
        with np.errstate(invalid="ignore", divide="ignore"):
            return float(self._value(self._totals)) if self._totals else self.when_empty

    def _settle(self) -> None:
        if not self._gathered:
            return
        gathered, self._gathered, self._gathered_examples = self._gathered, [], 0
        joined = {role: np.concatenate([batch[role] for batch in gathered]).ravel() for role in gathered[0]}
        weight = joined.get("weight", np.ones(_size(joined))).astype(np.float64)
        weight = joined["weight"] = np.where(joined.pop("mask", True), weight, 0)
        if not (weight >= 0).all():
            raise DataError(f"a metric's weight is {weight[~(weight >= 0)][0]}, but weights start at 0")
        if not (counted := weight > 0).all():
            joined = {role: column[counted] for role, column in joined.items()}
        if counted.any():
            self._absorb(self._summary(joined))

    def _absorb(self, new: Columns) -> None:
        if new:
            both = {key: np.append(self._totals.get(key, value[:0]), value) for key, value in new.items()}
            self._totals = self._compacted(both)

    def _summary(self, examples: Columns) -> Columns:
        """Summarises examples as columns that can be concatenated with other summaries."""
        return examples

    def _compacted(self, totals: Columns) -> Columns:
        return totals

    def _value(self, totals: Columns) -> float:
        raise TypeError("use one of Accumulator's subclasses")


def run_starts(*sorted_columns: np.ndarray) -> np.ndarray:
    """Returns the index at which each run of equal rows begins."""
    changes = np.logical_or.reduce([column[1:] != column[:-1] for column in sorted_columns])
    return np.flatnonzero(np.append(True, changes))
