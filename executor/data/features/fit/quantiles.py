"""Fits a numeric feature's bucket boundaries, or its means and standard deviations."""

import numpy as np

from slotgraph.executor.data.features.plan.encoders import signed_log
from slotgraph.executor.data.features.spec import Numeric


def numeric_state(feature: Numeric, values: np.ndarray) -> np.ndarray:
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
