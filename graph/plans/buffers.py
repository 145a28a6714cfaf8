"""The buffer plan: every array that enters or leaves a step, which outputs reuse inputs, and the bytes."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from slotgraph.graph.layout.sizes import format_bytes
from slotgraph.graph.plans.step import BATCH_AXIS, SHARED_AXIS, GroupPlan, StepPlan, axis_of, items_axis
from slotgraph.graph.types import TensorType

# JAX has no 64-bit integers unless a global flag is set. The feed checks that what it sends fits.
DEVICE_DTYPES = {"float32": "float32", "int64": "int32", "uint64": "int32", "bool": "bool"}
COUNTS, GLOBAL_STEP = "@counts", "@clock"
TOTALS = "@totals"  # each batch axis's real size in this micro-batch on all devices, and in the whole batch

Capacities = Mapping[str, int]  # the padded size of each axis that varies


class Buffer(NamedTuple):
    """The shape and dtype of an array on a device."""

    shape: tuple[int, ...]
    dtype: str = "float32"

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def _total(buffers: Mapping[str, Buffer]) -> int:
    return sum(buffer.bytes for buffer in buffers.values())


@dataclass(frozen=True)
class BufferPlan:
    """Every array of one step on one device, by its use."""

    updated: dict[str, Buffer]  # donated: the output of the same name reuses each buffer
    read: dict[str, Buffer]
    inputs: dict[str, Buffer]
    outputs: dict[str, Buffer]  # allocated anew by every step, so fetched values stay valid
    temporary_bytes: int  # an estimate, since XLA decides what to fuse

    @property
    def bytes_by_use(self) -> dict[str, int]:
        return {
            "state, updated in place": _total(self.updated),
            "state, only read": _total(self.read),
            "inputs": _total(self.inputs),
            "outputs": _total(self.outputs),
            "temporaries (estimate)": self.temporary_bytes,
        }

    @property
    def total_bytes(self) -> int:
        return sum(self.bytes_by_use.values())

    def __str__(self) -> str:
        sizes = {**self.bytes_by_use, "total per device": self.total_bytes}
        return "\n".join(f"{use:<24} {format_bytes(size):>9}" for use, size in sizes.items())


def value_buffer(type: TensorType, capacities: Capacities) -> Buffer:
    shape = (capacities[axis_of(type)], *type.item_shape) if type.batched else type.shape
    return Buffer(shape, DEVICE_DTYPES[type.dtype])


def _inputs(plan: StepPlan, capacities: Capacities) -> Iterator[tuple[str, Buffer]]:
    yield COUNTS, Buffer((len(plan.counted_axes),), "int32")
    if plan.split:
        yield TOTALS, Buffer((2, len(plan.batch_axes)), "int32")
    if plan.global_step:
        yield GLOBAL_STEP, Buffer((3,), "uint32")
    for name in plan.transfers:
        yield name, value_buffer(plan.graph.types[name], capacities)
    for sequence in plan.sequences:
        yield f"{sequence}@offsets", Buffer((capacities[BATCH_AXIS] + 1,), "int32")
        yield f"{sequence}@owners", Buffer((capacities[items_axis(sequence)],), "int32")
    for group in plan.groups:
        if group.takes_unique_rows:
            yield group.input("touched"), Buffer((capacities[group.unique_rows_axis],), "int32")
        if group.group.sharded:
            exchanged = plan.devices * capacities[group.exchange_axis]
            for way in ("served", "returned") if group.differentiated else ("served",):
                yield group.input(f"{way}@rows"), Buffer((exchanged,), "int32")
                yield group.input(f"{way}@offsets"), Buffer((exchanged + 1,), "int32")
        for pull in group.pulls:
            ids = (capacities[pull.ids_axis],)
            yield pull.input("rows"), Buffer(ids, "int32")
            yield (
                pull.input("offsets"),
                Buffer((capacities[axis_of(pull.op.type)] * pull.op.type.shape[1] + 1,), "int32"),
            )
            if pull.differentiated and group.takes_unique_rows and not group.group.sharded:
                yield pull.input("positions"), Buffer(ids, "int32")
            if pull.weighted:
                yield pull.input("weights"), Buffer(ids)


def _outputs(plan: StepPlan, capacities: Capacities) -> Iterator[tuple[str, Buffer]]:
    for name in plan.outputs:
        if name in plan.table_gradients:
            table = plan.table_gradients[name]
            yield name, Buffer((capacities[plan.touching[table].unique_rows_axis], plan.layout[table].width))
        else:
            yield name, value_buffer(plan.graph.types[name], capacities)


def _temporary_bytes(plan: StepPlan, capacities: Capacities) -> int:
    """Estimates a step's temporary memory from its lookups and matrix products.

    XLA fuses most other ops away.
    """

    def size(name: str) -> int:
        return value_buffer(plan.graph.types[name], capacities).bytes

    pulled = sum(size(name) for pull in plan.pulls for name in pull.op.outputs)
    for group in plan.groups:
        if not group.group.sharded:
            continue
        exchanged = plan.devices * capacities[group.exchange_axis]
        pulled += Buffer((exchanged, group.pulled_span[1] + group.gradient_width)).bytes
    multiplying = [op for op in plan.dense_ops if op.kind in ("matmul", "layer")]
    products = [size(op.output) for op in multiplying]
    if plan.loss is None:
        return pulled + sum(sorted(products)[-2:])
    row_gradients = sum(
        Buffer((capacities[group.unique_rows_axis], group.gradient_width)).bytes
        for group in plan.groups
        if group.differentiated and not plan.only_pushes(group)
    )
    read_otherwise = {name for op in plan.dense_ops if op.kind != "moments" for name in op.inputs}
    overwritten = sum(
        size(op.inputs[0]) for op in plan.graph.of_kind("moments") if op.inputs[0] not in read_otherwise
    )
    # The backward pass holds the gradients on both sides of one layer. Row gradients then reuse that memory.
    at_a_layer = [size(op.inputs[0]) + size(op.output) for op in multiplying]
    backward = pulled + sum(products) + max([pulled - overwritten, *at_a_layer])
    return max(backward, pulled + row_gradients) + sum(map(size, plan.dense_updates))


def _table_buffer(group: GroupPlan, capacities: Capacities) -> Buffer:
    return Buffer((group.group.device_rows or capacities[group.rows_axis], group.group.words))


def plan_buffers(plan: StepPlan, capacities: Capacities) -> BufferPlan:
    """Lists the buffers that a step needs on one device."""
    state = {name: Buffer(type.shape) for name, type in plan.dense_state.items()}
    state |= {group.name: _table_buffer(group, capacities) for group in plan.groups}
    return BufferPlan(
        updated={name: buffer for name, buffer in state.items() if name in plan.written},
        read={name: buffer for name, buffer in state.items() if name not in plan.written},
        inputs=dict(_inputs(plan, capacities)),
        outputs=dict(_outputs(plan, capacities)),
        temporary_bytes=_temporary_bytes(plan, capacities),
    )


def estimate_capacities(plan: StepPlan, batch_size: int, items_per_slot: int) -> Capacities:
    """Estimates padded sizes without data. It assumes that all ids are distinct, and growing tables empty."""
    batch_size = -(-batch_size // (plan.devices * plan.microbatches))

    def rows(type: TensorType) -> int:
        return batch_size * (1 if type.sequence is None else items_per_slot) if type.batched else 1

    capacities = {BATCH_AXIS: batch_size, SHARED_AXIS: 1} | {
        items_axis(name): batch_size * items_per_slot for name in plan.sequences
    }
    for group in plan.groups:
        for pull in group.pulls:
            ids = (plan.graph.types[slot.ids] for slot in pull.slots)
            capacities[pull.ids_axis] = sum(rows(type) * type.item_size for type in ids)
        most = math.inf if group.group.growing else group.group.shard_rows
        asked, unique_rows = (
            plan.microbatches * sum(capacities[pull.ids_axis] for pull in pulls)
            for pulls in (group.pulls, group.differentiated)
        )
        copies = 1 if group.group.sharded else plan.devices
        capacities[group.unique_rows_axis] = int(min(copies * unique_rows, most))
        capacities[group.exchange_axis] = int(min(-(-asked // plan.devices), most))
        capacities[group.rows_axis] = 0
    return capacities
