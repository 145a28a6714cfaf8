"""Plans a step from a program's graph and its fetches."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from slotgraph.graph.analysis import feed_derived, loss_of, reaching
from slotgraph.graph.errors import ProgramError, suggestion
from slotgraph.graph.ir import Graph, Op
from slotgraph.graph.layout.groups import Layout, Place, TableGroup
from slotgraph.graph.layout.shards import Cluster
from slotgraph.graph.opdef import Role
from slotgraph.graph.ops.lookups import slots_of
from slotgraph.graph.ops.state import STATE_KINDS
from slotgraph.graph.ops.training import GRADIENT_SUFFIX, updates
from slotgraph.graph.passes import optimize
from slotgraph.graph.passes.computed_ids import feed_computed_ids
from slotgraph.graph.plans.devices import replicas
from slotgraph.graph.plans.step import GroupPlan, Pull, StepPlan
from slotgraph.graph.registry import definition
from slotgraph.graph.source import fail
from slotgraph.graph.verifier import verify


def with_results(graph: Graph, fetches: Sequence[str]) -> Graph:
    """Returns the graph with these fetches as its results. `x@GRAD` names the loss's gradient for any x."""
    ops, known = list(graph.ops), set(graph.types)
    for name in fetches:
        if name in known:
            continue
        target, loss = name.removesuffix(GRADIENT_SUFFIX), loss_of(graph)
        if target not in graph.types:
            raise ProgramError(
                f"cannot fetch {name!r}: the program has no such variable{suggestion(target, known)}"
            )
        if loss is None:
            raise ProgramError(
                f"cannot fetch {name!r}: the program has no loss; call minimize() or gradients()"
            )
        if not graph.types[target].is_float or definition(graph.producers[target].kind).role is Role.REPORT:
            raise ProgramError(f"cannot fetch {name!r}: {target!r} has no gradient")
        ops.append(Op("gradient", (loss, target), (name,), (graph.types[target],)))
        known.add(name)
    return replace(graph, ops=tuple(ops), results=tuple(fetches))


def _summaries(graph: Graph) -> tuple[Op, ...]:
    """Returns the reductions of feeds that the host computes, if a batch is cut into micro-batches.

    The host has the whole batch, so a mean that is weighted by a feed stays exact.
    """
    if all(op.attrs["microbatches"] == 1 for op in graph.of_kind("pipeline")):
        return ()
    derived, reductions = feed_derived(graph), graph.of_kind("sum", "mean", "max", "min")
    return tuple(op for op in reductions if op.inputs[0] in derived and op.output not in derived)


def _host_values(graph: Graph, summaries: Sequence[Op]) -> set[str]:
    derived = feed_derived(graph)
    operands = (name for op in graph.of_kind("lookup", "count_clicks") for name in op.inputs)
    wanted = [name for name in operands if graph.types[name].batched]
    for name in set(wanted) - derived:
        fail(
            "ids are mapped to rows before the step, so what they come from has no gradient",
            graph.producers[name].source,
        )
    for op in graph.ops:
        if op.outputs and op.output in derived and op.type.batched:
            on_host = definition(op.kind).on_host
            if on_host is None:
                on_host = op.kind == "feed" or any(
                    graph.types[name].is_integer for name in op.inputs + op.outputs
                )
            if on_host:
                wanted.extend(op.outputs)
    needed = graph.ancestors([*wanted, *(op.output for op in summaries)])
    return {name for op in graph.ops if not needed.isdisjoint(op.outputs) for name in op.outputs}


def _deduplicating_on_device(plan: StepPlan) -> StepPlan:
    """Has the step find its own unique rows, which an accelerator does far sooner than the host.

    The host still finds those that it needs: to map ids, to exchange rows, or to name a fetched gradient's.
    It does for clipping too, as a norm's rounding depends on the padding, and would differ in the host tier.
    """
    if plan.devices > 1 or plan.copies > 1 or plan.graph.pipelined:
        return plan
    groups = (
        replace(
            each,
            deduplicates_on_device=plan.only_pushes(each) and not (each.group.mapped or each.group.sharded),
        )
        for each in plan.groups
    )
    return replace(plan, groups=tuple(groups))


