"""The host's work that is done once for a whole block: integer ops, checks, and setting up bag readers."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from slotgraph.executor.data.columns import Column, Ragged, same_signedness, values_of
from slotgraph.executor.data.python.feeds import block_from_feed
from slotgraph.executor.lowering.backend import fits_device
from slotgraph.executor.tables.bags import POOLINGS, SlotIds, bag_reader
from slotgraph.graph.backend import Backend, BadValue, Segments
from slotgraph.graph.errors import DataError
from slotgraph.graph.ir import Op
from slotgraph.graph.ops.lookups import Slot, describe_value, outside_table
from slotgraph.graph.plans.step import Pull, StepPlan
from slotgraph.graph.types import Declared, TensorType


class _LazySegments(Mapping[str, Segments]):
    """Each slot's Segments, made only if a host op asks for them."""

    def __init__(self, offsets: Mapping[str, np.ndarray]) -> None:
        self._offsets = offsets

    def __getitem__(self, name: str) -> Segments:
        return Segments.from_offsets(self._offsets[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._offsets)

    def __len__(self) -> int:
        return len(self._offsets)


class _SlotPlan(NamedTuple):
    """The names of one slot's arrays, and the fields of its SlotIds that are the same for every block."""

    ids: str
    weights: str | None
    clicks: str | None
    sequence: str | None
    pooled: bool
    constants: tuple[Any, ...]


def _slot_plan(plan: StepPlan, slot: Slot[str], counted: bool) -> _SlotPlan:
    type, place = plan.graph.types[slot.ids], plan.layout[slot.tables[0]]
    last_id = (2**64 if place.group.growing else place.rows) - 1
    base = place.table_slice if place.group.mapped else place.group.first_rows[place.table_slice]
    pooling, padding = POOLINGS.index(slot.bag.pool), slot.bag.padding_idx
    constants = (type.item_size, pooling, last_id, base, padding, float(counted))
    clicks = plan.clicks.get(slot.tables[0]) if counted else None
    return _SlotPlan(slot.ids, slot.weights, clicks, type.sequence, bool(slot.bag.pool), constants)


def slot_plans(plan: StepPlan, pull: Pull) -> list[_SlotPlan]:
    return list(map(partial(_slot_plan, plan), pull.slots, pull.counted))


class HostProgram:
    """The part of a plan that runs on the host. It is worked out once, and serves all blocks."""

    def __init__(self, plan: StepPlan) -> None:
        self.plan, self.ops = plan, [op for op in plan.host_ops if op.kind not in ("feed", "constant")]
        self.constants = {
            op.output: op.attrs["value"].array() for op in plan.host_ops if op.kind == "constant"
        }
        self.feeds = [Declared(op.output, op.type) for op in plan.host_ops if op.kind == "feed"]
        summaries = {op.output for op in plan.summaries}
        self.transfers = [name for name in plan.transfers if name not in summaries]
        self.slots = {pull.op: slot_plans(plan, pull) for pull in plan.pulls if pull.op.type.batched}


class HostBlock:
    """A block of examples with everything that the plan computes from the feeds alone."""

    def __init__(self, program: HostProgram, feed: Any) -> None:
        """Runs the host ops on a feed."""
        self._plan, self._types = program.plan, program.plan.graph.types
        self.block = block_from_feed(feed, program.feeds)
        self.values = program.constants | {
            name: values_of(column) for name, column in self.block.columns.items()
        }
        self.offsets: dict[str, np.ndarray] = {}
        for name, column in self.block.columns.items():
            if isinstance(column, Ragged):
                self._align(name, column.offsets)
        try:
            backend = Backend(_LazySegments(self.offsets))
            for op in program.ops:
                self._evaluate(backend, op)
        except BadValue as error:
            raise DataError(f"{self.where(error.type, error.row)}: {error}") from None
        self.transfers = {name: self._for_device(name) for name in program.transfers}
        self.readers = {op: bag_reader(list(map(self._slot_ids, own))) for op, own in program.slots.items()}

    def rows(self, type: TensorType, start: int, stop: int) -> tuple[int, int]:
        """Returns the range of rows that these examples have in a value of this type."""
        return (start, stop) if type.sequence is None else self.items(type.sequence, start, stop)

    def items(self, sequence: str, start: int, stop: int) -> tuple[int, int]:
        return int(self.offsets[sequence][start]), int(self.offsets[sequence][stop])

    def summarised(self, op: Op, start: int, stop: int) -> np.ndarray:
        """Evaluates a reduction op over these examples."""
        (name,) = op.inputs
        rows = self.values[name][slice(*self.rows(self._types[name], start, stop))]
        return np.asarray(Backend().evaluate(op, self._types, {name: rows})[op.output], np.float32)

    def column(self, values: np.ndarray, type: TensorType, start: int, stop: int) -> Column:
        """Returns these examples' values as a user sees them: as a Ragged if the type is a sequence."""
        if type.sequence is None:
            return values
        offsets = self.offsets[type.sequence][start : stop + 1]
        return Ragged(values, offsets - offsets[0])

    def where(self, type: TensorType, row: int) -> str:
        if type.sequence is not None:
            row = int(np.searchsorted(self.offsets[type.sequence], row, side="right")) - 1
        return self.block.where(row)

    def outside_table(self, pull: Pull, slot_number: int, position: int) -> DataError:
        slot = pull.slots[slot_number]
        type, id = self._types[slot.ids], self.values[slot.ids].flat[position]
        problem = outside_table(self._plan.graph, slot.ids, slot.tables[0])
        return DataError(f"{self.where(type, position // type.item_size)}: id {id}{problem}")

    def _align(self, name: str, offsets: np.ndarray) -> None:
        sequence = str(self._types[name].sequence)
        first = self.offsets.setdefault(sequence, offsets)
        if first is not offsets and (first != offsets).any():
            example = int(np.argmax(first != offsets)) - 1
            lengths = [int(each[example + 1] - each[example]) for each in (offsets, first)]
            raise DataError(
                f"{self.block.where(example)}: {name!r} has {lengths[0]} items, "
                f"but it is aligned with {sequence!r}, which has {lengths[1]}"
            )

    def _evaluate(self, backend: Backend, op: Op) -> None:
        operands = {name: self.values[name] for name in op.inputs}
        # A slot that was declared int64 may hold ids up to 2**64 - 1. Only then is its arithmetic unsigned.
        signed = [name for name in operands if self._types[name].dtype == "int64"]
        wide = [operands[name] for name in signed]
        if any(each.dtype == np.uint64 and each.max(initial=0) >= 2**63 for each in wide):
            operands.update(zip(signed, same_signedness(op.output, wide), strict=True))
        else:
            operands.update((name, operands[name].view(np.int64)) for name in signed)
        with np.errstate(all="ignore"):
            results = backend.evaluate(op, self._types, operands)
        self.values.update((name, np.asarray(value, order="C")) for name, value in results.items())

    def _for_device(self, name: str) -> np.ndarray:
        values = self.values[name]
        if not self._types[name].is_integer:
            return values
        if not (fits := fits_device(values)).all():
            place = tuple(np.argwhere(~fits)[0])
            raise DataError(
                f"{self.where(self._types[name], place[0])}: {describe_value(self._plan.graph, name)} "
                f"holds {values[place]}, "
                "but integers that meet computed values have 32 bits; reduce it first, with % or cast()"
            )
        return values.astype(np.int32)

    def _slot_ids(self, slot: _SlotPlan) -> SlotIds:
        clicks = None if slot.clicks is None else self.values[slot.clicks].ravel()
        if clicks is not None and slot.sequence and not slot.pooled:
            clicks = clicks.repeat(np.diff(self.offsets[slot.sequence]))
        offsets = self.offsets[slot.sequence] if slot.sequence and slot.pooled else None
        weights = None if slot.weights is None else self.values[slot.weights]
        ids = self.values[slot.ids].view(np.uint64)
        return SlotIds._make((ids, offsets, weights, *slot.constants, clicks))
