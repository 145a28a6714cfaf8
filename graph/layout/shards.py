"""The sharding planner: how each table is spread over the devices, and how much of it stays on the host."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from slotgraph.graph.errors import ProgramError
from slotgraph.graph.layout.groups import TableGroup, TableSlice
from slotgraph.graph.layout.sizes import format_bytes
from slotgraph.graph.types import TensorType

KINDS = REPLICATED, TABLE_WISE, ROW_WISE = ("replicated", "table_wise", "row_wise")
ITEMS_PER_SLOT = 16  # the assumed length of a variable-length slot, when planning without data
# The plan doesn't depend on the real batch size, so that changing that never moves a table.
_EXAMPLES_PER_DEVICE = 512
_TABLES_SHARE = 0.75  # of an accelerator's memory. The rest is for the dense layers and a step's values
_REPLICATED_SHARE, _MOST_IMBALANCE = 0.1, 1.1


@dataclass(frozen=True)
class Cluster:
    """The devices and memory limits that a plan is made for. The devices need not exist."""

    devices: int = 1
    device_memory: int | None = None
    table_budget: int | None = None  # on each device
    sharding: tuple[tuple[str, str], ...] = ()  # the kinds that the user chose, by table
    host_apart: bool = False  # the devices are accelerators, so a stage on the host takes none of them
    copies: int = 1  # independent copies of this cluster, in geo training
    table_dtype: str = "float32"
    product_dtype: str = "float32"

    def chosen_kind(self, table: str) -> str | None:
        return dict(self.sharding).get(table)


class Demand(NamedTuple):
    """An unsharded table group, with the number of ids that are looked up in it."""

    group: TableGroup
    ids: list[int]  # ids per example, for each slice
    trained: bool

    def bytes(self, table_slice: int) -> int:
        return 4 * self.group.words * self.group.slices[table_slice].rows


def ids_per_example(ids: TensorType) -> int:
    return ids.item_size * (ITEMS_PER_SLOT if ids.sequence else 1)


def kind_of(group: TableGroup, table_slice: TableSlice) -> str:
    return REPLICATED if not group.sharded else ROW_WISE if table_slice.owner is None else TABLE_WISE


def shard_bytes(group: TableGroup) -> int:
    return 4 * group.words * group.shard_rows


def _chosen(demand: Demand, table_slice: int, cluster: Cluster) -> str | None:
    table = demand.group.slices[table_slice].names[0]
    kind = cluster.chosen_kind(table)
    if demand.group.growing and kind not in (None, ROW_WISE):
        raise ProgramError(f"{table!r} cannot be {kind}: a growing table is always sharded by id, row_wise")
    return ROW_WISE if demand.group.growing else kind


def _replicated(demands: Sequence[Demand], cluster: Cluster) -> set[tuple[int, int]]:
    """Chooses the slices to copy to every device, as (demand, slice) indices.

    A copy is read locally, but the gradients of all touched rows are summed over all devices. That is cheaper
    than exchanging rows and gradients when there are few rows, or none is trained.
    """
    limits = [size for size in (cluster.device_memory, cluster.table_budget) if size is not None]
    room = _REPLICATED_SHARE * min(limits, default=float("inf"))
    slices = [
        (at, table_slice) for at, demand in enumerate(demands) for table_slice in range(len(demand.ids))
    ]
    chosen = set()
    for at, table_slice in sorted(slices, key=lambda each: demands[each[0]].bytes(each[1])):
        demand, kind = demands[at], _chosen(demands[at], table_slice, cluster)
        few_rows = demand.group.slices[table_slice].rows <= 2 * _EXAMPLES_PER_DEVICE * demand.ids[table_slice]
        worthwhile = (few_rows or not demand.trained) and demand.bytes(table_slice) <= room
        if kind == REPLICATED or (kind is None and worthwhile):
            chosen.add((at, table_slice))
            room -= demand.bytes(table_slice)
    return chosen


def _owners(demand: Demand, slices: Iterable[int], devices: int) -> tuple[dict[int, int], bool]:
    """Assigns whole slices to devices, largest first.

    Returns the owners, and whether memory and traffic are balanced.
    """
    rows, ids, owners = [0] * devices, [0] * devices, {}
    for table_slice in sorted(slices, key=lambda table_slice: -demand.bytes(table_slice)):
        owner = owners[table_slice] = min(range(devices), key=lambda device: (rows[device], ids[device]))
        rows[owner] += demand.bytes(table_slice)
        ids[owner] += demand.ids[table_slice]
    return owners, all(max(load) * devices <= _MOST_IMBALANCE * sum(load) for load in (rows, ids))


def _spread(demands: Sequence[Demand], cluster: Cluster, *, whole_tables: bool) -> list[Demand]:
    replicated, spread = _replicated(demands, cluster), []
    for at, demand in enumerate(demands):
        copied = [table_slice for table_slice in range(len(demand.ids)) if (at, table_slice) in replicated]
        kinds = {
            table_slice: _chosen(demand, table_slice, cluster)
            for table_slice in range(len(demand.ids))
            if table_slice not in copied
        }
        owners, even = _owners(
            demand, (table_slice for table_slice in kinds if kinds[table_slice] != ROW_WISE), cluster.devices
        )
        if not (even and whole_tables):
            owners, _ = _owners(
                demand,
                (table_slice for table_slice in kinds if kinds[table_slice] == TABLE_WISE),
                cluster.devices,
            )
        for numbers in (copied, list(kinds)):
            if not numbers:
                continue
            slices = tuple(
                demand.group.slices[table_slice]._replace(owner=owners.get(table_slice))
                for table_slice in numbers
            )
            group = replace(
                demand.group, slices=slices, devices=cluster.devices, sharded=numbers is not copied
            )
            spread.append(Demand(group, [demand.ids[table_slice] for table_slice in numbers], demand.trained))
    return spread


def _within_budget(demands: Sequence[Demand], budget: int) -> list[TableGroup]:
    """Divides the budget among the groups by their traffic.

    A group that fits its share needs no host tier.
    """

    def traffic(demand: Demand) -> int:
        return sum(demand.ids) * demand.group.words

    def copied(demand: Demand) -> bool:
        return demand.group.devices > 1 and not demand.group.sharded

    def need(demand: Demand) -> float:
        if copied(demand):
            return 0
        return float("inf") if demand.group.growing else shard_bytes(demand.group) / traffic(demand)

    groups, left, all_traffic = [], budget, sum(map(traffic, demands))
    for demand in sorted(demands, key=need):
        group, share = demand.group, left * traffic(demand) // all_traffic
        if not copied(demand) and (group.growing or shard_bytes(group) > share):
            group = replace(group, budget=share)
        taken = shard_bytes(group) if group.budget is None else share
        if taken > left or not group.device_rows:
            raise ProgramError(
                f"the table budget of {format_bytes(budget)} has no room for {group.slices[0].names[0]!r}, "
                f"which needs {format_bytes(max(taken, 4 * group.words))} with {format_bytes(left)} left; "
                f"raise table_budget{', or stop replicating it' if copied(demand) else ''}"
            )
        groups.append(group)
        left, all_traffic = left - taken, all_traffic - traffic(demand)
    return groups


def _plan_device(demands: Sequence[Demand], cluster: Cluster) -> list[TableGroup]:
    """Shards the groups of one set of devices, and moves what does not fit to the host tier."""
    spread = (
        _spread(demands, cluster, whole_tables=cluster.table_budget is None)
        if cluster.devices > 1
        else demands
    )
    if cluster.table_budget is not None:
        return _within_budget(spread, cluster.table_budget)
    groups, room = [demand.group for demand in spread], int(_TABLES_SHARE * (cluster.device_memory or 0))
    if cluster.host_apart and 0 < room < sum(map(device_bytes, groups)):
        return _plan_device(demands, replace(cluster, table_budget=room))
    return groups


def device_bytes(group: TableGroup) -> int:
    """Returns the bytes that a group takes on each device, before any growth."""
    return 4 * group.words * (group.device_rows or 0)


def plan_shards(demands: Sequence[Demand], cluster: Cluster) -> list[TableGroup]:
    """Decides each group's sharding and its share of the table budget.

    `cluster.devices` counts the devices of one stage. Stages on the same devices share their memory.
    """
    by_device: dict[int | str | None, list[Demand]] = {}
    for demand in demands:
        by_device.setdefault(demand.group.stage and demand.group.stage.device, []).append(demand)
    planned = []
    for device, own in by_device.items():
        on_host = cluster.host_apart and isinstance(device, str)
        groups = _plan_device(own, replace(cluster, device_memory=None) if on_host else cluster)
        needed = sum(map(device_bytes, groups))
        if cluster.device_memory is not None and needed > cluster.device_memory and not on_host:
            largest = max(groups, key=device_bytes)
            raise ProgramError(
                f"the tables need {format_bytes(needed)} of each device, with their optimizer state, and a "
                f"device has {format_bytes(cluster.device_memory)}; the largest group, with "
                f"{max(largest.slices).names[0]!r}, takes {format_bytes(device_bytes(largest))}. Use more "
                "devices, or keep tables on the host with a lower table_budget, and table_dir for a disk"
            )
        planned += groups
    return planned
