"""Analyses of a graph that builders, passes and plans share."""

from slotgraph.graph.ir import Graph, Op
from slotgraph.graph.opdef import Role
from slotgraph.graph.registry import definition


def feed_derived(graph: Graph) -> set[str]:
    """Returns the values that depend only on constants and on each example's own feeds.

    The host can compute these.
    """
    derived: set[str] = set()
    for op in graph.ops:
        if op.kind == "feed":
            derived.add(op.output)
        elif definition(op.kind).role is Role.PURE and derived.issuperset(op.inputs):
            mixes_examples = any(graph.types[name].batched for name in op.inputs) and not op.type.batched
            if not mixes_examples:
                derived.update(op.outputs)
    return derived


def step_derived(graph: Graph) -> set[str]:
    """Returns the values that depend only on the step number and constants. The host can compute these."""
    derived: set[str] = set()
    for op in graph.ops:
        is_known = op.kind in ("clock", "sample") or definition(op.kind).role is Role.PURE
        if is_known and derived.issuperset(op.inputs):
            derived.update(op.outputs)
    return derived


def reaching(graph: Graph, loss: str | None) -> set[str]:
    """Returns the values to which a gradient flows back from the loss."""

    def edges(op: Op) -> list[str]:
        return [
            name for name in op.inputs if graph.types[name].is_float and definition(op.kind).differentiable
        ]

    return graph.ancestors([] if loss is None else [loss], edges)


def loss_of(graph: Graph) -> str | None:
    """Returns the value that the graph differentiates."""
    return next((op.inputs[0] for op in graph.of_kind("optimize", "gradient")), None)


def mixes_examples(graph: Graph) -> bool:
    """Returns whether an output depends on the rest of the batch. If so, a request cannot be split."""
    return not all(graph.types[name].batched for name in graph.results) or any(
        definition(op.kind).role is Role.OPAQUE or not op.type.batched
        for op in graph.ops
        if any(graph.types[name].batched for name in op.inputs)
    )
