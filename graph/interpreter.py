"""The reference interpreter. It runs a graph op by op, with whole tables and no padding."""

from collections.abc import Mapping

from slotgraph.graph.backend import Array, Backend
from slotgraph.graph.ir import Graph
from slotgraph.graph.registry import definition


def interpret(graph: Graph, inputs: Mapping[str, Array], backend: Backend) -> dict[str, Array]:
    """Returns every value that the graph computes from its feeds and state. Effects are not carried out."""
    values = dict(inputs)
    for op in graph.ops:
        if definition(op.kind).compute is not None and op.output not in inputs:
            values.update(backend.evaluate(op, graph.types, values))
    return values
