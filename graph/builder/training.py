"""Builds the ops that fetch a loss's gradients."""

from collections.abc import Sequence

from slotgraph.graph.ops.training import GRADIENT_SUFFIX
from slotgraph.graph.program import Program, Variable, program_of, variables
from slotgraph.graph.source import fail


def check_single_loss(program: Program, loss: Variable) -> None:
    for op in program.graph.of_kind("optimize", "gradient"):
        if op.inputs[0] != loss.name:
            fail(
                f"a program differentiates one loss, and this one has {op.inputs[0]!r} from {op.source}; "
                "add the losses together, or use a clone"
            )


def gradients(loss: Variable, inputs: Sequence[Variable]) -> list[Variable]:
    """Returns the gradient of a scalar loss for each input, to fetch.

    A table's gradient is fetched as `(ids, rows)`.
    """
    program = program_of(*variables("gradients", loss, *inputs))
    check_single_loss(program, loss)
    for x in inputs:
        if x.name + GRADIENT_SUFFIX not in program:
            program.append("gradient", [loss, x], [x.name + GRADIENT_SUFFIX])
    return [program.var(x.name + GRADIENT_SUFFIX) for x in inputs]
