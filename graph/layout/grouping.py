"""Decides which tables share a row, and which rows share an array."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from slotgraph.graph.analysis import loss_of, reaching
from slotgraph.graph.initializers import Constant
from slotgraph.graph.ir import Graph
from slotgraph.graph.layout.groups import Growing, Layout, Place, TableGroup, TableSlice
from slotgraph.graph.layout.shards import Cluster, Demand, ids_per_example, plan_shards
from slotgraph.graph.ops.lookups import slots_of
from slotgraph.graph.ops.state import MOST_TABLE_ROWS
from slotgraph.graph.ops.training import updates

_MOST_BANDS = 2**16 - 1


def clicks_of(graph: Graph) -> dict[str, str]:
    """Returns the label that each growing table counts."""
    return {op.inputs[0]: op.inputs[1] for op in graph.of_kind("count_clicks")}


def plan_layout(graph: Graph, resident: Mapping[str, Place], cluster: Cluster) -> Layout:
    """Places every table that the graph reads, and the optimizer state of those that it trains.

    Only lookups that a gradient reaches decide the layout, so fetches never move a table. A table that is
    only read stays where `resident` has it.
    """
    reached, trained, clicks = reaching(graph, loss_of(graph)), updates(graph), clicks_of(graph)
    reads: dict[str, set[tuple[str, int | None]]] = defaultdict(set)
    for op in graph.of_kind("lookup"):
        for slot in slots_of(op.inputs, op.attrs["bags"]):
            for table in slot.tables:
                if (op.output in reached) == (table in reached):
                    reads[table].add((slot.ids, slot.bag.padding_idx))

    layout: Layout = {}
    side_by_side: dict[Any, list[str]] = defaultdict(list)
    for op in graph.of_kind("table"):
        if op.output not in reads:
            continue
        table, growth = op.output, op.attrs.get("growth")
        at = resident[table].group if table in resident and table not in reached else None
        if at and (at.stage, at.devices, bool(at.growing), at.dtype) == (
            op.stage,
            cluster.devices,
            bool(growth),
            cluster.table_dtype,
        ):
            layout[table] = resident[table]
            continue
        # Growing tables hold the same ids only if the same steps admit and drop them.
        ids = growth and ((growth.entry, growth.retention, clicks.get(table)) if table in trained else table)
        key = (table in reached, op.type.shape[0], frozenset(reads[table]), op.stage, ids)
        # Frozen tables are kept apart: they would widen the rows that a step writes, and keep those rows from
        # stacking with others of their width.
        side_by_side[*key, op.attrs["trainable"], cluster.chosen_kind(table)].append(table)

    types = {
        name: type
        for table, update in trained.items()
        for name, type in update.slot_types(table, graph.types[table]).items()
    }
    stacks: dict[Any, list[list[TableSlice]]] = defaultdict(lambda: [[]])
    for (is_reached, rows, _, stage, *_), tables in side_by_side.items():
        own = [(table, trained[table]) for table in tables if table in trained]
        # Keep the update rules' state adjacent, so that tables which are trained alike are updated as one.
        beside = {name: slot for table, update in own for name, slot in update.rule_slots(table).items()}
        beside |= {
            name: slot for table, update in own for name, slot in update.smoothing_slots(table).items()
        }
        parts = {table: graph.types[table] for table in tables} | {name: types[name] for name in beside}
        slots = [Constant(slot.initial) for slot in beside.values()]
        growths, growing = [graph.producers[table].attrs.get("growth") for table in tables], None
        if first := growths[0]:
            initializers = (*(growth.initializer for growth in growths if growth), *slots)
            growing = Growing(graph.seed, initializers, first.entry, first.retention)
        widths = tuple(type.shape[1] for type in parts.values())
        stack = stacks[widths, growing, stage, is_reached, tuple(map(trained.get, tables))]
        if (
            sum(table_slice.rows for table_slice in stack[-1]) + rows > MOST_TABLE_ROWS
            or len(stack[-1]) == _MOST_BANDS
        ):
            stack.append([])
        stack[-1].append(TableSlice(rows, tuple(parts), len(tables)))

    demands = [
        Demand(
            TableGroup(widths, tuple(slices), growing, stage, dtype=cluster.table_dtype),
            [
                sum(ids_per_example(graph.types[ids]) for ids, _ in reads[table_slice.names[0]])
                for table_slice in slices
            ],
            any(its_updates),
        )
        for (widths, growing, stage, _, its_updates), groups in stacks.items()
        for slices in groups
    ]
    for group in plan_shards(demands, cluster):
        layout |= group.places
    return layout
