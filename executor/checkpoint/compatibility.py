"""Whether a checkpoint belongs to this program, and whether this machine will continue it bit for bit."""

import difflib
import os
import platform
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from slotgraph.executor.lowering.kernels import choose_kernels
from slotgraph.graph.errors import ProgramError
from slotgraph.graph.ir import Graph
from slotgraph.graph.opdef import Role, definition
from slotgraph.graph.passes.editor import prune
from slotgraph.graph.printer import format_graph

_MOST_LINES = 12


def _trained_part(graph: Graph) -> Graph:
    """With computed values numbered afresh, since a fetch-only op shifts the automatic names after it."""
    graph, counts, names = prune(replace(graph, results=())), Counter[str](), {}
    for op in graph.ops:
        for name in op.outputs if definition(op.kind).role is Role.PURE else ():
            names[name] = f"{op.kind}_{counts[op.kind]}"
            counts[op.kind] += 1

    def renamed(values: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(names.get(name, name) for name in values)

    return replace(
        graph,
        ops=tuple(replace(op, inputs=renamed(op.inputs), outputs=renamed(op.outputs)) for op in graph.ops),
    )


def check_same_program(saved: Graph, current: Graph, where: Path) -> None:
    """Ops that are only ever fetched may differ."""
    graphs = [_trained_part(graph) for graph in (saved, current)]
    then, now = (
        [graph.seed, *((op.kind, op.inputs, op.outputs, dict(op.attrs)) for op in graph.ops)]
        for graph in graphs
    )
    if then == now:
        return
    before, after = (format_graph(graph, sources=False, full=False).splitlines() for graph in graphs)
    lines = [
        line
        for line in difflib.unified_diff(before, after, n=0, lineterm="")
        if not line.startswith(("@@", "---", "+++"))
    ]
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


def machine() -> dict[str, Any]:
    """What the order and the rounding of a step's arithmetic depend on."""
    return {
        "the processor": _processor(),
        "the core count": len(os.sched_getaffinity(0))
        if hasattr(os, "sched_getaffinity")
        else os.cpu_count(),
        "the device": jax.devices()[0].device_kind,
        "the JAX version": jax.__version__,
        "the choice of kernels": type(choose_kernels()).__name__,
    }


def machine_changes(saved: Mapping[str, Any]) -> list[str]:
    return [
        f"{what} was {saved.get(what)} and is {now}"
        for what, now in machine().items()
        if saved.get(what) != now
    ]
