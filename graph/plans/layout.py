"""Where tables lie in memory. Nothing that is stored depends on it.

Tables that are read with the same ids lie side by side, followed by their optimizer state, so that one
row holds everything for an id. Such bands, where they have the same widths and are trained alike, are
stacked into a group, which is one array and takes one lookup and one update in a step.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

from slotgraph.graph.analysis import loss_of, reaching
from slotgraph.graph.ir import Graph
from slotgraph.graph.ops.lookups import slots_of
from slotgraph.graph.ops.state import MOST_TABLE_ROWS
from slotgraph.graph.ops.training import updates


class Band(NamedTuple):
    rows: int
    names: tuple[str, ...]  # of the state in each part of the row


class Place(NamedTuple):
    group: "TableGroup"
    first_row: int
    rows: int
    column: int
    width: int


@dataclass(frozen=True)
class TableGroup:
    widths: tuple[int, ...]
    bands: tuple[Band, ...]

    @cached_property
    def shape(self) -> tuple[int, int]:
        return sum(band.rows for band in self.bands), sum(self.widths)

    @cached_property
    def places(self) -> dict[str, Place]:
        first_rows = accumulate((band.rows for band in self.bands), initial=0)
        return {
            name: Place(self, first_row, band.rows, column, width)
            for band, first_row in zip(self.bands, first_rows, strict=False)
            for name, column, width in zip(
                band.names, accumulate(self.widths, initial=0), self.widths, strict=False
            )
        }


Layout: TypeAlias = dict[str, Place]


def plan_layout(graph: Graph, resident: Mapping[str, Place]) -> Layout:
    """A place for every table that the graph reads, and for the optimizer state of those that it trains.

    Only lookups that a gradient reaches decide the layout, so fetches never move a table. A table that is
    merely read stays where it is resident.
    """
    reached, trained = reaching(graph, loss_of(graph)), updates(graph)
    reads: dict[str, set[tuple[str, int | None]]] = defaultdict(set)
    for op in graph.of_kind("lookup"):
        for slot in slots_of(op.inputs, op.attrs["bags"]):
            for table in slot.tables:
                if (op.output in reached) == (table in reached):
                    reads[table].add((slot.ids, slot.bag.padding_idx))

    layout: Layout = {}
    side_by_side: dict[Any, list[str]] = defaultdict(list)
    for table in (op.output for op in graph.of_kind("table") if op.output in reads):
        if table in resident and table not in reached:
            layout[table] = resident[table]
        else:
            side_by_side[table in reached, graph.types[table].shape[0], frozenset(reads[table])].append(table)

    stacks: dict[Any, list[list[Band]]] = defaultdict(lambda: [[]])
    for (is_reached, rows, _), tables in side_by_side.items():
        parts = {table: graph.types[table] for table in tables}
        for table in tables:
            if table in trained:
                parts |= trained[table].slot_types(table, graph.types[table])
        widths = tuple(type.shape[1] for type in parts.values())
        stack = stacks[widths, is_reached, tuple(map(trained.get, tables))]
        if sum(band.rows for band in stack[-1]) + rows > MOST_TABLE_ROWS:
            stack.append([])
        stack[-1].append(Band(rows, tuple(parts)))
    for (widths, *_), groups in stacks.items():
        for bands in groups:
            layout |= TableGroup(widths, tuple(bands)).places
    return layout