def _plan_groups(graph: Graph, layout: Layout) -> tuple[GroupPlan, ...]:
    reached, trained = reaching(graph, loss_of(graph)), updates(graph)
    wanted = {
        layout[name].group
        for op in graph.of_kind("optimize", "gradient")
        for name in op.inputs
        if name in layout
    }
    pulls: dict[TableGroup, list[Pull]] = {}
    counting: dict[object, tuple[Op, int]] = {}
    for op in graph.of_kind("lookup"):
        slots = tuple(slots_of(op.inputs, op.attrs["bags"]))
        places = [layout[table] for table in slots[0].tables]
        differentiated = places[0].group in wanted and not reached.isdisjoint(op.outputs)
        ids = [graph.types[slot.ids] for slot in slots]
        count = None if any(type.sequence for type in ids) else sum(type.item_size for type in ids)
        readings = [(layout[slot.tables[0]][:2], slot.ids, slot.bag.padding_idx) for slot in slots]
        counted = tuple(
            differentiated and counting.setdefault(reading, (op, at)) == (op, at)
            for at, reading in enumerate(readings)
        )
        pull = Pull(op, slots, tuple(place.column for place in places), differentiated, count, counted)
        pulls.setdefault(places[0].group, []).append(pull)
    plans = []
    for index, (group, its_pulls) in enumerate(pulls.items()):
        state = tuple(name for name in group.places if layout.get(name) == group.places[name])
        its_updates = {
            name: trained[name] for name in group.slices[0].names if name in trained and name in state
        }
        plans.append(GroupPlan(f"@tables{index}", group, state, tuple(its_pulls), its_updates))
    return tuple(plans)


def plan_step(
    graph: Graph,
    fetches: Sequence[str],
    resident: Mapping[str, Place] | None = None,
    cluster: Cluster | None = None,
) -> StepPlan:
    """Plans a step of the graph for these fetches. This needs no device.

    Without a cluster, it is planned for as many devices as its stages name.
    """
    if cluster is not None:
        cluster = replace(cluster, devices=replicas(graph, cluster.devices, host_apart=cluster.host_apart))
    graph, id_passes = feed_computed_ids(with_results(graph, fetches))
    graph, layout = optimize(graph, resident, cluster=cluster)
    verify(graph)
    summaries = _summaries(graph)
    host = _host_values(graph, summaries)
    wanted = [*graph.results, *(name for op in graph.of_kind("metric") for name in op.inputs)]
    wanted += [op.inputs[0] for op in graph.of_kind("optimize")]
    elsewhere = (*STATE_KINDS, "metric")
    outputs = [name for name in wanted if name not in host and graph.producers[name].kind not in elsewhere]
    # The dense function computes constants itself, even those that the host has too.
    constants = {op.output for op in graph.of_kind("constant")}
    outputs += [name for name in wanted if name in host and not graph.types[name].batched]
    roots = outputs + [name for op in graph.of_kind("assign") for name in op.inputs]
    needed = graph.ancestors(roots, lambda op: () if op.output in host or op.kind == "lookup" else op.inputs)
    transfers = needed & host - constants
    dense_ops = (
        op
        for op in graph.ops
        if definition(op.kind).compute and op.kind != "lookup"
        if not needed.isdisjoint(op.outputs) and (op.output not in host or op.output in constants)
    )
    plan = StepPlan(
        graph,
        layout,
        host_ops=tuple(op for op in graph.ops if not host.isdisjoint(op.outputs) and op not in summaries),
        summaries=summaries,
        transfers=tuple(sorted(transfers)),
        groups=_plan_groups(graph, layout),
        dense_ops=tuple(dense_ops),
        computed=tuple(dict.fromkeys(outputs)),
        devices=cluster.devices if cluster else 1,
        id_passes=id_passes,
        # Evaluation must give the scores that serving will.
        product_dtype=cluster.product_dtype if cluster and graph.of_kind("optimize") else "float32",
        copies=cluster.copies if cluster else 1,
    )
    return _deduplicating_on_device(plan) if cluster and cluster.host_apart else plan
