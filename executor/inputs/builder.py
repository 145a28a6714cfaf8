"""Builds steps' inputs from batches: split among the devices, deduplicated, and padded to few shapes.

Nothing here reads or changes a table, so it can run while the devices work on the previous window.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from slotgraph.executor.distributed.partition import even_edges
from slotgraph.executor.distributed.process_group import ProcessGroup
from slotgraph.executor.inputs.exchange import Exchange, UniqueRows, key_requests
from slotgraph.executor.inputs.host import HostProgram
from slotgraph.executor.inputs.padding import Outgrown, fill_padded, fit, padded_batch
from slotgraph.executor.inputs.shared_ids import SharedIds
from slotgraph.executor.inputs.window import BoundBatches, HostInputs, PackedInputs
from slotgraph.executor.lowering.packing import Packing
from slotgraph.executor.system.limits import usable_cores
from slotgraph.executor.tables.bags import deduplicate, fill_bags
from slotgraph.executor.tables.keys import Keys, KeysByStep
from slotgraph.graph.errors import DataError
from slotgraph.graph.plans.buffers import COUNTS, TOTALS
from slotgraph.graph.plans.step import BATCH_AXIS, SHARED_AXIS, GroupPlan, Pull, StepPlan, axis_of, items_axis

_MOST_EXAMPLES, _MOST_BYTES = 32768, 48 << 20  # of a window
_MOST_ACCELERATED_EXAMPLES = 131072  # so that even large steps are several, for as many threads to fill

Reached = Mapping[int, dict[str, int]]
Spans = Mapping[str, list[tuple[Any, int, int]]]  # along each batch axis, the rows that each part has


class _Cut(NamedTuple):
    """How this worker's share of a batch divides into parts."""

    capacity: int  # the padded size of each part
    microbatches: int
    spans: tuple[tuple[int, int], ...]


