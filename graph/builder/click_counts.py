"""Paddle's continuous value model: each id's shows and clicks, as the first two values of its embedding.

In Paddle a parameter server adds them up. Here they are kept in a second table, and an SGD step adds to them.
"""

from dataclasses import replace

from slotgraph.graph.builder import elementwise
from slotgraph.graph.builder.sequences import sequence_expand
from slotgraph.graph.builder.shapes import concat
from slotgraph.graph.builder.state import make_parameter
from slotgraph.graph.initializers import Constant
from slotgraph.graph.ir import Graph
from slotgraph.graph.program import Variable, apply, program_of, variables
from slotgraph.graph.source import fail
from slotgraph.graph.types import BATCH

_ZERO = Constant(0.0)


def counting_tables(graph: Graph) -> list[str]:
    """Returns the tables of show and click counts. The user's optimizers must not train these."""
    return list(dict.fromkeys(graph.producers[op.inputs[0]].inputs[0] for op in graph.of_kind("tally")))


def _counted(x: Variable, cvm: Variable) -> Variable | None:
    """Looks up the counts of the ids that `x` embeds, and pools them as `x` is pooled.

    Returns None if `x` does not come from a table.
    """
    program, op = program_of(x, cvm), x.op
    if op.kind == "sequence_pool" or (op.kind == "reshape" and program.var(op.inputs[0]).shape == x.shape):
        counts = _counted(program.var(op.inputs[0]), cvm)
        return counts if counts is None or op.kind == "reshape" else apply(op.kind, counts, **op.attrs)
    if op.kind != "embedding":
        return None
    table, ids = map(program.var, op.inputs)
    growth = table.op.attrs.get("growth")
    traits = {"growth": replace(growth, initializer=_ZERO)} if growth else {}
    own = make_parameter(
        program, "table", [table.shape[0], 2], None, f"{table.name}.show_click", _ZERO, **traits
    )
    # Eviction depends on clicks, and an id's embedding and its counts must be evicted together.
    clicks = {each.inputs[0]: each.inputs[1] for each in program.graph.of_kind("count_clicks")}
    if table.name in clicks and own.name not in clicks:
        program.append("count_clicks", [own, program.var(clicks[table.name])])
    counts = apply("embedding", own, ids, **op.attrs)
    return apply(
        "tally", counts, sequence_expand(cvm, counts) if counts.lod_level and not cvm.lod_level else cvm
    )


def continuous_value_model(input: Variable, cvm: Variable, use_cvm: bool = True) -> Variable:
    """Replaces the first two values, shows and clicks, with ln(shows + 1) and ln(clicks + 1) - ln(shows + 1).

    If `input` is an embedding, pooled or not, each step adds the example's `cvm`, its show and its click, to
    the counts of its ids. With `use_cvm=False` the two values are dropped instead.
    """
    variables("continuous_value_model", input, cvm)
    if len(input.shape) != 2 or input.shape[1] < 3 or cvm.shape != (BATCH, 2):
        fail(
            "continuous_value_model takes vectors of 3 or more, and 2 counts, "
            f"not {input.type} and {cvm.type}"
        )
    if not use_cvm:
        return input[:, 2:]
    given, counted = elementwise.stop_gradient(input[:, :2]), _counted(input, cvm.astype("float32"))
    logs = elementwise.log1p(given if counted is None else given + counted)
    return concat([logs[:, :1], logs[:, 1:] - logs[:, :1], input[:, 2:]])
