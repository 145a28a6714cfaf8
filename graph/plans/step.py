"""A step's plan: what the host prepares, what is pulled, what the dense function does, what is pushed."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from slotgraph.graph.analysis import loss_of
from slotgraph.graph.ir import Graph, Op, Stage
from slotgraph.graph.layout.grouping import clicks_of
from slotgraph.graph.layout.groups import Layout, TableGroup
from slotgraph.graph.ops.lookups import Slot
from slotgraph.graph.ops.training import Update, updates
from slotgraph.graph.smoothing import STAMP, Smoothing
from slotgraph.graph.types import TensorType

BATCH_AXIS = "batch"
SHARED_AXIS = "shared"  # the one row of a lookup whose ids the whole batch shares


def axis_of(type: TensorType) -> str:
    """Returns the name of what a value's leading axis counts."""
    if not type.batched:
        return SHARED_AXIS
    return BATCH_AXIS if type.sequence is None else items_axis(type.sequence)


def items_axis(sequence: str) -> str:
    return f"items({sequence})"


@dataclass(frozen=True)
class Pull:
    """One lookup of a step: its slots, and the columns of its group that it reads."""

    op: Op
    slots: tuple[Slot[str], ...]
    columns: tuple[int, ...]  # where each output starts in the group's row
    differentiated: bool
    ids_per_example: int | None  # None if it varies
    counted: tuple[bool, ...]  # for each slot: whether it is the one that counts its ids as shown

    @cached_property
    def weighted(self) -> bool:
        return any(slot.bag.weighted or slot.bag.pool in ("mean", "sqrt") for slot in self.slots)

    @cached_property
    def ids_axis(self) -> str:
        return f"ids({self.op.output})"

    @cached_property
    def is_one_id_each(self) -> bool:
        """Whether every bag holds exactly one unweighted id, provided that the id has a row."""
        is_plain = not self.weighted and all(slot.bag.padding_idx is None for slot in self.slots)
        return is_plain and self.ids_per_example == self.op.type.shape[1]

    def input(self, what: str) -> str:
        return f"{self.op.output}@{what}"


@dataclass(frozen=True, eq=False)
class GroupPlan:
    """What a step does with one group of tables."""

    name: str
    group: TableGroup
    state: tuple[str, ...]  # the tables and optimizer state in it that the step uses
    pulls: tuple[Pull, ...]
    trained: Mapping[str, Update]  # the first slice's updates; other slices are trained alike
    deduplicates_on_device: bool = False  # if true, the step finds its unique rows, and the host does not

    @cached_property
    def differentiated(self) -> tuple[Pull, ...]:
        return tuple(pull for pull in self.pulls if pull.differentiated)

    @cached_property
    def takes_unique_rows(self) -> bool:
        """Whether the rows to update, and their number, are among the step's inputs."""
        return bool(self.differentiated) and not self.deduplicates_on_device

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

    @cached_property
    def decaying(self) -> dict[int, tuple[int, Smoothing]]:
        """Maps the column of each lazily decayed table to the column of its stamps and its Smoothing.

        Tables that lie side by side are touched together, so those that decay alike share one table's stamps.
        """
        places, stamps = self.group.places, dict[Smoothing, int]()
        return {
            places[table].column: (stamps.setdefault(how, places[table + STAMP].column), how)
            for table, update in self.trained.items()
            if (how := update.smoothing).table_decay
        }

    @property
    def gradient_width(self) -> int:
        return sum(self.gradient_parts.values())

    @cached_property
    def pulled_span(self) -> tuple[int, int]:
        """The first column that any lookup reads, and the width from there to the last such column."""
        first = min(pull.columns[0] for pull in self.pulls)
        return first, max(pull.columns[-1] + pull.op.types[-1].shape[-1] for pull in self.pulls) - first

    @cached_property
    def unique_rows_axis(self) -> str:
        return f"touched({self.name})"

    @property
    def exchange_axis(self) -> str:
        """The name of the axis that counts the rows which one device requests from another."""
        return f"exchanged({self.name})"

    @cached_property
    def rows_axis(self) -> str:
        return f"rows({self.name})"

    def input(self, what: str) -> str:
        return f"{self.name}@{what}"


@dataclass(frozen=True)
class StepPlan:
    """An optimised graph, divided among the host, the tables' lookups and the dense function."""

    graph: Graph
    layout: Layout
    host_ops: tuple[Op, ...]  # includes the feeds
    transfers: tuple[str, ...]  # host values that the dense function reads
    groups: tuple[GroupPlan, ...]
    dense_ops: tuple[Op, ...]
    computed: tuple[str, ...]  # the values that the host needs back from the device
    summaries: tuple[Op, ...] = ()  # reductions of feeds over all micro-batches; among the transfers
    devices: int = 1  # how many share each batch; in a pipeline, per stage
    stage: Stage | None = None  # set if this plan is one stage's part of a pipeline
    whole: "StepPlan | None" = None  # the whole pipeline's plan, if `stage` is set
    id_passes: tuple[Graph, ...] = ()  # forward passes that compute ids to feed to each step
    copies: int = 1  # copies of the state in geo training; each takes a share of a batch
    product_dtype: str = "float32"  # the dtype of the operands of the layers' matrix products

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

    def only_pushes(self, group: GroupPlan) -> bool:
        """Returns whether only the update needs a group's row gradients, so they need never be stored."""
        fetched = any(self.touching.get(table) is group for table in self.table_gradients.values())
        clipped = any(update.optimizer.attrs["clip"] is not None for update in group.trained.values())
        summed = self.microbatches > 1 or (self.devices > 1 and not group.group.sharded)
        return not (fetched or clipped or summed or self.stage is not None)

    def holds(self, name: str) -> bool:
        """Returns whether this state belongs to this plan's stage."""
        return self.stage in (None, self.graph.producers[name].stage)

    @cached_property
    def pulls(self) -> tuple[Pull, ...]:
        return tuple(pull for group in self.groups for pull in group.pulls)

    @cached_property
    def shared_pulls(self) -> tuple[Pull, ...]:
        """The lookups whose ids have no batch axis. Every part of the batch reads all of them."""
        return tuple(pull for pull in self.pulls if not pull.op.type.batched)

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
        """The batched values that are fetched, or that a metric reads."""
        names = (*self.graph.results, *(name for op in self.metrics for name in op.inputs))
        return tuple(name for name in dict.fromkeys(names) if self.graph.types[name].batched)

    @cached_property
    def within_examples(self) -> set[str]:
        """The batched values, and everything that they depend on."""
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
    def global_step(self) -> str | None:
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
        plan = self.whole or self
        shared = (SHARED_AXIS,) if plan.shared_pulls else ()
        return (BATCH_AXIS, *map(items_axis, plan.sequences), *shared)

    @cached_property
    def counted_axes(self) -> tuple[str, ...]:
        """The padded axes whose unpadded sizes are passed to the step."""
        unique_rows = (
            group.unique_rows_axis for group in (self.whole or self).groups if group.takes_unique_rows
        )
        return (*self.batch_axes, *unique_rows)
