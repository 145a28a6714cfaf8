"""The sharding plan as a table: what each device holds of each table, and what it sends in a step."""

import math
from typing import NamedTuple

from slotgraph.graph.layout.shards import ids_per_example, kind_of
from slotgraph.graph.layout.sizes import format_bytes
from slotgraph.graph.plans.step import GroupPlan, StepPlan

_KEY_BYTES = 20


class TableShard(NamedTuple):
    """Tables that share a row, with their optimizer state. Bytes are per device."""

    tables: tuple[str, ...]
    kind: str
    owner: int | None  # if it is table-wise
    tiered: bool
    bytes: int | None  # on the device that holds most of it, or on its host if it is tiered; None if it grows
    bytes_per_row: int
    bytes_per_step: int  # sent, on average, if all of a device's ids are distinct


def _all_reduced(size: float, devices: int) -> float:
    return 2 * size * (devices - 1) / devices


def _shard(plan: StepPlan, planned: GroupPlan, number: int, batch_size: int) -> TableShard:
    group, devices = planned.group, plan.devices
    table_slice, gradient = group.slices[number], 4 * planned.gradient_width
    slots = {
        slot.ids
        for pull in planned.pulls
        for slot in pull.slots
        if plan.layout[slot.tables[0]].table_slice == number
    }
    ids = batch_size * sum(ids_per_example(plan.graph.types[each]) for each in slots)
    rows = table_slice.rows or math.inf
    if group.sharded:
        sent = (
            min(ids / devices, rows)
            * (_KEY_BYTES + 4 * planned.pulled_span[1] + gradient)
            * (1 - 1 / devices)
        )
    else:
        sent = _all_reduced(min(ids, rows) * gradient, devices)
    held = (
        -(-table_slice.rows // devices) if group.sharded and table_slice.owner is None else table_slice.rows
    )
    return TableShard(
        table_slice.names[: table_slice.tables],
        kind_of(group, table_slice),
        table_slice.owner,
        group.budget is not None,
        None if group.growing else 4 * group.words * held,
        4 * group.words,
        math.ceil(sent),
    )


def table_shards(plan: StepPlan, batch_size: int) -> list[TableShard]:
    return [
        _shard(plan, group, number, batch_size)
        for group in plan.groups
        for number, table_slice in enumerate(group.group.slices)
        if table_slice.names[0] in group.state
    ]


def format_shards(plan: StepPlan, batch_size: int) -> str:
    rows, shards = [("tables", "sharding", "per device", "sent per step")], table_shards(plan, batch_size)
    for shard in shards:
        kind = shard.kind + ("" if shard.owner is None else f" on {shard.owner}")
        if shard.tiered:
            kind += ", host tier"
        held = (
            f"{format_bytes(shard.bytes_per_row)} an id" if shard.bytes is None else format_bytes(shard.bytes)
        )
        rows.append((", ".join(shard.tables), kind, held, format_bytes(shard.bytes_per_step)))
    dense = 4 * sum(type.item_size for type in plan.dense_state.values())
    summed = _all_reduced(
        4 * sum(plan.dense_state[name].item_size for name in plan.dense_updates), plan.devices
    )
    rows.append(("dense layers", "replicated", format_bytes(dense), format_bytes(summed)))
    held_in_all = dense + sum(4 * each.group.words * (each.group.device_rows or 0) for each in plan.groups)
    sent_in_all = summed + sum(shard.bytes_per_step for shard in shards)
    rows.append(("each device, in all", "", format_bytes(held_in_all), format_bytes(sent_in_all)))
    name, kind_width = (max(len(row[column]) for row in rows) for column in (0, 1))
    return "\n".join(f"{row[0]:<{name}}  {row[1]:<{kind_width}}  {row[2]:>12}  {row[3]:>13}" for row in rows)
