"""Where tables lie in memory. Nothing that is stored depends on it.

Tables that are read with the same ids lie side by side, followed by their optimizer state, so that one
row holds everything for an id. Such slices, where they have the same widths and are trained alike, are
stacked into a group, which is one array on each device and takes one lookup and one update in a step.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from slotgraph.graph.growth import Entry, Retention
from slotgraph.graph.initializers import Initializer
from slotgraph.graph.ir import Stage
from slotgraph.graph.layout.halving import Halving
from slotgraph.graph.smoothing import STAMP


class TableSlice(NamedTuple):
    """A run of a group's rows: the tables that are read with the same ids, with their optimizer state."""

    rows: int  # 0 if it grows
    names: tuple[str, ...]  # the table or optimizer state in each part of the row
    tables: int  # how many of the names are tables; those come first
    owner: int | None = None  # the device that holds all of it, in a sharded group


class Growing(NamedTuple):
    """What the slices of a growing group have in common."""

    seed: int
    initializers: tuple[Initializer, ...]  # of each part of the row
    entry: Entry
    retention: Retention


class Place(NamedTuple):
    """Where a table, or a piece of its optimizer state, lies in its group."""

    group: "TableGroup"
    table_slice: int
    column: int
    width: int

    @property
    def rows(self) -> int:
        return self.group.slices[self.table_slice].rows


@dataclass(frozen=True)
class TableGroup:
    """Table slices that are stacked into one array on each device."""

    widths: tuple[int, ...]
    slices: tuple[TableSlice, ...]
    growing: Growing | None = None
    stage: Stage | None = None
    devices: int = 1
    sharded: bool = False  # otherwise every device has all of it
    budget: int | None = None  # its bytes on each device, if the host tier holds the rest
    dtype: str = "float32"  # or "bfloat16"

    @cached_property
    def width(self) -> int:
        return sum(self.widths)

    @cached_property
    def halving(self) -> Halving | None:
        if self.dtype == "float32":
            return None
        stamps = (self.places[name].column for name in self.slices[0].names if name.endswith(STAMP))
        return Halving(self.width, tuple(stamps))

    @property
    def words(self) -> int:
        """The width of its arrays, in 4-byte words."""
        return self.halving.words if self.halving else self.width

    @property
    def mapped(self) -> bool:
        """Whether an id's row on the device is only known just before the step."""
        return self.sharded or self.growing is not None or self.budget is not None

    @cached_property
    def _extents(self) -> tuple[tuple[int, ...], int]:
        dealt = [
            -(-table_slice.rows // self.devices) if self.sharded else table_slice.rows
            for table_slice in self.slices
        ]
        whole_from = sum(
            rows for rows, table_slice in zip(dealt, self.slices, strict=True) if table_slice.owner is None
        )
        ends, starts = Counter[int | None](), []
        for rows, table_slice in zip(dealt, self.slices, strict=True):
            starts.append(ends[table_slice.owner] + (0 if table_slice.owner is None else whole_from))
            ends[table_slice.owner] += rows if table_slice.owner is None else table_slice.rows
        return tuple(starts), whole_from + max((ends[each] for each in range(self.devices)), default=0)

    @property
    def first_rows(self) -> tuple[int, ...]:
        """Where each slice of a fixed group starts in a shard."""
        return self._extents[0]

    @property
    def shard_rows(self) -> int:
        """The rows in each shard of a fixed group. All shards are as large as the fullest."""
        return self._extents[1]

    @property
    def device_rows(self) -> int | None:
        """The rows of the group's array on each device, or None if the array grows."""
        if self.budget is not None:
            return self.budget // (4 * self.words)
        return None if self.growing else self.shard_rows

    @cached_property
    def places(self) -> dict[str, Place]:
        columns = list(accumulate(self.widths, initial=0))
        return {
            name: Place(self, number, column, width)
            for number, table_slice in enumerate(self.slices)
            for name, column, width in zip(table_slice.names, columns, self.widths, strict=False)
        }

    @cached_property
    def _hash(self) -> int:
        return hash((self.widths, self.slices, self.stage, self.devices))

    def __hash__(self) -> int:
        return self._hash


Layout: TypeAlias = dict[str, Place]
