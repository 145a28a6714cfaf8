"""A step's plan: what the host prepares, what is pulled, what the dense function does, what is pushed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from slotgraph.graph.analysis import feed_derived, loss_of, reaching
from slotgraph.graph.errors import ProgramError, suggestion
from slotgraph.graph.ir import Graph, Op, Stage
from slotgraph.graph.opdef import Role, definition
from slotgraph.graph.ops.lookups import Slot, slots_of
from slotgraph.graph.ops.state import STATE_KINDS
from slotgraph.graph.ops.training import GRADIENT_SUFFIX, Update, updates
from slotgraph.graph.passes import optimize
from slotgraph.graph.plans.devices import replicas
from slotgraph.graph.plans.groups import Layout, Place, TableGroup
from slotgraph.graph.plans.layout import clicks_of
from slotgraph.graph.plans.shards import Cluster
from slotgraph.graph.source import fail
from slotgraph.graph.types import TensorType

BATCH_AXIS = "batch"


def axis_of(type: TensorType) -> str:
    """The name of what a value's leading axis counts."""
    return BATCH_AXIS if type.sequence is None else items_axis(type.sequence)


def items_axis(sequence: str) -> str:
    return f"items({sequence})"


@dataclass(frozen=True)
class Pull:
    """One lookup."""

    op: Op
    slots: tuple[Slot[str], ...]
    columns: tuple[int, ...]  # where each output starts in the group's row
    differentiated: bool
    ids_per_example: int | None  # None if it varies
    counted: tuple[bool, ...]  # for each slot: whether it is the one that counts its ids as shown

    @cached_property
    def weighted(self) -> bool:
        return any(slot.bag.weighted or slot.bag.pool in ("mean", "sqrt") for slot in self.slots)

    @property
    def ids_axis(self) -> str:
        return f"ids({self.op.output})"

    def input(self, what: str) -> str:
        return f"{self.op.output}@{what}"


@dataclass(frozen=True, eq=False)
class GroupPlan:
    """What a step does with one group of tables."""

    name: str
    group: TableGroup
    state: tuple[str, ...]  # the tables and optimizer state in it that the step uses
    pulls: tuple[Pull, ...]
    trained: Mapping[str, Update]  # the first band's tables, which stand for their columns

    @cached_property
    def differentiated(self) -> tuple[Pull, ...]:
        return tuple(pull for pull in self.pulls if pull.differentiated)

    @cached_property
    def gradient_parts(self) -> dict[int, int]:
        """Column and width of each table in the row gradients, which lie as the tables do."""
        parts = (zip(pull.columns, pull.op.types, strict=True) for pull in self.differentiated)
        return dict(sorted((column, type.shape[-1]) for part in parts for column, type in part))

    @cached_property
    def gradient_columns(self) -> dict[int, int]:
        """Where each table's gradient starts, by its column in the group."""
        return dict(
            zip(self.gradient_parts, accumulate(self.gradient_parts.values(), initial=0), strict=False)
        )

    @property
    def gradient_width(self) -> int:
        return sum(self.gradient_parts.values())

    @cached_property
    def pulled_span(self) -> tuple[int, int]:
        """The first column that a lookup reads, and how many there are to the last."""
        first = min(pull.columns[0] for pull in self.pulls)
        return first, max(pull.columns[-1] + pull.op.types[-1].shape[-1] for pull in self.pulls) - first

    @property
    def touched_axis(self) -> str:
        return f"touched({self.name})"

    @property
    def exchange_axis(self) -> str:
        """The rows that one device asks of another."""
        return f"exchanged({self.name})"

    @property
    def rows_axis(self) -> str:
        return f"rows({self.name})"

    def input(self, what: str) -> str:
        return f"{self.name}@{what}"


