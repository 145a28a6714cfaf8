"""Building the ops that rearrange values."""

from collections.abc import Sequence

from slotgraph.graph.program import Variable, apply, program_of, variables
from slotgraph.graph.source import fail
from slotgraph.graph.types import BATCH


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


def transpose(x: Variable, perm: Sequence[int]) -> Variable:
    """Reorder the axes."""
    return apply("transpose", x, perm=perm)


def concat(x: Sequence[Variable], axis: int = -1) -> Variable:
    """Join variables along an existing axis."""
    parts = list(x)
    if not parts:
        fail("concat needs at least one variable")
    return apply("concat", *parts, axis=axis)


def stack(x: Sequence[Variable], axis: int = 1) -> Variable:
    """Join variables of one shape along a new axis."""
    return concat([unsqueeze(part, axis) for part in x], axis)


def split(x: Variable, num_or_sections: int | Sequence[int], axis: int = -1) -> list[Variable]:
    """Cut along an axis into equal parts, or parts of the given sizes."""
    rank = len(variables("split", x)[0].shape)
    if isinstance(num_or_sections, int):
        if not -rank <= axis < rank or num_or_sections < 1 or x.shape[axis] % num_or_sections:
            fail(f"split({x.name}: {x.type}): axis {axis} does not divide into {num_or_sections} parts")
        num_or_sections = [x.shape[axis] // num_or_sections] * num_or_sections
    return list(program_of(x).append("split", [x], sizes=num_or_sections, axis=axis))
