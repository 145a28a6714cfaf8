"""Builds the ops that rearrange values."""

import math
from collections.abc import Sequence

from slotgraph.graph.program import Variable, apply, program_of, variables
from slotgraph.graph.source import fail
from slotgraph.graph.types import BATCH


def reshape(x: Variable, shape: Sequence[int]) -> Variable:
    """Reshapes x. The batch axis stays first, as -1; one more size may be -1.

    A size of 0 keeps the size that x has on that axis.
    """
    sizes = dict(enumerate(variables("reshape", x)[0].shape))
    return apply(
        "reshape", x, shape=[sizes.get(at, 0) if size == 0 else size for at, size in enumerate(shape)]
    )


def flatten(x: Variable, start_axis: int | None = None, stop_axis: int = -1) -> Variable:
    """Merges consecutive axes into one. By default the result has one row for each example."""
    rank = len(variables("flatten", x)[0].shape)
    if start_axis is None and stop_axis == -1:
        return x if rank == 2 else reshape(x, [BATCH, x.type.item_size])
    start, stop = (axis + rank * (axis < 0) for axis in (1 if start_axis is None else start_axis, stop_axis))
    if not x.type.batched <= start <= stop < rank:
        fail(f"flatten({x.name}: {x.type}): it cannot join axes {start} to {stop}")
    return reshape(x, (*x.shape[:start], math.prod(x.shape[start : stop + 1]), *x.shape[stop + 1 :]))


def _listed(axis: int | Sequence[int]) -> Sequence[int]:
    return axis if isinstance(axis, Sequence) else [axis]


def unsqueeze(x: Variable, axis: int | Sequence[int]) -> Variable:
    """Inserts an axis of size 1, or several, one after another."""
    shape = list(variables("unsqueeze", x)[0].shape)
    for at in _listed(axis):
        rank = len(shape) + 1
        if not -rank <= at < rank or (x.type.batched and at % rank == 0):
            fail(f"unsqueeze({x.name}: {x.type}): a new axis cannot go at {at}")
        shape.insert(at % rank, 1)
    return reshape(x, shape)


def squeeze(x: Variable, axis: int | Sequence[int]) -> Variable:
    """Removes an axis of size 1, or several."""
    rank = len(variables("squeeze", x)[0].shape)
    for at in _listed(axis):
        if not -rank <= at < rank or x.shape[at] != 1:
            fail(f"squeeze({x.name}: {x.type}): there is no axis {at} of size 1")
    removed = {at % rank for at in _listed(axis)}
    return reshape(x, [size for at, size in enumerate(x.shape) if at not in removed])


def transpose(x: Variable, perm: Sequence[int]) -> Variable:
    """Reorders the axes."""
    return apply("transpose", x, perm=perm)


def concat(x: Sequence[Variable], axis: int = -1) -> Variable:
    """Joins variables along an existing axis."""
    parts = list(x)
    if not parts:
        fail("concat needs at least one variable")
    return apply("concat", *parts, axis=axis)


def stack(x: Sequence[Variable], axis: int = 1) -> Variable:
    """Joins variables of one shape along a new axis."""
    return concat([unsqueeze(part, axis) for part in x], axis)


def tile(x: Variable, repeat_times: Sequence[int]) -> Variable:
    """Repeats x along its last axes, `repeat_times` times each.

    The count for the batch axis must be 1 or left out.
    """
    times, rank = list(repeat_times), len(variables("tile", x)[0].shape)
    repeats_batch = len(times) > rank or (len(times) == rank and times[:1] != [1])
    if min(times, default=1) < 1 or (x.type.batched and repeats_batch):
        fail(f"tile({x.name}: {x.type}): {times} must be positive, and leave the batch axis as it is")
    x = reshape(x, [1] * (len(times) - rank) + list(x.shape)) if len(times) > rank else x
    for axis, count in enumerate(times, -len(times)):
        x = concat([x] * count, axis) if count > 1 else x
    return x


def split(x: Variable, num_or_sections: int | Sequence[int], axis: int = -1) -> list[Variable]:
    """Splits x along an axis into equal parts, or parts of the given sizes."""
    rank = len(variables("split", x)[0].shape)
    if isinstance(num_or_sections, int):
        if not -rank <= axis < rank or num_or_sections < 1 or x.shape[axis] % num_or_sections:
            fail(f"split({x.name}: {x.type}): axis {axis} does not divide into {num_or_sections} parts")
        num_or_sections = [x.shape[axis] // num_or_sections] * num_or_sections
    return list(program_of(x).append("split", [x], sizes=num_or_sections, axis=axis))
