"""Gives a saved retrieval model's program the attributes of another catalogue, with no training."""

from dataclasses import replace

import numpy as np

from slotgraph.executor.data.events.catalogue import ITEMS, OWN_ROWS, Items, attribute_arrays
from slotgraph.executor.data.features.fitted import FittedFeatures
from slotgraph.graph.errors import DataError
from slotgraph.graph.ir import Graph
from slotgraph.graph.specs import ArrayData


def with_attributes(graph: Graph, features: FittedFeatures) -> Graph:
    """Reads the listed items' attributes afresh. Delisted items keep theirs, for use in histories."""
    arrays = {
        op.output: op.attrs["value"].array()
        for op in graph.of_kind("constant")
        if op.output.startswith(ITEMS)
    }
    if OWN_ROWS not in arrays:
        raise DataError(
            "this model was not trained to place items by their attributes; "
            "train it again, to replace its catalogue"
        )
    items = Items.of(features)
    size, listed = items.first + len(items.names), items.listed
    arrays = {name: np.pad(each, [(0, size - len(each)), (0, 0)]) for name, each in arrays.items()}
    outputs = [each for each in features.outputs if ITEMS + each.name in arrays]
    widths = {name: each.shape[1] for name, each in arrays.items()}
    for name, rows in (
        attribute_arrays(features, outputs, items.names[listed], widths).items() if outputs else ()
    ):
        if name in arrays:
            arrays[name][items.first + listed] = rows
    ops = (
        replace(op, types=(op.type.with_shape(array.shape),), attrs={"value": ArrayData.of(array)})
        if op.kind == "constant" and (array := arrays.get(op.output)) is not None
        else op
        for op in graph.ops
    )
    return replace(graph, ops=tuple(ops))
