"""Exchanges what a mesh's devices must know before a window: their sizes, and the rows and keys they read."""

from collections.abc import Mapping, Sequence

import numpy as np

from slotgraph.executor.distributed.process_group import Message, ProcessGroup
from slotgraph.executor.inputs.host import HostBlock
from slotgraph.executor.inputs.padding import Outgrown, fit
from slotgraph.executor.inputs.window import HostInputs
from slotgraph.executor.tables.bags import assign_rows, unique_rows
from slotgraph.executor.tables.keys import Keys, KeysByStep, number_keys
from slotgraph.executor.tables.shards import sort_by_owner
from slotgraph.graph.plans.step import GroupPlan, StepPlan

UniqueRows = dict[GroupPlan, list[np.ndarray]]  # for each unmapped group, the rows that each step trains


class KeyRequests:
    """The keys of a sharded group that this worker's devices read in each step, sorted by their owners."""

    def __init__(self, group: GroupPlan, keys: KeysByStep) -> None:
        self._group, self._keys, self._sorted = group, keys, sort_by_owner(group.group, keys)
        self.sizes = self._sorted.sizes  # by owner, and by step and asking device

    def addressed_to(self, owners: slice) -> Message:
        own = slice(self.sizes[: owners.start].sum(), self.sizes[: owners.stop].sum())
        columns = self._sorted.keys.take(own)._asdict() | {"sizes": self.sizes[owners]}
        return {f"{self._group.name}/{field}": column for field, column in columns.items()}

    def point_bags(self, inputs: HostInputs) -> None:
        """Points the lookups' bags at the rows that will arrive, which come in one block from each owner."""
        arriving = self._sorted.owners * inputs.capacities[self._group.exchange_axis] + self._sorted.ranks
        lookups = [inputs.packed.bags[pull.op] for pull in self._group.pulls]
        keys = self._keys.between(0, inputs.steps * inputs.devices)
        assign_rows(lookups, inputs.microbatches, keys, arriving, None)


def key_requests(inputs: HostInputs) -> dict[GroupPlan, KeyRequests]:
    """Returns the key requests of each mapped group. On several devices, all such groups are sharded."""
    askers, each = inputs.steps * inputs.devices, inputs.keys.items()
    requests = {group: KeyRequests(group, keys.between(0, askers)) for group, (keys,) in each}
    needs = {group.exchange_axis: own.sizes.max(0).tolist() for group, own in requests.items()}
    fit(inputs, needs, inputs.devices)
    return requests


def _receive(inputs: HostInputs, group: GroupPlan, messages: Sequence[Message]) -> None:
    """Deduplicates the keys that each of this worker's devices is asked for, step by step."""
    devices, asked = inputs.devices, []
    for message in messages:
        keys = Keys(*(message[f"{group.name}/{field}"] for field in Keys._fields))
        asked.append(KeysByStep(keys, np.append(0, message[f"{group.name}/sizes"].cumsum())))
    shape = (devices, inputs.steps, len(messages) * devices, inputs.capacities[group.exchange_axis])
    places, inputs.keys[group] = np.full(shape, -1, np.int32), []
    for owner, by_step in enumerate(places):
        distinct = []
        for step, own in enumerate(by_step):
            firsts = [(each, owner * each.steps // devices + step * devices) for each in asked]
            runs = [
                each.between(at, at + 1).keys
                for each, first in firsts
                for at in range(first, first + devices)
            ]
            distinct.append(number_keys(list(zip(runs, own, strict=True))))
        edges = np.cumsum([0, *(each.size for each in distinct)])
        inputs.keys[group].append(KeysByStep(Keys.concat(distinct), edges))
    inputs.requested[group] = places.reshape(devices, inputs.steps, -1)


class Exchange:
    """The exchanges that come before a window, for all its steps at once."""

    def __init__(self, plan: StepPlan, workers: ProcessGroup) -> None:
        self._plan, self._workers = plan, workers

    def _header(
        self, inputs: HostInputs, parts: Sequence[tuple[HostBlock, int, int]], unique: UniqueRows
    ) -> Message:
        """Returns the message that all other workers need: sizes, reported values and trained rows."""
        plan, each = self._plan, inputs.parts_per_step
        message: Message = {"capacities": inputs.capacities, "counts": inputs.counts}
        for step in range(inputs.steps):
            (host, start, _), stop = parts[step * each], parts[(step + 1) * each - 1][2]
            for name in plan.reported:
                type = plan.graph.types[name]
                if name not in plan.outputs:
                    message[f"values/{step}/{name}"] = host.values[name][slice(*host.rows(type, start, stop))]
                if type.sequence:
                    message[f"lengths/{step}/{name}"] = np.diff(host.offsets[type.sequence][start : stop + 1])
            message |= {f"rows/{step}/{group.name}": rows[step] for group, rows in unique.items()}
        return message

    def share(
        self,
        inputs: HostInputs,
        parts: Sequence[tuple[HostBlock, int, int]],
        requests: Mapping[GroupPlan, KeyRequests],
        unique: UniqueRows,
    ) -> None:
        """Sends keys to their owners, and agrees with all workers on the steps, counts and `unique` rows."""
        workers, devices = self._workers, inputs.devices
        header = self._header(inputs, parts, unique) if workers.count > 1 else {}
        outgoing = [dict(header) for _ in range(workers.count)]
        for worker, message in enumerate(outgoing):
            for own in requests.values():
                message |= own.addressed_to(slice(worker * devices, (worker + 1) * devices))
        messages = workers.exchange("taking a step", outgoing)
        if workers.count > 1:
            self._agree(inputs, messages, unique)
        for group, own in requests.items():
            own.point_bags(inputs)
            _receive(inputs, group, messages)

    def _agree(self, inputs: HostInputs, messages: Sequence[Message], unique: UniqueRows) -> None:
        sizes = [each["capacities"] for each in messages]
        if any(each != inputs.capacities for each in sizes):  # a worker needs more room, so all start over
            raise Outgrown({axis: max(each.get(axis, 0) for each in sizes) for axis in inputs.capacities})
        inputs.keep(min(len(each["counts"]) for each in messages))
        inputs.headers = messages
        inputs.counts = np.concatenate([each["counts"][: inputs.steps] for each in messages], 1)
        for group in unique:  # every copy of a replicated group updates the rows that any worker trains
            unique[group] = []
            for step in range(inputs.steps):
                everyones = [each[f"rows/{step}/{group.name}"] for each in messages]
                union, places = unique_rows(np.concatenate(everyones))
                own = np.append(places[sum(map(len, everyones[: self._workers.index])) :], 0)
                for pull in group.differentiated:
                    positions = inputs.packed.by_device(pull.input("positions"))[step]
                    positions[:] = own.take(positions)
                unique[group].append(union)

    def largest(self, needs: dict[str, list[int]]) -> dict[str, list[int]]:
        """Returns, for each axis and step, the most room that any worker needs."""
        if self._workers.count == 1:
            return needs
        everyones = self._workers.gather("taking a step", needs)
        return {axis: np.max([each[axis] for each in everyones], 0).tolist() for axis in needs}
