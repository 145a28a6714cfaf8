"""Detects leaks that flatter validation: a column that gives the label away, and rows seen in training."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from slotgraph.executor.data.columns import Block, Column, Ragged, values_of
from slotgraph.executor.data.features.spec import Feature, FeatureSpec, Numeric
from slotgraph.executor.data.tokens import mix

_LEAST_ROWS, _BUCKETS = 100, 64
_EXPLAINED = 0.9  # the leave-one-out share of the label's variance that counts as a leak


def one_key(column: Column) -> np.ndarray:
    """Hashes each row's values into one key."""
    values = values_of(column)
    keys = mix(
        (values.astype(np.float64) + 0).view(np.uint64)
        if values.dtype.kind == "f"
        else values.view(np.uint64)
    )
    if not isinstance(column, Ragged):
        return (keys * np.arange(1, 2 * keys.shape[1], 2, dtype=np.uint64)).sum(1, np.uint64)
    sums = np.append(np.uint64(0), keys.cumsum(dtype=np.uint64))
    return sums[column.offsets[1:]] - sums[column.offsets[:-1]]


def plain_key(column: Column) -> np.ndarray:
    """Returns a key for each row's values. A single id is its own key, which is quicker than a hash."""
    is_id = not isinstance(column, Ragged) and column.shape[1] == 1 and column.dtype.kind in "iu"
    return values_of(column).ravel().view(np.uint64) if is_id else one_key(column)


def row_keys(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Combines columns of keys into one key for each row."""
    keys = np.zeros(len(columns[0]) if columns else 0, np.uint64)
    for column in columns:
        keys *= np.uint64(0x9E3779B97F4A7C15)
        keys += column
    return keys


def example_keys(block: Block, spec: FeatureSpec) -> np.ndarray:
    """Returns a hash of each row's features and labels, so that equal rows have equal keys."""
    return row_keys([one_key(block.columns[each.name]) for each in (*spec.features, *spec.labels)])


def _classes(feature: Feature, column: Column) -> Iterator[np.ndarray]:
    """Yields ways to group the rows by this feature alone."""
    yield one_key(column)
    if isinstance(column, Ragged):
        yield column.lengths
    elif isinstance(feature, Numeric):
        yield np.searchsorted(np.sort(column[:, 0])[:: -(-len(column) // _BUCKETS)], column[:, 0])
    else:  # such as an order's id, which only a purchase has
        distinct, counts = np.unique(column, return_counts=True)
        yield column[:, 0] == distinct[counts.argmax()]


def _explained(classes: np.ndarray, labels: np.ndarray) -> float:
    """Returns the share of label variance that the groups explain, by leave-one-out target encoding."""
    _, places, counts = np.unique(classes, return_inverse=True, return_counts=True)
    others = counts[places] - 1
    guesses = np.where(
        others > 0, (np.bincount(places, labels)[places] - labels) / others.clip(1), labels.mean()
    )
    return float(1 - np.mean((labels - guesses) ** 2) / labels.var())


def giveaways(sample: Block, spec: FeatureSpec, how: str = "out with `ignore` (--ignore)") -> list[str]:
    """Returns a warning for each feature that alone explains nearly all of a label."""
    warnings = {}
    for label in spec.labels if sample.size >= _LEAST_ROWS else ():
        labels = values_of(sample.columns[label.name]).ravel().astype(float)
        for feature in spec.features if labels.var() else ():
            share = max(_explained(each, labels) for each in _classes(feature, sample.columns[feature.name]))
            if share >= _EXPLAINED:
                name = feature.sources[0] if len(feature.sources) == 1 else feature.name
                warnings[name, label.name] = (
                    f"{name!r} gives the label {label.name!r} away: alone, it explains {share:.0%} of it. "
                    f"If it is not known when a score is needed, leave it {how}"
                )
    return list(warnings.values())


def overlap(training: np.ndarray, validation: np.ndarray) -> list[str]:
    """Returns a warning if more validation rows occur in training than chance explains.

    It takes `example_keys`. With few columns, rows are equal by chance, as often within the training
    rows as across the two sets.
    """
    distinct, counts = np.unique(training, return_counts=True)
    repeated = int(np.isin(validation, distinct).sum())
    by_chance = float(counts[counts > 1].sum() / len(training))
    expected = by_chance * len(validation)
    if repeated <= expected + 4 * math.sqrt(2 * expected * (1 - by_chance)):
        return []
    return [
        f"{repeated:,} of the {len(validation):,} validation rows also stand in the training data, "
        "where chance "
        f"would explain about {expected:,.0f}, so validation will flatter the model"
    ]
