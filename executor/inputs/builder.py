"""From batches to their steps' inputs: cut among the devices, deduplicated, and padded to few shapes.

Nothing here reads or changes a table, so it runs while the devices work on the window before.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from slotgraph.executor.data.columns import Batch, Share
from slotgraph.executor.distributed.partition import even_edges
from slotgraph.executor.distributed.process_group import ProcessGroup
from slotgraph.executor.inputs.exchange import Exchange, KeyRequests
from slotgraph.executor.inputs.host import HostBlock, HostProgram
from slotgraph.executor.inputs.padding import Outgrown, fill_padded, fit, padded_batch
from slotgraph.executor.inputs.window import BoundBatch, HostInputs
from slotgraph.executor.lowering.packing import Packing
from slotgraph.executor.tables.bags import deduplicate, fill_bags
from slotgraph.executor.tables.keys import Keys, KeysByStep
from slotgraph.graph.errors import DataError
from slotgraph.graph.plans.buffers import COUNTS, TOTALS
from slotgraph.graph.plans.step import BATCH_AXIS, GroupPlan, StepPlan, axis_of, items_axis

_MOST_EXAMPLES, _MOST_BYTES = 8192, 48 << 20  # of a window

Spans = Mapping[str, list[tuple[HostBlock, int, int]]]  # along each batch axis, the rows that each part has


class _Cut(NamedTuple):
    """How this worker's share of a batch divides into parts."""

    capacity: int  # the padded size of each
    microbatches: int
    spans: tuple[tuple[int, int], ...]


