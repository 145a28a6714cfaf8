"""Builds recurrent layers."""

import numpy as np

from slotgraph.graph.builder.state import layer_name, make_parameter
from slotgraph.graph.initializers import Assign, XavierUniform
from slotgraph.graph.ops.recurrent import CELLS
from slotgraph.graph.program import Variable, program_of, variables
from slotgraph.graph.source import fail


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
