"""Ops that select values by position. A position that the model computed is clamped to its axis."""

from slotgraph.graph.backend import Array, Backend
from slotgraph.graph.opdef import define, expect, expect_float, item_axis
from slotgraph.graph.types import TensorType


def _held_within(backend: Backend, positions: Array, size: int) -> Array:
    positions = positions.astype(backend.dtype("int64"))
    return backend.xp.minimum(backend.xp.maximum(positions, 0), size - 1)


def _take_type(x: TensorType, positions: TensorType, *, axis: int) -> TensorType:
    expect(positions.is_integer, "positions must be integers")
    expect(axis == item_axis(x, axis), "its axis counts from the first")
    expect(not positions.batched or axis == 0, "each example picks along the first axis of a shared value")
    shape = (*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :])
    return TensorType(shape, x.dtype, x.sequence or positions.sequence)


@define("take", _take_type)
def _take(backend: Backend, x: Array, positions: Array, *, axis: int) -> Array:
    return backend.xp.take(x, _held_within(backend, positions, x.shape[axis]), axis)


def _take_along_type(x: TensorType, positions: TensorType, *, axis: int) -> TensorType:
    expect(positions.is_integer, "positions must be integers")
    expect(axis == item_axis(x, axis), "its axis counts from the first")
    alike = (len(x.shape), x.batched, x.sequence) == (
        len(positions.shape),
        positions.batched,
        positions.sequence,
    )
    others = (sizes for at, sizes in enumerate(zip(x.shape, positions.shape, strict=False)) if at != axis)
    expect(
        alike and all(own in (1, size) for size, own in others), "the positions don't match its other axes"
    )
    return x.with_shape((*x.shape[:axis], positions.shape[axis], *x.shape[axis + 1 :]))


@define("take_along_axis", _take_along_type)
def _take_along_axis(backend: Backend, x: Array, positions: Array, *, axis: int) -> Array:
    return backend.xp.take_along_axis(x, _held_within(backend, positions, x.shape[axis]), axis)


def _top_type(x: TensorType, *, k: int) -> TensorType:
    expect_float(x)
    size = x.shape[item_axis(x, -1)]
    expect(isinstance(k, int) and 1 <= k <= size, f"k lies between 1 and {size}, unlike {k!r}")
    return x.with_shape((*x.shape[:-1], k)).with_dtype("int64")


@define("top_positions", _top_type, differentiable=False)
def _top_positions(backend: Backend, x: Array, *, k: int) -> Array:
    return backend.top_positions(x, k).astype(backend.dtype("int64"))
