"""Describes a program: before and after the passes, its parameters, and its planned memory."""

from collections.abc import Sequence

from slotgraph.graph.ir import Graph
from slotgraph.graph.layout.shards import ITEMS_PER_SLOT, Cluster
from slotgraph.graph.layout.sizes import format_bytes
from slotgraph.graph.ops.training import updates
from slotgraph.graph.plans.buffers import estimate_capacities, plan_buffers
from slotgraph.graph.plans.planner import plan_step
from slotgraph.graph.plans.report import format_shards
from slotgraph.graph.plans.step import StepPlan
from slotgraph.graph.printer import format_graph


def _parameters(graph: Graph) -> str:
    trained, parameters = updates(graph), graph.of_kind("parameter", "table")
    width = max((len(op.output) for op in parameters), default=0)
    lines = []
    for op in parameters:
        rule = trained[op.output].rule.name if op.output in trained else ""
        size = "grows" if op.type.keyed else format_bytes(4 * op.type.item_size)
        shape = str(op.type).removeprefix(op.type.dtype)
        lines.append(f"{op.output:<{width}}  {op.kind:<9}  {shape:<18} {size:>9}  {rule}".rstrip())
    return "\n".join([*lines, f"{sum(op.type.item_size for op in parameters):,} values in all"])


def _groups(plan: StepPlan) -> str:
    lines = []
    for each in plan.groups:
        rows = "growing" if each.group.growing else f"{each.group.shard_rows:,}"
        widths = " + ".join(map(str, each.group.widths))
        use = "updated in place" if each.trained else "only read"
        lines.append(
            f"{each.name}: {len(each.state)} arrays in {rows} rows of {widths} floats, {use}; "
            f"lookups per step: {len(each.pulls)}"
        )
    return "\n".join(lines)


def describe(graph: Graph, fetches: Sequence[str], batch_size: int, cluster: Cluster) -> dict[str, str]:
    """Returns each section's text, by its title."""
    plan = plan_step(graph, fetches, None, cluster)
    assumption = f", with {ITEMS_PER_SLOT} items in each variable-length slot"
    varies = any(op.type.sequence for op in plan.graph.of_kind("feed"))
    return {
        f"Program ({len(graph.ops)} ops)": format_graph(graph, full=False),
        f"After the passes ({len(plan.graph.ops)} ops)": format_graph(plan.graph, full=False),
        "Parameters": _parameters(graph),
        "Table groups": _groups(plan),
        f"Sharding over {plan.devices} device{'s' * (plan.devices > 1)}": format_shards(plan, batch_size),
        f"Planned memory for a batch of {batch_size}{assumption if varies else ''}": str(
            plan_buffers(plan, estimate_capacities(plan, batch_size, ITEMS_PER_SLOT))
        ),
    }
