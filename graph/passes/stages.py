"""The pass that gives every op of a pipelined program its stage."""

from collections import defaultdict
from dataclasses import replace

from slotgraph.graph.analysis import feed_derived
from slotgraph.graph.errors import ProgramError
from slotgraph.graph.ir import Graph, Op, Stage
from slotgraph.graph.ops.state import STATE_KINDS
from slotgraph.graph.printer import format_op

# These ops belong to all stages.
_EVERYWHERE = ("clock", "optimize", "pipeline")


def _refuse(problem: str, *ops: Op) -> ProgramError:
    return ProgramError(problem + "".join(f"\n  {format_op(op, full=False)}" for op in ops))


def _check_one_device_each(graph: Graph) -> None:
    first: dict[int, Op] = {}
    for op in graph.ops:
        if op.stage is not None and first.setdefault(op.stage.number, op).stage != op.stage:
            raise _refuse(f"stage {op.stage.number} is on two devices:", first[op.stage.number], op)


def assign_stages(graph: Graph) -> Graph:
    """Gives each op of a pipelined graph its stage.

    An op outside every guard joins the last stage that it reads from, or else its first reader's. State lives
    in the first stage that uses it, and a table's lookups go there too. Values that depend on the feeds alone
    have no stage, since they can be sent to any.
    """
    if not graph.pipelined:
        return graph
    _check_one_device_each(graph)
    derived = feed_derived(graph)
    ops = [op for op in graph.ops if op.kind not in _EVERYWHERE and derived.isdisjoint(op.outputs)]
    readers: dict[str, list[Op]] = defaultdict(list)
    for op in ops:
        for name in op.inputs:
            readers[name].append(op)
    stages: dict[Op, Stage] = {}

    def sources(op: Op) -> list[Op]:
        return [graph.producers[name] for name in op.inputs if graph.producers[name] in stages]

    for op in ops:
        if op.kind in STATE_KINDS:
            continue
        latest = max((stages[source] for source in sources(op)), default=None)
        if stage := (latest if op.kind in ("metric", "gradient") else None) or op.stage or latest:
            stages[op] = stage
    first = min((op.stage for op in graph.ops if op.stage), default=Stage(0, 0))
    for op in reversed(ops):
        if op not in stages:
            later = [stages[reader] for name in op.outputs for reader in readers[name]]
            stages[op] = min(later + ([op.stage] if op.stage else []), default=first)
    for op in ops:
        if op.kind in ("embedding", "count_clicks"):
            stages[op] = stages[graph.producers[op.inputs[0]]]
        for source in sources(op):
            if stages[source] > stages[op] and op.kind != "gradient":
                raise _refuse(
                    f"a value cannot go back from stage {stages[source].number} to {stages[op].number}; "
                    "move one of these ops, or give the second a later stage with device_guard(..., stage=):",
                    *(replace(each, stage=stages[each]) for each in (source, op)),
                )
        if op.kind == "assign" and stages[op] != stages[state := graph.producers[op.inputs[0]]]:
            raise _refuse(
                "running statistics cannot be shared between stages:",
                *(replace(each, stage=stages[each]) for each in (state, op)),
            )
    return replace(graph, ops=tuple(replace(op, stage=stages.get(op)) for op in graph.ops))


def without_stages(graph: Graph) -> Graph:
    """Returns the same computation, on one device."""
    return replace(graph, ops=tuple(replace(op, stage=None) for op in graph.ops if op.kind != "pipeline"))
