"""Builds ops on variable-length slots."""

import numpy as np

from slotgraph.graph.builder.state import layer_name, make_parameter
from slotgraph.graph.initializers import Assign, XavierUniform
from slotgraph.graph.ops.recurrent import CELLS
from slotgraph.graph.program import Variable, apply, program_of, variables
from slotgraph.graph.source import fail


def sequence_pool(input: Variable, pool_type: str) -> Variable:
    """Pools each example's items by "sum", "mean" (or "average"), "sqrt", "max", "first" or "last".

    "sqrt" divides the sum by the root of the length. An example with no items gives zeros.
    """
    how = str(pool_type).lower()
    return apply("sequence_pool", input, pool_type="mean" if how == "average" else how)


def sequence_softmax(input: Variable) -> Variable:
    """Applies softmax over each example's items."""
    return apply("sequence_softmax", input)


def sequence_expand(x: Variable, y: Variable) -> Variable:
    """Repeats each example's row of x once for each of its items in y."""
    if not variables("sequence_expand", y)[0].lod_level:
        fail(f"sequence_expand: {y.name!r} is {y.type}, which is not variable-length")
    return apply("sequence_expand", x, sequence=y.type.sequence)


def sequence_length(input: Variable) -> Variable:
    """Returns the number of items in each example, as int64 [batch, 1]."""
    slot = variables("sequence_length", input)[0].type.sequence
    return apply("sequence_length", input if slot is None else input.program.var(slot))


def sequence_pad(input: Variable, maxlen: int, *, from_end: bool = False) -> Variable:
    """Pads or truncates each example's items to [batch, maxlen, ...].

    It keeps the first items and puts zeros after them. With `from_end` it keeps the last items and puts zeros
    before them.
    """
    return apply("sequence_pad", input, maxlen=maxlen, **{"from_end": True} if from_end else {})


def sequence_window(input: Variable, size: int) -> Variable:
    """Returns, for each item, the `size` items that start `size // 2` before it.

    Positions outside the item's example give zeros. An `fc` of the result is a convolution.
    """
    return apply("sequence_window", input, size=size)


def sequence_position(input: Variable) -> Variable:
    """Returns each item's position in its example, from 0, as int64."""
    slot = variables("sequence_position", input)[0].type.sequence
    return apply("sequence_position", input if slot is None else input.program.var(slot))


def sequence_take(input: Variable, position: Variable) -> Variable:
    """Returns the example's item at each position, or zeros if it has none there.

    There is one position for each example, or one for each item of another slot.
    """
    return apply("sequence_take", input, position)


def sequence_attention(
    query: Variable, key: Variable, value: Variable, *, heads: int = 1, window: int
) -> Variable:
    """Applies causal scaled dot-product attention among each example's items, without padding or projections.

    An item sees itself and the `window - 1` items before it.
    """
    return apply("sequence_attention", query, key, value, heads=heads, window=window)


def _layer(
    cell: str, x: Variable, size: int, lengths: Variable, reverse: bool, name: str | None
) -> tuple[Variable, Variable]:
    program = program_of(*variables(cell, x, lengths))
    if len(x.shape) != 3 or not x.type.batched:
        fail(f"{cell}({x.name}: {x.type}): it takes [batch, steps, width]; see sequence_pad()")
    name, biases = layer_name(program, cell, name), np.repeat(CELLS[cell].biases, size)
    weights = [
        make_parameter(program, "parameter", [rows, len(biases)], None, f"{name}.{part}", XavierUniform())
        for part, rows in (("w", x.shape[2]), ("u", size))
    ]
    bias = make_parameter(program, "parameter", [len(biases)], None, f"{name}.b", Assign(biases))
    outputs, last = program.append("recurrent", [x, lengths, *weights, bias], cell=cell, reverse=reverse)
    return outputs, last


def gru(
    x: Variable, size: int, lengths: Variable, *, reverse: bool = False, name: str | None = None
) -> tuple[Variable, Variable]:
    """Runs a gated recurrent unit over each example's first `lengths` steps of x, [batch, steps, width].

    Returns every step's output, with zeros past the length, and the output that it computed last. The reset
    gate acts after the recurrent product. Layers with the same `name` share their parameters.
    """
    return _layer("gru", x, size, lengths, reverse, name)


def lstm(
    x: Variable, size: int, lengths: Variable, *, reverse: bool = False, name: str | None = None
) -> tuple[Variable, Variable]:
    """Runs an LSTM without peepholes. Its arguments and results are those of `gru`."""
    return _layer("lstm", x, size, lengths, reverse, name)
