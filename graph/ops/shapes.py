"""Ops that rearrange values. None of them moves or cuts the batch axis."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from slotgraph.graph.backend import Array, Backend
from slotgraph.graph.opdef import define, expect, item_axis, resolve_axis
from slotgraph.graph.program import apply, program_of, variables
from slotgraph.graph.source import fail
from slotgraph.graph.types import BATCH, TensorType
from slotgraph.graph.variable import Variable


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


def reshape(x: Variable, shape: Sequence[int]) -> Variable:
    """The same values in another shape. The batch axis stays first, as -1; one more size may be -1."""
    return apply("reshape", x, shape=shape)


def flatten(x: Variable) -> Variable:
    """One row of values for each example."""
    return x if len(variables("flatten", x)[0].shape) == 2 else reshape(x, [BATCH, x.type.item_size])


def unsqueeze(x: Variable, axis: int) -> Variable:
    """Insert an axis of size 1."""
    rank = len(variables("unsqueeze", x)[0].shape) + 1
    if not -rank <= axis < rank or (x.type.batched and axis % rank == 0):
        fail(f"unsqueeze({x.name}: {x.type}): a new axis cannot go at {axis}")
    return reshape(x, (*x.shape[: axis % rank], 1, *x.shape[axis % rank :]))


def squeeze(x: Variable, axis: int) -> Variable:
    """Remove an axis of size 1."""
    rank = len(variables("squeeze", x)[0].shape)
    if not -rank <= axis < rank or x.shape[axis] != 1:
        fail(f"squeeze({x.name}: {x.type}): there is no axis {axis} of size 1")
    return reshape(x, (*x.shape[: axis % rank], *x.shape[axis % rank + 1 :]))


def _transpose_type(x: TensorType, *, perm: tuple[int, ...]) -> TensorType:
    expect(sorted(perm) == list(range(len(x.shape))), f"{list(perm)} is not an order of its axes")
    expect(not x.batched or perm[0] == 0, "the batch axis must stay first")
    return x.with_shape(tuple(x.shape[axis] for axis in perm))


@define("transpose", _transpose_type)
def _transpose(backend: Backend, x: Array, *, perm: tuple[int, ...]) -> Array:
    return x.transpose(perm)


def transpose(x: Variable, perm: Sequence[int]) -> Variable:
    """Reorder the axes."""
    return apply("transpose", x, perm=perm)


def _concat_type(*parts: TensorType, axis: int) -> TensorType:
    axis = item_axis(parts[0], axis)
    for part in parts:
        same = len(part.shape) == len(parts[0].shape) and _resized(part, axis, 1) == _resized(
            parts[0], axis, 1
        )
        expect(same, f"{parts[0]} and {part} differ in more than axis {axis}")
    return _resized(parts[0], axis, sum(part.shape[axis] for part in parts))


@define("concat", _concat_type)
def _concat(backend: Backend, *parts: Array, axis: int) -> Array:
    return backend.xp.concatenate(parts, axis)


def concat(x: Sequence[Variable], axis: int = -1) -> Variable:
    """Join variables along an existing axis."""
    parts = list(x)
    if not parts:
        fail("concat needs at least one variable")
    return apply("concat", *parts, axis=axis)


def stack(x: Sequence[Variable], axis: int = 1) -> Variable:
    """Join variables of one shape along a new axis."""
    return concat([unsqueeze(part, axis) for part in x], axis)


def _split_type(x: TensorType, *, sizes: tuple[int, ...], axis: int) -> list[TensorType]:
    axis = item_axis(x, axis)
    expect(sum(sizes) == x.shape[axis], f"sizes {list(sizes)} do not add up to {x.shape[axis]}")
    return [_resized(x, axis, size) for size in sizes]


@define("split", _split_type)
def _split(backend: Backend, x: Array, *, sizes: tuple[int, ...], axis: int) -> list[Array]:
    return backend.split(x, sizes, axis)


def split(x: Variable, num_or_sections: int | Sequence[int], axis: int = -1) -> list[Variable]:
    """Cut along an axis into equal parts, or parts of the given sizes."""
    rank = len(variables("split", x)[0].shape)
    if isinstance(num_or_sections, int):
        if not -rank <= axis < rank or num_or_sections < 1 or x.shape[axis] % num_or_sections:
            fail(f"split({x.name}: {x.type}): axis {axis} does not divide into {num_or_sections} parts")
        num_or_sections = [x.shape[axis] // num_or_sections] * num_or_sections
    return list(program_of(x).append("split", [x], sizes=num_or_sections, axis=axis))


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


def index(x: Variable, key: Any) -> Variable:
    entries = list(key) if isinstance(key, tuple) else [key]
    if not all(
        entry is None or entry is ... or isinstance(entry, int | np.integer | slice) for entry in entries
    ):
        fail(f"{x.name!r} is indexed with integers, slices, None and '...'; look rows up with embedding()")
    if ... in entries:
        at = entries.index(...)
        used = sum(entry is not None for entry in entries) - 1
        entries[at : at + 1] = [slice(None)] * (len(x.shape) - used)
    stored = [
        (entry.start, entry.stop, entry.step) if isinstance(entry, slice) else entry for entry in entries
    ]
    return apply("index", x, key=stored) if stored else x


def joins_along_first_item_axis(type: TensorType, axis: int) -> bool:
    """Whether joining or cutting along the axis keeps each piece's values together in an example's row."""
    return type.batched and resolve_axis(axis, len(type.shape)) == 1
