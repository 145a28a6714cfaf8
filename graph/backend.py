"""The operations, beyond array arithmetic, that ops are computed with.

This version uses unpadded NumPy arrays.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from slotgraph.graph.errors import DataError, ProgramError
from slotgraph.graph.ir import Op
from slotgraph.graph.opdef import DEFINITIONS
from slotgraph.graph.types import TensorType

Array: TypeAlias = Any  # a NumPy array, a JAX array or a tracer
HIDDEN = -1e30  # the score of a masked entry. Unlike -inf, it gives no NaN when every entry is masked
ScanStep: TypeAlias = Callable[[Any, Any], tuple[Any, Array]]  # (state, inputs) to (state, output)


class Segments(NamedTuple):
    """How a variable-length slot's items divide among the examples."""

    offsets: Array  # [examples + 1]
    owners: Array  # [items]: the example of each item

    @classmethod
    def from_offsets(cls, offsets: np.ndarray) -> "Segments":
        return cls(offsets, np.repeat(np.arange(len(offsets) - 1), np.diff(offsets)))

    @property
    def lengths(self) -> Array:
        return self.offsets[1:] - self.offsets[:-1]


class WholeBatch(NamedTuple):
    """A value's rows from every part of the batch."""

    rows: Array
    real: Array  # [rows]: false for padding
    first: Array  # the index of this part's first row in `rows`


class BadValue(DataError):
    """A fed value that is invalid for an op. The feed translates `row` into a location in the user's data."""

    def __init__(self, problem: str, row: int, type: TensorType) -> None:
        super().__init__(problem)
        self.row, self.type = row, type


