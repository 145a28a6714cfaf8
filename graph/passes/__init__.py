"""Runs the passes in order. Each is a pure function from a graph to an equivalent graph."""

from collections.abc import Callable, Mapping

from slotgraph.graph.ir import Graph
from slotgraph.graph.layout.grouping import plan_layout
from slotgraph.graph.layout.groups import Layout, Place
from slotgraph.graph.layout.shards import Cluster
from slotgraph.graph.passes.editor import prune
from slotgraph.graph.passes.generic import (
    fold_constants,
    share_common_subexpressions,
    simplify_shapes,
    take_training_branches,
    watch_gradients,
)
from slotgraph.graph.passes.layers import fuse_layers
from slotgraph.graph.passes.moments import fuse_moments
from slotgraph.graph.passes.products import factor_outer_products, fold_scales, join_sibling_layers
from slotgraph.graph.passes.stages import assign_stages
from slotgraph.graph.passes.tables import cluster_lookups, fuse_lookup_with_pooling, merge_tables


def optimize(
    graph: Graph,
    resident: Mapping[str, Place] | None = None,
    observe: Callable[[str, Graph], None] = lambda name, graph: None,
    cluster: Cluster | None = None,
) -> tuple[Graph, Layout]:
    """Runs every pass, and returns the graph and the table layout that it assumes.

    `resident` says where tables lie now. `observe` is shown the graph after each pass.
    """

    def run(transform: Callable[..., Graph], *context: Layout) -> None:
        nonlocal graph
        graph = transform(graph, *context)
        observe(transform.__name__, graph)

    run(assign_stages)  # before pruning, so that fetches never move state to another stage
    run(take_training_branches)
    run(prune)
    run(watch_gradients)
    run(assign_stages)
    run(share_common_subexpressions)
    run(fold_constants)
    run(fuse_lookup_with_pooling)
    layout = plan_layout(graph, resident or {}, cluster or Cluster())
    run(merge_tables, layout)
    run(cluster_lookups, layout)
    run(simplify_shapes)
    run(fuse_layers)
    run(fuse_moments)
    if graph.of_kind("optimize"):
        run(factor_outer_products)
        run(fold_scales)
        run(join_sibling_layers)
    return graph, layout
