"""Lookups of ids that the model computed.

Ids get their rows on the host, before a step. So a forward pass works these ids out first, and the step takes
them as feeds. Their lookups are then like any other: sparse, in tables that may grow or be sharded.
"""

from dataclasses import replace

from slotgraph.graph.analysis import feed_derived
from slotgraph.graph.ir import Graph, Op
from slotgraph.graph.opdef import Role
from slotgraph.graph.passes.editor import prune
from slotgraph.graph.registry import definition

COMPUTED = "@computed"  # the ending of such a feed's name


def _first_computed(graph: Graph) -> list[str]:
    """Returns the computed ids that depend on no other computed ids."""
    ids = [op.inputs[1] for op in graph.of_kind("embedding") if op.type.batched]
    if all(graph.producers[name].kind == "feed" for name in ids):
        return []
    derived = feed_derived(graph)
    computed = dict.fromkeys(name for name in ids if name not in derived)
    return [name for name in computed if computed.keys() & graph.ancestors([name]) == {name}]


def feed_computed_ids(graph: Graph) -> tuple[Graph, tuple[Graph, ...]]:
    """Replaces computed ids with feeds.

    Returns the graph, and the forward passes that fill them, in order.
    """
    passes: list[Graph] = []
    while _first_computed(graph) and (names := _first_computed(graph := prune(graph))):
        forward = (
            op for op in graph.ops if definition(op.kind).role is not Role.EFFECT or op.kind == "pipeline"
        )
        passes.append(prune(replace(graph, ops=tuple(forward), results=tuple(names))))
        feeds = []
        for name in names:
            type, op = graph.types[name], graph.producers[name]
            traits = {"shape": type.shape, "dtype": type.dtype, "sequence": type.sequence}
            feeds.append(Op("feed", (), (name + COMPUTED,), (type,), traits, op.source))
        graph = graph.rebuilt([*graph.ops, *feeds], {name: name + COMPUTED for name in names})
    return graph, tuple(passes)
