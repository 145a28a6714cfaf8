"""Fits bucket boundaries, means and standard deviations on a bounded sample of the rows."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from slotgraph.executor import native
from slotgraph.executor.data.columns import values_of
from slotgraph.executor.data.features.plan.buffers import Extracted
from slotgraph.executor.data.features.plan.encoders import signed_log
from slotgraph.executor.data.features.spec import Numeric
from slotgraph.executor.data.records import RecordField
from slotgraph.executor.data.tokens import mix
from slotgraph.executor.distributed.process_group import ProcessGroup

SAMPLE_ROWS = 1 << 18


class RowSample:
    """A uniform sample of some features' numbers, which is the same however the rows are cut into chunks."""

    def __init__(self, features: Sequence[Numeric], fields: Sequence[RecordField]) -> None:
        self._features, self._fields = features, fields
        numbers = {field.name: number for number, field in enumerate(fields)}
        self._columns = [(numbers[feature.name], feature.width) for feature in features]
        self._edges = [0, *accumulate(feature.width for feature in features)]
        self._dtypes = [fields[numbers[feature.name]].dtype for feature in features]
        self._parts = [(np.empty(0, np.uint64), np.empty((0, self._edges[-1])))]  # ordinals and numbers
        self._everyones: list[np.ndarray] = []  # the ordinals in all workers' samples
        self._seen = self._held = 0
        self._bound = 2**64 - 1

    def skip(self, rows: int) -> None:
        """Skips rows that another worker samples. They still count, so that all workers thin alike."""
        if self._features:
            self._thin(self._drawn(rows))

    def add(self, examples: Extracted) -> None:
        if self._features:
            first, ordinals = self._seen, self._drawn(examples.size)
            self._parts.append((ordinals, self._numbers(examples, ordinals.astype(np.int64) - first)))
            self._thin(ordinals)

    def _drawn(self, rows: int) -> np.ndarray:
        ordinals, self._seen = np.arange(self._seen, self._seen + rows, dtype=np.uint64), self._seen + rows
        return ordinals[mix(ordinals) <= self._bound]

    def _thin(self, drawn: np.ndarray) -> None:
        self._everyones.append(drawn)
        self._held += len(drawn)
        while self._held > SAMPLE_ROWS:
            self._bound //= 2
            self._everyones = [(every := np.concatenate(self._everyones))[mix(every) <= self._bound]]
            self._held = len(self._everyones[0])
            ordinals, values = map(np.concatenate, zip(*self._parts, strict=True))
            kept = mix(ordinals) <= self._bound
            self._parts = [(ordinals[kept], values.compress(kept, 0))]

    def pool(self, workers: ProcessGroup) -> None:
        """Merges the workers' samples into the one that a single process would have drawn."""
        ordinals, values = map(np.concatenate, zip(*self._parts, strict=True))
        everyones = workers.gather("fitting", {"ordinals": ordinals, "values": values})
        ordinals, values = (
            np.concatenate([each[key] for each in everyones]) for key in ("ordinals", "values")
        )
        order = np.argsort(ordinals, kind="stable")
        self._parts = [(ordinals[order], values.take(order, 0))]

    def _numbers(self, examples: Extracted, rows: np.ndarray) -> np.ndarray:
        if core := native.core():
            return core.take_numbers(examples.words, self._columns, rows + examples.start).reshape(
                -1, self._edges[-1]
            )
        columns = examples.block(self._fields).columns
        return np.hstack([values_of(columns[feature.name])[rows] for feature in self._features])

    def states(self) -> dict[str, np.ndarray]:
        """Returns each feature's bucket boundaries, or its means and standard deviations."""
        values = np.concatenate([values for _, values in self._parts])
        return {
            feature.name: _state(
                feature, np.ascontiguousarray(values[:, first : first + feature.width], dtype)
            )
            for feature, first, dtype in zip(self._features, self._edges, self._dtypes, strict=False)
        }


def _state(feature: Numeric, values: np.ndarray) -> np.ndarray:
    if isinstance(feature.buckets, int):
        return _quantile_boundaries(values[~np.isnan(values)], feature.buckets)
    masked = np.ma.masked_invalid((signed_log(values) if feature.log else values).astype(np.float64))
    deviations = masked.std(axis=0).filled(0)
    return np.stack([masked.mean(axis=0).filled(0), np.where(deviations > 0, deviations, 1)])


def _quantile_boundaries(values: np.ndarray, buckets: int) -> np.ndarray:
    """Returns the boundaries of buckets with about equal counts.

    Each bucket takes an even share of what is left, so a very common value, such as 0, costs only one.
    """
    distinct, counts = np.unique(values, return_counts=True)
    ends = np.cumsum(counts)
    starts: list[int] = []
    taken = 0
    for left in range(buckets, 1, -1):
        start = int(np.searchsorted(ends, taken + (len(values) - taken) / left)) + 1
        if start >= len(distinct):
            break
        starts.append(start)
        taken = ends[start - 1]
    return distinct[starts]
