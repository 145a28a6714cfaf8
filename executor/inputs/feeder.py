"""From a batch to a step's input arrays: cut among the devices, deduplicated, and padded to few shapes.

Nothing here changes a table, so it can run ahead of the steps.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from slotgraph.executor.data.columns import Batch, Share
from slotgraph.executor.distributed.partition import even_edges
from slotgraph.executor.inputs.host import HostBlock
from slotgraph.executor.inputs.padding import grown, padded, padded_batch
from slotgraph.executor.tables.bags import deduplicate
from slotgraph.executor.tables.keys import Keys, number_keys, owners_of
from slotgraph.graph.errors import DataError
from slotgraph.graph.plans.step import BATCH_AXIS, GroupPlan, Pull, StepPlan, axis_of, items_axis


class Part(NamedTuple):
    """The examples that one device takes at once: its share of the batch, or a micro-batch of that."""

    start: int
    stop: int
    inputs: dict[str, np.ndarray]
    counts: dict[str, int]


class Request(NamedTuple):
    """The distinct keys that one device reads in a mapped group. Its lookups hold positions among them."""

    keys: Keys
    edges: np.ndarray | None = None  # in a sharded group they go owner by owner, and each one's start here


@dataclass(frozen=True)
class Prepared:
    """A batch that only lacks what depends on the tables' state, or on other workers."""

    batch: Batch
    host: HostBlock
    sizes: tuple[int, ...]  # each worker's examples
    parts: list[list[Part]]  # by this worker's device, then by micro-batch
    requests: dict[GroupPlan, list[Request]]
    unique_rows: dict[GroupPlan, list[np.ndarray]]  # in other groups, each device's distinct rows
    capacities: dict[str, int]