def _ceiling(size: int, divisor: int) -> int:
    return -(-size // divisor)


@functools.lru_cache(256)
def _cut(start: int, stop: int, sizes: tuple[int, ...], usual: int | None, devices: int, most: int) -> _Cut:
    """Splits this worker's share of a batch, from `start` to `stop`, among devices and micro-batches.

    `sizes` has every worker's share, `usual` is the pass's batch size, and `most` is the plan's number of
    micro-batches.
    """
    largest = max(_ceiling(max(sizes), devices), 1)
    microbatches = min(most, largest)
    by_device = pairwise(even_edges(start, stop, devices))
    spans = tuple(span for own in by_device for span in pairwise(even_edges(*own, microbatches)))
    usual = _ceiling(usual or 0, len(sizes) * devices * most)
    return _Cut(padded_batch(_ceiling(largest, microbatches), usual), microbatches, spans)


class WindowBuilder:
    """Prepares the inputs of one plan's steps. Any number of passes and runs can share it."""

    def __init__(self, plan: StepPlan, workers: ProcessGroup, accelerator: Any = None) -> None:
        """Sets up the builder. With an `accelerator` that takes whole windows, the host's cores are free."""
        self._accelerator, self._threads = accelerator, usable_cores() if accelerator else 1
        self._plan, self._workers, self._devices = plan, workers, plan.devices // workers.count
        self.host_program = HostProgram(plan)
        self._shared = SharedIds(plan) if plan.shared_pulls else None
        self._exchange = Exchange(plan, workers) if plan.devices > 1 else None
        self._layouts: dict[tuple[Any, ...], tuple[Packing, int]] = {}
        self._spare: deque[PackedInputs] = deque(maxlen=2)
        self._ragged = [(pull, axis_of(pull.op.type)) for pull in plan.pulls if pull.ids_per_example is None]
        # Lookups that a gradient reaches come first, and so do their keys.
        ordered = (sorted(group.pulls, key=lambda pull: not pull.differentiated) for group in plan.groups)
        self._pulls = [[(pull, axis_of(pull.op.type)) for pull in pulls] for pulls in ordered]

    def build(
        self, batches: BoundBatches, batch_size: int | None, reached: Reached, room: int, step: int = 0
    ) -> HostInputs:
        """Builds the inputs of the first batch, and of the next that fit its padded sizes, up to `room`.

        `batch_size` is the batches' usual size, if they have one. `reached` has the padded sizes of the
        latest step, for each padded batch size. `step` is the first batch's global step.
        """
        plan, first, examples = self._plan, None, []
        for batch, host in batches[:room]:
            share = batch.share if self._workers.count > 1 and batch.share else (0, batch.size, (batch.size,))
            if not (batch.size or batch.share):
                raise DataError("the feed has no examples")
            cut = _cut(*share, batch_size, self._devices, plan.microbatches)
            # In geo training, the steps in which a worker has no examples are a window of their own.
            is_like_first = self._workers.count > 1 or bool(batch.size) == bool(batches[0].batch.size)
            if cut[:2] != (first := first or cut)[:2] or not is_like_first:
                break
            for start, stop in cut.spans:
                examples.append((host, batch.start + start, batch.start + stop))
        assert first
        spans: dict[str, list[tuple[Any, int, int]]] = {BATCH_AXIS: examples}
        batches = batches[: len(examples) // len(first.spans)]
        for name in plan.sequences:
            spans[items_axis(name)] = [(host, *host.items(name, *ends)) for host, *ends in examples]
        rows = {BATCH_AXIS: first.capacity}
        if self._shared:
            drawn = map(self._shared.at, range(step, step + len(batches)))
            spans[SHARED_AXIS], rows[SHARED_AXIS] = [(ids, 0, 1) for ids in drawn for _ in first.spans], 1
        capacities = reached.get(first.capacity) or rows | {
            pull.ids_axis: rows[axis_of(pull.op.type)] * count
            for pull in plan.pulls
            if (count := pull.ids_per_example)
        }
        while True:
            inputs = HostInputs(batches, capacities, self._room_for(capacities, room, first.microbatches))
            try:
                self._fill_values(inputs, spans, self._fill_lookups(inputs, spans))
                return inputs
            except Outgrown as outgrown:
                capacities = outgrown.capacities

    def recycle(self, inputs: HostInputs) -> None:
        """Keeps the inputs' buffer for reuse. The devices must have finished all of its steps."""
        self._spare.append(inputs.packed)

    def _room_for(self, capacities: dict[str, int], steps: int, microbatches: int) -> PackedInputs:
        if (key := tuple(capacities.items())) not in self._layouts:
            packing = Packing(self._plan, defaultdict(lambda: 1, capacities))  # some axes have no size yet
            size = self._plan.devices * (4 * packing.size + packing.buffers.bytes_by_use["outputs"])
            examples = _MOST_ACCELERATED_EXAMPLES if self._accelerator else _MOST_EXAMPLES
            most = min(examples // capacities[BATCH_AXIS], _MOST_BYTES // size)
            self._layouts[key] = packing, max(most, 1)
        packing, most = self._layouts[key]
        shape = min(steps, most), self._devices, microbatches
        try:
            if (spare := self._spare.pop()).packing is packing and spare.shape == shape:
                return spare
        except IndexError:  # checking for a spare first would be a race between threads
            pass
        return PackedInputs(self._plan, packing, shape, self._accelerator)

    def _fill_lookups(self, inputs: HostInputs, spans: Spans) -> UniqueRows:
        """Fills the lookups' bags, and returns the unique rows that each step trains in unmapped groups.

        Each `fit` drops the steps from the first that needs more room, or raises Outgrown if that is step 0.
        """
        plan, bags, parts, exchange = self._plan, inputs.packed.bags, inputs.parts, self._exchange
        needs = {axis: [stop - start for _, start, stop in own[:parts]] for axis, own in spans.items()}
        inputs.packed.arrays[COUNTS][:parts, : len(needs)] = counts = np.array([*needs.values()], np.int32).T
        needs = {axis: own for axis, own in needs.items() if axis not in (BATCH_AXIS, SHARED_AXIS)}
        for pull, axis in self._ragged:
            needs[pull.ids_axis] = [host.readers[pull.op].count(*ends) for host, *ends in spans[axis][:parts]]
        fit(inputs, needs, inputs.parts_per_step)
        for group, pulls in zip(plan.groups, self._pulls, strict=True):
            self._fill_bags(inputs, group, pulls, spans)
        requests = key_requests(inputs) if exchange else {}
        inputs.counts = counts[: inputs.parts].reshape(inputs.steps, inputs.devices, inputs.microbatches, -1)
        unique, needs = {}, {}
        for group in plan.groups:
            if group.takes_unique_rows and not group.group.mapped:
                own = [bags[pull.op] for pull in group.differentiated]
                unique[group] = deduplicate(own, inputs.parts, inputs.parts_per_step)
        if exchange:
            exchange.share(inputs, spans[BATCH_AXIS], requests, unique)
        for group, steps in unique.items():
            needs[group.unique_rows_axis] = list(map(len, steps))
        for group, shards in inputs.keys.items():
            if group.differentiated:  # an upper bound, as some keys may get no row
                needs[group.unique_rows_axis] = np.diff([own.edges for own in shards]).max(0).tolist()
        fit(inputs, exchange.largest(needs) if exchange and requests else needs, 1)
        return unique

    def _fill_bags(
        self, inputs: HostInputs, group: GroupPlan, pulls: Sequence[tuple[Pull, str]], spans: Spans
    ) -> None:
        lookups, readers, keys = [], [], None
        for pull, axis in pulls:
            lookups.append(inputs.packed.bags[pull.op])
            own = spans[axis][: inputs.parts]
            readers.append([(host.readers[pull.op], start, stop) for host, start, stop in own])
        if group.group.mapped:
            keys = Keys.empty(inputs.parts * sum(bags.rows.shape[1] for bags in lookups))
        edges, bad = fill_bags(lookups, readers, inputs.microbatches, keys, self._threads)
        if bad:  # the error is raised only once the steps before it have run
            lookup, part, *place = bad
            if part < inputs.parts_per_step:
                raise inputs.batches[0].host.outside_table(pulls[lookup][0], *place)
            inputs.keep(part // inputs.parts_per_step)
        if keys:
            inputs.keys[group] = [KeysByStep(keys, np.array(edges))]

    def _fill_values(self, inputs: HostInputs, spans: Spans, unique: UniqueRows) -> None:
        plan, packed, arrays = self._plan, inputs.packed, inputs.packed.arrays
        for group, steps in unique.items():
            by_part = [rows for rows in steps[: inputs.steps] for _ in range(inputs.parts_per_step)]
            packed.counts[group.unique_rows_axis][: inputs.parts] = list(map(len, by_part))
            for room, rows in zip(arrays[group.input("touched")], by_part, strict=False):
                fill_padded(room, rows)
        for part, (host, start, stop) in enumerate(spans[BATCH_AXIS][: inputs.parts]):
            for name, values in host.transfers.items():
                if (type := plan.graph.types[name]).batched:
                    fill_padded(arrays[name][part], values[slice(*host.rows(type, start, stop))])
                else:
                    arrays[name][part] = values
            for name in plan.sequences:
                own, offsets = host.offsets[name][start : stop + 1], arrays[f"{name}@offsets"][part]
                offsets[: len(own)], offsets[len(own) :] = own - own[0], own[-1] - own[0]
                fill_padded(arrays[f"{name}@owners"][part], np.arange(stop - start).repeat(np.diff(own)))
        for step, (batch, host) in enumerate(inputs.batches if plan.split else ()):
            counts, totals = inputs.counts[step], packed.by_device(TOTALS)[step]
            totals[:, :, 0], totals[:, :, 1] = counts.sum(0), counts.sum((0, 1))
            for op in (op for op in plan.summaries if op.output in arrays):
                packed.by_device(op.output)[step] = host.summarised(op, batch.start, batch.stop)
