"""Packs rows as bfloat16, two to a 4-byte word, so that code which moves rows can treat them as float32.

A row's first values are in the words' high halves, and the rest in their low halves. A step stamp must stay
exact, so its low 16 bits follow the values.
"""

from typing import Any, NamedTuple

import numpy as np

from slotgraph.graph.backend import Array

_HIGH, _HALF = np.uint32(0xFFFF0000), np.uint32(16)


class Halving(NamedTuple):
    """How a group's rows are packed. Each method takes NumPy or JAX as `xp`."""

    width: int
    exact: tuple[int, ...]  # the columns that keep all their bits

    @property
    def words(self) -> int:
        return (self.width + len(self.exact) + 1) // 2

    def _is_exact(self) -> np.ndarray:
        return np.isin(np.arange(self.width), self.exact)

    def widened(self, xp: Any, packed: Array) -> Array:
        bits = packed.view(np.uint32)
        halves = xp.concatenate([bits & _HIGH, bits << _HALF], 1)
        values = halves[:, : self.width]
        for at, column in enumerate(self.exact, self.width):
            values |= xp.where(np.arange(self.width) == column, halves[:, at, None] >> _HALF, np.uint32(0))
        return values.view(np.float32)

    def narrowed(self, xp: Any, values: Array, step: Array | None = None) -> Array:
        """Packs float32 rows as bfloat16, rounding to the nearest value or, given a `step`, stochastically.

        Stochastic rounding lets small updates add up on average. The draw depends only on the value and the
        step, not on where a row lies.
        """
        bits, added = values.view(np.uint32), np.uint32(0x8000)
        if step is not None:
            mixed = (bits ^ step * np.uint32(0x9E3779B1)) * np.uint32(0x85EBCA6B)
            added = (mixed ^ mixed >> np.uint32(13)) * np.uint32(0xC2B2AE35) >> _HALF
        rounded = xp.where(self._is_exact() | (values != values), bits, bits + added)
        spare = xp.zeros((len(bits), 2 * self.words - self.width - len(self.exact)), np.uint32)
        halves = xp.concatenate([rounded, *(bits[:, at, None] << _HALF for at in self.exact), spare], 1)
        return (halves[:, : self.words] & _HIGH | halves[:, self.words :] >> _HALF).view(np.float32)