def _ceiling(size: int, *divisors: int) -> int:
    for divisor in divisors:
        size = -(-size // divisor)
    return size


def first_sizes(plan: StepPlan, size: int) -> dict[str, int]:
    """The padded sizes that follow from the batch's."""
    return {BATCH_AXIS: size} | {
        pull.ids_axis: size * count for pull in plan.pulls if (count := pull.ids_per_example)
    }


def segment_inputs(
    host: HostBlock, name: str, start: int, stop: int, sizes: dict[str, int]
) -> dict[str, np.ndarray]:
    """How a variable-length slot's items divide among these examples."""
    offsets = host.offsets[name][start : stop + 1] - host.offsets[name][start]
    rest = offsets[-1].repeat(sizes[BATCH_AXIS] - (stop - start))
    owners = np.arange(stop - start, dtype=np.int32).repeat(np.diff(offsets))
    return {
        f"{name}@offsets": np.append(offsets, rest).astype(np.int32),
        f"{name}@owners": padded(owners, sizes[items_axis(name)]),
    }


class Feeder:
    def __init__(self, plan: StepPlan, capacities: Sequence[dict[str, int]] = (), workers: int = 1) -> None:
        """`capacities` are those that earlier steps reached, one set for each padded batch size."""
        self._plan, self._workers, self._devices = plan, workers, plan.devices // workers
        self._capacities = {sizes[BATCH_AXIS]: sizes for sizes in capacities}

    def bind(self, feed: Any) -> tuple[Batch, HostBlock]:
        host = HostBlock(self._plan, feed)
        share = feed.share if isinstance(feed, Batch) else None
        # A program without feeds still takes one step.
        return Batch(host.block, 0, host.block.size if host.block.columns else 1, None, share), host

    def raise_to(self, capacities: dict[str, int]) -> None:
        self._capacities[capacities[BATCH_AXIS]] = capacities

    def _cut(self, batch: Batch, batch_size: int | None) -> tuple[Share, list[list[tuple[int, int]]], int]:
        share = batch.share if self._workers > 1 and batch.share else Share(0, batch.size, (batch.size,))
        if not sum(share.sizes):
            raise DataError("the feed has no examples")
        largest = _ceiling(max(share.sizes), self._devices)
        microbatches = min(self._plan.microbatches, largest)
        devices = pairwise(even_edges(batch.start + share.start, batch.start + share.stop, self._devices))
        spans = [list(pairwise(even_edges(*span, microbatches))) for span in devices]
        usual = _ceiling(batch_size or 0, self._workers, self._devices, self._plan.microbatches)
        return share, spans, padded_batch(_ceiling(largest, microbatches), usual)

    def prepare(self, batch: Batch, host: HostBlock, batch_size: int | None = None) -> Prepared:
        """`batch_size` is that of the batches around this one, if they have a common size."""
        plan = self._plan
        share, spans, size = self._cut(batch, batch_size)
        parts = [[Part(*span, {}, self._counts(host, *span)) for span in own] for own in spans]
        every = [part for own in parts for part in own]
        sizes = self._capacities.get(size) or first_sizes(plan, size)
        sizes = grown(sizes, {axis: max(part.counts[axis] for part in every) for axis in every[0].counts})
        summaries = {op.output: host.summarised(op, batch.start, batch.stop) for op in plan.summaries}
        for part in every:
            part.inputs.update(summaries)
            part.counts[BATCH_AXIS] = part.stop - part.start
            self._fill_values(part, host, sizes)
        requests, unique_rows, needs = {}, {}, {}
        for group in plan.groups:
            if group.group.mapped:
                requests[group] = [self._request(group, own, host, sizes) for own in parts]
                continue
            for part in every:
                for pull in group.pulls:
                    self._fill_bags(pull, part, host, sizes, None)
            if group.differentiated:
                unique_rows[group] = [self._deduplicate(group, own) for own in parts]
        owners = {
            group: [owners_of(group.group, request.keys) for request in own]
            for group, own in requests.items()
            if group.group.sharded
        }
        for group, dealt in owners.items():
            needs[group.exchange_axis] = max(int(np.bincount(each, minlength=1).max()) for each in dealt)
        sizes = self._capacities[size] = grown(sizes, needs)
        for group, dealt in owners.items():
            each = zip(requests[group], dealt, parts, strict=True)
            requests[group] = [self._by_owner(group, *own, sizes[group.exchange_axis]) for own in each]
        return Prepared(batch, host, share.sizes, parts, requests, unique_rows, sizes)

    def _counts(self, host: HostBlock, start: int, stop: int) -> dict[str, int]:
        offsets = host.offsets
        counts = {
            items_axis(name): int(offsets[name][stop] - offsets[name][start]) for name in self._plan.sequences
        }
        for pull in self._plan.pulls:
            if pull.ids_per_example is None:
                counts[pull.ids_axis] = host.readers[pull.op].count(*host.rows(pull.op.type, start, stop))
        return counts

    def _fill_values(self, part: Part, host: HostBlock, sizes: dict[str, int]) -> None:
        start, stop, inputs, _ = part
        for name, values in host.transfers.items():
            type = self._plan.graph.types[name]
            own = slice(*host.rows(type, start, stop))
            inputs[name] = padded(values[own], sizes[axis_of(type)]) if type.batched else values
        for name in self._plan.sequences:
            inputs |= segment_inputs(host, name, start, stop, sizes)

    @staticmethod
    def _fill_bags(pull: Pull, part: Part, host: HostBlock, sizes: dict[str, int], keys: Keys | None) -> int:
        """Returns the number of ids."""
        type, capacity, inputs = pull.op.type, sizes[pull.ids_axis], part.inputs
        rows = inputs[pull.input("rows")] = np.empty(capacity, np.int32)
        offsets = inputs[pull.input("offsets")] = np.empty(sizes[axis_of(type)] * type.shape[1] + 1, np.int32)
        weights = None
        if pull.weighted:
            weights = inputs[pull.input("weights")] = np.empty(capacity, np.float32)
        if bad := host.readers[pull.op].fill(
            *host.rows(type, part.start, part.stop), rows, offsets, weights, keys
        ):
            raise host.outside_table(pull, *bad)
        return int(offsets[-1])

    @staticmethod
    def _deduplicate(group: GroupPlan, parts: Sequence[Part]) -> np.ndarray:
        lookups = []
        for inputs in (part.inputs for part in parts):
            for pull in group.differentiated:
                rows = inputs[pull.input("rows")]
                positions = inputs[pull.input("positions")] = np.empty_like(rows)
                lookups.append((rows, int(inputs[pull.input("offsets")][-1]), positions))
        distinct = np.empty(sum(count for _, count, _ in lookups), np.int32)
        return distinct[: deduplicate(lookups, distinct)]

    def _request(
        self, group: GroupPlan, parts: Sequence[Part], host: HostBlock, sizes: dict[str, int]
    ) -> Request:
        """The keys that a gradient reaches come first."""
        lookups = []
        for pull in sorted(group.pulls, key=lambda pull: not pull.differentiated):
            for part in parts:
                keys = Keys.empty(sizes[pull.ids_axis])
                count = self._fill_bags(pull, part, host, sizes, keys)
                lookups.append((keys, count, part.inputs[pull.input("rows")]))
        return Request(number_keys(lookups))

    def _by_owner(
        self, group: GroupPlan, request: Request, owners: np.ndarray, parts: Sequence[Part], capacity: int
    ) -> Request:
        """The lookups then read the rows that will arrive, `capacity` from each owner."""
        order = np.argsort(owners.astype(np.uint16), kind="stable")
        edges = np.append(0, np.bincount(owners, minlength=self._plan.devices).cumsum())
        arriving = np.zeros(max(len(order), 1), np.int32)
        arriving[order] = np.arange(len(order)) + (owners * capacity - edges[owners])[order]
        for name in (pull.input("rows") for pull in group.pulls):
            for part in parts:
                part.inputs[name] = arriving.take(part.inputs[name])
        return Request(request.keys.take(order), edges)
