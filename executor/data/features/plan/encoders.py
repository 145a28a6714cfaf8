"""Encodes keys and numbers as the values that the model reads. This is the fitted half of a feature.

This is the reference for the native core's encoding.h, to which each encoder describes itself.
"""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from slotgraph.executor.data.features.plan.cells import MISSING_KEY, amount_dtype
from slotgraph.executor.data.features.spec import Feature, IdFeature, Numeric
from slotgraph.executor.data.id_map import new_id_map
from slotgraph.executor.data.tokens import mix

# In the order of the native core's Encoding::Kind.
Kind = enum.IntEnum("Kind", "KEYS HASHED VOCABULARY BUCKETS SCALED NUMBER TEXT", start=0)


class Encoding(NamedTuple):
    """An encoder as plain data, for the native core."""

    kind: Kind
    hashed_rows: int = 0  # besides the one for a missing value
    vocabulary: Any = 0
    numbers: Sequence[float] = ()  # the boundaries of buckets; or all the means, and then the deviations
    log: bool = False


def table_of(feature: Feature) -> str:
    """Returns a feature's table name. Features with the same table share their statistics and encoder."""
    return feature.table_name if isinstance(feature, IdFeature) else feature.name


def needs_fitting(feature: Feature) -> bool:
    if isinstance(feature, Numeric):
        return feature.standardize or isinstance(feature.buckets, int)
    return feature.encoding == "vocabulary"


def signed_log(values: np.ndarray) -> np.ndarray:
    return np.copysign(np.log1p(np.abs(values)), values)


class FeatureEncoder(Protocol):
    """Turns one feature's keys or numbers into the values that the model reads."""

    dtype: str
    rows: int | None  # of the table that the ids index, if they are bounded
    encoding: Encoding

    def __call__(self, values: np.ndarray) -> np.ndarray: ...


class Vocabulary:
    """Maps keys to embedding rows.

    Row 0 is a missing value, unknown keys are hashed into the next `unknown_rows`, and the known keys follow.
    """

    dtype = "int64"

    def __init__(self, keys: np.ndarray, unknown_rows: int) -> None:
        self.unknown_rows = unknown_rows
        self.rows: int | None = 1 + unknown_rows + len(keys)
        self._map = new_id_map()
        self._map.insert(np.ascontiguousarray(keys, np.uint64))
        self.encoding = Encoding(Kind.VOCABULARY, unknown_rows, self._map)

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
    """Encodes ids without fitting: as hashed rows, as raw ids or, with no `rows`, as the 64-bit keys."""

    def __init__(self, feature: IdFeature) -> None:
        self.rows = feature.rows
        self.dtype = "int64" if feature.rows else "uint64"
        self._hashes = feature.encoding == "hash"
        self.encoding = (
            Encoding(Kind.HASHED, self.rows - 1) if self._hashes and self.rows else Encoding(Kind.KEYS)
        )

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return _hashed(values, self.rows) if self._hashes and self.rows else values.view(self.dtype)


class Buckets:
    """Maps numbers to buckets. Row 0 is a missing value, and a boundary belongs to the bucket above it."""

    dtype = "int64"

    def __init__(self, boundaries: np.ndarray) -> None:
        self.rows: int | None = len(boundaries) + 2
        self._boundaries = boundaries
        self.encoding = Encoding(Kind.BUCKETS, numbers=boundaries.tolist())

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(values), 0, 1 + np.searchsorted(self._boundaries, values, side="right"))


class Scaling:
    """Log-scales and standardises numbers, as configured.

    A missing value becomes 0, the standardised mean.
    """

    dtype = "float32"
    rows: int | None = None

    def __init__(self, log: bool, moments: np.ndarray | None) -> None:
        self._log = log
        self._moments = moments
        self.encoding = Encoding(
            Kind.SCALED, numbers=() if moments is None else moments.ravel().tolist(), log=log
        )

    def __call__(self, values: np.ndarray) -> np.ndarray:
        if self._log:
            values = signed_log(values)
        if self._moments is not None:
            values = (values - self._moments[0]) / self._moments[1]
        return np.where(np.isnan(values), 0, values).astype(np.float32)


def boundaries_of(feature: Numeric, state: np.ndarray | None, version: int) -> np.ndarray:
    return np.array(feature.buckets, amount_dtype(version)) if state is None else state


def make_encoder(feature: Feature, state: np.ndarray | None, version: int) -> FeatureEncoder:
    if not isinstance(feature, Numeric):
        return Unfitted(feature) if state is None else Vocabulary(state, feature.unknown_rows)
    if feature.buckets is None:
        return Scaling(feature.log, state)
    return Buckets(boundaries_of(feature, state, version))