@dataclass(frozen=True)
class StepPlan:
    graph: Graph
    layout: Layout
    host_ops: tuple[Op, ...]  # feeds among them
    transfers: tuple[str, ...]  # host values that the dense function reads
    groups: tuple[GroupPlan, ...]
    dense_ops: tuple[Op, ...]
    computed: tuple[str, ...]  # what the host reads and doesn't have already
    summaries: tuple[Op, ...] = ()  # among the transfers: reductions of feeds, over all micro-batches
    devices: int = 1  # that share each batch; in a pipeline, those of each stage
    stage: Stage | None = None  # if this is one stage's share of a plan
    whole: "StepPlan | None" = None  # which is then this one

    @cached_property
    def pipelined(self) -> bool:
        return any(op.stage or op.kind == "pipeline" for op in self.graph.ops)

    @cached_property
    def microbatches(self) -> int:
        return next((op.attrs["microbatches"] for op in self.graph.of_kind("pipeline")), 1)

    @cached_property
    def split(self) -> bool:
        """Whether the dense function sees only a part of the batch."""
        return self.devices > 1 or self.microbatches > 1

    @cached_property
    def clicks(self) -> dict[str, str]:
        return clicks_of(self.graph)

    def holds(self, name: str) -> bool:
        """Whether this state is the plan's own, rather than another stage's."""
        return self.stage in (None, self.graph.producers[name].stage)

    @cached_property
    def pulls(self) -> tuple[Pull, ...]:
        return tuple(pull for group in self.groups for pull in group.pulls)

    @cached_property
    def metrics(self) -> tuple[Op, ...]:
        return self.graph.of_kind("metric")

    @cached_property
    def touching(self) -> dict[str, GroupPlan]:
        """The tables that a gradient reaches, each with its group."""
        pulls = ((group, pull) for group in self.groups for pull in group.differentiated)
        return {table: group for group, pull in pulls for slot in pull.slots for table in slot.tables}

    @cached_property
    def table_gradients(self) -> dict[str, str]:
        """The fetched gradients that are sparse, each with its table."""
        targets = {op.output: op.inputs[1] for op in self.graph.of_kind("gradient")}
        return {
            name: target for name, target in targets.items() if self.graph.producers[target].kind == "table"
        }

    @cached_property
    def dense_gradients(self) -> dict[str, str]:
        """The other fetched gradients, each with the value that it is for."""
        fetched = (op for op in self.graph.of_kind("gradient") if op.output in self.computed)
        return {op.output: op.inputs[1] for op in fetched if op.output not in self.table_gradients}

    @cached_property
    def learned_vectors(self) -> tuple[str, ...]:
        return tuple(
            name for group in self.groups for pull in group.differentiated for name in pull.op.outputs
        )

    @cached_property
    def reported(self) -> tuple[str, ...]:
        """The values with rows that are fetched, or that a metric reads."""
        names = (*self.graph.results, *(name for op in self.metrics for name in op.inputs))
        return tuple(name for name in dict.fromkeys(names) if self.graph.types[name].batched)

    @cached_property
    def within_examples(self) -> set[str]:
        """The values that examples' own values depend on."""
        ops = (op for op in self.graph.ops if op.outputs and op.kind != "gradient")
        return self.graph.ancestors(op.output for op in ops if op.type.batched)

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        """The device values that the host reads. A table that no gradient reaches has no rows to give."""
        empty = {name for name, table in self.table_gradients.items() if table not in self.touching}
        return tuple(name for name in self.computed if name not in empty)

    @cached_property
    def loss(self) -> str | None:
        return loss_of(self.graph)

    @cached_property
    def clock(self) -> str | None:
        return next((op.output for op in self.graph.of_kind("clock")), None)

    @cached_property
    def dense_updates(self) -> dict[str, Update]:
        own = (each for each in updates(self.graph).items() if self.holds(each[0]))
        return {name: update for name, update in own if name not in self.layout}

    @cached_property
    def assignments(self) -> dict[str, str]:
        return {op.inputs[0]: op.inputs[1] for op in self.graph.of_kind("assign") if self.holds(op.inputs[0])}

    @cached_property
    def dense_state(self) -> dict[str, TensorType]:
        declared = self.graph.of_kind("parameter", "state")
        state = {op.output: op.type for op in declared if self.holds(op.output)}
        for name, update in self.dense_updates.items():
            state |= update.slot_types(name, state[name])
        return state

    @cached_property
    def written(self) -> frozenset[str]:
        """The dense state and the groups that the step replaces."""
        read = {op.output for op in self.graph.of_kind("parameter", "state")}
        slots = self.dense_state.keys() - read
        groups = (group.name for group in self.groups if group.trained)
        return frozenset([*self.dense_updates, *slots, *self.assignments, *groups])

    @cached_property
    def sequences(self) -> tuple[str, ...]:
        """The variable-length slots whose items exist on the device."""
        names = [
            *self.transfers,
            *(name for pull in self.pulls for name in pull.op.outputs),
            *(name for op in self.dense_ops for name in op.inputs + op.outputs),
        ]
        slots = (self.graph.types[name].sequence for name in names)
        return tuple(dict.fromkeys(slot for slot in slots if slot is not None))

    @cached_property
    def batch_axes(self) -> tuple[str, ...]:
        return (BATCH_AXIS, *map(items_axis, (self.whole or self).sequences))

    @cached_property
    def counted_axes(self) -> tuple[str, ...]:
        """The padded axes whose real sizes the step is told."""
        touched = (group.touched_axis for group in (self.whole or self).groups if group.differentiated)
        return (*self.batch_axes, *touched)