class Backend:
    """Evaluates ops on whole NumPy arrays. Subclasses do so on padded or symbolic ones."""

    xp: Any = np
    op: Op  # the op being evaluated
    input_types: Sequence[TensorType]

    def __init__(
        self, segments: Mapping[str, Segments] | None = None, *, seed: int = 0, float_dtype: Any = np.float32
    ) -> None:
        self._segments = {} if segments is None else segments
        self.seed = seed
        self.float_dtype = float_dtype

    def evaluate(
        self, op: Op, types: Mapping[str, TensorType], values: Mapping[str, Array]
    ) -> dict[str, Array]:
        compute = DEFINITIONS[op.kind].compute
        assert compute is not None, op.kind
        outputs = compute(self._at(op, types), *(values[name] for name in op.inputs), **op.attrs)
        return dict(zip(op.outputs, outputs if isinstance(outputs, list | tuple) else [outputs], strict=True))

    def _at(self, op: Op, types: Mapping[str, TensorType]) -> Self:
        bound = object.__new__(type(self))  # a copy, at a tenth of the cost of copy.copy
        bound.__dict__ |= self.__dict__
        bound.op, bound.input_types = op, [types[name] for name in op.inputs]
        return bound

    def dtype(self, name: str) -> Any:
        return self.float_dtype if name == "float32" else np.dtype(name)

    def literal(self, value: np.ndarray) -> Array:
        return value.astype(self.dtype(value.dtype.name))

    def segments(self, type: TensorType) -> Segments:
        assert type.sequence is not None
        return self._segments[type.sequence]

    def count(self, x: Array, type: TensorType) -> Array:
        """Returns the number of leading rows that are not padding."""
        return x.shape[0]

    def total_count(self, x: Array, type: TensorType) -> Array:
        """Returns the number of rows in the whole batch, of which `x` may be only a part."""
        return self.count(x, type)

    def total(self, partial: Array, how: str) -> Array:
        """Combines the "sum", "max" or "min" of this part of the batch with those of the other parts."""
        return partial

    def whole_batch(self, x: Array, type: TensorType) -> WholeBatch:
        return WholeBatch(x, self.xp.arange(len(x)) < self.count(x, type), 0)

    def masked(self, x: Array, type: TensorType, fill: Any) -> Array:
        """Returns `x` with `fill` in its padding rows."""
        return x

    def mirrored(self, x: Array, type: TensorType) -> Array:
        """Returns `x` with its first row copied into its padding rows, so they are as finite as real rows."""
        return x

    def items_at(self, x: Array, positions: Array, present: Array | None = None) -> Array:
        """Returns the rows at these positions, with zeros where `present` is false."""
        if present is None:
            return x[positions]
        if not len(x):
            return self.xp.zeros((*positions.shape, *x.shape[1:]), x.dtype)
        items, zero = x[self.xp.where(present, positions, 0)], self.xp.zeros((), x.dtype)
        return self.xp.where(present.reshape(*present.shape, *[1] * (x.ndim - 1)), items, zero)

    def segment_sum(self, x: Array, owners: Array, count: int) -> Array:
        total = np.zeros((count, *x.shape[1:]), x.dtype)
        np.add.at(total, owners, x)
        return total

    def segment_max(self, x: Array, owners: Array, count: int) -> Array:
        largest = np.full((count, *x.shape[1:]), -np.inf, x.dtype)
        np.maximum.at(largest, owners, x)
        return largest

    def split(self, x: Array, sizes: Sequence[int], axis: int) -> list[Array]:
        return list(self.xp.split(x, np.cumsum(sizes)[:-1], axis))

    def scan(
        self,
        step: ScanStep,
        state: Any,
        inputs: Sequence[Array],
        reverse: bool,
    ) -> tuple[Any, Array]:
        """Carries a state along the inputs' first axis. Returns the last state and every step's output."""
        outputs: list[Array] = [None] * len(inputs[0])
        for at in range(len(outputs))[:: -1 if reverse else 1]:
            state, outputs[at] = step(state, tuple(each[at] for each in inputs))
        return state, np.stack(outputs)

    def log_softmax(self, x: Array, axis: int) -> Array:
        shifted = x - self.stop_gradient(x.max(axis, keepdims=True))
        return shifted - self.xp.log(self.xp.exp(shifted).sum(axis, keepdims=True))

    def softmax(self, x: Array, axis: int) -> Array:
        return self.xp.exp(self.log_softmax(x, axis))

    def moments(self, x: Array) -> tuple[Array, Array]:
        return x.sum(1), (x * x).sum(1)

    def rivals(self, query: Array, ids: Array, candidates: Array, candidate_ids: Array, bias: Array) -> Array:
        scores = self.xp.where(ids == candidate_ids.T, HIDDEN, query @ candidates.T + bias.T)
        largest = scores.max(1, keepdims=True)
        return largest + self.xp.log(self.xp.exp(scores - largest).sum(1, keepdims=True))

    def attention(self, query: Array, key: Array, value: Array, window: int) -> Array:
        """Computes causal attention over `[items, heads, width]`.

        Each item attends to itself and to the `window - 1` items before it in its example.
        """
        xp, (offsets, owners) = self.xp, self.segments(self.op.type)
        places = xp.arange(len(query))[:, None] - xp.arange(window)
        is_seen = places >= offsets[owners][:, None]
        places = xp.where(is_seen, places, 0)
        scores = xp.where(is_seen[:, :, None], (query[:, None] * key[places]).sum(3), HIDDEN)
        weights = xp.exp(scores - scores.max(1, keepdims=True))
        return ((weights / weights.sum(1, keepdims=True))[:, :, :, None] * value[places]).sum(1)

    def stored(self, x: Array) -> Array:
        """Returns `x`, with a hint that the compiler should store it rather than recompute it at each use."""
        return x

    def softplus(self, x: Array) -> Array:
        return self.xp.logaddexp(x, 0)

    def sigmoid(self, x: Array) -> Array:
        return np.exp(-np.logaddexp(0, -x))

    def erf(self, x: Array) -> Array:
        return np.vectorize(math.erf, [x.dtype])(x)

    def top_positions(self, x: Array, k: int) -> Array:
        """Returns the positions of the `k` largest values along the last axis, largest first.

        The earlier position wins a tie.
        """
        return np.argsort(-x, -1, kind="stable")[..., :k]

    def stop_gradient(self, x: Array) -> Array:
        return x

    def with_gradient(self, x: Array, gradient: Array) -> Array:
        """Returns `x`, and overrides its gradient with `gradient`, whatever the loss is."""
        return x

    def call_exported(self, name: str, code: bytes, inputs: Sequence[Array]) -> list[Array]:
        """Calls a function that `jax.export` serialised, and returns its results."""
        raise ProgramError(f"only JAX can run the function {name!r}")

    def check(self, test: Callable[[], Array], x: Array, rule: str) -> None:
        """Raises BadValue for the first value of `x` that fails the test. Only fed values can be checked."""
        good = np.asarray(test())
        if not good.all():
            place = tuple(np.argwhere(~good)[0])
            problem = f"{self.op.inputs[0]!r} holds {x[place]}, but {rule}"
            raise BadValue(problem, int(place[0]) if place else 0, self.input_types[0])


def along_rows(vector: Array, like: Array) -> Array:
    """Reshapes a vector to broadcast over the rows of `like`."""
    return vector.reshape(-1, *[1] * (like.ndim - 1))
