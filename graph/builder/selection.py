"""Builds the ops that select values by position."""

from collections.abc import Sequence

import numpy as np

from slotgraph.graph.builder.shapes import reshape, transpose
from slotgraph.graph.program import Variable, apply, constant_in, program_of, variables
from slotgraph.graph.source import fail
from slotgraph.graph.types import BATCH


def _own_axis(function: str, x: Variable, axis: int) -> int:
    rank = len(variables(function, x)[0].shape)
    if not -rank <= axis < rank or (x.type.batched and axis % rank == 0):
        fail(f"{function}({x.name}: {x.type}): it cannot work along axis {axis}")
    return axis % rank


def gather(x: Variable, index: Variable | Sequence[int] | np.ndarray, axis: int = 0) -> Variable:
    """Returns the values at these positions along an axis.

    A list of positions applies to every example, and a variable of `[batch, k]` gives each its own. If x has
    no batch axis, as with a parameter, a last axis of size 1 in `index` is dropped.
    """
    axis = _own_axis("gather", x, axis)
    size = x.shape[axis]
    if not isinstance(index, Variable):
        if not np.isin(index, np.arange(size)).all():
            fail(
                f"gather({x.name}: {x.type}): positions lie between 0 and {size - 1}, unlike some of {index}"
            )
        return apply("take", x, constant_in(program_of(x), index, "int64"), axis=axis)
    index = apply("within", index, low=0, high=size - 1, what="a position")
    if not (x.type.batched and index.type.batched):
        is_column = len(index.shape) > 1 and index.shape[-1] == 1
        return apply("take", x, reshape(index, index.shape[:-1]) if is_column else index, axis=axis)
    if len(index.shape) == 2:
        index = reshape(
            index, [BATCH, *(index.shape[1] if at == axis else 1 for at in range(1, len(x.shape)))]
        )
    return apply("take_along_axis", x, index, axis=axis)


def top_k(x: Variable, k: int, axis: int = -1) -> tuple[Variable, Variable]:
    """Returns the k largest values along an axis, largest first, and their positions.

    The earlier position wins a tie.
    """
    axis, order = _own_axis("top_k", x, axis), list(range(len(x.shape)))
    order[axis], order[-1] = order[-1], order[axis]
    is_last = axis == len(order) - 1
    positions = apply("top_positions", x if is_last else transpose(x, order), k=k)
    positions = positions if is_last else transpose(positions, order)
    return apply("take_along_axis", x, positions, axis=axis), positions