def with_results(graph: Graph, fetches: Sequence[str]) -> Graph:
    """The graph asked for these values. `x@GRAD` names the gradient of its loss for any x."""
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
    """The host has the whole batch, so with these a mean that is weighted by a feed stays exact."""
    if all(op.attrs["microbatches"] == 1 for op in graph.of_kind("pipeline")):
        return ()
    derived, reductions = feed_derived(graph), graph.of_kind("sum", "mean", "max", "min")
    return tuple(op for op in reductions if op.inputs[0] in derived and op.output not in derived)


def _host_values(graph: Graph, summaries: Sequence[Op]) -> set[str]:
    derived = feed_derived(graph)
    operands = (name for op in graph.of_kind("lookup", "count_clicks") for name in op.inputs)
    wanted = [name for name in operands if graph.producers[name].kind != "table"]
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
            name: trained[name] for name in group.bands[0].names if name in trained and name in state
        }
        plans.append(GroupPlan(f"@tables{index}", group, state, tuple(its_pulls), its_updates))
    return tuple(plans)


def plan_step(
    graph: Graph,
    fetches: Sequence[str],
    resident: Mapping[str, Place] | None = None,
    cluster: Cluster | None = None,
) -> StepPlan:
    """Compile a program's graph for these fetches, as far as that needs no device.

    Without a cluster, it is planned for as many devices as its stages name.
    """
    if cluster is not None:
        cluster = replace(cluster, devices=replicas(graph, cluster.devices, host_apart=cluster.host_apart))
    graph, layout = optimize(with_results(graph, fetches), resident, cluster=cluster)
    summaries = _summaries(graph)
    host = _host_values(graph, summaries)
    wanted = [*graph.results, *(name for op in graph.of_kind("metric") for name in op.inputs)]
    wanted += [op.inputs[0] for op in graph.of_kind("optimize")]
    elsewhere = (*STATE_KINDS, "metric")
    outputs = [name for name in wanted if name not in host and graph.producers[name].kind not in elsewhere]
    # The dense function works a constant out for itself, even if the host has it too.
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
    return StepPlan(
        graph,
        layout,
        host_ops=tuple(op for op in graph.ops if not host.isdisjoint(op.outputs) and op not in summaries),
        summaries=summaries,
        transfers=tuple(sorted(transfers)),
        groups=_plan_groups(graph, layout),
        dense_ops=tuple(dense_ops),
        computed=tuple(dict.fromkeys(outputs)),
        devices=cluster.devices if cluster else 1,
    )
