"""Initializers. Each can draw any subset of a parameter's rows, so a table is never built twice."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from slotgraph.graph.randomness import Streams
from slotgraph.graph.specs import ArrayData, Spec


@dataclass(frozen=True)
class Draw:
    """A request for some rows of a parameter."""

    key: np.ndarray  # derived from the seed and the parameter's name
    shape: tuple[int, ...]
    rows: np.ndarray  # uint64

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def fans(self) -> tuple[int, int]:
        """Fan-in and fan-out, as in Paddle.

        Both are a vector's size, and a shape with over two axes is read as a convolution kernel.
        """
        if len(self.shape) <= 2:
            return math.prod(self.shape[:1]), math.prod(self.shape[-1:])
        window = math.prod(self.shape[2:])
        return self.shape[1] * window, self.shape[0] * window

    def uniform(self, part: int = 0) -> np.ndarray:
        rows = self.rows[:, None]
        streams = Streams(self.key, rows.astype(np.uint32), (rows >> 32).astype(np.uint32))
        return streams.uniform(np.arange(part * self.width, (part + 1) * self.width, dtype=np.uint32))

    def normal(self, attempt: int = 0) -> np.ndarray:
        radius = np.sqrt(-2 * np.log(self.uniform(2 * attempt)))
        return radius * np.cos(2 * math.pi * self.uniform(2 * attempt + 1))


@dataclass(frozen=True)
class Initializer(Spec):
    """The base of the rules for a parameter's initial values."""

    def sample(self, draw: Draw) -> np.ndarray:
        """Returns the initial values, as an array that broadcasts to [rows, width]."""
        raise TypeError("use one of Initializer's subclasses")


@dataclass(frozen=True)
class Constant(Initializer):
    """Fills a parameter with one value."""

    value: float = 0.0

    def sample(self, draw: Draw) -> np.ndarray:
        return np.asarray(self.value)


@dataclass(frozen=True)
class Uniform(Initializer):
    """Draws uniformly between `low` and `high`."""

    low: float = -1.0
    high: float = 1.0

    def check(self) -> None:
        self.require(self.low <= self.high, "low must not exceed high")

    def sample(self, draw: Draw) -> np.ndarray:
        return draw.uniform() * (self.high - self.low) + self.low


@dataclass(frozen=True)
class Normal(Initializer):
    """Draws from a normal distribution."""

    mean: float = 0.0
    std: float = 1.0

    def check(self) -> None:
        self.require(self.std >= 0, "std must not be negative")

    def sample(self, draw: Draw) -> np.ndarray:
        return draw.normal() * self.std + self.mean


@dataclass(frozen=True)
class TruncatedNormal(Normal):
    """Draws from a normal distribution, and redraws values more than twice `std` from the mean."""

    def sample(self, draw: Draw) -> np.ndarray:
        values, attempt = draw.normal(), 0
        while len(rows := np.flatnonzero((np.abs(values) > 2).any(1))):
            again = replace(draw, rows=draw.rows[rows]).normal(attempt := attempt + 1)
            values[rows] = np.where(np.abs(values[rows]) > 2, again, values[rows])
        return values * self.std + self.mean


@dataclass(frozen=True)
class XavierUniform(Initializer):
    """Draws uniformly with variance 2 / (fan-in + fan-out). It is the default for layers' weights."""

    def sample(self, draw: Draw) -> np.ndarray:
        limit = math.sqrt(6 / sum(draw.fans))
        return Uniform(-limit, limit).sample(draw)


@dataclass(frozen=True)
class KaimingNormal(Initializer):
    """Draws from a normal distribution with variance 2 / fan-in."""

    def sample(self, draw: Draw) -> np.ndarray:
        return Normal(0.0, math.sqrt(2 / draw.fans[0])).sample(draw)


@dataclass(frozen=True)
class Assign(Initializer):
    """Uses a given array, which is stored in the startup program. For a large one use `Scope.set`."""

    value: Any

    def __post_init__(self) -> None:
        if not isinstance(self.value, ArrayData):
            object.__setattr__(self, "value", ArrayData.of(np.asarray(self.value, np.float32)))

    @cached_property
    def _array(self) -> np.ndarray:
        return np.asarray(self.value.array())

    def sample(self, draw: Draw) -> np.ndarray:
        return self._array.reshape(-1, draw.width)[draw.rows]
