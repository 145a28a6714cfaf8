"""Arrays whose sizes are not known yet, so that exporters can reuse the ops' own definitions.

Every operator and method goes to the NumPy-like namespace `xp` that made the array. Python's `len` must
give an int, so a size that varies has a stand-in, which only that namespace can resolve.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from slotgraph.graph.backend import Array, Backend, Segments

FIRST_STAND_IN = 1 << 48


def varies(size: object) -> bool:
    return isinstance(size, int) and size >= FIRST_STAND_IN


def _forward(function: str) -> Callable[..., Any]:
    return lambda self, *operands, **options: getattr(self.xp, function)(self, *operands, **options)


def _reflected(function: str) -> Callable[..., Any]:
    return lambda self, other: getattr(self.xp, function)(other, self)


@dataclass(frozen=True, eq=False)
class Symbolic:
    """An array of an exported graph, with NumPy's operators and methods."""

    xp: Any
    handle: Any  # the underlying JAX array, or the ONNX value's name
    shape: tuple[int, ...]
    dtype: np.dtype

    __array_ufunc__ = None  # NumPy's scalars then leave an operator to this class
    __add__, __radd__ = _forward("add"), _reflected("add")
    __sub__, __rsub__ = _forward("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _forward("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _forward("divide"), _reflected("divide")
    __and__, __or__, __invert__ = _forward("logical_and"), _forward("logical_or"), _forward("logical_not")
    __lt__, __gt__ = _forward("less"), _reflected("less")
    __le__, __ge__ = _forward("less_equal"), _reflected("less_equal")
    __eq__, __ne__ = _forward("equal"), _forward("not_equal")
    __neg__, __abs__ = _forward("negative"), _forward("absolute")
    __matmul__, __getitem__ = _forward("matmul"), _forward("getitem")
    astype, argmax = _forward("astype"), _forward("argmax")
    sum, mean, max, min = _forward("sum"), _forward("mean"), _forward("max"), _forward("min")

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> "Symbolic":
        return self.transpose(*range(self.ndim)[::-1])

    def reshape(self, *shape: Any) -> "Symbolic":
        return self.xp.reshape(self, _sizes(shape))

    def transpose(self, *order: Any) -> "Symbolic":
        return self.xp.transpose(self, _sizes(order))


class SymbolicBackend(Backend):
    """The base of the exporters' backends."""

    def __init__(self, xp: Any, segments: Mapping[str, Segments]) -> None:
        super().__init__(segments)
        self.xp = xp

    def literal(self, value: np.ndarray) -> Array:
        return self.xp.asarray(value)

    def sigmoid(self, x: Array) -> Array:
        return self.xp.sigmoid(x)

    def check(self, test: Callable[[], Array], x: Array, rule: str) -> None:
        """Does nothing, since a symbolic array has no values to check."""


def _sizes(given: tuple[Any, ...]) -> tuple[int, ...]:
    return tuple(given[0]) if len(given) == 1 and not isinstance(given[0], int) else given
