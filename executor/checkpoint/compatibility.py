"""Checks that a checkpoint belongs to this program, and whether this machine will continue it bit for bit."""

import difflib
import platform
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from slotgraph.executor.distributed.placement import Placement
from slotgraph.executor.kernels.choice import choose_kernels
from slotgraph.executor.system.limits import usable_cores
from slotgraph.graph.errors import ProgramError
from slotgraph.graph.ir import Graph
from slotgraph.graph.opdef import Role
from slotgraph.graph.passes.editor import prune
from slotgraph.graph.passes.stages import without_stages
from slotgraph.graph.printer import format_graph
from slotgraph.graph.registry import definition

_MOST_LINES = 12


def _trained_part(graph: Graph) -> Graph:
    """Returns the ops that training needs, renumbered, since a fetch-only op shifts later automatic names."""
    graph, counts, names = prune(replace(without_stages(graph), results=())), Counter[str](), {}
    for op in graph.ops:
        for name in op.outputs if definition(op.kind).role is Role.PURE else ():
            names[name] = f"{op.kind}_{counts[op.kind]}"
            counts[op.kind] += 1

    def renamed(values: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(names.get(name, name) for name in values)

    ops = (replace(op, inputs=renamed(op.inputs), outputs=renamed(op.outputs)) for op in graph.ops)
    return replace(graph, ops=tuple(ops))


def check_same_program(saved: Graph, current: Graph, where: Path) -> None:
    """Raises ProgramError unless both graphs train alike.

    Ops that are only fetched may differ, and so may the pipeline.
    """
    graphs = [_trained_part(graph) for graph in (saved, current)]
    then, now = (
        [graph.seed, *((op.kind, op.inputs, op.outputs, dict(op.attrs)) for op in graph.ops)]
        for graph in graphs
    )
    if then == now:
        return
    before, after = (format_graph(graph, sources=False, full=False).splitlines() for graph in graphs)
    diff = difflib.unified_diff(before, after, n=0, lineterm="")
    lines = [line for line in diff if not line.startswith(("@@", "---", "+++"))]
    more = [f"... and {len(lines) - _MOST_LINES} more"] if len(lines) > _MOST_LINES else []
    difference = (
        "\n".join([*lines[:_MOST_LINES], *more]) or "a constant or a long list of operands has changed"
    )
    raise ProgramError(
        f"cannot resume from {where}, which another program wrote. Use a new folder, and a warm start to "
        f"keep the weights. From that program to this one:\n{difference}"
    )


def _processor() -> str:
    information = Path("/proc/cpuinfo")
    lines = information.read_text().splitlines() if information.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def machine(graph: Graph, placement: Placement) -> dict[str, Any]:
    """Returns the hardware and settings that decide the order and the rounding of a step's arithmetic."""
    stages = len({op.stage for op in graph.ops if op.stage})
    microbatches = next((op.attrs["microbatches"] for op in graph.of_kind("pipeline")), 1)
    return {
        "the number of devices": placement.cluster(graph).devices,
        "the number of copies": placement.cluster(graph).copies,
        "sync_every": placement.sync_every if placement.copies > 1 else None,
        "table_dtype": placement.table_dtype,
        "product_dtype": placement.product_dtype,
        "the number of stages": max(stages, 1),
        "the number of micro-batches": microbatches,
        "the processor": _processor(),
        "the core count": usable_cores(),
        "the device": jax.devices()[0].device_kind,
        "the JAX version": jax.__version__,
        "the choice of kernels": type(choose_kernels()).__name__,
    }


def machine_warning(saved: Mapping[str, Any], machine: Mapping[str, Any]) -> str | None:
    """Says how a resumed run's results may differ, if its machine or its settings do."""
    changed = [what for what in machine if saved.get(what, machine[what]) != machine[what]]
    how = (
        "will differ"
        if {"sync_every", "the number of copies", "table_dtype", "product_dtype"} & set(changed)
        else "may differ in their last bits"
    )
    reasons = (
        f"{what} was {saved[what] or 'not set'} and is {machine[what] or 'not set'}" for what in changed
    )
    return f"results {how} from an uninterrupted run's, as {'; '.join(reasons)}" if changed else None