def _ceiling(size: int, divisor: int) -> int:
    return -(-size // divisor)


@functools.lru_cache(256)
def _cut(share: Share, batch_size: int | None, devices: int, most_microbatches: int) -> _Cut:
    if not sum(share.sizes):
        raise DataError("the feed has no examples")
    largest = _ceiling(max(share.sizes), devices)
    microbatches = min(most_microbatches, largest)
    by_device = pairwise(even_edges(share.start, share.stop, devices))
    spans = tuple(span for own in by_device for span in pairwise(even_edges(*own, microbatches)))
    usual = _ceiling(batch_size or 0, len(share.sizes) * devices * most_microbatches)
    return _Cut(padded_batch(_ceiling(largest, microbatches), usual), microbatches, spans)


class WindowBuilder:
    """Prepares the inputs of one plan's steps. It keeps nothing but what follows from the plan."""

    def __init__(self, plan: StepPlan, workers: ProcessGroup) -> None:
        self._plan, self._workers, self._devices = plan, workers, plan.devices // workers.count
        self.host_program = HostProgram(plan)
        self._layouts: dict[frozenset[tuple[str, int]], tuple[Packing, int]] = {}

    def build(
        self,
        batches: Sequence[BoundBatch],
        batch_size: int | None,
        reached: Mapping[int, dict[str, int]],
        room: int,
    ) -> HostInputs:
        """The first batch, and as many of the next as fit its padded sizes, up to `room`.

        `batch_size` is the batches' usual size, if they have one. `reached` has the padded sizes of the
        latest step, for each padded batch size.
        """
        first, examples = self._cut(batches[0].batch, batch_size), []
        for batch, host in batches[:room]:
            if (cut := self._cut(batch, batch_size))[:2] != first[:2]:
                break
            examples += [(host, batch.start + start, batch.start + stop) for start, stop in cut.spans]
        spans = {BATCH_AXIS: examples} | {
            items_axis(name): [
                (host, int(host.offsets[name][start]), int(host.offsets[name][stop]))
                for host, start, stop in examples
            ]
            for name in self._plan.sequences
        }
        capacities = reached.get(first.capacity) or {BATCH_AXIS: first.capacity} | {
            pull.ids_axis: first.capacity * count
            for pull in self._plan.pulls
            if (count := pull.ids_per_example)
        }
        exchange, batches = Exchange(self._plan, self._workers), batches[: len(examples) // len(first.spans)]
        while True:
            packing, most = self._layout(capacities)
            inputs = HostInputs(
                batches, capacities, packing, (min(room, most), self._devices, first.microbatches)
            )
            try:
                self._fill(inputs, spans, exchange)
                return inputs
            except Outgrown as outgrown:
                capacities = outgrown.capacities

    def _cut(self, batch: Batch, batch_size: int | None) -> _Cut:
        share = (
            batch.share if self._workers.count > 1 and batch.share else Share(0, batch.size, (batch.size,))
        )
        return _cut(share, batch_size, self._devices, self._plan.microbatches)

    def _layout(self, capacities: dict[str, int]) -> tuple[Packing, int]:
        """With the most steps that a window may have. An axis that no step has sized yet gets room for 1."""
        if (key := frozenset(capacities.items())) not in self._layouts:
            packing = Packing(self._plan, defaultdict(lambda: 1, capacities))
            size = 4 * packing.size + packing.buffers.bytes_by_use["outputs"]
            most = min(_MOST_EXAMPLES // capacities[BATCH_AXIS], _MOST_BYTES // (size * self._plan.devices))
            self._layouts[key] = packing, max(most, 1)
        return self._layouts[key]

    def _fill(self, inputs: HostInputs, spans: Spans, exchange: Exchange) -> None:
        """Each stage may drop the steps from one that needs more room, or start over if the first does."""
        plan = self._plan
        sizes = {
            axis: [stop - start for _, start, stop in own[: inputs.parts]] for axis, own in spans.items()
        }
        needs = {axis: own for axis, own in sizes.items() if axis != BATCH_AXIS}
        for pull in (pull for pull in plan.pulls if pull.ids_per_example is None):
            own = spans[axis_of(pull.op.type)][: inputs.parts]
            needs[pull.ids_axis] = [host.readers[pull.op].count(start, stop) for host, start, stop in own]
        fit(inputs, needs, inputs.parts_per_step)
        keys = {group: self._fill_bags(inputs, group, spans) for group in plan.groups}
        requests = {
            group: KeyRequests(group, own.between(0, inputs.steps * inputs.devices), plan.devices)
            for group, own in keys.items()
            if own and group.group.sharded
        }
        fit(
            inputs,
            {group.exchange_axis: own.sizes.ravel().tolist() for group, own in requests.items()},
            inputs.devices * plan.devices,
        )
        inputs.keys = {group: [own] for group, own in keys.items() if own and not group.group.sharded}
        unique = {
            group: deduplicate(
                [inputs.bags(pull) for pull in group.differentiated], inputs.parts, inputs.parts_per_step
            )
            for group in plan.groups
            if group.differentiated and not group.group.mapped
        }
        counts = np.array([sizes[axis][: inputs.parts] for axis in plan.batch_axes], np.int32).T
        inputs.counts = counts.reshape(inputs.steps, inputs.devices, inputs.microbatches, -1)
        if plan.devices > 1:
            exchange.share(inputs, spans[BATCH_AXIS], requests, unique)
        needs = {
            group.unique_rows_axis: [stop - start for start, stop in pairwise(edges)]
            for group, (_, edges) in unique.items()
        }
        for group in (group for group in inputs.keys if group.differentiated):  # some may get no row
            needs[group.unique_rows_axis] = np.max(
                [np.diff(own.edges) for own in inputs.keys[group]], 0
            ).tolist()
        fit(inputs, exchange.largest(needs) if requests else needs, 1)
        inputs.arrays[COUNTS][: inputs.parts, : len(plan.batch_axes)] = counts[: inputs.parts]
        for group, (rows, edges) in unique.items():
            steps = [part // inputs.parts_per_step for part in range(inputs.parts)]
            fill_padded(inputs.arrays[group.input("touched")], [(rows, *edges[at : at + 2]) for at in steps])
            inputs.count(group)[: len(steps)] = [edges[at + 1] - edges[at] for at in steps]
        self._fill_values(inputs, spans)

    def _fill_bags(self, inputs: HostInputs, group: GroupPlan, spans: Spans) -> KeysByStep | None:
        """Returns a mapped group's keys, by step and device. Those that a gradient reaches come first."""
        pulls = sorted(group.pulls, key=lambda pull: not pull.differentiated)
        own = [spans[axis_of(pull.op.type)][: inputs.parts] for pull in pulls]
        readers = [
            [(host.readers[pull.op], start, stop) for host, start, stop in each]
            for pull, each in zip(pulls, own, strict=True)
        ]
        keys = None
        if group.group.mapped:
            keys = Keys.empty(inputs.parts * sum(inputs.capacities[pull.ids_axis] for pull in pulls))
        edges, bad = fill_bags(list(map(inputs.bags, pulls)), readers, inputs.microbatches, keys)
        if bad:  # the error waits until the steps before it have been taken
            lookup, part, *place = bad
            if part < inputs.parts_per_step:
                raise own[lookup][part][0].outside_table(pulls[lookup], *place)
            del inputs.batches[part // inputs.parts_per_step :]
        return KeysByStep(keys, np.array(edges)) if keys else None

    def _fill_values(self, inputs: HostInputs, spans: Spans) -> None:
        plan, arrays, parts = self._plan, inputs.arrays, inputs.parts
        for name, constant in inputs.batches[0].host.transfers.items():
            if (type := plan.graph.types[name]).batched:
                fill_padded(
                    arrays[name],
                    [(host.transfers[name], *span) for host, *span in spans[axis_of(type)][:parts]],
                )
            else:
                arrays[name][:parts] = constant
        for op in plan.summaries:
            for step, (batch, host) in enumerate(inputs.batches if op.output in arrays else ()):
                inputs.by_device(op.output)[step] = host.summarised(op, batch.start, batch.stop)
        for name in plan.sequences:
            for part, (host, start, stop) in enumerate(spans[BATCH_AXIS][:parts]):
                own, offsets = (
                    host.offsets[name][start : stop + 1] - host.offsets[name][start],
                    arrays[f"{name}@offsets"][part],
                )
                offsets[: len(own)], offsets[len(own) :] = own, own[-1]
                fill_padded(
                    arrays[f"{name}@owners"][part:],
                    [(np.arange(stop - start).repeat(np.diff(own)), 0, own[-1])],
                )
        for step, counts in enumerate(inputs.counts[: inputs.steps] if plan.split else ()):
            totals = inputs.by_device(TOTALS)[step]
            totals[:, :, 0], totals[:, :, 1] = counts.sum(0), counts.sum((0, 1))
