"""Ops that rearrange values. None of them moves or cuts the batch axis."""

import math
from typing import Any

from slotgraph.graph.backend import Array, Backend
from slotgraph.graph.opdef import define, expect, item_axis, resolve_axis
from slotgraph.graph.types import BATCH, TensorType


def _resized(type: TensorType, axis: int, size: int) -> TensorType:
    return type.with_shape((*type.shape[:axis], size, *type.shape[axis + 1 :]))


def _reshape_type(x: TensorType, *, shape: tuple[int, ...]) -> TensorType:
    expect(
        not x.batched or shape[:1] == (BATCH,),
        f"the new shape {list(shape)} must keep -1, the batch axis, first",
    )
    sizes = list(shape[1:] if x.batched else shape)
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = max(1, x.item_size // -math.prod(sizes))
    each = " for each example" if x.batched else ""
    expect(math.prod(sizes) == x.item_size, f"{list(shape)} does not hold its {x.item_size} values{each}")
    return x.with_shape((BATCH, *sizes) if x.batched else tuple(sizes))


@define("reshape", _reshape_type)
def _reshape(backend: Backend, x: Array, *, shape: tuple[int, ...]) -> Array:
    result = backend.op.type
    return x.reshape((x.shape[0], *result.item_shape) if result.batched else result.shape)


def _transpose_type(x: TensorType, *, perm: tuple[int, ...]) -> TensorType:
    expect(sorted(perm) == list(range(len(x.shape))), f"{list(perm)} is not an order of its axes")
    expect(not x.batched or perm[0] == 0, "the batch axis must stay first")
    return x.with_shape(tuple(x.shape[axis] for axis in perm))


@define("transpose", _transpose_type)
def _transpose(backend: Backend, x: Array, *, perm: tuple[int, ...]) -> Array:
    return x.transpose(perm)


def _concat_type(*parts: TensorType, axis: int) -> TensorType:
    axis = item_axis(parts[0], axis)
    first = _resized(parts[0], axis, 1)
    for part in dict.fromkeys(parts):
        same = len(part.shape) == len(first.shape) and _resized(part, axis, 1) == first
        expect(same, f"{parts[0]} and {part} differ in more than axis {axis}")
    return _resized(parts[0], axis, sum(part.shape[axis] for part in parts))


@define("concat", _concat_type)
def _concat(backend: Backend, *parts: Array, axis: int) -> Array:
    return backend.xp.concatenate(parts, axis)


def _split_type(x: TensorType, *, sizes: tuple[int, ...], axis: int) -> list[TensorType]:
    axis = item_axis(x, axis)
    expect(sum(sizes) == x.shape[axis], f"sizes {list(sizes)} do not add up to {x.shape[axis]}")
    return [_resized(x, axis, size) for size in sizes]


@define("split", _split_type)
def _split(backend: Backend, x: Array, *, sizes: tuple[int, ...], axis: int) -> list[Array]:
    return backend.split(x, sizes, axis)


def _python_index(key: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(slice(*entry) if isinstance(entry, tuple) else entry for entry in key)


def _index_type(x: TensorType, *, key: tuple[Any, ...]) -> TensorType:
    expect(not x.batched or key[0] == (None, None, None), "the batch axis can only be taken whole, with ':'")
    expect(sum(entry is not None for entry in key) <= len(x.shape), "there are more indices than axes")
    sizes = iter(x.shape)
    shape = []
    for entry in _python_index(key):
        size = 1 if entry is None else next(sizes)
        if isinstance(entry, int):
            expect(-size <= entry < size, f"index {entry} is out of range for an axis of size {size}")
        else:
            shape.append(size if entry is None or size == BATCH else len(range(size)[entry]))
    return x.with_shape((*shape, *sizes))


@define("index", _index_type)
def _index(backend: Backend, x: Array, *, key: tuple[Any, ...]) -> Array:
    return x[_python_index(key)]


def joins_along_first_item_axis(type: TensorType, axis: int) -> bool:
    """Returns whether a concat or split along the axis keeps each piece contiguous in an example's row."""
    return type.batched and resolve_axis(axis, len(type.shape)) == 1
