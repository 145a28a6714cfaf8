"""From a batch to a step's input arrays: ids mapped to rows and deduplicated, padded to few shapes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slotgraph.executor.feed.columns import Batch
from slotgraph.executor.host import HostBlock
from slotgraph.executor.tables.bags import deduplicate
from slotgraph.graph.errors import DataError
from slotgraph.graph.plans.buffers import COUNTS
from slotgraph.graph.plans.step import BATCH_AXIS, GroupPlan, StepPlan, axis_of, items_axis

_MOST_ROWS = 2**31 - 1


def padded_size(size: int) -> int:
    """The next of 8, 12, 16, 24, 32, 48, ..."""
    power = 1 << max(3, (size - 1).bit_length())
    return power * 3 // 4 if power > 8 and size <= power * 3 // 4 else power


def _grown(sizes: dict[str, int], needs: dict[str, int]) -> dict[str, int]:
    """Padded sizes only grow, so a run compiles a few times at most."""
    if all(need <= sizes.get(axis, -1) for axis, need in needs.items()):
        return sizes
    # All that are nearly full grow together, rather than each with a compilation of its own.
    roomy = {axis: padded_size(max(need + need // 4, sizes[BATCH_AXIS])) for axis, need in needs.items()}
    if max(roomy.values()) > _MOST_ROWS:
        raise DataError(f"a batch with {max(needs.values()):,} ids is too large; lower the batch size")
    return sizes | {axis: max(size, sizes.get(axis, 0)) for axis, size in roomy.items()}


@dataclass(frozen=True)
class Prepared:
    """A batch that is ready for the device."""

    batch: Batch
    host: HostBlock
    inputs: dict[str, np.ndarray]
    counts: dict[str, int]
    capacities: dict[str, int]


def _padded(rows: np.ndarray, capacity: int) -> np.ndarray:
    """Padding repeats the first row, so that it is finite wherever the batch is."""
    if len(rows) == capacity:
        return rows
    padded = np.empty((capacity, *rows.shape[1:]), rows.dtype)
    padded[: len(rows)], padded[len(rows) :] = rows, rows[0] if len(rows) else 0
    return padded


class Feeder:
    def __init__(self, plan: StepPlan, capacities: Sequence[dict[str, int]] = ()) -> None:
        """`capacities` are those that earlier steps reached, one set for each padded batch size."""
        self._plan = plan
        self._capacities = {sizes[BATCH_AXIS]: sizes for sizes in capacities}

    def prepare_feed(self, feed: Any) -> Prepared:
        host = HostBlock(self._plan, feed)
        # A program without feeds still takes one step.
        return self.prepare(Batch(host.block, 0, host.block.size if host.block.columns else 1), host)

    def prepare(self, batch: Batch, host: HostBlock, batch_size: int | None = None) -> Prepared:
        """`batch_size` is that of the batches around this one, if they have a common size."""
        plan, start, stop = self._plan, batch.start, batch.stop
        if start == stop:
            raise DataError("the feed has no examples")
        size = batch_size if batch_size and batch.size <= batch_size else padded_size(batch.size)
        offsets = {
            name: host.offsets[name][start : stop + 1] - host.offsets[name][start] for name in plan.sequences
        }
        counts = {items_axis(name): int(each[-1]) for name, each in offsets.items()}
        sizes = self._capacities.get(size) or {BATCH_AXIS: size} | {
            pull.ids_axis: size * count for pull in plan.pulls if (count := pull.ids_per_example)
        }
        for pull in plan.pulls:
            if pull.ids_per_example is None:
                counts[pull.ids_axis] = host.readers[pull.op].count(*host.rows(pull.op.type, start, stop))
        sizes = _grown(sizes, counts)
        counts[BATCH_AXIS] = batch.size

        inputs = {}
        for name, values in host.transfers.items():
            type = plan.graph.types[name]
            inputs[name] = _padded(values[slice(*host.rows(type, start, stop))], sizes[axis_of(type)])
        for name, each in offsets.items():
            inputs[f"{name}@offsets"] = np.append(each, each[-1].repeat(size - batch.size)).astype(np.int32)
            owners = np.arange(batch.size, dtype=np.int32).repeat(np.diff(each))
            inputs[f"{name}@owners"] = _padded(owners, sizes[items_axis(name)])
        touched = {}
        for group in plan.groups:
            self._fill_bags(group, batch, host, sizes, inputs)
            if group.differentiated:
                touched[group] = self._deduplicate(group, inputs, counts)
        needs = {group.touched_axis: counts[group.touched_axis] for group in touched}
        sizes = self._capacities[size] = _grown(sizes, needs)
        for group, rows in touched.items():
            capacity = sizes[group.touched_axis]
            inputs[f"{group.name}@touched"] = _padded(rows[: counts[group.touched_axis]], capacity)
        inputs[COUNTS] = np.array([counts[axis] for axis in plan.counted_axes], np.int32)
        return Prepared(batch, host, inputs, counts, sizes)

    @staticmethod
    def _fill_bags(
        group: GroupPlan, batch: Batch, host: HostBlock, sizes: dict[str, int], inputs: dict[str, np.ndarray]
    ) -> None:
        for pull in group.pulls:
            type, capacity = pull.op.type, sizes[pull.ids_axis]
            rows = inputs[pull.input("rows")] = np.empty(capacity, np.int32)
            offsets = inputs[pull.input("offsets")] = np.empty(
                sizes[axis_of(type)] * type.shape[1] + 1, np.int32
            )
            weights = None
            if pull.weighted:
                weights = inputs[pull.input("weights")] = np.empty(capacity, np.float32)
            if bad := host.readers[pull.op].fill(
                *host.rows(type, batch.start, batch.stop), rows, offsets, weights
            ):
                raise host.outside_table(pull, *bad)

    @staticmethod
    def _deduplicate(group: GroupPlan, inputs: dict[str, np.ndarray], counts: dict[str, int]) -> np.ndarray:
        lookups = []
        for pull in group.differentiated:
            rows = inputs[pull.input("rows")]
            positions = inputs[pull.input("positions")] = np.empty_like(rows)
            lookups.append((rows, int(inputs[pull.input("offsets")][-1]), positions))
        distinct = np.empty(sum(count for _, count, _ in lookups), np.int32)
        counts[group.touched_axis] = deduplicate(lookups, distinct)
        return distinct
