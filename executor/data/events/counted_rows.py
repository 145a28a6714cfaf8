"""Takes from a log's rows what the counters need, and tells the rows that were counted before."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from slotgraph.executor.data.columns import Block, values_of
from slotgraph.executor.data.features.infer.leaks import row_keys
from slotgraph.executor.data.features.log_spec import (
    HIDDEN_KEY,
    HIDDEN_PRESENCE,
    HIDDEN_VALUE,
    Counters,
)
from slotgraph.executor.data.features.plan.reference import KNOWN_LABEL, TIME
from slotgraph.executor.data.tokens import mix

_OUTCOME_BITS = 16


class Rows(NamedTuple):
    """What the counters need of some rows of a log. The rows are along the last axis."""

    times: np.ndarray
    labels: np.ndarray  # NaN where there is none
    weights: np.ndarray  # of the labels
    keys: np.ndarray  # one for each counter
    compared: np.ndarray
    averaged: np.ndarray  # NaN where there is none

    @classmethod
    def of(cls, block: Block, spec: Counters, negatives_kept: float = 1.0) -> "Rows":
        def column(name: str) -> np.ndarray:
            return values_of(block.columns[name]).ravel()

        names = {name for each in spec.keys for name in each.own_values}
        parts = {name: mix(column(HIDDEN_KEY + name).view(np.uint64)) for name in names}
        keys = np.zeros((len(spec.keys), block.size), np.uint64)
        for own, counter in zip(keys, spec.keys, strict=True):
            if counter.key:
                own[:] = row_keys([parts[name] for name in counter.key])
        labels = column(KNOWN_LABEL) if KNOWN_LABEL in block.columns else np.full(block.size, np.nan)
        weights = np.where(labels == 0, 1 / negatives_kept, ~np.isnan(labels))
        compared = [parts[name] >> np.uint64(11) for name in spec.compared]  # exact in float64
        averaged = [
            np.where(column(HIDDEN_PRESENCE + name), column(HIDDEN_VALUE + name), np.nan)
            for name in spec.averaged
        ]
        matrices = (np.array(each, float).reshape(len(each), block.size) for each in (compared, averaged))
        return cls(column(TIME), labels.astype(float), weights, keys, *matrices)

    @classmethod
    def none(cls, spec: Counters) -> "Rows":
        matrices = (np.empty((len(each), 0)) for each in (spec.compared, spec.averaged))
        return cls(np.empty(0), np.empty(0), np.empty(0), np.empty((len(spec.keys), 0), np.uint64), *matrices)

    @property
    def size(self) -> int:
        return len(self.times)

    def take(self, rows: np.ndarray | slice) -> "Rows":
        return Rows._make(
            each[..., rows] if isinstance(rows, slice) else each.take(rows, -1) for each in self
        )

    @staticmethod
    def merged(parts: Sequence["Rows"]) -> "Rows":
        """Joins one or more runs of rows, in order of time."""
        if len(parts := [each for each in parts if each.size] or parts[:1]) == 1:
            return parts[0]
        rows = Rows._make(np.concatenate(each, -1) for each in zip(*parts, strict=True))
        return rows.take(rows.times.argsort(kind="stable")) if (np.diff(rows.times) < 0).any() else rows

    def fingerprints(self) -> np.ndarray:
        """Returns a hash of each row's time and keys, with one of its outcomes in the low bits."""
        hashes = row_keys([mix(self.times.view(np.uint64)), *self.keys])
        outcomes = np.zeros(self.size, np.uint64)
        for values in (self.labels, *self.averaged):
            outcomes = mix(outcomes + np.nan_to_num(values, nan=np.inf).view(np.uint64))
        return mix(hashes) << _OUTCOME_BITS | outcomes >> 64 - _OUTCOME_BITS


def _beyond(hashes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Marks the hashes that are left once each of the others has taken away one that equals it."""
    order, others, is_left = hashes.argsort(kind="stable"), np.sort(others), np.empty(len(hashes), bool)
    own = hashes[order]
    earlier_copies = np.arange(len(own)) - own.searchsorted(own)
    is_left[order] = earlier_copies >= others.searchsorted(own, "right") - others.searchsorted(own)
    return is_left


def not_among(fingerprints: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """Returns the positions of the new rows. One whose label has changed is the same event still."""
    new = np.flatnonzero(_beyond(fingerprints, counted))
    unmatched = counted[_beyond(counted, fingerprints)]
    return new[_beyond(fingerprints[new] >> _OUTCOME_BITS, unmatched >> _OUTCOME_BITS)]
