"""The passes that precompute values for a served model, whose weights never change."""

from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from slotgraph.graph.backend import Backend, BadValue
from slotgraph.graph.interpreter import interpret
from slotgraph.graph.ir import Graph, Op
from slotgraph.graph.passes.editor import Editor, fixed_weight, prune
from slotgraph.graph.registry import definition
from slotgraph.graph.types import BATCH, TensorType

_MOST_ROWS = 4096


def _small_ids(graph: Graph) -> dict[str, Op]:
    """Returns the single-id feeds that index a small table, each with that table."""
    lookups = (tuple(graph.producers[name] for name in op.inputs) for op in graph.of_kind("embedding"))
    return {
        ids.output: table
        for table, ids in lookups
        if ids.kind == "feed" and ids.type == TensorType((BATCH, 1), "int64")
        if 0 < table.type.shape[0] <= _MOST_ROWS
    }


def _functions(graph: Graph, small: Collection[str]) -> dict[str, tuple[str, ...]]:
    """Returns the values whose columns each depend on just one feed in `small`, with each column's feed."""
    found: dict[str, tuple[str, ...]] = {name: (name,) for name in small}
    for op in graph.ops:
        varying = [name for name in op.inputs if graph.producers[name].kind != "constant"]
        if not varying or not all(name in found for name in varying) or len(op.type.shape) != 2:
            continue
        if op.kind == "concat":
            found[op.output] = sum((found[name] for name in varying), ())
        elif (
            definition(op.kind).elementwise
            or op.kind == "reshape"
            or (op.kind == "take" and varying == [op.inputs[1]])
        ):
            (feeds, *others) = {found[name] for name in varying}
            if not others and op.type.shape == (BATCH, len(feeds)):
                found[op.output] = feeds
    return found


def tabulate(graph: Graph) -> tuple[Graph, dict[str, np.ndarray]]:
    """Replaces each function of small ids, such as a bucket's midpoint, with a lookup in a new table.

    Returns the graph and those tables. Native code reads them, whereas arithmetic on ids would go through
    NumPy in every request.
    """
    small = _small_ids(graph)
    functions, added = _functions(graph, small), {}
    leaving = {name for op in graph.ops if op.outputs and op.output not in functions for name in op.inputs}
    for name in functions:
        if name not in leaving or not graph.types[name].is_float:
            continue
        sizes = {feed: small[feed].type.shape[0] for feed in functions[name]}
        ids = {feed: np.arange(max(sizes.values()))[:, None] % size for feed, size in sizes.items()}
        try:
            with np.errstate(all="ignore"):
                columns = interpret(prune(replace(graph, results=(name,))), ids, Backend())[name]
        except BadValue:  # keep the op, so that a request with that id gets the error
            continue
        added[name] = [
            columns[: sizes[feed], [at]].astype(np.float32) for at, feed in enumerate(functions[name])
        ]
    tables = {f"{name}@{at}": rows for name, own in added.items() for at, rows in enumerate(own)}
    declared = [fixed_weight("table", name, rows.shape) for name, rows in tables.items()]
    editor = Editor(replace(graph, ops=(*declared, *graph.ops)))
    for name in added:
        op = graph.producers[name]
        read = (
            editor.add(op, "embedding", [f"{name}@{at}", feed], padding_idx=None)[0]
            for at, feed in enumerate(functions[name])
        )
        editor.replace(op, editor.add(op, "concat", list(read), axis=1))
    return editor.finish(), tables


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
