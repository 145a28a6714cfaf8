"""Padding to few shapes, so that a run compiles a few times at most."""

import numpy as np

from slotgraph.graph.errors import DataError
from slotgraph.graph.plans.step import BATCH_AXIS

_MOST_ROWS = 2**31 - 1


def padded_size(size: int) -> int:
    """The next of 8, 12, 16, 24, 32, 48, ..."""
    power = 1 << max(3, (size - 1).bit_length())
    return power * 3 // 4 if power > 8 and size <= power * 3 // 4 else power


def padded_batch(size: int, usual: int | None) -> int:
    return usual if usual and size <= usual else padded_size(size)


def grown(sizes: dict[str, int], needs: dict[str, int]) -> dict[str, int]:
    """Padded sizes only grow."""
    if all(need <= sizes.get(axis, -1) for axis, need in needs.items()):
        return sizes
    # All that are nearly full grow together, rather than each with a compilation of its own.
    roomy = {axis: padded_size(max(need + need // 4, sizes[BATCH_AXIS])) for axis, need in needs.items()}
    if max(roomy.values()) > _MOST_ROWS:
        raise DataError(f"a batch with {max(needs.values()):,} ids is too large; lower the batch size")
    return sizes | {axis: max(size, sizes.get(axis, 0)) for axis, size in roomy.items()}


def padded(rows: np.ndarray, capacity: int) -> np.ndarray:
    """Padding repeats the first row, so that it is finite wherever the batch is."""
    if len(rows) == capacity:
        return rows
    result = np.empty((capacity, *rows.shape[1:]), rows.dtype)
    result[: len(rows)], result[len(rows) :] = rows, rows[0] if len(rows) else 0
    return result
