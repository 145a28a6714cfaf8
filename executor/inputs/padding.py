"""Pads inputs to a few sizes, so that a run compiles only a few times."""

from collections.abc import Mapping, Sequence

import numpy as np

from slotgraph.executor.inputs.window import HostInputs
from slotgraph.graph.errors import DataError
from slotgraph.graph.plans.step import BATCH_AXIS

_MOST_ROWS = 2**31 - 1
_LARGE_SIZE = 4096  # above it, padding costs more than a few more compilations do


def padded_size(size: int) -> int:
    """Rounds a size up to the next of 8, 12, 16, 24, 32, 48, ..."""
    power = 1 << max(3, (size - 1).bit_length())
    return power * 3 // 4 if power > 8 and size <= power * 3 // 4 else power


def roomy_size(size: int) -> int:
    """Adds a quarter to a size, and rounds it up. Large ones go to 5,120, 6,144, 7,168, 8,192, 10,240, ..."""
    if (size := size + size // 4) <= _LARGE_SIZE:
        return padded_size(size)
    unit = 1 << ((size - 1).bit_length() - 3)
    return -(-size // unit) * unit


def padded_batch(size: int, usual: int | None) -> int:
    return usual if usual and size <= usual else padded_size(size)


class Outgrown(Exception):
    """The first step of a window needs these larger capacities."""

    def __init__(self, capacities: dict[str, int]) -> None:
        self.capacities = capacities


def fit(inputs: HostInputs, needs: Mapping[str, Sequence[int]], each: int) -> None:
    """Drops the steps from the first that needs more room on some axis.

    Each step has `each` entries in an axis's `needs`. If the window's first step needs more, it raises
    Outgrown. Capacities only grow, and only for a first step, so they don't depend on where windows end.
    """
    sizes = inputs.capacities
    for axis, own in needs.items():
        if max(own[:each]) > sizes.get(axis, -1):
            # All axes that are nearly full grow together, which saves a compilation for each.
            firsts = {axis: max(own[:each]) for axis, own in needs.items()}
            roomy = {axis: max(roomy_size(n), padded_size(sizes[BATCH_AXIS])) for axis, n in firsts.items()}
            if max(roomy.values()) > _MOST_ROWS:
                raise DataError(
                    f"a batch with {max(firsts.values()):,} ids is too large; lower the batch size"
                )
            raise Outgrown(sizes | {axis: max(size, sizes.get(axis, 0)) for axis, size in roomy.items()})
        if max(own) > sizes[axis]:
            inputs.keep(min([need > sizes[axis] for need in own].index(True) // each, inputs.steps))


def fill_padded(part: np.ndarray, rows: np.ndarray) -> None:
    """Copies rows into `part`, and pads with the first row, so that padding is finite if the batch is."""
    part[: len(rows)] = rows
    if len(rows) < len(part):
        part[len(rows) :] = rows[0] if len(rows) else 0
