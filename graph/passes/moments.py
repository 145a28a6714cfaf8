"""The pass that finds the two sums of a factorization machine."""

from slotgraph.graph.ir import Graph, Op
from slotgraph.graph.ops.reductions import resolve_axes
from slotgraph.graph.passes.editor import Editor


def _sums_fields(graph: Graph, op: Op) -> bool:
    type = graph.types[op.inputs[0]]
    return type.is_float and len(type.shape) == 3 and resolve_axes(type, op.attrs["axis"]) == (1,)


def fuse_moments(graph: Graph) -> Graph:
    """A sum over fields and the sum of their squares become one op, which reads the fields once."""
    editor = Editor(graph)
    sums = {op.inputs[0]: op for op in graph.of_kind("sum") if _sums_fields(graph, op)}
    for square in graph.of_kind("square"):
        (fields,) = square.inputs
        pair = [sums[name] for name in (fields, square.output) if name in sums]
        if len(pair) == 2 and pair[0].stage == pair[1].stage:
            del sums[fields], sums[square.output]
            for op, value in zip(pair, editor.add(pair[0], "moments", [fields]), strict=True):
                editor.replace(op, [editor.reshaped(op, value, op.type)])
    return editor.finish()
