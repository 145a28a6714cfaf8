"""The half of a feature that is fitted: statistics gathered in one pass, and the encoders made from them."""

from typing import Protocol

import numpy as np

from slotgraph.executor.data.features.cells import MISSING_KEY
from slotgraph.executor.data.features.spec import Feature, IdFeature, Numeric
from slotgraph.executor.data.id_map import new_id_map
from slotgraph.executor.data.tokens import mix

SAMPLE_ROWS = 1 << 18


class KeyCounts:
    """How often each key occurs."""

    def __init__(self) -> None:
        self._map = new_id_map()
        self._counts = np.zeros(16, np.int64)

    def add(self, keys: np.ndarray, counts: np.ndarray | int = 1) -> None:
        rows = self._map.insert(keys.ravel())
        if len(self._map) > len(self._counts):
            self._counts = np.pad(self._counts, (0, 2 * len(self._map) - len(self._counts)))
        np.add.at(self._counts, rows, counts)

    def items(self) -> tuple[np.ndarray, np.ndarray]:
        keys = self._map.keys()
        present = keys != MISSING_KEY
        return keys[present], self._counts[: len(keys)][present]


class RowSample:
    """A bounded, uniform sample, which is the same however the rows are cut into chunks."""

    def __init__(self) -> None:
        self._parts: list[tuple[np.ndarray, np.ndarray]] = []
        self._seen = self._held = 0
        self._bound = 2**64 - 1

    def add(self, values: np.ndarray) -> None:
        ranks = mix(np.arange(self._seen, self._seen + len(values), dtype=np.uint64))
        self._seen += len(values)
        self._keep(ranks, values)
        while self._held > SAMPLE_ROWS:
            parts, self._parts, self._held = self._parts, [], 0
            self._bound //= 2
            self._keep(*map(np.concatenate, zip(*parts, strict=True)))

    def _keep(self, ranks: np.ndarray, values: np.ndarray) -> None:
        kept = ranks <= self._bound
        self._parts.append((ranks[kept], values[kept]))
        self._held += int(kept.sum())

    def values(self) -> np.ndarray:
        return np.concatenate([values for _, values in self._parts])


def table_of(feature: Feature) -> str:
    """Features with the same one share their statistics and their encoder."""
    return feature.table_name if isinstance(feature, IdFeature) else feature.name


def new_statistics(feature: Feature) -> KeyCounts | RowSample | None:
    """None for a feature with nothing to fit."""
    if isinstance(feature, Numeric):
        return RowSample() if feature.standardize or isinstance(feature.buckets, int) else None
    return KeyCounts() if feature.encoding == "vocabulary" else None


def fitted_state(feature: Feature, statistics: KeyCounts | RowSample) -> np.ndarray:
    """A vocabulary's keys, bucket boundaries, or means and deviations."""
    if isinstance(statistics, KeyCounts):
        assert isinstance(feature, IdFeature)
        keys, counts = statistics.items()
        frequent = counts >= feature.min_count
        # The most frequent come first, so that the hot rows of a table share pages.
        return keys[frequent][np.argsort(-counts[frequent], kind="stable")[: feature.max_size]]
    assert isinstance(feature, Numeric)
    values = statistics.values()
    if isinstance(feature.buckets, int):
        return _quantile_boundaries(values[~np.isnan(values)], feature.buckets)
    masked = np.ma.masked_invalid((_signed_log(values) if feature.log else values).astype(np.float64))
    deviations = masked.std(axis=0).filled(0)
    return np.stack([masked.mean(axis=0).filled(0), np.where(deviations > 0, deviations, 1)])


def _quantile_boundaries(values: np.ndarray, buckets: int) -> np.ndarray:
    """Each bucket takes an even share of what is left, so a very common value, such as 0, costs only one."""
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


def _signed_log(values: np.ndarray) -> np.ndarray:
    return np.copysign(np.log1p(np.abs(values)), values)


class Encoder(Protocol):
    """Turns one feature's keys or numbers into the values that the model reads."""

    dtype: str
    rows: int | None  # of the table that the ids index, if they are bounded

    def __call__(self, values: np.ndarray) -> np.ndarray: ...


class Vocabulary:
    """Row 0 is a missing value, the next `unknown_rows` share out the unknown keys, and the known follow."""

    dtype = "int64"

    def __init__(self, keys: np.ndarray, unknown_rows: int) -> None:
        self.unknown_rows = unknown_rows
        self.rows: int | None = 1 + unknown_rows + len(keys)
        self._map = new_id_map()
        self._map.insert(np.ascontiguousarray(keys, np.uint64))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        keys = values.ravel()
        ids = self._map.find(keys)
        absent = np.flatnonzero(ids < 0)
        ids += 1 + self.unknown_rows
        ids[absent] = _hashed(keys[absent], 1 + self.unknown_rows)
        return ids.reshape(values.shape)


def _hashed(keys: np.ndarray, rows: int) -> np.ndarray:
    return np.where(keys == MISSING_KEY, 0, 1 + mix(keys) % np.uint64(rows - 1)).view(np.int64)


class Unfitted:
    """Hashed rows, raw ids, or with no `rows` the 64-bit keys themselves."""

    def __init__(self, feature: IdFeature) -> None:
        self.rows = feature.rows
        self.dtype = "int64" if feature.rows else "uint64"
        self._hashes = feature.encoding == "hash"

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return _hashed(values, self.rows) if self._hashes and self.rows else values.view(self.dtype)


class Buckets:
    """Row 0 is a missing value. A boundary belongs to the bucket above it."""

    dtype = "int64"

    def __init__(self, boundaries: np.ndarray) -> None:
        self.rows: int | None = len(boundaries) + 2
        self._boundaries = boundaries

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(values), 0, 1 + np.searchsorted(self._boundaries, values, side="right"))


class Scaling:
    """A missing value becomes 0, which after standardising is the mean."""

    dtype = "float32"
    rows: int | None = None

    def __init__(self, log: bool, moments: np.ndarray | None) -> None:
        self._log = log
        self._moments = moments

    def __call__(self, values: np.ndarray) -> np.ndarray:
        if self._log:
            values = _signed_log(values)
        if self._moments is not None:
            values = (values - self._moments[0]) / self._moments[1]
        return np.where(np.isnan(values), 0, values).astype(np.float32)


def make_encoder(feature: Feature, state: np.ndarray | None) -> Encoder:
    if not isinstance(feature, Numeric):
        return Unfitted(feature) if state is None else Vocabulary(state, feature.unknown_rows)
    if feature.buckets is None:
        return Scaling(feature.log, state)
    return Buckets(np.array(feature.buckets, np.float32) if state is None else state)
