"""Gives a window's keys their rows on the devices, just before the window runs.

Ids are admitted and evicted here. A window ends wherever someone may look at the state, so nobody sees an id
map that is ahead of the weights.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np

from slotgraph.executor.distributed.process_group import ProcessGroup
from slotgraph.executor.inputs.window import DeviceInputs, HostInputs
from slotgraph.executor.tables.bags import assign_rows
from slotgraph.executor.tables.keys import Keys, KeysByStep
from slotgraph.executor.tables.shards import fill_single_bags
from slotgraph.executor.tables.store import RowStore
from slotgraph.graph.ops.regularization import global_step_words
from slotgraph.graph.plans.buffers import GLOBAL_STEP
from slotgraph.graph.plans.step import GroupPlan, StepPlan

Stores = Mapping[str, RowStore]
Found = list[np.ndarray]  # on each of this worker's devices, the rows of its keys


def _fill_exchanged(
    inputs: HostInputs, group: GroupPlan, way: str, step: int, device: int, values: np.ndarray
) -> None:
    """Fills one bag for each row that the device was asked for, with its key's entry in `values`."""
    parts = (
        inputs.packed.by_device(group.input(f"{way}@{what}"))[step, device] for what in ("rows", "offsets")
    )
    for rows, offsets in zip(*parts, strict=True):
        fill_single_bags(inputs.requested[group][device, step], values, rows, offsets)


def _own_keys(store: RowStore, shards: Sequence[KeysByStep], first: int, stop: int) -> list[KeysByStep]:
    """Returns each shard's keys for these steps. A worker has no keys in another stage's table."""
    if not store.mesh.is_here:
        return [KeysByStep(Keys.empty(0), np.zeros(stop - first + 1, np.int64))] * len(shards)
    return [each.between(first, stop) for each in shards]


class Router:
    """Completes a window's inputs with what depends on the tables' state. It serves one plan."""

    def __init__(self, plan: StepPlan, workers: ProcessGroup) -> None:
        self._plan, self._workers = plan, workers
        self._fetched = {group for group in map(plan.touching.get, plan.table_gradients.values()) if group}

    def steps_that_fit(self, inputs: HostInputs, first: int, stop: int, stores: Stores) -> int:
        """Counts the steps that can run as one window. 0 means that the first may evict, and runs alone."""
        steps = stop - first
        for group, keys in inputs.keys.items():
            ids = sum(inputs.capacities[pull.ids_axis] for pull in group.pulls)
            most = self._plan.devices * inputs.microbatches * ids
            own = _own_keys(stores[group.name], keys, first, stop)
            steps = min(steps, stores[group.name].steps_that_fit(own, most, training=bool(group.trained)))
        return steps

    def route(self, window: DeviceInputs, stores: Stores, clocks: Sequence[tuple[int, int]]) -> None:
        """Assigns rows to a window's keys, and writes each part's global step.

        `clocks` has each step's number, and the ordinal of the first example that the mesh takes in it.
        """
        plan, (inputs, first, stop, gradient_keys, undo) = self._plan, window
        for group, shards in inputs.keys.items():
            keys = _own_keys(store := stores[group.name], shards, first, stop)
            rows = store.rows_for_window(keys, undo if group.trained else None)
            if store.mesh.is_here and group.group.sharded:
                self._serve(window, group, keys, rows)
            elif store.mesh.is_here:
                self._assign(window, group, keys[0], rows[0])
            if group in self._fetched:
                gradient_keys[group] = [
                    self._trained_keys(store, keys, rows, step) for step in range(stop - first)
                ]
        for group in self._fetched.difference(inputs.keys):
            gradient_keys[group] = [self._fixed_keys(inputs, group, step) for step in range(first, stop)]
        if plan.global_step:  # each part is told its step, and the ordinal of its first example
            each, words = inputs.parts_per_step, []
            sizes = inputs.counts[first:stop, ..., 0].reshape(stop - first, -1).tolist()
            for (step, ordinal), own in zip(clocks, sizes, strict=True):
                ordinals = list(accumulate(own, initial=ordinal))[self._workers.index * each :]
                words += [global_step_words(step, start) for start in ordinals[:each]]
            inputs.packed.arrays[GLOBAL_STEP][first * each : stop * each] = words

    def _assign(self, window: DeviceInputs, group: GroupPlan, keys: KeysByStep, rows: np.ndarray) -> None:
        """Points the lookups' bags straight at the table's rows, in a group that is not sharded."""
        inputs, each = window.inputs, window.inputs.parts_per_step
        parts = slice(window.first * each, window.stop * each)
        unique = inputs.packed.arrays[group.input("touched")][parts] if group.differentiated else None
        lookups = [inputs.packed.bags[pull.op].take(parts) for pull in group.pulls]
        counts = assign_rows(lookups, each, keys, rows, unique)
        if group.differentiated:
            inputs.packed.counts[group.unique_rows_axis][parts] = np.repeat(counts, each)

    def _serve(self, window: DeviceInputs, group: GroupPlan, keys: list[KeysByStep], found: Found) -> None:
        """Fills the bags with which each owner sends the requested rows, and sums the returned gradients."""
        inputs = window.inputs
        for device, ((own, edges), rows) in enumerate(zip(keys, found, strict=True)):
            for step, (start, stop) in enumerate(pairwise(edges), window.first):
                _fill_exchanged(inputs, group, "served", step, device, rows[start:stop])
                if group.differentiated:
                    trained = np.flatnonzero((rows[start:stop] >= 0) & (own.shows[start:stop] > 0))
                    ranks, count = np.full(stop - start, -1, np.int32), len(trained)
                    ranks[trained] = np.arange(count, dtype=np.int32)
                    _fill_exchanged(inputs, group, "returned", step, device, ranks)
                    unique = inputs.packed.by_device(group.input("touched"))[step, device]
                    unique[:, :count], unique[:, count:] = rows[start:stop][trained], 0
                    part = (step * inputs.devices + device) * inputs.microbatches
                    inputs.packed.counts[group.unique_rows_axis][part : part + inputs.microbatches] = count

    def _fixed_keys(self, inputs: HostInputs, group: GroupPlan, step: int) -> list[Keys]:
        part, firsts = step * inputs.parts_per_step, np.array(group.group.first_rows)
        count = inputs.packed.counts[group.unique_rows_axis][part]
        rows = inputs.packed.arrays[group.input("touched")][part, :count]
        slices = np.searchsorted(firsts, rows, side="right") - 1
        return [Keys.of(0, rows - firsts[slices])._replace(slices=slices)]

    def _trained_keys(self, store: RowStore, keys: list[KeysByStep], found: Found, step: int) -> list[Keys]:
        """Returns the keys that a step trains, for every device of every worker."""
        own: dict[str, np.ndarray] = {}
        for device, ((each, edges), rows) in enumerate(zip(keys, found, strict=True)):
            places = np.arange(*edges[step : step + 2])
            trained = each.take(places[(rows[places] >= 0) & (each.shows[places] > 0)])
            own |= {f"{device}/{field}": column for field, column in trained._asdict().items()}
        return [
            Keys(*(message[f"{device}/{field}"] for field in Keys._fields))
            for message in store.mesh.from_holders("taking a step", own)
            for device in range(len(keys))
        ]
