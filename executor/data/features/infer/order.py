"""Learns from a sample how a log's rows are ordered, and whether some are copies of others."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from slotgraph.executor.data.columns import Block, values_of
from slotgraph.executor.data.features.infer.leaks import one_key, row_keys
from slotgraph.executor.data.features.spec import FeatureSpec, Time
from slotgraph.executor.data.tokens import mix

_SORTED = 0.5  # the correlation between neighbours in a column that the rows are sorted by
_DEVIATIONS = 5.0  # beyond which a difference is not chance
_MOST_DAYS = 3650
_STRETCHES, _UNIQUE_ROWS = 32, 1 << 14
_MOST_COPIES = 8  # that are looked for among rows which are also equal by chance
_LEAST_COMMON_ROWS, _LEAST_UNITS = 16, 2000


@dataclass(frozen=True)
class RowOrder:
    """What the order of a log's rows means."""

    by_time: Literal["rising", "falling"] | None
    is_sorted: bool  # by a label or a feature, so that the last rows are no fair sample
    is_mixed: bool  # so well that a shuffle would change nothing
    copied: list[
        str
    ]  # the features in which more rows are equal than chance explains, if there are such rows


def _correlation(values: np.ndarray, lag: int) -> float:
    centred = values - values.mean()
    return float(centred[lag:] @ centred[:-lag] / ((centred @ centred) or 1))


def _drifts(values: np.ndarray) -> bool:
    """Returns whether the means of consecutive stretches differ more than chance would have them."""
    stretches = values[: len(values) // _STRETCHES * _STRETCHES].reshape(_STRETCHES, -1)
    ratio = stretches.mean(1).var() * stretches.shape[1] / (values.var() or 1)
    return bool(ratio > 1 + _DEVIATIONS * math.sqrt(2 / _STRETCHES))


def _never_returns(keys: np.ndarray) -> bool:
    """Returns whether each value's rows stand together, as when the rows are sorted by this column."""
    runs = np.count_nonzero(keys[1:] != keys[:-1]) + 1
    return bool(1 < runs < len(keys) / 2 and runs < 1.1 * len(np.unique(keys)))


def _time_direction(weekdays: np.ndarray) -> Literal["rising", "falling"] | None:
    """In a log in order of time, nearly every change of the weekday is to the next one."""
    changes = np.mod(np.diff(weekdays[weekdays < 7].astype(np.int64)), 7)
    changes = changes[changes > 0]
    if not 0 < len(changes) <= min(_MOST_DAYS, len(weekdays) // 4):
        return None
    return "rising" if np.mean(changes == 1) > 0.7 else "falling" if np.mean(changes == 6) > 0.7 else None


def _has_copies(features: np.ndarray, labels: np.ndarray, *, only_pure: bool) -> bool:
    """Tells copies from rows that were drawn independently and happen to have equal features.

    Those would disagree on the label at times. And their multiplicities would follow a mixture of Poisson
    distributions, in which k! times the number of rows seen k times is log-convex in k.
    """
    counts = np.unique(mix(features) ^ labels, return_counts=True)[1]
    twins = np.unique(features, return_counts=True)[1]
    if len(twins) == len(features):
        return False
    shares = np.unique(labels, return_counts=True)[1] / len(labels)
    by_chance = (
        np.sum(1 - np.sum(shares[:, None] ** twins[twins > 1], 0)) if len(shares) < 64 else np.sum(twins > 1)
    )
    if by_chance > _DEVIATIONS and len(counts) - len(twins) < by_chance / 100:
        return True
    if only_pure:
        return False
    seen = np.bincount(counts, minlength=_MOST_COPIES + 2)
    low, high = (np.square(np.maximum(np.sqrt(seen) + sign * 2, 0)) for sign in (-1, 1))
    return any(k * low[k] ** 2 > (k + 1) * high[k - 1] * high[k + 1] for k in range(2, _MOST_COPIES + 1))


def _most_twins_without_one(keys: dict[str, np.ndarray], names: list[str]) -> list[str]:
    """Returns the names but for the one feature that most often tells otherwise equal rows apart."""
    columns = {name: keys[name] * np.uint64(2 * at + 1) for at, name in enumerate(names)}
    total = sum(columns.values())
    changes = {name: np.count_nonzero(np.diff(np.sort(total - own))) for name, own in columns.items()}
    return [name for name in names if name != min(changes, key=changes.__getitem__)]


def _copied(keys: dict[str, np.ndarray], labels: np.ndarray, times: set[str]) -> list[str]:
    """Returns the features that copies share.

    An event that is logged again may get new unique ids, a new time, or another value in one more column.
    """
    steady = []
    for name, column in keys.items():
        counts = np.unique(own := column[:_UNIQUE_ROWS], return_counts=True)[1]
        if len(counts) < math.sqrt(len(own)) and len(counts) == len(np.unique(own ^ labels[:_UNIQUE_ROWS])):
            return []  # this feature settles the label, so equal rows reveal nothing more
        if np.sum(counts == 1) < 0.1 * len(own):
            steady.append(name)
    untimed = [name for name in keys if name not in times]
    loose = [_most_twins_without_one(keys, untimed), untimed]
    candidates = [
        *((names, True) for names in ([name for name in steady if name in untimed], *loose)),
        (steady, False),
        (list(keys), False),
    ]
    found = (
        names
        for names, only_pure in candidates
        if names and _has_copies(row_keys([keys[name] for name in names]), labels, only_pure=only_pure)
    )
    return next(found, [])


def row_order(sample: Block, spec: FeatureSpec) -> RowOrder:
    """Takes the sample's keys and numbers, before they are encoded."""
    if sample.size < 2 * _STRETCHES:
        return RowOrder(None, is_sorted=False, is_mixed=True, copied=[])
    times = [each for each in spec.own_features if isinstance(each, Time)]
    weekdays = (values_of(sample.columns[each.name]).ravel() for each in times if each.part == "weekday")
    by_time = next(filter(None, map(_time_direction, weekdays)), None)
    labels = [values_of(sample.columns[each.name]).ravel().astype(np.float32) for each in spec.labels]
    keys = {each.name: one_key(sample.columns[each.name]) for each in spec.own_features}
    hashes = {name: (each >> np.uint64(40)).astype(np.float32) for name, each in keys.items()}
    others = keys.keys() - {spec.group, *(each.name for each in times)}
    # Neighbours may share a session, but only a partition makes distant rows alike.
    lags = (1, sample.size // 100 + 1)
    is_sorted = any(all(_correlation(hashes[name], lag) > _SORTED for lag in lags) for name in others)
    # A group's rows stand together by design, and so do its features.
    is_sorted |= not (by_time or spec.group) and any(_never_returns(keys[name]) for name in others)
    is_sorted |= any(
        _correlation(each, 1) > _SORTED or np.count_nonzero(np.diff(each)) == 1 for each in labels
    )
    noise = _DEVIATIONS / math.sqrt(sample.size)
    is_mixed = not any(_correlation(each, 1) > noise or _drifts(each) for each in [*labels, *hashes.values()])
    classes = row_keys([one_key(each[:, None]) for each in labels])
    copied = _copied(keys, classes, {each.name for each in times}) if labels else []
    return RowOrder(None if is_sorted else by_time, is_sorted, is_mixed and not is_sorted, copied)


def common_keys(sampled: np.ndarray, rows: int) -> np.ndarray:
    """Returns the keys of a sample that so many of all the `rows` have that they cannot move together."""
    keys, counts = np.unique(sampled, return_counts=True)
    return keys[counts * rows / len(sampled) > max(_LEAST_COMMON_ROWS, rows / _LEAST_UNITS)]
