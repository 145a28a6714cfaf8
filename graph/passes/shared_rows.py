"""The pass that looks constant ids up ahead of time, for a served model, whose tables never change."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from slotgraph.graph.backend import Backend
from slotgraph.graph.interpreter import interpret
from slotgraph.graph.ir import Graph
from slotgraph.graph.passes.editor import fixed_weight, prune


def read_shared_rows(
    graph: Graph, read: Callable[[str, np.ndarray], np.ndarray]
) -> tuple[Graph, dict[str, np.ndarray]]:
    """Replaces each lookup of constant ids with a weight.

    Returns the graph and those weights. `read` gives a table's rows.
    """
    weights, ops = {}, list(graph.ops)
    for at, op in enumerate(ops):
        if op.kind == "embedding" and not op.type.batched:
            table, name = op.inputs
            ids = np.ravel(interpret(prune(replace(graph, results=(name,))), {}, Backend())[name])
            rows = read(table, ids.astype(np.uint64)) * (ids != op.attrs["padding_idx"])[:, None]
            weights[op.output] = rows.reshape(op.type.shape)
            ops[at] = fixed_weight("parameter", op.output, op.type.shape)
    return prune(replace(graph, ops=tuple(ops))) if weights else graph, weights
