"""Padding to few shapes, so that a run compiles a few times at most."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from slotgraph.executor.inputs.window import HostInputs
from slotgraph.graph.errors import DataError
from slotgraph.graph.plans.step import BATCH_AXIS

_MOST_ROWS = 2**31 - 1


def padded_size(size: int) -> int:
    """The next of 8, 12, 16, 24, 32, 48, ..."""
    power = 1 << max(3, (size - 1).bit_length())
    return power * 3 // 4 if power > 8 and size <= power * 3 // 4 else power


def padded_batch(size: int, usual: int | None) -> int:
    return usual if usual and size <= usual else padded_size(size)


class Outgrown(Exception):
    """The first step of a window needs these larger capacities."""

    def __init__(self, capacities: dict[str, int]) -> None:
        self.capacities = capacities


def fit(inputs: HostInputs, needs: Mapping[str, Sequence[int]], each: int) -> None:
    """Drop the steps from the first that needs more room. Every step has `each` of an axis's needs.

    Capacities only grow, and only for a first step, so they don't depend on where windows end.
    """
    sizes, firsts = inputs.capacities, {axis: max(own[:each]) for axis, own in needs.items()}
    if any(need > sizes.get(axis, -1) for axis, need in firsts.items()):
        # All that are nearly full grow together, rather than each with a compilation of its own.
        roomy = {axis: padded_size(max(need + need // 4, sizes[BATCH_AXIS])) for axis, need in firsts.items()}
        if max(roomy.values()) > _MOST_ROWS:
            raise DataError(f"a batch with {max(firsts.values()):,} ids is too large; lower the batch size")
        raise Outgrown(sizes | {axis: max(size, sizes.get(axis, 0)) for axis, size in roomy.items()})
    for axis, own in needs.items():
        if max(own) > sizes[axis]:
            del inputs.batches[[need > sizes[axis] for need in own].index(True) // each :]


def fill_padded(parts: np.ndarray, spans: Sequence[Sequence[Any]]) -> None:
    """Copy each `(values, start, stop)` into a part. Padding repeats the first row, so it is as finite."""
    for part, (values, start, stop) in zip(parts, spans, strict=False):
        part[: stop - start] = values[start:stop]
        if stop - start < len(part):
            part[stop - start :] = values[start] if start < stop else 0
