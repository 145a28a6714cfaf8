"""Counter-based random numbers: a value depends only on the seed, a name and its own coordinates.

So a row's initial value and an example's dropout mask are the same whatever the batch, the device or the
order of work. All arithmetic is on uint32, which NumPy and XLA wrap alike.
"""

import hashlib
from collections.abc import Callable

import numpy as np

from slotgraph.graph.backend import Array

_GOLDEN = np.uint32(0x9E3779B9)


def _mix(x: Array) -> Array:
    # The finaliser of MurmurHash3: a bijection in which each input bit reaches every output bit.
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def stream_key(seed: int, name: str) -> np.ndarray:
    return np.frombuffer(hashlib.blake2b(f"{seed}/{name}".encode(), digest_size=16).digest(), "<u4")


class Streams:
    """One stream of random numbers for each 64-bit counter, given as its two uint32 halves.

    The key's four words may be arrays too, which broadcast against the counters. `placed` is applied to the
    words that are computed once for each stream.
    """

    def __init__(
        self, key: np.ndarray, low: Array, high: Array, placed: Callable[[Array], Array] = lambda words: words
    ) -> None:
        self._start = placed(_mix(_mix(low ^ key[0]) + high + key[1]))
        self._scramble = placed(_mix(_mix(high ^ key[2]) + low + key[3]))

    def bits(self, positions: Array) -> Array:
        """Returns random uint32 values at uint32 `positions`, which broadcast against the counters."""
        return _mix((self._start + positions * _GOLDEN) ^ self._scramble)

    def uniform(self, positions: Array) -> Array:
        """Returns uniform float32 values in (0, 1)."""
        bits = self.bits(positions)
        return ((bits >> 9).astype(np.int32).astype(np.float32) + np.float32(0.5)) * np.float32(2.0**-23)
