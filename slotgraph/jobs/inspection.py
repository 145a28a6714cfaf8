"""A report on a program: before and after the passes, its parameters, and its planned memory."""

import math
from collections.abc import Sequence

from slotgraph.graph.ir import Graph
from slotgraph.graph.ops.training import updates
from slotgraph.graph.plans.buffers import estimate_capacities, format_bytes, plan_buffers
from slotgraph.graph.plans.step import StepPlan, plan_step
from slotgraph.graph.printer import format_graph

_ITEMS_PER_SLOT = 16


def _parameters(graph: Graph) -> str:
    trained, parameters = updates(graph), graph.of_kind("parameter", "table")
    width = max((len(op.output) for op in parameters), default=0)
    lines = []
    for op in parameters:
        rule = trained[op.output].rule.name if op.output in trained else ""
        size = format_bytes(4 * op.type.item_size)
        lines.append(
            f"{op.output:<{width}}  {op.kind:<9}  {list(op.type.shape)!s:<18} {size:>9}  {rule}".rstrip()
        )
    return "\n".join([*lines, f"{sum(op.type.item_size for op in parameters):,} values in all"])


def _groups(plan: StepPlan) -> str:
    return "\n".join(
        f"{group.name}: {len(group.state)} arrays in {group.group.shape[0]:,} rows of "
        f"{' + '.join(map(str, group.group.widths))} floats, "
        f"{format_bytes(4 * math.prod(group.group.shape))}, "
        f"{'updated in place' if group.trained else 'only read'}; lookups per step: {len(group.pulls)}"
        for group in plan.groups
    )


def describe(graph: Graph, fetches: Sequence[str], batch_size: int) -> str:
    plan = plan_step(graph, fetches)
    assumption = f", with {_ITEMS_PER_SLOT} items in each variable-length slot"
    varies = any(op.type.sequence for op in plan.graph.of_kind("feed"))
    sections = {
        f"Program ({len(graph.ops)} ops)": format_graph(graph, full=False),
        f"After the passes ({len(plan.graph.ops)} ops)": format_graph(plan.graph, full=False),
        "Parameters": _parameters(graph),
        "Table groups": _groups(plan),
        f"Planned memory for a batch of {batch_size}{assumption if varies else ''}": str(
            plan_buffers(plan, estimate_capacities(plan, batch_size, _ITEMS_PER_SLOT))
        ),
    }
    return "\n\n".join(f"== {title}\n{text}" for title, text in sections.items() if text)
